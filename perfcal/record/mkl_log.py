"""The log that MKL prints under MKL_VERBOSE=1, as a table of calls.

A call's line has its Fortran arguments, with an address for each array and scalar:

    MKL_VERBOSE DGEMM(N,T,30,20,10,0x7f..,0x7f..,30,...) 2.21ms CNR:OFF ... NThr:1

In a batch of several groups, an argument has a value for each, as in `{N,T}`.
"""

from __future__ import annotations

import math
import mmap
import re
import warnings
from collections import defaultdict
from pathlib import Path

import pandas as pd

from perfcal.messages import Remark
from perfcal.record.routines import DistinctCall, RecordedRoutine, Tally, routines
from perfcal_runtime.errors import InputError, ModelWarning

_MARK = re.compile(rb"MKL_VERBOSE (?:\w+\(|[^\n]{0,80}Product build)")
_START = re.compile(r"MKL_VERBOSE (?!FFT)\w+\(")
_CALL = re.compile(
    r"MKL_VERBOSE (?!FFT)(\w+?)(?:_64)?\(([^()]*)\)\s+(\d+(?:[.,]\d+)?)([mun]?)s"
    r"(?:[^()]*?NThr:(\d+))?"
)
_SECONDS = {"": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_COMMA = re.compile(r",(?![^{]*})")


def is_mkl_log(path: Path) -> bool:
    """Whether the file has a line from MKL, among whatever else the program printed."""
    try:
        if not (path.is_file() and path.stat().st_size):
            return False
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return _MARK.search(content) is not None
    except OSError:
        return False  # the reader of tables says why it cannot be read


def read_mkl_log(path: Path) -> pd.DataFrame:
    """A row for each distinct call. The log does not show beta, so no row has that flag."""
    tallies: dict[DistinctCall, Tally] = defaultdict(Tally)
    damaged = []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            matches = _CALL.findall(line)
            try:
                calls = [_calls(name.lower(), text, threads) for name, text, *_, threads in matches]
            except ValueError:
                calls, matches = [], []
            if len(calls) < len(_START.findall(line)):
                damaged.append(number)
            for groups, (_, _, time, prefix, _) in zip(calls, matches, strict=True):
                seconds = float(time.replace(",", ".")) * _SECONDS[prefix]
                works = [math.prod(size or 1 for _, size in call.sizes) for call, _ in groups]
                for (call, strides), work in zip(groups, works, strict=True):
                    tallies[call].add(1, seconds * (work / sum(works)), strides)
    if damaged:
        remark = Remark(str(path), tuple(damaged), "a call is cut short or garbled, and left out")
        warnings.warn(str(remark), ModelWarning, stacklevel=2)
    if not tallies:
        raise InputError(f"{path} is a log of MKL, but it has no whole BLAS or LAPACK call")
    return pd.DataFrame(
        {"kernel": call.kernel, **dict(call.sizes), **dict(call.flags)}
        | {"count": tally.count, "time_s": tally.seconds / tally.count}
        | {"threads": call.threads or None}
        | {n: size for n, size in zip(("ld", "inc"), tally.typical_strides(), strict=True) if size}
        for call, tally in tallies.items()
    )


def _calls(name: str, text: str, threads: str) -> list[tuple[DistinctCall, tuple[int, int]]]:
    """A call with its strides, or one for each group of a batch. ValueError if it is garbled."""
    routine = routines().get(name)
    if routine is None:
        return [(DistinctCall(name, (), (), int(threads or 0)), (0, 0))]
    cells = [cell.strip(" {}").split(",") for cell in _COMMA.split(text)]
    if routine.returns_complex:
        cells = cells[-len(routine.arguments) :]  # the result may come first
    groups = max(map(len, cells))
    if len(cells) != len(routine.arguments) or any(len(cell) not in (1, groups) for cell in cells):
        raise ValueError(text)
    rows = ([cell[group % len(cell)] for cell in cells] for group in range(groups))
    return [call for row in rows if (call := _call(routine, row, int(threads or 0)))]


def _call(
    routine: RecordedRoutine, cells: list[str], threads: int
) -> tuple[DistinctCall, tuple[int, int]] | None:
    """None for a workspace query or an invalid call."""
    sizes = {dim: int(cells[at]) for at, dim in routine.dims.items()}
    letters = {flag: cells[at] for at, flag in routine.flags.items()}
    variant = routine.variant(letters, zero_beta=None)
    lengths, lds, incs = ([cells[at] for at in routine.places(role)] for role in "wlv")
    if variant is None or "-1" in lengths or any(size < 0 for size in sizes.values()):
        return None
    ld = routine.padded_ld(max(map(int, lds), default=0), sizes, variant)
    inc = max((abs(int(cell)) or 1 for cell in incs), default=0)
    return DistinctCall(routine.kernel, variant, tuple(sizes.items()), threads, inc > 1), (ld, inc)
