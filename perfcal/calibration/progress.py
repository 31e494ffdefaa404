"""What a measurement says on stderr while it runs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from perfcal.calibration.budget import Budget
from perfcal.messages import LenientStderr
from perfcal.units import counted

_REDRAW_SECONDS = 0.25
#: A log gets a line as measuring starts, and then up to this many, at least two minutes apart.
_LOG_LINES, _LOG_SECONDS = 5, 120.0


class ProgressBar:
    """A bar of the budget on a terminal, and a plain line now and then in a log.

    It is drawn only when asked, since a drawing thread would be lost in the forked workers.
    """

    def __init__(self, budget: Budget, *, quiet: bool) -> None:
        self._budget = budget
        earlier = {"before the interruption": budget.origin} if budget.spent else {}
        self._stages = earlier | {"starting": budget.started}  # when each began
        self._console = Console(
            file=cast(TextIO, LenientStderr()), quiet=quiet, markup=False, highlight=False
        )
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.completed:.0f} of {task.total:g} s"),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=budget.seconds)
        self._due = 0.0
        self.samples = 0

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True, emoji=False)

    def count(self, samples: int) -> None:
        """Note so many more samples."""
        self.samples += samples
        if time.perf_counter() - self._budget.origin >= self._due:
            self._draw(f"measuring, {counted(self.samples, 'sample')}")

    def count_figures(self, drawn: int, count: int) -> None:
        """Note how far the report has come."""
        if time.perf_counter() - self._budget.origin >= self._due:
            self._draw(f"writing the report, {drawn} of {count} figures")

    def begin(self, stage: str) -> None:
        self._stages[stage] = time.perf_counter()
        if stage != "measuring" and self._console.is_terminal:
            self._draw(stage)

    def _draw(self, activity: str) -> None:
        spent, seconds = time.perf_counter() - self._budget.origin, self._budget.seconds
        if self._console.is_terminal:
            self._due = spent + _REDRAW_SECONDS
            self._bar.update(self._task, completed=spent, description=activity, refresh=True)
        else:
            self._due = spent + max(seconds / _LOG_LINES, _LOG_SECONDS)
            self.say(f"{spent:.0f} of {seconds:g} s: {activity}")

    def seconds_by_stage(self) -> dict[str, float]:
        spans = pairwise([*self._stages.values(), time.perf_counter()])
        return {stage: end - began for stage, (began, end) in zip(self._stages, spans, strict=True)}

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self._bar if self._console.is_terminal else nullcontext():
            yield
        if self._budget.is_overrun():
            stages = self.seconds_by_stage()
            parts = ", ".join(f"{seconds:.1f} s {stage}" for stage, seconds in stages.items())
            self.say(
                f"A budget of {self._budget.seconds:g} s is too short for this job, "
                f"which took {sum(stages.values()):.1f} s ({parts})."
            )
