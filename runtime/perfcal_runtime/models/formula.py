"""The one evaluator of a model entry, for single shapes and for arrays, and its readable form."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from perfcal_runtime.errors import InputError
from perfcal_runtime.models.schema import Boosting, Correction, Entry, Factor, Feature, Range, Term

Floats = NDArray[np.float64]
Monomial = tuple[Factor, ...]

# Each takes a float or an array of them, and the block.
_OPERATIONS: dict[str, Callable[[Any, int], Any]] = {
    "size": lambda x, block: x,
    "pad": lambda x, block: x + -x % block,
    "edge": lambda x, block: x % block,
    "ragged": lambda x, block: 1.0 * (x % block > 0),
    "excess": lambda x, block: (x > block) * (x - block) + 0.0,
    "log": lambda x, block: math.log2(1 + x) if isinstance(x, float) else np.log2(1 + x),
    "upto": lambda x, block: 1.0 * (x <= block),
    "above": lambda x, block: 1.0 * (x > block),
}

#: The operations that take the product of their dimensions, and not the smallest.
SWITCHES = ("upto", "above")

# Shapes times centres evaluated at once, which keeps a long array's work in the cache.
_CHUNK = 1 << 14

# A fitted correction stays far below this. A damaged one must not overflow.
_MAX_EXPONENT = 50.0


def extents(entry: Entry) -> tuple[str, ...]:
    """The dimensions that leave a call with nothing to do when they are zero."""
    ordinary = {dim for dim, (low, _) in entry.range.items() if low == 0}
    if entry.kernel.endswith(("tpqrt", "tpmqrt")):
        ordinary.add("l")  # the height of the trapezoid: zero makes the block a rectangle
    return tuple(dim for dim in entry.dims if dim not in ordinary)


def call_seconds(entry: Entry) -> float:
    """The time of a call with nothing to do."""
    return max(entry.floor, sum(term.coefficient for term in entry.terms if not term.factors))


def monomial_values(monomials: Sequence[Monomial], shapes: Mapping[str, ArrayLike]) -> Floats:
    """A row for each shape and a column for each product of factors."""
    sizes = {dim: np.asarray(column, dtype=float) for dim, column in shapes.items()}
    known: dict[Factor, Floats] = {}
    rows = max((column.size for column in sizes.values()), default=1)
    values = np.ones((rows, len(monomials)), order="F")
    for column, factors in zip(values.T, monomials, strict=True):
        for factor in factors:
            if factor not in known:
                combine = np.multiply if factor.op in SWITCHES else np.minimum
                x = reduce(combine, [sizes[dim] for dim in factor.dims])
                known[factor] = _OPERATIONS[factor.op](x, factor.block) ** factor.power
            column *= known[factor]
    return values


def term_values(terms: Sequence[Term | Feature], shapes: Mapping[str, ArrayLike]) -> Floats:
    """A row for each shape and a column for each term."""
    values = monomial_values([term.factors for term in terms], shapes)
    values *= np.array([term.coefficient for term in terms])
    return values


def wave_fill(tiles: Any, wave: int) -> Any:
    """The part of a GPU's multiprocessors that is busy, if it computes `wave` tiles at a time."""
    return tiles / (tiles + -tiles % wave + (tiles == 0))


def feature_values(features: Sequence[Feature], shapes: Mapping[str, ArrayLike]) -> Floats:
    """A row for each shape and a column for each feature."""
    values = term_values(features, shapes)
    for column, feature in zip(values.T, features, strict=True):
        if feature.wave:
            column[:] = wave_fill(column, feature.wave)
    return values


def closeness(bounds: Range, shapes: Mapping[str, Floats]) -> Floats:
    """1 for shapes inside the bounds, and half as much for each doubling beyond them."""
    result = np.ones(max((column.size for column in shapes.values()), default=1))
    for dim, (low, high) in bounds.items():
        size = 1 + shapes[dim]
        result = np.minimum(result, np.minimum(size / (1 + low), (1 + high) / size))
    return result


def similarity(distance: Floats) -> Floats:
    """The Matern 3/2 function, by which a correction's centres weigh on a shape."""
    return (1.0 + distance) * np.exp(-distance)


def _argument(factor: Factor, dims: Sequence[str]) -> Callable[[Sequence[float]], Any]:
    """What picks a factor's x out of a shape."""
    pick = itemgetter(*(dims.index(dim) for dim in factor.dims))
    combine: Callable[[Any], Any] = math.prod if factor.op in SWITCHES else min
    return pick if len(factor.dims) == 1 else lambda shape: combine(pick(shape))


class _ScalarTerms:
    """Terms laid out for one shape at a time, where NumPy's cost for each call would dominate."""

    def __init__(self, terms: Sequence[Term | Feature], dims: Sequence[str]) -> None:
        factors = list(dict.fromkeys(factor for term in terms for factor in term.factors))
        self._factors = [(_OPERATIONS[f.op], _argument(f, dims), f.block, f.power) for f in factors]
        self._terms = [(t.coefficient, [factors.index(f) for f in t.factors]) for t in terms]

    def values(self, shape: Sequence[float]) -> list[float]:
        known = [op(x(shape), block) ** power for op, x, block, power in self._factors]
        values = []
        for value, indices in self._terms:
            for index in indices:
                value *= known[index]
            values.append(value)
        return values


class _Corrections:
    """All of an entry's corrections, ready to give the logarithm of their joint factor.

    |point - centre|^2 is linear in (point, |point|^2, 1), so one product with a matrix gives the
    squared distance to every centre of every correction.
    """

    def __init__(self, corrections: Sequence[Correction], dims: Sequence[str]) -> None:
        self._corrections = corrections
        self.features = [feature for each in corrections for feature in each.features]
        self._bounds = [
            [(dims.index(dim), 1 + low, 1 + high) for dim, (low, high) in each.range.items()]
            for each in corrections
        ]
        centres = [np.array(each.centres, dtype=float) for each in corrections]
        # Measured from the middle of the centres, the squares lose no digits that matter.
        self._origins: list[list[float]] = [each.mean(axis=0).tolist() for each in centres]
        total = sum(map(len, centres))
        self._matrix = np.zeros((len(self.features) + 2 * len(corrections), total))
        self._weights = np.zeros((total, len(corrections)))
        row = column = 0
        for index, (each, origin) in enumerate(zip(centres, self._origins, strict=True)):
            offsets = (each - origin).T
            block = np.vstack([-2 * offsets, np.ones(len(each)), (offsets**2).sum(axis=0)])
            self._matrix[row : row + len(block), column : column + len(each)] = block
            self._weights[column : column + len(each), index] = corrections[index].weights
            row, column = row + len(block), column + len(each)

    def _lifted(self, features: Iterable[Any], one: Any) -> list[Any]:
        """(point, |point|^2, 1) for each correction, from numbers or from arrays of them."""
        values, lifted = iter(features), []
        for origin in self._origins:
            square = 0.0
            for middle in origin:
                offset = next(values) - middle
                lifted.append(offset)
                square += offset * offset
            lifted += square, one
        return lifted

    def _sums(self, lifted: Floats) -> Floats:
        sums: Floats = similarity(np.sqrt(np.abs(lifted.dot(self._matrix)))).dot(self._weights)
        return sums

    def scalar(self, shape: Sequence[float], features: Sequence[float]) -> float:
        sums = self._sums(np.array(self._lifted(features, 1.0))).tolist()
        total = 0.0
        for value, bounds in zip(sums, self._bounds, strict=True):
            fade = 1.0
            for axis, low, high in bounds:
                size = 1 + shape[axis]
                if not low <= size <= high:
                    fade = min(fade, size / low, high / size)
            total += fade * value
        return total

    def array(self, shapes: Mapping[str, Floats]) -> Floats:
        features = term_values(self.features, shapes)
        lifted = np.column_stack(self._lifted(features.T, np.ones(len(features))))
        chunks = np.array_split(lifted, 1 + len(lifted) * len(self._weights) // _CHUNK)
        sums = np.concatenate([self._sums(chunk) for chunk in chunks])
        fades = np.column_stack([closeness(each.range, shapes) for each in self._corrections])
        totals: Floats = (fades * sums).sum(axis=1)
        return totals


class _Trees:
    """Boosted trees, ready to give the logarithm of their factor."""

    def __init__(self, boosting: Boosting, entry: Entry) -> None:
        self._boosting = boosting
        self._range = entry.range
        self._bounds = [entry.range[dim] for dim in entry.dims]
        self._features = _ScalarTerms(boosting.features, entry.dims)
        self._waves = [(at, each.wave) for at, each in enumerate(boosting.features) if each.wave]
        trees = boosting.trees
        # A row for each level and a column for each tree.
        self._tested = np.array([tree.features for tree in trees]).T.copy()
        self._thresholds = np.array([tree.thresholds for tree in trees], dtype=float).T.copy()
        self._digits = 2.0 ** np.arange(len(self._tested))[::-1]
        self._leaves = np.array([tree.leaves for tree in trees]).ravel()
        self._first_leaves = np.arange(len(trees)) * len(trees[0].leaves)

    def scalar(self, shape: Sequence[float]) -> float:
        values = self._features.values(shape)
        for at, wave in self._waves:
            values[at] = wave_fill(values[at], wave)
        answers = np.array(values).take(self._tested) > self._thresholds
        reached = self._digits.dot(answers).astype(np.intp) + self._first_leaves
        fade = 1.0
        for size, (low, high) in zip(shape, self._bounds, strict=True):
            if not low <= size <= high:
                fade = min(fade, (1 + size) / (1 + low), (1 + high) / (1 + size))
        return fade * self._boosting.unit * int(self._leaves.take(reached).sum())

    def array(self, shapes: Mapping[str, Floats]) -> Floats:
        values = feature_values(self._boosting.features, shapes)
        sums = []
        for chunk in np.array_split(values, 1 + len(values) * len(self._first_leaves) // _CHUNK):
            reached = np.zeros((len(chunk), len(self._first_leaves)), dtype=np.int16)
            for tested, thresholds in zip(self._tested, self._thresholds, strict=True):
                reached = 2 * reached + (chunk[:, tested] > thresholds)
            sums.append(self._leaves.take(reached + self._first_leaves).sum(axis=1))
        return np.asarray(
            closeness(self._range, shapes) * self._boosting.unit * np.concatenate(sums)
        )


class Formula:
    """An entry, ready to evaluate. Sizes come in the order of `entry.dims`, and are not checked."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._corrections = _Corrections(entry.corrections, entry.dims)
        self._terms = _ScalarTerms([*entry.terms, *self._corrections.features], entry.dims)
        self._trees = _Trees(entry.boosting, entry) if entry.boosting else None
        self._exact: dict[tuple[float, ...], float] = {e.shape: e.seconds for e in entry.exact}
        self._extents = [entry.dims.index(dim) for dim in extents(entry)]
        self._call = call_seconds(entry)

    def scalar(self, shape: tuple[float, ...]) -> float:
        """Seconds for one shape."""
        if shape in self._exact:
            return self._exact[shape]
        if 0 in shape and not all(shape[axis] for axis in self._extents):
            return self._call
        values, count = self._terms.values(shape), len(self._entry.terms)
        seconds = sum(values[:count])
        if self._entry.corrections:
            exponent = self._corrections.scalar(shape, values[count:])
            seconds *= math.exp(min(exponent, _MAX_EXPONENT))
        if self._trees:
            seconds *= math.exp(min(self._trees.scalar(shape), _MAX_EXPONENT))
        return max(seconds, self._entry.floor)

    def array(self, columns: Sequence[Floats]) -> Floats:
        """Seconds for many shapes, given as a flat array for each dimension."""
        shapes = dict(zip(self._entry.dims, columns, strict=True))
        with np.errstate(divide="ignore", invalid="ignore"):  # 1/0 arises only in empty calls
            seconds: Floats = term_values(self._entry.terms, shapes).sum(axis=1)
            if self._entry.corrections:
                seconds *= np.exp(np.minimum(self._corrections.array(shapes), _MAX_EXPONENT))
            if self._trees:
                seconds *= np.exp(np.minimum(self._trees.array(shapes), _MAX_EXPONENT))
        seconds = np.maximum(seconds, self._entry.floor)
        for axis in self._extents:
            seconds[columns[axis] == 0] = self._call
        if self._exact:
            for row, shape in enumerate(rows_of(columns)):
                seconds[row] = self._exact.get(shape, seconds[row])
        return seconds


def rows_of(columns: Sequence[Floats]) -> Iterable[tuple[float, ...]]:
    """The shapes held in a flat array for each dimension. No dimensions make one shape."""
    return zip(*(column.tolist() for column in columns), strict=True) if columns else [()]


_NAME = r"[A-Za-z_]\w*"
_PIECE = re.compile(
    rf"(?P<sign>[*/])(?:1|(?:(?P<dim>{_NAME})|min\((?P<min>{_NAME}(?:,{_NAME})+)\)"
    rf"|log2?\((?P<log>{_NAME})\))(?:\^(?P<power>[1-8]))?)(?=[*/]|$)"
)


def parse_monomial(text: str) -> Monomial:
    """The factors of a product such as `m*n*n`, `n^3`, `n*log(n)`, `m*min(m,n)` or `m*n/ib`."""
    source = "*" + "".join(text.split()).replace("**", "^")
    pieces = list(_PIECE.finditer(source))
    if "".join(piece[0] for piece in pieces) != source:
        raise InputError(
            f"cannot read the term {text!r}: write a product of dimensions, "
            "such as 'm*n*n', 'n^3', 'n*log(n)', 'm*min(m,n)' or 'm*n/ib'"
        )
    factors = []
    for piece in pieces:
        if names := piece["dim"] or piece["min"] or piece["log"]:
            power = int(piece["power"] or 1) * (-1 if piece["sign"] == "/" else 1)
            dims = tuple(sorted(names.split(",")))
            factors.append(Factor(dims=dims, power=power, op="log" if piece["log"] else "size"))
    return product(factors)


def product(factors: Iterable[Factor]) -> Monomial:
    """The factors with equal ones merged into a power, in the order of their first mention."""
    powers: Counter[Any] = Counter()
    for factor in factors:
        powers[factor.dims, factor.op, factor.block] += factor.power
    return tuple(
        Factor(dims=dims, op=op, block=block, power=power)
        for (dims, op, block), power in powers.items()
        if power
    )


def _describe_factor(factor: Factor) -> str:
    if factor.op in SWITCHES:
        return f"*[{'*'.join(factor.dims)}{'>' if factor.op == 'above' else '<='}{factor.block}]"
    x = factor.dims[0] if len(factor.dims) == 1 else f"min({','.join(factor.dims)})"
    text = {"size": x, "log": f"log2(1+{x})"}.get(factor.op, f"{factor.op}({x},{factor.block})")
    power = "" if abs(factor.power) == 1 else f"^{abs(factor.power)}"
    return f"{'/' if factor.power < 0 else '*'}{text}{power}"


def describe_monomial(factors: Monomial) -> str:
    """Such as `m*n^2` or `m/k`."""
    return ("1" + "".join(map(_describe_factor, factors))).removeprefix("1*")


def describe(entry: Entry) -> str:
    """The formula in seconds, such as `4.1e-11*m*n*k + 9e-10*pad(m,8)*k + 3e-07`."""
    terms = [
        f"{term.coefficient:.3g}" + "".join(map(_describe_factor, term.factors))
        for term in entry.terms
    ]
    text = " + ".join(terms).replace("+ -", "- ") or f"{entry.floor:.3g}"
    corrected = entry.corrections or entry.boosting
    return f"({text}) * correction({','.join(entry.dims)})" if corrected else text
