"""The measuring loop. It knows of no folder and no thread: it is given a bench, a clock and a sink.

Shapes are timed in shuffled rounds, so that the repeats of one shape fall at different moments
and on different workers. A round is cut into turns, and one worker at a time takes a turn.
"""

from __future__ import annotations

import itertools
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from perfcal.measure.records import Clock, Plan, Sample, Target, Timing, TimingJob
from perfcal.measure.study import Review, Study
from perfcal_runtime.codelets import Shape
from perfcal_runtime.devices.base import WorkerSpec
from perfcal_runtime.models.schema import Key

#: The rounds to aim at, over all targets. Each target gets no fewer and no more than these.
_ROUNDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 100, 12, 32
_TURN_SECONDS = 0.2
#: However little time there is, the first round may take this long, shared among the targets.
_FIRST_ROUND_SECONDS = 1.0
#: New shapes are added in this first part of the time, so that all get their repeats.
_GROWTH_PART = 0.6
_REVIEW_PART = 0.08
#: Long budgets lengthen samples instead of making more than about this many.
_MOST_SAMPLES = 25_000

Done = Callable[[TimingJob, Timing | Exception], None]
Reviewer = Callable[[Target, Mapping[Shape, Sequence[float]]], Review | None]


class Bench(Protocol):
    """Makes the calls. Both methods block."""

    def check(self, target: Target) -> str | None:
        """Why the target's results cannot be trusted, or None."""

    def run(self, worker: WorkerSpec, jobs: Iterable[TimingJob], done: Done) -> None:
        """Time the jobs on this worker, and hand each answer, or what was raised, to `done`."""


@dataclass
class Outcome:
    """What the samples do not tell."""

    refused: dict[Key, str] = field(default_factory=dict)  # failed the check, so never timed
    failures: dict[Key, list[str]] = field(default_factory=dict)  # shapes that raised


def measure(
    plan: Plan,
    bench: Bench,
    *,
    seconds: float,
    clock: Clock,
    sink: Callable[[Sample], None],
    origin: float | None = None,
    earlier: Iterable[Sample] = (),
    review: Reviewer | None = None,
    reserve: Callable[[], float] = float,
    at_least: float = 0.0,
) -> Outcome:
    """Measure for `seconds` less `reserve()`, but for `at_least`, and stream the samples.

    `origin` is the clock reading that `at_s` counts from. `earlier` are the samples of an
    interrupted measurement to go on from. `review` makes the trial fits that steer the design.
    However short the time, each target gets a few small shapes, or one if it is very slow.
    """

    def duration() -> float:
        return max(seconds - reserve(), at_least)

    start = clock()
    refused = {each.key: why for each in plan.targets if (why := bench.check(each))}
    targets = [target for target in plan.targets if target.key not in refused]
    share = duration() / max(len(targets), 1)
    span = max(seconds / _MOST_SAMPLES, 2e-4)
    studies = {target.key: Study(target, plan, share=share, span=span) for target in targets}
    for sample in earlier:
        if sample.key in studies:
            studies[sample.key].recall(tuple(sample.dims.values()), sample.raw_s - sample.stolen_s)
    loop = _Loop(plan, bench, studies, clock, sink, start if origin is None else origin)
    loop.probe()
    loop.run(start, lambda: start + duration(), review)
    return Outcome(refused, {key: each.failures for key, each in studies.items() if each.failures})


class _Loop:
    def __init__(
        self,
        plan: Plan,
        bench: Bench,
        studies: Mapping[Key, Study],
        clock: Clock,
        sink: Callable[[Sample], None],
        origin: float,
    ) -> None:
        self._plan, self._bench, self._studies = plan, bench, studies
        self._clock, self._sink, self._origin = clock, sink, origin
        self._rng = random.Random(plan.seed)
        self._rota = {key.device: itertools.cycle(plan.workers(key.device)) for key in studies}
        self._to_review = deque(studies.values())
        self._reviewing = 0.0
        self._owed = {key: _FIRST_ROUND_SECONDS / len(studies) for key in studies}

    def probe(self) -> None:
        """Find out roughly what shapes cost, which also pays for first calls."""

        def done(job: TimingJob, answer: Timing | Exception) -> None:
            if isinstance(answer, Timing):
                study = self._studies[job.target.key]
                study.record(job.shape, answer.kernel - answer.stolen, answer.cost, probe=True)

        ladders = [study.probes() for study in self._studies.values()]
        for rung in itertools.zip_longest(*ladders):
            for worker, jobs in self._turns([job for job in rung if job is not None]):
                self._bench.run(worker, jobs, done)

    def run(self, start: float, deadline: Callable[[], float], review: Reviewer | None) -> None:
        rounds = min(max(_ROUNDS / max(len(self._studies), 1), _FEWEST_ROUNDS), _MOST_ROUNDS)
        for number in itertools.count():
            active = [study for study in self._studies.values() if not study.finished]
            now, end = self._clock(), deadline()
            if not active or (number and now >= end):
                return
            allowance = max(min((end - start) / rounds, end - now), 0) / len(active)
            grow = now - start < _GROWTH_PART * (end - start)
            jobs = [job for study in active for job in study.next_round(allowance, grow=grow)]
            timed = sum(self._take_turn(worker, turn, end) for worker, turn in self._turns(jobs))
            self._owed.clear()
            if jobs and not timed:
                return  # nothing fits into the time that is left
            if review and number >= 1 and (grow or self._plan.target_error is not None):
                self._review(review, _REVIEW_PART * (self._clock() - start))

    def _turns(self, jobs: list[TimingJob]) -> Iterator[tuple[WorkerSpec, list[TimingJob]]]:
        self._rng.shuffle(jobs)
        turns: dict[str, list[list[TimingJob]]] = defaultdict(lambda: [[]])
        filled: dict[str, float] = defaultdict(float)
        for job in jobs:
            device = job.target.key.device
            if filled[device] > _TURN_SECONDS:
                turns[device].append([])
                filled[device] = 0.0
            turns[device][-1].append(job)
            filled[device] += job.cost
        mixed = [(device, turn) for device in turns for turn in turns[device]]
        self._rng.shuffle(mixed)
        return ((next(self._rota[device]), turn) for device, turn in mixed)

    def _take_turn(self, worker: WorkerSpec, jobs: list[TimingJob], end: float) -> int:
        """Time the jobs that fit before `end`, and count them."""
        started = 0
        pending = 0.0  # the bench prepares jobs ahead of running them

        def in_time() -> Iterator[TimingJob]:
            nonlocal started, pending
            for job in jobs:
                owed = self._owed.get(job.target.key, 0)
                if owed > 0:
                    self._owed[job.target.key] = owed - job.cost
                if owed > 0 or self._clock() + pending + job.cost <= end:
                    started += 1
                    pending += job.cost
                    yield job

        def done(job: TimingJob, answer: Timing | Exception) -> None:
            nonlocal pending
            pending -= job.cost
            self._take(worker, job, answer)

        if self._clock() < end or self._owed:
            self._bench.run(worker, in_time(), done)
        return started

    def _take(self, worker: WorkerSpec, job: TimingJob, answer: Timing | Exception) -> None:
        study = self._studies[job.target.key]
        if isinstance(answer, Exception):
            study.reject(job.shape, answer)
            return
        sample = Sample(
            key=job.target.key,
            dims=job.target.named(job.shape),
            raw_s=answer.kernel,
            stolen_s=answer.stolen,
            dispatch_s=answer.dispatch,
            reference_s=answer.reference,
            round=study.record(job.shape, answer.kernel - answer.stolen, answer.cost),
            at_s=round(self._clock() - self._origin, 6),
            worker=worker.name,
        )
        self._sink(sample)

    def _review(self, review: Reviewer, allowed: float) -> None:
        """Make trial fits, each target in its turn, until they have taken `allowed` in all."""
        for _ in range(len(self._to_review)):
            if self._reviewing > allowed:
                return
            study = self._to_review[0]
            self._to_review.rotate(-1)
            began = self._clock()
            if not study.finished and (found := review(study.target, study.timings())):
                study.advise(found, self._plan.target_error)
            self._reviewing += self._clock() - began
