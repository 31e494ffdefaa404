"""The sampler, which decides what a kernel's workers time next. `rounds` defines its terms.

    growing squares ─> a few shapes far out ─> new sizes ─> further rounds

The squares come one at a time, and show roughly what sizes cost. New sizes are then drawn until
their rounds would take the sampler's share of the time. A costly scattered size is kept only now
and then, so that cheap ones are many. Rounds are repeated in shuffled passes, which puts a size's
samples at different moments and on different workers. Every size gets three. Further ones go to
the sizes whose quickest cell is in doubt, and to those in which an application spends most.

Classes that take turns on the same cores, such as two libraries, are each other's *rivals*. A
sampler begins its turn with the shapes that its rivals have just chosen, which pairs the samples:

    cpu-old   | a     |       | b  c  |       | d  e  |
    cpu-new   |       | a  b  |       | c  d  |
"""

from __future__ import annotations

import itertools
import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from perfcal.measure.command import ReportedSeconds
from perfcal.measure.cost_curve import CHEAP_SECONDS, CostCurve
from perfcal.measure.design import (
    Design,
    Point,
    affordable_shape,
    combinations,
    far_points,
    far_shape,
    growing_squares,
)
from perfcal.measure.records import CheckRequest, Plan, SampleBatch, TimingReply, TimingRequest
from perfcal.measure.rounds import Cell, Round, SizeRecord, cost_of
from perfcal.measure.variants import SampledVariant
from perfcal.samples.table import growing_dims
from perfcal_runtime.codelets import Shape

#: However short the time, there are this many shapes, if they take under `_LEAST_SECONDS`.
FEWEST_SHAPES, _FEWEST_SIZES, _LEAST_SECONDS = 16, 5, 0.25
#: The seconds by which those may overrun where there are choices, so that every value is timed.
_OVERTIME = 3.0
#: New sizes end at so many shapes, without and with choices, whose fit takes the cube of their
#: number. They do not end before so many sizes.
_MOST_SHAPES, _MOST_CELLS, _ENOUGH_SIZES = 8000, 600, 12
#: The samples of each such shape that a long budget aims at, by making them longer.
_MOST_SAMPLES = 16
#: The rounds that every size gets, and those that time is set aside for, since checks take some.
#: More shapes with few repeats make a better model, but a median needs three to outvote one.
_LEAST_ROUNDS, _PLANNED_ROUNDS = 3, 3.5
#: How many times the rounds go to a size in doubt, and to one with all of an application's time.
_DOUBT_REPEATS, _FOCUS_REPEATS = 4, 10
#: The part of the time for new sizes that goes to large tiles, or to an application's shapes.
_TILE_PART, _FOCUS_PART = 0.25, 0.85
#: The part of the share that one round may take: of any size, and with choices or a focus.
_SIZE_PART, _WANTED_SIZE_PART = 1 / 30, 0.3
#: The part of the time not yet set aside that it may take, unless an application calls that size.
_ROOM_PART = 0.15
#: The part of the share that timing each shape far out once may take.
_FAR_PART = 1 / 18
#: The power of its cost by which a scattered size's chance falls. With equal noise the best would
#: be a half, but long calls are less noisy and follow the polynomial more closely.
_THINNING = 0.75
#: On a GPU, the chance to keep a scattered shape that takes little more than a launch.
_LAUNCH_FLOOR_CHANCE = 0.1
#: After so many draws in a row have given nothing new, a stream counts as used up.
_MOST_MISSES = 400
_BATCH_SECONDS, _BATCHES_AT_LEAST = 0.04, 16
#: With more workers the batches are longer, since one process prepares the batches of all.
_WORKERS_AT_BATCH_SECONDS = 4
#: For each rival, a class spends at most this many times as long on its shapes as on its own. So a
#: slow library is not held to a quick one's sizes.
_MOST_FOLLOWING = 1.5
#: A rival's batch is cut at this many seconds, and forgotten after this many more for each worker.
_FOLLOWED_SECONDS, _REMEMBERED_BATCHES = 0.1, 3
#: A rival's new shapes are taken up to this multiple of the share, since it may end a little later.
_FOLLOWED_SHARE = 1.125


@dataclass
class _Stream:
    points: Iterator[Point]
    part: float  # of the time for new sizes
    is_thinned: bool
    spent: float = 0.0
    misses: int = 0


class Sampler:
    """The sizes and rounds of the targets that differ only in the values of their choices."""

    def __init__(self, plan: Plan, indices: Sequence[int], *, share: float, samples: int) -> None:
        """`share` is its worker-seconds in all, and `samples` about how many it should take."""
        self.target = target = plan.targets[indices[0]]
        workers = plan.workers(target)
        self._on_gpu, self._workers = workers[0].is_accelerator, len(workers)
        self.variants = {at: SampledVariant(at, plan.targets[at], self._on_gpu) for at in indices}
        self.share = share
        self.spent = 0.0  # with the expected cost of the requests that have no reply yet
        self.finished = False
        self.rivals: list[Sampler] = []
        self._rng = random.Random(f"{plan.seed} {target.key}")
        most = _MOST_CELLS if target.choices else _MOST_SHAPES
        self._samples = min(samples, _MOST_SAMPLES * most)
        self._fewest_shapes, self._most_shapes = FEWEST_SHAPES, min(most, samples / _PLANNED_ROUNDS)
        self._chosen = [at for at, dim in enumerate(target.kernel.dims) if dim in target.choices]
        self._values = combinations([target.axes[at].values for at in self._chosen], self._rng)
        self._apart: Sequence[int] = ()  # the listed dimensions that prove to be sizes
        self._avoided = {self._size_key(shape) for key, shape in plan.avoid if key == target.key}
        design, part = Design(target, plan.seed), _FOCUS_PART if target.focus else _TILE_PART
        self._scattered = _Stream(design.scattered, 1 - part, is_thinned=True)
        self._important = _Stream(design.important, part, is_thinned=False)
        self._squares = growing_squares(target, self._rng)
        self._far_points = list(far_points(target)) if target.far_bytes else []
        self._sizes: dict[Shape, SizeRecord] = {}
        self._planned = 0.0  # for all sizes
        self._pass: list[SizeRecord] = []
        #: By the `id` of each request without a reply, its cells and their rounds.
        self._open: dict[int, dict[Shape, tuple[Cell, Round]]] = {}
        self._offered: deque[list[Shape]] = deque()  # the rivals' batches, oldest first
        self._following_left = 0.0  # seconds
        self._fit_curve()

    @property
    def is_ready(self) -> bool:
        """Whether its variants have passed their first checks, but for any that failed."""
        passed = [not each.unchecked for each in self.variants.values() if not each.fault]
        return bool(passed) and all(passed)

    @property
    def is_following(self) -> bool:
        """Whether its next batch is one that a rival has just timed."""
        return bool(self._offered) and self._following_left > 0

    def next_requests(
        self, deadline: float, seconds_left: float
    ) -> Sequence[CheckRequest | TimingRequest]:
        """What one worker should do next, in order. There is nothing while a reply is awaited."""
        if not self._curve.count:
            self._fit_curve()
        is_owed = self._is_owed()
        is_over = self.finished or (seconds_left <= 0 and not is_owed)
        # The largest shape is checked halfway, and again at the end if a larger one has come.
        for variant in self.variants.values():
            if is_over or (not variant.checked_work and self.spent > self.share / 2):
                share = self.share / len(self.variants)
                if check := variant.largest_check(share, self._workers, _SIZE_PART * share):
                    return [check]
        if is_over or (self._open and (self._squares or not self._curve.count)):
            return []
        if is_owed:
            overtime = max(-seconds_left, 0) + _OVERTIME if self.target.choices else math.inf
            sizes = self._next_square(math.inf) or self._new_sizes(0.0, math.inf)
            return self._begin(sizes, deadline + overtime)
        while self.is_following:
            if sizes := self._followed(self._offered.popleft(), seconds_left):
                self._following_left -= sum(cost_of(size.cells) for size in sizes)
                return self._begin(sizes, deadline)
        longest = _BATCH_SECONDS * max(self._workers / _WORKERS_AT_BATCH_SECONDS, 1)
        allowance = min(longest, self.share / _BATCHES_AT_LEAST)
        sizes = (
            self._next_square(seconds_left)
            or self._far_size(seconds_left)
            or self._new_sizes(allowance, seconds_left)
            or self._repeats(allowance, seconds_left)
        )
        for rival in self.rivals if sizes else ():
            rival.offer([cell.shape for size in sizes for cell in size.cells])
            self._following_left += _MOST_FOLLOWING * sum(cost_of(size.cells) for size in sizes)
        return self._begin(sizes, deadline)

    def offer(self, shapes: list[Shape]) -> None:
        """Note a batch that a rival has chosen."""
        self._offered.append(shapes)
        if len(self._offered) > _REMEMBERED_BATCHES * self._workers * len(self.rivals):
            self._offered.popleft()

    def record(self, request: TimingRequest, reply: TimingReply) -> list[int]:
        """Take in a reply, and give the number of each timing's round."""
        variant, begun = self.variants[request.target], self._open.pop(id(request))
        self.spent += sum(each.cost for each in reply.timings)
        self.spent -= cost_of([cell for cell, _ in begun.values()])
        for timing in reply.timings:
            (cell, own), seconds, cost = begun[timing.shape], timing.own_seconds, timing.cost
            if self._squares and self._curve.count and self.target.is_built_in:
                # The largest so far also pays for filling memory, which later samples do not.
                cost = min(cost, self._curve.least_cost + 4 * seconds)
            variant.has_new_shapes |= not cell.times
            cell.add(seconds, cost)
            own.times[cell] = cell.times[-1]
        for shape, error in reply.raised:
            variant.raised.setdefault(shape, f"{variant.target.describe(shape)} raised {error}")
            if variant.cells.pop(shape, None):
                cell, own = begun[shape]
                own.size.cells.remove(cell)
        for _, own in begun.values():
            own.waiting -= 1
            if not own.waiting:
                self._end(own.size, own.times)
        return [begun[timing.shape][1].number for timing in reply.timings]

    def recall(self, index: int, batch: SampleBatch) -> None:
        """Take in samples that an interrupted measurement has paid for."""
        variant = self.variants[index]
        rounds: dict[SizeRecord, dict[Cell, float]] = defaultdict(dict)
        for shape, raw, preempted, number in zip(
            batch.shapes, batch.raw_s, batch.preempted_s, batch.round, strict=True
        ):
            size = self._sizes.get(self._size_key(shape)) or self._add_size(shape)
            if cell := variant.cells.get(shape):
                cell.add(raw - preempted, raw + CHEAP_SECONDS)
                size.rounds, rounds[size][cell] = max(size.rounds, number + 1), cell.times[-1]
                self.spent += cell.cost
                self.share += cell.cost
        for size, times in rounds.items():
            self._end(size, times)
        variant.has_new_shapes = True
        self._fewest_shapes = self._shapes() + FEWEST_SHAPES  # resuming always adds something

    def _begin(self, sizes: Sequence[SizeRecord], deadline: float) -> list[TimingRequest]:
        """The requests for a round of each size, with one for each run of a variant's cells."""
        begun = []
        for size in sizes:
            cells = self._running(size.contenders or size.cells)
            if len(cells) > 1:
                order = self._rng.sample(list(self.variants), len(self.variants))
                self._rng.shuffle(cells)
                cells.sort(key=lambda cell: order.index(cell.target))
            own = Round(size, size.rounds, len(cells))
            begun += [(cell, own) for cell in cells]
            size.rounds += 1
            self.spent += cost_of(cells)
        requests = []
        for index, run in itertools.groupby(begun, lambda each: each[0].target):
            by_shape = {cell.shape: (cell, own) for cell, own in run}
            expected = [cell.seconds for cell, _ in by_shape.values()]
            requests.append(TimingRequest(index, [*by_shape], expected, self._span(), deadline))
            self._open[id(requests[-1])] = by_shape
        return requests

    def _end(self, size: SizeRecord, times: dict[Cell, float]) -> None:
        is_first = not size.contenders
        if is_first and times and all(axis.low == axis.high for axis in self.target.size_axes):
            shapes = np.array([cell.shape for cell in times], float)
            self._apart = growing_dims(shapes, np.array([*times.values()]))
        size.cells = self._running(size.cells)
        size.end_round(times, self._apart)
        if is_first:
            self._plan(size)

    def _plan(self, size: SizeRecord) -> None:
        """Set time aside for the size's rounds, in place of an earlier estimate."""
        later = (_PLANNED_ROUNDS - 1) * cost_of(size.contenders or size.cells)
        self._planned += cost_of(size.cells) + later - size.planned
        size.planned = cost_of(size.cells) + later

    def _running(self, cells: Sequence[Cell]) -> list[Cell]:
        return [cell for cell in cells if self.variants[cell.target].fault is None]

    def _shapes(self) -> int:
        return sum(len(each.cells) for each in self.variants.values())

    def _streams(self) -> list[_Stream]:
        if not any(each.takes_new_shapes for each in self.variants.values()):
            return []
        return [each for each in (self._scattered, self._important) if each.misses < _MOST_MISSES]

    def _is_owed(self) -> bool:
        """Whether it still lacks the few shapes that it gets even after the deadline."""
        is_few = self._shapes() < self._fewest_shapes or len(self._sizes) < _FEWEST_SIZES
        return is_few and self._planned < _PLANNED_ROUNDS * _LEAST_SECONDS and bool(self._streams())

    def _span(self) -> float:
        """A long budget lengthens the samples, so that their number stays manageable.

        A program times itself, and repeats its kernel if that needs it.
        """
        is_program = isinstance(self.target.function, ReportedSeconds)
        return 0.0 if is_program else 0.5 * self.share / self._samples

    def _fit_curve(self) -> None:
        self._curve = CostCurve(self._sizes.values(), linear=self.target.kernel.flops is not None)

    def _cost(self, shape: Shape) -> float:
        return self._curve.cost(self.target.work(shape))

    def _limit(self, seconds_left: float, *, is_wanted: bool = False) -> float:
        """The most that the first round of a new size may cost."""
        part = _WANTED_SIZE_PART if is_wanted or self.target.choices else _SIZE_PART
        return max(min(part * self.share, seconds_left), 3 * self._curve.least_cost)

    def _size_key(self, shape: Shape) -> Shape:
        return tuple([size for at, size in enumerate(shape) if at not in self._chosen])

    def _is_new(self, shape: Shape) -> bool:
        key = self._size_key(shape)
        return key not in self._sizes and key not in self._avoided

    def _with(self, point: Point, values: Shape) -> Point:
        chosen = dict(zip(self._chosen, values, strict=True))
        return [chosen.get(at, size) for at, size in enumerate(point)]

    def _valid_shape(self, point: Point, is_affordable: Callable[[Shape], bool]) -> Shape | None:
        """Near the point, for the greatest values, which suit the fewest sizes, or the least."""
        for values in dict.fromkeys((max(self._values), min(self._values))):
            if shape := affordable_shape(self.target, self._with(point, values), is_affordable):
                return shape
        return None

    def _add_size(self, shape: Shape) -> SizeRecord:
        """Add the size of this shape, with a cell for every valid combination of choices."""
        shapes = [tuple(map(int, self._with(shape, values))) for values in self._values]
        taking = [each for each in self.variants.values() if each.takes_new_shapes]
        valid = [(each, s) for each in taking for s in shapes if each.target.accepts(s)]
        work = self.target.work(shape)
        size = SizeRecord(work, [], self.target.is_far_out(shape))
        seconds = cost = CHEAP_SECONDS
        if self._curve.count:
            seconds, cost = self._curve.seconds(work), self._curve.cost(work)
        for variant, own in valid:
            own_cost = max(cost / len(valid), self._span())
            variant.cells[own] = Cell(variant.index, own, seconds / len(valid), own_cost)
            size.cells.append(variant.cells[own])
        self._sizes[self._size_key(shape)] = size
        self._plan(size)
        return size

    def _next_square(self, seconds_left: float) -> list[SizeRecord]:
        """The next of the growing squares, or one near it. They end at the first too costly."""
        while self._squares:
            self._fit_curve()
            for shape in filter(None, (self._valid_shape(each, bool) for each in self._squares[0])):
                if (size := self._sizes.get(self._size_key(shape))) and size.cells:
                    break
                if not self._is_new(shape):
                    continue
                if self._curve.count and self._cost(shape) > self._limit(seconds_left):
                    self._squares.clear()
                    return []
                size = self._add_size(shape)
                self._important.spent += cost_of(size.cells)
                return [size]
            del self._squares[0]
        return []

    def _new_sizes(self, allowance: float, seconds_left: float) -> list[SizeRecord]:
        if len(self._sizes) >= 1.5 * self._curve.count or self.target.choices:
            self._fit_curve()
        sizes: list[SizeRecord] = []
        while streams := self._streams():
            is_full = self._shapes() >= self._most_shapes and len(self._sizes) >= _ENOUGH_SIZES
            has_time = allowance > 0 and self._planned < self.share and not is_full
            if not ((is_owed := self._is_owed()) or has_time) or (sizes and not self._curve.count):
                break
            # Until there are enough shapes for a fit, cheap ones are worth more than large ones.
            stream = min(streams, key=lambda each: each.spent / each.part)
            stream = streams[0] if is_owed and stream.spent else stream
            if size := self._draw(stream, seconds_left):
                sizes.append(size)
                allowance -= cost_of(size.cells)
                stream.spent += cost_of(size.cells)
        self._rng.shuffle(sizes)
        return sizes

    def _draw(self, stream: _Stream, seconds_left: float) -> SizeRecord | None:
        """Add the size at the stream's next point, if it is new, affordable and kept."""
        is_wanted = bool(self.target.focus) and not stream.is_thinned
        if not is_wanted:  # time must remain for other sizes, which are mostly cheaper
            seconds_left = min(seconds_left, _ROOM_PART * (self.share - self._planned))
        limit = self._limit(seconds_left, is_wanted=is_wanted)
        shape = self._valid_shape(next(stream.points), lambda each: self._cost(each) <= limit)
        if shape is None or not self._is_new(shape):
            stream.misses += 1
            return None
        if stream.is_thinned and stream.spent and self._rng.random() > self._chance(shape):
            return None
        stream.misses = 0
        return self._add_size(shape)

    def _chance(self, shape: Shape) -> float:
        """To keep a scattered shape. It falls once that costs more than a cheap one."""
        seconds, work = self._curve.seconds, self.target.work(shape)
        if self._on_gpu and seconds(work) < 1.5 * seconds.least:
            return _LAUNCH_FLOOR_CHANCE
        cheap = max(CHEAP_SECONDS, self._span() * len(self._values), 2 * self._curve.least_cost)
        return math.pow(cheap / self._curve.cost(work), _THINNING)

    def _far_size(self, seconds_left: float) -> list[SizeRecord]:
        """The next shape far out. There is none unless the time suffices for the whole range."""
        if not self._far_points:
            return []
        self._fit_curve()
        if self._cost(tuple(axis.high for axis in self.target.axes)) > _SIZE_PART * self.share:
            self._far_points.clear()
        spent = sum(cost_of(size.cells) for size in self._sizes.values() if size.is_far_out)
        left = min(self.share * _FAR_PART - spent, seconds_left / _LEAST_ROUNDS)

        def is_affordable(shape: Shape) -> bool:
            """Those that are still to come keep a third of what is left."""
            return self._cost(shape) <= left * (2 / 3 if self._far_points else 1)

        while self._far_points:
            shape = far_shape(self.target, self._far_points.pop(0), is_affordable)
            if shape and self._is_new(shape):
                return [self._add_size(shape)]
        return []

    def _repeats(self, allowance: float, seconds_left: float) -> list[SizeRecord]:
        """The next sizes of the current pass that fit in the time that is left."""
        if not self._pass:
            self._pass = self._next_pass(seconds_left)
            self._rng.shuffle(self._pass)
        sizes: list[SizeRecord] = []
        while self._pass and (allowance > 0 or not sizes):
            size = self._pass.pop()
            if size.contenders and (cost := cost_of(size.contenders)) <= seconds_left:
                allowance -= cost
                sizes.append(size)
        return sizes

    def _next_pass(self, seconds_left: float) -> list[SizeRecord]:
        """The sizes that lack their least rounds, or else those that are known least well."""
        shares = dict(self.target.focus)
        fitting = {
            key: size
            for key, size in self._sizes.items()
            if self._running(size.contenders) and cost_of(size.contenders) <= seconds_left
        }
        fewest = min((size.rounds for size in fitting.values()), default=0)
        if fewest < _LEAST_ROUNDS:
            return [size for size in fitting.values() if size.rounds == fewest]

        def turn(key: Shape, size: SizeRecord) -> float:
            weight = 1 + (_FOCUS_REPEATS - 1) * math.sqrt(shares.get(key, 0))
            return size.rounds / (weight * (1 if size.is_clear else _DOUBT_REPEATS))

        turns = {size: turn(key, size) for key, size in fitting.items() if not size.is_far_out}
        least = min(turns.values(), default=0)
        return [size for size, each in turns.items() if each < least + 0.5]

    def _followed(self, shapes: Sequence[Shape], seconds_left: float) -> list[SizeRecord]:
        """The cheapest of a rival's shapes, in its order. They join this sampler's sizes."""
        total, taken = 0.0, {}
        for shape in sorted(shapes, key=self.target.work):
            size = self._sizes.get(shape)
            cost = cost_of(size.cells) if size else self._cost(shape)
            if total > _FOLLOWED_SECONDS or cost > seconds_left:
                break
            has_room = self._planned + _PLANNED_ROUNDS * cost <= _FOLLOWED_SHARE * self.share
            if has_room and self._is_new(shape) and cost <= _SIZE_PART * self.share:
                size = self._add_size(shape)
            if size and size.cells:
                total, taken[shape] = total + cost, size
        return [taken[shape] for shape in shapes if shape in taken]
