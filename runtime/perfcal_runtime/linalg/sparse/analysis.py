"""All that is worked out on the calling thread before the first task, in a simulation too."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

from perfcal_runtime.devices import KINDS
from perfcal_runtime.linalg.arguments import require_few_tasks
from perfcal_runtime.linalg.sparse.blocks import PanelLayout, panel_counts
from perfcal_runtime.linalg.sparse.costs import SupernodeTable, device_costs
from perfcal_runtime.linalg.sparse.matrices import Sparse, Symmetric, mirror_positions
from perfcal_runtime.linalg.sparse.ordering import Indices, Ordering, inverse
from perfcal_runtime.linalg.sparse.symbolic import (
    FREE_ZEROS,
    NATIVE_FREE_ZEROS,
    amalgamate,
    find_rows,
)
from perfcal_runtime.linalg.sparse.tables import Form
from perfcal_runtime.linalg.sparse.task_graph import Capacity, FactorGraphs
from perfcal_runtime.runtime import Runtime, session_of

#: A task holds a source, its targets and a work block, each at most this part of a GPU.
_GPU_SHARE = 0.25
#: The panels at the top of the tree form a chain, so many native workers need narrow ones. Each
#: width serves up to so many workers.
_NATIVE_TILES = ((256, 4), (128, 12), (64, math.inf))


@dataclass(frozen=True)
class Analysis:
    problem: Symmetric  # whose matrix has the pattern that was analysed
    tile: int
    order: Indices  # the caller's number for each column of the factor
    nnz: int
    picks: Indices  # the entries of the matrix's CSR arrays that make up its reordered triangle
    graphs: FactorGraphs

    @cached_property
    def mirrors(self) -> Indices:
        return mirror_positions(self.problem.matrix)


def default_tile(runtime: Runtime) -> int:
    """The widest panel where the caller names none: that of the most demanding worker."""
    session = session_of(runtime)
    if session.is_native():
        return next(tile for tile, most in _NATIVE_TILES if len(session.workers) <= most)
    return max(KINDS[worker.spec.kind].sparse_tile for worker in session.workers)


def analyse(runtime: Runtime, problem: Symmetric, elimination: Ordering, tile: int) -> Analysis:
    dtype, platform = problem.matrix.dtype, session_of(runtime).platform
    _require_memory(runtime, problem, elimination.entries)
    costs = device_costs(runtime, dtype)
    # Small supernodes, which are the ones to merge, will run where small calls cost least.
    lowest_overhead = min(costs.values(), key=lambda each: each.supernode(1, 1))
    table = SupernodeTable(lowest_overhead, int(elimination.counts.max(initial=0)))
    free_zeros = NATIVE_FREE_ZEROS if session_of(runtime).is_native() else FREE_ZEROS
    supernodes = amalgamate(elimination, table, free_zeros)
    cuts = panel_counts(supernodes, tile)
    require_few_tasks(int((cuts * (cuts + 1) // 2).sum()), tile)
    lower = _lower_triangle(problem.matrix, supernodes.order)
    layout = PanelLayout(supernodes, find_rows(supernodes, lower), tile)
    _require_memory(runtime, problem, int(layout.offsets[-1]))
    for each in costs.values():
        session_of(runtime).executor.note_inner_calls(each.inner_calls(layout))
    gpu = min(platform.capacities.values(), default=math.inf)
    capacity = Capacity(len(platform.workers), _GPU_SHARE * gpu / dtype.itemsize)
    form = Form(problem.method == "ldlt", problem.hermitian)
    return Analysis(
        problem=problem,
        tile=tile,
        order=supernodes.order,
        nnz=elimination.entries,
        picks=lower.data,
        graphs=FactorGraphs(runtime, layout, lower, form, dtype, costs, capacity),
    )


def _require_memory(runtime: Runtime, problem: Symmetric, entries: int) -> None:
    session_of(runtime).require_host_memory(
        f"the factor of {problem.source}, with {entries:,} entries,",
        entries * problem.matrix.dtype.itemsize,
        "use a larger machine, or an iterative solver such as scipy.sparse.linalg.cg",
    )


def _lower_triangle(matrix: Sparse, order: Indices) -> Sparse:
    """Of the reordered matrix, in CSC. Each entry holds its position in the matrix's own arrays."""
    entries, place = matrix.tocoo(), inverse(order)
    rows, columns = place[entries.row], place[entries.col]
    (kept,) = np.nonzero(rows >= columns)
    return scipy.sparse.csc_array((kept, (rows[kept], columns[kept])), matrix.shape)
