"""Dense linear algebra beside StarPU, threaded LAPACK, dask.array and NumPy.

Our time is the whole `linalg` call, from host arrays to host arrays, on a runtime that has just
started. A ratio is the other's median time over ours, so above 1 means that we are quicker. StarPU
reports its own time, for a factorisation in place with no check of the input.
"""

from __future__ import annotations

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import scipy.linalg
from harness import alternate, debian_library, seconds_of
from threadpoolctl import threadpool_limits

from perfcal.workloads.problems import Inputs, Workload
from perfcal.workloads.registry import make_workload
from perfcal_runtime import ModelWarning, Runtime, linalg

Contender = Callable[[], float]
CALLS: dict[str, Callable[..., Any]] = {
    "cholesky": linalg.cholesky,
    "gemm": linalg.matmul,
    "qr": linalg.qr,
}
#: Each problem's workload, precision, rows, columns and tile.
PROBLEMS = {
    "cholesky": ("cholesky", "s", 7680, None, 480),
    "gemm": ("gemm", "d", 4096, None, None),
    "qr": ("qr", "d", 4096, None, None),
    "tall-qr": ("qr", "d", 100_000, 256, None),
}


@dataclass
class Bench:
    model: str | None
    rounds: int
    quick: bool
    cores: int
    warm: bool = False  # whether each runtime makes the call once before it is timed

    def problem(self, name: str) -> tuple[Workload, int | None]:
        kind, precision, rows, columns, tile = PROBLEMS[name]
        scale = 8 if self.quick else 1
        workload = make_workload(kind, size=rows // scale, columns=columns, precision=precision)
        return workload, tile and tile // scale

    def ours(
        self,
        workload: Workload,
        inputs: Inputs,
        workers: Mapping[str, int] | None = None,
        blas: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Contender:
        """Its first result is checked."""
        unchecked = True

        def contender() -> float:
            nonlocal unchecked
            given = [each.copy("K") for each in inputs] if options.get("overwrite") else inputs
            results, call = [], CALLS[workload.name]
            with Runtime(self.model, workers=workers or {"cpu": self.cores}, blas=blas) as runtime:
                if self.warm:
                    call(runtime, *[each.copy("K") for each in inputs], **options)
                seconds = seconds_of(lambda: results.append(call(runtime, *given, **options)))
            if unchecked and not workload.residual(inputs, results[0]) <= workload.tolerance:
                sys.exit(f"{workload.name} gave a wrong result")
            unchecked = False
            return seconds

        return contender

    def threaded(self, call: Callable[[], object], threads: int | None = None) -> Contender:
        def contender() -> float:
            with threadpool_limits(threads or self.cores, user_api="blas"):
                return seconds_of(call)

        return contender

    def race(
        self,
        workload: Workload,
        ours: Mapping[str, Contender],
        others: Mapping[str, tuple[Contender, float | None]],
    ) -> None:
        """Ratios are to the first of ours."""
        times = alternate({**ours, **{name: run for name, (run, _) in others.items()}}, self.rounds)
        rows, columns = workload.shape
        print(f"\n{workload.name}, {workload.dtype}, {rows} x {columns}")
        for name, seconds in times.items():
            line = f"  {name:<28}{seconds:8.3f} s {workload.flops / seconds / 1e9:8.1f} GFlop/s"
            if name in others:
                ratio, target = seconds / times[next(iter(ours))], others[name][1]
                line += f"   ratio {ratio:.2f}"
                if target is not None:
                    line += f", target {target:.2f}: {'met' if ratio >= target else 'MISSED'}"
            print(line, flush=True)


def starpu(order: int, tile: int, cores: int, home: str) -> Contender | None:
    """Debian's build of the example, warmed up so that dmdas has its models."""
    program = next(Path("/usr/lib").glob("*/starpu/examples/cholesky_implicit"), None)
    openblas = next(Path("/usr/lib").glob("*/openblas-pthread"), None)
    if program is None or openblas is None:
        print("StarPU is left out: install starpu-examples and libopenblas0")
        return None
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(openblas),
        "OPENBLAS_NUM_THREADS": "1",
        "STARPU_HOME": home,
        "STARPU_NCPU": str(cores),
        "STARPU_NCUDA": "0",
        "STARPU_NOPENCL": "0",
        "STARPU_SCHED": "dmdas",
    }

    def contender() -> float:
        command = [str(program), "-size", str(order), "-nblocks", str(order // tile)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return float(re.findall(rf"^{order}\s+([\d.]+)", done.stdout, re.MULTILINE)[-1]) / 1e3

    contender()
    return contender


def cholesky(bench: Bench) -> None:
    import dask.array

    workload, tile = bench.problem("cholesky")
    assert tile is not None
    (a,) = inputs = workload.inputs(0)
    chunks = dask.array.from_array(a, chunks=tile, name=False)

    def with_dask() -> object:
        lower = dask.array.linalg.cholesky(chunks, lower=True)
        return lower.compute(scheduler="threads", num_workers=bench.cores)

    lapack = partial(scipy.linalg.cholesky, a, lower=True, check_finite=False)
    ours = {
        "perfcal": bench.ours(workload, inputs, tile=tile),
        "perfcal, overwrite": bench.ours(workload, inputs, tile=tile, overwrite=True),
        "perfcal, row-major": bench.ours(workload, (a.T,), tile=tile),
    }
    others: dict[str, tuple[Contender, float | None]] = {
        "threaded LAPACK": (bench.threaded(lapack), 0.95),
        "threaded potrf, in place": (in_place(bench, a, "potrf", lower=True, clean=False), None),
        "dask.array": (bench.threaded(with_dask, 1), 1.3),
    }
    with tempfile.TemporaryDirectory() as home:
        if (rival := starpu(len(a), tile, bench.cores, home)) is not None:
            others["StarPU dmdas"] = (rival, 1.0)
            # StarPU links Debian's OpenBLAS, which is another version than SciPy's.
            blas = {"debian": debian_library("openblas-pthread/libopenblas.so.0")}
            ours["perfcal, overwrite, Debian"] = bench.ours(
                workload, inputs, {"cpu-debian": bench.cores}, blas, tile=tile, overwrite=True
            )
        bench.race(workload, ours, others)


def in_place(bench: Bench, a: Any, routine: str, **options: Any) -> Contender:
    """The bare LAPACK call, on a copy that is made beforehand."""
    call = scipy.linalg.get_lapack_funcs(routine, [a])
    return lambda: bench.threaded(partial(call, a.copy("F"), overwrite_a=True, **options))()


def gemm(bench: Bench) -> None:
    workload, _ = bench.problem("gemm")
    inputs = workload.inputs(0)
    numpy = bench.threaded(lambda: np.matmul(*inputs))
    bench.race(workload, {"perfcal": bench.ours(workload, inputs)}, {"numpy.matmul": (numpy, 0.9)})


def qr(bench: Bench, name: str, target: float) -> None:
    workload, _ = bench.problem(name)
    (a,) = inputs = workload.inputs(0)
    work, _ = scipy.linalg.lapack.dgeqrf_lwork(*a.shape)
    geqrf = in_place(bench, a, "geqrf", lwork=int(work))
    ours = {"perfcal": bench.ours(workload, inputs)}
    bench.race(workload, ours, {"threaded geqrf, in place": (geqrf, target)})


def memory(bench: Bench) -> None:
    print("\npeak memory with overwrite=True, over the operands, each in a fresh process")
    options = ["--quick"] * bench.quick + (["--model", bench.model] if bench.model else [])
    for name in PROBLEMS:
        for order in "FC":
            command = [sys.executable, __file__, "--peak", name, order, *options]
            ratio = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            verdict = "met" if ratio <= 1.3 else "MISSED"
            print(f"  {name:<10}order {order}   {ratio:.2f}, target 1.30: {verdict}", flush=True)


def peak(bench: Bench, name: str, order: str) -> float:
    """The growth of the resident set from before the operands exist, over their size."""
    workload, tile = bench.problem(name)
    with Runtime(bench.model, workers={"cpu": bench.cores}) as runtime:
        before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        inputs = list(workload.inputs(0))
        if name == "gemm":
            inputs.append(np.zeros_like(inputs[0]))
        if order == "C":
            inputs = [each.ravel("F").reshape(each.shape) for each in inputs]
        if name == "gemm":
            linalg.gemm(runtime, *inputs, tile=tile)
        else:
            CALLS[workload.name](runtime, *inputs, tile=tile, overwrite=True)
    # getrusage would count the parent's peak, which a new process inherits.
    highest = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return float((highest - before) / sum(each.nbytes for each in inputs))


PARTS: dict[str, Callable[[Bench], None]] = {
    "cholesky": cholesky,
    "gemm": gemm,
    "qr": partial(qr, name="qr", target=0.8),
    "tall-qr": partial(qr, name="tall-qr", target=1.0),
    "memory": memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the script")
    parser.add_argument("--only", action="append", choices=PARTS, help="repeatable")
    parser.add_argument("--model", help="by default, the calibration that matches this machine")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peak", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore", ModelWarning)
    cores = joblib.cpu_count(only_physical_cores=True)
    bench = Bench(args.model, 1 if args.quick else args.rounds, args.quick, cores)
    if args.peak:
        print(peak(bench, *args.peak))
        return
    with Runtime(args.model, workers={"cpu": 1}) as runtime:
        print(f"{cores} cores, model: {runtime.model.folder if runtime.model else 'none'}")
    for name in args.only or PARTS:
        PARTS[name](bench)


if __name__ == "__main__":
    main()
