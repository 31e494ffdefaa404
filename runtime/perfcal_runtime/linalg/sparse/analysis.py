"""All that is worked out on the calling thread before the first task, in a simulation too."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from perfcal_runtime.devices import KINDS
from perfcal_runtime.linalg.arguments import require_few_tasks
from perfcal_runtime.linalg.sparse.cost import SupernodeTable, device_costs
from perfcal_runtime.linalg.sparse.matrices import Sparse, Symmetric
from perfcal_runtime.linalg.sparse.numeric import Entries, Form, Stage
from perfcal_runtime.linalg.sparse.ordering import Indices, Ordering, inverse
from perfcal_runtime.linalg.sparse.panels import PanelLayout, panel_counts
from perfcal_runtime.linalg.sparse.scaling import unit_scales
from perfcal_runtime.linalg.sparse.symbolic import amalgamate, find_rows
from perfcal_runtime.linalg.sparse.task_graph import Capacity, PanelGroup, plan_groups
from perfcal_runtime.runtime import Runtime, session_of

#: A task holds a source, its targets and a work block, each at most this part of a GPU.
_GPU_SHARE = 0.25


@dataclass(frozen=True)
class Analysis:
    problem: Symmetric
    form: Form
    order: Indices  # the caller's number for each column of the factor
    nnz: int
    widths: Indices  # of each panel
    heights: Indices  # its rows below the diagonal block
    groups: list[PanelGroup]
    entries: list[Entries]  # for each group
    stages: list[list[Stage]]
    scales: NDArray[np.float64] | None  # for ldlt, the `unit_scales` in the caller's order


def default_tile(runtime: Runtime) -> int:
    """The widest panel where the caller names none: that of the most demanding worker."""
    return max(KINDS[worker.spec.kind].sparse_tile for worker in session_of(runtime).workers)


def analyse(runtime: Runtime, problem: Symmetric, elimination: Ordering, tile: int) -> Analysis:
    dtype, platform = problem.matrix.dtype, session_of(runtime).platform
    _require_memory(runtime, problem, elimination.entries)
    costs = device_costs(runtime, dtype)
    # Small supernodes, which are the ones to merge, will run where small calls cost least.
    lowest_overhead = min(costs.values(), key=lambda each: each.supernode(1, 1))
    supernodes = amalgamate(
        elimination, SupernodeTable(lowest_overhead, int(elimination.counts.max(initial=0)))
    )
    cuts = panel_counts(supernodes, tile)
    require_few_tasks(int((cuts * (cuts + 1) // 2).sum()), tile)
    lower = _lower_triangle(problem.matrix, supernodes.order)
    layout = PanelLayout(supernodes, find_rows(supernodes, lower), tile)
    _require_memory(runtime, problem, int(layout.offsets[-1]))
    gpu = min(platform.capacities.values(), default=math.inf)
    capacity = Capacity(len(platform.workers), _GPU_SHARE * gpu / dtype.itemsize)
    groups = plan_groups(layout, costs, capacity)
    form = Form(problem.method == "ldlt", problem.hermitian)
    scales = unit_scales(problem.matrix) if form.with_diagonal else None
    return Analysis(
        problem=problem,
        form=form,
        order=supernodes.order,
        nnz=elimination.entries,
        widths=layout.widths,
        heights=layout.heights,
        groups=groups,
        entries=_distribute(lower, layout, groups),
        stages=_stages(scales, supernodes.order, groups),
        scales=scales,
    )


def _require_memory(runtime: Runtime, problem: Symmetric, entries: int) -> None:
    session_of(runtime).require_host_memory(
        f"the factor of {problem.source}, with {entries:,} entries,",
        entries * problem.matrix.dtype.itemsize,
        "use a larger machine, or an iterative solver such as scipy.sparse.linalg.cg",
    )


def _lower_triangle(matrix: Sparse, order: Indices) -> Sparse:
    entries, place = matrix.tocoo(), inverse(order)
    rows, columns = place[entries.row], place[entries.col]
    kept = rows >= columns
    return scipy.sparse.csc_array((entries.data[kept], (rows[kept], columns[kept])), matrix.shape)


def _distribute(lower: Sparse, layout: PanelLayout, groups: list[PanelGroup]) -> list[Entries]:
    size = lower.shape[0]
    columns = np.repeat(np.arange(size), np.diff(lower.indptr))
    places = layout.addresses(lower.indices, columns)
    bounds = lower.indptr[[*(group.panels[0].first for group in groups), size]].tolist()
    return [
        Entries(places[first:end] - group.start, lower.data[first:end])
        for group, (first, end) in zip(groups, itertools.pairwise(bounds), strict=True)
    ]


def _stages(
    scales: NDArray[np.float64] | None, order: Indices, groups: list[PanelGroup]
) -> list[list[Stage]]:
    pivots = None if scales is None else scales[order] ** 2
    return [
        [
            Stage(panel, updates, None if pivots is None else pivots[panel.rows[: panel.width]])
            for panel, updates in zip(group.panels, group.inner, strict=True)
        ]
        for group in groups
    ]
