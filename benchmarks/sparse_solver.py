"""The sparse solver against SuperLU on a 3-D Laplacian, and its predicted against its real time.

    python benchmarks/sparse_solver.py [--model calibrations/mybox] [--quick]

Each contender orders, factorises and solves once. SuperLU's settings are the quickest of all
its orderings on a smaller grid, with and without its symmetric mode.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
from harness import alternate, seconds_of
from scipy.sparse.linalg import splu

import perfcal
from perfcal_runtime import ModelWarning, Runtime, linalg
from perfcal_runtime.linalg.sparse.equilibration import backward_errors

SPEED_TARGET, PREDICTION_TARGET = 3.0, 0.20
ORDERINGS = ("MMD_AT_PLUS_A", "MMD_ATA", "COLAMD", "NATURAL")
MODES: dict[str, dict[str, Any]] = {
    "partial pivoting": {},
    "symmetric mode": {"diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}},
}


def laplacian(side: int, axes: int = 3) -> Any:
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    a = line
    for _ in range(axes - 1):
        a = scipy.sparse.kronsum(a, line)
    return scipy.sparse.csc_array(a)


def superlu(a: Any, b: Any, ordering: str, mode: str) -> Any:
    return splu(a, permc_spec=ordering, **MODES[mode]).solve(b)


def ours(a: Any, b: Any, model: Path | None, method: str) -> Any:
    """The runtime opens and closes within the time, or it would limit SuperLU's BLAS."""
    with Runtime(model) as runtime:
        return linalg.sparse_factor(runtime, a, method=method).solve(b)


def best_settings(side: int) -> tuple[str, str]:
    a, b = laplacian(side), np.ones(side**3)
    times = {
        (ordering, mode): min(seconds_of(partial(superlu, a, b, ordering, mode)) for _ in range(2))
        for ordering in ORDERINGS
        for mode in MODES
    }
    print(f"splu on a {side}^3 grid")
    for (ordering, mode), seconds in times.items():
        print(f"  {ordering:14} {mode:17} {seconds:7.3f} s")
    return min(times, key=times.__getitem__)


def race(side: int, settings: tuple[str, str], model: Path | None, rounds: int) -> None:
    a = laplacian(side)
    b = a @ np.random.default_rng(0).uniform(-1, 1, side**3)
    solvers = {f"splu, {', '.join(settings)}": partial(superlu, a, b, *settings)}
    solvers |= {name: partial(ours, a, b, model, name) for name in ("cholesky", "ldlt")}
    solutions = {}

    def timed(name: str) -> float:
        return seconds_of(lambda: solutions.update({name: solvers[name]()}))

    times = alternate({name: partial(timed, name) for name in solvers}, rounds)
    baseline = next(iter(times.values()))
    print(f"\n{side}^3 grid, analysis included, median of {rounds} (target: {SPEED_TARGET:g}x)")
    for name, seconds in times.items():
        error = backward_errors(a, solutions[name], b)
        print(
            f"  {name:38} {seconds:7.3f} s {baseline / seconds:6.2f}x   backward error {error:.1e}"
        )


def predict(grids: list[tuple[int, int]], model: Path, rounds: int) -> None:
    print(f"\nperfcal run sparse, median of {rounds} (target: within {PREDICTION_TARGET:.0%})")
    with tempfile.TemporaryDirectory() as folder:
        for side, axes in grids:
            path = Path(folder, "grid.mtx")
            scipy.io.mmwrite(path, laplacian(side, axes), symmetry="symmetric")
            runs = [perfcal.run("sparse", path, model=model) for _ in range(rounds)]
            real = statistics.median(run.seconds for run in runs)
            predicted = statistics.median(run.predicted_seconds or 0.0 for run in runs)
            noise = statistics.median(abs(run.seconds / real - 1) for run in runs)
            print(
                f"  {side:>4}^{axes} grid: real {real:6.3f} s, predicted {predicted:6.3f} s, "
                f"error {predicted / real - 1:+.1%}, runs differ from their median by {noise:.1%}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", type=Path, help="a calibration of this machine")
    parser.add_argument("--quick", action="store_true", help="small grids, to test the script")
    options = parser.parse_args()
    if options.model is None:
        warnings.simplefilter("ignore", ModelWarning)
    trial, side, rounds = (8, 14, 1) if options.quick else (20, 40, 3)
    race(side, best_settings(trial), options.model, rounds)
    if options.model is None:
        print("\nGive --model to compare predicted and real time.")
    else:
        grids = [(side // 2, 3), (side * 3 // 4, 3), (side, 3), (side * 7, 2)]
        predict(grids, options.model, 1 if options.quick else 5)


if __name__ == "__main__":
    main()
