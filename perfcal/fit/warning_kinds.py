"""The kinds of warning about a model, each with its code, its advice and its rank.

A stored warning is a code and a text, `finding; advice`. Where a kind's findings differ only in
figures, its warnings with the same advice share a line of output. Other warnings do so only if
their texts are the same, since a finding may name a worker, a library or an exception.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

from perfcal.messages import Message
from perfcal_runtime.models.schema import NUMBER_TYPES, TYPE_FLAG, Diagnostic, Entry

_BEFORE_ADVICE = "; "


class Rank(IntEnum):
    """The order in which warnings are shown. Short output leaves out the last ones."""

    FIRST = 0
    USUAL = 1
    RESTATES_GRADE = 2  # the verdict and the table of models say the same


@dataclass(frozen=True)
class WarningKind:
    code: str
    advice: str = ""  # empty if there is none, or if it depends on what was found
    rank: Rank = Rank.USUAL
    #: Set if findings differ only in figures. The entry that scores highest stands for the others.
    severity: Callable[[Entry], float] | None = None
    is_harmless: bool = False  # whether a model with this warning can still be called good

    def warning(self, finding: str) -> Diagnostic:
        return Diagnostic(self.code, _BEFORE_ADVICE.join(filter(None, [finding, self.advice])))


def _noise_floor(entry: Entry) -> float:
    return entry.noise_floor.median if entry.noise_floor else 0


# A slow library costs more than any error of a model, though its models are right.
OUTDATED_CORE_TYPE = WarningKind("old-kernels", rank=Rank.FIRST, is_harmless=True)
# No file keeps a kernel's own error, so the terminal must show it.
FAILED_SHAPES = WarningKind("failed-shapes", rank=Rank.FIRST)
IMPOSSIBLE_RATE = WarningKind(
    "impossible-rate",
    "synchronise before reading the clock, and check the time unit",
    severity=lambda entry: entry.peak_flops or 0,
)
MISSING_NUMBER_TYPE = replace(
    IMPOSSIBLE_RATE,
    advice=f"give the number type in a column {TYPE_FLAG} ({', '.join(NUMBER_TYPES)}); if it is "
    "fp32, only the launch was timed, so synchronise before reading the clock",
)
SHORT_RANGE = WarningKind(
    "short-range",
    "raise --budget",
    severity=lambda entry: -max((high for _, high in entry.range.values()), default=0),
)
NOT_COLD = WarningKind(
    "not-cold", "raise --budget, free some memory or, for a CPU, install a C compiler"
)
PREEMPTED = WarningKind(
    "preempted", "the models leave that time out, but an idle machine gives better ones"
)
SLOW_WORKER = WarningKind("slow-worker")
SLOW_MACHINE = WarningKind(
    "slow-machine",
    "calibrate again when it is quiet, or compare with --same-speed",
    severity=lambda entry: entry.speed.arithmetic_seconds if entry.speed else 0,
)
# What interference did to a model shows in its error.
INTERFERENCE = WarningKind(
    "drift",
    "the models give the time without it, and their intervals and totals allow for it",
    severity=lambda entry: entry.speed.mean_slowdown if entry.speed else 0,
    is_harmless=True,
)
STALE = WarningKind("stale")
UNUSED_COLUMN = WarningKind("unused-column", severity=_noise_floor)
FEW_SHAPES = WarningKind(
    "few-shapes", rank=Rank.RESTATES_GRADE, severity=lambda entry: -entry.shapes
)
NOISY_TIMINGS = WarningKind(
    "noisy", "measure for longer, or on a quieter machine", Rank.RESTATES_GRADE, _noise_floor
)
POOR_FIT = WarningKind(
    "poor",
    "time more shapes, and check that nothing but the dimensions changes between samples",
    Rank.RESTATES_GRADE,
    severity=lambda entry: entry.error.median if entry.error else 0,
)

# Why a kernel got no model. The code is that of a failure which is the machine's.
TOO_NOISY = WarningKind("unusable", "stop other work on the machine")
CONTRADICTED = WarningKind(TOO_NOISY.code, "measure on an idle machine")

_KINDS = {
    kind.code: kind
    for kind in (
        OUTDATED_CORE_TYPE,
        FAILED_SHAPES,
        IMPOSSIBLE_RATE,
        SHORT_RANGE,
        NOT_COLD,
        PREEMPTED,
        SLOW_WORKER,
        SLOW_MACHINE,
        INTERFERENCE,
        STALE,
        UNUSED_COLUMN,
        FEW_SHAPES,
        NOISY_TIMINGS,
        POOR_FIT,
    )
}


def kind_of(warning: Diagnostic) -> WarningKind:
    """A code that is not listed here has the usual rank, and counts against its model."""
    return _KINDS.get(warning.code) or WarningKind(warning.code)


def warning_message(subject: str, warning: Diagnostic, entry: Entry) -> Message:
    """One of the entry's warnings, as a line of output about `subject`."""
    if severity := kind_of(warning).severity:
        kind = warning.code, _advice_in(warning.text)
        return Message(subject, warning.text, kind, severity(entry))
    return Message(subject, warning.text)


def failure_message(subject: str, code: str, reason: str) -> Message:
    """Why a kernel got no model, as a line of output about `subject`."""
    advice = _advice_in(reason) if code == TOO_NOISY.code else ""
    return Message(subject, reason, (code, advice) if advice else None)


def _advice_in(text: str) -> str:
    return text.partition(_BEFORE_ADVICE)[2]
