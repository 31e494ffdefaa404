"""Placement by earliest predicted finish: StarPU's dm, dmda and dmdas.

When a task becomes ready, each lane that can run it gets a score, and the lowest wins:

    end   = max(when the lane reaches it, when its transfers end) + duration
    score = end + transfers

Transfers count twice because they also occupy a link. Three things keep a wrong model from doing
lasting harm. A codelet with no model is tried on each device class. A lane that has been idle for
long is given a task anyway, as a probe. And a lane with nothing to do takes a task from another
where it would end sooner, which frees the work that is stuck behind an overrunning task.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence

from perfcal_runtime.core.interfaces import Policy
from perfcal_runtime.core.platform import Worker
from perfcal_runtime.core.task import Task

#: A lane is probed once it has idled this many times the probe's cost, which bounds the loss.
PROBE_PATIENCE = 20
#: Tasks of the top priority that dmdas compares for the data that they still lack.
LOOKAHEAD = 8

#: Priority, minus the order of arrival, predicted seconds, task. The greatest runs first.
Queued = tuple[float, int, float, Task]


class WorkerQueue:
    def __init__(self, workers: list[Worker], now: float) -> None:
        self.workers = workers
        self.worker = workers[0]  # stands for them all
        self.queue: list[Queued] = []
        self.backlog = 0.0  # predicted seconds in the queue
        self.used_at = now  # when it last ended a task

    def add(self, entry: Queued) -> None:
        bisect.insort(self.queue, entry)
        self.backlog += entry[2]

    def take(self, position: int = -1) -> Queued:
        entry = self.queue.pop(position)
        self.backlog = self.backlog - entry[2] if self.queue else 0.0
        return entry

    def is_idle(self) -> bool:
        return not self.queue and not any(worker.held for worker in self.workers)

    def start_after(self, ahead: int, now: float) -> float:
        """When a task should start that has this many queued ones before it."""
        count = len(self.workers)
        if count == 1:
            free = self.worker.expected_free(now)
            return free + self.backlog * ahead / len(self.queue) if ahead else free
        busy = [worker.free_at for worker in self.workers if worker.held]
        if len(busy) + ahead < count:
            return now
        frees = sorted([end if end > now else 2 * now - end for end in busy])
        if ahead < count:
            return frees[ahead - count + len(busy)]
        before = self.backlog * ahead / len(self.queue)
        return (sum(frees) + now * (count - len(busy)) + before) / count


def worker_queues(workers: Sequence[Worker], now: float) -> list[WorkerQueue]:
    groups: dict[object, list[Worker]] = {}
    for worker in workers:
        groups.setdefault((worker.device, worker.memory), []).append(worker)
    return [WorkerQueue(group, now) for group in groups.values()]


class Dm(Policy):
    """Earliest finish by duration alone, in order of arrival."""

    data_aware = False
    by_priority = False

    def start(self, workers: Sequence[Worker], now: Callable[[], float]) -> None:
        self._now = now
        self._lanes = worker_queues(workers, now())
        self._lane_of = {worker: lane for lane in self._lanes for worker in lane.workers}
        self._arrivals = 0
        self._moves_data = self.data_aware and any(each.depth > 1 for each in workers)
        self.review_seconds = 0.01 if len(self._lanes) > 1 else None

    def push(self, task: Task) -> None:
        self._enqueue(task, self._lanes[0] if len(self._lanes) == 1 else self._choose(task))

    def pop(self, worker: Worker) -> Task | None:
        lane = self._lane_of[worker]
        queue = lane.queue
        if not queue or (worker.held > 1 and worker.load > worker.enough):
            return None
        if self.by_priority and self._moves_data and len(queue) > 1:
            return lane.take(_readiest(lane))[3]
        return lane.take()[3]

    def finished(self, task: Task, worker: Worker) -> None:
        if len(self._lanes) > 1:
            lane = self._lane_of[worker]
            lane.used_at = self._now()
            if not lane.queue and not worker.held:
                self._rescue(lane)

    def review(self) -> None:
        for lane in self._lanes:
            if not lane.queue and not all(worker.held for worker in lane.workers):
                self._rescue(lane)

    def _enqueue(self, task: Task, lane: WorkerQueue) -> None:
        self._arrivals += 1
        priority = task.priority if self.by_priority else 0
        lane.add((priority, -self._arrivals, task.seconds(lane.worker), task))
        if self._moves_data:
            task.prefetch(lane.worker)

    def _choose(self, task: Task) -> WorkerQueue:
        assert task.call is not None
        now, best, least = self._now(), self._lanes[0], math.inf
        device = None
        for lane in self._lanes:
            worker, queued = lane.worker, len(lane.queue)
            if worker not in task.workers:
                continue
            if worker.device != device:  # the GPUs of a class follow one another
                device = worker.device
                estimate = task.call.best(device)
                profile, duration = estimate.profile, estimate.seconds()
            # Nothing is piled on a guess.
            seconds = duration * PROBE_PATIENCE if queued and not profile.trusted else duration
            if queued:
                start = lane.start_after(queued, now)
                if start + seconds >= least:
                    continue
            moving = task.transfer_seconds(worker) if self._moves_data else 0.0
            if not queued:
                overdue = now - lane.used_at > PROBE_PATIENCE * (seconds + moving)
                if profile.needs_trial() or ((overdue or profile.surprised) and lane.is_idle()):
                    return lane
                if now + seconds + 2 * moving >= least:
                    continue
                start = lane.start_after(0, now)
            if moving and (arrival := now + worker.memory.inbound.backlog + moving) > start:
                start = arrival
            score = start + seconds + moving
            if score < least:
                best, least = lane, score
        return best

    def _rescue(self, idle: WorkerQueue) -> None:
        """Move to an idle lane whichever gains most of the other lanes' first and last tasks."""
        now, worker = self._now(), idle.worker
        found: tuple[WorkerQueue, int] | None = None
        most = 0.0
        for lane in self._lanes:
            last = len(lane.queue) - 1
            for position in {0, last} if lane.queue else ():
                _, _, seconds, task = lane.queue[position]
                if task.runs_on(worker):
                    moving = task.transfer_seconds(worker) if self._moves_data else 0.0
                    here = now + 2 * moving + task.seconds(worker)
                    gain = lane.start_after(last - position, now) + seconds - here
                    if gain > most:
                        found, most = (lane, position), gain
        if found is not None:
            self._enqueue(found[0].take(found[1])[3], idle)


class Dmda(Dm):
    """Earliest finish with transfers, which are prefetched."""

    data_aware = True


class Dmdas(Dmda):
    """As dmda, with each lane sorted by priority, and then by the data that is there already."""

    by_priority = True


def _readiest(lane: WorkerQueue) -> int:
    """The position of the task, among the first of the top priority, that lacks fewest bytes."""
    queue, memory = lane.queue, lane.worker.memory
    best, least, top = -1, math.inf, queue[-1][0]
    if queue[-2][0] < top:
        return best
    for position in range(-1, -1 - min(LOOKAHEAD, len(queue)), -1):
        priority, _, _, task = queue[position]
        if priority < top:
            break
        missing = 0
        for handle, mode in task.accesses:
            replica = handle.replicas.get(memory)
            if mode.reads and (replica is None or not replica.valid):
                missing += handle.nbytes
        if not missing:
            return position
        if missing < least:
            best, least = position, missing
    return best
