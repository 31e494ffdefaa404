"""From points to a formula, and to the error that the whole procedure makes on unseen shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from perfcal.fit import linear
from perfcal.fit.candidates import Candidates, candidates
from perfcal.fit.gp import fit_corrections
from perfcal.fit.points import Indices, Points
from perfcal.fit.selection import ENOUGH_SHAPES, select_terms
from perfcal_runtime.models.formula import Floats, Formula, Monomial, monomial_values
from perfcal_runtime.models.schema import Entry

_FOLDS = 5
_QUICK_FOLDS = 3
_ENOUGH_HELD_OUT = 150  # shapes; further folds would cost time and hardly change the figures
_LEAST_VALIDATED = 3
_BORROWED_WEIGHT = 20.0  # in the polynomial, all borrowed points count as this many own ones


class HeldOut(NamedTuple):
    """Predictions for some of a variant's own points, by fits that never saw their shapes."""

    rows: Indices
    seconds: Floats


@dataclass(frozen=True)
class Fitter:
    """Fits one variant. `blank` is its entry, as yet without a formula."""

    blank: Entry
    points: Points
    offer: Candidates
    values: Floats  # of each candidate at each point
    quick: bool

    @classmethod
    def of(cls, blank: Entry, points: Points, leading: Sequence[Monomial], quick: bool) -> Fitter:
        offer = candidates(leading, points.range)
        return cls(blank, points, offer, monomial_values(offer.monomials, points.shapes), quick)

    def fit(self, rows: Indices | None = None) -> Entry:
        """The entry with a formula fitted to these rows of the points, or to all of them."""
        rows = np.arange(len(self.points)) if rows is None else rows
        values = self.values[rows]
        points = _levelled(self.points[rows], values[:, : self.offer.plain])
        terms = select_terms(points, values, self.offer, quick=self.quick)
        corrections = () if self.quick else fit_corrections(points, terms)
        return msgspec.structs.replace(self.blank, terms=terms, corrections=corrections)

    def cross_validate(self) -> HeldOut | None:
        """Repeat the whole fit, selection included, without each fold of shapes in turn."""
        own = np.flatnonzero(self.points.own)
        if len(own) < _LEAST_VALIDATED:
            return None
        count = len(own) if len(own) < ENOUGH_SHAPES else _QUICK_FOLDS if self.quick else _FOLDS
        shape = np.unique(self.points.sizes, axis=0, return_inverse=True)[1].ravel()
        rows: list[int] = []
        seconds: list[float] = []
        for fold in np.array_split(np.random.default_rng(0).permutation(own), count):
            entry = self.fit(np.flatnonzero(~np.isin(shape, shape[fold])))
            rows.extend(fold)
            seconds.extend(Formula(entry).array(list(self.points.sizes[fold].T)))
            if len(rows) >= _ENOUGH_HELD_OUT:
                break
        return HeldOut(np.array(rows), np.array(seconds))


def _levelled(points: Points, values: Floats) -> Points:
    """The points with each lender's times scaled to the variant's own, and weighted down."""
    own = points.own
    if own.all():
        return points
    seconds = points.seconds.copy()
    for _ in range(2):
        coefficients = linear.solve(values, seconds, points.weights)
        ratios = seconds / linear.positive(values @ coefficients, seconds)
        for lender in np.unique(points.lender[~own]):
            lent = points.lender == lender
            seconds[lent] *= np.median(ratios[own]) / np.median(ratios[lent])
    share = min(1.0, _BORROWED_WEIGHT / np.count_nonzero(~own))
    return replace(points, seconds=seconds, weights=points.weights * np.where(own, 1, share))
