"""The figures of a comparison."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from perfcal.comparison import text
from perfcal.comparison.pairing import Pair
from perfcal.comparison.ratios import log_ratios
from perfcal.comparison.records import Change, Comparison
from perfcal.report import space, style
from perfcal.report.figures.kernel import Curve, draw_curves
from perfcal.samples.series import kernel_title
from perfcal_runtime.kernels import family_of

Colours = Mapping[str, str]  # by the side's label

_OVERVIEW_CURVES = 4
#: Up to this many rows have room for a second line.
_ROOMY_ROWS = 10
_MOST_POINTS = 1500


def draw_ratios(ax: Axes, comparison: Comparison, colours: Colours) -> None:
    """Each kernel's ratio with its interval, in a row of its own."""
    changes = comparison.changes
    one_device = len({change.old_device for change in changes}) == 1
    names = [kernel_title(c.kernel, c.variant) if one_device else text.subject(c) for c in changes]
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
            where = f"{text.verdict(regions[0])} at {text.shapes(regions[0])}"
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


def _keys(labels: Sequence[str], colours: Colours) -> list[tuple[str, Artist]]:
    return [
        (each, style.swatch(colours[each], marker=style.marker_of(colours[each])))
        for each in labels
    ]


def curves_of(pairs: Sequence[Pair], old_label: str, colours: Colours) -> list[Curve]:
    """The pairs have one old model."""
    news = [Curve(pair.new, pair.side.label, colours[pair.side.label]) for pair in pairs]
    return [Curve(pairs[0].old, old_label, colours[old_label]), *news]


def draw_ratio_by_shape(ax: Axes, pairs: Sequence[Pair], title: str, colours: Colours) -> None:
    dims = pairs[0].old.entry.dims
    for pair in pairs:
        measured, colour = log_ratios(pair), colours[pair.side.label]
        shown = slice(None, None, math.ceil(len(measured.logs) / _MOST_POINTS))
        sizes, ratios = space.size(dims, measured.shapes[shown]), math.e ** measured.logs[shown]
        ax.plot(sizes, ratios, style.marker_of(colour), color=colour, alpha=0.7, ms=4, mew=0)
    ax.axhline(1, color=style.INK, lw=0.8)
    style.log_axis(ax, "x", space.size_label(dims))
    style.log_axis(ax, "y", "time ratio")
    ax.set_ylim(min(0.8, ax.dataLim.y0 / 1.1), max(1.25, ax.dataLim.y1 * 1.1))
    style.grid(ax)
    style.finish(ax, f"{title}: ratio", _keys([pair.side.label for pair in pairs], colours))


def overview_size(changes: Sequence[Change]) -> tuple[float, float]:
    return 11.5, max(5.2, 1.6 + 0.2 * len(changes))


def draw_overview(
    ax: Axes,
    comparison: Comparison,
    groups: Sequence[tuple[str, Sequence[Curve]]],
    colours: Colours,
) -> None:
    """The ratios beside the curves of a few kernels. It takes over the whole figure."""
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
    chosen = _one_of_each_family(groups, comparison)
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


def _one_of_each_family(
    groups: Sequence[tuple[str, Sequence[Curve]]], comparison: Comparison
) -> list[tuple[str, Sequence[Curve]]]:
    """A first kernel of each family before a second of any, preferring curves that changed."""
    changed = {(each.kernel, each.old_device) for each in comparison.changes if each.significant}
    entries = [curves[0].series.entry for _, curves in groups]
    dullness = [(e.shapes == 1, (e.kernel, e.device) not in changed) for e in entries]
    order = sorted(range(len(groups)), key=dullness.__getitem__)
    families = [family_of(entries[index].kernel) for index in order]
    turns = [families[:place].count(family) for place, family in enumerate(families)]
    chosen = sorted(order, key=lambda index: turns[order.index(index)])[:_OVERVIEW_CURVES]
    return [groups[index] for index in sorted(chosen)]
