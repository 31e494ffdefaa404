"""From a program to advice: record it, choose what to try, search, confirm, and say the result."""

from __future__ import annotations

import math
import shlex
import statistics
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from perfcal.messages import LenientStderr
from perfcal.report.rendering import write_page
from perfcal.report.summary import Finding, PageSummary, TextTable
from perfcal.speedup.libraries import (
    LEAST_BLAS_SHARE,
    LibraryOptions,
    Predictions,
    located,
    predict_gains,
)
from perfcal.speedup.program import ProgramRunner, RecordedRun
from perfcal.speedup.search import LEAST_GAIN, Confirmation, Gain, SettingSearch
from perfcal.speedup.settings import (
    Factors,
    LibraryChoice,
    Setting,
    Threading,
    resolved,
    shell_lines,
)
from perfcal.units import counted, format_seconds
from perfcal_runtime.publishing import ANY_FILE, write_files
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


class SpeedupSession:
    """One call of `speed_up`. `deadline` is a reading of `time.monotonic`."""

    def __init__(
        self, command: Sequence[str], check: str | None, out: Path, deadline: float, *, quiet: bool
    ) -> None:
        self._command, self._out, self._quiet = command, out, quiet
        self._runner = ProgramRunner(command, check, out, deadline - _REPORT_SECONDS)
        self._deadline = deadline
        self._predictions: dict[Setting, Gain] = {}
        self._notes: list[str] = []

    def run(self, blas: Mapping[str, str], keep: Collection[str]) -> Speedup:
        runner, given = self._runner, located(blas)
        seconds = max(self._deadline - time.monotonic(), 0)
        self._say(
            f"{self._command[0]} will run many times, for up to {seconds:.0f} s in all. "
            f"Its output goes to {self._out / 'runs'}."
        )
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
        if advice.variables and advice in runner.other_output:
            files = f"{runner.output(None)} and {runner.output(advice)}"
            if self._space.baseline in runner.other_output:
                yield f"The output differs from run to run, even as it is: compare {files}."
            else:
                yield f"The output differs from the first run's, as rounding may: compare {files}."
        for facts in self._options.own:
            if facts.fault:
                yield f"The program's own {facts.description} failed a check, in {facts.fault}."
        if self._search.is_cut_short:
            yield "A larger --budget would try more settings."

    def _publish(
        self, advice: Setting, gain: Gain, headline: str, confirmation: Confirmation | None
    ) -> Speedup:
        runner, search = self._runner, self._search
        explanation = list(self._explanation(advice)) if advice.variables else []
        summary = [headline, *explanation, *self._cautions(advice), *self._notes]
        commands, script = shell_lines(dict(advice.variables)), self._out / "env.sh"
        lines = [f"# perfcal speedup: {headline}", *commands]
        write_files({script: "\n".join(lines) + "\n"}, ANY_FILE)
        tried = []
        for setting in self._tried_settings():
            each = search.tried[setting]
            fresh = (
                [new for _, new in confirmation.pairs]
                if confirmation and confirmation.setting == setting
                else []
            )
            seconds = each.seconds if each.times else min(fresh, default=None)
            runs = runner.runs[setting] + (runner.runs[None] if each is search.baseline else 0)
            tried.append(
                TriedSetting(
                    environment=resolved(dict(setting.variables)),
                    seconds=seconds,
                    rejected=each.rejected,
                    runs=runs,
                )
            )
        tried += [
            TriedSetting(environment=resolved(each.environment), seconds=None, rejected=why, runs=0)
            for each, why in self._options.rejected
        ]
        result = Speedup(
            environment=resolved(dict(advice.variables)),
            **gain._asdict(),
            predicted=confirmation is None and bool(advice.variables),
            tried=sorted(tried, key=lambda each: each.seconds or math.inf),
            summary=summary,
            commands=commands,
            script=script,
            report=self._out / "index.html",
        )
        profiles = [runner.first, *filter(None, [runner.recorded.get(advice)])]
        predictions = {
            " ".join(shell_lines(dict(s.variables))): g for s, g in self._predictions.items()
        }
        write_speedup_page(
            result, self._command, self._bound(), confirmation, profiles, predictions
        )
        return result


def _text(gain: Gain) -> str:
    digits = 1 if gain.low >= 1.5 else 2
    speedup, low, high = (f"{each:.{digits}f}" for each in gain)
    return f"{speedup} times {'faster' if gain.speedup > 1 else 'as fast'} ({low} to {high})"


def write_speedup_page(
    result: Speedup,
    command: Sequence[str],
    bound: str,
    confirmation: Confirmation | None,
    profiles: Sequence[RecordedRun],
    predictions: Mapping[str, Gain],
) -> None:
    """`profiles` are the first run and, if there is one, a recorded run with the advice."""
    headline, *findings = result.summary
    is_confirmed = result.environment and not result.predicted
    answer = PageSummary(
        "good" if is_confirmed else "warn", headline, [Finding("", each) for each in findings]
    )
    pairs = [
        [str(number), format_seconds(old), format_seconds(new), f"{old / new:.2f}"]
        for number, (old, new) in enumerate(confirmation.pairs if confirmation else (), 1)
    ]
    ranked = [
        [setting, f"{gain.speedup:.2f}", f"{gain.low:.2f} to {gain.high:.2f}"]
        for setting, gain in sorted(predictions.items(), key=lambda item: -item[1].speedup)
    ]
    tables = [
        TextTable("Fresh runs, in pairs", ["pair", "as it is", "best setting", "speed-up"], pairs),
        _kernels(profiles),
        TextTable("Predicted by the models", ["setting", "speed-up", "interval"], ranked),
    ]
    write_page(
        "speedup.html",
        result.report.parent,
        command=shlex.join(command),
        answer=answer,
        result=result,
        bound=bound,
        longest=max(each.seconds or 0 for each in result.tried),
        tables=[table for table in tables if table.rows],
    )


def _kernels(profiles: Sequence[RecordedRun]) -> TextTable:
    before, *advised = (each.seconds_by("kernel") for each in profiles)
    rows = []
    for kernel, old in list(before.items())[:_MOST_KERNELS]:
        rows.append([kernel, format_seconds(old)])
        for new in (each.get(kernel) for each in advised):
            rows[-1] += [format_seconds(new), f"{old / new:.2f}" if new else "-"]
    columns = ["kernel", "as it is", *(["with the advice", "speed-up"] if advised else [])]
    return TextTable("Time in each kernel, from single recorded runs", columns, rows)
