"""Workers that take made-up times on a made-up clock."""

import heapq
import itertools
import random
import statistics
import time
from collections import Counter, defaultdict
from contextlib import contextmanager

from perfcal.calibration import fitting
from perfcal.measure import measurement
from perfcal.measure.kernel_spec import choose
from perfcal.measure.overheads import RuntimeCosts
from perfcal.measure.plan import make_targets
from perfcal.measure.records import (
    CheckRequest,
    Plan,
    StartRequest,
    Timing,
    TimingReply,
    WorkerFacts,
)
from perfcal_runtime.devices import Machine, WorkerSpec


def plain_seconds(target, shape):
    return 2e-6 + target.work(shape) / 50e9


class FakeWorkers:
    """`seconds(target, shape)` is the truth. `slowdown(self, worker, target)` multiplies it.

    The reference loop feels `drift(now)`, at the moments before and after a call. The kernel feels
    its mean over the call, to the power `sensitivity`, which perfcal has to find out. A sample is
    the median of `calls_in_sample`, each with its own noise. It also costs `overhead`, whose
    default keeps the samples few and the tests quick.
    """

    def __init__(
        self, seconds=plain_seconds, *, noise=0.0, drift=None, slowdown=None, overhead=4e-3
    ):
        self.seconds, self.noise, self.overhead = seconds, noise, overhead
        self.reference_noise, self.sensitivity, self.calls_in_sample = 0.01, 0.6, 1
        self.fault = lambda target, shapes: None
        self.drift = drift or (lambda now: 1.0)
        self.slowdown = slowdown or (lambda workers, worker, target: 1.0)
        self.preempted = lambda seconds: 0.0
        self.warm = lambda target, shape: self.seconds(target, shape)
        self.now = 1000.0
        self.calls = Counter()  # by worker and key
        self.threads = {}  # as observed, by device class
        self.plans = []
        self.spans = []  # each request's worker, start and end
        self._rng, self._serial = random.Random(0), itertools.count()

    def clock(self):
        return self.now

    def submit(self, worker, request):
        self.at = max(self._free[worker], self.now)  # the worker's own clock
        if isinstance(request, StartRequest):
            spec = next(each for each in self.plan.machine.workers if each.name == worker)
            reply = WorkerFacts(self.threads.get(spec.device, spec.threads), 4e-6, 0.0, None)
        elif isinstance(request, CheckRequest):
            reply = self.fault(self.plan.targets[request.target], request.shapes)
        else:
            reply = self._time(worker, self.plan.targets[request.target], request)
        self.spans.append((worker, max(self._free[worker], self.now), self.at))
        self._free[worker] = self.at
        heapq.heappush(self._replies, (self.at, next(self._serial), worker, reply))

    def pause(self, worker):
        assert self._free[worker] <= self.now

    def receive(self):
        at, _, worker, reply = heapq.heappop(self._replies)
        self.now = max(self.now, at)
        return worker, reply

    def _time(self, worker, target, request):
        reply = TimingReply([], [], 4e-6, 7e-6)
        for shape in request.shapes:
            if self.at >= request.deadline:
                break
            try:
                seconds = self.seconds(target, shape) * self.slowdown(self, worker, target)
            except ValueError as error:
                self.at += 1e-4
                reply.raised.append((shape, f"ValueError: {error}"))
                continue
            drifts = [self.drift(self.at + seconds * step / 4) for step in range(5)]
            drift = statistics.fmean(drifts) ** self.sensitivity
            calls = [
                seconds * drift * self._rng.lognormvariate(0, self.noise)
                for _ in range(self.calls_in_sample)
            ]
            seconds = statistics.median_low(calls)
            preempted = self.preempted(seconds)
            seconds += preempted
            cost = self.overhead + max(seconds, 0)
            self.calls[worker, target.key] += 1
            self.at += cost
            reference = 5e-6 * (drifts[0] + drifts[-1]) / 2
            reference *= self._rng.lognormvariate(0, self.reference_noise)
            warm = 0 if target.cold_shares is None else self.warm(target, shape) * drift
            timing = Timing(shape, seconds, preempted, reference, self.at, cost, warm=warm)
            reply.timings.append(timing._replace(single=calls[0] if len(calls) > 1 else 0))
        return reply

    def install(self, monkeypatch):
        """Stand in for the real workers and the real clock of `calibrate` and `validate`."""

        @contextmanager
        def open_workers(plan, *_):
            self.plan, self._replies, self._free = plan, [], defaultdict(float)
            self.plans.append(plan)
            yield self

        fit_entries = fitting.fit_entries

        def fit(table, *, quick=False, **options):
            entries = fit_entries(table, quick=quick, **options)
            self.now += len(entries) * (0.03 if quick else 0.1)
            return entries

        monkeypatch.setattr(fitting, "fit_entries", fit)
        monkeypatch.setattr(measurement, "open_workers", open_workers)
        monkeypatch.setattr(measurement, "measure_runtime_costs", lambda machine: RuntimeCosts())
        monkeypatch.setattr(time, "perf_counter", self.clock)
        return self


def make_plan(
    kernels="dgemm",
    *,
    workers=1,
    max_size=None,
    precisions="d",
    cache="cold",
    ranges=None,
    **options,
):
    specs = (WorkerSpec(name=f"cpu{i}", device="cpu", kind="cpu") for i in range(workers))
    machine = Machine(workers=tuple(specs))
    targets = make_targets(choose(kernels, precisions), machine, max_size, cache, ranges)
    return Plan(machine=machine, targets=targets, **options)
