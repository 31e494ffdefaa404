"""`compare`: calibrations, device classes or values against the first, or as a series."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from perfcal.comparison import coverage, workload
from perfcal.comparison.ratios import assess, pooled
from perfcal.comparison.results import TOTAL, Change, Comparison
from perfcal.comparison.sides import (
    Pair,
    Side,
    Source,
    calibration_sides,
    class_sides,
    differences,
    match,
    order_warning,
    read_history,
    value_sides,
)
from perfcal.comparison.trend import follow, followed_pairs
from perfcal.fit.warning_kinds import FAILED_SHAPES
from perfcal.messages import Message
from perfcal.prediction.calls import failed_in
from perfcal.prediction.mix import CallMix, read_mix, recorded_class
from perfcal.report.page import require_page
from perfcal.report.summary import group_warnings
from perfcal.samples.columns import Source as TableSource
from perfcal.samples.series import Series, name_of
from perfcal.significance import DEFAULT_TOLERANCE, Limit
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.schema import diagnostics_of

#: The fewest calibrations whose median outvotes one disturbed run.
_HISTORY_BASELINE = 3


def compare(
    old: Source | None = None,
    *new: Source,
    devices: Sequence[str] = (),
    values: Mapping[str, str | Sequence[str | int]] | str | None = None,
    fail_above: float | str | None = None,
    out: str | os.PathLike[str] | None = None,
    figures: Sequence[str] = (),
    shapes: TableSource | None = None,
    baseline: int | None = None,
    trend: bool = False,
    strict: bool = False,
    history: str | os.PathLike[str] | None = None,
    same_speed: bool = False,
) -> Comparison:
    """The time ratio of each kernel, new over old, with its interval and changed regions.

    old, new: calibration folders, model files or loaded models. Each new one is compared with
        `old`. With none, the device classes of `old` are compared with the first of them, or
        with the one that `shapes` was recorded on.
    devices: the classes to compare within one calibration. With several calibrations, one class
        for all or one for each.
    values: the values of one choice to compare within one calibration, the old one first, as in
        `{"build": ["old", "new"]}` or `"build=old,new"`.
    fail_above: the limit of the result's `gate`, such as `"10%"` or 0.1. Times that certainly
        differ by less are the `same`.
    out: also write the page `out/index.html`.
    figures: also write each of its figures to `out/figures` in these formats (png, svg, pdf).
    shapes: a table of calls to weigh the ratios by. The first change is then their `total`.
    baseline: how many calibrations are pooled as the old side: 1, or 3 with `history`.
    trend: take the calibrations as a series, and give each step or gradual change in it.
    strict: make the result's `gate` also stop what it cannot show to be within its limit.
    history: in place of `old` and `new`, a folder of calibrations, which are taken by date. The
        newest is compared with the `baseline` before it.
    same_speed: take the change in the machine's own speed out of the ratios.
    """
    if out is not None:
        from perfcal.report.rendering import check_formats

        figures = check_formats(figures)
        require_page(out)
    elif figures:
        raise InputError("--figures needs a folder to write to; add --out DIR")
    devices = [devices] if isinstance(devices, str) else devices
    tolerance = float(Limit(DEFAULT_TOLERANCE if fail_above is None else fail_above))
    if trend and baseline not in (None, 1):
        raise InputError("--trend has no old side to pool; give either it or --baseline")
    if (old is None) == (history is None):
        raise InputError("give either the calibrations to compare, or their folder with --history")
    if values is not None and (new or history is not None or shapes is not None or devices[1:]):
        raise InputError(
            "--values compares within one calibration, on one device class or all; "
            "give one calibration, and neither --history nor --shapes"
        )
    unread: list[Path] = []
    if old is not None:
        models, baseline = _given([old, *new], baseline, trend)
    elif history is not None:
        models, unread = read_history(Path(history))
        unread = [
            p for p in unread if not (out and Path(out).resolve().is_relative_to(p.resolve()))
        ]
        models, baseline = (models, 1) if trend else _latest(models, baseline)
        if len(devices) > 1:
            raise InputError("--history follows one device class or all; give --devices one name")

    entries = [entry for model in models for entry in model.file.entries]
    mix = None if shapes is None else read_mix(shapes, entries)
    of_classes = history is None and len(models) == 1
    if values is not None:
        sides = value_sides(calibration_sides(models, devices)[0], *_choice(values))
    elif of_classes:
        sides = class_sides(models[0], devices, recorded_class(models[0], mix) if mix else None)
    else:
        sides = calibration_sides(models, devices)
    sides = [dataclasses.replace(side, same_speed=same_speed) for side in sides]
    if disorder := order_warning(sides):
        warnings.warn(disorder, ModelWarning, stacklevel=2)
    if baseline and baseline > 1:
        sides = [pooled(sides[:baseline]), *sides[baseline:]]
    if trend and len(sides) > 1:
        comparison, pairs = _as_series(sides, mix), list[Pair]()
    else:
        comparison, pairs = _against_first(sides, mix, tolerance)
    comparison = replace(
        comparison,
        sides=tuple(side.label for side in sides),
        labels=tuple(side.model.file.label for side in sides),
        differences=tuple(differences(sides)),
        omissions=(*coverage.unread_folders(unread), *comparison.omissions),
        weighed=mix is not None,
        caveats=(*([Message("Warning", f"{disorder}.")] if disorder else []), *comparison.caveats),
        strict=strict,
        tolerance=tolerance,
        same_speed=same_speed,
        of_classes=of_classes,
    )
    if out is not None:
        from perfcal.comparison.page import write_comparison_page

        write_comparison_page(comparison, sides, pairs, Path(out), figures)
    return comparison


def _choice(given: Mapping[str, str | Sequence[str | int]] | str) -> tuple[str, list[str]]:
    """The name of a choice, and its values."""
    choices = [given.partition("=")[::2]] if isinstance(given, str) else list(given.items())
    name, listed = choices[0] if len(choices) == 1 else ("", "")
    values = [str(v).strip() for v in (listed.split(",") if isinstance(listed, str) else listed)]
    if not all([name, *values]) or not 1 < len(set(values)) == len(values):
        raise InputError(
            f"--values needs one choice with different values, as in build=old,new; got {given!r}"
        )
    return name.strip(), values


def _given(sources: Sequence[Source], baseline: int | None, trend: bool) -> tuple[list[Model], int]:
    """These calibrations, and how many of the first are the baseline."""
    if trend and len(sources) < 2:
        raise InputError("--trend needs a series of calibrations; give them in order, oldest first")
    if baseline not in (None, 1, *range(1, len(sources))):
        raise InputError(
            f"--baseline {baseline} must be at least 1 and leave a calibration to compare, "
            f"and {len(sources)} in all were given"
        )
    return [load_model(source) for source in sources], baseline or 1


def _latest(history: list[Model], baseline: int | None) -> tuple[list[Model], int]:
    """The newest calibration after those that are its baseline, and how many those are."""
    wanted = _HISTORY_BASELINE if baseline is None else baseline
    if wanted < 1:
        raise InputError(f"--baseline {baseline} must be at least 1")
    models = history[-wanted - 1 :]
    return models, len(models) - 1


def _against_first(
    sides: Sequence[Side], mix: CallMix | None, tolerance: float
) -> tuple[Comparison, list[Pair]]:
    old = sides[0]
    failures = tuple(dict.fromkeys(line for side in sides for line in _failures(side)))
    pairs, weighed, left_out, notes = [], [], [], []
    for side in sides[1:]:
        found = match(old, side)
        if mix is None:
            lines = coverage.of_models([old], side, found, [*old.failures, *side.failures])
            if not (found or old.failures or side.failures):
                raise _nothing_to_compare(old, side, list(map(str, lines)))
        else:
            totals = workload.weigh(old, side, mix, tolerance)
            if not totals and not failures:
                raise _nothing_to_weigh(f"both {old.label} and {side.label}", mix)
            lines, minor = coverage.of_calls([old], side, mix)
            weighed += totals
            notes += minor
        pairs += found
        left_out += [*coverage.of_speeds([old, side]), *lines]
    changes = assess(old.label, pairs, tolerance)
    if mix is not None and len({side.has_gpu for side in sides}) > 1:
        notes.append(Message("", "A GPU's times are with the operands already in its memory."))
    compared = {series for pair in pairs for series in (pair.old, pair.new)}
    comparison = Comparison(
        changes=tuple(changes if mix is None else _weighed_first(weighed, changes)),
        omissions=tuple(dict.fromkeys(left_out)),
        caveats=(*dict.fromkeys(notes), *_speed_remarks(sides), *_warnings(sides, compared)),
        failed=(*failures, *_failed_shapes(pairs)),
    )
    return comparison, pairs


def _nothing_to_compare(old: Side, new: Side, reasons: Sequence[str]) -> InputError:
    return InputError(
        f"{old.label} and {new.label} have nothing to compare: {'; '.join(reasons[:4])}"
        f"{'; and more' if len(reasons) > 4 else ''}. Measure the same kernels and sizes in both, "
        "or pair device classes of other names with --devices"
    )


def _nothing_to_weigh(where: str, mix: CallMix) -> InputError:
    kernels = list(dict.fromkeys(group.kernel for group in mix.groups))
    return InputError(
        f"no kernel of the table ({', '.join(kernels[:6])}) has a model on the same device class "
        f"in {where}; add them with `perfcal calibrate --shapes`, or pair classes with --devices"
    )


def _weighed_first(weighed: Sequence[Change], plain: Sequence[Change]) -> list[Change]:
    """The totals, the kernels that the workload calls, and then the others with no share."""

    def name(change: Change) -> tuple[object, ...]:
        return change.new, change.kernel, change.device, *sorted(change.variant.items())

    called = set(map(name, weighed))
    others = [replace(change, share=0.0) for change in plain if name(change) not in called]
    return [*sorted(weighed, key=lambda change: change.kernel != TOTAL), *others]


def _as_series(sides: Sequence[Side], mix: CallMix | None) -> Comparison:
    last = sides[-1]
    timelines, steps = follow(sides, mix)
    failures = tuple(_failures(last))
    if mix is not None and not failures and not any(each.kernel == TOTAL for each in timelines):
        raise _nothing_to_weigh(f"{last.label} and an earlier calibration", mix)
    if not timelines and not failures:
        raise InputError(
            "no kernel is in two of the calibrations at the same sizes; measure the same in each"
        )
    earlier = [line for side in sides[:-1] for line in _failures(side)]
    if mix is None:
        pairs = followed_pairs(sides)
        left_out = coverage.of_models(sides[:-1], last, pairs, last.failures)
        notes: list[Message] = []
    else:
        left_out, notes = coverage.of_calls(sides[:-1], last, mix)
    return Comparison(
        changes=tuple(steps),
        omissions=(*coverage.of_speeds(sides), *left_out),
        caveats=(*earlier, *notes, *_speed_remarks(sides), *_warnings([last], last.series)),
        failed=failures,
        timelines=tuple(timelines),
    )


def _failures(side: Side) -> list[Message]:
    place = name_of(side.model) if side.label in side.devices else side.label
    return [failed_in(each, side.model.file, place) for each in side.failures]


def _failed_shapes(pairs: Iterable[Pair]) -> Iterator[Message]:
    """A kernel that has begun to fail at some shapes has no times there, and so no ratio."""
    for pair in pairs:
        for code, text in diagnostics_of(pair.new.entry):
            if code == FAILED_SHAPES.code and code not in pair.old.entry.warning_codes:
                yield Message(f"{pair.new.title} failed at some shapes in {pair.side.label}", text)


def _speed_remarks(sides: Sequence[Side]) -> Iterator[Message]:
    """Measured models describe the baseline speed if they saved it, and else the typical one."""
    measured = [
        (member.label, each.entry.speed is not None)
        for side in sides
        for member in side.members or [side]
        for each in member.series
        if each.entry.source == "measured" and not member.has_gpu
    ]
    if len({is_saved for _, is_saved in measured}) > 1:
        typical = next(label for label, is_saved in reversed(measured) if not is_saved)
        yield Message(
            "",
            f"{typical} has models of the machine's typical speed, and others describe its "
            "baseline speed. On a busy machine that makes the others look quicker.",
        )


def _warnings(sides: Sequence[Side], compared: Iterable[Series]) -> Iterator[Message]:
    for side in sides:
        used = [each for each in side.series if each in compared]
        for each in group_warnings(used):
            place = "" if each.subject.endswith(f" on {side.label}") else f" in {side.label}"
            yield dataclasses.replace(each, subject=each.subject + place)
