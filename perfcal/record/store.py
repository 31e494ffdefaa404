"""The memory in which recorded processes count their calls. `recorder.c` has the same layout."""

from __future__ import annotations

import functools
import mmap
import os
import secrets
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfcal.record.routines import ROUTINES, DistinctCall, Tally, Variant

#: Distinct calls that are kept as they are. As many again are kept with rounded sizes.
EXACT_ENTRIES = 250_000
_MAX_CALLERS = 4096
_OWN_TALLIES = 64
_INDEX_SLOTS = 2**20

_CBLAS_FLAGS = dict(
    zip((111, 112, 113, 114, 121, 122, 131, 132, 141, 142), "NTCNULNULR", strict=True)
)
_TALLY = [("count", "u8"), ("nanoseconds", "u8")]
_CALL = [
    ("routine", "u2"),
    ("threads", "u2"),
    ("flags", "S4"),
    ("row_major", "?"),
    ("zero_beta", "?"),
    ("strided", "u1"),
    ("unused", "V5"),
    ("sizes", "i8", 6),
]
_CALLER = [
    *((name, "u8") for name in ("first", "last", "nanoseconds")),
    ("unused", "u8", 5),
    ("own", [("entry", "u8"), *_TALLY], _OWN_TALLIES),
]
_COUNTERS = ("token", "entry_count", "caller_count", "rounded", "lost", "unhooked")


def limits() -> dict[str, int]:
    """The constants that the recorder is compiled with."""
    return {
        "EXACT_ENTRIES": EXACT_ENTRIES,
        "MAX_ENTRIES": 2 * EXACT_ENTRIES,
        "MAX_CALLERS": _MAX_CALLERS,
        "OWN_TALLIES": _OWN_TALLIES,
        "INDEX_SLOTS": _INDEX_SLOTS,
    }


def _layout() -> np.dtype[Any]:
    fields: list[Any] = [
        *((name, "u8") for name in _COUNTERS),
        ("unused", "u8", 2),
        ("callers", _CALLER, _MAX_CALLERS),
        ("index", "u4", _INDEX_SLOTS),
        ("entries", [*_CALL, *_TALLY], 2 * EXACT_ENTRIES + 1),
    ]
    return np.dtype(fields)


class Store:
    """A file in memory that has no name, so that nothing is left behind whoever is killed.

    Only the pages that are touched take memory. It may be read while the program runs.
    """

    def __init__(self) -> None:
        layout = _layout()
        self._descriptor = os.memfd_create("perfcal-record")
        os.ftruncate(self._descriptor, layout.itemsize)
        self._fields = np.frombuffer(mmap.mmap(self._descriptor, 0), layout)[0]
        self._fields["token"] = secrets.randbits(63)

    def close(self) -> None:
        os.close(self._descriptor)

    def environment(self) -> dict[str, str]:
        """What tells the recorder where the store is."""
        return {
            "PERFCAL_RECORD_STORE": f"/proc/{os.getpid()}/fd/{self._descriptor}",
            "PERFCAL_RECORD_TOKEN": str(self.counter("token")),
        }

    def counter(self, name: str) -> int:
        return int(self._fields[name])

    def _callers(self) -> NDArray[Any]:
        return np.array(self._fields["callers"][: self.counter("caller_count")])

    def _entries(self) -> NDArray[Any]:
        """A copy of the entries, with the callers' own tallies added in."""
        own = self._callers()["own"].ravel()
        entries = np.array(self._fields["entries"][: self.counter("entry_count") + 1])
        for name in ("count", "nanoseconds"):
            np.add.at(entries[name], own["entry"], own[name])
        return entries[entries["count"] > 0]

    def strided_share(self) -> float:
        """The share of the time in calls that step through a vector by other than 1."""
        entries = self._entries()
        strided = entries[entries["strided"] > 0]
        return float(strided["nanoseconds"].sum() / max(entries["nanoseconds"].sum(), 1))

    def tallies(self) -> dict[DistinctCall, Tally]:
        entries = self._entries()
        names = ("routine", "flags", "row_major", "zero_beta", "sizes", "threads")
        columns = [entries[name].tolist() for name in (*names, "count", "nanoseconds")]
        tallies: dict[DistinctCall, Tally] = defaultdict(Tally)
        for number, *flags, sizes, threads, count, nanoseconds in zip(*columns, strict=True):
            variant, dims = _variant(number, *flags)
            if variant is not None:
                shape = tuple(sorted(zip(dims, sizes, strict=False)))
                call = DistinctCall(ROUTINES[number].name, variant, shape, threads)
                tallies[call].add(count, nanoseconds / 1e9)
        return tallies

    def busiest_seconds(self) -> float:
        """The time that the run spent in calls, following the busiest thread at each moment.

        A thread's calls are taken to be spread evenly between its first and its last.
        """
        callers = self._callers()
        callers = callers[callers["last"] > callers["first"]]
        edges = np.unique([callers["first"], callers["last"]])
        shares = callers["nanoseconds"] / (callers["last"] - callers["first"])
        busiest = np.zeros(len(edges))
        for caller, share in zip(callers, shares, strict=True):
            span = slice(*np.searchsorted(edges, [caller["first"], caller["last"]]))
            busiest[span] = np.maximum(busiest[span], min(share, 1))
        return float(busiest[:-1] @ np.diff(edges)) / 1e9


@functools.cache
def _variant(
    number: int, codes: bytes, row_major: bool, zero_beta: bool
) -> tuple[Variant | None, tuple[str, ...]]:
    """The flags of an entry, and the names of its sizes."""
    routine = ROUTINES[number]
    texts = [_CBLAS_FLAGS.get(code) or chr(code) for code in codes.ljust(4)]
    letters = dict(zip(routine.flags, texts, strict=False))
    dims = routine.row_major_dims() if row_major else routine.dims
    return routine.variant(letters, zero_beta=zero_beta, row_major=row_major), dims
