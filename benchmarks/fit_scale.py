"""Time and peak memory of `perfcal fit`, from start to files written, on large tables.

The tables hold made-up times: only their size matters here.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd


def write_table(path: Path, rows: int, shapes: int) -> None:
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(np.log(8), np.log(8192), (shapes, 3))).astype(int)
    m, n, k = sizes[np.arange(rows) % shapes].T
    seconds = (5e-11 * m * n * k + 1e-9 * m * n + 4e-7) * rng.lognormal(0, 0.03, rows)
    table = pd.DataFrame({"kernel": "dgemm", "device": "cpu", "m": m, "n": n, "k": k})
    table.assign(time_s=seconds).to_csv(path, index=False)


def fit(table: Path) -> tuple[float, float]:
    """Seconds and peak bytes of one command."""
    with tempfile.TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-P",
            "-m",
            "perfcal",
            "fit",
            table,
            "--out",
            Path(out) / "model",
        ]
        started = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            sys.exit(f"perfcal fit ended with status {child.returncode}")
        return time.perf_counter() - started, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the rows, once")
    options = parser.parse_args()
    quick = options.quick
    counts = (10_000, 100_000) if quick else (100_000, 1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        for label, shapes in (("500 shapes", 500), ("nearly all distinct", None)):
            tables = [Path(scratch) / f"{rows}.csv" for rows in counts]
            for table, rows in zip(tables, counts, strict=True):
                write_table(table, rows, shapes or rows)
            runs = np.array([[fit(table) for table in tables] for _ in range(1 if quick else 2)])
            small, large = (statistics.median(runs[:, i, 0]) for i in range(2))
            print(f"{label}: {counts[0]:,} rows in {small:.1f} s")
            print(f"  {counts[1]:,} rows in {large:.1f} s, {large / small:.1f}x (target 60 s)")
            print(f"  peak memory {runs[:, 1, 1].max() / 1e9:.2f} GB (target 2 GB)")


if __name__ == "__main__":
    main()
