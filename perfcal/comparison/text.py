"""A comparison in words and tables, shared by the terminal, Markdown and the page."""

from __future__ import annotations

import math
import re

from perfcal.comparison.records import Change, Comparison, Region
from perfcal.report.space import range_text
from perfcal.report.summary import TextTable
from perfcal.samples.series import kernel_title
from perfcal.units import counted

_MOST_REGIONS = 12
_MOST_OPEN_REMARKS = 5


def verdict(change: Change | Region) -> str:
    if not change.significant:
        return "no clear change"
    factor, way = (change.ratio, "slower") if change.ratio > 1 else (1 / change.ratio, "faster")
    return f"{factor - 1:.0%} {way}" if factor < 1.995 else f"{float(f'{factor:.3g}'):g}x {way}"


def shapes(where: Change | Region) -> str:
    return range_text(where.range) or ("other shapes" if isinstance(where, Region) else "-")


def subject(change: Change) -> str:
    """The kernel, and its device unless that is what the sides are named after."""
    title = kernel_title(change.kernel, change.variant)
    return f"{title} on {change.device}" if change.device == change.old_device else title


def headline(comparison: Comparison) -> str:
    return " ".join(_sentence(comparison, side) for side in comparison.sides[1:])


def _sentence(comparison: Comparison, side: str) -> str:
    changes = [change for change in comparison.changes if change.new == side]
    slower = sum(change.significant and change.ratio > 1 for change in changes)
    faster = sum(change.significant and change.ratio < 1 for change in changes)
    old, total = comparison.sides[0], counted(len(changes), "kernel")
    if slower and faster:
        return f"{side} is slower than {old} on {slower} and faster on {faster} of {total}."
    if slower or faster:
        way = "slower" if slower else "faster"
        return f"{side} is {way} than {old} on {slower or faster} of {total}."
    if any(region.significant for change in changes for region in change.regions):
        return f"{side} differs from {old} only in some regions of shapes, over {total}."
    return f"{side} does not differ significantly from {old}, over {total}."


def ranked_regions(comparison: Comparison) -> list[tuple[Change, Region]]:
    found = [(c, region) for c in comparison.changes for region in c.regions if region.significant]
    return sorted(found, key=lambda each: -abs(math.log(each[1].ratio)))


def tables(comparison: Comparison) -> list[TextTable]:
    """Those that have rows."""
    several = len(comparison.sides) > 2
    lead = ["Kernel", "Device", "Side"] if several else ["Kernel", "Device"]
    figures = ["Time ratio", "95% interval", "Verdict"]

    def cells(change: Change, where: Change | Region) -> list[str]:
        devices = " vs ".join(dict.fromkeys((change.device, change.old_device)))
        names = [kernel_title(change.kernel, change.variant), devices]
        if several:
            names.append(change.new)
        interval = f"{where.low:#.3g} to {where.high:#.3g}"
        return [*names, f"{where.ratio:#.3g}", interval, verdict(where), shapes(where)]

    regions = ranked_regions(comparison)
    shown = f" ({_MOST_REGIONS} of {len(regions)})" if len(regions) > _MOST_REGIONS else ""
    made = [
        TextTable(
            f"Time relative to {comparison.sides[0]}",
            [*lead, *figures, "Common range"],
            [cells(change, change) for change in comparison.changes],
        ),
        TextTable(
            f"Regions that changed most{shown}",
            [*lead, *figures, "Shapes"],
            [cells(change, region) for change, region in regions[:_MOST_REGIONS]],
        ),
        TextTable(
            "What differs",
            ["Topic", "Fact", *comparison.sides],
            [
                [each.topic, each.name, *(value or "not stated" for value in each.values)]
                for each in comparison.differences
            ],
        ),
    ]
    return [table for table in made if table.rows]


def remarks(comparison: Comparison) -> list[str]:
    """What a reader should know before believing the tables."""
    lines = list(comparison.warnings)
    if blind := sum(not change.drift_known for change in comparison.changes):
        lines.append(
            f"For {counted(blind, 'kernel')} the samples say nothing about drift, "
            "so a change under 10% is not significant."
        )
    if not comparison.differences:
        lines.append("No recorded fact of hardware, libraries or conditions differs.")
    return lines + [f"Left out: {line}." for line in comparison.left_out]


def markdown(comparison: Comparison) -> str:
    """For a pull request."""
    blocks = [f"**{escaped(headline(comparison))}**"]
    for table in tables(comparison):
        rows = [map(escaped, table.columns), ["---"] * len(table.columns)]
        rows += [map(escaped, row) for row in table.rows]
        lines = [f"| {' | '.join(row)} |" for row in rows]
        blocks += [f"#### {escaped(table.title)}", "\n".join(lines)]
    listed = [f"- {escaped(line)}" for line in remarks(comparison)]
    blocks.append("\n".join(listed))
    if len(listed) > _MOST_OPEN_REMARKS:
        blocks.insert(-1, f"<details><summary>{len(listed)} remarks</summary>")
        blocks.append("</details>")
    return "\n\n".join(filter(None, blocks))


def escaped(text: str) -> str:
    """Users' names stay text: no markup, no maths, no broken table, and nobody mentioned."""
    text = re.sub(r"[\\`*_\[\]<>|$~&#]", r"\\\g<0>", " ".join(text.split()))
    return text.replace("@", "@&#8203;")
