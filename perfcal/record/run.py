"""Running a program under the recorder."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from perfcal.files import write_files
from perfcal.record.build import OTHER_ROUTE, recorder_library
from perfcal.record.process import RunningProgram
from perfcal.record.profile import KernelProfile, format_calls, kernel_profiles
from perfcal.record.routines import DistinctCall, Tally
from perfcal.record.store import EXACT_ENTRIES, Store
from perfcal.units import counted
from perfcal_runtime.errors import InputError, ModelWarning

#: The table is saved this often, in case perfcal is killed with the program...
_SAVE_SECONDS = 1.0
#: ...or less often, if saving would otherwise take more than this share of a core.
_SAVE_SHARE = 0.02
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Recording:
    """How a recorded program ended, and where its time went.

    status: its exit status, or 128 plus the number of the signal that ended it.
    out: the table of calls, or None if no call was seen.
    blas_seconds: the part of `wall_seconds` that was spent in the calls.
    """

    status: int
    out: Path | None
    wall_seconds: float
    blas_seconds: float
    count: int
    kernels: list[KernelProfile]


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
    auditors = [str(recorder_library()), os.environ.get("LD_AUDIT", "")]
    program = RunningProgram()
    with closing(Store()) as store:
        environment = os.environ | store.environment() | {"LD_AUDIT": ":".join(auditors).strip(":")}
        start = time.monotonic()
        with program.run([os.fspath(word) for word in command], environment, stdout):
            next_save = start + _SAVE_SECONDS
            while (status := program.wait_briefly()) is None:
                if (now := time.monotonic()) >= next_save:
                    before = time.thread_time()
                    with suppress(InputError):  # a full disk must not end the program
                        _save(store, path, now - start)
                    next_save = now + max(
                        _SAVE_SECONDS, (time.thread_time() - before) / _SAVE_SHARE
                    )
            wall_seconds = time.monotonic() - start
            tallies, blas_seconds = _save(store, path, wall_seconds)
        _warn_of_gaps(store, tallies, out)
    count = sum(tally.count for tally in tallies.values())
    written = Path(out) if tallies else None
    return Recording(status, written, wall_seconds, blas_seconds, count, kernel_profiles(tallies))


def _require_writable(path: Path) -> None:
    """Refuse now what would otherwise fail after a long run."""
    folder = next(each for each in path.parents if each.exists())
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a plain file; choose another --out")
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"cannot write {path}: no file can be made there; choose another --out")


def _save(store: Store, path: Path, wall_seconds: float) -> tuple[dict[DistinctCall, Tally], float]:
    """Write the calls so far, if there are any. Return them, and the run's seconds in them."""
    tallies = store.tallies()
    total = sum(tally.seconds for tally in tallies.values())
    blas_seconds = min(store.busiest_seconds() or total, total, wall_seconds)
    if tallies:
        write_files({path: format_calls(tallies, wall_seconds, total / blas_seconds)})
    return tallies, blas_seconds


def _warn_of_gaps(store: Store, tallies: Mapping[DistinctCall, Tally], out: object) -> None:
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
    if (strided := store.strided_share()) > _NOTABLE_SHARE:
        gaps.append(
            f"{strided:.0%} of the calls' time is on vectors whose increment is not 1. The kernels "
            "are calibrated on contiguous vectors, so their predictions may be too low"
        )
    for gap in gaps:
        warnings.warn(gap, ModelWarning, stacklevel=3)
