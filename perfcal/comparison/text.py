"""A comparison in words and tables, shared by the terminal, Markdown and the page."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from perfcal.comparison.records import TOTAL, Change, Comparison, Difference, Region, Step, Timeline
from perfcal.report.space import range_text
from perfcal.report.summary import TextTable
from perfcal.samples.series import kernel_title
from perfcal.totals.text import share_text
from perfcal.units import counted

_MOST_REGIONS = 12
_MOST_OPEN_REMARKS = 5
#: A total that covers less of the workload than this says so in the headline.
_MOST_OF_IT = 0.95
#: A slowdown past this fraction is named at the top even where noise could explain it.
SUSPECT = 0.1


def verdict(change: Change | Region) -> str:
    if not change.significant:
        return "no clear change"
    return _ratio_text(change.ratio)


def _ratio_text(ratio: float) -> str:
    if ratio < 1:
        return f"takes {ratio:#.2g} of the time"
    return f"{ratio - 1:.0%} slower" if ratio < 1.995 else f"{float(f'{ratio:.3g}'):g}x slower"


def _takes(ratio: float) -> str:
    return _ratio_text(ratio) if ratio < 0.995 else f"takes {ratio:#.3g} times as long"


def shapes(where: Change | Region) -> str:
    return range_text(where.range) or ("other shapes" if isinstance(where, Region) else "-")


def subject(change: Change) -> str:
    """The kernel, and its device unless that is what the sides are named after."""
    title = kernel_title(change.kernel, change.variant)
    return f"{title} on {change.device}" if change.device == change.old_device else title


def timeline_name(timeline: Timeline) -> str:
    return f"{kernel_title(timeline.kernel, timeline.variant)} on {timeline.device}"


def what_changed(step: Step) -> str:
    """The recorded facts that differ across a step, libraries first."""
    facts = sorted(step.differences, key=lambda each: each.topic != "libraries")
    return (
        "; ".join(f"{each.name}: {values_text(each)}" for each in facts)
        or "nothing recorded changed"
    )


def values_text(difference: Difference) -> str:
    return " -> ".join(value or "not stated" for value in difference.values)


def step_place(step: Step) -> str:
    return f"{step.new} ({step.label})" if step.label not in ("", step.new) else step.new


def headline(comparison: Comparison) -> str:
    """Failures, then the answer."""
    sentences = []
    if comparison.failures:
        sentences.append(f"{counted(len(comparison.failures), 'kernel')} failed.")
    if comparison.timelines is not None:
        sentences += [_trend_sentence(comparison), *_unconfirmed(comparison)[:1]]
    elif comparison.weighed and not comparison.failures:
        sentences += _decisions(comparison)
    elif not comparison.weighed:
        sentences += [_sentence(comparison, side) for side in comparison.sides[1:]]
        slower = [
            change for change in comparison.changes if change.significant and change.ratio > 1
        ]
        if slower:
            worst = max(slower, key=lambda change: change.ratio)
            lead = "At worst, " if len(slower) > 1 else ""
            side = f" in {worst.new}" if len(comparison.sides) > 2 else ""
            sentences.append(f"{lead}{subject(worst)} is {verdict(worst)}{side}.")
    return " ".join(sentences)


def _decisions(comparison: Comparison) -> list[str]:
    """For each device class of the first side, which side to run the workload on."""
    totals: dict[str, list[Change]] = {}
    for change in comparison.changes:
        if change.kernel == TOTAL:
            totals.setdefault(change.old_device, []).append(change)
    return [
        _decision(own, f"this workload on {device}" if len(totals) > 1 else "this workload")
        for device, own in totals.items()
    ]


def _decision(totals: Sequence[Change], workload: str) -> str:
    # A side that models little of the workload must not win on that little.
    widest = max(each.share or 0 for each in totals)
    rivals = [each for each in totals if (each.share or 0) >= _MOST_OF_IT * widest]
    best = min(rivals, key=lambda each: (each.high >= 1, each.ratio))
    share = best.share or 0
    calls = (
        "in BLAS" if share >= _MOST_OF_IT else f"in the {share_text(share)} of BLAS that both model"
    )
    run = f", and the whole run {_takes(best.run_ratio)}" if best.run_ratio else ""
    if not best.significant:
        return (
            f"For {workload} there is no clear choice: {best.new} takes {best.low:#.3g} to "
            f"{best.high:#.3g} times as long as {best.old} {calls}."
        )
    if best.ratio < 1:
        advice = f"choose {best.new} over {best.old}: it"
    else:
        advice = f"stay with {best.old}: {best.new}"
    return f"For {workload} {advice} {_takes(best.ratio)} {calls}{run}."


def _trend_sentence(comparison: Comparison) -> str:
    kernels = [each for each in comparison.timelines or () if each.kernel != TOTAL]
    extent = f"{counted(len(comparison.sides), 'calibration')} of {counted(len(kernels), 'kernel')}"
    steps = [each for each in comparison.changes if isinstance(each, Step)]
    if not steps:
        clear = "clear " if comparison.unconfirmed_slowdowns(SUSPECT) else ""
        return f"No {clear}step in {extent}."
    worst = max(
        steps, key=lambda step: (step.kernel == TOTAL, step.ratio > 1, abs(math.log(step.ratio)))
    )
    change = f"is {verdict(worst)}" if worst.ratio > 1 else verdict(worst)
    found = f"{counted(len(steps), 'step')} in {extent}."
    if worst.ratio > 1 and not comparison.regressions():
        change += ", which a later step undoes"
    return f"{found} At {step_place(worst)}, {subject(worst)} {change}."


def _unconfirmed(comparison: Comparison) -> list[str]:
    lines = []
    for timeline, side, ratio in comparison.unconfirmed_slowdowns(SUSPECT):
        where = f"In the last one, {side}," if side == comparison.sides[-1] else f"From {side} on,"
        lines.append(
            f"{where} {timeline_name(timeline)} is {_ratio_text(ratio)}, "
            "but the series is too short or too noisy to tell whether that is a step."
        )
    return lines


def _sentence(comparison: Comparison, side: str) -> str:
    changes = [change for change in comparison.changes if change.new == side]
    slower = sum(change.significant and change.ratio > 1 for change in changes)
    faster = sum(change.significant and change.ratio < 1 for change in changes)
    old, total = comparison.sides[0], counted(len(changes), "kernel")
    if not changes:
        return f"Nothing is left to compare {side} with {old} on."
    if slower and faster:
        return f"{side} is slower than {old} on {slower} and faster on {faster} of {total}."
    if slower or faster:
        way = "slower" if slower else "faster"
        return f"{side} is {way} than {old} on {slower or faster} of {total}."
    if any(region.significant for change in changes for region in change.regions):
        return f"{side} differs from {old} only in some regions of shapes, over {total}."
    rest = "Otherwise " if comparison.failures else ""
    return f"{rest}{side} does not differ significantly from {old}, over {total}."


def ranked_regions(comparison: Comparison) -> list[tuple[Change, Region]]:
    """Slowdowns before gains, each from the greatest."""
    found = [(c, region) for c in comparison.changes for region in c.regions if region.significant]
    return sorted(found, key=lambda each: (each[1].ratio < 1, -abs(math.log(each[1].ratio))))


def tables(comparison: Comparison) -> list[TextTable]:
    """Those that have rows."""
    if comparison.timelines is not None:
        return _step_tables(comparison)
    several = len(comparison.sides) > 2
    lead = ["Kernel", "Device", "Side"] if several else ["Kernel", "Device"]
    figures = ["Time ratio", "95% interval", "Verdict"]

    def cells(change: Change, where: Change | Region) -> list[str]:
        devices = " vs ".join(dict.fromkeys((change.device, change.old_device)))
        names = [kernel_title(change.kernel, change.variant), devices]
        if several:
            names.append(change.new)
        interval = f"{where.low:#.3g} to {where.high:#.3g}"
        last = _share(change) if comparison.weighed and where is change else shapes(where)
        return [*names, f"{where.ratio:#.3g}", interval, verdict(where), last]

    regions = [] if comparison.weighed else ranked_regions(comparison)
    shown = f" ({_MOST_REGIONS} of {len(regions)})" if len(regions) > _MOST_REGIONS else ""
    made = [
        TextTable(
            f"Time relative to {comparison.sides[0]}",
            [*lead, *figures, "Share of the workload" if comparison.weighed else "Common range"],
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


def _share(change: Change) -> str:
    outside = f", {share_text(change.extrapolated)} extrapolated" if change.extrapolated else ""
    return share_text(change.share) + outside if change.share else "not called"


def _step_tables(comparison: Comparison) -> list[TextTable]:
    columns = [
        "Kernel",
        "Device",
        "First in",
        "Time ratio",
        "95% interval",
        "Verdict",
        "Changed there",
    ]
    rows = [
        [
            kernel_title(step.kernel, step.variant),
            step.device,
            step_place(step),
            f"{step.ratio:#.3g}",
            f"{step.low:#.3g} to {step.high:#.3g}",
            verdict(step),
            what_changed(step),
        ]
        for step in comparison.changes
        if isinstance(step, Step)
    ]
    return [TextTable("Steps", columns, rows)] if rows else []


def extrapolations(comparison: Comparison) -> list[str]:
    """A line for each total that rests in good part on sizes or variants that were not measured."""
    return [
        f"Against {each.new}, {share_text(each.extrapolated)} of the workload is extrapolated; "
        "measure its calls with perfcal calibrate --shapes."
        for each in comparison.changes
        if each.kernel == TOTAL and each.extrapolated and each.extrapolated > 1 - _MOST_OF_IT
    ]


def remarks(comparison: Comparison) -> list[str]:
    """What a reader should know before believing the tables."""
    lines = [*_unconfirmed(comparison)[1:], *comparison.warnings]
    for each in comparison.timelines or ():
        if each.spikes:
            name = timeline_name(each)
            lines.append(f"{name} stands out in {', '.join(each.spikes)} alone, which is no step.")
    blind = sum(not c.drift_known and c.kernel != TOTAL for c in comparison.changes)
    if blind and comparison.timelines is None:
        lines.append(
            f"For {counted(blind, 'kernel')} the samples say nothing about drift, "
            "so a change under 10% is not significant."
        )
    lines += extrapolations(comparison)
    if not comparison.differences:
        lines.append("No recorded fact of hardware, libraries or conditions differs.")
    return lines + [f"Left out: {line}." for line in comparison.left_out]


def markdown(comparison: Comparison) -> str:
    """For a pull request."""
    blocks = [f"**{escaped(headline(comparison))}**"]
    blocks.append("\n".join(f"- {escaped(line)}" for line in comparison.failures))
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
