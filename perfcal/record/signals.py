"""Passing the signals that perfcal gets on to the program that it records, each exactly once."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from perfcal.running import JOB_SIGNALS

#: The time in which a batch system, which signals a job's processes one by one, reaches them all.
_BROADCAST_SECONDS = 0.1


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


@contextmanager
def signals_held() -> Iterator[Callable[[int], None]]:
    """Hold this process's signals, and give a function that passes them on to a program's id.

    That leaves out those which the program has had as a member of this process's group. Only the
    main thread can hold signals, and one that is ignored, as under nohup, stays ignored.
    """
    numbers = JOB_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    held = [each for each in numbers if signal.getsignal(each) not in (signal.SIG_IGN, None)]
    arrived: list[int] = []
    group = _GroupSignals(held)

    def pass_on(pid: int) -> None:
        nonlocal group, arrived
        if arrived:
            time.sleep(_BROADCAST_SECONDS)
            with closing(group) as before, suppress(ProcessLookupError):
                group = _GroupSignals(held)  # a pending signal cannot be cleared
                due, arrived = arrived, []
                for number in due:
                    if not (before.include(number) and os.getpgid(pid) == os.getpgrp()):
                        os.kill(pid, number)

    handlers = {each: signal.signal(each, lambda n, _: arrived.append(n)) for each in held}
    try:
        yield pass_on
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        group.close()
