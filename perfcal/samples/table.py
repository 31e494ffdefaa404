"""`samples.csv`: every timing behind a calibration, one to a row."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal_runtime.codelets import IMPLEMENTATION_FLAG
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.loading import MODEL_NAME, load_model
from perfcal_runtime.models.schema import Entry
from perfcal_runtime.records import escape_cell, unescape_cell

SAMPLES = "samples.csv"
#: Columns that are flags wherever they appear.
FLAGS = ("transa", "transb", "trans", "side", "uplo", "diag", "beta", IMPLEMENTATION_FLAG)

#: Columns that say how a sample was taken, and so are never dimensions.
METADATA = frozenset(
    {"kernel", "device", "time_s", "time_ms", "time_us", "time_ns", "raw_s", "at_s", "drift"}
    | {"round", "worker", "cache", "threads", "busy", "seed", "alpha", "calls"}
    | {"run", "rep", "repeat", "repeats", "trial", "iteration", "sample", "id", "index", "line"}
    | {"flops", "gflops", "timestamp"}
)


#: Columns of measured samples that hold numbers, beside the dimensions.
NUMBERS = ("time_s", "raw_s", "round", "at_s", "drift", "threads", "busy")


def format_samples(samples: pd.DataFrame) -> str:
    """The rows as CSV text."""
    stored = pd.DataFrame({escape_cell(name): _stored(samples[name]) for name in samples})
    return str(stored.to_csv(index=False, lineterminator="\n"))


def _stored(column: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(column):
        # Dimensions turn into floats beside the empty cells of kernels that lack them.
        present = column.dropna()
        whole = ((present % 1 == 0) & (present.abs() < 2**53)).all()
        return column.astype("Int64") if whole else column
    if pd.api.types.is_numeric_dtype(column):
        return column
    changed = {
        cell: escape_cell(cell) for cell in column.dropna().unique() if escape_cell(cell) != cell
    }
    return column.astype(object).map(lambda cell: changed.get(cell, cell)) if changed else column


def load_samples(path: Path, numbers: Collection[str]) -> pd.DataFrame:
    """The rows of a file that `format_samples` wrote. Columns outside `numbers` stay text."""
    advice = "restore it, or move it away to go on without the earlier samples"
    try:
        names = pd.read_csv(path, nrows=0).columns
        samples = pd.read_csv(
            path,
            dtype={name: str for name in names if name not in numbers},
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
            index_col=False,
        )
    except ValueError as error:
        raise InputError(f"{path} is damaged ({str(error).strip()}); {advice}") from error
    for name in ("kernel", "device", "time_s"):
        if name not in samples:
            raise InputError(f"{path}, line 1: there is no column {name!r}; {advice}")
    for name in samples:
        if name not in numbers:
            if any(cell.startswith("'") for cell in samples[name].dropna().unique()):
                samples[name] = samples[name].map(unescape_cell, na_action="ignore")
        elif len(samples) and not pd.api.types.is_numeric_dtype(samples[name]):
            raise InputError(f"{path}: column {name!r} holds text among its numbers; {advice}")
    return samples.rename(columns=unescape_cell)


def rows_of(samples: pd.DataFrame, entries: Iterable[Entry]) -> NDArray[np.bool_]:
    """Which rows have the kernel, variant and device of one of the entries."""
    entries = list(entries)
    if samples.empty or not entries:
        return np.zeros(len(samples), dtype=bool)
    flags = set(FLAGS).union(*(entry.variant for entry in entries))
    columns = ["kernel", "device", *(flag for flag in flags if flag in samples)]
    groups = samples.groupby(columns, sort=False, dropna=False, observed=True).indices
    chosen = np.zeros(len(samples), dtype=bool)
    for values, rows in groups.items():
        given = {c: "" if pd.isna(v) else str(v) for c, v in zip(columns, values, strict=True)}
        chosen[rows] = any(_describes(entry, given) for entry in entries)
    return chosen


def _describes(entry: Entry, given: dict[str, str]) -> bool:
    key = {"kernel": entry.kernel, "device": entry.device, **entry.variant}
    return all(key.get(name, "") == cell for name, cell in given.items() if name not in entry.dims)


def read_sample_file(path: Path, entries: Iterable[Entry]) -> pd.DataFrame:
    if not path.exists():
        return join_tables()
    return load_samples(path, {*NUMBERS, *(dim for entry in entries for dim in entry.dims)})


def join_tables(*tables: pd.DataFrame) -> pd.DataFrame:
    filled = [table for table in tables if len(table)]
    if not filled:
        return pd.DataFrame(columns=["kernel", "device", "time_s"])
    return pd.concat(filled, ignore_index=True)


def read_samples(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """The samples of a calibration folder, or an empty table. Flags and other columns are text."""
    model = Path(folder) / MODEL_NAME
    entries = load_model(model).file.entries if model.exists() else ()
    return read_sample_file(Path(folder) / SAMPLES, entries)
