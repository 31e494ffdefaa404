"""The simulator against real runs, the tile that tune picks, schedules on mirage, and speed.

Noise is the relative difference between the medians of the odd and the even rounds of real runs.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from harness import debian_library, seconds_of, verdict

import perfcal
from perfcal.workloads.registry import make_workload
from perfcal_runtime import RW, Model, ModelWarning, R, Runtime, codelet, load_model, simulate

#: The sizes of each workload, and then its tiles.
GRID = {
    "gemm": ((1500, 2048, 3000), (256, 500, 1024)),
    "cholesky": ((2048, 3000, 5000), (192, 384, 640)),
    "qr": ((1200, 2048, 2500), (192, 320, 512)),
}
SWEEP = (128, 192, 256, 320, 384, 512, 640, 768, 1024, 1376, 2048)
MIRAGE = {"cpu": 9, "cuda": 3}


@dataclass
class Bench:
    scratch: Path
    data: Path
    rounds: int
    given: Path | None

    def model(self) -> Model:
        """One for gemm, Cholesky and QR, with the variants that they call."""
        folder = self.given or self.scratch / "all"
        if not folder.exists():
            kernels = "gemm,gemm:NN,gemm:NN0,trsm,syrk,potrf,geqrt,gemqrt,tpqrt,tpmqrt"
            calibrate(folder, kernels=kernels.split(","), budget=90)
        return load_model(folder)

    def timed(self, runs: Mapping[Any, Callable[[], float]]) -> dict[Any, list[float]]:
        times: dict[Any, list[float]] = {name: [] for name in runs}
        for name in [*runs] * self.rounds:
            times[name].append(runs[name]())
        return times


def calibrate(folder: Path, **options: Any) -> Model:
    return perfcal.calibrate(out=folder, precisions="d", report=False, quiet=True, **options)


def real(workload: str, matrix: Path | None = None, **options: Any) -> Callable[[], float]:
    """The call that `perfcal run` times, on an input that is made once."""
    job = make_workload(workload, size=options.pop("size", None), matrix=matrix)
    inputs, tile = job.inputs(0), options.pop("tile", None)

    def run() -> float:
        with Runtime(**options) as runtime:
            return seconds_of(lambda: job.call(runtime, inputs, job.pick_tile(runtime, tile)))

    return run


def errors_of(bench: Bench, cases: Mapping[str, dict[str, Any]]) -> tuple[list[float], list[float]]:
    errors, noises = [], []
    for name, times in bench.timed({name: real(**case) for name, case in cases.items()}).items():
        measured, predicted = statistics.median(times), perfcal.simulate(**cases[name]).seconds
        errors.append(abs(predicted / measured - 1))
        noises.append(abs(statistics.median(times[::2]) / statistics.median(times[1::2]) - 1))
        print(
            f"  {name:<34} real {measured:7.3f} s, simulated {predicted:7.3f} s, "
            f"{predicted / measured - 1:+6.1%}, noise {noises[-1]:.1%}"
        )
    return errors, noises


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
    errors, noises = errors_of(bench, cases)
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
    more = errors_of(bench, {name: case | mixed for name, case in cases.items()})
    errors, noises = errors + more[0], noises + more[1]
    for name, pick, target in (("median", statistics.median, 0.05), ("worst", max, 0.15)):
        print(verdict(f"{name} error", pick(errors), at_most=target))
        if pick(noises) > target:
            label = f"against 1.5 times the {name} noise of {pick(noises):.1%}"
            print(verdict(label, pick(errors), at_most=1.5 * pick(noises)))


def sparse(bench: Bench) -> None:
    import scipy.io
    import scipy.sparse.linalg

    grid = scipy.sparse.linalg.LaplacianNd((40, 40, 40), boundary_conditions="dirichlet")
    scipy.io.mmwrite(bench.scratch / "laplacian40.mtx", -grid.tosparse().astype(float))
    files = [bench.scratch / "laplacian40.mtx", *sorted(bench.data.glob("matrices/bcsstk1?.mtx"))]
    cases = {f.stem: {"workload": "sparse", "matrix": f, "model": bench.model()} for f in files}
    print(verdict("worst error", max(errors_of(bench, cases)[0]), at_most=0.2))


def tuning(bench: Bench) -> None:
    for name, size in (("cholesky", 6000), ("qr", 3000)):
        problem = {"workload": name, "size": size, "model": bench.model()}
        start = time.perf_counter()
        best = perfcal.tune(**problem)
        searching = time.perf_counter() - start
        runs = {tile: real(**problem, tile=tile) for tile in SWEEP}
        runs["tuned"] = real(**problem, tile=best.tile, policy=best.policy)
        runs["automatic"] = real(**problem)
        times = {tile: statistics.median(each) for tile, each in bench.timed(runs).items()}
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
    parts = {part.__name__: part for part in (accuracy, sparse, tuning, mirage, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts, help="repeatable")
    parser.add_argument("--model", type=Path, help="a calibration to use, or to make and keep")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="StarPU's files")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ModelWarning)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PERFCAL_HOME"] = scratch
        bench = Bench(Path(scratch), options.data, options.rounds, options.model)
        for name in options.only or parts:
            print(name, flush=True)
            parts[name](bench)


if __name__ == "__main__":
    main()
