"""The grid: a matrix as the tile algorithms see it, whichever way round it is stored."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.core.handles import Handle
from perfcal_runtime.runtime import Runtime

Pair = tuple[int, int]


def tile_count(length: int, tile: int) -> int:
    return -(-length // tile)


class Triangle(NamedTuple):
    """The half of a matrix that a routine refers to."""

    lower: bool
    unit: bool = False  # whether the diagonal is taken to be ones, and not read

    @property
    def T(self) -> Triangle:
        return Triangle(not self.lower, self.unit)

    def mask(self, rows: int, columns: int) -> NDArray[np.bool_]:
        if self.lower:
            return np.tri(rows, columns, -self.unit, dtype=bool)
        return np.tri(columns, rows, -self.unit, dtype=bool).T


LOWER, UPPER = Triangle(lower=True), Triangle(lower=False)


@dataclass(frozen=True, eq=False)
class Grid:
    """The tiles of a handle, or of its transpose or conjugate.

    `shape`, `blocks` and `tiles[i, j]` describe the matrix that is meant. The handles hold it as
    it is stored, and `flag` tells BLAS how to get from one to the other. So a row-major array is
    the transposed grid of a column-major one, and needs no copy.
    """

    runtime: Runtime
    root: Handle
    tiles: NDArray[np.object_]
    blocks: Pair  # the shape of a whole tile
    transposed: bool = False
    conjugated: bool = False

    @classmethod
    def cut(cls, runtime: Runtime, root: Handle, blocks: Pair, transposed: bool = False) -> Self:
        stored = blocks[::-1] if transposed else blocks
        counts = tuple(map(tile_count, root.shape, stored))
        if counts == (1, 1) or 0 in counts:
            tiles = np.full(counts, root, dtype=object)
        else:
            tiles = runtime.partition(root, stored)
        return cls(runtime, root, tiles.T if transposed else tiles, blocks, transposed)

    @property
    def shape(self) -> Pair:
        rows, columns = self.root.shape
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.root.dtype

    @property
    def T(self) -> Self:
        blocks, transposed = self.blocks[::-1], not self.transposed
        return type(self)(
            self.runtime, self.root, self.tiles.T, blocks, transposed, self.conjugated
        )

    def conj(self) -> Self:
        return replace(self, conjugated=not self.conjugated) if self.dtype.kind == "c" else self

    def op(self, trans: str) -> Self:
        """What BLAS calls op(A), for N, T or C."""
        return self if trans == "N" else self.T if trans == "T" else self.T.conj()

    @property
    def flag(self) -> str:
        assert self.transposed or not self.conjugated, "BLAS cannot conjugate alone"
        return "C" if self.conjugated else "T" if self.transposed else "N"

    def uplo(self, lower: bool) -> str:
        """The stored triangle that holds the lower, or else the upper, one."""
        return "L" if lower != self.transposed else "U"

    def positions(self, part: Triangle | None = None) -> Iterator[Pair]:
        """The indices of the tiles that meet `part`."""
        rows, columns = self.tiles.shape
        for j in range(columns):
            first = j if part is not None and part.lower else 0
            last = min(j + 1, rows) if part is not None and not part.lower else rows
            for i in range(first, last):
                yield i, j
