"""Finds the header and the rows of a table in text, as people save it or a program prints it.

The csv module splits the lines. Titles, comments, rules and messages may stand among them.
"""

from __future__ import annotations

import csv
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
import pandas as pd

from perfcal.samples.tools import UNKNOWN_TOOL, Tool
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.records import unescape_cell

MAX_BYTES = 250_000_000
MAX_LINES = 2_000_000
MAX_CELLS = 50_000_000
MAX_COLUMNS = 1000
_HEADER_WITHIN = 100  # lines

#: The separator of printed columns whose titles have blanks in them, such as `ref time (s)`.
_WIDE = "  "
_BLANKS = (_WIDE, " ")
#: In order of preference. A comma beside one of the first three is part of a number.
_SEPARATORS = (";", "\t", "|", ",", *_BLANKS)
_NUMBER = re.compile(r"\s*[-+]?\d+(?:[.,]\d{3})*(?:[.,]\d*)?(?:[eE][-+]?\d+)?\s*")
_WORD_GAP = re.compile(r"[\s,;|]+")
_RULE = re.compile(r"[\s:+|]*[-=]{3}[-=\s:+|]*")
_LINE_COUNTER = re.compile(r"^\s*\[\d+\]:")

Known = Callable[[str], bool]


@dataclass(frozen=True)
class Cells:
    """A table before its columns have a meaning."""

    source: str
    frame: pd.DataFrame  # columns are positions; the index holds line or row numbers
    titles: tuple[str, ...]  # as typed
    header_line: int | None = None  # None for a DataFrame, and 0 where `--header` stands in
    separator: str = ","
    overlong: tuple[int, ...] = ()  # lines with more cells than the header, not in `frame`
    heading: str = ""  # the text above the header
    repeated_headers: tuple[int, ...] = ()  # their lines, as in files joined end to end
    sizes: tuple[str, ...] = ()  # the titles of the problem's sizes, where the file tells them
    tool: Tool = UNKNOWN_TOOL

    @property
    def unit(self) -> str:
        return "row" if self.header_line is None else "line"

    @property
    def header(self) -> str:
        """Where the column names are, for messages."""
        return f"{self.source}, line {self.header_line}" if self.header_line else self.source


class _Header(NamedTuple):
    line: int
    separator: str
    titles: list[str]
    known: int  # how many of the titles name a column that is looked for
    commented: bool = False
    rank: tuple[int, ...] = ()  # the highest of all possible headers is taken


def column_name(title: str) -> str:
    """`Time (µs)` gives `time_us`, and `[0]:transA` gives `transa`."""
    plain = _LINE_COUNTER.sub("", title).casefold().replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.sub(r"[\W_]+", "_", plain).strip("_")


def require_within_limits(source: object, rows: int, columns: int) -> None:
    limits = {"lines": MAX_LINES, "columns": MAX_COLUMNS, "cells": MAX_CELLS}
    for (unit, limit), count in zip(limits.items(), (rows, columns, rows * columns), strict=True):
        if count > limit:
            raise InputError(f"{source} is past the limit of {limit:,} {unit}; split or thin it")


def cells_of_frame(frame: pd.DataFrame, source: str = "the DataFrame") -> Cells:
    """Rows are numbered by position, from 0."""
    require_within_limits(source, 0, frame.shape[1])
    named_levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named_levels) if named_levels else frame
    numbered = frame.set_axis(range(frame.shape[1]), axis=1).reset_index(drop=True)
    return Cells(source, numbered.dropna(how="all"), tuple(map(str, frame.columns)))


def cells_of_text(
    path: Path, text: str, is_known: Known, wanted: str, names: Sequence[str] = ()
) -> Cells:
    """Read a table whose header is `names`, or an early line with known column names."""
    if not text.strip():
        raise InputError(f"cannot read {path}: it is empty; it needs a header with {wanted}")
    early = list(islice(_lines(text), 2 * _HEADER_WITHIN))
    header = _given_header(path, early, names) if names else _find_header(early, is_known)
    if header is None:
        raise InputError(
            f"cannot read {path}: there is no header that names each cell of the rows; "
            f"it needs a header with {wanted}"
        )
    require_within_limits(path, text.count("\n"), len(header.titles))
    heading = early[: max(header.line - 1, 0)]
    for number, line in enumerate(heading, 1):
        if not line.startswith("#"):
            _is_header(path, number, _split(line, header.separator), header, is_known)

    titles = header.titles
    first = [row for _, row in islice(_rows(path, text, header, is_known, []), _HEADER_WITHIN)]
    if not names and _starts_with_index(first, len(titles)):
        titles = ["", *titles]
        message = f"{path}: each row has one cell more than the header; the first is its row index"
        warnings.warn(message, ModelWarning, stacklevel=2)
    repeated: list[int] = []
    frame, overlong = _frame(_rows(path, text, header, is_known, repeated), len(titles))
    return Cells(
        source=str(path),
        frame=frame,
        titles=tuple(unescape_cell(_LINE_COUNTER.sub("", title).strip()) for title in titles),
        header_line=header.line,
        separator=header.separator,
        overlong=tuple(overlong),
        heading="".join(heading),
        repeated_headers=tuple(repeated),
    )


def _lines(text: str) -> Iterator[str]:
    """Unlike `str.splitlines`, this makes no copy of the text, and breaks at line ends only."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _split(line: str, separator: str) -> list[str]:
    line = line[: csv.field_size_limit()]
    if separator == _WIDE:
        line, separator = re.sub(r"\s{2,}", "\t", line.strip()), "\t"
    elif separator == " ":  # columns are lined up with spaces and tabs alike
        line = line.replace("\t", " ").strip()
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _count_numbers(cells: Iterable[str]) -> int:
    return sum(map(bool, map(_NUMBER.fullmatch, cells)))


def _titles(cells: list[str], separator: str) -> list[str]:
    """A header's cells. Between blanks, a unit in brackets belongs to the word before it."""
    titles: list[str] = []
    for cell in cells:
        if separator == " " and titles and re.fullmatch(r"\(.*\)|\[.*\]", cell):
            titles[-1] += f" {cell}"
        else:
            titles.append(cell)
    return titles


def _find_header(lines: Sequence[str], is_known: Known) -> _Header | None:
    found = (each for separator in _SEPARATORS for each in _headers(lines, separator, is_known))
    return max(found, key=lambda each: each.rank, default=None)


def _headers(lines: Sequence[str], separator: str, is_known: Known) -> Iterator[_Header]:
    """The lines that may be the header under a separator.

    Best is a line outside comments with several known names between real separators. Next count a
    row below with as many cells, and the number of known names. The rest of a rank breaks ties.
    """
    rows = [_split(line.lstrip("#"), separator) for line in lines]
    numbers = list(map(_count_numbers, rows))
    data = [at for at, line in enumerate(lines) if numbers[at] and not line.startswith("#")]
    # A word that several rows of numbers have, such as a unit, is a cell and not a title.
    in_rows = Counter(cell for row in {frozenset(rows[at]) for at in data} for cell in row)
    for at, row in enumerate(rows[:_HEADER_WITHIN]):
        titles, commented = _titles(row, separator), lines[at].startswith("#")
        names = {column_name(each) for each in titles if not numbers[at] or in_rows[each] < 2}
        known, words = sum(map(is_known, names)), len(" ".join(titles).split())
        if not known or (separator == _WIDE and words == len(titles)):
            continue
        misfits = {below: abs(len(rows[below]) - len(titles)) for below in data if below > at}
        misfit = min(misfits.values(), default=1)
        if len(titles) == 1:
            possible = separator == "," and (misfit == 0 or words == 1)
        else:  # any sentence splits at blanks, so there the rows must have about as many cells
            possible = separator not in _BLANKS or misfit <= 1
        if possible:
            plain = separator not in _BLANKS and known > 1 and not commented
            most = max((numbers[below] for below in misfits if not misfits[below]), default=0)
            rank = (plain, misfit == 0, known, not commented, not numbers[at], most, -words)
            yield _Header(at + 1, separator, titles, known, commented, rank)


def _given_header(path: Path, lines: Sequence[str], names: Sequence[str]) -> _Header:
    """`names`, with the first separator that gives most lines of numbers a cell for each."""
    numeric = [line for line in lines if not line.startswith("#") and re.search(r"\d", line)]
    for separator in (each for each in _SEPARATORS if each != _WIDE):
        width = mode([len(_split(line.strip(), separator)) for line in numeric] or [0])
        if width > len(names):
            message = f"{path}: --header names only the first {len(names)} of {width} columns"
            warnings.warn(message, ModelWarning, stacklevel=2)
        if width >= len(names):
            return _Header(0, separator, [*names, *[""] * (width - len(names))], len(names))
    raise InputError(f"--header names {len(names)} columns, but the rows of {path} have fewer")


def _rows(
    path: Path, text: str, header: _Header, is_known: Known, repeated: list[int]
) -> Iterator[tuple[int, list[str]]]:
    """The rows under the header, with their lines. Those of its repeats are added to `repeated`."""
    model: Sequence[str] = ()  # the latest row that had a cell for each title
    for number, row in _records(path, text, header):
        comment = bool(row) and row[0].startswith("#")
        joined = "".join(row).strip()
        if not joined or _RULE.fullmatch(joined) or (comment and not header.commented):
            continue
        if _is_header(path, number, row, header, is_known):
            repeated.append(number)
        elif not comment:
            model = row if len(row) == len(header.titles) else model
            if model is row or not _is_prose(row, model, header.separator):
                yield number, row


def _records(path: Path, text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Except between blanks, a quoted cell may hold line ends, but no line that is like a row."""
    separator, number = header.separator, header.line + 1
    lines = islice(_lines(text), header.line, None)
    if separator in _BLANKS:
        yield from enumerate((_split(line, separator) for line in lines), number)
        return
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            further = "".join(row).split("\n")[1:]
            if any(line.count(separator) >= max(len(row) - 1, 1) for line in further):
                raise csv.Error("a quotation mark opens a cell that swallows the next rows")
            yield number, row
            number += 1 + len(further)
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}; close or remove the quote") from error


def _is_prose(row: Sequence[str], model: Sequence[str], separator: str) -> bool:
    """Whether a line is a program's message: mostly words, also where a `model` row has numbers."""
    words = _WORD_GAP.split(" ".join(row).strip())
    if separator == " " and model:
        placed = [cell for cell, own in zip(row, model, strict=False) if _NUMBER.fullmatch(own)]
        like_a_row = 2 * _count_numbers(placed) >= max(len(placed), 1)
    else:
        like_a_row = len(words) == len(row) > 1 or _count_numbers(row) > 0
    return not like_a_row and 2 * _count_numbers(words) < len(words)


def _is_header(path: Path, number: int, row: list[str], header: _Header, is_known: Known) -> bool:
    """Whether the row repeats the header, as in files joined end to end.

    Another header is refused, since the cells under it mean something else.
    """
    if any(cell[:1].isdigit() for cell in row):
        return False
    both = (_titles(row, header.separator), header.titles)
    names, own = (list(filter(None, map(column_name, titles))) for titles in both)
    if names == own:
        return True
    prose = header.separator in _BLANKS or "".join(row).startswith("#")
    if prose and len(names) != len(own):
        return False
    if 2 * sum(map(is_known, names)) <= max(header.known, 2):
        return False
    if not header.line:
        raise InputError(f"{path}, line {number}: the table has a header; leave out --header")
    first, second = sorted((number, header.line))
    raise InputError(
        f"{path}: lines {first} and {second} are different headers; "
        "save each table in a file of its own"
    )


def _starts_with_index(rows: Sequence[list[str]], width: int) -> bool:
    """Whether the rows start with a label that has no title, as R writes them."""
    if len(rows) < 2 or any(len(row) != width + 1 for row in rows):
        return False
    labels = {row[0].strip() for row in rows}
    # Without a decimal point anywhere, the further cell may come from a decimal comma.
    has_point = any("." in cell and _NUMBER.fullmatch(cell) for row in rows for cell in row)
    distinct = len(labels) == len(rows) and all(map(str.isdecimal, labels))
    return has_point and distinct and any(row[-1].strip() for row in rows)


def _frame(rows: Iterable[tuple[int, list[str]]], width: int) -> tuple[pd.DataFrame, list[int]]:
    """The rows by their lines, and the lines of those that have too many cells."""
    # Equal cells share one string, which keeps a million rows small.
    clean = lru_cache(maxsize=100_000)(lambda cell: unescape_cell(cell.strip()))
    cells: list[str] = []
    lines, overlong = [], []
    for number, row in rows:
        if any(map(str.strip, row[width:])):
            overlong.append(number)
        else:
            lines.append(number)
            cells += map(clean, row[:width] + [""] * (width - len(row)))
    grid = np.array(cells, dtype=object).reshape(-1, width)
    return pd.DataFrame(grid, index=lines, dtype=object, copy=False), overlong
