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
_LEAST_DRIFT = 0.02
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
        margin = min(math.hypot(sampling, normal * math.sqrt(self.shared_variance)), 50)
        ratio = math.exp(logs.mean())
        low, high = ratio * math.exp(-margin), ratio * math.exp(margin)
        if not self.drift_known:
            low = min(low, ratio / (1 + _BLIND_CHANGE))
            high = max(high, ratio / (1 - _BLIND_CHANGE))
        return RatioInterval(ratio, low, high)


def assess(old_label: str, pairs: Sequence[Pair]) -> list[Change]:
    return [_change(old_label, pair, _FALSE_ALARMS / 2 / len(pairs)) for pair in pairs]


def _change(old_label: str, pair: Pair, chance: float) -> Change:
    ratios = log_ratios(pair)
    drifts = [drift(pair.old), drift(pair.new)]
    between_runs = sum(
        max(seen or 0, _LEAST_DRIFT, _disturbance(pair, series)) ** 2
        for seen, series in zip(drifts, (pair.old, pair.new), strict=True)
    )
    test = _Test(ratios, between_runs + ratios.bias, None not in drifts)

    enough = len(ratios.logs) >= ENOUGH_SHAPES
    found = find_regions(ratios.shapes, ratios.logs) if enough else []
    rest = np.ones(len(ratios.logs), bool)
    for each in found:
        rest &= ~each.members
    whole = test.estimate([*(each.members for each in found), rest], chance)
    local = replace(test, shared_variance=between_runs + ratios.local_bias)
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


def _disturbance(pair: Pair, series: Series) -> float:
    """The noise beyond a quiet machine's, which is taken as a sign of other jobs.

    Their load may be steady through one run, so that it shows no drift, and gone in the next.
    Two device classes of one calibration were measured under the same load.
    """
    if series.entry.noise is None or pair.old.model is pair.new.model:
        return 0.0
    return math.sqrt(max(0, series.entry.noise.median**2 - _QUIET_NOISE**2))


def _region(pair: Pair, test: _Test, found: Found, chance: float) -> Region:
    estimate = test.estimate([found.members], chance)
    return Region(
        range={pair.new.entry.dims[axis]: bounds for axis, bounds in found.bounds.items()},
        shapes=int(found.members.sum()) if test.ratios.measured else 0,
        significant=estimate.significant,
        **estimate._asdict(),
    )
