"""Times that no schedule can beat. Transfers are left out, so they stay bounds."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from perfcal_runtime.core.estimates import Call
from perfcal_runtime.core.handles import Transfer
from perfcal_runtime.core.platform import Platform, Worker
from perfcal_runtime.core.runnable import GraphTask
from perfcal_runtime.core.task import Task
from perfcal_runtime.executors.task_costs import native_seconds, pass_factor
from perfcal_runtime.models.schema import Device

#: A task's seconds on each device class that may run it.
Times = tuple[tuple[str, float], ...]
#: Past this many kinds of task, the linear program would take longer than the simulation.
_MOST_KINDS = 5000


class Bounds:
    """Watches the submissions of a run."""

    def __init__(self, platform: Platform) -> None:
        #: The longest chain of dependent tasks, each on its quickest device.
        self.critical_path = 0.0
        self._workers = Counter(worker.device for worker in platform.workers)
        self._devices = {each.device: platform.overheads(each.spec) for each in platform.workers}
        self._overhead = platform.task_overhead or 0.0
        self._kinds: dict[tuple[Call, frozenset[Worker]], _Kind] = {}
        self._in_graphs: Counter[Times] = Counter()

    def submitted(self, task: Task, before: list[Task]) -> None:
        depth = 0.0
        for earlier in before:
            if earlier.depth > depth:
                depth = earlier.depth
        task.depth = depth = depth + self.count(task)
        if depth > self.critical_path:
            self.critical_path = depth

    def count(self, task: Task) -> float:
        """Add the task to the area, and give its seconds on its quickest device."""
        if task.call is None:
            return self._count_graph(task) if isinstance(task, GraphTask) else 0.0
        kind = self._kinds.get((task.call, task.workers))
        if kind is None:
            kind = _Kind(task.call, task.workers, self._devices, self._overhead)
            self._kinds[task.call, task.workers] = kind
        kind.count += 1
        return kind.least

    def _count_graph(self, task: GraphTask) -> float:
        """Add a native graph to the area, and give its own critical path."""
        rows = [native_seconds(task.plan.runnable, device) for device in self._devices.values()]
        seconds = np.array(rows) + self._overhead
        if len(rows) == 1:
            columns, counts = seconds.sum(axis=1, keepdims=True), np.ones(1, int)
        else:
            columns, counts = np.unique(seconds, axis=1, return_counts=True)
        for column, count in zip(columns.T.tolist(), counts.tolist(), strict=True):
            pairs = zip(self._devices, column, strict=True)
            self._in_graphs[tuple(pair for pair in pairs if pair[1] < math.inf)] += count
        return float(task.plan.bottom_levels(seconds.min(axis=0)).max())

    def ran_graph(self, task: GraphTask, end: float) -> None:
        pass

    def ran(self, task: Task, start: float, end: float) -> None:
        pass

    def copied(self, transfer: Transfer, start: float, end: float) -> None:
        pass

    def area(self) -> float:
        """The least time in which the workers could share the work, if tasks could be split."""
        counts = self._in_graphs.copy()
        for kind in self._kinds.values():
            counts[kind.times] += kind.count
        if len(self._workers) == 1 or not counts:
            work = sum(count * times[0][1] for times, count in counts.items())
            return work / self._workers.total()
        return _shared_out(_pooled(counts) if len(counts) > _MOST_KINDS else counts, self._workers)


class _Kind:
    __slots__ = ("count", "least", "times")

    def __init__(
        self, call: Call, able: frozenset[Worker], devices: Mapping[str, Device], overhead: float
    ) -> None:
        allowed = call.options if able is call.workers else {worker.device for worker in able}
        self.times: Times = tuple(
            (
                device,
                overhead
                + min(each.prior() * pass_factor(call, each, devices[device]) for each in options),
            )
            for device, options in call.options.items()
            if device in allowed
        )
        self.least = min(seconds for _, seconds in self.times)
        self.count = 0


def _pooled(counts: Mapping[Times, float]) -> dict[Times, float]:
    """Join kinds whose speed-ups are within 1%. Times are rounded down, so a bound stays one."""
    pooled: dict[Times, float] = defaultdict(float)
    for times, count in counts.items():
        least = min(seconds for _, seconds in times)
        ratios = ((device, 1.01 ** int(math.log(each / least, 1.01))) for device, each in times)
        pooled[tuple(ratios)] += count * least
    return pooled


def _shared_out(counts: Mapping[Times, float], workers: Counter[str]) -> float:
    """Minimise T over the share of each kind on each class, with no class busy for longer."""
    from scipy.optimize import linprog
    from scipy.sparse import coo_array

    classes = list(workers)
    shares = [
        (row, classes.index(device), count * seconds / workers[device])
        for row, (times, count) in enumerate(counts.items())
        for device, seconds in times
    ]
    kinds, places, loads = (np.array(column) for column in zip(*shares, strict=True))
    size, unit = len(shares), loads.max()
    busy = np.zeros((len(classes), size + 1))
    busy[places, np.arange(size)] = loads / unit
    busy[:, -1] = -1
    solution = linprog(
        c=np.r_[np.zeros(size), 1],
        A_ub=busy,
        b_ub=np.zeros(len(classes)),
        A_eq=coo_array((np.ones(size), (kinds, np.arange(size))), shape=(len(counts), size + 1)),
        b_eq=np.ones(len(counts)),
    )
    return float(solution.fun * unit)
