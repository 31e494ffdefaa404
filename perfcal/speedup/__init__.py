"""`perfcal speedup`: find the environment in which a program runs fastest, by running it."""

from __future__ import annotations

import os
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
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
    check: str | None = None,
    budget: float = DEFAULT_BUDGET,
    out: str | os.PathLike[str] = "speedup",
    quiet: bool = False,
) -> Speedup:
    """Run a program many times, to find the environment variables that make it fastest.

    command: the program and its arguments. No shell is involved.
    blas: libraries to try besides those installed, by name.
    keep: variables to leave alone.
    check: a shell command that must succeed after each run. Its input is the program's output.
    budget: seconds for the whole call.
    out: the folder for `env.sh`, the report and the table of calls.
    quiet: print no progress on stderr.

    Raises `InputError` if the program cannot be started, fails as it is, or outlasts the budget,
    and if `out` is in use, or holds a file of yours under one of those names.
    """
    started = time.monotonic()
    # The budget covers these imports, which take a second or two.
    from perfcal.calibration.settings import budget_of
    from perfcal.speedup.advice import SpeedupSession
    from perfcal.speedup.output import claimed
    from perfcal.speedup.supervision import unwinding_on_signals
    from perfcal_runtime.errors import InputError

    if isinstance(command, str | os.PathLike) or not command:
        raise InputError("give the program and its arguments as a list, such as ['./app', 'in']")
    names = [each.strip() for each in (keep.split(",") if isinstance(keep, str) else keep)]
    for name in filter(None, names):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InputError(f"keep: {name!r} is no variable's name; give such as OMP_NUM_THREADS")
    words = [os.fspath(word) for word in command]
    deadline = started + budget_of(budget)
    with unwinding_on_signals(), claimed(Path(out)), tempfile.TemporaryDirectory() as scratch:
        session = SpeedupSession(words, check, Path(out), Path(scratch), deadline, quiet=quiet)
        return session.run(blas or {}, set(names))
