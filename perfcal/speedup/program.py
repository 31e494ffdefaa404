"""Runs of the user's program, with the same input, output to files, and a budget."""

from __future__ import annotations

import filecmp
import math
import os
import shutil
import stat
import subprocess
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pandas as pd

from perfcal.record.recording import Recording, record_calls
from perfcal.record.running import users_environment
from perfcal.record.store import recorder_library
from perfcal.speedup.search import BudgetSpentError, RejectedError
from perfcal.speedup.settings import Setting, apply
from perfcal.speedup.supervision import ProcessUsage, describe_status, supervise
from perfcal.units import format_seconds
from perfcal_runtime.errors import InputError

#: At most this is what the recorder adds to a call.
_RECORDED_CALL_SECONDS = 1e-7
#: A recorded run serves as a timing if the recorder took less than this share of it.
_NEGLIGIBLE = 0.02
_QUOTED_BYTES = 600

Result = TypeVar("Result")


@dataclass(frozen=True)
class RecordedRun:
    """One run under the recorder. `calls` has a row for each distinct call, and may be empty."""

    recording: Recording
    calls: pd.DataFrame  # kernel, library, threads, and the `seconds` of all such calls
    usage: ProcessUsage

    def seconds_by(self, column: str) -> dict[str, float]:
        """The longest first."""
        return dict(self.calls.groupby(column)["seconds"].sum().sort_values(ascending=False))


class ProgramRunner:
    """Runs the program. `out/runs` gets the input, and the last output of each setting."""

    def __init__(self, command: Sequence[str], check: str | None, out: Path, deadline: float):
        self._command, self._check, self._deadline = command, check, deadline
        self._out, self._folder = out, out / "runs"
        self._input = self._folder / "stdin"
        self._numbers: dict[Setting | None, int] = {None: 0}
        self._verified: set[str] = set()
        self.runs: Counter[Setting | None] = Counter()
        self.other_output: set[Setting] = set()  # those whose output was not the first run's
        self.recorded: dict[Setting, RecordedRun] = {}

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def output(self, setting: Setting | None, suffix: str = "out") -> Path:
        """A file of a setting's last run. None stands for the first run."""
        return self._folder / f"{self._numbers.setdefault(setting, len(self._numbers))}.{suffix}"

    def first_run(self) -> RecordedRun:
        """Record the program as it is, and keep its input for the other runs."""
        recorder_library()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for pattern in ("[0-9]*.out", "[0-9]*.err", "[0-9]*.csv"):
                for stale in self._folder.glob(pattern):
                    stale.unlink()
            self._input.touch(0o600)
        except OSError as error:
            message = f"cannot write {self._folder}: {error.strerror}; choose another --out"
            raise InputError(message) from error
        try:
            self.first = self.record(None, math.inf)
        except BudgetSpentError:
            message = "the budget ended before the program's first run did; give a larger --budget"
            raise InputError(f"{message}, or the program a smaller input") from None
        return self.first

    def time(self, setting: Setting, limit: float) -> float:
        library = setting.factors.library
        if library.is_swap and library.is_called_directly and library.path not in self._verified:
            overhead = _RECORDED_CALL_SECONDS * self.first.recording.count
            run = self.record(setting, limit + overhead)
            new = run.seconds_by("library").keys() - self.first.seconds_by("library").keys()
            # A library may pass its calls on to other files in its folder, as MKL does.
            if Path(library.path).parent not in {Path(file).parent for file in new}:
                raise RejectedError(
                    "the calls did not go to this library: the program chooses its own, or clears "
                    "LD_PRELOAD"
                )
            self._verified.add(library.path)
            if overhead < _NEGLIGIBLE * run.recording.wall_seconds:
                return run.recording.wall_seconds
        return self._run(setting, limit, self._timed)[0]

    def profile(self, setting: Setting) -> None:
        """Record a setting for the report, unless that is done or the budget does not allow it."""
        limit = 2 * self.first.recording.wall_seconds
        if (
            setting not in self.recorded
            and self.first.recording.count
            and limit < self.seconds_left()
        ):
            with suppress(RejectedError, BudgetSpentError):
                self.record(setting, limit)

    def record(self, setting: Setting | None, limit: float) -> RecordedRun:
        table = self.output(setting, "csv") if setting else self._out / "calls.csv"

        def recorded() -> tuple[int, Recording]:
            with warnings.catch_warnings(action="ignore"):
                recording = record_calls(self._command, out=table)
            return recording.status, recording

        recording, usage = self._run(setting, limit, recorded)
        columns = ["kernel", "library", "threads", "count", "time_s"]
        calls = pd.read_csv(table) if recording.out else pd.DataFrame()
        calls = calls.reindex(columns=columns)
        run = RecordedRun(recording, calls.assign(seconds=calls["count"] * calls["time_s"]), usage)
        if setting:
            self.recorded[setting] = run
        return run

    def _timed(self) -> tuple[int, float]:
        environment, start = users_environment(), time.perf_counter()
        status = subprocess.call(self._command, env=environment, close_fds=False)
        return status, time.perf_counter() - start

    def _run(
        self, setting: Setting | None, limit: float, start: Callable[[], tuple[int, Result]]
    ) -> tuple[Result, ProcessUsage]:
        out, err = self.output(setting), self.output(setting, "err")

        def run() -> tuple[int, Result]:
            apply(dict(setting.variables) if setting else {})
            source = os.open(self._input, os.O_RDONLY) if setting else _save_input(self._input)
            for target, file in enumerate((source, _create(out), _create(err))):
                os.dup2(file, target)
            return start()

        left = self.seconds_left()
        self.runs[setting] += 1
        ended = supervise(run, min(limit, left), watch=setting is None)
        if ended.timed_out and left < limit:
            raise BudgetSpentError
        if ended.timed_out:
            raise RejectedError(
                f"it hung or was far slower, and was ended at {format_seconds(limit)}"
            )
        if ended.value is None:
            raise InputError(str(ended.fault))
        status, result = ended.value
        fault = f"{describe_status(status)}{_tail(err)}" if status else self._failed_check(out, err)
        if fault and not (setting and setting.variables):
            when = "when it is run again" if setting else "as it is"
            raise InputError(f"{self._command[0]} fails {when}: {fault}. Its output is in {out}")
        if fault:
            raise RejectedError(fault)
        filecmp.clear_cache()
        if setting and not filecmp.cmp(out, self.output(None), shallow=False):
            self.other_output.add(setting)
        return result, ended.usage

    def _failed_check(self, out: Path, err: Path) -> str | None:
        """Run `--check` in the user's own environment, with the program's output as its input."""
        if (check := self._check) is None:
            return None
        said = err.with_suffix(".check.err")

        def run() -> int:
            with out.open("rb") as output, said.open("wb") as log:
                return subprocess.call(check, shell=True, stdin=output, stdout=log, stderr=log)

        ended = supervise(run, self.seconds_left())
        if ended.timed_out:
            raise BudgetSpentError
        fault = ended.fault or (describe_status(ended.value) if ended.value else None)
        return fault and f"--check failed, as {fault}{_tail(said)}"


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)


def _tail(path: Path) -> str:
    """The last lines of a file, to follow a status."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _QUOTED_BYTES, 0))
        lines = file.read().decode(errors="replace").strip().splitlines()
    text = " ".join(" ".join(lines[-2:]).split())
    return f" ({''.join(filter(str.isprintable, text))})" if text else ""


def _save_input(copy: Path) -> int:
    """A descriptor of our standard input for the first run, all of which also goes to `copy`.

    A pipe is copied only as the program reads it, since it may never end. A terminal gives nothing.
    """
    mode = 0
    with suppress(OSError):  # it is closed
        mode = os.fstat(0).st_mode
    if mode and os.path.samestat(os.fstat(0), copy.stat()):
        return os.open(copy, os.O_RDONLY)
    saved = copy.open("wb", buffering=0)
    if stat.S_ISREG(mode):
        shutil.copyfileobj(os.fdopen(os.dup(0), "rb"), saved)
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return os.open(copy, os.O_RDONLY)
    source, (reader, writer) = os.dup(0), os.pipe()

    def pump() -> None:
        with suppress(OSError), os.fdopen(writer, "wb") as program:
            while data := os.read(source, 2**16):
                saved.write(data)
                program.write(data)
                program.flush()

    threading.Thread(target=pump, daemon=True).start()
    return reader
