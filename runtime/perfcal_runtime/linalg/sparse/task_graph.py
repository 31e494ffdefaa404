"""Makes tasks of the panels and their updates, and merges work too small to be worth one.

Consecutive panels form a *group*, which is one datum of the graph: whole small subtrees at the
bottom of the tree, and mostly single panels above. One task fills a group and one factorises it.
Further tasks pass its updates on, one for each later group, or one for several small ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.core.handles import Handle
from perfcal_runtime.core.parts import Data, HandleList, Parts
from perfcal_runtime.core.registry import Cuts
from perfcal_runtime.graphs import PreparedGraph
from perfcal_runtime.linalg.graph import GraphBuilder, Operands
from perfcal_runtime.linalg.sparse import numeric
from perfcal_runtime.linalg.sparse.blocks import PanelLayout, Updates
from perfcal_runtime.linalg.sparse.costs import SparseCosts
from perfcal_runtime.linalg.sparse.ldlt import LDLT_BLOCK
from perfcal_runtime.linalg.sparse.matrices import Sparse
from perfcal_runtime.linalg.sparse.ordering import Indices, postorder
from perfcal_runtime.linalg.sparse.tables import Form, Tables
from perfcal_runtime.runtime import Runtime, session_of

#: A task should last so many times what the runtime spends on it.
GRAIN = 20
#: Subtrees are merged until each worker has about so many.
SUBTREES_PER_WORKER = 16
#: Fewer right-hand sides than this are not worth a second pass over the factor.
_LEAST_COLUMNS = 32

Floats = NDArray[np.float64]


class Capacity(NamedTuple):
    workers: int
    entries: float  # that a group may hold, so that any task fits on any GPU


class ReusableGraph(NamedTuple):
    """A graph, and how to cut the handles that each of its runs is given."""

    prepared: PreparedGraph
    cuts: Sequence[Cuts]  # for each handle
    work_sizes: Sequence[int]  # of the SCRATCH operands, which are the graph's last data


class _UpdateTasks(NamedTuple):
    """The tasks that pass updates from one group to others, in the order of their sources."""

    sources: Indices
    update_bounds: Indices  # where each one's updates start, and at the end their number
    targets: Indices  # of one task after another
    target_bounds: Indices


def _sums(values: Floats, bounds: Indices) -> Floats:
    """Along the last axis, between each two bounds."""
    before = np.cumsum(np.insert(values, 0, 0, axis=-1), axis=-1)
    return np.diff(before[..., bounds])


def _maxima(values: Indices, bounds: Indices) -> Indices:
    """Between each two bounds, or 0 where they are equal."""
    found = np.maximum.reduceat(np.append(values, 0), bounds)[:-1]
    return np.where(np.diff(bounds) > 0, found, 0)


class FactorGraphs:
    """The graphs that factorise the matrices of one pattern, and that solve with their factors."""

    def __init__(
        self,
        runtime: Runtime,
        layout: PanelLayout,
        lower: Sparse,
        form: Form,
        dtype: np.dtype[Any],
        costs: Mapping[str, SparseCosts],
        capacity: Capacity,
    ) -> None:
        """`lower` is the pattern of the reordered matrix's lower triangle, in CSC."""
        self._runtime, self._layout, self._costs = runtime, layout, costs
        self._capacity, self._dtype = capacity, dtype
        self._grain = GRAIN * max(each.task for each in costs.values())
        table = layout.updates()
        m, n = layout.lengths[table.source] - table.lo, table.hi - table.lo
        k = layout.widths[table.source]
        # Seconds have a row for each device class.
        self._panel_seconds = np.array(
            [each.panel(layout.widths, layout.heights) for each in costs.values()]
        )
        seconds = np.array([each.update(m, n, k, table.scattered) for each in costs.values()])
        self._bounds = bounds = np.array(self._cut(table, seconds.min(axis=0)))
        group_of = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        sources, targets = group_of[table.source], group_of[table.target]
        # First those that stay in their group, and then the others by their two groups.
        order = np.argsort((sources != targets) * (sources * len(bounds) + targets), kind="stable")
        self._inner_count = int(np.count_nonzero(sources == targets))
        self._update_seconds = seconds[:, order]
        self._work = work_entries(m, n, k, table.scattered, form)[order]
        self._update_tasks = self._batch(sources[order], targets[order])
        columns = np.repeat(np.arange(lower.shape[0]), np.diff(lower.indptr))
        updates = Updates._make(column[order] for column in table)
        places = layout.addresses(lower.indices, columns)
        self.tables = Tables(layout, bounds, updates, self._inner_count, places, form, dtype)
        self._column_bounds = np.append(layout.firsts, lower.shape[0])[bounds]
        #: Its handles are the factor and, for LDL^T, a flag for each pivot that is replaced.
        self.factorisation = self._factorisation(lower.indptr[self._column_bounds])
        self._solve: tuple[int, ReusableGraph] | None = None

    def solve(self, columns: int) -> ReusableGraph:
        """Its handles are the factor, and a column-major matrix with so many right-hand sides."""
        latest = self._solve
        if latest is None or latest[0] != columns:
            self._solve = latest = columns, self._substitution(columns)
        return latest[1]

    def _cut(self, table: Updates, least_seconds: Floats) -> list[int]:
        """The first panel of each group, and at the end the number of panels."""
        layout, count = self._layout, len(self._layout.parent)
        own = self._panel_seconds.min(axis=0) + np.bincount(table.source, least_seconds, count)
        before = np.concatenate([[0], np.cumsum(own)])
        most = max(self._grain, before[-1] / (SUBTREES_PER_WORKER * self._capacity.workers))

        def fits(start: Any, end: Any, seconds: float) -> Any:
            held = layout.offsets[end] - layout.offsets[start]
            return (before[end] - before[start] <= seconds) & (held <= self._capacity.entries)

        ends = np.arange(1, count + 1)
        firsts = ends - postorder(layout.parent)[1]
        small = np.append(fits(firsts, ends, most), False)
        bounds, was_subtree = [0], None
        for last in np.flatnonzero(~small[layout.parent]).tolist():
            # Subtrees go with subtrees, so that leaves never wait. The others are chains.
            is_subtree = bool(small[last])
            if is_subtree == was_subtree and fits(
                bounds[-2], last + 1, most if is_subtree else self._grain
            ):
                bounds.pop()
            bounds.append(last + 1)
            was_subtree = is_subtree
        return bounds

    def _batch(self, sources: Indices, targets: Indices) -> _UpdateTasks:
        """Put a group's updates of several targets together, until they are worth a task."""
        changes = (np.diff(sources, prepend=-1) != 0) | (np.diff(targets, prepend=-1) != 0)
        pairs = np.flatnonzero(changes & (sources != targets))
        pair_bounds = np.append(pairs, len(sources))
        pair_seconds = _sums(self._update_seconds.min(axis=0), pair_bounds)
        sizes = np.diff(self._layout.offsets[self._bounds])[targets[pairs]]
        firsts, latest, seconds, held = [], -1, 0.0, 0
        rows = zip(sources[pairs].tolist(), pair_seconds.tolist(), sizes.tolist(), strict=True)
        for pair, (source, more, size) in enumerate(rows):
            is_full = max(seconds, more) >= self._grain or held + size > self._capacity.entries
            if source != latest or is_full:
                firsts.append(pair)
                latest, seconds, held = source, 0.0, 0
            seconds, held = seconds + more, held + size
        bounds = np.array([*firsts, len(pairs)])
        return _UpdateTasks(
            sources[pairs[bounds[:-1]]], pair_bounds[bounds], targets[pairs], bounds
        )

    def _turns(self, factor_seconds: Floats, update_seconds: Floats) -> Indices:
        """Each group's place in the order of submission: as early as it could end, given workers.

        Updates reach a panel in the order of their submission. In a postorder, every leaf of the
        second half of the tree would wait there for the whole of the first half.
        """
        tasks, own = self._update_tasks, factor_seconds.min(axis=0).tolist()
        counts, ready = np.diff(tasks.target_bounds), [0.0] * len(own)
        sources, delays = (
            np.repeat(each, counts).tolist() for each in (tasks.sources, update_seconds.min(axis=0))
        )
        for source, target, delay in zip(sources, tasks.targets.tolist(), delays, strict=True):
            if (arrival := ready[source] + own[source] + delay) > ready[target]:
                ready[target] = arrival
        return np.argsort(np.argsort(np.add(ready, own), kind="stable"))

    def _factorisation(self, entry_bounds: Indices) -> ReusableGraph:
        tables, tasks, bounds, layout = self.tables, self._update_tasks, self._bounds, self._layout
        inner_bounds = np.append(tables.panels[:, -2], self._inner_count)[bounds]
        factor_seconds = _sums(self._panel_seconds, bounds)
        factor_seconds += _sums(self._update_seconds, inner_bounds)
        update_seconds = _sums(self._update_seconds, tasks.update_bounds)
        factor_work = _maxima(self._work, inner_bounds)
        stores = [(Cuts([layout.offsets[bounds].tolist()]), self._dtype)]
        if tables.form.with_diagonal:
            factor_work = np.maximum(factor_work, _maxima(layout.widths, bounds) * LDLT_BLOCK)
            stores.append((Cuts([self._column_bounds.tolist()]), np.dtype(bool)))
        update_work = _maxima(self._work, tasks.update_bounds)
        work_sizes, work = _size_classes(np.concatenate([factor_work, update_work]))
        builder, (*parts, scratch) = self._builder(stores, work_sizes)
        groups, shared = np.arange(len(bounds) - 1), {"tables": tables}
        panels = {"first_panel": bounds[:-1], "end_panel": bounds[1:]}
        sizes, turns = np.diff(layout.offsets[bounds]), self._turns(factor_seconds, update_seconds)
        builder.add(
            numeric.ASSEMBLE,
            Operands(parts[0], groups),
            args=shared,
            each=panels | {"first_entry": entry_bounds[:-1], "end_entry": entry_bounds[1:]},
            python_args=tables.assembly_args,
            seconds={name: each.assembly(sizes) for name, each in self._costs.items()},
        )
        with builder.interleaved():
            builder.add(
                numeric.factor_codelet(self._dtype, tables.form.with_diagonal),
                Operands(scratch, work[: len(groups)]),
                *[Operands(each, groups) for each in parts],
                args=shared,
                each=panels,
                python_args=tables.factor_args,
                seconds=self._by_device(factor_seconds),
                at=turns,
            )
            counts = np.diff(tasks.target_bounds)
            for count in np.unique(counts).tolist():
                (own,) = np.nonzero(counts == count)
                sources, firsts = tasks.sources[own], tasks.target_bounds[own]
                updates = {
                    "first_update": tasks.update_bounds[own],
                    "end_update": tasks.update_bounds[own + 1],
                }
                builder.add(
                    numeric.update_codelet(count),
                    Operands(scratch, work[len(groups) + own]),
                    Operands(parts[0], sources),
                    *[Operands(parts[0], tasks.targets[firsts + at]) for at in range(count)],
                    args=shared,
                    each={"first_panel": bounds[sources]} | updates,
                    python_args=tables.update_args,
                    seconds=self._by_device(update_seconds[:, own]),
                    at=turns[sources],
                )
        return ReusableGraph(builder.build(), [cuts for cuts, _ in stores], work_sizes)

    def _substitution(self, columns: int) -> ReusableGraph:
        session, layout, tables = session_of(self._runtime), self._layout, self.tables
        # A sweep is serial, so groups serve only to move the factor in pieces.
        bounds = self._bounds[[0, -1]] if self.factorisation.prepared.is_native else self._bounds
        count = min(len(session.workers), max(columns // _LEAST_COLUMNS, 1))
        side_bounds = np.arange(count + 1) * columns // count
        widest = -(-columns // count)
        stores = [
            (Cuts([layout.offsets[bounds].tolist()]), self._dtype),
            (Cuts([[0, len(tables.scales)], side_bounds.tolist()]), self._dtype),
        ]
        work_sizes = [int(layout.heights.max(initial=0)) * widest + 1]
        builder, (factor, sides, scratch) = self._builder(stores, work_sizes)
        seconds = [
            each.substitution(layout.widths, layout.heights, widest)
            for each in self._costs.values()
        ]
        group, side = np.divmod(np.arange((len(bounds) - 1) * count), count)
        for kernel, groups in ((numeric.FORWARD, group), (numeric.BACKWARD, group[::-1])):
            panels = {"first_panel": bounds[groups], "end_panel": bounds[groups + 1]}
            builder.add(
                kernel,
                Operands(scratch),
                Operands(factor, groups),
                Operands(sides, side),
                args={"tables": tables},
                each=panels | {"columns": np.diff(side_bounds)[side]},
                python_args=tables.sweep_args,
                seconds=self._by_device(_sums(np.array(seconds), bounds)[:, groups]),
            )
        return ReusableGraph(builder.build(), [cuts for cuts, _ in stores], work_sizes)

    def _builder(
        self, stores: Sequence[tuple[Cuts, np.dtype[Any]]], work_sizes: Sequence[int]
    ) -> tuple[GraphBuilder, list[Data]]:
        """A builder, and data that are laid out as those of each run will be."""
        builder, registry = GraphBuilder(self._runtime), session_of(self._runtime).data
        data: list[Data] = [
            Parts(registry, Handle(tuple(axis[-1] for axis in cuts.bounds), dtype), cuts)
            for cuts, dtype in stores
        ]
        data.append(HandleList([Handle((size,), self._dtype) for size in work_sizes]))
        for each in data:
            builder.include(each)
        return builder, data

    def _by_device(self, seconds: Floats) -> dict[str, Floats]:
        return dict(zip(self._costs, seconds, strict=True))


def work_entries(
    m: Indices, n: Indices, k: Indices, scattered: NDArray[np.bool_], form: Form
) -> Indices:
    """For an update: its product and the positions of its rows, and a factor of it times D."""
    return np.asarray(scattered * m * (n + 1) + form.with_diagonal * n * k)


def _size_classes(sizes: Indices) -> tuple[list[int], Indices]:
    """A few sizes, and for each of these the position of one that is less than twice as large."""
    rounded = np.minimum(1 << np.frexp(sizes)[1].astype(np.int64), sizes.max(initial=1))
    classes, positions = np.unique(rounded, return_inverse=True)
    return classes.tolist(), positions
