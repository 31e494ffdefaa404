"""The triangular solve, with many right-hand sides."""

from __future__ import annotations

from typing import Any

import numpy as np

from perfcal_runtime.linalg.arguments import (
    flag,
    require_few_tasks,
    require_length,
    require_square,
    working_dtype,
)
from perfcal_runtime.linalg.dense.tile_tasks import add_gemms, add_trsms
from perfcal_runtime.linalg.dense.triangles import require_lower_array, require_lower_tiles
from perfcal_runtime.linalg.elementwise import CHECK_DIAGONAL
from perfcal_runtime.linalg.graph import TaskGraph, runs
from perfcal_runtime.linalg.grid import Grid, Triangle, tile_count
from perfcal_runtime.linalg.job import Job
from perfcal_runtime.linalg.operands import (
    Matrix,
    as_operand,
    as_operand_or_vector,
    as_result,
    tile_for,
)
from perfcal_runtime.runtime import Runtime

_NAME_THE_TRIANGLE = 'give uplo="U" to use the upper triangle, or uplo="L" for the diagonal alone'


def solve_triangular(
    runtime: Runtime,
    a: Matrix,
    b: Matrix,
    *,
    side: str = "L",
    uplo: str | None = None,
    trans: str = "N",
    diag: str = "N",
    tile: int | None = None,
    overwrite: bool = False,
) -> Any:
    """The x with `op(a) x = b` (side L) or `x op(a) = b` (side R). `b` may be a vector.

    uplo: whether the lower (L) or the upper (U) triangle of `a` is meant. The other is not read.
        Left out, it is the lower one, and a matrix with data only in the upper one is refused.
    trans: N, T for the transpose, or C for the conjugate transpose.
    diag: U takes the diagonal to be ones, and does not read it.
    overwrite: lets x take the place of `b`.

    Raises `numpy.linalg.LinAlgError`, with the index, if the diagonal has a zero, and also where
    a solution that is waited for overflows.
    """
    assumed = uplo is None
    side, uplo = flag("side", side, "LR"), "L" if uplo is None else flag("uplo", uplo, "LU")
    trans, diag = flag("trans", trans, "NTC"), flag("diag", diag, "NU")
    matrix = as_operand(runtime, a, "a")
    given, vector = as_operand_or_vector(runtime, b, "b", row=side == "R")
    require_square(matrix.shape, "a")
    order = matrix.shape[0]
    others = require_length(given.shape, "b", side, order, f"a is {order} x {order}")
    dtype, part = working_dtype(matrix.dtype, given.dtype), Triangle(uplo == "L", diag == "U")
    flags = {"side": side, "uplo": uplo, "trans": trans, "diag": diag}
    size = tile_for(runtime, tile, solve_triangular, [matrix, given], **flags)
    require_few_tasks(solve_tasks(order, others, size), size)
    with Job(runtime, [matrix, given]) as job:
        x = job.writable(given, "b", dtype, (size, size), overwrite=overwrite)
        triangle = job.readable(matrix, "a", dtype, (size, size), part)
        if assumed and not isinstance(matrix, Grid):
            require_lower_array(job, matrix, _NAME_THE_TRIANGLE)
        elif assumed and isinstance(matrix, Grid) and len(x.parts):
            require_lower_tiles(job, matrix, x, _NAME_THE_TRIANGLE)
        k = np.arange(0 if part.unit or not others else triangle.counts[0])
        job.graph.add(CHECK_DIAGONAL, triangle[k, k], x[0, 0], each={"offset": k * size})
        part = part if trans == "N" else part.T
        triangle = job.expressible(triangle.op(trans), x, part)
        job.end_checks()
        if side == "L":
            substitute(job.graph, triangle, part, x)
        else:
            substitute(job.graph, triangle.T, part.T, x.T)
        job.keep_solution(x)
    return as_result(job.result(x), b, vector=vector)


def solve_tasks(order: int, others: int, tile: int) -> int:
    count = tile_count(order, tile)
    return count * (count + 1) // 2 * max(1, tile_count(others, tile))


def substitute(graph: TaskGraph, a: Grid, part: Triangle, x: Grid) -> None:
    """x = inv(a) x, forwards for a lower triangle and backwards for an upper one."""
    rows, columns = x.counts
    order = np.arange(rows) if part.lower else np.arange(rows)[::-1]
    # Each step solves for one tile, and updates those that follow it in its column.
    j, done = np.divmod(np.arange(columns * rows), max(rows, 1))
    step, ahead = runs(rows - 1 - done)
    i, k = order[done[step] + 1 + ahead], order[done]
    with graph.interleaved():
        add_trsms(graph, a, part, x, k, j, at=np.arange(len(j)))
        add_gemms(graph, (a, x, x), (i, j[step], k[step]), -1, 1, at=step)
