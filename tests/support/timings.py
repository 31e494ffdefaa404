"""Synthetic sample tables with a known law, and models made from them."""

import numpy as np
import pandas as pd

from perfcal.fit.entries import fit_entries
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.models import Model
from perfcal_runtime.models.schema import VERSION, ModelFile


def gemm_law(m, n, k):
    return 5e-11 * m * n * k + 1e-9 * m * n + 4e-7


def random_shapes(count, *, dims="mnk", low=8, high=1024, seed=0):
    """Sizes spread evenly on a log scale, as an array for each dimension."""
    rng = np.random.default_rng(seed)
    return {d: np.exp(rng.uniform(np.log(low), np.log(high), count)).round() for d in dims}


def timed(law, shapes, *, kernel="dgemm", rounds=4, noise=0.02, seed=0, **columns):
    """A sample of each shape in each round, with log-normal noise."""
    table = pd.DataFrame({d: np.tile(x, rounds).astype(int) for d, x in shapes.items()})
    scatter = np.exp(noise * np.random.default_rng([seed, 1]).standard_normal(len(table)))
    table["time_s"] = np.tile(law(**shapes), rounds) * scatter
    table["round"] = np.repeat(np.arange(rounds), len(table) // rounds)
    return table.assign(**{"kernel": kernel, "device": "cpu", **columns})


def model_of(*entries, links=()):
    return Model(
        ModelFile(
            version=VERSION,
            created="2026-01-01T00:00:00Z",
            fingerprint=Fingerprint(),
            devices=(),
            links=tuple(links),
            entries=entries,
        )
    )


def fitted(samples, **options):
    return model_of(*fit_entries(samples, **options))


def errors(model, law, shapes, kernel="dgemm", **flags):
    return np.abs(model.predict(kernel, **shapes, **flags) / law(**shapes) - 1)
