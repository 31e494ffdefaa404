"""Times that no schedule can beat. Transfers and overheads are left out, so they stay bounds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from perfcal_runtime.core.estimates import Call
from perfcal_runtime.core.handles import Transfer
from perfcal_runtime.core.platform import Platform, Worker
from perfcal_runtime.core.task import Task
from perfcal_runtime.executors.task_costs import pass_factor
from perfcal_runtime.models.schema import Device

#: A task's seconds on each device class that may run it.
Times = tuple[tuple[str, float], ...]


class Bounds:
    """Watches the submissions of a run."""

    def __init__(self, platform: Platform) -> None:
        #: The longest chain of dependent tasks, each on its quickest device.
        self.critical_path = 0.0
        self._workers = Counter(worker.device for worker in platform.workers)
        self._devices = {each.device: platform.overheads(each.spec) for each in platform.workers}
        self._kinds: dict[tuple[Call, frozenset[Worker]], _Kind] = {}

    def submitted(self, task: Task, before: list[Task]) -> None:
        depth = 0.0
        for earlier in before:
            if earlier.depth > depth:
                depth = earlier.depth
        if task.call is not None:
            kind = self._kinds.get((task.call, task.workers))
            if kind is None:
                kind = _Kind(task.call, task.workers, self._devices)
                self._kinds[task.call, task.workers] = kind
            kind.count += 1
            depth += kind.least
        task.depth = depth
        if depth > self.critical_path:
            self.critical_path = depth

    def ran(self, task: Task, start: float, end: float) -> None:
        pass

    def copied(self, transfer: Transfer, start: float, end: float) -> None:
        pass

    def area(self) -> float:
        """The least time in which the workers could share the work, if tasks could be split."""
        counts: Counter[Times] = Counter()
        for kind in self._kinds.values():
            counts[kind.times] += kind.count
        if len(self._workers) == 1 or not counts:
            work = sum(count * times[0][1] for times, count in counts.items())
            return work / self._workers.total()
        return _shared_out(counts, self._workers)


class _Kind:
    def __init__(self, call: Call, able: frozenset[Worker], devices: Mapping[str, Device]) -> None:
        allowed = {worker.device for worker in able}
        self.times: Times = tuple(
            (
                device,
                min(each.prior() * pass_factor(call, each, devices[device]) for each in options),
            )
            for device, options in call.options.items()
            if device in allowed
        )
        self.least = min(seconds for _, seconds in self.times)
        self.count = 0


def _shared_out(counts: Counter[Times], workers: Counter[str]) -> float:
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
