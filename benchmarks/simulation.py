"""The simulator against real runs, the tile that tune picks, schedules on mirage, and speed.

By default only `accuracy` runs, which takes about three minutes with its calibration.
Errors are given as they are, and with the change in the machine's speed since the calibration
taken out of each real run. Noise is the relative difference between
the medians of the odd and the even rounds of real runs.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from harness import debian_library, seconds_of, verdict

import perfcal
from perfcal.machine_speed import SpeedMonitor
from perfcal.workloads.execution import timed_call
from perfcal.workloads.registry import make_workload
from perfcal_runtime import RW, Model, ModelWarning, R, Runtime, codelet, load_model, simulate
from perfcal_runtime.models.schema import MachineSpeed

#: The sizes of each workload, and then its tiles.
GRID = {
    "gemm": ((1500, 2048, 3000), (256, 500, 1024)),
    "cholesky": ((2048, 3000, 5000), (192, 384, 640)),
    "qr": ((1200, 2048, 2500), (192, 320, 512)),
}
SWEEP = (128, 192, 256, 320, 384, 512, 640, 768, 1024, 1376, 2048)
MIRAGE = {"cpu": 9, "cuda": 3}

T = TypeVar("T")


class RealRun(NamedTuple):
    seconds: float
    idle_seconds: float  # of the average worker
    reference_seconds: float  # the mean of the arithmetic loop meanwhile


@dataclass
class Bench:
    scratch: Path
    data: Path
    rounds: int
    given: Path | None
    budget: float
    warm_up: bool

    def model(self) -> Model:
        """One for gemm, Cholesky and QR, with the variants that they call."""
        folder = self.given or self.scratch / "all"
        if not folder.exists():
            kernels = "gemm,gemm:NN,gemm:NN0,trsm,syrk,potrf,geqrt,gemqrt,tpqrt,tpmqrt"
            calibrate(folder, kernels=kernels.split(","), budget=self.budget)
        return load_model(folder)

    def timed(self, runs: Mapping[Any, Callable[[], T]]) -> dict[Any, list[T]]:
        times: dict[Any, list[T]] = {name: [] for name in runs}
        rng = random.Random(0)
        for _ in range(self.rounds):
            for name in rng.sample([*runs], len(runs)):  # so that none always follows the same one
                times[name].append(runs[name]())
        return times


def calibrate(folder: Path, **options: Any) -> Model:
    return perfcal.calibrate(out=folder, precisions="d", report=False, quiet=True, **options)


@cache
def with_inputs(workload: str, size: int | None, matrix: Path | None) -> tuple[Any, Any]:
    job = make_workload(workload, size=size, matrix=matrix)
    return job, job.inputs(0)


def real(
    bench: Bench, workload: str, matrix: Path | None = None, **options: Any
) -> Callable[[], RealRun]:
    """The call that `perfcal run` times, on an input that is made once."""
    job, inputs = with_inputs(workload, options.pop("size", None), matrix)
    tile = options.pop("tile", None)

    def run() -> RealRun:
        with Runtime(**options) as runtime:
            start = time.perf_counter()
            used = job.pick_tile(runtime, tile)
            choosing = time.perf_counter() - start
            with SpeedMonitor() as monitor:
                _, seconds = timed_call(job, runtime, inputs, used, warm_up=bench.warm_up)
                idle = statistics.mean(runtime.statistics().idle_seconds.values())
        return RealRun(choosing + seconds, idle, mean_reference(monitor.speed))

    return run


def mean_reference(speed: MachineSpeed) -> float:
    return speed.arithmetic_seconds * speed.mean_slowdown


def errors_of(bench: Bench, cases: Mapping[str, dict[str, Any]]) -> dict[str, list[float]]:
    """Each case's signed errors, and its noise."""
    found: dict[str, list[float]] = {"as is": [], "same speed": [], "noise": []}
    for name, runs in bench.timed({n: real(bench, **case) for n, case in cases.items()}).items():
        then = mean_reference(cases[name]["model"].file.entries[0].speed)
        same = [run.seconds * then / run.reference_seconds for run in runs]
        measured, idle, _ = map(statistics.median, zip(*runs, strict=True))
        simulated = perfcal.simulate(**cases[name])
        found["as is"].append(simulated.seconds / measured - 1)
        found["same speed"].append(simulated.seconds / statistics.median(same) - 1)
        found["noise"].append(statistics.median(same[::2]) / statistics.median(same[1::2]) - 1)
        print(
            f"  {name:<34} real {measured:6.3f} s (idle {idle:.3f}), simulated "
            f"{simulated.seconds:6.3f} s ({statistics.mean(simulated.idle_seconds.values()):.3f}), "
            + ", ".join(f"{label} {each[-1]:+.1%}" for label, each in found.items())
        )
    return found


def summarise(found: Mapping[str, list[float]]) -> None:
    for label, errors in found.items():
        sizes = list(map(abs, errors))
        print(
            f"  {label}: mean signed {statistics.mean(errors):+.1%}, "
            f"median {statistics.median(sizes):.1%}, worst {max(sizes):.1%}"
        )


def accuracy(bench: Bench) -> None:
    model = bench.model()
    cases = {
        f"{name} {size}, tile {tile}": {
            "workload": name,
            "size": size,
            "tile": tile,
            "model": model,
        }
        for name, (sizes, tiles) in GRID.items()
        for size in sizes
        for tile in tiles
    }
    summarise(errors_of(bench, cases))


def unequal(bench: Bench) -> None:
    mixed = {"blas": {"ref": debian_library("blas/libblas.so.3")}}
    mixed["workers"] = {"cpu": 1, "cpu-ref": 1}
    mixed["model"] = calibrate(bench.scratch / "unequal", budget=30, max_size=512, **mixed)
    cases = {
        f"cholesky {size}, tile {tile}, unequal": {
            "workload": "cholesky",
            "size": size,
            "tile": tile,
        }
        for size, tile in ((2304, 384), (3000, 256), (4096, 384))
    }
    summarise(errors_of(bench, {name: case | mixed for name, case in cases.items()}))


def sparse(bench: Bench) -> None:
    import scipy.io
    import scipy.sparse.linalg

    grid = scipy.sparse.linalg.LaplacianNd((40, 40, 40), boundary_conditions="dirichlet")
    scipy.io.mmwrite(bench.scratch / "laplacian40.mtx", -grid.tosparse().astype(float))
    files = [bench.scratch / "laplacian40.mtx", *sorted(bench.data.glob("matrices/bcsstk1?.mtx"))]
    plane = scipy.sparse.linalg.LaplacianNd((300, 300), boundary_conditions="dirichlet")
    scipy.io.mmwrite(bench.scratch / "plane300.mtx", -plane.tosparse().astype(float))
    files.append(bench.scratch / "plane300.mtx")
    cases = {f.stem: {"workload": "sparse", "matrix": f, "model": bench.model()} for f in files}
    summarise(errors_of(bench, cases))


def tuning(bench: Bench) -> None:
    for name, size in (("cholesky", 6000), ("qr", 3000)):
        problem = {"workload": name, "size": size, "model": bench.model()}
        start = time.perf_counter()
        best = perfcal.tune(**problem)
        searching = time.perf_counter() - start
        runs = {tile: real(bench, **problem, tile=tile) for tile in SWEEP}
        policy = None if best.executor == "native" else best.policy
        runs["tuned"] = real(bench, **problem, tile=best.tile, policy=policy)
        runs["automatic"] = real(bench, **problem)
        times = {
            tile: statistics.median(run.seconds for run in each)
            for tile, each in bench.timed(runs).items()
        }
        sweep = {tile: times[tile] for tile in SWEEP}
        print(f"  {name} {size}: tune took {searching:.2f} s to pick {best.tile} and {best.policy}")
        print("  " + ", ".join(f"{tile}: {seconds:.3f}" for tile, seconds in times.items()))
        print(verdict("its time over the best", times["tuned"] / min(sweep.values()), at_most=1.05))
        print(verdict("one real sweep over tune", sum(sweep.values()) / searching, at_least=20))


def mirage(bench: Bench) -> None:
    folder = bench.scratch / "mirage"
    perfcal.import_model(bench.data / "starpu-1.3", host="mirage", out=folder)
    run = partial(
        perfcal.simulate, "cholesky", precision="s", tile=960, model=folder, workers=MIRAGE
    )
    large = run(size=32 * 960)
    print(verdict("dmdas over the bound", large.seconds / large.lower_bound_seconds, at_most=1.15))
    gains = []
    for count in range(8, 21):
        greedy = run(size=count * 960, noise=True, runs=5, seed=count)
        start = time.perf_counter()
        planned = run(size=count * 960, noise=True, runs=5, seed=count, policy="plan")
        gains.append(greedy.seconds / planned.seconds)
        print(
            f"  {count} x {count}: dmdas {greedy.seconds:.3f} s, plan {planned.seconds:.3f} s, "
            f"{gains[-1]:.3f}x (planned and simulated in {time.perf_counter() - start:.1f} s)"
        )
    print(verdict("dmdas over plan, mean", statistics.mean(gains), at_least=1.08))
    rate = sum(large.tasks.values()) / seconds_of(lambda: run(size=32 * 960))
    print(f"  simulated with GPUs, linalg's own work included: {rate:,.0f} tasks a second")


@codelet(modes=(R, RW), cost=lambda device: 1e-3)
def update(x: object, y: object) -> None:
    pass


def speed(bench: Bench) -> None:
    model = bench.model()

    def program(runtime: Runtime, count: int) -> None:
        data = [runtime.register(shape=1000) for _ in range(1009)]
        for step in range(count):
            runtime.submit(update, data[step * 7 % 1009], data[step % 1009])

    for count in (10_000, 100_000, 1_000_000):
        run = partial(simulate, partial(program, count=count), model, workers={"cpu": 16})
        seconds = statistics.median(seconds_of(run) for _ in range(1 if count > 1e5 else 5))
        print(verdict(f"{count:,} tasks, thousands a second", count / seconds / 1e3, at_least=30))
    for count in (40, 180):
        options = {"size": count * 256, "tile": 256, "model": model, "workers": {"cpu": 16}}
        start = time.perf_counter()
        tasks = sum(perfcal.simulate("cholesky", **options).tasks.values())
        rate = tasks / (time.perf_counter() - start) / 1e3
        print(verdict(f"Cholesky of {tasks:,} tasks, thousands a second", rate, at_least=30))


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, unequal, sparse, tuning, mirage, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts, help="repeatable")
    parser.add_argument("--model", type=Path, help="a calibration to use, or to make and keep")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="StarPU's files")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--budget", type=float, default=60, help="seconds of the calibration")
    parser.add_argument("--no-warm-up", action="store_true", help="leave free memory as it is")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ModelWarning)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PERFCAL_HOME"] = scratch
        bench = Bench(
            Path(scratch),
            options.data,
            options.rounds,
            options.model,
            options.budget,
            not options.no_warm_up,
        )
        for name in options.only or ["accuracy"]:
            print(name, flush=True)
            parts[name](bench)


if __name__ == "__main__":
    main()
