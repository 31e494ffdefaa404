"""HEFT list scheduling with local search, for a task graph that is known in advance.

Every candidate is made as HEFT makes its one: tasks are taken in some order, and each is put in
the gap where it scores best. HEFT's own order and score are greedy, so the search varies them.

1. *Look-ahead.* A task's rank counts its slow duration more or less, so that work which a slow
   device could take is reached early enough, and time on the quick devices bears a penalty.
2. *Local improvement.* The best schedule is made again from its end and then from its start,
   which closes its gaps. On the way a few tasks change their device class, either at random
   or because the last schedule shows that they have the time.

A transfer delays a task and counts against a queue. The competition for links is left to the run.
"""

from __future__ import annotations

import bisect
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

#: The share of the effort that goes to look-ahead, and the most candidates worth making so.
_LOOK_AHEAD, _MOST_STARTS = 0.25, 60
#: A schedule this much longer than the best may still lead somewhere better.
_PROMISING = 1.005
#: A transfer also holds up others on its link, so it counts several times over.
_TRAFFIC = 3.0
#: The search ends when so many runs of the graph could not win back the time that it has taken.
_REPEATS, _SECONDS_PER_PLACEMENT = 50, 8e-6


class Edge(NamedTuple):
    other: int
    delay: float  # if the two tasks are in different memories


@dataclass(frozen=True)
class TaskDag:
    """Tasks are numbered in an order that their dependencies allow."""

    options: Sequence[
        Sequence[tuple[int, float]]
    ]  # (queue, seconds) for each queue that can run it
    before: Sequence[Sequence[Edge]]
    after: Sequence[Sequence[Edge]]
    widths: Sequence[int]  # the workers of each queue,
    memories: Sequence[int]  # its memory,
    classes: Sequence[int]  # and its device class


class Schedule(NamedTuple):
    length: float
    queues: list[int]
    starts: list[float]
    ends: list[float]


class Preferences(NamedTuple):
    """What counts in a placement besides its finishing time."""

    penalties: Sequence[float]  # added for each second spent in each queue
    classes: Sequence[int]  # where each task goes if it can, or -1
    deadlines: Sequence[float]  # by which it may end on a slower class that costs less penalty


def search(graph: TaskDag, placements: int) -> Schedule:
    """The shortest schedule found while placing about so many tasks. It is repeatable."""
    state = _ScheduleSearch(graph)
    passes = placements // len(graph.options)
    starts = min(int(passes * _LOOK_AHEAD), _MOST_STARTS)
    best = current = state.look_ahead(0.0, 0.0)
    for step in range(starts + (passes - starts) // 2):
        spent = 2 * (step + 1) * len(graph.options) * _SECONDS_PER_PLACEMENT
        if spent > _REPEATS * (best.length - 1.01 * state.bound):
            break
        if step < starts:
            candidate = state.look_ahead(state.rng.uniform(0.3, 1.2), state.rng.uniform(0, 2))
        else:
            candidate = state.improve(current)
        best = min(best, candidate)
        current = candidate if candidate.length < _PROMISING * best.length else best
    return best


class _ScheduleSearch:
    def __init__(self, graph: TaskDag) -> None:
        self.graph = graph
        self.rng = random.Random(0)
        self.tasks = range(len(graph.options))
        self.quick = [min(seconds for _, seconds in each) for each in graph.options]
        self.slow = [max(seconds for _, seconds in each) for each in graph.options]
        # The last queue is the runtime's own, which does no work.
        self.bound = max(*self._levels(self.quick), sum(self.quick) / sum(graph.widths[:-1]))
        self.free = [-1] * len(self.tasks)
        self.no_deadlines = [0.0] * len(self.tasks)
        self.movable = [task for task in self.tasks if self.slow[task] > self.quick[task]]
        spent, least = [1e-30] * len(graph.widths), [1e-30] * len(graph.widths)
        for task in self.movable:
            for queue, seconds in graph.options[task]:
                spent[queue] += seconds
                least[queue] += self.quick[task]
        self.speeds = [a / b for a, b in zip(least, spent, strict=True)]

    def look_ahead(self, slowness: float, penalty: float) -> Schedule:
        pairs = zip(self.quick, self.slow, strict=True)
        levels = self._levels(
            [quick and quick * (slow / quick) ** slowness for quick, slow in pairs]
        )
        preferences = Preferences(
            [penalty * speed**2 for speed in self.speeds], self.free, self.no_deadlines
        )
        return _place(
            self.graph, sorted(self.tasks, key=lambda task: -levels[task]), True, preferences
        )

    def improve(self, last: Schedule) -> Schedule:
        graph, rng = self.graph, self.rng
        at_random = bool(self.movable) and rng.random() < 0.3
        for forward in (False, True):
            classes = [graph.classes[queue] for queue in last.queues]
            deadlines = self.no_deadlines
            if not at_random:
                freed_share = rng.choice((0.02, 0.1, 0.3, 1.0))
                classes = [-1 if rng.random() < freed_share else each for each in classes]
                end = last.length * (1 + rng.choice((0, 0.003, 0.01, 0.03)))
                deadlines = [end - start for start in last.starts]
            elif not forward:
                for task in rng.choices(self.movable, k=rng.randint(0, 3)):
                    others = {graph.classes[queue] for queue, _ in graph.options[task]}
                    classes[task] = rng.choice(sorted(others - {classes[task]} or others))
            exponent = rng.uniform(1, 2)
            penalties = [1e-6 * speed**exponent for speed in self.speeds]  # they only rank classes
            ends, tie = last.ends, 1 if forward else -1
            order = sorted(self.tasks, key=lambda task: (-ends[task], tie * task))
            last = _place(graph, order, forward, Preferences(penalties, classes, deadlines))
        return last

    def _levels(self, seconds: Sequence[float]) -> list[float]:
        """The longest chain from each task to the end."""
        levels = [0.0] * len(seconds)
        for task in reversed(self.tasks):
            later = max((levels[other] for other, _ in self.graph.after[task]), default=0.0)
            levels[task] = later + seconds[task]
        return levels


def _place(
    graph: TaskDag, order: Sequence[int], forward: bool, preferences: Preferences
) -> Schedule:
    """Backward, time runs from the end of the graph, and a task follows its successors."""
    count, memories = len(order), graph.memories
    edges = graph.before if forward else graph.after
    queues, starts, ends = [0] * count, [0.0] * count, [0.0] * count
    copies = [0] * count  # a bit for each memory that a task's output is in, or wanted in
    timelines = [[_Timeline() for _ in range(min(width, count))] for width in graph.widths]
    for task in order:
        best: tuple[float, float, float, int, float, _Timeline, int] | None = None
        for queue, seconds in graph.options[task]:
            if preferences.classes[task] not in (-1, graph.classes[queue]):
                continue
            memory, ready, traffic = memories[queue], 0.0, 0.0
            for other, delay in edges[task]:
                arrival = ends[other] + (delay if memories[queues[other]] != memory else 0.0)
                if arrival > ready:
                    ready = arrival
            for other, delay in graph.before[task]:
                if not copies[other] >> memory & 1:
                    traffic += delay
            if copies[task] and not copies[task] >> memory & 1:
                traffic += graph.after[task][0].delay
            start, timeline, gap = _earliest(timelines[queue], ready, seconds)
            end, penalty = start + seconds, preferences.penalties[queue] * seconds
            rank = penalty if end <= preferences.deadlines[task] else math.inf
            score = end + penalty + _TRAFFIC * traffic
            if best is None or rank < best[0] or (rank == best[0] and score < best[1]):
                best = (rank, score, end, queue, start, timeline, gap)
        assert best is not None
        _, _, ends[task], queues[task], starts[task], timeline, gap = best
        timeline.occupy(gap, starts[task], ends[task])
        copies[task] |= 1 << memories[queues[task]]
        for other, _ in graph.before[task]:
            copies[other] |= 1 << memories[queues[task]]
    return Schedule(max(ends), queues, starts, ends)


class _Timeline:
    """The gaps in one worker's schedule, in order. The last has no end."""

    __slots__ = ("closes", "opens")

    def __init__(self) -> None:
        self.opens, self.closes = [0.0], [math.inf]

    def occupy(self, gap: int, start: float, end: float) -> None:
        opened, closed = self.opens[gap], self.closes[gap]
        least_gap = (end - start) / 8  # smaller gaps would slow the search and hold nothing
        left = [(a, b) for a, b in ((opened, start), (end, closed)) if b - a > least_gap]
        self.opens[gap : gap + 1] = [a for a, _ in left]
        self.closes[gap : gap + 1] = [b for _, b in left]


def _earliest(
    timelines: Sequence[_Timeline], ready: float, seconds: float
) -> tuple[float, _Timeline, int]:
    found = (math.inf, timelines[0], 0)
    for timeline in timelines:
        opens, closes = timeline.opens, timeline.closes
        gap = bisect.bisect_left(closes, ready + seconds * (1 - 1e-9))
        while closes[gap] - opens[gap] < seconds * (1 - 1e-9):
            gap += 1
        if opens[gap] <= ready:
            return ready, timeline, gap
        if opens[gap] < found[0]:
            found = (opens[gap], timeline, gap)
    return found
