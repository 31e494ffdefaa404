"""`sparse_factor` and `SparseFactor`: submitting a factorisation or a solve, and refining it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike, NDArray

from perfcal_runtime import kernels
from perfcal_runtime.codelets import RW, SCRATCH, Codelet, R
from perfcal_runtime.core.arguments import ConstantArgs
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.devices import KINDS
from perfcal_runtime.errors import InputError, TaskError
from perfcal_runtime.linalg.arguments import as_array, require_few_tasks, require_runtime, tile_size
from perfcal_runtime.linalg.elementwise import CHECK, Origin
from perfcal_runtime.linalg.graph import bottom_levels, plain_error
from perfcal_runtime.linalg.sparse.matrices import (
    Sparse,
    Symmetric,
    as_symmetric,
    backward_errors,
    componentwise_errors,
    residuals,
    unit_scales,
)
from perfcal_runtime.linalg.sparse.numeric import (
    ASSEMBLE,
    BACKWARD,
    FACTOR,
    FORWARD,
    UPDATE,
    Entries,
    Form,
    PivotError,
    Stage,
)
from perfcal_runtime.linalg.sparse.symbolic import (
    Indices,
    Ordering,
    PanelLayout,
    amalgamate,
    find_ordering,
    find_rows,
    inverse,
    panel_counts,
)
from perfcal_runtime.linalg.sparse.task_graph import (
    Capacity,
    PanelGroup,
    Seconds,
    SupernodeTable,
    device_costs,
    plan_groups,
    submission_order,
)
from perfcal_runtime.runtime import Runtime, session_of

# All that is worked out on the calling thread before the first task, in a simulation too.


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
    for each in costs.values():
        session_of(runtime).executor.note_inner_calls(each.inner_calls(layout))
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


MAX_REFINEMENTS = 10
#: Backward errors, in units of eps: one that needs no refinement, and the least that is refused.
_GOOD, _REFUSED = 4, 40
#: Fewer right-hand sides than this are not worth a second pass over the factor.
_LEAST_COLUMNS = 32

Array = NDArray[Any]


def sparse_factor(
    runtime: Runtime,
    a: Sparse | str | os.PathLike[str],
    *,
    method: str = "cholesky",
    tile: int | None = None,
) -> SparseFactor:
    """Order and factorise a sparse symmetric or Hermitian matrix, and wait for the result.

    a: a SciPy sparse matrix with both triangles, or a Matrix Market or Harwell-Boeing file.
    method: `cholesky`, or `ldlt` for a matrix that is indefinite or complex symmetric.
    tile: the most columns in one panel.

    Cholesky raises `numpy.linalg.LinAlgError`, with the index, if `a` is not positive definite.
    """
    require_runtime(runtime)
    size = default_tile(runtime) if tile is None else tile_size(tile)
    problem = as_symmetric(a, method)
    return SparseFactor(runtime, analyse(runtime, problem, find_ordering(problem.matrix), size))


class SparseFactor:
    """A sparse factorisation, as `sparse_factor` gives it. It outlives its runtime.

    shape, dtype: those of the matrix, as it was factorised.
    nnz: the entries of L, with its diagonal, and without the zeros that pad supernodes.
    replaced_pivots: the indices at which `ldlt` met a pivot too small to divide by.
    """

    def __init__(self, runtime: Runtime, analysis: Analysis) -> None:
        self._runtime, self._analysis = runtime, analysis
        self._matrix = analysis.problem.matrix
        self._stores, replaced = factorise(runtime, analysis)
        self.shape: tuple[int, int] = self._matrix.shape
        self.dtype: np.dtype[Any] = self._matrix.dtype
        self.nnz = analysis.nnz
        self.replaced_pivots = tuple(replaced)

    def __repr__(self) -> str:
        method = self._analysis.problem.method
        return f"<sparse {method} factor of order {self.shape[0]}, {self.nnz} {self.dtype} entries>"

    def solve(self, b: ArrayLike) -> Array:
        """The x with `a @ x = b`, for a vector or a matrix b, in the factor's precision.

        After `ldlt` the solution is refined, and LinAlgError is raised if it stays inaccurate.
        """
        given = as_array(b, "b", vector=True)
        if len(given) != self.shape[0]:
            raise InputError(f"b must have {self.shape[0]} rows, as a has, and has {len(given)}")
        sides = given[:, None] if given.ndim == 1 else given
        if sides.dtype.kind == "c" and self.dtype.kind != "c":
            parts = np.hsplit(self._solve(np.hstack([sides.real, sides.imag]), sides), 2)
            return np.asarray(parts[0] + 1j * parts[1]).reshape(given.shape)
        return self._solve(sides, sides).reshape(given.shape)

    def _solve(self, sides: Array, original: Array) -> Array:
        CHECK(original, transposed=False, origin=Origin("b", 0, 0))
        with np.errstate(all="ignore"):
            b = sides.astype(self.dtype, copy=False)
            x = self._substitute(b)
            checked = session_of(self._runtime).compute_on_host(lambda: self._checked(x, b))
        return x if checked is None else checked

    def _checked(self, x: Array, b: Array) -> Array:
        """The solution, known to be finite, and refined if the factor is an LDL^T."""
        if not np.isfinite(x).all():
            raise LinAlgError(
                f"the solution overflows {self.dtype}: {self._analysis.problem.source} is "
                "nearly singular, or it and b need scaling"
            )
        return self._refine(x, b) if x.size and self._analysis.form.with_diagonal else x

    def _substitute(self, b: Array) -> Array:
        order = self._analysis.order
        ordered = np.asfortranarray(b[order])
        if b.size:
            substitute(self._runtime, self._analysis, self._stores, ordered)
        x = np.empty_like(ordered)
        x[order] = ordered
        return x

    def _refine(self, x: Array, b: Array) -> Array:
        """Iterative refinement. With no row exchanges the factor may be inexact.

        It goes on while either backward error is poor and halves. The componentwise one sees small
        parts of a solution, but never falls where entries should be zero, so it refuses nothing.
        """
        matrix, eps = self._matrix, np.finfo(self.dtype).eps
        good = _GOOD * eps

        def errors_of(x: Array, b: Array) -> Array:
            normwise = backward_errors(matrix, x, b, self._analysis.scales)
            return np.stack([normwise, componentwise_errors(matrix, x, b)]).clip(min=good)

        errors = errors_of(x, b)
        (poor,) = np.nonzero((errors > good).any(axis=0))
        for _ in range(MAX_REFINEMENTS):
            if not len(poor):
                break
            missing = residuals(matrix, x[:, poor], b[:, poor]).astype(self.dtype)
            tried = x[:, poor] + self._substitute(missing)
            before, found = errors[:, poor], errors_of(tried, b[:, poor])
            better = (found[0] < before[0]) | ((found[0] == before[0]) & (found[1] < before[1]))
            x[:, poor[better]], errors[:, poor[better]] = tried[:, better], found[:, better]
            poor = poor[better & (found < before / 2).any(axis=0) & (found > good).any(axis=0)]
        own_rounding = np.finfo(float).eps * np.diff(matrix.indptr).max()  # of a residual
        if not errors[0].max() <= _REFUSED * eps + own_rounding:
            raise self._inaccurate(errors[0].max())
        return x

    def _inaccurate(self, error: float) -> LinAlgError:
        source = self._analysis.problem.source
        cause = "its pivots are small"
        if self.replaced_pivots:
            cause = f"the pivot at {source.index(self.replaced_pivots[0])} is zero, or nearly"
        return LinAlgError(
            f"{source} is singular or needs row exchanges: {cause}, and refinement leaves a "
            f"backward error of {error:.1e}. If it is not singular, use scipy.sparse.linalg.splu"
        )


Stores = list[NDArray[Any]]


class SparseTask(NamedTuple):
    kernel: Codelet
    handles: tuple[Handle, ...]
    args: Mapping[str, Any]
    seconds: Seconds


def factorise(runtime: Runtime, analysis: Analysis) -> tuple[Stores, list[int]]:
    """Each group's flat array, and the caller's indices of the pivots that were replaced."""
    problem, dtype = analysis.problem, analysis.problem.matrix.dtype
    handles = [runtime.register(shape=group.size, dtype=dtype) for group in analysis.groups]
    with _dropping(runtime, handles):
        try:
            results = _run(runtime, list(_factor_steps(runtime, analysis, handles)), handles)
        except PivotError as error:
            raise problem.source.not_positive_definite(analysis.order[error.args[0]]) from None
        stores = [np.asarray(runtime.unregister(handle)) for handle in handles]
    return stores, sorted(int(analysis.order[each]) for found in results for each in found or ())


def substitute(runtime: Runtime, analysis: Analysis, stores: Stores, x: NDArray[Any]) -> None:
    """Solve in place, on a column-major matrix whose rows are in the factor's order."""
    form, groups = analysis.form, analysis.groups
    sweeps = [(FORWARD, each) for each in range(len(groups))]
    sweeps += [(BACKWARD, each) for each in reversed(range(len(groups)))]
    if not session_of(runtime).is_open:
        for kernel, each in sweeps:
            kernel(stores[each], x, panels=groups[each].panels, form=form)
        return
    columns, workers = x.shape[1], len(session_of(runtime).workers)
    parts = np.array_split(x, min(workers, max(columns // _LEAST_COLUMNS, 1)), axis=1)
    seconds = {
        device: costs.substitution(analysis.widths, analysis.heights, parts[0].shape[1])
        for device, costs in device_costs(runtime, x.dtype).items()
    }
    priced = [
        {name: float(each[group.span].sum()) for name, each in seconds.items()} for group in groups
    ]
    factor = [session_of(runtime).data.borrow(store) for store in stores]
    sides = [session_of(runtime).data.borrow(part) for part in parts]
    with _dropping(runtime, factor + sides):
        steps = [
            SparseTask(
                kernel,
                (factor[each], side),
                {"panels": groups[each].panels, "form": form},
                priced[each],
            )
            for kernel, each in sweeps
            for side in sides
        ]
        _run(runtime, steps, sides)
        for side in sides:
            runtime.unregister(side)


def _factor_steps(
    runtime: Runtime, analysis: Analysis, handles: list[Handle]
) -> Iterator[SparseTask]:
    form, dtype = analysis.form, analysis.problem.matrix.dtype

    def work(entries: int) -> Handle:
        return runtime.register(shape=max(entries, 1), dtype=dtype)

    for group, own, part in zip(analysis.groups, handles, analysis.entries, strict=True):
        yield SparseTask(ASSEMBLE, (own,), {"entries": part}, group.assembly_seconds)
    for each in submission_order(analysis.groups):
        group, own = analysis.groups[each], handles[each]
        args = {"stages": analysis.stages[each], "form": form}
        yield SparseTask(_factor_codelet(dtype), (work(group.work), own), args, group.seconds)
        for targets, updates, entries, seconds in group.update_tasks:
            operands = work(entries), own, *(handles[target] for target in targets)
            kernel = _update_codelet(len(targets))
            yield SparseTask(kernel, operands, {"updates": updates, "form": form}, seconds)


@functools.cache
def _factor_codelet(dtype: np.dtype[Any]) -> Codelet:
    """The factorisation codelet, which names potrf so that it avoids libraries with no LAPACK."""
    return dataclasses.replace(FACTOR, routine=kernels.for_dtype("potrf", dtype).routine)


@functools.cache
def _update_codelet(targets: int) -> Codelet:
    return dataclasses.replace(UPDATE, modes=(SCRATCH, R, *[RW] * targets))


def _run(runtime: Runtime, steps: Sequence[SparseTask], results: Sequence[Handle]) -> list[Any]:
    """What each task returned. Of several failures the first is raised, and all count as seen."""
    levels = bottom_levels(
        [step[:3] for step in steps], [min(step.seconds.values()) for step in steps]
    )
    tasks = [
        runtime.submit(kernel, *handles, args=ConstantArgs(args), priority=level, seconds=seconds)
        for (kernel, handles, args, seconds), level in zip(steps, levels, strict=True)
    ]
    session_of(runtime).data.start_write_back(results)
    first = None
    for task in reversed(tasks):  # so that the first wait is nearly the only one
        try:
            task.result()
        except TaskError as error:
            first = error
    if first is not None:
        raise plain_error(first)
    return [task.value for task in tasks]


@contextmanager
def _dropping(runtime: Runtime, handles: Sequence[Handle]) -> Iterator[None]:
    """On leaving, let go of those handles that are still registered."""
    try:
        yield
    finally:
        with suppress(TaskError):  # a runtime that has stopped has let go of everything
            for handle in handles:
                if handle.owner is not None:
                    runtime.unregister(handle, write_back=False)
