"""A run's Gantt chart, which shows shares of time where tasks are too many to tell apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from perfcal.report import style
from perfcal.report.trace import Indices, ParsedTrace
from perfcal.samples.series import Floats
from perfcal_runtime import kernels

#: In a lane with more tasks than this, one would be thinner than a pixel or two.
MOST_BARS = 600

_SLICES = 400
_HEIGHT = 0.8
_MOST_LABELS = 64
_MOST_MARKERS = 200
_OTHER, _TRANSFER = "#c4cad1", "#66727f"


@dataclass(frozen=True)
class _Lane:
    label: str
    start: Floats
    end: Floats
    colour: Indices  # into the chart's palette


def kernel_colours(traces: Sequence[ParsedTrace]) -> dict[str, str]:
    """A colour for each of the kernels that took the workers longest. The others are grey."""
    ran = [
        trace.kernels[code]
        for trace in traces
        for code in np.unique(trace.kernel[trace.tasks.lane < len(trace.workers)])
    ]
    longest = list(dict.fromkeys(ran))[: len(style.COLOURS)]
    # A fixed order keeps a kernel's colour from one run of an algorithm to the next.
    longest.sort(key=lambda name: (kernels.find(name) is None, name))
    return dict(zip(longest, style.COLOURS, strict=False))


def gantt_size(trace: ParsedTrace) -> tuple[float, float]:
    lanes = len(trace.workers) + len(trace.links) + 2
    return 11.5, 1.1 + min(0.38 * lanes, 2.0 + 0.15 * lanes, 12.0)


def is_crowded(trace: ParsedTrace) -> bool:
    return bool(np.bincount(trace.tasks.lane).max() > MOST_BARS)


def draw_gantt(
    ax: Axes,
    trace: ParsedTrace,
    *,
    title: str,
    colours: Mapping[str, str],
    path: Indices,
    window: tuple[float, float],
) -> None:
    palette = [*colours.values(), _OTHER, _TRANSFER]
    lanes = _lanes(trace, list(colours), path)
    for row, lane in enumerate(lanes):
        shown = (lane.end >= window[0]) & (lane.start <= window[1])
        part = _Lane(lane.label, lane.start[shown], lane.end[shown], lane.colour[shown])
        if shown.sum() > MOST_BARS:
            _draw_shares(ax, row, part, palette, window)
        else:
            _draw_bars(ax, row, part, palette, window)

    keys: list[tuple[str, Artist]] = [
        (name, Patch(color=colour)) for name, colour in colours.items() if name in trace.kernels
    ]
    if not set(trace.kernels) <= set(colours):
        keys.append(("other", Patch(color=_OTHER)))
    if trace.links:
        keys.append(("transfer", Patch(color=_TRANSFER)))
    keys += _draw_signs(ax, trace)
    step = -(-len(lanes) // _MOST_LABELS)
    labels = [style.plain(lane.label, 24) for lane in lanes]
    ax.set_yticks(range(len(lanes))[::-step], labels[::-step], color=style.INK)
    ax.tick_params(axis="y", length=0)
    scale, unit = next(
        ((s, u) for s, u in ((1, "s"), (1e-3, "ms")) if window[1] >= s), (1e-6, "µs")
    )
    ax.set(xlim=window, ylim=(len(lanes) - 0.5, -0.5), xlabel=f"time ({unit})")
    ax.xaxis.set_major_locator(MaxNLocator(10, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(lambda value, _: f"{value / scale:.8g}")
    ax.spines["left"].set_visible(False)
    style.finish(ax, title, keys, width=150)


def _lanes(trace: ParsedTrace, coloured: Sequence[str], path: Indices) -> list[_Lane]:
    tasks, copies = trace.tasks, trace.transfers
    places = {name: place for place, name in enumerate(coloured)}
    colour = np.array([places.get(name, len(coloured)) for name in trace.kernels])[trace.kernel]
    rows = [(each.name, np.flatnonzero(tasks.lane == at)) for at, each in enumerate(trace.workers)]
    if len(own := np.flatnonzero(tasks.lane == len(trace.workers))):
        rows.append(("host", own))
    lanes = [_Lane(name, tasks.start[at], tasks.end[at], colour[at]) for name, at in rows]
    for index, link in enumerate(trace.links):
        at = np.flatnonzero(copies.lane == index)
        grey = np.full(len(at), len(coloured) + 1)
        lanes.append(_Lane(link, copies.start[at], copies.end[at], grey))
    return [*lanes, _Lane("critical path", tasks.start[path], tasks.end[path], colour[path])]


def _draw_bars(
    ax: Axes, row: int, lane: _Lane, palette: Sequence[str], window: tuple[float, float]
) -> None:
    x = np.column_stack([lane.start, lane.start, lane.end, lane.end])
    y = np.broadcast_to(row + _HEIGHT / 2 * np.array([-1, 1, 1, -1]), x.shape)
    faces = to_rgba_array(palette)[lane.colour]
    # A white edge parts neighbours but would swallow a thin bar, which its own colour thickens.
    wide = lane.end - lane.start > (window[1] - window[0]) / 400
    edges = np.where(wide[:, None], 1.0, faces)
    bars = PolyCollection(
        list(np.dstack([x, y])), facecolors=faces, edgecolors=edges, linewidths=0.3
    )
    bars.set_snap(False)
    ax.add_collection(bars, autolim=False)


def _draw_shares(
    ax: Axes, row: int, lane: _Lane, palette: Sequence[str], window: tuple[float, float]
) -> None:
    """Stack each kernel's share of every slice of time. What stays white was idle."""
    edges = np.linspace(*window, _SLICES + 1)
    present = np.unique(lane.colour)
    chosen = [lane.colour == each for each in present]
    busy = np.array([np.diff(busy_until(lane.start[at], lane.end[at], edges)) for at in chosen])
    shares = busy / np.maximum(np.diff(edges), busy.sum(axis=0))
    levels = row + _HEIGHT / 2 - _HEIGHT * np.cumsum([np.zeros(_SLICES), *shares], axis=0)
    levels = np.column_stack([levels, levels[:, -1]])
    for colour, base, top in zip(present, levels, levels[1:], strict=False):
        ax.fill_between(edges, base, top, step="post", color=palette[colour], lw=0)


def busy_until(start: Floats, end: Floats, moments: Floats) -> Floats:
    """The total length of the spans up to each moment."""
    totals = []
    for times in (np.sort(start), np.sort(end)):
        passed = np.searchsorted(times, moments)
        totals.append(passed * moments - np.r_[0, np.cumsum(times)][passed])
    return np.asarray(totals[0] - totals[1], float)


def _draw_signs(ax: Axes, trace: ParsedTrace) -> list[tuple[str, Artist]]:
    """Failed tasks and the application's markers."""
    keys: list[tuple[str, Artist]] = []
    tasks, markers = trace.tasks, trace.markers
    if failed := [row for row, event in enumerate(tasks.events) if event.has_failed]:
        middles = (tasks.start[failed] + tasks.end[failed]) / 2
        ax.plot(middles, tasks.lane[failed], "X", color="black", mec="white", ms=9, clip_on=True)
        keys.append(("failed", style.swatch("black", marker="X")))
    if 0 < len(markers.events) <= _MOST_MARKERS:
        across = ax.get_xaxis_transform()
        ax.vlines(markers.start, 0, 1, transform=across, color=style.INK, lw=0.6, ls=":")
        keys.append(("marker", style.swatch(style.INK, line=":")))
    return keys
