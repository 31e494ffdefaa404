"""Prediction error on this CPU, beside an earlier release, against the C timer in a later pass.

Both versions calibrate in turn, in fresh processes and for the same budget. `timer.c` then times
log-uniform shapes in 8..1024. A shared machine changes speed between passes, so one common speed
factor is removed from each model's errors. Figures are the medians of some trials.

Models are held to two statistics of each shape's rounds. The median is what they predict. The first
decile is the time when no neighbour disturbs the machine, and is far less noisy on a busy host.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import baselines
import c_timer
import numpy as np
import pandas as pd
from harness import verdict

from perfcal.samples.table import read_samples
from perfcal_runtime import load_model

WARM = "--cache warm --workers cpu=1 --budget 5 --no-report"
#: The kernels, whether they are cold, the options, and the targets for our median and p95.
CASES = {
    "dgemm": (["dgemm"], False, f"--kernels dgemm {WARM}", (0.6, 0.6)),
    "dtrsm": (["dtrsm"], False, f"--kernels dtrsm {WARM}", (0.6, 0.75)),
    "default": ([p + f for f in c_timer.DIMS for p in "sd"], True, "", (None, 0.7)),
}
MAIN_GEMM = {"transa": "N", "transb": "T", "beta": "1"}
#: The quantiles of a shape's rounds that are taken as its true time.
TRUTHS = {"median": 0.5, "first decile": 0.1}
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
    """The median and p95 of the errors, once their common factor is removed."""
    return tuple(np.quantile(np.abs(ratios / np.median(ratios) - 1), [0.5, 0.95]))


def predictions(
    kernel: str, cold: bool, folders: dict[str, Path], shapes: pd.DataFrame
) -> dict[str, np.ndarray]:
    """By each version, and for a warm kernel by the other methods on our samples."""
    sizes = {dim: shapes[dim].to_numpy() for dim in shapes}
    found = {name: load_model(folder).predict(kernel, **sizes) for name, folder in folders.items()}
    if not cold:
        fitted = read_samples(folders["ours"]).groupby(list(shapes), as_index=False).time_s.median()
        known = fitted[list(shapes)].astype(float), fitted.time_s.to_numpy()
        for name, baseline in BASELINES.items():
            found[name] = baseline(kernel[1:], *known, shapes.astype(float))
    return found


def judge(kernel: str, cold: bool, folders: dict[str, Path], seed: int) -> dict[str, tuple]:
    shapes = c_timer.log_uniform_shapes(kernel, 300 if kernel.endswith("potrf") else 800, seed + 99)
    rounds = c_timer.time_shapes(kernel, shapes, cold=cold, rounds=ROUNDS)
    predicted, found = predictions(kernel, cold, folders, shapes), {}
    for statistic, quantile in TRUTHS.items():
        truth, odd, even = (
            np.quantile(part, quantile, axis=0) for part in (rounds, rounds[1::2], rounds[::2])
        )
        found[f"noise, {statistic}"] = figures(even / odd)
        found |= {f"{name}, {statistic}": figures(each / truth) for name, each in predicted.items()}
    sizes, truth = {dim: shapes[dim].to_numpy() for dim in shapes}, np.median(rounds, axis=0)
    seconds, low, high, _ = load_model(folders["ours"]).estimate(kernel, **sizes)
    level = rounds / np.median(truth / seconds)
    inside = (level >= low) & (level <= high)
    parts = truth < 1e-5, truth > 1e-3
    found["inside the interval, under 10 us and over 1 ms"] = tuple(
        inside[:, part].mean() if part.any() else np.nan for part in parts
    )
    return found


def leading_coefficients(folder: Path) -> dict[str, float]:
    """Those of each gemm's m*n*k, and GEMM_CPU_A."""
    found = {
        entry.kernel: max(entry.terms, key=lambda term: len(term.factors)).coefficient
        for entry in load_model(folder).file.entries
        if entry.kernel.endswith("gemm") and entry.variant == MAIN_GEMM
    }
    header = (folder / "generated_model.h").read_text()
    macro = float(header.partition("#define GEMM_CPU_A ")[2].split()[0])
    return found | {"GEMM_CPU_A": macro} if found else {}


def accuracy(case: str, release: Path | None, trials: int, scratch: Path) -> None:
    kernels, cold, options, targets = CASES[case]
    versions = {"ours": None} | ({"release": release} if release else {})
    rows, leading = [], []
    for seed in range(trials):
        folders = {name: scratch / f"{case}-{name}-{seed}" for name in versions}
        for name in list(versions)[:: -1 if seed % 2 else 1]:
            calibrate(options, folders[name], seed, versions[name])
        judged = [judge(kernel, cold, folders, seed) for kernel in kernels]
        rows.append(
            {name: np.nanmean([each[name] for each in judged], axis=0) for name in judged[0]}
        )
        leading.append(leading_coefficients(folders["ours"]))
        shapes = [sum(e.shapes for e in load_model(f).file.entries) for f in folders.values()]
        names = [f"{name}, {statistic}" for statistic in TRUTHS for name in ("noise", *versions)]
        line = "; ".join(f"{name} {baselines.percentages(rows[-1][name])}" for name in names)
        print(f"{case}, seed {seed}: {line}; shapes {shapes}", flush=True)
    typical = {name: np.median([row[name] for row in rows], axis=0) for name in rows[0]}
    print(f"{case}, the medians of {trials} trials (median / p95 over the shapes):")
    for name, pair in typical.items():
        print(f"  {name}: {baselines.percentages(pair)}")
    for statistic in TRUTHS if release else ():
        ratios = [row[f"ours, {statistic}"] / row[f"release, {statistic}"] for row in rows]
        typical_ratios = np.median(ratios, axis=0)
        for label, ratio, target in zip(("median", "p95"), typical_ratios, targets, strict=True):
            if target:
                what = f"our {label} over the release's, against the {statistic}"
                print(verdict(what, ratio, at_most=target))
    for name, values in pd.DataFrame(leading).items() if trials > 1 else ():
        step = np.median(np.abs(np.diff(np.log(values))))
        print(verdict(f"change of {name}'s leading coefficient between trials", step, at_most=0.05))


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
    parts = [*CASES, "rate", "all"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--only", default=",".join(parts), help=f"some of {', '.join(parts)}")
    parser.add_argument("--trials", type=int, default=5, help="the default calibration gets two")
    parser.add_argument("--extrap", action="store_true", help="install Extra-P as a baseline too")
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
                trials = min(options.trials, 2) if part == "default" else options.trials
                accuracy(part, options.release, trials, Path(name))


if __name__ == "__main__":
    main()
