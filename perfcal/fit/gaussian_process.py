"""A Gaussian process whose covariance is a sum of layers, each stored as a `Correction`.

A layer is a Matern 3/2 kernel on scaled features. Each amplitude and scale has a log-normal prior,
so that a few points cannot drive it to an extreme. scikit-learn gives the marginal likelihood.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from perfcal_runtime.models.formula import Floats, monomial_values, similarity
from perfcal_runtime.models.schema import Correction, Factor, Range, Term

_EVALUATIONS = 30  # of the likelihood; bounds the time of a fit
_MOST_WIDTHS = 4  # between a parameter and its prior


class Hyperparameter(NamedTuple):
    """An amplitude or a scale. Features with equal parameters share one value."""

    name: str
    prior: float
    width: float  # the deviation of its logarithm; zero fixes it


class ScaledFeature(NamedTuple):
    """A factor of a dimension, or else a column of words, any two of which lie 1 apart."""

    scale: Hyperparameter
    of: Factor | str

    def values(self, table: pd.DataFrame) -> Floats:
        """A row for each point. Words take a column each."""
        if isinstance(self.of, str):
            return np.asarray(pd.get_dummies(table[self.of]).to_numpy(float) / 2**0.5)
        return monomial_values([(self.of,)], {dim: table[dim] for dim in self.of.dims})


class Layer(NamedTuple):
    amplitude: Hyperparameter
    features: Sequence[ScaledFeature]


class _Centres:
    """The points that a layer can tell apart. They are often far fewer than all points."""

    def __init__(self, layer: Layer, table: pd.DataFrame) -> None:
        values = [feature.values(table) for feature in layer.features]
        self.values, self.rows, centre_of = np.unique(
            np.hstack(values), axis=0, return_index=True, return_inverse=True
        )
        self.centre_of = centre_of.ravel()
        self._scales = [
            feature.scale for feature, x in zip(layer.features, values, strict=True) for _ in x.T
        ]
        self.parameters = [layer.amplitude, *self._scales]

    def scales(self, given: Mapping[Hyperparameter, float]) -> Floats:
        return np.array([given[scale] for scale in self._scales])

    def between_points(self, between_centres: Floats) -> Floats:
        return between_centres[self.centre_of].take(self.centre_of, axis=1)


class Process(NamedTuple):
    """Layers, and the value of each parameter."""

    layers: Sequence[Layer]
    given: Mapping[Hyperparameter, float]

    def covariance(self, table: pd.DataFrame) -> Floats:
        """That of the layers, without noise, between all of these points."""
        total = np.zeros((len(table), len(table)))
        for layer in self.layers:
            centres = _Centres(layer, table)
            placed = centres.values * centres.scales(self.given)
            variance = self.given[layer.amplitude] ** 2
            total += centres.between_points(variance * similarity(cdist(placed, placed)))
        return total

    def corrections(
        self, table: pd.DataFrame, weights: Floats, words: Mapping[str, str], bounds: Range
    ) -> tuple[Correction, ...]:
        """The layers with a weight at each point, as a variant with these `words` sees them."""
        found = []
        for layer in self.layers:
            centres, terms, columns = _Centres(layer, table), [], []
            for feature in layer.features:
                scale = float(f"{self.given[feature.scale]:.5g}")
                if isinstance(feature.of, str):  # any other word lies at a constant distance
                    terms.append(Term(coefficient=0.0))
                    columns.append(scale * (table[feature.of] != words.get(feature.of, "")))
                else:
                    terms.append(Term(coefficient=scale, factors=(feature.of,)))
                    columns.append(scale * feature.values(table))
            summed = self.given[layer.amplitude] ** 2 * np.bincount(centres.centre_of, weights)
            placed = np.column_stack(columns)[centres.rows]
            found.append(
                Correction(
                    features=tuple(terms),
                    centres=tuple(map(tuple, placed.round(6).tolist())),
                    weights=tuple(summed.round(7).tolist()),
                    range=bounds,
                )
            )
        return tuple(found)


def fit_process(
    layers: Sequence[Layer],
    table: pd.DataFrame,
    residuals: Floats,
    noises: Mapping[Hyperparameter, Floats],
) -> Process:
    """The most probable process. Each noise is a covariance, times the square of its parameter."""
    # The import takes up to a second, which a fit with no Gaussian process should not pay.
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    all_centres = [_Centres(layer, table) for layer in layers]
    parameters = list(dict.fromkeys([*noises, *(p for c in all_centres for p in c.parameters)]))
    priors, widths = np.array([(np.log(p.prior), p.width) for p in parameters]).T

    class Covariance(kernels.Kernel):  # type: ignore[misc]
        """A sum of scikit-learn's kernels could share no scale, and copies its gradient often."""

        hyperparameter_values = kernels.Hyperparameter(
            "values", "numeric", (1e-9, 1e9), len(parameters)
        )

        def __init__(self, values: Floats) -> None:
            self.values = values

        def __call__(self, X: Floats, Y: None = None, eval_gradient: bool = False) -> Any:
            given = dict(zip(parameters, self.values, strict=True))
            total, slopes = _with_slopes(kernels.Matern, all_centres, noises, given)
            return (total, slopes.T) if eval_gradient else total

        def diag(self, X: Floats) -> Floats:
            return np.diag(self(X))

        def is_stationary(self) -> bool:
            return False

    def most_probable(likelihood: Any, start: Floats, bounds: Floats) -> tuple[Floats, float]:
        def posterior(steps: Floats) -> tuple[float, Floats]:
            value, gradient = likelihood(priors + widths * steps)
            return value + steps @ steps / 2, widths * gradient + steps

        found = minimize(
            posterior,
            np.zeros(len(priors)),
            jac=True,
            bounds=[(-_MOST_WIDTHS, _MOST_WIDTHS)] * len(priors),
            options={"maxfun": _EVALUATIONS, "ftol": 1e-4},
        )
        return priors + widths * found.x, found.fun

    regressor = GaussianProcessRegressor(Covariance(np.exp(priors)), optimizer=most_probable)
    values = regressor.fit(np.arange(len(table))[:, None], residuals).kernel_.values
    return Process(layers, dict(zip(parameters, values.tolist(), strict=True)))


def _with_slopes(
    matern: Any,
    all_centres: Sequence[_Centres],
    noises: Mapping[Hyperparameter, Floats],
    given: Mapping[Hyperparameter, float],
) -> tuple[Floats, Floats]:
    """The covariance, and its derivative by the logarithm of each parameter in `given`."""
    total = np.sum([given[each] ** 2 * noise for each, noise in noises.items()], axis=0)
    slopes = np.zeros((len(given), *total.shape))
    slope_by = dict(zip(given, slopes, strict=True))
    for each, noise in noises.items():
        slope_by[each] += 2 * given[each] ** 2 * noise
    for centres in all_centres:
        amplitude, *scales = centres.parameters
        # scikit-learn multiplies distances by the root of 3 over a length scale.
        kernel = matern(3**0.5 / centres.scales(given), nu=1.5)
        similar, by_length = kernel(centres.values, eval_gradient=True)
        covariance = centres.between_points(given[amplitude] ** 2 * similar)
        total += covariance
        slope_by[amplitude] += 2 * covariance
        for scale, slope in zip(scales, by_length.T, strict=True):
            slope_by[scale] -= centres.between_points(given[amplitude] ** 2 * slope.T)
    return total, slopes
