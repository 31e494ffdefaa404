"""The `plan` policy: look at the whole graph, search for a schedule, and follow it.

Tasks are held back until the program waits, when the graph is known. Each then has a lane and a
planned start, which orders the lane's queue. Since a task's place is known before it is ready, its
operands travel as soon as they are written. Once the run is far from the plan, dmdas takes over.
"""

from __future__ import annotations

import functools
import heapq
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from perfcal_runtime.core.handles import Route
from perfcal_runtime.core.platform import Worker
from perfcal_runtime.core.task import Task
from perfcal_runtime.policies.dmda import Dmdas, WorkerQueue
from perfcal_runtime.policies.heft import Edge, Schedule, TaskDag, search

#: The effort of one search, and the size past which a graph is left to dmdas.
PLACEMENTS, MAX_TASKS = 300_000, 12_000
#: Tasks are held no longer than this for a program that does not wait.
PATIENCE_SECONDS = 0.25
#: The plan is dropped when the run is late by this share of its length.
DEPARTURE = 0.25


class PlannedSlot(NamedTuple):
    lane: WorkerQueue
    start: float
    end: float


class PlanPolicy(Dmdas):
    def start(self, workers: Sequence[Worker], now: Callable[[], float]) -> None:
        super().start(workers, now)
        self.review_seconds = 0.01
        self._held: list[Task] = []
        self._held_since = 0.0
        self._slots: dict[Task, PlannedSlot] = {}
        self._due: dict[
            WorkerQueue, dict[Task, PlannedSlot]
        ] = {}  # not yet handed out, in planned order
        self._origin = self._tolerance = self._lag = 0.0
        self._seen = 0  # tasks submitted before the last one ended, which are never held
        self._through: set[Task] = set()  # queued or running

    def push(self, task: Task) -> None:
        if task in self._slots:
            self._follow(task)
        elif self._through or task.id < self._seen:
            super().push(task)
        else:
            self._held_since = self._held_since if self._held else self._now()
            self._held.append(task)
            return
        self._through.add(task)

    def pop(self, worker: Worker) -> Task | None:
        lane = self._lane_of[worker]
        if self._slots and lane.queue and self._would_delay(lane, worker):
            return None
        task = super().pop(worker)
        if task is not None and self._slots:
            self._due[lane].pop(task, None)
        return task

    def finished(self, task: Task, worker: Worker) -> None:
        self._through.discard(task)
        self._seen = task.scheduler.submitted
        slot = self._slots.pop(task, None)
        if slot is not None:
            self._lag = self._now() - self._origin - slot.end
            if self._lag > self._tolerance:
                self._abandon()
        if not self._slots:
            super().finished(task, worker)
        elif self._moves_data:
            self._send_ahead(task)

    def review(self) -> None:
        if self._held and self._now() - self._held_since > PATIENCE_SECONDS:
            self.flush()
        if self._slots:
            next_end = min(slot.end for slot in self._slots.values())
            if self._now() - self._origin - next_end <= self._tolerance:
                return
            self._abandon()
        super().review()

    def flush(self) -> None:
        if not self._held:
            return
        held, self._held = self._held, []
        self._through.update(held)
        tasks = _reachable(held)
        # On a cluster, all the workers that may run a task can have died.
        stranded = any(task.call and task.workers.isdisjoint(self._lane_of) for task in tasks)
        if 1 < len(tasks) <= MAX_TASKS and not stranded:
            self._adopt(tasks, _searched(_graph(tasks, self._lanes)))
        for task in sorted(held, key=lambda task: -task.priority):
            if task in self._slots:
                self._follow(task)
            else:
                super().push(task)

    def _adopt(self, tasks: Sequence[Task], schedule: Schedule) -> None:
        self._origin, self._lag = self._now(), 0.0
        self._tolerance = DEPARTURE * schedule.length
        self._slots.clear()
        self._due = {lane: {} for lane in self._lanes}
        for number in sorted(range(len(tasks)), key=schedule.starts.__getitem__):
            task = tasks[number]
            if task.call is not None and task.worker is None:
                lane = self._lanes[schedule.lanes[number]]
                slot = PlannedSlot(lane, schedule.starts[number], schedule.ends[number])
                self._slots[task] = self._due[lane][task] = slot

    def _follow(self, task: Task) -> None:
        slot = self._slots[task]
        slot.lane.add((-slot.start, -task.id, task.seconds(slot.lane.worker), task))
        if self._moves_data:
            task.prefetch(slot.lane.worker)

    def _would_delay(self, lane: WorkerQueue, worker: Worker) -> bool:
        """Whether the lane's first ready task would be in the way of one planned before it."""
        _, _, seconds, task = lane.queue[-1]
        if task not in self._slots:
            return False
        now = self._now()
        origin = self._origin + max(self._lag, 0)
        end = worker.expected_free(now) + seconds
        others = sorted(each.expected_free(now) for each in lane.workers if each is not worker)
        for earlier, slot in self._due[lane].items():
            if earlier is task or origin + slot.start >= end:
                return False
            start = max(origin + slot.start, now)
            if not others or others[0] > start:
                return any(each.held for each in self._lane_of)  # or nothing would ever end
            heapq.heapreplace(others, max(start, others[0]) + slot.end - slot.start)
        return False

    def _send_ahead(self, task: Task) -> None:
        """What the task wrote is final until its readers have run, so it can go to them now."""
        coherence = task.scheduler.coherence
        written = [handle for handle, mode in task.accesses if mode.writes]
        readers = [each for each in task.successors if each in self._slots]
        for reader in sorted(readers, key=lambda each: self._slots[each].start):
            accesses = [(handle, mode) for handle, mode in reader.accesses if handle in written]
            assert coherence is not None
            coherence.prefetch(accesses, self._slots[reader].lane.worker.memory)

    def _abandon(self) -> None:
        self._slots.clear()
        queued = [lane.take()[3] for lane in self._lanes for _ in range(len(lane.queue))]
        for task in sorted(queued, key=lambda task: -task.priority):
            super().push(task)


#: A program that repeats its graph is planned for once.
@functools.lru_cache(maxsize=8)
def _searched(graph: TaskDag) -> Schedule:
    return search(graph, PLACEMENTS)


def _reachable(roots: Sequence[Task]) -> list[Task]:
    found, unseen = set(roots), list(roots)
    while unseen and len(found) <= MAX_TASKS:
        later = [task for task in unseen.pop().successors if task not in found]
        found.update(later)
        unseen += later
    return sorted(found, key=lambda task: task.id)


def _graph(tasks: Sequence[Task], lanes: Sequence[WorkerQueue]) -> TaskDag:
    """The runtime's own steps take no time, on a further lane in the host's memory."""
    numbers = {task: number for number, task in enumerate(tasks)}
    memories = [*(lane.worker.memory for lane in lanes), tasks[0].scheduler.platform.host]
    routes = [route for memory in memories for route in memory.routes.values()] or [Route(0.0, 0.0)]
    latency, seconds_per_byte = map(statistics.fmean, zip(*routes, strict=True))
    before: list[list[Edge]] = [[] for _ in tasks]
    after: list[list[Edge]] = [[] for _ in tasks]
    for number, task in enumerate(tasks):
        written = {handle for handle, mode in task.accesses if mode.writes}
        for later in task.successors:
            nbytes = sum(h.nbytes for h, mode in later.accesses if mode.reads and h in written)
            delay = latency + nbytes * seconds_per_byte if nbytes else 0.0
            after[number].append(Edge(numbers[later], delay))
            before[numbers[later]].append(Edge(number, delay))
    options = tuple(_options(task, lanes) for task in tasks)
    devices = [*(lane.worker.device for lane in lanes), None]
    return TaskDag(
        options=options,
        classes=tuple(devices.index(device) for device in devices),
        before=tuple(map(tuple, before)),
        after=tuple(map(tuple, after)),
        widths=(*(len(lane.workers) for lane in lanes), 1),
        memories=tuple(memories.index(memory) for memory in memories),
    )


def _options(task: Task, lanes: Sequence[WorkerQueue]) -> tuple[tuple[int, float], ...]:
    if task.call is None:
        return ((len(lanes), 0.0),)
    options = []
    for number, lane in enumerate(lanes):
        if not task.workers.isdisjoint(lane.workers):
            estimate = task.call.best(lane.worker.device)
            options.append((number, estimate.prior() + estimate.profile.dispatch))
    return tuple(options)
