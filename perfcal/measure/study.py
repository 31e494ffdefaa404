"""Spending one target's share of the budget.

Each round brings an allowance of seconds. While the design grows, part of it buys new shapes,
half of them beside those that the last trial fit got most wrong. The rest repeats known shapes,
noisy and cheap ones more often. A round may overdraw its allowance, and the next ones pay it back.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from perfcal.measure.records import Plan, Target, TimingJob
from perfcal.measure.shapes import Design, square
from perfcal_runtime.codelets import Shape

FEWEST_SHAPES, _SHAPES_PER_DIMENSION, _MOST_SHAPES = 16, 130, 400
_NEW_PER_ROUND = 64
#: Parts of the share that one timing of one shape, and of all shapes, may take.
_SHAPE_PART, _DESIGN_PART = 1 / 25, 1 / 5
#: What Python spends around each call, roughly.
_CALL_OVERHEAD = 30e-6
_MOST_CALLS = 12
#: A call shorter than this notices whether its code (cold) or its data (warm) was in the caches.
_SHORT_CALL = {"cold": 1e-3, "warm": 2e-2}


class Review(NamedTuple):
    """What a trial fit says: its median error on held-out shapes, and its error at each shape."""

    error: float
    residuals: Mapping[Shape, float]


@dataclass
class _Point:
    work: float
    times: list[float] = field(default_factory=list)
    cost: float = math.inf  # the least that a timing took, with its preparation

    def urgency(self) -> float:
        if len(self.times) < 2:
            return math.inf
        typical = statistics.median(self.times)
        scatter = statistics.median(abs(time / typical - 1) for time in self.times)
        noisy = min(1 + scatter / 0.02, 3)
        return float(noisy / len(self.times) / max(self.cost, 1e-3) ** 0.25)


class _Curve:
    """A rough running estimate of seconds from work, which is all that planning needs."""

    def __init__(self, points: list[tuple[float, float]], *, linear: bool) -> None:
        octaves = defaultdict(list)
        for work, seconds in points:
            octaves[round(math.log2(work))].append((math.log(work), math.log(seconds)))
        knots = [[*map(statistics.median, zip(*octaves[i], strict=True))] for i in sorted(octaves)]
        self._x, self._y = np.array(knots or [[0.0, math.log(_CALL_OVERHEAD)]]).T
        self._slope = 1.0
        if not linear:  # work is only the product of the dimensions
            rise = self._y[-1] - np.interp(self._x[-1] - 1, self._x, self._y)
            self._slope = min(max(float(rise), 1), 4)
        self.least = math.exp(self._y.min())

    def __call__(self, work: float) -> float:
        x = math.log(work)
        return math.exp(np.interp(x, self._x, self._y) + self._slope * max(x - self._x[-1], 0))


class Study:
    """The shapes and timings of one target."""

    def __init__(self, target: Target, plan: Plan, *, share: float, span: float) -> None:
        """`share` is its seconds in all, and `span` the seconds that a sample should cover."""
        self.target = target
        self.finished = False
        self.failures: list[str] = []
        self._share, self._span = share, span
        self._design = Design(target, plan.seed, tiles=plan.tiles)
        self._barred = {shape for key, shape in plan.avoid if key == target.key}
        # A GPU's libraries choose and load their code when they first meet a shape.
        on_gpu = plan.workers(target.key.device)[0].kind != "cpu"
        self._short = math.inf if on_gpu else _SHORT_CALL[plan.cache]
        self._points: dict[Shape, _Point] = {}
        self._probes: dict[Shape, _Point] = {}
        self._worst: list[Shape] = []
        self._credit = 0.0
        self._refresh()

    def timings(self) -> dict[Shape, list[float]]:
        return {shape: point.times for shape, point in self._points.items() if point.times}

    def record(self, shape: Shape, seconds: float, cost: float, *, probe: bool = False) -> int:
        """Take in a timing, and return how many this shape had before."""
        points = self._probes if probe else self._points
        point = points.get(shape) or points.setdefault(shape, _Point(self.target.work(shape)))
        point.times.append(seconds if seconds > 1e-9 else 1e-9)  # nonsense is judged later
        point.cost = min(point.cost, max(cost, 1e-9))
        self._credit -= 0 if probe else cost
        return len(point.times) - 1

    def recall(self, shape: Shape, seconds: float) -> None:
        """Take in a timing that an interrupted measurement has paid for."""
        self.record(shape, seconds, max(seconds + _CALL_OVERHEAD, self._span))
        self._credit = 0.0

    def reject(self, shape: Shape, error: Exception) -> None:
        """Leave out a shape at which the kernel raised."""
        sizes = " ".join(f"{dim}={size}" for dim, size in self.target.named(shape).items())
        self.failures.append(f"{sizes} raised {type(error).__name__}: {error}")
        self._barred.add(shape)
        self._points.pop(shape, None)
        self.finished |= len(self.failures) > 50 + len(self._points)

    def advise(self, review: Review, target_error: float | None) -> None:
        ranked = sorted(review.residuals, key=lambda shape: -abs(review.residuals[shape]))
        self._worst = ranked[: max(len(ranked) // 8, 1)]
        repeated = sum(len(point.times) > 1 for point in self._points.values())
        if target_error is not None and repeated >= 2 * FEWEST_SHAPES:
            self.finished |= review.error <= target_error

    def probes(self) -> Iterator[TimingJob]:
        """Ever larger squares, each to be recorded before the next, until they grow costly."""
        size = 16
        while size <= max(2 * self.target.largest, 16):
            shape = square(self.target, size)
            size *= 2 if len(self.target.bounds) > 1 or self.target.largest < 2**14 else 4
            if shape is None or shape in self._probes:
                continue
            yield TimingJob(self.target, shape, 1, 1, 0.0)
            if shape not in self._probes or self._probes[shape].cost > self._limit() / 5:
                return

    def next_round(self, allowance: float, *, grow: bool) -> list[TimingJob]:
        self._refresh()
        self._credit = min(self._credit, 0) + allowance
        known = sorted(self.timings(), key=lambda shape: -self._points[shape].urgency())
        jobs = self._new_jobs(0.6 * self._credit if grow else 0)
        left = self._credit - sum(job.cost for job in jobs)
        for shape in known:
            if left <= 0:
                break
            jobs.append(self._job(shape))
            left -= jobs[-1].cost
        self.finished |= not jobs and not known
        return jobs

    def _refresh(self) -> None:
        points = [*self._probes.values(), *self._points.values()]
        linear = self.target.kernel.flops is not None
        self._seconds = _Curve([(each.work, min(each.times)) for each in points], linear=linear)
        self._cost = _Curve([(each.work, each.cost) for each in points], linear=linear)

    def _limit(self) -> float:
        return self._share * _SHAPE_PART

    def _affordable(self, shape: Shape) -> bool:
        return self._cost(self.target.work(shape)) <= max(self._limit(), 3 * self._cost.least)

    def _new_jobs(self, seconds: float) -> list[TimingJob]:
        # Until there are enough shapes for every term, they are worth more than repeats.
        part = _DESIGN_PART if len(self._points) >= 3 * FEWEST_SHAPES else 2.5 * _DESIGN_PART
        spare = self._share * part - sum(point.cost for point in self._points.values())
        seconds = min(seconds, spare)
        most = min(_SHAPES_PER_DIMENSION * len(self.target.bounds), _MOST_SHAPES)
        room = min(most - len(self._points), _NEW_PER_ROUND)
        jobs: dict[Shape, TimingJob] = {}
        for attempt in range(4 * _NEW_PER_ROUND):
            enough = len(self._points) + len(jobs) >= FEWEST_SHAPES
            if len(jobs) >= room or (enough and seconds <= 0):
                break
            near = self._worst.pop(0) if attempt % 2 and self._worst else None
            shape = self._design.draw(self._affordable, near)
            if shape is None or shape in self._points or shape in self._barred or shape in jobs:
                continue
            jobs[shape] = self._job(shape)
            seconds -= jobs[shape].cost
        return list(jobs.values())

    def _job(self, shape: Shape) -> TimingJob:
        point, work = self._points.get(shape), self.target.work(shape)
        seconds = min(point.times) if point else self._seconds(work)
        calls = min(max(int(self._span / (seconds + _CALL_OVERHEAD)), 1), _MOST_CALLS)
        warm_ups = int(seconds < self._short)
        least = (warm_ups + calls) * (seconds + _CALL_OVERHEAD)
        cost = point.cost if point else max(self._cost(work), least)
        return TimingJob(self.target, shape, warm_ups, calls, cost)
