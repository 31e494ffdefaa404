"""The kernels of BLAS levels 1 and 2, and geadd. They run on CPU workers only.

A vector is located as a matrix of one row, whose leading dimension is the vector's increment.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from perfcal_runtime.codelets import RW, Codelet, OperandSpec, R, RequiredArgs, Shape, W
from perfcal_runtime.devices.base import Array
from perfcal_runtime.devices.kinds import current_backend
from perfcal_runtime.kernels.checks import (
    hermitian,
    op,
    relative_error,
    triangle,
    update_error,
    wide,
)
from perfcal_runtime.kernels.define import (
    DIAG,
    PIVOT,
    UPLO,
    Precision,
    define,
    from_signature,
    shape_error,
)

Arrays = Sequence[Array]

_FACTOR = RequiredArgs(frozenset({"alpha"}), 'needs its factor, as in args={"alpha": 2.0}')
_ANGLE = RequiredArgs(
    frozenset({"c", "s"}), 'needs its cosine and sine, as in args={"c": 0.6, "s": 0.8}'
)


def gemv(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}gemv", precision.dtype
    op_a = precision.transposes("trans", "N")

    def sizes(a: Shape, x: Shape, y: Shape, trans: str = "N", **_: Any) -> Shape:
        if len(x) == len(y) == 1 and a == (y + x if op_a[trans] == b"N" else x + y):
            return a
        raise shape_error(name, "a is m x n, and op(a) takes the vector x to the vector y", a, x, y)

    def run(
        a: Array, x: Array, y: Array, *, trans: str = "N", alpha: complex = 1, beta: complex = 1
    ) -> None:
        """y = alpha op(a) x + beta y"""
        m, n = sizes(a.shape, x.shape, y.shape, trans)
        backend = current_backend()
        pa, lda = backend.locate(a, dtype)
        at_x, at_y = backend.locate(x[None], dtype), backend.locate(y[None], dtype, True)
        if m and n:
            backend.routines[name](op_a[trans], m, n, alpha, pa, lda, *at_x, beta, *at_y)
        else:
            y[...] = beta * y if beta else 0  # BLAS would return without scaling it

    def operands(m: int, n: int, trans: str = "N", **_: Any) -> list[OperandSpec]:
        x, y = (n, m) if op_a[trans] == b"N" else (m, n)
        return [OperandSpec(shape, dtype) for shape in ((m, n), (x,), (y,))]

    def check(
        before: Arrays, after: Arrays, trans: str = "N", alpha: complex = 1, beta: complex = 1
    ) -> float:
        a, x, y = before
        return update_error(after[2], alpha * op(wide(a), trans) @ x, beta, y)

    return define(
        name,
        run,
        (R, R, RW),
        dims="m n",
        flags=(op_a,),
        beta=True,
        sizes=sizes,
        operands=operands,
        repeatable=True,
        flops=lambda m, n, **_: 2.0 * precision.weight * m * n,
        terms=lambda **_: ["m*n"],
        check=check,
    )


def trsv(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}trsv", precision.dtype
    op_a = precision.transposes("trans", "N")

    def sizes(a: Shape, x: Shape, **_: Any) -> Shape:
        if len(x) == 1 and a == x + x:
            return x
        raise shape_error(name, "a is n x n and x is a vector of n", a, x)

    def run(a: Array, x: Array, *, uplo: str = "L", trans: str = "N", diag: str = "N") -> None:
        """x = inv(op(a)) x"""
        (n,) = sizes(a.shape, x.shape)
        backend = current_backend()
        pa, lda = backend.locate(a, dtype)
        at_x = backend.locate(x[None], dtype, True)
        if n:
            backend.routines[name](UPLO[uplo], op_a[trans], DIAG[diag], n, pa, lda, *at_x)

    def check(
        before: Arrays, after: Arrays, uplo: str = "L", trans: str = "N", diag: str = "N"
    ) -> float:
        return relative_error(op(triangle(before[0], uplo, diag), trans) @ after[1], before[1])

    return define(
        name,
        run,
        (R, RW),
        dims="n",
        flags=(UPLO, op_a, DIAG),
        sizes=sizes,
        operands=lambda n, **_: [OperandSpec((n, n), dtype, "dominant"), OperandSpec((n,), dtype)],
        repeatable=True,
        flops=lambda n, **_: 1.0 * precision.weight * n * n,
        terms=lambda **_: ["n*n"],
        check=check,
    )


def scal(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}scal", precision.dtype

    # Libraries return at once for alpha = 1, so the default, which calibration times, is -1.
    def run(x: Array, *, alpha: complex = -1) -> None:
        """x = alpha x"""
        (n,) = _same_shape(name, 1, x.shape)
        backend = current_backend()
        at_x = backend.locate(x[None], dtype, True)
        if n:
            backend.routines[name](n, alpha, *at_x)

    def check(before: Arrays, after: Arrays, alpha: complex = -1) -> float:
        return relative_error(after[0], alpha * wide(before[0]))

    flops = 6.0 if precision.is_complex else 1.0
    return _elementwise(
        precision, name, run, (RW,), "n", check=check, flops=lambda n: flops * n, required=_FACTOR
    )


def copy(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}copy", precision.dtype

    def run(x: Array, y: Array) -> None:
        """y = x"""
        (n,) = _same_shape(name, 1, x.shape, y.shape)
        backend = current_backend()
        at_x, at_y = backend.locate(x[None], dtype), backend.locate(y[None], dtype, True)
        if n:
            backend.routines[name](n, *at_x, *at_y)

    def check(before: Arrays, after: Arrays) -> float:
        return relative_error(after[1], before[0])

    return _elementwise(precision, name, run, (R, W), "n", check=check)


def axpy(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}axpy", precision.dtype

    def run(x: Array, y: Array, *, alpha: complex = 1) -> None:
        """y += alpha x"""
        (n,) = _same_shape(name, 1, x.shape, y.shape)
        backend = current_backend()
        at_x, at_y = backend.locate(x[None], dtype), backend.locate(y[None], dtype, True)
        if n:
            backend.routines[name](n, alpha, *at_x, *at_y)

    def flops(n: int) -> float:
        return 2.0 * precision.weight * n

    return _elementwise(precision, name, run, (R, RW), "n", check=_check_sum, flops=flops)


def geadd(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}geadd", precision.dtype

    def run(a: Array, b: Array, *, alpha: complex = 1) -> None:
        """b += alpha a. BLAS has no such routine, so this is NumPy's loop on every CPU worker."""
        _same_shape(name, 2, a.shape, b.shape)
        if a.dtype != dtype or b.dtype != dtype:
            raise TypeError(f"the operands are {a.dtype} and {b.dtype} where {dtype} is needed")
        if alpha not in (1, -1):
            a, alpha = alpha * a, 1
        current_backend().accumulate(np.add if alpha == 1 else np.subtract, b, a)

    def flops(m: int, n: int) -> float:
        return (2.0 if precision.is_complex else 1.0) * m * n

    return _elementwise(
        precision, name, run, (R, RW), "m n", check=_check_sum, flops=flops, routine=None
    )


def _check_sum(before: Arrays, after: Arrays, alpha: complex = 1) -> float:
    return update_error(after[1], alpha * wide(before[0]), 1, before[1])


def _same_shape(name: str, axes: int, *shapes: Shape) -> Shape:
    if len(shapes[0]) != axes or shapes[0] != shapes[-1]:
        raise shape_error(
            name, f"they are {'vectors' if axes == 1 else 'matrices'} of one size", *shapes
        )
    return shapes[0]


def _elementwise(
    precision: Precision, name: str, run: Any, modes: Any, dims: str, **description: Any
) -> Codelet:
    axes = dims.split()

    def operands(**sizes: int) -> list[OperandSpec]:
        shape = tuple(sizes[axis] for axis in axes)
        return [OperandSpec(shape, precision.dtype) for _ in modes]

    return define(
        name,
        run,
        modes,
        dims=dims,
        sizes=lambda *shapes, **_: _same_shape(name, len(axes), *shapes),
        operands=operands,
        repeatable=True,
        terms=lambda **_: ["*".join(axes)],
        **description,
    )


def swap(precision: Precision) -> Codelet:
    def check(before: Arrays, after: Arrays) -> float:
        return relative_error(np.array(after), np.array(before[::-1]))

    return from_signature(
        precision,
        "swap",
        {"x": RW, "y": RW},
        rule="they are vectors of one size",
        sizes=lambda x, *_: x,
        operands=lambda n: precision.random((n,), (n,)),
        repeatable=True,
        terms=["n"],
        check=check,
    )


def rot(precision: Precision) -> Codelet:
    """x, y = c x + s y, c y - s x, for real c and s."""
    cosine, sine = 0.6, 0.8  # a rotation that changes every element, and keeps their scale

    def check(before: Arrays, after: Arrays, c: float = cosine, s: float = sine) -> float:
        return relative_error(np.array(after), np.array([[c, s], [-s, c]]) @ np.array(before))

    return from_signature(
        precision,
        "rot",
        {"x": RW, "y": RW},
        rule="they are vectors of one size",
        sizes=lambda x, *_: x,
        operands=lambda n: precision.random((n,), (n,)),
        scalars={"c": cosine, "s": sine},
        required=_ANGLE,
        repeatable=True,
        flops=lambda n: (12.0 if precision.is_complex else 6.0) * n,
        terms=["n"],
        check=check,
    )


def rscal(precision: Precision) -> Codelet:
    """x = alpha x, for a real alpha."""

    def check(before: Arrays, after: Arrays, alpha: float = -1) -> float:
        return relative_error(after[0], alpha * wide(before[0]))

    return from_signature(
        precision,
        "rscal",
        {"x": RW},
        rule="x is a vector",
        sizes=lambda x, *_: x,
        operands=lambda n: precision.random((n,)),
        scalars={"alpha": -1},  # libraries skip a scaling by 1
        required=_FACTOR,
        repeatable=True,
        flops=lambda n: 2.0 * n,
        terms=["n"],
        check=check,
    )


def dot(precision: Precision) -> Codelet:
    """result = x^H y"""
    return _inner_product(precision, "dot", np.vdot)


def dotu(precision: Precision) -> Codelet:
    """result = x^T y"""
    return _inner_product(precision, "dotu", np.dot)


def _inner_product(precision: Precision, family: str, product: Callable[..., Any]) -> Codelet:
    def check(before: Arrays, after: Arrays) -> float:
        x, y = map(wide, before[:2])
        return relative_error(after[2], product(x, y), np.sqrt(abs(x) ** 2 @ abs(y) ** 2))

    result = OperandSpec((1,), precision.dtype, "workspace")
    return _reduction(precision, family, "xy", result, check, 2 * precision.weight)


def nrm2(precision: Precision) -> Codelet:
    def check(before: Arrays, after: Arrays) -> float:
        return relative_error(after[1], np.linalg.norm(wide(before[0])))

    result = OperandSpec((1,), precision.real_dtype, "workspace")
    return _reduction(precision, "nrm2", "x", result, check, 4 if precision.is_complex else 2)


def asum(precision: Precision) -> Codelet:
    def check(before: Arrays, after: Arrays) -> float:
        return relative_error(after[1], _magnitudes(before[0]).sum())

    result = OperandSpec((1,), precision.real_dtype, "workspace")
    return _reduction(precision, "asum", "x", result, check, 2 if precision.is_complex else 1)


def iamax(precision: Precision) -> Codelet:
    """result = the place of the largest element, counted from 1."""

    def check(before: Arrays, after: Arrays) -> float:
        magnitudes, place = _magnitudes(before[0]), int(after[1][0])
        if not 1 <= place <= len(magnitudes):
            return np.inf if place or len(magnitudes) else 0.0
        return relative_error(magnitudes[place - 1], magnitudes.max())

    result = OperandSpec((1,), PIVOT, "pivots")
    return _reduction(precision, "iamax", "x", result, check, 2 if precision.is_complex else 1)


def _magnitudes(x: Array) -> Array:
    """As BLAS measures a complex number."""
    return abs(wide(x).real) + abs(wide(x).imag)


def _reduction(
    precision: Precision,
    family: str,
    vectors: str,
    result: OperandSpec,
    check: Callable[..., float],
    flops_each: int,
) -> Codelet:
    return from_signature(
        precision,
        family,
        {**dict.fromkeys(vectors, R), "result": W},
        rule="each vector has n elements, and result has one",
        sizes=lambda x, *_: x,
        operands=lambda n: [*precision.random(*[(n,) for _ in vectors]), result],
        repeatable=True,
        flops=lambda n: 1.0 * flops_each * n,
        terms=["n"],
        check=check,
    )


def ger(precision: Precision) -> Codelet:
    """a += alpha x y^T"""
    return _outer_product(precision, "ger", "T")


def gerc(precision: Precision) -> Codelet:
    """a += alpha x y^H"""
    return _outer_product(precision, "gerc", "C")


def _outer_product(precision: Precision, family: str, transpose: str) -> Codelet:
    def check(before: Arrays, after: Arrays, alpha: complex = 1) -> float:
        x, y, a = before
        return update_error(after[2], alpha * np.outer(wide(x), op(y, transpose)), 1, a)

    return from_signature(
        precision,
        family,
        {"x": R, "y": R, "a": RW},
        rule="x is a vector of m, y is a vector of n, and a is m x n",
        sizes=lambda x, y, *_: x + y,
        operands=lambda m, n: precision.random((m,), (n,), (m, n)),
        repeatable=True,
        flops=lambda m, n: 2.0 * precision.weight * m * n,
        terms=["m*n"],
        check=check,
    )


def syr(precision: Precision) -> Codelet:
    """One triangle of a += alpha x x^H, for a real alpha."""

    def check(before: Arrays, after: Arrays, uplo: str = "L", alpha: float = 1) -> float:
        x, a = before
        product = alpha * np.outer(wide(x), x.conj())
        return update_error(hermitian(after[1], uplo), product, 1, hermitian(a, uplo))

    return from_signature(
        precision,
        "syr",
        {"x": R, "a": RW},
        rule="x is a vector of n, and a is n x n",
        flags=(UPLO,),
        sizes=lambda x, *_, **__: x,
        operands=lambda n, **_: precision.random((n,), (n, n)),
        repeatable=True,
        flops=lambda n, **_: precision.weight * (n + 1.0) * n,
        terms=["n*n"],
        check=check,
    )


def symv(precision: Precision) -> Codelet:
    """y = alpha a x + beta y, for a symmetric a, or a Hermitian one if it is complex."""

    def check(
        before: Arrays, after: Arrays, uplo: str = "L", alpha: complex = 1, beta: complex = 1
    ) -> float:
        a, x, y = before
        return update_error(after[2], alpha * hermitian(a, uplo) @ x, beta, y)

    return from_signature(
        precision,
        "symv",
        {"a": R, "x": R, "y": RW},
        rule="a is n x n, and x and y are vectors of n",
        flags=(UPLO,),
        sizes=lambda a, *_, **__: a[:1],
        operands=lambda n, **_: precision.random((n, n), (n,), (n,)),
        repeatable=True,
        flops=lambda n, **_: 2.0 * precision.weight * n * n,
        terms=["n*n"],
        check=check,
    )


def trmv(precision: Precision) -> Codelet:
    """x = op(a) x"""

    def operands(n: int, **_: Any) -> list[OperandSpec]:
        return [OperandSpec((n, n), precision.dtype, "dominant"), *precision.random((n,))]

    def check(
        before: Arrays, after: Arrays, uplo: str = "L", trans: str = "N", diag: str = "N"
    ) -> float:
        return relative_error(after[1], op(triangle(before[0], uplo, diag), trans) @ before[1])

    return from_signature(
        precision,
        "trmv",
        {"a": R, "x": RW},
        rule="a is n x n and x is a vector of n",
        flags=(UPLO, precision.transposes("trans", "N"), DIAG),
        sizes=lambda a, *_, **__: a[:1],
        operands=operands,
        repeatable=True,
        flops=lambda n, **_: 1.0 * precision.weight * n * n,
        terms=["n*n"],
        check=check,
    )
