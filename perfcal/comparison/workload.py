"""Ratios weighed by a table of calls: the time that the calls take on one side over the other.

Only calls that both sides have a model of count. One model's errors are taken to go the same way at
all its shapes, and the drift between two runs to go the same way in all kernels.

Classes of one calibration are compared by their mean times, as `predict --total` gives them. Two
calibrations are compared by their medians, since a mean includes the interference in its own run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec.structs import replace

from perfcal.comparison.ratios import (
    FALSE_ALARMS,
    Shift,
    estimate,
    judged,
    model_deviation,
    run_shift,
)
from perfcal.comparison.results import TOTAL, Change
from perfcal.comparison.sides import Pair, Side, one_class_each
from perfcal.prediction.mix import CallGroup, CallMix, GroupTimes, predict_mix, recorded_class
from perfcal.samples.series import Series
from perfcal.samples.table import shape_medians
from perfcal.significance import DEFAULT_TOLERANCE

#: With fewer timings of a shape, their spread is too uncertain to stand for the model's error.
_OFTEN = 8
#: The width of a 90% interval in standard deviations.
_WIDTH_90 = 3.29

#: The side that has the library and the threads with which the program was recorded.
_Recorded = Literal["old", "new"] | None


@dataclass(frozen=True)
class _Part:
    """The calls that one old and one new model serve."""

    pair: Pair
    shift: Shift
    old_seconds: float
    new_seconds: float
    old_error: float  # standard deviations, in seconds
    new_error: float
    share: float
    extrapolated: float


def times_on(side: Side, device: str, mix: CallMix) -> dict[CallGroup, GroupTimes]:
    return predict_mix(mix, [each.entry for each in side.series if each.entry.device == device])


def weigh(old: Side, new: Side, mix: CallMix, tolerance: float = DEFAULT_TOLERANCE) -> list[Change]:
    """For each pair of classes the total, then its kernels."""
    changes = []
    for old_device, device in itertools.product(old.devices, new.devices):
        if old_device != device and not one_class_each([old, new]):
            continue
        before, after = times_on(old, old_device, mix), times_on(new, device, mix)
        parts = sorted(_parts(old, new, before, after), key=lambda part: -part.share)
        if parts:
            recorded: _Recorded = None
            if recorded_class(old.model, mix) == old_device:
                recorded = "old"
            elif recorded_class(new.model, mix) == device:
                recorded = "new"
            total = _change(old, mix, parts, recorded, FALSE_ALARMS, tolerance)
            changes.append(replace(total, kernel=TOTAL, variant={}))
            chance = FALSE_ALARMS / len(parts)
            changes += [_change(old, mix, [part], recorded, chance, tolerance) for part in parts]
    return changes


def _parts(
    old: Side, new: Side, before: dict[CallGroup, GroupTimes], after: dict[CallGroup, GroupTimes]
) -> Iterator[_Part]:
    served: dict[tuple[Series, Series], list[CallGroup]] = {}
    for group in before:
        if group in after:
            models = _series(old, before[group]), _series(new, after[group])
            served.setdefault(models, []).append(group)
    for (old_series, new_series), groups in served.items():
        pair = Pair(new, old_series, new_series, {}, old.pools.get(old_series))
        scale = math.exp(pair.log_scale)
        old_seconds, old_error = _spent(old_series, groups, before)
        new_seconds, new_error = _spent(new_series, groups, after)
        outside = [g.shares @ (before[g].extrapolated | after[g].extrapolated) for g in groups]
        old_mean, new_mean = (
            (each.entry.mean_over_median or 1) if old.model is new.model else 1
            for each in (old_series, new_series)
        )
        yield _Part(
            pair,
            run_shift(pair),
            old_seconds=scale * old_mean * old_seconds,
            new_seconds=new_mean * new_seconds,
            old_error=scale * old_mean * old_error,
            new_error=new_mean * new_error,
            share=float(sum(group.shares.sum() for group in groups)),
            extrapolated=float(sum(outside)),
        )


def _series(side: Side, times: GroupTimes) -> Series:
    return next(each for each in side.series if each.entry is times.cost.entry)


def _spent(
    series: Series, groups: Sequence[CallGroup], times: dict[CallGroup, GroupTimes]
) -> tuple[float, float]:
    """The seconds that one model's calls take, and the standard deviation of that.

    A shape that was timed often is known as well as its samples say. At any other the model has
    its typical error, or its whole interval where no held-out shape vouches for it.
    """
    often, total, error = _timed_often(series), 0.0, 0.0
    for group in groups:
        own = times[group]
        whole = np.log(own.high / own.low) / _WIDTH_90
        typical = whole if series.entry.error is None else model_deviation(series)
        deviations = np.where(own.extrapolated, np.maximum(whole, typical), typical)
        seconds = np.array(own.seconds)
        for row, shape in enumerate(zip(*(group.sizes[d] for d in series.entry.dims), strict=True)):
            if shape in often and not own.extrapolated[row]:
                factor, deviations[row] = often[shape]
                seconds[row] *= factor
        total += float(group.counts @ seconds)
        error += float(group.counts @ (seconds * deviations))
    return total, error


def _timed_often(series: Series) -> dict[tuple[int, ...], tuple[float, float]]:
    """For each such shape, its measured over its predicted time, and the standard error."""
    entry, timings = series.entry, series.timings
    if not entry.dims or len(series.samples) <= len(entry.exact):
        counts = np.array([each.count for each in entry.exact])
    else:
        samples = series.samples
        counts = shape_medians([samples[dim] for dim in entry.dims], samples["time_s"]).counts
    often = timings.take(counts >= _OFTEN)
    factors = often.seconds / series.predict(often.shapes)
    known = zip(factors, often.uncertainty, strict=True)
    return dict(zip(map(tuple, often.shapes.tolist()), known, strict=True))


def _run_ratio(mix: CallMix, parts: Sequence[_Part], recorded: _Recorded) -> float | None:
    """Of the whole program. The recorded side, if there is one, takes the recorded time."""
    before = after = 0.0
    for part in parts:
        scale = 1.0
        if recorded and mix.summed_seconds:
            predicted = part.old_seconds if recorded == "old" else part.new_seconds
            scale = part.share * mix.summed_seconds / predicted
        before += scale * part.old_seconds
        after += scale * part.new_seconds
    share = min(1.0, sum(part.share for part in parts))
    old_run, new_run = mix.run_seconds(share, before), mix.run_seconds(share, after)
    return new_run / old_run if new_run and old_run else None


def _machine_slowdown(parts: Sequence[_Part]) -> float | None:
    known = [(each, p.old_seconds) for p in parts if (each := p.pair.machine_slowdown)]
    if not known:
        return None
    slowdowns, seconds = zip(*known, strict=True)
    return float(np.average(slowdowns, weights=seconds))


def _change(
    old: Side,
    mix: CallMix,
    parts: Sequence[_Part],
    recorded: _Recorded,
    chance: float,
    tolerance: float,
) -> Change:
    before, after = sum(p.old_seconds for p in parts), sum(p.new_seconds for p in parts)
    of_models = sum((p.old_error / before) ** 2 + (p.new_error / after) ** 2 for p in parts)
    of_runs = sum(p.shift.deviation * p.old_seconds for p in parts) / before
    shift = Shift(math.sqrt(of_models + of_runs**2), all(part.shift.known for part in parts))
    pair = parts[0].pair
    return Change(
        kernel=pair.new.entry.kernel,
        variant=pair.new.entry.variant,
        device=pair.new.entry.device,
        old_device=pair.old.entry.device,
        old=old.label,
        new=pair.side.label,
        drift_known=shift.known,
        machine_slowdown=_machine_slowdown(parts),
        share=min(1.0, sum(part.share for part in parts)),
        extrapolated=min(1.0, sum(part.extrapolated for part in parts)),
        run_ratio=_run_ratio(mix, parts, recorded),
        **judged(estimate([math.log(after / before)], shift, chance), tolerance),
    )
