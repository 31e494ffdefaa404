"""A comparison in words and tables, shared by the terminal, Markdown and the page."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import median

from perfcal.comparison.coverage import NEGLIGIBLE_SHARE
from perfcal.comparison.results import OTHER_SPEED, TOTAL, Change, Comparison, Ratio, Region, Step
from perfcal.messages import lines_of
from perfcal.prediction.space import range_text
from perfcal.report.summary import TextTable
from perfcal.report.totals import MINOR_SHARE, share_text
from perfcal.samples.series import kernel_title
from perfcal.units import counted

#: Short output lists this many regions and remarks, and folds a table of more kernels.
_MOST_REGIONS, _MOST_REMARKS, _MOST_KERNELS = 6, 8, 12
_MOST_OPEN_REMARKS = 5
#: A total that covers less of the workload than this says so in the headline.
_MOST_OF_IT = 1 - NEGLIGIBLE_SHARE
_FIGURES = ("Time ratio", "95% interval", "Verdict")
_FIRST = "{} is the first calibration, so there is nothing to compare it with yet."


def verdict(change: Ratio) -> str:
    if change.significant:
        return _ratio_text(change.ratio)
    return "slower at some sizes" if change.verdict == "slower" else change.verdict


def _ratio_text(ratio: float) -> str:
    factor, way = (ratio, "slower") if ratio >= 1 else (1 / ratio, "faster")
    return f"{factor - 1:.0%} {way}" if factor < 1.995 else f"{float(f'{factor:.3g}'):g}x {way}"


def _takes(ratio: float) -> str:
    return (
        f"takes {ratio:#.2g} of the time" if ratio < 0.995 else f"takes {ratio:#.3g} times as long"
    )


def what_changed(step: Step) -> str:
    """The recorded facts that differ across a step, libraries first."""
    facts = sorted(step.differences, key=lambda each: each.topic != "libraries")
    return "; ".join(f"{each.name}: {each.text}" for each in facts) or "nothing recorded changed"


def step_place(step: Step) -> str:
    place = f"{step.new} ({step.label})" if step.label not in ("", step.new) else step.new
    return f"{step.old} to {place}" if step.gradual else place


def headline(comparison: Comparison) -> str:
    """Failures, then the answer, then what may mislead."""
    sentences = []
    if comparison.failures:
        sentences.append(f"{counted(len(comparison.failures), 'kernel')} failed.")
    if len(comparison.sides) == 1:
        sentences.append(_FIRST.format(comparison.sides[0]))
    elif comparison.timelines is not None:
        sentences += [_trend_sentence(comparison), *_unconfirmed(comparison)[:1]]
    elif comparison.weighed and not comparison.failures:
        sentences += _decisions(comparison)
    elif not comparison.weighed:
        sentences += [_sentence(comparison, side) for side in comparison.sides[1:]]
        if slower := [change for change in comparison.changes if change.verdict == "slower"]:
            worst = max(slower, key=lambda change: change.ratio)
            lead = "At worst, " if len(slower) > 1 else ""
            side = f" in {worst.new}" if len(comparison.sides) > 2 else ""
            sentences.append(f"{lead}{worst.subject} is {verdict(worst)}{side}.")
    if hardware := comparison.hardware_text(comparison.differences):
        sentences.append(f"{hardware[0].upper()}{hardware[1:]}.")
    sentences += _speed_sentences(comparison)
    if comparison.left_out:
        sentences.append("Not everything could be compared.")
    return " ".join(sentences)


def _speed_sentences(comparison: Comparison) -> list[str]:
    """How the machine's own speed changed, where that matters."""
    found = []
    for side in comparison.sides[1:] if comparison.timelines is None else ():
        own = [change.machine_slowdown for change in comparison.changes if change.new == side]
        ratio = median(list(filter(None, own)) or [1])
        if max(ratio, 1 / ratio) > OTHER_SPEED:
            found.append(f"The machine itself was {_ratio_text(ratio)} for {side}")
    series = [list(filter(None, each.machine_slowdowns)) for each in comparison.timelines or ()]
    span = median([max(each) / min(each) for each in series if len(each) > 1] or [1])
    if span > OTHER_SPEED:
        found.append(f"The machine's own speed varied by {span - 1:.0%}")
    ending = ", which is taken out." if comparison.same_speed else "; see --same-speed."
    return [words + ending for words in found]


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
        choice = "the time is the same" if best.verdict == "same" else "the choice is undecided"
        return (
            f"For {workload} {choice}: {best.new} takes {best.low:#.3g} to "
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
        clear = "clear " if comparison.unconfirmed_slowdowns(comparison.tolerance) else ""
        return f"No {clear}step in {extent}."
    worst = max(
        steps, key=lambda step: (step.kernel == TOTAL, step.ratio > 1, abs(math.log(step.ratio)))
    )
    change = verdict(worst)
    found = f"{steps_text(steps)} in {extent}."
    if worst.ratio > 1 and not comparison.regressions():
        change += ", which a later step undoes"
    lead = "From" if worst.gradual else "At"
    return f"{found} {lead} {step_place(worst)}, {worst.subject} is {change}."


def steps_text(steps: Sequence[Step]) -> str:
    """Such as `2 steps and 1 gradual change`."""
    kinds = Counter("gradual change" if step.gradual else "step" for step in steps)
    return " and ".join(counted(count, kind) for kind, count in kinds.items()) or "no step"


def _unconfirmed(comparison: Comparison) -> list[str]:
    lines = []
    for timeline, side, ratio in comparison.unconfirmed_slowdowns(comparison.tolerance):
        where = f"In the last one, {side}," if side == comparison.sides[-1] else f"From {side} on,"
        lines.append(
            f"{where} {timeline.subject} is {_ratio_text(ratio)}, "
            "but the series is too short or too noisy to tell whether that is a step."
        )
    return lines


def _sentence(comparison: Comparison, side: str) -> str:
    """What is known of one side, and then what is not."""
    changes = [change for change in comparison.changes if change.new == side]
    counts = Counter(change.verdict for change in changes)
    old, total = comparison.sides[0], f"of {counted(len(changes), 'kernel')}"
    slower, faster = counts["slower"], counts["faster"]
    limit, known = comparison.limit.text, ""
    if slower and faster:
        known = f"{side} is slower than {old} on {slower} and faster on {faster} {total}."
    elif slower or faster:
        way = "slower" if slower else "faster"
        known = f"{side} is {way} than {old} on {slower or faster} {total}."
    elif any(region.significant for change in changes for region in change.regions):
        known = f"{side} differs from {old} at some sizes."
    elif same := counts["same"]:
        known = f"{side} is the same as {old}, within {limit}, on {same} {total}."
    if undecided := counts["undecided"]:
        known += f" Undecided on {undecided} {total}: {side} may differ from {old} by over {limit}."
    return known.strip() or f"Nothing is left to compare {side} with {old} on."


def ranked_regions(comparison: Comparison) -> list[tuple[Change, Region]]:
    """Slowdowns before gains, each from the greatest."""
    found = [(c, region) for c in comparison.changes for region in c.regions if region.significant]
    return sorted(found, key=lambda each: (each[1].ratio < 1, -abs(math.log(each[1].ratio))))


def tables(comparison: Comparison, *, verbose: bool = True) -> list[TextTable]:
    """Those that have rows. Unless `verbose`, kernels that decide nothing share a row."""
    if comparison.timelines is not None:
        return _step_tables(comparison, verbose)
    several = len(comparison.sides) > 2
    lead = ["Kernel", "Device", "Side"] if several else ["Kernel", "Device"]

    def cells(change: Change, where: Change | Region) -> list[str]:
        devices = " vs ".join(dict.fromkeys((change.device, change.old_device)))
        names = [kernel_title(change.kernel, change.variant), devices]
        if several:
            names.append(change.new)
        last = _share(change) if comparison.weighed else range_text(where.range) or "-"
        return [*names, *_figures(where), last]

    def folded_cells(some: Sequence[Change]) -> list[str]:
        names = cells(some[0], some[0])[1 : len(lead)]
        ratios = _ratio_span(some)
        if not comparison.weighed:
            kernels = f"{len(some)} {'others' if listed else 'kernels'}"
            return [kernels, *names, ratios, "-", verdict(some[0]), "-"]
        share = sum(each.share or 0 for each in some)
        slower = sum(each.verdict == "slower" for each in some)
        kernels = f"{len(some)} under {MINOR_SHARE:.0%} each"
        last = share_text(share) if share else "not called"
        return [kernels, *names, ratios, "-", f"{slower or 'none'} clearly slower", last]

    folds = [] if verbose else _folds(comparison)
    listed = [c for c in comparison.changes if not any(c in some for some in folds)]
    regions = [] if comparison.weighed else ranked_regions(comparison)
    first = regions if verbose else regions[:_MOST_REGIONS]
    shown = f" ({len(first)} of {len(regions)})" if len(first) < len(regions) else ""
    made = [
        TextTable(
            f"Time relative to {comparison.sides[0]}",
            [*lead, *_FIGURES, "Share of the workload" if comparison.weighed else "Common range"],
            [*(cells(change, change) for change in listed), *map(folded_cells, folds)],
        ),
        TextTable(
            f"Regions that changed most{shown}",
            [*lead, *_FIGURES, "Shapes"],
            [cells(change, region) for change, region in first],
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


def _figures(change: Ratio) -> list[str]:
    return [f"{change.ratio:#.3g}", f"{change.low:#.3g} to {change.high:#.3g}", verdict(change)]


def _is_minor(change: Change) -> bool:
    """Whether a kernel has a small part of the workload, before the change and after it."""
    share = 1.0 if change.share is None or change.kernel == TOTAL else change.share
    return share * max(change.ratio, 1) < MINOR_SHARE


def _folds(comparison: Comparison) -> list[list[Change]]:
    """By side and class, the minor kernels of a workload, or a long table's like verdicts."""
    is_long = len(comparison.changes) > _MOST_KERNELS
    folds: dict[tuple[str, ...], list[Change]] = {}
    for each in comparison.changes:
        if _is_minor(each) if comparison.weighed else is_long and verdict(each) == each.verdict:
            kind = "" if comparison.weighed else each.verdict
            folds.setdefault((each.new, each.device, each.old_device, kind), []).append(each)
    return [some for some in folds.values() if len(some) > 1]


def _ratio_span(some: Sequence[Change]) -> str:
    ratios = [each.ratio for each in some]
    return " to ".join(dict.fromkeys(f"{ratio:#.3g}" for ratio in (min(ratios), max(ratios))))


def _share(change: Change) -> str:
    outside = f", {share_text(change.extrapolated)} extrapolated" if change.extrapolated else ""
    return share_text(change.share) + outside if change.share else "not called"


def _step_tables(comparison: Comparison, verbose: bool) -> list[TextTable]:
    columns = ["Kernel", "Device", "Where", *_FIGURES, "Changed there"]
    steps = [each for each in comparison.changes if isinstance(each, Step)]
    minor = [] if verbose else list(filter(_is_minor, steps))
    rows = [
        [
            kernel_title(step.kernel, step.variant),
            step.device,
            step_place(step),
            *_figures(step),
            what_changed(step),
        ]
        for step in steps
        if len(minor) < 2 or step not in minor
    ]
    if len(minor) > 1:
        kernels = f"{len(minor)} steps of kernels under {MINOR_SHARE:.0%} each"
        rows.append([kernels, "-", "-", _ratio_span(minor), "-", "-", "-"])
    return [TextTable("Steps", columns, rows)] if rows else []


def failures(comparison: Comparison, *, verbose: bool = True) -> list[str]:
    return lines_of(comparison.failed, verbose=verbose)


def omissions(comparison: Comparison, *, verbose: bool = True) -> list[str]:
    """What was not compared, for output that has neither a headline nor remarks."""
    lines = lines_of(comparison.omissions, verbose=verbose)
    first = [_FIRST.format(comparison.sides[0])] if len(comparison.sides) == 1 else []
    return [*first, *(f"not compared: {line}" for line in lines)]


def remarks(comparison: Comparison, *, verbose: bool = True) -> list[str]:
    """What a reader should know before believing the tables.

    Unless `verbose`, remarks of one kind are merged, and only a few are on single kernels.
    """
    of_kernels = [
        *(f"Left out: {line}." for line in lines_of(comparison.omissions, verbose=verbose)),
        *lines_of(comparison.caveats, verbose=verbose),
        *_unconfirmed(comparison)[1:],
    ]
    for each in comparison.timelines or ():
        if each.spikes:
            name, sides = each.subject, ", ".join(each.spikes)
            of_kernels.append(f"{name} stands out in {sides} alone, which is no step.")
    lines = of_kernels if verbose else of_kernels[:_MOST_REMARKS]
    hidden = len(of_kernels) - len(lines)
    blind = sum(not c.drift_known and c.kernel != TOTAL for c in comparison.changes)
    if blind and comparison.timelines is None:
        lines.append(
            f"For {counted(blind, 'kernel')} the samples say nothing about drift, "
            "so a change under 10% is not significant."
        )
    if pairs := sum(change.pairs for change in comparison.changes):
        lines.append(f"Timed in turns, and compared by {counted(pairs, 'pair')} of samples.")
    elif not comparison.differences and len(comparison.sides) > 1:
        lines.append("No recorded fact of hardware, libraries or conditions differs.")
    if hidden:
        lines.append(f"Not shown: {counted(hidden, 'more remark')}. See --verbose.")
    return lines


def markdown(comparison: Comparison, *, verbose: bool = True) -> str:
    """For a pull request."""
    blocks = [f"**{escaped(headline(comparison))}**"]
    blocks.append("\n".join(f"- {escaped(line)}" for line in failures(comparison, verbose=verbose)))
    for table in tables(comparison, verbose=verbose):
        rows = [map(escaped, table.columns), ["---"] * len(table.columns)]
        rows += [map(escaped, row) for row in table.rows]
        lines = [f"| {' | '.join(row)} |" for row in rows]
        blocks += [f"#### {escaped(table.title)}", "\n".join(lines)]
    listed = [f"- {escaped(line)}" for line in remarks(comparison, verbose=verbose)]
    blocks.append("\n".join(listed))
    if len(listed) > _MOST_OPEN_REMARKS:
        blocks.insert(-1, f"<details><summary>{len(listed)} remarks</summary>")
        blocks.append("</details>")
    return "\n\n".join(filter(None, blocks))


def escaped(text: str) -> str:
    """Users' names stay text: no markup, no maths, no broken table, and nobody mentioned."""
    text = re.sub(r"[\\`*_\[\]<>|$~&#]", r"\\\g<0>", " ".join(text.split()))
    return text.replace("@", "@&#8203;")
