"""The samplers that time in pairs: the values of a kernel's choices, and device classes.

A combination is one listed value of each choice. A round times combinations at one size, in a
shuffled order, on one worker and with nothing in between, so that they meet the same machine.

    first rounds, of every combination:  the least size, each power of two, the largest size,
                                         the powers' neighbours, and scattered sizes
    later rounds, at the same sizes:     only the combinations that could still win there

Words are variants, and so targets of their own. Their samplers share one `PairedDesign`, and a
round is then a request for each of them.

Classes that take turns on the same cores, such as two libraries, each have a design of their own.
A `RivalSampler` begins its turn with the shapes that the others have just chosen:

    cpu-old   | a     |       | b  c  |       | d  e  |
    cpu-new   |       | a  b  |       | c  d  |
"""

from __future__ import annotations

import itertools
import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median, median_low
from typing import NamedTuple

import numpy as np

from perfcal.measure.design import Design, Point, affordable_shape, neighbours, powers_of_two
from perfcal.measure.records import Plan, SampleBatch, Target, TimingReply, TimingRequest
from perfcal.measure.sampler import Sampler, WorkCurve
from perfcal.samples.table import growing_dims
from perfcal_runtime.codelets import Shape

#: The part of the time that first rounds may take in all, and that one of them may.
_FIRST_ROUNDS_PART, _ROUND_PART = 0.65, 0.25
#: More combinations than this are thinned at random, since no budget would reach a second size.
MOST_COMBINATIONS = 400
#: New sizes end at so many shapes, which the fit takes in under a second, but not before so many.
_MOST_SHAPES, _ENOUGH_SIZES = 600, 12
#: However short the time, there are this many sizes, if they take under `_LEAST_SECONDS`.
_FEWEST_SIZES, _LEAST_SECONDS = 5, 0.25
#: The seconds by which the very first round may overrun, so that every value is timed.
_FIRST_ROUND_OVERTIME = 3.0
#: A combination could still win while the logarithm of its time over the best one's is below the
#: first of these plus the second over its samples. One slow spell can add a half to a sample.
_CLOSE, _SLOW_SPELL = 0.03, 0.4
#: A size whose winner is clear gets this many times fewer rounds than one whose winner is not.
_CLEAR_WINNER = 4
_SAMPLES = 10_000  # to aim at; a longer budget lengthens them
_MOST_MISSES = 200  # points in a row that give no new size, after which none are sought
#: For each rival, a class spends at most this many times as long on its shapes as on its own. So a
#: slow library is not held to a quick one's sizes.
_MOST_FOLLOWING = 1.5
#: A rival's batch is cut at this many seconds, and forgotten after this many more for each worker.
_FOLLOWED_SECONDS, _REMEMBERED_BATCHES = 0.1, 3
#: A rival's shapes are taken in while the time suffices for this many rounds of all shapes.
_FOLLOWED_ROUNDS = 4


class _Shape(NamedTuple):
    """One combination at one size."""

    sampler: PairedSampler  # of its variant
    shape: Shape


@dataclass
class _Size:
    """What is known of the combinations at one size."""

    work: float
    #: The logarithms of each one's times, each less the level of its round.
    logs: dict[_Shape, list[float]]
    #: The seconds that a sample takes with its preparation: the last seen, or an estimate.
    costs: dict[_Shape, float]
    rounds: int = 0  # begun
    #: Those of the next round. Empty while the first has no reply.
    contenders: list[_Shape] = field(default_factory=list)
    is_clear: bool = False

    def add(self, logs: dict[_Shape, float], apart: Sequence[int]) -> None:
        """Take in a round. Shapes that differ at the positions `apart` do not compete."""
        known = [log - median(self.logs[each]) for each, log in logs.items() if self.logs[each]]
        level = median(known or [0.0])
        for each, log in logs.items():
            self.logs[each].append(log - level)
        rivals = defaultdict(list)
        for each, own in self.logs.items():
            # One that the deadline or an interruption has cut off counts as the best.
            typical = median_low(own) if own else -math.inf
            rivals[tuple(each.shape[at] for at in apart)].append((typical, len(own), each))
        self.contenders, self.is_clear = [], True
        for group in rivals.values():
            group.sort(key=lambda rival: rival[0])
            best = next((typical for typical, count, _ in group if count), 0.0)
            close = [c for t, n, c in group if not n or t - best < _CLOSE + _SLOW_SPELL / n]
            self.is_clear &= len(close) < 2
            self.contenders += close if len(close) > 1 else [each for *_, each in group[:2]]

    def cost(self, shapes: Sequence[_Shape]) -> float:
        return sum(self.costs[each] for each in shapes)


@dataclass
class _Round:
    size: _Size
    number: int
    waiting: dict[PairedSampler, TimingRequest]
    logs: dict[_Shape, float] = field(default_factory=dict)


class PairedDesign:
    """The rounds of the targets that differ only in the values of their choices."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self.samplers: list[PairedSampler] = []
        self.unsent: list[TimingRequest] = []  # of the latest round
        self._target = target
        self._rng = random.Random(f"{plan.seed} {target.key}")
        dims = target.kernel.dims
        self._chosen = [at for at, dim in enumerate(dims) if dim in target.choices]
        self._values = _combinations([target.axes[at].values for at in self._chosen], self._rng)
        self._avoided = {self._sizes_of(shape) for key, shape in plan.avoid if key == target.key}
        self._sizes: dict[Shape, _Size] = {}
        self._open: list[_Round] = []
        self._first_cost = 0.0  # of all first rounds
        self._apart: Sequence[int] = ()
        powers = powers_of_two(target)
        self._rising: list[Point] = [[axis.low for axis in target.axes], *powers]
        self._further = self._further_points(Design(target, plan.seed), powers)
        self._misses = 0

    @property
    def has_minimum(self) -> bool:
        """Whether it has the few sizes that it gets even after the deadline."""
        few = len(self._sizes) < _FEWEST_SIZES and self._first_cost < _LEAST_SECONDS
        return not few or self._misses >= _MOST_MISSES

    def next_round(self, deadline: float, seconds_left: float) -> list[TimingRequest]:
        """The requests of one round, for one worker. None while it must wait for a reply."""
        if any(each.is_probing and not each.fault for each in self.samplers):
            return []  # a variant is still being checked
        self._close_rounds()
        if not self.has_minimum:
            overtime = _LEAST_SECONDS if self._sizes else _FIRST_ROUND_OVERTIME
            deadline += max(-seconds_left, 0) + overtime
            seconds_left = max(seconds_left, 0) + overtime
            if size := self._new_size(seconds_left):
                return self._begin(size, list(size.logs), deadline)
            if self._open:
                return []
        elif size := self._new_size(seconds_left):
            return self._begin(size, list(size.logs), deadline)
        repeatable = [
            size
            for size in self._sizes.values()
            if _running(size.contenders) and size.cost(size.contenders) <= seconds_left
        ]
        if not repeatable:
            return []
        size = min(repeatable, key=_repeat_priority)
        return self._begin(size, size.contenders, deadline)

    def record(self, sampler: PairedSampler, request: TimingRequest, reply: TimingReply) -> int:
        """Take in a reply, and give the number of its round."""
        own = next(each for each in self._open if each.waiting.get(sampler) is request)
        del own.waiting[sampler]
        for timing in reply.timings:
            each = _Shape(sampler, timing.shape)
            if each in own.size.logs:
                own.logs[each] = _log(timing.seconds - timing.preempted)
                self._first_cost += (timing.cost - own.size.costs[each]) * (own.number == 0)
                own.size.costs[each] = timing.cost
        for shape, _ in reply.raised:
            own.size.logs.pop(_Shape(sampler, shape), None)
        self._close_rounds()
        return own.number

    def recall(self, sampler: PairedSampler, batch: SampleBatch) -> None:
        """Take in a request of an interrupted measurement, as a round of its own."""
        size = self._sizes.get(self._sizes_of(batch.shapes[0])) or self._size_at(batch.shapes[0], 0)
        pairs = zip(batch.shapes, batch.raw_s, strict=True)
        logs = {
            each: _log(raw) for shape, raw in pairs if (each := _Shape(sampler, shape)) in size.logs
        }
        size.costs |= {each: math.exp(log) for each, log in logs.items()}
        size.rounds = max(size.rounds, batch.round[0] + 1)
        size.add(logs, self._apart)
        self._first_cost += size.cost(list(logs)) * (batch.round[0] == 0)

    def _close_rounds(self) -> None:
        for each in [r for r in self._open if all(sampler.fault for sampler in r.waiting)]:
            self._open.remove(each)
            logs = {shape: log for shape, log in each.logs.items() if shape in each.size.logs}
            if logs and each.number == 0 and all(a.low == a.high for a in self._target.size_axes):
                shapes = np.array([shape for _, shape in logs], float)
                self._apart = growing_dims(shapes, np.exp(list(logs.values())))
            each.size.add(logs, self._apart)

    def _begin(self, size: _Size, shapes: Sequence[_Shape], deadline: float) -> list[TimingRequest]:
        shapes = _running(shapes)
        self._rng.shuffle(shapes)
        by_variant: dict[PairedSampler, list[Shape]] = defaultdict(list)
        for sampler, shape in shapes:
            by_variant[sampler].append(shape)
        # A program times itself, and repeats its kernel if that needs it.
        span = self._share() / _SAMPLES if self._target.kernel.modes else 0.0
        requests = {}
        for sampler, own in by_variant.items():
            costs = [size.costs[_Shape(sampler, shape)] for shape in own]
            requests[sampler] = sampler.request(own, costs, span, deadline)
        self._open.append(_Round(size, size.rounds, dict(requests)))
        size.rounds += 1
        return list(requests.values())

    def _share(self) -> float:
        return sum(each.share for each in self.samplers)

    def _new_size(self, seconds_left: float) -> _Size | None:
        """The next size, unless the time is better spent on repeats or a cost is still unknown."""
        shapes = sum(len(size.logs) for size in self._sizes.values())
        is_full = shapes > _MOST_SHAPES and len(self._sizes) >= _ENOUGH_SIZES and not self._rising
        is_waiting = self._rising and any(each.number == 0 for each in self._open)
        if is_full or is_waiting or self._misses >= _MOST_MISSES:
            return None
        share, spent = self._share(), sum(each.spent for each in self.samplers)
        room = _FIRST_ROUNDS_PART * share - self._first_cost
        if (
            not self._rising
            and self.has_minimum
            and self._first_cost > _FIRST_ROUNDS_PART * spent + _ROUND_PART * share
        ):
            return None  # repeats keep pace, in case the time ends early
        limit = min(_ROUND_PART * share, room if self._rising else room / 2, seconds_left)
        if not self.has_minimum:
            limit = max(limit, _LEAST_SECONDS) if self._sizes else math.inf
        curves = self._cost_curves()

        def cost(shape: Shape) -> float:
            return max(curve(self._target.work(shape)) for curve in curves)

        while self._misses < _MOST_MISSES:
            is_rising = bool(self._rising)
            point = self._rising.pop(0) if is_rising else next(self._further)
            shape = self._valid_shape(point, bool if is_rising else lambda s: cost(s) <= limit)
            if is_rising and shape and self._sizes_of(shape) in self._avoided:
                shape = self._valid_shape([x * self._rng.uniform(0.7, 1.3) for x in point], bool)
            if shape and cost(shape) > limit:
                self._rising.clear()
            elif shape and not {self._sizes_of(shape)} & {*self._sizes, *self._avoided}:
                self._misses = 0
                size = self._size_at(shape, cost(shape))
                self._first_cost += size.cost(list(size.logs))
                return size
            self._misses += 1
        return None

    def _cost_curves(self) -> list[WorkCurve]:
        """Of a first round. Its calls alone show the growth that a fixed overhead hides."""
        timed = [size for size in self._sizes.values() if size.contenders]
        whole = [(size.work, max(size.cost(list(size.logs)), 1e-9)) for size in timed]
        calls = [
            (size.work, sum(math.exp(own[0]) for own in size.logs.values() if own) + 1e-9)
            for size in timed
        ]
        return [
            WorkCurve(each, linear=self._target.kernel.flops is not None) for each in (whole, calls)
        ]

    def _further_points(self, design: Design, powers: Sequence[Point]) -> Iterator[Point]:
        """The largest size, and then the powers' neighbours in turn with other sizes."""
        yield [axis.high for axis in self._target.axes]
        others = design.important if self._target.focus else design.scattered
        for neighbour in neighbours(powers):
            yield next(others)
            yield neighbour
        yield from others

    def _valid_shape(self, point: Point, is_affordable: Callable[[Shape], bool]) -> Shape | None:
        """Near the point, for the greatest values, which suit the fewest sizes, or the least."""
        for values in (max(self._values), min(self._values)):
            if shape := affordable_shape(self._target, self._with(point, values), is_affordable):
                return shape
        return None

    def _size_at(self, shape: Shape, cost: float) -> _Size:
        """Add the size of this shape, with every valid combination."""
        shapes = [tuple(map(int, self._with(shape, values))) for values in self._values]
        valid = [
            _Shape(s, each) for s in self.samplers for each in shapes if s.target.accepts(each)
        ]
        costs = dict.fromkeys(valid, cost / max(len(valid), 1))
        size = _Size(self._target.work(shape), {each: [] for each in valid}, costs)
        self._sizes[self._sizes_of(shape)] = size
        return size

    def _with(self, point: Point, values: Shape) -> Point:
        chosen = dict(zip(self._chosen, values, strict=True))
        return [chosen.get(at, size) for at, size in enumerate(point)]

    def _sizes_of(self, shape: Shape) -> Shape:
        return tuple(size for at, size in enumerate(shape) if at not in self._chosen)


def _combinations(listed: Sequence[Sequence[int]], rng: random.Random) -> list[Shape]:
    """All of them, or else some in which each value comes about equally often."""
    if math.prod(map(len, listed)) <= MOST_COMBINATIONS:
        return list(itertools.product(*listed))
    count = max(MOST_COMBINATIONS, *map(len, listed))
    columns = [rng.sample([each[i % len(each)] for i in range(count)], count) for each in listed]
    return sorted(set(zip(*columns, strict=True)))


def _running(shapes: Sequence[_Shape]) -> list[_Shape]:
    return [each for each in shapes if not (each.sampler.fault or each.sampler.finished)]


def _repeat_priority(size: _Size) -> float:
    """The least goes first. A size that costs a thousand times as much gets a tenth the rounds."""
    rounds = size.rounds * (_CLEAR_WINNER if size.is_clear else 1)
    return float(rounds * (size.cost(size.contenders) / len(size.contenders)) ** (1 / 3))


def _log(seconds: float) -> float:
    """Impossible times are judged later, from the samples."""
    return math.log(seconds if 1e-9 < seconds < math.inf else 1e-9)


class PairedSampler(Sampler):
    """The sampler of one target, which leaves it to a `PairedDesign` what is timed."""

    def join(self, design: PairedDesign) -> None:
        self._design = design
        design.samplers.append(self)

    @property
    def has_minimum(self) -> bool:
        return self._design.has_minimum

    def next_probe(self) -> None:
        """The first rounds grow in size, and so serve as probes."""
        self._probe_size = None

    def next_batch(self, deadline: float, seconds_left: float) -> TimingRequest | None:
        """The first request of a round, which may be another variant's."""
        requests = self._design.next_round(deadline, seconds_left)
        self._design.unsent = requests[1:]
        return requests[0] if requests else None

    def request(
        self, shapes: list[Shape], costs: Sequence[float], span: float, deadline: float
    ) -> TimingRequest:
        for shape, cost in zip(shapes, costs, strict=True):
            self._expect(shape, cost, cost)
        return self._request(shapes, span, deadline)

    def rest_of_round(self) -> list[TimingRequest]:
        rest, self._design.unsent = self._design.unsent, []
        return rest

    def record(self, request: TimingRequest, reply: TimingReply) -> list[int]:
        """Take in a reply, and give for each timing the number of its round at that size."""
        count = len(super().record(request, reply))
        return [self._design.record(self, request, reply)] * count

    def recall(self, batch: SampleBatch) -> None:
        super().recall(batch)
        self._design.recall(self, batch)


class RivalSampler(Sampler):
    """A sampler that also times the shapes of the same kernel's samplers on other classes."""

    def meet(self, rivals: Sequence[RivalSampler]) -> None:
        self._rivals = rivals
        #: The batches that the rivals have chosen, oldest first.
        self.offered: deque[list[Shape]] = deque(
            maxlen=_REMEMBERED_BATCHES * self._workers * len(rivals)
        )
        self._following_left = 0.0  # seconds

    @property
    def is_following(self) -> bool:
        """Whether its next batch is one that a rival has just timed."""
        return bool(self.offered) and self._following_left > 0

    def next_batch(self, deadline: float, seconds_left: float) -> TimingRequest | None:
        spent = self.spent
        while self.is_following and self.has_minimum:
            if shapes := self._affordable(self.offered.popleft(), seconds_left):
                request = self._request(shapes, self._span(), deadline)
                self._following_left -= self.spent - spent
                return request
        if own := super().next_batch(deadline, seconds_left):
            self._following_left += _MOST_FOLLOWING * len(self._rivals) * (self.spent - spent)
            for rival in self._rivals:
                rival.offered.append(own.shapes)
        return own

    def _affordable(self, shapes: Sequence[Shape], seconds_left: float) -> list[Shape]:
        """The cheapest of a rival's shapes, in its order. They join this sampler's design."""
        room, total, taken = self._room_for_new_shapes(), 0.0, set()
        for shape in sorted(set(shapes) - self._barred, key=self.target.work):
            work, known = self.target.work(shape), self._shapes.get(shape)
            cost = known.cost if known else max(self._cost(work), self._span())
            if total > _FOLLOWED_SECONDS or cost > seconds_left:
                break
            if known:
                known.requested += 1
            elif cost <= min(room, self._limit()):
                self._expect(shape, self._seconds(work), cost)
                room -= cost
            else:
                continue
            total += cost
            taken.add(shape)
        return [shape for shape in shapes if shape in taken]

    def _room_for_new_shapes(self) -> float:
        """In seconds. It lasts a little longer than a rival of the same speed draws new shapes."""
        return self.share / _FOLLOWED_ROUNDS - self._first_cost()


def rivals_of(plan: Plan, index: int) -> list[int]:
    """The targets that time the same calls as this one, on classes that take turns with its own."""

    def call(target: Target) -> tuple[object, ...] | None:
        if target.choices or plan.workers(target)[0].is_accelerator:
            return None
        return target.kernel, target.key.variant, target.axes

    own = plan.targets[index]
    others = (at for at, each in enumerate(plan.targets) if each.group != own.group)
    return [at for at in others if call(own) and call(plan.targets[at]) == call(own)]


def share_designs(plan: Plan, samplers: Sequence[Sampler]) -> None:
    """Join the samplers whose targets differ only in their choices, or only in their classes."""
    rivals = {at: each for at, each in enumerate(samplers) if isinstance(each, RivalSampler)}
    for index, rival in rivals.items():
        rival.meet([rivals[at] for at in rivals_of(plan, index)])
    designs: dict[tuple[object, ...], PairedDesign] = {}
    for sampler in (each for each in samplers if isinstance(each, PairedSampler)):
        target = sampler.target
        held = [pair for pair in target.key.variant if pair[0] not in target.choices]
        key = target.key.kernel, target.key.device, target.group, *held
        if key not in designs:
            designs[key] = PairedDesign(plan, target)
        sampler.join(designs[key])
