"""From a program to advice: record it, choose what to try, search, confirm, and say the result."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from perfcal.messages import LenientStderr
from perfcal.report.page import INDEX
from perfcal.report.rendering import write_page
from perfcal.report.summary import Finding, PageSummary, TextTable
from perfcal.speedup.libraries import (
    LEAST_BLAS_SHARE,
    LibraryOptions,
    Predictions,
    located,
    predict_gains,
)
from perfcal.speedup.output import SCRIPT, write_calls, write_script
from perfcal.speedup.program import ProgramRunner, RecordedRun
from perfcal.speedup.search import LEAST_GAIN, Confirmation, Gain, SettingSearch
from perfcal.speedup.settings import (
    Environment,
    Factors,
    LibraryChoice,
    Setting,
    Threading,
    resolved,
    shell_lines,
    without_folders,
)
from perfcal.units import counted, format_seconds
from perfcal_runtime.models.privacy import shareable_text
from perfcal_runtime.records import Record

#: Kept back from the budget, for writing the report.
_REPORT_SECONDS = 0.2
#: A calibration gets this many seconds for each library and thread count, but no more than this
#: share of what is left of the budget.
_SECONDS_PER_CLASS, _CALIBRATION_SHARE = 1.5, 0.4
#: How many of the settings that the models rank highest are run.
_BEST_FEW = 3
_MOST_KERNELS = 12  # in the report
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
    predicted: whether those come from the models, since the budget allowed no confirming run.
    summary: the result in sentences, the answer first.
    commands: the lines of `script`, which is `env.sh`.
    """

    environment: dict[str, str | None]
    speedup: float
    low: float
    high: float
    predicted: bool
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
        self,
        command: Sequence[str],
        check: str | None,
        out: Path,
        scratch: Path,
        deadline: float,
        *,
        quiet: bool,
    ) -> None:
        self._command, self._out, self._quiet = command, out, quiet
        self._runner = ProgramRunner(command, check, scratch, deadline - _REPORT_SECONDS)
        self._deadline = deadline
        self._predictions: dict[Setting, Gain] = {}
        self._notes: list[str] = []

    def run(self, blas: Mapping[str, str], keep: Collection[str]) -> Speedup:
        runner, given = self._runner, located(blas)
        seconds = max(self._deadline - time.monotonic(), 0)
        self._say(f"{self._command[0]} will run many times, for up to {seconds:.0f} s in all.")
        first = runner.first_run()
        self._options = LibraryOptions(first, keep, runner.seconds_left)
        self._space = space = self._options.space(given)
        self._search = search = SettingSearch(space, runner, first.recording.wall_seconds)
        self._say(f"The first run took {format_seconds(search.baseline.seconds)}. {self._bound()}")
        favourite = None
        if search.is_affordable:
            search.explore()
        else:
            shortlist, favourite = self._shortlist()
            search.choose_among(shortlist)
        confirmation = search.confirm(favourite)
        advice, gain, headline = self._decide(confirmation, favourite)
        if confirmation and gain.is_real:
            runner.profile(advice)
        self._estimate_relinking()
        return self._publish(advice, gain, headline, confirmation)

    def _say(self, line: str) -> None:
        if not self._quiet:
            print(line, file=LenientStderr())

    def _bound(self) -> str:
        recording = self._runner.first.recording
        if not recording.count:
            return "No BLAS call was seen, so only the threads' variables can be tried."
        share = min(recording.blas_seconds / recording.wall_seconds, 0.99)
        if share < LEAST_BLAS_SHARE:
            return f"BLAS and LAPACK took {share:.0%} of the run, so no other library is tried."
        return (
            f"BLAS and LAPACK took {share:.0%} of the run, so quicker calls alone can make it "
            f"{1 / (1 - share):.1f} times faster at most."
        )

    def _predict(self, libraries: Sequence[LibraryChoice], counts: Sequence[int]) -> Predictions:
        left, first = self._runner.seconds_left(), self._runner.first
        seconds = min(_SECONDS_PER_CLASS * len(libraries) * len(counts), _CALIBRATION_SHARE * left)
        threads = self._space.baseline.factors.threading.blas_threads
        self._say("Calibrating for the recorded calls.")
        found = predict_gains(first, libraries, counts, threads, seconds, left)
        if isinstance(found, str):
            self._notes.append(f"The models give no estimate: {found}.")
            return {}
        return found

    def _shortlist(self) -> tuple[list[Setting], Setting | None]:
        """The few settings that long runs can afford, and the most promising of them."""
        space = self._space
        if self._options.own and len(space.libraries) * len(space.counts) > 1:
            for (library, count), gain in self._predict(space.libraries, space.counts).items():
                setting = space.setting(Factors(Threading(count, False), None, library))
                self._predictions.setdefault(setting, gain)
        self._predictions.pop(space.baseline, None)
        ranked = sorted(self._predictions, key=lambda each: -self._predictions[each].speedup)
        gaining = [each for each in ranked if self._predictions[each].speedup >= LEAST_GAIN]
        # No model shows threads that take cores from each other.
        threads = [each for each in space.single_changes() if not each.factors.library.environment]
        others = gaining[:_BEST_FEW] if ranked else space.single_changes()
        shortlist = list(dict.fromkeys([*gaining[:1], *threads, *others]))
        return shortlist, next(iter(gaining or shortlist), None)

    def _decide(
        self, confirmation: Confirmation | None, favourite: Setting | None
    ) -> tuple[Setting, Gain, str]:
        search, baseline = self._search, self._space.baseline
        if confirmation is not None:
            gain, runs = confirmation.gain, counted(len(confirmation.pairs), "fresh run")
            if gain.is_real:
                old = statistics.median(old for old, _ in confirmation.pairs)
                times = f"{format_seconds(old)} becomes {format_seconds(old / gain.speedup)}"
                return confirmation.setting, gain, f"{_text(gain)}: {times}, in {runs} of each."
            if gain.speedup >= LEAST_GAIN:
                self._notes.append(
                    f"The best setting looked {_text(gain)} in {runs} of each, which may be noise."
                )
        elif favourite is not None and self._predictions.get(favourite, _NO_GAIN).is_real:
            runs_of = search.tried.get(favourite)
            if runs_of is None or not (runs_of.times or runs_of.rejected):
                gain = self._predictions[favourite]
                text = (
                    f"Predicted, not confirmed: {_text(gain)}. The budget allowed no run with it."
                )
                return favourite, gain, text
        took, others = format_seconds(search.baseline.seconds), len(self._tried_settings()) - 1
        if not others:
            cause = (
                "The budget allowed no other run"
                if search.is_cut_short
                else "Nothing can be changed"
            )
            return baseline, _NO_GAIN, f"{cause}, so nothing was tried. The program takes {took}."
        beaten = f"none of {counted(others, 'other setting')} was shown to beat its {took}"
        return baseline, _NO_GAIN, f"Nothing gains: leave the program as it is, since {beaten}."

    def _tried_settings(self) -> list[Setting]:
        return [
            s
            for s, each in self._search.tried.items()
            if each.times or each.rejected or self._runner.runs[s]
        ]

    def _estimate_relinking(self) -> None:
        if not (libraries := self._options.need_relinking):
            return
        threads = self._space.baseline.factors.threading.blas_threads
        gains = self._predict([self._space.libraries[0], *libraries], [threads])
        known = [each for each in libraries if (each, threads) in gains]
        best = max(known, key=lambda each: gains[each, threads].speedup, default=libraries[0])
        reason = next(why for each, why in reversed(self._options.rejected) if each is best)
        note = f"{best.name} cannot be swapped in: {reason}."
        if known and (gain := gains[best, threads]).is_real:
            note += f" The models predict that the run would then be {_text(gain)}."
        elif known:
            note += " The models predict no clear gain from relinking."
        self._notes.append(note)

    def _explanation(self, advice: Setting) -> Iterator[str]:
        (threads, short_spin), openmp_threads, library = advice.factors
        own, before = self._space.libraries[0], self._space.baseline.factors.threading.blas_threads
        if library.is_swap:
            yield f"Its calls go to {library.description} in place of {own.description}."
        elif library.environment:
            yield f"Another core type makes {library.description} of {own.description}."
        pools = sorted(self._runner.first.usage.libraries) if not library.is_swap else []
        copies = sum("openblas" in name for name in pools)
        has_openmp = any("omp" in name for name in pools)
        if advice.changes == bool(library.environment):
            return
        if self._runner.first.usage.ranks * before > self._options.cores >= threads:
            yield "Its processes had more threads between them than there are cores."
        elif (short_spin or threads < before or openmp_threads) and copies + has_openmp > 1:
            owners = f"{copies} copies of OpenBLAS" if copies > 1 else "OpenBLAS"
            yield (
                f"It loads {owners}{' and OpenMP' if has_openmp else ''}, each with threads of its "
                "own, and idle ones spin on the cores that the others need."
            )
        elif short_spin:
            yield "Idle threads stop spinning sooner."
        elif threads != before:
            yield f"Its calls run on {counted(threads, 'thread')} in place of {before}."

    def _cautions(self, advice: Setting) -> Iterator[str]:
        runner = self._runner
        if advice.variables and (place := runner.other_output.get(advice)):
            if self._space.baseline in runner.other_output:
                yield f"The output differs from run to run, even as it is, {place}."
            else:
                yield f"The output differs from the first run's, as rounding may, {place}."
        for facts in self._options.own:
            if facts.fault:
                yield f"The program's own {facts.description} failed a check, in {facts.fault}."
        if self._search.is_cut_short:
            yield "A larger --budget would try more settings."

    def _tried(self, confirmation: Confirmation | None) -> list[_Row]:
        """Every setting that was run or rejected, the quickest first."""
        runner, search, rows = self._runner, self._search, []
        for setting in self._tried_settings():
            each = search.tried[setting]
            pairs = confirmation.pairs if confirmation and confirmation.setting == setting else []
            seconds = each.seconds if each.times else min((new for _, new in pairs), default=None)
            runs = runner.runs[setting] + (runner.runs[None] if each is search.baseline else 0)
            library = setting.factors.library
            rows.append(_Row(library, dict(setting.variables), seconds, each.rejected, runs))
        rows += [_Row(each, each.environment, None, why, 0) for each, why in self._options.rejected]
        return sorted(rows, key=lambda each: each.seconds or math.inf)

    def _publish(
        self, advice: Setting, gain: Gain, headline: str, confirmation: Confirmation | None
    ) -> Speedup:
        runner, rows, variables = self._runner, self._tried(confirmation), dict(advice.variables)
        for row in rows:
            if row.rejected and row.rejected != shareable_text(row.rejected):  # no file keeps it
                self._say(f"Rejected {_assignments(row.changes)}: {row.rejected}")
        explanation = list(self._explanation(advice)) if variables else []
        result = Speedup(
            environment=resolved(variables),
            **gain._asdict(),
            predicted=confirmation is None and bool(variables),
            tried=[
                TriedSetting(
                    environment=resolved(row.changes),
                    seconds=row.seconds,
                    rejected=row.rejected,
                    runs=row.runs,
                )
                for row in rows
            ],
            summary=[headline, *explanation, *self._cautions(advice), *self._notes],
            commands=shell_lines(variables),
            script=self._out / SCRIPT,
            report=self._out / INDEX,
        )
        profiles = [runner.first, *filter(None, [runner.recorded.get(advice)])]
        tables = [_pairs(confirmation), _kernels(profiles), _ranking(self._predictions)]
        _write_page(result, variables, rows, self._bound(), tables)
        write_calls(self._out, runner.first.recording.out)
        write_script(self._out, headline, result.commands)
        return result


def _text(gain: Gain) -> str:
    digits = 1 if gain.low >= 1.5 else 2
    speedup, low, high = (f"{each:.{digits}f}" for each in gain)
    return f"{speedup} times {'faster' if gain.speedup > 1 else 'as fast'} ({low} to {high})"


def _assignments(changes: Environment) -> str:
    return " ".join(f"unset {name}" if v is None else f"{name}={v}" for name, v in changes.items())


def _write_page(
    result: Speedup,
    advice: Environment,
    rows: Sequence[_Row],
    bound: str,
    tables: Sequence[TextTable],
) -> None:
    """People mail this page, so it holds no command line, no output and no folder of theirs."""
    headline, *findings = map(shareable_text, result.summary)
    is_confirmed = result.environment and not result.predicted
    write_page(
        "speedup.html",
        result.report.parent,
        answer=PageSummary(
            "good" if is_confirmed else "warn", headline, [Finding("", each) for each in findings]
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


def _ranking(predictions: Mapping[Setting, Gain]) -> TextTable:
    rows = [
        [
            _assignments(without_folders(dict(setting.variables))),
            f"{gain.speedup:.2f}",
            f"{gain.low:.2f} to {gain.high:.2f}",
        ]
        for setting, gain in sorted(predictions.items(), key=lambda item: -item[1].speedup)
    ]
    return TextTable("Predicted by the models", ["setting", "speed-up", "interval"], rows)


def _kernels(profiles: Sequence[RecordedRun]) -> TextTable:
    before, *advised = (each.seconds_by("kernel") for each in profiles)
    rows = []
    for kernel, old in list(before.items())[:_MOST_KERNELS]:
        rows.append([kernel, format_seconds(old)])
        for new in (each.get(kernel) for each in advised):
            rows[-1] += [format_seconds(new), f"{old / new:.2f}" if new else "-"]
    columns = ["kernel", "as it is", *(["with the advice", "speed-up"] if advised else [])]
    return TextTable("Time in each kernel, from single recorded runs", columns, rows)
