"""The tile QR factorisation, and products with its Q."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from perfcal_runtime.errors import InputError
from perfcal_runtime.linalg.arguments import (
    dimensions,
    flag,
    require_few_tasks,
    require_length,
    working_dtype,
)
from perfcal_runtime.linalg.dense import qr_tasks
from perfcal_runtime.linalg.dense.qr_tasks import TREES, EliminationStep, QrPanel
from perfcal_runtime.linalg.grid import Grid, tile_count
from perfcal_runtime.linalg.job import Job, Operand
from perfcal_runtime.linalg.operands import (
    Matrix,
    as_operand,
    as_operand_or_vector,
    as_result,
    given_tile,
    tile_for,
)
from perfcal_runtime.linalg.tiled import TiledMatrix, grid_of, usable_grid
from perfcal_runtime.runtime import Runtime


class Reflectors(NamedTuple):
    """The contents of a QR factorisation."""

    packed: Any  # R over the reflectors: an array or a tiled matrix
    panels: Sequence[tuple[Sequence[EliminationStep], Operand]]
    tile: int

    def operand(self, runtime: Runtime) -> Operand:
        return as_operand(runtime, self.packed, "the factorisation")

    def grids(self, job: Job, dtype: np.dtype[Any]) -> tuple[Grid, list[QrPanel]]:
        """The packed matrix and its panels, for a column-major job to read."""
        packed = job.readable(self.operand(job.runtime), None, dtype, (self.tile, self.tile))
        return packed, [
            QrPanel(steps, job.readable(t, None, dtype, (t.shape[0], t.shape[1] // len(steps))))
            for steps, t in self.panels
        ]


class QR:
    """A QR factorisation, as `qr` gives it. Q is square, and is kept as Householder reflectors.

    The factorisation of an array is made of arrays, and serves any runtime. That of a tiled matrix
    stays in its runtime.
    """

    def __init__(
        self, packed: Any, panels: Sequence[tuple[Sequence[EliminationStep], Operand]], tile: int
    ) -> None:
        self._packed = packed  # R over the reflectors: an array or a tiled matrix
        self._panels = panels
        self.shape: tuple[int, int] = packed.shape
        self.dtype: np.dtype[Any] = packed.dtype
        self.tile = tile

    def __repr__(self) -> str:
        return f"<QR of {dimensions(self.shape)} {self.dtype}, tile {self.tile}>"

    @cached_property
    def r(self) -> Any:
        """The upper triangular factor, min(m, n) x n. It is made on first use."""
        if not isinstance(self._packed, TiledMatrix):
            return np.triu(self._packed[: min(self.shape)])
        runtime = grid_of(self._packed).runtime
        with Job(runtime, []) as job:
            r = qr_tasks.copy_r(job, usable_grid(self._packed, runtime, "the factorisation"))
            job.keep(r)
        return TiledMatrix(r)

    def free(self) -> None:
        """Free the reflectors of a tiled matrix's factorisation. `r` stays valid."""
        if isinstance(self._packed, TiledMatrix):
            self._packed.free()
            for _, t in self._panels:
                as_result(t).free()
            self._panels = ()


def reflectors_of(factors: QR) -> Reflectors:
    return Reflectors(factors._packed, factors._panels, factors.tile)  # noqa: SLF001


def qr(
    runtime: Runtime,
    a: Matrix,
    *,
    tile: int | None = None,
    tree: str | None = None,
    overwrite: bool = False,
) -> QR:
    """The factorisation `a = Q R` of a matrix of any shape.

    tree: how each column of tiles is reduced, `flat` or `binary`. By default, by flat trees joined
        by a binary one, as many as the workers need.
    overwrite: lets the factorisation take the place of `a`.
    """
    matrix = as_operand(runtime, a, "a")
    if tree is not None and tree not in TREES:
        raise InputError(f"tree must be {' or '.join(TREES)}, or left out, not {tree!r}")
    dtype = working_dtype(matrix.dtype)
    size = tile_for(runtime, tile, qr, [matrix], tree=tree, overwrite=bool(overwrite))
    tasks = qr_tasks.count_qr_tasks(matrix.shape, size)
    require_few_tasks(2 * tasks if tree == "binary" else tasks, size)
    with Job(runtime, [matrix], column_major=True) as job:
        packed = job.writable(matrix, "a", dtype, (size, size), overwrite=overwrite)
        job.end_checks()
        panels = qr_tasks.factorise(job, packed, tree)
        job.keep(packed, *[panel.t for panel in panels])
    kept = [(panel.steps, job.result(panel.t)) for panel in panels]
    return QR(as_result(job.result(packed), a), kept, size)


def apply_q(
    runtime: Runtime,
    factors: QR,
    c: Matrix,
    *,
    side: str = "L",
    trans: str = "N",
    overwrite: bool = False,
) -> Any:
    """`op(Q) c` (side L) or `c op(Q)` (side R), for the m x m Q of `qr`. `c` may be a vector.

    trans: N, or C for the conjugate transpose. For a real Q, T means the same.
    overwrite: lets the result take the place of `c`.
    """
    if not isinstance(factors, QR):
        raise InputError(f"factors must be what qr returns, not {type(factors).__name__}")
    side = flag("side", side, "LR")
    trans = (
        "N" if flag("trans", trans, "NC" if factors.dtype.kind == "c" else "NTC") == "N" else "C"
    )
    reflectors = reflectors_of(factors)
    packed, order = reflectors.operand(runtime), factors.shape[0]
    given, vector = as_operand_or_vector(runtime, c, "c", row=side == "R")
    others = require_length(given.shape, "c", side, order, f"Q is {order} x {order}")
    size, dtype = factors.tile, working_dtype(factors.dtype, given.dtype)
    given_tile(size, [given])
    require_few_tasks(
        sum(len(steps) for steps, _ in reflectors.panels) * tile_count(others, size), size
    )
    with Job(runtime, [packed, given], column_major=True) as job:
        product = job.writable(given, "c", dtype, (size, size), overwrite=overwrite)
        vectors, panels = reflectors.grids(job, dtype)
        job.end_checks()
        qr_tasks.multiply(job, vectors, panels, product, side, trans)
        job.keep(product)
    return as_result(job.result(product), c, vector=vector)
