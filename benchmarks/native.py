"""The native executor beside the Python scheduler, StarPU, threaded LAPACK and CHOLMOD.

A ratio is the other's median time over ours, so above 1 means that we are quicker. CHOLMOD needs
Debian's libsuitesparse-dev. It and StarPU call Debian's OpenBLAS, so we are timed on that too.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dense
import numpy as np
import scipy.io
import scipy.sparse
from harness import alternate, debian_library, seconds_of, verdict
from scheduling import CORES, with_starpu
from sparse_solver import laplacian

from perfcal.workloads.registry import make_workload
from perfcal_runtime import Runtime, linalg
from perfcal_runtime.linalg.sparse.equilibration import backward_errors

HERE = Path(__file__).parent
DEBIAN = {"debian": debian_library("openblas-pthread/libopenblas.so.0")}
Options = argparse.Namespace


def compiled(source: Path, scratch: Path, *flags: str) -> Path:
    built = scratch / source.stem
    subprocess.run(["cc", "-O2", source, "-o", built, *flags], check=True)
    return built


def tiny(options: Options) -> None:
    """daxpy on one entry, in chains."""
    count = 100_000

    def ours(chains: int, native: bool) -> float:
        with Runtime(options.model, native=native) as runtime:
            x, ys = runtime.register(np.ones(1)), [np.zeros(1) for _ in range(chains)]
            handles = [runtime.register(y) for y in ys]
            with runtime.capture() as graph:
                for index in range(count):
                    runtime.submit("daxpy", x, handles[index % chains])
            runtime.replay(graph)
            runtime.wait()
            seconds = seconds_of(lambda: (runtime.replay(graph), runtime.wait()))
        assert sum(ys) == 2 * count
        return seconds / count

    starpu = next(Path("/usr/lib").glob("*/starpu/examples/async_tasks_overhead"), None)
    for chains in (1, 100, count):
        contenders = {"native": partial(ours, chains, True), "Python": partial(ours, chains, False)}
        if starpu and chains == 1:
            contenders["StarPU"] = partial(with_starpu, starpu, count, str(options.scratch))
        times = alternate(contenders, 3)
        print(f"  {chains} chains: " + ", ".join(f"{k} {v * 1e6:.2f} us" for k, v in times.items()))
        print(verdict("us a replayed task", times["native"] * 1e6, at_most=0.5))


def sleeping_runtime(options: Options, workers: int, native: bool = True) -> Runtime:
    library = options.scratch / "sleeping_blas"
    if not library.exists():
        compiled(HERE / "sleeping_blas.c", options.scratch, "-shared", "-fPIC")
    return Runtime(workers={"cpu-asleep": workers}, blas={"asleep": str(library)}, native=native)


def tridiagonal(size: int) -> Any:
    """With every page written, as a dense matrix has."""
    a = np.full((size, size), 0.0, order="F")
    a.flat[:: size + 1], a.flat[size :: size + 1] = 4, 1
    return a


def building(options: Options) -> None:
    """The calling thread's time in a call on arrays, which is all that precedes the two graphs."""
    for size, tile, workers in ((8192, 256, 64), (8192, 128, 64), (4096, 128, 2), (2048, 256, 2)):
        a, times = tridiagonal(size), []
        for _ in range(5):
            with sleeping_runtime(options, workers) as runtime:
                start = time.thread_time()
                linalg.cholesky(runtime, a, tile=tile, overwrite=True)
                times.append(time.thread_time() - start)
                tasks = sum(runtime.statistics().tasks.values())
        seconds = statistics.median(times)
        label = (
            f"{size} by {tile}, {workers} workers: {tasks} tasks in {seconds * 1e3:.1f} ms, us each"
        )
        print(verdict(label, seconds / tasks * 1e6, at_most=2))


def scaling(options: Options) -> None:
    """Checking the input and clearing the other triangle are real work, on this machine's cores."""
    for size, tile in ((8192, 256), (8192, 128)):
        a = tridiagonal(size)

        def ours(workers: int, native: bool = True, tiled: bool = False) -> float:
            with sleeping_runtime(options, workers, native) as runtime:
                given = linalg.TiledMatrix.from_array(runtime, a, tile=tile) if tiled else a  # noqa: B023
                call = partial(linalg.cholesky, runtime, given, tile=tile, overwrite=True)  # noqa: B023
                return seconds_of(lambda: (call(), runtime.wait()))

        contenders = {
            "an array": partial(ours, 64),
            "a tiled matrix": partial(ours, 64, tiled=True),
            "Python, an array": partial(ours, 64, native=False),
        }
        times, serial = alternate(contenders, options.rounds), ours(1, tiled=True)
        print(
            f"  {size} by {tile}: {serial:.2f} s on one worker, {size**3 / 120e9:.2f} s asked for"
        )
        for name, seconds in times.items():
            label = f"{name}, {seconds * 1e3:.0f} ms: speed-up on 64 workers"
            is_target = tile == 256 and not name.startswith("Python")
            speed_up = serial / seconds
            print(
                verdict(label, speed_up, at_least=45) if is_target else f"  {label}: {speed_up:.3g}"
            )


def cholesky(options: Options) -> None:
    """As for the peers, the timed call is not the first. That one also lays out its models."""
    fresh = dense.Bench(options.model, options.rounds, False, CORES)
    bench = dataclasses.replace(fresh, warm=True)
    for tile, target in ((256, 1.15), (128, 1.3)):
        job = make_workload("cholesky", size=4096, precision="s")
        ours = partial(bench.ours, job, job.inputs(0), tile=tile, overwrite=True)
        if starpu := dense.starpu(4096, tile, CORES, str(options.scratch)):
            both = {f"tile {tile}, Debian": ours({"cpu-debian": CORES}, DEBIAN), "SciPy": ours()}
            bench.race(job, both, {"StarPU dmdas": (starpu, target)})
    for size in (2048, 4096):
        job = make_workload("cholesky", size=size)
        (a,) = inputs = job.inputs(0)
        potrf = dense.in_place(bench, a, "potrf", lower=True, clean=False)
        tiles = {f"tile {tile or 'chosen'}": tile for tile in (None, 192, 384)}
        ours = {k: bench.ours(job, inputs, tile=v, overwrite=True) for k, v in tiles.items()}
        ours["chosen, a first call"] = fresh.ours(job, inputs, overwrite=True)
        bench.race(job, ours, {"threaded potrf": (potrf, 1.05)})


def sparse(options: Options) -> None:
    program = compiled(HERE / "programs/cholmod_times.c", options.scratch, "-lcholmod")
    matrices = {"40^3 grid": laplacian(40), "400^2 grid": laplacian(400, 2)}
    if (path := options.data / "matrices/bcsstk18.mtx").exists():
        matrices = {"bcsstk18": scipy.sparse.csc_array(scipy.io.mmread(path)), **matrices}
    for name, a in matrices.items():
        scipy.io.mmwrite(options.scratch / "a.mtx", a, symmetry="symmetric")
        peer = partial(cholmod, program, options.scratch / "a.mtx")
        contenders: dict[str, Callable[[], Any]] = {
            "perfcal": partial(phases, a, model=options.model),
            "perfcal, Debian": partial(phases, a, workers={"cpu-debian": CORES}, blas=DEBIAN),
            "perfcal, Python": partial(phases, a, model=options.model, native=False),
            **{f"CHOLMOD, {count} threads": partial(peer, count) for count in sorted({1, CORES})},
        }
        found: dict[str, list[Any]] = {each: [] for each in contenders}
        for index in range(options.rounds):
            for each in list(contenders)[:: -1 if index % 2 else 1]:
                found[each].append(contenders[each]())
        medians = {each: np.median(rows, axis=0) for each, rows in found.items()}
        print(f"  {name:<22} first call, refactor and solve in ms; entries")
        for each, (*seconds, entries) in medians.items():
            print(f"  {each:<22}{''.join(f'{t * 1e3:10.1f}' for t in seconds)}{entries:12,.0f}")
        best = np.min([row for each, row in medians.items() if each.startswith("CHOLMOD")], axis=0)
        for each in ("perfcal", "perfcal, Debian"):
            print(verdict(f"{each}: numeric phase", best[1] / medians[each][1], at_least=1))
            print(verdict(f"{each}: solve", best[2] / medians[each][2], at_least=0.5))


def phases(a: Any, **options: Any) -> list[float]:
    b = np.ones(a.shape[0])
    with Runtime(**options) as runtime:
        start = time.perf_counter()
        factor = linalg.sparse_factor(runtime, a)
        first = time.perf_counter() - start
        repeated = seconds_of(lambda: factor.refactor(a))
        x, solving = factor.solve(b), seconds_of(lambda: factor.solve(b))
    assert backward_errors(a.tocsr(), x, b) < 1e-13
    return [first, repeated, solving, factor.nnz]


def cholmod(program: Path, matrix: Path, threads: int) -> list[float]:
    settings = {
        "LD_LIBRARY_PATH": str(Path(DEBIAN["debian"]).parent),
        "OPENBLAS_NUM_THREADS": str(threads),
        "OMP_THREAD_LIMIT": "1",  # its own loops take four threads, however few the cores are
    }
    printed = subprocess.check_output([program, matrix], env=os.environ | settings, text=True)
    analysis, first, *rest = map(float, printed.split())
    return [analysis + first, *rest]


def main() -> None:
    parts = {part.__name__: part for part in (tiny, building, scaling, cholesky, sparse)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts, help="repeatable")
    parser.add_argument("--model", help="by default, the calibration that matches this machine")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="has matrices/")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # of having no model, and of more workers than cores
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        for name in options.only or parts:
            print(name, flush=True)
            parts[name](options)


if __name__ == "__main__":
    main()
