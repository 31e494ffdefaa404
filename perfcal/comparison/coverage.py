"""All that a comparison was asked to compare and did not, for `Comparison.left_out`.

Every form of `compare` sets one new side against one or more old ones. What was asked is each of
their models or, with a table of calls, each call on each device class. The lines are found by
taking away what was compared, so a new way of dropping something needs no rule here to be noticed.
A strict gate fails on any line.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from perfcal.comparison.sides import Pair, Side, alike, one_class_each, span_label
from perfcal.comparison.workload import times_on
from perfcal.messages import Message
from perfcal.prediction import space
from perfcal.prediction.mix import CallGroup, CallMix, GroupTimes, unmodelled
from perfcal.report.totals import share_text, shares_text
from perfcal.samples.series import Box, Series
from perfcal.units import counted
from perfcal_runtime.models.schema import FailedKernel

#: Most programs have a few calls that nothing models or that lie past the measured sizes. Up to
#: this share of the workload, they do not count as left out.
NEGLIGIBLE_SHARE = 0.05
#: Two runs end their ranges at slightly different sizes. A model counts as compared in part if
#: the common range has less than this share of its own, on a log scale, in any dimension.
_MOST_OF_RANGE = 0.75
_MOST_LABELS = 3


def unread_folders(folders: Sequence[Path]) -> list[Message]:
    """Of a history. The newest calibration may be among them, if it was cut short."""
    return [Message(each.name, "the folder has no model.json") for each in folders]


def of_models(
    olds: Sequence[Side], new: Side, pairs: Sequence[Pair], failed: Sequence[FailedKernel]
) -> list[Message]:
    """The models that are in none of these pairs, or in them with a part of their range.

    A kernel that is among the `failed` gets no line, since it fails any gate.
    """
    olds = _unpooled(olds)
    any_device = one_class_each([*olds, new])
    boxes: dict[Series, list[Box]] = {}
    for pair in pairs:
        for series in (*pair.olds, pair.new):
            boxes.setdefault(series, []).append(pair.box)
    # By subject and cause: the sides concerned, and the line for the latest of them.
    found: dict[tuple[str, str], tuple[list[Side], Message]] = {}
    for side in (*olds, new):
        others = olds if side is new else [new]
        for series in side.series:
            box = max(boxes.get(series, ()), key=lambda b: _covered(series, b), default=None)
            if box is not None and _covered(series, box) >= _MOST_OF_RANGE:
                continue
            partners = [s for other in others for s in other.series if alike(s, series, any_device)]
            apart = [each for each in partners if space.common_range([each, series]) is None]
            if box is not None:
                cause = "part"
            elif apart and side is new and any(each not in boxes for each in apart):
                continue  # the line on the old model names both ranges
            elif not partners and _has_failed(series, failed, any_device):
                continue
            else:
                cause = "apart" if apart else "new" if side is new else "old"
            key = _subject(series, side), cause
            having = [*found[key][0], side] if key in found else [side]
            labels = _labels(having), span_label(others)
            reason = _reason(series, *labels, box, apart)
            found[key] = having, Message(key[0], reason, kind=(cause, labels))
    nearest_first = sorted(found, key=lambda key: key[1] != "apart")
    return [found[key][1] for key in nearest_first]


def _reason(
    series: Series, having: str, others: str, box: Box | None, apart: Sequence[Series]
) -> str:
    own = f"{having} has {space.range_text(series.entry.range)}"
    if box is not None:
        return f"the sizes outside {space.range_text(box)} ({own})"
    if apart:
        theirs = space.range_text(apart[-1].entry.range)
        return f"the ranges do not meet ({own}; {others} has {theirs})"
    return f"in {having}, not in {others}"


def _covered(series: Series, box: Box) -> float:
    """The least share of the model's range that the box holds in a dimension, on a log scale."""
    shares = [1.0]
    for dim, (low, high) in series.entry.range.items():
        held = math.log((1 + min(high, box[dim][1])) / (1 + max(low, box[dim][0])))
        whole = math.log((1 + high) / (1 + low))
        shares.append(held / whole if whole else float(held == 0))
    return min(shares)


def _has_failed(series: Series, failed: Sequence[FailedKernel], any_device: bool) -> bool:
    entry = series.entry
    return any(
        (each.kernel, each.variant) == (entry.kernel, entry.variant)
        and (any_device or each.device == entry.device)
        for each in failed
    )


def _subject(series: Series, side: Side) -> str:
    """The kernel, and its device unless the side is named after that."""
    device = series.entry.device
    return series.title if side.label.split()[-1:] == [device] else f"{series.title} on {device}"


def of_calls(olds: Sequence[Side], new: Side, mix: CallMix) -> tuple[list[Message], list[Message]]:
    """The calls that the totals leave out or only extrapolate, and remarks on negligible ones."""
    sides = [*olds, new]
    any_device = one_class_each(sides)
    # By class, where that matters, and by side: the calls that have a model.
    classes: dict[str, dict[Side, dict[CallGroup, GroupTimes]]] = {}
    for side in sides:
        for device in side.devices:
            name = "" if any_device else f"{device} of "
            classes.setdefault(name, {})[side] = times_on(side, device, mix)
    lines = [line for name, own in classes.items() for line in _of_class(name, own, sides, mix)]
    modelled = [group for own in classes.values() for times in own.values() for group in times]
    lacking = unmodelled(mix, modelled)
    share = min(1.0, sum(lacking.values()))
    if share > NEGLIGIBLE_SHARE:
        return [
            Message(f"{shares_text(lacking)} of the workload", "no side has a model"),
            *lines,
        ], []
    remark = f"No side has a model of {share_text(share)} of the workload: {shares_text(lacking)}."
    return lines, [Message("", remark)] if lacking else []


def _of_class(
    name: str, times: dict[Side, dict[CallGroup, GroupTimes]], sides: Sequence[Side], mix: CallMix
) -> Iterator[Message]:
    anywhere = {group for own in times.values() for group in own}
    lacking: dict[str, list[Side]] = {}
    outside: dict[Side, float] = {}
    for side in sides:
        own = times.get(side, {})
        if shares := unmodelled(mix, [g for g in mix.groups if g in own or g not in anywhere]):
            lacking.setdefault(shares_text(shares), []).append(side)
        share = float(sum(group.shares @ each.extrapolated for group, each in own.items()))
        if share > NEGLIGIBLE_SHARE:
            outside[side] = min(1.0, share)
    for calls, some in lacking.items():
        # A series' total is of the calls that its last side models, in the sides that have all.
        text = f"no model in {name}{_labels(some)}"
        is_skipped = len(sides) > 2 and sides[-1] not in some
        skipped = ", which the total therefore skips" if is_skipped else ""
        yield Message(f"{calls} of the workload", text + skipped)
    if outside:
        yield Message(
            f"{share_text(max(outside.values()))} of the workload",
            f"only extrapolated in {name}{_labels(list(outside))}; "
            "measure its calls with perfcal calibrate --shapes",
        )


def of_speeds(sides: Sequence[Side]) -> Iterator[Message]:
    """The models from which the machine's speed was to be taken out, and cannot be."""
    unknown = {
        side: count
        for side in _unpooled(sides)
        if side.same_speed and (count := sum(each.entry.speed is None for each in side.series))
    }
    if unknown:
        yield Message(
            "the machine's speed",
            f"none is saved for {counted(sum(unknown.values()), 'model')} in "
            f"{_labels(list(unknown))}, so ratios to those are as measured",
        )


def _unpooled(sides: Sequence[Side]) -> list[Side]:
    return [member for side in sides for member in side.members or [side]]


def _labels(sides: Sequence[Side]) -> str:
    if len(sides) > _MOST_LABELS:
        return f"{len(sides)} calibrations from {sides[0].label} to {sides[-1].label}"
    return " and ".join(side.label for side in sides)
