"""The one rule for whether two times differ: an interval for their ratio, and a verdict on that."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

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
    logs: Iterable[float], floor: float, *, confidence: float = 0.95, trim: float = 0.0
) -> RatioInterval:
    """The ratio that some log ratios estimate, with its interval.

    The margin has two parts, which add in quadrature. One is the ratios' own scatter, by Student's
    t for a trimmed mean (Tukey and McLaughlin, 1963). A single ratio shows no scatter.

    floor: the standard deviation of what the ratios have in common, and more of them would not
        average out, such as the difference between one run and the next.
    trim: the share that is left out at each end, where single ratios may have been disturbed.
    """
    ordered = sorted(logs)
    cut = int(trim * len(ordered))
    kept = ordered[cut : len(ordered) - cut]
    middle, margin = math.fsum(kept) / len(kept), _quantile(confidence, math.inf) * floor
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
