"""The runtime as programs see it."""

from __future__ import annotations

import atexit
import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from perfcal_runtime import kernels
from perfcal_runtime.codelets import RW, Codelet, Mode
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.core.interfaces import Policy
from perfcal_runtime.core.registry import Filter, Registry
from perfcal_runtime.core.scheduler import Scheduler
from perfcal_runtime.core.task import NO_ARGS, Task
from perfcal_runtime.errors import InputError
from perfcal_runtime.executors.dask.connection import Cluster
from perfcal_runtime.models import Model
from perfcal_runtime.perfmodel.discovery import warn_of_gaps
from perfcal_runtime.perfmodel.history import write_samples
from perfcal_runtime.perfmodel.predictor import Predictor
from perfcal_runtime.policies import make_policy
from perfcal_runtime.session import Setting, Statistics, gather_statistics, on_cluster, this_machine
from perfcal_runtime.trace import Trace

#: Unfinished tasks past which `submit` waits.
WINDOW = 16384


class Runtime:
    """Runs tasks as if in the order of their submission, on the workers that end them first.

    model: a Model or its path. By default, the calibration that matches this machine.
    workers: how many of each device class, such as `{"cpu": 2}`. By default, all there are.
    policy: `eager`, `ws`, `dm`, `dmda`, `dmdas` (the default), `plan`, or a Policy.
    blas: libraries by name, each of which adds the device class `cpu-NAME`.
    cluster: run on the nodes of a Dask cluster: its address, a scheduler file, `local:N`, or a
        `distributed.Client`, which is left open.
    trace: a file to write on closing, in Chrome's trace format.
    window: the number of unfinished tasks at which `submit` waits.

    Use it in a `with` block, or call `close`.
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
    ) -> None:
        if not isinstance(window, numbers.Integral) or window < 1:
            raise InputError(f"window must be a whole number from 1 up, not {window!r}")
        chosen, recorder = make_policy(policy), None if trace is None else Trace(Path(trace))
        if cluster is None:
            self._open(this_machine(model, workers, blas), chosen, recorder, window)
        else:
            self._open(on_cluster(cluster, model, workers, blas), chosen, recorder, window)
        atexit.register(self._left_open)

    @classmethod
    def _within(cls, setting: Setting, policy: Policy, trace: Trace | None = None) -> Self:
        runtime = cls.__new__(cls)
        runtime._open(setting, policy, trace, WINDOW)
        return runtime

    def _open(self, setting: Setting, policy: Policy, trace: Trace | None, window: int) -> None:
        self._executor = setting.executor
        self._lock = setting.executor.lock
        self._window = window
        self._trace = trace
        self._closed = False
        self._ended: float | None = None  # when closing began
        try:
            self._catalogue = Predictor(setting.platform, setting.history)
            self._scheduler = Scheduler(setting.platform, policy, setting.executor)
            self._data = Registry(self._scheduler)
            self._executor.open(self._scheduler)
        except BaseException:
            self._executor.close()
            raise
        self._began = self._executor.now()
        if trace is not None:
            self._scheduler.observers.append(trace)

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
        return self._data.unregister(handle, write_back)

    def partition(self, handle: Handle, by: int | Sequence[int] | Filter) -> NDArray[np.object_]:
        """An array of handles that stand for this one until `join`. It does not wait.

        `by` is a tile size, a tile shape, or a function that cuts an array into disjoint views.
        """
        return self._data.partition(handle, by)

    def join(self, handle: Handle) -> None:
        """End a partition, and those within it. It does not wait."""
        self._data.join(handle)

    def acquire(self, handle: Handle, mode: Mode = RW) -> NDArray[Any]:
        """Wait for the handle's tasks and give its array. Later tasks wait for `release`."""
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
    ) -> Task:
        """Add a call of a codelet, or of a built-in kernel such as `"dgemm"`, and give its future.

        args: keyword arguments of the function.
        priority: greater ones go first among ready tasks.
        callback: is given the task once it has succeeded. It may submit, but not wait.
        on: the device class, the worker or the node that must run it.
        seconds: its duration on each device class, where the program knows better than the model.
        """
        scheduler = self._scheduler
        if scheduler.unfinished >= self._window:
            scheduler.drain_to(self._window * 0.75)
        kernel = codelet if isinstance(codelet, Codelet) else _named_kernel(codelet)
        modes = kernel.modes
        try:
            args = NO_ARGS if args is None else {**args}
        except TypeError:
            raise InputError(f"args must map names to values, not {args!r}") from None
        if len(handles) != len(modes):
            raise InputError(f"{kernel.name} takes {len(modes)} handles, and got {len(handles)}")
        if type(priority) not in (int, float) or priority != priority:
            priority = _plain_priority(priority)
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of the task, not {callback!r}")
        with self._lock:
            if scheduler.stopped is not None:
                scheduler.require_running()
            for position, handle in enumerate(handles):
                if getattr(handle, "owner", None) is not scheduler or not handle.writable:
                    self._data.require_usable(handle, modes[position])
            if seconds is None:
                call = self._catalogue.call(kernel, handles, args)
            else:
                call = self._catalogue.priced_call(kernel, seconds)
            task = Task(scheduler, name or kernel.name, handles, modes, call, args, priority)
            task.callback = callback
            if on is not None or scheduler.platform.bounded:
                scheduler.platform.restrict(task, on)
            scheduler.submit(task)
        return task

    def wait(self, *, write_back: bool = True) -> None:
        """Wait for every task, and make the registered arrays current, and free to be changed.

        With `write_back=False` data stays where it is. If a task has failed, this raises TaskError
        once all that does not depend on it has run.
        """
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
        if self._trace is not None:
            self._trace.mark(name, self._executor.now())

    def statistics(self) -> Statistics:
        """Counts per kernel and device, bytes per link, and idle time, so far."""
        with self._lock:
            now = self._executor.now() if self._ended is None else self._ended
            return gather_statistics(self._scheduler, self._catalogue, now - self._began)

    def save_samples(self, path: str | os.PathLike[str]) -> None:
        """Write the latest durations of each shape as a table for `perfcal fit`."""
        with self._lock:
            write_samples(Path(path), self._catalogue.profiles.values())

    def close(self) -> None:
        """Release what is still acquired, wait, and give back threads, limits and GPU memory."""
        if self._closed:
            return
        if self._executor.on_worker():
            raise InputError("a task or a callback cannot close the runtime that runs it")
        scheduler = self._scheduler
        try:
            if self._ended is None and not isinstance(scheduler.stopped, KeyboardInterrupt):
                with self._lock:
                    while scheduler.holds and scheduler.stopped is None:
                        scheduler.release(next(iter(scheduler.holds)))
                self.wait()
        finally:
            self._abandon()
        if self._catalogue.gaps and self.model is not None and not self._executor.simulated:
            warn_of_gaps(self.model, self._catalogue.gaps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    def _restart_clock(self) -> None:
        """Before the first task: leave the time spent so far out of the trace and statistics."""
        self._began = self._executor.now()

    def _left_open(self) -> None:
        """The interpreter is exiting."""
        lost = 0 if self._scheduler.stopped else self._scheduler.unfinished
        self._abandon()
        if lost:
            message = f"a runtime was never closed, so {lost} unfinished tasks are abandoned"
            warnings.warn(f"{message}: use it in a `with` block", RuntimeWarning, stacklevel=1)

    def _abandon(self) -> None:
        """Stop without starting another task. If interrupted, it can be called again."""
        if self._closed:
            return
        self._ended = self._executor.now()
        self._scheduler.stop(
            InputError("it is closed, so fetch results before its `with` block ends")
        )
        self._closed = True
        atexit.unregister(self._left_open)
        if not self._executor.simulated:
            self._catalogue.history.save(self._catalogue.profiles.values())
        if self._trace is not None:
            self._trace.write(self._scheduler, self._began)


def _plain_priority(priority: object) -> float:
    """Queues negate and sort priorities, which an unsigned NumPy number or a NaN would upset."""
    if not isinstance(priority, numbers.Real) or math.isnan(priority):
        raise InputError(f"priority must be a number, not {priority!r}")
    return float(priority)


def _named_kernel(name: object) -> Codelet:
    if not isinstance(name, str):
        raise InputError(f"{name!r} is not a codelet: decorate the function with @codelet")
    return kernels.get(name)
