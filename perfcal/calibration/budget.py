"""Fits within a budget: trial ones that steer the measurement, and the final ones."""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

import pandas as pd

from perfcal.fit.entries import fit_entries
from perfcal.measure.records import Clock, Plan, Target
from perfcal.measure.study import FEWEST_SHAPES, Review
from perfcal_runtime.codelets import Shape
from perfcal_runtime.models.model import Cost
from perfcal_runtime.models.schema import Entry, Key

#: Seconds of one quick and of one full fit, until they have been timed.
_QUICK_SECONDS, _FULL_SECONDS = 0.02, 0.06
#: One trial fit in this many is a full one, to learn how long those take.
_FULL_PERIOD = 4
#: The most of a budget that is set aside for full fits. Past that, some fits are quick ones.
_FITTING_PART = 0.25


class Fitting:
    """Makes the fits of one calibration, and learns how long they take."""

    def __init__(self, plan: Plan, clock: Clock) -> None:
        self._clock = clock
        self._codelets = {target.key.kernel: target.kernel for target in plan.targets}
        self._count = len(plan.targets)
        self._reviews = 0
        # The latest durations, by whether the fit was quick.
        self._taken = {True: deque([_QUICK_SECONDS], 3), False: deque([_FULL_SECONDS], 3)}

    def _seconds(self, *, quick: bool) -> float:
        return statistics.median(self._taken[quick])

    def _fit(self, table: pd.DataFrame, *, quick: bool) -> list[Entry]:
        began = self._clock()
        entries = fit_entries(table, codelets=self._codelets, quick=quick)
        self._taken[quick].append((self._clock() - began) / len(entries))
        return entries

    def reserve(self, budget: float) -> float:
        """Seconds to keep for `finish`."""
        quick, full = (1.2 * self._count * self._seconds(quick=each) for each in (True, False))
        return max(min(full, _FITTING_PART * budget), quick)

    def review(self, target: Target, timings: Mapping[Shape, Sequence[float]]) -> Review | None:
        if len(timings) < FEWEST_SHAPES:
            return None
        self._reviews += 1
        dims, key = target.kernel.dims, target.key
        shapes = pd.DataFrame(list(timings), columns=dims)
        medians = [statistics.median(times) for times in timings.values()]
        table = shapes.assign(kernel=key.kernel, device=key.device, time_s=medians)
        table = table.assign(**dict(key.variant))
        (entry,) = self._fit(table, quick=self._reviews % _FULL_PERIOD != 0)
        if entry.error is None:
            return None
        ratios = Cost(entry).predict({dim: shapes[dim].to_numpy() for dim in dims}) / medians
        return Review(entry.error.median, dict(zip(timings, ratios - 1, strict=True)))

    def finish(self, table: pd.DataFrame, keys: Sequence[Key], deadline: float) -> list[Entry]:
        """Entries for the rows of `table`: full fits while time allows, in the order of `keys`."""
        groups = defaultdict(list)  # variants are fitted together, to borrow from each other
        for key in keys:
            groups[key.kernel, key.device].append(key)
        tables = dict(iter(table.groupby(["kernel", "device"]))) if keys else {}
        entries: list[Entry] = []
        for group, members in groups.items():
            later = (len(keys) - len(entries) - len(members)) * self._seconds(quick=True)
            needed = len(members) * self._seconds(quick=False) + later
            entries += self._fit(tables[group], quick=self._clock() + needed > deadline)
        return sorted(entries, key=lambda entry: keys.index(Key.of(entry)))
