"""The process finds what made its data, and its stored layers predict what it does."""

import msgspec
import numpy as np
import pandas as pd
import pytest

from perfcal.fit.gaussian_process import Hyperparameter, Layer, Process, ScaledFeature, fit_process
from perfcal_runtime.models.formula import Formula
from perfcal_runtime.models.schema import Factor
from support.made_up import entry

AMPLITUDE, NOISE = Hyperparameter("amplitude", 0.2, 1.0), Hyperparameter("noise", 0.1, 1.0)
BY_N = ScaledFeature(Hyperparameter("n", 0.5, 1.0), Factor(dims=("n",), op="log"))
BY_WAY = ScaledFeature(Hyperparameter("way", 0.5, 1.0), "way")
FIXED = ScaledFeature(Hyperparameter("fixed", 0.01, 0.0), Factor(dims=("n",), op="ragged", block=4))
LAYERS = [Layer(AMPLITUDE, [BY_N, BY_WAY, FIXED])]
TABLE = pd.DataFrame({"n": np.arange(80) * 12 + 9.0, "way": ["rows", "tiles"] * 40})


@pytest.mark.parametrize("ways_differ", [False, True])
def test_the_noise_and_the_distance_between_words_are_found(ways_differ):
    signs = np.where(ways_differ & (TABLE.way == "rows"), -1, 1)
    noise = np.random.default_rng(0).normal(0, 0.02, len(TABLE))
    residuals = 0.3 * signs * np.sin(np.log2(TABLE.n.to_numpy())) + noise
    given = fit_process(LAYERS, TABLE, residuals, {NOISE: np.eye(len(TABLE))}).given
    assert given[NOISE] == pytest.approx(0.02, rel=0.25)
    assert given[BY_WAY.scale] > 1 if ways_differ else given[BY_WAY.scale] < 0.1
    assert given[FIXED.scale] == pytest.approx(0.01)


@pytest.mark.parametrize("way", ["rows", "tiles"])
def test_the_stored_layers_give_a_variant_the_mean_of_the_process(way):
    process = Process(LAYERS, {AMPLITUDE: 0.3, BY_N.scale: 2, BY_WAY.scale: 0.7, FIXED.scale: 0.1})
    table = pd.concat([TABLE, TABLE[:9]])  # equal points share a centre
    weights = np.random.default_rng(0).normal(size=len(table))
    corrections = process.corrections(table, weights, {"way": way}, {"n": (1, 1000)})
    stored = msgspec.structs.replace(entry("own", slope=1.0, fixed=0.0), corrections=corrections)
    own, n = (table.way == way).to_numpy(), table.n.to_numpy()
    found = np.log(Formula(stored).array([n[own]]) / n[own])
    assert found == pytest.approx(process.covariance(table)[own] @ weights, abs=1e-5)
    assert len(corrections[0].centres) == len(TABLE)
