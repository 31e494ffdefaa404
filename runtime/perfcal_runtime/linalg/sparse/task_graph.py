"""Makes tasks of the panels and their updates, and merges work too small to be worth one.

Consecutive panels form a *group*, which is one handle: whole small subtrees at the bottom of the
tree, and mostly single panels above. One task fills a group and one factorises it. Further tasks
pass its updates on, one for each later group, or one for several where they are small.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.linalg.sparse.cost import SparseCosts
from perfcal_runtime.linalg.sparse.ordering import Indices, postorder
from perfcal_runtime.linalg.sparse.panels import Panel, PanelLayout, Update, Updates

#: A task should last so many times what the runtime spends on it.
GRAIN = 20
#: Subtrees are merged until each worker has about so many.
SUBTREES_PER_WORKER = 16

Seconds = dict[str, float]  # by device class
Floats = NDArray[np.float64]


class UpdateTask(NamedTuple):
    """The task that passes a group's updates to some later groups."""

    targets: list[int]
    updates: list[list[Update]]  # for each target
    work: int  # entries of its work block
    seconds: Seconds


@dataclass(frozen=True)
class PanelGroup:
    span: slice  # of all the panels' numbers
    start: int  # of its entries, were all the panels laid end to end
    size: int
    panels: list[Panel]
    inner: list[list[Update]]  # for each panel, those that stay in the group
    work: int
    assembly_seconds: Seconds
    seconds: Seconds
    update_tasks: list[UpdateTask]


class Capacity(NamedTuple):
    workers: int
    entries: float  # that a group may hold, so that any task fits on any GPU


def plan_groups(
    layout: PanelLayout, costs: Mapping[str, SparseCosts], capacity: Capacity
) -> list[PanelGroup]:
    return _Planner(layout, costs, capacity).groups()


def submission_order(groups: list[PanelGroup]) -> list[int]:
    """The groups, as early as each could end with workers to spare.

    Updates reach a panel in the order of their submission. In a postorder, every leaf of the second
    half of the tree would wait there for the whole of the first half.
    """
    ends = [0.0] * len(groups)
    for number, group in enumerate(groups):
        ends[number] += min(group.seconds.values())
        for update_task in group.update_tasks:
            arrival = ends[number] + min(update_task.seconds.values())
            for target in update_task.targets:
                ends[target] = max(ends[target], arrival)
    return sorted(range(len(groups)), key=ends.__getitem__)


class _Planner:
    def __init__(
        self, layout: PanelLayout, costs: Mapping[str, SparseCosts], capacity: Capacity
    ) -> None:
        self._layout, self._capacity, self._costs = layout, capacity, costs
        self._table = table = layout.updates()
        m, n = layout.lengths[table.source] - table.lo, table.hi - table.lo
        k = layout.widths[table.source]
        self._work = np.where(table.scattered, m * n, 0)
        # A row for each device class.
        self._panel_seconds = np.array(
            [each.panel(layout.widths, layout.heights) for each in costs.values()]
        )
        self._update_seconds = np.array(
            [each.update(m, n, k, table.scattered) for each in costs.values()]
        )
        self._least_seconds = self._update_seconds.min(axis=0)
        self._grain = GRAIN * max(each.task for each in costs.values())
        self._bounds = self._cut(table)
        self._sizes = np.diff(layout.offsets[self._bounds]).tolist()
        self._group_of = np.repeat(np.arange(len(self._sizes)), np.diff(self._bounds))
        self._panels = panels = layout.panels(self._bounds)
        self._updates = [
            Update(panels[source], panels[target], *rest)
            for source, target, *rest in zip(*(column.tolist() for column in table), strict=True)
        ]

    def groups(self) -> list[PanelGroup]:
        return [self._group(*each) for each in enumerate(itertools.pairwise(self._bounds))]

    def _cut(self, table: Updates) -> list[int]:
        """The first panel of each group, and at the end the number of panels."""
        layout, count = self._layout, len(self._layout.parent)
        own = self._panel_seconds.min(axis=0) + np.bincount(
            table.source, self._least_seconds, count
        )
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

    def _group(self, number: int, span: tuple[int, int]) -> PanelGroup:
        first, end = span
        table, size = self._table, self._sizes[number]
        own = np.arange(*table.source.searchsorted(span))
        inside = table.target[own] < end
        inner: list[list[Update]] = [[] for _ in range(first, end)]
        for each, source in zip(
            own[inside].tolist(), table.source[own[inside]].tolist(), strict=True
        ):
            inner[source - first].append(self._updates[each])
        seconds = self._panel_seconds[:, first:end].sum(axis=1) + self._seconds(own[inside])
        return PanelGroup(
            span=slice(first, end),
            start=int(self._layout.offsets[first]),
            size=size,
            panels=self._panels[first:end],
            inner=inner,
            work=int(self._work[own[inside]].max(initial=0)),
            assembly_seconds={name: each.assembly(size) for name, each in self._costs.items()},
            seconds=self._by_device(seconds),
            update_tasks=[self._update_task(batch) for batch in self._batches(own[~inside])],
        )

    def _batches(self, outer: Indices) -> Iterator[dict[int, Indices]]:
        """A group's updates by target, several targets together until they are worth a task."""
        by_target = outer[np.argsort(self._table.target[outer], kind="stable")]
        targets, starts = np.unique(
            self._group_of[self._table.target[by_target]], return_index=True
        )
        batch: dict[int, Indices] = {}
        seconds, held = 0.0, 0
        for target, updates in zip(targets.tolist(), np.split(by_target, starts)[1:], strict=True):
            more = self._least_seconds[updates].sum()
            too_large = held + self._sizes[target] > self._capacity.entries
            if batch and (max(seconds, more) >= self._grain or too_large):
                yield batch
                batch, seconds, held = {}, 0.0, 0
            batch[target] = updates
            seconds, held = seconds + more, held + self._sizes[target]
        if batch:
            yield batch

    def _update_task(self, batch: dict[int, Indices]) -> UpdateTask:
        together = np.concatenate(list(batch.values()))
        return UpdateTask(
            targets=list(batch),
            updates=[[self._updates[each] for each in some.tolist()] for some in batch.values()],
            work=int(self._work[together].max()),
            seconds=self._by_device(self._seconds(together)),
        )

    def _seconds(self, updates: Indices) -> Floats:
        return np.asarray(self._update_seconds[:, updates].sum(axis=1))

    def _by_device(self, seconds: Floats) -> Seconds:
        return dict(zip(self._costs, seconds.tolist(), strict=True))
