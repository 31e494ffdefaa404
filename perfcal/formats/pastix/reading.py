"""Importing a PaStiX `perf.h`, a model CSV, or a raw log of kernel times."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from perfcal.files import read_text
from perfcal.fit.entries import fit_entries
from perfcal.formats.base import ForeignModel
from perfcal.formats.pastix.formulas import (
    CSV_FORMULAS,
    HEADER_FORMULAS,
    LOG_KERNELS,
    NOT_MEASURED,
    PRECISIONS,
    PastixFormula,
    is_low_rank,
)
from perfcal.messages import Remarks
from perfcal.samples.cell_numbers import numbers_of, parse_number
from perfcal.samples.columns import Table
from perfcal.samples.csv_dialect import MAX_BYTES as MAX_LOG_BYTES
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG
from perfcal_runtime.devices.cuda.kind import CUDA
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.classic import (
    NEVER_CHOSEN,
    Macros,
    entry_of_coefficients,
    file_of_entries,
)
from perfcal_runtime.models.schema import Entry

MAX_BYTES = 1_000_000  # of a model CSV, which has at most 68 different lines
CSV_LINE = re.compile(r'^[ "]*\d[ "]*([;,\t])[ "]*(?:gemm|trsm|\w\wtrf)', re.I | re.M)

_PRECISION = re.compile(r"precision\D{0,9}([0-3])\b")
_LOW_RANK = "a low-rank kernel's time depends on ranks, which are not recorded"
# The kernels on one block are plain BLAS calls, so they become the main variants.
_PREFERRED = ("gemmblok2d2d", "gemmcblk2d2d", "trsmblok2d", "trsmcblk2d")


def _entry(
    formula: PastixFormula, kernel: str, device: str, values: Sequence[float], source: str
) -> Entry:
    dims = sorted(formula.dims, key="mnk".index)
    seconds = dict(zip(formula.terms, values, strict=True))
    if formula.family == "getrf":
        dims = ["m", "n"]  # PaStiX's are square, and a taller one costs in proportion
        seconds = dict(zip(("1", "n", "m*n", "m*n^2"), values, strict=True))
    return entry_of_coefficients(kernel, device, dims, seconds, source)


def read_perf_header(path: Path, device: str | None) -> ForeignModel:
    """Double precision, as PaStiX takes it, unless perfcal wrote the header and says otherwise."""
    macros = Macros(path)
    entries, left_out = [], Remarks()
    for prefix, formula in HEADER_FORMULAS.items():
        kernel = macros.text(f"PERFCAL_{prefix}_KERNEL", f"d{formula.family}")
        if prefix == "POTRF" and "POTRF_A" not in macros:
            prefix = "POF"
        values = macros.coefficients(prefix, len(formula.terms))
        if values and kernel:
            entries.append(_entry(formula, kernel, device or "cpu", values, "PaStiX perf.h"))
        else:
            left_out.add(path, f"{prefix} is {'marked ' + NOT_MEASURED if values else 'absent'}")
    file = file_of_entries(entries)
    return ForeignModel(format="PaStiX perf.h", file=file, left_out=left_out.as_list())


def read_model_csvs(paths: Sequence[Path], device: str | None) -> ForeignModel:
    left_out = Remarks()
    entries = [entry for path in paths for entry in _csv_entries(path, device, left_out)]
    file = file_of_entries(entries)
    return ForeignModel(format="PaStiX model CSV", file=file, left_out=left_out.as_list())


def _csv_entries(path: Path, device: str | None, left_out: Remarks) -> Iterator[Entry]:
    text = read_text(path, MAX_BYTES)
    first = CSV_LINE.search(text)
    lines = [(n, line) for n, line in enumerate(text.split("\n")) if line.strip(' ";,\t')]
    name_at, title = next(((n, line) for n, line in lines if line.lstrip('" ')[0] != "#"), (0, ""))
    device = device or _device_in(f"{path.name} {title}")
    # PaStiX takes the first line for the name, whatever it holds. A line of coefficients is kept.
    skipped = name_at if CSV_LINE.match(title) else name_at + 1
    slots = _slots(path, text, skipped, first[1] if first else ";", left_out)
    seen: dict[str, list[list[float]]] = {}
    for letter, name in sorted(slots, key=lambda slot: (slot[0], _preference(slot[1]))):
        formula, values = CSV_FORMULAS[name], slots[letter, name]
        kernel = letter + formula.family
        earlier = seen.setdefault(kernel, [])
        if values not in earlier:
            entry = _entry(formula, kernel, device, values, f"PaStiX {name}")
            variant = {IMPLEMENTATION_FLAG: name} if earlier else {}
            yield msgspec.structs.replace(entry, variant=variant)
            earlier.append(values)


def _device_in(text: str) -> str:
    """The first of the words CPU and GPU decides, since a node may well be called gpu03."""
    word = re.search(r"(?<![a-z])([cg])pu(?![a-z\d])", text.lower())
    on_gpu = word[1] == "g" if word else re.search("gpu|cuda|nvidia|tesla", text.lower())
    return CUDA.name if on_gpu else "cpu"


def _preference(name: str) -> int:
    return _PREFERRED.index(name) if name in _PREFERRED else len(_PREFERRED)


def _slots(
    path: Path, text: str, skipped: int, separator: str, left_out: Remarks
) -> dict[tuple[str, str], list[float]]:
    """The coefficients for each precision and kernel. A later line replaces an earlier one."""
    slots = {}
    lines = text.split("\n")
    for index, line in enumerate(lines[skipped:], skipped):
        row = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])
        cells = [cell.strip().lower() for cell in row]
        if not any(cells) or cells[0].startswith("#"):
            continue
        digit, name, *numbers = [*cells, ""]
        count = len(CSV_FORMULAS[name].terms) if name in CSV_FORMULAS else 0
        values = [parse_number(cell, "," if "," in cell else ".") for cell in numbers[:count]]
        if digit not in ("0", "1", "2", "3") or not count:
            cause = "expected a digit from 0 to 3, then one of PaStiX's kernel names"
        elif NOT_MEASURED in lines[index - 1] or NEVER_CHOSEN in values:
            cause = f"marked {NOT_MEASURED}"
        elif is_low_rank(name):
            cause = _LOW_RANK
        elif len(values) < count or not all(abs(value) < NEVER_CHOSEN for value in values):
            cause = f"{name} needs {count} coefficients that are numbers"
        elif not any(values):
            cause = "every coefficient is 0"
        else:
            slots[PRECISIONS[int(digit)], name] = values
            continue
        left_out.add(path, cause, index + 1)
    return slots


def read_log(path: Path, device: str | None) -> ForeignModel:
    """A `Kernel;M;N;K;Time` table, below comments that give its device and precision."""
    table = Table(path, "time".__eq__, "Kernel;M;N;K;Time")
    if not all(name in table for name in ("kernel", "m", "n", "k", "time")):
        raise InputError(f"{table.cells.header}: expected the header Kernel;M;N;K;Time")
    letter, stated = _log_heading(path, table.cells.header_line or 0)
    samples = _log_samples(table, letter, device or stated)
    dims = {kernel: ("n",) for kernel in set(samples.kernel) if kernel.endswith(("hetrf", "pxtrf"))}
    entries = [
        msgspec.structs.replace(entry, source="PaStiX log")
        for entry in fit_entries(samples, dims=dims)
    ]
    file = file_of_entries(entries)
    return ForeignModel(format="PaStiX log", file=file, samples=samples, left_out=table.left_out())


def _log_heading(path: Path, header_line: int) -> tuple[str, str]:
    """The precision's letter and the device, which logs joined end to end must share."""
    lines = read_text(path, MAX_LOG_BYTES).lower().split("\n")
    comments = {at: line for at, line in enumerate(lines, 1) if line.lstrip('" ').startswith("#")}
    top = " ".join(line for at, line in comments.items() if at < header_line)
    precision = _PRECISION.search(top) or re.search(r"\b([0-3])\b", top)
    if precision is None:
        raise InputError(
            f"{path}: no comment gives the precision; put a line such as `# Precision: 1` "
            "above the header (0 s, 1 d, 2 c, 3 z)"
        )
    device = _device_in(top)
    for at, line in comments.items():
        other_device = re.search("[cg]pu model", line) and _device_in(line) != device
        if other_device or any(digit != precision[1] for digit in _PRECISION.findall(line)):
            raise InputError(
                f"{path}, line {at}: a log of another device or precision begins here; "
                "import each from a file of its own"
            )
    return PRECISIONS[int(precision[1])], device


def _log_samples(table: Table, letter: str, device: str) -> pd.DataFrame:
    numbers, seconds = (numbers_of(table[name], table.mark) for name in ("kernel", "time"))
    known = np.isin(numbers, list(LOG_KERNELS))
    table.reject(np.flatnonzero(~known), "not the number of a factorisation, a trsm or a gemm")
    table.reject(np.flatnonzero(~((seconds > 1e-12) & (seconds < 1e9))), "the time is not positive")
    parts: list[pd.DataFrame] = []
    for number, name in sorted(LOG_KERNELS.items(), key=lambda item: _preference(item[1])):
        rows, formula = np.flatnonzero(numbers == number), CSV_FORMULAS[name]
        if is_low_rank(name):
            table.reject(rows, _LOW_RANK)
        if len(formula.dims) > 1:
            sizes = {dim: table.sizes(dim, rows, least=1) for dim in formula.dims}
        else:  # the order is in M or in N, and the other is 0 or the same
            order = np.maximum(table.sizes("m", rows, least=0), table.sizes("n", rows, least=0))
            table.reject(rows[order == 0], "M and N are both 0")
            sizes = dict.fromkeys("mn" if name == "getrf" else "n", order)
        kernel = letter + formula.family
        columns = {"kernel": kernel, "device": device, **sizes, "time_s": seconds[rows]}
        if formula.family == "trsm":
            columns["side"] = "R"
        if any(part.kernel.iloc[0] == kernel for part in parts):
            columns[IMPLEMENTATION_FLAG] = name
        if table.usable[rows].any():
            parts.append(pd.DataFrame(columns)[table.usable[rows]])
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame({"kernel": []})
