"""The routines that are recorded, and how a call is restated in the terms of a table of calls."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from perfcal_runtime.devices.signatures import (
    ARGUMENTS,
    DIMENSIONS,
    argument_kind,
    argument_names,
    routine_name,
)

Variant = tuple[tuple[str, str], ...]

_LETTERS = {"tran": "NTC", "side": "LR", "uplo": "LU", "diag": "NU"}
_OPPOSITE = {"side": {"L": "R", "R": "L"}, "uplo": {"L": "U", "U": "L"}}


class DistinctCall(NamedTuple):
    """What sets a row of the table apart from the others."""

    kernel: str
    flags: Variant
    sizes: tuple[tuple[str, int], ...]
    threads: int  # 0 if unknown


@dataclass
class Tally:
    """A number of calls, and the sum of their times."""

    count: int = 0
    seconds: float = 0.0

    def add(self, count: int, seconds: float) -> None:
        self.count += count
        self.seconds += seconds


@dataclass(frozen=True)
class RecordedRoutine:
    """One precision of a family, with the names of its Fortran arguments."""

    name: str
    family: str
    precision: str
    arguments: tuple[str, ...]
    dims: tuple[str, ...]
    flags: tuple[str, ...]  # those that are letters

    def variant(
        self, letters: Mapping[str, str], *, zero_beta: bool | None, row_major: bool = False
    ) -> Variant | None:
        """The flags of the column-major call, as models spell them. None for an invalid call."""
        flags = {flag: letter.upper() for flag, letter in letters.items()}
        for flag in flags:
            if flags[flag] not in set(_LETTERS.get(flag[:4], "NVASOI")):
                return None
            if flag.startswith("trans") and flags[flag] == "C" and self.precision in "sd":
                flags[flag] = "T"
        if row_major:
            flags = self._transposed(flags)
        if zero_beta is not None and {"beta", "real_beta"}.intersection(self.arguments):
            flags["beta"] = "0" if zero_beta else "1"
        return tuple(flags.items())

    def _transposed(self, flags: dict[str, str]) -> dict[str, str]:
        flags = {f: _OPPOSITE.get(f, {}).get(letter, letter) for f, letter in flags.items()}
        if "transb" in flags:
            flags["transa"], flags["transb"] = flags["transb"], flags["transa"]
        if "trans" in flags:
            transposed = "C" if self.family in ("herk", "her2k") else "T"
            flags["trans"] = transposed if flags["trans"] == "N" else "N"
        return flags

    def row_major_dims(self) -> tuple[str, ...]:
        """What each size of a row-major call is to the column-major one."""
        swapped = {"m": "n", "n": "m"} if "m" in self.dims else {}
        if self.family == "gbmv":
            swapped |= {"k": "l", "l": "k"}
        return tuple(swapped.get(dim, dim) for dim in self.dims)


def _routine(family: str, precision: str) -> RecordedRoutine:
    names = tuple(argument_names(family, precision))
    dims = tuple(name for name in names if name in DIMENSIONS)
    flags = tuple(name for name in names if argument_kind(name) in "tsud")
    return RecordedRoutine(routine_name(precision, family), family, precision, names, dims, flags)


#: In the order of their names, by which the recorder searches and numbers them.
ROUTINES = sorted(
    (_routine(family, precision) for family in ARGUMENTS for precision in "sdcz"),
    key=lambda routine: routine.name,
)
