"""The compiled classic macros, against the full model and against the C timer.

A default calibration is exported, and a C program evaluates the macros at square tiles and panels.
`timer.c` then times those shapes, cold. The machine's speed may change in between, so the errors
are also given against the quick rounds, with the change in the reference loop taken out.
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
import warnings
from pathlib import Path

import c_timer
import numpy as np
import pandas as pd

import perfcal
from perfcal.machine_speed import SpeedMonitor
from perfcal_runtime import load_model

PROGRAM = r"""
#include <stdio.h>
#include "generated_model.h"
int main(void) {
    double m, n, k;
    while (scanf("%lf %lf %lf", &m, &n, &k) == 3)
        printf("%g %g\n",
               GEMM_CPU_A * m * n * k + GEMM_CPU_B * m * n + GEMM_CPU_C * n * k
                   + GEMM_CPU_D * m + GEMM_CPU_E * n + GEMM_CPU_F,
               TRSM_CPU_A * n * n * m + TRSM_CPU_B * n + TRSM_CPU_C);
}
"""


def solver_shapes() -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(7)

    def sizes(low: int, high: int, count: int) -> np.ndarray:
        return np.rint(np.exp(rng.uniform(np.log(low), np.log(high), count))).astype(int)

    panels = {"m": sizes(128, 1024, 200), "n": sizes(32, 256, 200), "k": sizes(32, 256, 200)}
    tiles = dict.fromkeys("mnk", sizes(128, 1024, 40))
    return {"tiles": pd.DataFrame(tiles), "panels": pd.DataFrame(panels)}


def macro_seconds(model: Path, letter: str, shapes: pd.DataFrame) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as out:
        perfcal.export_model(model, format="c", out=out, precision=letter)
        build = ["cc", f"-I{out}", "-xc", "-", "-o", f"{out}/macros"]
        subprocess.run(build, input=PROGRAM, text=True, check=True)
        rows = shapes.to_csv(sep=" ", header=False, index=False)
        printed = subprocess.check_output([f"{out}/macros"], input=rows, text=True)
    gemm, trsm = 1e-6 * np.loadtxt(printed.splitlines()).T
    return {"gemm": gemm, "trsm": trsm}


def figures(ratios: np.ndarray) -> str:
    median, p95 = np.quantile(np.abs(ratios - 1), [0.5, 0.95])
    return f"{np.median(ratios) - 1:+.0%}, {median:.1%} / {p95:.1%}"


def judge(folder: Path, rounds: int) -> None:
    model, kinds = load_model(folder), solver_shapes()
    shapes = pd.concat(kinds).reset_index(level=0, names="kind").reset_index(drop=True)
    print("Bias, median / p95: against the model | the timer | the timer at the same speed")
    for letter in "sd":
        for family, macros in macro_seconds(folder, letter, shapes[list("mnk")]).items():
            kernel, sizes = letter + family, shapes[list(c_timer.DIMS[family])]
            with SpeedMonitor() as monitor:
                timed = c_timer.time_shapes(kernel, sizes, cold=True, rounds=rounds)
            then = model.find(kernel, "cpu", {}).entry.speed.arithmetic_seconds
            same = c_timer.at_baseline(timed) * then / monitor.speed.arithmetic_seconds
            full = model.predict(kernel, **{dim: sizes[dim].to_numpy() for dim in sizes})
            truths = full, np.median(timed, axis=0), same
            for kind in kinds:
                part = (shapes.kind == kind).to_numpy()
                print(kernel, kind, " | ".join(figures((macros / t)[part]) for t in truths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a default calibration of this machine")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        if options.model is None:
            perfcal.calibrate(out=scratch, report=False)
        judge(options.model or Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
