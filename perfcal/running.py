"""Running a user's program within a limit, and ending every process that it starts.

    perfcal ──fork──> supervisor ──> the program ──> its children

A process that is killed cannot clean up, and a program's children may leave its process group, as
those of `mpirun` and daemons do. So a supervisor stands between the two. It adopts all orphans
below it, and ends them when the caller asks or is gone. It answers a request with the program's id,
then its status and seconds, and at last the CPU time of all its processes.
"""

from __future__ import annotations

import ctypes
import gc
import math
import os
import resource
import selectors
import signal
import subprocess
import sys
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeGuard

import psutil

from perfcal_runtime.errors import InputError

#: A file or its descriptor, or None for this process's own stream.
File = IO[Any] | int | None
#: Takes what the program writes, piece by piece.
Sink = Callable[[bytes], None]

#: The signals that end a process, and that users and batch systems send to jobs.
JOB_SIGNALS = tuple(
    signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")
)
#: A child such as `tee` may still be passing output on when the program ends. It gets the short
#: wait if the caller has what it needs, and otherwise the long one.
_SHORT_WAIT, _LONG_WAIT = 0.02, 1.0
#: From SIGTERM to SIGKILL. mpirun takes two seconds to remove its shared memory.
_GRACE_SECONDS = 3.0
_POLL_SECONDS, _WATCH_SECONDS = 0.01, 0.02
#: The most that a pipe can hold, so that one read empties it.
_PIPE_BYTES = 2**20
_PR_SET_CHILD_SUBREAPER = 36
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


class ProgramEnd(NamedTuple):
    status: int | None  # minus the signal that ended it, or None if the limit did
    seconds: float
    cpu_seconds: float  # of all its processes, and of the supervisor


@dataclass(frozen=True)
class RunningProgram:
    pid: int
    _supervisor: int
    _start: float

    def seconds(self) -> float:
        return time.monotonic() - self._start

    def processes(self) -> Iterator[int]:
        """Their ids. Unlike psutil this reads no other process, so it disturbs the program less."""
        return _children_of(self._supervisor)


def _children_of(pid: int) -> Iterator[int]:
    with suppress(OSError):  # it has ended
        for listed in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, listed.read_text().split()):
                yield child
                yield from _children_of(child)


def describe_status(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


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


class Supervisor:
    """The caller's end. Programs get the cores and the folder that its maker had.

    Forking takes milliseconds, so a caller that runs many short programs keeps one.
    """

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.pid = fork(lambda: _supervise(theirs))
        #: Has it end the program's processes, and waits for that.
        self.close = weakref.finalize(self, _close, self.connection, self.pid)

    def receive(self) -> Any:
        try:
            return self.connection.recv()
        except EOFError:
            raise ChildProcessError("the process that supervises the program was killed") from None


def _close(connection: Connection, pid: int) -> None:
    connection.close()
    with suppress(ChildProcessError):  # the caller ignores SIGCHLD, or reaps its children itself
        os.waitpid(pid, 0)


class _Request(NamedTuple):
    command: Sequence[str]
    environment: Mapping[str, str]
    streams: list[int | None]  # a descriptor stands for one that is sent next
    group: int | None  # the process group to join, in the foreground


def run_program(
    command: Sequence[str],
    *,
    environment: Mapping[str, str] | None = None,
    stdin: File = subprocess.DEVNULL,
    stdout: File | Sink = None,
    stderr: File | Sink = None,
    limit: float = math.inf,
    foreground: bool = False,
    watch: Callable[[RunningProgram], None] | None = None,
    has_enough: Callable[[], bool] = lambda: False,
    supervisor: Supervisor | None = None,
) -> ProgramEnd:
    """Run a program for at most `limit` seconds. Raises InputError if it cannot be started.

    foreground: run it as a shell would, with the caller's terminal and process group, and leave
        the processes that outlast it alone. Otherwise it has no terminal, so a prompt fails.
    watch: called many times a second while it runs.
    has_enough: whether the output so far will do, so that its children need not be waited for.
    """
    with ExitStack() as stack:
        if supervisor is None:
            stack.callback((supervisor := Supervisor()).close)
        selector = stack.enter_context(selectors.DefaultSelector())
        selector.register(connection := supervisor.connection, selectors.EVENT_READ)
        with ExitStack() as writing_ends:
            streams = [
                _descriptor(s, selector, stack, writing_ends) for s in (stdin, stdout, stderr)
            ]
            variables = users_environment() if environment is None else environment
            connection.send(
                _Request(command, variables, streams, os.getpgrp() if foreground else None)
            )
            for each in filter(_is_open, streams):
                send_handle(connection, each, supervisor.pid)
        if isinstance(started := supervisor.receive(), OSError):
            raise InputError(f"cannot run {command[0]}: {started.strerror}; check the path")
        program = RunningProgram(started, supervisor.pid, time.monotonic())
        status, seconds = None, limit
        while (left := limit - program.seconds()) > 0:
            if _is_message_next(selector, min(left, _WATCH_SECONDS if watch else 60)):
                status, seconds = supervisor.receive()
                break
            if watch:
                watch(program)
        while status is not None and not _is_message_next(selector, _POLL_SECONDS):
            if program.seconds() > seconds + (_SHORT_WAIT if has_enough() else _LONG_WAIT):
                break
        connection.send(None)  # to end what is left
        while not isinstance(cpu_seconds := supervisor.receive(), float):
            continue  # it ended just as the limit did
        _is_message_next(selector, 0)  # reads the last output
    return ProgramEnd(status, seconds, cpu_seconds)


def _is_open(stream: int | None) -> TypeGuard[int]:
    return stream not in (None, subprocess.DEVNULL)


def _descriptor(
    stream: File | Sink, selector: selectors.BaseSelector, ours: ExitStack, theirs: ExitStack
) -> int | None:
    if not callable(stream):
        return stream if stream is None or isinstance(stream, int) else stream.fileno()
    reading, writing = os.pipe()
    ours.callback(os.close, reading)
    theirs.callback(os.close, writing)
    selector.register(reading, selectors.EVENT_READ, stream)
    return writing


def _is_message_next(selector: selectors.BaseSelector, timeout: float) -> bool:
    """Wait for the supervisor or for output, and read once from each pipe that has some."""
    ready = [key for key, _ in selector.select(timeout)]
    pipes = [key for key in ready if key.data]
    for pipe in pipes:
        if data := os.read(pipe.fd, _PIPE_BYTES):
            pipe.data(data)
        else:
            selector.unregister(pipe.fd)
    return len(pipes) < len(ready)


def fork(run: Callable[[], None]) -> int:
    """Call `run` in a child process, which never returns. Gives its id."""
    flush_output()
    # Python warns of forking beside threads, and BLAS always has some. The child starts its own.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        run()
        status = 0
    except BaseException:
        with suppress(Exception):
            traceback.print_exc()
    finally:
        flush_output()
        os._exit(status)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # it may be closed, full or None
            stream.flush()
    ctypes.CDLL(None).fflush(None)


# The rest runs in the supervisor.


def _supervise(caller: Connection) -> None:
    """Programs inherit open descriptors, as mpirun and make need, and ignored signals."""
    os.setpgid(0, 0)  # the caller may be killed together with its group
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    gc.disable()  # the caller's files must not be closed twice
    for descriptor in [int(each.name) for each in Path("/proc/self/fd").iterdir()]:
        with suppress(OSError):  # its pipes and locks must close when it closes them
            if descriptor != caller.fileno() and not os.get_inheritable(descriptor):
                os.close(descriptor)
    ignores_children = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
    # A batch system signals all processes of a job, and this one must be the last to end.
    for number in (signal.SIGCHLD, *JOB_SIGNALS):
        if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    with suppress(EOFError, ConnectionError):  # the caller is gone
        while True:
            if request := caller.recv():
                _serve(caller, request, signals, ignores_children)


def _serve(caller: Connection, request: _Request, signals: int, ignores_children: bool) -> None:
    streams = [recv_handle(caller) if _is_open(each) else each for each in request.streams]
    ignore_children = partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    with ExitStack() as received:
        for each in filter(_is_open, streams):
            os.set_inheritable(each, False)
            received.callback(os.close, each)
        cpu_seconds, began = _cpu_seconds(), time.monotonic()
        try:
            program = subprocess.Popen(
                request.command,
                env=request.environment,
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                close_fds=False,
                process_group=request.group,
                start_new_session=request.group is None,
                preexec_fn=ignore_children if ignores_children else None,
            )
        except OSError as error:
            return caller.send(error)
    try:
        caller.send(program.pid)
        for pid, status in _ended_children(caller, signals):
            if pid == program.pid:
                program.returncode = os.waitstatus_to_exitcode(status)
                caller.send((program.returncode, time.monotonic() - began))
                if request.group is not None:
                    break
    finally:
        if request.group is None or program.returncode is None:
            _end_descendants()
    return caller.send(_cpu_seconds() - cpu_seconds)


def _ended_children(caller: Connection, signals: int) -> Iterator[tuple[int, int]]:
    """Each with its status, until none is left or the caller has something to say."""
    with suppress(ChildProcessError):
        while True:
            if (ended := os.waitpid(-1, os.WNOHANG))[0]:
                yield ended
            elif caller in wait([caller, signals]):
                return
            else:
                os.read(signals, _PIPE_BYTES)


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return float(sum(each.ru_utime + each.ru_stime for each in usages))


def _end_descendants() -> None:
    """Returns once none is left, or if one cannot be killed."""
    asked, deadline = set(), time.monotonic() + _GRACE_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline + _GRACE_SECONDS:
            while os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):  # it has ended, or runs as another user
                    if time.monotonic() > deadline:
                        process.kill()
                    elif process not in asked:
                        asked.add(process)
                        process.terminate()
            time.sleep(_POLL_SECONDS)
