"""One target within its sampler: its cells, its faults, and the shapes at which it is checked."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from perfcal.measure.design import from_size_one, shapes_up_to, small_shape
from perfcal.measure.records import CheckRequest, Fault, Target
from perfcal.measure.rounds import Cell
from perfcal_runtime.codelets import Shape

#: A user's kernel is compared with its reference for this long, or this part of its time.
_CHECK_SECONDS, _CHECK_PART = 0.5, 1 / 20
#: The part of a GPU's time for a built-in kernel that one comparison on the host may take. All the
#: smaller ones before it take about half as much again.
_GPU_CHECK_PART = 1 / 18
#: A target gets no new shapes once it has raised at so many more shapes than it has accepted.
_MOST_RAISED = 50


@dataclass(eq=False)
class SampledVariant:
    index: int  # its position in the plan
    target: Target
    on_gpu: bool
    cells: dict[Shape, Cell] = field(default_factory=dict)
    raised: dict[Shape, str] = field(default_factory=dict)
    fault: Fault | None = None
    unchecked: int = 0  # the first checks that it must wait for
    checked_work: float = 0.0  # of the largest shape that was checked
    has_new_shapes: bool = False  # timed since the largest was last looked for

    @property
    def takes_new_shapes(self) -> bool:
        return self.fault is None and len(self.raised) <= _MOST_RAISED + len(self.cells)

    def timings(self) -> dict[Shape, list[float]]:
        """Those of the shapes within the range."""
        timed = {shape: cell.times for shape, cell in self.cells.items() if cell.times}
        return {shape: times for shape, times in timed.items() if not self.target.is_far_out(shape)}

    def first_check(self) -> CheckRequest:
        target = self.target
        if target.is_built_in and (target.focus or self.on_gpu):  # all its shapes may be large
            target = from_size_one(target)
        shape = small_shape(target)
        return CheckRequest(self.index, [] if shape is None else [shape], math.inf)

    def largest_check(self, share: float, workers: int, limit: float) -> CheckRequest | None:
        """A check of the largest timed shape, by way of smaller ones, unless that has been made.

        `share` is the target's worker-seconds. An application's calls may be so long that a check
        would leave no time, so those that cost over `limit` are passed over.
        """
        if self.fault or not self.has_new_shapes:
            return None
        self.has_new_shapes, target = False, self.target
        timed = [s for s in self.timings() if not target.focus or self.cells[s].cost < limit]
        timed.sort(key=target.work)
        if not timed or target.work(timed[-1]) <= self.checked_work:
            return None
        ladder = [timed.pop()]
        if target.is_built_in and self.on_gpu:
            # Only making and copying the largest operands would take the host longer than all the
            # kernel's timings. The check ends below that size, so it is made only once.
            self.checked_work = math.inf
            allowance = _GPU_CHECK_PART * share / workers
            return CheckRequest(self.index, shapes_up_to(target, ladder[0]), allowance, False)
        self.checked_work = target.work(ladder[0])
        if target.is_built_in:
            return CheckRequest(self.index, ladder, math.inf)  # it costs a few times the call
        for shape in reversed(timed):
            if 8 * target.work(shape) <= target.work(ladder[-1]):
                ladder.append(shape)
        return CheckRequest(self.index, ladder[::-1], max(_CHECK_SECONDS, _CHECK_PART * share))
