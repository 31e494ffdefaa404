"""What the thread and Dask executors share: the wall clock, the lock and service threads."""

from __future__ import annotations

import _thread
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from perfcal_runtime.core.interfaces import Executor
from perfcal_runtime.core.scheduler import Scheduler
from perfcal_runtime.core.task import Task
from perfcal_runtime.devices.base import HOST

#: How long closing waits for running tasks. A kernel cannot be interrupted, and Ctrl-C must work.
GRACE_SECONDS = 3.0
#: How often a waiting thread looks for what no event tells, such as the death of another.
POLL_SECONDS = 0.5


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
    """The base of executors on the wall clock, whose outcomes arrive on service threads."""

    scheduler: Scheduler
    lock: _SpinLock
    now = staticmethod(time.perf_counter)

    def __init__(self) -> None:
        self.lock = _SpinLock()
        self._closing = threading.Event()
        self._grace_ends = math.inf
        self._threads: list[threading.Thread] = []
        self._calling_back: dict[Task, threading.Thread] = {}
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

    def still_running(self) -> list[str]:
        found = {
            thread: f"the callback of task {task.name!r}"
            for task, thread in list(self._calling_back.items())
        }
        platform = self.scheduler.platform
        workers = {f"perfcal {each.name}": each for each in platform.workers}
        copiers = {
            f"perfcal {each.outbound.name}": name for name, each in platform.memories.items()
        }
        for thread in self._threads:
            if thread.is_alive() and thread not in found:
                worker = workers.get(thread.name)
                if worker is not None and worker.held and worker.memory.name == HOST:
                    found[thread] = f"task {worker.latest!r} on {worker.name}"
                elif thread.name in copiers:
                    found[thread] = f"a copy from {copiers[thread.name]}"
        return list(found.values())

    def after_fork(self) -> None:
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]  # noqa: SLF001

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
            self._calling_back[task] = threading.current_thread()
            try:
                task.context.run(task.callback, task)
            except BaseException as raised:
                error = raised
            del self._calling_back[task]
            with self.lock:
                scheduler.called_back(task, error)
                self.wake()

    def _review(self, period: float) -> None:
        while not self._closing.wait(period):
            self.scheduler.prepare(waiting=False)
            with self.lock:
                if self.scheduler.stopped is None:
                    self.scheduler.review()
                    self.wake()
