"""Prediction error on published GPU gemm tables, with a random fifth of the shapes held out.

The figures depend on no clock. Every table gets the same settings.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from baselines import boosted, figures, percentages

import perfcal

TARGET = (0.024, 0.135)


def held_out_error(table: pd.DataFrame, seed: int) -> np.ndarray:
    """Our figures, then those of scikit-learn's trees."""
    shape = table.groupby(["m", "n", "k"], sort=False).ngroup().to_numpy()
    count = shape.max() + 1
    out = (np.random.default_rng(seed).permutation(count) < count // 5)[shape]
    model = perfcal.fit_tables(table[~out], kernel="sgemm", device="cuda").model
    test = table[out]
    predicted = model.predict("sgemm", device="cuda", m=test.m, n=test.n, k=test.k)
    train, dims = table[~out], ["m", "n", "k"]
    peer = boosted("gemm", train[dims], train.time_s.to_numpy(), test[dims])
    return np.array([figures(each, test.time_s) for each in (predicted, peer)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "shared" / "data" / "gemm-tables"
    parser.add_argument("folder", nargs="?", type=Path, default=default, help="of CSV tables")
    parser.add_argument("--draws", type=int, default=3, help="of the held-out fifth")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.csv"))
    if not paths:
        parser.error(f"{options.folder} holds no CSV table")
    rows = []
    print(f"{'median / p95':24}{'perfcal':>20}{'scikit-learn':>20}")
    for path in paths:
        table = pd.read_csv(path)
        rows.append(np.mean([held_out_error(table, seed) for seed in range(options.draws)], axis=0))
        pairs = "".join(f"{percentages(pair):>20}" for pair in rows[-1])
        print(f"{path.stem:24}{pairs}", flush=True)
    ours, peer = np.mean(rows, axis=0)
    print(f"{'mean':24}{percentages(ours):>20}{percentages(peer):>20}")
    for label, found, target in zip(("median", "p95"), ours, TARGET, strict=True):
        print(f"{label} {found:.2%}, target {target:.1%}: {'met' if found <= target else 'MISSED'}")


if __name__ == "__main__":
    main()
