"""Every use of Dask's internals, which a new release of Dask may change."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from distributed import Client, Scheduler, SchedulerPlugin, SpecCluster, Worker, stealing
from distributed.active_memory_manager import (
    ActiveMemoryManagerPolicy,
    ReduceReplicas,
    SuggestionGenerator,
)

from perfcal_runtime.executors.dask.members import CLOSING_SECONDS, QUICK_SECONDS, ask_scheduler


@contextmanager
def tuned_stream(client: Client, seconds: float) -> Iterator[None]:
    """Have the client hold its messages back for so long, where Dask's default is 10 ms.

    Nor does it weigh each message to see whether another thread should pack it. Dask's log of the
    last thousand messages, tiles included, is emptied afterwards.
    """
    stream = client.scheduler_comm
    assert stream is not None
    usual, stream.interval = stream.interval, seconds
    comm = stream.comm
    offloads, comm.allow_offload = comm.allow_offload, False
    try:
        yield
    finally:
        stream.interval, comm.allow_offload = usual, offloads
        stream.recent_message_log.clear()


@contextmanager
def placement_kept(client: Client, prefix: str, session: str) -> Iterator[None]:
    """Have Dask neither steal the tasks with this key prefix nor drop replicas of their results.

    The scheduler is as it was once the last such block has ended, or lost its client.
    """
    ask_scheduler(client, _keep_placement, (prefix, session, client.id), QUICK_SECONDS)
    try:
        yield
    finally:
        if client.status == "running":
            with suppress(OSError):  # then the client's departure ends it
                ask_scheduler(client, _free_placement, (prefix, session), CLOSING_SECONDS)


def _keep_placement(prefix: str, session: str, client: str, dask_scheduler: Scheduler) -> None:
    if prefix not in dask_scheduler.plugins:
        dask_scheduler.add_plugin(_Placement(dask_scheduler, prefix), name=prefix)
    plugin = dask_scheduler.plugins[prefix]
    assert isinstance(plugin, _Placement)
    plugin.sessions[session] = client


def _free_placement(prefix: str, session: str, dask_scheduler: Scheduler) -> None:
    if isinstance(plugin := dask_scheduler.plugins.get(prefix), _Placement):
        plugin.leave(session)


class _Placement(SchedulerPlugin):
    """On the scheduler: the changes of `placement_kept`, and the sessions that need them."""

    def __init__(self, scheduler: Scheduler, prefix: str) -> None:
        self.sessions: dict[str, str] = {}  # each with its client
        self._undo = ExitStack()
        self._undo.callback(scheduler.remove_plugin, prefix)
        self._undo.callback(_clear_message_logs, scheduler)
        if prefix not in stealing.fast_tasks:
            stealing.fast_tasks.add(prefix)
            self._undo.callback(stealing.fast_tasks.discard, prefix)
        if (manager := scheduler.extensions.get("amm")) is not None:
            for usual in [each for each in manager.policies if isinstance(each, ReduceReplicas)]:
                sparing = _SparingPolicy(usual, prefix)
                manager.policies.remove(usual)
                manager.add_policy(sparing)
                self._undo.callback(manager.add_policy, usual)
                self._undo.callback(manager.policies.discard, sparing)

    def leave(self, session: str) -> None:
        self.sessions.pop(session, None)
        if not self.sessions:
            self._undo.close()

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for session in [each for each, owner in self.sessions.items() if owner == client]:
            _drop_topic(scheduler, session)
            self.leave(session)


def _clear_message_logs(scheduler: Scheduler) -> None:
    """Each stream keeps its last thousand messages, with the tiles and results in them."""
    for stream in [*scheduler.stream_comms.values(), *scheduler.client_comms.values()]:
        stream.recent_message_log.clear()


class _SparingPolicy(ActiveMemoryManagerPolicy):
    """A policy of the Active Memory Manager, less what it suggests for keys with a prefix."""

    def __init__(self, usual: ActiveMemoryManagerPolicy, prefix: str) -> None:
        self._usual, self._prefix = usual, prefix

    def run(self) -> SuggestionGenerator:
        for suggestion in self._usual.run():
            if suggestion.ts.prefix.name != self._prefix:
                yield suggestion


@contextmanager
def subscription(
    client: Client, topic: str, handler: Callable[[tuple[float, Any]], object]
) -> Iterator[None]:
    """Hand a topic's events to `handler` during the block, and then have Dask forget both.

    Dask's `unsubscribe_topic` leaves the handler on the client and the events on the scheduler.
    """
    ended = threading.Event()

    def await_end(event: tuple[float, Any]) -> None:
        # Dask logs an error for an event with no handler, so this one stays until the last event.
        if event[1] is None:
            del client._event_handlers[topic]  # noqa: SLF001
            ended.set()

    client.subscribe_topic(topic, handler)
    try:
        yield
    finally:
        client._event_handlers[topic] = await_end  # noqa: SLF001
        if client.status == "running":
            with suppress(OSError):
                ask_scheduler(client, _end_topic, (topic,), CLOSING_SECONDS)
                ended.wait(CLOSING_SECONDS)


def _end_topic(topic: str, dask_scheduler: Scheduler) -> None:
    dask_scheduler.log_event(topic, None)
    _drop_topic(dask_scheduler, topic)


def _drop_topic(scheduler: Scheduler, topic: str) -> None:
    scheduler._broker._topics.pop(topic, None)  # noqa: SLF001


class _WithoutHttp:
    """Dask's HTTP server has no switch and no authentication, and shows logs, tasks and stacks."""

    def start_http_server(self, *args: object, **options: object) -> None:
        pass


class PrivateScheduler(_WithoutHttp, Scheduler):
    """A scheduler that listens at its own address only."""


class PrivateWorker(_WithoutHttp, Worker):
    """A worker that listens at its own address only."""


def listen_in_process(cluster: SpecCluster) -> str:
    """Give the cluster's scheduler a second address, which only this process can reach."""
    assert cluster.scheduler is not None
    cluster.sync(cluster.scheduler.listen, "inproc://", allow_offload=False)
    return str(cluster.scheduler.listeners[-1].contact_address)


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
