"""Collects the tasks of one call, so that each is submitted with its bottom level as priority.

A task's bottom level is the length, in predicted seconds, of the longest chain that starts with
it. One pass from the last task to the first finds them all, since a task is followed by the next
writer of each of its operands, and by the readers of what it writes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from perfcal_runtime.codelets import SCRATCH, Codelet, R
from perfcal_runtime.core.arguments import ConstantArgs
from perfcal_runtime.core.estimates import Call
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.core.platform import Platform
from perfcal_runtime.core.task import NO_ARGS, Task
from perfcal_runtime.devices.base import HOST, WorkerSpec
from perfcal_runtime.devices.cpu.backend import CPU
from perfcal_runtime.errors import InputError, TaskError
from perfcal_runtime.perfmodel.history import History
from perfcal_runtime.perfmodel.predictor import Predictor
from perfcal_runtime.runtime import WINDOW, Runtime, session_of

Step = tuple[Codelet, tuple[Handle, ...], Mapping[str, Any]]


def plain_error(error: TaskError) -> BaseException:
    """What the task raised, where that is a fault of the input and not of the run."""
    cause = error.__cause__
    return cause if isinstance(cause, np.linalg.LinAlgError | InputError) else error


def bottom_levels(steps: Sequence[Step], seconds: Sequence[float]) -> list[float]:
    after_read: dict[Handle, float] = defaultdict(float)  # the level of the next writer
    after_write: dict[Handle, float] = defaultdict(float)  # the greatest of it and its readers'
    levels = [0.0] * len(steps)
    for position in reversed(range(len(steps))):
        kernel, handles, _ = steps[position]
        reads, writes = _reads_and_writes(kernel)
        level = 0.0
        for index in reads:
            if (later := after_read[handles[index]]) > level:
                level = later
        for index in writes:
            if (later := after_write[handles[index]]) > level:
                level = later
        levels[position] = level = level + seconds[position]
        for index in reads:
            if level > after_write[handles[index]]:
                after_write[handles[index]] = level
        for index in writes:
            after_read[handles[index]] = after_write[handles[index]] = level
    return levels


@lru_cache(maxsize=256)
def _reads_and_writes(kernel: Codelet) -> tuple[list[int], list[int]]:
    """The positions of the operands that are only read, and of those that are written."""
    modes = list(enumerate(kernel.modes))
    return [at for at, mode in modes if mode is R], [at for at, mode in modes if mode.writes]


class TaskGraph:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._session = session_of(runtime)
        self._steps: list[Step] = []
        self._watched: list[Task] = []  # in order; some that have succeeded are left out

    def add(self, kernel: Codelet, *handles: Handle, args: Mapping[str, Any] = NO_ARGS) -> None:
        self._steps.append((kernel, handles, args))

    def submit(self) -> None:
        """Hand over what has been added since the last time."""
        steps, self._steps = self._steps, []
        runtime, watched, limit = self._runtime, self._watched, 4 * WINDOW
        without_worker = {
            kernel for kernel in {step[0] for step in steps} if not self._session.has_worker(kernel)
        }
        levels = bottom_levels(steps, self._durations(steps, without_worker))
        for (kernel, handles, args), level in zip(steps, levels, strict=True):
            if kernel in without_worker:
                self._run_here(kernel, handles, args)
                continue
            watched.append(
                runtime.submit(kernel, *handles, args=ConstantArgs(args), priority=level)
            )
            if len(watched) > limit:
                watched[:] = [task for task in watched if task.failure or not task.finished]
                limit = len(watched) + 4 * WINDOW

    def wait(self) -> BaseException | None:
        """Wait for what was submitted. Gives the first failure, and counts them all as reported."""
        tasks, self._watched = self._watched, []
        errors = self._session.wait_for(tasks)
        return plain_error(errors[0]) if errors else None

    def _durations(self, steps: Sequence[Step], without_worker: set[Codelet]) -> list[float]:
        """The predicted duration of each step on its quickest device."""
        find = self._session.predictor.call
        known: dict[Call | None, float] = {None: 0.0}
        durations = []
        seconds, before = 0.0, None
        for first in range(0, len(steps), 256):
            with self._session.executor.lock:  # in short turns, since workers need it too
                for kernel, handles, args in steps[first : first + 256]:
                    # An algorithm's inner loop repeats one call, which is quicker to compare.
                    step = (kernel, args, [handle.shape for handle in handles])
                    if step != before:
                        call = None if kernel in without_worker else find(kernel, handles, args)
                        if call is not None and call not in known:
                            known[call] = min(each[0].prior() for each in call.options.values())
                        seconds, before = known[call], step
                    durations.append(seconds)
        return durations

    @cached_property
    def _host_predictor(self) -> Predictor:
        """Predicts the calling thread as a worker of the CPU's default class."""
        core = WorkerSpec(name="caller", device=CPU.name, kind=CPU.name, memory=HOST)
        model = self._session.platform.model
        return Predictor(Platform([core], model, capacities={}, can_run=lambda *_: True), History())

    def _run_here(
        self, kernel: Codelet, handles: Sequence[Handle], args: Mapping[str, Any]
    ) -> None:
        """Run a step on the calling thread, for a runtime that has no CPU worker."""
        runtime, held, operands = self._runtime, [], []
        try:
            for handle, mode in zip(handles, kernel.modes, strict=True):
                if mode is SCRATCH:
                    operands.append(np.empty(handle.shape, handle.dtype, "F"))
                else:
                    operands.append(runtime.acquire(handle, mode))
                    held.append(handle)
            self._session.executor.compute_here(
                lambda: kernel(*operands, **args),
                lambda: self._host_predictor.call(kernel, handles, args),
            )
        finally:
            for handle in held:
                runtime.release(handle)
