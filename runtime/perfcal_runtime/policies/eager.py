"""The eager and work-stealing policies, which need no model."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Sequence

from perfcal_runtime.core.interfaces import Policy
from perfcal_runtime.core.platform import Worker
from perfcal_runtime.core.task import Task


class Eager(Policy):
    """One queue by priority, from which any free worker takes the first task that it can run."""

    def start(self, workers: Sequence[Worker], now: Callable[[], float]) -> None:
        # A heap for each set of able workers, so that nobody searches past tasks it cannot run.
        self._heaps: dict[frozenset[Worker], list[tuple[float, int, Task]]] = {}

    def push(self, task: Task) -> None:
        heapq.heappush(self._heaps.setdefault(task.workers, []), (-task.priority, task.id, task))

    def pop(self, worker: Worker) -> Task | None:
        heaps = [heap for able, heap in self._heaps.items() if heap and worker in able]
        return heapq.heappop(min(heaps, key=lambda heap: heap[0]))[2] if heaps else None


class WorkStealing(Policy):
    """A task stays with the worker that made it ready, until an idle worker steals it."""

    def start(self, workers: Sequence[Worker], now: Callable[[], float]) -> None:
        self._queues: dict[Worker, deque[Task]] = {worker: deque() for worker in workers}
        self._turns = itertools.cycle(workers)
        self._last = workers[0]

    def finished(self, task: Task, worker: Worker) -> None:
        self._last = worker

    def push(self, task: Task) -> None:
        owner = self._last
        while not task.runs_on(owner):
            owner = next(self._turns)
        self._queues[owner].append(task)

    def pop(self, worker: Worker) -> Task | None:
        if self._queues[worker]:
            return self._queues[worker].popleft()
        for queue in sorted(self._queues.values(), key=len, reverse=True):
            # The newest is the one that its owner would reach last.
            for depth, task in enumerate(itertools.islice(reversed(queue), 64)):
                if task.runs_on(worker):
                    del queue[-1 - depth]
                    return task
        return None
