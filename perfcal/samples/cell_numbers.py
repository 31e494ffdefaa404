"""The numbers in a table's cells, with either decimal mark and with grouped digits."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.samples.csv_dialect import Cells
from perfcal_runtime.errors import InputError

_MOST_VOTES = 20_000  # of one column
_GROUPED = {
    ",": re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ".": re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SPACED = re.compile(r"(?<=\d)['\u2019\s](?=\d{3}(?!\d))")


def map_cells(column: pd.Series, convert: Callable[[str], object]) -> NDArray[Any]:
    """Convert each distinct cell once. A missing one is an empty string."""
    codes, cells = pd.factorize(column)
    converted = np.array([*(convert(str(cell).strip()) for cell in cells), convert("")], object)
    return np.asarray(converted[codes])


def split_unit(cell: str) -> tuple[str, str]:
    """`1.5` and `ms` for `1.5 ms`. The unit is empty where a cell does not end in one of time."""
    match = re.fullmatch(r"(.*\d) ?([^\W\d]*s(?:ec)?)", cell)
    return (match[1], match[2]) if match else (cell, "")


def decimal_mark(cells: Cells, columns: Iterable[pd.Series]) -> tuple[str, bool]:
    """The table's decimal mark, and whether numbers that read in one way only have shown it."""
    votes = {".": 0, ",": 0}
    either: tuple[object, str] | None = None
    for column in columns:
        if pd.api.types.is_numeric_dtype(column):
            continue
        distinct = column.drop_duplicates().items()
        marked = ((at, c) for at, c in distinct if isinstance(c, str) and not c.isdigit())
        for place, cell in itertools.islice(marked, _MOST_VOTES):
            number = split_unit(cell)[0]
            marks = {mark for mark in ".," if not math.isnan(parse_number(number, mark))}
            if len(marks) == 1:
                votes[marks.pop()] += 1
            elif marks and "," in cell:
                either = either or (place, cell)
    if any(votes.values()):
        return max(votes, key=votes.__getitem__), True
    if either is None:
        return ".", False
    if cells.separator == ";":
        return ",", False
    raise _ambiguous(cells, *either)


def require_unambiguous(cells: Cells, column: pd.Series) -> None:
    """For sizes where the decimal mark is a guess, since `1.000` is a whole number either way."""
    for place, cell in column.drop_duplicates().items():
        if isinstance(cell, str) and _EITHER.fullmatch(cell):
            raise _ambiguous(cells, place, cell)


def _ambiguous(cells: Cells, place: object, cell: str) -> InputError:
    mark = "comma" if "," in cell else "point"
    return InputError(
        f"{cells.source}, {cells.unit} {place}: the {mark} in {cell!r} may mark decimals "
        "or thousands; save the numbers with no grouping, and any fraction after a point"
    )


def parse_number(cell: str, mark: str) -> float:
    """NaN for what is not a number under this decimal mark."""
    group = "," if mark == "." else "."
    if group in cell:
        if not _GROUPED[group].fullmatch(cell):
            return math.nan
        cell = cell.replace(group, "")
    try:
        return float(cell.replace(mark, "."))
    except ValueError:
        joined = _SPACED.sub("", cell)
        return math.nan if joined == cell else parse_number(joined, mark)


def numbers_of(column: pd.Series, mark: str) -> NDArray[np.float64]:
    """A column's numbers, with NaN for the other cells."""
    if pd.api.types.is_numeric_dtype(column):
        return np.array(column.to_numpy(dtype=float, na_value=np.nan), dtype=float)
    return map_cells(column, lambda cell: parse_number(cell, mark)).astype(float)
