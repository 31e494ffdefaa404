"""From points to a formula, and to the error that the whole procedure makes on unseen shapes.

A formula is a polynomial, perhaps times a correction. The number of shapes tells which forms are
worth trying. Each is fitted without some of the shapes, and a longer form is kept only if it
predicts those better. The number of trees is chosen in the same way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from perfcal.fit import linear
from perfcal.fit.corrections import fit_corrections
from perfcal.fit.points import HeldOut, Indices, Points, joined
from perfcal.fit.selection import ENOUGH_SHAPES, Leading, candidates, select_terms
from perfcal.fit.trees import Booster
from perfcal_runtime.models.formula import Floats, Formula, monomial_values
from perfcal_runtime.models.schema import Entry

_FOLDS, _QUICK_FOLDS = 5, 3
_ENOUGH_HELD_OUT = 200  # shapes; their 95th percentile then rests on ten
_LEAST_VALIDATED = 3  # shapes; with one left out, two remain to set a slope
_BORROWED_WEIGHT = 20.0  # in the polynomial, all borrowed points count as this many own ones
_FAR_WEIGHT = 0.1  # and all points far out as this part of the others
_LEAST_FOR_TREES = 120  # shapes; fewer cannot fill the leaves
_MOST_FOR_PROCESS = 250  # shapes; it keeps fewer than this as centres, so trees overtake it
_MOST_FOR_BLOCK_TERMS = 500  # shapes; with more, trees learn the blocks without that slow search
_POLYNOMIAL_SHAPES, _QUICK_SHAPES = 1500, 400  # more would move a few coefficients by nothing
_TREE_SHAPES = 60_000  # bounds the time and memory of a fit
_TREE_COUNTS = (25, 50, 100, 200, 400, 800)  # the last takes about 300 kB to store
# Compact trees keep a header of 32 entries under 1 MB, and a prediction in C under 1 us.
_COMPACT_TREES, _COMPACT_SHAPES_PER_TREE = 100, 12
_LEAST_GAIN = 0.03  # the part of the held-out error that a longer form must remove
_DOUBLING_GAIN = 0.01  # the part that twice as many trees must remove
_WORST_COUNTED = 0.5  # logarithmic error; keeps outliers from choosing the form


class _Form(NamedTuple):
    """How to fit a formula."""

    block_terms: bool = False  # offer the polynomial terms for blocks and caches
    process: bool = False
    trees: int = 0


class _Trial(NamedTuple):
    """A form, and how it predicted the held-out shapes."""

    form: _Form
    seconds: Floats
    error: float

    def beats(self, other: _Trial, gain: float) -> bool:
        # No clock repeats to 1e-4, so a smaller difference is rounding.
        return self.error < (1 - gain) * other.error - 1e-4


_Fold = tuple[Points, Indices]


class _Polynomial(NamedTuple):
    entry: Entry
    points: Points  # that it was fitted to, with borrowed ones scaled


@dataclass(frozen=True)
class Fitter:
    """Fits one variant. `blank` is its entry, as yet without a formula."""

    blank: Entry
    points: Points
    far_out: Points | None  # a few shapes beyond the range, for the polynomial alone
    leading: Leading
    builtin: bool
    quick: bool
    compact: bool

    def fit(self) -> tuple[Entry, HeldOut | None]:
        """The entry in the form that does best on held-out shapes, and its predictions of those."""
        folds = list(self._folds())
        if not folds:
            full = not (self.quick or self.compact)
            return self._fitted(_Form(block_terms=not self.quick, process=full)), None
        best = self._best_trial(folds)
        rows = np.concatenate([held for _, held in folds])
        return self._fitted(best.form), HeldOut(rows, best.seconds)

    def _best_trial(self, folds: Sequence[_Fold]) -> _Trial:
        own = np.count_nonzero(self.points.own)
        few = own < _LEAST_FOR_TREES and not self.quick
        offers = [True] if few else [False]
        if not (few or self.quick) and own <= _MOST_FOR_BLOCK_TERMS:
            offers.append(True)
        polynomials = {
            offer: [self._polynomial(kept, block_terms=offer) for kept, _ in folds]
            for offer in offers
        }
        if few:  # too few shapes are held out to choose by, so the process decides for itself
            entries = [
                each.entry if self.compact else _with_process(each) for each in polynomials[True]
            ]
            return self._trial(_Form(block_terms=True, process=not self.compact), entries, folds)
        trials = [
            self._trial(_Form(block_terms=offer), [each.entry for each in fitted], folds)
            for offer, fitted in polynomials.items()
        ]
        if not self.quick:
            form = _simplest_good(trials).form
            fitted = polynomials[form.block_terms]
            trials.append(self._tree_trial(form, [each.entry for each in fitted], folds))
            if own <= _MOST_FOR_PROCESS and not self.compact:
                entries = [_with_process(each) for each in fitted]
                trials.append(self._trial(form._replace(process=True), entries, folds))
        return _simplest_good(trials)

    def _tree_trial(self, form: _Form, bare: Sequence[Entry], folds: Sequence[_Fold]) -> _Trial:
        """Double the trees while held-out error falls."""
        boosters = [
            self._booster(kept, entry) for (kept, _), entry in zip(folds, bare, strict=True)
        ]
        best = None
        for count in self._tree_counts():
            for booster in boosters:
                booster.grow(count)
            entries = [_with_trees(*pair) for pair in zip(bare, boosters, strict=True)]
            grown = self._trial(form._replace(trees=count), entries, folds)
            if best and not grown.beats(best, _DOUBLING_GAIN):
                break
            best = grown
        assert best
        return best

    def _booster(self, points: Points, entry: Entry) -> Booster:
        own = points[points.own]
        return Booster(own[own.sample(_TREE_SHAPES)], entry.terms, compact=self.compact)

    def _tree_counts(self) -> Sequence[int]:
        if not self.compact:
            return _TREE_COUNTS
        most = min(int(self.points.own.sum()) // _COMPACT_SHAPES_PER_TREE, _COMPACT_TREES)
        return [*(count for count in _TREE_COUNTS if 2 * count <= most), max(most, _TREE_COUNTS[0])]

    def _trial(self, form: _Form, entries: Sequence[Entry], folds: Sequence[_Fold]) -> _Trial:
        """The trial of a form that gave these entries, one for each fold."""
        held = [self.points[rows] for _, rows in folds]
        pairs = zip(entries, held, strict=True)
        seconds = np.concatenate([Formula(entry).array(list(p.sizes.T)) for entry, p in pairs])
        misses = np.abs(np.log(seconds / joined(held).seconds))
        return _Trial(form, seconds, float(np.minimum(misses, _WORST_COUNTED).mean()))

    def _folds(self) -> Iterator[_Fold]:
        """The points to fit and the rows to predict. A held-out shape is not borrowed either."""
        own = np.flatnonzero(self.points.own)
        if len(own) < _LEAST_VALIDATED:
            return
        count = len(own) if len(own) < ENOUGH_SHAPES else _QUICK_FOLDS if self.quick else _FOLDS
        shape = np.arange(len(self.points))
        if len(own) < len(self.points):
            shape = np.unique(self.points.sizes, axis=0, return_inverse=True)[1].ravel()
        held = 0
        for fold in np.array_split(np.random.default_rng(0).permutation(own), count):
            yield self.points[~np.isin(shape, shape[fold])], fold[:_TREE_SHAPES]
            held += len(fold)
            if held >= _ENOUGH_HELD_OUT or (self.quick and held >= ENOUGH_SHAPES):
                return

    def _fitted(self, form: _Form) -> Entry:
        polynomial = self._polynomial(self.points, block_terms=form.block_terms)
        if form.process:
            return _with_process(polynomial)
        if not form.trees:
            return polynomial.entry
        booster = self._booster(self.points, polynomial.entry)
        booster.grow(form.trees)
        return _with_trees(polynomial.entry, booster)

    def _polynomial(self, points: Points, *, block_terms: bool) -> _Polynomial:
        most = _QUICK_SHAPES if self.quick else _POLYNOMIAL_SHAPES
        points = points[linear.balanced(points.seconds, most)]
        offer = candidates(self.leading, self.points.range, refined=block_terms)
        values = monomial_values(offer.monomials, points.shapes)
        points = _levelled(points, values[:, : offer.plain])
        fitted = points
        if far := self.far_out:
            weights = np.full(len(far), max(_FAR_WEIGHT * points.weights.sum() / len(far), 1))
            fitted = joined([points, replace(far, weights=weights)])
            values = np.vstack([values, monomial_values(offer.monomials, far.shapes)])
        terms = select_terms(fitted, values, offer, builtin=self.builtin, quick=self.quick)
        return _Polynomial(msgspec.structs.replace(self.blank, terms=terms), points)


def _simplest_good(trials: Sequence[_Trial]) -> _Trial:
    """Of trials in order of length, the last that clearly beats the best before it."""
    best = trials[0]
    for trial in trials[1:]:
        if trial.beats(best, _LEAST_GAIN):
            best = trial
    return best


def _with_process(polynomial: _Polynomial) -> Entry:
    corrections = fit_corrections(polynomial.points, polynomial.entry.terms)
    return msgspec.structs.replace(polynomial.entry, corrections=corrections)


def _with_trees(entry: Entry, booster: Booster) -> Entry:
    return msgspec.structs.replace(entry, boosting=booster.boosting())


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
