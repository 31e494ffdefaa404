"""Running a program with its input, output, environment, signals and exit status passed through."""

from __future__ import annotations

import ctypes
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from perfcal_runtime.errors import InputError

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

    @property
    def pid(self) -> int:
        return self._child.pid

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
