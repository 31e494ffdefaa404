"""Whether a fitted model can be trusted: its warnings, and the one rule for its verdict."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import fdtrc

from perfcal.fit.selection import ENOUGH_SHAPES
from perfcal.samples.csv_dialect import column_name
from perfcal.samples.table import METADATA, shape_medians
from perfcal.samples.time_column import is_timing
from perfcal.samples.tools import is_gpu, number_type
from perfcal.units import counted, format_fraction
from perfcal_runtime import kernels
from perfcal_runtime.devices.base import kind_name
from perfcal_runtime.devices.cpu.backend import CPU
from perfcal_runtime.models.formula import describe
from perfcal_runtime.models.schema import BATCH, NUMBER_TYPES, TYPE_FLAG, Diagnostic, Entry, Spread
from perfcal_runtime.records import Record

# Flop/s with room above the fastest dense hardware, matrix units included.
_CPU_THREAD_LIMIT = 5e12
_DOUBLE_LIMIT = 2e14
_SINGLE_LIMIT = 5e14
_TYPE_LIMITS = {"tf32": 2.5e15, "fp16": 5e15, "bf16": 5e15, "fp8": 1e16}
_QUICKEST_TYPE_LIMIT = max(_TYPE_LIMITS.values())
#: An error within this multiple of the noise floor is the machine's and not the formula's.
_NOISE_MULTIPLE = 1.5

#: The code of a warning that the library is slower than it need be. Its models are still right.
OLD_KERNELS = "old-kernels"
FAILED_SHAPES = "failed-shapes"
#: Nor do slow spells count against a model: what they did to it shows in its error.
_HARMLESS = (OLD_KERNELS, "drift")

Tone = Literal["good", "warn", "bad"]


def impossible_rate(
    kernel: str, device: str, rate: float, threads: int | None = None, dtype: str = ""
) -> str | None:
    """A warning if no hardware runs a BLAS kernel at `rate` flop/s, or else None."""
    limit = _DOUBLE_LIMIT if kernel.startswith(("d", "z")) else _SINGLE_LIMIT
    if dtype:  # a type that is unknown here may be as quick as any
        limit = _TYPE_LIMITS.get(dtype, limit if dtype.startswith("fp") else _QUICKEST_TYPE_LIMIT)
    on_cpu = kind_name(device) == CPU.name
    if on_cpu and threads:
        limit = min(limit, _CPU_THREAD_LIMIT * threads)
    if rate <= limit:
        return None
    typeless = kernel == "sgemm" and not dtype and not on_cpu
    if typeless and rate <= _QUICKEST_TYPE_LIMIT:
        return (
            f"the times imply {rate / 1e12:.0f} TFlop/s, which is too high for fp32: give the "
            f"number type in a column {TYPE_FLAG} ({', '.join(NUMBER_TYPES)}); if it is fp32, "
            "only the launch was timed, so synchronise before reading the clock"
        )
    return (
        f"the times imply {rate / 1e12:.0f} TFlop/s, which no hardware reaches: only the launch "
        "seems to have been timed; synchronise before reading the clock, and check the time unit"
    )


def diagnose(entry: Entry, *, borrowed: bool) -> Iterator[Diagnostic]:
    """Warnings for an entry. `borrowed` tells that other variants' samples helped to fit it."""
    threads, dtype = entry.conditions.threads, entry.variant.get(TYPE_FLAG, "")
    if warning := impossible_rate(
        entry.kernel, entry.device, entry.peak_flops or 0, threads, dtype
    ):
        yield Diagnostic("impossible-rate", warning)
    is_only_shape = entry.shapes == len(entry.exact) == 1  # its own samples tell all about it
    if set(entry.dims) - set(entry.choices) and entry.shapes < ENOUGH_SHAPES and not is_only_shape:
        count = counted(entry.shapes, "distinct shape")
        model = "follows the other variants" if borrowed else "is a simpler one"
        yield Diagnostic(
            "few-shapes",
            f"only {count}, so the model {model}; time {ENOUGH_SHAPES} or more for a full fit",
        )
    grade = _grade(entry.error, floor_of(entry))
    if grade is NOISY and (floor := floor_of(entry)):
        yield Diagnostic(
            NOISY.word,
            f"noisy: even a perfect model would miss these timings by {_past_fair(floor)}; "
            "measure for longer, or on a quieter machine",
        )
    elif grade is POOR and entry.error:
        yield Diagnostic(
            POOR.word,
            f"the model misses unseen shapes by {_past_fair(entry.error)}; time more "
            "shapes, and check that nothing but the dimensions changes between samples",
        )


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


def verdict_of(entry: Entry) -> Verdict:
    """The entry's grade, unless it is a passing one and the entry has a warning."""
    grade = _grade(entry.error, floor_of(entry))
    if "unused-column" in entry.warning_codes:  # it explains both the noise and the error
        return FLAGGED
    is_doubted = len(entry.warnings) > sum(code in _HARMLESS for code in entry.warning_codes)
    return FLAGGED if grade in (GOOD, FAIR) and is_doubted else grade


def floor_of(entry: Entry) -> Spread | None:
    """The noise floor. Older files have only the noise, which is about twice that."""
    if entry.noise_floor or not entry.noise:
        return entry.noise_floor
    return Spread(median=entry.noise.median / 2, p95=entry.noise.p95 / 2)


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


# What calibrating and fitting report of each entry.


class Summary(Record, frozen=True, kw_only=True):
    """How good one model is. Errors and noise are fractions, and None where unknown."""

    kernel: str
    device: str
    variant: dict[str, str]
    median_error: float | None  # on shapes held out of the fit
    p95_error: float | None
    noise: float | None  # the median, between odd and even rounds
    p95_noise: float | None
    noise_floor: float | None = None  # the median error that a perfect model would score
    p95_noise_floor: float | None = None
    gflops: float | None  # the best rate among the sampled shapes
    samples: int
    shapes: int
    formula: str  # in seconds
    warnings: tuple[str, ...]
    warning_codes: tuple[str, ...] = ()


def summarise(entries: Iterable[Entry]) -> list[Summary]:
    """A summary of each entry, in order."""
    return [
        Summary(
            kernel=entry.kernel,
            device=entry.device,
            variant=entry.variant,
            median_error=entry.error.median if entry.error else None,
            p95_error=entry.error.p95 if entry.error else None,
            noise=entry.noise.median if entry.noise else None,
            p95_noise=entry.noise.p95 if entry.noise else None,
            noise_floor=floor.median if (floor := floor_of(entry)) else None,
            p95_noise_floor=floor.p95 if floor else None,
            gflops=entry.peak_flops / 1e9 if entry.peak_flops else None,
            samples=entry.samples,
            shapes=entry.shapes,
            formula=describe(entry),
            warnings=entry.warnings,
            warning_codes=entry.warning_codes,
        )
        for entry in entries
    ]


# Finds a column that the fit ignores although it explains why repeats of one shape differ.
#
# The logarithm of the time is taken as the sum of an effect of the shape and one of the column's
# value. The column explains the spread if its effect removes much of it, and more than chance
# would.

UNUSED_COLUMN = "unused-column"

_LEAST_SPREAD = 0.08  # the standard deviation of the logarithm, among the repeats of a shape
_LEAST_SHARE = 0.3  # of that variance
_CHANCE = 1e-3
_NEAR_TIE = 0.05  # within which the column with fewer values is the better explanation
_MOST_ROWS = 20_000
_SWEEPS = 12
_FEW_VARIANTS = 12

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]


class _Effect(NamedTuple):
    title: str
    share: float  # of the variance between repeats that it explains
    chance: float  # of so large a share, if the column meant nothing
    logs: pd.Series  # what each of its values adds to the logarithm of the time
    masked: bool  # whether the values have `*` for each number, so that no option can name them


def explain_spread(
    rows: pd.DataFrame, entry: Entry, settings: Collection[str], titles: Collection[str]
) -> Diagnostic | None:
    """A warning that names such a column among an entry's samples, with the options to paste.

    `settings` are the columns that the tool says it varied. They need no statistical proof.
    `titles` are the columns of the user's tables, some of which the samples keep as `table_NAME`.
    """
    medians = shape_medians([rows[dim] for dim in entry.dims], rows["time_s"])
    repeated = np.flatnonzero(medians.counts[medians.shape_of] > 1)
    # Whole shapes, from all over the range.
    stride = len(repeated) // _MOST_ROWS + 1
    shapes = np.unique(medians.shape_of[repeated])[::stride]
    chosen = repeated[np.isin(medians.shape_of[repeated], shapes)][: 2 * _MOST_ROWS]
    if not len(chosen):
        return None
    rows = rows.iloc[chosen]
    shape_of = pd.factorize(medians.shape_of[chosen])[0]
    logs = np.log(rows["time_s"].to_numpy(dtype=float))
    within = logs - _means(logs, shape_of)[shape_of]
    if within @ within / (len(logs) - shape_of.max() - 1) < _LEAST_SPREAD**2:
        return None
    used = {*entry.dims, *entry.variant, *METADATA}
    unused = [title for title in rows if not used & {title, column_name(title)}]
    candidates = [
        title for title in unused if title in settings or not is_timing(column_name(title))
    ]
    effects = [_effect(title, rows[title], within, shape_of) for title in candidates]
    proven = [each for each in effects if each.share > _LEAST_SHARE and each.chance < _CHANCE]
    found = proven or [each for each in effects if each.title in settings and len(each.logs) > 1]
    if not found:
        return None
    most = max(each.share for each in found)
    tied = (each for each in found if each.share >= most - _NEAR_TIE)
    best = min(tied, key=lambda each: (len(each.logs), each.masked))
    if best.title not in titles:
        best = best._replace(title=best.title.removeprefix("table_"))
    return Diagnostic(UNUSED_COLUMN, _advice(best, entry))


def _means(values: Floats, groups: Codes) -> Floats:
    return np.asarray(np.bincount(groups, values) / np.bincount(groups))


def _effect(title: str, column: pd.Series, within: Floats, shape_of: Codes) -> _Effect:
    """Fit the two effects by alternating means, and test the column's with an F-test."""
    texts = column.astype(object).fillna("").astype(str)
    repeats = len(within) - shape_of.max() - 1
    # A label such as `./quick 64` has a value for each row, until its sizes are taken out.
    masked = texts.nunique() > repeats and texts.str.contains(r"[^\d.e+-]").all()
    value_of, values = pd.factorize(
        texts.str.replace(r"\b\d+\b", "*", regex=True) if masked else texts
    )
    logs = np.zeros(len(values))
    residuals = within
    for _ in range(_SWEEPS):
        step = _means(residuals, value_of)
        logs += step
        residuals = residuals - step[value_of]
        residuals = residuals - _means(residuals, shape_of)[shape_of]
    spent = len(values) - 1
    before, after = float(within @ within), max(float(residuals @ residuals), 1e-30)
    if not 0 < spent < repeats:
        return _Effect(title, 0.0, 1.0, pd.Series(logs, index=values), masked)
    unexplained = after / (repeats - spent)
    chance = fdtrc(spent, repeats - spent, max(before - after, 0) / spent / unexplained)
    share = 1 - unexplained / (before / repeats)
    return _Effect(title, float(share), float(chance), pd.Series(logs, index=values), masked)


def _advice(effect: _Effect, entry: Entry) -> str:
    title, count = effect.title, len(effect.logs)
    quickest = str(effect.logs.idxmin())
    by = f"--by {shlex.quote(title)} for a variant of each value"
    where = f"--where {shlex.quote(f'{title}={quickest}')} to keep one"
    best = "--best for the quickest row of each shape"
    options = [by, where, best] if count <= _FEW_VARIANTS else [best, by, where]
    if effect.masked:
        options = [f"the rows like {quickest!r} a table of their own", best]
    elif all(map(is_gpu, effect.logs.index)):
        options.insert(0, f"--columns {shlex.quote(f'device={title}')} if it is the device")
    elif all(map(number_type, effect.logs.index)):
        options.insert(0, f"--columns {shlex.quote(f'{TYPE_FLAG}={title}')} if it is the type")
    elif meaning := _meaning(effect, entry):
        options.insert(0, meaning)
    fold = np.exp(effect.logs.max() - effect.logs.min())
    return (
        f"rows of one shape are not repeats: they differ in the column {title}, whose "
        f"{count} values change the time up to {fold:.1f}-fold; "
        f"give {', '.join(options[:-1])}, or {options[-1]}"
    )


def _meaning(effect: _Effect, entry: Entry) -> str | None:
    """The option for a column of whole numbers that may be a size or a batch."""
    sizes = pd.to_numeric(effect.logs.index, errors="coerce").to_numpy(dtype=float)
    if not ((sizes >= 1) & (sizes % 1 == 0)).all() or len(set(sizes)) < 2:
        return None
    if kernels.find(entry.kernel) is None:
        return f"--dims {shlex.quote(','.join([*entry.dims, effect.title]))} if it is a size"
    grows_in_step = 0.5 < np.polyfit(np.log(sizes), effect.logs.to_numpy(), 1)[0] < 1.2
    if kernels.family_of(entry.kernel) == "gemm" and BATCH not in entry.dims and grows_in_step:
        return f"--columns {shlex.quote(f'{BATCH}={effect.title}')} if it is the number of products"
    return None
