"""The one rule for where an entry's measurements end, and for its interval beyond them.

A shape is inside if each of these lies between the least and the greatest that was measured:

    each dimension       m
    the work             m*n*k, the leading term of the polynomial
    each pair of sizes   m*n, the area of an operand, and m/n, its proportions

A recorded shape is inside too. Scattered shapes never reach all the corners, so the work's lower
end and both ends of a pair have some slack. Beyond a limit, the interval widens by a power of the
factor by which it is exceeded.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from perfcal_runtime.models.formula import Floats, Monomial, closeness, extents, monomial_values
from perfcal_runtime.models.schema import BATCH, Entry, Factor, MeasuredRegion, Span
from perfcal_runtime.records import MAX_VALUE

#: The factor by which a shape may pass a measured end that has slack.
SLACK = 2.0
# The powers for the low and the high end, which `benchmarks/extrapolation.py` checks. More work
# can meet a slower level of memory, but can run no faster than the hardware's peak.
DIMENSION_POWER, _WORK_POWERS, _PAIR_POWERS = 0.25, (0.075, 0.18), (0.15, 0.15)
# A shape that is exactly at a limit is inside, however a language rounds its products.
_ROUNDING = 1 + 1e-9
#: The dimensions of built-in kernels that are no side of an operand.
_SETTINGS = (BATCH, "ib", "l")


class SpanLimit(NamedTuple):
    """The values of a span's product that count as inside, and the powers that widen beyond."""

    span: Span
    low: float
    high: float
    powers: tuple[float, float]


def paired_dims(entry: Entry) -> list[str]:
    """The dimensions that are sizes of operands. None of them is zero in a call with work to do."""
    settings = _SETTINGS if entry.built_in else ()
    return [dim for dim in extents(entry) if dim not in (*settings, *entry.choices)]


def measured_region(entry: Entry, shapes: Mapping[str, Floats]) -> MeasuredRegion:
    """The region that these shapes cover, for an entry that has its polynomial."""
    pairs = [
        (Factor(dims=(first,)), Factor(dims=(second,), power=power))
        for power in (-1, 1)
        for first, second in itertools.combinations(paired_dims(entry), 2)
    ]
    work = _work(entry)
    return MeasuredRegion(
        work=next(_spans([work] if work else [], shapes), None),
        pairs=tuple(_spans(pairs, shapes)),
    )


def region_of(entry: Entry) -> MeasuredRegion:
    """The stored region. Without one, as for bare coefficients, that of the whole range."""
    if entry.region:
        return entry.region
    work = _work(entry)
    return MeasuredRegion(work=next(_spans([work] if work else [], _corners(entry, work)), None))


def limits_of(entry: Entry) -> list[SpanLimit]:
    """The limits on the work and on the pairs, in that order."""
    region = region_of(entry)

    def limit(span: Span, above: float, powers: tuple[float, float]) -> SpanLimit:
        return SpanLimit(span, span.low / SLACK / _ROUNDING, span.high * above * _ROUNDING, powers)

    work = [limit(region.work, 1, _WORK_POWERS)] if region.work else []
    return work + [limit(span, SLACK, _PAIR_POWERS) for span in region.pairs]


def follows_from_range(limit: SpanLimit, entry: Entry) -> bool:
    """Whether no shape with every dimension in range can pass the limit."""
    values = _values([limit.span.factors], _corners(entry, limit.span.factors))
    return bool(limit.low <= values.min() and values.max() <= limit.high)


def excesses(limits: Sequence[SpanLimit], shapes: Mapping[str, Floats]) -> Floats:
    """The factor by which each shape, a row, passes each limit, a column. It is 1 inside."""
    values = _values([each.span.factors for each in limits], shapes)
    lows, highs = np.array([each.low for each in limits]), np.array([each.high for each in limits])
    return np.asarray(np.maximum(np.maximum(lows / values, values / highs), 1))


def widening(entry: Entry, limits: Sequence[SpanLimit], shapes: Mapping[str, Floats]) -> Floats:
    """For each shape a row: the factors that widen its low and its high end. Both are 1 inside."""
    powers = np.reshape([each.powers for each in limits], (-1, 2))
    by_limit = (excesses(limits, shapes)[:, :, None] ** powers).max(axis=1, initial=1)
    by_dimension = closeness(entry.range, shapes) ** -DIMENSION_POWER
    return np.asarray(np.maximum(by_limit, by_dimension[:, None]))


def _work(entry: Entry) -> Monomial:
    """The sizes in the term that grows most quickly, or none if no term grows."""
    never_zero = set(extents(entry))
    products = [
        tuple(f for f in term.factors if f.op == "size" and never_zero.issuperset(f.dims))
        for term in entry.terms
    ]
    return max([(), *products], key=lambda each: sum(factor.power for factor in each))


def _corners(entry: Entry, factors: Monomial) -> dict[str, Floats]:
    """The two shapes in range at which a product is least and greatest."""
    divisors = {dim for factor in factors if factor.power < 0 for dim in factor.dims}
    return {
        dim: np.array(ends[::-1] if dim in divisors else ends, dtype=float)
        for dim, ends in entry.range.items()
    }


def _values(products: Sequence[Monomial], shapes: Mapping[str, Floats]) -> Floats:
    """An empty call is outside by its dimension, so its zero needs only to be safe to divide by."""
    return monomial_values(products, {dim: np.maximum(x, 1) for dim, x in shapes.items()})


def _spans(products: Sequence[Monomial], shapes: Mapping[str, Floats]) -> Iterator[Span]:
    for factors, values in zip(products, _values(products, shapes).T, strict=True):
        if values.max() <= MAX_VALUE:  # a file holds no greater number
            yield Span(factors=factors, low=float(values.min()), high=float(values.max()))
