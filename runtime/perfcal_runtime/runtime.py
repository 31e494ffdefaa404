"""The runtime as programs see it."""

from __future__ import annotations

import atexit
import math
import numbers
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from perfcal_runtime import kernels
from perfcal_runtime.capture import Capture, CapturedGraph, CapturedTask, complete, replay
from perfcal_runtime.codelets import RW, SCRATCH, Codelet, Mode
from perfcal_runtime.core.arguments import snapshot
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.core.interfaces import Policy
from perfcal_runtime.core.registry import Filter
from perfcal_runtime.core.sharing import after_peers
from perfcal_runtime.core.task import NO_ARGS, Task
from perfcal_runtime.errors import InputError
from perfcal_runtime.executors.dask.connection import Cluster
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.perfmodel.discovery import warn_of_gaps
from perfcal_runtime.perfmodel.history import write_samples
from perfcal_runtime.policies import make_policy
from perfcal_runtime.session import (
    Session,
    Statistics,
    cluster_session,
    local_session,
)
from perfcal_runtime.trace import Trace

#: Unfinished tasks past which `submit` waits.
WINDOW = 16384
_NO_TASKS: Sequence[Task] = ()


class Runtime:
    """Runs tasks as if in the order of their submission, on the workers that end them first.

    model: a Model or its path. By default, the calibration that matches this machine.
    workers: how many of each device class, such as `{"cpu": 2}`. By default, all there are.
    policy: `eager`, `ws`, `dm`, `dmda`, `dmdas` (the default), `plan`, or a Policy.
    blas: libraries by name, each of which adds the device class `cpu-NAME`.
    cluster: run on the nodes of a Dask cluster: its address, a scheduler file, `local:N`, or a
        `distributed.Client`, which is left open. `FILE,nodes=8` waits for the file and 8 workers.
    trace: a file to write on closing, in Chrome's trace format.
    window: the number of unfinished tasks at which `submit` waits.
    native: whether `linalg` and `replay` run their graphs in C, without the GIL. They do so on the
        cores of this machine, if no policy is named.

    Use it in a `with` block, or call `close`. A forked child must open a runtime of its own.
    """

    def __init__(
        self,
        model: Model | str | os.PathLike[str] | None = None,
        *,
        workers: Mapping[str, int] | None = None,
        policy: str | Policy | None = None,
        blas: Mapping[str, str] | None = None,
        cluster: Cluster | None = None,
        trace: str | os.PathLike[str] | None = None,
        window: int = WINDOW,
        native: bool = True,
    ) -> None:
        if not isinstance(window, numbers.Integral) or window < 1:
            raise InputError(f"window must be a whole number from 1 up, not {window!r}")
        chosen, recorder = make_policy(policy), None if trace is None else Trace(Path(trace))
        loaded = None if model is None else load_model(model)
        if cluster is None:
            is_native = bool(native) and policy is None
            session = local_session(loaded, workers, blas, chosen, recorder, is_native)
        else:
            session = cluster_session(cluster, loaded, workers, blas, chosen, recorder)
        self._attach(session, window)
        atexit.register(self._left_open)

    def _attach(self, session: Session, window: int) -> None:
        self._session = session
        self._window = window
        # These are on the path of every task.
        self._scheduler, self._executor = session.scheduler, session.executor
        self._predictor, self._data = session.predictor, session.data
        self._lock, self._peers = session.executor.lock, session.data.peers
        self._captures: dict[int, Capture] = session.captures

    @property
    def model(self) -> Model | None:
        return self._scheduler.platform.model

    @property
    def workers(self) -> dict[str, int]:
        """How many workers each device class has."""
        classes = [worker.device for worker in self._scheduler.platform.workers]
        return {device: classes.count(device) for device in classes}

    def register(
        self,
        array: NDArray[Any] | None = None,
        *,
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike = np.float64,
    ) -> Handle:
        """A handle on the array, with no copy, or on a temporary that starts as zeros.

        From now on, touch the array only after `wait`, `acquire` or `unregister`. Arrays that
        share memory are refused unless both are read-only.
        """
        self._scheduler.require_running()
        if array is not None and shape is None:
            return self._data.register(array)
        if array is None and shape is not None:
            return self._data.create(shape, dtype)
        raise InputError("register takes either an array or a shape")

    def unregister(self, handle: Handle, *, write_back: bool = True) -> NDArray[Any] | None:
        """Wait for the handle's tasks and give its array, now current.

        With `write_back=False`, return at once, and drop the data when its tasks have ended.
        """
        self._session.require_not_capturing("unregister")
        return self._data.unregister(handle, write_back)

    def partition(self, handle: Handle, by: int | Sequence[int] | Filter) -> NDArray[np.object_]:
        """An array of handles that stand for this one until `join`. It does not wait.

        `by` is a tile size, a tile shape, or a function that cuts an array into disjoint views.
        """
        return self._data.partition(handle, by)

    def join(self, handle: Handle) -> None:
        """End a partition, and those within it. It does not wait."""
        self._session.require_not_capturing("join")
        self._data.join(handle)

    def acquire(self, handle: Handle, mode: Mode = RW) -> NDArray[Any]:
        """Wait for the handle's tasks and give its array. Later tasks wait for `release`."""
        self._session.require_not_capturing("acquire")
        return self._data.acquire(handle, mode)

    def release(self, handle: Handle) -> None:
        self._data.release(handle)

    def submit(
        self,
        codelet: Codelet | str,
        *handles: Handle,
        args: Mapping[str, Any] | None = None,
        priority: float = 0,
        name: str | None = None,
        callback: Callable[[Task], object] | None = None,
        on: str | None = None,
        seconds: Mapping[str, float] | None = None,
        after: Iterable[Task] = _NO_TASKS,
    ) -> Task:
        """Add a call of a codelet, or of a built-in kernel such as `"dgemm"`, and give its future.

        A gemm, trsm or trmm needs its flags, as in `args={"transa": "N", "transb": "N"}`.

        args: keyword arguments of the function. It gets read-only copies of the NumPy arrays among
            them, also inside lists, dicts and tuples, and other objects as they are.
        priority: greater ones go first among ready tasks.
        callback: is given the task once it has succeeded. It may submit, but not wait.
        on: the device class, the worker or the node that must run it.
        seconds: its duration on each device class, where the program knows better than the model.
        after: earlier tasks that must end first, whatever their data. Their failure cancels it.
        """
        scheduler = self._scheduler
        if scheduler.unfinished >= self._window:
            scheduler.drain_to(self._window * 0.75)
        kernel = codelet if isinstance(codelet, Codelet) else _named_kernel(codelet)
        modes = kernel.modes
        args = NO_ARGS if args is None else snapshot(args, self._data.await_writers)
        if len(handles) != len(modes):
            raise InputError(f"{kernel.name} takes {len(modes)} handles, and got {len(handles)}")
        if kernel.required is not None and kernel.required.any_of.isdisjoint(args):
            raise InputError(f"{kernel.name} {kernel.required.advice}")
        if type(priority) not in (int, float) or priority != priority:
            priority = _plain_priority(priority)
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of the task, not {callback!r}")
        earlier = () if after is _NO_TASKS else self._earlier_tasks(after)
        with (
            after_peers(self._data, zip(handles, modes, strict=True)) if self._peers else self._lock
        ):
            if scheduler.stopped is not None:
                scheduler.require_running()
            for position, handle in enumerate(handles):
                if getattr(handle, "owner", None) is not scheduler or not handle.writable:
                    self._data.require_usable(handle, modes[position])
            if seconds is None:
                call = self._predictor.call(kernel, handles, args)
            else:
                call = self._predictor.priced_call(kernel, seconds)
            task = Task(scheduler, name or kernel.name, handles, modes, call, args, priority)
            if kernel.family and len(task.accesses) < len(handles):
                _require_separate_outputs(kernel, handles)
            task.callback = callback
            task.context = copy_context()
            if on is not None or scheduler.platform.bounded:
                scheduler.platform.restrict(task, on)
            if self._captures and (capture := self._captures.get(threading.get_ident())):
                return capture.add(task, earlier, on, seconds is not None)
            scheduler.submit(task, earlier)
        return task

    @contextmanager
    def capture(self) -> Iterator[CapturedGraph]:
        """Collect what this thread submits in the block into a graph, and run none of it.

        `linalg` calls on tiled matrices are collected too. Nothing may wait inside the block.
        """
        session = self._session
        session.scheduler.require_running()
        session.require_not_capturing("capture")
        graph, thread = CapturedGraph(session), threading.get_ident()
        self._captures[thread] = collected = Capture(session)
        try:
            yield graph
        finally:
            del self._captures[thread]
        complete(graph, collected)

    def replay(self, graph: CapturedGraph) -> None:
        """Submit all the tasks of a captured graph, on its handles as they are by then.

        It does not wait. A graph of built-in kernels runs in C where the runtime is `native`.
        """
        if self._scheduler.unfinished >= self._window:
            self._scheduler.drain_to(self._window * 0.75)
        replay(graph, self._session, self.submit, self._window)

    def _earlier_tasks(self, after: Iterable[Task]) -> Sequence[Task]:
        tasks = list(after) if isinstance(after, Iterable) else [after] if after else []
        for task in tasks:
            if not isinstance(task, Task) or task.scheduler is not self._scheduler:
                raise InputError(f"after takes tasks that this runtime's submit gave, not {task!r}")
            if isinstance(task, CapturedTask) and not self._session.is_capturing():
                raise InputError(f"{task!r} was captured: only tasks of its capture can follow it")
        return tasks

    def wait(self, *, write_back: bool = True) -> None:
        """Wait for every task, and make the registered arrays current, and free to be changed.

        With `write_back=False` data stays where it is. If a task has failed, this raises TaskError
        once all that does not depend on it has run.
        """
        self._session.require_not_capturing("wait")
        scheduler = self._scheduler
        scheduler.block(
            lambda: not scheduler.active and scheduler.unfinished == len(scheduler.holds)
        )
        if write_back:
            self._data.write_back()
        with self._lock:
            error = scheduler.failures.report_all(scheduler.submitted)
        if error is not None:
            raise error

    def mark(self, name: str) -> None:
        """Put a marker in the trace, if there is one, at this moment."""
        if self._session.trace is not None:
            self._session.trace.mark(name, self._executor.now())

    def statistics(self) -> Statistics:
        """Counts per kernel and device, bytes per link, and idle time, so far."""
        return self._session.statistics()

    def save_samples(self, path: str | os.PathLike[str]) -> None:
        """Write the latest durations of each shape as a table for `perfcal fit`."""
        with self._lock:
            write_samples(Path(path), self._predictor.profiles.values())

    def close(self) -> None:
        """Release what is still acquired, wait, and give back threads, limits and GPU memory."""
        if self._session.closed:
            return
        if self._executor.on_worker():
            raise InputError("a task or a callback cannot close the runtime that runs it")
        self._session.require_not_capturing("close")
        scheduler = self._scheduler
        try:
            if self._session.is_open and not isinstance(scheduler.stopped, KeyboardInterrupt):
                with self._lock:
                    while scheduler.holds and scheduler.stopped is None:
                        scheduler.release(next(iter(scheduler.holds)))
                self.wait()
        finally:
            self._abandon()
        if self._predictor.gaps and self.model is not None and not self._executor.simulated:
            warn_of_gaps(self.model, self._predictor.gaps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    def _left_open(self) -> None:
        """The interpreter is exiting, which ends the runtime as leaving a `with` block would."""
        # A script that an exception has ended has `last_value`. So may a prompt, which has `ps1`.
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        running = self._scheduler.stopped is None
        if running and self._executor.local and not crashed:
            self.close()
            return
        # Dask needs thread pools, which Python has shut down by now.
        lost = self._scheduler.unfinished if running else 0
        self._abandon()
        if lost:
            message = f"a runtime was never closed, so {lost} unfinished tasks are abandoned"
            warnings.warn(f"{message}: use it in a `with` block", RuntimeWarning, stacklevel=1)

    def _abandon(self) -> None:
        """Stop without starting another task. If interrupted, it can be called again."""
        try:
            self._session.stop()
        finally:
            if self._session.closed:
                atexit.unregister(self._left_open)


class SessionRuntime(Runtime):
    """A runtime on a session that perfcal has opened itself, such as a simulated one."""

    def __init__(self, session: Session) -> None:
        self._attach(session, WINDOW)


def session_of(runtime: Runtime) -> Session:
    """The session behind a runtime. It is not an attribute, since all of those are public."""
    return runtime._session  # noqa: SLF001


def _require_separate_outputs(kernel: Codelet, handles: Sequence[Handle]) -> None:
    """BLAS and LAPACK give wrong results where an output is another operand too."""
    shared = [pair for pair in zip(handles, kernel.modes, strict=True) if pair[1] is not SCRATCH]
    uses = [handle for handle, _ in shared]
    for handle, mode in shared:
        if mode.writes and uses.count(handle) > 1:
            raise InputError(
                f"{kernel.name} writes {handle}, which is also another of its operands: "
                "give it a copy for one of them"
            )


def _plain_priority(priority: object) -> float:
    """Queues negate and sort priorities, which an unsigned NumPy number or a NaN would upset."""
    if not isinstance(priority, numbers.Real) or math.isnan(priority):
        raise InputError(f"priority must be a number, not {priority!r}")
    return float(priority)


def _named_kernel(name: object) -> Codelet:
    if not isinstance(name, str):
        raise InputError(f"{name!r} is not a codelet: decorate the function with @codelet")
    return kernels.get(name)
