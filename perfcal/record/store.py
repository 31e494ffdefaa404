"""The memory in which recorded processes count their calls. `store.h` has the same layout."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
import secrets
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal.record.libraries import ON, describe_file
from perfcal.record.routines import DistinctCall, Tally, Variant, forms
from perfcal.record.startup import startup_seconds

#: How the store appears among the mappings of a process.
STORE_NAME = b"perfcal-record"
#: Distinct calls that are kept as they are. As many again are kept with rounded sizes.
EXACT_ENTRIES = 250_000
#: The most that any routine has: tpmqrt's sizes, and the flags of orcsd.
MAX_SIZES, MAX_FLAGS = 5, 6
_MAX_CALLERS = 4096
_MAX_LIBRARIES = 256
_PATH_BYTES, _TEXT_BYTES = 4096, 256
_OWN_TALLIES = 64
_INDEX_SLOTS = 2**20
_MFD_CLOEXEC = 1

_CBLAS_FLAGS = dict(
    zip((111, 112, 113, 114, 121, 122, 131, 132, 141, 142), "NTCNULNULR", strict=True)
)
_TALLY = [("count", "u8"), ("nanoseconds", "u8"), ("ld", "u4"), ("inc", "u4"), ("votes", "i8")]
_CALL = [
    *((name, "u2") for name in ("form", "threads", "library")),
    ("flags", f"S{MAX_FLAGS}"),
    *((name, "?") for name in ("row_major", "zero_beta", "strided", "unused")),
    ("sizes", "i8", MAX_SIZES),
]
_LIBRARY = [
    *((name, "u8") for name in ("hash", "has_rival_pool")),
    *((name, f"S{_PATH_BYTES}") for name in ("path", "blas_path")),
    *((name, f"S{_TEXT_BYTES}") for name in ("vendor", "version", "core_type")),
]
_CALLER = [
    *((name, "u8") for name in ("first", "last", "nanoseconds")),
    ("unused", "u8", 5),
    ("own", [("entry", "u8"), *_TALLY], _OWN_TALLIES),
]
_FIRST_CALL = [(name, "u8") for name in ("entry", "caller", "nanoseconds")]
_COUNTERS = (
    *("token", "entry_count", "caller_count", "rounded", "lost", "unhooked"),
    *("first_call_count", "unused"),
)


def limits() -> dict[str, int]:
    """The constants that the recorder is compiled with."""
    return {
        "EXACT_ENTRIES": EXACT_ENTRIES,
        "MAX_ENTRIES": 2 * EXACT_ENTRIES,
        "MAX_CALLERS": _MAX_CALLERS,
        "OWN_TALLIES": _OWN_TALLIES,
        "INDEX_SLOTS": _INDEX_SLOTS,
        "MAX_SIZES": MAX_SIZES,
        "MAX_FLAGS": MAX_FLAGS,
        "MAX_LIBRARIES": _MAX_LIBRARIES,
        "PATH_BYTES": _PATH_BYTES,
        "TEXT_BYTES": _TEXT_BYTES,
        "STORE_BYTES": _layout().itemsize,
    }


def _layout() -> np.dtype[Any]:
    fields: list[Any] = [
        *((name, "u8") for name in _COUNTERS),
        ("callers", _CALLER, _MAX_CALLERS),
        ("first_calls", _FIRST_CALL, _MAX_CALLERS),
        ("libraries", _LIBRARY, _MAX_LIBRARIES),
        ("index", "u4", _INDEX_SLOTS),
        ("entries", [*_CALL, *_TALLY], 2 * EXACT_ENTRIES + 1),
    ]
    return np.dtype(fields)


class Counts(NamedTuple):
    """What the store holds at one moment. The libraries' start-ups are in neither time."""

    tallies: dict[DistinctCall, Tally]
    busiest_seconds: float  # that the run spent in calls, following the busiest thread


class Store:
    """A file in memory that has no name, so that nothing is left behind whoever is killed.

    Only the pages that are touched take memory. It may be read while the program runs.
    """

    def __init__(self) -> None:
        layout = _layout()
        # A Python that was built for an old glibc, as conda-forge's is, has no `os.memfd_create`.
        self._descriptor: int = ctypes.CDLL(None).memfd_create(STORE_NAME, _MFD_CLOEXEC)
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
        """A copy of the entries by their numbers, with the callers' own tallies added in."""
        own = self._callers()["own"].ravel()
        entries = np.array(self._fields["entries"][: self.counter("entry_count") + 1])
        # The strides are those of the tally with the most calls, which is assigned last.
        own = own[np.argsort(own["count"])]
        greater = own[own["count"] > entries["count"][own["entry"]]]
        for name in ("ld", "inc"):
            entries[name][greater["entry"]] = greater[name]
        for name in ("count", "nanoseconds"):
            np.add.at(entries[name], own["entry"], own[name])
        return entries

    def _library(self, number: int) -> tuple[str, str]:
        """A library's path, and its version in the words of `Library.describe`."""
        library = self._fields["libraries"][number]
        path, blas_path, vendor, text, core_type = (
            library[name].decode(errors="replace")
            for name in ("path", "blas_path", "vendor", "version", "core_type")
        )
        if version := re.search(r"(?:^OpenBLAS |Version |^(?=\d))(\S+)", text):
            return path, f"{vendor} {version[1]}" + (f" ({core_type})" if core_type else "")
        return path, ON.join(map(describe_file, dict.fromkeys([path, blas_path])))

    def blas_paths(self) -> dict[str, str]:
        """For each library, the one whose dgemm it calls. That is itself, if it has one."""
        libraries = self._fields["libraries"]
        used = libraries[libraries["hash"] > 0][["path", "blas_path"]].tolist()
        return {path.decode(errors="replace"): os.fsdecode(blas_path) for path, blas_path in used}

    def rival_pools(self) -> list[str]:
        """The libraries whose threads were used in one process with those of another."""
        numbers = np.flatnonzero(self._fields["libraries"]["has_rival_pool"])
        return sorted({self._library(int(number))[0] for number in numbers})

    def counts(self) -> Counts:
        # These come first, so that the tallies of a running program include them all.
        first_calls = np.array(self._fields["first_calls"][: self.counter("first_call_count")])
        tallies, calls = self._tallies()
        by_call = defaultdict(list)
        for entry, caller, nanoseconds in first_calls.tolist():
            if entry in calls:
                by_call[calls[entry]].append((caller, nanoseconds / 1e9))
        by_thread = np.zeros(_MAX_CALLERS)
        for call, firsts in by_call.items():
            threads, seconds = zip(*firsts, strict=True)
            startups = startup_seconds(call, tallies[call], seconds)
            tallies[call].seconds -= sum(startups)
            tallies[call].startup_seconds = sum(startups)
            np.add.at(by_thread, list(threads), startups)
        return Counts(tallies, self.busiest_seconds(by_thread))

    def _tallies(self) -> tuple[dict[DistinctCall, Tally], dict[int, DistinctCall]]:
        """The tally of each call, and the call of each entry."""
        entries = self._entries()
        used = np.flatnonzero(entries["count"])
        entries = entries[used]
        libraries = {number: self._library(number) for number in set(entries["library"].tolist())}
        names = ["form", "flags", "row_major", "zero_beta", "sizes", "threads", "strided"]
        names += ["library", "count", "nanoseconds", "ld", "inc"]
        tallies: dict[DistinctCall, Tally] = defaultdict(Tally)
        calls = {}
        for entry, *row in zip(used.tolist(), *(entries[n].tolist() for n in names), strict=True):
            number, *flags, sizes, threads, strided, library, count, nanoseconds, ld, inc = row
            variant, dims, is_copied = _variant(number, *flags)
            if variant is None:
                continue
            routine, shape = forms()[number].routine, dict(zip(dims, sizes, strict=False))
            sizes = tuple(sorted(shape.items()))
            calls[entry] = call = DistinctCall(
                routine.kernel, variant, sizes, threads, strided, *libraries[library]
            )
            ld = routine.padded_ld(ld, shape, variant) if ld and not is_copied else 0
            tallies[call].add(count, nanoseconds / 1e9, (ld, inc))
        return tallies, calls

    def busiest_seconds(self, startups: NDArray[Any] | None = None) -> float:
        """The time that the run spent in calls, following the busiest thread at each moment.

        A thread's calls are taken to be spread evenly between its first and its last. `startups`
        has the seconds of each thread that do not count.
        """
        callers = self._callers()
        if startups is not None:
            callers["nanoseconds"] -= (1e9 * startups[: len(callers)]).astype(np.uint64)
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
) -> tuple[Variant | None, tuple[str, ...], bool]:
    """The flags of an entry, the names of its sizes, and whether its operands are copied.

    CBLAS makes a row-major call as the transposed one, and LAPACKE on packed, transposed copies.
    """
    form = forms()[number]
    routine = form.routine
    constants = _CBLAS_FLAGS if form.symbol.startswith("cblas_") else {}
    texts = [constants.get(code) or chr(code) for code in codes.ljust(MAX_FLAGS)]
    letters = dict(zip(routine.flags.values(), texts, strict=False))
    is_transposed = row_major and routine.is_blas
    dims = routine.row_major_dims() if is_transposed else tuple(routine.dims.values())
    variant = routine.variant(letters, zero_beta=zero_beta, row_major=is_transposed)
    return variant, dims, row_major and not routine.is_blas
