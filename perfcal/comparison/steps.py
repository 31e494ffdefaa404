"""Finds lasting changes of level in a series of log times.

The series is cut into the 1, 2, 3... level stretches that fit it best. The finest cut is kept in
which every step is greater than noise would make anywhere in the series. Noise is the scatter
within the stretches. A short series shows little of it, so each run's own estimate counts too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from perfcal.comparison.ratios import MEDIAN_TO_DEVIATION
from perfcal.comparison.significance import LEAST_DRIFT
from perfcal.samples.series import Floats

_MOST_STEPS = 12
#: The calibrations' own estimate of noise counts as much as this many points of the series.
_OWN_WEIGHT = 4
#: A spike lies this many standard deviations beyond both of its neighbours.
_SPIKE = 4.0


class LevelChange(NamedTuple):
    """Logarithms throughout."""

    last_before: int  # indices into the series
    first_after: int
    before: float  # the mean of the stretch
    after: float
    margin: float  # of the interval around their difference


def find_spikes(levels: Floats) -> NDArray[np.bool_]:
    """The single points that stand far out from both neighbours, as a disturbed run does."""
    spikes = np.zeros(len(levels), bool)
    if len(levels) >= 3:
        moves = np.diff(levels)
        noise = max(LEAST_DRIFT, MEDIAN_TO_DEVIATION * np.median(abs(moves)) / math.sqrt(2))
        far = abs(moves) > _SPIKE * noise
        spikes[1:-1] = far[:-1] & far[1:] & (moves[:-1] * moves[1:] < 0)
    return spikes


def find_steps(levels: Floats, deviations: Floats, chance: float) -> list[LevelChange]:
    """The steps, with about this chance of a false one. `deviations` is each point's own noise."""
    kept = np.flatnonzero(~find_spikes(levels))
    levels, deviations = levels[kept], deviations[kept]
    typical = float(np.median(deviations))
    excess = np.maximum(deviations**2 - typical**2, 0)  # of a point that is noisier than most
    found: list[LevelChange] = []
    for cuts in _best_cuts(levels):
        parts = np.split(levels, cuts)
        squares, spare = sum(part.var() * len(part) for part in parts), len(levels) - len(parts)
        freedom = _OWN_WEIGHT + spare
        # A run cannot see all that shifts it, so its own estimate may raise the noise only.
        blended = (_OWN_WEIGHT * typical**2 + squares) / freedom
        variance = max(blended, squares / max(spare, 1), LEAST_DRIFT**2)
        # A stretch between two steps was chosen among all pairs of places.
        places = math.comb(len(levels) - 1, min(len(cuts), 2))
        quantile = stdtrit(freedom, 1 - chance / 2 / places)
        of_means = [(variance + each.mean()) / len(each) for each in np.split(excess, cuts)]
        means = [float(part.mean()) for part in parts]
        steps = [
            LevelChange(
                int(kept[cut - 1]), int(kept[cut]), *ends, quantile * math.sqrt(sum(errors))
            )
            for cut, ends, errors in zip(cuts, pairwise(means), pairwise(of_means), strict=True)
        ]
        if all(abs(step.after - step.before) > step.margin for step in steps):
            found = steps
    return found


def likeliest_change(levels: Floats, start: int) -> tuple[int, float] | None:
    """Where one more step would fit best from `start` on, and its size, significant or not."""
    kept = np.flatnonzero(~find_spikes(levels))
    kept = kept[kept >= start]
    if len(kept) < 2:
        return None
    [cut] = next(_best_cuts(levels[kept]))
    return int(kept[cut]), float(levels[kept[cut:]].mean() - levels[kept[:cut]].mean())


def _best_cuts(levels: Floats) -> Iterator[list[int]]:
    """For 1, 2, 3... steps, the places that leave the least squared error (dynamic programming)."""
    count = len(levels)
    sums, squares = (np.r_[0, np.cumsum(each)] for each in (levels, levels**2))
    start, stop = np.triu_indices(count + 1, 1)
    error = np.full((count + 1, count + 1), np.inf)  # of one stretch, by its start and stop
    total = sums[stop] - sums[start]
    error[start, stop] = squares[stop] - squares[start] - total**2 / (stop - start)
    least = error[0]
    cuts: list[list[int]] = [[] for _ in least]  # the best ones for the series up to each stop
    for _ in range(min(count - 1, _MOST_STEPS)):
        candidates = least[:, None] + error
        least = candidates.min(axis=0)
        cuts = [[*cuts[last], int(last)] for last in candidates.argmin(axis=0)]
        yield cuts[count]
