"""The log that MKL prints under MKL_VERBOSE=1, as a table of calls.

A call's line has its Fortran arguments, with an address for each array and scalar:

    MKL_VERBOSE DGEMM(N,T,30,20,10,0x7f..,0x7f..,30,...) 2.21ms CNR:OFF Dyn:1 FastMM:1 TID:0  NThr:1
"""

from __future__ import annotations

import mmap
import re
import warnings
from collections import defaultdict
from pathlib import Path

import pandas as pd

from perfcal.record.routines import ROUTINES, DistinctCall, Tally
from perfcal.remarks import Remark
from perfcal_runtime.errors import InputError, ModelWarning

_MARK = re.compile(rb"MKL_VERBOSE (?:\w+\(|[^\n]{0,80}Product build)")
_START = re.compile(r"MKL_VERBOSE (?!FFT)\w+\(")
_CALL = re.compile(
    r"MKL_VERBOSE (?!FFT)(\w+?)(?:_64)?\(([^()]*)\)\s+(\d+(?:[.,]\d+)?)([mun]?)s"
    r"(?:[^()]*?NThr:(\d+))?"
)
_SECONDS = {"": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_BY_NAME = {routine.name: routine for routine in ROUTINES}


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
                calls = [_call(name.lower(), text, threads) for name, text, *_, threads in matches]
            except ValueError:
                calls, matches = [], []
            if len(calls) < len(_START.findall(line)):
                damaged.append(number)
            for call, (_, _, time, prefix, _) in zip(calls, matches, strict=True):
                if call is not None:
                    tallies[call].add(1, float(time.replace(",", ".")) * _SECONDS[prefix])
    if damaged:
        remark = Remark(str(path), tuple(damaged), "a call is cut short or garbled, and left out")
        warnings.warn(str(remark), ModelWarning, stacklevel=2)
    if not tallies:
        raise InputError(f"{path} is a log of MKL, but it has no whole BLAS or LAPACK call")
    return pd.DataFrame(
        {"kernel": call.kernel, **dict(call.sizes), **dict(call.flags)}
        | {"count": tally.count, "time_s": tally.seconds / tally.count}
        | {"threads": call.threads or None}
        for call, tally in tallies.items()
    )


def _call(name: str, text: str, threads: str) -> DistinctCall | None:
    """None for a workspace query or an invalid call. ValueError if the arguments do not fit."""
    routine = _BY_NAME.get(name)
    if routine is None:
        return DistinctCall(name, (), (), int(threads or 0))
    cells = [cell.strip() for cell in text.split(",")]
    if routine.family in ("dot", "dotu"):
        cells = cells[-len(routine.arguments) :]  # a complex result comes first
    values = dict(zip(routine.arguments, cells, strict=True))
    sizes = tuple((dim, int(values[dim])) for dim in routine.dims)
    variant = routine.variant({flag: values[flag] for flag in routine.flags}, zero_beta=None)
    is_query = any(values.get(length) == "-1" for length in ("lwork", "lrwork", "liwork"))
    if variant is None or is_query or any(size < 0 for _, size in sizes):
        return None
    return DistinctCall(name, variant, sizes, int(threads or 0))
