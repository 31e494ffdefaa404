"""Runs each worker in a process of its own, and notices when one dies or hangs.

A process is forked where the device allows that. It then has the user's kernels as they are, even
those that cannot be pickled, and starts in milliseconds. CUDA does not survive a fork, so a GPU's
worker is a new interpreter, to which its kernels are pickled. It is a thread if they cannot be, or
if the calling program already holds a GPU that admits one process at a time.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import TypeVar

from perfcal import running
from perfcal.machine_speed import reference_loops
from perfcal.measure.caches import line_flusher, pool_allowance
from perfcal.measure.records import (
    IN_REFERENCE,
    Death,
    Fault,
    Plan,
    Reply,
    Request,
    StartRequest,
    Target,
    TimingRequest,
)
from perfcal.measure.timer import native_loop
from perfcal.measure.worker import Progress, WorkerSetup, serve
from perfcal_runtime.devices import KINDS, Machine, WorkerSpec, blas_threads
from perfcal_runtime.serialisation import serialise

_POLL_SECONDS = 0.2
#: A call also gets this many times what it is expected to take before it counts as hung.
_HANG_MULTIPLE = 30
#: A new interpreter may have to import large libraries from a slow file system.
_START_SECONDS = 120.0
_PR_SET_PDEATHSIG = 1
_PROGRAM = "from perfcal.measure.processes import main; main()"

Result = TypeVar("Result")


def fork(run: Callable[[], None]) -> int:
    """Call `run` in a child process, which never returns and dies with its parent. Gives its id."""
    parent = os.getpid()

    def detached() -> None:
        _detach(parent)
        run()

    return running.fork(detached)


def _detach(parent: int) -> None:
    """Leave Ctrl-C to the parent, and have this process killed when the parent ends."""
    os.setpgid(0, 0)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a kernel may still print to the terminal
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def kill(pid: int) -> int:
    """End a child, with any programs that it has started, and give its exit code."""
    for send in (os.killpg, os.kill):
        with suppress(ProcessLookupError):
            send(pid, signal.SIGKILL)
    with suppress(ChildProcessError):  # the user's program reaps its children itself
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return 1


def can_start_afresh(target: Target) -> bool:
    """Whether the target's kernel can be pickled for a new interpreter."""
    try:
        serialise(target)
    except Exception:  # a user's kernel may hold anything
        return False
    return True


def _death_by(error: BaseException, progress: Progress) -> Death:
    return Death(Fault("raised", f"it raised {type(error).__name__}: {error}"), progress.position)


def _serve_on_new_thread(setup: WorkerSetup, connection: Connection, progress: Progress) -> None:
    """libgomp keeps a team of threads for each thread, and a forked one's team is gone."""

    def run() -> None:
        status = 1
        try:
            serve(setup, connection, progress, owns_process=True)
            status = 0
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except BaseException as error:
            connection.send(_death_by(error, progress))
        finally:
            running.flush_output()
            os._exit(status)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()


def _spawn(connection: Connection, *files: int) -> subprocess.Popen[bytes]:
    """Start a new interpreter that runs `main` on this end of a pipe, and inherits the files."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, str(os.getpid()), str(connection.fileno())],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(each or os.curdir for each in sys.path)},
        stdin=subprocess.DEVNULL,
        stdout=2,  # what a kernel prints must not end up in `--json`
        pass_fds=(connection.fileno(), *files),
    )


def main() -> None:
    """The program of a new interpreter: it receives a function, and calls it on the connection."""
    parent, socket = map(int, sys.argv[1:])
    _detach(parent)
    connection = Connection(socket)
    pickle.loads(connection.recv_bytes())(connection)


def _serve_spawned(setup: WorkerSetup, file: int, connection: Connection) -> None:
    _serve_on_new_thread(setup, connection, Progress(mmap.mmap(file, Progress.BYTES)))


def call_on_devices(
    specs: Sequence[WorkerSpec], function: Callable[[], Result], seconds: float
) -> Result:
    """Call a function that opens these devices for about `seconds`, and leave them free after.

    A CUDA context lasts as long as its process, so the call is made in a new interpreter.
    Raises RuntimeError, with the cause, if it fails there.
    """
    kinds = [KINDS[name] for name in {spec.kind for spec in specs}]
    if all(kind.survives_fork for kind in kinds) or any(k.is_held_exclusively() for k in kinds):
        return function()
    return call_in_worker(function, _START_SECONDS + _HANG_MULTIPLE * seconds, afresh=True)


def call_in_worker(function: Callable[[], Result], limit: float, *, afresh: bool = False) -> Result:
    """Call a function that may crash or hang in a fork, or if `afresh` in a new interpreter.

    Raises RuntimeError, with the cause, if it fails or has not returned after `limit` seconds.
    """
    ours, theirs = Pipe()
    with ours:
        with theirs:
            program = _spawn(theirs) if afresh else None
            pid = program.pid if program else fork(lambda: _send_result(function, theirs))
        reply: Result | RuntimeError | OSError | EOFError = RuntimeError(
            f"it did not return within {limit:.1f} s"
        )
        try:
            if afresh:
                ours.send_bytes(serialise(partial(_send_result, function)))
            if ours.poll(limit):
                reply = ours.recv()
        except (EOFError, OSError) as error:
            reply = error
        finally:
            code = kill(pid)
            if program:
                program.returncode = code
    if isinstance(reply, EOFError | OSError):
        raise RuntimeError(_describe_exit(code))
    if isinstance(reply, RuntimeError):
        raise reply
    return reply


def _send_result(function: Callable[[], object], connection: Connection) -> None:
    try:
        connection.send(function())
    except Exception as error:
        connection.send(RuntimeError(f"{type(error).__name__}: {error}"))


class _WorkerProcess:
    """One worker, and the requests that it has not answered."""

    def __init__(self, setup: WorkerSetup, *, afresh: bool) -> None:
        self.requests: deque[Request] = deque()
        self.connection, theirs = Pipe()
        self._pid: int | None = None
        self._is_paused = False
        self._thread: threading.Thread | None = None
        self._program: subprocess.Popen[bytes] | None = None
        with tempfile.TemporaryFile() as file:
            file.truncate(Progress.BYTES)
            self.progress = Progress(mmap.mmap(file.fileno(), Progress.BYTES))
            self.progress.begin(IN_REFERENCE)
            kind = KINDS[setup.spec.kind]
            if kind.survives_fork and not afresh:
                with theirs:
                    self._pid = fork(lambda: _serve_on_new_thread(setup, theirs, self.progress))
            elif not kind.is_held_exclusively() and all(
                map(can_start_afresh, setup.targets.values())
            ):
                with theirs:
                    self._program = _spawn(theirs, file.fileno())
                self._pid = self._program.pid
                self.connection.send_bytes(serialise(partial(_serve_spawned, setup, file.fileno())))
            else:
                self._thread = threading.Thread(target=self._serve_here, args=(setup, theirs))
                self._thread.daemon = True
                self._thread.start()
        self._last_step, self._since = self.progress.steps, time.monotonic()

    def _serve_here(self, setup: WorkerSetup, connection: Connection) -> None:
        with connection, suppress(OSError):  # the parent may have given up on it
            try:
                serve(setup, connection, self.progress, owns_process=False)
            except BaseException as error:
                connection.send(_death_by(error, self.progress))

    def send(self, request: Request) -> None:
        if not self.requests:
            self._since = time.monotonic()
            self.pause(False)
        self.requests.append(request)
        with suppress(OSError):  # it has died, which `receive` will find
            self.connection.send(request)

    def pause(self, paused: bool) -> None:
        if self._pid is not None and paused != self._is_paused:
            self._is_paused = paused
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGSTOP if paused else signal.SIGCONT)

    def receive(self) -> Reply | Warning:
        try:
            reply: Reply | Warning = self.connection.recv()
        except (EOFError, OSError):
            return Death(Fault("crashed", _describe_exit(self.close())), self.progress.position)
        if not isinstance(reply, Warning):
            self.requests.popleft()
        self._since = time.monotonic()
        return reply

    def seconds_hung(self, limit: float) -> float:
        """How long it has been in one call if that is too long, and otherwise 0."""
        now, steps = time.monotonic(), self.progress.steps
        if steps != self._last_step:
            self._last_step, self._since = steps, now
        if self.requests and isinstance(self.requests[0], TimingRequest):
            limit = max(limit, _HANG_MULTIPLE * max(self.requests[0].expected))
        elif self.requests and isinstance(self.requests[0], StartRequest):
            limit = max(limit, _START_SECONDS)
        return now - self._since if self.requests and now - self._since > limit else 0.0

    def close(self) -> int:
        """End the worker, and give its exit code."""
        self.connection.close()
        if self._thread is not None:
            self._thread.join(1)
        pid, self._pid = self._pid, None
        if pid is None:
            return 1
        code = kill(pid)
        if self._program is not None:
            self._program.returncode = code
        return code


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it ended its process, with status {code}"
    advice = "; memory may have run out" if -code == signal.SIGKILL else ""
    return f"it crashed with signal {-code} ({signal.strsignal(-code)}){advice}"


class WorkerProcesses:
    """The `Workers` of a real machine. One that has died is started again by its next request."""

    def __init__(self, setups: dict[str, WorkerSetup], hang_seconds: float, afresh: bool) -> None:
        self._setups, self._hang_seconds, self._afresh = setups, hang_seconds, afresh
        self._running: dict[str, _WorkerProcess] = {}
        self._ready: list[str] = []

    def submit(self, worker: str, request: Request) -> None:
        if worker not in self._running:
            self._running[worker] = _WorkerProcess(self._setups[worker], afresh=self._afresh)
        self._running[worker].send(request)

    def pause(self, worker: str) -> None:
        if worker in self._running:
            self._running[worker].pause(True)

    def receive(self) -> tuple[str, Reply | Warning]:
        while not self._ready:
            busy = {each.connection: name for name, each in self._running.items() if each.requests}
            ready = wait(list(busy), _POLL_SECONDS)
            self._ready = [name for connection, name in busy.items() if connection in ready]
            for name in set(busy.values()).difference(self._ready):
                if seconds := self._running[name].seconds_hung(self._hang_seconds):
                    advice = "a larger --budget waits longer"
                    fault = Fault("hung", f"it had not returned after {seconds:.0f} s ({advice})")
                    return name, self._remove(
                        name, Death(fault, self._running[name].progress.position)
                    )
        name = self._ready.pop()
        reply = self._running[name].receive()
        return name, self._remove(name, reply) if isinstance(reply, Death) else reply

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()

    def _remove(self, name: str, death: Death) -> Death:
        self._running.pop(name).close()
        return death


@contextmanager
def open_workers(
    plan: Plan, specs: Sequence[WorkerSpec], seconds: float, hang_seconds: float, afresh: bool
) -> Iterator[WorkerProcesses]:
    """The workers of a measurement of `seconds`, which start at their first request.

    `afresh` makes them new interpreters.
    """
    native_loop()  # these are built once, for all the forked workers
    reference_loops()
    line_flusher()
    # A group that waits for its turn keeps its pools, and fills them in its own part of the time.
    on_cpu = sum(not spec.is_accelerator for spec in specs)
    pool_bytes = pool_allowance(on_cpu, seconds / (len(plan.groups) or 1))
    setups = {}
    for spec in specs:
        targets = plan.targets_of(spec)
        group = plan.group(next(iter(targets.values())).group)
        cpu_workers = sum(each in specs and not each.is_accelerator for each in group)
        setups[spec.name] = WorkerSetup(spec, targets, plan.seed, cpu_workers, pool_bytes)
    workers = WorkerProcesses(setups, hang_seconds, afresh)
    # Each worker takes two file descriptors, and the usual soft limit is 1024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 2 * len(specs), hard), hard))
    try:
        # After a fork, setting OpenBLAS's count starts a thread for each core. A worker that
        # inherits the right count starts none.
        with blas_threads(Machine(workers=())):
            yield workers
    finally:
        workers.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
