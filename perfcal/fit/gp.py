"""A Gaussian process on what the polynomial leaves: the logarithm of measured over fitted time.

Operands outgrow one cache after another and libraries choose kernels by shape, which bends the
time in ways that no short polynomial follows. The process is the sum of two layers. A broad one
follows trends in the logarithms of the dimensions. A fine one follows local quirks, and also sees
whether each dimension is aligned. Every feature has its own length scale, fitted by likelihood.
Borrowed points are correlated with the variant's own by a factor that is fitted too, so they count
for as much as they have earned.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve, lapack
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from perfcal.fit import linear
from perfcal.fit.points import Indices, Points
from perfcal_runtime.models.formula import (
    Floats,
    monomial_values,
    similarity,
    term_values,
)
from perfcal_runtime.models.schema import Correction, Factor, Term

_LEAST_SHAPES = 20
_MOST_CENTRES = 160  # bounds the size of a model and the time of a prediction
_LEAST_DEVIATION = 1e-3  # a polynomial this close needs no correction
_LEAST_GAIN = 0.05  # the part of the left-out error that a correction must remove
_CLIP = 8.0  # deviations; keeps one outlier from setting the process's amplitude
_ALIGNMENTS = (4, 32, 128, 1024)  # a vector register, a GPU's warp and its tile, a memory page
_EVALUATIONS = 25

# Priors. Variances are parts of the residuals' own; scales are per doubling of a dimension.
_NOISE, _SIGNAL, _KINSHIP_ODDS = 0.3, 0.5, 2.0
_BROAD_SCALE, _FINE_SCALE, _MARK_SCALE = 0.3, 2.0, 0.3
_PRIOR_WIDTH = 1.2  # of each parameter's logarithm


@dataclass(frozen=True)
class _Layer:
    variance: float
    scales: Floats  # of as many features as it sees, from the first

    def place(self, features: Floats) -> Floats:
        return features[:, : len(self.scales)] * self.scales


@dataclass(frozen=True)
class _Process:
    noise: float  # variance
    kinship: float  # the correlation between variants at one shape
    layers: tuple[_Layer, ...]


class _Likelihood:
    """The negative logarithm of the parameters' posterior density, and its gradient."""

    def __init__(self, features: Floats, sizes: int, residuals: Floats, lender: Indices) -> None:
        """The first `sizes` features are logarithms of sizes, and the rest are 0 or 1."""
        gaps = (features.T[:, :, None] - features.T[:, None, :]) ** 2
        self._gaps = gaps.reshape(len(gaps), -1)
        self._strangers = 1.0 * (lender[:, None] != lender).ravel()
        self._residuals = residuals
        broad = [_SIGNAL, *[_BROAD_SCALE] * sizes]
        fine = [_SIGNAL, *[_FINE_SCALE] * sizes, *[_MARK_SCALE] * (len(gaps) - sizes)]
        self._prior = np.log([_NOISE, _KINSHIP_ODDS, *broad, *fine])
        self._broad = len(broad)

    def best(self) -> _Process:
        found = minimize(
            self._evaluate,
            self._prior,
            jac=True,
            method="L-BFGS-B",
            bounds=[(centre - 5, centre + 4) for centre in self._prior],
            options={"maxfun": _EVALUATIONS, "ftol": 1e-3},
        )
        return self._process(found.x)

    def _process(self, logs: Floats) -> _Process:
        values = np.exp(logs)
        layers = tuple(_Layer(own[0], own[1:]) for own in np.split(values[2:], [self._broad]))
        return _Process(values[0], values[1] / (1 + values[1]), layers)

    def _evaluate(self, logs: Floats) -> tuple[float, Floats]:
        process, count = self._process(logs), len(self._residuals)
        decays, parts = [], []
        for layer in process.layers:
            distance = np.sqrt(layer.scales**2 @ self._gaps[: len(layer.scales)])
            decays.append(layer.variance * np.exp(-distance))
            parts.append((1 + distance) * decays[-1])
        related = 1 - (1 - process.kinship) * self._strangers
        signal = parts[0] + parts[1]
        covariance = (signal * related).reshape(count, count) + process.noise * np.eye(count)
        inverse, log_determinant = _inverse(covariance)
        solved = inverse @ self._residuals
        slope = (inverse - np.outer(solved, solved)) / 2
        gradient = [
            np.trace(slope) * process.noise,
            slope.ravel() @ (signal * self._strangers) * process.kinship * (1 - process.kinship),
        ]
        related *= slope.ravel()
        for layer, decay, part in zip(process.layers, decays, parts, strict=True):
            gradient.append(related @ part)
            gradient.extend(
                -(layer.scales**2) * (self._gaps[: len(layer.scales)] @ (related * decay))
            )
        offset = (logs - self._prior) / _PRIOR_WIDTH
        value = (solved @ self._residuals + log_determinant + offset @ offset) / 2
        return float(value), np.array(gradient) + offset / _PRIOR_WIDTH


def _inverse(matrix: Floats) -> tuple[Floats, float]:
    """The inverse of a positive definite matrix, and the logarithm of its determinant."""
    factor = lapack.dpotrf(matrix, lower=True)[0]
    root = lapack.dtrtri(factor, lower=True)[0]
    return root.T @ root, 2 * np.log(np.diag(factor)).sum()


def _marks(points: Points) -> Iterator[Factor]:
    """Yes-or-no properties of a shape that split these points into two sizeable parts."""
    marks = [Factor(dims=(d,), op="ragged", block=b) for d in points.dims for b in _ALIGNMENTS]
    shares = monomial_values([(mark,) for mark in marks], points.shapes).mean(axis=0)
    return (mark for mark, share in zip(marks, shares, strict=True) if 0.1 <= share <= 0.9)


def fit_corrections(points: Points, terms: Sequence[Term]) -> tuple[Correction, ...]:
    """A correction to `terms` for each layer, or none unless they clearly lower left-out error."""
    fitted = linear.positive(term_values(terms, points.shapes).sum(axis=1), points.seconds)
    residuals = np.log(points.seconds / fitted)
    unit = max(linear.deviation(residuals), float(np.quantile(np.abs(residuals), 0.9)) / 1.645)
    sizes = [Factor(dims=(dim,), op="log") for dim, x in points.shapes.items() if np.ptp(x) > 0]
    if len(points) < _LEAST_SHAPES or unit < _LEAST_DEVIATION or not sizes:
        return ()
    axes = [(factor,) for factor in (*sizes, *_marks(points))]
    features = monomial_values(axes, points.shapes)
    residuals = np.clip(residuals / unit, -_CLIP, _CLIP)
    core = points.sample(_MOST_CENTRES)
    process = _Likelihood(features[core], len(sizes), residuals[core], points.lender[core]).best()
    covariance = np.where(points.lender[:, None] == points.lender[core], 1, process.kinship) * sum(
        layer.variance * similarity(cdist(layer.place(features), layer.place(features[core])))
        for layer in process.layers
    )
    weights, left_out = _posterior(covariance, covariance[core], residuals, process.noise)
    if np.abs(left_out).mean() > (1 - _LEAST_GAIN) * np.abs(residuals).mean():
        return ()
    weights *= unit * np.where(points.own[core], 1, process.kinship)
    # Variants measured at one shape share a centre.
    centres, owner = np.unique(features[core], axis=0, return_inverse=True)
    merged = np.bincount(owner.ravel(), weights)
    return tuple(
        Correction(
            features=tuple(
                Term(coefficient=scale, factors=axis)
                for scale, axis in zip(layer.scales.tolist(), axes, strict=False)
            ),
            centres=tuple(map(tuple, layer.place(centres).round(5).tolist())),
            weights=tuple((layer.variance * merged).round(7).tolist()),
            range=points.range,
        )
        for layer in process.layers
    )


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
