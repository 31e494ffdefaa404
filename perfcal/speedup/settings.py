"""The settings that can matter to a program, and the environment variables that make them."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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

    @property
    def loaded_under(self) -> Environment:
        """Its variables for a process that loads it by path, and uses its default interface."""
        unused = (*_LISTS, "MKL_INTERFACE_LAYER")
        return {name: value for name, value in self.environment.items() if name not in unused}


class Threading(NamedTuple):
    """One factor, since spinning matters only with several threads."""

    blas_threads: int
    short_spin: bool


class Factors(NamedTuple):
    threading: Threading
    openmp_threads: int | None  # None leaves them as they are
    library: LibraryChoice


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
    """

    FACTORS = Factors._fields

    def __init__(
        self,
        libraries: Sequence[LibraryChoice],
        *,
        threads: int,
        cores: int,
        openmp_spin: Environment | None = None,
        keep: Collection[str] = (),
    ) -> None:
        self.libraries, self._openmp_spin, self._keep = libraries, openmp_spin, keep
        self.counts = sorted({1, max(cores // 4, 1), max(cores // 2, 1), cores, threads})
        own_openmp = [] if openmp_spin is None else sorted({1, max(cores // 2, 1), cores})
        self._values: dict[str, Sequence[object]] = {
            "threading": [Threading(n, spin) for spin in (False, True) for n in self.counts],
            "openmp_threads": [None, *(n for n in own_openmp if n != _openmp_default())],
            "library": libraries,
        }
        self.baseline = self.setting(Factors(Threading(threads, False), None, libraries[0]))

    def setting(self, factors: Factors) -> Setting:
        (threads, short_spin), openmp_threads, library = factors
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
        changed = {
            name: value
            for name, value in wanted.items()
            if name not in self._keep and value != os.environ.get(name)
        }
        variables = tuple(sorted({**library.environment, **changed}.items()))
        return Setting(variables, factors, len(changed) + bool(library.environment))

    def neighbours(self, setting: Setting, factor: str) -> list[Setting]:
        """The setting with each value of one factor."""
        changed = (setting.factors._replace(**{factor: value}) for value in self._values[factor])  # type: ignore[arg-type]
        return list(dict.fromkeys(map(self.setting, changed)))

    def single_changes(self) -> list[Setting]:
        found = (each for name in self.FACTORS for each in self.neighbours(self.baseline, name))
        return [each for each in dict.fromkeys(found) if each != self.baseline]

    def all_settings(self) -> list[Setting]:
        combinations = itertools.product(*self._values.values())
        return list(dict.fromkeys(self.setting(Factors._make(each)) for each in combinations))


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
    """For a page: of a library that is not the system's, only the file's name."""
    shown = dict(changes)
    for name in _LISTS:
        if (path := changes.get(name) or "").startswith("/") and not path.startswith(_SYSTEM):
            shown[name] = f"…/{path.rpartition('/')[2]}" if name == "LD_PRELOAD" else "…"
    return shown


def apply(changes: Environment) -> None:
    """Change this process's environment."""
    for name, value in resolved(changes).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def shell_lines(changes: Environment) -> list[str]:
    """What makes the same changes in a POSIX shell."""
    lines = []
    for name, value in changes.items():
        rest = f'"${{{name}:+:${name}}}"' if name in _LISTS else ""
        lines.append(
            f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}{rest}"
        )
    return lines
