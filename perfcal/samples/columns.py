"""Tables of calls from anywhere: timings to fit, and shapes to predict."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.messages import Remark
from perfcal.samples.cell_numbers import decimal_mark, map_cells, numbers_of, require_unambiguous
from perfcal.samples.csv_dialect import Cells, Known, cells_of_frame, column_name
from perfcal.samples.table import FLAGS
from perfcal.samples.table_files import read_cells
from perfcal.samples.tools import BATCH_COLUMNS, CBLAS_FLAGS, TRANSPOSE_COLUMNS, number_type
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models.model import builtin_value
from perfcal_runtime.models.schema import BATCH, NUMBER_TYPES, TYPE_FLAG
from perfcal_runtime.records import MAX_SIZE

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
Rows = NDArray[np.intp]

BLAS_DIMS = ("m", "n", "k", "l", "ib")

_FLAG_WORDS = re.compile(r"(?:cblas)?(no|trans|conj|left|right|upper|lower|unit)[a-z_ -]*")
_TRUTH = {"true": "T", "1": "T", "false": "N", "0": "N"}


class Table:
    """Cells whose columns have names. Reading a column notes the rows that it makes unusable."""

    def __init__(
        self, source: Source | Cells, is_known: Known, wanted: str, header: Sequence[str] = ()
    ) -> None:
        if isinstance(source, pd.DataFrame):
            source = cells_of_frame(source)
        elif not isinstance(source, Cells):
            common = {"kernel", "device", *BLAS_DIMS, *FLAGS}
            source = read_cells(Path(source), lambda n: n in common or is_known(n), wanted, header)
        if header and source.header_line is None:
            raise InputError(f"{source.source} names its columns; leave out --header")
        self.cells = source
        self.names = [column_name(title) for title in self.cells.titles]
        self.usable = np.ones(len(self.cells.frame), dtype=bool)
        self._faults: dict[str, list[int]] = defaultdict(list)
        if self.cells.overlong:
            cause = "more cells than the header has columns (a decimal comma needs semicolons)"
            self._faults[cause] = list(self.cells.overlong)
        numeric = [i for i, name in enumerate(self.names) if name in BLAS_DIMS or is_known(name)]
        self.mark, self._mark_is_sure = decimal_mark(
            self.cells, (self.cells.frame[i] for i in numeric)
        )

    def __contains__(self, name: str) -> bool:
        return column_name(name) in self.names

    def __getitem__(self, name: str) -> pd.Series:
        found = [i for i, each in enumerate(self.names) if each == column_name(name)]
        if len(found) > 1:
            found = [i for i in found if self.cells.titles[i] == name]
        if len(found) != 1:
            raise InputError(f"{self.cells.header}: two columns are called {name}; rename one")
        return self.cells.frame[found[0]]

    def title(self, name: str) -> str:
        """A column's name as the table spells it."""
        return self.cells.titles[self.names.index(column_name(name))]

    def require(self, title: str, option: str) -> None:
        """Refuse an option that names a column which is not there."""
        if not column_name(title) or title not in self:
            titles = ", ".join(each for each in self.cells.titles if each)
            raise InputError(
                f"{option}: {self.cells.source} has no column {title!r}; it has {titles}"
            )

    def assign(self, columns: Mapping[str, Any], dropped: Collection[int] = ()) -> None:
        """Add columns, and drop those at some positions.

        A column that already has a new one's name is kept as `table_NAME`.
        """
        taken = set(map(column_name, columns))
        kept = [at for at in range(len(self.names)) if at not in dropped]
        titles = [
            f"table_{self.names[at]}" if self.names[at] in taken else self.cells.titles[at]
            for at in kept
        ]
        values = [*(self.cells.frame[at] for at in kept), *columns.values()]
        frame = pd.DataFrame(dict(enumerate(values)), index=self.cells.frame.index, copy=False)
        self.cells = replace(self.cells, frame=frame, titles=(*titles, *columns))
        self.names = [column_name(title) for title in self.cells.titles]

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        """Forget the other rows, which are no faults."""
        self.cells = replace(self.cells, frame=self.cells.frame[wanted])
        self.usable = self.usable[wanted]

    def numbers(self, position: int) -> NDArray[np.float64]:
        """The numbers of the column at a position, with NaN for its other cells."""
        return numbers_of(self.cells.frame[position], self.mark)

    def rename(self, name: str, new: str, convert: Callable[[str], object] | None = None) -> None:
        """Give a column another title, and with `convert` other cells."""
        cells = map_cells(self[name], convert) if convert else self[name]
        self.assign({new: cells}, [int(self[name].name)])

    def distinct(self, name: str) -> list[str]:
        """The different cells of the first column of this name, apart from the empty one."""
        if name not in self:
            return []
        cells = self.cells.frame[self.names.index(column_name(name))].dropna().unique()
        return list(dict.fromkeys(text for cell in cells if (text := str(cell).strip())))

    def reject(self, rows: Rows, cause: str) -> None:
        rows = rows[self.usable[rows]]
        if rows.size:
            self.usable[rows] = False
            self._faults[cause] += self.cells.frame.index[rows].tolist()

    def left_out(self) -> list[Remark]:
        source, unit = self.cells.source, self.cells.unit
        faults = [Remark(source, tuple(sorted(at)), why, unit) for why, at in self._faults.items()]
        return sorted(faults, key=lambda fault: fault.places)

    def labels(self, name: str, stand_in: str | None, known: Collection[str]) -> NDArray[Any]:
        """The kernel or device of each row, in one spelling whatever its letter case."""
        spellings = {each.casefold(): each for each in known}

        def spell(cell: str) -> str:
            cell = cell or (stand_in or "").strip()
            folded = cell.casefold()
            ours = kernels.find(folded) or re.fullmatch(r"(cpu|cuda|gpu)(-.*)?", folded)
            return cell if cell in known else spellings.setdefault(folded, folded if ours else cell)

        if name not in self:
            return np.full(len(self.usable), spell(""), dtype=object)
        labels = map_cells(self[name], spell)
        if stand_in and len(labels) and not (labels == spell("")).any():
            message = f"{self.cells.source} names each row's {name}, so --{name} is not used"
            warnings.warn(message, ModelWarning, stacklevel=2)
        return labels

    def kernels(self, stand_in: str | None, known: Collection[str]) -> dict[str, Rows]:
        """The rows of each kernel."""
        if "kernel" not in self and not stand_in:
            raise InputError(
                f"{self.cells.header}: there is no kernel column; add one, or give --kernel"
            )
        groups = dict(rows_by_label(self.labels("kernel", stand_in, known)))
        self.reject(groups.pop("", np.empty(0, dtype=np.intp)), "the kernel is empty")
        return groups

    def lacking(self, kernel: Codelet) -> str | None:
        """Why the kernel's shapes cannot be read from these columns, if so."""
        optional = (BATCH,) if kernels.family_of(kernel.name) == "gemm" else ()
        absent = ", ".join(dim for dim in kernel.dims if dim not in self and dim not in optional)
        needed = ", ".join(kernel.dims)
        return f"there is no column {absent}; {kernel.name} needs {needed}" if absent else None

    def sizes(self, dim: str, rows: Rows, least: int) -> NDArray[np.float64]:
        if dim == BATCH and dim not in self:
            return self.batch_sizes(self.batch_column(), rows)
        if not self._mark_is_sure:
            require_unambiguous(self.cells, self[dim].iloc[rows])
        sizes = numbers_of(self[dim].iloc[rows], self.mark)
        good = (sizes >= least) & (sizes <= MAX_SIZE) & (np.floor(sizes) == sizes)
        self.reject(rows[~good], f"{dim} is not a whole number from {least} to 2^53")
        return sizes

    def batch_column(self) -> str | None:
        return next((name for name in BATCH_COLUMNS if name in self), None)

    def batch_sizes(self, name: str | None, rows: Rows) -> NDArray[np.float64]:
        """The number of products in some rows: 1 for an empty cell, or without such a column."""
        if name is None:
            return np.ones(len(rows))
        column = self[name].iloc[rows]
        counts = np.where(map_cells(column, str) == "", 1, numbers_of(column, self.mark))
        whole = (counts >= 1) & (counts <= MAX_SIZE) & (np.floor(counts) == counts)
        self.reject(rows[~whole], f"{name} is not a whole number from 1 to 2^53")
        return counts

    def flags(self, kernel: Codelet, rows: Rows) -> dict[str, NDArray[Any]]:
        """The kernel's flags that the table has, as text. An empty cell gives an empty string."""
        flags: dict[str, NDArray[Any]] = {}
        for flag in (*kernel.flags, IMPLEMENTATION_FLAG):
            read = _flag_reader(kernel, flag, self.mark)
            for name in self.flag_columns(kernel, flag):
                values = map_cells(self[name].iloc[rows], read)
                earlier = flags.get(flag, values)
                flags[flag] = np.where(earlier == "", values, earlier)
            if flag in flags:
                allowed = "a number" if flag == "beta" else " or ".join(kernel.flags.get(flag, ()))
                self.reject(rows[pd.isna(flags[flag])], f"{flag} is not {allowed}")
        return flags

    def flag_columns(self, kernel: Codelet, flag: str) -> list[str]:
        """The columns that may give a flag. In each row, the first that is filled in counts.

        BLAS calls the transpose of a routine that has only one `trans` or `transa`, and tools
        do not keep to that.
        """
        names = [flag] if flag in self else []
        transpose = TRANSPOSE_COLUMNS.fullmatch(flag)
        if transpose and kernels.find(kernel.name):
            operands = {transpose[1]} if "transb" in kernel.flags else {"", "a"}
            matches = filter(None, map(TRANSPOSE_COLUMNS.fullmatch, self.names))
            names += [each[0] for each in matches if each[1] in operands and each[0] != flag]
        return names


def rows_by_label(labels: NDArray[Any]) -> Iterator[tuple[str, Rows]]:
    yield from pd.Series(labels, dtype=object).groupby(labels, sort=False).indices.items()


def _flag_reader(kernel: Codelet, flag: str, mark: str) -> Callable[[str], str | None]:
    allowed = kernel.flags.get(flag, ())
    builtin = kernels.find(kernel.name)

    def read(cell: str) -> str | None:
        if not cell or cell in allowed:
            return cell
        if flag == TYPE_FLAG and (known := number_type(cell)) and (builtin or known in allowed):
            return known if known in (*NUMBER_TYPES, *allowed) else ""
        if builtin is None or flag not in builtin.flags:
            return next((each for each in allowed if each.casefold() == cell.casefold()), cell)
        if words := _FLAG_WORDS.fullmatch(cell.casefold()):
            cell = words[1][0]
        elif flag == "beta":
            # A complex number is written `1+2i`, `(1: 2)` or `(1,2)`.
            cell = re.sub(r"^\((.+?)\s*[:,]\s*[-+]?(.+)\)$", r"\1+\2j", cell)
            cell = re.sub(r"(?<=\d)i$", "j", cell)
        elif cell.removesuffix(".0") in CBLAS_FLAGS:
            cell = CBLAS_FLAGS[cell.removesuffix(".0")]
        elif flag.startswith("trans"):
            cell = _TRUTH.get(cell.casefold(), cell)
        try:
            return builtin_value(kernel.name, flag, cell.replace(mark, "."), builtin.flags[flag])
        except InputError:
            return None

    return read


def described(name: str, dims: Sequence[str], flags: Mapping[str, Sequence[str]]) -> Codelet:
    """A kernel that is known by its columns alone."""
    return Codelet(name=name, modes=(), dims=tuple(dims), flags=flags)
