"""Prediction error on CPU tables from the C timer, small and large, beside scikit-learn's trees.

Small tables are drawn from 1,500 shapes, and are tested on the rest. The large table has about
60,000 shapes, and is tested on a fifth of them. Other work on a machine only slows a call, so the
truth is by default the least of a shape's rounds. Each method is fitted to that time, so that the
figures show the fit's error and not the machine's load.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import baselines
import c_timer
import numpy as np
import pandas as pd
from baselines import figures, percentages

import perfcal

#: For each table: the shapes to draw, the least and the largest size, and the rounds.
TABLES = {
    "dgemm": (1500, 8, 1024, 8),
    "dtrsm": (1500, 8, 1024, 8),
    "dgemm_large": (66000, 4, 512, 2),
}


def measure(name: str, path: Path) -> None:
    count, low, high, rounds = TABLES[name]
    kernel = name.removesuffix("_large")
    dims = list(c_timer.DIMS[kernel[1:]])
    logs = np.random.default_rng(1).uniform(np.log(low), np.log(high), (count, len(dims)))
    shapes = pd.DataFrame(np.rint(np.exp(logs)).astype(int), columns=dims).drop_duplicates()
    rows = c_timer.time_shapes(kernel, shapes, cold=False, rounds=rounds)
    table = pd.concat(shapes.assign(round=i, time_s=row) for i, row in enumerate(rows))
    table.to_csv(path, index=False)


def compare(name: str, path: Path, fitted: int, seeds: range, quantile: float) -> None:
    table, kernel = pd.read_csv(path), name.removesuffix("_large")
    dims = [dim for dim in "mnk" if dim in table]
    truth = table.groupby(dims).time_s.quantile(quantile).reset_index()
    fitted = len(truth) * 4 // 5 if name.endswith("_large") else fitted
    ours, peer, seconds = [], [], []
    for seed in seeds:
        drawn = truth.iloc[np.random.default_rng(seed).permutation(len(truth))]
        train, test = drawn[:fitted], drawn[fitted:]
        started = time.process_time()
        model = perfcal.fit_tables(train, kernel=kernel, device="cpu").model
        seconds.append(time.process_time() - started)
        ours.append(figures(model.predict(kernel, **{d: test[d] for d in dims}), test.time_s))
        predicted = baselines.boosted(kernel[1:], train[dims], train.time_s.to_numpy(), test[dims])
        peer.append(figures(predicted, test.time_s))
    pairs = "".join(f"{percentages(np.mean(each, axis=0)):>18}" for each in (ours, peer))
    print(f"{name:14}{fitted:>8}{pairs}{np.median(seconds):>10.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(tempfile.gettempdir()) / "perfcal-cpu-tables"
    parser.add_argument(
        "--tables", type=Path, default=default, help="a folder; absent ones are timed"
    )
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--shapes", type=int, default=300, help="in a small table")
    parser.add_argument("--draws", type=int, default=10, help="of each small table")
    parser.add_argument("--quantile", type=float, default=0, help="of the rounds, as the truth")
    options = parser.parse_args()
    options.tables.mkdir(parents=True, exist_ok=True)
    paths = {name: options.tables / f"{name}.csv" for name in options.only}
    for name, path in paths.items():
        if not path.exists():
            measure(name, path)
    print(f"{'median / p95':14}{'shapes':>8}{'perfcal':>18}{'scikit-learn':>18}{'our fit':>12}")
    for name, path in paths.items():
        draws = range(1 if name.endswith("_large") else options.draws)
        compare(name, path, options.shapes, draws, options.quantile)


if __name__ == "__main__":
    main()
