"""Non-negative coefficients that minimise a robust loss on the logarithm of the time.

Times span many orders of magnitude, so only relative error is meaningful. The logarithm treats
twice too slow and twice too fast alike. It is minimised by Gauss-Newton steps, each a
non-negative least-squares problem, with Cauchy weights that take the pull out of outliers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import nnls

from perfcal_runtime.models.formula import Floats, term_values
from perfcal_runtime.models.schema import Spread, Term

_MAD_TO_DEVIATION = 1.4826
_OUTLIER_DEVIATIONS = 6.0  # a residual this large counts half
_LEAST_OUTLIER = 0.12  # however well the rest fit, a smaller residual is no outlier
_STEPS = 12
_CONVERGED = 1e-3
_LEAST_SHARE = 1e-4  # of the measured time: keeps the logarithm finite where no term reaches


class System(NamedTuple):
    """`matrix @ coefficients = target`, in the least-squares sense."""

    matrix: Floats
    target: Floats


def spread(errors: ArrayLike) -> Spread:
    """The median and 95th percentile of the magnitudes of relative errors."""
    median, p95 = np.quantile(np.abs(errors), [0.5, 0.95])
    return Spread(median=float(median), p95=float(p95))


def balanced(seconds: Floats, count: int) -> NDArray[np.intp]:
    """At most `count` rows, drawn repeatably, and evenly from each doubling of the time.

    Cheap shapes are many, and would otherwise outvote the few that set the leading coefficient.
    """
    order = np.random.default_rng(0).permutation(len(seconds))
    octave = np.floor(np.log2(seconds[order]))
    by_octave = np.argsort(octave, kind="stable")
    octave = octave[by_octave]
    rank = np.arange(len(seconds)) - np.searchsorted(octave, octave)
    return np.sort(order[by_octave[np.argsort(rank, kind="stable")[:count]]])


def deviation(residuals: Floats) -> float:
    """The standard deviation of residuals about zero, unmoved by outliers."""
    magnitudes = np.sort(np.abs(residuals))
    return _MAD_TO_DEVIATION * float(magnitudes[len(magnitudes) // 2])


def _outlier_scale(residuals: Floats) -> float:
    return max(_OUTLIER_DEVIATIONS * deviation(residuals), _LEAST_OUTLIER)


def trust(residuals: Floats) -> Floats:
    """A weight for each residual: near 1 for an ordinary one, near 0 for an outlier."""
    return 1 / (1 + (residuals / _outlier_scale(residuals)) ** 2)


def loss(residuals: Floats, reference: Floats) -> float:
    """What `trust` minimises: the mean square, but for outliers on the scale of `reference`."""
    scale = _outlier_scale(reference)
    return scale**2 * float(np.log1p((residuals / scale) ** 2).mean()) + 1e-12


def positive(fitted: Floats, seconds: Floats) -> Floats:
    """Fitted times that are safe to divide by."""
    return np.maximum(fitted, _LEAST_SHARE * seconds)


def log_residuals(
    terms: Sequence[Term], shapes: Mapping[str, ArrayLike], seconds: Floats
) -> Floats:
    """What a correction is fitted to: the logarithm of measured time over the polynomial's."""
    return np.log(seconds / positive(term_values(terms, shapes).sum(axis=1), seconds))


def linearised(values: Floats, seconds: Floats, weights: Floats, fitted: Floats) -> System:
    """The robust problem near the times `fitted`, for terms with these values."""
    fitted = positive(fitted, seconds)
    residuals = np.log(seconds / fitted)
    root = np.sqrt(weights * trust(residuals))
    return System(values * (root / fitted)[:, None], root * (1 + residuals))


def non_negative(system: System) -> Floats:
    """The least-squares solution among those with no negative coefficient."""
    norms = np.sqrt(np.einsum("ij,ij->j", system.matrix, system.matrix))
    norms[norms == 0] = 1
    solution: Floats = nnls(system.matrix / norms, system.target, maxiter=50 * len(norms))[0]
    solution /= norms
    return solution


def first_guess(values: Floats, seconds: Floats) -> Floats:
    """Coefficients that outliers cannot move: each term nearly as large as the times allow."""
    shares = np.quantile(values / seconds[:, None], 0.9, axis=0)
    guess = np.divide(1, shares, out=np.zeros(len(shares)), where=shares > 0)
    scaled: Floats = guess * np.median(seconds / positive(values @ guess, seconds))
    return scaled


def solve(values: Floats, seconds: Floats, weights: Floats, start: Floats | None = None) -> Floats:
    """The coefficient of each column of `values`."""
    coefficients = first_guess(values, seconds) if start is None else start
    fitted = positive(values @ coefficients, seconds)
    for _ in range(_STEPS):
        step = non_negative(linearised(values, seconds, weights, fitted))
        # The linearisation fails for a time that falls to a small part of itself: go half way.
        overshoots = (values @ step < 0.3 * values @ coefficients).any()
        coefficients = (coefficients + step) / 2 if overshoots else step
        previous, fitted = fitted, positive(values @ coefficients, seconds)
        if np.abs(fitted / previous - 1).max() < _CONVERGED:
            break
    return coefficients
