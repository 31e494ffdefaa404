"""The measurements that gpu.py takes on a GPU. Each result is printed as soon as it is known.

timing  kernels behind the blocking kernel, beside plain events and a long run of calls
links   staged and pinned copies, and what pinning in place would cost
cupy    whole `linalg` calls beside CuPy alone, from host arrays to host arrays
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import alternate, seconds_of

from perfcal.measure.links import measure_links
from perfcal.workloads.problems import Workload
from perfcal.workloads.registry import make_workload
from perfcal_runtime import Runtime, devices, kernels, linalg
from perfcal_runtime.devices.base import Array, BlockingBackend, DeviceMemory, WorkerSpec

ONE_GPU = {"cuda": 1}
#: The workload and its order, in double precision.
PROBLEMS = [("cholesky", 16384), ("gemm", 8192), ("qr", 8192)]


def first_gpu() -> WorkerSpec:
    return devices.plan_workers(ONE_GPU).workers[0]


def identity(memory: DeviceMemory, n: int, dtype: Any) -> Array:
    there = memory.allocate((n, n), np.dtype(dtype), "F")
    memory.copy(there, np.eye(n, dtype=dtype, order="F"))
    return there


def timing(args: argparse.Namespace) -> None:
    spec, repeats = first_gpu(), 3 if args.quick else 30
    reference = devices.KINDS[spec.kind].reference_size
    cases = [("dgemm", 8), ("dgemm", 128), ("dpotrf", 128), ("sgemm", reference)]
    if not args.quick:
        cases += [("dgemm", 2048), ("dpotrf", 2048), ("dtrsm", 128), ("dtrsm", 2048)]
    print("medians in us; `in a run` is the time per call when many are queued at once")
    print(f"{'':<14}{'blocked':>10}{'plain':>10}{'in a run':>10}{'dispatch':>10}  timeouts")
    with devices.open_backend(spec) as backend:
        assert isinstance(backend, BlockingBackend)
        memory = devices.open_memory(spec)
        for name, n in cases:
            kernel, dtype = kernels.get(name), np.float32 if name[0] == "s" else np.float64
            call = partial(kernel, *(identity(memory, n, dtype) for _ in kernel.modes))
            print(f"{name:<8}{n:>6}{time_three_ways(backend, call, repeats)}", flush=True)


def time_three_ways(backend: BlockingBackend, call: Callable[[], object], repeats: int) -> str:
    def many() -> None:
        for _ in range(repeats):
            call()

    backend.launch(call)()  # loads its code
    blocked, timeouts = [], 0
    for _ in range(repeats):
        blocked.append(backend.time_call(call))
        timeouts += backend.timed_out()
    figures = [
        statistics.median(each.kernel for each in blocked),
        statistics.median(backend.launch(call)() for _ in range(repeats)),
        backend.time_call(many).kernel / repeats,
        statistics.median(each.dispatch for each in blocked),
    ]
    return "".join(f"{1e6 * each:10.1f}" for each in figures) + f"  {timeouts} of {repeats}"


def links(args: argparse.Namespace) -> None:
    spec = first_gpu()
    memory = devices.open_memory(spec)
    seconds = 0.2 if args.quick else 3
    for link in measure_links({spec.memory: memory}, seconds=seconds, clock=time.perf_counter):
        route = f"{link.source} to {link.target}, {'pinned' if link.pinned else 'staged'}"
        print(f"{route:<24}{link.latency * 1e6:8.1f} us{link.bandwidth / 1e9:8.1f} GB/s")
    array = np.ones(2**20 if args.quick else 2**27)

    def pin_and_unpin() -> None:
        with memory.pinned(array):
            pass

    seconds = statistics.median(seconds_of(pin_and_unpin) for _ in range(3))
    print(f"pinning in place and unpinning: {seconds / array.nbytes * 1e9:.3f} s a GB")


def with_cupy(workload: Workload, inputs: list[Any]) -> float:
    import cupy

    function = {
        "cholesky": cupy.linalg.cholesky,
        "gemm": cupy.matmul,
        "qr": partial(cupy.linalg.qr, mode="r"),
    }[workload.name]
    return seconds_of(lambda: cupy.asnumpy(function(*map(cupy.asarray, inputs)), order="A"))


def beside_cupy(args: argparse.Namespace) -> None:
    """Each contender keeps its memory pool between rounds, and its first call is not timed."""
    model = args.model if args.model and (args.model / "model.json").exists() else None
    print(f"model: {model}; a ratio is CuPy's median time over that one, so above 1 we are quicker")
    every = devices.plan_workers().workers
    cores = {"cpu": sum(worker.device == "cpu" for worker in every)}
    with Runtime(model, workers=cores | ONE_GPU) as both, Runtime(model, workers=ONE_GPU) as alone:
        for name, size in PROBLEMS:
            workload = make_workload(name, size=96 if args.quick else size, precision="d")
            runtimes = {"CPU and GPU": both}
            if name != "qr":  # whose panels need a core
                runtimes["GPU alone"] = alone
            inputs = workload.inputs(0)
            for order in "CF":
                print(f"{name} {workload.shape[0]}, order {order}", flush=True)
                ordered = [np.asarray(each, order=order) for each in inputs]
                race(workload, ordered, runtimes, 1 if args.quick else 3)


def race(workload: Workload, inputs: list[Any], runtimes: dict[str, Runtime], rounds: int) -> None:
    function = {"cholesky": linalg.cholesky, "gemm": linalg.matmul, "qr": linalg.qr}[workload.name]
    contenders = {"CuPy": partial(with_cupy, workload, inputs)}
    contenders["CuPy"]()
    for label, runtime in runtimes.items():
        call = partial(function, runtime, *inputs)
        if not workload.residual(inputs, call()) <= workload.tolerance:
            sys.exit(f"{workload.name} gave a wrong result on {label}")
        contenders[label] = partial(seconds_of, call)
    times = alternate(contenders, rounds)
    for label, seconds in times.items():
        rate, ratio = workload.flops / seconds / 1e9, times["CuPy"] / seconds
        print(f"  {label:<14}{seconds:8.3f} s{rate:9.0f} GFlop/s   ratio {ratio:.2f}", flush=True)


PARTS = {"timing": timing, "links": links, "cupy": beside_cupy}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--model", type=Path, help="a calibration folder, used if it is complete")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the script")
    args = parser.parse_args()
    PARTS[args.part](args)


if __name__ == "__main__":
    main()
