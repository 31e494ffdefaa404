"""Brings another tool's table into our layout: its columns under our names, and only timings."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from perfcal.remarks import Remark
from perfcal.samples import usual_names
from perfcal.samples.columns import Table
from perfcal.samples.csv_dialect import column_name, map_cells, numbers_of, parse_number
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.schema import TYPE_FLAG

_SHOWN_VALUES = 10
_NAME_COLUMNS = ("benchmark", "name", "kernel")
_STATISTIC = re.compile(r"(.*)_(mean|median|stddev|cv|BigO|RMS)")
_STATUS_COLUMNS = ("status", "disposition")
_FAILED = re.compile(r"fail(ed|ure)?|error|incorrect|skipped|not[_ ](run|supported)", re.IGNORECASE)


def rename_columns(table: Table, columns: Mapping[str, str]) -> None:
    """Apply `--columns`. An empty title says that no column has that meaning."""
    given = {name: title for name, title in columns.items() if title}
    for title in given.values():
        table.require(title, "--columns")
    values = {name: table[title] for name, title in given.items()}
    sources = {int(column.name) for column in values.values()}
    table.assign(values | dict.fromkeys(columns.keys() - given.keys(), ""), sources)


def select_rows(table: Table, where: Mapping[str, Sequence[str]]) -> None:
    """Apply `--where`: keep the rows that have one of the values in each column."""
    for title, values in where.items():
        table.require(title, "--where")
        texts = {value.strip().casefold() for value in values}
        numbers = [parse_number(text, ".") for text in texts]
        wanted = np.isin(map_cells(table[title], str.casefold), list(texts))
        wanted |= np.isin(numbers_of(table[title], table.mark), numbers)
        if not wanted.any():
            found = table.distinct(title)
            shown = ", ".join(found[:_SHOWN_VALUES]) + (", ..." if found[_SHOWN_VALUES:] else "")
            raise InputError(
                f"--where: no remaining row of {table.cells.source} has "
                f"{title}={' or '.join(values)}; its values are {shown or 'all empty'}"
            )
        table.keep(wanted)


def drop_statistics(table: Table) -> None:
    """Drop the rows such as `gemm_stddev` that sum up others, as Google Benchmark adds them.

    A benchmark that has no plain rows keeps its median, or else its mean.
    """
    for name in _NAME_COLUMNS:
        if table.names.count(name) != 1:
            continue
        parts = {cell: _split_statistic(cell) for cell in table.distinct(name)}
        if not {statistic for _, statistic in parts.values()} - {"", "mean", "median"}:
            continue
        present = set(parts.values())
        kept = {"": ""}
        for cell, (base, statistic) in parts.items():
            usable = (each for each in ("", "median", "mean") if (base, each) in present)
            if statistic == next(usable, None):
                kept[cell] = base
        table.keep(pd.notna(map_cells(table[name], kept.get)))
        bases = map_cells(table[name], kept.get)
        table.assign({table.title(name): bases}, [table.names.index(name)])


def _split_statistic(cell: str) -> tuple[str, str]:
    match = _STATISTIC.fullmatch(cell)
    return (match[1], match[2]) if match else (cell, "")


def drop_failures(table: Table) -> list[Remark]:
    """Drop the runs that the tool itself marks as failed or skipped, and say which."""
    remarks = []
    for name in _STATUS_COLUMNS:
        if table.names.count(name) != 1:
            continue
        failed = map_cells(table[name], lambda cell: bool(_FAILED.fullmatch(cell))).astype(bool)
        if failed.any():
            cells = table.cells
            cause = f"{table.title(name)} says that the run failed or was skipped"
            remarks.append(
                Remark(cells.source, tuple(cells.frame.index[failed].tolist()), cause, cells.unit)
            )
            table.keep(~failed)
    return remarks


def adopt_kernel(table: Table) -> None:
    """Name the kernel column, where it goes by another of the usual names."""
    if "kernel" in table:
        return
    for name in usual_names.BLAS_NAME_COLUMNS:
        cells = table.distinct(name) if name in table else []
        if cells and (name in usual_names.KERNEL_COLUMNS or all(map(usual_names.blas_name, cells))):
            labels = map_cells(table[name], lambda cell: usual_names.blas_name(cell) or cell)
            table.assign({"kernel": labels}, [table.names.index(name)])
            return


def adopt_device(table: Table, stand_in: str | None) -> None:
    """Name the device column. A single number or product name in it yields to `stand_in`."""
    cells = table.distinct("device") if "device" in table else []
    numbered = all(map(str.isdecimal, cells))
    if stand_in:
        same_gpu = all(map(usual_names.names_gpu, cells)) and usual_names.is_gpu(stand_in)
        if len(cells) == 1 and (numbered or same_gpu):
            table.assign({"device": stand_in})
    elif numbered:
        for name in usual_names.DEVICE_COLUMNS:
            products = table.distinct(name) if name in table else []
            if products and (name == "device_name" or all(map(usual_names.is_gpu, products))):
                table.assign({"device": table[name]}, [table.names.index(name)])
                return


def adopt_transposes(table: Table) -> None:
    """Name the columns `transa` and `transb`, where they are spelled `trans_a` or the like."""
    for name in list(table.names):
        match = usual_names.TRANSPOSE_COLUMNS.fullmatch(name)
        if match and f"trans{match[1]}" not in table:
            table.assign({f"trans{match[1]}": table[name]}, [table.names.index(name)])


def type_column(table: Table) -> str | None:
    """The column that holds the number type of the inputs, if there is one."""
    if TYPE_FLAG in table:
        return TYPE_FLAG
    for name in filter(usual_names.TYPE_COLUMNS.fullmatch, table.names):
        return name
    for name in usual_names.POSSIBLE_TYPE_COLUMNS:
        cells = table.distinct(name) if name in table else []
        # Single letters under a title of one letter could mean anything.
        if cells and all(usual_names.number_type(cell) and len(cell + name) > 2 for cell in cells):
            return name
    return None


def number_types(table: Table, name: str) -> np.typing.NDArray[np.object_]:
    """Each row's type as the table spells it. Single precision that is computed as TF32 is that."""
    types = map_cells(table[name], str)
    if "compute_type" in table:
        as_tf32 = map_cells(
            table["compute_type"], lambda cell: bool(re.search("[tx]f32", cell.casefold()))
        )
        single = map_cells(table[name], usual_names.number_type) == "fp32"
        types[as_tf32.astype(bool) & single] = "tf32"
    return types


def flag_name(title: str, taken: frozenset[str]) -> str:
    """The flag that `--by` makes of a column. It must differ from the names in `taken`."""
    name = re.sub(r"[^a-z0-9_]", "_", column_name(title))
    return name if name.isidentifier() and name not in taken else f"by_{name}"
