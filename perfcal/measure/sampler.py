"""The sampler of one target, which decides what its workers are asked next.

    check a small shape ─> probe ─> time new shapes ─> check the largest ─> repeat in rounds

A few growing squares show roughly what shapes cost. New shapes are then drawn until timing each
once has taken its part of the target's share. A costly scattered shape is kept only now and then,
so that cheap ones are many. The rest of the time repeats the shapes in shuffled rounds, which
puts the repeats of a shape at different moments and on different workers. Every shape gets three
samples. Further ones go to the shapes with the fewest undisturbed samples, and to those in which
an application spends most of its time.

Where the range is the default one, a few shapes far beyond it are timed too, three times each.
"""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from perfcal.machine_speed import DISTURBED, undisturbed_seconds
from perfcal.measure.design import (
    Design,
    Point,
    affordable_shape,
    far_points,
    far_shape,
    from_size_one,
    shapes_up_to,
    small_shape,
    square,
)
from perfcal.measure.records import (
    CheckRequest,
    Fault,
    Plan,
    SampleBatch,
    TimingReply,
    TimingRequest,
)
from perfcal_runtime.codelets import Shape

#: However short the time, a target gets this many shapes, if they take under `_LEAST_SECONDS`.
FEWEST_SHAPES, _LEAST_SECONDS = 16, 0.25
_MOST_SHAPES = 8000
#: The samples that every shape gets, and the rounds that the time should suffice for. More shapes
#: with few repeats make a better model than the reverse, so the rest is for disturbed samples.
_LEAST_SAMPLES, _ROUNDS = 3, 4.5
#: What a disturbed sample is worth, beside an undisturbed one's 1.
_DISTURBED_WORTH = 0.25
#: A shape with all of an application's time gets this many times the samples of one with none.
_FOCUS_REPEATS = 10
#: The part of the time for new shapes that goes to large tiles, or to an application's shapes.
_TILE_PART, _FOCUS_PART = 0.3, 0.85
#: The part of the share that one timing may take: of any shape, and of an application's.
_SHAPE_PART, _FOCUS_SHAPE_PART = 1 / 30, 1 / 3
#: The part of the share that timing each shape far out once may take.
_FAR_PART = 1 / 18
#: A scattered shape that costs more is kept with a chance that falls as the root of its cost.
_CHEAP_SECONDS = 60e-6
#: On a GPU, the chance for a shape that takes little more than a launch.
_LAUNCH_FLOOR_CHANCE = 0.1
#: After so many draws in a row have given nothing new, a stream counts as used up.
_MOST_MISSES = 400
_BATCH_SECONDS, _BATCHES_AT_LEAST = 0.04, 16
#: With more workers the batches are longer, since one process prepares the batches of all.
_WORKERS_AT_BATCH_SECONDS = 4
_CHECK_SECONDS = 0.5
#: The part of a GPU's time for a built-in kernel that one comparison on the host may take. All the
#: smaller ones before it take about half as much again.
_GPU_CHECK_PART = 1 / 18


@dataclass(slots=True)
class _ShapeRecord:
    work: float
    seconds: float  # of one call: the least that was seen, or an estimate
    cost: float  # of a sample with its preparation, likewise
    requested: int = 1
    times: list[float] = field(default_factory=list)
    references: list[float] = field(default_factory=list)  # beside each time


class WorkCurve:
    """A rough estimate of seconds from work, interpolated on a log scale."""

    def __init__(self, points: list[tuple[float, float]], *, linear: bool) -> None:
        octaves = defaultdict(list)
        for work, seconds in points:
            octaves[round(math.log2(work))].append((math.log(work), math.log(seconds)))
        knots = [[*map(median, zip(*octaves[i], strict=True))] for i in sorted(octaves)]
        self._x, self._y = np.array(knots or [[0.0, math.log(_CHEAP_SECONDS)]]).T
        self._slope = 1.0
        if not linear:  # work is only the product of the dimensions
            rise = self._y[-1] - np.interp(self._x[-1] - 1, self._x, self._y)
            self._slope = min(max(float(rise), 1), 4)
        self.least = math.exp(self._y.min())
        self._known: dict[int, float] = {}

    def __call__(self, work: float) -> float:
        step = round(8 * math.log(work))
        if step not in self._known:
            beyond = self._slope * max(step / 8 - self._x[-1], 0)
            self._known[step] = math.exp(np.interp(step / 8, self._x, self._y) + beyond)
        return self._known[step]


@dataclass
class _Stream:
    points: Iterator[Point]
    part: float  # of the time for new shapes
    is_thinned: bool
    spent: float = 0.0
    misses: int = 0


class Sampler:
    """The shapes and timings of one target."""

    def __init__(
        self, plan: Plan, index: int, *, share: float, samples: int, references: list[float]
    ) -> None:
        """`share` is its worker-seconds in all, and `samples` about how many it should take.

        The samplers of one device class add their readings of the reference to `references`.
        """
        self._references = references
        self.target = target = plan.targets[index]
        self.share = share
        self.spent = 0.0  # with the expected cost of the requests that have no reply yet
        self.fault: Fault | None = None
        self.finished = False
        self.raised: list[str] = []
        self._index, self._samples_wanted = index, samples
        self._on_gpu = plan.workers(target)[0].is_accelerator
        self._workers = len(plan.workers(target))
        self._rng = random.Random(f"{plan.seed} {target.key}")
        self._barred = {shape for key, shape in plan.avoid if key == target.key}
        design = Design(target, plan.seed)
        part = _FOCUS_PART if target.focus else _TILE_PART
        self._streams = [_Stream(design.scattered, 1 - part, is_thinned=True)]
        if plan.tiles or target.focus:
            self._streams.append(_Stream(design.important, part, is_thinned=False))
        self._far_points = list(far_points(target)) if target.far_bytes else []
        self._shapes: dict[Shape, _ShapeRecord] = {}
        self._probes: dict[Shape, _ShapeRecord] = {}
        self._probe_size: int | None = 16  # None once probing has ended
        self._round: list[Shape] = []
        self._checked_work = 0.0
        self._has_new_shapes = False  # timed since the largest was last looked for
        self._first_spent = 0.0  # on the first sample of each shape
        self._curve_shapes = 0
        self._fewest = FEWEST_SHAPES
        self._fit_curves()
        recorded = list((target.recorded.seconds or {}).items())
        points = [(target.work(s), _positive(t)) for s, t in recorded[:: len(recorded) // 200 + 1]]
        self._recorded_seconds = WorkCurve(points, linear=True) if points else None

    @property
    def is_probing(self) -> bool:
        return self._probe_size is not None

    @property
    def is_due_for_check(self) -> bool:
        """Whether the design is complete, and its largest shape has not been checked."""
        return not self._checked_work and self.spent > self.share / 2

    @property
    def has_minimum(self) -> bool:
        """Whether it has the few shapes that it gets even after the deadline."""
        if self.is_probing:
            return False
        few = len(self._shapes) < self._fewest and self._first_cost() < _LEAST_SECONDS
        return not few or all(stream.misses >= _MOST_MISSES for stream in self._streams)

    def timings(self) -> dict[Shape, list[float]]:
        """Those of the shapes within the range."""
        timed = {shape: record.times for shape, record in self._shapes.items() if record.times}
        return {shape: times for shape, times in timed.items() if not self.target.is_far_out(shape)}

    def first_check(self) -> CheckRequest:
        target = self.target
        if target.is_built_in and (target.focus or self._on_gpu):  # all its shapes may be large
            target = from_size_one(target)
        shape = small_shape(target)
        return CheckRequest(self._index, [] if shape is None else [shape], math.inf)

    def largest_check(self) -> CheckRequest | None:
        """A check of the largest timed shape, by way of smaller ones, unless that has been made."""
        if not self._has_new_shapes:
            return None
        self._has_new_shapes = False
        timed = sorted(self.timings(), key=lambda shape: self._shapes[shape].work)
        if self.target.focus:  # its calls may be so long that a check would leave no time
            timed = [shape for shape in timed if self._shapes[shape].cost < self._limit()]
        if not timed or self._shapes[timed[-1]].work <= self._checked_work:
            return None
        ladder = [timed.pop()]
        if self.target.is_built_in and self._on_gpu:
            # Only making and copying the largest operands would take the host longer than all the
            # kernel's timings. The check ends below that size, so it is made only once.
            self._checked_work = math.inf
            shapes = shapes_up_to(self.target, ladder[0])
            allowance = _GPU_CHECK_PART * self.share / self._workers
            return CheckRequest(self._index, shapes, allowance, runs_last=False)
        self._checked_work = self._shapes[ladder[0]].work
        if self.target.is_built_in:
            return CheckRequest(self._index, ladder, math.inf)  # it costs about what the call does
        for shape in reversed(timed):
            if 8 * self._shapes[shape].work <= self._shapes[ladder[-1]].work:
                ladder.append(shape)
        return CheckRequest(self._index, ladder[::-1], max(_CHECK_SECONDS, self.share / 20))

    def next_probe(self) -> TimingRequest | None:
        """The next of some growing squares. Its reply must come before the one after is made."""
        while self._probe_size is not None:
            size = self._probe_size
            is_long_vector = len(self.target.axes) == 1 and self.target.largest >= 2**14
            self._probe_size = size * (8 if is_long_vector else 2)
            last = max(self._probes.values(), key=lambda record: record.work, default=None)
            if size > max(2 * self.target.largest, 16) or (last and last.cost > self._limit() / 8):
                self._probe_size = None
                self._fit_curves()
            elif (shape := square(self.target, size)) and shape not in self._probes:
                work = self.target.work(shape)
                seconds = self._recorded_seconds(work) if self._recorded_seconds else 0.0
                if seconds < self._limit():
                    return TimingRequest(self._index, [shape], [max(seconds, _CHEAP_SECONDS)], 0.0)
                # A probe gives no sample, so for a long call the recording stands in.
                self._probes[shape] = _ShapeRecord(work, seconds, seconds)
        return None

    def next_batch(self, deadline: float, seconds_left: float) -> TimingRequest | None:
        """New shapes or repeats, none of which is expected to take over `seconds_left`."""
        longest = _BATCH_SECONDS * max(self._workers / _WORKERS_AT_BATCH_SECONDS, 1)
        allowance = min(longest, self.share / _BATCHES_AT_LEAST)
        is_owed = not self.has_minimum
        # The shapes that it is owed come alone, since no deadline stops them.
        shapes = self._new_shapes(0.0 if is_owed else allowance)
        if not shapes and not is_owed:
            shapes = self._far_shapes(seconds_left)
        if not shapes and seconds_left > 0:
            shapes = self._repeats(allowance, seconds_left)
        if not shapes:
            return None
        return self._request(shapes, self._span(), math.inf if is_owed else deadline)

    def rest_of_round(self) -> list[TimingRequest]:
        """The requests that must follow the latest one on the same worker."""
        return []

    def _request(self, shapes: list[Shape], span: float, deadline: float) -> TimingRequest:
        records = [self._shapes[shape] for shape in shapes]
        self.spent += sum(record.cost for record in records)
        expected = [record.seconds for record in records]
        return TimingRequest(self._index, shapes, expected, span, deadline)

    def _expect(self, shape: Shape, seconds: float, cost: float) -> _ShapeRecord:
        """The shape's record, which starts with these estimates if it is new."""
        if shape not in self._shapes:
            work = self.target.work(shape)
            self._shapes[shape] = _ShapeRecord(work, _positive(seconds), _positive(cost))
        return self._shapes[shape]

    def record_probe(self, reply: TimingReply) -> None:
        for timing in reply.timings:
            seconds = _positive(timing.seconds - timing.preempted)
            # A first sample also pays for loading code and filling memory, which later ones do not.
            cost = min(_positive(timing.cost), 4 * seconds + _CHEAP_SECONDS)
            cost = cost if self.target.is_built_in else _positive(timing.cost)
            self._probes[timing.shape] = _ShapeRecord(self.target.work(timing.shape), seconds, cost)
            self.spent += timing.cost
        if reply.raised and self._probes:
            self._probe_size = 2 * self.target.largest + 17  # nothing larger is tried

    def record(self, request: TimingRequest, reply: TimingReply) -> list[int]:
        """Take in a reply, and give for each timing how many its shape had before."""
        self.spent -= sum(self._shapes[s].cost for s in request.shapes if s in self._shapes)
        self.spent += sum(timing.cost for timing in reply.timings)
        rounds = [
            self._add(each.shape, each.seconds - each.preempted, each.cost, each.reference)
            for each in reply.timings
        ]
        self._references += [each.reference for each in reply.timings[::4] if each.reference]
        for shape, error in reply.raised:
            if shape not in self._barred:
                self.raised.append(f"{self.target.describe(shape)} raised {error}")
            self._barred.add(shape)
            self._shapes.pop(shape, None)
        self.finished |= len(self.raised) > 50 + len(self._shapes)
        return rounds

    def recall(self, batch: SampleBatch) -> None:
        """Take in samples that an interrupted measurement has paid for."""
        for shape, raw, preempted in zip(batch.shapes, batch.raw_s, batch.preempted_s, strict=True):
            cost = _positive(raw) + _CHEAP_SECONDS
            self.spent += cost
            self.share += cost
            self._add(shape, raw - preempted, cost, 0.0)
            self._shapes[shape].requested = len(self._shapes[shape].times)
        self._fewest = len(self._shapes) + FEWEST_SHAPES  # resuming always adds something

    def _add(self, shape: Shape, seconds: float, cost: float, reference: float) -> int:
        seconds, cost = _positive(seconds), _positive(cost)
        record = self._expect(shape, seconds, cost)
        record.seconds = min(record.seconds, seconds) if record.times else seconds
        record.cost = min(record.cost, cost) if record.times else cost
        self._has_new_shapes |= not record.times
        record.times.append(seconds)
        record.references.append(reference)
        self._first_spent += cost if len(record.times) == 1 else 0.0
        return len(record.times) - 1

    def _fit_curves(self) -> None:
        timed = [record for record in self._shapes.values() if record.times]
        points, linear = [*self._probes.values(), *timed], self.target.kernel.flops is not None
        self._seconds = WorkCurve([(each.work, each.seconds) for each in points], linear=linear)
        self._cost = WorkCurve([(each.work, each.cost) for each in points], linear=linear)
        self._curve_shapes = len(timed)

    def _first_cost(self) -> float:
        """What one round of all the shapes costs."""
        return sum([record.cost for record in self._shapes.values()])

    def _span(self) -> float:
        """A long budget lengthens the samples, so that their number stays manageable."""
        return 0.5 * self.share / self._samples_wanted

    def _limit(self) -> float:
        return self.share * _SHAPE_PART

    def _new_shapes(self, allowance: float) -> list[Shape]:
        most = min(_MOST_SHAPES, int(self._samples_wanted / _ROUNDS))
        streams = [stream for stream in self._streams if stream.misses < _MOST_MISSES]
        if len(self._shapes) >= most or not streams:
            return []
        if len(self._shapes) >= 2 * self._curve_shapes + FEWEST_SHAPES:
            self._fit_curves()
        first_cost, cost = self._first_cost(), 0.0
        shapes: list[Shape] = []
        while streams and len(self._shapes) < most:
            is_few = len(self._shapes) < self._fewest and first_cost + cost < _LEAST_SECONDS
            # What was really spent counts too, since a shape's cost is the least that it has had.
            has_time = (
                cost < allowance
                and max(first_cost, self._first_spent) + cost < self.share / _ROUNDS
            )
            if not (is_few or has_time):
                break
            # Until there are enough shapes for a fit, cheap ones are worth more than large ones.
            stream = min(streams, key=lambda each: each.spent / each.part)
            stream = streams[0] if is_few and stream.spent else stream
            if shape := self._draw(stream):
                shapes.append(shape)
                cost += self._shapes[shape].cost
                stream.spent += self._shapes[shape].cost
            streams = [stream for stream in streams if stream.misses < _MOST_MISSES]
        self._rng.shuffle(shapes)
        return shapes

    def _far_shapes(self, seconds_left: float) -> list[Shape]:
        """The next shape far out. There is none unless the time suffices for the whole range."""
        target = self.target
        if not self._far_points:
            return []
        self._fit_curves()
        if self._cost(target.work(tuple(axis.high for axis in target.axes))) > self._limit():
            self._far_points.clear()
        spent = sum(each.cost for shape, each in self._shapes.items() if target.is_far_out(shape))
        left = min(self.share * _FAR_PART - spent, seconds_left / _LEAST_SAMPLES)

        def is_affordable(shape: Shape) -> bool:
            """Those that are still to come keep a third of what is left."""
            return self._cost(target.work(shape)) <= left * (2 / 3 if self._far_points else 1)

        while self._far_points:
            shape = far_shape(target, self._far_points.pop(0), is_affordable)
            if shape and shape not in self._shapes and shape not in self._barred:
                work = target.work(shape)
                self._expect(shape, self._seconds(work), self._cost(work))
                return [shape]
        return []

    def _draw(self, stream: _Stream) -> Shape | None:
        """Take the stream's next point into the design, if it is new, affordable and kept."""
        is_focus = self.target.focus and not stream.is_thinned
        limit = self.share * _FOCUS_SHAPE_PART if is_focus else self._limit()
        limit = max(limit, 3 * self._cost.least)
        shape = affordable_shape(
            self.target, next(stream.points), lambda s: self._cost(self.target.work(s)) <= limit
        )
        if shape is None or shape in self._shapes or shape in self._barred:
            stream.misses += 1
            return None
        work = self.target.work(shape)
        # The curve begins with the probes, whose samples are not lengthened to the span.
        record = _ShapeRecord(work, self._seconds(work), max(self._cost(work), self._span()))
        if stream.is_thinned and self._shapes and self._rng.random() > self._chance(record):
            return None
        stream.misses = 0
        self._shapes[shape] = record
        return shape

    def _chance(self, record: _ShapeRecord) -> float:
        if self._on_gpu and record.seconds < 1.5 * self._seconds.least:
            return _LAUNCH_FLOOR_CHANCE
        cheap = max(_CHEAP_SECONDS, self._span(), 2 * self._cost.least)
        return math.sqrt(cheap / record.cost)

    def _repeats(self, allowance: float, seconds_left: float) -> list[Shape]:
        """The next shapes of the current round that fit in the time that is left."""
        if not self._round:
            self._round = self._next_round(seconds_left)
            self._rng.shuffle(self._round)
        shapes: list[Shape] = []
        while self._round and (allowance > 0 or not shapes):
            record = self._shapes.get(shape := self._round.pop())
            if record is not None and record.cost <= seconds_left:
                record.requested += 1
                allowance -= record.cost
                shapes.append(shape)
        return shapes

    def _next_round(self, seconds_left: float) -> list[Shape]:
        """The shapes that lack their least samples, or else those that are known least well."""
        fitting = {s: each for s, each in self._shapes.items() if each.cost <= seconds_left}
        fewest = min((record.requested for record in fitting.values()), default=0)
        if fewest < _LEAST_SAMPLES:
            return [shape for shape, each in fitting.items() if each.requested == fewest]
        fitting = {s: each for s, each in fitting.items() if not self.target.is_far_out(s)}
        is_known = self._references and not self._on_gpu  # a GPU's clock falls as it warms up
        limit = DISTURBED * undisturbed_seconds(self._references) if is_known else math.inf
        shares = dict(self.target.focus)

        def worth(shape: Shape) -> float:
            disturbed = sum(reading > limit for reading in fitting[shape].references)
            samples = fitting[shape].requested - (1 - _DISTURBED_WORTH) * disturbed
            return samples / (1 + (_FOCUS_REPEATS - 1) * math.sqrt(shares.get(shape, 0)))

        worths = {shape: worth(shape) for shape in fitting}
        least = min(worths.values(), default=0)
        return [shape for shape, each in worths.items() if each < least + 0.5]


def _positive(seconds: float) -> float:
    """A time that is safe to plan with. Impossible ones are judged later, from the samples."""
    return seconds if 1e-9 < seconds < math.inf else 1e-9
