"""Fitting models to timings that were taken elsewhere."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec
import pandas as pd

from perfcal.calibration.links import link_ends, link_of, read_transfers
from perfcal.fit.diagnostics import NOISY, POOR
from perfcal.fit.entries import fit_entries
from perfcal.fit.summaries import Summary, summarise
from perfcal.fit.unused_columns import unused_column_warning
from perfcal.fit.warning_kinds import UNUSED_COLUMN
from perfcal.formats.folder import Folder, publish, require_compatible
from perfcal.messages import Remark
from perfcal.record.mkl_log import is_mkl_log, read_mkl_log
from perfcal.samples.columns import Source
from perfcal.samples.csv_dialect import Cells, cells_of_frame
from perfcal.samples.table import FLAGS, FURTHER_FLAGS, further_flags, rows_of
from perfcal.samples.timing_table import TableOptions, TimingTable, read_timings
from perfcal.samples.tools import is_gpu
from perfcal.units import format_seconds
from perfcal_runtime import kernels
from perfcal_runtime.codelets import Codelet
from perfcal_runtime.devices.cuda.kind import CUDA
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model
from perfcal_runtime.models.classic import file_of_entries
from perfcal_runtime.models.formula import parse_monomial
from perfcal_runtime.models.schema import (
    BATCH,
    TYPE_FLAG,
    Diagnostic,
    Entry,
    Key,
    Link,
    ModelFile,
    diagnostics_of,
    with_warnings,
)
from perfcal_runtime.publishing import require_writable

#: Two shapes may take equally long by chance, or by symmetry.
_MOST_EQUAL_TIMES = 2


@dataclass(frozen=True)
class Fitted:
    """The model, how good each new entry is, and the rows that could not be used."""

    model: Model
    summaries: list[Summary]
    left_out: list[Remark]
    link: Link | None = None  # of a table of transfers


def fit_tables(
    tables: Source | Sequence[Source],
    *,
    out: Folder | None = None,
    kernel: str | Codelet | None = None,
    device: str | None = None,
    dims: Sequence[str] = (),
    time: str | None = None,
    columns: Mapping[str, str] = MappingProxyType({}),
    where: Mapping[str, object] = MappingProxyType({}),
    by: Sequence[str] = (),
    best: bool = False,
    terms: Sequence[str] = (),
    header: Sequence[str] = (),
    link: str | Sequence[str] | None = None,
) -> Fitted:
    """Fit a model to each kernel, variant and device in some files or DataFrames.

    out: the calibration folder to add them to. Without it, nothing is written.
    kernel, device: stand in for missing columns. A codelet also brings its dimensions, flags,
        terms and flops.
    dims: the columns that are the dimensions of a kernel that is not built in.
    time: the time's column and unit, as in `"Runtime:ms"`: s, ms, us, ns, or a rate in mflops,
        gflops or tflops. `"total/calls:s"` divides by a column.
    columns: for each of our names, the column that holds it, as in `{"batch": "B"}`, or `""` if
        none does. `where` and `by` use the file's titles; `dims`, `terms` and `time` the new names.
    where: keep the rows that have this value, or one in this list, in each of these columns.
    by: columns that give a variant for each of their values.
    best: keep only the quickest row of each shape and variant.
    terms: the leading terms of the time, such as `["n*n/p", "p"]`.
    header: the names of the columns, for a file that has none, as in `["n", "time_us"]`.
    link: two memories, as in `"host,cuda0"`. The tables then hold transfers from the first to the
        second, with `bytes` and a time, and become that link.
    """
    sources = [tables] if isinstance(tables, (str, os.PathLike, pd.DataFrame)) else list(tables)
    if not sources:
        raise InputError("there is no table to fit; give a file or a DataFrame")
    if out is not None:
        require_writable(out)
        require_compatible(out, Fingerprint())
    leading = _leading_terms(terms, keep_case=isinstance(kernel, Codelet))
    options = TableOptions(
        kernel=kernel.name if isinstance(kernel, Codelet) else kernel,
        device=device,
        dims=_texts(dims),
        header=[name.strip() for names in _texts(header) for name in names.split(",")],
        time=time,
        columns=_pairs(columns, "columns"),
        where={title: _texts(value) for title, value in _pairs(where, "where").items()},
        by=_texts(by),
        term_dims=_dims_of(leading),
    )
    if link is not None:
        others = {"kernel": kernel, "device": device, "dims": dims, "by": by, "terms": terms}
        if given := [name for name, value in others.items() if value]:
            raise InputError(f"--link fits bytes and a time alone, so leave out --{given[0]}")
        return _fit_link(sources, options, link_ends(link, out), out, best=best)
    codelets = {kernel.name: kernel} if isinstance(kernel, Codelet) else {}
    read: list[TimingTable] = []
    for source in sources:
        devices = {name for each in read for name in each.samples["device"].unique()}
        timings = read_timings(_mkl_calls(source) or source, options, codelets, devices)
        codelets |= timings.kernels
        read.append(timings)
    samples = _joined(read, codelets)
    left_out = [remark for each in read for remark in each.left_out]
    doubts = {name: each.doubt for each in read if each.doubt for name in each.kernels}
    titles = {title for each in read for title in each.titles}
    del read, timings  # a million rows are worth holding only once
    if left_out:
        warnings.warn(_describe(left_out, len(samples)), ModelWarning, stacklevel=2)
    _require_unequal_times(samples, codelets)
    if best:
        samples = _quickest(samples, codelets)
    if leading:
        codelets = {
            name: replace(each, terms=lambda **_: leading) for name, each in codelets.items()
        }
    _require_equal_threads(samples, codelets)
    entries = []
    for name, rows in samples.groupby("kernel", sort=False):
        # A column that is a flag of one kernel may be a mere remark beside another.
        for entry in fit_entries(rows, codelets=codelets, flags=further_flags(rows)):
            entries.append(_with_table_warnings(entry, rows, doubts.get(name), titles))
    file = _with_gpus(file_of_entries(entries))
    model = Model(file) if out is None else publish(out, file, samples)
    _warn_of_pooled_entries(model, entries)
    return Fitted(model, summarise(entries), left_out)


def _fit_link(
    sources: Sequence[Source],
    options: TableOptions,
    ends: tuple[str, str],
    out: Folder | None,
    *,
    best: bool,
) -> Fitted:
    read = [read_transfers(source, options) for source in sources]
    samples = pd.concat([each.samples for each in read], ignore_index=True)
    left_out = [remark for each in read for remark in each.left_out]
    if left_out:
        warnings.warn(_describe(left_out, len(samples)), ModelWarning, stacklevel=3)
    for doubt in (each.doubt for each in read if each.doubt):
        warnings.warn(doubt, ModelWarning, stacklevel=3)
    link = link_of(*ends, _quickest(samples, read[0].kernels) if best else samples)
    file = msgspec.structs.replace(file_of_entries([]), links=(link,))
    return Fitted(Model(file) if out is None else publish(out, file, None), [], left_out, link)


def _mkl_calls(source: Source) -> Cells | None:
    """The calls of built-in kernels, if the source is a log of MKL. Others have no sizes there."""
    if isinstance(source, pd.DataFrame) or not is_mkl_log(Path(source)):
        return None
    calls = read_mkl_log(Path(source))
    if others := [name for name in calls["kernel"].unique() if not kernels.find(name)]:
        message = f"{source}: {', '.join(others)} left out, as only built-in kernels are read"
        warnings.warn(message, ModelWarning, stacklevel=3)
    return cells_of_frame(calls[~calls["kernel"].isin(others)].assign(device="cpu"), str(source))


def _pairs(mapping: Mapping[str, Any], keyword: str) -> Mapping[str, Any]:
    if not isinstance(mapping, Mapping):
        raise InputError(f"{keyword} must be a dictionary with names as keys, not {mapping!r:.60}")
    return mapping


def _texts(value: object) -> list[str]:
    """One value or several, as a list of texts."""
    if isinstance(value, Collection) and not isinstance(value, str):
        return [str(each) for each in value]
    return [str(value)]


def _leading_terms(terms: Sequence[str], keep_case: bool) -> list[str]:
    """The terms, one to an item. The dimensions that a table names are in lower case."""
    joined = ",".join(_texts(terms))
    # A comma also stands inside `min(m,n)`.
    items = re.split(r",(?![^()]*\))", joined if keep_case else joined.casefold())
    return [item.strip() for item in items if item.strip()]


def _dims_of(terms: Sequence[str]) -> list[str]:
    factors = [factor for term in terms for factor in parse_monomial(term)]
    return list(dict.fromkeys(dim for factor in factors for dim in factor.dims))


def _joined(tables: Sequence[TimingTable], codelets: Mapping[str, Codelet]) -> pd.DataFrame:
    samples = pd.concat([each.samples for each in tables], ignore_index=True)
    if BATCH in samples:
        gemms = [name for name, each in codelets.items() if each.family == "gemm"]
        batched = samples["kernel"][samples[BATCH].notna() & samples["kernel"].isin(gemms)]
        samples.loc[samples["kernel"].isin(batched.unique()) & samples[BATCH].isna(), BATCH] = 1
    if TYPE_FLAG in further_flags(samples):
        for name, kernel in codelets.items():
            rows = samples["kernel"] == name
            own = not kernel.family and TYPE_FLAG not in kernel.flags
            if own and samples.loc[rows, TYPE_FLAG].nunique(dropna=False) == 1:
                _keep_type_as_remark(samples, rows)
    return samples


def _keep_type_as_remark(samples: pd.DataFrame, rows: pd.Series) -> None:
    """A user's kernel that was timed in one number type has no variants of that kind."""
    samples.loc[rows, f"table_{TYPE_FLAG}"] = samples.loc[rows, TYPE_FLAG]
    samples.loc[rows, TYPE_FLAG] = None
    lists = samples.loc[rows, FURTHER_FLAGS].astype(object).fillna("")
    samples.loc[rows, FURTHER_FLAGS] = lists.map(
        lambda flags: " ".join(flag for flag in flags.split() if flag != TYPE_FLAG)
    )


def _variant_columns(rows: pd.DataFrame, kernel: Codelet) -> list[str]:
    """The columns that tell a kernel's entries apart."""
    key = {"device", *kernel.flags, *FLAGS, *further_flags(rows)}
    return [column for column in rows if column in key]


def _require_unequal_times(samples: pd.DataFrame, codelets: Mapping[str, Codelet]) -> None:
    """One time at every shape would be fitted with no error, and mean nothing."""
    for (name, device), rows in samples.groupby(["kernel", "device"], sort=False):
        if rows["time_s"].nunique() == 1:
            shapes = len(rows[list(codelets[name].dims)].drop_duplicates())
            if shapes > _MOST_EQUAL_TIMES:
                raise InputError(
                    f"{name} on {device} takes {format_seconds(rows['time_s'].iloc[0])} at all "
                    f"{shapes} shapes, so that column is a setting, or its timer is too coarse; "
                    "give the measured time with --time, or leave these rows out with --where"
                )


def _require_equal_threads(samples: pd.DataFrame, codelets: Mapping[str, Codelet]) -> None:
    if "threads" not in samples or samples["threads"].nunique() < 2:
        return
    for name, rows in samples.groupby("kernel", sort=False):
        for _, counts in rows.groupby(_variant_columns(rows, codelets[name]), dropna=False).threads:
            if counts.nunique() > 1:
                as_size = "" if codelets[name].family else ", --columns p=threads to make it a size"
                raise InputError(
                    f"{name}: the samples were taken under different conditions: threads is "
                    f"{counts.min():g} in some and {counts.max():g} in others; give --by threads "
                    f"for a variant of each{as_size}, or --where threads={counts.min():g}"
                )


def _quickest(samples: pd.DataFrame, codelets: Mapping[str, Codelet]) -> pd.DataFrame:
    """The quickest row of each shape, for each kernel, device and variant."""
    kept = []
    for name, rows in samples.groupby("kernel", sort=False):
        kernel = codelets[name]
        key = [*_variant_columns(rows, kernel), *kernel.dims]
        if kernel.family == "gemm" and BATCH in rows:
            key.append(BATCH)
        kept.append(rows.sort_values("time_s", kind="stable").drop_duplicates(key))
    return pd.concat(kept).sort_index().reset_index(drop=True)


def _with_table_warnings(
    entry: Entry, samples: pd.DataFrame, doubt: str | None, titles: Collection[str]
) -> Entry:
    """The entry with what is amiss in its table ahead of the fit's own warnings."""
    found = [Diagnostic("total-time", doubt)] if doubt else []
    own = diagnostics_of(entry)
    if entry.samples > entry.shapes:
        rows = samples[rows_of(samples, [entry])]
        if len(rows) and (spread := unused_column_warning(rows, entry, titles)):
            found.insert(0, spread)
            # Those would blame the machine alone, or ask for more shapes.
            own = [each for each in own if each.code not in (NOISY.word, POOR.word)]
    bare = msgspec.structs.replace(entry, source="table", warnings=(), warning_codes=())
    return with_warnings(bare, [*found, *own])


def _with_gpus(file: ModelFile) -> ModelFile:
    """The file with each device that has a GPU's product name as a GPU."""
    devices = list(file.devices)
    gpus = [at for at, device in enumerate(devices) if is_gpu(device.name)]
    for number, at in enumerate(gpus):
        devices[at] = msgspec.structs.replace(
            devices[at], kind=CUDA.name, memories=(f"{CUDA.name}{number}",)
        )
    return msgspec.structs.replace(file, devices=tuple(devices))


def _warn_of_pooled_entries(model: Model, entries: Sequence[Entry]) -> None:
    """A second fit with `--by` has other keys, so it does not replace the first."""
    refitted, keys = {entry.kernel for entry in entries}, set(map(Key.of, entries))
    for entry in model.file.entries:
        pooled = UNUSED_COLUMN.code in entry.warning_codes
        if pooled and entry.kernel in refitted and Key.of(entry) not in keys:
            message = (
                f"{model.folder} keeps an earlier model of {entry.kernel} on {entry.device} that "
                "may pool unlike rows, and predictions may use it; fit into a new folder"
            )
            warnings.warn(message, ModelWarning, stacklevel=3)


def _describe(left_out: Sequence[Remark], used: int) -> str:
    count = sum(len(each.places) for each in left_out)
    return "\n  ".join([f"{count} of {count + used} rows were left out:", *map(str, left_out)])
