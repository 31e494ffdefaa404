"""Calling a function in a process of its own, and ending every process that it starts.

    perfcal ──fork──> supervisor ──fork──> the function ──> the program ──> its children

The supervisor adopts all orphans below it, so it also finds the ranks of mpirun and daemons, which
leave their process groups. It cleans up when the function returns, when the time is up, and when
perfcal is interrupted or killed.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import re
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Generic, TypeVar

from perfcal.measure.launcher import adopt_orphans, descendants, kill_descendants
from perfcal.measure.processes import fork
from perfcal.record.running import exit_statuses_kept

_PR_SET_PDEATHSIG = 1
#: From SIGTERM to SIGKILL. mpirun takes two seconds to remove its shared memory.
_GRACE_SECONDS = 3.0
#: Processes are looked at after this share of the time so far, so that a long run pays little.
_WATCH_SHARE, _SHORTEST_WAIT = 0.1, 0.01
_THREADED_LIBRARY = re.compile(r"/(lib(?:\w*blas|blis|mkl_rt|[gi]?omp)[^/\s]*)$", re.MULTILINE)

Value = TypeVar("Value")


@dataclass
class ProcessUsage:
    """What was seen of a program's processes while they ran."""

    libraries: set[str] = field(default_factory=set)  # file names of BLAS and OpenMP libraries
    ranks: int = 1  # the most processes with such a library that ran at once


@dataclass
class Supervised(Generic[Value]):
    """How a call ended. If it returned in time, `fault` is None."""

    value: Value | None
    fault: str | None
    timed_out: bool
    usage: ProcessUsage


def supervise(
    function: Callable[[], Value], limit: float, *, watch: bool = False
) -> Supervised[Value]:
    """Call `function` for at most `limit` seconds. `watch` fills in the result's `usage`."""
    with exit_statuses_kept(), tempfile.TemporaryFile() as reply, tempfile.TemporaryFile() as end:
        supervisor = fork(lambda: _supervise(lambda: _call(function, reply), limit, watch, end))
        try:
            os.waitid(os.P_PID, supervisor, os.WEXITED | os.WNOWAIT)
        finally:  # wait for its cleanup, also after a signal
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(supervisor, signal.SIGTERM)
                os.waitpid(supervisor, 0)
        end.seek(0)
        reply.seek(0)
        # Both files are unnamed, and were written by our own forks.
        code, usage = pickle.load(end)
        if code == 0:
            value, fault = pickle.load(reply)
            return Supervised(value, fault, False, usage)
    fault = f"it had not ended after {limit:.1f} s" if code is None else describe_status(code)
    return Supervised(None, fault, code is None, usage)


def describe_status(code: int) -> str:
    if code < 0:
        return f"it was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"it exited with status {code}"


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Have SIGTERM and SIGHUP run the block's cleanup before they end this process."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second one must not cut the cleanup short
            raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    fatal = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    caught = [number for number in fatal if signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _call(function: Callable[[], object], reply: IO[bytes]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Without a terminal, a prompt fails at once. The leader of a group cannot start a session.
    os.setpgid(0, os.getppid())
    os.setsid()
    try:
        pickle.dump((function(), None), reply)
    except Exception as error:
        pickle.dump((None, str(error) or type(error).__name__), reply)
    reply.flush()


def _supervise(call: Callable[[], None], limit: float, watch: bool, end: IO[bytes]) -> None:
    awaited = [signal.SIGCHLD, signal.SIGTERM]
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    adopt_orphans()
    start, child, code, usage = time.monotonic(), fork(call), None, ProcessUsage()
    try:
        while code is None and (left := start + limit - time.monotonic()) > 0:
            pause = max(_SHORTEST_WAIT, _WATCH_SHARE * (limit - left)) if watch else left
            arrived = signal.sigtimedwait(awaited, min(pause, left))
            if arrived is not None and arrived.si_signo == signal.SIGTERM:
                break
            code = dict(_reap()).get(child)
            if watch:
                _look_at_processes(usage)
    finally:
        _end_descendants()
    pickle.dump((code, usage), end)
    end.flush()


def _reap() -> Iterator[tuple[int, int]]:
    """The id and the exit code of each child that has ended."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def _end_descendants() -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for pid in descendants():
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGTERM)
    while set(descendants().values()) - {"Z"} and time.monotonic() < deadline:
        time.sleep(_SHORTEST_WAIT)
    kill_descendants()


def _look_at_processes(usage: ProcessUsage) -> None:
    running, ours = 0, Path("/proc/self/auxv").read_bytes()
    for pid, state in descendants().items():
        with suppress(OSError):
            # A fork of perfcal has perfcal's libraries, and shares its auxiliary vector.
            if Path(f"/proc/{pid}/auxv").read_bytes() != ours:
                names = _THREADED_LIBRARY.findall(
                    os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
                )
                usage.libraries.update(names)
                running += bool(names) and state == "R"
    usage.ranks = max(usage.ranks, running)
