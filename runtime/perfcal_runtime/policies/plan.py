"""The `plan` policy: look at the whole graph, search for a schedule, and follow it.

Tasks are held back until the program waits, when the graph is known. Each then has a queue and a
planned start, which orders the queue. Since a task's place is known before it is ready, its
operands travel as soon as they are written. Once the run is far from the plan, dmdas takes over.
"""

from __future__ import annotations

import functools
import heapq
import statistics
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from perfcal_runtime.core.handles import Route
from perfcal_runtime.core.platform import Worker
from perfcal_runtime.core.task import Task
from perfcal_runtime.devices.base import HOST
from perfcal_runtime.policies.dmda import Dmdas, WorkerQueue
from perfcal_runtime.policies.heft import Edge, Schedule, TaskDag, search

#: The effort of one search, and the size past which a graph is left to dmdas.
PLACEMENTS, MAX_TASKS = 300_000, 12_000
#: Tasks are held no longer than this for a program that does not wait.
PATIENCE_SECONDS = 0.25
#: The plan is dropped when the run is late by this share of its length.
DEPARTURE = 0.25


class PlannedSlot(NamedTuple):
    queue: WorkerQueue
    start: float
    end: float


class PlanSearch:
    """The search for one graph's schedule. It runs once, and reads no task, so it needs no lock."""

    def __init__(self, tasks: Sequence[Task], graph: TaskDag) -> None:
        self.tasks = tasks
        self.found: Schedule | None = None
        self._graph = graph
        self._searching = threading.Lock()

    def schedule(self) -> Schedule:
        with self._searching:
            if self.found is None:
                self.found = _searched(self._graph)
            return self.found


class PlanPolicy(Dmdas):
    _submitted = 0

    def on_submit(self, task: Task) -> None:
        self._submitted = task.id + 1

    def start(self, workers: Sequence[Worker], now: Callable[[], float]) -> None:
        super().start(workers, now)
        self.review_seconds = 0.01
        self._held: list[Task] = []
        self._held_since = 0.0
        self._prepared = False  # whether `_search` has been decided for them
        self._search: PlanSearch | None = None
        self._slots: dict[Task, PlannedSlot] = {}
        # The tasks that are not yet handed out, in planned order.
        self._due: dict[WorkerQueue, dict[Task, PlannedSlot]] = {}
        self._origin = self._tolerance = self._lag = 0.0
        self._seen = 0  # tasks submitted before the last one ended, which are never held
        self._in_progress: set[Task] = set()  # queued or running

    def push(self, task: Task) -> None:
        if task in self._slots:
            self._follow(task)
        elif self._in_progress or task.id < self._seen:
            super().push(task)
        else:
            self._held_since = self._held_since if self._held else self._now()
            self._held.append(task)
            return
        self._in_progress.add(task)

    def pop(self, worker: Worker) -> Task | None:
        queue = self._queue_of[worker]
        if self._slots and queue.entries and self._would_delay(queue, worker):
            return None
        task = super().pop(worker)
        if task is not None and self._slots:
            self._due[queue].pop(task, None)
        return task

    def finished(self, task: Task, worker: Worker) -> None:
        self._in_progress.discard(task)
        self._seen = self._submitted
        slot = self._slots.pop(task, None)
        if slot is not None:
            self._lag = self._now() - self._origin - slot.end
            if self._lag > self._tolerance:
                self._abandon()
        if not self._slots:
            super().finished(task, worker)
        elif self._moves_data:
            self._send_ahead(task)

    def prepare(self, *, waiting: bool) -> Callable[[], object] | None:
        due = waiting or self._now() - self._held_since > PATIENCE_SECONDS
        if self._held and due and not self._prepared:
            self._search, self._prepared = self._new_search(), True
        return None if self._search is None else self._search.schedule

    def review(self) -> None:
        if self._prepared and (self._search is None or self._search.found is not None):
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
        search = self._search if self._prepared else self._new_search()
        if search is not None:
            self._adopt(search.tasks, search.schedule())
        held, self._held, self._search, self._prepared = self._held, [], None, False
        self._in_progress.update(held)
        for task in sorted(held, key=lambda task: -task.priority):
            if task in self._slots:
                self._follow(task)
            else:
                super().push(task)

    def _new_search(self) -> PlanSearch | None:
        tasks = _reachable(self._held)
        # On a cluster, all the workers that may run a task can have died.
        stranded = any(task.workers and task.workers.isdisjoint(self._queue_of) for task in tasks)
        if 1 < len(tasks) <= MAX_TASKS and not stranded:
            return PlanSearch(tasks, _graph(tasks, self._queues))
        return None

    def _adopt(self, tasks: Sequence[Task], schedule: Schedule) -> None:
        self._origin, self._lag = self._now(), 0.0
        self._tolerance = DEPARTURE * schedule.length
        self._slots.clear()
        self._due = {queue: {} for queue in self._queues}
        for number in sorted(range(len(tasks)), key=schedule.starts.__getitem__):
            task = tasks[number]
            if task.workers and task.worker is None:
                queue = self._queues[schedule.queues[number]]
                slot = PlannedSlot(queue, schedule.starts[number], schedule.ends[number])
                self._slots[task] = self._due[queue][task] = slot

    def _follow(self, task: Task) -> None:
        slot = self._slots[task]
        # Unlike the negative serial numbers of dmdas, so that no two entries tie.
        serial = sys.maxsize - task.id
        slot.queue.add((-slot.start, serial, task.seconds(slot.queue.worker), task))
        if self._moves_data:
            task.prefetch(slot.queue.worker)

    def _would_delay(self, queue: WorkerQueue, worker: Worker) -> bool:
        """Whether the queue's first ready task would be in the way of one planned before it."""
        _, _, seconds, task = queue.entries[-1]
        if task not in self._slots:
            return False
        now = self._now()
        origin = self._origin + max(self._lag, 0)
        end = worker.expected_free(now) + seconds
        others = sorted(each.expected_free(now) for each in queue.workers if each is not worker)
        for earlier, slot in self._due[queue].items():
            if earlier is task or origin + slot.start >= end:
                return False
            start = max(origin + slot.start, now)
            if not others or others[0] > start:
                return any(each.held for each in self._queue_of)  # or nothing would ever end
            heapq.heapreplace(others, max(start, others[0]) + slot.end - slot.start)
        return False

    def _send_ahead(self, task: Task) -> None:
        """Prefetch what a finished task wrote to the workers planned for its readers."""
        readers = [each for each in task.successors if each in self._slots]
        for reader in sorted(readers, key=lambda each: self._slots[each].start):
            reader.prefetch(self._slots[reader].queue.worker, written_by=task)

    def _abandon(self) -> None:
        self._slots.clear()
        queued = [queue.take()[3] for queue in self._queues for _ in range(queue.length)]
        for task in sorted(queued, key=lambda task: -task.priority):
            super().push(task)


#: A program that repeats its graph is planned for once.
@functools.lru_cache(maxsize=8)
def _searched(graph: TaskDag) -> Schedule:
    return search(graph, PLACEMENTS)


def forget_plans() -> None:
    """Have the next run search for itself, as it would in a new process."""
    _searched.cache_clear()


def _reachable(roots: Sequence[Task]) -> list[Task]:
    found, unseen = set(roots), list(roots)
    while unseen and len(found) <= MAX_TASKS:
        later = [task for task in unseen.pop().successors if task not in found]
        found.update(later)
        unseen += later
    return sorted(found, key=lambda task: task.id)


def _graph(tasks: Sequence[Task], queues: Sequence[WorkerQueue]) -> TaskDag:
    """The tasks as a DAG. The runtime's own steps take no time, in a further queue on the host."""
    numbers = {task: number for number, task in enumerate(tasks)}
    memories = [queue.worker.memory for queue in queues]
    memories.append(next(each for each in (memories[0], *memories[0].routes) if each.name == HOST))
    routes = [route for memory in memories for route in memory.routes.values()] or [Route(0.0, 0.0)]
    latency, seconds_per_byte = map(statistics.fmean, zip(*routes, strict=True))
    before: list[list[Edge]] = [[] for _ in tasks]
    after: list[list[Edge]] = [[] for _ in tasks]
    for number, task in enumerate(tasks):
        for later in task.successors:
            nbytes = later.bytes_from(task)
            delay = latency + nbytes * seconds_per_byte if nbytes else 0.0
            after[number].append(Edge(numbers[later], delay))
            before[numbers[later]].append(Edge(number, delay))
    options = tuple(_options(task, queues) for task in tasks)
    devices = [*(queue.worker.device for queue in queues), None]
    return TaskDag(
        options=options,
        classes=tuple(devices.index(device) for device in devices),
        before=tuple(map(tuple, before)),
        after=tuple(map(tuple, after)),
        widths=(*(len(queue.workers) for queue in queues), 1),
        memories=tuple(memories.index(memory) for memory in memories),
    )


def _options(task: Task, queues: Sequence[WorkerQueue]) -> tuple[tuple[int, float], ...]:
    if not task.workers:
        return ((len(queues), 0.0),)
    options = []
    for number, queue in enumerate(queues):
        if not task.workers.isdisjoint(queue.workers):
            options.append((number, task.estimate_on(queue.worker).initial_seconds()))
    return tuple(options)
