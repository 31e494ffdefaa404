"""Runs of the user's program, with the same input, output to files, and a budget."""

from __future__ import annotations

import itertools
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
from perfcal_runtime.models.privacy import DETAILS

#: At most this is what the recorder adds to a call.
_RECORDED_CALL_SECONDS = 1e-7
#: A recorded run serves as a timing if the recorder took less than this share of it.
_NEGLIGIBLE = 0.02
_QUOTED_BYTES, _QUOTED_LINE = 2000, 200

Result = TypeVar("Result")


@dataclass(frozen=True)
class RecordedRun:
    """One run under the recorder. `calls` has a row for each distinct call, and may be empty."""

    recording: Recording
    calls: pd.DataFrame  # kernel, threads, and the `seconds` of all such calls
    usage: ProcessUsage

    def seconds_by(self, column: str) -> dict[str, float]:
        """The longest first."""
        return dict(self.calls.groupby(column)["seconds"].sum().sort_values(ascending=False))

    @property
    def libraries(self) -> list[str]:
        """The paths of those that served its calls, the busiest first."""
        return [each.path for each in self.recording.libraries]


class ProgramRunner:
    """Runs the program. Its input and output are kept in `scratch`, a private folder."""

    def __init__(self, command: Sequence[str], check: str | None, scratch: Path, deadline: float):
        self._command, self._check, self._deadline = command, check, deadline
        self._scratch, self._input, self._errors = scratch, scratch / "stdin", scratch / "stderr"
        self._first_output, self._output = scratch / "first stdout", scratch / "stdout"
        self._verified: set[str] = set()
        self.runs: Counter[Setting | None] = Counter()
        self.other_output: dict[Setting, str] = {}  # where it differed from the first run's
        self.recorded: dict[Setting, RecordedRun] = {}

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def first_run(self) -> RecordedRun:
        """Record the program as it is, and keep its input for the other runs."""
        recorder_library()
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
            new = set(run.libraries) - set(self.first.libraries)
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
        table = self._scratch / f"{self.runs.total()}.csv"

        def recorded() -> tuple[int, Recording]:
            with warnings.catch_warnings(action="ignore"):
                recording = record_calls(self._command, out=table)
            return recording.status, recording

        recording, usage = self._run(setting, limit, recorded)
        columns = ["kernel", "threads", "count", "time_s"]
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
        out, err = self._output if setting else self._first_output, self._errors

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
        fault = describe_status(status) + _details(err, out) if status else self._failed_check(out)
        if fault and not (setting and setting.variables):
            when = "when it is run again" if setting else "as it is"
            raise InputError(f"{self._command[0]} fails {when}: {fault}")
        if fault:
            raise RejectedError(fault)
        if setting and (difference := _first_difference(self._first_output, out)):
            self.other_output[setting] = difference
        return result, ended.usage

    def _failed_check(self, out: Path) -> str | None:
        """Run `--check` in the user's own environment, with the program's output as its input."""
        if (check := self._check) is None:
            return None
        said = self._scratch / "check"

        def run() -> int:
            with out.open("rb") as output, said.open("wb") as log:
                return subprocess.call(check, shell=True, stdin=output, stdout=log, stderr=log)

        ended = supervise(run, self.seconds_left())
        if ended.timed_out:
            raise BudgetSpentError
        fault = ended.fault or (describe_status(ended.value) if ended.value else None)
        return fault and f"--check failed, as {fault}{_details(said)}"


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)


def _details(*paths: Path) -> str:
    """The end of the first of these files that has any text, to follow a status."""
    for path in paths:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _QUOTED_BYTES, 0))
            lines = file.read().decode(errors="replace").strip().splitlines()
        if lines:
            printable = ("".join(filter(str.isprintable, line.expandtabs())) for line in lines)
            return DETAILS + "\n  ".join(printable)
    return ""


def _first_difference(first: Path, later: Path) -> str | None:
    """Where two outputs part, with both lines."""
    with first.open("rb") as ours, later.open("rb") as theirs:
        for number, lines in enumerate(itertools.zip_longest(ours, theirs, fillvalue=b""), 1):
            if lines[0] != lines[1]:
                old, new = (each[:_QUOTED_LINE].decode(errors="replace").rstrip() for each in lines)
                return f"in line {number}{DETAILS}{old!r} became {new!r}"
    return None


def _save_input(copy: Path) -> int:
    """A descriptor of our standard input for the first run, all of which also goes to `copy`.

    A pipe is copied only as the program reads it, since it may never end. A terminal gives nothing.
    """
    mode = 0
    with suppress(OSError):  # it is closed
        mode = os.fstat(0).st_mode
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
