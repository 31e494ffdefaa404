"""The time of a prediction in Python and in C, and the size and compile time of the header.

The models are a default calibration's, and two that are fitted to made-up times: the trees of a
large table, and the Gaussian process of a small one. The 1 us in C is a target for the first alone.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import perfcal
from perfcal_runtime.models import Model, load_model

C_LOOP = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "generated_model.h"
int main(void) {
    static double sizes[4098];
    double total = 0;
    for (int i = 0; i < 4098; i++) sizes[i] = 8 + rand() % 1000;
    clock_t start = clock();
    for (int i = 0; i < 200000; i++) {
        const double *shape = sizes + i % 4096;
        total += FUNCTION(shape[0], shape[1], shape[2]);
    }
    printf("%g %g", (double)(clock() - start) / CLOCKS_PER_SEC / 200000, total);
}
"""


def heavy_model(count: int) -> Model:
    rng = np.random.default_rng(0)
    m, n, k = np.exp(rng.uniform(np.log(8), np.log(1024), (3, count))).astype(int)
    seconds = 5e-11 * (m + -m % 8) * n * k + 1e-9 * (m * n + n * k + m * k + n % 4 * k) + 4e-7
    seconds *= np.exp(0.1 * np.sin(2 * np.log(m)) * np.cos(np.log(k)) + rng.normal(0, 0.005, count))
    table = pd.DataFrame({"m": m, "n": n, "k": k, "time_s": seconds})
    return perfcal.fit_tables(table, kernel="dgemm", device="cpu").model


def each_call(model: Model, device: str, shapes: list[list[int]]) -> float:
    started = time.process_time()
    for m, n, k in shapes:
        model.predict("dgemm", device=device, m=m, n=n, k=k)
    return (time.process_time() - started) / len(shapes)


def in_python(model: Model, device: str, rounds: int) -> None:
    rng = np.random.default_rng(1)
    repeated, new, in_array = [], [], []
    for _ in range(rounds):
        shapes = rng.integers(8, 1025, (2000, 3))
        repeated.append(each_call(model, device, [[512, 512, 512]] * 20_000))
        new.append(each_call(model, device, shapes.tolist()))
        started = time.process_time()
        model.predict("dgemm", device=device, m=shapes[:, 0], n=shapes[:, 1], k=shapes[:, 2])
        in_array.append((time.process_time() - started) / len(shapes))
    print(f"  Python, repeated shape {statistics.median(repeated) * 1e6:6.2f} us (target 2 us)")
    print(f"  Python, new shape      {statistics.median(new) * 1e6:6.2f} us (target 50 us)")
    print(f"  Python, in an array    {statistics.median(in_array) * 1e6:6.2f} us for each shape")


def in_c(model: Model, device: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (header,) = perfcal.export_model(model, format="c", out=folder).files
        source, program = Path(folder, "loop.c"), Path(folder, "loop")
        source.write_text(C_LOOP)
        for suffix, target in (("", 1), ("_poly", 0.05)):
            name = f"perfcal_dgemm_{device}{suffix}"
            if name not in header.read_text():
                continue
            started = time.perf_counter()
            command = ["cc", "-O2", f"-DFUNCTION={name}", source, "-o", program, "-lm"]
            subprocess.run(command, check=True)
            compiling = time.perf_counter() - started
            runs = [float(subprocess.check_output([program]).split()[0]) for _ in range(rounds)]
            print(f"  C, {name}: {statistics.median(runs) * 1e6:.3f} us (target {target} us)")
            print(f"    header of {header.stat().st_size / 1e3:.0f} kB built in {compiling:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round")
    example = Path(__file__).resolve().parents[1] / "calibrations" / "example"
    parser.add_argument("--model", type=Path, default=example, help="a default calibration")
    options = parser.parse_args()
    rounds = 1 if options.quick else 9
    models = {"a default calibration": load_model(options.model)}
    models |= {f"a table of {count} shapes": heavy_model(count) for count in (5000, 100)}
    for name, model in models.items():
        print(f"{name}; medians of {rounds} rounds")
        in_python(model, "cpu", rounds)
        in_c(model, "cpu", rounds)


if __name__ == "__main__":
    main()
