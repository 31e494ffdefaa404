"""Running a user's program within a limit, and ending every process that it starts.

    perfcal ──fork──> supervisor ──> the program ──> its children

A process that is killed cannot clean up, and a program's children may leave its process group, as
those of `mpirun` and daemons do. So a supervisor stands between the two. It adopts all orphans
below it, and ends them when the caller asks or is gone. It sends three messages: the program's id,
then its status and seconds, and at last the CPU time of all its processes.
"""

from __future__ import annotations

import ctypes
import gc
import math
import os
import pickle
import resource
import selectors
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, Any, NamedTuple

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
) -> ProgramEnd:
    """Run a program for at most `limit` seconds. Raises InputError if it cannot be started.

    foreground: run it as a shell would, with the caller's terminal and process group, and leave
        the processes that outlast it alone. Otherwise it has no terminal, so a prompt fails.
    watch: called many times a second while it runs.
    has_enough: whether the output so far will do, so that its children need not be waited for.
    """
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        supervisor, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        stack.enter_context(supervisor)
        with theirs, ExitStack() as writing_ends:
            outputs = [_piped(each, selector, stack, writing_ends) for each in (stdout, stderr)]
            start = partial(_start, command, environment, stdin, *outputs, foreground=foreground)
            pid = fork(lambda: _supervise(theirs, start, foreground))
        stack.callback(_end_supervisor, supervisor, pid)
        selector.register(supervisor, selectors.EVENT_READ)
        if isinstance(started := _receive(supervisor), OSError):
            raise InputError(f"cannot run {command[0]}: {started.strerror}; check the path")
        program = RunningProgram(started, pid, time.monotonic())
        status, seconds = None, limit
        while (left := limit - program.seconds()) > 0:
            if _is_message_next(selector, min(left, _WATCH_SECONDS if watch else 60)):
                status, seconds = _receive(supervisor)
                break
            if watch:
                watch(program)
        while status is not None and not _is_message_next(selector, _POLL_SECONDS):
            if program.seconds() > seconds + (_SHORT_WAIT if has_enough() else _LONG_WAIT):
                break
        supervisor.shutdown(socket.SHUT_WR)
        while not isinstance(cpu_seconds := _receive(supervisor), float):
            continue  # it ended just as the limit did
        _is_message_next(selector, 0)  # reads the last output
    return ProgramEnd(status, seconds, cpu_seconds)


def _piped(
    stream: File | Sink, selector: selectors.BaseSelector, ours: ExitStack, theirs: ExitStack
) -> File:
    if not callable(stream):
        return stream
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


def _receive(supervisor: socket.socket) -> Any:
    if message := supervisor.recv(2**16):
        return pickle.loads(message)  # from our own fork
    raise ChildProcessError("the process that supervises the program was killed")


def _end_supervisor(supervisor: socket.socket, pid: int) -> None:
    """Have it end the program's processes, and wait for that."""
    supervisor.shutdown(socket.SHUT_WR)
    with suppress(ChildProcessError):  # the caller ignores SIGCHLD, or reaps its children itself
        os.waitpid(pid, 0)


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


def _start(
    command: Sequence[str],
    environment: Mapping[str, str] | None,
    stdin: File,
    stdout: File,
    stderr: File,
    *,
    foreground: bool,
) -> subprocess.Popen[bytes]:
    """The program inherits open descriptors, as mpirun and make need, and ignored signals."""
    group = os.getpgrp()
    os.setpgid(0, 0)  # the caller may be killed together with its group
    ignores_children = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
    # A batch system signals all processes of a job, and this one must be the last to end.
    for number in (signal.SIGCHLD, *JOB_SIGNALS):
        if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    ignore_children = partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    return subprocess.Popen(
        command,
        env=users_environment() if environment is None else environment,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        close_fds=False,
        process_group=group if foreground else None,
        start_new_session=not foreground,
        preexec_fn=ignore_children if ignores_children else None,
    )


def _supervise(
    caller: socket.socket, start: Callable[[], subprocess.Popen[bytes]], foreground: bool
) -> None:
    def send(message: object) -> None:
        with suppress(ConnectionError):
            caller.send(pickle.dumps(message))

    gc.disable()  # the caller's files must not be closed again below
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    began = time.monotonic()
    try:
        program = start()
    except OSError as error:
        return send(error)
    # The caller's pipes and locks must close when the caller closes them.
    os.closerange(3, caller.fileno())
    os.closerange(
        caller.fileno() + 1, max(int(e.name) for e in Path("/proc/self/fd").iterdir()) + 1
    )
    signals, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    send(program.pid)
    with suppress(ChildProcessError):  # no process is left
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == program.pid:
                send((os.waitstatus_to_exitcode(status), time.monotonic() - began))
                if foreground:
                    break
            elif not pid and caller in wait([caller, signals]):
                _end_descendants()
                break
            elif not pid:
                os.read(signals, _PIPE_BYTES)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return send(float(sum(each.ru_utime + each.ru_stime for each in usages)))


def _end_descendants() -> None:
    """Raises ChildProcessError once none is left. It returns if one cannot be killed."""
    asked, deadline = set(), time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline + _GRACE_SECONDS:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):  # it has ended, or runs as another user
                if time.monotonic() > deadline:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()
        time.sleep(_POLL_SECONDS)
        while os.waitpid(-1, os.WNOHANG)[0]:
            continue
