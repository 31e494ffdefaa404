"""The tile QR factorisation, and products with its Q."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from perfcal_runtime import codelets, kernels
from perfcal_runtime.codelets import Codelet, Implementation, Shape
from perfcal_runtime.devices.base import Array
from perfcal_runtime.devices.cpu.backend import CPU
from perfcal_runtime.errors import InputError
from perfcal_runtime.linalg.arguments import (
    dimensions,
    flag,
    require_few_tasks,
    require_length,
    working_dtype,
)
from perfcal_runtime.linalg.elementwise import KEEP_TRIANGLE
from perfcal_runtime.linalg.graph import Integers, Operands
from perfcal_runtime.linalg.grid import UPPER, Grid, Pair, tile_count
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

# The tasks of tile QR on column-major grids, and the reduction tree that orders them.
#
# The column is cut into domains. The first tile of each is factorised, and takes in the others one
# by one. The domains' triangles are then merged in pairs. One domain is the flat tree, which makes
# the fewest and the most efficient calls. One for each tile is the binary tree, the shallowest.
#
#     rows      0  1  2    3  4  5
#     FACTOR    0          3
#     SQUARE    0<-1 0<-2  3<-4 3<-5
#     TRIANGLE  0<---------3


TREES = ("flat", "binary")


class StepKind(enum.Enum):
    FACTOR = "geqrt"
    SQUARE = "tpqrt with l = 0"
    TRIANGLE = "tpqrt with l = n"


class EliminationStep(NamedTuple):
    kind: StepKind
    row: int  # the tile that is left holding the reflectors
    pivot: int  # the one that is left holding the triangle


def domain_count(tree: str | None, rows: int, columns: int, workers: int) -> int:
    """The number of flat trees for a panel of `rows` tiles, with `columns` tile columns left."""
    if tree is not None:
        return rows if tree == "binary" else 1
    # Each column of each domain is a chain of tasks. Two chains for each worker keep it busy.
    return 1 if workers == 1 else min(-(-2 * workers // columns), rows // 2)


def eliminations(rows: range, domains: int, *, short_last: bool) -> list[EliminationStep]:
    """The steps that reduce a panel. A last tile too short for a triangle heads no domain."""
    able = max(1, len(rows) - 1 if short_last else len(rows))
    domains = max(1, min(domains, able))
    heads = [rows[able * each // domains] for each in range(domains)]
    steps = []
    for head, end in itertools.pairwise([*heads, rows.stop]):
        steps.append(EliminationStep(StepKind.FACTOR, head, head))
        steps += [EliminationStep(StepKind.SQUARE, row, head) for row in range(head + 1, end)]
    while len(heads) > 1:
        pairs = zip(heads[::2], heads[1::2], strict=False)
        steps += [EliminationStep(StepKind.TRIANGLE, row, pivot) for pivot, row in pairs]
        heads = heads[::2]
    return steps


class QrPanel(NamedTuple):
    """How one column of tiles was reduced."""

    steps: Sequence[EliminationStep]
    t: Grid  # one tile for each step: the triangular factors of its block reflectors


def inner_block(width: int) -> int:
    """The inner block `ib`. A wider one makes better gemms, but adds work and memory."""
    return min(width, max(16, min(64, width // 64 * 8)))


def count_qr_tasks(shape: Pair, tile: int) -> int:
    """The tasks of a QR factorisation with a flat tree. A binary one makes up to twice as many."""
    least, most = sorted(tile_count(each, tile) for each in shape)
    return least * (least + 1) * (3 * most - least + 1) // 6


def factorise(job: Job, a: Grid, tree: str | None) -> list[QrPanel]:
    """Leave R in the upper triangle of `a`, and the reflectors below it."""
    (rows, columns), workers = a.counts, len(job.session.workers)
    work = job.temporary((inner_block(a.blocks[1]), min(a.blocks[1], a.shape[1])), a.dtype)
    panels = []
    for k in range(min(rows, columns)):
        width = min(a.tile_shape(k, k))
        domains = domain_count(tree, rows - k, columns - k, workers)
        is_short = a.tile_shape(rows - 1, k)[0] < width
        steps, ib = eliminations(range(k, rows), domains, short_last=is_short), inner_block(width)
        panel = QrPanel(steps, job.new((ib, width * len(steps)), a.dtype, (ib, width)))
        with job.graph.interleaved():
            _eliminate(job, a, k, panel, work)
            _reflect(job, a, k, panel, a, range(k + 1, columns), ("L", "C"), work)
        panels.append(panel)
    return panels


def multiply(job: Job, v: Grid, panels: Sequence[QrPanel], c: Grid, side: str, trans: str) -> None:
    """c = op(Q) c on the left or c op(Q) on the right, where trans is N or C."""
    across = c if side == "L" else c.T
    ib = max((panel.t.shape[0] for panel in panels), default=1)
    work = job.temporary((ib, min(across.blocks[1], across.shape[1])), c.dtype)
    direction = 1 if (side == "L") == (trans == "C") else -1
    for k, panel in list(enumerate(panels))[::direction]:
        with job.graph.interleaved():
            _reflect(job, v, k, panel, c, range(across.counts[1]), (side, trans), work, direction)


def copy_r(job: Job, factors: Grid) -> Grid:
    """The upper trapezoid, as a matrix of its own."""
    r = job.new((min(factors.shape), factors.shape[1]), factors.dtype, factors.blocks)
    job.copy(factors, r, UPPER)
    k = np.arange(r.counts[0])
    job.graph.add(KEEP_TRIANGLE, r[k, k], args={"uplo": "U"})
    return r


class _LikeSteps(NamedTuple):
    """The steps of a panel that have one kind, and tiles of reflectors of one shape."""

    kind: StepKind
    shape: Pair
    numbers: Integers
    rows: Integers
    pivots: Integers


def _like_steps(v: Grid, k: int, panel: QrPanel) -> Iterator[_LikeSteps]:
    last, groups = v.counts[0] - 1, dict[tuple[StepKind, bool], list[tuple[int, int, int]]]()
    for number, (kind, row, pivot) in enumerate(panel.steps):
        groups.setdefault((kind, row == last), []).append((number, row, pivot))
    for (kind, _), steps in groups.items():
        yield _LikeSteps(kind, v.tile_shape(steps[0][1], k), *np.transpose(steps))


def _eliminate(job: Job, a: Grid, k: int, panel: QrPanel, work: Operands) -> None:
    """Reduce column k. Each task's `at` is the number of its step."""
    geqrt, tpqrt = kernels.for_dtype("geqrt", a.dtype), kernels.for_dtype("tpqrt", a.dtype)
    for steps in _like_steps(a, k, panel):
        v, t = a[steps.rows, k], panel.t[0, steps.numbers]
        if steps.kind is StepKind.FACTOR:
            job.graph.add(geqrt, v, t, work, at=steps.numbers)
        else:
            kernel, args = _merging(tpqrt, steps)
            job.graph.add(kernel, a[steps.pivots, k], v, t, work, args=args, at=steps.numbers)


def _reflect(
    job: Job,
    v: Grid,
    k: int,
    panel: QrPanel,
    c: Grid,
    lines: range,
    flags: tuple[str, str],
    work: Operands,
    direction: int = 1,
) -> None:
    """Apply panel k to some columns of c, or rows on the right, given the side and the transpose.

    Each task's `at` is the number of its step, times the direction.
    """
    gemqrt, tpmqrt = kernels.for_dtype("gemqrt", c.dtype), kernels.for_dtype("tpmqrt", c.dtype)
    tiles, args = c if flags[0] == "L" else c.T, {"side": flags[0], "trans": flags[1]}
    for steps in _like_steps(v, k, panel):
        step, j = np.divmod(np.arange(len(steps.rows) * len(lines)), max(len(lines), 1))
        j, numbers, rows = j + lines.start, steps.numbers[step], steps.rows[step]
        q, at = (v[rows, k], panel.t[0, numbers]), direction * numbers
        if steps.kind is StepKind.FACTOR:
            job.graph.add(gemqrt, *q, tiles[rows, j], work, args=args, at=at)
        else:
            kernel, own = _merging(tpmqrt, steps)
            written = tiles[steps.pivots[step], j], tiles[rows, j]
            job.graph.add(kernel, *q, *written, work, args=own | args, at=at)


def _merging(kernel: Codelet, steps: _LikeSteps) -> tuple[Codelet, dict[str, Any]]:
    rows, width = steps.shape
    if steps.kind is StepKind.SQUARE:
        return kernel, {"l": 0}
    return kernel if rows == width else _on_leading_rows(kernel), {"l": width}


@functools.cache
def _on_leading_rows(kernel: Codelet) -> Codelet:
    """tpqrt or tpmqrt, with its models, for a triangle of order `l` at the top of a taller tile."""

    def sizes(*shapes: Shape, **args: Any) -> Shape:
        cut = list(shapes)
        for operand, axis in _long_axes(kernel.name, args.get("side")):
            cut[operand] = (cut[operand][0], args["l"]) if axis else (args["l"], cut[operand][1])
        return codelets.dimensions(kernel, cut, args)

    implementations = [
        Implementation(each.kind, functools.partial(_call_cut, kernel.name, index), each.name)
        for index, each in enumerate(kernel.implementations)
    ]
    native = next(each.function for each in implementations if each.kind == CPU.name)
    return dataclasses.replace(kernel, sizes=sizes, implementations=implementations, native=native)


def _call_cut(name: str, implementation: int, *operands: Array, **args: Any) -> None:
    cut = list(operands)
    for operand, axis in _long_axes(name, args.get("side")):
        cut[operand] = cut[operand][:, : args["l"]] if axis else cut[operand][: args["l"]]
    kernels.get(name).implementations[implementation].function(*cut, **args)


def _long_axes(name: str, side: str | None) -> list[Pair]:
    """The operands that reach past the triangle, each with the axis along which it does."""
    return [(1, 0)] if name.endswith("tpqrt") else [(0, 0), (3, int(side == "R"))]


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
            r = copy_r(job, usable_grid(self._packed, runtime, "the factorisation"))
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
    tasks = count_qr_tasks(matrix.shape, size)
    require_few_tasks(2 * tasks if tree == "binary" else tasks, size)
    with Job(runtime, [matrix], column_major=True, padded=True) as job:
        packed = job.writable(matrix, "a", dtype, (size, size), overwrite=overwrite)
        job.end_checks()
        panels = factorise(job, packed, tree)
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
        multiply(job, vectors, panels, product, side, trans)
        job.keep(product)
    return as_result(job.result(product), c, vector=vector)
