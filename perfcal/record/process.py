"""Running a program with its input, output, signals and exit status passed through."""

from __future__ import annotations

import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

from perfcal_runtime.errors import InputError

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SI_KERNEL = 0x80
#: Another thread may be handed the signal that ends a wait, so no wait is longer than this.
_LONGEST_WAIT = 0.05


class RunningProgram:
    """A child process. Signals are passed on only if it was started from the main thread."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [getattr(signal, name) for name in _PASSED_ON] if is_main else []
        # A signal that is ignored, as under nohup, stays ignored in the program.
        self._signals = [n for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)]

    def _pass_on(self, number: int, _: object = None) -> None:
        if self._child is None:
            self._early.append(number)
        else:
            self._child.send_signal(number)

    @contextmanager
    def run(
        self, command: Sequence[str], environment: Mapping[str, str], stdout: IO[Any] | None
    ) -> Iterator[None]:
        """Start the program. It is killed if the block is left while it still runs."""
        handlers = {number: signal.signal(number, self._pass_on) for number in self._signals}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:
            self._child = _start(command, environment, stdout)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, *self._signals])
            for number in self._early:
                self._pass_on(number)
            yield
        finally:
            if self._child is not None:
                self._child.kill()
                self._child.wait()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def wait_briefly(self) -> int | None:
        """The exit status as a shell gives it, or None if the program still runs."""
        assert self._child is not None
        arrived = signal.sigtimedwait([signal.SIGCHLD, *self._signals], _LONGEST_WAIT)
        if arrived is not None and arrived.si_signo != signal.SIGCHLD:
            # The terminal sends these to the whole job, so the program has had its own.
            keyed = arrived.si_signo in (signal.SIGINT, signal.SIGQUIT)
            if not (keyed and arrived.si_code == _SI_KERNEL):
                self._pass_on(arrived.si_signo)
        status = self._child.poll()
        return status if status is None or status >= 0 else 128 - status


def _start(
    command: Sequence[str], environment: Mapping[str, str], stdout: IO[Any] | None
) -> subprocess.Popen[bytes]:
    try:
        # Open descriptors are inherited, as launchers such as mpirun and make rely on.
        return subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}; check the path") from error
