"""Boosted trees on what the polynomial leaves: the logarithm of measured over fitted time.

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
from perfcal.fit.points import Indices, Points
from perfcal_runtime.models.formula import Floats, feature_values, term_values
from perfcal_runtime.models.schema import Boosting, Factor, Feature, Term, Tree


class TreeSettings(NamedTuple):
    most_trees: int
    shapes_per_tree: int
    tried_shapes: int  # choose a tree's tests; all shapes set its leaves
    bins: int  # of a feature's values
    rate: float  # the part of its least-squares step that a tree takes
    shrinkage: float  # a leaf counts this many further shapes that need no correction
    passes: int  # over the finished trees, which refit their leaves
    blocks: tuple[int, ...]  # the remainder of each size by each of these is a feature
    tiles: tuple[tuple[int, int], ...]  # of the output, each computed by one multiprocessor


# A CPU's times are noisy and follow register blocks. A GPU's repeat closely and follow its tiles.
CPU = TreeSettings(
    most_trees=100,
    shapes_per_tree=12,
    tried_shapes=2000,
    bins=32,
    rate=0.14,
    shrinkage=4.0,
    passes=0,
    blocks=(2, 4, 8, 12, 16, 24, 32, 64),
    tiles=(),
)
GPU = TreeSettings(
    most_trees=256,
    shapes_per_tree=3,
    tried_shapes=4000,
    bins=64,
    rate=0.15,
    shrinkage=1.0,
    passes=5,
    blocks=(2, 4, 8, 32, 128, 256),
    tiles=((128, 128), (256, 128), (128, 256), (64, 64)),
)

_LEAST_TREES = 24
_MOST_DEPTH = 6
_SHAPES_PER_LEAF = 8
_TRIED_FEATURES = 10  # at each level
_UNIT = 1e-4
_MULTIPROCESSORS = range(28, 321, 2)
# Keeps a ratio such as 3/2 off a threshold, where the order of rounding would decide the test.
_OFF_THRESHOLD = 0.999999999


def fit_trees(points: Points, terms: Sequence[Term], settings: TreeSettings) -> Boosting | None:
    """A correction to `terms`, or None where the shapes give it nothing to test."""
    fitted = linear.positive(term_values(terms, points.shapes).sum(axis=1), points.seconds)
    residuals = np.log(points.seconds / fitted)
    offered = [*_features(points, settings), *_wave_features(points, residuals, settings)]
    values = feature_values(offered, points.shapes).T
    thresholds = [_thresholds(row, settings.bins) for row in values]
    usable = [index for index, each in enumerate(thresholds) if len(each)]
    if not usable:
        return None
    bins = np.array([np.searchsorted(thresholds[i], values[i]) for i in usable])
    grown = _Booster(bins, residuals, points.weights, settings).grow()
    used = sorted({usable[feature] for tree in grown for feature, _ in tree.tests})
    trees = tuple(
        Tree(
            features=tuple(used.index(usable[feature]) for feature, _ in tree.tests),
            thresholds=tuple(float(thresholds[usable[f]][at]) for f, at in tree.tests),
            leaves=tuple(np.rint(tree.leaves / _UNIT).astype(int).tolist()),
        )
        for tree in grown
    )
    return Boosting(features=tuple(offered[i] for i in used), trees=trees, unit=_UNIT)


def _size(dim: str, power: int = 1) -> Factor:
    return Factor(dims=(dim,), power=power)


def _padded(dim: str, block: int) -> Factor:
    return Factor(dims=(dim,), op="pad", block=block)


def _features(points: Points, settings: TreeSettings) -> Iterator[Feature]:
    """Sizes, their products and ratios, and how each size divides into blocks."""
    varied = [dim for dim, sizes in points.shapes.items() if np.ptp(sizes) > 0]
    divisors = [dim for dim in varied if points.shapes[dim].min() >= 1]
    for dim in varied:
        yield Feature(factors=(_size(dim),))
        for block in settings.blocks:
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
    for dim in divisors if settings.tiles else ():
        yield Feature(coefficient=_OFF_THRESHOLD, factors=(_padded(dim, 128), _size(dim, -1)))


def _wave_features(points: Points, residuals: Floats, settings: TreeSettings) -> Iterator[Feature]:
    """Counts of output tiles, and how well they fill a GPU's multiprocessors.

    Tables do not state the number of those, so it is the one that best explains the residuals.
    """
    if not {"m", "n"} <= set(points.dims) or not settings.tiles:
        return
    batch = tuple(_size(dim) for dim in points.dims if dim == "batch")
    counts = [
        Feature(coefficient=1 / (m * n), factors=(_padded("m", m), _padded("n", n), *batch))
        for m, n in settings.tiles
    ]
    yield from counts
    rows = points.sample(settings.tried_shapes)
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
    leaf_of: np.typing.NDArray[np.uint8]  # each shape
    leaves: Floats


class _Booster:
    """Grows trees one after another. `bins` has a row for each feature."""

    def __init__(self, bins: Indices, residuals: Floats, weights: Floats, settings: TreeSettings):
        self._bins = bins
        self._last_bin = bins.max(axis=1)
        self._residuals = residuals.copy()
        self._weights = weights / weights.mean()
        self._settings = settings
        self._depth = int(np.clip(np.log2(len(residuals) / _SHAPES_PER_LEAF), 2, _MOST_DEPTH))
        self._random = np.random.default_rng(0)

    def grow(self) -> list[_Grown]:
        wanted = len(self._residuals) // self._settings.shapes_per_tree
        trees = []
        for _ in range(min(max(wanted, _LEAST_TREES), self._settings.most_trees)):
            weights = self._robust_weights()
            tests = self._tests(weights)
            leaf_of = np.zeros(len(weights), dtype=np.uint8)
            for feature, at in tests:
                leaf_of = 2 * leaf_of + (self._bins[feature] > at)
            trees.append(_Grown(tests, leaf_of, self._step(leaf_of, weights)))
        for _ in range(self._settings.passes):
            for tree in trees:
                tree.leaves[:] += self._step(tree.leaf_of, self._robust_weights())
        return trees

    def _robust_weights(self) -> Floats:
        """Weights that make the loss quadratic for small residuals and linear for large ones."""
        scale = linear.deviation(self._residuals[:: 1 + len(self._residuals) // 1000]) + _UNIT
        return np.asarray(self._weights / np.sqrt(1 + (self._residuals / scale) ** 2))

    def _step(self, leaf_of: np.typing.NDArray[np.uint8], weights: Floats) -> Floats:
        """A value for each leaf, which is taken out of the residuals."""
        sums = np.bincount(leaf_of, weights * self._residuals, 1 << self._depth)
        totals = np.bincount(leaf_of, weights, 1 << self._depth)
        leaves: Floats = self._settings.rate * sums / (totals + self._settings.shrinkage)
        self._residuals -= leaves[leaf_of]
        return leaves

    def _tests(self, weights: Floats) -> list[tuple[int, int]]:
        """For each level, the test that most lowers the loss over all of its nodes."""
        rows = self._random.permutation(len(weights))[: self._settings.tried_shapes]
        bins = self._bins[:, rows]
        tried = min(len(bins), _TRIED_FEATURES)
        pulls = np.tile((weights * self._residuals)[rows], tried)
        masses = np.tile(weights[rows], tried)
        slots = np.arange(tried)[:, None]
        node = np.zeros(len(rows), dtype=np.intp)
        shrinkage = self._settings.shrinkage
        tests = []
        for level in range(self._depth):
            features = self._random.permutation(len(bins))[:tried]
            layout = (self._settings.bins, tried, 1 << level)
            cells = ((bins[features] * tried + slots << level) + node).ravel()
            size = layout[0] * tried << level
            pull = np.bincount(cells, pulls, size).reshape(layout).cumsum(axis=0)
            mass = np.bincount(cells, masses, size).reshape(layout).cumsum(axis=0)
            below = pull**2 / (mass + shrinkage)
            above = (pull[-1] - pull) ** 2 / (mass[-1] - mass + shrinkage)
            at, slot = divmod(int((below + above).sum(axis=2).argmax()), tried)
            feature = int(features[slot])
            at = min(at, int(self._last_bin[feature]) - 1) if self._last_bin[feature] else 0
            tests.append((feature, at))
            node = 2 * node + (bins[feature] > at)
        return tests
