"""A table of timings, read into the columns of `samples.csv`."""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.remarks import Remark
from perfcal.samples import table_layout, time_column, usual_names
from perfcal.samples.columns import BLAS_DIMS, Rows, Source, Table, described, rows_by_label
from perfcal.samples.csv_dialect import column_name, map_cells, numbers_of
from perfcal.samples.table import FLAGS, FURTHER_FLAGS, METADATA, NUMBERS, RESERVED
from perfcal.samples.time_column import TIME, TIME_COLUMNS, TimeColumn
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models.schema import BATCH, TYPE_FLAG

MAX_KERNELS = 1000
_BOOKKEEPING = re.compile("|".join([*METADATA, "unnamed.*", "row", "date", "[gmt]?flops?_s"]))
_DEVICE_LINE = re.compile(r"\W*(?:device|gpu)\b", re.IGNORECASE)


@dataclass(frozen=True)
class TableOptions:
    """The user's statements about a table, which `fit_tables` explains."""

    time: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)
    by: Sequence[str] = ()
    term_dims: Sequence[str] = ()  # the dimensions that the leading terms mention

    def titles(self) -> list[str]:
        """The columns that the options name."""
        time = (self.time or "").rsplit(":", 1)[0]
        return [time, *time.split("/"), *self.columns.values(), *self.where, *self.by]


@dataclass(frozen=True)
class TimingTable:
    """The usable rows of a table, the kernels that they name, and the other rows."""

    samples: pd.DataFrame
    kernels: dict[str, Codelet]
    left_out: list[Remark]
    doubt: str | None = None  # a warning that the times may be totals of several calls
    settings: tuple[str, ...] = ()  # the columns that the tool says it varied
    titles: tuple[str, ...] = ()  # all its columns, as the user's options must name them


def read_timings(
    source: Source,
    *,
    kernel: str | None = None,
    device: str | None = None,
    dims: Sequence[str] = (),
    codelets: Mapping[str, Codelet] = {},
    devices: Collection[str] = (),
    options: TableOptions | None = None,
) -> TimingTable:
    """`codelets` and `devices` are those known already. `dims` serves any other kernel."""
    options = options or TableOptions()
    table = _open(source, dims, codelets, options)
    titles = table.cells.titles
    table_layout.drop_statistics(table)
    table_layout.select_rows(table, options.where)
    failures = table_layout.drop_failures(table)
    variants = _variant_columns(table, options.by)
    table_layout.rename_columns(table, options.columns)
    if not kernel:
        table_layout.adopt_kernel(table)
    table_layout.adopt_device(table, device)
    table_layout.adopt_transposes(table)
    batch = BATCH if BATCH in options.columns else table.batch_column()

    groups, types = _kernel_rows(table, kernel, codelets, options, batch, device)
    flops = partial(_flops, table, groups, codelets, batch)
    time = _time(table, options, flops, device)
    seconds = time_column.read_seconds(table, time, flops)
    on_device = _devices(table, device, devices)
    found: dict[str, Codelet] = {}
    parts = []
    for name, rows in groups.items():
        if not table.usable[rows].any():
            continue
        each = codelets.get(name) or _built_in(table, name, dims)
        each = each or _own_kernel(table, name, rows, dims, time, options)
        _require_dims(table, each, rows, time)
        columns = {"kernel": name, "device": on_device[rows], **_calls(table, each, rows)}
        columns |= _batches(table, each, rows, batch)
        further = {flag: values[rows] for flag, values in variants.items()}
        if pd.notna(types[rows]).any():
            further[TYPE_FLAG] = types[rows]
        columns |= _further_flags(further, each, columns) | {"time_s": seconds[rows]}
        if (usable := table.usable[rows]).any():
            parts.append(pd.DataFrame(columns, index=rows)[usable])
            found[name] = each
    _require_most_rows(table, sum(map(len, parts)), failures)
    samples = pd.concat(parts).sort_index()
    _require_meanings(options.columns, samples)
    samples = samples.assign(**_other_columns(table, samples, time))
    left_out = sorted([*failures, *table.left_out()], key=lambda fault: fault.places)
    samples = samples.reset_index(drop=True)
    return TimingTable(samples, found, left_out, time.doubt, table.cells.settings, titles)


def _built_in(table: Table, name: str, dims: Sequence[str]) -> Codelet | None:
    """Outside the main families, a table with other dimensions describes a kernel of its own."""
    found = kernels.find(name)
    if found is None or found.family in kernels.MAIN_FAMILIES:
        return found
    has_others = bool(dims) and set(map(column_name, dims)) != set(found.dims)
    return None if has_others or table.lacking(found) else found


def _open(
    source: Source, dims: Sequence[str], codelets: Mapping[str, Codelet], options: TableOptions
) -> Table:
    named = [*dims, *options.term_dims, *options.titles()]
    named += [dim for each in codelets.values() for dim in each.dims]
    known = set(map(column_name, named)) - {""}
    return Table(
        source,
        lambda name: name in known or time_column.is_timing(name),
        f"the dimensions and one of {TIME_COLUMNS}",
    )


def _variant_columns(table: Table, by: Sequence[str]) -> dict[str, NDArray[Any]]:
    """The values of the flags that `--by` makes, and of those that a `samples.csv` names."""
    variants = {}
    if FURTHER_FLAGS in table:
        for flag in dict.fromkeys(" ".join(table.distinct(FURTHER_FLAGS)).split()):
            if flag in table and flag != TYPE_FLAG:
                named = map_cells(table[FURTHER_FLAGS], partial(_lists, flag)).astype(bool)
                variants[flag] = map_cells(table[flag], _flag_cell)
                variants[flag][~named] = None
    for title in by:
        table.require(title, "--by")
        if column_name(title) not in ("kernel", "device", TYPE_FLAG, *FLAGS):
            flag = table_layout.flag_name(title, RESERVED.union(BLAS_DIMS, [BATCH]))
            variants[flag] = map_cells(table[title], _flag_cell)
    return variants


def _lists(flag: str, cell: str) -> bool:
    return flag in cell.split()


def _flag_cell(cell: str) -> str | None:
    """Whole numbers turn into floats beside empty cells, and are spelled without the point."""
    return re.sub(r"^(\d+)\.0$", r"\1", cell) or None


def _further_flags(
    flags: Mapping[str, NDArray[Any]], kernel: Codelet, taken: Collection[str]
) -> dict[str, object]:
    """Flags beside the kernel's own, and the column that names them."""
    if clash := [flag for flag in flags if flag in kernel.dims]:
        raise InputError(
            f"--by: {clash[0]} is a dimension of {kernel.name}; leave it out of --dims or --terms"
        )
    further = {f: v for f, v in flags.items() if f not in taken and pd.notna(v).any()}
    return {**further, FURTHER_FLAGS: " ".join(further)} if further else {}


def _kernel_rows(
    table: Table,
    stand_in: str | None,
    codelets: Mapping[str, Codelet],
    options: TableOptions,
    batch: str | None,
    device: str | None,
) -> tuple[dict[str, Rows], NDArray[Any]]:
    """The rows of each kernel, and each row's `dtype` flag. A number type chooses the precision."""
    typed = table_layout.type_column(table)
    if "kernel" not in table and not stand_in:
        raise _no_kernel(table, typed, options, batch, device)
    groups = table.kernels(stand_in, codelets)
    if len(groups) > MAX_KERNELS:
        raise InputError(f"{table.cells.source} names more than {MAX_KERNELS} kernels; split it")
    flags = np.full(len(table.usable), None, dtype=object)
    if typed is None:
        return groups, flags
    cells = table_layout.number_types(table, typed)
    parts: dict[str, list[Rows]] = {}
    for name, rows in groups.items():
        given = codelets.get(name)
        if given and typed in (*given.flags, *given.dims):
            parts.setdefault(name, []).append(rows)
            continue
        for cell, at in rows_by_label(cells[rows]):
            precise, flag = usual_names.typed_kernel(name, cell)
            parts.setdefault(name if given and not given.family else precise, []).append(rows[at])
            flags[rows[at]] = flag or None
    return {name: np.sort(np.concatenate(each)) for name, each in parts.items()}, flags


def _no_kernel(
    table: Table, typed: str | None, options: TableOptions, batch: str | None, device: str | None
) -> InputError:
    """The refusal, with what else the next attempt would be refused for."""
    message = f"{table.cells.header}: there is no kernel column; add one, or give --kernel"
    groups = {}
    if all(dim in table for dim in "mnk"):
        groups = {"sgemm": np.arange(len(table.usable))}
        message += " gemm" if typed else " sgemm (dgemm for double precision)"
    else:
        message += " NAME"
    if not device and "device" not in table and _assumed_device(table) == "cpu":
        message += ", and --device cuda if it ran on a GPU"
    try:
        _time(table, options, partial(_flops, table, groups, {}, batch), device)
    except InputError as error:
        message += f". Also, {str(error).removeprefix(f'{table.cells.header}: ')}"
    return InputError(message)


def _time(
    table: Table, options: TableOptions, flops: time_column.FlopCounter, device: str | None
) -> TimeColumn:
    if options.time:
        return time_column.stated_time(table, options.time)
    named = table.distinct("device") if "device" in table else [device or _assumed_device(table)]
    return time_column.find_time(table, flops, on_gpu=any(map(usual_names.is_gpu, named)))


def _flops(
    table: Table,
    groups: Mapping[str, Rows],
    codelets: Mapping[str, Codelet],
    batch: str | None,
    wanted: Rows,
) -> NDArray[np.float64]:
    """The flops of some rows, with NaN where the kernel or its sizes do not tell them."""
    counts = np.full(len(table.usable), np.nan)
    for name, of_kernel in groups.items():
        kernel = codelets.get(name) or kernels.find(name)
        if kernel is None or kernel.flops is None or table.lacking(kernel):
            continue
        rows = np.intersect1d(of_kernel, wanted)
        sizes = {dim: numbers_of(table[dim].iloc[rows], table.mark) for dim in kernel.dims}
        stated = {f: v for f, v in table.flags(kernel, rows).items() if f in kernel.flags}
        for at, row in enumerate(rows):
            if all(1 <= column[at] < 2**53 or column[at] == 0 for column in sizes.values()):
                flags = {flag: values[0] for flag, values in kernel.flags.items()}
                flags |= {flag: values[at] for flag, values in stated.items() if values[at]}
                shape = {dim: int(column[at]) for dim, column in sizes.items()}
                counts[row] = kernel.flops(**shape, **flags)
        if kernel.family == "gemm":
            counts[rows] *= table.batch_sizes(batch, rows)
    return counts[wanted]


def _assumed_device(table: Table) -> str:
    """A program's output may name its GPU above the table."""
    lines = filter(_DEVICE_LINE.match, table.cells.heading.splitlines())
    return "cuda" if any(map(usual_names.names_gpu, lines)) else "cpu"


def _devices(table: Table, stand_in: str | None, known: Collection[str]) -> NDArray[np.object_]:
    if "device" not in table and not stand_in:
        stand_in = _assumed_device(table)
        _warn(
            f"{table.cells.source} has no device column, so {stand_in} is assumed; "
            f"--device {'cuda' if stand_in == 'cpu' else 'cpu'} changes it"
        )
    labels = table.labels("device", stand_in, known)
    table.reject(np.flatnonzero(labels == ""), "the device is empty")
    return labels


def _require_dims(table: Table, kernel: Codelet, rows: Rows, time: TimeColumn) -> None:
    lack = table.lacking(kernel)
    if lack is None:
        return
    absent = [dim for dim in kernel.dims if dim not in table]
    spare = [table.title(n) for n in _whole_columns(table, rows, time) if n not in kernel.dims]
    if len(spare) == 1:
        spare *= len(absent)  # square matrices
    elif len(spare) != len(absent):
        spare = ["COLUMN"] * len(absent)
    pairs = ",".join(f"{dim}={title}" for dim, title in zip(absent, spare, strict=True))
    raise InputError(
        f"{table.cells.header}: {lack}; name the columns, as in --columns {shlex.quote(pairs)}"
    )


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


def _batches(table: Table, kernel: Codelet, rows: Rows, batch: str | None) -> dict[str, object]:
    """The number of products in each row of a gemm, unless that is 1 throughout."""
    if kernel.family == "gemm":
        counts = table.batch_sizes(batch, rows)
        return {} if (counts[table.usable[rows]] == 1).all() else {BATCH: counts}
    if batch and kernel.family and (numbers_of(table[batch].iloc[rows], table.mark) > 1).any():
        _warn(
            f"only gemm has a batch, so each time of {kernel.name} is taken as that of one call; "
            f"--time COLUMN/{table.title(batch)}:UNIT divides it"
        )
    return {}


def _require_most_rows(table: Table, used: int, failures: Sequence[Remark]) -> None:
    faults = table.left_out()
    unusable = sum(len(fault.places) for fault in faults)
    causes = "; ".join(map(str, [*faults, *failures][:3]))
    if not used:
        raise InputError(f"no timing can be used: {causes or f'{table.cells.source} has no rows'}")
    if unusable > used:
        raise InputError(
            f"only {used} of {used + unusable} rows can be used, so the table seems misread: "
            f"{causes}. Correct or remove those rows, or choose the others with --where"
        )


def _require_meanings(columns: Mapping[str, str], samples: pd.DataFrame) -> None:
    """Refuse a name in `--columns` that means nothing here, such as a mistyped one."""
    known = {*map(column_name, samples), *RESERVED, *FLAGS, BATCH, TYPE_FLAG}
    for name in columns:
        if column_name(name) not in known and not time_column.is_timing(column_name(name)):
            raise InputError(
                f"--columns: {name!r} is no dimension or flag of this table's kernels; "
                f"the other names are kernel, device, {BATCH} and {TYPE_FLAG}"
            )


def _own_kernel(
    table: Table,
    name: str,
    rows: Rows,
    dims: Sequence[str],
    time: TimeColumn,
    options: TableOptions,
) -> Codelet:
    """A kernel that perfcal does not know, whose dimensions are named or evident."""
    if name.casefold() in kernels.MAIN_FAMILIES:
        _warn(f"{name} has no precision, so its flops are unknown; name it d{name} or s{name}")
    for dim in dims:
        if not _can_be_dim(column_name(dim)):
            raise InputError(
                f"--dims: {dim!r} cannot name a dimension; give that column another name, as in "
                f"--columns {shlex.quote(f'p={dim}')}"
            )
    names = list(dict.fromkeys(map(column_name, dims)))
    names = names or _evident_dims(table, name, rows, time, options)
    flags = [flag for flag in FLAGS if flag in table and flag != IMPLEMENTATION_FLAG]
    return described(name, names, dict.fromkeys(flags, ()))


def _can_be_dim(name: str) -> bool:
    taken = name in RESERVED or name in FLAGS or TIME.fullmatch(name)
    return name.isascii() and name.isidentifier() and not taken


def _whole_columns(table: Table, rows: Rows, time: TimeColumn) -> dict[str, NDArray[np.float64]]:
    """The columns that may be sizes, with their numbers in the usable rows."""
    rows = rows[table.usable[rows]]
    taken = {table.names[time.position], column_name(time.divisor or "")}
    if "callers" in table:  # written by `perfcal record`
        taken.update(("count", "callers", "wall_s"))
    whole = {}
    for position, name in enumerate(table.names):
        if name in taken or _BOOKKEEPING.fullmatch(name) or time_column.is_time_word(name):
            continue
        values = numbers_of(table.cells.frame[position].iloc[rows], table.mark)
        if _can_be_dim(name) and np.mean((values >= 0) & (np.floor(values) == values)) > 0.5:
            whole[name] = values
    return whole


def _evident_dims(
    table: Table, kernel: str, rows: Rows, time: TimeColumn, options: TableOptions
) -> list[str]:
    whole = _whole_columns(table, rows, time)
    stored = " ".join(table.distinct(FURTHER_FLAGS)).split() if FURTHER_FLAGS in table else []
    flags = set(map(column_name, [*options.by, *stored]))
    names = [name for name in whole if name not in flags]
    sizes = set(map(column_name, [*table.cells.sizes, *options.columns, *options.term_dims]))
    if table.cells.sizes and (stated := [name for name in names if name in sizes]):
        return stated
    if names and set(names) <= set(BLAS_DIMS):
        return sorted(names, key=BLAS_DIMS.index)
    counters = [n for n in names if len(whole[n]) > 2 and (np.diff(whole[n]) == 1).all()]
    mixed = len(names) > 1 and (counters or set(names) & {"m", "n", "k"})
    if names and len(names) <= 3 and not mixed:
        return sorted(names)
    if options.term_dims:
        return list(options.term_dims)
    candidates = f"any of {', '.join(names)} could be one" if names else "no column holds sizes"
    raise InputError(
        f"{table.cells.header}: {kernel!r} is not a built-in kernel, and its dimensions are "
        f"unclear ({candidates}); name them with --dims {','.join(names[:2]) or 'NAME'}"
    )


def _other_columns(table: Table, samples: pd.DataFrame, time: TimeColumn) -> dict[str, object]:
    """The columns that are kept with the samples. Those of a measurement keep their meaning.

    Any that a later reading of the samples would take for more than a remark becomes `table_NAME`.
    """
    rows = samples.index.to_numpy()
    used = {*map(column_name, samples), *BLAS_DIMS, *FLAGS, FURTHER_FLAGS, TYPE_FLAG}
    calls = None if time.doubt else time_column.call_count(table)
    misleading = {calls, table_layout.type_column(table)}
    if "gemm" in map(kernels.family_of, samples["kernel"].unique()):
        misleading.update(usual_names.BATCH_COLUMNS)
    columns: dict[str, object] = {}
    for position, (title, name) in enumerate(zip(table.cells.titles, table.names, strict=True)):
        if not name or name in used or position == time.position:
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
        elif name in misleading or TIME.fullmatch(name):
            title = f"table_{name}"
        while title in columns:
            title += "_"
        columns[title] = values
    return columns


def _warn(message: str) -> None:
    warnings.warn(message, ModelWarning, stacklevel=2)
