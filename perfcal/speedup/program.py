"""Runs of the user's program, each with the same input and files, and checked before it counts."""

from __future__ import annotations

import math
import os
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from perfcal.record.building import recorder_library
from perfcal.record.recording import Recording, record_run
from perfcal.running import File, ProgramEnd, RunningProgram, describe_status, run_program
from perfcal.speedup import load
from perfcal.speedup.answers import ERRORS, OUTPUT, Answer, Answers, read_answer
from perfcal.speedup.files import KeptFiles, WatchedFiles
from perfcal.speedup.output import own_files
from perfcal.speedup.search import BudgetSpentError, RejectedError, TooSlowError
from perfcal.speedup.settings import Setting, environment_with
from perfcal.speedup.stdin import saved_input
from perfcal.units import format_seconds
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.privacy import DETAILS

#: At most this is what the recorder adds to a call.
_RECORDED_CALL_SECONDS = 1e-7
#: A recorded run serves as a timing if the recorder took less than this share of it.
_NEGLIGIBLE = 0.02
#: A program that makes less than this share of its calls again has found its work done.
_LEAST_REPEATED = 0.25
_MOST_DISTURBED_RUNS = 5
_QUOTED_BYTES = 2000
#: Processes are looked at after this share of the time so far, so that a long run pays little.
_WATCH_SHARE = 0.1
_THREADED_LIBRARY = re.compile(r"/(lib(?:\w*blas|blis|mkl_rt|[gi]?omp)[^/\s]*)$", re.MULTILINE)


@dataclass(frozen=True)
class UsersProgram:
    """What the arguments of `speed_up` say of it."""

    command: Sequence[str]
    check: str | None = None
    reset: str | None = None
    shared: bool = False
    variables: Mapping[str, Sequence[str]] = field(default_factory=dict)  # with the values to try


@dataclass
class ProcessUsage:
    """What was seen of a program's processes while they ran."""

    libraries: set[str] = field(default_factory=set)  # file names of BLAS and OpenMP libraries
    ranks: int = 1  # the most processes with such a library that ran at once

    def look(self, program: RunningProgram) -> None:
        running = 0
        for pid in program.processes():
            with suppress(OSError):  # it has ended
                maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
                self.libraries.update(names := _THREADED_LIBRARY.findall(maps))
                running += bool(names) and b") R " in Path(f"/proc/{pid}/stat").read_bytes()
        self.ranks = max(self.ranks, running)


@dataclass(frozen=True)
class RecordedRun:
    """One run under the recorder. `calls` has a row for each distinct call, and may be empty."""

    recording: Recording
    calls: pd.DataFrame  # the table of calls, with the `seconds` of all such calls

    def seconds_by(self, column: str) -> dict[Any, float]:
        """The longest first."""
        return dict(self.calls.groupby(column)["seconds"].sum().sort_values(ascending=False))

    @property
    def libraries(self) -> list[str]:
        """The paths of those that served its calls, the busiest first."""
        return [each.path for each in self.recording.libraries]


class _Run(NamedTuple):
    end: ProgramEnd
    fault: str | None
    answer: Answer
    other_load: float
    recorded: RecordedRun | None


class ProgramRunner:
    """Runs the program. Its input and output are kept in `scratch`, a private folder.

    deadline: a reading of `time.monotonic`.
    cores: that the program may keep busy.
    """

    def __init__(
        self, program: UsersProgram, out: Path, scratch: Path, deadline: float, cores: int
    ) -> None:
        self._program, self._scratch = program, scratch
        self._deadline, self._cores = deadline, cores
        self._streams = {OUTPUT: scratch / "stdout", ERRORS: scratch / "stderr"}
        cache = recorder_library().parent
        self._watched = WatchedFiles(program.command, [*own_files(out), scratch, cache])
        self.files = None if program.reset is not None else KeptFiles(self._watched, scratch, out)
        self._answers: Answers | None = None
        self.last_was_ordinary = False
        self.first: RecordedRun | None = None
        self.usage = ProcessUsage()
        self.runs: Counter[Setting | None] = Counter()  # with None for those before the search
        self.disturbed_runs = 0
        self.recorded: dict[Setting, RecordedRun] = {}
        self.not_compared: dict[Setting, list[str]] = {}
        #: The threads of its calls, if a run has shown that they do not follow the variables.
        self.fixed_threads: int | None = None

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def first_run(self) -> RecordedRun:
        """Record the program as it is. Its input and the files that it leaves serve all others."""
        try:
            with saved_input(self._scratch / "stdin") as stdin:
                run = self._run(None, math.inf, record=True, stdin=stdin)
        except BudgetSpentError:
            raise InputError(
                "the budget ended before the program's first run did; give a larger --budget, or "
                "the program a smaller input"
            ) from None
        if run.fault or not run.recorded:
            raise InputError(f"{self._program.command[0]} fails as it is: {run.fault}")
        if self.files is None:  # the last run must be an ordinary one
            self._deadline -= run.end.seconds
        self.first = self.as_is = run.recorded
        return run.recorded

    def second_run(self) -> float:
        """Record it again, without what only a first run pays for, and give its seconds.

        This run starts from the same files as all later ones, so its answer is the right one.
        """
        first, run = self.as_is.recording, self._run_without_load(None, math.inf, record=True)
        assert run.recorded
        if self.files and run.recorded.recording.count < _LEAST_REPEATED * first.count:
            raise InputError(
                f"run again, the program makes {run.recorded.recording.count:,} of its "
                f"{first.count:,} calls, so it seems to find its work done; give --reset a command "
                "that removes its results, or `--reset true` if later runs are what you care for"
            )
        self.as_is, self._answers = run.recorded, Answers(run.answer, self._program.variables)
        return self._timing(None, math.inf, run)

    def time(self, setting: Setting, limit: float) -> float:
        """A new library, and the first new count of threads, are recorded to see their effect."""
        library, threads = setting.factors.library, setting.factors.threading.blas_threads
        others = [each.factors for each in self.recorded]
        if library.is_swap:
            is_new = library.is_called_directly and all(o.library is not library for o in others)
        else:
            counts = self.as_is.seconds_by("threads")
            is_new = bool(counts) and threads not in counts
            is_new &= any(pool.variable in dict(setting.variables) for pool in library.pools)
            is_new &= all(each.library.is_swap for each in others)
        overhead = _RECORDED_CALL_SECONDS * self.as_is.recording.count if is_new else 0
        run = self._checked(setting, limit + overhead, record=is_new)
        if run.recorded:
            self._require_effect(setting, run.recorded)
            self.recorded[setting] = run.recorded
        return self._timing(setting, limit, run)

    def profile(self, setting: Setting) -> None:
        """Record a setting for the report, unless that is done or the budget does not allow it."""
        limit = 2 * self.as_is.recording.wall_seconds
        is_wanted = setting not in self.recorded and self.as_is.recording.count
        if is_wanted and limit < self.seconds_left():
            with suppress(BudgetSpentError):
                run = self._run(setting, limit, record=True)
                if run.recorded and run.end.status == 0:
                    self.recorded[setting] = run.recorded

    def stop(self) -> None:
        """After an error or a signal, which may have come while files were being put back."""
        if self.files:
            self.files.put_back()

    def finish(self) -> None:
        """With `--reset` nothing is put back, so the files must be those of an ordinary run."""
        if self.files is None and not self.last_was_ordinary:
            self._deadline = math.inf
            self._checked(None, math.inf)

    def _timing(self, setting: Setting | None, limit: float, run: _Run) -> float:
        calls = run.recorded.recording.count if run.recorded else 0
        if _RECORDED_CALL_SECONDS * calls > _NEGLIGIBLE * run.end.seconds:
            run = self._checked(setting, limit)
        return run.end.seconds

    def _require_effect(self, setting: Setting, run: RecordedRun) -> None:
        library = setting.factors.library
        if not library.is_swap:
            counts = run.seconds_by("threads")
            if counts.keys() == self.as_is.seconds_by("threads").keys():
                self.fixed_threads = int(next(iter(counts)))
            return
        # A library may pass its calls on to other files in its folder, as MKL does.
        folders = {Path(file).parent for file in set(run.libraries) - set(self.as_is.libraries)}
        if Path(library.path).parent not in folders:
            raise RejectedError(
                "the calls did not go to this library: the program chooses its own, or clears "
                "LD_PRELOAD"
            )

    def _checked(self, setting: Setting | None, limit: float, *, record: bool = False) -> _Run:
        """A run that counts, and gave the right answer."""
        run = self._run_without_load(setting, limit, record=record)
        if self._answers is None or self._program.check is not None:
            return run
        if setting is None or not setting.variables:
            self._answers.add_as_it_is(run.answer)
            return run
        found = self._answers.discrepancies(run.answer)
        if self._answers.fault(found):
            # A later run as it is shows what has changed anyway, such as the date.
            self._checked(None, math.inf)
            if fault := self._answers.fault(found):
                raise RejectedError(f"{fault}. If that is no fault, give --check")
        self.not_compared[setting] = self._answers.not_compared(found)
        return run

    def _run_without_load(self, setting: Setting | None, limit: float, *, record: bool) -> _Run:
        """A run that succeeded in time, and that had the cores to itself."""
        for _ in range(_MOST_DISTURBED_RUNS):
            run = self._run(setting, limit, record=record)
            if self.files and self.files.needs_repeat:
                self._run(setting, limit)
            if run.fault and not (setting and setting.variables):
                way_on = "" if self.files is None else " (--reset can prepare each run)"
                name = self._program.command[0]
                raise InputError(f"{name} fails when it is run again{way_on}: {run.fault}")
            if run.fault:
                raise RejectedError(run.fault)
            if not run.other_load:
                if run.end.status is None:
                    limit_text = format_seconds(limit)
                    raise TooSlowError(f"it hung or was far slower, and was ended at {limit_text}")
                return run
            self.disturbed_runs += 1
            load.wait_for_quiet(self._cores, self.seconds_left())
        raise load.lasting_load(run.other_load)

    def _run(
        self, setting: Setting | None, limit: float, *, record: bool = False, stdin: File = None
    ) -> _Run:
        if self.seconds_left() <= 0:
            raise BudgetSpentError
        self.last_was_ordinary = False
        if fault := self._shell("--reset", self._program.reset, None):
            raise InputError(fault)
        self.runs[setting] += 1
        try:
            with (self.files or self._watched).run() as written:
                left, others = self.seconds_left(), load.OtherLoad(self._cores)
                end, recorded = self._start(setting, min(limit, left), record, stdin)
                if end.status is None and left < limit:
                    raise BudgetSpentError
                other_load = 0.0 if self._program.shared else others.cores(end.cpu_seconds)
                fault = self._fault(end)
            is_compared = self._program.check is None and end.status == 0
            answer = read_answer(self._streams | written) if is_compared else {}
        finally:
            if self.files:
                self.files.put_back()
        self.last_was_ordinary = end.status == 0 and not (setting and setting.variables)
        return _Run(end, fault, answer, other_load, recorded)

    def _start(
        self, setting: Setting | None, limit: float, record: bool, stdin: File
    ) -> tuple[ProgramEnd, RecordedRun | None]:
        environment = environment_with(dict(setting.variables) if setting else {})
        with (
            (self._scratch / "stdin").open("rb") as saved,
            self._streams[OUTPUT].open("wb") as stdout,
            self._streams[ERRORS].open("wb") as stderr,
        ):
            streams = {"stdin": stdin or saved, "stdout": stdout, "stderr": stderr}
            run = partial(run_program, self._program.command, limit=limit, **streams)  # type: ignore[arg-type]
            if not record:
                return run(environment=environment), None
            table = self._scratch / f"{self.runs.total()}.csv"
            with warnings.catch_warnings(action="ignore"):
                watch = _now_and_then(self._look if setting is None else lambda _: None)
                recording, end = record_run(table, run, environment, watch)
        calls = pd.read_csv(table) if recording.out else pd.DataFrame()
        calls = calls.reindex(columns=calls.columns.union(["kernel", "threads", "count", "time_s"]))
        return end, RecordedRun(recording, calls.assign(seconds=calls["count"] * calls["time_s"]))

    def _look(self, program: RunningProgram) -> None:
        self.usage.look(program)
        if self.runs.total() == 1:
            self._watched.add_open_files(program)

    def _fault(self, end: ProgramEnd) -> str | None:
        output, errors = self._streams[OUTPUT], self._streams[ERRORS]
        if end.status:
            return f"it {describe_status(end.status)}{_details(errors, output)}"
        return None if end.status is None else self._shell("--check", self._program.check, output)

    def _shell(self, option: str, script: str | None, source: Path | None) -> str | None:
        """Run an option's command in the user's own environment, and say why it failed."""
        if script is None:
            return None
        said = self._scratch / "said"
        with (source or Path(os.devnull)).open("rb") as stdin, said.open("wb") as log:
            command, limit = ["/bin/sh", "-c", script], self.seconds_left()
            status = run_program(command, stdin=stdin, stdout=log, stderr=log, limit=limit).status
        if status is None:
            raise BudgetSpentError
        return (
            f"{option} failed, as it {describe_status(status)}{_details(said)}" if status else None
        )


def _now_and_then(look: Callable[[RunningProgram], None]) -> Callable[[RunningProgram], None]:
    due = 0.0

    def watch(program: RunningProgram) -> None:
        nonlocal due
        if program.seconds() >= due:
            look(program)
            due = program.seconds() * (1 + _WATCH_SHARE)

    return watch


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
