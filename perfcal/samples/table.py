"""The sample table, `samples.csv`: every timing behind a calibration, one to a row.

This module owns its columns, its file, the rows of each `Key`, and the reduction to one time for
each shape.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from perfcal_runtime.codelets import IMPLEMENTATION_FLAG
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.loading import MODEL_NAME, load_model
from perfcal_runtime.models.privacy import shareable_text
from perfcal_runtime.models.schema import Entry, Key
from perfcal_runtime.records import escape_cell, unescape_cell

SAMPLES = "samples.csv"
#: Columns that are flags wherever they appear.
FLAGS = ("transa", "transb", "trans", "side", "uplo", "diag", "beta", IMPLEMENTATION_FLAG)
#: The column that names a row's further flags, with blanks between them. Without it, those could
#: not be told from the remarks that a table keeps beside its timings.
FURTHER_FLAGS = "variant_by"
#: The column that names the dimensions and flags whose values were timed in pairs, likewise.
COMPARED_BY = "compared_by"
#: The column that is `yes` for the few shapes that a calibration timed far beyond its range.
FAR_OUT = "far_out"
#: The implementation of a level 1 or 2 kernel that serves increments other than 1. Libraries have
#: separate code for those, which may take many times as long.
STRIDED = "strided"
#: The columns that hold numbers, beside the dimensions.
NUMBERS = ("time_s", "raw_s", "single_s", "round", "at_s", "drift", "threads", "busy")
#: The table's own columns, which no dimension or flag of a kernel may be named after.
RESERVED = frozenset(
    {
        "kernel",
        "device",
        "worker",
        "cache",
        "gpu_timer",
        IMPLEMENTATION_FLAG,
        FURTHER_FLAGS,
        COMPARED_BY,
        FAR_OUT,
        *NUMBERS,
    }
)
#: Those, and what else other people's tables record beside the dimensions.
METADATA = RESERVED.union(
    {"time_ms", "time_us", "time_ns", "seed", "alpha", "calls", "flops", "gflops", "timestamp"},
    {"run", "rep", "repeat", "repeats", "trial", "iteration", "sample", "id", "index", "line"},
)
_PRIVATE_TITLE = re.compile(
    r"(?:command|cmd)[ _-]?(?:line)?|arg(?:v|s|uments)|(?:host|node|user)[ _-]?(?:name)?",
    re.IGNORECASE,
)
_HOME = re.compile(r"(?:/home|/Users)/(?:[^/\n]+(?=/)|\S+)|(?<!\S)~[A-Za-z_][\w.-]*(?=/)")
#: The folders of an absolute path. Their names may have blanks.
_FOLDER = re.compile(r"""(?<![^\s=:,;'"])~?/(?:[^/\n]+(?<!\s)/)+""")


def format_samples(samples: pd.DataFrame) -> str:
    """The rows as CSV text, whose remarks hold no folder, no host's name and no command line."""
    keys = {"kernel", "device", *FLAGS, *further_flags(samples)}
    stored = pd.DataFrame(
        {
            escape_cell(name): _stored(samples[name], str if name in keys else _shareable_cell)
            for name in samples
            if name in keys or not _is_private(name, samples[name])
        }
    )
    return str(stored.to_csv(index=False, lineterminator="\n"))


def _is_private(title: str, column: pd.Series) -> bool:
    # hyperfine's `user` is a time, and a dimension may have any name.
    is_named = _PRIVATE_TITLE.fullmatch(title)
    return bool(is_named and pd.to_numeric(column.dropna(), errors="coerce").isna().any())


def _shareable_cell(cell: str) -> str:
    return _FOLDER.sub("", _HOME.sub("~", shareable_text(cell)))


def _stored(column: pd.Series, convert: Callable[[str], str]) -> pd.Series:
    if pd.api.types.is_float_dtype(column):
        # Dimensions turn into floats beside the empty cells of kernels that lack them.
        present = column.dropna()
        whole = ((present % 1 == 0) & (present.abs() < 2**53)).all()
        return column.astype("Int64") if whole else column
    if pd.api.types.is_numeric_dtype(column):
        return column
    texts = (cell for cell in column.dropna().unique() if isinstance(cell, str))
    changed = {cell: new for cell in texts if (new := escape_cell(convert(cell))) != cell}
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


def further_flags(samples: pd.DataFrame) -> list[str]:
    """The columns that any row names as its further flags."""
    lists = samples[FURTHER_FLAGS].dropna().unique() if FURTHER_FLAGS in samples else ()
    return list(dict.fromkeys(flag for each in lists for flag in str(each).split()))


def rows_of(samples: pd.DataFrame, entries: Iterable[Entry]) -> NDArray[np.bool_]:
    """Which rows have the `Key` of one of the entries."""
    entries = list(entries)
    chosen = np.zeros(len(samples), dtype=bool)
    if samples.empty or not entries:
        return chosen
    further = further_flags(samples)
    named = {*FLAGS, FURTHER_FLAGS, *further}.union(*(entry.variant for entry in entries))
    flags = [flag for flag in named if flag in samples]
    groups = samples.groupby(["kernel", "device", *flags], sort=False, dropna=False, observed=True)
    for (kernel, device, *cells), rows in groups.indices.items():
        given = {f: str(v) for f, v in zip(flags, cells, strict=True) if not pd.isna(v) and v != ""}
        own = given.pop(FURTHER_FLAGS, "").split()
        given = {f: v for f, v in given.items() if f in own or f not in further}
        # One kernel's flag may be another's dimension.
        chosen[rows] = any(
            Key.of(entry)
            == Key.make(kernel, device, {f: v for f, v in given.items() if f not in entry.dims})
            for entry in entries
            if entry.kernel == kernel
        )
    return chosen


@dataclass(frozen=True)
class ShapeMedians:
    """Samples reduced to one time for each distinct shape. Shapes are in ascending order."""

    sizes: NDArray[np.float64]  # a row for each shape, a column for each dimension
    seconds: NDArray[np.float64]
    counts: NDArray[np.intp]
    shape_of: NDArray[np.intp]  # for each sample, the row of its shape


def shape_medians(columns: Sequence[ArrayLike], seconds: ArrayLike) -> ShapeMedians:
    """The median time of each shape, given the samples' sizes as a column for each dimension."""
    times = pd.Series(np.asarray(seconds, dtype=float))
    keys = [np.asarray(column, dtype=float) for column in columns]
    by_shape = times.groupby(keys or np.zeros(len(times)), sort=True)
    shape_of = by_shape.ngroup().to_numpy(np.intp)
    counts = np.bincount(shape_of)
    sizes = np.empty((len(counts), len(keys)))
    for axis, column in enumerate(keys):
        sizes[shape_of, axis] = column
    return ShapeMedians(sizes, by_shape.median().to_numpy(), counts, shape_of)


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


def growing_dims(shapes: NDArray[np.float64], seconds: NDArray[np.float64]) -> list[int]:
    """The columns of listed values that act as sizes, and so are no choices.

    The time rises with each step of a size, and over all of them at least as its power 0.75.
    """
    found = []
    for at, column in enumerate(shapes.T):
        logs = pd.Series(np.log(seconds)).groupby(np.log1p(column)).mean()
        if len(logs) > 1 and logs.is_monotonic_increasing:
            slope = (logs.iloc[-1] - logs.iloc[0]) / (logs.index[-1] - logs.index[0])
            found += [at] if slope >= 0.75 else []
    return found
