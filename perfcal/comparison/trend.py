"""A series of calibrations: each kernel's time along it, and the lasting changes in that.

The series of log times is split where that fits it best, then one of its parts is, and so on. The
finest of those cuts is kept in which every step is greater than noise would make anywhere in the
series. Noise is the scatter within the parts. A short series shows little of it, so each run's own
estimate counts too. Where a straight line fits a part better than its steps do, the change is
*gradual*:

        step:  . . . . ' ' ' '        gradual:  . . . . - - ' ' '
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal.comparison.ratios import (
    LEAST_DRIFT,
    MEDIAN_TO_DEVIATION,
    best_split,
    judged,
    log_levels,
    run_deviation,
)
from perfcal.comparison.results import TOTAL, Change, Step, Timeline
from perfcal.comparison.sides import Pair, Side, differences, histories
from perfcal.comparison.workload import weigh
from perfcal.machine_speed import slowdown
from perfcal.prediction import space
from perfcal.prediction.mix import CallMix
from perfcal.samples.series import Floats
from perfcal.significance import RatioInterval, ratio_interval

#: Half of the 5% that is promised, since the noise of a real series is not quite normal.
_FALSE_STEPS = 0.025
_MOST_STEPS = 12
#: The calibrations' own estimate of noise counts as much as this many points of the series.
_OWN_WEIGHT = 4
#: A spike lies this many standard deviations beyond both of its neighbours.
_SPIKE = 4.0
#: A gradual change spans at least this many calibrations after its start. Fewer look like steps.
_SHORTEST_GRADUAL = 3
#: One step takes in half of a gradual change, and two take in two thirds. So a line replaces steps
#: only if it rises this many times as far as they do.
_UNDERSTATED = 1.3
#: The penalty for one parameter, as in Akaike's criterion. A step has two, and a slope one.
_PARAMETER_PENALTY = 2.0


@dataclass(frozen=True)
class _History:
    kernel: str
    variant: dict[str, str]
    device: str
    levels: dict[Side, float]  # log times, in the order of the series
    deviations: list[float]
    drift_known: bool
    machine: dict[Side, float | None]  # its slowdown, relative to one of the sides


def follow(sides: Sequence[Side], mix: CallMix | None) -> tuple[list[Timeline], list[Step]]:
    """Each kernel's timeline, and the steps. With a workload, those of its total come first."""
    every = [*(_of_totals(sides, mix) if mix else ()), *_of_kernels(sides)]
    followed = [each for each in every if len(each.levels) > 1]
    timelines, steps = [], []
    for history in followed:
        timeline, own = _search(history, sides, _FALSE_STEPS / len(followed))
        timelines.append(timeline)
        steps += own
    places = {side.label: place for place, side in enumerate(sides)}
    return timelines, sorted(steps, key=lambda step: (step.kernel != TOTAL, places[step.new]))


def followed_pairs(sides: Sequence[Side]) -> list[Pair]:
    """Each earlier model that a kernel's timeline sets against the last side's."""
    last = sides[-1]
    return [
        Pair(last, series, history[last], box)
        for history in histories(sides)
        for side, series in history.items()
        if last in history and side is not last
        if (box := space.common_range([series, history[last]])) is not None
    ]


def _of_kernels(sides: Sequence[Side]) -> Iterator[_History]:
    for history in histories(sides):
        levels = log_levels(history)
        runs = [run_deviation(history[side]) for side in levels]
        entry = [*history.values()][-1].entry
        deviations, known = [run.deviation for run in runs], all(run.known for run in runs)
        machine = {side: slowdown(entry, history[side].entry) for side in levels}
        names = entry.kernel, entry.variant, entry.device
        yield _History(*names, levels, deviations, known, machine)


def _of_totals(sides: Sequence[Side], mix: CallMix) -> Iterator[_History]:
    """Only of calibrations that cover the same calls as the last, or a gap would be a step."""
    totals: dict[str, dict[Side, Change]] = {}
    for side in sides:
        for change in weigh(sides[-1], side, mix):
            if change.kernel == TOTAL:
                totals.setdefault(change.old_device, {})[side] = change
    for device, changes in totals.items():
        full = changes[sides[-1]].share or 0
        alike = {side: c for side, c in changes.items() if math.isclose(c.share or 0, full)}
        levels = {side: math.log(change.ratio) for side, change in alike.items()}
        deviations = [
            float(np.median([run_deviation(each).deviation for each in side.series]))
            for side in alike
        ]
        machine = {side: change.machine_slowdown for side, change in alike.items()}
        known = changes[sides[-1]].drift_known
        yield _History(TOTAL, {}, device, levels, deviations, known, machine)


def _search(history: _History, sides: Sequence[Side], chance: float) -> tuple[Timeline, list[Step]]:
    having, levels = list(history.levels), np.array(list(history.levels.values()))
    spikes = find_spikes(levels)
    kept = np.flatnonzero(~spikes)
    found = find_steps(levels[kept], np.array(history.deviations)[kept], chance)
    origin = found[0].before if found else levels[kept].mean()
    ratios = dict(zip(having, np.exp(levels - origin).tolist(), strict=True))
    first = next(filter(None, history.machine.values()), 1.0)
    machine = {side: each / first for side, each in history.machine.items() if each}
    unconfirmed = None
    if len(rest := kept[found[-1].first_after if found else 0 :]) > 1:
        cut = best_split(levels[rest])[1]
        size = levels[rest[cut:]].mean() - levels[rest[:cut]].mean()
        unconfirmed = having[rest[cut]].label, math.exp(size)
    timeline = Timeline(
        kernel=history.kernel,
        variant=history.variant,
        device=history.device,
        ratios=tuple(map(ratios.get, sides)),
        spikes=tuple(side.label for side, spike in zip(having, spikes, strict=True) if spike),
        machine_slowdowns=tuple(map(machine.get, sides)),
        unconfirmed=unconfirmed,
    )
    ends = [(having[kept[each.last_before]], having[kept[each.first_after]]) for each in found]
    return timeline, [_step(history, *own, each) for own, each in zip(ends, found, strict=True)]


def _step(history: _History, old: Side, new: Side, change: LevelChange) -> Step:
    before, after = history.machine[old], history.machine[new]
    return Step(
        kernel=history.kernel,
        variant=history.variant,
        device=history.device,
        old_device=history.device,
        old=old.label,
        new=new.label,
        label=new.model.file.label,
        drift_known=history.drift_known,
        differences=tuple(differences([old, new])),
        gradual=change.gradual,
        machine_slowdown=after / before if before and after else None,
        **judged(change.interval),
    )


class LevelChange(NamedTuple):
    last_before: int  # indices into the series
    first_after: int
    before: float  # the log times on either side
    after: float
    interval: RatioInterval
    gradual: bool = False


class _SeriesNoise(NamedTuple):
    variance: float  # of one point
    freedom: int

    @classmethod
    def of(cls, squares: float, spare: int, typical: float) -> _SeriesNoise:
        """From a fit's squared error and its degrees of freedom, and the runs' own estimate."""
        freedom = _OWN_WEIGHT + spare
        # A run cannot see all that shifts it, so its own estimate may raise the noise only.
        blended = (_OWN_WEIGHT * typical**2 + squares) / freedom
        return cls(max(blended, squares / max(spare, 1), LEAST_DRIFT**2), freedom)

    def interval(self, size: float, variance: float, chance: float) -> RatioInterval:
        """Of a fitted change, which has this variance."""
        return ratio_interval([size], variance**0.5, freedom=self.freedom, confidence=1 - chance)


def find_spikes(levels: Floats) -> NDArray[np.bool_]:
    """The single points that stand far out from both neighbours, as a disturbed run does."""
    spikes = np.zeros(len(levels), bool)
    if len(levels) >= 3:
        moves = np.diff(levels)
        noise = max(LEAST_DRIFT, MEDIAN_TO_DEVIATION * np.median(abs(moves)) / math.sqrt(2))
        far = abs(moves) > _SPIKE * noise
        spikes[1:-1] = far[:-1] & far[1:] & (moves[:-1] * moves[1:] < 0)
    return spikes


def find_steps(levels: Floats, deviations: Floats, chance: float) -> list[LevelChange]:
    """The steps and gradual changes, with about this chance of a false one.

    `deviations` is each point's own noise.
    """
    typical = float(np.median(deviations))
    excess = np.maximum(deviations**2 - typical**2, 0)  # of a point that is noisier than most
    cuts: list[int] = []
    found: list[LevelChange] = []
    while len(cuts) < min(len(levels) - 1, _MOST_STEPS):
        parts = zip([0, *cuts], map(best_split, np.split(levels, cuts)), strict=True)
        cuts = sorted([*cuts, max((gain, start + at) for start, (gain, at) in parts)[1]])
        noise = _SeriesNoise.of(_squares(levels, cuts), len(levels) - len(cuts) - 1, typical)
        # A stretch between two steps was chosen among all pairs of places.
        share = chance / math.comb(len(levels) - 1, min(len(cuts), 2))
        of_means = [(noise.variance + each.mean()) / len(each) for each in np.split(excess, cuts)]
        means = [float(part.mean()) for part in np.split(levels, cuts)]
        steps = [
            LevelChange(cut - 1, cut, old, new, noise.interval(new - old, sum(errors), share))
            for cut, (old, new), errors in zip(
                cuts, pairwise(means), pairwise(of_means), strict=True
            )
        ]
        if all(step.interval.significant for step in steps):
            found = steps
    return _with_gradual(levels, range(len(levels)), found, typical, chance / len(levels))


def _squares(levels: Floats, cuts: Sequence[int]) -> float:
    return float(sum(part.var() * len(part) for part in np.split(levels, cuts)))


def _with_gradual(
    levels: Floats, part: range, steps: list[LevelChange], typical: float, chance: float
) -> list[LevelChange]:
    """The changes in this part of the series: a gradual one, or those around its greatest step."""
    own = levels[part.start : part.stop]
    if len(own) > _SHORTEST_GRADUAL:
        x = np.linspace(-0.5, 0.5, len(own))
        rise, weight = float(x @ own / (x @ x)), float(x @ x)
        squares = _squares(own - rise * x, [])
        noise = _SeriesNoise.of(squares, len(own) - 2, typical)
        interval = noise.interval(rise, noise.variance / weight, chance)
        saved = _squares(own, [step.first_after - part.start for step in steps]) - squares
        fits = saved / noise.variance > _PARAMETER_PENALTY * (1 - 2 * len(steps))
        net = sum(step.after - step.before for step in steps)
        if fits and interval.significant and abs(rise) > _UNDERSTATED * abs(net):
            ends = own.mean() - rise / 2, own.mean() + rise / 2
            return [LevelChange(part[0], part[-1], *ends, interval, gradual=True)]
    if not steps:
        return []
    step = max(steps, key=lambda each: abs(each.after - each.before))
    at, cut = steps.index(step), step.first_after
    earlier = _with_gradual(levels, range(part.start, cut), steps[:at], typical, chance)
    later = _with_gradual(levels, range(cut, part.stop), steps[at + 1 :], typical, chance)
    # Beside a gradual change, the step starts or ends at the line's end.
    before = earlier[-1].after if earlier else step.before
    after = later[0].before if later else step.after
    scale = math.exp(after - before) / step.interval.ratio
    moved = RatioInterval(*(scale * each for each in step.interval))
    return [*earlier, step._replace(before=before, after=after, interval=moved), *later]
