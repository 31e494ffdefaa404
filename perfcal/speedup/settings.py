"""The settings that can matter to a program, and the environment variables that make them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perfcal.running import users_environment

#: None unsets a variable.
Environment = Mapping[str, str | None]
#: Our value of these goes in front of the user's.
_LISTS = ("LD_PRELOAD", "LD_LIBRARY_PATH")
_SYSTEM = ("/usr/lib", "/lib")
#: Idle OpenBLAS threads spin for 2^N cycles, with N = 28 by default, which is about 0.1 s.
OPENBLAS_SHORT_SPIN = {"OPENBLAS_THREAD_TIMEOUT": "20"}
#: LLVM's and Intel's OpenMP spin for 200 ms by default, and GNU's for some milliseconds.
LLVM_SHORT_SPIN, GNU_SHORT_SPIN = {"KMP_BLOCKTIME": "1"}, {"GOMP_SPINCOUNT": "10000"}


@dataclass(frozen=True)
class ThreadPool:
    """The threads of one library."""

    variable: str  # that sets their number
    default: int | None  # their number without our variable, or None if that is not known
    short_spin: Environment


@dataclass(frozen=True, eq=False)
class LibraryChoice:
    """The program's own libraries or another in their place, with a core type."""

    name: str
    path: str  # of the library that serves most calls; empty if no call was seen
    description: str
    environment: Environment  # that loads it and chooses its kernels
    pools: tuple[ThreadPool, ...]
    is_called_directly: bool = True  # or only by the program's LAPACK, which no recording shows

    @property
    def is_swap(self) -> bool:
        return "LD_PRELOAD" in self.environment


class Threading(NamedTuple):
    """One factor, since spinning matters only with several threads."""

    blas_threads: int
    short_spin: bool


class Factors(NamedTuple):
    threading: Threading
    openmp_threads: int | None  # None leaves them as they are
    library: LibraryChoice
    users: tuple[str | None, ...] = ()  # the value of each variable of `--try`, or None as it is


@dataclass(frozen=True)
class Setting:
    """Changes to the environment. Two that make the same changes are equal."""

    variables: tuple[tuple[str, str | None], ...]
    factors: Factors = field(compare=False)
    changes: int = field(compare=False)  # the variables, with a library's counted as one


class SettingSpace:
    """All combinations of the factors.

    libraries: the first is the program's own, as it is.
    threads: of a BLAS call, as the program is.
    cores: that each of the program's processes may use.
    openmp_spin: what shortens the spin of the program's own OpenMP, or None if it has none.
    keep: the variables to leave alone.
    users: variables of the user's own choice, with the values to try.
    """

    def __init__(
        self,
        libraries: Sequence[LibraryChoice],
        *,
        threads: int,
        cores: int,
        openmp_spin: Environment | None = None,
        keep: Collection[str] = (),
        users: Mapping[str, Sequence[str]] = {},
    ) -> None:
        self.libraries, self._openmp_spin, self._users = libraries, openmp_spin, list(users)
        self._keep = {*keep, *users}
        # One thread and short spinning gain most often, and then all cores.
        counts = [1, threads, cores, max(cores // 2, 1), max(cores // 4, 1)]
        threading = [Threading(n, spin) for n in counts for spin in (False, True)]
        own_openmp = [] if openmp_spin is None else [1, cores, max(cores // 2, 1)]
        #: The values of each factor, the likeliest to gain first. A user's factor is a number.
        self.factors: dict[str | int, Sequence[object]] = {
            **{place: [None, *values] for place, values in enumerate(users.values())},
            "threading": sorted(threading, key=lambda t: t.short_spin != (t[0] == threads > 1)),
            "library": libraries,
            "openmp_threads": [None, *(n for n in own_openmp if n != _openmp_default())],
        }
        as_is = Factors(Threading(threads, False), None, libraries[0], (None,) * len(users))
        self.baseline = self.setting(as_is)

    def setting(self, factors: Factors) -> Setting:
        (threads, short_spin), openmp_threads, library, values = factors
        wanted: dict[str, str | None] = {}
        if openmp_threads:
            wanted["OMP_NUM_THREADS"] = str(openmp_threads)
        for pool in library.pools:
            # Without its own variable, each library follows OpenMP's.
            follows = openmp_threads and pool.variable not in os.environ
            if threads != (openmp_threads if follows else pool.default):
                wanted.setdefault(pool.variable, str(threads))
            if short_spin and threads > 1:
                wanted |= pool.short_spin
        if short_spin and openmp_threads != 1:
            wanted |= self._openmp_spin or {}
        wanted = {name: value for name, value in wanted.items() if name not in self._keep}
        wanted |= {name: v for name, v in zip(self._users, values, strict=True) if v is not None}
        changed = {name: value for name, value in wanted.items() if value != os.environ.get(name)}
        variables = tuple(sorted({**library.environment, **changed}.items()))
        return Setting(variables, factors, len(changed) + bool(library.environment))

    def neighbours(self, setting: Setting, factor: str | int) -> list[Setting]:
        """The setting with each value of one factor."""
        changed = (_with(setting.factors, factor, value) for value in self.factors[factor])
        return list(dict.fromkeys(map(self.setting, changed)))

    def single_changes(self) -> list[Setting]:
        """The likeliest to gain first: the user's own, then one of each factor in turn."""
        ranked = {}
        for factor in self.factors:
            others = (each for each in self.neighbours(self.baseline, factor) if each.variables)
            for place, each in enumerate(others):
                ranked[each] = -1 if isinstance(factor, int) else place
        return sorted(ranked, key=ranked.__getitem__)

    def simpler(self, setting: Setting) -> list[Setting]:
        """The settings that lack the variables of one factor."""
        found = (each for factor in self.factors for each in self.neighbours(setting, factor))
        return [each for each in found if set(each.variables) < set(setting.variables)]

    def all_settings(self) -> list[Setting]:
        found = [self.baseline.factors]
        for factor, values in self.factors.items():
            found = [_with(each, factor, value) for each in found for value in values]
        return list(dict.fromkeys(map(self.setting, found)))


def _with(factors: Factors, factor: str | int, value: Any) -> Factors:
    if isinstance(factor, str):
        return factors._replace(**{factor: value})
    return factors._replace(users=(*factors.users[:factor], value, *factors.users[factor + 1 :]))


def _openmp_default() -> int:
    count = os.environ.get("OMP_NUM_THREADS", "")
    return int(count) if count.isdecimal() else len(os.sched_getaffinity(0))


def preloading(path: str) -> dict[str, str]:
    """The loader's variables that put a library first. LD_PRELOAD takes a space for a separator."""
    folder, _, name = path.rpartition("/")
    return {"LD_PRELOAD": name, "LD_LIBRARY_PATH": folder} if " " in path else {"LD_PRELOAD": path}


def resolved(changes: Environment) -> dict[str, str | None]:
    """The values that a run gets, which include the user's own entries of the loader's lists."""
    return {
        name: f"{value}:{os.environ[name]}" if name in _LISTS and os.environ.get(name) else value
        for name, value in changes.items()
    }


def without_folders(changes: Environment) -> Environment:
    """For a page: of a path that is not the system's, only the last name."""
    shown = dict(changes)
    for name, path in changes.items():
        if path and path.startswith("/") and not path.startswith(_SYSTEM):
            shown[name] = "…" if name == "LD_LIBRARY_PATH" else f"…/{path.rpartition('/')[2]}"
    return shown


def environment_with(changes: Environment) -> dict[str, str]:
    """The whole environment of a run."""
    variables = {**users_environment(), **resolved(changes)}
    return {name: value for name, value in variables.items() if value is not None}


def shell_lines(changes: Environment) -> list[str]:
    """What makes the same changes in a POSIX shell."""
    lines = []
    for name, value in changes.items():
        rest = f'"${{{name}:+:${name}}}"' if name in _LISTS else ""
        lines.append(
            f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}{rest}"
        )
    return lines
