"""Runs tasks on this machine.

A CPU worker is one thread. A GPU has four: one launches kernels, one waits for them to end, and
one copies in each direction, so that several tasks are in flight and transfers overlap them.
"""

from __future__ import annotations

import _thread
import math
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from perfcal_runtime import devices
from perfcal_runtime.codelets import SCRATCH
from perfcal_runtime.core.handles import Channel, Handle, Memory, Transfer
from perfcal_runtime.core.interfaces import Executor
from perfcal_runtime.core.platform import Worker
from perfcal_runtime.core.scheduler import Scheduler
from perfcal_runtime.core.task import Task
from perfcal_runtime.devices.base import HOST, Backend, DeviceMemory, Machine

if TYPE_CHECKING:
    from perfcal_runtime.core.scheduler import Scheduler
    from perfcal_runtime.core.task import Task


#: How long closing waits for running tasks. A kernel cannot be interrupted, and Ctrl-C must work.
GRACE_SECONDS = 3.0
#: How often a waiting thread looks for what no event tells, such as the death of another.
POLL_SECONDS = 0.5
#: Page-locking a smaller array costs more than its copies gain.
PIN_BYTES = 1 << 16


class _SpinLock(_thread.RLock):  # type: ignore[misc]
    """A lock that is only ever taken by the thread that has the GIL.

    An ordinary lock passes to a sleeping thread, which then lacks the GIL. After one collision the
    threads would take turns at every task, at two context switches each time.

    Ctrl-C cannot leave it held: `__exit__` is inherited from C, where no signal is handled.
    """

    def __enter__(self) -> None:  # type: ignore[override]
        try:
            while not self.acquire(False):
                time.sleep(0)
        except BaseException:
            with suppress(RuntimeError):  # the interrupt came before it was taken
                self.release()
            raise


class ThreadedExecutor(Executor):
    """The wall clock, service threads, and callers that sleep until the scheduler has news."""

    scheduler: Scheduler
    lock: _SpinLock
    now = staticmethod(time.perf_counter)

    def __init__(self) -> None:
        self.lock = _SpinLock()
        self._closing = threading.Event()
        self._grace_ends = math.inf
        self._threads: list[threading.Thread] = []
        self._sleepers: list[tuple[Callable[[], bool], threading.Event]] = []

    def open(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        if scheduler.policy.review_seconds is not None:
            self.spawn("review", self._review, scheduler.policy.review_seconds)

    def on_worker(self) -> bool:
        return threading.current_thread() in self._threads

    def block(self, done: Callable[[], bool], timeout: float | None) -> bool:
        sleeper = (done, threading.Event())
        with self.lock:
            self._sleepers.append(sleeper)
            self.wake()
        deadline = self.now() + (math.inf if timeout is None else timeout)
        try:
            while not sleeper[1].wait(min(POLL_SECONDS, deadline - self.now())):
                if self.now() >= deadline:
                    return False
                with self.lock:
                    self.wake()
            return True
        finally:
            with self.lock:
                self._sleepers.remove(sleeper)

    def wake(self) -> None:
        for done, event in self._sleepers:
            if not event.is_set() and (self.scheduler.stopped is not None or done()):
                event.set()

    def close(self) -> None:
        self._closing.set()
        for _, event in list(self._sleepers):
            event.set()
        self._grace_ends = min(self._grace_ends, self.now() + GRACE_SECONDS)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0.0, self._grace_ends - self.now()))

    def spawn(self, name: str, serve: Callable[..., None], *args: object) -> None:
        """Start a service thread. If it breaks, the runtime stops and says why."""

        def guarded() -> None:
            try:
                serve(*args)
            except BaseException as error:
                with self.lock:
                    self.scheduler.halt(error)

        thread = threading.Thread(target=guarded, name=f"perfcal {name}", daemon=True)
        self._threads.append(thread)
        thread.start()

    def finish(self, task: Task, start: float, end: float, error: BaseException | None) -> None:
        """Report a task's end, and run its callback outside the lock."""
        scheduler = self.scheduler
        with self.lock:
            if scheduler.stopped is not None:
                return
            try:
                scheduler.finished(task, start, end, error)
            except BaseException as broken:
                scheduler.halt(broken)  # before any other thread can see the half-changed graph
                return
            if self._sleepers:
                self.wake()
        if task.callback is not None:
            try:
                task.callback(task)
            except BaseException as raised:
                error = raised
            with self.lock:
                scheduler.called_back(task, error)
                self.wake()

    def _review(self, period: float) -> None:
        while not self._closing.wait(period):
            with self.lock:
                if self.scheduler.stopped is None:
                    self.scheduler.review()
                    self.wake()


class _Launched(NamedTuple):
    task: Task
    wait: Callable[[], float]
    error: BaseException | None


class LocalExecutor(ThreadedExecutor):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine
        self._resources = ExitStack()
        self._gpus: dict[str, DeviceMemory] = {}
        self._tasks: dict[Worker, SimpleQueue[Task | None]] = {}
        self._transfers: dict[Channel, SimpleQueue[Transfer | None]] = {}
        self._pinned: dict[weakref.ref[Handle], ExitStack] = {}
        self._dropped: list[weakref.ref[Handle]] = []  # pinned, and never unregistered
        self._pinning = threading.Lock()

    def open_gpus(self) -> dict[str, int]:
        """Open each GPU's memory, and give its capacity."""
        for spec in self._machine.workers:
            if spec.memory != HOST:
                self._gpus[spec.memory] = gpu = devices.open_memory(spec)
                self._resources.callback(gpu.close)
        return {name: gpu.capacity() for name, gpu in self._gpus.items()}

    def open(self, scheduler: Scheduler) -> None:
        super().open(scheduler)
        self._resources.enter_context(devices.blas_threads(self._machine))
        started: SimpleQueue[BaseException | None] = SimpleQueue()
        for worker in scheduler.platform.workers:
            self._tasks[worker] = SimpleQueue()
            self.spawn(worker.name, self._serve, worker, started)
        for name, gpu in self._gpus.items():
            memory = scheduler.platform.memories[name]
            for channel in (memory.inbound, memory.outbound):
                self._transfers[channel] = SimpleQueue()
                self.spawn(channel.name, self._copy_transfers, gpu, self._transfers[channel])
        for _ in scheduler.platform.workers:
            if (error := started.get()) is not None:
                raise error

    def start(self, task: Task, worker: Worker) -> None:
        self._tasks[worker].put(task)

    def copy(self, transfer: Transfer) -> None:
        if HOST in (transfer.source.memory.name, transfer.target.memory.name):
            transfer.handle.host_array()
        self._transfers[transfer.channel].put(transfer)

    def allocate(self, handle: Handle, memory: Memory) -> Any:
        return self._gpus[memory.name].allocate(handle.shape, handle.dtype, handle.order)

    def forget(self, handle: Handle) -> None:
        self._unpin(weakref.ref(handle))

    def close(self) -> None:
        with self._resources:
            self._resources.callback(self._free_memory)
            for tasks in self._tasks.values():
                tasks.put(None)
            for transfers in self._transfers.values():
                transfers.put(None)
            super().close()

    def _free_memory(self) -> None:
        if self._tasks and self.scheduler.coherence is not None:
            self.scheduler.coherence.clear()
        for reference in list(self._pinned):
            self._unpin(reference)

    def _serve(self, worker: Worker, started: SimpleQueue[BaseException | None]) -> None:
        with ExitStack() as stack:
            try:
                backend = stack.enter_context(devices.open_backend(worker.spec))
            except BaseException as error:
                started.put(error)
                return
            started.put(None)
            if worker.memory.name == HOST:
                self._compute(self._tasks[worker])
            else:
                self._launch(worker, backend)

    def _compute(self, tasks: SimpleQueue[Task | None]) -> None:
        now, scheduler = self.now, self.scheduler
        while (task := tasks.get()) is not None and scheduler.stopped is None:
            error, start = None, now()
            try:
                task.value = task.estimate.function(*self._host_operands(task), **task.args)
            except BaseException as raised:
                error = raised
            self.finish(task, start, now(), error)

    def _host_operands(self, task: Task) -> list[Any]:
        for handle, _ in task.accesses:
            if handle.array is None:
                with self.lock:  # so that two workers cannot both make it
                    handle.host_array()
        if SCRATCH not in task.modes:
            return [handle.array for handle in task.handles]
        return [
            np.empty(handle.shape, handle.dtype, "F") if mode is SCRATCH else handle.array
            for handle, mode in zip(task.handles, task.modes, strict=True)
        ]

    def _launch(self, worker: Worker, backend: Backend) -> None:
        in_flight: SimpleQueue[_Launched | None] = SimpleQueue()
        self.spawn(f"{worker.name} events", self._await_launches, in_flight)
        try:
            while (task := self._tasks[worker].get()) is not None and not self.scheduler.stopped:
                try:
                    in_flight.put(_Launched(task, backend.launch(_gpu_call(task, worker)), None))
                except BaseException as error:
                    in_flight.put(_Launched(task, float, error))
        finally:
            in_flight.put(None)

    def _await_launches(self, in_flight: SimpleQueue[_Launched | None]) -> None:
        while (launched := in_flight.get()) is not None:
            task, seconds, error = launched.task, 0.0, launched.error
            try:
                seconds = launched.wait()
            except BaseException as raised:
                error = error or raised
            # These would keep the operands' memory from being freed.
            del launched
            if error is not None:
                traceback.clear_frames(error.__traceback__)
            end = self.now()
            self.finish(task, end - seconds, end, error)

    def _copy_transfers(self, gpu: DeviceMemory, transfers: SimpleQueue[Transfer | None]) -> None:
        while (transfer := transfers.get()) is not None and self.scheduler.stopped is None:
            handle = transfer.handle
            start = self.now()
            if HOST in (transfer.source.memory.name, transfer.target.memory.name):
                self._pin(handle.root(), gpu)
            gpu.copy(
                handle.array if transfer.target.memory.name == HOST else transfer.target.array,
                handle.array if transfer.source.memory.name == HOST else transfer.source.array,
            )
            with self.lock:
                if self.scheduler.stopped is None:
                    self.scheduler.copied(transfer, start, self.now())
                    self.wake()
                del transfer, handle  # the program may have dropped it

    def _pin(self, root: Handle, gpu: DeviceMemory) -> None:
        with self._pinning:
            while self._dropped:
                self._unpin(self._dropped.pop())
            if root.nbytes >= PIN_BYTES and weakref.ref(root) not in self._pinned:
                # The collector may call at any moment, so it only leaves a note.
                self._pinned[weakref.ref(root, self._dropped.append)] = stack = ExitStack()
                stack.enter_context(gpu.pinned(root.host_array()))

    def _unpin(self, reference: weakref.ref[Handle]) -> None:
        if (stack := self._pinned.pop(reference, None)) is not None:
            stack.close()


def _gpu_call(task: Task, worker: Worker) -> Callable[[], None]:
    def call() -> None:
        operands = [handle.replicas[worker.memory].array for handle in task.handles]
        task.value = task.estimate.function(*operands, **task.args)

    return call
