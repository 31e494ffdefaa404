"""How warm an application's calls ran, as its recording tells.

A program finds some of a call's operands in the caches and others not, so its calls take between
the warm and the cold time. Each sample is therefore taken both ways, and its time is

    warm + fraction * (cold - warm)

The *cold fraction*, stored in `cold_shares`, lies between 0 and 1. It is solved for each variant
and band of sizes, so that the class that is most like the recording takes the recorded time, and it
holds for every class alike.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from msgspec.structs import replace

from perfcal.fit.entries import LONGEST_TAIL
from perfcal.measure.plan import threaded_class
from perfcal.measure.readings import Readings
from perfcal.measure.records import SampleBatch, Target
from perfcal_runtime.codelets import Shape
from perfcal_runtime.models.schema import ColdShares, Conditions, Key

#: The ratio of the work at a band's ends. Cache levels differ in size by about as much.
_BAND = 16
#: Where cold calls take less than this multiple of warm ones, noise would decide the share.
_LEAST_CONTRAST = 1.03


def solved_conditions(
    targets: Sequence[Target],
    batches: Sequence[SampleBatch],
    readings: Readings,
    conditions: Mapping[Key, Conditions],
) -> dict[Key, Conditions]:
    """The conditions, with the cold fractions of the targets that were timed both ways."""
    unsolved = [each for each in targets if each.cold_shares == () and len(readings.of(each.key))]
    found, shares = dict(conditions), {}
    for target in sorted(unsolved, key=lambda each: _unlikeness(each, conditions[each.key])):
        variant = replace(target.key, device="")
        if variant not in shares:
            shares[variant] = _solve(target, batches, readings)
        shapes, weights = zip(*target.focus, strict=True)
        is_cold = np.average(_share_at(shares[variant], target, shapes), weights=weights) > 0.5
        found[target.key] = replace(
            found[target.key], cold_shares=shares[variant], cache="cold" if is_cold else "warm"
        )
    return found


def _unlikeness(target: Target, conditions: Conditions) -> tuple[bool, bool]:
    """Whether the target has other threads than the recording had, and another library."""
    recorded, threads = target.recorded, conditions.threads or 1
    classes = recorded.device, threaded_class(recorded.device or "", threads)
    return threads != (recorded.threads or 1), target.key.device not in classes


def _solve(target: Target, batches: Sequence[SampleBatch], readings: Readings) -> ColdShares:
    """The shares with which the target's samples add up to the recorded means of its shapes.

    Without a reference time, the recording is taken to have met the machine as it is now.
    """
    recorded, arithmetic_seconds = target.recorded.seconds or {}, target.recorded.arithmetic_seconds
    own, rows = [each for each in batches if each.key == target.key], readings.of(target.key)
    shapes = [shape for batch in own for shape in batch.shapes]
    used = rows.settled.to_numpy(bool) & np.array([shape in recorded for shape in shapes], bool)
    if not used.any():
        return ()
    slowdown, speed = readings.mean_drift(target.key), readings.machine_speed(target.key)
    if arithmetic_seconds and speed:
        slowdown *= arithmetic_seconds / (speed.arithmetic_seconds * speed.mean_slowdown)
    warm = np.concatenate([_warm_seconds(batch) for batch in own])
    samples = pd.DataFrame({"cold": rows.own_s, "warm": warm}).div(rows.speed**rows.power, axis=0)
    samples, shape_of = samples[used] * slowdown, rows["shape"][used]
    longest = LONGEST_TAIL * samples.groupby(shape_of).transform("median")
    means = samples.clip(upper=longest).groupby(shape_of, sort=False).mean()
    timed = list(dict.fromkeys(shape for shape, kept in zip(shapes, used, strict=True) if kept))
    # Each shape counts as in the program's total.
    shares, once = dict(target.focus), np.array([recorded[shape] for shape in timed])
    spent = means.assign(recorded=once).mul(np.array([shares[s] for s in timed]) / once, axis=0)
    spent["log_work"] = np.log([target.work(shape) for shape in timed])
    found = []
    for _, band in spent.groupby(spent.log_work // np.log(_BAND)):
        cold, warm, wanted = band.cold.sum(), band.warm.sum(), band.recorded.sum()
        if cold > _LEAST_CONTRAST * warm:
            work = np.exp(np.average(band.log_work, weights=band.recorded))
            share = np.clip((wanted - warm) / (cold - warm), 0, 1)
            found.append((float(f"{work:.4g}"), round(float(share), 3)))
    return tuple(found)


def _share_at(shares: ColdShares, target: Target, shapes: Sequence[Shape]) -> np.ndarray:
    """The cold fraction of each shape: between those of the nearest bands, or 1 without any."""
    work, values = zip(*shares or [(1.0, 1.0)], strict=True)
    logs = np.log([target.work(shape) for shape in shapes])
    return np.asarray(np.interp(logs, np.log(work), values))


def blended(
    batches: Sequence[SampleBatch], targets: Sequence[Target], conditions: Mapping[Key, Conditions]
) -> list[SampleBatch]:
    """The samples with their times at the cold fractions that their conditions state."""
    by_key, found = {target.key: target for target in targets}, []
    for batch in batches:
        if batch.warm_s and batch.key in by_key and (shares := conditions[batch.key].cold_shares):
            share = _share_at(shares, by_key[batch.key], batch.shapes)
            raw = share * batch.raw_s + (1 - share) * _warm_seconds(batch)
            preempted = share * batch.preempted_s
            singles = raw / batch.raw_s * batch.single_s if batch.single_s else np.empty(0)
            batch = replace(
                batch, raw_s=raw.tolist(), preempted_s=preempted.tolist(), single_s=singles.tolist()
            )
        found.append(batch)
    return found


def _warm_seconds(batch: SampleBatch) -> np.ndarray:
    """A call that was timed only once is too long for the caches to matter."""
    cold = np.subtract(batch.raw_s, batch.preempted_s)
    return np.where(np.greater(batch.warm_s or 0, 0), batch.warm_s or 0, cold)
