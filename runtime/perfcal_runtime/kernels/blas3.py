"""The matrix-matrix kernels of BLAS level 3."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from perfcal_runtime.codelets import RW, Codelet, OperandSpec, R, RequiredArgs, Shape
from perfcal_runtime.devices.base import Array
from perfcal_runtime.devices.kinds import current_backend
from perfcal_runtime.kernels.checks import (
    hermitian,
    op,
    random_operands,
    relative_error,
    triangle,
    update_error,
    wide,
)
from perfcal_runtime.kernels.define import (
    DIAG,
    OTHER_TRIANGLE,
    UPLO,
    Flag,
    Precision,
    define,
    from_signature,
    shape_error,
)

_SIDE = Flag("side", "RL")
Arrays = Sequence[Array]

_GEMM_FLAGS = RequiredArgs(
    frozenset({"transa", "transb"}),
    'needs its flags: give args={"transa": "N", "transb": "N"} for a @ b, '
    'or args={"transa": "N", "transb": "T"} for a @ b.T',
)


def _triangular_flags(factor: str) -> RequiredArgs:
    return RequiredArgs(
        frozenset({"side", "uplo", "transa", "diag"}),
        f'needs its flags: give args={{"side": "L", "uplo": "L", "transa": "N"}} for {factor} @ b, '
        f'or args={{"side": "R", "uplo": "L", "transa": "T"}} for b @ {factor}.T, '
        'with "uplo": "U" if a is upper triangular',
    )


def gemm(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}gemm", precision.dtype
    op_a, op_b = precision.transposes("transa", "N"), precision.transposes("transb", "T")

    def sizes(
        a: Shape, b: Shape, c: Shape, transa: str = "N", transb: str = "T", **_: Any
    ) -> Shape:
        if len(a) == 2:
            m, k = a if op_a[transa] == b"N" else a[::-1]
            if (
                len(c) == 2
                and c[0] == m
                and b == ((k, c[1]) if op_b[transb] == b"N" else (c[1], k))
            ):
                return m, c[1], k
        raise shape_error(name, "op(a) is m x k, op(b) is k x n and c is m x n", a, b, c)

    def run(
        a: Array,
        b: Array,
        c: Array,
        *,
        transa: str = "N",
        transb: str = "T",
        alpha: complex = 1,
        beta: complex = 1,
    ) -> None:
        """c = alpha op(a) op(b) + beta c"""
        m, n, k = sizes(a.shape, b.shape, c.shape, transa, transb)
        backend = current_backend()
        pa, lda = backend.locate(a, dtype)
        pb, ldb = backend.locate(b, dtype)
        pc, ldc = backend.locate(c, dtype, True)
        if m and n:
            ta, tb = op_a[transa], op_b[transb]
            backend.routines[name](ta, tb, m, n, k, alpha, pa, lda, pb, ldb, beta, pc, ldc)

    def mirror(a: Array, b: Array, c: Array, transa: str = "N", transb: str = "T", **_: Any) -> Any:
        return (b, a, c), {"transa": transb, "transb": transa}

    def operands(
        m: int, n: int, k: int, transa: str = "N", transb: str = "T", **_: Any
    ) -> list[OperandSpec]:
        a = (m, k) if op_a[transa] == b"N" else (k, m)
        b = (k, n) if op_b[transb] == b"N" else (n, k)
        return [OperandSpec(shape, dtype) for shape in (a, b, (m, n))]

    return define(
        name,
        run,
        (R, R, RW),
        dims="m n k",
        flags=(op_a, op_b),
        required=_GEMM_FLAGS,
        beta=True,
        mirror=mirror,
        sizes=sizes,
        operands=operands,
        repeatable=True,
        flops=lambda m, n, k, **_: 2.0 * precision.weight * m * n * k,
        terms=lambda **_: ["m*n*k"],
        check=_check_gemm,
    )


def _check_gemm(
    before: Arrays,
    after: Arrays,
    transa: str = "N",
    transb: str = "T",
    alpha: complex = 1,
    beta: complex = 1,
) -> float:
    a, b, c = before
    return update_error(after[2], alpha * op(wide(a), transa) @ op(wide(b), transb), beta, c)


def trsm(precision: Precision) -> Codelet:
    """b = alpha inv(op(a)) b on the left, alpha b inv(op(a)) on the right."""

    def check(before: Arrays, after: Arrays, alpha: complex = 1, **flags: str) -> float:
        return relative_error(_times(before[0], after[1], **flags), alpha * wide(before[1]))

    return _triangular(precision, "trsm", check, _triangular_flags("inv(a)"))


def trmm(precision: Precision) -> Codelet:
    """b = alpha op(a) b on the left, alpha b op(a) on the right."""

    def check(before: Arrays, after: Arrays, alpha: complex = 1, **flags: str) -> float:
        return relative_error(after[1], alpha * _times(before[0], before[1], **flags))

    return _triangular(precision, "trmm", check, _triangular_flags("a"))


def _times(
    a: Array, b: Array, side: str = "R", uplo: str = "L", transa: str = "T", diag: str = "N"
) -> Array:
    factor = op(triangle(a, uplo, diag), transa)
    return factor @ b if _SIDE[side] == b"L" else b @ factor


def _triangular(precision: Precision, family: str, check: Any, required: RequiredArgs) -> Codelet:
    name, dtype = precision.letter + family, precision.dtype
    op_a = precision.transposes("transa", "T")

    def sizes(a: Shape, b: Shape, side: str = "R", **_: Any) -> Shape:
        if len(b) == 2:
            order = b[0] if _SIDE[side] == b"L" else b[1]
            if a == (order, order):
                return b
        raise shape_error(
            name, "b is m x n, and a is m x m on the left or n x n on the right", a, b
        )

    def run(
        a: Array,
        b: Array,
        *,
        side: str = "R",
        uplo: str = "L",
        transa: str = "T",
        diag: str = "N",
        alpha: complex = 1,
    ) -> None:
        m, n = sizes(a.shape, b.shape, side)
        flags = _SIDE[side], UPLO[uplo], op_a[transa], DIAG[diag]
        backend = current_backend()
        pa, lda = backend.locate(a, dtype)
        pb, ldb = backend.locate(b, dtype, True)
        if m and n:
            backend.routines[name](*flags, m, n, alpha, pa, lda, pb, ldb)

    def mirror(a: Array, b: Array, side: str = "R", uplo: str = "L", **_: Any) -> Any:
        other_side = "R" if _SIDE[side] == b"L" else "L"
        return (a, b), {"side": other_side, "uplo": OTHER_TRIANGLE[UPLO[uplo]]}

    def operands(m: int, n: int, side: str = "R", **_: Any) -> list[OperandSpec]:
        order = m if _SIDE[side] == b"L" else n
        return [OperandSpec((order, order), dtype, "dominant"), OperandSpec((m, n), dtype)]

    def flops(m: int, n: int, side: str = "R", **_: Any) -> float:
        return float(precision.weight) * m * n * (m if _SIDE[side] == b"L" else n)

    return define(
        name,
        run,
        (R, RW),
        dims="m n",
        flags=(_SIDE, UPLO, op_a, DIAG),
        required=required,
        mirror=mirror,
        sizes=sizes,
        operands=operands,
        repeatable=True,
        flops=flops,
        terms=lambda side="R", **_: ["m*m*n" if _SIDE[side] == b"L" else "m*n*n"],
        check=check,
    )


def syrk(precision: Precision) -> Codelet:
    """One triangle of c = alpha a a^T + beta c, or with a^T a."""
    return _rank_k(precision, "syrk", "T")


def herk(precision: Precision) -> Codelet:
    """One triangle of c = alpha a a^H + beta c, or with a^H a. alpha and beta are real."""
    return _rank_k(precision, "herk", "C")


def _rank_k(precision: Precision, family: str, transposed: str) -> Codelet:
    name, dtype = precision.letter + family, precision.dtype
    op_a = precision.flag("trans", "N" + transposed)

    def sizes(a: Shape, c: Shape, trans: str = "N", **_: Any) -> Shape:
        if len(a) == 2:
            n, k = a if op_a[trans] == b"N" else a[::-1]
            if c == (n, n):
                return n, k
        raise shape_error(name, "op(a) is n x k and c is n x n", a, c)

    def run(
        a: Array,
        c: Array,
        *,
        uplo: str = "L",
        trans: str = "N",
        alpha: complex = 1,
        beta: complex = 1,
    ) -> None:
        n, k = sizes(a.shape, c.shape, trans)
        backend = current_backend()
        pa, lda = backend.locate(a, dtype)
        pc, ldc = backend.locate(c, dtype, True)
        if n:
            backend.routines[name](UPLO[uplo], op_a[trans], n, k, alpha, pa, lda, beta, pc, ldc)

    def mirror(a: Array, c: Array, uplo: str = "L", trans: str = "N", **_: Any) -> Any:
        other = transposed if op_a[trans] == b"N" else "N"
        return (a, c), {"uplo": OTHER_TRIANGLE[UPLO[uplo]], "trans": other}

    def operands(n: int, k: int, trans: str = "N", **_: Any) -> list[OperandSpec]:
        a = (n, k) if op_a[trans] == b"N" else (k, n)
        return [OperandSpec(a, dtype), OperandSpec((n, n), dtype)]

    def inputs(rng: np.random.Generator, **call: Any) -> Arrays:
        a, c = random_operands(operands, rng, **call)
        np.fill_diagonal(c, c.diagonal().real)
        return [a, c]

    def check(
        before: Arrays,
        after: Arrays,
        uplo: str = "L",
        trans: str = "N",
        alpha: complex = 1,
        beta: complex = 1,
    ) -> float:
        a = op(wide(before[0]), trans)
        product = triangle(alpha * a @ op(a, transposed), uplo)
        return update_error(triangle(after[1], uplo), product, beta, triangle(before[1], uplo))

    return define(
        name,
        run,
        (R, RW),
        dims="n k",
        flags=(UPLO, op_a),
        beta=True,
        mirror=mirror,
        sizes=sizes,
        inputs=inputs,
        operands=operands,
        repeatable=True,
        flops=lambda n, k, **_: precision.weight * (n + 1.0) * n * k,
        terms=lambda **_: ["n*n*k"],
        check=check,
    )


def symm(precision: Precision) -> Codelet:
    """c = alpha a b + beta c on the left, alpha b a + beta c on the right."""
    return _product(precision, "symm", _symmetric)


def hemm(precision: Precision) -> Codelet:
    """As symm, for a Hermitian a."""
    return _product(precision, "hemm", hermitian)


def _symmetric(a: Array, uplo: str) -> Array:
    half = triangle(a, uplo)
    return half + half.T - np.diag(half.diagonal())


def _product(precision: Precision, family: str, whole: Callable[[Array, str], Array]) -> Codelet:
    """`whole` gives the matrix that a triangle of a stands for."""

    def order(m: int, n: int, side: str) -> int:
        return m if side.upper() == "L" else n

    def operands(m: int, n: int, side: str, **_: Any) -> list[OperandSpec]:
        return precision.random((order(m, n, side),) * 2, (m, n), (m, n))

    def check(
        before: Arrays,
        after: Arrays,
        side: str = "L",
        uplo: str = "L",
        alpha: complex = 1,
        beta: complex = 1,
    ) -> float:
        a, b = whole(before[0], uplo), before[1]
        product = a @ b if side.upper() == "L" else b @ a
        return update_error(after[2], alpha * product, beta, before[2])

    return from_signature(
        precision,
        family,
        {"a": R, "b": R, "c": RW},
        rule="b and c are m x n, and a is m x m on the left or n x n on the right",
        flags=(Flag("side", "LR"), UPLO),
        sizes=lambda *shapes, **_: shapes[1],
        operands=operands,
        repeatable=True,
        flops=lambda m, n, side="L", **_: 2.0 * precision.weight * m * n * order(m, n, side),
        terms=lambda side, **_: ["m*m*n" if side == "L" else "m*n*n"],
        check=check,
    )


def syr2k(precision: Precision) -> Codelet:
    """One triangle of c = alpha (a b^T + b a^T) + beta c, or with a^T b + b^T a."""
    return _update(precision, "syr2k", "T", _symmetric)


def her2k(precision: Precision) -> Codelet:
    """One triangle of c = alpha a b^H + conj(alpha) b a^H + beta c, or with a^H b. beta is real."""
    return _update(precision, "her2k", "C", hermitian)


def _update(
    precision: Precision, family: str, transpose: str, whole: Callable[[Array, str], Array]
) -> Codelet:
    """`whole` gives the matrix that a triangle of c stands for."""

    def operands(n: int, k: int, trans: str, **_: Any) -> list[OperandSpec]:
        factor = (n, k) if trans == "N" else (k, n)
        return precision.random(factor, factor, (n, n))

    def check(
        before: Arrays,
        after: Arrays,
        uplo: str = "L",
        trans: str = "N",
        alpha: complex = 1,
        beta: complex = 1,
    ) -> float:
        half = alpha * op(wide(before[0]), trans) @ op(op(wide(before[1]), trans), transpose)
        product = half + op(half, transpose)
        return update_error(whole(after[2], uplo), product, beta, whole(before[2], uplo))

    return from_signature(
        precision,
        family,
        {"a": R, "b": R, "c": RW},
        rule="op(a) and op(b) are n x k, and c is n x n",
        flags=(UPLO, precision.flag("trans", "N" + transpose)),
        sizes=lambda a, *_, trans, **__: a if trans == "N" else a[::-1],
        operands=operands,
        repeatable=True,
        flops=lambda n, k, **_: 2.0 * precision.weight * (n + 1.0) * n * k,
        terms=["n*n*k"],
        check=check,
    )
