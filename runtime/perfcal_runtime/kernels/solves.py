"""LAPACK's solves for k right-hand sides: potrs, trtrs, getrs, posv and gesv."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from perfcal_runtime.codelets import RW, Codelet, Mode, OperandSpec, R, W
from perfcal_runtime.devices.base import Array
from perfcal_runtime.kernels.define import DIAG, UPLO, Precision
from perfcal_runtime.kernels.from_signature import PIVOT, from_signature
from perfcal_runtime.kernels.operands import (
    hermitian,
    near_identity,
    op,
    positive_definite,
    relative_error,
    triangle,
    uniform,
    wide,
)

Arrays = Sequence[Array]
_SINGULAR = "the matrix is singular: the pivot at index {index} is exactly zero"


def potrs(precision: Precision) -> Codelet:
    """b = inv(L L^H) b, or with U^H U, where a holds the factor."""

    def check(before: Arrays, after: Arrays, uplo: str = "L") -> float:
        factor = triangle(before[0], uplo)
        lower = factor if uplo.upper() == "L" else factor.conj().T
        return _backward_error(lower @ lower.conj().T, before, after)

    return _solve(precision, "potrs", {"a": R, "b": RW}, flags=(UPLO,), check=check)


def trtrs(precision: Precision) -> Codelet:
    """b = inv(op(a)) b, for a triangular a."""

    def check(
        before: Arrays, after: Arrays, uplo: str = "L", trans: str = "N", diag: str = "N"
    ) -> float:
        return _backward_error(op(triangle(before[0], uplo, diag), trans), before, after)

    flags = UPLO, precision.transposes("trans", "N"), DIAG
    modes = {"a": R, "b": RW}
    return _solve(precision, "trtrs", modes, triangles=1, flags=flags, check=check)


def getrs(precision: Precision) -> Codelet:
    """b = inv(op(P L U)) b, where a and ipiv are as getrf leaves them."""

    def inputs(rng: np.random.Generator, n: int, k: int, **_: Any) -> Arrays:
        ipiv = rng.integers(np.arange(n), max(n, 1), dtype=PIVOT) + 1
        return [near_identity(rng, precision.dtype, n), ipiv, uniform(rng, precision.dtype, n, k)]

    def check(before: Arrays, after: Arrays, trans: str = "N") -> float:
        a = triangle(before[0], "L", "U") @ triangle(before[0], "U")
        for row, pivot in reversed(list(enumerate(before[1] - 1))):
            a[[row, pivot]] = a[[pivot, row]]
        return _backward_error(op(a, trans), before, after)

    return _solve(
        precision,
        "getrs",
        {"a": R, "ipiv": R, "b": RW},
        flags=(precision.transposes("trans", "N"),),
        inputs=inputs,
        needs_inputs=True,
        check=check,
    )


def posv(precision: Precision) -> Codelet:
    """potrf and then potrs."""

    def inputs(rng: np.random.Generator, n: int, k: int, **_: Any) -> Arrays:
        return [positive_definite(rng, precision.dtype, n), uniform(rng, precision.dtype, n, k)]

    def check(before: Arrays, after: Arrays, uplo: str = "L") -> float:
        return _backward_error(hermitian(before[0], uplo), before, after)

    return _solve(
        precision,
        "posv",
        {"a": RW, "b": RW},
        cubes=1 / 3,
        flags=(UPLO,),
        failure="the matrix is not positive definite at index {index}",
        inputs=inputs,
        check=check,
    )


def gesv(precision: Precision) -> Codelet:
    """getrf and then getrs."""

    def check(before: Arrays, after: Arrays) -> float:
        return _backward_error(wide(before[0]), before, after)

    # Without a large diagonal, rows are interchanged as they are in most real calls.
    modes = {"a": RW, "ipiv": W, "b": RW}
    return _solve(precision, "gesv", modes, cubes=2 / 3, content="random", check=check)


def _backward_error(a: Array, before: Arrays, after: Arrays) -> float:
    b, x = before[-1], after[-1]
    return relative_error(a @ x, b, abs(a) @ abs(x))


def _solve(
    precision: Precision,
    family: str,
    modes: Mapping[str, Mode],
    *,
    triangles: int = 2,
    cubes: float = 0,
    content: Any = "dominant",
    failure: str = _SINGULAR,
    **description: Any,
) -> Codelet:
    """A kernel that solves with so many `triangles`, after a factorisation of `cubes` n^3 flops."""

    def operands(n: int, k: int, **_: Any) -> list[OperandSpec]:
        specs = {
            "a": OperandSpec((n, n), precision.dtype, content),
            "ipiv": OperandSpec((n,), PIVOT, "pivots"),
            "b": OperandSpec((n, k), precision.dtype),
        }
        return [specs[name] for name in modes]

    return from_signature(
        precision,
        family,
        modes,
        rule="a is n x n, b is n x k, and any ipiv is a vector of n",
        sizes=lambda *shapes, **_: shapes[-1],
        operands=operands,
        flops=lambda n, k, **_: 1.0 * precision.weight * n * n * (triangles * k + cubes * n),
        terms=["n*n*k", "n*n*n"] if cubes else ["n*n*k"],
        failure=failure,
        **description,
    )
