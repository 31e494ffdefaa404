"""The tile Cholesky factorisation (potrf).

Where it costs no parallelism, several tiles of one column are given to a single gemm or trsm. BLAS
packs its inputs at every call, and such a stack shares the packing of one of them, which is about a
tenth of a tile's time. Only tiles on the host lie next to each other, and only among equal workers
is nothing lost by placing them together.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from perfcal_runtime import kernels
from perfcal_runtime.codelets import RW, Codelet, Implementation, R, Shape
from perfcal_runtime.linalg.arguments import require_few_tasks, require_square, working_dtype
from perfcal_runtime.linalg.dense.tile_tasks import add_gemms
from perfcal_runtime.linalg.dense.triangles import require_lower_array
from perfcal_runtime.linalg.elementwise import KEEP_TRIANGLE, ZERO
from perfcal_runtime.linalg.graph import Integers, TaskGraph, runs
from perfcal_runtime.linalg.grid import LOWER, UPPER, Grid, tile_count
from perfcal_runtime.linalg.job import Job
from perfcal_runtime.linalg.operands import Matrix, as_operand, as_result, tile_for
from perfcal_runtime.native.lowering import Placeholder
from perfcal_runtime.runtime import Runtime, session_of

MOST_TILES, MOST_ROWS = 8, 4096
#: Stacks leave at least this many tasks to each worker in each step.
TASKS_PER_WORKER = 4


def cholesky(
    runtime: Runtime, a: Matrix, *, tile: int | None = None, overwrite: bool = False
) -> Any:
    """The lower triangular L with `a = L L^H`. Only the lower triangle of `a` is read.

    With `overwrite`, L takes the place of `a` where BLAS can write there.
    Raises `numpy.linalg.LinAlgError`, with the index, if `a` is not positive definite.
    """
    matrix = as_operand(runtime, a, "a")
    require_square(matrix.shape, "a")
    dtype = working_dtype(matrix.dtype)
    size = tile_for(runtime, tile, cholesky, [matrix], overwrite=bool(overwrite))
    require_few_tasks(cholesky_tasks(matrix.shape[0], size), size)
    with Job(runtime, [matrix]) as job:
        factor = job.writable(matrix, "a", dtype, (size, size), LOWER, overwrite=overwrite)
        if not isinstance(matrix, Grid):
            require_lower_array(job, matrix, "the lower triangle is read, so pass a.conj().T")
        job.end_checks()
        _factorise(runtime, job.graph, factor)
        i, j = factor.positions(UPPER)
        # Last, since cuSOLVER may use the other triangle as a workspace.
        job.graph.add(KEEP_TRIANGLE, factor[j[i == j], j[i == j]], args={"uplo": factor.uplo(True)})
        if overwrite:
            job.graph.add(ZERO, factor[i[i < j], j[i < j]])
        job.keep(factor)
    return as_result(job.result(factor), a)


def cholesky_tasks(order: int, tile: int) -> int:
    count = tile_count(order, tile)
    return count * (count + 1) * (count + 2) // 6


def _factorise(runtime: Runtime, graph: TaskGraph, a: Grid) -> None:
    potrf, herk = kernels.for_dtype("potrf", a.dtype), kernels.for_dtype("herk", a.dtype)
    uplo, count, tile = a.uplo(True), a.counts[0], a.blocks[0]
    downdate = {"uplo": uplo, "trans": "C" if a.transposed else "N", "alpha": -1}
    # Step k factorises column k, and then updates each later column j.
    steps = np.arange(count)
    k, later = runs(count - 1 - steps)
    j = k + 1 + later
    below = count - 1 - steps
    solves = _stacks(count, steps, stack_heights(runtime, tile, 2 * below))
    updates = _stacks(count, j, stack_heights(runtime, tile, below * (below - 1) // 2)[k])
    with graph.interleaved():
        offsets = {"offset": steps * tile}
        graph.add(potrf, a[steps, steps], args={"uplo": uplo}, each=offsets, at=steps * count)
        for height, i, column in solves:
            _add_solves(graph, a, height, i, column)
        graph.add(herk, a[j, k], a[j, j], args=downdate, at=k * count + j)
        for height, i, column in updates:
            _add_updates(graph, a, height, i, j[column], k[column])


def stack_heights(runtime: Runtime, tile: int, tiles: Integers) -> Integers:
    """How many tiles one call takes, in steps that have `tiles` of them to share out."""
    session = session_of(runtime)
    if session.scheduler.coherence is not None or len(session.devices) > 1:
        return np.ones_like(tiles)
    spare = tiles // (TASKS_PER_WORKER * len(session.workers))
    return np.maximum(1, np.minimum(min(MOST_TILES, MOST_ROWS // tile), spare))


def _stacks(
    count: int, columns: Integers, heights: Integers
) -> Iterator[tuple[int, Integers, Integers]]:
    """Cut the tiles below the diagonal in each of these columns into stacks of its height.

    Gives each height that results, with its stacks' first rows and their positions in `columns`.
    Stacks are cut from the bottom, so that each waits for few of those of the step before.
    """
    stacks = -(-(count - 1 - columns) // heights)
    position, stack = runs(stacks)
    stops = count - (stacks[position] - 1 - stack) * heights[position]
    tops = np.maximum(stops - heights[position], columns[position] + 1)
    for height in np.flatnonzero(np.bincount(stops - tops)).tolist():
        own = stops - tops == height
        yield height, tops[own], position[own]


def _add_solves(graph: TaskGraph, a: Grid, height: int, i: Integers, k: Integers) -> None:
    """a[i, k] = a[i, k] inv(a[k, k])^H, for stacks of this many tiles that start at each i."""
    kernel = _stacked(kernels.for_dtype("trsm", a.dtype), height, a.transposed)
    args = {"side": "L" if a.transposed else "R", "uplo": a.uplo(True), "transa": "C", "diag": "N"}
    stack = [a[i + row, k] for row in range(height)]
    graph.add(kernel, a[k, k], *stack, args=args, at=k * a.counts[0])


def _add_updates(
    graph: TaskGraph, a: Grid, height: int, i: Integers, j: Integers, k: Integers
) -> None:
    """a[i, j] -= a[i, k] a[j, k]^H, likewise."""
    at = k * a.counts[0] + j
    if height == 1:
        add_gemms(graph, (a, a.op("C"), a), (i, j, k), -1, 1, at)
        return
    kernel = _stacked(kernels.for_dtype("gemm", a.dtype), height, a.transposed)
    transa, transb = "CN" if a.transposed else "NC"
    args = {"transa": transa, "transb": transb, "alpha": -1, "beta": 1}
    stacks = [a[i + row, column] for column in (k, j) for row in range(height)]
    graph.add(kernel, a[j, k], *stacks, args=args, at=at)


@functools.cache
def _stacked(kernel: Codelet, count: int, transposed: bool) -> Codelet:
    """The same kernel and models, on a shared tile, any stack that is read, and the one written."""
    if count == 1:
        return kernel
    axis, read_count = int(transposed), count if kernel.family == "gemm" else 0

    def arranged(shared: Any, parts: Sequence[Any], join: Callable[..., Any]) -> tuple[Any, ...]:
        written = join(parts[read_count:], axis)
        if not read_count:
            return shared, written
        read = join(parts[:read_count], axis)
        return (shared, read, written) if transposed else (read, shared, written)

    def function(shared: NDArray[Any], *parts: NDArray[Any], **args: Any) -> None:
        kernel(*arranged(shared, parts, _joined), **args)

    def sizes(shared: Shape, *parts: Shape, **args: Any) -> Sequence[int]:
        assert kernel.sizes is not None
        return kernel.sizes(*arranged(shared, parts, _joined_shape), **args)

    return dataclasses.replace(
        kernel,
        modes=(R,) * (1 + read_count) + (RW,) * count,
        implementations=[Implementation("cpu", function)],
        sizes=sizes,
        native=function,
    )


def _joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    length = sum([shape[axis] for shape in shapes])
    return (shapes[0][0], length) if axis else (length, shapes[0][1])


def _joined(tiles: Sequence[NDArray[Any] | Placeholder], axis: int) -> NDArray[Any] | Placeholder:
    """One view of neighbouring tiles of one matrix."""
    shape = _joined_shape([tile.shape for tile in tiles], axis)
    if isinstance(tiles[0], Placeholder):
        return tiles[0].view(shape, tiles[0].strides)
    return as_strided(tiles[0], shape, tiles[0].strides)
