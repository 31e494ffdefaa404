"""A default calibration's error on tall panels and large squares, beyond its range.

One default calibration's samples are fitted with its shapes far out and without them. Both models
are held to the least of some rounds of SciPy's own BLAS wrappers, at other shapes, on all cores at
once. Errors within the range are against the C timer. Interference would move a whole pass, so each
model's median ratio within the range is taken out of both errors. It takes about three minutes.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import c_timer
import numpy as np
import pandas as pd
from baselines import figures, percentages
from fit_cpu import calibrate
from harness import verdict
from scipy.linalg import get_blas_funcs
from threadpoolctl import threadpool_limits

from perfcal.fit.entries import fit_entries
from perfcal.samples.table import FAR_OUT, read_samples
from perfcal_runtime import load_model
from perfcal_runtime.models.model import Cost

_PANELS = [(rows, width) for rows in (3000, 10000, 30000) for width in (48, 96, 200)]
_SQUARES = (1500, 2500)
SHAPES = {
    "gemm": [
        *((rows, width, width) for rows, width in _PANELS),
        *((width, width, rows) for rows, width in _PANELS[::2]),
        *((order, order, width) for order in (1800, 3500) for width in (48, 200)),
        *((order,) * 3 for order in _SQUARES),
    ],
    "trsm": [*_PANELS, *((order,) * 2 for order in _SQUARES)],
    "syrk": [*(each[::-1] for each in _PANELS), (3500, 96), *((order,) * 2 for order in _SQUARES)],
}
KERNELS = [precision + family for family in SHAPES for precision in "sd"]
ROUNDS = 3
_FLUSHED_BYTES = 2**27


def call_of(kernel: str, shape: tuple[int, ...]) -> partial:
    """The main variant, in place, on operands whose values stay ordinary."""
    dtype, family = {"s": "f4", "d": "f8"}[kernel[0]], kernel[1:]
    routine = get_blas_funcs(family, dtype=dtype)
    matrix = partial(np.full, fill_value=1e-5, dtype=dtype, order="F")
    if family == "gemm":
        m, n, k = shape
        operands = matrix((m, k)), matrix((n, k))
        return partial(routine, 1, *operands, 1, matrix((m, n)), trans_b=1, overwrite_c=1)
    if family == "syrk":
        n, k = shape
        return partial(routine, 1, matrix((n, k)), 1, matrix((n, n)), lower=1, overwrite_c=1)
    triangle = matrix((shape[1],) * 2)
    np.fill_diagonal(triangle, 1)
    return partial(routine, 1, triangle, matrix(shape), side=1, lower=1, trans_a=1, overwrite_b=1)


def on_core(kernel: str, cpu: int) -> np.ndarray:
    """Each shape's least time, with a large array swept before each call."""
    os.sched_setaffinity(0, {cpu})
    shapes, swept = SHAPES[kernel[1:]], np.ones(_FLUSHED_BYTES // 8)
    least = np.full(len(shapes), np.inf)
    with threadpool_limits(1):
        for row in np.random.default_rng(cpu).permutation(ROUNDS * len(shapes)) % len(shapes):
            call = call_of(kernel, shapes[row])
            swept[::8].sum()
            started = time.thread_time()  # which leaves out other processes' turns on the core
            call()
            least[row] = min(least[row], time.thread_time() - started)
    return least


def errors(kernel: str, folder: Path) -> np.ndarray:
    """Without and with the shapes far out; far out and within the range; median and p95."""
    cpus, dims = sorted(os.sched_getaffinity(0)), list(c_timer.DIMS[kernel[1:]])
    with ProcessPoolExecutor(len(cpus)) as pool:
        far_times = np.min(list(pool.map(partial(on_core, kernel), cpus)), axis=0)
    far = pd.DataFrame(SHAPES[kernel[1:]], columns=dims)
    near = c_timer.log_uniform_shapes(kernel, 300, 99)
    near_times = c_timer.at_baseline(c_timer.time_shapes(kernel, near, cold=True, rounds=8))
    samples = read_samples(folder).query("kernel == @kernel and device == 'cpu'")
    main = load_model(folder).find(kernel, "cpu", {}).entry.variant
    found = []
    for rows in (samples[samples.get(FAR_OUT, samples.kernel) != "yes"], samples):
        cost = Cost(next(e for e in fit_entries(rows, compact=True) if e.variant == main))
        inside, outside = (cost.predict(dict(each.items())) for each in (near, far))
        level = np.median(inside / near_times)
        found.append([figures(outside / level, far_times), figures(inside / level, near_times)])
    return np.array(found)


def print_row(name: str, found: np.ndarray) -> None:
    print(
        f"{name:14}" + "".join(f"{percentages(p):>20}" for p in found.swapaxes(0, 1).reshape(4, 2))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a default calibration, in place of a new one")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.model or Path(scratch, "default")
        if not options.model:
            calibrate("--no-report", folder, options.seed)
        print(f"{'':14}{'far out':^40}{'within the range':^40}")
        print(f"{'median / p95':14}" + f"{'without':>20}{'with':>20}" * 2)
        rows = []
        for kernel in KERNELS:
            rows.append(errors(kernel, folder))
            print_row(kernel, rows[-1])
    print_row("mean", mean := np.mean(rows, axis=0))
    far, near = (mean[1] / mean[0])[:, 0]
    print(verdict("median error far out, with over without", far, at_most=1))
    print(verdict("median error within the range, with over without", near, at_most=1.05))


if __name__ == "__main__":
    main()
