"""Carries a schedule out on a virtual clock. Nothing is computed and no array is touched.

Three things take time. A worker runs one task at a time, for as long as the model says. A channel
carries one transfer at a time. And the interpreter, which all workers share, is held for the
measured cost of submitting, scheduling and dispatching each task. A native graph holds the
interpreter only while it is built, and the executor's own C then schedules it on the same clock.
"""

from __future__ import annotations

import heapq
import math
import random
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.codelets import W
from perfcal_runtime.core.estimates import MAX_SHAPES, Call, Estimate, InnerCalls
from perfcal_runtime.core.graph import MODES
from perfcal_runtime.core.handles import Handle, Transfer
from perfcal_runtime.core.interfaces import Executor
from perfcal_runtime.core.parts import DataByNumber
from perfcal_runtime.core.platform import Worker
from perfcal_runtime.core.runnable import GraphTask
from perfcal_runtime.core.scheduler import Scheduler
from perfcal_runtime.core.task import Task
from perfcal_runtime.devices.cpu.backend import CPU
from perfcal_runtime.executors.task_costs import (
    Durations,
    FreshPages,
    TaskCost,
    native_seconds,
    task_cost,
)
from perfcal_runtime.models.schema import Device, NativeCosts
from perfcal_runtime.native.plan import NativePlan
from perfcal_runtime.native.pool import NativePool, NativeRun


def as_modelled(task: Task, worker: Worker) -> float:
    """The duration that the model predicts, with no noise."""
    return task.estimate.prior()


def with_noise(seed: int) -> Durations:
    """Durations that scatter as single timings did, at a machine speed drawn once for the run."""
    normal = random.Random(seed).gauss
    pace = normal()

    def seconds(task: Task, worker: Worker) -> float:
        estimate = task.estimate
        scatter = estimate.spread * normal() + estimate.profile.shift * pace
        return estimate.prior() * math.exp(scatter)

    return seconds


@dataclass
class TimeSpent:
    """The seconds of a simulated run, by what took them. Many of them overlap."""

    calls: dict[tuple[Call, Estimate], float] = field(default_factory=lambda: defaultdict(float))
    #: By the names of the source and the target.
    links: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    interpreter: float = 0.0
    inner_calls: list[Iterable[InnerCalls]] = field(default_factory=list)


class SimulatedExecutor(Executor):
    simulated = True
    lock = nullcontext()

    def __init__(self, durations: Durations = as_modelled, spent: TimeSpent | None = None) -> None:
        self._spent = spent or TimeSpent()
        self._durations = durations
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[[Any, float], None], Any, float]] = []
        self._serial = 0
        self._interpreter_free = 0.0
        self._calling_back = False
        self._costs: dict[tuple[Call | None, Estimate], TaskCost] = {}
        self._pages = FreshPages()
        self._built: weakref.WeakSet[NativePlan] = weakref.WeakSet()

    def open(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        workers = scheduler.platform.workers
        self._devices = [scheduler.platform.overheads(worker.spec) for worker in workers]
        self._free = [0.0] * len(workers)
        self._task_seconds = max(device.submit_seconds for device in self._devices)
        self._step_seconds = max(device.step_seconds for device in self._devices)
        self._paid_seconds = 0.0  # for the submissions so far
        self._gaps = [scheduler.platform.gaps.get(worker.device, 0.0) for worker in workers]
        self._task_overhead = scheduler.platform.task_overhead or 0.0

    def now(self) -> float:
        return self._now

    def on_worker(self) -> bool:
        return self._calling_back

    def start(self, task: Task, worker: Worker) -> None:
        assert task.call is not None
        index, dispatch, now = worker.index, task.estimate.profile.dispatch, self._now
        device = self._devices[index]
        cost = self._costs.get((task.call, task.estimate)) or self._cost(task, worker)
        interpreter, factor, writes = cost
        taken = now if now > self._interpreter_free else self._interpreter_free
        self._interpreter_free = launched = taken + interpreter
        arrival, free = launched + device.launch_seconds, self._free[index]
        start = (arrival if arrival > free else free) + self._gaps[index]
        seconds = self._durations(task, worker) * factor + self._task_overhead
        if writes and device.touch_bandwidth:
            fresh = sum(self._pages.touch(task.handles[position]) for position in writes)
            seconds += fresh / device.touch_bandwidth
        self._free[index] = start + seconds
        self._spent.calls[task.call, task.estimate] += seconds
        self._spent.interpreter += interpreter
        self._at(start + seconds, self._finish, task, start - dispatch)
        period = self._scheduler.policy.review_seconds
        if period is not None and seconds > task.predicted + period:
            self._at(start + task.predicted + period, self._review, task, period)

    def start_graph(self, task: GraphTask) -> None:
        plan, runnable = task.plan, task.plan.runnable
        assert isinstance(plan, NativePlan)
        devices = {device.name: device for device in self._devices}
        costs = self._devices[0].native or NativeCosts()
        seconds = costs.graph_seconds
        if plan not in self._built:
            self._built.add(plan)
            each = costs.build_seconds if runnable.batches else self._task_seconds
            seconds += runnable.batches * costs.batch_seconds + len(runnable) * each
        self._spent.interpreter += seconds
        self._interpreter_free = begin = max(self._now, self._interpreter_free) + seconds
        fresh = self._fresh_bytes(task)
        durations = np.array(
            [self._in_graph(task, devices[name], fresh) for name in plan.libraries]
        )
        run = NativeRun(plan, task.records, None)
        NativePool(plan.workers).simulate(run, durations, np.maximum(self._free, begin))
        (ran,) = np.nonzero(task.records["worker"] >= 0)
        workers, ends = task.records["worker"][ran], task.records["end"][ran]
        free = np.array(self._free)
        np.maximum.at(free, workers, ends)
        self._free = free.tolist()
        for row, device in enumerate(plan.libraries):
            own = ran[plan.classes[workers] == row]
            by_kind = np.bincount(runnable.graph.kind[own], durations[row, own])
            for operation, spent in zip(runnable.operations, by_kind.tolist(), strict=False):
                if spent and operation.call:
                    self._spent.calls[operation.call, operation.call.best(device)] += spent
        self._at(float(ends.max(initial=begin)), self._finish_graph, task, begin)

    def _in_graph(
        self, task: GraphTask, device: Device, fresh: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """The duration of each of a graph's tasks on one class."""
        runnable, name = task.plan.runnable, device.name
        examples = []  # a task of each kind, as `Durations` takes one
        for operation in runnable.operations:
            examples.append(example := Task(self._scheduler, operation.kernel.name, (), ()))
            assert operation.call is not None
            example.estimate = operation.call.best(
                name if name in operation.call.options else next(iter(operation.call.options))
            )
        means = [
            each.estimate.profile.mean_over_median or device.mean_over_median for each in examples
        ]
        seconds = native_seconds(runnable, device) * np.array(means)[runnable.graph.kind]
        if self._durations is not as_modelled:
            worker = next(each for each in self._scheduler.platform.workers if each.device == name)
            tasks = [examples[kind] for kind in runnable.graph.kind.tolist()]
            seconds *= [self._durations(each, worker) / each.estimate.prior() for each in tasks]
        own_cost = (device.native or NativeCosts()).task_seconds + self._task_overhead
        return np.asarray(seconds + own_cost + fresh / (device.touch_bandwidth or math.inf))

    def _fresh_bytes(self, task: GraphTask) -> NDArray[np.float64]:
        """For each of a graph's tasks, the bytes that it is the first to touch."""
        runnable, data = task.plan.runnable, DataByNumber(task.data)
        graph, fresh = runnable.graph, np.zeros(len(runnable))
        (writes,) = np.nonzero(graph.modes == MODES.index(W))
        numbers = graph.data.starts.searchsorted(writes, "right") - 1
        for number, datum in zip(numbers.tolist(), graph.data.items[writes].tolist(), strict=True):
            if not runnable.operation(number).is_priced:
                fresh[number] += self._pages.touch_datum(*data.locate(datum))
        return fresh

    def _finish_graph(self, task: GraphTask, _: float) -> None:
        self._scheduler.graph_finished(task)

    def copy(self, transfer: Transfer) -> None:
        memory = transfer.target.memory
        seconds = memory.seconds_from(transfer.source.memory, transfer.handle.nbytes)
        self._spent.links[transfer.source.memory.name, memory.name] += seconds
        self._at(self._now + seconds, self._copied, transfer, self._now)

    def block(self, done: Callable[[], bool], timeout: float | None) -> bool:
        events, deadline = self._events, math.inf if timeout is None else self._now + timeout
        calls, steps = self._scheduler.calls, self._scheduler.steps
        owed = calls * self._task_seconds + steps * self._step_seconds
        taken = max(self._now, self._interpreter_free)
        self._spent.interpreter += owed - self._paid_seconds
        self._interpreter_free, self._paid_seconds = taken + owed - self._paid_seconds, owed
        while not done() and events:
            if events[0][0] > deadline:
                self._now = deadline
                return False
            self._now, _, happen, subject, since = heapq.heappop(events)
            happen(subject, since)
        return True

    def forget(self, handle: Handle) -> None:
        self._pages.forget(handle)

    def compute_here(self, function: Callable[[], object], call: Callable[[], Call]) -> None:
        made = call()
        estimate = made.best(CPU.name)
        duration = estimate.initial_seconds()
        self._spent.calls[made, estimate] += duration
        self.pass_time(duration)

    def pass_time(self, seconds: float) -> None:
        """The program computes for so long, and the workers go on meanwhile."""
        end = self._now + seconds
        if self._events and self._events[0][0] <= end:
            self.block(lambda: False, seconds)
        self._now = end

    def note_inner_calls(self, calls: Iterable[InnerCalls]) -> None:
        self._spent.inner_calls.append(calls)

    def _cost(self, task: Task, worker: Worker) -> TaskCost:
        if len(self._costs) >= MAX_SHAPES:
            self._costs.clear()
        on_host = worker.memory is self._scheduler.platform.host
        cost = task_cost(task, self._devices[worker.index], on_host=on_host)
        self._costs[task.call, task.estimate] = cost
        return cost

    def _at(
        self, time: float, happen: Callable[[Any, float], None], subject: Any, since: float
    ) -> None:
        self._serial += 1
        heapq.heappush(self._events, (time, self._serial, happen, subject, since))

    def _finish(self, task: Task, start: float) -> None:
        self._scheduler.finished(task, start, self._now, None)
        if task.callback is not None:
            error, self._calling_back = None, True
            try:
                task.callback(task)
            except Exception as raised:
                error = raised
            self._calling_back = False
            self._scheduler.called_back(task, error)

    def _copied(self, transfer: Transfer, start: float) -> None:
        self._scheduler.copied(transfer, start, self._now)

    def _review(self, late: Task, period: float) -> None:
        """Call the policy's review while a task is late. On time, it would change nothing."""
        if not late.finished:
            self._scheduler.review()
            self._at(self._now + period, self._review, late, period * 1.1)
