"""Finds a column that the fit ignores although it explains why repeats of one shape differ.

The logarithm of the time is taken as the sum of an effect of the shape and one of the column's
value. The column explains the spread if its effect removes much of it, and more than chance
would.
"""

from __future__ import annotations

import shlex
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import fdtrc

from perfcal.samples.csv_dialect import column_name
from perfcal.samples.table import METADATA, shape_medians
from perfcal.samples.time_column import is_timing
from perfcal.samples.tools import is_gpu, number_type
from perfcal_runtime import kernels
from perfcal_runtime.models.schema import BATCH, TYPE_FLAG, Diagnostic, Entry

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
