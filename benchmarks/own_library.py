"""`perfcal calibrate -- ./solver`, for a program that links Debian's reference BLAS.

A C program evaluates the default macros of the folder's header, and the formulas of PaStiX's
`perf.h`. They are held to the times that the solver takes of its own calls, in later runs.
"""

from __future__ import annotations

import argparse
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from classic_macros import figures
from harness import debian_library

FORMULAS = r"""
#include <stdio.h>
#include "generated_model.h"
#include "perf.h"
int main(void) {
    char kernel[5];
    double m, n, k;
    while (scanf("%4s %lf %lf %lf", kernel, &m, &n, &k) == 4)
        if (kernel[0] == 'g')
            printf("%g %g %g\n", 1e-6 * (GEMM_CPU_A * m * n * k + GEMM_CPU_B * m * n
                   + GEMM_CPU_C * n * k + GEMM_CPU_D * m + GEMM_CPU_E * n + GEMM_CPU_F),
                   PERF_GEMM(m, n, k), perfcal_dgemm_nt_cpu(m, n, k));
        else
            printf("%g %g %g\n", 1e-6 * (TRSM_CPU_A * n * n * m + TRSM_CPU_B * n + TRSM_CPU_C),
                   PERF_TRSM(n, m), perfcal_dtrsm_rltn_cpu(m, n));
}
"""
SOURCES = ("macros", "perf.h", "functions")
CALL = ["kind", "kernel", "m", "n", "k"]


def own_times(solver: Path, runs: int) -> pd.DataFrame:
    """The median time of each distinct call."""
    printed = "".join(subprocess.check_output([solver], text=True) for _ in range(runs))
    calls = pd.read_csv(io.StringIO(printed), sep=" ", names=[*CALL, "seconds"])
    return calls.groupby(CALL, as_index=False).median()


def predicted(folder: Path, calls: pd.DataFrame) -> pd.DataFrame:
    build = ["cc", f"-I{folder}", "-xc", "-", "-o", folder / "formulas", "-lm"]
    subprocess.run(build, input=FORMULAS, text=True, check=True)
    rows = calls[CALL[1:]].to_csv(sep=" ", header=False, index=False)
    printed = subprocess.check_output([folder / "formulas"], input=rows, text=True)
    return pd.DataFrame(np.loadtxt(printed.splitlines()), columns=SOURCES)


def trial(solver: Path, folder: Path, budget: float, runs: int) -> pd.DataFrame:
    """Predicted over measured time, for each call."""
    for words in (
        ["calibrate", "--budget", str(budget), "--no-report", "--out", folder, "--", solver],
        ["export", folder, "--format", "pastix", "--out", folder],
    ):
        subprocess.run([sys.executable, "-m", "perfcal", *words], check=True, capture_output=True)
    calls = own_times(solver, runs)
    times = predicted(folder, calls)
    print("Whole run:", *(f"{s} {times[s].sum() / calls.seconds.sum() - 1:+.1%}" for s in SOURCES))
    return calls.join(times.div(calls.seconds, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, default=debian_library("blas/libblas.so.3"))
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--runs", type=int, default=5, help="of the solver, in each trial")
    options = parser.parse_args()
    source, library = Path(__file__).with_name("programs") / "tiles_and_panels.c", options.library
    with tempfile.TemporaryDirectory() as scratch:
        solver = Path(scratch, "solver")
        build = ["cc", "-O2", source, "-o", solver, library, f"-Wl,-rpath,{library.parent}"]
        subprocess.run(build, check=True)
        ratios = pd.concat(
            trial(solver, Path(scratch, str(number)), options.budget, options.runs)
            for number in range(options.trials)
        )
    print("Bias, median / p95:", " | ".join(SOURCES))
    for (kernel, kind), part in ratios.groupby(["kernel", "kind"]):
        print(f"d{kernel}", kind, " | ".join(figures(part[each].to_numpy()) for each in SOURCES))


if __name__ == "__main__":
    main()
