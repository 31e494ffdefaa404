"""What a worker's process does: open its device, and answer requests to check and time kernels."""

from __future__ import annotations

import gc
import itertools
import mmap
import os
import statistics
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import ThreadpoolController

from perfcal.address_space import require_buffers
from perfcal.machine_speed import reference_loops
from perfcal.measure.caches import MEMORY_PART
from perfcal.measure.checking import check_results
from perfcal.measure.design import small_shape
from perfcal.measure.operands import (
    HostMemory,
    OperandSource,
    StagedCall,
    filled_matrix,
    uses_pools,
)
from perfcal.measure.records import (
    IN_REFERENCE,
    CheckRequest,
    Death,
    Fault,
    GpuTimer,
    Reply,
    Request,
    StartRequest,
    Target,
    Timing,
    TimingReply,
    TimingRequest,
    WorkerFacts,
)
from perfcal.measure.timer import GpuTimerChoice, TimedCall, Timer
from perfcal_runtime import kernels
from perfcal_runtime.codelets import Shape
from perfcal_runtime.devices import (
    KINDS,
    Machine,
    WorkerSpec,
    blas_threads,
    open_backend,
    open_memory,
)
from perfcal_runtime.devices.base import BlockingBackend
from perfcal_runtime.devices.cpu.threads import thread_variables
from perfcal_runtime.errors import ModelWarning

#: The part of the time that goes to the reference. Interference comes and goes within a
#: millisecond, so most samples need readings of their own.
_REFERENCE_PART = 0.1
_WARM_UP_CALLS = 16
#: What Python spends on each call, roughly. A cold one needs operands of its own.
_CALL_OVERHEAD = {"cold": 1e-4, "warm": 25e-6}
_MOST_CALLS = 1024
#: A shorter call notices whether its code, the library's buffers or (warm) its operands are in the
#: caches, and so follows a call that is not counted.
_SHORT_CALL = 3e-3
#: A longer call brings its operands into the caches in a negligible part of its time.
_LONGEST_REPEATED = 0.02
#: Intel's OpenMP spins the longest after a call, for 0.2 s.
_LONGEST_SPIN = 0.25
#: A gemm that any threaded library splits among its threads, and how long to repeat it.
_THREADED_SIZE, _THREADED_SECONDS = 256, 0.03


class WorkerSetup(NamedTuple):
    spec: WorkerSpec
    targets: Mapping[int, Target]  # those of its device class, by their position in the plan
    seed: int
    cpu_workers: int  # that run at once, and share the last-level caches
    pool_bytes: int  # that a CPU worker's cold pools may take


class Progress:
    """Where a worker is, in memory that its parent can read after it has crashed or hung."""

    BYTES = 16

    def __init__(self, memory: mmap.mmap) -> None:
        self._values = memoryview(memory).cast("q")

    @property
    def position(self) -> int:
        return self._values[0]

    @property
    def steps(self) -> int:
        return self._values[1]

    def begin(self, position: int) -> None:
        self._values[0] = position
        self._values[1] += 1


def serve(
    setup: WorkerSetup, connection: Connection, progress: Progress, *, owns_process: bool
) -> None:
    """Answer requests until the connection is closed."""
    spec = setup.spec
    require_buffers(spec.blas, spec.threads)
    raised: deque[Warning] = deque()
    with ExitStack() as stack:
        if owns_process:
            _collect_warnings(raised)
            stack.enter_context(thread_variables(spec.threads))
            gc.freeze()  # collections then walk only what this process makes
        threads = stack.enter_context(blas_threads(Machine(workers=(spec,))))[spec.device]
        memory = stack.enter_context(closing(open_memory(spec))) if spec.is_accelerator else None
        timer = Timer(spec, stack.enter_context(open_backend(spec)))
        if owns_process and not spec.is_accelerator:
            _pin_all_threads(spec.cpus)
        capacity = memory.capacity() if memory else None
        operands = OperandSource(
            memory or HostMemory(setup.cpu_workers),
            setup.seed,
            setup.targets.values(),
            setup.pool_bytes if capacity is None else MEMORY_PART * capacity,
        )
        worker = MeasuringWorker(setup, timer, operands, progress)
        facts = WorkerFacts(threads, 0.0, 0.0, capacity, operands.is_cold)
        with suppress(EOFError, ConnectionError):
            while True:
                try:
                    reply = worker.answer(connection.recv(), facts)
                except _DeviceLostError as error:
                    reply = Death(Fault("crashed", str(error)), progress.position)
                while raised:
                    connection.send(raised.popleft())
                connection.send(reply)


def _pin_all_threads(cpus: tuple[int, ...]) -> None:
    """A library's threads start before the worker is pinned, and could run on others' cores."""
    for thread in Path("/proc/self/task").iterdir() if cpus else ():
        with suppress(OSError):  # it has ended, or a sandbox forbids pinning
            os.sched_setaffinity(int(thread.name), cpus)


def _collect_warnings(raised: deque[Warning]) -> None:
    """Have this process's warnings put in `raised`, in classes that its parent surely has."""

    def collect(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        known = (c for c in category.__mro__ if c is ModelWarning or c.__module__ == "builtins")
        raised.append(next(known)(str(message)))

    warnings.simplefilter("default", ModelWarning)  # the parent applies the user's filters to these
    warnings.showwarning = collect


class _DeviceLostError(Exception):
    """A kernel's error has left the device unusable, which only a new process cures."""


class MeasuringWorker:
    """Checks and times kernels on the calling thread, whose backend is open."""

    def __init__(
        self, setup: WorkerSetup, timer: Timer, operands: OperandSource, progress: Progress
    ) -> None:
        self._setup, self._spec = setup, setup.spec
        self._timer, self._operands, self._progress = timer, operands, progress
        self._loops = None if self._spec.is_accelerator else reference_loops()
        self._reference = self._loops.arithmetic if self._loops else None
        self._reading = self._due = 0.0
        self._busy_until = 0.0  # the last reading's end, plus the built-in kernels' time since
        self._reading_cost = self._quickest = float("inf")
        self._limited: set[Target] = set()
        self._gpu_timers: defaultdict[Target, GpuTimerChoice] = defaultdict(
            partial(GpuTimerChoice, can_block=timer.can_block)
        )
        # A pool's threads spin after a call. They take the cores from another pool's threads,
        # whose every barrier then waits some milliseconds for the operating system's scheduler.
        has_users = not all(target.is_built_in for target in setup.targets.values())
        self._mixes_pools = has_users and self._spec.threads > 1
        self._last_target: int | None = None

    def answer(self, request: Request, facts: WorkerFacts) -> Reply:
        if isinstance(request, StartRequest):
            return self._start(request, facts)
        target = self._setup.targets[request.target]
        self._progress.begin(0)
        if self._mixes_pools and self._last_target != request.target:
            _wait_for_idle_threads()
        self._last_target = request.target
        if isinstance(request, CheckRequest):
            return self._check(target, request)
        return self._time(target, request)

    def _start(self, request: StartRequest, facts: WorkerFacts) -> WorkerFacts:
        """Run until clocks have risen and first calls are paid for, and time the overheads."""
        if not request.reference:
            return facts
        kind, backend = KINDS[self._spec.kind], self._timer.backend
        gemm = self._gemm(kind.reference_size).run
        backend.launch(gemm)()  # the library maps its buffers while there is room for them
        if facts.threads == 1 < self._spec.threads and self._uses_threads():
            facts = facts._replace(threads=self._spec.threads)
        self._fill_pools()
        # A GPU has no loops, nor has a CPU without a compiler. A gemm serves, unless its threads
        # would go on spinning beside those of a user's kernel.
        if self._reference is None and not self._mixes_pools:
            self._reference = lambda: min(self._timer.time(gemm).seconds for _ in range(2))
        began, calls = time.perf_counter(), 0
        while (spent := time.perf_counter() - began) < request.warm_up:
            if calls >= _WARM_UP_CALLS and spent >= kind.warm_up_seconds:
                break
            self._timer.time(gemm)
            calls += 1
        self._read_reference()  # later ones are held to this reading of a core that is at speed
        least, dispatches, launches = self._gemm(1).run, [], []
        for _ in range(15):
            dispatches.append(self._timer.time(least).dispatch)
            began = time.perf_counter()
            backend.launch(least)()
            launches.append(time.perf_counter() - began)
        return facts._replace(
            dispatch_seconds=statistics.median(dispatches),
            launch_seconds=statistics.median(launches) if self._spec.is_accelerator else 0.0,
        )

    def _uses_threads(self) -> bool:
        """Whether other threads take part in a gemm. Not every threaded library reports a count."""
        gemm = self._gemm(_THREADED_SIZE).run
        _wait_for_idle_threads()
        whole, own = time.process_time(), time.thread_time()
        while (spent := time.thread_time() - own) < _THREADED_SECONDS:
            gemm()
        return time.process_time() - whole > 1.25 * spent

    def _fill_pools(self) -> None:
        """Fill the first target's operand pools now, while the other workers fill theirs."""
        target = next(filter(uses_pools, self._setup.targets.values()), None)
        if target is not None and (shape := small_shape(target)):
            with suppress(MemoryError):  # its first timing will say so
                self._operands.stage(target, shape, 1, must_fit=True)
                self._operands.release()

    def _gemm(self, size: int) -> StagedCall:
        gemm = kernels.get("sgemm" if self._spec.is_accelerator else "dgemm")
        run = next(each.function for each in gemm.implementations if each.kind == self._spec.kind)
        dtype = kernels.PRECISIONS[gemm.precision]
        a, c = (filled_matrix(self._operands.memory, size, dtype) for _ in range(2))
        return StagedCall(partial(run, a, a, c))

    def _check(self, target: Target, request: CheckRequest) -> Fault | None:
        self._limit_threads(target)
        backend, memory = self._timer.backend, self._operands.memory
        fault = check_results(target, request, backend, memory, self._progress.begin)
        if fault is not None:
            self._require_device(fault.reason.partition(" it raised ")[2] or fault.reason)
        return fault

    def _leave_out(self, shape: Shape, error: Exception, reply: TimingReply) -> None:
        text = f"{type(error).__name__}: {error}"
        self._require_device(text)
        reply.raised.append((shape, text))

    def _require_device(self, error: str) -> None:
        """After an error such as an illegal address, CUDA fails every later call of the process."""
        try:
            self._timer.backend.launch(lambda: None)()
        except Exception:
            raise _DeviceLostError(f"it raised {error}, which left the device unusable") from None

    def _limit_threads(self, target: Target) -> None:
        """Limit OpenMP and every other pool that a user's kernel may have loaded."""
        if not target.is_built_in:
            pools, count = ThreadpoolController(), self._spec.threads
            others = {pool.num_threads for pool in pools.lib_controllers} - {count}
            pools.select(num_threads=list(others)).limit(limits=count)

    def _time(self, target: Target, request: TimingRequest) -> TimingReply:
        reply = TimingReply([], [], 0.0)
        dispatches: list[float] = []
        if target not in self._limited and not target.is_built_in:
            # PyTorch, for one, sets its own count on each thread at the first call there.
            self._limited.add(target)
            self._limit_threads(target)
            self._time(target, request._replace(shapes=request.shapes[:1], span=0.0))
            self._limit_threads(target)
        position = 0
        while position < len(request.shapes) and time.perf_counter() < request.deadline:
            began = time.perf_counter()
            staged, position = self._stage(target, request, position, reply)
            if target.cache == "cold":
                self._operands.flush(call for _, calls in staged for call in calls)
            staging = (time.perf_counter() - began) / max(len(staged), 1)
            for index, calls in staged:
                if time.perf_counter() < request.deadline:
                    self._sample(target, request, index, calls, staging, reply, dispatches)
            self._operands.release()
        return reply._replace(
            dispatch_seconds=statistics.median(dispatches or [0.0]),
            memory_seconds=self._loops.memory() if self._loops else 0.0,
        )

    def _call_counts(self, target: Target, seconds: float, span: float) -> tuple[int, int]:
        """The calls of a sample that are not counted, and those that are."""
        # A GPU's libraries choose and load their code when they first meet a shape.
        is_short = self._spec.is_accelerator or seconds < _SHORT_CALL
        counted = int(span / (seconds + _CALL_OVERHEAD[target.cache]))
        return int(is_short and bool(target.kernel.modes)), min(max(counted, 1), _MOST_CALLS)

    def _stage(
        self, target: Target, request: TimingRequest, position: int, reply: TimingReply
    ) -> tuple[list[tuple[int, list[StagedCall]]], int]:
        """Make operands from this position on, while there is room. Also gives the next one."""
        staged: list[tuple[int, list[StagedCall]]] = []
        while position < len(request.shapes) and not (staged and target.cache == "warm"):
            shape = request.shapes[position]
            count = sum(self._call_counts(target, request.expected[position], request.span))
            self._progress.begin(position)
            try:
                calls = self._operands.stage(target, shape, count, must_fit=not staged)
            except Exception as error:  # a user's `inputs` may raise anything
                self._leave_out(shape, error, reply)
            else:
                if not calls:
                    break
                staged.append((position, calls))
            position += 1
        return staged, position

    def _sample(
        self,
        target: Target,
        request: TimingRequest,
        position: int,
        calls: list[StagedCall],
        staging: float,
        reply: TimingReply,
        dispatches: list[float],
    ) -> None:
        """Time one shape as the median of its calls, and add it to the reply."""
        shape, expected = request.shapes[position], request.expected[position]
        uncounted, counted = self._call_counts(target, expected, request.span)
        if target.cache == "cold":  # a repeated call would have to be flushed again
            counted = max(min(counted, len(calls) - uncounted), 1)
        began = time.perf_counter()
        before, runs = self._read_reference(), self._runs(target, calls, position)
        gpu_timer, warm = None, 0.0
        try:
            if gpu := self._timer.gpu:
                choice = self._gpu_timers[target]
                times, gpu_timer = _time_on_gpu(gpu, choice, shape, runs, uncounted, counted)
            else:
                loops = calls[0].renew is None and target.cache == "warm"
                times = [
                    self._timer.time_kernel(
                        target, next(runs), expected, may_loop=loops and index >= uncounted
                    )
                    for index in range(uncounted + counted)
                ][uncounted:]
                if target.cold_shares is not None and expected < _LONGEST_REPEATED:
                    warm = self._time_warm(target, calls[-1], expected)
        except Exception as error:  # a user's kernel may raise anything
            self._leave_out(shape, error, reply)
            return
        middle = sorted(times)[(counted - 1) // 2]
        dispatches.append(middle.dispatch)
        if target.is_built_in:
            self._busy_until += counted * middle.seconds
        reference = (before + self._read_reference()) / 2
        ended = time.perf_counter()
        cost = staging + ended - began
        timing = Timing(shape, middle.seconds, middle.preempted, reference, ended, cost)
        single = times[0].seconds if counted > 1 else 0.0
        reply.timings.append(timing._replace(gpu_timer=gpu_timer, warm=warm, single=single))

    def _time_warm(self, target: Target, call: StagedCall, expected: float) -> float:
        """The seconds of a call whose operands have just been used."""
        for _ in range(2 if expected < _SHORT_CALL else 1):
            if call.renew is not None:
                call.renew()
            timed = self._timer.time_kernel(target, call.run, expected, may_loop=not call.renew)
        return max(timed.seconds - timed.preempted, 0.0)

    def _runs(
        self, target: Target, calls: list[StagedCall], position: int
    ) -> Iterator[Callable[[], object]]:
        """The calls in turn and without end, each with its operands ready."""
        for index, call in enumerate(itertools.cycle(calls)):
            self._progress.begin(position)
            if index >= len(calls) and call.renew is not None:
                call.renew()
            if index >= len(calls) and target.cache == "cold":  # there was no room for more calls
                self._operands.flush([call], have_run=True)
            yield call.run

    def _read_reference(self) -> float:
        """The reference's time: a new reading where one is due, or else the last.

        A program's calls follow each other, while Python runs between ours. So the vector units
        are first brought to their speed, for the reading and for the call after it.
        """
        if self._reference is not None and (now := time.perf_counter()) >= self._due:
            self._progress.begin(IN_REFERENCE)
            if self._loops:
                self._loops.ramp_up(self._quickest, now - self._busy_until)
            began = time.perf_counter()
            self._reading = self._reference()
            self._busy_until = time.perf_counter()
            self._quickest = min(self._quickest, self._reading)
            # The next reading is spaced by the cost of the quickest one so far. Spacing it by a
            # slow one would leave that reading in use for longer than the others.
            self._reading_cost = min(self._reading_cost, self._busy_until - began)
            self._due = began + self._reading_cost / _REFERENCE_PART
        return self._reading


def _time_on_gpu(
    gpu: BlockingBackend,
    choice: GpuTimerChoice,
    shape: Shape,
    runs: Iterator[Callable[[], object]],
    uncounted: int,
    counted: int,
) -> tuple[list[TimedCall], GpuTimer]:
    """The counted calls of one sample, all by one method. A call that times out is made again."""
    for _ in range(uncounted):
        gpu.launch(next(runs))()
    times: list[TimedCall] = []
    while choice.of(shape) == "blocked":
        timed = TimedCall(*gpu.time_call(next(runs)))
        choice.record(shape, timed_out=gpu.timed_out())
        if not gpu.timed_out():
            times.append(timed)
        if len(times) == counted:
            return times, "blocked"
    return [TimedCall(*gpu.time_unblocked(next(runs))) for _ in range(counted)], "plain"


def _wait_for_idle_threads() -> None:
    """Wait, within a limit, until the calling thread is the only one of this process that runs."""
    deadline = time.perf_counter() + _LONGEST_SPIN
    while time.perf_counter() < deadline:
        states = []
        for path in Path("/proc/self/task").glob("*/stat"):
            with suppress(OSError):  # the thread has ended
                states.append(path.read_bytes().rpartition(b") ")[2][:1])
        if states.count(b"R") <= 1:
            return
        time.sleep(0.002)
