"""Boosted trees that correct the polynomial of a large table.

Operands outgrow one cache after another and libraries choose kernels by shape, which bends the
time in ways that no short polynomial follows.

The trees are oblivious: all nodes of a level make the same test. A tree is then a few tests and a
table, which is compact to store and needs no branch to evaluate. Each tree is one step of
iteratively reweighted least squares towards the median, so outliers have little pull.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from perfcal.fit import linear
from perfcal.fit.points import Points
from perfcal_runtime.models.formula import Floats, feature_values
from perfcal_runtime.models.schema import Boosting, Factor, Feature, Term, Tree

_RATE = 0.25  # the part of its least-squares step that a tree takes
_SHRINKAGE = 1.0  # a leaf counts this many further shapes that need no correction
_MOST_DEPTH = 6  # a further level would double the size of a model
_SHAPES_PER_LEAF = 8  # on average; sets the depth for a small table
# A tree's tests are chosen from a sample of shapes and features, which is quicker and makes the
# trees differ. All shapes set its leaves.
_TRIED_SHAPES, _TRIED_FEATURES = 4000, 10
_BINS = 64  # of a feature's values
_UNIT = 1e-4  # leaves are stored as whole multiples of this, which is below any clock's noise
_BLOCK_REMAINDERS = (2, 4, 8, 12, 16, 24, 32, 64)  # the register blocks of BLAS kernels
_TILE_REMAINDERS = (128, 256)  # the sides of the tiles below
_TILES = ((128, 128), (256, 128), (128, 256), (64, 64))  # of the output, in GPU libraries
_MULTIPROCESSORS = range(28, 321, 2)  # from a small GPU's to the largest's
# Keeps a ratio such as 3/2 off a threshold, where the order of rounding would decide the test.
_OFF_THRESHOLD = 0.999999999


def _size(dim: str, power: int = 1) -> Factor:
    return Factor(dims=(dim,), power=power)


def _padded(dim: str, block: int) -> Factor:
    return Factor(dims=(dim,), op="pad", block=block)


def _features(points: Points, blocks: Sequence[int]) -> Iterator[Feature]:
    """Sizes, their products and ratios, and how each size divides into blocks."""
    varied = [dim for dim, sizes in points.shapes.items() if np.ptp(sizes) > 0]
    divisors = [dim for dim in varied if points.shapes[dim].min() >= 1]
    for dim in varied:
        yield Feature(factors=(_size(dim),))
        for block in blocks:
            if block < points.shapes[dim].max():
                yield Feature(factors=(Factor(dims=(dim,), op="edge", block=block),))
    for first, second in itertools.combinations(varied, 2):
        yield Feature(factors=(_size(first), _size(second)))
        if second in divisors:
            yield Feature(coefficient=_OFF_THRESHOLD, factors=(_size(first), _size(second, -1)))
    if len(varied) > 1:
        yield Feature(factors=(Factor(dims=tuple(varied)),))
    if 2 < len(varied) <= 4:
        yield Feature(factors=tuple(map(_size, varied)))


def _tile_features(points: Points, residuals: Floats) -> Iterator[Feature]:
    """The padding and counts of output tiles, and how well they fill a GPU's multiprocessors.

    Tables do not state the number of those, so it is the one that best explains the residuals.
    """
    for dim, sizes in points.shapes.items():
        if sizes.min() >= 1:
            yield Feature(coefficient=_OFF_THRESHOLD, factors=(_padded(dim, 128), _size(dim, -1)))
    if not {"m", "n"} <= set(points.dims):
        return
    batch = tuple(_size(dim) for dim in points.dims if dim == "batch")
    counts = [
        Feature(coefficient=1 / (m * n), factors=(_padded("m", m), _padded("n", n), *batch))
        for m, n in _TILES
    ]
    yield from counts
    rows = points.sample(_TRIED_SHAPES)
    tiles = feature_values(counts, points[rows].shapes).T
    slower = np.clip(residuals[rows] - np.median(residuals[rows]), -0.3, 0.3)

    def evidence(width: int) -> float:
        # Beside the idle part of an average last wave, which any width would explain.
        idle = np.where(tiles > width, (-tiles % width - width / 2) / (tiles + width), 0)
        return float((idle @ slower / (np.linalg.norm(idle, axis=1) + 1e-9)).max())

    widths: list[int] = []
    for width in sorted(_MULTIPROCESSORS, key=evidence, reverse=True):
        if all(abs(width / other - 1) > 0.15 for other in widths):
            widths.append(width)
    for width in widths[:3]:
        for count in counts[:2]:
            yield Feature(coefficient=count.coefficient, factors=count.factors, wave=width)


def _thresholds(values: Floats, bins: int) -> Floats:
    """Short numbers between the values, which part them into at most `bins` groups."""
    ordered = np.sort(values)
    distinct = np.unique(ordered)
    below = np.arange(len(distinct) - 1)
    if len(distinct) > bins:
        even = ordered[np.arange(1, bins - 3) * len(ordered) // (bins - 3)]
        # The few largest shapes take most of a program's time, so they are parted more finely.
        largest = ordered[len(ordered) - 1 - len(ordered) // (bins * np.array([2, 4, 8]))]
        below = np.intersect1d(np.searchsorted(distinct, [*even, *largest]), below)
    middles = (distinct[below] + distinct[below + 1]) / 2
    return np.unique([float(f"{middle:.5g}") for middle in middles])


class _Grown(NamedTuple):
    tests: list[tuple[int, int]]  # a feature, and the last of its bins that fails the test
    leaves: Floats


class Booster:
    """Grows the trees that correct `terms` at `points`."""

    def __init__(self, points: Points, terms: Sequence[Term], *, compact: bool) -> None:
        """compact: try half as many tests, and leave out the features for a GPU's tiles."""
        self._residuals = linear.log_residuals(terms, points.shapes, points.seconds)
        self._bin_count = _BINS // 2 if compact else _BINS
        self._tried_shapes = _TRIED_SHAPES // 2 if compact else _TRIED_SHAPES
        offered = list(_features(points, _BLOCK_REMAINDERS + (() if compact else _TILE_REMAINDERS)))
        if not compact:
            offered += _tile_features(points, self._residuals)
        self._features, self._thresholds, bins = [], [], []
        for feature, values in zip(offered, feature_values(offered, points.shapes).T, strict=True):
            if len(thresholds := _thresholds(values, self._bin_count)):
                self._features.append(feature)
                self._thresholds.append(thresholds)
                bins.append(np.searchsorted(thresholds, values))
        self._bins = np.array(bins, dtype=np.int16)  # a row for each feature
        self._weights = points.weights / points.weights.mean()
        self._depth = int(np.clip(np.log2(len(points) / _SHAPES_PER_LEAF), 2, _MOST_DEPTH))
        self._random = np.random.default_rng(0)
        self._trees: list[_Grown] = []

    def grow(self, count: int) -> None:
        """Add trees until there are `count`."""
        while self._features and len(self._trees) < count:
            weights = self._robust_weights()
            tests = self._tests(weights)
            leaf_of = np.zeros(len(weights), dtype=np.uint8)
            for feature, at in tests:
                leaf_of = 2 * leaf_of + (self._bins[feature] > at)
            self._trees.append(_Grown(tests, self._step(leaf_of, weights)))

    def boosting(self) -> Boosting | None:
        """The trees so far, or None where the shapes give them nothing to test."""
        used = sorted({feature for tree in self._trees for feature, _ in tree.tests})
        trees = tuple(
            Tree(
                features=tuple(used.index(feature) for feature, _ in tree.tests),
                thresholds=tuple(float(self._thresholds[f][at]) for f, at in tree.tests),
                leaves=tuple(np.rint(tree.leaves / _UNIT).astype(int).tolist()),
            )
            for tree in self._trees
        )
        features = tuple(self._features[i] for i in used)
        return Boosting(features=features, trees=trees, unit=_UNIT) if trees else None

    def _robust_weights(self) -> Floats:
        """Weights that make the loss quadratic for small residuals and linear for large ones."""
        scale = linear.deviation(self._residuals[:: 1 + len(self._residuals) // 1000]) + _UNIT
        return np.asarray(self._weights / np.sqrt(1 + (self._residuals / scale) ** 2))

    def _step(self, leaf_of: np.typing.NDArray[np.uint8], weights: Floats) -> Floats:
        """A value for each leaf, which is taken out of the residuals."""
        sums = np.bincount(leaf_of, weights * self._residuals, 1 << self._depth)
        totals = np.bincount(leaf_of, weights, 1 << self._depth)
        leaves: Floats = _RATE * sums / (totals + _SHRINKAGE)
        self._residuals -= leaves[leaf_of]
        return leaves

    def _tests(self, weights: Floats) -> list[tuple[int, int]]:
        """For each level, the test that most lowers the loss over all of its nodes."""
        rows = self._random.choice(
            len(weights), min(len(weights), self._tried_shapes), replace=False
        )
        bins = self._bins[:, rows]
        tried = min(len(bins), _TRIED_FEATURES)
        pulls = np.tile((weights * self._residuals)[rows], tried)
        masses = np.tile(weights[rows], tried)
        slots = np.arange(tried)[:, None]
        node = np.zeros(len(rows), dtype=np.intp)
        tests = []
        for level in range(self._depth):
            features = self._random.permutation(len(bins))[:tried]
            layout = (self._bin_count, tried, 1 << level)
            cells = ((bins[features] * tried + slots << level) + node).ravel()
            size = layout[0] * tried << level
            pull = np.bincount(cells, pulls, size).reshape(layout).cumsum(axis=0)
            mass = np.bincount(cells, masses, size).reshape(layout).cumsum(axis=0)
            below = pull**2 / (mass + _SHRINKAGE)
            above = (pull[-1] - pull) ** 2 / (mass[-1] - mass + _SHRINKAGE)
            at, slot = divmod(int((below + above).sum(axis=2).argmax()), tried)
            feature = int(features[slot])
            at = min(at, len(self._thresholds[feature]) - 1)
            tests.append((feature, at))
            node = 2 * node + (bins[feature] > at)
        return tests
