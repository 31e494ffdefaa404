"""The runtime's cost per task beside Dask's and StarPU's, and its placement on unequal workers."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import dask.threaded
import joblib
import numpy as np
from harness import alternate, debian_library, seconds_of, verdict

import perfcal
from perfcal.workloads.registry import make_workload
from perfcal_runtime import RW, Model, ModelWarning, Runtime, codelet, linalg

CORES = joblib.cpu_count(only_physical_cores=True)


@codelet(modes=(RW,))
def empty(x: object = None) -> None:
    pass


def ours(count: int, handles: int) -> float:
    with Runtime(workers={"cpu": CORES}, policy="dmdas") as runtime:
        data = [runtime.register(np.zeros(1)) for _ in range(handles)]

        def program() -> None:
            for index in range(count):
                runtime.submit(empty, data[index % handles])
            runtime.wait()

        return seconds_of(program) / count


def with_dask(count: int, handles: int) -> float:
    """The same chains as a plain graph, which is Dask's cheapest form."""
    nothing = empty.implementations[0].function

    def program() -> None:
        graph = {
            ("t", i): (nothing, ("t", i - handles) if i >= handles else 0) for i in range(count)
        }
        dask.threaded.get(graph, list(graph)[-handles:], num_workers=CORES)

    return seconds_of(program) / count


def with_starpu(program: Path, count: int, home: str) -> float:
    settings = {"STARPU_HOME": home, "STARPU_NCPU": str(CORES), "STARPU_SCHED": "dmdas"}
    command = [str(program), "-i", str(count), "-b", "1"]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, check=True
    )
    return float(re.findall(r"Per task: ([\d.]+)", done.stderr + done.stdout)[0]) / 1e6


def overhead(scratch: str, quick: bool) -> None:
    few, many, rounds = (1000, 20_000, 1) if quick else (10_000, 1_000_000, 5)
    starpu = next(Path("/usr/lib").glob("*/starpu/examples/async_tasks_overhead"), None)
    for handles, shape in ((1, "one chain"), (100, "100 chains")):
        contenders = {
            "perfcal": partial(ours, few, handles),
            "Dask": partial(with_dask, few, handles),
        }
        if starpu and handles == 1:
            contenders["StarPU"] = partial(with_starpu, starpu, few, scratch)
        times = alternate(contenders, rounds)
        print(f"{few:,} empty tasks in {shape}, per task:")
        print("  " + ", ".join(f"{name} {each * 1e6:.1f} us" for name, each in times.items()))
        print(verdict("ours over Dask's", times["perfcal"] / times["Dask"], at_most=1 / 3))
    times = alternate({count: partial(ours, count, 1) for count in (few, many)}, min(rounds, 3))
    print(", ".join(f"{count:,} tasks: {each * 1e6:.1f} us" for count, each in times.items()))
    print(f"  ratio {times[many] / times[few]:.2f} (flat is 1)")


def unequal(scratch: str, quick: bool) -> None:
    blas, both = {"ref": debian_library("blas/libblas.so.3")}, {"cpu": 1, "cpu-ref": 1}
    model = perfcal.calibrate(
        out=Path(scratch, "unequal"),
        precisions="d",
        budget=5 if quick else 30,
        max_size=512,
        workers=both,
        blas=blas,
        report=False,
        quiet=True,
    )
    (a,) = make_workload("cholesky", size=6 * 384).inputs(0)

    def factor(model: Model, workers: dict[str, int], policy: str | None) -> float:
        with Runtime(model, workers=workers, policy=policy, blas=blas) as runtime:
            return seconds_of(lambda: linalg.cholesky(runtime, a, tile=384))

    contenders = {
        "native": partial(factor, model, both, None),
        "dmdas": partial(factor, model, both, "dmdas"),
        "eager": partial(factor, model, both, "eager"),
        "fast worker alone": partial(factor, model, {"cpu": 1}, "dmdas"),
    }
    times = alternate(contenders, 3 if quick else 15)
    print("Cholesky, 6 x 6 tiles of 384, on OpenBLAS and the reference BLAS:")
    print("  " + ", ".join(f"{name} {each * 1e3:.0f} ms" for name, each in times.items()))
    print(verdict("eager over native", times["eager"] / times["native"], at_least=2))
    print(verdict("eager over dmdas", times["eager"] / times["dmdas"], at_least=1.25))
    print(verdict("dmdas over alone", times["dmdas"] / times["fast worker alone"], at_most=1.05))


def main() -> None:
    parts = {"overhead": overhead, "unequal": unequal}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts, help="repeatable")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the script")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ModelWarning)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PERFCAL_HOME"] = scratch
        for name in options.only or parts:
            parts[name](scratch, options.quick)


if __name__ == "__main__":
    main()
