"""What is known of one size, and which of its cells the next round should time.

A *size* gives each dimension that is no choice a value. A *cell* is a size with one listed value of
each choice, so a kernel without choices has one cell at each size. A *round* times cells of one
size in a shuffled order, on one worker and with nothing in between, so that they meet the same
machine. The first round has all cells, and later ones those that could still be the quickest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median, median_low

from perfcal_runtime.codelets import Shape

#: A cell could still win while the logarithm of its time over the best one's is below the first of
#: these plus the second over its samples. Interference can add a half to a sample.
_CLOSE, _INTERFERENCE = 0.03, 0.4


@dataclass(slots=True, eq=False)
class Cell:
    target: int  # its position in the plan, since a choice among words has a target for each
    shape: Shape
    seconds: float  # of one call: the least that was seen, or an estimate
    cost: float  # of a sample with its preparation, likewise
    times: list[float] = field(default_factory=list)
    logs: list[float] = field(default_factory=list)  # of the times, each less its round's level

    def add(self, seconds: float, cost: float) -> None:
        seconds, cost = _positive(seconds), _positive(cost)
        self.seconds = min(self.seconds, seconds) if self.times else seconds
        self.cost = min(self.cost, cost) if self.times else cost
        self.times.append(seconds)


@dataclass(slots=True, eq=False)
class SizeRecord:
    work: float
    cells: list[Cell]
    is_far_out: bool
    rounds: int = 0  # begun
    contenders: list[Cell] = field(default_factory=list)  # none until a round has ended
    is_clear: bool = True  # whether its quickest cell is known
    planned: float = 0.0  # the seconds that the sampler has set aside for it

    def end_round(self, times: Mapping[Cell, float], apart: Sequence[int]) -> None:
        """Choose the next round's cells. Those that differ at positions `apart` do not compete."""
        if len(self.cells) < 2:
            self.contenders = list(self.cells)
            return
        logs = {cell: math.log(seconds) for cell, seconds in times.items()}
        level = median([log - median(cell.logs) for cell, log in logs.items() if cell.logs] or [0])
        for cell, log in logs.items():
            cell.logs.append(log - level)
        groups = defaultdict(list)
        for cell in self.cells:
            groups[tuple(cell.shape[at] for at in apart)].append(cell)
        self.contenders, self.is_clear = [], True
        for group in groups.values():
            group.sort(key=_typical)
            best = next((_typical(cell) for cell in group if cell.logs), 0.0)
            close = [cell for cell in group if _could_win(cell, best)]
            self.is_clear &= len(close) < 2
            self.contenders += close if len(close) > 1 else group[:2]


@dataclass(slots=True, eq=False)
class Round:
    size: SizeRecord
    number: int
    waiting: int  # its cells that have no reply yet
    times: dict[Cell, float] = field(default_factory=dict)


def cost_of(cells: Sequence[Cell]) -> float:
    return sum([cell.cost for cell in cells])


def _typical(cell: Cell) -> float:
    """One that the deadline or an interruption has cut off counts as the best."""
    return median_low(cell.logs) if cell.logs else -math.inf


def _could_win(cell: Cell, best: float) -> bool:
    return not cell.logs or _typical(cell) - best < _CLOSE + _INTERFERENCE / len(cell.logs)


def _positive(seconds: float) -> float:
    """A time that is safe to plan with. Impossible ones are judged later, from the samples."""
    return seconds if 1e-9 < seconds < math.inf else 1e-9
