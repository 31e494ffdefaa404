"""Running a program under the recorder, and what that gives: a table of calls and a profile."""

from __future__ import annotations

import csv
import io
import itertools
import os
import secrets
import signal
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from perfcal.machine_speed import SpeedMonitor
from perfcal.record.building import OTHER_ROUTE, recorder_library
from perfcal.record.children import UnseenProcesses
from perfcal.record.libraries import stored_path
from perfcal.record.routines import DistinctCall, Tally
from perfcal.record.signals import signals_held
from perfcal.record.store import EXACT_ENTRIES, Store
from perfcal.running import ProgramEnd, RunningProgram, run_program, users_environment
from perfcal.units import counted
from perfcal_runtime import kernels
from perfcal_runtime.devices.signatures import DIMENSIONS
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.locks import exclusive_use
from perfcal_runtime.models.schema import MachineSpeed
from perfcal_runtime.publishing import FileKind, require_replaceable, write_files
from perfcal_runtime.records import escape_cell

#: The table is saved this often, in case perfcal is killed with the program...
_SAVE_SECONDS = 1.0
#: ...or less often, if saving would otherwise take more than this share of a core.
_SAVE_SHARE = 0.02
#: The same for looking at the program's processes.
_LOOK_SHARE = 0.01

RECORDING = FileKind("a recording", rb"kernel,device,[^\n]*count,time_s,threads,callers,wall_s\b")
NO_CALLS = (
    "no BLAS or LAPACK call was seen. If the program has a static BLAS, link it to a shared one, "
    f"and if it clears its children's environment, record those. Otherwise {OTHER_ROUTE}"
)

Tallies = Mapping[DistinctCall, Tally]


@dataclass(frozen=True)
class KernelProfile:
    """The calls of one variant of a kernel."""

    kernel: str
    variant: dict[str, str]
    count: int
    seconds: float
    share: float  # of the time of all calls
    shapes: int
    heaviest: dict[str, int]  # the shape that took the most time in all
    built_in: bool


@dataclass(frozen=True)
class LibraryProfile:
    """The calls that one library served."""

    path: str
    version: str  # with its name and core type
    share: float  # of the time of all calls
    blas_path: str  # of the BLAS that it calls, which is `path` unless it is a LAPACK or a CBLAS


@dataclass(frozen=True)
class Recording:
    """How a recorded program ended, and where its time went.

    status: its exit status, or 128 plus the number of the signal that ended it.
    out: the table of calls, or None if no call was seen or it could not be written.
    blas_seconds: the part of `wall_seconds` that was spent in the calls.
    unseen: the names of its processes whose calls could not be recorded.
    startup_seconds: what libraries took to start inside their first calls, in all processes
        together. It is in no other time but `wall_seconds`.
    """

    status: int
    out: Path | None
    wall_seconds: float
    blas_seconds: float
    count: int
    kernels: list[KernelProfile]
    libraries: list[LibraryProfile] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    startup_seconds: float = 0.0


def record_calls(
    command: Sequence[str | os.PathLike[str]],
    *,
    out: str | os.PathLike[str] = "calls.csv",
    stdout: IO[Any] | None = None,
) -> Recording:
    """Run a dynamically linked program, and write the table of its BLAS and LAPACK calls.

    command: the program and its arguments. No shell is involved.
    stdout: a file to take the program's output, in place of this process's.
    """
    path = Path(out).absolute()
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a plain file; choose another --out")
    require_replaceable(path, RECORDING)
    with exclusive_use(path.resolve()):
        recording = record_into(path, command, stdout)
        if not recording.count:
            _warn(f"{NO_CALLS}. So {out} was not written")
        if recording.out is None:
            set_aside(path)
    return replace(recording, out=recording.out and Path(out))


def record_into(
    path: Path, command: Sequence[str | os.PathLike[str]], stdout: IO[Any] | None = None
) -> Recording:
    """Record into a file that the caller has to itself."""
    if isinstance(command, str | os.PathLike) or not command:
        raise InputError("give the program and its arguments as a list, such as ['./app', 'in']")
    words = [os.fspath(word) for word in command]
    with signals_held() as pass_on:
        run = partial(run_program, words, stdin=None, stdout=stdout, foreground=True)
        return record_run(path, run, users_environment(), lambda each: pass_on(each.pid))[0]


def record_run(
    path: Path,
    run: Callable[..., ProgramEnd],
    environment: Mapping[str, str],
    watch: Callable[[RunningProgram], None],
) -> tuple[Recording, ProgramEnd]:
    """Record a call of `run_program`, which `run` is with all but its `environment` and `watch`."""
    with closing(Store()) as store:
        auditors = ":".join([str(recorder_library()), environment.get("LD_AUDIT", "")]).strip(":")
        variables = {**environment, **store.environment(), "LD_AUDIT": auditors}
        table, unseen = _Table(store, path), UnseenProcesses()
        with SpeedMonitor() as monitor:
            end = run(environment=variables, watch=_Watcher(table, unseen, watch))
        table.update(end.seconds)
        written = path if table.tallies else None
        try:
            table.save(monitor.speed)
        except InputError as error:
            written = None
            _warn(str(error))
        for gap in _gaps(store, unseen.names):
            _warn(gap)
        status = -signal.SIGTERM if end.status is None else end.status
        recording = Recording(
            status=status if status >= 0 else 128 - status,
            out=written,
            wall_seconds=table.wall_seconds,
            blas_seconds=table.blas_seconds,
            count=sum(tally.count for tally in table.tallies.values()),
            kernels=_kernel_profiles(table.tallies),
            libraries=_library_profiles(table.tallies, store.blas_paths()),
            unseen=unseen.names,
            startup_seconds=table.startup_seconds,
        )
        return recording, end


def set_aside(path: Path) -> None:
    """Rename any table that the next step must not take for this run's. No file is replaced."""
    if (real := path.resolve()).exists():
        names = (f"{real.name}.old{number if number > 1 else ''}" for number in itertools.count(1))
        free = next(name for name in names if not os.path.lexists(real.with_name(name)))
        real.rename(real.with_name(free))
        _warn(f"{path} is not the table of this whole run, and is now {free}")


class _Table:
    """The table of calls of one run, as it was at the last `update`."""

    def __init__(self, store: Store, path: Path) -> None:
        self._store, self._path = store, path
        self._run = f"r{secrets.token_hex(4)}"  # the letter keeps it from being read as a number
        self.tallies: Tallies = {}
        self.wall_seconds = self.blas_seconds = self.startup_seconds = 0.0

    def update(self, wall_seconds: float) -> None:
        self.tallies, busiest = self._store.counts()
        total, self.wall_seconds = _seconds(self.tallies), wall_seconds
        self.blas_seconds = min(busiest or total, total, wall_seconds)
        self.startup_seconds = sum(tally.startup_seconds for tally in self.tallies.values())

    def save(self, speed: MachineSpeed | None) -> None:
        """Write the calls, if there are any."""
        if not self.tallies:
            return
        run = {
            "callers": f"{_seconds(self.tallies) / self.blas_seconds:.4g}",
            "wall_s": f"{self.wall_seconds:.6f}",
            "arithmetic_s": speed and f"{speed.arithmetic_seconds * speed.mean_slowdown:.6g}",
            "memory_s": speed and f"{speed.memory_seconds:.6g}",
            "startup_s": f"{self.startup_seconds:.6g}",
            "run": self._run,
        }
        write_files({self._path: _format_calls(self.tallies, run)}, RECORDING)


@dataclass
class _Watcher:
    """Looks at the running program's processes, and saves its table, each now and then."""

    table: _Table
    unseen: UnseenProcesses
    callers: Callable[[RunningProgram], None]
    next_look: float = 0.0
    next_save: float = _SAVE_SECONDS

    def __call__(self, program: RunningProgram) -> None:
        self.callers(program)
        if (now := program.seconds()) >= self.next_look:
            before = time.thread_time()
            self.unseen.look(program.processes())
            self.next_look = now + (time.thread_time() - before) / _LOOK_SHARE
        if now >= self.next_save:
            before = time.thread_time()
            self.table.update(now)
            with suppress(InputError):  # a full disk must not end the program
                self.table.save(None)
            self.next_save = now + max(_SAVE_SECONDS, (time.thread_time() - before) / _SAVE_SHARE)


def _seconds(tallies: Tallies) -> float:
    return sum(tally.seconds for tally in tallies.values())


def _in_order(dims: Collection[str]) -> list[str]:
    return [dim for dim in DIMENSIONS if dim in dims] + sorted(set(dims).difference(DIMENSIONS))


def _format_calls(tallies: Tallies, run: Mapping[str, object]) -> str:
    """The table as CSV, the calls that took longest first. `run` has the cells that all share."""
    columns = _in_order({name for call in tallies for name, _ in call.sizes})
    columns += sorted({name for call in tallies for name, _ in call.flags})
    # Times at several counts of threads belong to several device classes.
    several = len({max(call.threads, 1) for call in tallies}) > 1
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    circumstances = ["count", "time_s", "threads", *run, "inc", "ld", "library", "library_version"]
    writer.writerow(["kernel", "device", *columns, *circumstances])
    for call, tally in sorted(tallies.items(), key=lambda item: -item[1].seconds):
        device = f"cpu-t{call.threads}" if several and call.threads > 1 else "cpu"
        values: dict[str, object] = dict((*call.sizes, *call.flags))
        timing = tally.count, f"{tally.seconds / tally.count:.6g}", call.threads or None
        ld, inc = tally.typical_strides()
        library = escape_cell(stored_path(call.library)), escape_cell(call.library_version)
        cells = *map(values.get, columns), *timing, *run.values(), inc or None, ld or None, *library
        writer.writerow([call.kernel, device, *cells])
    return text.getvalue()


def _kernel_profiles(tallies: Tallies) -> list[KernelProfile]:
    """The variants, those that took longest first."""
    groups: dict[Any, dict[DistinctCall, Tally]] = defaultdict(dict)
    for call, tally in tallies.items():
        groups[call.kernel, call.flags][call] = tally
    profiles, total = [], _seconds(tallies)
    for (kernel, flags), calls in groups.items():
        shapes: dict[Any, float] = defaultdict(float)
        for call, tally in calls.items():
            shapes[call.sizes] += tally.seconds
        heaviest = dict(max(shapes, key=shapes.__getitem__))
        profile = KernelProfile(
            kernel=kernel,
            variant=dict(flags),
            count=sum(tally.count for tally in calls.values()),
            seconds=_seconds(calls),
            share=_seconds(calls) / total,
            shapes=len(shapes),
            heaviest={dim: heaviest[dim] for dim in _in_order(heaviest)},
            built_in=kernels.find(kernel) is not None,
        )
        profiles.append(profile)
    return sorted(profiles, key=lambda profile: -profile.seconds)


def _library_profiles(tallies: Tallies, blas_paths: Mapping[str, str]) -> list[LibraryProfile]:
    """The libraries, those that took longest first."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for call, tally in tallies.items():
        seconds[call.library, call.library_version] += tally.seconds
    total = sum(seconds.values())
    profiles = [
        LibraryProfile(path, version, each / total, blas_paths.get(path, path))
        for (path, version), each in seconds.items()
    ]
    return sorted(profiles, key=lambda profile: -profile.share)


def _gaps(store: Store, unseen: Sequence[str]) -> Iterator[str]:
    """What the table lacks, and what may have distorted it."""
    if unseen:
        yield (
            f"the calls of a child process were not seen ({', '.join(unseen)}), so the profile may "
            "lack most of the run. It has a cleared environment, or is static or setuid: pass on "
            "LD_AUDIT and PERFCAL_RECORD_*, or record that program itself"
        )
    if rounded := store.counter("rounded"):
        yield (
            f"the program passed the limit of {EXACT_ENTRIES:,} distinct calls, so the sizes of "
            f"{counted(rounded, 'later call')} were rounded by up to 3%"
        )
    if lost := store.counter("lost"):
        yield f"the table was full, and lacks {counted(lost, 'call')}; record a shorter run"
    if unhooked := store.counter("unhooked"):
        yield f"{counted(unhooked, 'routine')} could not be intercepted; calls may be missing"
    if rivals := store.rival_pools():
        yield (
            f"one process calls libraries that each have a pool of threads, which can take cores "
            f"from each other: {', '.join(rivals)}. perfcal speedup tries settings that avoid it"
        )


def _warn(message: str) -> None:
    warnings.warn(message, ModelWarning, stacklevel=3)
