"""The factors on a prediction that bound 90% of fresh single timings."""

from __future__ import annotations

import numpy as np
from scipy.special import stdtrit

from perfcal.fit.curve import HeldOut
from perfcal.fit.timings import VariantSamples

_TAIL = 0.05
_ENOUGH_FOR_QUANTILES = 40  # shapes: with fewer, a tail holds under two of them
_UNVALIDATED = (0.5, 2.0)


def interval(timings: VariantSamples, held_out: HeldOut | None) -> tuple[float, float]:
    """Bounds from the ratio of single timings to predictions made without their shape.

    That ratio holds the model's error, the noise and the drift together, as a fresh timing does.
    """
    if held_out is None:
        return _UNVALIDATED
    predicted = np.full(len(timings.points), np.nan)
    predicted[held_out.rows] = held_out.seconds
    ratios = np.log(timings.singles / predicted[timings.shape_of])
    seen = np.isfinite(ratios)
    # Noisy shapes get more repeats, so count each shape once, not each sample.
    weights = 1 / np.bincount(timings.shape_of)[timings.shape_of[seen]]
    ratios = ratios[seen]
    low, high = np.quantile(ratios, [_TAIL, 1 - _TAIL], weights=weights, method="inverted_cdf")
    if (shapes := len(held_out.rows)) < _ENOUGH_FOR_QUANTILES:
        # Few shapes understate the tails, by about as much as the normal understates Student's t.
        stretch = stdtrit(shapes - 1, 1 - _TAIL) / stdtrit(np.inf, 1 - _TAIL)
        low, high = low * stretch, high * stretch
    return float(np.exp(min(low, 0))), float(np.exp(max(high, 0)))
