"""The one rule for whether two times differ: an interval for their ratio, and a verdict on that."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple, Self

from perfcal_runtime.errors import InputError

Verdict = Literal["slower", "faster", "same", "undecided"]

#: Where no limit is given, times count as the same if they certainly differ by less than this.
DEFAULT_TOLERANCE = 0.1
_WIDEST_MARGIN = 50.0


class RatioInterval(NamedTuple):
    """A new time over an old one, so above 1 is slower."""

    ratio: float
    low: float
    high: float

    @property
    def significant(self) -> bool:
        return self.low > 1 or self.high < 1

    def verdict(self, tolerance: float = DEFAULT_TOLERANCE) -> Verdict:
        """`same` needs a whole interval within the tolerance, and `undecided` has a wider one."""
        if self.significant:
            return "slower" if self.ratio > 1 else "faster"
        return "same" if max(self.high, 1 / self.low) <= 1 + tolerance else "undecided"


def ratio_interval(
    logs: Iterable[float],
    floor: float,
    *,
    freedom: float = math.inf,
    confidence: float = 0.95,
    trim: float = 0.0,
) -> RatioInterval:
    """The ratio that some log ratios estimate, with its interval.

    The margin has two parts, which add in quadrature. One is the ratios' own scatter, by Student's
    t for a trimmed mean (Tukey and McLaughlin, 1963). A single ratio shows no scatter.

    floor: the standard deviation of what the ratios have in common, and more of them would not
        average out, such as the difference between one run and the next.
    freedom: the floor's degrees of freedom, if it is itself an estimate from few values.
    trim: the share that is left out at each end, where single ratios may have been disturbed.
    """
    ordered = sorted(logs)
    cut = int(trim * len(ordered))
    kept = ordered[cut : len(ordered) - cut]
    middle, margin = math.fsum(kept) / len(kept), _quantile(confidence, freedom) * floor
    if len(kept) > 1:
        winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
        mean = math.fsum(winsorised) / len(winsorised)
        squares = math.fsum((each - mean) ** 2 for each in winsorised)
        error = math.sqrt(squares / (len(kept) * (len(kept) - 1)))
        margin = math.hypot(margin, _quantile(confidence, len(kept) - 1) * error)
    margin = min(margin, _WIDEST_MARGIN)
    return RatioInterval(*(math.exp(middle + side * margin) for side in (0, -1, 1)))


@cache
def _quantile(confidence: float, freedom: float) -> float:
    from scipy import stats  # half a second, which a single prediction does not need

    return float(stats.t.ppf((1 + confidence) / 2, freedom))


class Limit(float):
    """A limit on a relative change, given as a percentage such as `10%` or as a fraction."""

    def __new__(cls, given: float | str) -> Self:
        text = str(given).strip()
        try:
            fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            fraction = math.nan
        if not 0 <= fraction < math.inf:
            raise InputError(f"expected a limit such as 10% or 0.1, got {text!r:.40}")
        if fraction > 1 and not text.endswith("%") and not isinstance(given, Limit):
            raise InputError(
                f"a limit of {fraction:g} is a fraction, and would allow {100 * fraction:g}%; "
                f"write a percentage, such as {fraction:g}%"
            )
        return super().__new__(cls, fraction)

    @property
    def text(self) -> str:
        return f"{100 * self:g}%"
