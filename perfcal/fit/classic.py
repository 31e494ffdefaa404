"""Fitting other programs' fixed formulas: the 18 classic macros, and those of PaStiX.

A few terms cannot follow a kernel over all shapes, so a fixed formula is fitted where a solver
uses it: to the full model's predictions for square tiles and for panels. Most samples are of
small shapes, which are cheap to time, and a fit to those would be far too high on tiles.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np
import pandas as pd

from perfcal.fit.linear import solve
from perfcal.units import format_fraction
from perfcal_runtime.kernels import family_of
from perfcal_runtime.models import Cost, Model
from perfcal_runtime.models.batch import unbatched
from perfcal_runtime.models.classic import MICROSECOND, NEVER_CHOSEN, MacroGroup, macro_groups
from perfcal_runtime.models.formula import Floats, monomial_values, parse_monomial
from perfcal_runtime.models.model import builtin_flags
from perfcal_runtime.models.schema import BATCH, Entry, Range

#: The calls of a Cholesky factorisation, which the classic formulas and PaStiX's describe.
CHOLESKY_VARIANTS: Mapping[str, Mapping[str, str]] = {
    "gemm": {"transa": "N", "transb": "T"},
    "trsm": {"side": "R", "uplo": "L", "transa": "T"},
    "syrk": {"uplo": "L", "trans": "N"},
    "potrf": {"uplo": "L"},
}
PRECISIONS = "sdcz"

_TILE_ORDERS = (128, 8192)  # also the rows of a panel
_PANEL_WIDTHS = (32, 256)
_SHAPES = 1000  # of each kind
_LEAST_SPAN = 4  # between the greatest and the least size, so that the terms can be told apart
# Weights beside a panel's 1. Solvers call gemm on tiles more than they do their other
# kernels. Shapes from the whole range settle the terms that tiles and panels leave open.
_GEMM_TILE_WEIGHT, _TILE_WEIGHT, _OTHER_WEIGHT = 0.75, 0.5, 0.1
#: The weight of all those together beside a program's calls, which may be too few to do that.
_BESIDE_CALLS = 0.002
#: A formula whose median error is greater than this can send work to the wrong device.
_WARN_ABOVE = 0.25


class WeightedShapes(NamedTuple):
    """Shapes that a formula should follow, with their times and their weights in the fit."""

    name: str  # empty for shapes whose error is not reported
    sizes: Mapping[str, Floats]
    seconds: Floats
    weights: Floats


class Error(NamedTuple):
    """A formula's relative error against the full model, on one kind of shape."""

    shapes: str
    bias: float  # the signed median: above 0 where the formula is too high
    median: float
    p95: float


@dataclass(frozen=True)
class Refit:
    """Seconds for each term of a fixed formula, and how far that formula is off."""

    cost: Cost
    coefficients: tuple[float, ...]
    errors: tuple[Error, ...] = ()  # none where the model is that very formula

    @property
    def entry(self) -> Entry:
        return self.cost.entry

    def describe(self) -> str:
        if not self.errors:
            return "with the coefficients that the model was given"
        biases = " and ".join(
            f"{each.bias:+z.0%} on {each.shapes} (p95 error {each.p95:.0%})" for each in self.errors
        )
        return f"bias {biases} against the model"

    @property
    def warning(self) -> str | None:
        # The median error is at least the bias, and also shows a bias that changes its sign.
        poor = [
            f"{format_fraction(each.median)} on {each.shapes}"
            for each in self.errors
            if each.median > _WARN_ABOVE
        ]
        return f"the formula is typically off by {' and '.join(poor)}" if poor else None


@dataclass(frozen=True)
class ClassicFit:
    """One group of macros. `refit` is None where its kernel or its device was not measured."""

    group: MacroGroup
    refit: Refit | None

    @property
    def formula(self) -> str:
        """Such as `A*m*n^2 + B*n + C`."""
        terms = zip(ascii_uppercase, self.group.terms, strict=False)
        return " + ".join(f"{letter}*{term}".removesuffix("*1") for letter, term in terms)

    @property
    def microseconds(self) -> tuple[float, ...]:
        """The values of A, B, C, ..., for the terms in `group.terms`."""
        if self.refit is None:
            return (*[0.0] * (len(self.group.terms) - 1), NEVER_CHOSEN)
        return tuple(seconds / MICROSECOND for seconds in self.refit.coefficients)


def fit_classic(
    model: Model, precisions: str, calls: pd.DataFrame | None, trsm_order: str
) -> list[ClassicFit]:
    """The four groups of macros, each in the first of these precisions that was measured."""
    model, fits = unbatched(model), []
    for group in macro_groups(trsm_order):
        names = [letter + group.family for letter in precisions]
        cost = first_cost(model, names, group.kind, group.dims)
        fits.append(ClassicFit(group, refit(model, cost, group.terms, calls) if cost else None))
    return fits


def devices_of_kind(model: Model, kind: str) -> list[str]:
    """The classes of `cpu` or `cuda` workers, the one with the plain name first."""
    names = [device.name for device in model.file.devices if device.kind == kind]
    return sorted(names, key=lambda name: name != kind)


def first_cost(model: Model, kernels: Sequence[str], kind: str, dims: Sequence[str]) -> Cost | None:
    """The first of the kernels that a device of this kind has, as Cholesky would call it."""
    for device in devices_of_kind(model, kind):
        for kernel in kernels:
            cost = model.find(kernel, device, CHOLESKY_VARIANTS.get(family_of(kernel), {}))
            if cost and set(cost.entry.dims) == set(dims):
                return cost
    return None


def refit(
    model: Model,
    cost: Cost,
    terms: Sequence[str],
    calls: pd.DataFrame | None,
    *,
    square: bool = False,
) -> Refit:
    """Fit terms in the dimensions of the call, to the kernel's rows in `calls` if it has any.

    With `square`, every dimension equals n.
    """
    entry = cost.entry
    monomials = [frozenset(parse_monomial(term)) for term in terms]
    own = {frozenset(term.factors): term.coefficient for term in entry.terms}
    bare = not (entry.samples or entry.exact or entry.corrections or entry.boosting or cost.swapped)
    if bare and own.keys() <= set(monomials):
        return Refit(cost, tuple(own.get(each, 0.0) for each in monomials))
    bounds = {dim: entry.range[own] for dim, own in zip(cost.dims, entry.dims, strict=True)}
    targets = []
    for name, sizes, weight in solver_shapes(bounds, family_of(entry.kernel)):
        shapes = dict.fromkeys(sizes, sizes["n"]) if square else sizes
        seconds = cost.predict(shapes)
        # A polynomial from elsewhere is negative where the model gives its floor.
        kept = seconds > entry.floor if (seconds > entry.floor).any() else seconds > 0
        shapes = {dim: column[kept] for dim, column in shapes.items()}
        targets.append(WeightedShapes(name, shapes, seconds[kept], np.full(kept.sum(), weight)))
    if calls is not None and not square and (called := _called(model, entry, calls)):
        scale = _BESIDE_CALLS * called.weights.sum() / sum(each.weights.sum() for each in targets)
        targets = [called, *(t._replace(name="", weights=scale * t.weights) for t in targets)]
    return fit_formula(cost, terms, targets)


def solver_shapes(bounds: Range, family: str) -> Iterator[tuple[str, dict[str, Floats], float]]:
    """The name, sizes and weight of tiles, of panels and of any shapes, all within `bounds`."""
    rng = np.random.default_rng(0)

    def draw(wanted: tuple[int, int], measured: tuple[int, int]) -> Floats:
        low, high = _nearest_span(wanted, measured)
        sizes: Floats = np.rint(low * (high / low) ** rng.random(_SHAPES))
        return sizes

    lows, highs = zip(*bounds.values(), strict=True)
    orders = draw(_TILE_ORDERS, (max(lows), min(highs)))
    weight = _GEMM_TILE_WEIGHT if family == "gemm" else _TILE_WEIGHT
    yield "tiles", dict.fromkeys(bounds, orders), weight
    wanted = {dim: _TILE_ORDERS if dim == "m" else _PANEL_WIDTHS for dim in bounds}
    yield "panels", {dim: draw(wanted[dim], ends) for dim, ends in bounds.items()}, 1.0
    yield "", {dim: draw(ends, ends) for dim, ends in bounds.items()}, _OTHER_WEIGHT


def _nearest_span(wanted: tuple[int, int], measured: tuple[int, int]) -> tuple[float, float]:
    """The wanted sizes that were measured or, where those are too few, the nearest that were."""
    greatest = max(measured[1], _LEAST_SPAN)
    least = max(min(measured[0], greatest / _LEAST_SPAN), 1)
    low, high = np.clip(wanted, least, greatest)
    high = min(max(high, low * _LEAST_SPAN), greatest)
    return max(min(low, high / _LEAST_SPAN), least), high


def fit_formula(cost: Cost, terms: Sequence[str], targets: Sequence[WeightedShapes]) -> Refit:
    """Non-negative coefficients, on relative error."""
    monomials = [parse_monomial(term) for term in terms]
    values = [monomial_values(monomials, each.sizes) for each in targets]
    seconds = np.concatenate([each.seconds for each in targets])
    weights = np.concatenate([each.weights for each in targets])
    coefficients = solve(np.vstack(values), seconds, weights)
    errors = [
        _error(target, rows @ coefficients)
        for target, rows in zip(targets, values, strict=True)
        if target.name
    ]
    return Refit(cost, tuple(coefficients.tolist()), tuple(errors))


def _error(target: WeightedShapes, fitted: Floats) -> Error:
    def quantile(values: Floats, share: float) -> float:
        return float(np.quantile(values, share, weights=target.weights, method="inverted_cdf"))

    errors = fitted / target.seconds - 1
    sizes = np.abs(errors)
    return Error(target.name, quantile(errors, 0.5), quantile(sizes, 0.5), quantile(sizes, 0.95))


def precisions_by_time(model: Model, calls: pd.DataFrame) -> str:
    """The precisions of the table's gemm and trsm calls, from the one predicted to take longest."""
    model, spent = unbatched(model), dict.fromkeys(PRECISIONS, 0.0)
    for letter, group in itertools.product(PRECISIONS, macro_groups("triangle")):
        cost = first_cost(model, [letter + group.family], group.kind, group.dims)
        if cost and (target := _called(model, cost.entry, calls)):
            spent[letter] += float(target.weights.sum())
    return "".join(sorted(filter(spent.__getitem__, spent), key=lambda letter: -spent[letter]))


def _called(model: Model, entry: Entry, calls: pd.DataFrame) -> WeightedShapes | None:
    """The table's calls of the entry's kernel, each weighted by its predicted time in all."""
    rows = calls[calls["kernel"] == entry.kernel]
    if len(rows):
        rows = rows[(rows[list(entry.dims)] > 0).all(axis=1)]
    if rows.empty:
        return None
    flags = [flag for flag in builtin_flags(entry.kernel) if flag in rows]
    parts = []
    for (_, *values), part in rows.groupby(["kernel", *flags], dropna=False):
        variant = {flag: v for flag, v in zip(flags, values, strict=True) if not pd.isna(v)}
        cost = model.find(entry.kernel, entry.device, variant)
        assert cost is not None
        sizes = {dim: part[dim].to_numpy(float) for dim in entry.dims}
        seconds = cost.predict(sizes)
        if variant.get("side") == "L" and family_of(entry.kernel) == "trsm":
            # The formulas call the triangle's order n.
            sizes = {"m": sizes["n"], "n": sizes["m"]}
        products = part["count"] * (part[BATCH].fillna(1) if BATCH in part else 1)
        parts.append(pd.DataFrame({**sizes, "seconds": seconds, "spent": seconds * products}))
    table = pd.concat(parts)
    sizes = {dim: table[dim].to_numpy() for dim in entry.dims}
    return WeightedShapes(
        "your calls", sizes, table["seconds"].to_numpy(), table["spent"].to_numpy()
    )
