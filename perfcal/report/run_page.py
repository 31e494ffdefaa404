"""The page about a run, with its simulation beside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from perfcal.report import style
from perfcal.report.figures import gantt
from perfcal.report.rendering import Drawing, Gallery, write_page
from perfcal.report.run_analysis import (
    Load,
    critical_path,
    kernel_uses,
    loads,
    task_at,
    worst_predicted,
)
from perfcal.report.summary import Finding, PageSummary
from perfcal.report.trace import Indices, ParsedTrace
from perfcal.units import counted

_LISTED_TASKS = 10
_LISTED_KERNELS = 40
_LISTED_STEPS = 200
_CLOSE_UP_TASKS = 100
#: Past these shares of the run, the critical path limits it and idleness deserves a look.
_PATH_BOUND, _MUCH_IDLE = 0.8, 0.25
#: A simulation that is further off than this needs explaining.
_FAR_OFF = 0.2
#: Kernels that take this multiple of their predicted time are the first thing to explain.
_MUCH_SLOWER = 1.5


@dataclass(frozen=True)
class TracedRun:
    """A trace, and the figures that the page quotes."""

    trace: ParsedTrace
    loads: Sequence[Load]
    path: Indices

    @classmethod
    def of(cls, trace: ParsedTrace) -> TracedRun:
        return cls(trace, loads(trace), critical_path(trace))

    @property
    def label(self) -> str:
        return "Simulated" if self.trace.simulated else "Real"

    @property
    def idle(self) -> float:
        capacity = len(self.loads) * self.trace.seconds
        return max(0.0, 1 - sum(load.busy for load in self.loads) / capacity) if capacity else 0.0

    @property
    def path_seconds(self) -> float:
        return float(self.trace.tasks.seconds[self.path].sum())

    @property
    def tasks(self) -> int:
        return sum(load.tasks for load in self.loads)

    @property
    def bytes_moved(self) -> int:
        return sum(event.args.bytes for event in self.trace.transfers.events)


def write_run_page(traces: Sequence[ParsedTrace], out: Path, formats: Sequence[str]) -> Path:
    """The first trace is the subject. A second is its simulation."""
    runs = [TracedRun.of(trace) for trace in traces]
    run, trace = runs[0], traces[0]
    simulated = [each for other in traces[1:] for each in kernel_uses(other)]
    return write_page(
        "run.html",
        out,
        run=run,
        runs=runs,
        answer=_answer(runs),
        charts=_charts(runs),
        colours=style.device_colours(worker.device for worker in trace.workers),
        kernels=kernel_uses(trace),
        simulated={(each.kernel, each.device): each for each in simulated},
        path_kernels=kernel_uses(trace, run.path),
        path_tasks=[task_at(trace, row) for row in run.path[:_LISTED_STEPS]],
        worst=worst_predicted(trace, _LISTED_TASKS),
        most_rows=_LISTED_KERNELS,
        gallery=Gallery(out, formats),
    )


def _charts(runs: Sequence[TracedRun]) -> list[Drawing]:
    colours = gantt.kernel_colours([run.trace for run in runs])
    longest = max(run.trace.seconds for run in runs)

    def chart(run: TracedRun, name: str, title: str, caption: str, *window: float) -> Drawing:
        draw = partial(gantt.draw_gantt, trace=run.trace, colours=colours, path=run.path)
        draw = partial(draw, title=title, window=(window[0], window[1]))
        return Drawing(name, caption, draw, gantt.gantt_size(run.trace))

    charts = []
    for run in runs:
        caption = "Each bar is a task or a transfer. White is idle."
        if gantt.is_crowded(run.trace):
            caption = (
                "In crowded lanes, each colour's height is its share of the time. White is idle."
            )
        title = f"{run.label} run: {style.seconds(run.trace.seconds)}"
        charts.append(chart(run, f"gantt {run.label}", title, caption, 0, longest))
    run = runs[0]
    if gantt.is_crowded(run.trace):
        tasks = run.trace.tasks
        starts = np.sort(tasks.start[tasks.lane == np.bincount(tasks.lane).argmax()])
        first, last = starts[len(starts) // 2 :][[0, _CLOSE_UP_TASKS]]
        caption = "The middle of the run, task by task. The trace opens in Perfetto for any other."
        if last > first:
            charts.append(chart(run, "gantt close-up", "Close-up", caption, first, last))
    return charts


def _answer(runs: Sequence[TracedRun]) -> PageSummary:
    run, trace = runs[0], runs[0].trace
    findings = []
    failed = [event.name for event in trace.tasks.events if event.has_failed]
    if failed:
        names = ", ".join(dict.fromkeys(failed[:5])) + (", ..." if len(failed) > 5 else "")
        findings.append(Finding(f"{counted(len(failed), 'task')} failed", names))
    slowdown = _slowdown(runs)
    findings.append(_slow_kernels(slowdown) if slowdown > _MUCH_SLOWER else _limit(run))
    doubtful = run.idle > _MUCH_IDLE or slowdown > _MUCH_SLOWER
    for other in runs[1:]:
        gap = other.trace.seconds / trace.seconds - 1
        text = f"{style.seconds(other.trace.seconds)}, {gap:+.1%} from this run."
        if other.tasks == run.tasks and other.trace.workers != trace.workers:
            text = f"{style.seconds(other.trace.seconds)} on other workers, {_machine(other)}."
        elif abs(gap) > _FAR_OFF:
            doubtful = True
            text += _greatest_miss(trace)
        if other.tasks != run.tasks:
            text += " Its tasks or workers are not this run's, so the two may not be comparable."
        findings.append(Finding("Simulation", text))
    headline = (
        f"{counted(run.tasks, 'task')} took {style.seconds(trace.seconds)} on "
        f"{counted(len(run.loads), 'worker')}, idle for {run.idle:.0%} of that time."
    )
    return PageSummary("bad" if failed else "warn" if doubtful else "good", headline, findings)


def _machine(run: TracedRun) -> str:
    counts = Counter(worker.device for worker in run.trace.workers)
    return " and ".join(f"{count} {device}" for device, count in counts.items())


def _slowdown(runs: Sequence[TracedRun]) -> float:
    """The tasks' time over that of the same tasks in the simulation, or else as predicted."""
    run = runs[0]
    for simulation in runs[1:]:
        is_alike = (simulation.tasks, simulation.trace.workers) == (run.tasks, run.trace.workers)
        if is_alike and (expected := simulation.trace.tasks.seconds.sum()):
            return float(run.trace.tasks.seconds.sum() / expected)
    uses = [use for use in kernel_uses(run.trace) if use.predicted]
    predicted = sum(use.predicted or 0 for use in uses)
    excess = sum(use.seconds for use in uses) - predicted
    # Tasks without a prediction count as having taken what they should.
    total = float(run.trace.tasks.seconds.sum())
    return total / (total - excess) if uses else 1.0


def _slow_kernels(slowdown: float) -> Finding:
    return Finding(
        "Kernels ran slower than modelled",
        f"tasks took {slowdown:.1f} times their predicted time. Other jobs may have had the cores, "
        "or the model does not fit this machine; check it with perfcal validate.",
    )


def _greatest_miss(trace: ParsedTrace) -> str:
    uses = [use for use in kernel_uses(trace) if use.predicted is not None]
    if not uses:
        return ""
    worst = max(uses, key=lambda use: abs(use.seconds - (use.predicted or 0)))
    if abs(worst.seconds - (worst.predicted or 0)) < 0.01 * worst.seconds:
        return ""
    return (
        f" The greatest miss is {worst.kernel} on {worst.device}, which took "
        f"{style.seconds(worst.seconds)} in all for a predicted {style.seconds(worst.predicted)}."
    )


def _limit(run: TracedRun) -> Finding:
    """What keeps the run from being faster."""
    share = run.path_seconds / run.trace.seconds
    if run.idle <= _MUCH_IDLE:
        return Finding(
            "Limited by the kernels",
            f"the workers were mostly busy, and the critical path is {share:.0%} of the run.",
        )
    if share >= _PATH_BOUND:
        return Finding(
            "Limited by dependencies",
            f"the critical path is {share:.0%} of the run. Smaller tiles would shorten it.",
        )
    return Finding(
        "Workers waited",
        f"the critical path is only {share:.0%} of the run, so look at transfers, the policy, and "
        "the cost of submitting tasks, which larger tiles lower.",
    )
