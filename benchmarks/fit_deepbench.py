"""Prediction error on DeepBench's GPU tables: 5 folds grouped by shape, the mean over devices.

The figures depend on no clock. They do depend on which shapes share a fold, so they are given for
several draws of the folds, and the target is judged on their mean.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import baselines
import numpy as np
import pandas as pd
from baselines import figures, percentages

import perfcal

TARGET = (0.038, 0.22)
DIMS, FLAGS = ["m", "n", "k"], ["transa", "transb"]
BASELINES = {"a*bytes^b": baselines.power_of_bytes, "classic": baselines.classic}


def by_perfcal(train: pd.DataFrame, test: pd.DataFrame) -> pd.Series:
    model = perfcal.fit_tables(train, kernel="sgemm", device="cuda").model
    calls = test[DIMS + FLAGS].to_dict("records")
    return pd.Series([model.predict("sgemm", device="cuda", **c) for c in calls], test.index)


def cross_validated(table: pd.DataFrame, seed: int) -> dict[str, np.ndarray]:
    """Each method's figures. All variants of a shape are held out together."""
    shape = table.groupby(DIMS).ngroup()
    seconds = table.time_ms.to_numpy() / 1e3
    predicted = pd.DataFrame(np.nan, table.index, ["perfcal", *BASELINES])
    for held in np.array_split(np.random.RandomState(seed).permutation(shape.nunique()), 5):
        out = shape.isin(held).to_numpy()
        train, test = table[~out], table[out]
        predicted.loc[out, "perfcal"] = by_perfcal(train, test)
        for name, baseline in BASELINES.items():
            predicted.loc[out, name] = baseline("gemm", train[DIMS], seconds[~out], test[DIMS])
    return {name: figures(column, seconds) for name, column in predicted.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "shared" / "data" / "deepbench"
    parser.add_argument("folder", nargs="?", type=Path, default=default, help="of CSV tables")
    parser.add_argument("--quick", action="store_true", help="one table, one draw")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.csv"))[: 1 if options.quick else None]
    if not paths:
        parser.error(f"{options.folder} holds no CSV table")
    seeds = range(1 if options.quick else 3)
    results = {p.stem: [cross_validated(pd.read_csv(p), seed) for seed in seeds] for p in paths}
    methods = ["perfcal", *BASELINES]
    # Device, draw, method, then median and p95.
    errors = np.array([[[run[m] for m in methods] for run in runs] for runs in results.values()])
    rows = dict(zip(results, errors.mean(axis=1), strict=True))
    rows |= {f"all devices, draw {seed}": errors[:, seed].mean(axis=0) for seed in seeds}
    rows["mean"] = mean = errors.mean(axis=(0, 1))
    print(f"{'median / p95':24}" + "".join(f"{method:>20}" for method in methods))
    for name, row in rows.items():
        print(f"{name:24}" + "".join(f"{percentages(pair):>20}" for pair in row))
    for label, found, target in zip(("median", "p95"), mean[0], TARGET, strict=True):
        print(f"{label} {found:.1%}, target {target:.1%}: {'met' if found <= target else 'MISSED'}")
    for name, pair in zip(BASELINES, mean[1:], strict=True):
        print(f"p95 is {pair[1] / mean[0, 1]:.0f}x lower than {name}, target 5x")


if __name__ == "__main__":
    main()
