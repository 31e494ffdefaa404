"""Prediction error on this CPU: calibrate each kernel, then time shapes that no step saw.

Warm cache, one worker, dimensions 8..1024. The baselines are fitted to the same samples. Extra-P
is made for grids, and finds little in scattered shapes, so it gets a second try on a 5-point grid
whose times are read off our model: those are free of noise, and hold what the samples showed.

A shared machine changes speed between the two passes, so each figure is the median of some trials.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from pathlib import Path

import baselines
import numpy as np
import pandas as pd
from baselines import figures, percentages

import perfcal
from perfcal.calibration.commands import fresh_samples
from perfcal.calibration.validation import validate_entry
from perfcal.samples.table import read_samples

TARGETS = {"gemm": (0.03, 0.10), "trsm": (0.045, 0.15)}
GRID = (8, 27, 91, 304, 1024)
BASELINES = {
    "a*bytes^b": baselines.power_of_bytes,
    "classic": baselines.classic,
    "Extra-P": baselines.extrap,
}


def medians(samples: pd.DataFrame, dims: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    table = samples.groupby(dims, as_index=False).time_s.median()
    return table[dims].astype(float), table.time_s.to_numpy(float)


def unseen(fresh: pd.DataFrame, fitted: pd.DataFrame, dims: list[str]) -> pd.DataFrame:
    """The fresh samples, without those of any shape that the calibration also drew."""
    shapes, known = (pd.MultiIndex.from_frame(each[dims].astype(int)) for each in (fresh, fitted))
    return fresh[~shapes.isin(known)]


def verdict(label: str, found: float, target: float, noise: float | None) -> str:
    """Where the noise exceeds a target, 1.5 times the noise stands in for it."""
    limit = 1.5 * noise if noise and noise > target else target
    stand_in = f", so {limit:.1%}" if limit != target else ""
    outcome = "met" if found <= limit else "MISSED"
    return (
        f"  {label} {found:.1%} (target {target:.1%}, noise {noise or 0:.1%}{stand_in}): {outcome}"
    )


def trial(family: str, seconds: float, seed: int, names: list[str], folder: Path) -> pd.DataFrame:
    """A column for each kind of figure, with its median and p95 over the fresh shapes."""
    kernel = f"d{family}"
    model = perfcal.calibrate(
        out=folder,
        kernels=[kernel],
        budget=seconds,
        max_size=1024,
        workers={"cpu": 1},
        cache="warm",
        seed=seed,
        report=False,
        quiet=True,
    )
    (entry,) = model.file.entries
    dims, samples = list(entry.dims), read_samples(folder)
    fresh = unseen(fresh_samples(model, budget=seconds, seed=seed, tiles=False), samples, dims)
    asked, measured = medians(fresh, dims)
    result = validate_entry(entry, fresh)
    found = {
        "error": (result.median_error, result.p95_error),
        "noise": (result.noise or 0, result.p95_noise or 0),
        "apart from the change of speed": (result.shape_error, result.p95_shape_error),
        "change of speed": (abs(result.ratio - 1),) * 2,
        "coverage": (result.coverage,) * 2,
    }
    print(
        f"{kernel}, seed {seed}: {entry.shapes} shapes fitted, {len(asked)} fresh, error "
        f"{percentages(found['error'])}, noise {percentages(found['noise'])}, "
        f"the machine took {result.ratio:.2f}x the time",
        flush=True,
    )
    tries = {name: (BASELINES[name], *medians(samples, dims)) for name in names}
    if "Extra-P" in names:
        grid = pd.MultiIndex.from_product([GRID] * len(dims), names=dims).to_frame(index=False)
        tries["Extra-P on a grid"] = baselines.extrap, grid, model.predict(kernel, **grid)
    for name, (baseline, shapes, times) in tries.items():
        try:
            found[name] = figures(baseline(family, shapes, times, asked), measured)
        except RuntimeError as error:
            print(f"  {name} gave no model: {error}")
    return pd.DataFrame(found, index=["median", "p95"])


def summarise(family: str, trials: list[pd.DataFrame]) -> None:
    typical = pd.concat(trials).groupby(level=0).median()
    ours, noise = typical.pop("error"), typical.pop("noise")
    print(f"d{family}, the medians of {len(trials)} trials (median / p95 over the shapes):")
    print(f"  error {percentages(tuple(ours))}, noise {percentages(tuple(noise))}")
    change, rest = typical.pop("change of speed"), typical.pop("apart from the change of speed")
    print(f"  speed changed by {change.iloc[0]:.1%}; apart from that {percentages(tuple(rest))}")
    print(f"  inside the 90% interval: {typical.pop('coverage').iloc[0]:.0%} (target 85-95%)")
    for label, target in zip(ours.index, TARGETS.get(family, ()), strict=False):
        print(verdict(label, ours[label], target, noise[label]))
    for name, theirs in typical.items():
        ratio = theirs["p95"] / ours["p95"]
        print(f"  {name} {percentages(tuple(theirs))}: {ratio:.1f}x our p95 (target 5x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--others", default="", help="further kernels, such as syrk,potrf")
    parser.add_argument("--no-extrap", action="store_true", help="do not install and run Extra-P")
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="one trial of 3 s, not 15")
    options = parser.parse_args()
    names = [name for name in BASELINES if not (options.no_extrap and name == "Extra-P")]
    if "Extra-P" in names:
        baselines.extrap_python()  # before any timing, since installing is heavy
    seconds, count = (3, 1) if options.quick else (15, options.trials)
    trials: dict[str, list[pd.DataFrame]] = {
        family: [] for family in [*TARGETS, *filter(None, options.others.split(","))]
    }
    for seed, family in itertools.product(range(count), trials):
        with tempfile.TemporaryDirectory() as scratch:
            rivals = names if family in TARGETS else []
            trials[family].append(trial(family, seconds, seed, rivals, Path(scratch)))
    for family, each in trials.items():
        summarise(family, each)


if __name__ == "__main__":
    main()
