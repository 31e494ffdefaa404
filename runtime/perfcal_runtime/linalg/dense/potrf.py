"""The tile Cholesky factorisation (potrf).

Where it costs no parallelism, several tiles of one column are updated in a single gemm. BLAS packs
both of its inputs at every call, and such a stack shares the packing of one of them, which is about
a tenth of a tile's time. Only tiles on the host lie next to each other, and only among equal
workers is nothing lost by placing them together.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from perfcal_runtime import kernels
from perfcal_runtime.codelets import RW, Codelet, Implementation, R, Shape
from perfcal_runtime.linalg.arguments import require_few_tasks, require_square, working_dtype
from perfcal_runtime.linalg.dense.tile_tasks import gemm_tasks, trsm_tasks
from perfcal_runtime.linalg.dense.triangles import require_lower_array
from perfcal_runtime.linalg.elementwise import KEEP_TRIANGLE, ZERO
from perfcal_runtime.linalg.graph import TaskGraph
from perfcal_runtime.linalg.grid import LOWER, UPPER, Grid, tile_count
from perfcal_runtime.linalg.job import Job
from perfcal_runtime.linalg.tiled import Matrix, as_operand, as_result, tile_for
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
        for i, j in factor.positions(UPPER):
            if i == j:  # last, since cuSOLVER may use the other triangle as a workspace
                job.graph.add(KEEP_TRIANGLE, factor.tiles[i, j], args={"uplo": factor.uplo(True)})
            elif overwrite:
                job.graph.add(ZERO, factor.tiles[i, j])
        job.keep(factor)
    return as_result(job.result(factor), a)


def cholesky_tasks(order: int, tile: int) -> int:
    count = tile_count(order, tile)
    return count * (count + 1) * (count + 2) // 6


def _factorise(runtime: Runtime, graph: TaskGraph, a: Grid) -> None:
    potrf, herk = kernels.for_dtype("potrf", a.dtype), kernels.for_dtype("herk", a.dtype)
    uplo, tiles, count = a.uplo(True), a.tiles, len(a.tiles)
    downdate = {"uplo": uplo, "trans": "C" if a.transposed else "N", "alpha": -1}
    divide = trsm_tasks(graph, a.conj(), LOWER, a.T)  # X L^H = B, transposed
    subtract = gemm_tasks(graph, a, a.op("C"), a, -1, 1)
    subtract_stack = stacked_update_tasks(graph, a)
    for k in range(count):
        height = stack_height(runtime, a.blocks[0], (count - k - 1) * (count - k - 2) // 2)
        graph.add(potrf, tiles[k, k], args={"uplo": uplo, "offset": k * a.blocks[0]})
        for i in range(k + 1, count):
            divide(k, i)
        for j in range(k + 1, count):
            graph.add(herk, tiles[j, k], tiles[j, j], args=downdate)
            # From the bottom, so that a stack waits for few of those of the step before.
            for stop in range(count, j + 1, -height)[::-1]:
                rows = range(max(stop - height, j + 1), stop)
                if len(rows) == 1:
                    subtract(rows[0], j, k)
                else:
                    subtract_stack(rows, j, k)


def stack_height(runtime: Runtime, tile: int, tiles: int) -> int:
    """How many tiles one gemm updates, in a step that updates `tiles` of them."""
    scheduler = session_of(runtime).scheduler
    if scheduler.coherence is not None or len(runtime.workers) > 1:
        return 1
    spare = tiles // (TASKS_PER_WORKER * len(scheduler.platform.workers))
    return max(1, min(MOST_TILES, MOST_ROWS // tile, spare))


def stacked_update_tasks(graph: TaskGraph, a: Grid) -> Callable[[range, int, int], None]:
    """A function of (rows, j, k) that adds a[rows, j] -= a[rows, k] a[j, k]^H."""
    gemm, tiles = kernels.for_dtype("gemm", a.dtype), a.tiles
    transa, transb = "CN" if a.transposed else "NC"
    args = {"transa": transa, "transb": transb, "alpha": -1, "beta": 1}

    def add(rows: range, j: int, k: int) -> None:
        stack = slice(rows.start, rows.stop)
        kernel = _stacked(gemm, len(rows), a.transposed)
        graph.add(kernel, tiles[j, k], *tiles[stack, k], *tiles[stack, j], args=args)

    return add


@functools.cache
def _stacked(gemm: Codelet, count: int, transposed: bool) -> Codelet:
    """The same kernel and models, on the shared tile, the stack that is read, and that written."""
    axis = int(transposed)

    def arranged(shared: Any, parts: Sequence[Any], join: Callable[..., Any]) -> tuple[Any, ...]:
        read, written = join(parts[:count], axis), join(parts[count:], axis)
        return (shared, read, written) if transposed else (read, shared, written)

    def function(shared: NDArray[Any], *parts: NDArray[Any], **args: Any) -> None:
        gemm(*arranged(shared, parts, _joined), **args)

    def sizes(shared: Shape, *parts: Shape, **args: Any) -> Sequence[int]:
        assert gemm.sizes is not None
        return gemm.sizes(*arranged(shared, parts, _joined_shape), **args)

    return dataclasses.replace(
        gemm,
        modes=(R,) * (1 + count) + (RW,) * count,
        implementations=[Implementation("cpu", function)],
        sizes=sizes,
    )


def _joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    length = sum([shape[axis] for shape in shapes])
    return (shapes[0][0], length) if axis else (length, shapes[0][1])


def _joined(tiles: Sequence[NDArray[Any]], axis: int) -> NDArray[Any]:
    """One view of neighbouring tiles of one matrix."""
    shape = _joined_shape([tile.shape for tile in tiles], axis)
    return as_strided(tiles[0], shape, tiles[0].strides)
