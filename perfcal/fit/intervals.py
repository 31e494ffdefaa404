"""The factors on a prediction that bound 90% of fresh single timings.

A shape that was timed often needs no formula: its own samples give its time and its interval.
"""

from __future__ import annotations

import numpy as np
from msgspec.structs import replace
from scipy.special import stdtrit

from perfcal.fit.linear import deviation
from perfcal.fit.points import HeldOut
from perfcal.fit.variant_samples import VariantSamples
from perfcal_runtime.models.formula import Floats
from perfcal_runtime.models.schema import Band, Entry, Exact

_TAIL = 0.05
_ENOUGH_FOR_QUANTILES = 40  # shapes: with fewer, a tail holds under two of them
#: The samples from which a shape's own median and spread are better than a formula's.
OFTEN = 8
_UNVALIDATED = (0.5, 2.0)
#: Equal calibrations of a quiet machine differ by up to this, through the placement of pages.
RUN_TO_RUN = 0.033
#: A cold call on a CPU that is shorter than this depends on what ran just before it, and on how far
#: apart its operands lie. Timers in C that differ only in those disagree by the second figure.
_SHORT_SECONDS, _CONTEXT = 1e-5, 0.15


def intervals(
    timings: VariantSamples, held_out: HeldOut | None
) -> tuple[tuple[float, float], tuple[Band, ...]]:
    """The interval of all calls, and those of short and long calls where enough were held out.

    They come from the ratio of single timings to predictions made without their shape. That ratio
    holds the model's error, the noise and the drift together, as a fresh timing does.
    """
    if held_out is None:
        return _UNVALIDATED, ()
    of_shape = np.full(len(timings.points), np.nan)
    of_shape[held_out.rows] = held_out.seconds
    seen = np.isfinite(of_shape[timings.shape_of])
    predicted = of_shape[timings.shape_of[seen]]
    ratios = np.log(timings.singles[seen] / predicted)
    # Noisy shapes get more repeats, so count each shape once, not each sample.
    weights = 1 / np.bincount(timings.shape_of)[timings.shape_of[seen]]
    starts = _band_starts(held_out.seconds)
    band_of = np.searchsorted(starts, predicted, side="right") - 1
    bands = tuple(
        Band(start=start, interval=_bounds(ratios[band_of == index], weights[band_of == index]))
        for index, start in enumerate(starts)
    )
    return _bounds(ratios, weights), bands if len(bands) > 1 else ()


def often_timed(timings: VariantSamples, predicted: Floats, most: int) -> tuple[Exact, ...]:
    """The times of the shapes with many samples; of at most `most`, the worst predicted first."""
    points, counts = timings.points, np.bincount(timings.shape_of)
    is_whole = (points.sizes % 1 == 0).all(axis=1)
    rows = np.flatnonzero((counts >= OFTEN) & is_whole)
    misses = np.abs(np.log(predicted[rows] / points.seconds[rows]))
    exact = []
    for row in np.sort(rows[np.argsort(-misses, kind="stable")[:most]]):
        singles, seconds = timings.singles[timings.shape_of == row], float(points.seconds[row])
        exact.append(
            Exact(
                shape=tuple(map(int, points.sizes[row])),
                seconds=seconds,
                deviation=seconds * deviation(singles / np.median(singles) - 1),
                count=len(singles),
                interval=_bounds(np.log(singles / seconds), np.ones(len(singles))),
            )
        )
    return tuple(exact)


def widened(entry: Entry, *, is_cold_cpu: bool) -> Entry:
    """The entry with intervals that also hold what one calibration cannot see."""

    def wider(interval: tuple[float, float], seconds: float) -> tuple[float, float]:
        unseen = _CONTEXT if is_cold_cpu and seconds < _SHORT_SECONDS else RUN_TO_RUN
        low, high = np.hypot(np.log(interval), unseen)
        return float(np.exp(-low)), float(np.exp(high))

    bands = {0.0: entry.interval} | {band.start: band.interval for band in entry.bands}
    if is_cold_cpu:
        bands[_SHORT_SECONDS] = bands[max(start for start in bands if start <= _SHORT_SECONDS)]
    starts = sorted(bands) if len(bands) > 1 else ()
    return replace(
        entry,
        interval=wider(entry.interval, np.inf),
        bands=tuple(Band(start=start, interval=wider(bands[start], start)) for start in starts),
        exact=tuple(
            replace(each, interval=each.interval and wider(each.interval, each.seconds))
            for each in entry.exact
        ),
    )


def _band_starts(seconds: Floats) -> list[float]:
    """Powers of ten that leave enough shapes in each band. The few long calls choose first."""
    starts: list[float] = []
    for power in range(3, -9, -1):
        start = 10.0**power
        inside = np.count_nonzero((seconds >= start) & (seconds < min(starts, default=np.inf)))
        if min(inside, np.count_nonzero(seconds < start)) >= _ENOUGH_FOR_QUANTILES * 0.75:
            starts.append(start)
    return [0.0, *reversed(starts)]


def _bounds(ratios: Floats, weights: Floats) -> tuple[float, float]:
    low, high = np.quantile(ratios, [_TAIL, 1 - _TAIL], weights=weights, method="inverted_cdf")
    if 1 < (shapes := round(weights.sum())) < _ENOUGH_FOR_QUANTILES:
        # Few shapes understate the tails, by about as much as the normal understates Student's t.
        stretch = stdtrit(shapes - 1, 1 - _TAIL) / stdtrit(np.inf, 1 - _TAIL)
        low, high = low * stretch, high * stretch
    return float(np.exp(min(low, 0))), float(np.exp(max(high, 0)))
