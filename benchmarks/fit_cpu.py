"""Prediction error of warm models on one core, against the C timer in a later pass.

perfcal calibrates in a fresh process. `timer.c` then times other, log-uniform shapes in 8..1024.
A shared machine changes speed within and between the passes, so there are two errors:

as is:       against the median of each shape's rounds.
same speed:  against the median of its quick rounds, with the change in the reference loops'
             time between the two passes taken out. Nothing is fitted to the timer's results.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import baselines
import c_timer
import numpy as np
from harness import verdict

from perfcal.machine_speed import SpeedMonitor
from perfcal.samples.table import read_samples
from perfcal_runtime import load_model

WARM = "--cache warm --workers cpu=1 --budget 5 --no-report"
KERNELS = ("dgemm", "dtrsm")
ROUNDS = 16
BASELINES = {"a*bytes^b": baselines.power_of_bytes, "classic": baselines.classic}


def calibrate(options: str, out: Path, seed: int, release: Path | None = None) -> str:
    """Run `perfcal calibrate`, and give what it said on stderr."""
    path = {"PYTHONPATH": f"{release}{os.pathsep}{release / 'runtime'}"} if release else {}
    command = [sys.executable, "-P", "-m", "perfcal", "calibrate", *options.split()]
    command += ["--out", os.fspath(out), "--seed", str(seed)]
    done = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stderr


def figures(ratios: np.ndarray) -> tuple[float, float]:
    return tuple(np.quantile(np.abs(ratios - 1), [0.5, 0.95]))


def judge(kernel: str, folders: dict[str, Path], seed: int) -> dict[str, tuple]:
    shapes = c_timer.log_uniform_shapes(kernel, 400, seed + 99)
    with SpeedMonitor() as monitor:
        rounds = c_timer.time_shapes(kernel, shapes, cold=False, rounds=ROUNDS)
    sizes, truth = {dim: shapes[dim].to_numpy() for dim in shapes}, np.median(rounds, axis=0)
    model, quiet = load_model(folders["ours"]), c_timer.at_baseline(rounds)
    seconds, low, high, _ = model.estimate(kernel, **sizes)
    entry = model.find(kernel, "cpu", {}).entry
    same = seconds * monitor.speed.arithmetic_seconds / entry.speed.arithmetic_seconds
    inside = (rounds >= low) & (rounds <= high)
    found = {
        "as is": figures(seconds / truth),
        "same speed": figures(same / quiet),
        "the timer's own noise floor": tuple(
            np.divide(figures(np.divide(*(c_timer.at_baseline(rounds[i::2]) for i in (0, 1)))), 2)
        ),
        "bias at the same speed, under 10 us and over 1 ms": _by_length(
            truth, lambda part: np.median((same / quiet)[part]) - 1
        ),
        "inside the interval, under 10 us and over 1 ms": _by_length(
            truth, lambda part: inside[:, part].mean()
        ),
    }
    others = {name: load_model(each).predict(kernel, **sizes) for name, each in folders.items()}
    fitted = read_samples(folders["ours"]).groupby(list(shapes), as_index=False).time_s.median()
    known = fitted[list(shapes)].astype(float), fitted.time_s.to_numpy()
    for name, baseline in BASELINES.items():
        others[name] = baseline(kernel[1:], *known, shapes.astype(float))
    for name, each in others.items():
        found[f"{name}, less a common factor"] = figures(each / quiet / np.median(each / quiet))
    return found


def _by_length(truth: np.ndarray, figure: Callable[[np.ndarray], float]) -> tuple[float, ...]:
    return tuple(figure(part) if part.any() else np.nan for part in (truth < 1e-5, truth > 1e-3))


def level(folder: Path, kernel: str) -> tuple[float, float]:
    """The geometric mean of a model's times at fixed shapes, and that over the reference's."""
    shapes, model = c_timer.log_uniform_shapes(kernel, 400, 0), load_model(folder)
    seconds = model.predict(kernel, **{dim: shapes[dim].to_numpy() for dim in shapes})
    mean = np.exp(np.log(seconds).mean())
    return mean, mean / model.find(kernel, "cpu", {}).entry.speed.arithmetic_seconds


def accuracy(case: str, release: Path | None, trials: int, scratch: Path) -> None:
    options = f"--kernels {case} {WARM}"
    versions = {"ours": None} | ({"release": release} if release else {})
    rows, levels = [], []
    for seed in range(trials):
        folders = {name: scratch / f"{case}-{name}-{seed}" for name in versions}
        for name in list(versions)[:: -1 if seed % 2 else 1]:
            calibrate(options, folders[name], seed, versions[name])
        rows.append(judge(case, folders, seed))
        levels.append(level(folders["ours"], case))
        entries = load_model(folders["ours"]).file.entries
        line = "; ".join(f"{n} {baselines.percentages(rows[-1][n])}" for n in list(rows[-1])[:3])
        interference = entries[0].speed.mean_slowdown - 1
        shapes = sum(entry.shapes for entry in entries)
        print(
            f"{case}, seed {seed}: {line}; {shapes} shapes; interference {interference:+.0%}",
            flush=True,
        )
    print(f"{case}, the medians of {trials} trials (median / p95 over the shapes):")
    for name in rows[0]:
        print(f"  {name}: {baselines.percentages(np.median([row[name] for row in rows], axis=0))}")
    plain, same = np.max(levels, axis=0) / np.min(levels, axis=0) - 1
    print(f"  slowest calibration over quickest: {plain:.1%} as is, {same:.1%} at the same speed")


def sample_rate(trials: int, scratch: Path) -> None:
    rates: dict[int, list[float]] = {1: [], 2: []}
    for seed in range(trials):
        for workers in list(rates)[:: -1 if seed % 2 else 1]:
            out = scratch / f"rate-{workers}-{seed}"
            calibrate(f"--kernels dgemm --workers cpu={workers} --budget 5 --no-report", out, seed)
            moments = read_samples(out).at_s
            rates[workers].append(len(moments) / (moments.max() - moments.min()))
    one, two = map(np.median, rates.values())
    print(f"Samples a second: {one:.0f} with one worker, {two:.0f} with two")
    print(verdict("two workers over one", two / one, at_least=1.7))


def all_kernels(scratch: Path) -> None:
    began = time.perf_counter()
    calibrate("--kernels all --precisions s,d,c,z", scratch / "all", 0)
    seconds, moments = time.perf_counter() - began, read_samples(scratch / "all").at_s
    entries = load_model(scratch / "all").file.entries
    print(f"All {len(entries)} kernels took {seconds:.1f} s, for {len(moments)} samples")
    print(verdict("over the budget of 60 s", seconds / 60, at_most=1.15))
    print(
        verdict("the part spent measuring", (moments.max() - moments.min()) / seconds, at_least=0.7)
    )


def main() -> None:
    parts = [*KERNELS, "rate", "all"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--only", default=",".join(parts), help=f"some of {', '.join(parts)}")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--extrap", action="store_true", help="install Extra-P as a baseline too")
    parser.add_argument("--keep", type=Path, help="a folder to leave the calibrations in")
    options = parser.parse_args()
    if options.extrap:
        baselines.extrap_python()  # before any timing, since installing is heavy
        BASELINES["Extra-P"] = baselines.extrap
    with tempfile.TemporaryDirectory() as name:
        for part in options.only.split(","):
            if part == "rate":
                sample_rate(options.trials, Path(name))
            elif part == "all":
                all_kernels(Path(name))
            else:
                accuracy(part, options.release, options.trials, options.keep or Path(name))


if __name__ == "__main__":
    main()
