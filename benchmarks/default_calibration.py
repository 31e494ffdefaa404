"""Error of every model of a default calibration, against the C timer in a later pass.

`timer.c` times other, log-uniform shapes in 8..1024, cold and on all cores. The truth is the
median of each shape's rounds. A shared machine changes speed between the passes, so the error is
also given with one common factor removed: the median of predicted over measured time.

A short cold call has no one time. `--conditions` also times gemm and trsm in other places and
after other work, and shows how far the C timer then lies from itself.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import c_timer
import numpy as np
import pandas as pd
from baselines import percentages
from fit_cpu import calibrate, figures
from harness import verdict

from perfcal.report.summary import verdict_sentence
from perfcal_runtime import load_model
from perfcal_runtime.models import Model
from perfcal_runtime.models.schema import Entry

ROUNDS, SHAPES = 16, 300
MAIN = ("sgemm", "dgemm", "strsm", "dtrsm")
CONDITIONS: dict[str, dict[str, Any]] = {
    "the same again": {},
    "after dense arithmetic": {"ramped": True},
    "ld 1200": {"ld": 1200},
    "ld 4100": {"ld": 4100},
}


def timed(entry: Entry, seed: int, **conditions: Any) -> tuple[pd.DataFrame, np.ndarray]:
    shapes = c_timer.log_uniform_shapes(entry.kernel, SHAPES, seed + 99)
    options = {"cold": True, "rounds": ROUNDS, "variant": entry.variant} | conditions
    return shapes, c_timer.time_shapes(entry.kernel, shapes, **options)


def less_common_factor(ratios: np.ndarray) -> tuple[float, float]:
    return figures(ratios / np.median(ratios))


def judge(model: Model, entry: Entry, shapes: pd.DataFrame, rounds: np.ndarray) -> dict[str, float]:
    sizes, truth = {dim: shapes[dim].to_numpy() for dim in shapes}, np.median(rounds, axis=0)
    seconds, low, high, _ = model.estimate(entry.kernel, **entry.variant, **sizes)
    inside = (rounds >= low) & (rounds <= high)
    names = "as is", "as is, p95", "median", "p95", "stated", "stated, p95"
    stated = entry.error.median, entry.error.p95
    errors = *figures(seconds / truth), *less_common_factor(seconds / truth), *stated
    parts = {"inside, under 10 us": truth < 1e-5, "inside, over 1 ms": truth > 1e-3}
    held = {name: inside[:, part].mean() if part.any() else np.nan for name, part in parts.items()}
    return dict(zip(names, errors, strict=True)) | held


def show(name: str, rows: pd.DataFrame) -> None:
    """`rows` has a figure in each column, and is indexed by kernel and variant."""
    print(f"\n{name}, in percent:\n{(100 * rows).round(1).to_string()}")
    main, mean = rows.groupby(level=0).first().loc[list(MAIN)], rows.mean()
    print(f"  The mean of all models as they are: {percentages([*mean.iloc[:2]])}")
    for kernel, row in main.iterrows():
        print(verdict(f"{kernel}, median", row["median"], at_most=0.03))
        print(verdict(f"{kernel}, p95", row["p95"], at_most=0.1))
    print(verdict("all models, median", mean["median"], at_most=0.04))
    print(verdict("all models, p95", mean["p95"], at_most=0.15))
    print(verdict("in the interval under 10 us", mean["inside, under 10 us"], at_least=0.88))


def other_conditions(model: Model, seed: int) -> None:
    print("\nWith a common factor removed: the model, the usual C timer; inside under 10 us")
    for kernel in MAIN:
        entry = model.find(kernel, "cpu", {}).entry
        usual = np.median(timed(entry, seed)[1], axis=0)
        for name, conditions in CONDITIONS.items():
            shapes, rounds = timed(entry, seed, **conditions)
            found = judge(model, entry, shapes, rounds)
            ours = percentages([found["median"], found["p95"]])
            timer = percentages(less_common_factor(usual / np.median(rounds, axis=0)))
            print(f"  {kernel}, {name}: {ours}, {timer}; {found['inside, under 10 us']:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout to compare with")
    parser.add_argument("--trials", type=int, default=2)
    parser.add_argument("--conditions", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder to leave the calibrations in")
    options = parser.parse_args()
    versions = {"ours": None} | ({"release": options.release} if options.release else {})
    rows: dict[str, list[pd.Series]] = {name: [] for name in versions}
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(options.trials):
            models = {}
            for name in list(versions)[:: -1 if seed % 2 else 1]:
                out = Path(options.keep or scratch, f"{name}-{seed}")
                calibrate("", out, seed, versions[name])
                entries = (models.setdefault(name, load_model(out))).file.entries
                shapes = sum(entry.shapes for entry in entries)
                print(f"{name}, {shapes} shapes: {verdict_sentence(entries)}", flush=True)
            for entry in models["ours"].file.entries:
                truth, label = timed(entry, seed), (entry.kernel, "".join(entry.variant.values()))
                for name, model in models.items():
                    own = model.find(entry.kernel, "cpu", entry.variant).entry
                    rows[name].append(pd.Series(judge(model, own, *truth), name=label))
    for name, found in rows.items():
        table = pd.DataFrame(found, pd.MultiIndex.from_tuples(row.name for row in found))
        show(name, table.groupby(level=[0, 1], sort=False).mean())
    if options.conditions:
        other_conditions(models["ours"], options.trials - 1)


if __name__ == "__main__":
    main()
