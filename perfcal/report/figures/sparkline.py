"""A small chart of a kernel's models, as coordinates that a page draws in SVG.

It takes about a hundredth of the time of a matplotlib figure, so every kernel can have one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from perfcal.report import space, style
from perfcal.samples.series import Floats, Series

_POINTS = 40


@dataclass(frozen=True)
class Sparkline:
    """Rate against size on square shapes, or time where the kernel has no flop count."""

    lines: Sequence[tuple[str, str]]  # a colour, and points as `x,y x,y` from 0 to 100
    top: str  # the labels at the ends of the axes
    bottom: str
    left: str
    right: str
    size_label: str


def sparkline(group: Sequence[Series], colours: Mapping[str, str]) -> Sparkline | None:
    """None if the kernel was not measured at several sizes."""
    dims = group[0].entry.dims
    if not space.varying_dims(dims, space.whole_range(group)):
        return None
    sizes, heights, has_rate = [], [], False
    for series in group:
        shapes = space.diagonal(dims, series.entry.range, _POINTS)
        seconds = series.predict(shapes)
        rates = series.gflops(shapes, seconds)
        has_rate = rates is not None
        sizes.append(space.size(dims, shapes))
        heights.append(seconds if rates is None else rates)
    x, y = np.concatenate(sizes), np.concatenate(heights)
    lines = []
    for series, size, height in zip(group, sizes, heights, strict=True):
        across = _percent(np.log(size), *np.log([x.min(), x.max()]))
        if has_rate:
            up = _percent(height, 0, y.max())
        else:
            up = _percent(np.log(height), *np.log([y.min(), y.max()]))
        points = " ".join(f"{a:.1f},{100 - b:.1f}" for a, b in zip(across, up, strict=True))
        lines.append((colours[series.entry.device], points))
    return Sparkline(
        lines,
        top=f"{style.number(y.max())} GFlop/s" if has_rate else style.seconds(y.max()),
        bottom="0" if has_rate else style.seconds(y.min()),
        left=style.number(x.min()),
        right=style.number(x.max()),
        size_label=space.size_label(dims),
    )


def _percent(values: Floats, low: float, high: float) -> Floats:
    return 100 * (values - low) / ((high - low) or 1)
