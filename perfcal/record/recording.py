"""Running a program under the recorder, and what that gives: a table of calls and a profile."""

from __future__ import annotations

import csv
import ctypes
import io
import os
import re
import secrets
import signal
import subprocess
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from perfcal.machine_speed import SpeedMonitor
from perfcal.record.routines import DistinctCall, Tally
from perfcal.record.store import EXACT_ENTRIES, OTHER_ROUTE, Store, recorder_library
from perfcal.units import counted
from perfcal_runtime import kernels
from perfcal_runtime.devices.signatures import DIMENSIONS
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models.schema import MachineSpeed
from perfcal_runtime.publishing import ANY_FILE, write_files
from perfcal_runtime.records import escape_cell

#: The table is saved this often, in case perfcal is killed with the program...
_SAVE_SECONDS = 1.0
#: ...or less often, if saving would otherwise take more than this share of a core.
_SAVE_SHARE = 0.02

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


@dataclass(frozen=True)
class Recording:
    """How a recorded program ended, and where its time went.

    status: its exit status, or 128 plus the number of the signal that ended it.
    out: the table of calls, or None if no call was seen or it could not be written.
    blas_seconds: the part of `wall_seconds` that was spent in the calls.
    """

    status: int
    out: Path | None
    wall_seconds: float
    blas_seconds: float
    count: int
    kernels: list[KernelProfile]
    libraries: list[LibraryProfile] = field(default_factory=list)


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
    if isinstance(command, str | os.PathLike) or not command:
        raise InputError("give the program and its arguments as a list, such as ['./app', 'in']")
    path = Path(out).absolute()
    _require_writable(path)
    with exit_statuses_kept() as ignores_children, closing(Store()) as store:
        auditors = ":".join([str(recorder_library()), os.environ.get("LD_AUDIT", "")]).strip(":")
        environment = users_environment() | store.environment() | {"LD_AUDIT": auditors}
        words, table = [os.fspath(word) for word in command], _Table(store, path)
        monitor, program = SpeedMonitor(), RunningProgram(ignores_children)
        with program.run(words, environment, stdout):
            with monitor:
                status = _wait_and_save(program, table)
            table.update(program.seconds())
            written = Path(out) if table.tallies else None
            try:
                table.save(monitor.speed)
            except InputError as error:
                written, kept = None, "is incomplete" if table.is_saved else "was not written"
                warnings.warn(f"{error}. The table {kept}", ModelWarning, stacklevel=2)
        _warn(store, table.tallies, out)
    count = sum(tally.count for tally in table.tallies.values())
    profiles = _kernel_profiles(table.tallies), _library_profiles(table.tallies)
    return Recording(status, written, table.wall_seconds, table.blas_seconds, count, *profiles)


def _require_writable(path: Path) -> None:
    """Refuse now what would otherwise fail after a long run."""
    folder = next(each for each in path.parents if each.exists())
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a plain file; choose another --out")
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"cannot write {path}: no file can be made there; choose another --out")


class _Table:
    """The table of calls of one run, as it was at the last `update`."""

    def __init__(self, store: Store, path: Path) -> None:
        self._store, self._path = store, path
        self._run = f"r{secrets.token_hex(4)}"  # the letter keeps it from being read as a number
        self.tallies: Tallies = {}
        self.wall_seconds = self.blas_seconds = 0.0
        self.is_saved = False

    def update(self, wall_seconds: float) -> None:
        self.tallies, self.wall_seconds = self._store.tallies(), wall_seconds
        total = _seconds(self.tallies)
        self.blas_seconds = min(self._store.busiest_seconds() or total, total, wall_seconds)

    def save(self, speed: MachineSpeed | None) -> None:
        """Write the calls, if there are any."""
        if not self.tallies:
            return
        run = {
            "callers": f"{_seconds(self.tallies) / self.blas_seconds:.4g}",
            "wall_s": f"{self.wall_seconds:.6f}",
            "arithmetic_s": speed and f"{speed.arithmetic_seconds * speed.mean_slowdown:.6g}",
            "memory_s": speed and f"{speed.memory_seconds:.6g}",
            "run": self._run,
        }
        write_files({self._path: _format_calls(self.tallies, run)}, ANY_FILE)
        self.is_saved = True


def _wait_and_save(program: RunningProgram, table: _Table) -> int:
    next_save = _SAVE_SECONDS
    while (status := program.wait_briefly()) is None:
        if (now := program.seconds()) >= next_save:
            before = time.thread_time()
            table.update(now)
            with suppress(InputError):  # a full disk must not end the program
                table.save(None)
            next_save = now + max(_SAVE_SECONDS, (time.thread_time() - before) / _SAVE_SHARE)
    return status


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
        library = escape_cell(call.library), escape_cell(call.library_version)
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


def _library_profiles(tallies: Tallies) -> list[LibraryProfile]:
    """The libraries, those that took longest first."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for call, tally in tallies.items():
        seconds[call.library, call.library_version] += tally.seconds
    total = sum(seconds.values())
    profiles = [LibraryProfile(*library, each / total) for library, each in seconds.items()]
    return sorted(profiles, key=lambda profile: -profile.share)


def _warn(store: Store, tallies: Tallies, out: object) -> None:
    gaps = []
    if not tallies:
        gaps.append(
            f"no BLAS or LAPACK call was seen, so {out} was not written. If the program has a "
            f"static BLAS, link it to a shared one. Otherwise {OTHER_ROUTE}"
        )
    if rounded := store.counter("rounded"):
        gaps.append(
            f"the program passed the limit of {EXACT_ENTRIES:,} distinct calls, so the sizes of "
            f"{counted(rounded, 'later call')} were rounded by up to 3%"
        )
    if lost := store.counter("lost"):
        gaps.append(f"the table was full, and lacks {counted(lost, 'call')}; record a shorter run")
    if unhooked := store.counter("unhooked"):
        gaps.append(
            f"{counted(unhooked, 'routine')} could not be intercepted; calls may be missing"
        )
    if rivals := store.rival_pools():
        gaps.append(
            f"one process calls libraries that each have a pool of threads, which can take cores "
            f"from each other: {', '.join(rivals)}. perfcal speedup tries settings that avoid it"
        )
    for gap in gaps:
        warnings.warn(gap, ModelWarning, stacklevel=3)


# Running a program with its input, output, environment, signals and exit status passed through.

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_LONGEST_WAIT = 0.05
#: The time in which a batch system, which signals a job's processes one by one, reaches them all.
_BROADCAST_SECONDS = 0.1
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


def users_environment() -> dict[str, str]:
    """This process's environment, without the LC_CTYPE that Python sets in the C locale."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") in _COERCED_LOCALES:
        with suppress(OSError):
            entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
            del environment["LC_CTYPE"]
            pairs = (each.partition("=") for each in entries)
            environment |= {name: value for name, _, value in pairs if name == "LC_CTYPE"}
    return environment


@contextmanager
def exit_statuses_kept() -> Iterator[bool]:
    """Stop ignoring SIGCHLD, which makes the kernel discard statuses. Gives whether it was."""
    is_ignored = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
    if is_ignored:
        _set_child_signal(signal.SIG_DFL)
    try:
        yield is_ignored
    finally:
        if is_ignored:
            _set_child_signal(signal.SIG_IGN)


def _set_child_signal(action: signal.Handlers = signal.SIG_IGN) -> None:
    """Through C, since `signal.signal` works only on the main thread."""
    ctypes.CDLL(None).signal(signal.SIGCHLD, ctypes.c_void_p(action))


class _GroupSignals:
    """Tells a signal that was sent to the whole job from one that was sent to this process alone.

    A signal does not say which it is. So an idle child blocks them, and keeps the former pending.
    It ends when its input closes, and so never outlives this process.
    """

    def __init__(self, numbers: Sequence[int]) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            with suppress(OSError):  # every signal is then passed on
                quiet: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
                self._child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={}, **quiet)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def include(self, number: int) -> bool:
        if self._child is None:
            return False
        status = Path(f"/proc/{self._child.pid}/status").read_text()
        pending = re.search(r"ShdPnd:\s*(\w+)", status)
        return pending is not None and bool(int(pending[1], 16) >> (number - 1) & 1)

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.communicate()


class RunningProgram:
    """A child process. Signals are passed on only if it was started from the main thread.

    ignores_children: whether it is to inherit an ignored SIGCHLD.
    """

    _child: subprocess.Popen[bytes]
    _group: _GroupSignals

    def __init__(self, ignores_children: bool = False) -> None:
        self._ignores_children = ignores_children
        self._arrived: list[int] = []
        self._start = 0.0
        self._end: float | None = None
        self._waiter = threading.Thread(target=self._wait, daemon=True)
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [getattr(signal, name) for name in _PASSED_ON] if is_main else []
        # A signal that is ignored, as under nohup, stays ignored in the program.
        self._signals = [n for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)]

    @contextmanager
    def run(
        self, command: Sequence[str], environment: Mapping[str, str], stdout: IO[Any] | None
    ) -> Iterator[None]:
        """Start the program. It is killed if the block is left while it still runs."""
        handlers = {number: signal.signal(number, self._note) for number in self._signals}
        try:
            self._start = time.monotonic()
            self._child = self._spawn(command, environment, stdout)
            self._waiter.start()
            self._group = _GroupSignals(self._signals)
            try:
                yield
            finally:
                self._child.kill()
                self._waiter.join()
                self._group.close()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def seconds(self) -> float:
        """How long the program ran, or has run so far."""
        return (self._end or time.monotonic()) - self._start

    def wait_briefly(self) -> int | None:
        """The exit status as a shell gives it, or None if the program still runs."""
        self._waiter.join(_LONGEST_WAIT)
        if self._arrived:
            self._waiter.join(_BROADCAST_SECONDS)
            self._pass_on()
        if self._end is None:
            return None
        status: int = self._child.returncode
        return status if status >= 0 else 128 - status

    def _note(self, number: int, _: object) -> None:
        self._arrived.append(number)

    def _wait(self) -> None:
        self._child.wait()
        self._end = time.monotonic()

    def _pass_on(self) -> None:
        """Send the program each signal that it has not had as a member of this process's group."""
        with closing(self._group) as group, suppress(ProcessLookupError):
            self._group = _GroupSignals(self._signals)  # a pending signal cannot be cleared
            arrived, self._arrived = self._arrived, []
            for number in arrived:
                if not (group.include(number) and os.getpgid(self._child.pid) == os.getpgrp()):
                    self._child.send_signal(number)

    def _spawn(
        self, command: Sequence[str], environment: Mapping[str, str], stdout: IO[Any] | None
    ) -> subprocess.Popen[bytes]:
        prepare = _set_child_signal if self._ignores_children else None
        try:
            # Open descriptors are inherited, as launchers such as mpirun and make rely on.
            return subprocess.Popen(
                command, env=environment, stdout=stdout, close_fds=False, preexec_fn=prepare
            )
        except OSError as error:
            raise InputError(
                f"cannot run {command[0]}: {error.strerror}; check the path"
            ) from error
