"""The shapes of built-in kernels' operands, so that they can be cut from an arena.

This is only a short cut past `Codelet.inputs`. A kernel that is not listed is calibrated too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from perfcal.measure.records import Target
from perfcal_runtime import kernels
from perfcal_runtime.codelets import Shape
from perfcal_runtime.kernels.qr import along


class Layout(NamedTuple):
    shapes: tuple[tuple[int, int], ...]
    dominant: bool = False  # the first operand needs a large diagonal
    accumulates: bool = False  # repeated in place, its result grows no faster than the count
    pivots: int = 0  # the lengths of the vectors that follow the matrices, where there are any
    work: int = 0


def _op(rows: int, columns: int, trans: str) -> tuple[int, int]:
    return (rows, columns) if trans == "N" else (columns, rows)


def _gemm(m: int, n: int, k: int, transa: str, transb: str, **_: str) -> Layout:
    return Layout((_op(m, k, transa), _op(k, n, transb), (m, n)), accumulates=True)


def _triangular(m: int, n: int, side: str, **_: str) -> Layout:
    return Layout(((m, m) if side == "L" else (n, n), (m, n)), dominant=True)


def _rank_k(n: int, k: int, trans: str, **_: str) -> Layout:
    return Layout((_op(n, k, trans), (n, n)), accumulates=True)


def _potrf(n: int, **_: str) -> Layout:
    return Layout(((n, n),), dominant=True)


def _getrf(m: int, n: int) -> Layout:
    return Layout(((m, n),), pivots=min(m, n))


def _geqrt(m: int, n: int, ib: int) -> Layout:
    return Layout(((m, n), (ib, min(m, n))), work=ib * n)


def _gemqrt(m: int, n: int, k: int, ib: int, side: str, **_: str) -> Layout:
    rows, width = along(m, n, side)
    return Layout(((rows, k), (ib, k), (m, n)), work=ib * width)


def _tpqrt(m: int, n: int, ib: int, **_: int) -> Layout:
    return Layout(((n, n), (m, n), (ib, n)), work=ib * n)


def _tpmqrt(m: int, n: int, k: int, ib: int, side: str, **_: object) -> Layout:
    rows, width = along(m, n, side)
    return Layout(((rows, k), (ib, k), along(k, width, side), (m, n)), work=ib * width)


_LAYOUTS: dict[str, Callable[..., Layout]] = {
    "gemm": _gemm,
    "trsm": _triangular,
    "trmm": _triangular,
    "syrk": _rank_k,
    "herk": _rank_k,
    "potrf": _potrf,
    "getrf": _getrf,
    "geqrt": _geqrt,
    "gemqrt": _gemqrt,
    "tpqrt": _tpqrt,
    "tpmqrt": _tpmqrt,
}


def uses_stock(target: Target) -> bool:
    name = target.key.kernel
    return name[1:] in _LAYOUTS and kernels.find(name) is target.kernel


def layout_of(target: Target, shape: Shape) -> Layout:
    return _LAYOUTS[target.key.kernel[1:]](**target.named(shape), **target.flags)
