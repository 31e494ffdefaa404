"""A table of timings, read into the columns of `samples.csv`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.remarks import Remark
from perfcal.samples.columns import BLAS_DIMS, Rows, Source, Table, described
from perfcal.samples.csv_dialect import column_name, map_cells, numbers_of
from perfcal.samples.table import FLAGS, METADATA, NUMBERS, RESERVED
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet
from perfcal_runtime.errors import InputError, ModelWarning

MAX_KERNELS = 1000
_SECONDS_RANGE = (1e-12, 1e9)

_PER_SECOND = {"": 1.0, "m": 1e3, "milli": 1e3, "u": 1e6, "micro": 1e6, "n": 1e9, "nano": 1e9}
_TIME = re.compile(r"(?:time_?(?:in_)?(m|u|n|milli|micro|nano|)s(?:ecs?|econds?)?|seconds)")
_TIMELIKE = re.compile(r"(?:.*_)?(?:time|duration|elapsed|runtime)(?:_.*)?")
_TIME_COLUMNS = "time_s, time_ms, time_us or time_ns"
_BOOKKEEPING = re.compile("|".join([*METADATA, "unnamed.*", "row", "date", "[gmt]?flops?_s"]))


@dataclass(frozen=True)
class TimingTable:
    """The usable rows of a table, the kernels that they name, and the other rows."""

    samples: pd.DataFrame
    kernels: dict[str, Codelet]
    left_out: list[Remark]


def read_timings(
    source: Source,
    *,
    kernel: str | None = None,
    device: str | None = None,
    dims: Sequence[str] = (),
    codelets: Mapping[str, Codelet] = {},
    devices: Collection[str] = (),
) -> TimingTable:
    """`codelets` and `devices` are those known already. `dims` serves any other kernel."""
    extra = {column_name(d) for each in (dims, *(c.dims for c in codelets.values())) for d in each}
    table = Table(
        source,
        lambda name: name in extra or bool(_TIME.fullmatch(name) or _TIMELIKE.fullmatch(name)),
        f"the dimensions and one of {_TIME_COLUMNS}",
    )
    time_column, seconds = _seconds(table)
    groups = table.kernels(kernel, codelets)
    if len(groups) > MAX_KERNELS:
        raise InputError(f"{table.cells.source} names more than {MAX_KERNELS} kernels; split it")
    on_device = _devices(table, device, devices)
    found: dict[str, Codelet] = {}
    parts = []
    for name, rows in groups.items():
        if not table.usable[rows].any():
            continue
        each = codelets.get(name) or kernels.find(name) or _own_kernel(table, name, rows, dims)
        if lack := table.lacking(each):
            raise InputError(f"{table.cells.header}: {lack}")
        call = _calls(table, each, rows)
        columns = {"kernel": name, "device": on_device[rows], **call, "time_s": seconds[rows]}
        if (usable := table.usable[rows]).any():
            parts.append(pd.DataFrame(columns, index=rows)[usable])
            found[name] = each
    if not parts:
        faults = "; ".join(map(str, table.left_out()[:3])) or f"{table.cells.source} has no rows"
        raise InputError(f"no timing can be used: {faults}")
    samples = pd.concat(parts).sort_index()
    used = {time_column, *map(column_name, samples), *BLAS_DIMS, *FLAGS}
    samples = samples.assign(**_other_columns(table, used, samples.index.to_numpy()))
    return TimingTable(samples.reset_index(drop=True), found, table.left_out())


def _seconds(table: Table) -> tuple[str, NDArray[np.float64]]:
    timed = [match for name in table.names if (match := _TIME.fullmatch(name))]
    if len(timed) > 1:
        names = " and ".join(match[0] for match in timed)
        raise InputError(f"{table.cells.header}: {names} both give the time; keep one of them")
    if not timed:
        pairs = zip(table.cells.titles, table.names, strict=True)
        bare = next((title for title, name in pairs if _TIMELIKE.fullmatch(name)), None)
        cause = f"column {bare!r} has no known time unit" if bare else "no column holds the time"
        raise InputError(f"{table.cells.header}: {cause}; name it {_TIME_COLUMNS}")
    name = timed[0][0]
    seconds = numbers_of(table[name], table.mark) / _PER_SECOND[timed[0][1] or ""]
    least, most = _SECONDS_RANGE
    table.reject(np.flatnonzero(~(seconds > 0)), f"{name} is not a positive number")
    outside = np.flatnonzero((seconds < least) | (seconds > most))
    table.reject(outside, f"{name} is not between {least:g} and {most:g} seconds")
    return name, seconds


def _devices(table: Table, stand_in: str | None, known: Collection[str]) -> NDArray[np.object_]:
    if "device" not in table and not stand_in:
        stand_in = "cpu"
        _warn(f"{table.cells.source} has no device column, so cpu is assumed; --device changes it")
    labels = table.labels("device", stand_in, known)
    table.reject(np.flatnonzero(labels == ""), "the device is empty")
    return labels


def _calls(table: Table, kernel: Codelet, rows: Rows) -> dict[str, object]:
    """The dimensions and flags of a kernel's rows."""
    builtin = kernels.find(kernel.name) is not None
    # A BLAS call with nothing to do says nothing about the polynomial.
    columns: dict[str, object] = {
        dim: table.sizes(dim, rows, least=int(builtin and dim != "l")) for dim in kernel.dims
    }
    for flag, values in table.flags(kernel, rows).items():
        if (blank := values == "").all():
            continue
        values[blank] = kernel.flags[flag][0] if kernel.flags.get(flag) else None
        columns[flag] = values
    return columns


def _own_kernel(table: Table, name: str, rows: Rows, dims: Sequence[str]) -> Codelet:
    """A kernel that perfcal does not know, whose dimensions are named or evident."""
    if name.casefold() in kernels.FAMILIES:
        _warn(f"{name} has no precision, so its flops are unknown; name it d{name} or s{name}")
    for dim in dims:
        if not _can_be_dim(column_name(dim)):
            raise InputError(f"--dims: {dim!r} cannot name a dimension; rename that column")
    names = list(dict.fromkeys(map(column_name, dims))) or _evident_dims(table, name, rows)
    flags = [flag for flag in FLAGS if flag in table and flag != IMPLEMENTATION_FLAG]
    return described(name, names, dict.fromkeys(flags, ()))


def _can_be_dim(name: str) -> bool:
    taken = name in RESERVED or name in FLAGS or _TIME.fullmatch(name)
    return name.isascii() and name.isidentifier() and not taken


def _evident_dims(table: Table, kernel: str, rows: Rows) -> list[str]:
    rows = rows[table.usable[rows]]
    whole = {}
    recorded = ("count", "callers", "wall_s") if "callers" in table else ()  # by `perfcal record`
    for name in (name for name in table.names if name not in recorded):
        if _can_be_dim(name) and not (_BOOKKEEPING.fullmatch(name) or _TIMELIKE.fullmatch(name)):
            values = numbers_of(table[name].iloc[rows], table.mark)
            if np.mean((values >= 0) & (np.floor(values) == values)) > 0.5:
                whole[name] = values
    names = list(whole)
    if names and set(names) <= set(BLAS_DIMS):
        return sorted(names, key=BLAS_DIMS.index)
    counters = [name for name in names if len(rows) > 2 and (np.diff(whole[name]) == 1).all()]
    mixed = len(names) > 1 and (counters or set(names) & {"m", "n", "k"})
    if not names or len(names) > 3 or mixed:
        candidates = f"any of {', '.join(names)} could be one" if names else "no column holds sizes"
        raise InputError(
            f"{table.cells.header}: {kernel!r} is not a built-in kernel, and its dimensions are "
            f"unclear ({candidates}); name them with --dims {','.join(names[:2]) or 'NAME'}"
        )
    return sorted(names)


def _other_columns(table: Table, used: Collection[str], rows: Rows) -> dict[str, object]:
    """The columns that are kept with the samples. Those of a measurement keep their meaning."""
    columns: dict[str, object] = {}
    for position, (title, name) in enumerate(zip(table.cells.titles, table.names, strict=True)):
        if not name or name in used:
            continue
        column = table.cells.frame[position].iloc[rows]
        values = map_cells(column, lambda cell: cell or None)
        blank = pd.isna(values)
        if name in NUMBERS:
            numbers = numbers_of(column, table.mark)
            fits = (blank | (np.isfinite(numbers) & (numbers >= 0))).all()
            title, values = (name, numbers) if fits else (f"table_{name}", values)
        elif name == "cache":
            folded = map_cells(column, lambda cell: cell.casefold() or None)
            fits = (blank | (folded == "cold") | (folded == "warm")).all()
            title, values = (name, folded) if fits else (f"table_{name}", values)
        while title in columns:
            title += "_"
        columns[title] = values
    return columns


def _warn(message: str) -> None:
    warnings.warn(message, ModelWarning, stacklevel=2)
