"""Timed calls on real workers."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from perfcal.measure.arena import Allocator, HostMemory
from perfcal.measure.checking import check_result
from perfcal.measure.crew import Hand, open_crew
from perfcal.measure.loop import Done
from perfcal.measure.operands import StagedCall, Supply
from perfcal.measure.records import Clock, Plan, Target, Timing, TimingJob
from perfcal_runtime import kernels
from perfcal_runtime.devices import KINDS, blas_threads, open_memory
from perfcal_runtime.devices.base import DeviceMemory, WorkerSpec

#: Operands are prepared for this many seconds of calls, and then pushed out of the caches.
_BATCH_SECONDS = 0.1
#: The part of the time that goes to the reference kernel.
_REFERENCE_PART = 0.06
_WARM_UP_CALLS = 16
#: Ballast calls, of all workers together, return about this often to take the GIL.
_BALLAST_INTERVAL = 6e-3


class Overheads(NamedTuple):
    """Seconds of the least of calls: Python's part, and all until the host sees it end."""

    dispatch: float
    launch: float


class _Station:
    """One worker's instruments. Its methods run on that worker's thread."""

    def __init__(self, hand: Hand, supply: Supply, clock: Clock) -> None:
        self.hand, self.supply, self._clock = hand, supply, clock
        self._reference = self.product(KINDS[hand.spec.kind].reference_size)
        self._reading = self._due = 0.0
        self._quickest = math.inf
        # Some sandboxes count a thread's CPU time only in ticks of milliseconds.
        precise = len({time.thread_time() for _ in range(20)}) > 10
        self._sees_theft = precise and hand.spec.kind == "cpu" and hand.spec.threads == 1

    def product(self, size: int) -> Callable[[], object]:
        """A call of gemm on operands of its own."""
        kind = self.hand.spec.kind
        gemm = kernels.get("dgemm" if kind == "cpu" else "sgemm")
        function = next(each.function for each in gemm.implementations if each.kind == kind)
        noise = self.supply.noise(gemm.name)
        factor = noise.matrix(size, size)
        return partial(function, factor, factor, noise.matrix(size, size))

    def warm_up(self, limit: float) -> None:
        """Run until clocks have risen and first calls are paid for, or for `limit` seconds."""
        began, calls = self._clock(), 0
        wanted = KINDS[self.hand.spec.kind].warm_up_seconds
        while (spent := self._clock() - began) < limit:
            if calls >= _WARM_UP_CALLS and spent >= wanted:
                return
            self.hand.backend.time_call(self._reference)
            calls += 1

    def make_ballast(self, seconds: float, room: float) -> None:
        """Grow a product until it takes about `seconds`, or fills `room` bytes."""
        kind = self.hand.spec.kind
        size, call = KINDS[kind].reference_size, self._reference
        largest = int(min(max(KINDS[kind].max_size, 1536), (room / 8) ** 0.5))
        while size < largest and (taken := min(map(self._wall, [call] * 2))) < seconds / 2:
            size = min(int(size * min(seconds / max(taken, 1e-6), 100) ** (1 / 3)), largest)
            call = self.product(size)
        self.hand.ballast = partial(self.hand.backend.time_call, call)

    def _wall(self, call: Callable[[], object]) -> float:
        began = self._clock()
        self.hand.backend.launch(call)()
        return self._clock() - began

    def overheads(self) -> Overheads:
        calls = [self.product(1)] * 15
        dispatches = [self.hand.backend.time_call(call).dispatch for call in calls]
        return Overheads(statistics.median(dispatches), statistics.median(map(self._wall, calls)))

    def run(self, jobs: Iterable[TimingJob], done: Done) -> None:
        batch: list[tuple[TimingJob, list[StagedCall], float]] = []
        planned = 0.0
        for job in jobs:
            if planned > _BATCH_SECONDS or not self.supply.cold:
                self._run_batch(batch, done)
            staged = self._stage(job, first=not batch)
            if not staged:
                self._run_batch(batch, done)
                staged = self._stage(job, first=True)
            if isinstance(staged, Exception):
                done(job, staged)
            elif staged:
                planned = job.cost + (planned if batch else 0)
                batch.append((job, *staged))
        self._run_batch(batch, done)

    def _stage(
        self, job: TimingJob, *, first: bool
    ) -> tuple[list[StagedCall], float] | Exception | None:
        try:
            if first:
                self.supply.make_room(job)
            began = self._clock()
            calls = self.supply.stage(job, first=first)
        except Exception as error:  # a user's `inputs` may raise anything
            return error
        if not calls and first:
            return MemoryError("its operands do not fit in memory")
        return (calls, self._clock() - began) if calls else None

    def _run_batch(
        self, batch: list[tuple[TimingJob, list[StagedCall], float]], done: Done
    ) -> None:
        if batch:
            self.supply.chill()
        for job, calls, staging in batch:
            answer: Timing | Exception
            try:
                answer = self._time(job, calls, staging)
            except Exception as error:
                answer = error
            done(job, answer)
        batch.clear()
        self.supply.clear()

    def _time(self, job: TimingJob, calls: list[StagedCall], staging: float) -> Timing:
        before = self._read_reference()
        began = self._clock()
        times, running = [], []
        try:
            for index in range(job.warm_ups + job.calls):
                call = calls[index % len(calls)]
                if index >= len(calls):
                    call.renew()
                used = time.thread_time()
                times.append(self.hand.backend.time_call(call.run))
                running.append(min(time.thread_time() - used, times[-1].kernel))
            ended = self._clock()
            after = self._read_reference()
            began += self._clock() - ended
        finally:
            for call in calls:
                call.release()
        counted = times[job.warm_ups :]
        kernel = statistics.median(each.kernel for each in counted)
        # A user's kernel may rightly wait, or hand its work to other threads.
        computes = self._sees_theft and kernels.find(job.target.key.kernel) is job.target.kernel
        return Timing(
            kernel=kernel,
            stolen=kernel - statistics.median(running[job.warm_ups :]) if computes else 0.0,
            dispatch=statistics.median(each.dispatch for each in counted),
            reference=(before + after) / 2,
            cost=staging + self._clock() - began,
        )

    def _read_reference(self) -> float:
        """The reference kernel's time: a new reading where one is due, or else the last."""
        began = self._clock()
        if began >= self._due:
            times = [self.hand.backend.time_call(self._reference).kernel for _ in range(3)]
            self._reading = min(times[1:])
            # By the quickest reading, or a disturbed one would serve the most samples.
            self._quickest = min(self._quickest, self._clock() - began)
            self._due = began + self._quickest / _REFERENCE_PART
        return self._reading


class LiveBench:
    """The plan's workers, warm and ready. `open_bench` makes one."""

    def __init__(
        self,
        stations: Mapping[str, _Station],
        gpus: Mapping[str, DeviceMemory],
        threads: Mapping[str, int],
    ) -> None:
        self._stations = stations
        self.gpus = gpus  # by memory
        self.threads = threads  # as observed, by device class

    def check(self, target: Target) -> str | None:
        """Cores share their library, so one of them answers for all. Each GPU has its say."""
        stations = [each for each in self._all() if each.hand.spec.device == target.key.device]
        for station in {each.hand.spec.memory: each for each in stations}.values():
            hand = station.hand
            if fault := hand.run(
                partial(check_result, target, hand.backend, station.supply.memory)
            ):
                return fault
        return None

    def run(self, worker: WorkerSpec, jobs: Iterable[TimingJob], done: Done) -> None:
        station = self._stations[worker.name]
        for other in self._all():
            if other is not station:
                other.hand.load()
        station.hand.run(partial(station.run, jobs, done))

    def rest(self) -> None:
        """Stop the ballast until the next turn, to leave the cores to other work."""
        for station in self._all():
            station.hand.unload()

    def overheads(self, worker: WorkerSpec) -> Overheads:
        station = self._stations[worker.name]
        return station.hand.run(station.overheads)

    def _all(self) -> list[_Station]:
        return list(self._stations.values())


@contextmanager
def open_bench(plan: Plan, *, warm_up: float, clock: Clock) -> Iterator[LiveBench]:
    """Start the plan's workers, and warm them up for at most about `warm_up` seconds."""
    workers = plan.machine.workers
    with ExitStack() as stack:
        threads = stack.enter_context(blas_threads(plan.machine))
        gpus = {each.memory: open_memory(each) for each in workers if each.kind != "cpu"}
        for opened in gpus.values():
            stack.callback(opened.close)
        stations: dict[str, _Station] = {}
        supplies: dict[tuple[str, int], Supply] = {}
        stack.callback(supplies.clear)
        stack.callback(stations.clear)
        for name, hand in stack.enter_context(open_crew(workers)).items():
            # Only one worker measures at a time, so those beside one memory share its arenas.
            place = hand.spec.memory, hand.spec.numa_node
            memory: Allocator = gpus.get(hand.spec.memory) or HostMemory()
            supply = supplies.setdefault(place, Supply(memory, plan.cache, plan.seed))
            stations[name] = hand.run(partial(_Station, hand, supply, clock))
        for warming in [
            each.hand.start(partial(each.warm_up, warm_up)) for each in stations.values()
        ]:
            warming.result()
        if len(workers) > 1:
            seconds = _BALLAST_INTERVAL * (len(workers) - 1)
            for station in stations.values():
                gpu = gpus.get(station.hand.spec.memory)
                room = gpu.capacity() // 16 if gpu else math.inf
                station.hand.run(partial(station.make_ballast, min(seconds, 0.05), room))
        yield LiveBench(stations, gpus, threads)
