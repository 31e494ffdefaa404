"""The design of a calibration: the shapes that are offered for timing."""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from perfcal.measure.operands import operand_bytes, operand_specs
from perfcal.measure.records import Axis, Target
from perfcal_runtime.codelets import Shape

Point = Sequence[float]

#: The share of scattered shapes whose sizes start at the least, and not at `_USUAL_LEAST`.
_TINY_SHARE, _USUAL_LEAST = 0.25, 7
#: The share of them that are rounded to multiples of 8 or `_GRAIN`, as programs' sizes often are.
_ROUND_SHARE = 0.1
_GRAIN = 32
#: Tiled runs meet square tiles of round sizes, their cut-off edges, and little else.
_TILE_KINDS = ("tile", "edge", "square", "tile", "edge")
#: These do not follow the tile size. Any value serves, since `adjust` makes it a typical one.
_INNER_DIMS = ("l", "ib")
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fill the unit interval evenly at every length
#: The long and the short sides of the shapes far out, as multiples of the largest size.
_FAR_SQUARE, _FAR_PANEL, _FAR_UPDATE = (2, 1), (16, 1 / 8), (2, 1 / 16)
#: One that must be scaled down to less than this multiple tells nothing new.
_LEAST_FAR = 1.25
#: More combinations of choices are thinned at random, since no budget would reach a second size.
MOST_COMBINATIONS = 400
_FIRST_SQUARE, _NEAR_SQUARE = 16, 8
_DRAWN_AT_ONCE = 256
_SMALL_SIZE = 48
#: The most elements in the operands of a thin shape that is checked.
_THIN_ELEMENTS = 2**20


def nearest_valid(target: Target, point: Point) -> Shape | None:
    """A shape within the axes that the kernel accepts, or None if none is close."""
    kernel = target.kernel
    for candidate in _roundings(point):
        sizes = [axis.nearest(size) for size, axis in zip(candidate, target.axes, strict=True)]
        dims = target.named(tuple(sizes))
        if kernel.adjust is not None and not target.focus:
            dims = _adjusted(target, dims)
        shape = tuple([int(dims[name]) for name in kernel.dims])
        if target.accepts(shape):
            return shape
    return None


def _adjusted(target: Target, dims: dict[str, int]) -> dict[str, int]:
    """The dimensions of a typical call. Those whose values the user has listed stay."""
    assert target.kernel.adjust is not None
    typical = dict(target.kernel.adjust(**dims, **target.flags))
    listed = {dim: dims[dim] for dim, axis in zip(dims, target.axes, strict=True) if axis.values}
    return typical | listed


def _roundings(point: Point) -> Iterator[Point]:
    """A kernel that refuses a shape most likely wants multiples of something, or powers of two."""
    yield point
    for step in (2, 4, 8, 16, 32, 64):
        yield [_multiple(size, step) for size in point]
    yield [2 ** round(math.log2(max(size, 1))) for size in point]


def square(target: Target, size: float) -> Shape | None:
    """The valid shape nearest to one with all sizes equal."""
    return nearest_valid(target, [size] * len(target.axes))


def small_shape(target: Target, size: int = _SMALL_SIZE) -> Shape | None:
    """A cheap valid shape whose dimensions differ where they may, so that mix-ups show."""
    uneven = [max(size - 5 * index, 1) for index in range(len(target.axes))]
    others = (nearest_valid(target, point) for point in itertools.islice(_trials(target), 500))
    return nearest_valid(target, uneven) or square(target, size) or next(filter(None, others), None)


def from_size_one(target: Target) -> Target:
    """The target with all the sizes below its own. A built-in kernel can be checked at those."""
    axes = tuple(Axis(min(axis.low, 1), axis.high) for axis in target.axes)
    return dataclasses.replace(target, axes=axes, focus=())


def shapes_up_to(target: Target, largest: Shape) -> list[Shape]:
    """Shapes at which to check a built-in kernel, whose costs rise gradually.

    Thin ones come first, which have one of the sizes of `largest` but small operands. Then it is
    scaled down, and grows by a factor of 1.41 at a time.
    """
    target = from_size_one(target)
    short = [min(size, _SMALL_SIZE) for size in largest]
    thin = ([*short[:i], size, *short[i + 1 :]] for i, size in enumerate(largest))
    steps = range(max(int(2 * math.log2(max(*largest, 1) / _SMALL_SIZE)), 0), 0, -1)
    scaled = ([size * 2 ** (-step / 2) for size in largest] for step in steps)
    shapes = [
        *(s for s in _valid(target, thin) if _elements(target, s) <= _THIN_ELEMENTS),
        *_valid(target, scaled),
        largest,
    ]
    return list(dict.fromkeys(shapes))


def _valid(target: Target, points: Iterable[Point]) -> Iterator[Shape]:
    return filter(None, (nearest_valid(target, point) for point in points))


def _elements(target: Target, shape: Shape) -> int:
    return sum(math.prod(spec.shape) for spec in operand_specs(target, shape))


def _trials(target: Target) -> Iterator[Point]:
    rng = np.random.default_rng(0)
    for reach in itertools.count(_GRAIN):
        yield rng.uniform(1, reach, len(target.axes)).tolist()


def _multiple(size: float, step: int) -> int:
    return max(round(size / step), 1) * step


def affordable_shape(
    target: Target, point: Point, is_affordable: Callable[[Shape], bool]
) -> Shape | None:
    """The valid shape nearest to the point, scaled down until it is affordable."""
    shape = nearest_valid(target, point)
    is_round = all(size % _GRAIN == 0 for size in point)
    while shape is not None and not is_affordable(shape):
        if max(point) < 1:
            return None
        point = [0.87 * size for size in point]
        step = _GRAIN if is_round and min(point) >= _GRAIN else 1
        shape = nearest_valid(target, [_multiple(size, step) for size in point])
    return shape


def far_points(target: Target) -> Iterator[Point]:
    """A large square, a panel along each dimension and an update of low rank, beyond the axes."""
    dims, largest = target.kernel.dims, target.largest
    outer = [dim for dim in dims if dim not in _INNER_DIMS]

    def point(longer: Sequence[str], long: float, short: float) -> Point:
        return [largest * (long if dim in longer else short) for dim in dims]

    yield point(outer, *_FAR_SQUARE)
    if len(outer) > 1:
        yield from (point([dim], *_FAR_PANEL) for dim in outer)
    if len(outer) > 2:
        yield point(outer[:2], *_FAR_UPDATE)


def far_shape(target: Target, point: Point, is_affordable: Callable[[Shape], bool]) -> Shape | None:
    """The point scaled down to what time and memory allow, if it still lies far out."""

    def fits(shape: Shape) -> bool:
        return operand_bytes(target, shape) <= target.far_bytes and is_affordable(shape)

    axes = tuple(Axis(axis.low, math.ceil(max(point))) for axis in target.axes)
    shape = affordable_shape(dataclasses.replace(target, axes=axes), point, fits)
    return shape if shape and max(shape) >= _LEAST_FAR * target.largest else None


def growing_squares(target: Target, rng: random.Random) -> list[list[Point]]:
    """Squares that double until they reach the end of the range.

    Each is followed by points near it, for a kernel that refuses it or a validation that avoids it.
    """
    steps = max(math.ceil(math.log2(max(target.largest, 1) / _FIRST_SQUARE)), 0)
    squares = [[_FIRST_SQUARE << step] * len(target.axes) for step in range(steps + 1)]
    return [
        [square, *([x * rng.uniform(0.7, 1.3) for x in square] for _ in range(_NEAR_SQUARE))]
        for square in squares
    ]


def combinations(listed: Sequence[Sequence[int]], rng: random.Random) -> list[Shape]:
    """Of one value from each list: all, or else some in which each comes about equally often."""
    if math.prod(map(len, listed)) <= MOST_COMBINATIONS:
        return list(itertools.product(*listed))
    count = max(MOST_COMBINATIONS, *map(len, listed))
    columns = [rng.sample([each[i % len(each)] for i in range(count)], count) for each in listed]
    return sorted(set(zip(*columns, strict=True)))


def _powers_of_two(target: Target) -> list[Point]:
    """Squares of each power of two in the range, rising. Users run them, and caches punish them."""
    axes = target.size_axes
    return [
        [2**power] * len(target.axes)
        for power in range(target.largest.bit_length())
        if any(axis.low <= 2**power <= axis.high for axis in axes)
    ]


def _neighbours(powers: Sequence[Point]) -> Iterator[Point]:
    """A point beside each, the largest first, and then those on the other sides."""
    for side, (index, power) in itertools.product((1, -1), enumerate(reversed(powers))):
        yield [size + side * (-1) ** index for size in power]


class Design:
    """Two endless, repeatable streams of points for one target.

    `scattered` covers the whole range on a log scale, so most of its shapes are cheap or skinny.
    `important` holds the shapes in which programs spend their time: those of an application, or
    else large tiles, which also decide the leading coefficient.
    """

    def __init__(self, target: Target, seed: int) -> None:
        self._target = target
        self._rng = np.random.default_rng([seed, zlib.crc32(str(target.key).encode())])
        self.scattered = self._scattered()
        self.important = self._near_focus() if target.focus else self._tiles()

    def _scattered(self) -> Iterator[Point]:
        rng, axes = self._rng, self._target.axes
        yield [axis.low for axis in axes]
        low = np.array([max(axis.low - 0.5, 0.5) for axis in axes])
        high = np.array([axis.high + 0.5 for axis in axes])
        usual = np.where(high > 8 * _USUAL_LEAST, np.maximum(low, _USUAL_LEAST), low)
        while True:
            least = np.where(rng.random((_DRAWN_AT_ONCE, 1)) < _TINY_SHARE, low, usual)
            points = least * (high / least) ** rng.random((_DRAWN_AT_ONCE, len(axes)))
            steps = np.where(points > 2 * _GRAIN, _GRAIN, 8)
            rounded = np.maximum(np.rint(points / steps), 1) * steps
            points = np.where(rng.random((_DRAWN_AT_ONCE, 1)) < _ROUND_SHARE, rounded, points)
            yield from points.tolist()

    def _tiles(self) -> Iterator[Point]:
        largest = self._target.largest
        yield [largest] * len(self._target.axes)
        # A BLAS packs its operands, and has thousands of shapes.
        if self._target.choices or not self._target.is_built_in:
            powers = _powers_of_two(self._target)
            yield from reversed(powers)
            yield from _neighbours(powers)
        start = self._rng.random()
        for index, kind in enumerate(itertools.cycle(_TILE_KINDS)):
            yield self._tile(kind, largest * 8 ** -((start + index * _GOLDEN) % 1))

    def _tile(self, kind: str, size: float) -> Point:
        rng, kernel = self._rng, self._target.kernel
        inner = [i for i, dim in enumerate(kernel.dims) if kernel.adjust and dim in _INNER_DIMS]
        outer = [i for i in range(len(kernel.dims)) if i not in inner]
        point: list[float] = [_multiple(size, _GRAIN if size > _GRAIN else 4)] * len(kernel.dims)
        if kind == "square":
            point = [size * math.exp(x) for x in rng.normal(0, 0.15, len(point))]
        elif kind == "edge":
            rest = _multiple(size * rng.uniform(0.05, 1), 8)
            for position in rng.choice(outer, size=2):
                point[position] = rest
        for position in inner:
            point[position] = size * rng.uniform(0.2, 1)
        return point

    def _near_focus(self) -> Iterator[Point]:
        """The application's own shapes: the costliest first, and then all in a weighted order."""
        shapes = [shape for shape, _ in self._target.focus]
        # The root keeps one dominant shape from hiding the many cheap ones behind it.
        weights = np.sqrt([share for _, share in self._target.focus]) + 1e-12
        yield shapes[int(weights.argmax())]
        for row in np.argsort(self._rng.exponential(size=len(shapes)) / weights):
            yield shapes[row]
        while True:  # their neighbours, so that the model also holds for another input
            for row in self._rng.choice(len(shapes), _DRAWN_AT_ONCE, p=weights / weights.sum()):
                scale = np.exp(self._rng.normal(0, 0.25, len(shapes[row])))
                yield (shapes[row] * scale).tolist()
