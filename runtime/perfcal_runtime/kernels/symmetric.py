"""The symmetric matrix-matrix kernels symm and syr2k."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from perfcal_runtime.codelets import RW, Codelet, OperandSpec, R
from perfcal_runtime.devices.base import Array
from perfcal_runtime.kernels.define import UPLO, Flag, Precision
from perfcal_runtime.kernels.from_signature import from_signature
from perfcal_runtime.kernels.operands import op, triangle, update_error, wide

Arrays = Sequence[Array]


def symm(precision: Precision) -> Codelet:
    """c = alpha a b + beta c on the left, alpha b a + beta c on the right."""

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
        half, b = triangle(before[0], uplo), before[1]
        a = half + half.T - np.diag(half.diagonal())
        product = a @ b if side.upper() == "L" else b @ a
        return update_error(after[2], alpha * product, beta, before[2])

    return from_signature(
        precision,
        "symm",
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
        half = op(wide(before[0]), trans) @ op(wide(before[1]), trans).T
        product = triangle(alpha * (half + half.T), uplo)
        return update_error(triangle(after[2], uplo), product, beta, triangle(before[2], uplo))

    return from_signature(
        precision,
        "syr2k",
        {"a": R, "b": R, "c": RW},
        rule="op(a) and op(b) are n x k, and c is n x n",
        flags=(UPLO, precision.flag("trans", "NT")),
        sizes=lambda a, *_, trans, **__: a if trans == "N" else a[::-1],
        operands=operands,
        repeatable=True,
        flops=lambda n, k, **_: 2.0 * precision.weight * (n + 1.0) * n * k,
        terms=["n*n*k"],
        check=check,
    )
