"""Ratios with intervals that allow for noise, for drift between runs, and for their number.

The chance of any false alarm in a whole comparison is at most 5%: half of that is shared among
the kernels' ratios and half among their regions (Bonferroni).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from perfcal.comparison.pairing import Pair
from perfcal.comparison.ratios import ENOUGH_SHAPES, LogRatios, drift, log_ratios
from perfcal.comparison.records import Change, Region
from perfcal.comparison.regions import Found, Mask, find_regions
from perfcal.samples.series import Series

_FALSE_ALARMS = 0.05
#: Two runs on a steady machine differ by what neither can see: memory layout, temperature.
#: Each is given at least this standard deviation.
LEAST_DRIFT = 0.02
_QUIET_NOISE = 0.03
#: The least significant change where the samples say nothing about drift.
_BLIND_CHANGE = 0.10


class RatioInterval(NamedTuple):
    ratio: float
    low: float
    high: float

    @property
    def significant(self) -> bool:
        return self.low > 1 or self.high < 1


@dataclass(frozen=True)
class _Test:
    """One pair's evidence, with the variance that all its shapes have in common."""

    ratios: LogRatios
    shared_variance: float
    drift_known: bool

    def estimate(self, strata: Sequence[Mask], chance: float) -> RatioInterval:
        """The ratio over these shapes, wrong with at most this chance.

        Scatter is taken within each stratum, so that a region that really changed does not
        pass for noise.
        """
        parts = [self.ratios.logs[members] for members in strata]
        logs = np.concatenate(parts)
        count, normal = len(logs), float(ndtri(1 - chance / 2))
        freedom = count - len(parts)
        if len(self.ratios.logs) < ENOUGH_SHAPES:
            variance = sum(self.ratios.variances[members].sum() for members in strata)
            sampling = normal * math.sqrt(variance) / count
        else:
            scatter = sum(part.var() * len(part) for part in parts) / freedom
            sampling = stdtrit(freedom, 1 - chance / 2) * math.sqrt(scatter / count)
        margin = math.hypot(sampling, normal * math.sqrt(self.shared_variance))
        return interval_around(math.exp(logs.mean()), margin, drift_known=self.drift_known)


def interval_around(ratio: float, margin: float, *, drift_known: bool) -> RatioInterval:
    """`margin` is a logarithm."""
    factor = math.exp(min(margin, 50))
    low, high = ratio / factor, ratio * factor
    if not drift_known:
        low = min(low, ratio / (1 + _BLIND_CHANGE))
        high = max(high, ratio / (1 - _BLIND_CHANGE))
    return RatioInterval(ratio, low, high)


class RunDeviation(NamedTuple):
    """How far a whole run may lie from the next, as a standard deviation of its log times."""

    deviation: float
    known: bool  # whether its samples show their drift


def run_deviation(series: Series, *, shared_load: bool = False) -> RunDeviation:
    """Noise beyond a quiet machine's counts too, as a sign of other jobs.

    Their load may be steady through one run, so that it shows no drift, and gone in the next.
    That does not matter between two device classes that were measured under a `shared_load`.
    """
    seen, noise = drift(series), series.entry.noise
    excess = 0 if noise is None or shared_load else max(0, noise.median**2 - _QUIET_NOISE**2)
    return RunDeviation(max(seen or 0, LEAST_DRIFT, math.sqrt(excess)), seen is not None)


class RunShift(NamedTuple):
    """What all the shapes of a pair have in common, in logarithms."""

    offset: float  # to add to the old model's times
    variance: float
    known: bool  # whether anything shows how much runs differ


def run_shift(pair: Pair) -> RunShift:
    shared = pair.old.model is pair.new.model
    old, new = (run_deviation(series, shared_load=shared) for series in (pair.old, pair.new))
    pool = pair.pool
    if pool is None or pool.count == 1:
        return RunShift(0.0, old.deviation**2 + new.deviation**2, old.known and new.known)
    # A median of more than two has π/2 times the variance of their mean.
    of_median = (math.pi / 2 if pool.count > 2 else 1) / pool.count
    variance = of_median * max(pool.deviation, pool.scatter) ** 2
    variance += max(new.deviation, pool.scatter) ** 2
    return RunShift(pool.offset, variance, pool.count > 2 or (old.known and new.known))


def assess(old_label: str, pairs: Sequence[Pair]) -> list[Change]:
    return [_change(old_label, pair, _FALSE_ALARMS / 2 / len(pairs)) for pair in pairs]


def _change(old_label: str, pair: Pair, chance: float) -> Change:
    ratios, shift = log_ratios(pair), run_shift(pair)
    ratios = replace(ratios, logs=ratios.logs - shift.offset)
    test = _Test(ratios, shift.variance + ratios.bias, shift.known)

    enough = len(ratios.logs) >= ENOUGH_SHAPES
    found = find_regions(ratios.shapes, ratios.logs) if enough else []
    rest = np.ones(len(ratios.logs), bool)
    for each in found:
        rest &= ~each.members
    whole = test.estimate([*(each.members for each in found), rest], chance)
    local = replace(test, shared_variance=shift.variance + ratios.local_bias)
    regions = [_region(pair, local, each, chance / (len(found) + 1)) for each in found]
    if found:
        # The mean can hide that the other shapes changed too, perhaps the opposite way.
        others = _region(pair, local, Found({}, rest), chance / (len(found) + 1))
        if others.significant:
            regions.append(others)
    entry = pair.new.entry
    return Change(
        kernel=entry.kernel,
        device=entry.device,
        variant=entry.variant,
        old=old_label,
        new=pair.side.label,
        old_device=pair.old.entry.device,
        range=dict(pair.box),
        shapes=len(ratios.logs) if ratios.measured else 0,
        drift_known=test.drift_known,
        regions=tuple(sorted(regions, key=lambda region: -abs(math.log(region.ratio)))),
        significant=whole.significant,
        **whole._asdict(),
    )


def _region(pair: Pair, test: _Test, found: Found, chance: float) -> Region:
    estimate = test.estimate([found.members], chance)
    return Region(
        range={pair.new.entry.dims[axis]: bounds for axis, bounds in found.bounds.items()},
        shapes=int(found.members.sum()) if test.ratios.measured else 0,
        significant=estimate.significant,
        **estimate._asdict(),
    )
