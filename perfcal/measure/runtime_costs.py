"""What the runtime adds to the kernels' own time, which a simulation needs."""

from __future__ import annotations

import statistics
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime import RW, R, Runtime, W, codelet
from perfcal_runtime.devices import Machine
from perfcal_runtime.linalg.graph import TaskGraph
from perfcal_runtime.runtime import SessionRuntime
from perfcal_runtime.session import threaded_session

_REPEATS = 3
_TASKS = 400
#: Of the copied matrix: past the caches, and past the size from which malloc maps fresh pages.
_ROWS, _TILE, _TILES_PER_WORKER, _MOST_COLUMNS = 2560, 512, 2, 16384


class RuntimeCosts(NamedTuple):
    task_seconds: float = 0.0
    copy_bandwidth: float | None = None
    submit_seconds: float = 0.0


@codelet(modes=(R, R, RW), dims=("m", "n"))
def _nothing(a: object, b: object, c: object, alpha: float) -> None:
    """As many operands as a gemm, and no work."""


@codelet(modes=(R, W))
def _copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    np.copyto(target, source)


def measure_runtime_costs(machine: Machine) -> RuntimeCosts:
    """Time empty tasks, and tiles being copied into a new matrix, on the machine's CPU workers."""
    cores = tuple(worker for worker in machine.workers if worker.kind == "cpu")
    if not cores:
        return RuntimeCosts()
    columns = min(max(len(cores), 2) * _TILES_PER_WORKER * _TILE, _MOST_COLUMNS)
    matrix = np.ones((_ROWS, columns), order="F")
    with SessionRuntime(threaded_session(Machine(workers=cores))) as runtime:
        task = statistics.median(_seconds_per_task(runtime) for _ in range(_REPEATS))
        copy = statistics.median(_copy_seconds(runtime, matrix) for _ in range(_REPEATS))
        submit = statistics.median(_seconds_to_submit(runtime) for _ in range(_REPEATS))
    return RuntimeCosts(task, matrix.nbytes / (copy * len(cores)), submit)


def _seconds_per_task(runtime: Runtime) -> float:
    tiles = [runtime.register(shape=(1, 1)) for _ in range(16)]
    start = time.perf_counter()
    for step in range(_TASKS):
        operands = tiles[step % 2], tiles[2 + step % 2], tiles[4 + step % 12]
        runtime.submit(_nothing, *operands, args={"alpha": 1.0})
    runtime.wait()
    return (time.perf_counter() - start) / _TASKS


def _seconds_to_submit(runtime: Runtime) -> float:
    """As linalg does it, with a pass over the graph for priorities. No task can start meanwhile."""
    gate, *tiles = (runtime.register(shape=(1, 1)) for _ in range(16))
    runtime.acquire(gate)
    start = time.perf_counter()
    graph = TaskGraph(runtime)
    for step in range(_TASKS):
        graph.add(_nothing, gate, tiles[step % 3], tiles[3 + step % 12], args={"alpha": 1.0})
    graph.submit()
    seconds = time.perf_counter() - start
    runtime.release(gate)
    runtime.wait()
    return seconds / _TASKS


def _copy_seconds(runtime: Runtime, matrix: NDArray[Any]) -> float:
    source, target = runtime.register(matrix), runtime.register(shape=matrix.shape)
    sources, targets = runtime.partition(source, _TILE), runtime.partition(target, _TILE)
    start = time.perf_counter()
    for pair in zip(sources.T.ravel().tolist(), targets.T.ravel().tolist(), strict=True):
        runtime.submit(_copy, *pair)
    runtime.wait()
    seconds = time.perf_counter() - start
    for handle in (source, target):
        runtime.unregister(handle, write_back=False)
    return seconds
