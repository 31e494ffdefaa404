"""LAPACK's gemqrt and tpmqrt, which cuSOLVER lacks, composed of gemm, trmm and geam.

Each block of reflectors is H = I - V T V^H. Applying it from the left takes three steps:

    W = V^H C        W = op(T) W        C -= V W

The triangular part of V shares its tile with someone else's data, such as R. It goes through
trmm, which reads one triangle only, so V is never copied, masked or written.

The code speaks of the left side. On the right, rows become columns and each product is mirrored.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from perfcal_runtime.devices.routines import PRECISIONS, Failure, Routine


class _Block(NamedTuple):
    """The corner of a column-major matrix on the GPU."""

    address: int
    ld: int
    itemsize: int

    def at(self, row: int, column: int) -> _Block:
        offset = (row + column * self.ld) * self.itemsize
        return _Block(self.address + offset, self.ld, self.itemsize)


class _Side:
    """Operations on groups of whole rows of the matrices that Q is applied to."""

    def __init__(
        self, routines: Mapping[str, Routine], letter: str, side: bytes, m: int, n: int
    ) -> None:
        self._gemm, self._trmm, self._geam = (
            routines[letter + family] for family in ("gemm", "trmm", "geam")
        )
        self._side, self._left = side, side == b"L"
        self._itemsize = PRECISIONS[letter].itemsize
        adjoint = b"C" if letter in "cz" else b"T"
        self.length, self._width = (m, n) if self._left else (n, m)
        # The flags that multiply by V^H and by V.
        self.into_work, self.from_work = (adjoint, b"N") if self._left else (b"N", adjoint)

    def block(self, address: int, ld: int) -> _Block:
        return _Block(address, ld, self._itemsize)

    def workspace(self, address: int, ib: int) -> _Block:
        return self.block(address, ib if self._left else self._width)

    def starts(self, trans: bytes, k: int, ib: int) -> Iterable[int]:
        """The first reflector of each block, in the order of application."""
        starts = range(0, k, ib)
        return starts if self._left == (trans != b"N") else reversed(starts)

    def row(self, block: _Block, index: int) -> _Block:
        return block.at(index, 0) if self._left else block.at(0, index)

    def add(self, target: _Block, rows: int, alpha: int, source: _Block, beta: int = 1) -> None:
        """target = alpha source + beta target"""
        if rows:
            m, n = self._shape(rows)
            self._geam(b"N", b"N", m, n, alpha, *source[:2], beta, *target[:2], *target[:2])

    def triangular(self, target: _Block, rows: int, factor: _Block, *flags: bytes) -> None:
        """target = op(factor) target, where the flags are uplo, trans and diag."""
        if rows:
            self._trmm(self._side, *flags, *self._shape(rows), 1, *factor[:2], *target[:2])

    def gather(self, w: _Block, rows: int, v: _Block, c: _Block, inner: int, beta: int = 1) -> None:
        """w = v^H c + beta w"""
        self._product(w, rows, 1, self.into_work, v, c, inner, beta)

    def scatter(self, c: _Block, rows: int, v: _Block, w: _Block, inner: int) -> None:
        """c -= v w"""
        self._product(c, rows, -1, self.from_work, v, w, inner, 1)

    def _product(
        self,
        target: _Block,
        rows: int,
        alpha: int,
        trans: bytes,
        v: _Block,
        other: _Block,
        inner: int,
        beta: int,
    ) -> None:
        if rows and inner:
            flags = (trans, b"N") if self._left else (b"N", trans)
            factors = (*v[:2], *other[:2]) if self._left else (*other[:2], *v[:2])
            self._gemm(*flags, *self._shape(rows), inner, alpha, *factors, beta, *target[:2])

    def _shape(self, rows: int) -> tuple[int, int]:
        return (rows, self._width) if self._left else (self._width, rows)


def gemqrt(
    routines: Mapping[str, Routine],
    letter: str,
    side: bytes,
    trans: bytes,
    m: int,
    n: int,
    k: int,
    ib: int,
    pv: int,
    ldv: int,
    pt: int,
    ldt: int,
    pc: int,
    ldc: int,
    work: int,
    _: Failure,
) -> None:
    """A block of V is a unit lower triangle (`head`) above a rectangle (`tail`)."""
    on = _Side(routines, letter, side, m, n)
    v, t, c, w = on.block(pv, ldv), on.block(pt, ldt), on.block(pc, ldc), on.workspace(work, ib)
    for i in on.starts(trans, k, ib):
        kb = min(ib, k - i)
        below = on.length - i - kb
        head, tail = v.at(i, i), v.at(i + kb, i)
        c_head, c_tail = on.row(c, i), on.row(c, i + kb)

        on.add(w, kb, 1, c_head, beta=0)
        on.triangular(w, kb, head, b"L", on.into_work, b"U")
        on.gather(w, kb, tail, c_tail, below)

        on.triangular(w, kb, t.at(0, i), b"U", trans, b"N")

        on.scatter(c_tail, below, tail, w, kb)
        on.triangular(w, kb, head, b"L", on.from_work, b"U")
        on.add(c_head, kb, -1, w)


def tpmqrt(
    routines: Mapping[str, Routine],
    letter: str,
    side: bytes,
    trans: bytes,
    m: int,
    n: int,
    k: int,
    l: int,
    ib: int,
    pv: int,
    ldv: int,
    pt: int,
    ldt: int,
    pa: int,
    lda: int,
    pb: int,
    ldb: int,
    work: int,
    _: Failure,
) -> None:
    """A block of V is an identity, which meets `a`, above this, which meets `b`:

    x x x x    `full` rows
    x x x x
    u u x x    `lb` rows, which start with an upper triangle
    . u x x
    """
    on = _Side(routines, letter, side, m, n)
    v, t, a, b = on.block(pv, ldv), on.block(pt, ldt), on.block(pa, lda), on.block(pb, ldb)
    w = on.workspace(work, ib)
    for i in on.starts(trans, k, ib):
        kb = min(ib, k - i)
        lb = 0 if i + 1 >= l else min(kb, l - i)
        full = min(on.length - l + i + kb, on.length) - lb
        upper, a_rows, b_last, w_last = v.at(full, i), on.row(a, i), on.row(b, full), on.row(w, lb)

        on.add(w, lb, 1, b_last, beta=0)
        on.triangular(w, lb, upper, b"U", on.into_work, b"N")
        on.gather(w, lb, v.at(0, i), b, full)
        on.gather(w_last, kb - lb, v.at(0, i + lb), b, full + lb, beta=0)
        on.add(w, kb, 1, a_rows)

        on.triangular(w, kb, t.at(0, i), b"U", trans, b"N")

        on.add(a_rows, kb, -1, w)
        on.scatter(b, full, v.at(0, i), w, kb)
        on.scatter(b_last, lb, v.at(full, i + lb), w_last, kb - lb)
        on.triangular(w, lb, upper, b"U", on.from_work, b"N")
        on.add(b_last, lb, -1, w)
