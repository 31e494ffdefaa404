"""Tables of calls: how often a program called each kernel at each shape, and how long that took.

This is the one reader of whatever `--shapes` names: a recording, a table that someone wrote, or a
log of MKL. A bad row is an error, since leaving it out would alter a total.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.record.libraries import stored_path
from perfcal.record.mkl_log import is_mkl_log, read_mkl_log
from perfcal.samples.cell_numbers import map_cells, numbers_of
from perfcal.samples.columns import BLAS_DIMS, Rows, Source, Table, described, rows_by_label
from perfcal.samples.csv_dialect import column_name
from perfcal.samples.table import FLAGS, METADATA, RESERVED, STRIDED
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet
from perfcal_runtime.devices.signatures import ARGUMENTS, argument_names
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models.model import builtin_flags, takes_batch
from perfcal_runtime.models.schema import BATCH, Entry, ModelFile
from perfcal_runtime.records import MAX_SIZE, escape_cell

#: What profilers and people call the count. The first two may stand beside the others.
_COUNT_COLUMNS = (
    *("count", "calls", "ncalls", "n_calls", "num_calls", "numcalls", "number_of_calls"),
    *("call_count", "callcount", "counts", "invocations", "occurrences"),
)
_TIME_COLUMNS = {"time_s": 1.0, "time_ms": 1e-3, "time_us": 1e-6, "time_ns": 1e-9}
#: The columns that are kept as they are where a table has them. Numbers come with their least.
_KEPT_NUMBERS = {"inc": 0, "ld": 0, "arithmetic_s": 0, "memory_s": 0}
_KEPT_TEXTS = ("library", "library_version")
#: The columns that say how a call was made, and not which call it was.
_CIRCUMSTANCES = frozenset(
    {*_COUNT_COLUMNS, *_TIME_COLUMNS, *_KEPT_NUMBERS, *_KEPT_TEXTS}
    | {"threads", "callers", "wall_s", "startup_s", "run"}
)
_SUMMARY_ROWS = ("total", "totals", "subtotal", "grand total")
#: A recording rounds `callers` to four digits, so its calls may outlast its run by a little.
_ROUNDING = 1.01


@dataclass(frozen=True)
class RecordedCalls:
    """The calls of a program.

    table: a row for each call, with `kernel`, the dimensions (floats) and the flags (text), which
        are NaN where a row has none; `count`; `time_s`, the mean of one call; and `threads`, the
        library's. The last two are NaN where they are unknown. A gemm may have a `batch`; a batch
        of any other built-in kernel is that many calls. The columns `inc`, `ld`, `library`,
        `library_version`, `arithmetic_s` and `memory_s` are there if the source has them. Calls
        with an `inc` above 1 have the `impl` `STRIDED`.
    wall_seconds: how long the run took, or None if that is unknown.
    blas_seconds: how much of that it spent in the calls, or None without times. Where threads or
        processes made calls side by side, this is less than the sum of the calls' times.
    callers: how many calls were made side by side, on average, or None if the table does not tell.
    startup_seconds: what the libraries took to start, which is in no call's time, or None.
    """

    table: pd.DataFrame
    wall_seconds: float | None = None
    blas_seconds: float | None = None
    callers: float | None = None
    startup_seconds: float | None = None

    def to_csv(self) -> str:
        """A table from which `read_calls` gives the same calls and times. `wall_s` ends it."""
        table = self.table.assign(callers=self.callers, startup_s=self.startup_seconds)
        table = table.dropna(axis=1, how="all")
        if "library" in table:
            table["library"] = table["library"].map(stored_path, na_action="ignore")
        for name in (name for name in table if table[name].dtype.kind == "O"):
            table[name] = table[name].map(escape_cell, na_action="ignore")
        table["wall_s"] = self.wall_seconds
        return str(table.to_csv(index=False, float_format="%.12g"))


def read_calls(
    source: Source, *, kernel: str | None = None, codelets: Mapping[str, Codelet] = {}
) -> RecordedCalls:
    """Read a program's calls, to be weighed by their counts and times.

    `kernel` stands in for a missing column. `codelets` describes kernels that are not built in.
    The rows of any other kernel are kept, with whatever cells they have.
    """
    return _CallReader(source, codelets).weighted(kernel)


def read_rows(
    source: Source, model: ModelFile, *, kernel: str | None, device: str | None
) -> pd.DataFrame:
    """Read calls that are predicted one by one, into a table like that of `RecordedCalls`.

    A recording is read as `read_calls` reads it. Any other table keeps all its rows, since results
    are matched by position. Each must have a model, and gets the `device` that is to predict it.
    """
    reader = _CallReader(source, kernels_of(model.entries))
    if reader.is_recording:
        return reader.weighted(kernel).table
    return reader.one_by_one(model, kernel, device)


def kernels_of(entries: Sequence[Entry]) -> dict[str, Codelet]:
    """A description of each of the entries' kernels, with all their dimensions and flags."""
    found = {}
    for name in dict.fromkeys(entry.kernel for entry in entries):
        own = [entry for entry in entries if entry.kernel == name]
        flags: dict[str, Sequence[str]] = dict(builtin_flags(name))
        for flag, value in (each for entry in own for each in entry.variant.items()):
            if flag != IMPLEMENTATION_FLAG and value not in flags.get(flag, ()):
                flags[flag] = [*flags.get(flag, ()), value]
        dims = dict.fromkeys(dim for entry in own for dim in entry.dims)
        found[name] = described(name, list(dims), flags)
    return found


def _marked_strided(calls: pd.DataFrame) -> pd.DataFrame:
    if "inc" not in calls:
        return calls
    with_vectors = list(filter(_has_increments, calls["kernel"].unique()))
    strided = (pd.to_numeric(calls["inc"], errors="coerce") > 1) & calls["kernel"].isin(
        with_vectors
    )
    if not strided.any():
        return calls
    return calls.assign(
        **{IMPLEMENTATION_FLAG: np.where(strided, STRIDED, calls.get(IMPLEMENTATION_FLAG, None))}
    )


def _has_increments(name: str) -> bool:
    kernel = kernels.find(name)
    return (
        kernel is not None
        and kernel.family in ARGUMENTS
        and "incx" in argument_names(kernel.family, kernel.precision)
    )


class _CallReader:
    """Gives the columns of one table their meaning, and knows which of them it has used."""

    def __init__(self, source: Source, codelets: Mapping[str, Codelet]) -> None:
        self._codelets = codelets
        if not isinstance(source, pd.DataFrame) and is_mkl_log(Path(source)):
            source = read_mkl_log(Path(source))
        dims = {column_name(dim) for each in codelets.values() for dim in each.dims}
        # A kernel of the user's may have a dimension or flag that is called `ld` or `calls`.
        flags = {column_name(flag) for each in codelets.values() for flag in each.flags}
        self._own = (dims | flags) - {"count"}
        wanted = f"the dimensions ({', '.join(sorted(dims))})" if dims else "the dimensions"
        self._table = Table(source, (dims | _CIRCUMSTANCES).__contains__, f"kernel and {wanted}")
        self._used = {"kernel", *_CIRCUMSTANCES, *RESERVED, *FLAGS}

    @property
    def is_recording(self) -> bool:
        return "count" in self._table and "time_s" in self._table

    def weighted(self, kernel: str | None) -> RecordedCalls:
        table = self._table
        count, seconds = self._count(), self._seconds()
        parts, known = [], np.zeros(len(count), dtype=bool)
        for name, rows in table.kernels(kernel, self._codelets).items():
            codelet = self._codelets.get(name) or kernels.find(name)
            if codelet is None and name.casefold() in _SUMMARY_ROWS:
                table.reject(rows, f"{name!r} sums up other rows, which would then count twice")
            known[rows] = codelet is not None
            parts.append(self._calls(codelet, rows) if codelet else self._other_calls(name, rows))
            if codelet and (batch := self._unbatched(codelet, rows)) is not None:
                count[rows] *= batch
                seconds[rows] /= np.maximum(batch, 1)
        columns = {"count": count, "time_s": seconds, "threads": self._numbers("threads", least=1)}
        columns |= self._kept()
        callers, runs = self._numbers("callers", absent=1, least=1), self._runs()
        self._finish(np.flatnonzero(known), self._used)
        if not count.any():
            raise InputError(
                f"{table.cells.source} holds no call; it needs a row with a count above 0"
            )
        calls = _marked_strided(pd.concat(parts).sort_index().assign(**columns))
        calls = calls[count > 0].reset_index(drop=True)
        blas = float(np.nansum(count * seconds / callers)) or None
        mean_callers = None
        if self._has("callers"):
            mean_callers = np.nansum(count * seconds) / blas if blas else callers.mean()
            mean_callers = round(float(mean_callers), 6)
        startup = float(runs["startup_s"].sum()) if runs["startup_s"].notna().any() else None
        return RecordedCalls(calls, self._wall_seconds(runs, blas), blas, mean_callers, startup)

    def one_by_one(self, model: ModelFile, kernel: str | None, device: str | None) -> pd.DataFrame:
        table, names = self._table, list(self._codelets)
        if kernel is None and len(names) == 1 and "kernel" not in table:
            kernel = names[0]
        devices = table.labels("device", device, {entry.device for entry in model.entries})
        parts = [pd.DataFrame({"kernel": pd.Series(dtype=object)})]
        for name, rows in table.kernels(kernel, names).items():
            if name in self._codelets:
                parts.append(self._calls(self._codelets[name], rows))
                self._choose_devices(model, name, rows, devices)
                if (batch := self._unbatched(self._codelets[name], rows)) is not None:
                    table.reject(rows[batch > 1], f"{name} takes no batch without --total")
            elif failed := [each for each in model.failures if each.kernel == name]:
                table.reject(rows, f"{name} failed in the latest calibration: {failed[0].reason}")
            else:
                table.reject(rows, f"the model has no kernel {name!r}; it has {', '.join(names)}")
        kept = self._kept()
        self._finish(np.arange(len(devices)), self._used | METADATA)
        return _marked_strided(pd.concat(parts).sort_index().assign(**kept, device=devices))

    def _choose_devices(
        self, model: ModelFile, kernel: str, rows: Rows, devices: NDArray[Any]
    ) -> None:
        having = list(dict.fromkeys(e.device for e in model.entries if e.kernel == kernel))
        devices[rows[devices[rows] == ""]] = "cpu" if "cpu" in having else having[0]
        for device, at in rows_by_label(devices[rows]):
            if device not in having:
                cause = f"the model has {kernel} on {', '.join(having)}, not on {device!r}"
                self._table.reject(rows[at], cause)

    def _calls(self, kernel: Codelet, rows: Rows) -> pd.DataFrame:
        """The sizes and flags of some rows of one kernel."""
        table = self._table
        counts_eigenvalues = "range" in builtin_flags(kernel.name) and kernel.dims == ("n", "k")
        if counts_eigenvalues:
            kernel = described(kernel.name, ["n"], kernel.flags)
        if lack := table.lacking(kernel):
            raise InputError(f"{table.cells.header}: {lack}")
        dims = [dim for dim in kernel.dims if dim != BATCH or not takes_batch(kernel.name)]
        cells: dict[str, Any] = {dim: table.sizes(dim, rows, least=0) for dim in dims}
        if counts_eigenvalues:
            cells["k"] = self._eigenvalue_counts(rows, cells["n"])
        if takes_batch(kernel.name) and (column := table.batch_column()):
            cells[BATCH] = table.batch_sizes(column, rows)
            self._used.add(column)
        for flag, values in table.flags(kernel, rows).items():
            cells[flag] = np.where(values == "", np.nan, values)
        self._used.update(map(column_name, cells))
        return pd.DataFrame({"kernel": kernel.name, **cells}, index=rows)

    def _eigenvalue_counts(self, rows: Rows, orders: NDArray[np.float64]) -> NDArray[np.float64]:
        """The k of syevr and its like. Older recordings have none, which stands for all n."""
        counts = orders.copy()
        if "k" in self._table:
            stated = map_cells(self._table["k"].iloc[rows], bool).astype(bool)
            counts[stated] = self._table.sizes("k", rows[stated], least=0)
        return counts

    def _unbatched(self, kernel: Codelet, rows: Rows) -> NDArray[np.float64] | None:
        """The calls that each row stands for, of a built-in kernel that has no model of batches."""
        column = self._table.batch_column()
        is_batched = takes_batch(kernel.name) or BATCH in kernel.dims
        if column is None or is_batched or kernels.find(kernel.name) is None:
            return None
        self._used.add(column)
        return self._table.batch_sizes(column, rows)

    def _other_calls(self, kernel: str, rows: Rows) -> pd.DataFrame:
        """The cells of a kernel that nothing describes: numbers as floats, and the rest as text."""
        cells: dict[str, object] = {}
        for name in self._table.names:
            if not name or name in _CIRCUMSTANCES or (name in METADATA and name not in FLAGS):
                continue
            column = self._table[name].iloc[rows]
            texts = map_cells(column, lambda cell: cell or np.nan)
            numbers = numbers_of(column, self._table.mark)
            blank = pd.isna(texts)
            if not blank.all():
                numeric = name not in FLAGS and (blank | np.isfinite(numbers)).all()
                cells[name] = numbers if numeric or name in (*BLAS_DIMS, BATCH) else texts
        return pd.DataFrame({"kernel": kernel, **cells}, index=rows)

    def _has(self, name: str) -> bool:
        return name in self._table and name not in self._own

    def _numbers(self, name: str, *, absent: float = np.nan, least: int = 0) -> NDArray[np.float64]:
        """An optional column, with `absent` for each empty cell."""
        table = self._table
        if not self._has(name):
            return np.full(len(table.usable), float(absent))
        blank = map_cells(table[name], lambda cell: not cell).astype(bool)
        numbers = numbers_of(table[name], table.mark)
        good = blank | ((numbers >= least) & (numbers <= MAX_SIZE))
        table.reject(np.flatnonzero(~good), f"{name} is not a number from {least} to 2^53")
        return np.where(blank, absent, numbers)

    def _only(self, names: Collection[str], meaning: str) -> str:
        """The one of these columns that the table has, or else the first."""
        name, *others = [each for each in names if self._has(each)] or [next(iter(names))]
        if others:
            raise InputError(
                f"{self._table.cells.header}: {name} and {others[0]} both give {meaning}; "
                "keep one of them"
            )
        return name

    def _count(self) -> NDArray[np.float64]:
        preferred = next(filter(self._has, _COUNT_COLUMNS[:2]), None)
        name = preferred or self._only(_COUNT_COLUMNS, "the count")
        self._used -= set(_COUNT_COLUMNS) - {name}
        return self._numbers(name, absent=1)

    def _seconds(self) -> NDArray[np.float64]:
        name = self._only(_TIME_COLUMNS, "the time")
        return self._numbers(name) * _TIME_COLUMNS[name]

    def _kept(self) -> dict[str, NDArray[Any]]:
        kept = {n: self._numbers(n, least=low) for n, low in _KEPT_NUMBERS.items() if self._has(n)}
        for name in filter(self._has, _KEPT_TEXTS):
            # Spreadsheets may turn blanks into no-break spaces.
            kept[name] = map_cells(self._table[name], lambda c: c.replace("\xa0", " ") or np.nan)
        return kept

    def _runs(self) -> pd.DataFrame:
        """Joined tables are runs that follow each other. Each has its header, id or length."""
        cells = self._table.cells
        parts = np.searchsorted(cells.repeated_headers, cells.frame.index)
        runs = pd.DataFrame({"wall_s": self._numbers("wall_s"), "part": parts})
        if self._has("run"):
            runs["run"] = map_cells(self._table["run"], str)
        return runs.assign(startup_s=self._numbers("startup_s")).drop_duplicates(list(runs))

    def _wall_seconds(self, runs: pd.DataFrame, blas: float | None) -> float | None:
        if not (runs["wall_s"] > 0).all():
            return None
        cells, seconds = self._table.cells, float(runs["wall_s"].sum())
        if blas and blas > _ROUNDING * seconds:
            message = (
                f"{cells.source}: the calls take {blas:.3g} s, but the whole run only "
                f"{seconds:.3g} s. Tell joined runs apart by a column `run`, or say in a column "
                "`callers` how many calls were made side by side"
            )
            warnings.warn(message, ModelWarning, stacklevel=2)
        return seconds

    def _finish(self, rows: Rows, used: Collection[str]) -> None:
        """Refuse bad rows, and name the columns that say something of these rows to no effect."""
        table = self._table
        if faults := table.left_out():
            raise InputError(f"{'; '.join(map(str, faults[:3]))}. Correct or remove such rows")
        unused = [
            table.cells.titles[at]
            for at, name in enumerate(table.names)
            if name and name not in used and map_cells(table.cells.frame[at].iloc[rows], bool).any()
        ]
        if unused:
            message = (
                f"{table.cells.source}: no use is made of the column{'s' * (len(unused) > 1)} "
                f"{', '.join(unused[:8])}{' and more' * (len(unused) > 8)}. The number of calls "
                "belongs in `count`, and the time of one in `time_s`"
            )
            warnings.warn(message, ModelWarning, stacklevel=2)
