"""Factorisations of one tile: potrf, getrf and sytrf."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from perfcal_runtime.codelets import RW, SCRATCH, Codelet, OperandSpec, Shape, W
from perfcal_runtime.devices.base import Array, BlasBackend
from perfcal_runtime.devices.kinds import current_backend
from perfcal_runtime.kernels.define import (
    OTHER_TRIANGLE,
    UPLO,
    Precision,
    define,
    locate_work,
    require_work,
    shape_error,
)
from perfcal_runtime.kernels.operands import (
    near_identity,
    positive_definite,
    relative_error,
    triangle,
    wide,
)

_PIVOT = np.dtype(np.int32)
_SYTRF_BLOCK = 64  # LAPACK's default


def _not_positive_definite(offset: int, info: int) -> LinAlgError:
    order = offset + info
    return LinAlgError(
        f"the matrix is not positive definite at index {order - 1} (leading minor of order {order})"
    )


def potrf(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}potrf", precision.dtype

    def sizes(a: Shape, **_: Any) -> Shape:
        if len(a) == 2 and a[0] == a[1]:
            return a[:1]
        raise shape_error(name, "a is n x n", a)

    def run(a: Array, *, uplo: str = "L", offset: int = 0) -> None:
        """a = L L^H or U^H U. `offset` is the tile's place on a larger diagonal, for errors."""
        (n,) = sizes(a.shape)
        backend = current_backend()
        pa, lda = backend.locate(a, dtype, True)
        if n:
            backend.routines[name](UPLO[uplo], n, pa, lda, partial(_not_positive_definite, offset))

    def check(before: Sequence[Array], after: Sequence[Array], uplo: str = "L", **_: Any) -> float:
        factor = triangle(after[0], uplo)
        lower = factor if UPLO[uplo] == b"L" else factor.conj().T
        return relative_error(triangle(lower @ lower.conj().T, uplo), triangle(before[0], uplo))

    def inputs(rng: np.random.Generator, n: int, **_: Any) -> Sequence[Array]:
        return [positive_definite(rng, dtype, n)]

    return define(
        name,
        run,
        (RW,),
        dims="n",
        flags=(UPLO,),
        mirror=lambda a, uplo="L", **_: ((a,), {"uplo": OTHER_TRIANGLE[UPLO[uplo]]}),
        operands=lambda n, **_: [OperandSpec((n, n), dtype, "dominant")],
        repeatable=True,
        sizes=sizes,
        inputs=inputs,
        flops=lambda n, **_: precision.weight * (n + 1.0) * (n + 0.5) * n / 3,
        terms=lambda **_: ["n*n*n"],
        check=check,
    )


def _singular(info: int) -> LinAlgError:
    return LinAlgError(f"the matrix is singular: the pivot at index {info - 1} is exactly zero")


def _with_pivots(backend: BlasBackend, ipiv: Array, factor: Callable[[int], None]) -> None:
    """Call `factor` with an address for the pivots, which a library may write in 64 bits."""
    address, _ = backend.locate(ipiv, _PIVOT, True)
    if backend.pivot_dtype == _PIVOT:
        factor(address)
        return
    pivots = ipiv.astype(backend.pivot_dtype)
    try:
        factor(backend.locate(pivots, backend.pivot_dtype)[0])
    finally:
        ipiv[...] = pivots


def getrf(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}getrf", precision.dtype

    def sizes(a: Shape, ipiv: Shape, **_: Any) -> Shape:
        if len(a) == 2 and len(ipiv) == 1 and ipiv[0] >= min(a):
            return a
        raise shape_error(name, "a is m x n, and ipiv is a vector of at least min(m, n)", a, ipiv)

    def run(a: Array, ipiv: Array) -> None:
        """a = P L U. `ipiv` is int32 and counts rows from 1, as in LAPACK."""
        m, n = sizes(a.shape, ipiv.shape)
        backend = current_backend()
        pa, lda = backend.locate(a, dtype, True)
        if m and n:
            routine = backend.routines[name]
            _with_pivots(backend, ipiv, lambda at: routine(m, n, pa, lda, at, _singular))

    def operands(m: int, n: int) -> list[OperandSpec]:
        return [OperandSpec((m, n), dtype), OperandSpec((np.minimum(m, n),), _PIVOT, "pivots")]

    def flops(m: int, n: int) -> Any:
        k = np.minimum(m, n) * 1.0
        return precision.weight * k * k * (np.maximum(m, n) - k / 3)

    return define(
        name,
        run,
        (RW, W),
        dims="m n",
        sizes=sizes,
        operands=operands,
        flops=flops,
        terms=lambda **_: ["m*n*min(m,n)"],
        check=_check_getrf,
    )


def _check_getrf(before: Sequence[Array], after: Sequence[Array]) -> float:
    factors, ipiv = after
    k = min(factors.shape)
    rows = np.arange(len(factors))
    for i, pivot in enumerate(ipiv[:k] - 1):
        if not i <= pivot < len(rows):
            return math.inf
        rows[[i, pivot]] = rows[[pivot, i]]
    product = triangle(factors[:, :k], "L", "U") @ triangle(factors[:k], "U")
    return relative_error(product, before[0][rows])


def sytrf(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}sytrf", precision.dtype

    def sizes(a: Shape, ipiv: Shape, work: Shape, **_: Any) -> Shape:
        if len(a) == 2 and len(ipiv) == 1 and a[0] == a[1] <= ipiv[0]:
            require_work(name, work, min(a[0], 1))
            return a[:1]
        raise shape_error(name, "a is n x n, and ipiv is a vector of at least n", a, ipiv)

    def run(a: Array, ipiv: Array, work: Array, *, uplo: str = "L") -> None:
        """a = L D L^T with Bunch-Kaufman pivots. Less than 64 n of `work` makes it slower."""
        (n,) = sizes(a.shape, ipiv.shape, work.shape)
        backend = current_backend()
        pa, lda = backend.locate(a, dtype, True)
        if n:
            problem = UPLO[uplo], n, pa, lda
            room = locate_work(backend, work, dtype), work.size
            routine = backend.routines[name]
            _with_pivots(backend, ipiv, lambda at: routine(*problem, at, *room, _singular))

    def inputs(rng: np.random.Generator, n: int, **_: Any) -> Sequence[Array]:
        a = near_identity(rng, dtype, n)
        return [np.add(a, a.T, order="F"), np.zeros(n, _PIVOT), np.zeros(_SYTRF_BLOCK * n, dtype)]

    return define(
        name,
        run,
        (RW, W, SCRATCH),
        operands=lambda n, **_: [
            OperandSpec((n, n), dtype, "dominant"),
            OperandSpec((n,), _PIVOT, "pivots"),
            OperandSpec((_SYTRF_BLOCK * n,), dtype, "workspace"),
        ],
        dims="n",
        flags=(UPLO,),
        sizes=sizes,
        inputs=inputs,
        flops=lambda n, **_: precision.weight * (n + 1.0) * (n + 0.5) * n / 3,
        terms=lambda **_: ["n*n*n"],
        check=_check_sytrf,
    )


def _check_sytrf(before: Sequence[Array], after: Sequence[Array], uplo: str = "L") -> float:
    """The backward error of a solve with the factors."""
    from scipy.linalg import get_lapack_funcs

    half = triangle(before[0], uplo)
    a, n = half + half.T - np.diag(half.diagonal()), len(half)
    factors, ipiv = wide(after[0]), after[1][:n]
    if not n or not np.all((ipiv != 0) & (abs(ipiv) <= n)):
        return math.inf if n else 0.0
    b = np.cos(np.arange(n)).astype(a.dtype)[:, None]
    x, _ = get_lapack_funcs("sytrs", (factors,))(factors, ipiv, b, lower=UPLO[uplo] == b"L")
    return relative_error(a @ x, b, abs(a) @ abs(x))
