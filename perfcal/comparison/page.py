"""The page about a comparison."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from perfcal.comparison import figures, text
from perfcal.comparison.pairing import Pair, Side
from perfcal.comparison.records import Comparison
from perfcal.fit.diagnostics import Tone
from perfcal.report import style
from perfcal.report.figures.kernel import Curve, draw_curves
from perfcal.report.rendering import Drawing, Gallery, write_page
from perfcal.report.summary import Finding, PageSummary
from perfcal.samples.series import Series
from perfcal.units import counted

_MOST_REGIONS = 3


def write_comparison_page(
    comparison: Comparison,
    sides: Sequence[Side],
    pairs: Sequence[Pair],
    out: Path,
    formats: Sequence[str],
) -> Path:
    colours = _colours(sides)
    by_old: dict[Series, list[Pair]] = {}
    for pair in pairs:
        if pair.old.entry.dims:
            by_old.setdefault(pair.old, []).append(pair)
    sections: list[tuple[str, list[Drawing]]] = []
    groups: list[tuple[str, Sequence[Curve]]] = []
    for old, own in by_old.items():
        title = f"{old.title} on {old.entry.device}" if len(sides[0].devices) > 1 else old.title
        curves = figures.curves_of(own, sides[0].label, colours)
        groups.append((title, curves))
        rate = Drawing(
            f"{title} rate",
            "Each model on square shapes with its 90% interval, and the measured shapes.",
            partial(draw_curves, curves=curves, title=title),
        )
        ratio = Drawing(
            f"{title} ratio",
            f"Time relative to {sides[0].label} at each compared shape. Above 1 is slower.",
            partial(figures.draw_ratio_by_shape, pairs=own, title=title, colours=colours),
        )
        sections.append((title, [rate, ratio]))
    overview = Drawing(
        "overview",
        "Left: each kernel's time ratio, hollow where it is not significant. Right: rates on "
        "square shapes.",
        partial(figures.draw_overview, comparison=comparison, groups=groups, colours=colours),
        figures.overview_size(comparison.changes),
    )
    return write_page(
        "comparison.html",
        out,
        sides=comparison.sides,
        answer=_answer(comparison),
        overview=overview,
        tables=text.tables(comparison),
        remarks=text.remarks(comparison),
        sections=sections,
        gallery=Gallery(out, formats, 2 * len(sections)),
    )


def _colours(sides: Sequence[Side]) -> dict[str, str]:
    """A side that is a device class has that device's colour."""
    devices = [side.devices[0] for side in sides if len(side.devices) == 1]
    if len(set(devices)) == len(sides):
        known = style.device_colours(devices)
        return {side.label: known[side.devices[0]] for side in sides}
    return {side.label: style.COLOURS[at % len(style.COLOURS)] for at, side in enumerate(sides)}


def _answer(comparison: Comparison) -> PageSummary:
    several = len(comparison.sides) > 2
    findings = [
        Finding(
            text.subject(change) + (f" in {change.new}" if several else ""),
            f"{text.verdict(region)} at {text.shapes(region)}",
        )
        for change, region in text.ranked_regions(comparison)[:_MOST_REGIONS]
    ]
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
    tone: Tone = "bad" if comparison.regressions() else "warn" if comparison.warnings else "good"
    return PageSummary(tone, text.headline(comparison), findings)
