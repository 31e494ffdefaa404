"""Workers that take made-up times on a made-up clock."""

import random
import time
from collections import Counter
from contextlib import contextmanager

from perfcal.calibration import budget
from perfcal.fit.entries import fit_entries
from perfcal.measure import survey
from perfcal.measure.bench import Overheads
from perfcal.measure.kernel_spec import choose
from perfcal.measure.plan import make_targets
from perfcal.measure.records import Plan, Timing
from perfcal.measure.runtime_costs import RuntimeCosts
from perfcal_runtime.devices import Machine, WorkerSpec


def plain_seconds(target, shape):
    return 2e-6 + target.work(shape) / 50e9


class FakeBench:
    """`seconds(target, shape)` is the truth. `slowdown(bench, worker, job)` multiplies it.

    The reference kernel feels `drift(now)`, and so does everything else.
    """

    def __init__(self, seconds=plain_seconds, *, noise=0.0, drift=None, slowdown=None, fault=None):
        self.seconds, self.noise, self.fault = seconds, noise, fault or (lambda target: None)
        self.drift = drift or (lambda now: 1.0)
        self.slowdown = slowdown or (lambda bench, worker, job: 1.0)
        self.stolen = lambda seconds: 0.0
        self.now = 1000.0
        self.calls = Counter()  # by worker and key
        self.gpus, self.threads = {}, {}
        self._rng = random.Random(0)

    def clock(self):
        return self.now

    def check(self, target):
        return self.fault(target)

    def run(self, worker, jobs, done):
        for job in jobs:
            drift = self.drift(self.now)
            try:
                seconds = self.seconds(job.target, job.shape) * self.slowdown(self, worker, job)
            except ValueError as error:
                self.now += 1e-4
                done(job, error)
                continue
            seconds *= drift * self._rng.lognormvariate(0, self.noise)
            stolen = self.stolen(seconds)
            seconds += stolen
            cost = 4e-3 + (job.warm_ups + job.calls) * max(seconds, 0)
            self.calls[worker.name, job.target.key] += job.warm_ups + job.calls
            self.now += cost
            done(job, Timing(seconds, 4e-6, 4e-5 * drift, cost, stolen))

    def overheads(self, worker):
        return Overheads(4e-6, 1e-5)

    def rest(self):
        pass

    def install(self, monkeypatch):
        """Stand in for the real workers and the real clock of `calibrate` and `validate`."""

        @contextmanager
        def open_bench(plan, **_):
            self.plan = plan
            yield self

        def fit(table, *, quick, **options):
            entries = fit_entries(table, quick=quick, **options)
            self.now += len(entries) * (0.05 if quick else 0.1)
            return entries

        monkeypatch.setattr(budget, "fit_entries", fit)
        monkeypatch.setattr(survey, "open_bench", open_bench)
        monkeypatch.setattr(survey, "measure_runtime_costs", lambda machine: RuntimeCosts())
        monkeypatch.setattr(time, "perf_counter", self.clock)
        return self


def make_plan(kernels="dgemm", *, workers=1, max_size=None, precisions="d", **options):
    specs = (WorkerSpec(name=f"cpu{i}", device="cpu", kind="cpu") for i in range(workers))
    machine = Machine(workers=tuple(specs))
    targets = make_targets(choose(kernels, precisions), machine, max_size)
    return Plan(machine=machine, targets=targets, **options)
