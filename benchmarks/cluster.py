"""Cholesky beside dask.array on the same cluster: two worker processes on loopback, one core each.

Both start from a matrix whose tiles are on the workers, and end with the factor there. Each uses
the best of the same tile sizes. A ratio is dask.array's median time over ours.

NumPy cannot be given another BLAS. So in the unequal case the functions that dask.array's tasks
call for products and triangular solves are replaced, on the second worker only, by calls of the
same reference library that we use there. Its diagonal factorisations stay on OpenBLAS.
"""

from __future__ import annotations

import argparse
import sysconfig
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, futures_of
from harness import alternate

import perfcal
from perfcal_runtime import RW, Model, ModelWarning, Runtime, codelet, devices, kernels, linalg
from perfcal_runtime.executors.dask.connection import connect
from perfcal_runtime.executors.dask.nodes import plan_fleet, probe_workers

REFERENCE = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "", "blas/libblas.so.3")
Contender = Callable[[], float]


@codelet(modes=(RW,))
def touch(tile: Any) -> None:
    pass


def entries(rows: slice, columns: slice) -> Any:
    i, j = np.ogrid[rows, columns]
    return 1 / (1 + abs(i - j)) + 20 * (i == j)


def dask_block(block_info: Any = None) -> Any:
    return entries(*(slice(*each) for each in block_info[None]["array-location"]))


def require_right(last_rows: Any, size: int) -> None:
    """The last rows of the factor depend on all of it."""
    corner = slice(size - len(last_rows), size)
    np.testing.assert_allclose(last_rows @ last_rows.T, entries(corner, corner), atol=1e-10)


def finish(array: Any) -> None:
    for future in futures_of(array):
        if (error := future.exception()) is not None:
            raise error


def with_dask(client: Client, size: int, tile: int) -> float:
    blocks = (tile,) * (size // tile)
    matrix = client.persist(da.map_blocks(dask_block, chunks=(blocks, blocks), dtype=float))
    finish(matrix)
    start = time.perf_counter()
    factor = client.persist(da.linalg.cholesky(matrix, lower=True))
    finish(factor)
    seconds = time.perf_counter() - start
    require_right(client.compute(factor[-8:]).result(), size)
    return seconds


def with_perfcal(client: Client, model: Model, blas: Any, size: int, tile: int) -> float:
    with Runtime(model, cluster=client, blas=blas) as runtime:
        matrix = linalg.TiledMatrix.from_function(runtime, entries, shape=(size, size), tile=tile)
        runtime.wait()
        start = time.perf_counter()
        factor = linalg.cholesky(runtime, matrix)
        runtime.wait()
        seconds = time.perf_counter() - start
        require_right(np.hstack([runtime.acquire(t)[-8:] for t in factor.tiles[-1]]), size)
    return seconds


def use_reference_blas(path: str, dask_worker: Any) -> None:
    """On a worker. Tasks name their functions, so they find these in place of the originals."""
    import dask.array.linalg

    spec = devices.WorkerSpec(name="ref", device="cpu-ref", kind="cpu", blas=path)
    dask_worker.reference_calls = 0

    def call(kernel: str, *operands: Any, **flags: Any) -> Any:
        dask_worker.reference_calls += 1
        with devices.open_backend(spec):
            kernels.get(kernel)(*map(np.asfortranarray, operands), **flags)
        return operands[-1]

    def dot(a: Any, b: Any) -> Any:
        return call("dgemm", a, b, np.empty((len(a), b.shape[1]), order="F"), transb="N", beta=0)

    def solve(a: Any, b: Any) -> Any:
        return call("dtrsm", a, np.array(b, order="F"), side="L", transa="N")

    np.dot, dask.array.linalg._solve_triangular_lower = dot, solve


def compare(blas: Any, size: int, tiles: list[int], rounds: int, budget: float) -> dict[str, float]:
    with connect("local:2") as client, tempfile.TemporaryDirectory() as folder:
        options = {"precisions": "d", "budget": budget, "max_size": max(tiles), "report": False}
        model = perfcal.calibrate(cluster=client, blas=blas, out=folder, quiet=True, **options)
        second = [plan_fleet(probe_workers(client, blas), None, None).nodes[1].address]
        if blas:
            client.run(use_reference_blas, blas["ref"], workers=second)
        contenders: dict[str, Contender] = {}
        for tile in tiles:
            contenders[f"perfcal, tile {tile}"] = partial(
                with_perfcal, client, model, blas, size, tile
            )
            contenders[f"dask.array, tile {tile}"] = partial(with_dask, client, size, tile)
        with_dask(client, 256, 64)  # the workers import dask.array
        medians = alternate(contenders, rounds)
        if blas:
            calls = client.run(lambda dask_worker: dask_worker.reference_calls, workers=second)
            assert calls[second[0]], "dask.array made no call of the reference BLAS"
    return medians


def cpu_seconds(program: Callable[[], object]) -> float:
    """Of this process, which holds the client and the scheduler."""
    start = time.process_time()
    program()
    return time.process_time() - start


def per_task(client: Client, count: int) -> float:
    with Runtime(cluster=client) as runtime:
        handles = [runtime.register(shape=1) for _ in range(16)]

        def program() -> None:
            for index in range(count):
                runtime.submit(touch, handles[index % len(handles)])
            runtime.wait()

        return cpu_seconds(program) / count


def per_tile(client: Client, count: int) -> float:
    with Runtime(cluster=client) as runtime:
        handles = [runtime.register(np.ones((1024, 1024), order="F")) for _ in range(count)]

        def program() -> None:
            for handle in handles:
                runtime.submit(touch, handle)
            runtime.wait()

        return cpu_seconds(program) / count


def client_costs(quick: bool) -> None:
    """`local:N`'s own client, which needs no socket, beside one that dials the same scheduler."""
    tasks, tiles, rounds = (100, 4, 3) if quick else (400, 12, 5)
    with connect("local:2") as own:
        address = own.run_on_scheduler(lambda dask_scheduler: dask_scheduler.address)
        with Client(address, security=own.security, set_as_default=False) as dialled:
            clients = {"in process": own, "over TLS": dialled}
            for title, measure, count in (
                ("an empty task", per_task, tasks),
                ("an 8 MiB tile, to a node and back", per_tile, tiles),
            ):
                contenders = {name: partial(measure, each, count) for name, each in clients.items()}
                medians = alternate(contenders, rounds)
                print(f"CPU time of client and scheduler for {title}")
                for name, seconds in medians.items():
                    print(f"  {name:24}{seconds * 1e3:7.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it runs")
    parser.add_argument("--reference", default=str(REFERENCE), help="the reference BLAS")
    parser.add_argument("--client", action="store_true", help="time the client's CPU instead")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ModelWarning)
    if options.client:
        client_costs(options.quick)
        return
    cases = [
        ("equal workers", None, 6144, [768, 1024], 1.0),
        ("one with the reference BLAS", {"ref": options.reference}, 6144, [512, 1024], 1.5),
    ]
    for title, blas, size, tiles, target in cases:
        rounds, budget = (1, 4) if options.quick else (7, 10)
        if options.quick:
            size, tiles = 768, [192]
        medians = compare(blas, size, tiles, rounds, budget)
        print(f"Cholesky, double precision, order {size}, {title}")
        for name, seconds in medians.items():
            print(f"  {name:24}{seconds:7.2f} s{size**3 / 3e9 / seconds:7.1f} GFlop/s")
        ours, theirs = (
            min(seconds for name, seconds in medians.items() if name.startswith(side))
            for side in ("perfcal", "dask")
        )
        print(f"  ratio {theirs / ours:.2f}, target {target}")


if __name__ == "__main__":
    main()
