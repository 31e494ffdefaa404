"""The samples of one variant, reduced to a time for each shape and to their noise."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from perfcal.fit.linear import spread
from perfcal.fit.points import Indices, KernelColumns, Points
from perfcal.samples.table import FAR_OUT, shape_medians
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.formula import Floats
from perfcal_runtime.models.schema import Conditions, Spread
from perfcal_runtime.records import MAX_SIZE

# Far beyond any clock on either side, and well within what the arithmetic can take.
_LEAST_SECONDS, _MOST_SECONDS = 1e-15, 1e12


@dataclass(frozen=True)
class VariantSamples:
    """Everything measured for one kernel, variant and device."""

    variant: dict[str, str]
    conditions: Conditions
    points: Points  # each shape's time: the median of its samples
    shape_of: Indices  # for each sample, its row in `points`
    singles: Floats  # one call of each sample as the clock gave it, drift included
    noise_floor: Spread | None
    far_out: VariantSamples | None = None  # the few shapes beyond a calibration's range


def timings_by_variant(
    rows: pd.DataFrame, layout: KernelColumns, device: str
) -> Iterator[VariantSamples]:
    """Split the samples of one kernel and device by their flags."""
    name, spelled = f"{layout.kernel} on {device}", {}
    for flag in layout.flags:
        codes, values = pd.factorize(rows[flag], use_na_sentinel=False)
        texts = np.array([layout.flag_text(flag, value) for value in values.tolist()], dtype=object)
        if any(texts):
            spelled[flag] = texts[codes]
    groups = rows.groupby(list(spelled.values()), sort=True) if spelled else [((), rows)]
    for values, group in groups:
        variant = {flag: value for flag, value in zip(spelled, values, strict=True) if value}
        timings = partial(_timings, layout=layout, variant=variant, name=name)
        is_far = group[FAR_OUT].eq("yes") if FAR_OUT in group else np.zeros(len(group), bool)
        if is_far.any() and not is_far.all():
            yield replace(timings(group[~is_far]), far_out=timings(group[is_far]))
        else:
            yield timings(group)


def _timings(
    rows: pd.DataFrame, layout: KernelColumns, variant: dict[str, str], name: str
) -> VariantSamples:
    seconds = _numbers(rows, "time_s", _LEAST_SECONDS, _MOST_SECONDS, name)
    columns = [_numbers(rows, dim, 0, MAX_SIZE, name) for dim in layout.dims]
    medians = shape_medians(columns, seconds)
    # Repeats remove a shape's noise but not the model's own error, so their worth levels off.
    weights = medians.counts / (medians.counts + 1)
    lender = np.zeros(len(weights), dtype=np.intp)
    return VariantSamples(
        variant=variant,
        conditions=_conditions(rows, name),
        points=Points(layout.dims, medians.sizes, medians.seconds, weights, lender),
        shape_of=medians.shape_of,
        singles=single_calls(rows),
        noise_floor=noise_floor(seconds, medians.shape_of),
    )


def single_calls(rows: pd.DataFrame) -> Floats:
    """For each sample, the uncorrected time of one call, or the nearest that the table has."""
    seconds = _optional(rows, "time_s")
    for column in ("raw_s", "single_s"):
        own = _optional(rows, column)
        seconds = np.where((own > _LEAST_SECONDS) & (own < _MOST_SECONDS), own, seconds)
    return seconds


def _optional(rows: pd.DataFrame, column: str) -> Floats:
    """A column as numbers, with NaN wherever there is none."""
    if column not in rows:
        return np.full(len(rows), np.nan)
    numbers = pd.to_numeric(rows[column], errors="coerce")
    return np.asarray(numbers.to_numpy(dtype=float, na_value=np.nan))


def _numbers(rows: pd.DataFrame, column: str, least: float, most: float, name: str) -> Floats:
    numbers = _optional(rows, column)
    wrong = ~((numbers >= least) & (numbers <= most))
    if wrong.any():
        raise InputError(
            f"{name}: {column} must be a number from {least:g} to {most:g}, not "
            f"{rows[column].iloc[int(wrong.argmax())]}; correct that sample or leave it out"
        )
    return numbers


def noise_floor(seconds: Floats, shape_of: Indices) -> Spread | None:
    """The error that a perfect model would score against the median of each shape's samples.

    The medians of two halves of a shape's samples differ by the errors of both, and each has only
    half of the samples. So that difference is scaled down to the error of the whole median.
    """
    logs, counts = pd.Series(np.log(seconds)), np.bincount(shape_of)
    odd = logs.groupby(shape_of).cumcount().to_numpy() % 2 == 1
    first, second = (logs[half].groupby(shape_of[half]).median() for half in (odd, ~odd))
    differences = (first - second).dropna()
    if differences.empty:
        return None
    repeats = counts[differences.index]
    halves = _median_variance(repeats // 2) + _median_variance(repeats - repeats // 2)
    of_one_sample = differences.to_numpy() / np.sqrt(halves)
    # A shape with a single sample is taken to be as noisy as the others.
    singles = np.resize(of_one_sample, np.count_nonzero(counts == 1))
    errors = np.concatenate([of_one_sample * np.sqrt(_median_variance(repeats)), singles])
    return spread(np.expm1(errors))


def _median_variance(counts: Indices) -> Floats:
    """The variance of the median of so many normal samples, over that of one, to within 2%."""
    approximation = np.pi / 2 / (counts + np.where(counts % 2, 0.5, 1.3))
    return np.asarray(np.where(counts <= 2, 1 / counts, approximation))


def _conditions(rows: pd.DataFrame, name: str) -> Conditions:
    cache = _shared(rows, "cache", name)
    threads, busy = (_shared(rows, column, name) for column in ("threads", "busy"))
    return Conditions(
        cache=cache if cache in ("cold", "warm") else None,
        threads=int(threads) if str(threads).isdecimal() else None,
        busy_workers=int(busy) if str(busy).isdecimal() else None,
    )


def _shared(rows: pd.DataFrame, column: str, name: str) -> Any:
    """The one value that a condition has in all of the rows, as text."""
    if column not in rows:
        return None
    cells = ("" if pd.isna(cell) else str(cell) for cell in rows[column].unique().tolist())
    values = list(dict.fromkeys(cell.strip().lower().removesuffix(".0") for cell in cells))
    if len(values) > 1:
        first, second = (value or "empty" for value in values[:2])
        raise InputError(
            f"{name}: the samples were taken under different conditions: {column} is {first} in "
            f"some and {second} in others; fit each set into a folder of its own"
        )
    return values[0]
