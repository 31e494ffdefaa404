"""The tiled matrix, which stays in the runtime between calls."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from perfcal_runtime.errors import InputError
from perfcal_runtime.linalg.arguments import (
    as_array,
    dimensions,
    require_runtime,
    tile_size,
    working_dtype,
)
from perfcal_runtime.linalg.elementwise import FILL, Entries
from perfcal_runtime.linalg.graph import plain_error
from perfcal_runtime.linalg.grid import Grid
from perfcal_runtime.linalg.job import Job, corners
from perfcal_runtime.runtime import Runtime, session_of


class TiledMatrix:
    """A matrix cut into square tiles, each of which stays wherever it was last used.

    Make one with `from_array` or `from_function`. It belongs to one runtime.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._freed = False

    @classmethod
    def from_array(cls, runtime: Runtime, array: ArrayLike, *, tile: int) -> Self:
        """A copy of the array. It waits for the copying, so the array may be changed at once."""
        require_runtime(runtime)
        source, blocks = as_array(array, "array"), (tile_size(tile),) * 2
        dtype = working_dtype(source.dtype)
        with Job(runtime, [source], column_major=True, padded=True) as job:
            grid = job.copied(source, "array", dtype, blocks)
            job.keep_tiled(grid)
        return cls(grid)

    @classmethod
    def from_function(
        cls,
        runtime: Runtime,
        function: Entries,
        *,
        shape: Sequence[int],
        tile: int,
        dtype: DTypeLike = np.float64,
    ) -> Self:
        """A matrix whose tiles the workers make. It does not wait.

        `function(rows, columns)` is given two slices, and returns that block of the matrix.
        """
        require_runtime(runtime)
        size = tile_size(tile)
        if np.shape(shape) != (2,) or not all(isinstance(n, numbers.Integral) for n in shape):
            raise InputError(f"shape must be two whole numbers, not {shape!r}")
        if not callable(function):
            raise InputError(f"function must take two slices, and {function!r} cannot be called")
        with Job(runtime, [], padded=True) as job:
            grid = job.new(
                (int(shape[0]), int(shape[1])), working_dtype(np.dtype(dtype)), (size, size)
            )
            i, j = grid.positions()
            job.graph.add(FILL, grid[i, j], args={"entries": function}, each=corners(grid, i, j))
            job.keep(grid)
        return cls(grid)

    @property
    def shape(self) -> tuple[int, int]:
        return self._grid.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._grid.dtype

    @property
    def tile(self) -> int:
        """The order of a whole tile. Those of the last row and column may be smaller."""
        return self._grid.blocks[0]

    @property
    def tiles(self) -> NDArray[np.object_]:
        """The handles of the column-major tiles, by row and column, for tasks of your own."""
        tiles = np.array(self._grid.parts.handles(), object).reshape(self._grid.parts.counts)
        return tiles.T if self._grid.transposed else tiles

    def __repr__(self) -> str:
        return f"<tiled matrix {dimensions(self.shape)} {self.dtype}, tile {self.tile}>"

    def to_array(self) -> NDArray[Any]:
        """Wait for the tasks that make the matrix, and give a copy of it.

        Raises what went wrong in them, such as LinAlgError from a factorisation.
        """
        grid = usable_grid(self, self._grid.runtime, "the tiled matrix")
        with Job(grid.runtime, [], blocking=True) as job:
            copy = job.copied(grid, None, grid.dtype, grid.blocks)
            job.keep(copy)
        return np.asarray(job.result(copy))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """`to_array`, for `np.asarray` and the functions that call it."""
        if copy is False:
            raise ValueError("a tiled matrix cannot become an array without a copy")
        return np.asarray(self.to_array(), dtype)

    def free(self) -> None:
        """Give back its memory on every device once its tasks have ended. It does not wait."""
        if not self._freed and session_of(self._grid.runtime).is_running:
            self._grid.runtime.unregister(self._grid.root, write_back=False)
        self._freed = True


def grid_of(matrix: TiledMatrix) -> Grid:
    """The grid behind a tiled matrix. It is not an attribute, since all of those are public."""
    return matrix._grid  # noqa: SLF001


def usable_grid(matrix: TiledMatrix, runtime: Runtime, name: str) -> Grid:
    """The grid of an argument that is alive, of this runtime, and not the result of a failure."""
    grid = grid_of(matrix)
    if matrix._freed:  # noqa: SLF001
        raise InputError(f"{name} has been freed")
    if grid.runtime is not runtime:
        raise InputError(f"{name} belongs to another runtime: pass it through to_array()")
    # A failure cancels nothing more once it has been reported, but the entries stay wrong.
    unreported = session_of(runtime).scheduler.failures
    for tile in grid.root.leaves():
        failure = tile.writer.failure_on(tile, writes=False) if tile.writer else None
        if failure is not None and failure not in unreported:
            raise plain_error(failure.error())
    return grid
