"""A table of timings from anywhere, read into the columns of `samples.csv`.

First the rows that are no timings are dropped, and the columns get our names. Then each kernel's
rows are read for its dimensions and flags.
"""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.messages import Remark
from perfcal.samples import time_column, tools
from perfcal.samples.cell_numbers import map_cells, numbers_of, parse_number
from perfcal.samples.columns import BLAS_DIMS, Rows, Source, Table, described, rows_by_label
from perfcal.samples.csv_dialect import Cells, column_name
from perfcal.samples.table import COMPARED_BY, FLAGS, FURTHER_FLAGS, METADATA, NUMBERS, RESERVED
from perfcal.samples.time_column import TIME, TIME_COLUMNS, TimeColumn
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models.schema import BATCH, TYPE_FLAG

Sizes = dict[str, NDArray[np.float64]]

MAX_KERNELS = 1000
_BOOKKEEPING = re.compile("|".join([*METADATA, "unnamed.*", "row", "date", "[gmt]?flops?_s"]))
_DEVICE_LINE = re.compile(r"\W*(?:device|gpu)\b", re.IGNORECASE)
_FAILED = re.compile(r"fail(ed|ure)?|error|incorrect|skipped|not[_ ](run|supported)", re.IGNORECASE)
_SHOWN_VALUES = 10
_MOST_EVIDENT_DIMS = 3  # as many as a matrix product has


@dataclass(frozen=True)
class TableOptions:
    """The user's statements about a table, which `fit_tables` explains."""

    kernel: str | None = None
    device: str | None = None
    dims: Sequence[str] = ()
    header: Sequence[str] = ()
    time: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)
    by: Sequence[str] = ()
    term_dims: Sequence[str] = ()  # the dimensions that the leading terms mention


@dataclass(frozen=True)
class TimingTable:
    """The usable rows of a table, the kernels that they name, and the other rows."""

    samples: pd.DataFrame
    kernels: dict[str, Codelet]
    left_out: list[Remark]
    doubt: str | None = None  # a warning that the times may be totals of several calls
    titles: tuple[str, ...] = ()  # all its columns, as the user's options must name them


def read_timings(
    source: Source | Cells,
    options: TableOptions,
    codelets: Mapping[str, Codelet] = {},
    devices: Collection[str] = (),
) -> TimingTable:
    """`codelets` and `devices` are those known already."""
    table = _open(source, options, codelets)
    titles = table.cells.titles
    _drop_statistics(table)
    _select_rows(table, options.where)
    failures = _drop_failures(table)
    variants = _variant_columns(table, options.by)
    _name_columns(table, options)
    batch = BATCH if BATCH in options.columns else table.batch_column()
    groups, types = _kernel_rows(table, options.kernel, codelets)
    on_device = _devices(table, options.device, devices)
    counted = [(codelets.get(name) or kernels.find(name), rows) for name, rows in groups.items()]
    flops = partial(_flops, table, counted, batch)
    time = time_column.find_time(table, options.time, flops)
    seconds = time_column.read_seconds(table, time, flops)
    found: dict[str, Codelet] = {}
    parts = []
    for name, rows in groups.items():
        if not table.usable[rows].any():
            continue
        sizes = partial(_whole_columns, table, rows, time, variants)
        each = codelets.get(name) or _built_in(table, name, options.dims)
        each = each or _own_kernel(table, name, options, sizes())
        if lack := table.lacking(each):
            pairs = ",".join(f"{dim}={dim if dim in table else 'COLUMN'}" for dim in each.dims)
            raise InputError(
                f"{table.cells.header}: {lack}; give --columns {pairs} ({_candidates(sizes())})"
            )
        columns = {"kernel": name, "device": on_device[rows], **_calls(table, each, rows, batch)}
        further = {flag: values[rows] for flag, values in (variants | {TYPE_FLAG: types}).items()}
        further = {flag: values for flag, values in further.items() if pd.notna(values).any()}
        if clash := further.keys() & set(each.dims):
            raise InputError(f"--by: {min(clash)} is a dimension of {name}, so it is no variant")
        if further := {flag: values for flag, values in further.items() if flag not in columns}:
            columns |= {**further, FURTHER_FLAGS: " ".join(further)}
        columns["time_s"] = seconds[rows]
        if (usable := table.usable[rows]).any():
            parts.append(pd.DataFrame(columns, index=rows)[usable])
            found[name] = each
    _require_most_rows(table, sum(map(len, parts)), failures)
    samples = pd.concat(parts).sort_index()
    _require_meanings(options.columns, samples)
    samples = samples.assign(**_other_columns(table, samples, time)).reset_index(drop=True)
    left_out = sorted([*failures, *table.left_out()], key=lambda fault: fault.places)
    return TimingTable(samples, found, left_out, time.doubt, titles)


def _built_in(table: Table, name: str, dims: Sequence[str]) -> Codelet | None:
    """Outside the main families, a table with other dimensions describes a kernel of its own."""
    found = kernels.find(name)
    if found is None or found.family in kernels.MAIN_FAMILIES:
        return found
    has_others = bool(dims) and set(map(column_name, dims)) != set(found.dims)
    return None if has_others or table.lacking(found) else found


def _open(source: Source | Cells, options: TableOptions, codelets: Mapping[str, Codelet]) -> Table:
    """The table, in which a tool's parameter such as `params.n` is the size `n`.

    Under `--time` it keeps its title, unless another option or the kernel asks for `n`.
    """
    times = [options.time or "", *(tool.time for tool in tools.TOOLS)]
    named = [*options.dims, *options.term_dims, *options.columns.values(), *options.where]
    for title in (time.rsplit(":", 1)[0] for time in times):
        named += [title, *title.split("/")]
    for each in filter(None, [*codelets.values(), kernels.find(options.kernel or "")]):
        named += each.dims
    known = set(map(column_name, [*named, *options.by])) - {""}
    wanted = f"the dimensions and one of {TIME_COLUMNS}, or --header with the columns' names"
    table = Table(source, lambda n: n in known or time_column.is_timing(n), wanted, options.header)
    for title in table.cells.titles if table.cells.tool.parameters else ():
        if match := re.fullmatch(table.cells.tool.parameters, title):
            asked = column_name(match[1]) in known
            if column_name(title) not in known and (asked or not options.time):
                table.rename(title, match[1])
                title = match[1]
            table.cells = replace(table.cells, sizes=(*table.cells.sizes, title))
    return table


def _drop_statistics(table: Table) -> None:
    """Drop the rows such as `gemm_stddev` that sum up others, as Google Benchmark adds them.

    A benchmark that has no plain rows keeps its median, or else its mean.
    """
    for name in ("benchmark", "name", "kernel"):
        cells = table.distinct(name) if table.names.count(name) == 1 else []
        parts = {cell: tools.split_statistic(cell) for cell in cells}
        if not {statistic for _, statistic in parts.values()} - {"", "mean", "median"}:
            continue
        present = set(parts.values())
        kept = {"": ""}
        for cell, (base, statistic) in parts.items():
            if statistic == next((s for s in ("", "median", "mean") if (base, s) in present), None):
                kept[cell] = base
        table.keep(pd.notna(map_cells(table[name], kept.get)))
        table.rename(name, table.title(name), kept.get)


def _select_rows(table: Table, where: Mapping[str, Sequence[str]]) -> None:
    """Apply `--where`: keep the rows that have one of the values in each column."""
    for title, values in where.items():
        table.require(title, "--where")
        texts = [value.strip().casefold() for value in values]
        numbers = [parse_number(text, ".") for text in texts]
        wanted = np.isin(map_cells(table[title], str.casefold), texts)
        wanted |= np.isin(numbers_of(table[title], table.mark), numbers)
        if not wanted.any():
            found = table.distinct(title)
            shown = ", ".join(found[:_SHOWN_VALUES]) + (", ..." if found[_SHOWN_VALUES:] else "")
            raise InputError(
                f"--where: no remaining row of {table.cells.source} has "
                f"{title}={' or '.join(values)}; its values are {shown or 'all empty'}"
            )
        table.keep(wanted)


def _drop_failures(table: Table) -> list[Remark]:
    """Drop the runs that the tool itself marks as failed or skipped, and say which."""
    remarks = []
    for name in ("status", "disposition"):
        if table.names.count(name) == 1:
            failed = map_cells(table[name], _FAILED.fullmatch).astype(bool)
            if places := tuple(table.cells.frame.index[failed].tolist()):
                cause = f"{table.title(name)} says that the run failed or was skipped"
                remarks.append(Remark(table.cells.source, places, cause, table.cells.unit))
                table.keep(~failed)
    return remarks


def _name_columns(table: Table, options: TableOptions) -> None:
    """Apply `--columns`, where an empty title stands for none, and then the usual names."""
    given = {name: title for name, title in options.columns.items() if title}
    for title in given.values():
        table.require(title, "--columns")
    values = {name: table[title] for name, title in given.items()}
    sources = {int(column.name) for column in values.values()}
    table.assign(dict.fromkeys(options.columns, "") | values, sources)
    for match in filter(None, map(tools.TRANSPOSE_COLUMNS.fullmatch, list(table.names))):
        if match[1] and f"trans{match[1]}" not in table:
            table.rename(match[0], f"trans{match[1]}")
    for name in tools.BLAS_NAME_COLUMNS:
        cells = [] if options.kernel or "kernel" in table else table.distinct(name)
        if cells and (name in tools.KERNEL_COLUMNS or all(map(tools.blas_name, cells))):
            table.rename(name, "kernel", lambda cell: tools.blas_name(cell) or cell)


def _variant_columns(table: Table, by: Sequence[str]) -> dict[str, NDArray[Any]]:
    """The values of the flags that `--by` makes, and of those that a `samples.csv` names."""
    variants = {}
    for flag in dict.fromkeys(" ".join(table.distinct(FURTHER_FLAGS)).split()):
        if flag in table and flag != TYPE_FLAG:
            listed = re.compile(rf"(?<!\S){re.escape(flag)}(?!\S)")
            named = map_cells(table[FURTHER_FLAGS], listed.search).astype(bool)
            variants[flag] = map_cells(table[flag], _flag_cell)
            variants[flag][~named] = None
    for title in by:
        table.require(title, "--by")
        if column_name(title) not in ("kernel", "device", TYPE_FLAG, *FLAGS):
            flag = re.sub(r"[^a-z0-9_]", "_", column_name(title))
            if not flag.isidentifier() or flag in (*RESERVED, *BLAS_DIMS, BATCH):
                flag = f"by_{flag}"
            variants[flag] = map_cells(table[title], _flag_cell)
    return variants


def _flag_cell(cell: str) -> str | None:
    """Whole numbers turn into floats beside empty cells, and are spelled without the point."""
    return re.sub(r"^(\d+)\.0$", r"\1", cell) or None


def _kernel_rows(
    table: Table, stand_in: str | None, codelets: Mapping[str, Codelet]
) -> tuple[dict[str, Rows], NDArray[Any]]:
    """The rows of each kernel, and each row's `dtype` flag. A number type chooses the precision."""
    typed = _type_column(table)
    if "kernel" not in table and not stand_in:
        name = "gemm" if typed else "sgemm (dgemm for double precision)"
        raise InputError(
            f"{table.cells.header}: there is no kernel column; add one, or give --kernel "
            f"{name if all(dim in table for dim in 'mnk') else 'NAME'}"
        )
    groups = table.kernels(stand_in, codelets)
    if len(groups) > MAX_KERNELS:
        raise InputError(f"{table.cells.source} names more than {MAX_KERNELS} kernels; split it")
    flags = np.full(len(table.usable), None, dtype=object)
    if typed is None:
        return groups, flags
    columns = [
        map_cells(table[name], str) if name in table else [""] * len(flags)
        for name in (typed, "compute_type", "op_class", "operation")
    ]
    cells = np.array(list(map(cache(tools.computed_type), *columns)), dtype=object)
    parts: dict[str, list[Rows]] = {}
    for name, rows in groups.items():
        given = codelets.get(name)
        if given and typed in (*given.flags, *given.dims):
            parts.setdefault(name, []).append(rows)
            continue
        for cell, at in rows_by_label(cells[rows]):
            precise, flag = tools.typed_kernel(name, cell)
            parts.setdefault(name if given and not given.family else precise, []).append(rows[at])
            flags[rows[at]] = flag or None
    return {name: np.sort(np.concatenate(each)) for name, each in parts.items()}, flags


def _type_column(table: Table) -> str | None:
    """The column that holds the number type of the inputs, if there is one."""
    if TYPE_FLAG in table:
        return TYPE_FLAG
    for name in filter(tools.TYPE_COLUMNS.fullmatch, table.names):
        return name
    for name in tools.POSSIBLE_TYPE_COLUMNS:
        cells = table.distinct(name)
        # Single letters under a title of one letter could mean anything.
        if cells and all(tools.number_type(cell) and len(cell + name) > 2 for cell in cells):
            return name
    return None


def _flops(
    table: Table, groups: Sequence[tuple[Codelet | None, Rows]], batch: str | None, wanted: Rows
) -> NDArray[np.float64]:
    """The flops of some rows, with NaN where the kernel or its sizes do not tell them."""
    counts = np.full(len(table.usable), np.nan)
    for kernel, of_kernel in groups:
        if kernel is None or kernel.flops is None or table.lacking(kernel):
            continue
        rows = np.intersect1d(of_kernel, wanted)
        sizes = {dim: table.sizes(dim, rows, least=0) for dim in kernel.dims}
        stated = {f: v for f, v in table.flags(kernel, rows).items() if f in kernel.flags}
        main = {flag: values[0] for flag, values in kernel.flags.items()}
        for at in np.flatnonzero(table.usable[rows]):
            flags = main | {flag: values[at] for flag, values in stated.items() if values[at]}
            counts[rows[at]] = kernel.flops(**{d: int(v[at]) for d, v in sizes.items()}, **flags)
        if kernel.family == "gemm":
            counts[rows] *= table.batch_sizes(batch, rows)
    return counts[wanted]


def _devices(table: Table, stand_in: str | None, known: Collection[str]) -> NDArray[np.object_]:
    """Each row's device. One GPU's name yields to `stand_in`, and numbers give `cuda-0` and on."""
    cells = table.distinct("device")
    numbered = all(cell.removesuffix(".0").isdecimal() for cell in cells)
    if stand_in and len(cells) == 1:
        if numbered or (tools.names_gpu(cells[0]) and tools.is_gpu(stand_in)):
            table.assign({"device": ""})
    elif stand_in and numbered and cells:
        kind, stand_in = stand_in, None
        table.rename("device", "device", lambda cell: f"{kind}-{_flag_cell(cell) or 0}")
    elif not stand_in and numbered:
        stand_in = _name_device(table)
    labels = table.labels("device", stand_in, known)
    table.reject(np.flatnonzero(labels == ""), "the device is empty")
    table.assign({"device": labels}, [table.names.index("device")] if "device" in table else [])
    return labels


def _name_device(table: Table) -> str | None:
    """Take a column of products as the device column, or else give the device to assume."""
    for name in tools.DEVICE_COLUMNS:
        products = table.distinct(name)
        if products and (name == "device_name" or all(map(tools.is_gpu, products))):
            table.rename(name, "device")
            return None
    if table.distinct("device"):
        raise InputError(
            f"{table.cells.header}: the column {table.title('device')} holds a number, which "
            "does not tell the kind of device; give --device cuda for a GPU, or --device cpu"
        )
    if "device" in table:
        return None
    # A program's output may name its GPU above the table.
    lines = filter(_DEVICE_LINE.match, table.cells.heading.splitlines())
    assumed = "cuda" if any(map(tools.names_gpu, lines)) else table.cells.tool.device
    _warn(
        f"{table.cells.source} has no device column, so {assumed} is assumed; "
        f"--device {'cuda' if assumed == 'cpu' else 'cpu'} changes it"
    )
    return assumed


def _calls(table: Table, kernel: Codelet, rows: Rows, batch: str | None) -> dict[str, object]:
    """The dimensions and flags of a kernel's rows, and a gemm's batch unless it is always 1."""
    builtin = kernels.find(kernel.name) is not None
    # A BLAS call with nothing to do says nothing about the polynomial.
    columns: dict[str, object] = {
        dim: table.sizes(dim, rows, least=int(builtin and dim != "l")) for dim in kernel.dims
    }
    for flag, values in table.flags(kernel, rows).items():
        if not (blank := values == "").all():
            values[blank] = kernel.flags[flag][0] if kernel.flags.get(flag) else None
            columns[flag] = values
    if kernel.family == "gemm":
        if "trans" in table and "transa" not in table:
            _warn(f"{kernel.name} has the flags transa and transb, so trans is not read for it")
        if ((counts := table.batch_sizes(batch, rows))[table.usable[rows]] != 1).any():
            columns[BATCH] = counts
    elif batch and kernel.family and (numbers_of(table[batch].iloc[rows], table.mark) > 1).any():
        _warn(
            f"only gemm has a batch, so each time of {kernel.name} is taken as that of one call; "
            f"--time COLUMN/{table.title(batch)}:UNIT divides it"
        )
    return columns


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


def _own_kernel(table: Table, name: str, options: TableOptions, whole: Sizes) -> Codelet:
    """A kernel that perfcal does not know, whose dimensions are named or evident."""
    if name.casefold() in kernels.MAIN_FAMILIES:
        _warn(f"{name} has no precision, so its flops are unknown; name it d{name} or s{name}")
    for dim in options.dims:
        if not _can_be_dim(column_name(dim)):
            raise InputError(
                f"--dims: {dim!r} cannot name a dimension; give that column another name, as in "
                f"--columns {shlex.quote(f'p={dim}')}"
            )
    names = list(dict.fromkeys(map(column_name, options.dims)))
    names = names or _evident_dims(table, name, options, whole)
    flags = [flag for flag in FLAGS if flag in table and flag != IMPLEMENTATION_FLAG]
    return described(name, names, dict.fromkeys(flags, ()))


def _can_be_dim(name: str) -> bool:
    taken = name in RESERVED or name in FLAGS or TIME.fullmatch(name)
    return name.isascii() and name.isidentifier() and not taken


def _whole_columns(table: Table, rows: Rows, time: TimeColumn, flags: Collection[str]) -> Sizes:
    """The columns that may be sizes, with their numbers in the usable rows."""
    rows = rows[table.usable[rows]]
    taken = {table.names[time.position], column_name(time.divisor or "")}
    taken.update(flags, (flag.removeprefix("by_") for flag in flags))
    if "callers" in table:  # written by `perfcal record`
        taken.update(("count", "callers", "wall_s", "startup_s"))
    whole = {}
    for position, name in enumerate(table.names):
        if name in taken or _BOOKKEEPING.fullmatch(name) or time_column.is_time_word(name):
            continue
        values = numbers_of(table.cells.frame[position].iloc[rows], table.mark)
        if _can_be_dim(name) and np.mean((values >= 0) & (np.floor(values) == values)) > 0.5:
            whole[name] = values
    return whole


def _varying(whole: Sizes) -> list[str]:
    return [name for name, values in whole.items() if pd.Series(values).nunique() > 1]


def _candidates(whole: Sizes) -> str:
    return f"the columns of whole numbers that vary: {', '.join(_varying(whole)) or 'none'}"


def _evident_dims(table: Table, kernel: str, options: TableOptions, whole: Sizes) -> list[str]:
    """More than three columns, a row counter, or `m`, `n` or `k` among others are not evident."""
    sizes = set(map(column_name, [*table.cells.sizes, *options.columns, *options.term_dims]))
    if table.cells.sizes and (stated := [name for name in whole if name in sizes]):
        return stated
    if table.cells.tool.parameters and not options.time:  # the rest are settings and statistics
        whole = {name: values for name, values in whole.items() if name in sizes}
    names = list(whole)
    if names and table.distinct(COMPARED_BY):  # our own samples, which hold no other whole numbers
        return names
    if names and set(names) <= set(BLAS_DIMS):
        return sorted(names, key=BLAS_DIMS.index)
    counters = [n for n in names if len(whole[n]) > 2 and (np.diff(whole[n]) == 1).all()]
    mixed = len(names) > 1 and (counters or set(names) & {"m", "n", "k"})
    if 0 < len(names) <= _MOST_EVIDENT_DIMS and not mixed:
        return sorted(names)
    if options.term_dims:
        return list(options.term_dims)
    cause = f"{kernel!r} is not a built-in kernel, and its dimensions are unclear; name them"
    if builtin := kernels.find(kernel):
        absent = " and ".join(dim for dim in builtin.dims if dim not in table)
        cause = f"{kernel} needs the column {absent}; add it, or fit a kernel of your own"
    likely = [name for name in _varying(whole) if name not in counters]
    dims = ",".join(likely) if 0 < len(likely) <= _MOST_EVIDENT_DIMS else "NAME,..."
    raise InputError(f"{table.cells.header}: {cause} with --dims {dims} ({_candidates(whole)})")


def _other_columns(table: Table, samples: pd.DataFrame, time: TimeColumn) -> dict[str, object]:
    """The columns that are kept with the samples. Those of a measurement keep their meaning.

    Any that a later reading of the samples would take for more than a remark becomes `table_NAME`.
    """
    rows = samples.index.to_numpy()
    used = {*map(column_name, samples), *BLAS_DIMS, *FLAGS, FURTHER_FLAGS, TYPE_FLAG}
    calls = None if time.doubt else time_column.call_count(table)
    misleading = {calls, _type_column(table)}
    if "gemm" in map(kernels.family_of, samples["kernel"].unique()):
        misleading.update(tools.BATCH_COLUMNS)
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
