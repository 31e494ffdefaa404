"""Reading Matrix Market, Harwell-Boeing and Rutherford-Boeing files.

SciPy's Matrix Market reader ignores whatever follows the digits that it understands, so it takes
`1,5` and `1.5D+03` for 1 and 1.5. Here a line is read in full or refused. SciPy also refuses
symmetric Harwell-Boeing files, whose header is:

    title
    numbers of lines: in all, of pointers, of indices, of values, and perhaps of right-hand sides
    type (such as RSA), rows, columns, entries
    Fortran formats of the pointers, the indices and the values
    a line about the right-hand sides, if there are any
"""

from __future__ import annotations

import bz2
import gzip
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from perfcal_runtime.errors import InputError

#: Rows. METIS and SciPy's graph routines count them in 32 bits.
MAX_ORDER = 2**31 - 1
#: Characters in a line.
MAX_LINE = 1 << 16
_BANNER = "%%MatrixMarket matrix coordinate real symmetric"


class Lines:
    """A file's lines, and the place that has been reached in them."""

    def __init__(self, path: Path, stream: IO[str]) -> None:
        self.path, self._stream = path, stream
        self.number, self.text = 0, ""

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(MAX_LINE):
            self.number, self.text = self.number + 1, line
            if len(line) == MAX_LINE:
                raise self.error(f"a line of under {MAX_LINE:,} characters")
            yield line

    def error(self, expected: str) -> InputError:
        found = self.text.strip()
        shown = repr(found[:60]) + ("..." if len(found) > 60 else "")
        return InputError(f"{self.path}, line {self.number}: expected {expected}, found {shown}")

    def cut_short(self, missing: str) -> InputError:
        return InputError(f"{self.path} ends before {missing}: it was cut short, so copy it again")

    def no_values(self) -> InputError:
        return InputError(
            f"{self.path} holds only a pattern, with no values to factorise: give it some in "
            "Python, or choose a real or complex matrix"
        )

    def require_order(self, rows: int, columns: int) -> None:
        if rows != columns:
            raise InputError(f"{self.path} must be square, and is {rows} x {columns}")
        if not 0 <= rows <= MAX_ORDER:
            raise self.error(f"an order from 0 to {MAX_ORDER:,}")


class Listing(NamedTuple):
    """Entries as a file lists them, counted from 1."""

    order: int
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    values: NDArray[Any]
    symmetry: str  # general, symmetric, hermitian or skew-symmetric


def assemble(listing: Listing, path: Path) -> Any:
    order, rows, columns, values, symmetry = listing
    outside = (np.minimum(rows, columns) < 1) | (np.maximum(rows, columns) > order)
    if outside.any():
        at = outside.argmax()
        raise InputError(
            f"{path}: entry {at + 1} is at row {rows[at]}, column {columns[at]}, outside the "
            f"matrix: rows and columns count from 1 to {order}"
        )
    if symmetry != "general":
        _require_one_triangle(listing, path)
        off = rows != columns
        mirrored = values[off].conj() if symmetry == "hermitian" else values[off]
        values = np.concatenate([values, -mirrored if symmetry == "skew-symmetric" else mirrored])
        rows, columns = np.concatenate([rows, columns[off]]), np.concatenate([columns, rows[off]])
    return scipy.sparse.coo_array((values, (rows - 1, columns - 1)), shape=(order, order))


def _require_one_triangle(listing: Listing, path: Path) -> None:
    """Refuse a symmetric file that lists both triangles, since mirroring would double them."""
    rows, columns, base = listing.rows, listing.columns, listing.order + 1
    twice = np.intersect1d(
        (rows * base + columns)[rows > columns], (columns * base + rows)[rows < columns]
    )
    if len(twice):
        row, column = divmod(int(twice[0]), base)
        raise InputError(
            f"{path} is marked {listing.symmetry}, which lists one triangle, but it has both "
            f"({row}, {column}) and ({column}, {row}): mark it general, or drop one triangle"
        )


_FIELDS = ("real", "double", "integer", "complex")
_MATRIX_MARKET_SYMMETRIES = ("general", "symmetric", "hermitian", "skew-symmetric")


def read_matrix_market(lines: Lines) -> Listing:
    layout, field, symmetry = _banner(lines)
    # Fortran writes an exponent with a D.
    body = (text for line in lines if (text := line.partition("%")[0].strip().lower()))
    body = (text.replace("d", "e") for text in body)
    listed = layout == "coordinate"
    order, count = _sizes(lines, body, listed)
    if not listed:
        side = order - (symmetry == "skew-symmetric")
        count = order * order if symmetry == "general" else side * (side + 1) // 2
    names = ["row", "column"] if listed else []
    names += ["real part", "imaginary part"] if field == "complex" else ["value"]
    table = _table(lines, body, names, count)
    if field == "complex":
        values = np.empty(count, complex)
        values.real, values.imag = table["real part"], table["imaginary part"]
    else:
        values = table["value"]
    if listed:
        return Listing(order, table["row"], table["column"], values, symmetry)
    if symmetry == "general":
        columns, rows = np.divmod(np.arange(count), max(order, 1))
    else:
        columns, rows = np.triu_indices(order, symmetry == "skew-symmetric")
    return Listing(order, rows + 1, columns + 1, values, symmetry)


def _banner(lines: Lines) -> tuple[str, str, str]:
    words = next((line for line in lines if line.strip()), "").lower().split()
    if not words:
        raise InputError(f"{lines.path} is empty: it needs a first line such as {_BANNER}")
    if len(words) != 5 or [words[0].lstrip("%"), words[1]] != ["matrixmarket", "matrix"]:
        raise lines.error(f"a banner such as {_BANNER!r} (other formats need .gz, .bz2 or .rsa)")
    layout, field, symmetry = words[2:]
    if field == "pattern":
        raise lines.no_values()
    for word, known in (
        (layout, ("coordinate", "array")),
        (field, _FIELDS),
        (symmetry, _MATRIX_MARKET_SYMMETRIES),
    ):
        if word not in known:
            raise lines.error(f"one of {', '.join(known)} in place of {word[:20]!r}")
    return layout, field, symmetry


def _sizes(lines: Lines, body: Iterator[str], listed: bool) -> tuple[int, int]:
    words = next(body, "").split()
    if not words:
        raise lines.cut_short("the line with its sizes")
    if len(words) != 2 + listed or not all(word.isdecimal() and len(word) < 19 for word in words):
        raise lines.error("the numbers of rows, columns" + (" and entries" if listed else ""))
    lines.require_order(int(words[0]), int(words[1]))
    return int(words[0]), int(words[-1])


def _table(lines: Lines, body: Iterator[str], names: list[str], count: int) -> NDArray[Any]:
    """Parse the entries. NumPy reads a line at a time, so `lines` stops at a faulty one."""
    dtype = np.dtype([(name, np.int64 if name in ("row", "column") else float) for name in names])
    table, wanted = np.empty(0, dtype), itertools.islice(body, count)
    if (first := next(wanted, None)) is not None:
        try:
            table = np.loadtxt(itertools.chain([first], wanted), dtype, comments=None, ndmin=1)
        except InputError:
            raise
        except ValueError:
            expected = f"{', '.join(names)} with spaces between, and a point for decimals"
            raise lines.error(expected) from None
    if len(table) < count:
        raise lines.cut_short(f"entry {len(table) + 1:,} of the {count:,} that it announces")
    if next(body, None) is not None:
        raise lines.error(f"no more than the {count:,} entries that the file announces")
    return table


Number = TypeVar("Number", int, float)

_HARWELL_BOEING_SYMMETRIES = {
    "S": "symmetric",
    "H": "hermitian",
    "Z": "skew-symmetric",
    "U": "general",
    "R": "general",
}
_COUNTS = re.compile(r"\s*(\d{1,18}\s+){4}(\d{1,18})?\s*")
_TYPE = re.compile(r"\s*([RCIP])([SHZUR])([AE])\s+(\d{1,18})\s+(\d{1,18})\s+(\d{1,18})\s.*", re.S)
_FORMAT = re.compile(r"\((?:(\d)P,?)?([1-9]\d{0,2})?[IEDFG]S?([1-9]\d?)(?:\.(\d\d?)(?:E\d)?)?\)")
_REAL = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[ED]([+-]?\d+)|([+-]\d+))?")


class _Format(NamedTuple):
    scale: int
    fields: int  # in a line
    width: int
    decimals: int

    def real(self, text: str) -> float:
        """Fortran may leave out the point, and the letter of an exponent."""
        if (match := _REAL.fullmatch(text.upper())) is None:
            raise ValueError(text)
        exponent = int(match[2] or match[3] or -self.scale)
        return float(f"{match[1]}e{exponent - (0 if '.' in match[1] else self.decimals)}")


def read_harwell_boeing(lines: Lines) -> Listing:
    rest = iter(lines)
    _header_line(lines, rest)
    if (counts := _COUNTS.fullmatch(_header_line(lines, rest))) is None:
        raise lines.error("the four or five counts of lines of a Harwell-Boeing header")
    if (kind := _TYPE.fullmatch(_header_line(lines, rest))) is None:
        raise lines.error("a type such as RSA, then the numbers of rows, columns and entries")
    if kind[1] == "P":
        raise lines.no_values()
    if kind[3] == "E":
        raise InputError(f"{lines.path} lists finite elements: assemble them into one matrix first")
    order, count = int(kind[4]), int(kind[6])
    lines.require_order(order, int(kind[5]))
    formats = [
        _Format(int(scale or 0), int(fields or 1), int(width), int(decimals or 0))
        for scale, fields, width, decimals in _FORMAT.findall(
            _header_line(lines, rest).replace(" ", "")
        )
    ]
    if len(formats) < 3:
        raise lines.error("three Fortran formats, such as (16I5) (16I5) (4E20.12)")
    if int(counts[2] or 0):
        _header_line(lines, rest)

    pointers = np.array(_fields(lines, formats[0], order + 1, "column pointers", _index))
    if pointers[0] != 1 or pointers[-1] != count + 1 or (np.diff(pointers) < 0).any():
        raise lines.error(f"column pointers that rise from 1 to {count + 1}")
    rows = np.array(_fields(lines, formats[1], count, "row indices", _index), np.int64)
    parts = 2 if kind[1] == "C" else 1
    values = np.array(_fields(lines, formats[2], parts * count, "values", formats[2].real), float)
    columns = np.repeat(np.arange(1, order + 1), np.diff(pointers))
    values = values.view(complex) if parts == 2 else values
    return Listing(order, rows, columns, values, _HARWELL_BOEING_SYMMETRIES[kind[2]])


def _header_line(lines: Lines, rest: Iterator[str]) -> str:
    if (line := next(rest, None)) is None:
        raise lines.cut_short("its Harwell-Boeing header does")
    return line.upper()


def _index(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise ValueError(text)
    return int(text)


def _fields(
    lines: Lines, layout: _Format, count: int, what: str, parse: Callable[[str], Number]
) -> list[Number]:
    found: list[Number] = []
    filled = (line for line in lines if line.strip())
    while len(found) < count:
        if (line := next(filled, None)) is None:
            raise lines.cut_short(f"its {count:,} {what} do")
        wanted, width = min(layout.fields, count - len(found)), layout.width
        if not line.endswith("\n") and len(line) < wanted * width:
            raise lines.cut_short(f"the last of its {what} does")
        # Full fields touch, and some writers (SciPy is one) do not keep to the width they state.
        if len(texts := line.split()) != wanted:
            texts = [line[at : at + width].strip() for at in range(0, wanted * width, width)]
        try:
            found += map(parse, texts)
        except ValueError:
            raise lines.error(f"{wanted} {what}, each {width} characters wide") from None
    return found


_OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".bz2": bz2.open}
_HARWELL_BOEING = {".hb", ".rb"} | {f".{a}{b}{c}" for a in "rcip" for b in "suhzr" for c in "ae"}


def read_matrix(path: Path) -> Any:
    """A SciPy array in COO form, with both triangles. The file's name tells its format."""
    name = Path(path.name.lower())
    opener = _OPENERS.get(name.suffix)
    suffix = Path(name.stem).suffix if opener else name.suffix
    if suffix in (".tar", ".tgz", ".zip"):
        raise InputError(f"{path} is an archive: unpack it, and give the .mtx file that is in it")
    read = read_harwell_boeing if suffix in _HARWELL_BOEING else read_matrix_market
    try:
        # A stray byte in a comment should not cost the whole file.
        with (opener or open)(path, "rt", encoding="utf-8-sig", errors="replace") as stream:
            return assemble(read(Lines(path, stream)), path)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None)
        advice = "check the path" if cause else "copy or compress it again"
        raise InputError(f"cannot read {path}: {cause or error}; {advice}") from error
