"""The timer of one worker: the seconds of a call as C code would see it.

On a CPU, a built-in kernel's routine is timed by a loop in C, where there is a compiler to build
it. Without one it is timed from Python, less the cost of an empty foreign call. A short call on
warm operands is made many times between two readings of the clock.

A GPU's backend times itself, behind a blocking kernel or by plain events. `GpuTimerChoice` says
which of the two a shape gets.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import statistics
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import repeat, starmap
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from perfcal.measure.command import ReportedSeconds
from perfcal.measure.records import LEAST_SECONDS, GpuTimer, Target
from perfcal_runtime.codelets import Shape
from perfcal_runtime.compiling import compiled
from perfcal_runtime.devices import Backend, WorkerSpec
from perfcal_runtime.devices.base import BlockingBackend, NoGpuError
from perfcal_runtime.devices.cpu.backend import CpuBackend
from perfcal_runtime.devices.cpu.fortran import Null, Stopwatch, bind
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.routines import Routines
from perfcal_runtime.errors import ModelWarning

_LOOP_SECONDS, _MOST_LOOPED = 20e-6, 200
#: Shorter calls are seldom preempted, and reading the thread's CPU time would disturb them.
_PREEMPTIBLE_SECONDS = 5e-5
#: A shape that times out this often in a row waits for the GPU. Fewer prove nothing, since a first
#: call loads the library's code, and the host's thread may be preempted.
_TIMEOUTS_OF_WAITING = 3
_Arguments = ctypes.c_void_p * 32


def native_loop() -> Callable[..., float] | None:
    """The function in `loop.c`. None if there is no compiler that works."""
    library = compiled(Path(__file__).with_name("loop.c"))
    if library is None:
        return None
    library.perfcal_loop.restype = ctypes.c_double
    return library.perfcal_loop


class TimedCall(NamedTuple):
    seconds: float
    dispatch: float  # Python's cost around the kernel
    preempted: float = 0.0  # the part of `seconds` in which the core ran something else


class _LoopWatch(Stopwatch):
    """Makes each routine's call `repeats` times, and adds up the mean time of one."""

    __slots__ = ("_clock_seconds", "_loop", "elapsed", "repeats")

    def __init__(self) -> None:
        super().__init__()
        self.repeats = 1
        self.elapsed = 0.0  # in `time`, which is no part of a real call's dispatch
        self._loop = loop = native_loop()
        self._clock_seconds = statistics.median(loop(0, 0, 0, 0) for _ in range(25)) if loop else 0

    def time(self, function: Callable[..., object], arguments: Sequence[Any], null: Null) -> None:
        began = perf_counter()
        if self._loop is not None:
            seconds = self._loop(function, _Arguments(*arguments), len(arguments), self.repeats)
            self.seconds += (seconds - self._clock_seconds) / self.repeats
            self.calls += 1
        elif self.repeats == 1:
            super().time(function, arguments, null)
        else:
            empty = min(self._python_loop(*null) for _ in range(2))
            self.seconds += (self._python_loop(function, arguments) - empty) / self.repeats
            self.calls += 1
        self.elapsed += perf_counter() - began

    def _python_loop(self, function: Callable[..., object], arguments: Sequence[Any]) -> float:
        calls = starmap(function, repeat(arguments, self.repeats))
        began = perf_counter()
        deque(calls, maxlen=0)
        return perf_counter() - began


class GpuTimerChoice:
    """Decides for each shape of one target whether it is timed behind the blocking kernel.

    A shape that keeps timing out gets plain events. Finding that out takes several timeouts, so a
    new shape also gets them if it is at least as large in every dimension as one that waits.
    """

    def __init__(self, *, can_block: bool = True) -> None:
        self._usual: GpuTimer = "blocked" if can_block else "plain"
        self._known: dict[Shape, GpuTimer] = {}
        self._timeouts: Counter[Shape] = Counter()  # in a row
        self._waiting: list[Shape] = []  # those that stand for all larger ones

    def of(self, shape: Shape) -> GpuTimer:
        if shape not in self._known and any(_covers(shape, each) for each in self._waiting):
            self._known[shape] = "plain"
        return self._known.get(shape, self._usual)

    def record(self, shape: Shape, *, timed_out: bool) -> None:
        """Take in how a blocked call ended."""
        self._timeouts[shape] = self._timeouts[shape] + 1 if timed_out else 0
        if not timed_out:
            self._known[shape] = "blocked"
        elif self._timeouts[shape] >= _TIMEOUTS_OF_WAITING:
            blocked = (each for each, timer in self._known.items() if timer == "blocked")
            if not any(_covers(each, shape) for each in blocked):  # else size is not the cause
                self._waiting.append(shape)
            self._known[shape] = "plain"


def _covers(large: Shape, small: Shape) -> bool:
    return all(map(operator.ge, large, small))


def _can_block(spec: WorkerSpec, gpu: BlockingBackend) -> bool:
    try:
        gpu.time_call(lambda: None)
    except NoGpuError as error:
        message = f"timing with plain events, which include the host's latency: {spec.hardware}"
        warnings.warn(f"{message} {error}", ModelWarning, stacklevel=2)
        return False
    return True


class Timer:
    """Times calls on the thread that has opened the backend."""

    def __init__(self, spec: WorkerSpec, backend: Backend) -> None:
        self.backend = backend
        self.gpu = backend if isinstance(backend, BlockingBackend) else None
        self.can_block = self.gpu is not None and _can_block(spec, self.gpu)
        is_plain = self.gpu is not None and not self.can_block
        self._time_call = self.gpu.time_unblocked if self.gpu and is_plain else backend.time_call
        self._watch = _LoopWatch()
        if isinstance(backend, CpuBackend):
            backend.routines = Routines(
                functools.partial(bind, load_library(spec.blas), self._watch)
            )
        # Some sandboxes count a thread's CPU time only in ticks of milliseconds.
        is_precise = len({thread_time() for _ in range(20)}) > 10
        self._sees_preemption = is_precise and not spec.is_accelerator and spec.threads == 1

    def time(self, call: Callable[[], object], repeats: int = 1) -> TimedCall:
        """Time a built-in kernel. Its routine is called `repeats` times on the same operands."""
        watch = self._watch
        watch.running, watch.repeats = True, repeats
        watch.calls, watch.seconds, watch.elapsed = 0, 0.0, 0.0
        try:
            kernel, dispatch = self._time_call(call)
        finally:
            watch.running = False
        if not watch.calls:
            return TimedCall(kernel, dispatch)
        dispatch = max(kernel + dispatch - watch.elapsed, 0.0)
        return TimedCall(max(watch.seconds, LEAST_SECONDS), dispatch)

    def time_kernel(
        self, target: Target, call: Callable[[], object], expected: float, *, may_loop: bool
    ) -> TimedCall:
        """Time any target's call, which is `expected` to take about so many seconds."""
        if not target.is_built_in:
            return self._time_users(call)
        if may_loop and expected < _LOOP_SECONDS / 2:
            return self.time(call, min(int(_LOOP_SECONDS / expected), _MOST_LOOPED))
        if not self._sees_preemption or expected < _PREEMPTIBLE_SECONDS:
            return self.time(call)
        used = thread_time()
        timed = self.time(call)
        return timed._replace(preempted=max(timed.seconds - (thread_time() - used), 0.0))

    def _time_users(self, call: Callable[[], object]) -> TimedCall:
        """All of a user's function is its own time, even where it waits or calls our kernels."""
        if isinstance(getattr(call, "func", None), ReportedSeconds):
            return TimedCall(float(call()), 0.0)  # type: ignore[arg-type]
        return TimedCall(*self._time_call(call))
