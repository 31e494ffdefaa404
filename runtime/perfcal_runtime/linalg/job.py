"""One call of a linalg function: its operands as grids, its tasks, and the cleaning up.

    with Job(runtime, [a, b]) as job:
        x = job.writable(b, "b", ...)   # what is written comes first,
        t = job.readable(a, "a", ...)   # so that what shares its memory gets copied
        job.end_checks()
        ...add tasks to job.graph...
        job.keep(x)
    return job.result(x)

A job with an array among its operands waits on leaving the block, for its own tasks only.
The entries of an array that is given with a name are checked to be finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.codelets import Codelet
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.core.overlap import AddressIndex
from perfcal_runtime.core.parts import HandleList
from perfcal_runtime.devices.routines import LayoutError, leading_dimension
from perfcal_runtime.errors import TaskError
from perfcal_runtime.linalg.elementwise import CHECK, CHECK_SOLUTION, COPY, ZERO
from perfcal_runtime.linalg.graph import Integers, Operands, TaskGraph, plain_error
from perfcal_runtime.linalg.grid import Grid, Pair, Triangle
from perfcal_runtime.runtime import Runtime, session_of

#: An array of two axes, or the grid of a tiled matrix.
Operand = NDArray[Any] | Grid
#: Columns that lie a multiple of this apart fall into few sets of a cache. At order 2048 that makes
#: the QR kernels 40% slower.
_CONFLICT_BYTES, _LINE_BYTES = 1024, 64


class Job:
    def __init__(
        self,
        runtime: Runtime,
        operands: Iterable[Operand],
        *,
        blocking: bool = False,
        column_major: bool = False,
        padded: bool = False,
    ) -> None:
        """A `column_major` job transposes no grid, for kernels that have no flag to undo that.

        A `padded` job's new matrices get a leading dimension that suits the caches. Any that the
        caller gets as an array must be made `contiguous`.
        """
        self._padded = padded
        self.runtime = runtime
        self.graph = TaskGraph(runtime)
        self.blocking = blocking or any(isinstance(each, np.ndarray) for each in operands)
        self.session = session_of(runtime)
        if self.blocking:
            self.session.require_not_capturing("a linalg call that waits, as one on arrays does,")
        self._column_major = column_major
        self._borrowed: list[Handle] = []
        self._temporaries: dict[Handle, None] = {}
        self._kept: list[Grid] = []
        self._left: list[Handle] = []
        self._names: list[str] = []  # of the arguments that are checked
        self._with_name = partial(_with_name, self._names)
        self._arrays: dict[Handle, NDArray[Any]] = {}  # of results, as they are stored
        self._overwritten: dict[Handle, Operand] = {}
        self._overwritten_memory = AddressIndex()

    def new(
        self,
        shape: Pair,
        dtype: np.dtype[Any],
        blocks: Pair,
        transposed: bool = False,
        *,
        contiguous: bool = False,
    ) -> Grid:
        """A matrix of zeros, which is dropped at the end unless it is kept."""
        root = self._register(shape[::-1] if transposed else shape, dtype)
        rows, may_pad = root.shape[0], self._padded and not contiguous
        if may_pad and rows > max(blocks) and not rows * dtype.itemsize % _CONFLICT_BYTES:
            root.padding = _LINE_BYTES // dtype.itemsize
        grid = self._cut(root, blocks, transposed)
        if self.session.is_capturing():  # a replay finds what the one before has left
            self.graph.add(ZERO, grid[grid.positions()])
        return grid

    def temporary(self, shape: Pair, dtype: np.dtype[Any]) -> Operands:
        """A matrix of zeros that is not cut into tiles, and is dropped at the end."""
        whole = Operands(HandleList([self._register(shape, dtype)]))
        if self.session.is_capturing():
            self.graph.add(ZERO, whole)
        return whole

    def _cut(self, root: Handle, blocks: Pair, transposed: bool) -> Grid:
        grid = Grid.cut(self.runtime, root, blocks, transposed)
        if not self.blocking:  # later tasks, and their failures, are then ordered tile by tile
            grid.parts.handles()
        return grid

    def _register(self, shape: Pair, dtype: np.dtype[Any]) -> Handle:
        what, nbytes = f"a matrix of {shape[0]:,} x {shape[1]:,}", math.prod(shape) * dtype.itemsize
        self.session.require_host_memory(what, nbytes, "work on it in parts", temporary=True)
        handle = self.runtime.register(shape=shape, dtype=dtype)
        self._temporaries[handle] = None
        return handle

    def view(self, operand: Operand, blocks: Pair) -> Grid:
        """The operand where it lies, unchecked."""
        if isinstance(operand, Grid):
            return operand
        transposed = is_row_major(operand) and not self._column_major
        root = self.session.data.borrow(operand.T if transposed else operand)
        self._borrowed.append(root)
        return self._cut(root, blocks, transposed)

    def readable(
        self,
        operand: Operand,
        name: str | None,
        dtype: np.dtype[Any],
        blocks: Pair,
        part: Triangle | None = None,
    ) -> Grid:
        """The operand in place, or a copy where BLAS cannot read it or the job will change it."""
        if not self._suits_blas(operand, dtype) or self.overwrites(operand):
            return self.copied(operand, name, dtype, blocks, part)
        grid = self.view(operand, blocks)
        self._check(operand, grid, name, part)
        return grid

    def writable(
        self,
        operand: Operand,
        name: str | None,
        dtype: np.dtype[Any],
        blocks: Pair,
        part: Triangle | None = None,
        *,
        overwrite: bool,
    ) -> Grid:
        """A copy, or with `overwrite` the operand itself if BLAS can write there."""
        free = overwrite and self.can_write(operand) and not self.overwrites(operand)
        if free and self._suits_blas(operand, dtype):
            return self.in_place(operand, name, blocks, part)
        return self.copied(operand, name, dtype, blocks, part)

    def in_place(
        self, operand: Operand, name: str | None, blocks: Pair, part: Triangle | None = None
    ) -> Grid:
        """The operand, to be changed where it lies."""
        grid = self.view(operand, blocks)
        self._overwritten[grid.root] = operand
        if isinstance(operand, np.ndarray) and grid.root.array is not None:
            self._overwritten_memory.add(grid.root)
        self._check(operand, grid, name, part)
        return grid

    def copied(
        self,
        operand: Operand,
        name: str | None,
        dtype: np.dtype[Any],
        blocks: Pair,
        part: Triangle | None = None,
    ) -> Grid:
        """A copy of the tiles that meet `part`, stored as its view would be."""
        source = self.view(operand, blocks)
        target = self.new(source.shape, dtype, blocks, source.transposed)
        self.copy(source, target, part, name if isinstance(operand, np.ndarray) else None)
        return target

    def copy(
        self, source: Grid, target: Grid, part: Triangle | None = None, name: str | None = None
    ) -> None:
        """Copy where the two overlap. Given the source's name, check its entries on the way."""
        i, j = target.positions(part)
        overlap = (i < source.counts[0]) & (j < source.counts[1])
        i, j = i[overlap], j[overlap]
        args = {
            "transposed": (source.transposed, target.transposed),
            "conjugate": source.conjugated,
            "part": part,
        }
        self._add_checked(COPY, (source[i, j], target[i, j]), args, corners(target, i, j), name)

    def expressible(self, grid: Grid, beside: Grid, part: Triangle | None = None) -> Grid:
        """The grid, or a copy if BLAS would have to conjugate it without transposing it."""
        if not grid.conjugated or grid.transposed != beside.transposed:
            return grid
        copy = self.new(grid.shape, grid.dtype, grid.blocks, grid.transposed)
        self.copy(grid, copy, part)
        return copy

    def can_write(self, operand: Operand) -> bool:
        return isinstance(operand, Grid) or self.session.can_write(operand)

    def overwrites(self, operand: Operand) -> bool:
        if isinstance(operand, Grid):
            return operand.root in self._overwritten
        return bool(self._overwritten_memory.overlapping(operand))

    def end_checks(self) -> None:
        """If the caller's data is about to be overwritten, make that await the checks so far.

        They run while the other tasks are added.
        """
        if self.blocking and self._overwritten:
            self.graph.submit()

    def keep(self, *grids: Grid) -> None:
        """Make these the results: arrays if the job waits, and otherwise tiled matrices."""
        self._kept += grids

    def keep_solution(self, grid: Grid) -> None:
        """As `keep`. An array is also checked for overflow, since it comes to the host anyway."""
        self.keep(grid)
        if self.blocking and not self._stays_tiled(grid):
            self.graph.add(CHECK_SOLUTION, grid[grid.positions()])

    def keep_tiled(self, grid: Grid) -> None:
        """Leave a new matrix in the runtime, though the job waits."""
        grid.parts.handles()
        self._left.append(grid.root)

    def result(self, grid: Grid) -> Operand:
        """After the block: what a kept grid has become."""
        if grid.root in self._overwritten:
            return self._overwritten[grid.root]
        if not self.blocking:
            return grid
        return self._arrays[grid.root].T if grid.transposed else self._arrays[grid.root]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            try:
                self._submit()
            except Exception as raised:
                error = raised
        if self.session.is_running:
            error = self._finish(error)
        if error is not None:
            raise plain_error(error) if isinstance(error, TaskError) else error

    def _submit(self) -> None:
        self.graph.submit()
        if self.blocking:
            # A join would fetch them all at the end. This way each travels once it is final.
            arrays = [grid for grid in self._kept if not self._stays_tiled(grid)]
            self.session.data.start_write_back(
                [tile for grid in arrays for tile in grid.root.leaves()]
            )

    def _finish(self, error: BaseException | None) -> BaseException | None:
        runtime = self.runtime
        kept = {grid.root for grid in self._kept} if error is None else set()
        for root in () if self.session.is_capturing() else self._temporaries:  # replays need them
            if root not in kept and root not in self._left:
                runtime.unregister(root, write_back=False)
        if not self.blocking:
            return error
        failure = self.graph.wait()
        for root in [*self._borrowed, *(root for root in self._temporaries if root in kept)]:
            with suppress(TaskError):  # it is one that the graph has seen
                if (array := runtime.unregister(root)) is not None:
                    self._arrays[root] = array
        error = error or failure
        for root in self._left if error is not None else ():
            runtime.unregister(root, write_back=False)
        self.session.scheduler.require_running()
        return error

    def _stays_tiled(self, grid: Grid) -> bool:
        return isinstance(self._overwritten.get(grid.root), Grid)

    def _suits_blas(self, operand: Operand, dtype: np.dtype[Any]) -> bool:
        if operand.dtype != dtype:
            return False
        if isinstance(operand, Grid) or self.session.is_stand_in(operand):
            return True
        return _is_column_major(operand) or _is_column_major(operand.T)

    def _check(self, operand: Operand, grid: Grid, name: str | None, part: Triangle | None) -> None:
        if name is None or isinstance(operand, Grid):
            return
        i, j = grid.positions(part)
        args = {"transposed": grid.transposed, "part": part}
        self._add_checked(CHECK, (grid[i, j],), args, corners(grid, i, j), name)

    def _add_checked(
        self,
        kernel: Codelet,
        operands: Sequence[Operands],
        args: dict[str, Any],
        each: dict[str, Any],
        name: str | None,
    ) -> None:
        """The name goes by its number, so that the products of a batch make tasks of one kind."""
        if name is None:
            self.graph.add(kernel, *operands, args=args)
            return
        each["name"] = len(self._names)
        self._names.append(name)
        self.graph.add(kernel, *operands, args=args, each=each, python_args=self._with_name)


def is_row_major(operand: Operand) -> bool:
    """Whether its rows, and not its columns, lie together in memory."""
    if isinstance(operand, Grid):
        return operand.transposed
    if 1 in operand.shape:
        return not _is_column_major(operand) and _is_column_major(operand.T)
    return abs(operand.strides[0]) > abs(operand.strides[1])


def _is_column_major(array: NDArray[Any]) -> bool:
    try:
        leading_dimension(array.shape, array.strides, array.itemsize)
    except LayoutError:
        return False
    return array.flags.aligned


def _with_name(names: Sequence[str], *, name: int, **args: Any) -> dict[str, Any]:
    return args | {"name": names[name]}


def corners(grid: Grid, i: Integers, j: Integers) -> dict[str, Integers]:
    """The `row` and the `column` at which each of these tiles starts."""
    return {"row": i * grid.blocks[0], "column": j * grid.blocks[1]}
