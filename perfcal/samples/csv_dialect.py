"""Reading CSV as people save it: separators, title rows, decimal marks and grouped digits."""

from __future__ import annotations

import csv
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.files import read_text
from perfcal_runtime.errors import InputError
from perfcal_runtime.records import unescape_cell

if TYPE_CHECKING:
    from _csv import Reader


MAX_BYTES = 250_000_000
MAX_LINES = 2_000_000
MAX_CELLS = 50_000_000
_HEADER_WITHIN = 100  # lines
_SEPARATORS = ",;\t| "
_CHUNK = 20_000  # rows held as Python lists at a time
_MOST_VOTES = 20_000  # of one column

Known = Callable[[str], bool]


@dataclass(frozen=True)
class Cells:
    """A table before its columns have a meaning."""

    source: str
    frame: pd.DataFrame  # columns are positions; the index holds line or row numbers
    titles: tuple[str, ...]  # as typed
    header_line: int | None = None  # None for a DataFrame
    separator: str = ","
    overlong: tuple[int, ...] = ()  # lines with more cells than the header, not in `frame`

    @property
    def unit(self) -> str:
        return "row" if self.header_line is None else "line"

    @property
    def header(self) -> str:
        """Where the column names are, for messages."""
        line = "" if self.header_line is None else f", line {self.header_line}"
        return f"{self.source}{line}"


class _Header(NamedTuple):
    line: int
    separator: str
    titles: list[str]
    known: int  # how many of the titles name a column that is looked for
    commented: bool

    @property
    def delimited(self) -> bool:
        """Whether a separator other than spaces sets it apart from a title line."""
        return self.separator != " " and self.known > 1


def column_name(title: str) -> str:
    """`Time (µs)` gives `time_us`."""
    plain = title.casefold().replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.sub(r"[\W_]+", "_", plain).strip("_")


def cells_of_frame(frame: pd.DataFrame) -> Cells:
    """Rows are numbered by position, from 0."""
    named_levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named_levels) if named_levels else frame
    numbered = frame.set_axis(range(frame.shape[1]), axis=1).reset_index(drop=True)
    return Cells("the DataFrame", numbered.dropna(how="all"), tuple(map(str, frame.columns)))


def read_cells(path: Path, is_known: Known, wanted: str) -> Cells:
    """Read a table whose header is the early line that holds the most known column names."""
    text = read_text(path, MAX_BYTES)
    line_count = text.count("\n")
    if line_count > MAX_LINES:
        raise InputError(f"{path} has more than the limit of {MAX_LINES:,} lines; split or thin it")
    found = _find_header(itertools.islice(_lines(text), _HEADER_WITHIN), is_known)
    if found is None:
        cause = "no line near its top names the columns" if text.strip() else "it is empty"
        raise InputError(f"cannot read {path}: {cause}; it needs a header with {wanted}")
    header_line, separator, titles = found.line, found.separator, found.titles
    for number, line in enumerate(itertools.islice(_lines(text), header_line - 1), 1):
        above = next(_reader([line[: csv.field_size_limit()]], separator), [])
        if above and not line.startswith("#"):
            _check_header(path, number, above, found, is_known)
    if line_count * len(titles) > MAX_CELLS:
        raise InputError(f"{path} has more than the limit of {MAX_CELLS:,} cells; drop columns")

    numbers: list[int] = []
    overlong: list[int] = []
    width = len(titles)

    def rows() -> Iterator[list[str]]:
        for number, row in _records(path, text, header_line, separator):
            if not any(map(str.strip, row)) or (row[0].startswith("#") and not found.commented):
                continue
            if _check_header(path, number, row, found, is_known) or row[0].startswith("#"):
                continue
            if len(row) > width and any(map(str.strip, row[width:])):
                overlong.append(number)
                continue
            numbers.append(number)
            yield row if len(row) == width else (row + [""] * width)[:width]

    columns = _columns(rows(), width)
    frame = pd.DataFrame(dict(enumerate(columns)), index=numbers, dtype=object)
    clean = tuple(unescape_cell(title.strip()) for title in titles)
    return Cells(str(path), frame, clean, header_line, separator, tuple(overlong))


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _find_header(lines: Iterable[str], is_known: Known) -> _Header | None:
    readings = (_as_header(number, line, is_known) for number, line in enumerate(lines, 1))
    return max(
        (each for each in readings if each.known),
        key=lambda each: (each.delimited and not each.commented, each.known, not each.commented),
        default=None,
    )


def _as_header(number: int, line: str, is_known: Known) -> _Header:
    """The line under the separator that suits it best."""
    text = line.lstrip("#").strip("\n")[: csv.field_size_limit()]
    readings = []
    for separator in _SEPARATORS:
        titles = next(_reader([text], separator), [])
        known = sum(is_known(column_name(title)) for title in titles)
        readings.append(_Header(number, separator, titles, known, line.startswith("#")))
    return max(readings, key=lambda each: (each.delimited, each.known))


def _reader(lines: Iterable[str], separator: str) -> Reader:
    if separator == " ":  # columns that are lined up with spaces and tabs alike
        lines = (line.replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _check_header(
    path: Path, number: int, row: list[str], header: _Header, is_known: Known
) -> bool:
    """Whether the row repeats the header, as in files joined end to end.

    Another header is refused, since the cells under it mean something else.
    """
    if any(cell[:1].isdigit() for cell in row):
        return False
    names, own = (_names(titles) for titles in (row, header.titles))
    if names == own:
        return True
    prose = header.separator == " " or row[0].startswith("#")
    if prose and len(names) != len(own):
        return False
    if 2 * sum(map(is_known, names)) <= max(header.known, 2):
        return False
    first, second = sorted((number, header.line))
    raise InputError(
        f"{path}: lines {first} and {second} are different headers; "
        "save each table in a file of its own"
    )


def _names(titles: Iterable[str]) -> list[str]:
    return [name for title in titles if (name := column_name(title))]


def _records(path: Path, text: str, after: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(_lines(text), after, None)
    reader = _reader(lines, separator)
    number = after + 1
    unclosed = "a quotation mark opens a cell that swallows the next rows; close or remove it"
    try:
        for row in reader:
            last = after + reader.line_num
            if last > number and _swallows_rows(row, separator):
                raise InputError(f"{path}, line {number}: {unclosed}")
            yield number, row
            number = last + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}; look for an open quote") from error


def _swallows_rows(row: list[str], separator: str) -> bool:
    """Whether an open quotation mark has taken later rows into one cell."""
    inner = (line for cell in row for line in cell.split("\n")[1:])
    return any(line.count(separator) >= max(len(row) - 1, 1) for line in inner)


def _columns(rows: Iterator[list[str]], width: int) -> list[NDArray[Any]]:
    parts: list[list[NDArray[Any]]] = [[np.empty(0, dtype=object)] for _ in range(width)]
    while chunk := list(itertools.islice(rows, _CHUNK)):
        for part, column in zip(parts, np.array(chunk, dtype=object).T, strict=True):
            # Equal cells share one string, which keeps a million rows small.
            codes, cells = pd.factorize(column)
            part.append(
                np.array([unescape_cell(cell.strip()) for cell in cells], dtype=object)[codes]
            )
    return [np.concatenate(part) for part in parts]


def map_cells(column: pd.Series, convert: Callable[[str], object]) -> NDArray[Any]:
    """Convert each distinct cell once. A missing one is an empty string."""
    codes, cells = pd.factorize(column)
    converted = np.array([*(convert(str(cell).strip()) for cell in cells), convert("")], object)
    return np.asarray(converted[codes])


_GROUPED = {
    ",": re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ".": re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SPACED = re.compile(r"(?<=\d)['\u2019\s](?=\d{3}(?!\d))")


def _decimal_marks(cell: str) -> set[str]:
    """The decimal marks under which the cell is a number."""
    return {mark for mark in ".," if not math.isnan(parse_number(cell, mark))}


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
            marks = _decimal_marks(cell)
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
