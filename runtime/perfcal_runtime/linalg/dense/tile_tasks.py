"""Turns operations on tiles of grids into BLAS calls on the tiles as they are stored.

A kernel writes a column-major operand. Where that grid is transposed, so is the whole operation.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from perfcal_runtime import kernels
from perfcal_runtime.codelets import Codelet, R, W
from perfcal_runtime.linalg.graph import TaskGraph
from perfcal_runtime.linalg.grid import Grid, Triangle


def gemm_tasks(
    graph: TaskGraph, a: Grid, b: Grid, c: Grid, alpha: complex, beta: complex
) -> Callable[[int, int, int], None]:
    """A function of (i, j, k) that adds c[i, j] = alpha a[i, k] b[k, j] + beta c[i, j]."""
    if c.transposed:
        mirrored = gemm_tasks(graph, b.T, a.T, c.T, alpha, beta)
        return lambda i, j, k: mirrored(j, i, k)
    kernel = kernels.for_dtype("gemm", c.dtype)
    kernel = kernel if beta else _without_reading_c(kernel)
    args = {"transa": a.flag, "transb": b.flag, "alpha": alpha, "beta": beta}
    left, right, out = a.tiles, b.tiles, c.tiles
    return lambda i, j, k: graph.add(kernel, left[i, k], right[k, j], out[i, j], args=args)


def trsm_tasks(graph: TaskGraph, a: Grid, part: Triangle, b: Grid) -> Callable[[int, int], None]:
    """A function of (k, j) that adds b[k, j] = inv(a[k, k]) b[k, j], for a triangular a."""
    kernel = kernels.for_dtype("trsm", b.dtype)
    args = {
        "side": "R" if b.transposed else "L",
        "uplo": a.uplo(part.lower),
        "transa": a.T.flag if b.transposed else a.flag,
        "diag": "U" if part.unit else "N",
    }
    return lambda k, j: graph.add(kernel, a.tiles[k, k], b.tiles[k, j], args=args)


@functools.cache
def _without_reading_c(gemm: Codelet) -> Codelet:
    """The same kernel and models for beta = 0, where c need not travel to a GPU first."""
    return dataclasses.replace(gemm, modes=(R, R, W))
