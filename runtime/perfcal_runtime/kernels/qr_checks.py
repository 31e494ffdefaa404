"""Householder reflectors in plain NumPy: operands for the QR kernels, and checks of results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from perfcal_runtime.devices.base import Array
from perfcal_runtime.kernels.operands import relative_error, triangle, wide

Arrays = Sequence[Array]


def inner_block(ib: int | None, t: Sequence[int], k: int) -> int:
    """`ib` as LAPACK allows it: at most the number of reflectors. By default, the rows of t."""
    return max(min(t[0] if ib is None else int(ib), k), 1)


def unit_lower(v: Array) -> Array:
    """The reflectors that geqrt leaves below the diagonal."""
    return triangle(v[:, : min(v.shape)], "L", "U")


def pentagon(v: Array, l: int) -> Array:
    """The reflectors that tpqrt leaves, under the identity that they imply."""
    rows, k = v.shape
    return np.vstack([np.eye(k), wide(np.triu(v, min(l, rows, k) - rows))])


def block_factors(v: Array, ib: int, like: Array) -> Array:
    """The T that makes each block I - V T V^H of any reflectors unitary."""
    k = v.shape[1]
    t = np.zeros((ib, k), like.dtype, order="F")
    for i in range(0, k, ib):
        block = v[:, i : i + ib]
        gram = block.conj().T @ block
        t[: len(gram), i : i + ib] = np.linalg.inv(np.triu(gram) - np.diag(gram.diagonal() / 2))
    return t


def apply_q(v: Array, t: Array, c: Array, ib: int | None, left: bool, adjoint: bool) -> Array:
    """op(Q) c or c op(Q), in double precision."""
    if not left:
        return apply_q(v, t, c.conj().T, ib, True, not adjoint).conj().T
    c, k = wide(c), v.shape[1]
    ib = inner_block(ib, t.shape, k)
    for i in range(0, k, ib)[:: 1 if adjoint else -1]:
        block = v[:, i : i + ib]
        kb = block.shape[1]
        factor = triangle(t[:kb, i : i + kb], "U")
        c -= block @ ((factor.conj().T if adjoint else factor) @ (block.conj().T @ c))
    return c


def check_geqrt(before: Arrays, after: Arrays, ib: int | None = None) -> float:
    a, t = after[:2]
    product = apply_q(unit_lower(a), t, np.triu(a), ib, left=True, adjoint=False)
    return relative_error(product, before[0])


def check_tpqrt(before: Arrays, after: Arrays, l: int = 0, ib: int | None = None) -> float:
    a, b, t = after[:3]
    n = b.shape[1]
    r = np.vstack([np.triu(a[:n]), np.zeros_like(b)])
    original = np.vstack([np.triu(before[0][:n]), pentagon(before[1], l)[n:]])
    return relative_error(apply_q(pentagon(b, l), t, r, ib, left=True, adjoint=False), original)


def check_gemqrt(
    before: Arrays, after: Arrays, side: str = "L", trans: str = "C", ib: int | None = None
) -> float:
    v, t, c = before[:3]
    expected = apply_q(unit_lower(v), t, c, ib, side.upper() == "L", trans.upper() != "N")
    return relative_error(after[2], expected)


def check_tpmqrt(
    before: Arrays,
    after: Arrays,
    side: str = "L",
    trans: str = "C",
    l: int = 0,
    ib: int | None = None,
) -> float:
    v, t = before[:2]
    left, k = side.upper() == "L", v.shape[1]

    def joined(a: Array, b: Array) -> Array:
        return np.vstack([a[:k], b]) if left else np.hstack([a[:, :k], b])

    expected = apply_q(pentagon(v, l), t, joined(*before[2:4]), ib, left, trans.upper() != "N")
    return relative_error(joined(*after[2:4]), expected)
