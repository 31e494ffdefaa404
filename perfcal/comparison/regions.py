"""Finds boxes of shapes that changed otherwise than the rest.

A box is grown one dimension at a time, taking the interval that best separates the log ratios
inside from those outside. It is kept if noise could hardly have made it; its shapes are then set
aside, and the search starts again, so that a small change is not hidden by a great one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from perfcal.samples.series import Floats, Shapes

Mask = NDArray[np.bool_]
Bounds = dict[int, tuple[int, int]]  # by the dimension's column

_MOST_REGIONS = 4
_LEAST_SHAPES = 3
_MOST_EDGES = 128
#: A region's ratio must differ from the rest's by this much to be worth naming.
_LEAST_CONTRAST = math.log(1.1)
#: The squared z-score that each bounded dimension has to earn. It is high since the best of
#: thousands of intervals is taken.
_EVIDENCE = 20.0


@dataclass(frozen=True)
class Found:
    bounds: Bounds
    members: Mask


def find_regions(shapes: Shapes, logs: Floats) -> list[Found]:
    found: list[Found] = []
    rest = np.ones(len(logs), bool)
    while len(found) < _MOST_REGIONS and rest.sum() >= 2 * _LEAST_SHAPES:
        bounds = _best_box(shapes[rest], logs[rest])
        if not bounds:
            break
        members = rest & _members(shapes, bounds)
        rest &= ~members
        if abs(logs[members].mean() - logs[rest].mean()) < _LEAST_CONTRAST:
            break
        # Stated by the shapes that are in it, not by the gaps around them.
        held = {a: (int(shapes[members, a].min()), int(shapes[members, a].max())) for a in bounds}
        found.append(Found(dict(sorted(held.items())), members))
    return found


def _members(shapes: Shapes, bounds: Bounds) -> Mask:
    inside = np.ones(len(shapes), bool)
    for axis, (low, high) in bounds.items():
        inside &= (shapes[:, axis] >= low) & (shapes[:, axis] <= high)
    return inside


def _best_box(shapes: Shapes, logs: Floats) -> Bounds:
    """Empty if no box earns its place."""
    axes = range(shapes.shape[1])
    best: Bounds = {}
    for first in axes:
        bounds: Bounds = {}
        # Two sweeps let the first interval adapt to those that came after it.
        for axis in [first, *(a for a in axes if a != first)] * 2:
            others = {a: interval for a, interval in bounds.items() if a != axis}
            interval = _best_interval(shapes[:, axis], logs, _members(shapes, others))
            if interval is not None:
                bounds = others | {axis: interval}
                best = max(best, bounds, key=lambda box: _merit(shapes, logs, box))
                if others:
                    without = _merit(shapes, logs, others) >= _merit(shapes, logs, bounds)
                    best = max(best, others, key=lambda box: _merit(shapes, logs, box))
                    bounds = others if without else bounds
    return best


def _merit(shapes: Shapes, logs: Floats, bounds: Bounds) -> float:
    """Twice the gain in log likelihood from a second mean, less a price for each dimension."""
    inside = _members(shapes, bounds)
    if inside.all():
        return -_EVIDENCE * len(bounds)
    within = sum(part.var() * len(part) for part in (logs[inside], logs[~inside]))
    tiny = 1e-12 * len(logs)
    gain = len(logs) * math.log((logs.var() * len(logs) + tiny) / (within + tiny))
    return gain - _EVIDENCE * len(bounds)


def _best_interval(
    values: NDArray[np.int64], logs: Floats, allowed: Mask
) -> tuple[int, int] | None:
    """The interval whose allowed shapes differ most from all others, and changed more than they."""
    order = np.argsort(values[allowed], kind="stable")
    ordered, sums = values[allowed][order], np.r_[0, np.cumsum(logs[allowed][order])]
    edges = np.r_[0, np.flatnonzero(np.diff(ordered)) + 1, len(ordered)]
    edges = edges[np.unique(np.linspace(0, len(edges) - 1, _MOST_EDGES).round().astype(int))]
    start, stop = (edges[each] for each in np.triu_indices(len(edges), 1))
    count = stop - start
    sized = (count >= _LEAST_SHAPES) & (len(logs) - count >= _LEAST_SHAPES)
    start, stop, count = start[sized], stop[sized], count[sized]
    total = sums[stop] - sums[start]
    inside, outside = total / count, (logs.sum() - total) / (len(logs) - count)
    score = (inside - outside) ** 2 * count * (len(logs) - count) * (abs(inside) > abs(outside))
    if not score.any():
        return None
    best = score.argmax()
    return int(ordered[start[best]]), int(ordered[stop[best] - 1])
