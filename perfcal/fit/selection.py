"""Choosing the terms of a formula by leave-one-shape-out cross-validation.

A set of terms scores n log(PRESS), where PRESS is the squared error of each shape when it is left
out of the fit, plus a price for each term. Among hundreds of candidates some will always seem to
help by chance, so the price is about what the luckiest of them would gain. The search adds, drops
and swaps terms while the score falls.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from perfcal.fit import linear
from perfcal.fit.candidates import Candidates, degree
from perfcal.fit.points import Indices, Points
from perfcal_runtime.models.formula import Floats, Monomial
from perfcal_runtime.models.schema import Term

#: With fewer shapes than this, a formula is one leading term and a constant.
ENOUGH_SHAPES = 8

_MOST_TERMS, _MOST_PLAIN_TERMS = 14, 8
_PLAIN_PRICE = 7.0
_REFINED_PRICE = 12.0
_LONGEST_CALL = 1e-4  # seconds; no BLAS takes longer to do next to nothing
_SHORTLIST = 4  # additions tried in full at each step
_PRECISION = 1e-4  # no clock repeats better, so no term earns its place below this error


class _Choice(NamedTuple):
    score: float
    columns: tuple[int, ...]


class _Search:
    """Stepwise search on one linearisation of the problem."""

    def __init__(self, system: linear.System, prices: Floats, count: float, most: int) -> None:
        norms = np.linalg.norm(system.matrix, axis=0)
        self._matrix = system.matrix / np.where(norms > 0, norms, 1)
        self._target = system.target
        self._prices = prices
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
        return _Choice(self._count * np.log(press) + self._prices[kept].sum(), tuple(kept))

    def _promising(self, columns: tuple[int, ...], count: int) -> Iterator[tuple[int, ...]]:
        """The columns with each of the `count` additions that most reduce the residual."""
        basis = np.linalg.qr(self._matrix[:, columns])[0]
        residual = self._target - basis @ (self._target @ basis)
        overlap = basis.T @ self._matrix
        novelty = 1 - np.einsum("ij,ij->j", overlap, overlap)
        gain = np.maximum(residual @ self._matrix, 0) ** 2 / np.maximum(novelty, 1e-9)
        rest = np.maximum(residual @ residual - gain, 0) + self._count * _PRECISION**2
        scores = np.where(novelty > 1e-9, self._count * np.log(rest) + self._prices, np.inf)
        for column in np.argsort(scores, kind="stable")[:count].tolist():
            if np.isfinite(scores[column]):
                yield tuple(sorted((*columns, column)))

    def _drops(self, columns: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for column in columns:
            if self._prices[column] and len(columns) > 1:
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
    usable = _distinguishable(values)
    if len(points) < ENOUGH_SHAPES:
        return _terms(offer.monomials, *_simplest(points, values, offer, builtin))
    prices = np.where(usable < offer.plain, _PLAIN_PRICE, _REFINED_PRICE)
    prices[usable < offer.leading] = 0
    most = _MOST_TERMS if offer.plain < len(offer.monomials) else _MOST_PLAIN_TERMS
    seconds, weights, values = points.seconds, points.weights, values[:, usable]
    columns = np.flatnonzero(usable < offer.plain)
    coefficients = linear.solve(values[:, columns], seconds, weights)
    for _ in range(1 if quick else 2):
        system = linear.linearised(values, seconds, weights, values[:, columns] @ coefficients)
        search = _Search(system, prices, _effective_count(points), most)
        found = np.array(search.best(tuple(columns.tolist()), swaps=not quick))
        if np.array_equal(found, columns):
            break
        columns = found
        start = linear.non_negative(linear.System(system.matrix[:, columns], system.target))
        coefficients = linear.solve(values[:, columns], seconds, weights, start)
    return _terms(offer.monomials, usable[columns], coefficients)


def _terms(monomials: Sequence[Monomial], columns: Indices, values: Floats) -> tuple[Term, ...]:
    terms = [
        Term(coefficient=coefficient, factors=monomials[column])
        for column, coefficient in zip(columns.tolist(), values.tolist(), strict=True)
        if coefficient > 0
    ]
    return tuple(sorted(terms, key=lambda term: -degree(term.factors)))


def _distinguishable(values: Floats) -> Indices:
    """The first of each set of columns that these shapes cannot tell apart, such as m and m*ib."""
    totals = values.sum(axis=0)
    probe = np.random.default_rng(0).random(len(values))
    signature = np.round(probe @ values / np.where(totals > 0, totals, np.inf), 12)
    first = np.sort(np.unique(signature, return_index=True)[1])
    return np.compress(totals[first] > 0, first)


def _effective_count(points: Points) -> float:
    return float(points.weights.sum() ** 2 / (points.weights @ points.weights))


def _simplest(
    points: Points, values: Floats, offer: Candidates, builtin: bool
) -> tuple[Indices, Floats]:
    """One term that grows, and a second if there is a second shape to set it.

    The second is a constant only where the quickest shape shows one. A constant fitted to large
    shapes alone would be the prediction for every small one.
    """
    constant = offer.monomials.index(())
    whole = [i for i in range(offer.plain) if all(f.power > 0 for f in offer.monomials[i])]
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
