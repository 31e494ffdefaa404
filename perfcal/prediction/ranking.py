"""Which predictions compete with each other, and which cannot be told from the quickest."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from perfcal.significance import ratio_interval
from perfcal_runtime import kernels
from perfcal_runtime.models import Cost
from perfcal_runtime.models.schema import Entry

#: The deviation of a program's time with where its memory lies, which no model can foresee.
_PLACEMENT = 0.005
_STEPS = 8  # at which a dimension is tried, to see whether the time grows with it


class Rival(NamedTuple):
    """A predicted call, and the entry that served it."""

    entry: Entry
    call: Mapping[str, int | str]
    seconds: float
    interval: tuple[float, float] | None = None  # if it may be wider than the entry's


def problem_dims(entry: Entry) -> list[str]:
    """The dimensions that say how large the problem is. The others say how it is solved.

    A table of a user's kernel does not tell them apart, so there a size is m, n, k or
    whatever the time grows with.
    """
    dims = [dim for dim in entry.dims if dim not in entry.choices]
    if kernels.find(entry.kernel) and entry.built_in:
        return [dim for dim in dims if dim != "ib"]
    if entry.choices:
        return dims
    return [dim for dim in dims if dim in ("m", "n", "k") or _grows_with(entry, dim)]


def _grows_with(entry: Entry, dim: str) -> bool:
    from perfcal.samples.table import growing_dims

    low, high = entry.range[dim]
    sizes = np.unique(np.geomspace(max(low, 1), max(high, 1), _STEPS).round())
    largest = {each: bounds[1] for each, bounds in entry.range.items()}
    seconds = Cost(entry).predict(largest | {dim: sizes})
    return bool(growing_dims(sizes[:, None], seconds))


def are_tied(best: Rival, other: Rival) -> bool:
    """Whether the lead of the one over the other is within what the model can have got wrong.

    Values that were timed in pairs share the error of their size, so their margin is narrower.
    """
    if _were_paired(best, other):
        errors = [_deviation(best.entry.tie_margin or 0.0) * _widening(best.entry, _band(best))]
    else:
        errors = [_error(best), _error(other)]
    lead = math.log(other.seconds / best.seconds)
    return not ratio_interval([lead], math.hypot(_PLACEMENT, *errors)).significant


def untimed_values(rival: Rival) -> dict[str, int | str]:
    """The call's values of choices that are not among the listed ones."""
    choices = rival.entry.choices
    return {name: v for name, v in rival.call.items() if name in choices and v not in choices[name]}


def _were_paired(first: Rival, second: Rival) -> bool:
    def fixed(rival: Rival) -> tuple[object, ...]:
        entry = rival.entry
        held = {k: v for k, v in {**rival.call, **entry.variant}.items() if k not in entry.choices}
        return entry.device, entry.choices, held

    if not first.entry.choices or untimed_values(first) or untimed_values(second):
        return False
    return fixed(first) == fixed(second)


def _error(rival: Rival) -> float:
    """The deviation of the prediction from the call's typical time."""
    entry, (low, high) = rival.entry, rival.interval or _band(rival)
    shape = tuple(rival.call.get(dim) for dim in entry.dims) if entry.exact else ()
    exact = next((each for each in entry.exact if each.shape == shape), None)
    if exact and exact.count > 1 and not entry.choices:
        return exact.deviation / exact.seconds / math.sqrt(exact.count)
    if entry.error is None or not entry.error.median:
        return _deviation(math.sqrt(high / low) - 1, 0.9)
    usual = max(_deviation(entry.error.median, 0.5), _deviation(entry.tie_margin or 0.0))
    return usual * _widening(entry, (low, high))


def _band(rival: Rival) -> tuple[float, float]:
    """The entry's interval for calls of this length."""
    reached = [band.interval for band in rival.entry.bands if band.start <= rival.seconds]
    return reached[-1] if reached else rival.entry.interval


def _widening(entry: Entry, interval: tuple[float, float]) -> float:
    """An entry states its errors for a typical size. At another they follow the interval."""
    usual = math.log(entry.interval[1] / entry.interval[0])
    return math.log(interval[1] / interval[0]) / usual if usual else 1.0


def _deviation(margin: float, share: float = 0.95) -> float:
    """That of a logarithm which stays within the relative margin in this share of cases."""
    return math.log1p(margin) / _deviations_holding(share)


@cache
def _deviations_holding(share: float) -> float:
    return math.log(ratio_interval([0.0], 1.0, confidence=share).high)
