"""The verdict on a calibration, the few lines at the top of a page, and tables of text.

The command line prints these too, so nothing here may import matplotlib.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from statistics import median

from perfcal.fit import diagnostics
from perfcal.fit.diagnostics import Tone, Verdict
from perfcal.fit.warning_kinds import (
    IMPOSSIBLE_RATE,
    PREEMPTED,
    SLOW_MACHINE,
    Rank,
    WarningKind,
    kind_of,
    warning_message,
)
from perfcal.messages import Message, by_kind
from perfcal.samples.series import Series, kernel_title
from perfcal.units import counted
from perfcal_runtime.models.region import SLACK, paired_dims, region_of
from perfcal_runtime.models.schema import Entry, FailedKernel, Span, diagnostics_of

_MOST_NAMED = 8
#: A sentence has room for this many names of models.
_FEW = 2


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str


@dataclass(frozen=True)
class PageSummary:
    tone: Tone
    headline: str
    findings: Sequence[Finding]
    folded: Sequence[Finding] = ()  # shown on a click


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


def _graded(verdict: Verdict) -> Callable[[Entry], bool]:
    return lambda entry: diagnostics.verdict_of(entry) == verdict


def _warned(kind: WarningKind) -> Callable[[Entry], bool]:
    return lambda entry: kind.code in entry.warning_codes


def _disturbed(entry: Entry) -> bool:
    return PREEMPTED.code in entry.warning_codes and diagnostics.verdict_of(entry).tone == "bad"


#: What can limit a model, and the next step. The gravest come first, and a verdict names only one.
_LIMITS = (
    (_disturbed, "other processes disturbed {}: measure on an idle machine"),
    (_graded(diagnostics.POOR), "the fit is poor for {}: time more shapes, or a narrower range"),
    (_graded(diagnostics.NOISY), "noise limits {}: measure on a quieter machine, or for longer"),
    (_graded(diagnostics.UNCHECKED), "{} had too few shapes to check: keep to the measured ones"),
    (_warned(SLOW_MACHINE), "the machine ran slowly: calibrate again when it is quiet"),
    (_graded(diagnostics.FLAGGED), "read the warning on {} first"),
    (_graded(diagnostics.FAIR), "{} can be well off at single shapes: time more shapes"),
)


def verdict_sentence(entries: Sequence[Entry], failures: Sequence[FailedKernel] = ()) -> str:
    """One sentence on how accurate these models are, and on what to do next."""
    if failures:
        names = _first_named(failures)
        return f"Calibration failed for {names}: fix the cause and calibrate again."
    if not entries:
        return "This calibration holds no models."
    if impossible := list(filter(_warned(IMPOSSIBLE_RATE), entries)):
        return (
            f"Do not use {_some_of(impossible, entries)}: no hardware is that fast, so check how "
            "the times were taken."
        )
    errors = [entry.error for entry in entries if entry.error]
    if not errors:
        return (
            "The error on unseen shapes is unknown: keep to the recorded shapes, or check the "
            "models with perfcal validate."
        )
    typical, tail = median(e.median for e in errors), median(e.p95 for e in errors)
    accuracy = f"Typical error on unseen shapes is {typical:.1%}"
    is_usable = typical <= diagnostics.FAIR_ERROR.median and tail <= diagnostics.FAIR_ERROR.p95
    scope = _scope(entries)
    for applies, limit in _LIMITS:
        if limited := list(filter(applies, entries)):
            use = ", close enough to place tasks, but" if is_usable else ", and"
            return f"{accuracy}{use} {limit.format(_some_of(limited, entries))}.{scope}"
    if scope:
        return f"{accuracy}.{scope}"
    return f"{accuracy}, and every model is good: use them as they are."


def _scope(entries: Sequence[Entry]) -> str:
    """A further sentence on tables whose sizes do not vary apart. A calibration's were chosen."""
    by_shapes: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.source != "measured" and (kind := _kind_of_shapes(entry)):
            by_shapes.setdefault(kind, []).append(entry)
    if not by_shapes:
        return ""
    (kind, alike), *others = by_shapes.items()
    more = sum(len(each) for _, each in others)
    likewise = f", and likewise for {counted(more, 'more model')}" if more else ""
    return (
        f" For {_some_of(alike, entries)} that holds only where {kind}{likewise}: "
        "time other shapes before you rely on them."
    )


def _kind_of_shapes(entry: Entry) -> str:
    """Such as `m = n = k` or `m = n, k = 256`. It is empty if all sizes vary on their own."""
    dims = paired_dims(entry)
    fixed = {dim: low for dim in dims if (low := entry.range[dim][0]) == entry.range[dim][1]}
    tied: dict[str, list[str]] = {}
    placed = set(fixed)
    for span in region_of(entry).pairs:
        first, second = (factor.dims[0] for factor in span.factors)
        is_tied = span.factors[1].power < 0 and span.high < SLACK * span.low
        if is_tied and not placed & {first, second}:
            tied.setdefault(first, []).append(_equals(span, second))
            placed.add(second)
    chains = [first + "".join(rest) for first, rest in tied.items()]
    return ", ".join([*chains, *(f"{dim} = {size}" for dim, size in fixed.items())])


def _equals(ratio: Span, dim: str) -> str:
    """The right side of `m = 4*n`, or of `m ~ n` where the ratio varies a little."""
    middle = math.sqrt(ratio.low * ratio.high)
    is_exact = ratio.low == ratio.high
    is_one = middle == 1 if is_exact else math.isclose(middle, 1, rel_tol=0.1)
    return f" {'=' if is_exact else '~'} {'' if is_one else f'{middle:.3g}*'}{dim}"


def _some_of(some: Sequence[Entry], everything: Sequence[Entry]) -> str:
    if len(some) == len(everything) > 1:
        return "every model"
    if len(some) > _FEW:
        return f"{len(some)} of {len(everything)} models"
    return _first_named(some)


def _first_named(some: Sequence[Entry | FailedKernel]) -> str:
    names = [f"{kernel_title(each.kernel, each.variant)} on {each.device}" for each in some]
    if len(names) > _FEW:
        return f"{names[0]} and {len(names) - 1} others"
    return " and ".join(names)


def group_warnings(
    series: Sequence[Series], ranks: Collection[Rank] = tuple(Rank)
) -> list[Message]:
    """A message for each kind of warning of these ranks, which names the models that have it."""
    warned: dict[Message, list[Series]] = {}
    for rank, each in itertools.product(ranks, series):
        for warning in diagnostics_of(each.entry):
            if kind_of(warning).rank == rank:
                name = f"{each.title} on {each.entry.device}"
                warned.setdefault(warning_message(name, warning, each.entry), []).append(each)
    grouped = []
    for lead, *others in by_kind(warned):
        having = {each for message in (lead, *others) for each in warned[message]}
        subject = name_models([each for each in series if each in having], series)
        is_same = all(each.text == lead.text for each in others)
        text = lead.text if is_same else f"{lead.text} (figures for {lead.subject})"
        grouped.append(replace(lead, subject=subject, text=text))
    return grouped


def name_models(some: Sequence[Series], everything: Sequence[Series]) -> str:
    """Such as `dgemm NT, dpotrf L on cpu` or `Every model`."""
    if len(some) == len(everything) > 1:
        return "Every model"
    devices_of: dict[str, list[str]] = {}
    for device in sorted({each.entry.device for each in some}):
        titles = [each.title for each in some if each.entry.device == device]
        names = ", ".join(titles[:_MOST_NAMED])
        if len(titles) == sum(each.entry.device == device for each in everything) > 1:
            names = "all kernels"
        elif len(titles) > _MOST_NAMED:
            names += f" and {len(titles) - _MOST_NAMED} more"
        devices_of.setdefault(names, []).append(device)
    return "; ".join(f"{names} on {' and '.join(each)}" for names, each in devices_of.items())
