"""What a measurement says on stderr while it runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from perfcal.measure.records import Clock

_REDRAW_SECONDS = 0.25
_LOG_LINES = 5
#: Overtime that goes without saying, as a part of the budget.
_TOLERANCE = 0.15


class ProgressBar:
    """A bar of the budget on a terminal, and a few plain lines in a log.

    It is drawn only when asked: a drawing thread would take the GIL during timed calls.
    """

    def __init__(
        self, budget: float, started: float, clock: Clock, *, quiet: bool, spent: float = 0
    ) -> None:
        """`spent` is the part of the budget that an interrupted attempt used before `started`."""
        self._budget, self._origin, self._clock = budget, started - spent, clock
        earlier = {"before the interruption": self._origin} if spent else {}
        self._stages = earlier | {"starting": started}  # when each began
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.completed:.0f} of {task.total:g} s"),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=budget)
        self._due = 0.0
        self.samples = 0

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True, emoji=False)

    def count(self) -> None:
        """Note one more sample."""
        self.samples += 1
        now = self._clock()
        self._stages.setdefault("measuring", now)
        if now - self._origin >= self._due:
            self._draw(f"measuring, {self.samples} samples")

    def show(self, stage: str) -> None:
        """Begin a stage that follows measuring."""
        self._stages[stage] = self._clock()
        self._draw(stage)

    def _draw(self, activity: str) -> None:
        spent = self._clock() - self._origin
        if self._console.is_terminal:
            self._due = spent + _REDRAW_SECONDS
            self._bar.update(self._task, completed=spent, description=activity, refresh=True)
        else:
            self._due = spent + self._budget / _LOG_LINES
            self.say(f"{spent:.0f} of {self._budget:g} s: {activity}")

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self._bar if self._console.is_terminal else nullcontext():
            yield
        self._explain_overtime()

    def _explain_overtime(self) -> None:
        moments = [*self._stages.values(), self._clock()]
        taken = moments[-1] - self._origin
        if taken > (1 + _TOLERANCE) * self._budget:
            spans = zip(self._stages, pairwise(moments), strict=True)
            parts = ", ".join(f"{end - began:.1f} s {stage}" for stage, (began, end) in spans)
            self.say(
                f"A budget of {self._budget:g} s is too short for this job, "
                f"which took {taken:.1f} s ({parts})."
            )
