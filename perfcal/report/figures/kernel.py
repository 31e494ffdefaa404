"""Figures of one kernel: its rate, its model's accuracy, and where the error sits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import Collection
from matplotlib.ticker import FuncFormatter, MaxNLocator

from perfcal.prediction import space
from perfcal.prediction.crossover import crossovers
from perfcal.report import style
from perfcal.samples.series import Floats, Series, Shapes, ShapeTimes

#: More points than this only hide each other.
MOST_POINTS = 1500
#: Crowded shapes are gathered in this many bands of time, or cells along each axis.
_BANDS = 24
#: Errors are drawn on a scale of at least this, so that a good fit looks like one.
_LEAST_REACH = 0.10
#: Enough for a smooth line across a small chart.
_SPARKLINE_POINTS = 40


class Curve(NamedTuple):
    series: Series
    label: str
    colour: str


class Mark(NamedTuple):
    """A vertical line at a size."""

    size: float
    label: str
    colour: str
    line: str


def draw_rate(ax: Axes, group: Sequence[Series], colours: Mapping[str, str]) -> None:
    curves = [Curve(each, each.entry.device, colours[each.entry.device]) for each in group]
    marks = [
        Mark(size, f"{words} from {style.number(size)}", colours[each.gpu], line)
        for each in crossovers(group)
        for size, words, line in (
            (each.in_place_size, f"{each.gpu} wins", "--"),
            (each.from_host_size, "with transfers", ":"),
        )
        if size is not None
    ]
    draw_curves(ax, curves, group[0].title, marks=marks)


def draw_curves(
    ax: Axes, curves: Sequence[Curve], title: str, *, marks: Sequence[Mark] = (), bare: bool = False
) -> None:
    """Rate against size, or time where the kernel has no flop count.

    bare: for a small panel, leave out the intervals, the skinny shapes and the legend.
    """
    first = curves[0].series
    dims = first.entry.dims
    has_rate = first.codelet is not None and first.codelet.flops is not None
    peaks, any_skinny = [], False
    for series, _, colour in curves:
        line = _measured_diagonal(series)
        sizes, seconds = space.size(dims, line), series.predict(line)
        if not bare:
            low, high = (_height(series, line, bound) for bound in series.interval(line))
            ax.fill_between(sizes, low, high, color=colour, alpha=0.15, lw=0)
            if len(line) == 1:
                ax.vlines(sizes, low, high, color=colour, alpha=0.25, lw=8)
        fitted = _height(series, line, seconds)
        ax.plot(sizes, fitted, color=colour, lw=1.5, marker="_" if len(line) == 1 else "", zorder=3)
        peaks.append(fitted.max())

        timings = spread_out(series.timings, MOST_POINTS // len(curves))
        square = space.near_diagonal(dims, series.entry.range, timings.shapes)
        any_skinny |= not square.all()
        x, y = space.size(dims, timings.shapes), _height(series, timings.shapes, timings.seconds)
        if not bare:
            style.points(ax, x[~square], y[~square], colour, size=3, alpha=0.3)
        style.points(ax, x[square], y[square], colour, size=3.6, alpha=0.85)

    style.log_axis(ax, "x", space.size_label(dims))
    if ax.dataLim.x1 < 1.01 * ax.dataLim.x0:
        ax.set_xticks([round(ax.dataLim.x0)])
    if not has_rate:
        style.log_axis(ax, "y", "time", style.seconds)
    elif max(peaks) > 5 * min(peaks):
        style.log_axis(ax, "y", "GFlop/s")
    else:
        ax.set_ylabel("GFlop/s")
        ax.set_ylim(0, ax.dataLim.y1 * 1.05)
    style.grid(ax)
    keys: list[tuple[str, Artist]] = [
        (label, style.swatch(colour, marker=style.marker_of(colour), line="-"))
        for _, label, colour in curves
    ]
    if any_skinny:
        keys.append(("skinny shape", style.swatch(style.MUTED, marker="o", alpha=0.35)))
    for size, label, colour, dashes in marks:
        ax.axvline(size, color=colour, lw=1, ls=dashes)
        keys.append((label, style.swatch(colour, line=dashes)))
    style.finish(ax, title, () if bare else keys)


def spread_out(timings: ShapeTimes, most: int) -> ShapeTimes:
    """At most `most` shapes, thinned where they crowd, so that the few large ones all stay."""
    if len(timings) <= most:
        return timings
    logs = np.log(timings.seconds)
    bands = np.digitize(logs, np.linspace(logs.min(), logs.max(), _BANDS))
    priority = np.random.default_rng(0).random(len(logs)) * np.bincount(bands)[bands]
    return timings.take(np.argsort(priority)[:most])


def _measured_diagonal(series: Series) -> Shapes:
    """The square shapes near measured ones. The range's corners can lie far from any."""
    dims = series.entry.dims
    line = space.diagonal(dims, series.entry.range)
    if len(series.timings) < 2:
        return line
    sizes, measured = space.size(dims, line), space.size(dims, series.timings.shapes)
    near = (sizes >= measured.min() / 1.5) & (sizes <= measured.max() * 1.5)
    return line[near] if near.any() else line


def _height(series: Series, shapes: Shapes, seconds: Floats) -> Floats:
    rates = series.gflops(shapes, seconds)
    return seconds if rates is None else rates


def draw_accuracy(ax: Axes, group: Sequence[Series], colours: Mapping[str, str]) -> None:
    keys: list[tuple[str, Artist]] = []
    for series in group:
        timings = spread_out(series.timings, MOST_POINTS // len(group))
        if len(timings):
            colour = colours[series.entry.device]
            marker = style.marker_of(colour)
            predicted = series.predict(timings.shapes)
            style.points(ax, timings.seconds, predicted, colour)
            keys.append((series.entry.device, style.swatch(colour, marker=marker)))
    box = ax.dataLim
    ends = (min(box.x0, box.y0) / 1.5, max(box.x1, box.y1) * 1.5)
    ax.plot(ends, ends, color=style.MUTED, lw=0.8)
    keys.append(("exact", style.swatch(style.MUTED, line="-")))
    style.log_axis(ax, "x", "measured time", style.seconds, 5)
    style.log_axis(ax, "y", "predicted time", style.seconds, 5)
    ax.set(xlim=ends, ylim=ends)
    style.grid(ax)
    style.finish(ax, f"{group[0].title}: accuracy", keys)


def draw_errors(ax: Axes, series: Series, colours: Mapping[str, str]) -> None:
    """A map of the shapes coloured by error, or error against size for one dimension."""
    dims, timings = series.entry.dims, series.timings
    errors = series.errors
    reach = max(_LEAST_REACH, float(np.quantile(np.abs(errors), 0.95)))
    *across, up = space.sizes_of(series.entry)
    if across:
        x, y = (space.size(dims, timings.shapes, each) for each in (across, [up]))
        marks = (_error_cells if is_crowded(series) else _error_points)(ax, x, y, errors)
        marks.set(cmap="PuOr_r", clim=(-reach, reach))
        style.log_axis(ax, "x", space.size_label(across), most=5)
        style.log_axis(ax, "y", up)
        bar = ax.figure.colorbar(
            marks,
            cax=ax.inset_axes((1.03, 0, 0.04, 1)),
            extend="both",
            label="model minus measured",
            ticks=MaxNLocator(4, symmetric=True),
            format=FuncFormatter(style.percent),
        )
        bar.ax.xaxis.set_visible(False)
    else:
        colour = colours[series.entry.device]
        x = space.size(dims, timings.shapes, [up])
        ax.axhline(0, color=style.MUTED, lw=0.8)
        style.points(ax, x, errors, colour, alpha=1)
        style.log_axis(ax, "x", up)
        limit = 1.1 * max(_LEAST_REACH, float(np.abs(errors).max()))
        ax.set(ylabel="model minus measured", ylim=(-min(limit, 1), limit))
        ax.yaxis.set_major_formatter(style.percent)
    style.grid(ax)
    style.finish(ax, f"{series.title}: error on {series.entry.device}")


def is_crowded(series: Series) -> bool:
    """Whether the error map shows cells of shapes in place of single ones."""
    return len(series.timings) > MOST_POINTS and len(space.sizes_of(series.entry)) > 1


def _error_points(ax: Axes, x: Floats, y: Floats, errors: Floats) -> Collection:
    order = np.argsort(np.abs(errors))  # the worst on top
    area = 30 if len(errors) < 300 else 10
    return ax.scatter(
        x[order], y[order], c=errors[order], s=area, edgecolors=style.MUTED, linewidths=0.3
    )


def _error_cells(ax: Axes, x: Floats, y: Floats, errors: Floats) -> Collection:
    """The median error of the shapes in each cell of a grid."""
    x_edges, y_edges = _cell_edges(x), _cell_edges(y)
    cell = [np.digitize(y, y_edges) - 1, np.digitize(x, x_edges) - 1]
    medians = pd.Series(errors).groupby(cell).median()
    cells = np.full((len(y_edges) - 1, len(x_edges) - 1), np.nan)
    cells[medians.index.get_level_values(0), medians.index.get_level_values(1)] = medians
    return ax.pcolormesh(x_edges, y_edges, cells, rasterized=True)


def _cell_edges(sizes: Floats) -> Floats:
    """Halfway between whole numbers, so that no cell of small sizes is empty for lack of one."""
    low, high = np.floor(sizes.min() + 1e-6), np.ceil(sizes.max()) + 1
    return np.asarray(np.unique(np.rint(np.geomspace(low, high, _BANDS + 1))) - 0.5, float)


@dataclass(frozen=True)
class Sparkline:
    """Rate against size on square shapes, or time where the kernel has no flop count.

    A page draws it in SVG, in about a hundredth of the time of a matplotlib figure.
    """

    lines: Sequence[tuple[str, str]]  # a colour, and points as `x,y x,y` from 0 to 100
    top: str  # the labels at the ends of the axes
    bottom: str
    left: str
    right: str
    size_label: str


def sparkline(group: Sequence[Series], colours: Mapping[str, str]) -> Sparkline | None:
    """None if the kernel was not measured at several sizes, or has choices."""
    dims = group[0].entry.dims
    if group[0].entry.choices or not space.varying_dims(dims, space.whole_range(group)):
        return None
    sizes, heights, has_rate = [], [], False
    for series in group:
        shapes = space.diagonal(dims, series.entry.range, _SPARKLINE_POINTS)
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
