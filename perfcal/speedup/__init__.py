"""`perfcal speedup`: find the environment in which a program runs fastest, by running it."""

from __future__ import annotations

import os
import re
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perfcal.speedup.advice import Speedup

DEFAULT_BUDGET = 600.0


def speed_up(
    command: Sequence[str | os.PathLike[str]],
    *,
    blas: Mapping[str, str] | None = None,
    keep: str | Sequence[str] = (),
    try_: Mapping[str, str | Sequence[object]] | None = None,
    check: str | None = None,
    reset: str | None = None,
    shared: bool = False,
    budget: float = DEFAULT_BUDGET,
    out: str | os.PathLike[str] = "speedup",
    quiet: bool = False,
) -> Speedup:
    """Run a program many times, to find the environment variables that make it fastest.

    command: the program and its arguments. No shell is involved.
    blas: libraries to try besides those installed, by name.
    keep: variables to leave alone.
    try_: variables of the program's own, each with the values to try.
    check: a shell command that must succeed after each run, in place of comparing the answers.
        Its input is the program's output.
    reset: a shell command that runs before each run, in place of putting the program's files back.
    shared: whether other processes' load is normal here, so that runs beside it count.
    budget: seconds for the whole call.
    out: the folder for `env.sh`, the report and the table of calls.
    quiet: print no progress on stderr.

    Raises `InputError` if the program cannot be started, fails as it is, or outlasts the budget;
    if its files cannot be put back; if other processes keep the cores busy; and if `out` is in use,
    or holds a file of yours under one of those names.
    """
    started = time.monotonic()
    # The budget covers these imports, which take a second or two.
    from perfcal.calibration.settings import budget_of
    from perfcal.speedup.advice import SpeedupSession
    from perfcal.speedup.output import claimed
    from perfcal.speedup.program import UsersProgram
    from perfcal_runtime.errors import InputError

    if isinstance(command, str | os.PathLike) or not command:
        raise InputError("give the program and its arguments as a list, such as ['./app', 'in']")
    kept = set(filter(None, _listed(keep)))
    users = {name: _listed(values) for name, values in (try_ or {}).items()}
    for option, name in [*(("keep", each) for each in kept), *(("try", each) for each in users)]:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InputError(f"{option}: {name!r} is no variable's name, as OMP_NUM_THREADS is")
    for name, values in users.items():
        if name in kept:
            raise InputError(f"{name} is in both --try and --keep; give it to one of them")
        if not values or not all(values):
            raise InputError(f"try: {name} has an empty value; give such as {name}=1,2")
    program = UsersProgram([os.fspath(word) for word in command], check, reset, shared, users)
    deadline = started + budget_of(budget)
    with (
        _unwinding_on_signals(),
        claimed(Path(out)),
        tempfile.TemporaryDirectory(prefix="perfcal-speedup-") as scratch,
    ):
        session = SpeedupSession(program, Path(out), Path(scratch), deadline, quiet=quiet)
        return session.run(blas or {}, kept)


def _listed(values: str | Sequence[object]) -> list[str]:
    return [
        str(each).strip() for each in (values.split(",") if isinstance(values, str) else values)
    ]


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Have a signal that would end this process run the block's cleanup first, and all of it."""
    from perfcal.running import JOB_SIGNALS

    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    fatal = signal.SIG_DFL, signal.default_int_handler
    caught = [each for each in JOB_SIGNALS if is_main and signal.getsignal(each) in fatal]
    handlers = {number: signal.signal(number, unwind) for number in caught}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
