"""What the runtime adds to the kernels' own time, which a simulation needs.

It is timed on linalg's own tasks and calls. Passes over memory count the CPU time of their
thread, so that other programs on the machine disturb them less.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal.address_space import THREAD_BYTES, require_address_space
from perfcal_runtime import RW, R, Runtime, codelet, kernels, linalg
from perfcal_runtime.codelets import Codelet
from perfcal_runtime.core.runnable import GraphTask
from perfcal_runtime.devices import Machine
from perfcal_runtime.devices.planning import MOST_CPU_WORKERS
from perfcal_runtime.executors.task_costs import FLUSHING_BYTES
from perfcal_runtime.linalg.elementwise import C_SOURCE, CHECK, COPY, ZERO
from perfcal_runtime.linalg.graph import GraphBuilder, Operands, TaskGraph
from perfcal_runtime.linalg.grid import Grid
from perfcal_runtime.models.schema import NativeCosts
from perfcal_runtime.native.library import kernel_library, why_unavailable
from perfcal_runtime.runtime import SessionRuntime, session_of
from perfcal_runtime.session import threaded_session

_REPEATS = 3
_TASKS = 200
#: Two tiles make `FLUSHING_BYTES`. The matrix is past the caches, and past the size from which
#: malloc maps fresh pages.
_TILE = int((FLUSHING_BYTES / 16) ** 0.5)
_TILE_ROWS, _LEAST_TILE_COLUMNS, _MOST_TILE_COLUMNS = 8, 6, 48

Tile = NDArray[Any]


class RuntimeCosts(NamedTuple):
    """The fields of the same names in a model's `Device`."""

    task_seconds: float = 0.0
    copy_bandwidth: float | None = None
    submit_seconds: float = 0.0
    cold_task_seconds: float = 0.0
    step_seconds: float = 0.0
    scan_bandwidth: float | None = None
    touch_bandwidth: float | None = None
    native: NativeCosts | None = None


def measure_runtime_costs(machine: Machine) -> RuntimeCosts:
    """Time empty tasks, small linalg calls, and passes over tiles, on the CPU workers."""
    # On SciPy's BLAS, since the user's may be one that crashes.
    specs = (replace(worker, blas=None) for worker in machine.workers if worker.kind == "cpu")
    cores = Machine(workers=tuple(specs)[:MOST_CPU_WORKERS])  # these are threads of one process
    if not cores.workers:
        return RuntimeCosts()
    rows, columns = _matrix_shape(len(cores.workers))
    needed = 8 * rows * columns + len(cores.workers) * THREAD_BYTES
    require_address_space("starting the workers", needed)
    with SessionRuntime(threaded_session(cores)) as runtime:
        task = statistics.median(_seconds_per_task(runtime) for _ in range(_REPEATS))
        passes = np.array([_passes(runtime) for _ in range(_REPEATS)])
    # The least, since a hypervisor may have had to map some of the pages, at many times the cost.
    touch = float(passes[:, 0].min())
    _, copy, scan, cold = np.median(passes, axis=0).tolist()
    submit, step = np.median([_call_costs(cores) for _ in range(_REPEATS)], axis=0).tolist()
    return RuntimeCosts(
        task_seconds=task,
        copy_bandwidth=1 / (touch + copy),
        submit_seconds=submit,
        cold_task_seconds=max(cold, task),
        step_seconds=step,
        scan_bandwidth=1 / scan,
        touch_bandwidth=1 / touch,
        native=_native_costs(cores),
    )


@codelet(modes=(R, R, RW), dims=("m", "n"))
def _nothing(a: object, b: object, c: object, alpha: float) -> None:
    """As many operands as a gemm, and no work."""


def _seconds_per_task(runtime: Runtime) -> float:
    tiles = [runtime.register(shape=(1, 1)) for _ in range(16)]
    start = time.perf_counter()
    for step in range(_TASKS):
        operands = tiles[step % 2], tiles[2 + step % 2], tiles[4 + step % 12]
        runtime.submit(_nothing, *operands, args={"alpha": 1.0})
    runtime.wait()
    return (time.perf_counter() - start) / _TASKS


def _call_costs(cores: Machine) -> tuple[float, float]:
    """The calling thread's seconds for each task of a linalg call, and for each of its steps."""

    def product(tiles: int) -> tuple[float, int, int]:
        a = np.ones((4 * tiles, 4 * tiles), order="F")
        with SessionRuntime(threaded_session(cores)) as runtime:  # one that has cached nothing
            start = time.thread_time()
            linalg.matmul(runtime, a, a, tile=4)
            seconds, scheduler = time.thread_time() - start, session_of(runtime).scheduler
            return seconds, scheduler.calls, scheduler.steps

    (short, few, steps), (long, many, _) = product(2), product(5)
    submit = max(long - short, 0.0) / (many - few)
    return submit, max(short - few * submit, 0.0) / steps


def _touch(*tiles: Tile) -> None:
    for tile in tiles:
        tile[0] = tile[-1] = 1  # a column of a tile lies on two pages at most


def _copy(source: Tile, target: Tile) -> None:
    COPY(source, target, name="the matrix")


def _scan(*tiles: Tile) -> None:
    for tile in tiles:
        CHECK(tile, name="the matrix")


@codelet(modes=(RW, RW))
def _timed(first: Tile, second: Tile, *, work: Callable[[Tile, Tile], object]) -> float:
    start = time.thread_time()
    work(first, second)
    return time.thread_time() - start


@codelet(modes=(RW, RW))
def _flush_and_dispatch(first: Tile, second: Tile) -> tuple[float, float, float]:
    """Gives its start and end, and what flushed caches add to the dispatch of a kernel."""
    start, gemm, dispatches = time.thread_time(), kernels.get("dgemm"), []
    operands = [np.ones((1, 1)) for _ in range(3)]
    _copy(first, second)
    for _ in range(2):
        before = time.thread_time()
        gemm(*operands)
        dispatches.append(time.thread_time() - before)
    _copy(second, first)
    return start, time.thread_time(), dispatches[0] - dispatches[1]


def _matrix_shape(workers: int) -> tuple[int, int]:
    columns = min(max(2 * workers, _LEAST_TILE_COLUMNS), _MOST_TILE_COLUMNS)
    return _TILE_ROWS * _TILE, columns * _TILE


def _passes(runtime: Runtime) -> tuple[float, float, float, float]:
    """The seconds to touch, copy and scan a byte of a new matrix, and the cost of a cold task."""
    workers = session_of(runtime).workers
    matrix = runtime.register(shape=_matrix_shape(len(workers)))
    tiles = runtime.partition(matrix, _TILE).T.ravel().tolist()
    pairs = list(zip(tiles[: len(tiles) // 2], tiles[len(tiles) // 2 :], strict=True))

    def seconds(work: Callable[[Tile, Tile], object]) -> float:
        tasks = [runtime.submit(_timed, *pair, args={"work": work}) for pair in pairs]
        runtime.wait()
        # A thread's clock may be too coarse to see a pass, and a bandwidth must be finite.
        return max(float(sum(task.result() for task in tasks)), 1e-6) / matrix.nbytes

    touch, copy, scan = seconds(_touch), 2 * seconds(_copy), seconds(_scan)  # half is copied
    # On one worker, since the waits of many for the interpreter are what a simulation works out.
    tasks = [runtime.submit(_flush_and_dispatch, *each, on=workers[0].name) for each in pairs[:6]]
    runtime.wait()
    starts, ends, dispatches = np.transpose([task.result() for task in tasks])
    runtime.unregister(matrix, write_back=False)
    return touch, copy, scan, float(np.median(starts[1:] - ends[:-1]) + np.median(dispatches))


def _native_costs(cores: Machine) -> NativeCosts | None:
    """None without a compiler."""
    if why_unavailable():
        return None
    kernel_library(C_SOURCE, np.dtype(float))
    graph, batch, build = np.median([_graph_costs(cores) for _ in range(5)], axis=0).tolist()
    with SessionRuntime(threaded_session(cores, native=True)) as runtime:
        task = statistics.median(_seconds_per_native_task(runtime) for _ in range(_REPEATS))
        copy, scan = _native_passes(runtime)
    return NativeCosts(
        graph_seconds=graph,
        batch_seconds=batch,
        build_seconds=build,
        task_seconds=task,
        copy_bandwidth=1 / copy,
        scan_bandwidth=1 / scan,
    )


def _graph_costs(cores: Machine) -> tuple[float, float, float]:
    """The program's seconds for a graph, a batch and a task, from calls that compute little."""

    def timed(call: Callable[..., object], order: int, count: int) -> tuple[float, float, int, int]:
        a = np.eye(order, order="F")
        with SessionRuntime(threaded_session(cores, native=True)) as runtime:
            session_of(runtime).scheduler.observers.append(sizes := _GraphSizes())
            start, own = time.perf_counter(), time.thread_time()
            call(runtime, *[a] * count, tile=4)
            own = time.thread_time() - own
            return time.perf_counter() - start, own, sizes.batches, sizes.tasks

    whole, short, few_batches, few_tasks = timed(linalg.matmul, 8, 2)
    _, long, _, many_tasks = timed(linalg.matmul, 80, 2)
    _, varied, many_batches, _ = timed(linalg.qr, 23, 1)
    batch = max(varied - short, 0.0) / (many_batches - few_batches)
    build = max(long - short, 0.0) / (many_tasks - few_tasks)
    return max(whole - few_batches * batch, 0.0), batch, build


class _GraphSizes:
    """An observer that adds up the batches and the tasks of a run's graphs."""

    batches = tasks = 0

    def ran_graph(self, task: GraphTask, end: float) -> None:
        self.batches += task.plan.runnable.batches
        self.tasks += len(task.plan.runnable)

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    submitted = ran = copied = _ignore


def _seconds_per_native_task(runtime: Runtime) -> float:
    """What a worker spends on each task of a graph whose kernels take next to no time."""
    session, builder = session_of(runtime), GraphBuilder(runtime)
    side = 64 * len(session.workers)
    grid = Grid.cut(runtime, runtime.register(shape=(16, side)), (16, 1))
    builder.add(ZERO, grid[0, np.arange(100 * side) % side])
    graph, tasks = builder.build(), TaskGraph(runtime)
    for _ in range(2):  # the first run also links it
        start = time.perf_counter()
        tasks.submit_prepared(graph, builder.data)
        tasks.wait()
    return (time.perf_counter() - start) * len(session.workers) / len(graph.runnable)


def _native_passes(runtime: Runtime) -> tuple[float, float]:
    """The seconds of one worker to copy a byte, and to scan one."""
    workers, tasks = session_of(runtime).workers, TaskGraph(runtime)
    grid = Grid.cut(runtime, runtime.register(shape=_matrix_shape(len(workers))), (_TILE, _TILE))
    i, j = grid.positions()
    left, right = (grid[i[half], j[half]] for half in np.split(np.arange(len(i)), 2))

    def seconds(kernel: Codelet, *operands: Operands, **args: str) -> float:
        before = sum(worker.busy_seconds for worker in workers)
        tasks.add(kernel, *operands, args=args)
        tasks.submit()
        tasks.wait()
        busy = sum(worker.busy_seconds for worker in workers) - before
        return float(max(busy, 1e-6) / (len(operands[0].numbers) * 8 * _TILE**2))

    seconds(ZERO, grid[i, j])
    copies = [seconds(COPY, left, right, name="a") for _ in range(_REPEATS)]
    scans = [seconds(CHECK, grid[i, j], name="a") for _ in range(_REPEATS)]
    return statistics.median(copies), statistics.median(scans)
