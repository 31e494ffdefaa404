"""Rough estimates of what a size will take, from the sizes that were timed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

import numpy as np

from perfcal.measure.rounds import SizeRecord, cost_of

#: About what the quickest sample costs with its preparation.
CHEAP_SECONDS = 60e-6


class _WorkCurve:
    """Seconds from work, interpolated on a log scale."""

    def __init__(self, works: Sequence[float], times: Sequence[float], *, linear: bool) -> None:
        octaves = defaultdict(list)
        for work, seconds in zip(works, times, strict=True):
            octaves[round(math.log2(work))].append((math.log(work), math.log(seconds)))
        knots = [[*map(median, zip(*octaves[i], strict=True))] for i in sorted(octaves)]
        self._x, self._y = np.array(knots or [[0.0, math.log(CHEAP_SECONDS)]]).T
        # A first sample may also pay for loading code, but more work never takes less.
        self._y = np.minimum.accumulate(self._y[::-1])[::-1]
        self._slope = 1.0
        if knots and not linear:  # work is only the product of the dimensions
            rise = self._y[-1] - np.interp(self._x[-1] - 1, self._x, self._y)
            self._slope = min(max(float(rise), 1), 4)
        self.least = math.exp(self._y.min())
        self._known: dict[int, float] = {}

    def __call__(self, work: float) -> float:
        step = round(8 * math.log(work))
        if step not in self._known:
            beyond = self._slope * max(step / 8 - self._x[-1], 0)
            self._known[step] = math.exp(np.interp(step / 8, self._x, self._y) + beyond)
        return self._known[step]


class CostCurve:
    """The seconds of a size's calls, and the cost of its first round, given its work."""

    def __init__(self, sizes: Iterable[SizeRecord], *, linear: bool) -> None:
        timed = [size for size in sizes if size.contenders and size.cells]
        works = [size.work for size in timed]
        calls = np.array([sum([cell.seconds for cell in size.cells]) for size in timed])
        costs = np.maximum([cost_of(size.cells) for size in timed], calls)
        self.count = len(timed)
        # The part that no size escapes would hide the growth of the rest.
        self._overhead = float(min(costs - calls, default=0.0))
        self._growing = _WorkCurve(works, (costs - self._overhead).tolist(), linear=linear)
        self.seconds = _WorkCurve(works, calls.tolist(), linear=linear)
        self.least_cost = self._overhead + self._growing.least

    def cost(self, work: float) -> float:
        return self._overhead + self._growing(work)
