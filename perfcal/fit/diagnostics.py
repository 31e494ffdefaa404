"""Whether a fitted model can be trusted: its warnings, and the one rule for its verdict."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from perfcal.fit.selection import ENOUGH_SHAPES
from perfcal.fit.warning_kinds import (
    FEW_SHAPES,
    IMPOSSIBLE_RATE,
    MISSING_NUMBER_TYPE,
    NOISY_TIMINGS,
    POOR_FIT,
    UNUSED_COLUMN,
    kind_of,
)
from perfcal.units import counted, format_fraction
from perfcal_runtime.devices.base import kind_name
from perfcal_runtime.devices.cpu.backend import CPU
from perfcal_runtime.models.schema import TYPE_FLAG, Diagnostic, Entry, Spread, diagnostics_of

# Flop/s with room above the fastest dense hardware, matrix units included.
_CPU_THREAD_LIMIT = 5e12
_DOUBLE_LIMIT = 2e14
_SINGLE_LIMIT = 5e14
_TYPE_LIMITS = {"tf32": 2.5e15, "fp16": 5e15, "bf16": 5e15, "fp8": 1e16}
_QUICKEST_TYPE_LIMIT = max(_TYPE_LIMITS.values())
#: An error within this multiple of the noise floor is the machine's and not the formula's.
_NOISE_MULTIPLE = 1.5

Tone = Literal["good", "warn", "bad"]


def impossible_rate(
    kernel: str, device: str, rate: float, threads: int | None = None, dtype: str = ""
) -> Diagnostic | None:
    """A warning if no hardware runs a BLAS kernel at `rate` flop/s, or else None."""
    limit = _DOUBLE_LIMIT if kernel.startswith(("d", "z")) else _SINGLE_LIMIT
    if dtype:  # a type that is unknown here may be as quick as any
        limit = _TYPE_LIMITS.get(dtype, limit if dtype.startswith("fp") else _QUICKEST_TYPE_LIMIT)
    on_cpu = kind_name(device) == CPU.name
    if on_cpu and threads:
        limit = min(limit, _CPU_THREAD_LIMIT * threads)
    if rate <= limit:
        return None
    implied = f"the times imply {rate / 1e12:.0f} TFlop/s"
    typeless = kernel == "sgemm" and not dtype and not on_cpu
    if typeless and rate <= _QUICKEST_TYPE_LIMIT:
        return MISSING_NUMBER_TYPE.warning(f"{implied}, which is too high for fp32")
    return IMPOSSIBLE_RATE.warning(
        f"{implied}, which no hardware reaches: only the launch seems to have been timed"
    )


def diagnose(entry: Entry, *, borrowed: bool) -> Iterator[Diagnostic]:
    """Warnings for an entry. `borrowed` tells that other variants' samples helped to fit it."""
    threads, dtype = entry.conditions.threads, entry.variant.get(TYPE_FLAG, "")
    if warning := impossible_rate(
        entry.kernel, entry.device, entry.peak_flops or 0, threads, dtype
    ):
        yield warning
    is_only_shape = entry.shapes == len(entry.exact) == 1  # its own samples tell all about it
    if set(entry.dims) - set(entry.choices) and entry.shapes < ENOUGH_SHAPES and not is_only_shape:
        count = counted(entry.shapes, "distinct shape")
        model = "follows the other variants" if borrowed else "is a simpler one"
        yield FEW_SHAPES.warning(
            f"only {count}, so the model {model}; time {ENOUGH_SHAPES} or more for a full fit"
        )
    grade = _grade(entry.error, entry.noise_floor)
    if grade is NOISY and (floor := entry.noise_floor):
        yield NOISY_TIMINGS.warning(
            f"noisy: even a perfect model would miss these timings by {_past_fair(floor)}"
        )
    elif grade is POOR and entry.error:
        yield POOR_FIT.warning(f"the model misses unseen shapes by {_past_fair(entry.error)}")


def _past_fair(spread: Spread) -> str:
    """The median or, where only the tail is too large, the 95th percentile."""
    if spread.median > FAIR_ERROR.median / _NOISE_MULTIPLE:
        return format_fraction(spread.median)
    return f"{format_fraction(spread.p95)} at the 95th percentile"


GOOD_ERROR = Spread(median=0.05, p95=0.20)
FAIR_ERROR = Spread(median=0.10, p95=0.40)


@dataclass(frozen=True)
class Verdict:
    word: str
    tone: Tone
    advice: str


GOOD = Verdict("good", "good", "")
FAIR = Verdict(
    "fair",
    "good",
    "Close enough to place tasks, though single shapes can be well off. "
    "More shapes (a longer --budget) or a narrower range (--max-size) will tighten the fit.",
)
NOISY = Verdict(
    NOISY_TIMINGS.code,
    "bad",
    "Repeats of one shape disagree too much for any formula to do well. "
    "Stop other jobs, fix the clock frequency, and calibrate again with a longer --budget.",
)
POOR = Verdict(
    POOR_FIT.code,
    "bad",
    "The error is large, and noise does not explain it. See where it sits in the kernel's figures, "
    "then measure more shapes, or only the range that you use.",
)
UNCHECKED = Verdict(
    "unchecked",
    "warn",
    "No error is known, since there were too few shapes to hold some out of the fit. "
    "Rely on it only near the recorded shapes, or check it there with perfcal validate.",
)
FLAGGED = Verdict("see warning", "warn", "")


def verdict_of(entry: Entry) -> Verdict:
    """The entry's grade, unless it is a passing one and the entry has a warning."""
    grade = _grade(entry.error, entry.noise_floor)
    if UNUSED_COLUMN.code in entry.warning_codes:  # it explains both the noise and the error
        return FLAGGED
    is_doubted = not all(kind_of(each).is_harmless for each in diagnostics_of(entry))
    return FLAGGED if grade in (GOOD, FAIR) and is_doubted else grade


def _grade(error: Spread | None, noise: Spread | None) -> Verdict:
    """The one rule for how good a model is, from its cross-validated error and noise floor."""
    if noise is not None and noise.median > FAIR_ERROR.median:
        return NOISY
    if error is None:
        return UNCHECKED
    if _within(error, FAIR_ERROR):
        return GOOD if _within(error, GOOD_ERROR) else FAIR
    if noise is None:
        return POOR
    explained = Spread(
        median=max(FAIR_ERROR.median, _NOISE_MULTIPLE * noise.median),
        p95=max(FAIR_ERROR.p95, _NOISE_MULTIPLE * noise.p95),
    )
    return NOISY if _within(error, explained) or not _within(noise, FAIR_ERROR) else POOR


def _within(error: Spread, limit: Spread) -> bool:
    return error.median <= limit.median and error.p95 <= limit.p95
