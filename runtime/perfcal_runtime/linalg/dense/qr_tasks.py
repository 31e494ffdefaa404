"""The tasks of tile QR on column-major grids, and the reduction tree that orders them.

The column is cut into domains. The first tile of each is factorised, and takes in the others one
by one. The domains' triangles are then merged in pairs. One domain is the flat tree, which makes
the fewest and the most efficient calls. One for each tile is the binary tree, the shallowest.

    rows      0  1  2    3  4  5
    FACTOR    0          3
    SQUARE    0<-1 0<-2  3<-4 3<-5
    TRIANGLE  0<---------3
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from perfcal_runtime import kernels
from perfcal_runtime.codelets import Codelet, Implementation, Shape, dimensions
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.devices.base import Array
from perfcal_runtime.linalg.elementwise import KEEP_TRIANGLE
from perfcal_runtime.linalg.grid import UPPER, Grid, Pair, tile_count
from perfcal_runtime.linalg.job import Job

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
    geqrt, tpqrt = kernels.for_dtype("geqrt", a.dtype), kernels.for_dtype("tpqrt", a.dtype)
    (rows, columns), tiles = a.tiles.shape, a.tiles
    workers = len(job.session.workers)
    work = job.temporary((inner_block(a.blocks[1]), min(a.blocks[1], a.shape[1])), a.dtype)
    panels = []
    for k in range(min(rows, columns)):
        width = min(tiles[k, k].shape)
        domains = domain_count(tree, rows - k, columns - k, workers)
        steps = eliminations(range(k, rows), domains, short_last=tiles[-1, k].shape[0] < width)
        ib = inner_block(width)
        t = job.new((ib, width * len(steps)), a.dtype, (ib, width))
        reflect = _reflector(job, a, k, a, "L", "C", work)
        for step, factor in zip(steps, t.tiles[0], strict=True):
            v = tiles[step.row, k]
            if step.kind is StepKind.FACTOR:
                job.graph.add(geqrt, v, factor, work)
            else:
                kernel, args = _merging(tpqrt, step, v)
                job.graph.add(kernel, tiles[step.pivot, k], v, factor, work, args=args)
            reflect(step, factor, range(k + 1, columns))
        panels.append(QrPanel(steps, t))
    return panels


def multiply(job: Job, v: Grid, panels: Sequence[QrPanel], c: Grid, side: str, trans: str) -> None:
    """c = op(Q) c on the left or c op(Q) on the right, where trans is N or C."""
    across = c if side == "L" else c.T
    ib = max((panel.t.shape[0] for panel in panels), default=1)
    work = job.temporary((ib, min(across.blocks[1], across.shape[1])), c.dtype)
    direction = 1 if (side == "L") == (trans == "C") else -1
    for k, panel in list(enumerate(panels))[::direction]:
        reflect = _reflector(job, v, k, c, side, trans, work)
        for step, factor in list(zip(panel.steps, panel.t.tiles[0], strict=True))[::direction]:
            reflect(step, factor, range(across.tiles.shape[1]))


def copy_r(job: Job, factors: Grid) -> Grid:
    """The upper trapezoid, as a matrix of its own."""
    r = job.new((min(factors.shape), factors.shape[1]), factors.dtype, factors.blocks)
    job.copy(factors, r, UPPER)
    for k in range(len(r.tiles)):
        job.graph.add(KEEP_TRIANGLE, r.tiles[k, k], args={"uplo": "U"})
    return r


def _reflector(
    job: Job, v: Grid, k: int, c: Grid, side: str, trans: str, work: Handle
) -> Callable[[EliminationStep, Handle, range], None]:
    """A function that applies one step of panel k to some columns of c, or rows on the right."""
    gemqrt, tpmqrt = kernels.for_dtype("gemqrt", c.dtype), kernels.for_dtype("tpmqrt", c.dtype)
    tiles, add = c.tiles if side == "L" else c.tiles.T, job.graph.add
    flags = {"side": side, "trans": trans}

    def reflect(step: EliminationStep, t: Handle, lines: range) -> None:
        vectors = v.tiles[step.row, k]
        if step.kind is StepKind.FACTOR:
            for j in lines:
                add(gemqrt, vectors, t, tiles[step.row, j], work, args=flags)
            return
        kernel, args = _merging(tpmqrt, step, vectors)
        args |= flags
        for j in lines:
            add(kernel, vectors, t, tiles[step.pivot, j], tiles[step.row, j], work, args=args)

    return reflect


def _merging(kernel: Codelet, step: EliminationStep, v: Handle) -> tuple[Codelet, dict[str, Any]]:
    rows, width = v.shape
    if step.kind is StepKind.SQUARE:
        return kernel, {"l": 0}
    return kernel if rows == width else _on_leading_rows(kernel), {"l": width}


@functools.cache
def _on_leading_rows(kernel: Codelet) -> Codelet:
    """tpqrt or tpmqrt, with its models, for a triangle of order `l` at the top of a taller tile."""

    def sizes(*shapes: Shape, **args: Any) -> Shape:
        cut = list(shapes)
        for operand, axis in _long_axes(kernel.name, args.get("side")):
            cut[operand] = (cut[operand][0], args["l"]) if axis else (args["l"], cut[operand][1])
        return dimensions(kernel, cut, args)

    implementations = [
        Implementation(each.kind, functools.partial(_call_cut, kernel.name, index), each.name)
        for index, each in enumerate(kernel.implementations)
    ]
    return dataclasses.replace(kernel, sizes=sizes, implementations=implementations)


def _call_cut(name: str, implementation: int, *operands: Array, **args: Any) -> None:
    cut = list(operands)
    for operand, axis in _long_axes(name, args.get("side")):
        cut[operand] = cut[operand][:, : args["l"]] if axis else cut[operand][: args["l"]]
    kernels.get(name).implementations[implementation].function(*cut, **args)


def _long_axes(name: str, side: str | None) -> list[Pair]:
    """The operands that reach past the triangle, each with the axis along which it does."""
    return [(1, 0)] if name.endswith("tpqrt") else [(0, 0), (3, int(side == "R"))]
