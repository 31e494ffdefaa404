"""From a program to advice: record it, choose what to try, search, confirm, and say the result."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perfcal.messages import LenientStderr
from perfcal.report.page import INDEX
from perfcal.report.rendering import write_page
from perfcal.report.summary import Finding, PageSummary, TextTable
from perfcal.speedup.answers import some_names
from perfcal.speedup.files import shown
from perfcal.speedup.libraries import LEAST_BLAS_SHARE, LibraryOptions, located
from perfcal.speedup.output import SCRIPT, write_calls, write_script
from perfcal.speedup.program import ProgramRunner, RecordedRun, UsersProgram
from perfcal.speedup.search import (
    LEAST_GAIN,
    BudgetSpentError,
    Confirmation,
    Gain,
    SettingSearch,
)
from perfcal.speedup.settings import (
    Environment,
    LibraryChoice,
    Setting,
    resolved,
    shell_lines,
    without_folders,
)
from perfcal.units import counted, format_seconds
from perfcal_runtime.devices.cpu.topology import read_topology
from perfcal_runtime.models.privacy import DETAILS, shareable_text
from perfcal_runtime.records import Record

#: Kept back from the budget, for writing the report.
_REPORT_SECONDS = 0.2
_MOST_KERNELS = 12  # in the report
_FAR_SLOWER = 4
_NO_GAIN = Gain(1.0, 1.0, 1.0)


class TriedSetting(Record, frozen=True, kw_only=True):
    """One setting. Its `seconds` served to choose, and are None if no run of it ended."""

    environment: dict[str, str | None]
    seconds: float | None
    rejected: str | None
    runs: int


class Speedup(Record, frozen=True, kw_only=True):
    """The advice for a program.

    environment: the variables to set, or to unset where None. It is empty if nothing gains.
    speedup, low, high: the old time over the new, and its interval. All are 1 if nothing gains.
    summary: the result in sentences, the answer first.
    commands: the lines of `script`, which is `env.sh`.
    """

    environment: dict[str, str | None]
    speedup: float
    low: float
    high: float
    tried: list[TriedSetting]
    summary: list[str]
    commands: list[str]
    script: Path
    report: Path


class _Row(NamedTuple):
    """A `TriedSetting` with only perfcal's own changes to the variables, and with its library."""

    library: LibraryChoice
    changes: Environment
    seconds: float | None
    rejected: str | None
    runs: int


class SpeedupSession:
    """One call of `speed_up`. `deadline` is a reading of `time.monotonic`."""

    def __init__(
        self, program: UsersProgram, out: Path, scratch: Path, deadline: float, *, quiet: bool
    ) -> None:
        self._program, self._out, self._quiet = program, out, quiet
        self._cores, self._began = read_topology().quota, time.monotonic()
        self._runner = ProgramRunner(program, out, scratch, deadline - _REPORT_SECONDS, self._cores)

    def run(self, blas: Mapping[str, str], keep: Collection[str]) -> Speedup:
        runner, given, users = self._runner, located(blas), self._program.variables
        try:
            seconds = self._time_as_it_is()
            self._options = LibraryOptions(
                runner.as_is, runner.usage, self._cores, {*keep, *users}, runner.seconds_left
            )
            self._space = self._options.space(given, users)
            self._search = SettingSearch(self._space, runner, seconds)
            self._search.explore()
            confirmation = self._search.confirm()
            if confirmation and confirmation.gain.is_real:
                runner.profile(confirmation.setting)
        except BaseException:
            runner.stop()
            self._say(*self._file_remarks())
            raise
        runner.finish()
        return self._publish(confirmation)

    def _time_as_it_is(self) -> float:
        """The first run may pay for cold caches, so it counts only if there is no second."""
        runner, left = self._runner, max(self._runner.seconds_left(), 0)
        self._say(f"{self._program.command[0]} will run many times, for up to {left:.0f} s in all.")
        seconds = runner.first_run().recording.wall_seconds
        with suppress(BudgetSpentError):
            seconds = runner.second_run()
        self._say(f"As it is, it takes {format_seconds(seconds)}. {self._bound()}")
        return seconds

    def _say(self, *lines: str) -> None:
        for line in () if self._quiet else lines:
            print(line, file=LenientStderr())

    def _bound(self) -> str:
        recording = self._runner.as_is.recording
        if not recording.count:
            return "No BLAS call was seen, so only the threads' variables can be tried."
        share = min(recording.blas_seconds / recording.wall_seconds, 0.99)
        if share < LEAST_BLAS_SHARE:
            return f"BLAS and LAPACK took {share:.0%} of the run, so no other library is tried."
        return (
            f"BLAS and LAPACK took {share:.0%} of the run, so quicker calls alone can make it "
            f"{1 / (1 - share):.1f} times faster at most."
        )

    def _no_gain(self, confirmation: Confirmation | None) -> str:
        """The headline. It says that nothing gains only if everything was tried."""
        search, took = self._search, format_seconds(self._search.baseline.seconds)
        others = sum(not each.is_unusable for each in search.tried.values()) - 1
        is_whole = not any(self._not_tried())
        if not others:
            cause = "Nothing can be changed" if is_whole else "No other setting could be tried"
            return f"{cause}, so there is no advice. The program takes {took}."
        if search.best is not search.baseline and confirmation is None:
            return "No advice: the budget ended before the best setting could be confirmed."
        beaten = f"{counted(others, 'other setting')} did not beat its {took}"
        if not is_whole:
            return f"No advice: {beaten}, but not everything could be tried."
        return f"Nothing gains: leave the program as it is, since {beaten}."

    def _explanation(self, advice: Setting) -> Iterator[str]:
        """What each change does and, where there are several, what each one earns."""
        (threads, short_spin), openmp_threads, library, _ = advice.factors
        own, before = self._space.libraries[0], self._space.baseline.factors.threading.blas_threads
        if library.is_swap:
            yield f"Its calls go to {library.description} in place of {own.description}."
        elif library.environment:
            yield f"Another core type makes {library.description} of {own.description}."
        if advice.changes > 1:
            for simpler, ratio in self._search.credit(advice).items():
                names = sorted(dict(advice.variables).keys() - dict(simpler.variables).keys())
                if len(names) < len(advice.variables):
                    yield f"Without {' and '.join(names)}, it took {ratio:.2f} times as long."
            return
        if library.environment or not (threads != before or short_spin or openmp_threads):
            return
        usage = self._runner.usage
        copies = sum("openblas" in name for name in usage.libraries)
        has_openmp = any("omp" in name for name in usage.libraries)
        has_other_threads = threads != before and not self._runner.fixed_threads
        if has_other_threads and usage.ranks * before > self._cores >= threads:
            yield "Its processes had more threads between them than there are cores."
        elif (short_spin or threads < before or openmp_threads) and copies + has_openmp > 1:
            owners = f"{copies} copies of OpenBLAS" if copies > 1 else "OpenBLAS"
            yield (
                f"It loads {owners}{' and OpenMP' if has_openmp else ''}, each with threads of its "
                "own, and idle ones spin on the cores that the others need."
            )
        elif has_other_threads:
            yield f"Its calls run on {counted(threads, 'thread')} in place of {before}."
        elif short_spin:
            yield "Idle threads stop spinning sooner."

    def _not_tried(self) -> Iterator[str]:
        """What could not be tried or was rejected, with one line for each cause."""
        if threads := self._runner.fixed_threads:
            yield (
                f"The program sets {counted(threads, 'thread')} itself, so no other count could be "
                "tried. Change that in the program, or give its own variable to --try."
            )
        rejected: list[tuple[LibraryChoice, Environment, str]] = [
            (each.setting.factors.library, dict(each.setting.variables), str(each.rejected))
            for each in self._search.tried.values()
            if each.is_unusable
        ]
        rejected += [(each, each.environment, why) for each, why in self._options.missed]
        causes: dict[str, tuple[str, dict[str, None]]] = {}
        for library, changes, why in rejected:
            name = library.name if library.is_swap else _assignments(without_folders(changes))
            causes.setdefault(shareable_text(why), (why, {}))[1][name] = None
        for why, names in causes.values():
            yield f"Rejected {', '.join(names)}: {why}"
        if untried := self._search.untried:
            run = (time.monotonic() - self._began) / self._runner.runs.total()
            seconds = max(run, self._search.baseline.seconds) * self._search.runs_needed
            rest = counted(len(untried), "setting")
            yield f"The budget left {rest} untried. All would need about --budget {seconds:.0f}."

    def _cautions(self, advice: Setting) -> Iterator[str]:
        if parts := self._runner.not_compared.get(advice):
            yield f"Some differences in the answer could not be judged{DETAILS}{'; '.join(parts)}."
        for facts in self._options.own:
            if facts.fault:
                yield f"The program's own {facts.description} failed a check, in {facts.fault}."
        first, took = self._runner.first, self._search.baseline.seconds
        if first and self._runner.files and first.recording.wall_seconds > _FAR_SLOWER * took:
            yield "The first run was far slower. If later ones find their work done, give --reset."
        if disturbed := self._runner.disturbed_runs:
            yield f"Not counted: {counted(disturbed, 'run')} that other processes disturbed."
        if self._program.shared and advice.variables:
            yield "The gain is for the load that other processes made meanwhile."

    def _file_remarks(self) -> Iterator[str]:
        runner, files = self._runner, self._runner.files
        if runner.runs and not (runner.last_was_ordinary or (files and runner.first)):
            yield "The program's files may be incomplete, since its last run was no ordinary one."
        if files and files.moved:
            names = some_names(sorted(map(shown, files.moved)))
            yield f"Other versions of {names} are in {files.replaced}."
        if files and files.left:
            names = some_names(sorted(map(shown, files.left)))
            yield f"These changed meanwhile, perhaps not by the program, and were left so: {names}."

    def _rows(self) -> list[_Row]:
        """Every setting that was run or rejected, the quickest first."""
        runs, rows = self._runner.runs, []
        for setting, each in self._search.tried.items():
            rows.append(
                _Row(
                    setting.factors.library,
                    dict(setting.variables),
                    each.seconds if each.times else None,
                    str(each.rejected) if each.rejected else None,
                    runs[setting] + (runs[None] if each is self._search.baseline else 0),
                )
            )
        rows += [_Row(each, each.environment, None, why, 0) for each, why in self._options.rejected]
        return sorted(rows, key=lambda each: each.seconds or math.inf)

    def _publish(self, confirmation: Confirmation | None) -> Speedup:
        runner, rows = self._runner, self._rows()
        advice, gain, remarks = self._space.baseline, _NO_GAIN, []
        fresh = f"in {counted(len(confirmation.pairs) if confirmation else 0, 'fresh run')} of each"
        if confirmation and confirmation.gain.is_real:
            advice, gain = confirmation.setting, confirmation.gain
            old = statistics.median(old for old, _ in confirmation.pairs)
            times = f"{format_seconds(old)} becomes {format_seconds(old / gain.speedup)}"
            headline, remarks = f"{_text(gain)}: {times}, {fresh}.", list(self._explanation(advice))
        else:
            headline = self._no_gain(confirmation)
            if confirmation and confirmation.gain.speedup >= LEAST_GAIN:
                looked = _text(confirmation.gain)
                remarks = [f"The best setting looked {looked} {fresh}, which may be noise."]
        summary = [headline, *remarks, *self._not_tried(), *self._cautions(advice)]
        variables = dict(advice.variables)
        result = Speedup(
            environment=resolved(variables),
            **gain._asdict(),
            tried=[
                TriedSetting(
                    environment=resolved(row.changes),
                    seconds=row.seconds,
                    rejected=row.rejected,
                    runs=row.runs,
                )
                for row in rows
            ],
            summary=[*summary, *self._file_remarks()],
            commands=shell_lines(variables),
            script=self._out / SCRIPT,
            report=self._out / INDEX,
        )
        profiles = [runner.as_is, *filter(None, [runner.recorded.get(advice)])]
        tables = [_pairs(confirmation), _kernels(profiles)]
        _write_page(self._out, summary, variables, rows, self._bound(), tables)
        write_calls(self._out, runner.as_is.recording.out)
        write_script(self._out, headline, result.commands)
        return result


def _text(gain: Gain) -> str:
    digits = 1 if gain.low >= 1.5 else 2
    speedup, low, high = (f"{each:.{digits}f}" for each in gain)
    return f"{speedup} times faster ({low} to {high})"


def _assignments(changes: Environment) -> str:
    return " ".join(f"unset {name}" if v is None else f"{name}={v}" for name, v in changes.items())


def _write_page(
    out: Path,
    summary: Sequence[str],
    advice: Environment,
    rows: Sequence[_Row],
    bound: str,
    tables: Sequence[TextTable],
) -> None:
    """People mail this page, so it holds no command line, no output and no folder of theirs."""
    headline, *findings = map(shareable_text, summary)
    write_page(
        "speedup.html",
        out,
        answer=PageSummary(
            "good" if advice else "warn", headline, [Finding("", each) for each in findings]
        ),
        advice=advice,
        rows=rows,
        shown=lambda changes: [_assignments({k: v}) for k, v in without_folders(changes).items()],
        shareable=shareable_text,
        bound=bound,
        longest=max(each.seconds or 0 for each in rows),
        tables=[table for table in tables if table.rows],
    )


def _pairs(confirmation: Confirmation | None) -> TextTable:
    rows = [
        [str(number), format_seconds(old), format_seconds(new), f"{old / new:.2f}"]
        for number, (old, new) in enumerate(confirmation.pairs if confirmation else (), 1)
    ]
    return TextTable("Fresh runs, in pairs", ["pair", "as it is", "best setting", "speed-up"], rows)


def _kernels(profiles: Sequence[RecordedRun]) -> TextTable:
    before, *advised = (each.seconds_by("kernel") for each in profiles)
    rows = []
    for kernel, old in list(before.items())[:_MOST_KERNELS]:
        rows.append([kernel, format_seconds(old)])
        for new in (each.get(kernel) for each in advised):
            rows[-1] += [format_seconds(new), f"{old / new:.2f}" if new else "-"]
    columns = ["kernel", "as it is", *(["with the advice", "speed-up"] if advised else [])]
    return TextTable("Time in each kernel, from single recorded runs", columns, rows)
