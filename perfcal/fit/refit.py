"""Fitting another program's fixed formula, in its own right, to what a model knows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from perfcal.fit.linear import balanced, fit_terms
from perfcal.samples.table import rows_of, shape_medians
from perfcal.units import format_fraction
from perfcal_runtime.models import Cost
from perfcal_runtime.models.formula import Floats, parse_monomial
from perfcal_runtime.models.schema import BATCH, Entry, Range, Spread

_SHAPES_PER_TERM = 3  # with fewer, the samples would not pin the formula down
_MOST_SHAPES = 2000
_GRID_POINTS = 1000
_LEAST_SPAN = 4  # between the greatest and the least size on a grid


@dataclass(frozen=True)
class Refit:
    """Seconds for each term of a fixed formula, and how far that formula is off."""

    entry: Entry
    coefficients: tuple[float, ...]
    basis: Literal["samples", "predictions", "coefficients"]
    error: Spread | None  # over the shapes that it was fitted to

    def describe(self) -> str:
        if self.error is None:
            return "with the coefficients that the model was given"
        basis = "the samples" if self.basis == "samples" else "the model's predictions"
        reason = "" if self.basis == "samples" else ", not to samples"
        median, p95 = format_fraction(self.error.median), format_fraction(self.error.p95)
        return f"fitted to {basis}{reason}. Error on them: median {median}, 95th percentile {p95}"


def call_dims(cost: Cost) -> tuple[str, ...]:
    """The dimension of the call that each of the entry's stands for."""
    other = {"m": "n", "n": "m"} if cost.swapped else {}
    return tuple(other.get(dim, dim) for dim in cost.entry.dims)


def refit(cost: Cost, terms: Sequence[str], samples: pd.DataFrame) -> Refit:
    """Non-negative coefficients, on relative error, for terms in the dimensions of the call."""
    entry = cost.entry
    monomials = [parse_monomial(term) for term in terms]
    own = {frozenset(term.factors): term.coefficient for term in entry.terms}
    bare = not (entry.samples or entry.exact or entry.corrections or entry.boosting or cost.swapped)
    if bare and own.keys() <= set(map(frozenset, monomials)):
        coefficients = tuple(own.get(frozenset(each), 0.0) for each in monomials)
        return Refit(entry, coefficients, "coefficients", None)
    sizes, seconds = _medians(entry, samples)
    if len(seconds) < _SHAPES_PER_TERM * len(terms):
        bounds = [entry.range[dim] for dim in entry.dims]
        return refit_predictions(cost, terms, grid(dict(zip(call_dims(cost), bounds, strict=True))))
    fitted, error = fit_terms(monomials, dict(zip(call_dims(cost), sizes.T, strict=True)), seconds)
    return Refit(entry, tuple(term.coefficient for term in fitted), "samples", error)


def refit_predictions(cost: Cost, terms: Sequence[str], shapes: Mapping[str, Floats]) -> Refit:
    """As `refit`, from what the model says of these shapes."""
    seconds = cost.predict(shapes)
    above_floor = seconds > cost.entry.floor  # a foreign polynomial is negative at the others
    if above_floor.any():
        shapes = {dim: column[above_floor] for dim, column in shapes.items()}
        seconds = seconds[above_floor]
    fitted, error = fit_terms([parse_monomial(term) for term in terms], shapes, seconds)
    return Refit(cost.entry, tuple(term.coefficient for term in fitted), "predictions", error)


def _medians(entry: Entry, samples: pd.DataFrame) -> tuple[Floats, Floats]:
    """Each sampled shape, and its median time."""
    if not all(dim in samples for dim in entry.dims):
        return np.empty((0, len(entry.dims))), np.empty(0)
    samples = samples[samples["kernel"] == entry.kernel]
    if BATCH in samples and BATCH not in entry.dims:
        samples = samples[~(pd.to_numeric(samples[BATCH], errors="coerce") > 1)]
    rows = samples.loc[rows_of(samples, [entry]), [*entry.dims, "time_s"]].astype(float)
    rows = rows[np.isfinite(rows).all(axis=1) & (rows > 0).all(axis=1)]
    medians = shape_medians([rows[dim] for dim in entry.dims], rows["time_s"])
    kept = balanced(medians.seconds, _MOST_SHAPES)
    return medians.sizes[kept], medians.seconds[kept]


def grid(bounds: Range) -> dict[str, Floats]:
    """Shapes spread over a range on a log scale."""
    count = min(max(round(_GRID_POINTS ** (1 / len(bounds))), 2), 64)
    axes = [
        np.rint(np.geomspace(max(min(low, high / _LEAST_SPAN), 1), max(high, _LEAST_SPAN), count))
        for low, high in bounds.values()
    ]
    return {dim: sizes.ravel() for dim, sizes in zip(bounds, np.meshgrid(*axes), strict=True)}
