"""The ratio of two sides' times, with its interval and the bands of size that differ.

Ratios are natural logarithms until they are reported, so that errors add. An interval allows for
noise, for drift between runs, and for the number of ratios. The chance of any false alarm in a
whole comparison is at most 5%: half of that is shared among the kernels' ratios and half among
their regions (Bonferroni).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.comparison.results import Change, Region
from perfcal.comparison.sides import Pair, Pool, Side, histories, span_label
from perfcal.measure.readings import within_shape
from perfcal.prediction import space
from perfcal.samples.pairs import paired_samples
from perfcal.samples.series import Floats, Series, Shapes, ShapeTimes
from perfcal.samples.table import shape_medians
from perfcal.significance import DEFAULT_TOLERANCE, RatioInterval, ratio_interval
from perfcal_runtime.models.schema import Key

#: With fewer shapes than this, their scatter says little, and their own repeats are used instead.
ENOUGH_SHAPES = 8

_GRID_POINTS = 512
_MOST_SHAPES = 5000
#: Standard deviations assumed for a shape that was timed once, and for a model of unknown error.
_SINGLE_TIMING, _UNCHECKED_MODEL = 0.05, 0.20
MEDIAN_TO_DEVIATION = 1.4826
_LEAST_PERIODS, _PERIODS = 3, 6

FALSE_ALARMS = 0.05
#: Two runs on a steady machine differ by what neither can see: memory layout, temperature.
#: Each is given at least this standard deviation.
LEAST_DRIFT = 0.02
#: Sides that took turns differ only by their processes' memory layout. Their ratio gets this much.
_LEAST_PAIRED_DRIFT = 0.015
#: Other load may hit one side of a pair, so up to this share of the pairs is left out at each end.
_PAIR_TRIM = 0.2
#: A ratio is an outlier beyond this many robust standard deviations from the median.
_OUTLYING = 3
#: The noise floor of a quiet machine. Two runs differ by about twice what exceeds it.
_QUIET_NOISE = 0.015
#: The least significant change where the samples say nothing about drift.
_BLIND_CHANGE = 0.10

#: Bands of size begin at the powers of this number. One with fewer shapes is no region.
_BAND_BASE, _LEAST_SHAPES = 4, 3


class Shift(NamedTuple):
    """The standard deviation of what all the log times or log ratios of a run have in common."""

    deviation: float
    known: bool  # whether any samples show it


@dataclass(frozen=True)
class LogRatios:
    shapes: Shapes
    logs: Floats  # log(new / old) at each shape
    variances: Floats  # of each of those
    bias: float  # the variance that more shapes would not average out: the models' own
    local_bias: float  # the same for a part of the range, where a model errs one way
    measured: bool = True  # False on a grid between two models
    pairs: int = 0  # of samples
    shift: Shift | None = None  # of those pairs


def log_ratios(pair: Pair) -> LogRatios:
    """The log ratio of new to old time at each shape, as it is reported."""
    ratios = _paired_ratios(pair) or _timed_ratios(pair)
    return replace(ratios, logs=ratios.logs - pair.log_scale)


def _paired_ratios(pair: Pair) -> LogRatios | None:
    """Each shape's median over its pairs of samples. None unless most shapes have a pair."""
    pairs, dims = paired_samples(pair.old, pair.new), pair.new.entry.dims
    if pairs.empty:
        return None
    logs = np.log(pairs["ratio"].to_numpy())
    medians = shape_medians([pairs[dim] for dim in dims], logs)
    count = len(medians.counts)
    if count < min(len(pair.old.timings), len(pair.new.timings)) / 2:
        return None
    errors = np.full(count, max(_SINGLE_TIMING, logs.std()))  # of a shape with one pair
    for row in np.flatnonzero(medians.counts > 1) if count < ENOUGH_SHAPES else ():
        # An interval of 95% has about two standard errors on each side, and more for few pairs.
        own = ratio_interval(logs[medians.shape_of == row], 0, trim=_PAIR_TRIM)
        errors[row] = math.log(own.high / own.ratio) / 2
    # The machine's drift cancels in a pair. What the ratio drifts by averages out over the periods.
    seen = _drift(pairs, dims, pairs["ratio"])
    shift = Shift(max((seen or 0) / math.sqrt(_PERIODS), _LEAST_PAIRED_DRIFT), known=True)
    ratios = LogRatios(medians.sizes.astype(np.int64), medians.seconds, errors**2, 0.0, 0.0)
    return replace(ratios, pairs=len(pairs), shift=shift)


def _timed_ratios(pair: Pair) -> LogRatios:
    """The log ratios of the two models themselves, from the most direct data that there is.

    That is shapes that both measured; or else one side's measurements against the other's model,
    choosing the better model, since a formula smooths over steps; or else the two models.
    """
    old, new = (_within(series, pair) for series in (pair.old, pair.new))
    shared_old, shared_new = _shared(old, new)
    if len(shared_old) >= max(1, min(len(old), len(new)) / 2):
        variances = _variances(shared_old) + _variances(shared_new)
        logs = np.log(shared_new.seconds / shared_old.seconds)
        return LogRatios(shared_old.shapes, logs, variances, 0.0, 0.0)

    choices = [(new, pair.new, old, pair.old, 1), (old, pair.old, new, pair.new, -1)]
    for timings, own, fitted, other, sign in sorted(
        choices, key=lambda each: model_deviation(each[3])
    ):
        if len(timings) >= max(1, min(ENOUGH_SHAPES, len(own.timings))):
            logs = sign * np.log(timings.seconds / other.predict(timings.shapes))
            local = model_deviation(other) ** 2
            variances = _variances(timings) + local
            bias = _bias_within(other, fitted)
            return LogRatios(timings.shapes, logs, variances, bias, max(local, bias))

    shapes = _grid(pair)
    logs = np.log(pair.new.predict(shapes) / pair.old.predict(shapes))
    bias = _bias(pair.old) + _bias(pair.new)
    local = sum(_bias(each) * max(each.entry.shapes, 1) for each in (pair.old, pair.new))
    return LogRatios(shapes, logs, np.zeros(len(logs)), bias, local, measured=False)


def _within(series: Series, pair: Pair) -> ShapeTimes:
    timings = series.timings
    return timings.take(space.inside(series.entry.dims, timings.shapes, pair.box))


def _shared(old: ShapeTimes, new: ShapeTimes) -> tuple[ShapeTimes, ShapeTimes]:
    rows = {tuple(shape): row for row, shape in enumerate(old.shapes.tolist())}
    found = np.array([rows.get(tuple(shape), -1) for shape in new.shapes.tolist()], dtype=int)
    # Thinning is seeded, so it keeps the same rows of both.
    both = old.take(found[found >= 0]), new.take(found >= 0)
    return both[0].thinned(_MOST_SHAPES), both[1].thinned(_MOST_SHAPES)


def _variances(timings: ShapeTimes) -> Floats:
    return np.nan_to_num(timings.uncertainty, nan=_SINGLE_TIMING) ** 2


def model_deviation(series: Series) -> float:
    """The standard deviation of the model's error at one shape."""
    error = series.entry.error
    return _UNCHECKED_MODEL if error is None else MEDIAN_TO_DEVIATION * error.median


def _bias(series: Series) -> float:
    """The variance of a fit's mean error over its range, which shrinks with its shapes."""
    if series.entry.error is None and not series.entry.exact:
        return 0.0  # a bare formula is compared as it stands
    return model_deviation(series) ** 2 / max(series.entry.shapes, 1)


def _bias_within(series: Series, fitted: ShapeTimes) -> float:
    """The same over the common range, where the model rests on the `fitted` timings alone.

    A model that is right on average can be far off in a corner, and those timings show how far.
    """
    if not len(series.timings):
        return _bias(series)
    if not len(fitted):
        return model_deviation(series) ** 2
    miss = np.log(fitted.seconds / series.predict(fitted.shapes)).mean()
    return model_deviation(series) ** 2 / len(fitted) + float(miss) ** 2


def _grid(pair: Pair) -> Shapes:
    """Shapes spread over the common range on a log scale, as a calibration's are."""
    dims = pair.new.entry.dims
    low, high = np.log1p(np.array([pair.box[dim] for dim in dims], float).reshape(-1, 2).T)
    points = np.random.default_rng(0).uniform(low, high, (_GRID_POINTS, len(dims)))
    shapes = np.unique(np.rint(np.expm1(points)).astype(np.int64), axis=0)
    valid = pair.new.valid(shapes)
    return shapes[valid] if valid.any() else shapes


def _drift(samples: pd.DataFrame, dims: Sequence[str], seconds: pd.Series) -> float | None:
    """The standard deviation of the log times between stretches of a run, or None if unknown."""
    if "at_s" in samples and samples["at_s"].nunique() >= _PERIODS:
        period = pd.cut(samples["at_s"], _PERIODS, labels=False)
    elif "round" in samples and samples["round"].notna().any():
        period = samples["round"]
    else:
        return None
    shapes = shape_medians([samples[dim] for dim in dims], seconds)
    repeats = pd.Series(shapes.counts[shapes.shape_of], samples.index)
    residuals = within_shape(pd.DataFrame({"shape": shapes.shape_of, "s": seconds}), "s")
    # A shape's own mean follows each of its samples a little, which the factor undoes.
    residuals *= np.sqrt(repeats / (repeats - 1))
    levels = residuals[repeats > 1].groupby(period).agg(["median", "size"])
    # Late rounds may repeat a few shapes only, and would show their noise, not the machine's.
    levels = levels[levels["size"] >= levels["size"].max() / 4]
    if len(levels) < _LEAST_PERIODS:
        return None
    return float(np.sqrt(np.mean(levels["median"] ** 2)))


def run_deviation(series: Series, *, shared_load: bool = False) -> Shift:
    """How far a whole run may lie from the next: as far as it drifts within itself.

    Where the machine's speed was saved, only what the corrected times still show counts. Noise
    beyond a quiet machine's counts too, as a sign of other jobs, whose load may be steady through
    one run and gone in the next. That does not matter between two sides with a `shared_load`.
    """
    samples, noise, seen = series.samples, series.entry.noise_floor, None
    if len(samples):
        seconds = samples["time_s"]
        if series.entry.speed is None and "raw_s" in samples:
            seconds = samples["raw_s"].where(samples["raw_s"] > 0).astype(float).fillna(seconds)
        seen = _drift(samples, series.entry.dims, seconds)
    excess = 0 if noise is None or shared_load else max(0, noise.median**2 - _QUIET_NOISE**2)
    return Shift(max(seen or 0, LEAST_DRIFT, 2 * math.sqrt(excess)), seen is not None)


def run_shift(pair: Pair) -> Shift:
    """How far the ratio of two runs may lie from the true one."""
    shared = pair.old.model is pair.new.model
    old, new = (run_deviation(series, shared_load=shared) for series in (pair.old, pair.new))
    pool, count = pair.pool, len(pair.olds)
    if pool is None or count == 1:
        return Shift(math.hypot(old.deviation, new.deviation), old.known and new.known)
    # A median of more than two has π/2 times the variance of their mean.
    of_median = (math.pi / 2 if count > 2 else 1) / count
    variance = of_median * max(pool.deviation, pool.scatter) ** 2
    variance += max(new.deviation, pool.scatter) ** 2
    return Shift(math.sqrt(variance), count > 2 or (old.known and new.known))


def estimate(logs: Sequence[float], shift: Shift, chance: float, trim: float = 0) -> RatioInterval:
    """The ratio with an interval that is wrong with at most this chance."""
    ratio, low, high = ratio_interval(logs, shift.deviation, confidence=1 - chance, trim=trim)
    if not shift.known:
        low, high = min(low, ratio / (1 + _BLIND_CHANGE)), max(high, ratio / (1 - _BLIND_CHANGE))
    return RatioInterval(ratio, low, high)


def judged(interval: RatioInterval, tolerance: float = DEFAULT_TOLERANCE) -> dict[str, Any]:
    """The fields of a `Ratio`."""
    verdict = interval.verdict(tolerance)
    return {**interval._asdict(), "significant": interval.significant, "verdict": verdict}


def assess(old: str, pairs: Sequence[Pair], tolerance: float = DEFAULT_TOLERANCE) -> list[Change]:
    return [_change(old, pair, FALSE_ALARMS / 2 / len(pairs), tolerance) for pair in pairs]


def _change(old_label: str, pair: Pair, chance: float, tolerance: float) -> Change:
    ratios, entry = log_ratios(pair), pair.new.entry
    shift = ratios.shift or run_shift(pair)
    whole = _over(np.arange(len(ratios.logs)), ratios, ratios.bias, shift, chance)
    bands, tried = _bands(entry.dims, ratios)
    regions = [
        Region(
            range=band.range,
            shapes=len(band.rows) if ratios.measured else 0,
            **judged(_over(band.rows, ratios, ratios.local_bias, shift, chance / tried), tolerance),
        )
        for band in bands
    ]
    if all(region.low <= whole.ratio <= region.high for region in regions):
        regions = []
    fields = judged(whole, tolerance)
    if not whole.significant and any(region.low > 1 + tolerance for region in regions):
        fields["verdict"] = "slower"
    return Change(
        kernel=entry.kernel,
        device=entry.device,
        variant=entry.variant,
        old=old_label,
        new=pair.side.label,
        old_device=pair.old.entry.device,
        range=dict(pair.box),
        shapes=len(ratios.logs) if ratios.measured else 0,
        pairs=ratios.pairs,
        drift_known=shift.known,
        machine_slowdown=pair.machine_slowdown,
        regions=tuple(sorted(regions, key=lambda region: -abs(math.log(region.ratio)))),
        **fields,
    )


def _over(
    rows: NDArray[np.intp], ratios: LogRatios, bias: float, shift: Shift, chance: float
) -> RatioInterval:
    """The ratio over these shapes."""
    logs, variance = ratios.logs[rows].tolist(), shift.deviation**2 + bias
    if len(ratios.logs) < ENOUGH_SHAPES:
        logs, variance = [np.mean(logs)], variance + ratios.variances[rows].mean() / len(rows)
    trim = _disturbed_share(np.array(logs)) if ratios.pairs else 0.0
    return estimate(logs, Shift(math.sqrt(variance), shift.known), chance, trim)


def _disturbed_share(logs: Floats) -> float:
    """Other load hits both sides alike, so an excess of outliers in one direction is a change."""
    offsets = logs - np.median(logs)
    far = _OUTLYING * MEDIAN_TO_DEVIATION * np.median(abs(offsets))
    fewer, more = sorted((int(np.sum(offsets > far)), int(np.sum(offsets < -far))))
    is_chance = more - fewer <= _OUTLYING * math.sqrt(more + fewer)
    return _PAIR_TRIM if is_chance else min(fewer / len(logs), _PAIR_TRIM)


class _Band(NamedTuple):
    range: dict[str, tuple[int, int]]
    rows: NDArray[np.intp]


def _bands(dims: Sequence[str], ratios: LogRatios) -> tuple[list[_Band], int]:
    """The bands of the overall size, or of one dimension if those separate the ratios better.

    Also gives the number of bands that they were chosen from, with two for each possible jump.
    """
    sizes = dict(zip(dims, ratios.shapes.T, strict=True))
    if len(space.size_dims(dims)) > 1:
        sizes = {"size": np.rint(space.size(dims, ratios.shapes)).astype(np.int64)} | sizes
    # A few sizes whose pairs were repeated are each known by themselves.
    least = 1 if len(ratios.logs) < ENOUGH_SHAPES and ratios.pairs else _LEAST_SHAPES
    cuts = [
        [band for band in _cut(name, column, ratios.logs, least) if len(band.rows) >= least]
        for name, column in sizes.items()
    ]
    centred = ratios.logs - ratios.logs.mean()

    def explained(bands: list[_Band]) -> float:
        return sum(float(centred[band.rows].sum()) ** 2 / len(band.rows) for band in bands)

    jumps = sum(len(np.unique(column)) - 1 for column in sizes.values())
    return max(cuts, key=explained, default=[]), sum(map(len, cuts)) + 2 * jumps


def _cut(name: str, sizes: NDArray[np.int64], logs: Floats, least: int) -> list[_Band]:
    """Each band is stated by the sizes that are in it.

    One more begins where the ratio jumps most, or a slowdown from some size on would be diluted.
    """
    order = np.argsort(sizes, kind="stable")
    jump = sizes[order[best_split(logs[order], least)[1]]]
    numbers = np.digitize(sizes, np.sort([jump, *_BAND_BASE ** np.arange(1, 31)]))
    rows = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
    return [_Band({name: (int(sizes[at].min()), int(sizes[at].max()))}, at) for at in rows]


def best_split(logs: Floats, least: int = 1) -> tuple[float, int]:
    """The most squared error that one step saves, and the first point after that step.

    Both parts have at least `least` points.
    """
    count = len(logs)
    if not len(before := np.arange(least, count - least + 1)):
        return -1.0, 0
    gains = np.cumsum(logs - logs.mean())[before - 1] ** 2 * count / (before * (count - before))
    return float(gains.max()), int(before[gains.argmax()])


def log_levels(history: dict[Side, Series]) -> dict[Side, float]:
    """Each model's mean log time, relative to the last. One of another range is left out."""
    *_, reference = history.values()
    levels = {}
    for side, series in history.items():
        if (box := space.common_range([reference, series])) is not None:
            levels[side] = float(log_ratios(Pair(side, reference, series, box)).logs.mean())
    return levels


def pooled(members: Sequence[Side]) -> Side:
    """One side that stands for several calibrations of an unchanged machine.

    For each kernel the calibration of middle speed stands for all, so that one disturbed run does
    no harm. How far the others lie from it shows how much runs on this machine really differ.
    """
    pools = {}
    for history in histories(members):
        levels = log_levels(history)
        middle = float(np.median(list(levels.values())))
        offsets = {side: middle - level for side, level in levels.items()}
        nearest = min(offsets, key=lambda side: abs(offsets[side]))
        own = [run_deviation(history[side]).deviation for side in levels]
        pools[history[nearest]] = Pool(
            members=[history[side] for side in levels],
            offset=offsets[nearest],
            scatter=MEDIAN_TO_DEVIATION * float(np.median(np.abs(list(offsets.values())))),
            deviation=float(np.median(own)),
        )
    modelled = {Key.of(series.entry) for series in pools}
    failures = [each for each in members[-1].failures if Key.of(each) not in modelled]
    return Side(span_label(members), members[-1].model, list(pools), failures, pools, members)
