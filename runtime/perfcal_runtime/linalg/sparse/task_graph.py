"""The tasks of a sparse factorisation, and what each should take."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime import kernels
from perfcal_runtime.codelets import variant
from perfcal_runtime.core.estimates import InnerCalls
from perfcal_runtime.devices import KINDS
from perfcal_runtime.devices.base import WorkerSpec
from perfcal_runtime.linalg.sparse.symbolic import (
    Indices,
    Panel,
    PanelLayout,
    Update,
    Updates,
    postorder,
)
from perfcal_runtime.runtime import Runtime, session_of

# What the steps of a sparse factorisation should take on each class of device.
#
# No two tasks share a shape, so a task's time is the sum of its kernels' polynomials, of Python's
# cost for each call, and of the bytes that it scatters. Sizes may be numbers or arrays.


#: A number, or an array of them.
Sizes = Any
_TASK_SECONDS = 3e-5

# Python's work round the kernels, in calls: see `numeric.py`.
_VIEW_CALLS, _SCATTER_CALLS = 1, 2
#: Panels that a supernode typically updates, for use before its rows are known.
_TYPICAL_TARGETS = 6


class KernelCost:
    """One variant of a built-in kernel on one device class."""

    def __init__(
        self, runtime: Runtime, spec: WorkerSpec, name: str, dispatch: float, **flags: Any
    ) -> None:
        self._codelet, self._device = kernels.get(name), spec.device
        self._flags = variant(self._codelet, flags)
        model = runtime.model
        self._cost = model.find(self._codelet.name, spec.device, self._flags) if model else None
        self._rate, self._dispatch = KINDS[spec.kind].seconds_per_flop, dispatch
        if self._cost is None:
            session_of(runtime).predictor.gaps.add((self._codelet.name, spec.device))

    def __call__(self, **dims: Sizes) -> Sizes:
        if self._cost is not None:
            return self._cost.predict(dims) + self._dispatch
        assert self._codelet.flops is not None
        return self._codelet.flops(**dims, **self._flags) * self._rate + self._dispatch

    def calls(self, **dims: Indices) -> InnerCalls:
        return InnerCalls(self._codelet, self._device, self._flags, dims)


class SparseCosts:
    def __init__(self, runtime: Runtime, spec: WorkerSpec, dtype: np.dtype[Any]) -> None:
        device = session_of(runtime).platform.overheads(spec)
        self.task = device.task_seconds or _TASK_SECONDS
        self._call = device.dispatch_seconds or KINDS[spec.kind].dispatch_seconds
        self._entry = dtype.itemsize / (device.copy_bandwidth or KINDS[spec.kind].copy_bandwidth)

        def kernel(family: str, **flags: Any) -> KernelCost:
            name = kernels.for_dtype(family, dtype).name
            return KernelCost(runtime, spec, name, self._call, **flags)

        self._potrf = kernel("potrf")
        self._trsm = kernel("trsm", transa="C")
        self._gemm = kernel("gemm", transb="C", beta=0)
        self._left_trsm = kernel("trsm", side="L", transa="N")
        self._plain_gemm = kernel("gemm", transb="N", beta=0)

    def assembly(self, entries: Sizes) -> Sizes:
        """Touching memory for the first time, which is what `copy_bandwidth` measures."""
        return entries * self._entry

    def panel(self, width: Sizes, height: Sizes) -> Sizes:
        """Its diagonal block, and the rows below."""
        return _VIEW_CALLS * self._call + self._potrf(n=width) + self._trsm(m=height, n=width)

    def update(self, m: Sizes, n: Sizes, k: Sizes, scattered: Sizes) -> Sizes:
        product = _VIEW_CALLS * self._call + self._gemm(m=m, n=n, k=k)
        return product + scattered * self._scatter(m * n)

    def supernode(self, width: Sizes, height: Sizes) -> Sizes:
        """A panel and all its updates, which together fill about half a square."""
        count = np.minimum(height, _TYPICAL_TARGETS)
        update = self.update(np.ceil(height / 2), np.ceil(height / _TYPICAL_TARGETS), width, True)
        return self.assembly((width + height) * width) + self.panel(width, height) + count * update

    def substitution(self, width: Sizes, height: Sizes, columns: int) -> Sizes:
        """One panel's part in one of the two sweeps of a solve."""
        product = self._plain_gemm(m=height, n=columns, k=width) + self._scatter(height * columns)
        return self._left_trsm(m=width, n=columns) + product

    def inner_calls(self, layout: PanelLayout) -> Iterator[InnerCalls]:
        """The kernels' calls in a factorisation."""
        table = layout.updates()
        m, n = layout.lengths[table.source] - table.lo, table.hi - table.lo
        yield self._potrf.calls(n=layout.widths)
        yield self._trsm.calls(m=layout.heights, n=layout.widths)
        yield self._gemm.calls(m=m, n=n, k=layout.widths[table.source])

    def _scatter(self, entries: Sizes) -> Sizes:
        return _SCATTER_CALLS * self._call + entries * self._entry


class SupernodeTable:
    """`SparseCosts.supernode` by interpolation, since amalgamation asks for thousands of them."""

    def __init__(self, costs: SparseCosts, largest: int) -> None:
        steps = np.arange(2 * max(largest, 128).bit_length() + 1)
        sizes = np.unique(np.append(0, np.rint(2 ** (steps / 2))))
        self._sizes: list[float] = sizes.tolist()
        self._seconds: list[list[float]] = costs.supernode(sizes[:, None], sizes).tolist()

    def __call__(self, width: int, height: int) -> float:
        (i, across), (j, down) = self._locate(width), self._locate(height)
        narrow, wide = (row[j] + down * (row[j + 1] - row[j]) for row in self._seconds[i : i + 2])
        return narrow + across * (wide - narrow)

    def _locate(self, size: int) -> tuple[int, float]:
        sizes = self._sizes
        at = bisect.bisect_right(sizes, size, hi=len(sizes) - 1) - 1
        return at, (size - sizes[at]) / (sizes[at + 1] - sizes[at])


def device_costs(runtime: Runtime, dtype: np.dtype[Any]) -> dict[str, SparseCosts]:
    specs = {worker.device: worker.spec for worker in session_of(runtime).workers}
    return {device: SparseCosts(runtime, spec, dtype) for device, spec in specs.items()}


# Makes tasks of the panels and their updates, and merges work too small to be worth one.
#
# Consecutive panels form a *group*, which is one handle: whole small subtrees at the bottom of the
# tree, and mostly single panels above. One task fills a group and one factorises it. Further tasks
# pass its updates on, one for each later group, or one for several where they are small.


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
