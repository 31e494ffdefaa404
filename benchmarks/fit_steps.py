"""How far a calibration's predictions jump between neighbouring sizes.

For each entry, one size of a random shape grows by 1%, and by at least 1. Sizes start at 32, so
that the work grows by a tenth at most. Steps that the library really has, where it changes its
algorithm, count too, so the share is an upper bound on the false ones. No timing is taken.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from harness import verdict

from perfcal_runtime.models import Cost, load_model
from perfcal_runtime.models.schema import Entry

SMALLEST, PAIRS, LIMIT = 32, 20_000, 1.25


def steps_of(entry: Entry, rng: np.random.Generator) -> np.ndarray:
    """The larger prediction over the smaller, for each pair of neighbouring shapes."""
    grown = rng.integers(len(entry.dims), size=PAIRS)
    shapes, neighbours = {}, {}
    for index, dim in enumerate(entry.dims):
        logs = rng.uniform(np.log(SMALLEST), np.log(entry.range[dim][1] / 1.01), PAIRS)
        shapes[dim] = np.floor(np.exp(logs))
        neighbours[dim] = np.where(grown == index, np.ceil(shapes[dim] * 1.01), shapes[dim])
    cost = Cost(entry)
    return np.exp(np.abs(np.log(cost.predict(neighbours) / cost.predict(shapes))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[1] / "calibrations" / "example"
    parser.add_argument("model", nargs="?", type=Path, default=default)
    rng, shares = np.random.default_rng(0), []
    for entry in load_model(parser.parse_args().model).file.entries:
        # The sizes of QR's kernels constrain each other, so most random shapes are no valid calls.
        if "ib" not in entry.dims:
            steps = steps_of(entry, rng)
            shares.append(1000 * np.mean(steps >= LIMIT))
            name = " ".join([entry.kernel, *entry.variant.values()])
            print(f"{name:<16} {shares[-1]:5.2f} in 1,000, the largest {steps.max() - 1:.0%}")
    print(verdict("steps of 25% or more in 1,000", float(np.mean(shares)), at_most=1))


if __name__ == "__main__":
    main()
