"""From points to a formula, and to the error that the whole procedure makes on unseen shapes.

A formula takes one of three forms:

plain: a short polynomial in whole sizes.
trees: that polynomial times boosted trees, which need a hundred shapes or more.
small: a polynomial that may have terms for blocks and caches, times a Gaussian process.

The number of shapes tells which forms are worth trying, and held-out shapes choose among those.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from perfcal.fit import linear, trees
from perfcal.fit.candidates import candidates
from perfcal.fit.gp import fit_corrections
from perfcal.fit.points import Indices, Points
from perfcal.fit.selection import ENOUGH_SHAPES, select_terms
from perfcal_runtime.models.formula import Floats, Formula, Monomial, monomial_values
from perfcal_runtime.models.schema import Entry

Form = Literal["plain", "trees", "small"]

_FOLDS = 5
_ENOUGH_HELD_OUT = 90  # shapes; further folds would cost time and hardly change the figures
_LEAST_VALIDATED = 3
_BORROWED_WEIGHT = 20.0  # in the polynomial, all borrowed points count as this many own ones
_LEAST_FOR_TREES, _MOST_FOR_SMALL = 120, 250  # shapes
_POLYNOMIAL_SHAPES, _QUICK_SHAPES = 1500, 400  # more would move a few coefficients by nothing
_TREE_SHAPES = 60_000
_LEAST_GAIN = 0.03  # the part of the held-out error that a longer form must remove
_WORST_COUNTED = 0.5  # logarithmic error; keeps outliers from choosing the form


class HeldOut(NamedTuple):
    """Predictions for some of a variant's own points, by fits that never saw their shapes."""

    rows: Indices
    seconds: Floats


@dataclass(frozen=True)
class Fitter:
    """Fits one variant. `blank` is its entry, as yet without a formula."""

    blank: Entry
    points: Points
    leading: Sequence[Monomial]
    builtin: bool
    quick: bool

    def fit(self) -> tuple[Entry, HeldOut | None]:
        """The entry in the form that does best on held-out shapes, and its predictions of those."""
        forms = self._forms()
        rows: list[int] = []
        seconds: dict[Form, list[float]] = {form: [] for form in forms}
        for kept, fold in self._folds():
            rows.extend(fold)
            for form, entry in self._fitted(self.points[kept], forms).items():
                seconds[form].extend(Formula(entry).array(list(self.points.sizes[fold].T)))
        best = forms[0]
        if not rows:
            return self._fitted(self.points, [best])[best], None
        errors = {form: self._error(rows, seconds[form]) for form in forms}
        for form in forms[1:]:
            if errors[form] < (1 - _LEAST_GAIN) * errors[best] - 1e-4:
                best = form
        held_out = HeldOut(np.array(rows), np.array(seconds[best]))
        return self._fitted(self.points, [best])[best], held_out

    def _forms(self) -> list[Form]:
        own = np.count_nonzero(self.points.own)
        if self.quick:
            return ["plain"]
        if own < _LEAST_FOR_TREES:
            return ["small"]
        return ["plain", "trees", "small"] if own <= _MOST_FOR_SMALL else ["plain", "trees"]

    def _error(self, rows: Sequence[int], seconds: Sequence[float]) -> float:
        misses = np.abs(np.log(np.array(seconds) / self.points.seconds[rows]))
        return float(np.minimum(misses, _WORST_COUNTED).mean())

    def _folds(self) -> Iterator[tuple[Indices, Indices]]:
        """The rows to fit and those to predict. A held-out shape is not borrowed either."""
        own = np.flatnonzero(self.points.own)
        if len(own) < _LEAST_VALIDATED:
            return
        count = len(own) if len(own) < ENOUGH_SHAPES else 3 if self.quick else _FOLDS
        shape = np.arange(len(self.points))
        if len(own) < len(self.points):
            shape = np.unique(self.points.sizes, axis=0, return_inverse=True)[1].ravel()
        held = 0
        for fold in np.array_split(np.random.default_rng(0).permutation(own), count):
            yield np.flatnonzero(~np.isin(shape, shape[fold])), fold[:_TREE_SHAPES]
            held += len(fold)
            if held >= _ENOUGH_HELD_OUT or (self.quick and held >= ENOUGH_SHAPES):
                return

    def _fitted(self, points: Points, forms: Sequence[Form]) -> dict[Form, Entry]:
        entries: dict[Form, Entry] = {}
        if "small" in forms:
            entry, levelled = self._polynomial(points, refined=True)
            corrections = fit_corrections(levelled, entry.terms)
            entries["small"] = msgspec.structs.replace(entry, corrections=corrections)
        if "plain" in forms or "trees" in forms:
            plain, _ = self._polynomial(points, refined=False)
            entries["plain"] = plain
            if "trees" in forms:
                own = points[points.own]
                settings = trees.CPU if self.blank.device.startswith("cpu") else trees.GPU
                boosting = trees.fit_trees(own[own.sample(_TREE_SHAPES)], plain.terms, settings)
                entries["trees"] = msgspec.structs.replace(plain, boosting=boosting)
        return entries

    def _polynomial(self, points: Points, *, refined: bool) -> tuple[Entry, Points]:
        """The entry with its terms, and the points that they were fitted to."""
        most = _QUICK_SHAPES if self.quick else _POLYNOMIAL_SHAPES
        points = points[linear.balanced(points.seconds, most)]
        offer = candidates(self.leading, self.points.range, refined=refined)
        values = monomial_values(offer.monomials, points.shapes)
        points = _levelled(points, values[:, : offer.plain])
        terms = select_terms(points, values, offer, builtin=self.builtin, quick=self.quick)
        return msgspec.structs.replace(self.blank, terms=terms), points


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
