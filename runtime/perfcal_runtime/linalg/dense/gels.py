"""Least squares by tile QR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from perfcal_runtime.errors import InputError
from perfcal_runtime.linalg.arguments import (
    dimensions,
    require_few_tasks,
    require_length,
    working_dtype,
)
from perfcal_runtime.linalg.dense import geqrf
from perfcal_runtime.linalg.dense.geqrf import QR, QrPanel, reflectors_of
from perfcal_runtime.linalg.dense.rank import require_full_rank
from perfcal_runtime.linalg.dense.trsm import substitute
from perfcal_runtime.linalg.grid import LOWER, UPPER, Grid
from perfcal_runtime.linalg.job import Job
from perfcal_runtime.linalg.operands import (
    Matrix,
    as_operand,
    as_operand_or_vector,
    as_result,
    tile_for,
)
from perfcal_runtime.runtime import Runtime


def lstsq(
    runtime: Runtime,
    a: Matrix | QR,
    b: Matrix,
    *,
    tile: int | None = None,
    overwrite: bool = False,
) -> Any:
    """The x that makes `a x - b` least in norm. `b` may be a vector.

    With fewer rows than columns, it is the solution of least norm. Otherwise `a` may also be a
    factorisation that `qr` has made. `overwrite` lets `a` and `b` be used as workspace.

    Raises `numpy.linalg.LinAlgError`, with the index, if `a` does not have full rank.
    """
    matrix = reflectors_of(a).operand(runtime) if isinstance(a, QR) else as_operand(runtime, a, "a")
    given, vector = as_operand_or_vector(runtime, b, "b")
    rows, columns = matrix.shape
    others = require_length(given.shape, "b", "L", rows, f"a is {dimensions(matrix.shape)}")
    dtype = working_dtype(matrix.dtype, given.dtype)
    if isinstance(a, QR):
        if rows < columns:
            raise InputError("a has fewer rows than columns: pass the matrix itself, not its QR")
        if tile not in (None, a.tile):
            raise InputError(f"the factorisation has tile {a.tile}, not {tile}: leave tile out")
        tile = a.tile
    size = tile_for(runtime, tile, lstsq, [matrix, given], overwrite=bool(overwrite))
    widened = (max(rows, columns), min(rows, columns) + others)
    require_few_tasks(geqrf.count_qr_tasks(widened, size), size)
    blocks, eps = (size, size), float(np.finfo(working_dtype(matrix.dtype)).eps)
    with Job(runtime, [matrix, given], column_major=True, padded=True) as job:
        if rows < columns:
            grid = job.readable(matrix, "a", dtype, blocks)
            x = _least_norm(job, grid, job.copied(given, "b", dtype, blocks), eps)
        else:
            c = job.writable(given, "b", dtype, blocks, overwrite=overwrite)
            if isinstance(a, QR):
                packed, panels = reflectors_of(a).grids(job, dtype)
                job.end_checks()
            else:
                packed = job.writable(matrix, "a", dtype, blocks, overwrite=overwrite)
                job.end_checks()
                panels = geqrf.factorise(job, packed, None)
            x = _least_residual(job, packed, panels, c, eps)
        job.keep_solution(x)
    return as_result(job.result(x), vector=vector)


def _least_residual(job: Job, packed: Grid, panels: Sequence[QrPanel], b: Grid, eps: float) -> Grid:
    """x = inv(R) Q^H b"""
    r = _regular_r(job, packed, "column", eps)
    geqrf.multiply(job, packed, panels, b, "L", "C")
    x = job.new((packed.shape[1], b.shape[1]), b.dtype, b.blocks, contiguous=True)
    job.copy(b, x)
    substitute(job.graph, r, UPPER, x)
    return x


def _least_norm(job: Job, a: Grid, b: Grid, eps: float) -> Grid:
    """x = Q inv(R^H) b, where a^H = Q R"""
    packed = job.new(a.T.shape, a.dtype, a.blocks)
    job.copy(a.op("C"), packed)
    panels = geqrf.factorise(job, packed, None)
    substitute(job.graph, _regular_r(job, packed, "row", eps).op("C"), LOWER, b)
    x = job.new((a.shape[1], b.shape[1]), b.dtype, b.blocks, contiguous=True)
    job.copy(b, x)
    geqrf.multiply(job, packed, panels, x, "L", "N")
    return x


def _regular_r(job: Job, packed: Grid, line: str, eps: float) -> Grid:
    """R, checked for full rank."""
    r = geqrf.copy_r(job, packed)
    require_full_rank(job, r, packed.shape[0], line, eps)
    return r
