"""Whether a fitted model can be trusted: its warnings, and the one rule for its verdict."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from perfcal.fit.selection import ENOUGH_SHAPES
from perfcal.report.summary import Tone
from perfcal.units import format_fraction
from perfcal_runtime.models.schema import Entry, Spread

_NOISY = 0.10  # median noise
_POOR = 0.15  # median error
# Flop/s with room above the fastest dense hardware, matrix units included.
_CPU_THREAD_LIMIT = 5e12
_DOUBLE_LIMIT = 2e14
_SINGLE_LIMIT = 5e14
#: An error within this multiple of the noise is the machine's and not the formula's.
_NOISE_MULTIPLE = 1.5


def impossible_rate(
    kernel: str, device: str, rate: float, threads: int | None = None
) -> str | None:
    """A warning if no hardware runs a BLAS kernel at `rate` flop/s, or else None."""
    limit = _DOUBLE_LIMIT if kernel.startswith(("d", "z")) else _SINGLE_LIMIT
    if device.startswith("cpu") and threads:
        limit = min(limit, _CPU_THREAD_LIMIT * threads)
    if rate <= limit:
        return None
    return (
        f"the times imply {rate / 1e12:.0f} TFlop/s, which no hardware reaches: only the launch "
        "seems to have been timed; synchronise before reading the clock, and check the time unit"
    )


def doubts(entry: Entry, *, borrowed: bool) -> Iterator[str]:
    """Warnings for an entry. `borrowed` tells that other variants' samples helped to fit it."""
    threads = entry.conditions.threads
    if warning := impossible_rate(entry.kernel, entry.device, entry.peak_flops or 0, threads):
        yield warning
    if entry.dims and entry.shapes < ENOUGH_SHAPES:
        count = f"only {entry.shapes} distinct shape{'s' * (entry.shapes > 1)}"
        model = "follows the other variants" if borrowed else "is a simpler one"
        yield f"{count}, so the model {model}; time {ENOUGH_SHAPES} or more for a full fit"
    if entry.noise and entry.noise.median > _NOISY:
        noise = format_fraction(entry.noise.median)
        yield (
            f"noisy: repeated timings of one shape differ by {noise}; "
            "measure for longer, or on a quieter machine"
        )
    elif entry.error and entry.error.median > _POOR:
        yield (
            f"the model misses unseen shapes by {format_fraction(entry.error.median)}; time more "
            "shapes, and check that nothing but the dimensions changes between samples"
        )


_GOOD = Spread(median=0.05, p95=0.20)
_FAIR = Spread(median=0.10, p95=0.40)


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
    "noisy",
    "bad",
    "Repeats of one shape disagree too much for any formula to do well. "
    "Stop other jobs, fix the clock frequency, and calibrate again with a longer --budget.",
)
POOR = Verdict(
    "poor",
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


def judge(entry: Entry) -> Verdict:
    error, noise = entry.error, entry.noise
    if error is None:
        return UNCHECKED
    if _within(error, _FAIR):
        if entry.warnings:
            return FLAGGED
        return GOOD if _within(error, _GOOD) else FAIR
    if noise is None:
        return POOR
    explained = Spread(
        median=max(_FAIR.median, _NOISE_MULTIPLE * noise.median),
        p95=max(_FAIR.p95, _NOISE_MULTIPLE * noise.p95),
    )
    return NOISY if _within(error, explained) or not _within(noise, _FAIR) else POOR


def _within(error: Spread, limit: Spread) -> bool:
    return error.median <= limit.median and error.p95 <= limit.p95
