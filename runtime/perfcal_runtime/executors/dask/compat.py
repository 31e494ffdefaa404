"""Every use of Dask's internals, which a new release of Dask may change."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distributed import Client, Worker


@contextmanager
def batch_interval(client: Client, seconds: float) -> Iterator[None]:
    """Change how long the client holds its messages back. Dask's default is 10 ms."""
    stream = client.scheduler_comm
    assert stream is not None
    usual, stream.interval = stream.interval, seconds
    try:
        yield
    finally:
        stream.interval = usual


def forbid_stealing(prefix: str) -> None:
    """On the scheduler: keep idle workers from stealing the tasks with this key prefix."""
    from distributed import stealing

    stealing.fast_tasks.add(prefix)


def thread_count(worker: Worker) -> int:
    return worker.state.nthreads


def worker_storage(worker: Worker) -> dict[str, Any]:
    """Where objects may be kept on a worker between tasks."""
    return worker.extensions


def cancellation_check(worker: Worker) -> Callable[[], bool]:
    """From within a task: a function that tells whether Dask has cancelled that task."""
    key = worker.get_current_task()
    task = next(task for task in worker.state.executing.copy() if task.key == key)
    return lambda: task.state == "cancelled"


def last_transfer_seconds(worker: Worker) -> float:
    """How long the worker's latest incoming transfer took."""
    return float(worker.transfer_incoming_log[-1]["duration"])


@contextmanager
def profiler_paused(worker: Worker) -> Iterator[None]:
    """From within a task: stop the profiler, which takes the GIL to sample tasks' stacks."""
    sampler = worker.periodic_callbacks.get("profile")
    if sampler is None:
        yield
        return
    worker.loop.add_callback(sampler.stop)
    try:
        yield
    finally:
        worker.loop.add_callback(sampler.stop)  # starting one that runs would double it
        worker.loop.add_callback(sampler.start)
