"""The Gaussian process that corrects the polynomial of a small table.

It is the sum of two layers. A broad one follows trends in the logarithms of the dimensions. A fine
one follows local quirks, and also sees whether each dimension is aligned. Borrowed points lie at a
fitted distance from the variant's own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve

from perfcal.fit import linear
from perfcal.fit.gaussian_process import Hyperparameter, Layer, ScaledFeature, fit_process
from perfcal.fit.points import Points
from perfcal_runtime.models.formula import Floats, monomial_values
from perfcal_runtime.models.schema import Correction, Factor, Term

_LEAST_SHAPES = 20  # fewer cannot set a length scale for each feature
_MOST_CENTRES = 160  # bounds the size of a model and the time of a prediction
_LEAST_DEVIATION = 1e-3  # a polynomial this close needs no correction
_LEAST_GAIN = 0.05  # the part of the left-out error that a correction must remove
_CLIP = 8.0  # deviations; keeps one outlier from setting the process's amplitude
_ALIGNMENTS = (4, 32, 128, 1024)  # a vector register, a GPU's warp and its tile, a memory page

# Priors. Amplitudes are parts of the residuals' deviation; scales are per doubling of a dimension.
_NOISE = Hyperparameter("noise", 0.55, 0.6)
_LENDER = "the lender"  # a column; no dimension has a space in its name
_VARIANT = ScaledFeature(Hyperparameter("variant", 1.2, 0.6), _LENDER)  # a correlation of 2/3
_AMPLITUDE, _BROAD_SCALE, _FINE_SCALE, _MARK_SCALE = 0.7, 0.3, 2.0, 0.3
_SCALE_WIDTH = 1.2


def _marks(points: Points) -> Iterator[Factor]:
    """Yes-or-no properties of a shape that split these points into two sizeable parts."""
    marks = [Factor(dims=(d,), op="ragged", block=b) for d in points.dims for b in _ALIGNMENTS]
    shares = monomial_values([(mark,) for mark in marks], points.shapes).mean(axis=0)
    return (mark for mark, share in zip(marks, shares, strict=True) if 0.1 <= share <= 0.9)


def _layers(points: Points, sizes: Sequence[Factor]) -> list[Layer]:
    def layer(name: str, priors: dict[Factor, float]) -> Layer:
        features = [
            ScaledFeature(Hyperparameter(f"{name} {factor}", prior, _SCALE_WIDTH), factor)
            for factor, prior in priors.items()
        ]
        variant = [] if points.own.all() else [_VARIANT]
        return Layer(Hyperparameter(name, _AMPLITUDE, _NOISE.width), features + variant)

    fine = dict.fromkeys(sizes, _FINE_SCALE) | dict.fromkeys(_marks(points), _MARK_SCALE)
    return [layer("broad", dict.fromkeys(sizes, _BROAD_SCALE)), layer("fine", fine)]


def fit_corrections(points: Points, terms: Sequence[Term]) -> tuple[Correction, ...]:
    """A correction to `terms` for each layer, or none unless they clearly lower left-out error."""
    residuals = linear.log_residuals(terms, points.shapes, points.seconds)
    unit = max(linear.deviation(residuals), float(np.quantile(np.abs(residuals), 0.9)) / 1.645)
    sizes = [Factor(dims=(dim,), op="log") for dim, x in points.shapes.items() if np.ptp(x) > 0]
    if len(points) < _LEAST_SHAPES or unit < _LEAST_DEVIATION or not sizes:
        return ()
    table = pd.DataFrame(points.shapes).assign(**{_LENDER: points.lender.astype(str)})
    residuals = np.clip(residuals / unit, -_CLIP, _CLIP)
    core = points.sample(_MOST_CENTRES)
    centres, noises = table.iloc[core], {_NOISE: np.eye(len(core))}
    process = fit_process(_layers(points, sizes), centres, residuals[core], noises)
    covariance, noise = process.covariance(table)[:, core], process.given[_NOISE] ** 2
    weights, left_out = _posterior(covariance, covariance[core], residuals, noise)
    if np.abs(left_out).mean() > (1 - _LEAST_GAIN) * np.abs(residuals).mean():
        return ()
    return process.corrections(centres, unit * weights, {_LENDER: "0"}, points.range)


def _posterior(
    covariance: Floats, among_centres: Floats, residuals: Floats, noise: float
) -> tuple[Floats, Floats]:
    """The weight of each centre, and each point's residual when it is left out.

    A point that its neighbours contradict is an outlier, and is given more noise.
    """
    prior = among_centres + 1e-6 * among_centres[0, 0] * np.eye(len(among_centres))
    precision = np.full(len(residuals), 1 / noise)
    for _ in range(2):
        weighted = covariance.T * precision
        gain = cho_solve(cho_factor(weighted @ covariance + prior), weighted)
        weights = gain @ residuals
        freedom = np.maximum(1 - np.einsum("ij,ji->i", covariance, gain), 1e-6)
        left_out = (residuals - covariance @ weights) / freedom
        precision = linear.trust(left_out * np.sqrt(freedom)) / noise
    return weights, left_out
