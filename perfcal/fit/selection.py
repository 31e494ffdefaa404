"""Choosing the terms of a kernel's polynomial.

The candidates are the kernel's leading terms, such as m*n*k, and their divisors. A small table is
also offered block terms, for padded sizes, partial blocks and sizes past a cache.

A set of terms is judged by how well it predicts each shape when that shape is left out of the fit.
With n shapes and a mean squared error of e, its score is n log(e) plus a penalty for each term. So
a term is kept only if it lowers the error by more than chance would. The search adds, drops and
swaps one term at a time, until no such change lowers the score.

Two things are not left to that search. Terms that the shapes cannot tell apart, as squares cannot
m*n, m*k and n*k, share one coefficient. And the kernel's first leading term always stays.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from perfcal.fit import linear
from perfcal.fit.points import Indices, Points
from perfcal_runtime.models.formula import Floats, Monomial, product
from perfcal_runtime.models.schema import BATCH, Factor, Range, Term

# Register blocks of CPU kernels and thread-block tiles of GPU kernels.
_BLOCKS = (2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_PAIRED_BLOCKS = (4, 8, 16, 32, 64, 128)  # fewer, since every pair of them is a candidate
_BLOCK_OPERATIONS: tuple[Literal["pad", "edge", "ragged"], ...] = ("pad", "edge", "ragged")

# A kernel with many dimensions has too many lower-order terms to refine them all.
_MOST_REFINED = 20
_MOST_PLAIN = 160


class Leading(NamedTuple):
    """The terms that a kernel's time is known to have."""

    monomials: tuple[Monomial, ...] = ()
    is_stated: bool = False  # as the time's own. Flops leave open what else the time grows with

    def within(self, dims: Sequence[str]) -> Leading:
        """The terms where all other dimensions are held constant, as a table without ib does."""
        kept = (tuple(f for f in each if {*f.dims} <= {*dims}) for each in self.monomials)
        return self._replace(monomials=tuple(_distinct(kept)))


@dataclass(frozen=True)
class Candidates:
    """Monomials in order of preference: the leading ones, then the plain ones, then the rest."""

    monomials: tuple[Monomial, ...]
    leading: int  # how many at the front are known to belong
    plain: int  # how many at the front use whole sizes only
    is_stated: bool  # whether the plain ones are the divisors of the leading ones


def degree(monomial: Monomial) -> float:
    return sum(0.5 if factor.op == "log" else factor.power for factor in monomial)


@lru_cache(maxsize=32)
def _candidates(
    dims: tuple[str, ...],
    known: Leading,
    octaves: tuple[tuple[int, int], ...],
    refined: bool,
) -> Candidates:
    leading = known.monomials
    lower = list(_divisors(leading) if known.is_stated else _generic(dims))
    if not known.is_stated:
        nonzero = [dim for dim, (low, _) in zip(dims, octaves, strict=True) if low > 1]
        lower += _quotients(dims, nonzero)
    if any(f.dims == ("ib",) for each in leading for f in each):
        # A blocked update sweeps the matrix once for each block.
        lower.append(product((*leading[0], Factor(dims=("ib",), power=-1))))
    plain = _distinct([*leading, *sorted(lower, key=_preference)])[:_MOST_PLAIN]
    if not refined:
        return Candidates(tuple(plain), len(leading), len(plain), known.is_stated)
    bounds = dict(zip(dims, octaves, strict=True))
    parents = _distinct([*leading, *_multilinear(dims), *plain])[:_MOST_REFINED]
    blocked = [each for parent in parents if parent in plain for each in _refined(parent, bounds)]
    padded = [each for parent in leading for each in _padded_twice(parent, bounds)]
    monomials = tuple(_distinct([*plain, *blocked, *padded]))
    return Candidates(monomials, len(leading), len(plain), known.is_stated)


def candidates(leading: Leading, bounds: Range, *, refined: bool) -> Candidates:
    """Candidates for a kernel with these leading terms, if they are known, over this range.

    refined: also offer terms for blocks and caches.
    """
    octaves = tuple(
        (1 << low.bit_length(), 1 << high.bit_length()) for low, high in bounds.values()
    )
    offer = _candidates(tuple(bounds), leading, octaves, refined)
    batch = Factor(dims=(BATCH,))
    if offer.leading and batch in offer.monomials[0] and bounds[BATCH][0] == bounds[BATCH][1]:
        # With one batch size, all work but the call itself is taken to be done for each product.
        kept = [i for i, each in enumerate(offer.monomials) if batch in each or not each]
        leaders, plain = (sum(i < end for i in kept) for end in (offer.leading, offer.plain))
        return Candidates(tuple(offer.monomials[i] for i in kept), leaders, plain, offer.is_stated)
    return offer


def _preference(monomial: Monomial) -> tuple[bool, float]:
    """Products before quotients, and lower degrees first."""
    return any(factor.power < 0 for factor in monomial), degree(monomial)


def _distinct(monomials: Iterable[Monomial]) -> list[Monomial]:
    first: dict[frozenset[Factor], Monomial] = {}
    for monomial in monomials:
        first.setdefault(frozenset(monomial), monomial)
    return list(first.values())


def _with_power(factor: Factor, power: int) -> Factor:
    return Factor(dims=factor.dims, op=factor.op, block=factor.block, power=power)


def _divisors(leading: Sequence[Monomial]) -> Iterator[Monomial]:
    """Every lower-order term: the operands' areas, their edges, and the call itself."""
    for monomial in leading:
        choices = [
            [_with_power(f, power) for power in range(min(0, f.power), max(0, f.power) + 1)]
            for f in monomial
        ]
        for each in map(product, itertools.product(*choices)):
            if degree(each) >= 0 or each == monomial:
                yield each


def _multilinear(dims: Sequence[str]) -> Iterator[Monomial]:
    for count in range(len(dims), -1, -1):
        for chosen in itertools.combinations(dims, count):
            yield tuple(Factor(dims=(dim,)) for dim in chosen)


def _generic(dims: Sequence[str]) -> Iterator[Monomial]:
    """For a kernel of unknown complexity: products up to the cube, and n log n."""
    yield from _multilinear(dims)
    if len(dims) <= 4:
        for count in (2, 3):
            for chosen in itertools.combinations_with_replacement(dims, count):
                yield product(Factor(dims=(dim,)) for dim in chosen)
    whole = next(_multilinear(dims))
    for factor in whole:
        logarithm = Factor(dims=factor.dims, op="log")
        yield (*whole, logarithm)
        if len(dims) == 1:
            yield (_with_power(factor, 2), logarithm)


def _quotients(dims: Sequence[str], divisors: Sequence[str]) -> Iterator[Monomial]:
    """Work that is shared out, as among p threads or blocks of size p: n*n/p."""
    for divisor in divisors if len(dims) <= 4 else ():
        others = [Factor(dims=(dim,)) for dim in dims if dim != divisor]
        for count in range(4):
            for chosen in itertools.combinations_with_replacement(others, count):
                yield product((*chosen, Factor(dims=(divisor,), power=-1)))


def _replaced(monomial: Monomial, old: Factor, new: Factor) -> Monomial:
    """The monomial with one power of `old` given over to `new`."""
    pieces = ([_with_power(f, f.power - 1), new] if f == old else [f] for f in monomial)
    return product(itertools.chain.from_iterable(pieces))


def _sizes(monomial: Monomial) -> list[Factor]:
    return [f for f in monomial if f.op == "size" and f.power > 0 and len(f.dims) == 1]


def _refined(monomial: Monomial, bounds: Range) -> Iterator[Monomial]:
    """Work on padded sizes, on the edge past the last whole block, and past a cache's size."""
    for factor in _sizes(monomial):
        low, high = bounds[factor.dims[0]]
        for op, block in itertools.product(_BLOCK_OPERATIONS, _BLOCKS):
            if 4 * block <= high:
                yield _replaced(monomial, factor, Factor(dims=factor.dims, op=op, block=block))
        for octave in range(low.bit_length(), high.bit_length() - 2):
            knee = Factor(dims=factor.dims, op="excess", block=1 << octave)
            yield _replaced(monomial, factor, knee)


def _padded_twice(monomial: Monomial, bounds: Range) -> Iterator[Monomial]:
    """Work on whole two-dimensional tiles."""
    for pair in itertools.combinations(_sizes(monomial), 2):
        for blocks in itertools.product(_PAIRED_BLOCKS, repeat=2):
            if all(4 * b <= bounds[f.dims[0]][1] for f, b in zip(pair, blocks, strict=True)):
                result = monomial
                for factor, block in zip(pair, blocks, strict=True):
                    padded = Factor(dims=factor.dims, op="pad", block=block)
                    result = _replaced(result, factor, padded)
                yield result


#: With fewer shapes than this, a formula is one leading term and a constant.
ENOUGH_SHAPES = 8

_MOST_TERMS, _MOST_PLAIN_TERMS = 14, 8  # with and without block terms; longer is hard to read
# The best of N useless terms lowers the score by about 2 log(N) through chance alone. There are
# some tens of plain candidates, and some hundreds of block terms.
_PLAIN_PENALTY, _REFINED_PENALTY = 7.0, 12.0
_LONGEST_CALL = 1e-4  # seconds; no BLAS takes longer to do next to nothing
_SHORTLIST = 4  # additions tried in full at each step
_PRECISION = 1e-4  # no clock repeats better, so no term earns its place below this error
_TIED_RATIO = 1.2  # two terms whose ratio varies by less than this cannot be told apart
#: The part of a shape's time that goes to a leading term which no shape shows, and the most
#: seconds for one unit of it, since a slow start says nothing against the kernel's rate.
_HIDDEN_SHARE, _HIDDEN_SECONDS = 0.01, 1e-9


class _Choice(NamedTuple):
    score: float
    columns: tuple[int, ...]


class _Search:
    """Stepwise search on one linearisation of the problem."""

    def __init__(self, system: linear.System, penalties: Floats, count: float, most: int) -> None:
        norms = np.linalg.norm(system.matrix, axis=0)
        self._matrix = system.matrix / np.where(norms > 0, norms, 1)
        self._target = system.target
        self._penalties = penalties
        self._count = count
        self._most_terms = min(most, len(system.target) // 2)
        self._scored: dict[tuple[int, ...], _Choice] = {}

    def best(self, start: tuple[int, ...], *, swaps: bool) -> tuple[int, ...]:
        choice = self._score(start)
        while True:
            for moves in (self._drops, self._additions, *([self._swaps] if swaps else [])):
                better = min(map(self._score, moves(choice.columns)), default=choice)
                if better.score < choice.score - 1e-6:
                    choice = better
                    break
            else:
                return choice.columns

    def _score(self, columns: tuple[int, ...]) -> _Choice:
        if columns not in self._scored:
            self._scored[columns] = self._evaluate(columns)
        return self._scored[columns]

    def _evaluate(self, columns: tuple[int, ...]) -> _Choice:
        solution = linear.non_negative(linear.System(self._matrix[:, columns], self._target))
        kept = [column for column, value in zip(columns, solution, strict=True) if value > 0]
        if not kept:
            return _Choice(np.inf, columns)
        basis = np.linalg.qr(self._matrix[:, kept])[0]
        leverage = np.einsum("ij,ij->i", basis, basis)
        left_out = (self._target - basis @ (self._target @ basis)) / (1 + 1e-6 - leverage)
        press = left_out @ left_out / self._count + _PRECISION**2
        return _Choice(self._count * np.log(press) + self._penalties[kept].sum(), tuple(kept))

    def _promising(self, columns: tuple[int, ...], count: int) -> Iterator[tuple[int, ...]]:
        """The columns with each of the `count` additions that most reduce the residual."""
        basis = np.linalg.qr(self._matrix[:, columns])[0]
        residual = self._target - basis @ (self._target @ basis)
        overlap = basis.T @ self._matrix
        novelty = 1 - np.einsum("ij,ij->j", overlap, overlap)
        gain = np.maximum(residual @ self._matrix, 0) ** 2 / np.maximum(novelty, 1e-9)
        rest = np.maximum(residual @ residual - gain, 0) + self._count * _PRECISION**2
        scores = np.where(novelty > 1e-9, self._count * np.log(rest) + self._penalties, np.inf)
        for column in np.argsort(scores, kind="stable")[:count].tolist():
            if np.isfinite(scores[column]):
                yield tuple(sorted((*columns, column)))

    def _drops(self, columns: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for column in columns:
            if self._penalties[column] and len(columns) > 1:
                yield tuple(each for each in columns if each != column)

    def _additions(self, columns: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        if len(columns) < self._most_terms:
            yield from self._promising(columns, _SHORTLIST)

    def _swaps(self, columns: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for rest in self._drops(columns):
            yield from self._promising(rest, 1)


def select_terms(
    points: Points, values: Floats, offer: Candidates, *, builtin: bool, quick: bool
) -> tuple[Term, ...]:
    """The formula for these points. `values` holds each candidate's value at each of them."""
    shared = _shared_terms(values, offer)
    values = values.copy(order="F")
    for first, group in shared.items():
        values[:, first] = values[:, group].sum(axis=1)
    followers = [member for group in shared.values() for member in group[1:]]
    offered = np.setdiff1d(np.arange(values.shape[1]), followers)
    if len(points) < ENOUGH_SHAPES:
        columns, coefficients = _simplest(points, values, offer, offered, builtin)
    else:
        columns, coefficients = _searched(points, values, offer, offered, quick)
    columns, coefficients = columns[coefficients > 0], coefficients[coefficients > 0]
    if offer.leading and values[:, 0].any():
        columns, coefficients = _with_leading(points, values, columns, coefficients)
    terms = [
        Term(coefficient=coefficient, factors=offer.monomials[member])
        for column, coefficient in zip(columns.tolist(), coefficients.tolist(), strict=True)
        for member in shared.get(column, [column])
        if coefficient > 0
    ]
    return tuple(sorted(terms, key=lambda term: -degree(term.factors)))


def _searched(
    points: Points, values: Floats, offer: Candidates, offered: Indices, quick: bool
) -> tuple[Indices, Floats]:
    """The columns that the stepwise search ends at, and their coefficients."""
    usable = _distinguishable(values, offer, offered)
    penalties = np.where(usable < offer.plain, _PLAIN_PENALTY, _REFINED_PENALTY)
    penalties[usable < offer.leading] = 0
    most = _MOST_TERMS if offer.plain < len(offer.monomials) else _MOST_PLAIN_TERMS
    seconds, weights, values = points.seconds, points.weights, values[:, usable]
    columns = np.flatnonzero(usable < offer.plain)
    coefficients = linear.solve(values[:, columns], seconds, weights)
    for _ in range(1 if quick else 2):
        system = linear.linearised(values, seconds, weights, values[:, columns] @ coefficients)
        search = _Search(system, penalties, _effective_count(points), most)
        found = np.array(search.best(tuple(columns.tolist()), swaps=not quick))
        if np.array_equal(found, columns):
            break
        columns = found
        start = linear.non_negative(linear.System(system.matrix[:, columns], system.target))
        coefficients = linear.solve(values[:, columns], seconds, weights, start)
    return usable[columns], coefficients


def _with_leading(
    points: Points, values: Floats, columns: Indices, coefficients: Floats
) -> tuple[Indices, Floats]:
    """The formula with the leading term raised to its least share, if no time shows more of it."""
    leading = _HIDDEN_SHARE / float(np.max(values[:, 0] / points.seconds))
    if coefficients[columns == 0].sum() >= leading or not columns.any():
        return columns, coefficients
    columns, coefficients = columns[columns > 0], coefficients[columns > 0]
    leading = min(leading, _HIDDEN_SECONDS)
    rest = points.seconds - leading * values[:, 0]
    coefficients = linear.solve(values[:, columns], rest, points.weights, coefficients)
    return np.append(0, columns), np.append(leading, coefficients)


def _shared_terms(values: Floats, offer: Candidates) -> dict[int, list[int]]:
    """Groups of like plain terms whose ratio hardly varies among the shapes, by their first.

    With one coefficient, the areas of the operands follow the bytes that a call moves.
    """
    kinds: dict[object, list[int]] = defaultdict(list)
    for column, monomial in enumerate(offer.monomials[: offer.plain]):
        if values[:, column].all():
            kinds[_kind(monomial, offer, column)].append(column)
    groups = {}
    for columns in kinds.values():
        while len(columns) > 1:
            ratios = values[:, columns] / values[:, columns[:1]]
            is_tied = ratios.max(axis=0) < _TIED_RATIO * ratios.min(axis=0)
            if is_tied[1:].any():
                groups[columns[0]] = list(itertools.compress(columns, is_tied))
            columns = list(itertools.compress(columns, ~is_tied))
    return groups


def _kind(monomial: Monomial, offer: Candidates, column: int) -> object:
    """What like terms have in common. Only the divisors of stated terms are known to be areas."""
    powers = sorted((factor.op, factor.power) for factor in monomial)
    return column < offer.leading, degree(monomial) if offer.is_stated else tuple(powers)


def _distinguishable(values: Floats, offer: Candidates, columns: Indices) -> Indices:
    """One of each set of these columns that differ by a constant factor, such as m and m*k.

    It is the one that stands for flops, for the call itself or for bytes, and else the simplest.
    """

    def rank(column: int) -> int:
        monomial = offer.monomials[column]
        if column < offer.leading or not monomial:
            return 0
        is_area = degree(monomial) == degree(offer.monomials[0]) - 1
        return 1 if offer.is_stated and column < offer.plain and is_area else 2

    ranked = np.array(sorted(columns.tolist(), key=rank), dtype=np.intp)
    totals = values.sum(axis=0)
    probe = np.random.default_rng(0).random(len(values))
    signature = np.round(probe @ values / np.where(totals > 0, totals, np.inf), 12)
    first = np.sort(ranked[np.unique(signature[ranked], return_index=True)[1]])
    return np.compress(totals[first] > 0, first)


def _effective_count(points: Points) -> float:
    """The number of shapes that the points are worth. One that stands for many is still one."""
    weights = np.minimum(points.weights, 1)
    return float(weights.sum() ** 2 / (weights @ weights))


def _simplest(
    points: Points, values: Floats, offer: Candidates, offered: Indices, builtin: bool
) -> tuple[Indices, Floats]:
    """One term that grows, and a second if there is a second shape to set it.

    The second is a constant only where the quickest shape shows one. A constant fitted to large
    shapes alone would be the prediction for every small one.
    """
    constant = offer.monomials.index(())
    plain = offered[offered < offer.plain].tolist()
    whole = [i for i in plain if all(f.power > 0 for f in offer.monomials[i])]
    growing = [0] if offer.leading else [i for i in whole if i != constant]
    if len(points) <= 2 and not offer.leading:
        # Any term would pass through two points, so take the volume: each dimension once.
        growing = [max(growing, key=lambda i: _is_volume(offer, i, points), default=constant)]

    def fitted(*chosen: int) -> tuple[float, Indices, Floats]:
        columns = np.unique(chosen)
        coefficients = linear.solve(values[:, columns], points.seconds, points.weights)
        miss = np.abs(values[:, columns] @ coefficients / points.seconds - 1).mean()
        return round(miss, 6), columns, coefficients

    if len(points) == 1 and growing and values[0, growing[0]] > 0:
        return fitted(growing[0])[1:]
    fits = [fitted(column, constant) for column in growing or [constant]]
    _, columns, coefficients = min(fits, key=lambda fit: fit[0])
    if not builtin and not _separable(values[:, columns]):
        alone = growing if offer.leading else [*growing, constant]
        return min(map(fitted, alone), key=lambda fit: fit[0])[1:]
    call = float(coefficients[columns == constant][0])
    shown = call >= points.seconds.min() / 10 and not (builtin and call > _LONGEST_CALL)
    if shown or not offer.leading or not (values[:, 0] > 0).all():
        return columns, coefficients
    top = degree(offer.monomials[0])
    lower = [i for i in whole if 0 < degree(offer.monomials[i]) == top - 1]
    lower = [i for i in lower if _separable(values[:, [0, i]])]
    fits = [fit for fit in (fitted(0, second) for second in lower) if fit[2][0] > 0]
    return min([*fits, fitted(0)], key=lambda fit: round(fit[0], 2))[1:]


def _separable(values: Floats) -> bool:
    """Whether the ratio of two terms at least doubles among the shapes.

    Where it does not, the noise of the times decides how they share the cost.
    """
    if values.shape[1] < 2 or not (values > 0).all():
        return True
    ratios = values[:, 0] / values[:, 1]
    return bool(ratios.max() >= 2 * ratios.min())


def _is_volume(offer: Candidates, column: int, points: Points) -> bool:
    monomial = offer.monomials[column]
    return len(monomial) == degree(monomial) == len(points.dims)
