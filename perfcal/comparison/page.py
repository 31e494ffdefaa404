"""The page about a comparison or a trend, and its figures."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from msgspec.structs import replace

from perfcal.comparison import text
from perfcal.comparison.ratios import log_ratios
from perfcal.comparison.results import TOTAL, Change, Comparison, Step, Timeline
from perfcal.comparison.sides import Pair, Side
from perfcal.fit.diagnostics import Tone
from perfcal.prediction import space
from perfcal.report import style
from perfcal.report.figures.drawings import Colours
from perfcal.report.figures.kernel import MOST_POINTS, Curve, draw_curves
from perfcal.report.page import FULL_KERNELS
from perfcal.report.rendering import Drawing, Gallery, write_page
from perfcal.report.summary import Finding, PageSummary
from perfcal.samples.series import Series, kernel_title
from perfcal.units import counted
from perfcal_runtime.models.schema import Key

_MOST_FINDINGS = 3  # each of slowdowns, gains and regions
_OVERVIEW_ROWS, _MOST_TIMELINES = 30, 60
_OVERVIEW_CURVES = 4
#: Up to this many rows have room for a second line.
_ROOMY_ROWS = 10
TIMELINE_SIZE = (11.5, 3.0)
_MOST_TICKS = 30
#: The lines of text that fit above the data, one for each step in turn.
_TEXT_ROWS = 3


def write_comparison_page(
    comparison: Comparison,
    sides: Sequence[Side],
    pairs: Sequence[Pair],
    out: Path,
    formats: Sequence[str],
) -> Path:
    if comparison.timelines is not None:
        return _write_trend_page(comparison, comparison.timelines, out, formats)
    colours = _colours(sides)
    by_old: dict[Series, list[Pair]] = {}
    for pair in pairs:
        if pair.old.entry.dims:
            by_old.setdefault(pair.old, []).append(pair)
    ranked = sorted(by_old, key=lambda old: -_importance(comparison, by_old[old]))
    # Whoever asks for the figures as files gets them all.
    by_old = {old: by_old[old] for old in (ranked if formats else ranked[:FULL_KERNELS])}
    shown = _in_overview(comparison)
    sections: list[tuple[str, list[Drawing]]] = []
    groups: list[tuple[str, Sequence[Curve]]] = []
    for old, own in by_old.items():
        title = f"{old.title} on {old.entry.device}" if len(sides[0].devices) > 1 else old.title
        labelled = [(old, sides[0].label), *((pair.new, pair.side.label) for pair in own)]
        curves = [Curve(series, label, colours[label]) for series, label in labelled]
        groups.append((title, curves))
        rate = Drawing(
            f"{title} rate",
            "Each model on square shapes with its 90% interval, and the measured shapes.",
            partial(draw_curves, curves=curves, title=title),
        )
        ratio = Drawing(
            f"{title} ratio",
            f"Time relative to {sides[0].label} at each compared shape. Above 1 is slower.",
            partial(draw_ratio_by_shape, pairs=own, title=title, colours=colours),
        )
        sections.append((title, [rate, ratio]))
    overview = Drawing(
        "overview",
        "Left: each kernel's time ratio, hollow where it is not significant. Right: the models.",
        partial(draw_overview, comparison=shown, groups=groups, colours=colours),
        (11.5, max(5.2, 1.6 + 0.2 * len(shown.changes))),
    )
    return write_page(
        "comparison.html",
        out,
        sides=comparison.sides,
        answer=_answer(comparison),
        overview=overview if shown.changes else None,
        weighed=comparison.weighed,
        tolerance=comparison.limit.text,
        undrawn=len(sections) < len({pair.old for pair in pairs if pair.old.entry.dims}),
        tables=text.tables(comparison),
        remarks=text.remarks(comparison),
        sections=sections,
        gallery=Gallery(out, formats, 2 * len(sections)),
    )


def _weight(change: Change) -> float:
    """How much a change deserves to be shown: its share of the workload, or else its size."""
    if change.share is not None:
        return change.share
    ratios = [region.ratio for region in change.regions if region.significant]
    if change.significant:
        ratios.append(change.ratio)
    return max((abs(math.log(ratio)) for ratio in ratios), default=0)


def _importance(comparison: Comparison, pairs: Sequence[Pair]) -> float:
    keys = {Key.of(pair.new.entry) for pair in pairs}
    own = [c for c in comparison.changes if Key.make(c.kernel, c.device, c.variant) in keys]
    return max(map(_weight, own), default=0)


def _in_overview(comparison: Comparison) -> Comparison:
    changes = [change for change in comparison.changes if change.share != 0]
    kept = sorted(changes, key=_weight, reverse=True)[:_OVERVIEW_ROWS]
    return replace(comparison, changes=tuple(change for change in changes if change in kept))


def _write_trend_page(
    comparison: Comparison, timelines: Sequence[Timeline], out: Path, formats: Sequence[str]
) -> Path:
    def rank(timeline: Timeline) -> tuple[bool, float]:
        return timeline.kernel != TOTAL, -max(
            map(_weight, comparison.steps_of(timeline)), default=0
        )

    drawings = []
    for timeline in sorted(timelines, key=rank):
        title = timeline.subject
        draw = partial(draw_timeline, timeline=timeline, comparison=comparison, title=title)
        caption = f"{title}: {text.steps_text(comparison.steps_of(timeline))}."
        drawings.append(Drawing(title, caption, draw, TIMELINE_SIZE))
    count = len(drawings) if formats else min(len(drawings), _MOST_TIMELINES)
    return write_page(
        "trend.html",
        out,
        sides=comparison.sides,
        answer=PageSummary(_tone(comparison), text.headline(comparison), _failures(comparison)),
        tables=text.tables(comparison),
        remarks=text.remarks(comparison),
        drawings=drawings[:count],
        undrawn=[each.name for each in drawings[count:]],
        gallery=Gallery(out, formats, 3 * count),
    )


def _failures(comparison: Comparison) -> list[Finding]:
    return [Finding("", line) for line in comparison.failures]


def _tone(comparison: Comparison) -> Tone:
    if comparison.failures or comparison.regressions():
        return "bad"
    doubts = replace(comparison, strict=True).gate()
    return "warn" if doubts or comparison.warnings else "good"


def _colours(sides: Sequence[Side]) -> dict[str, str]:
    """A side that is a device class has that device's colour."""
    devices = [side.devices[0] for side in sides if len(side.devices) == 1]
    if len(set(devices)) == len(sides):
        known = style.device_colours(devices)
        return {side.label: known[side.devices[0]] for side in sides}
    return {side.label: style.COLOURS[at % len(style.COLOURS)] for at, side in enumerate(sides)}


def _changes(comparison: Comparison) -> Iterator[Finding]:
    """Whole kernels that are slower, undecided or faster, and then regions of shapes."""

    def name(change: Change) -> str:
        return change.subject + (f" in {change.new}" if len(comparison.sides) > 2 else "")

    def size(change: Change) -> float:
        return abs(change.ratio - 1) * (change.share or 1)

    kernels = [c for c in comparison.changes if c.kernel != TOTAL and c.share != 0]
    for verdict in ("slower", "undecided", "faster"):
        own = sorted((c for c in kernels if c.verdict == verdict), key=size, reverse=True)
        yield from (Finding(name(change), text.verdict(change)) for change in own[:_MOST_FINDINGS])
        if rest := len(own[_MOST_FINDINGS:]):
            yield Finding(
                "", f"{rest} more {'is' if rest == 1 else 'are'} {verdict}: see the table."
            )
    if comparison.weighed:
        yield from (Finding("Left out", line) for line in comparison.left_out)
    else:
        for change, region in text.ranked_regions(comparison)[:_MOST_FINDINGS]:
            yield Finding(
                name(change), f"{text.verdict(region)} at {space.range_text(region.range)}"
            )


def _answer(comparison: Comparison) -> PageSummary:
    findings = [*_failures(comparison), *_changes(comparison)]
    findings += [
        Finding(each.name, " \N{RIGHTWARDS ARROW} ".join(map(str, each.values)))
        for each in comparison.differences
        if None not in each.values and each.topic != "conditions"
    ]
    if conditions := [each.name for each in comparison.differences if each.topic == "conditions"]:
        findings.append(Finding("Conditions that differ", ", ".join(conditions)))
    if comparison.warnings:
        count = counted(len(comparison.warnings), "warning")
        findings.append(Finding("", f"The models carry {count}: see the remarks below."))
    return PageSummary(_tone(comparison), text.headline(comparison), findings)


def draw_ratios(ax: Axes, comparison: Comparison, colours: Colours) -> None:
    """Each kernel's ratio with its interval, in a row of its own."""
    changes = comparison.changes
    one_device = len({change.old_device for change in changes}) == 1
    names = [kernel_title(c.kernel, c.variant) if one_device else c.subject for c in changes]
    order = sorted(range(len(changes)), key=lambda index: names.index(names[index]))
    for row, index in enumerate(order):
        change, colour = changes[index], colours[changes[index].new]
        face = colour if change.significant else "white"
        ax.plot([change.low, change.high], [row, row], color=colour, lw=1.5)
        ax.plot(change.ratio, row, style.marker_of(colour), color=colour, mfc=face, ms=6)
        _annotate(
            ax, row, text.verdict(change), 0, style.INK if change.significant else style.MUTED
        )
        regions = [region for region in change.regions if region.significant]
        if regions and len(changes) <= _ROOMY_ROWS:
            where = f"{text.verdict(regions[0])} at {space.range_text(regions[0].range)}"
            _annotate(ax, row, where, 1, style.MUTED)
    ax.axvline(1, color=style.INK, lw=0.8)
    ax.set_yticks(range(len(changes)), [style.plain(names[i], 28) for i in order], color=style.INK)
    ax.tick_params(axis="y", length=0)
    ax.set_ylim(len(changes) - 0.5, -0.5)
    style.log_axis(ax, "x", "time ratio and 95% interval", most=5)
    ax.set_xlim(min(0.85, ax.dataLim.x0 / 1.05), max(1.2, ax.dataLim.x1 * 1.05))
    ax.spines["left"].set_visible(False)
    style.grid(ax)
    style.finish(ax, f"Time relative to {comparison.sides[0]}")


def _annotate(ax: Axes, row: int, words: str, line: int, colour: str) -> None:
    ax.annotate(
        style.plain(words, 44),
        (1, row),
        xycoords=ax.get_yaxis_transform(),
        xytext=(6, -11 * line),
        textcoords="offset points",
        va="center",
        size=7.5 if line else 9,
        color=colour,
    )


def draw_ratio_by_shape(ax: Axes, pairs: Sequence[Pair], title: str, colours: Colours) -> None:
    dims, keys = pairs[0].old.entry.dims, list[tuple[str, Artist]]()
    for pair in pairs:
        measured, colour = log_ratios(pair), colours[pair.side.label]
        shown = slice(None, None, math.ceil(len(measured.logs) / MOST_POINTS))
        sizes, ratios = space.size(dims, measured.shapes[shown]), math.e ** measured.logs[shown]
        style.points(ax, sizes, ratios, colour)
        keys.append((pair.side.label, style.swatch(colour, marker=style.marker_of(colour))))
    ax.axhline(1, color=style.INK, lw=0.8)
    style.log_axis(ax, "x", space.size_label(dims))
    style.log_axis(ax, "y", "time ratio")
    ax.set_ylim(min(0.8, ax.dataLim.y0 / 1.1), max(1.25, ax.dataLim.y1 * 1.1))
    style.grid(ax)
    style.finish(ax, f"{title}: ratio", keys)


def draw_overview(
    ax: Axes,
    comparison: Comparison,
    groups: Sequence[tuple[str, Sequence[Curve]]],
    colours: Colours,
) -> None:
    """The ratios beside the curves of the first kernels. It takes over the whole figure."""
    figure = ax.figure.figure
    ax.remove()
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.08)
    figure.legend(
        [
            style.swatch(colours[side], marker=style.marker_of(colours[side]), line="-")
            for side in comparison.sides
        ],
        [_described(comparison, place) for place in range(len(comparison.sides))],
        loc="outside upper left",
        ncols=2,
        frameon=False,
        fontsize=10,
    )
    halves = figure.add_gridspec(1, 2, wspace=0.04)
    left, right = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    draw_ratios(left.add_subplot(), comparison, colours)
    chosen = groups[:_OVERVIEW_CURVES]
    across = 1 if len(chosen) == 1 else 2
    for place, (title, curves) in enumerate(chosen, 1):
        panel = right.add_subplot(math.ceil(len(chosen) / across), across, place)
        draw_curves(panel, curves, title, bare=True)


def _described(comparison: Comparison, place: int) -> str:
    """A side with the first fact that sets it apart, so that the picture can stand alone."""
    facts = [
        each.values[place]
        for each in comparison.differences
        if each.topic != "conditions" and None not in each.values
    ]
    return style.plain(
        ": ".join(dict.fromkeys([comparison.sides[place], *map(str, facts[:1])])), 60
    )


def draw_timeline(ax: Axes, timeline: Timeline, comparison: Comparison, title: str) -> None:
    """Each calibration as a point, each level as a line, and at each step what else changed."""
    sides, steps = comparison.sides, comparison.steps_of(timeline)
    ratios = np.array(timeline.ratios, float)
    places, spikes = np.arange(len(sides)), np.isin(sides, timeline.spikes)
    ax.plot(places[~spikes], ratios[~spikes], "o", color=style.BLUE, ms=5, mew=0)
    ax.plot(places[spikes], ratios[spikes], "o", color=style.MUTED, mfc="white", ms=5)
    starts = [sides.index(step.new) for step in steps]
    # The line is level between changes. It jumps at a step, and slopes along a gradual change.
    corners = [(-0.5, 1.0)]
    for step, start in zip(steps, starts, strict=True):
        ends = (sides.index(step.old), start) if step.gradual else (start - 0.5, start - 0.5)
        corners += zip(ends, (corners[-1][1], corners[-1][1] * step.ratio), strict=True)
    corners.append((len(sides) - 0.5, corners[-1][1]))
    ax.plot(*np.transpose(corners), color=style.BLUE, lw=1.2, alpha=0.6)
    keys: list[tuple[str, Artist]] = []
    if any(timeline.machine_slowdowns):
        ax.plot(places, np.array(timeline.machine_slowdowns, float), ":", color=style.MUTED)
        keys.append(("the machine's own time", style.swatch(style.MUTED, line=":")))
    for row, (step, start) in enumerate(zip(steps, starts, strict=True)):
        _mark(ax, step, start - 0.5, row % _TEXT_ROWS, leftwards=start > len(sides) / 2)

    style.log_axis(ax, "y", "relative time")
    low, high = min(0.9, ax.dataLim.y0 / 1.03), max(1.1, ax.dataLim.y1 * 1.03)
    headroom = (high / low) ** (0.14 * min(len(steps), _TEXT_ROWS))
    ax.set(xlim=(-0.5, len(sides) - 0.5), ylim=(low, high * headroom))
    ticks = _ticks(len(sides), starts)
    names = [style.plain(comparison.labels[at] or sides[at], 16) for at in ticks]
    slanted = len(ticks) * max(map(len, names)) > 120
    ax.set_xticks(ticks, names, rotation=30 if slanted else 0, ha="right" if slanted else "center")
    ax.grid(axis="y", color=style.GRID, linewidth=0.7)
    style.finish(ax, title, keys, width=120)


def _mark(ax: Axes, step: Step, place: float, row: int, *, leftwards: bool) -> None:
    colour = style.VERMILION if step.ratio > 1 else style.GREEN
    since = f" since {step.old}" if step.gradual else ""
    ax.axvline(place, color=colour, lw=1, ls="--")
    ax.annotate(
        style.plain(f"{text.verdict(step)}{since}; {text.what_changed(step)}", 90),
        (place, 1),
        xycoords=ax.get_xaxis_transform(),
        xytext=(-5 if leftwards else 5, -2 - 12 * row),
        textcoords="offset points",
        ha="right" if leftwards else "left",
        va="top",
        size=8.5,
        color=colour,
        bbox={"color": "white", "pad": 0.5},
    )


def _ticks(count: int, starts: Sequence[int]) -> list[int]:
    """Every calibration that follows a step, and as many others as fit."""
    gap = math.ceil(count / _MOST_TICKS)
    ticks: list[int] = []
    for place in (*starts, *range(0, count, gap)):
        if all(abs(place - other) >= gap for other in ticks):
            ticks.append(place)
    return sorted(ticks)
