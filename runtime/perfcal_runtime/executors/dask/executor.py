"""Carries a schedule out on Dask. A node is a memory, and a copy of a handle there is a future.

    client ──hold──> node       the array is a task's argument, so Dask can send it again
    node   ───────> node        the future is passed on, and Dask fetches it for the task
    node   ─result─> client

A replica with no future is zeros, which are made where they are needed. Each task is restricted to
its node loosely, so when a node dies Dask runs its part elsewhere, from the futures' lineage. That
lineage holds no old tiles: a version is freed when its replicas are dropped.

One thread submits tasks and hears their reports, a few copy to and from the client, and one watches
for what no report will tell.
"""

from __future__ import annotations

import itertools
import math
import operator
import pickle
import threading
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import dask
import numpy as np
from distributed import Client, Future

from perfcal_runtime.codelets import SCRATCH
from perfcal_runtime.core.handles import Handle, Transfer
from perfcal_runtime.core.platform import Worker
from perfcal_runtime.core.scheduler import Scheduler
from perfcal_runtime.core.task import Task
from perfcal_runtime.devices.base import HOST
from perfcal_runtime.errors import InputError
from perfcal_runtime.executors.dask import compat, remote
from perfcal_runtime.executors.dask.connection import dask_timeout
from perfcal_runtime.executors.dask.members import (
    CLOSING_SECONDS,
    QUICK_SECONDS,
    SLOW_SECONDS,
    ask,
    members,
)
from perfcal_runtime.executors.dask.nodes import Fleet
from perfcal_runtime.executors.wall_clock import ThreadedExecutor
from perfcal_runtime.serialisation import serialise

#: How long a run waits for a new worker once it has lost them all.
NO_WORKER_SECONDS = 20.0
_WATCH_SECONDS = 0.5
_BATCH_SECONDS = 0.002
_MOST_COPIERS = 8


class _Submission(NamedTuple):
    task: Task
    future: Future[Any]
    sent: float


class DaskExecutor(ThreadedExecutor):
    def __init__(self, client: Client, fleet: Fleet, resources: ExitStack) -> None:
        """`resources` is closed last."""
        super().__init__()
        self._client = client
        self._nodes = {node.name: node for node in fleet.nodes}
        self._alive = dict(self._nodes)
        self._resources = resources
        self._session = f"{remote.PREFIX}-{uuid.uuid4().hex}"
        self._keys = itertools.count()
        self._actions: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._transfers: SimpleQueue[Transfer | None] = SimpleQueue()
        self._submissions: dict[int, _Submission] = {}
        self._clock_offsets: dict[str, float] = {}
        self._copiers = min(2 * len(self._nodes), _MOST_COPIERS)

    def open(self, scheduler: Scheduler) -> None:
        super().open(scheduler)
        client, session = self._client, self._session
        self._resources.enter_context(_tuned(client))
        self._resources.enter_context(compat.subscription(client, session, self._on_report))
        self._resources.enter_context(compat.placement_kept(client, remote.PREFIX, session))
        self._resources.callback(self._leave)
        slots = {node.address: (session, node.workers) for node in self._nodes.values()}
        for address, error in ask(client, remote.open_slots, slots, SLOW_SECONDS).items():
            if error is not None:
                raise InputError(f"cluster: worker {address} failed ({error!r}); see its log")
        self.spawn("dispatch", self._serve)
        self.spawn("watch", self._watch)
        for _ in range(self._copiers):
            self.spawn("carry", self._copy_transfers)

    def start(self, task: Task, worker: Worker) -> None:
        self._actions.put(partial(self._submit, task, worker))

    def copy(self, transfer: Transfer) -> None:
        handle, target = transfer.handle, transfer.target
        if target.memory.name == HOST:
            handle.host_array()
            self._transfers.put(transfer)
            return
        # A node that has this version spares the client from sending it again.
        valid = [each for each in handle.replicas.values() if each.valid and each.array is not None]
        if valid:
            target.array = valid[0].array
        elif transfer.source.memory.name == HOST and not _is_blank(handle):
            handle.host_array()
            self._transfers.put(transfer)
            return
        else:
            transfer.blank = True
        self._actions.put(partial(self._arrived, transfer, self.now()))

    def close(self) -> None:
        with self._resources:
            self._actions.put(None)
            for _ in range(self._copiers):
                self._transfers.put(None)
            super().close()

    def _leave(self) -> None:
        self._submissions.clear()
        if self.scheduler.coherence is not None:
            self.scheduler.coherence.clear()
        if self._client.status == "running":
            everyone = {node.address: (self._session,) for node in self._alive.values()}
            ask(self._client, remote.close_slots, everyone, CLOSING_SECONDS)

    def _serve(self) -> None:
        while (action := self._actions.get()) is not None and self.scheduler.stopped is None:
            action()
            del action  # it may be the last to hold a future

    def _place(self, node: str, function: Callable[..., Any], *args: Any, priority: float) -> Any:
        return self._client.submit(
            function,
            *args,
            key=(self._session, next(self._keys)),
            workers=[self._nodes[node].address],
            allow_other_workers=True,
            priority=priority,
        )

    def _submit(self, task: Task, worker: Worker) -> None:
        try:
            order = self._message(task)
        except Exception as error:  # the user's function or arguments cannot be pickled
            self.finish(task, self.now(), self.now(), error)
            return
        replicas = [(handle.replicas[worker.memory], mode) for handle, mode in task.accesses]
        inputs = [replica.array if mode.reads else None for replica, mode in replicas]
        place = partial(self._place, worker.memory.name, priority=float(task.priority))
        future = place(remote.execute, order, *inputs)
        self._submissions[task.id] = _Submission(task, future, self.now())
        written = [replica for replica, mode in replicas if mode.writes]
        for position, replica in enumerate(written):
            whole = len(written) == 1
            replica.array = future if whole else place(operator.getitem, future, position)

    def _message(self, task: Task) -> bytes:
        assert task.call is not None
        handles = [handle for handle, _ in task.accesses]
        operands = [
            remote.RemoteOperand(
                each.shape, each.dtype, each.order, m.writes or m is SCRATCH, m.writes
            )
            for each, m in task.accesses
        ]
        order = remote.TaskMessage(
            session=self._session,
            serial=task.id,
            function=serialise(task.estimate.function),  # anew, since its globals may have changed
            args=serialise((task.args, task.context.run(_error_state))),
            routine=task.call.codelet.routine,
            operands=operands,
            positions=[handles.index(handle) for handle in task.handles],
        )
        return pickle.dumps(order)

    def _on_report(self, event: tuple[float, list[Any]]) -> None:
        """Queue a task's report. This runs on the client's event loop."""
        self._actions.put(partial(self._reported, remote.TaskReport(*event[1]), self.now()))

    def _reported(self, report: remote.TaskReport, heard: float) -> None:
        submission = self._submissions.pop(report.serial, None)
        if submission is None:  # Dask has run it again, for a result that was lost
            return
        # No report arrives before it is sent, so the least difference is nearest the true one.
        offset = min(self._clock_offsets.get(report.address, math.inf), heard - report.end)
        self._clock_offsets[report.address] = offset
        start = max(report.start + offset, submission.sent)
        try:
            outcome, failed = (
                pickle.loads(report.outcome) if report.outcome else None,
                report.failed,
            )
        except Exception as error:  # of a type that only the node can import
            outcome, failed = error, True
        submission.task.value = None if failed else outcome
        end = start + report.end - report.start
        self.finish(submission.task, start, end, outcome if failed else None)

    def _copy_transfers(self) -> None:
        while (transfer := self._transfers.get()) is not None and self.scheduler.stopped is None:
            start, array = self.now(), transfer.handle.host_array()
            if transfer.target.memory.name == HOST:
                future = transfer.source.array
                fetched = 0 if future is None else future.result()
                if self.scheduler.stopped is None:  # or the array is the program's again
                    array[...] = fetched
                del fetched
            else:
                # A copy, since the program may change the array while Dask still holds it.
                snapshot = np.array(array, order="F" if transfer.handle.order == "F" else "C")
                node = transfer.target.memory.name
                future = self._place(node, remote.hold, snapshot, priority=math.inf)
                del snapshot
                future.exception()  # waits; a failure shows in the tasks that read it
                transfer.target.array = future
            del future
            self._arrived(transfer, start)

    def _arrived(self, transfer: Transfer, start: float) -> None:
        with self.lock:
            if self.scheduler.stopped is None:
                self.scheduler.copied(transfer, start, self.now())
                self.wake()

    def _watch(self) -> None:
        last_seen = self.now()
        while not self._closing.wait(_WATCH_SECONDS):
            if self._client.status != "running":
                raise ConnectionError("the connection to the Dask scheduler is lost")
            self._actions.put(self._fail_stranded)
            if (present := self._await_members()) is None:
                continue
            for node in [each for each in self._alive.values() if each.address not in present]:
                self._lose(node.name)
            if present:
                last_seen = self.now()
            elif self.now() - last_seen > NO_WORKER_SECONDS:
                raise RuntimeError("every worker of the cluster has died")

    def _await_members(self) -> dict[str, int] | None:
        """Ask until the scheduler answers, and give up on a frozen one. None on closing.

        Only the time spent asking counts, so a client that was itself suspended blames nobody.
        """
        patience, silent, warned = dask_timeout("tcp"), 0.0, False
        while self._client.status == "running" and not self._closing.is_set():
            attempt, asked = min(CLOSING_SECONDS, patience / 4), self.now()
            try:
                return members(self._client, attempt)
            except OSError:
                self._closing.wait(asked + attempt - self.now())  # a refusal comes at once
                silent += attempt
            message = f"the Dask scheduler has not answered for {silent:g} s"
            if silent >= patience:
                raise TimeoutError(f"{message}, the limit in distributed.comm.timeouts.tcp")
            if not warned and silent >= min(QUICK_SECONDS, patience / 2):
                warned = True
                warnings.warn(f"{message}; the run stops at {patience:g} s", RuntimeWarning, 1)
        return None

    def _lose(self, name: str) -> None:
        node = self._alive.pop(name)
        with self.lock:
            if self.scheduler.stopped is not None:
                return
            workers = self.scheduler.platform.workers
            self.scheduler.lose([each for each in workers if each.memory.name == name])
        message = f"{name} on {node.host} has left the cluster, and the others take its work"
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _fail_stranded(self) -> None:
        """End the tasks that Dask has given up on, such as one that kills its workers."""
        for task, future, sent in list(self._submissions.values()):
            if future.status in ("error", "cancelled"):
                del self._submissions[task.id]
                gone = ConnectionError("Dask has cancelled it")
                error = gone if future.status == "cancelled" else future.exception()
                self.finish(task, sent, self.now(), error)


@contextmanager
def _tuned(client: Client) -> Iterator[None]:
    """Settings for many small submissions, some of which carry a tile on purpose."""
    large_graphs = {"distributed.admin.large-graph-warning-threshold": "1 PB"}
    # Every step of the critical path waits for the batch interval.
    with (
        _shared(client.id, partial(compat.tuned_stream, client, _BATCH_SECONDS)),
        _shared("configuration", partial(dask.config.set, large_graphs)),
    ):
        yield


_settings_lock = threading.Lock()
_settings: dict[str, ExitStack] = {}
_settings_users: Counter[str] = Counter()


@contextmanager
def _shared(name: str, setting: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Apply a setting from its first user to its last, since runtimes may close in any order."""
    with _settings_lock:
        if name not in _settings:
            stack = ExitStack()
            stack.enter_context(setting())
            _settings[name] = stack
        _settings_users[name] += 1
    try:
        yield
    finally:
        with _settings_lock:
            _settings_users[name] -= 1
            if not _settings_users[name]:
                del _settings_users[name]
                _settings.pop(name).close()


def _error_state() -> dict[str, Any]:
    """The keywords of `np.errstate` that repeat the current one. A context cannot be pickled."""
    modes = np.geterr()
    return {
        **modes,
        "call": None if {"call", "log"}.isdisjoint(modes.values()) else np.geterrcall(),
    }


def _is_blank(handle: Handle) -> bool:
    """Whether the host's copy is zeros that have never been made."""
    return handle.array is None and (handle.parent is None or _is_blank(handle.parent))
