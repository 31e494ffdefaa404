"""One measurement: hand batches of shapes to the workers, until the time is spent.

Libraries and thread counts that are to be compared need the same cores. Their groups of workers
take short turns on them, so that each meets the same interference:

    cores 0, 1   | cpu | cpu-blis | cpu-t2 | cpu | cpu-blis | cpu-t2 | ...
    a GPU        | cuda                                                ...
"""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from perfcal.measure.links import links_of
from perfcal.measure.overheads import RuntimeCosts, measure_runtime_costs
from perfcal.measure.processes import call_on_devices, can_start_afresh, open_workers
from perfcal.measure.records import (
    IN_REFERENCE,
    CheckRequest,
    Clock,
    Death,
    Fault,
    Plan,
    Reply,
    Request,
    SampleBatch,
    StartRequest,
    Target,
    TimingReply,
    TimingRequest,
    WorkerFacts,
)
from perfcal.measure.sampler import Sampler
from perfcal.measure.variants import SampledVariant
from perfcal_runtime.codelets import Shape
from perfcal_runtime.devices import Machine
from perfcal_runtime.errors import ModelWarning
from perfcal_runtime.models.schema import Conditions, Key, Link

#: Requests that a worker holds, so that it never waits for the next.
_DEPTH = 2
#: After this long a group gets no further requests, and its turn ends with its last reply.
_TURN_SECONDS = 0.05
#: Samples to aim at for each worker, up to so many workers, and the fewest for any target.
_SAMPLES_PER_WORKER, _MOST_COUNTED_WORKERS, _FEWEST_SAMPLES = 60_000, 6, 2000
_WARM_UP_PART, _LINK_PART = 0.2, 0.08
#: The least part of the time that is left for kernels, however long the overheads took to measure.
_KERNEL_PART = 0.6
#: With a target error, a target first gets this part of its share, which doubles until it is met.
_FIRST_TRIAL_PART = 1 / 16
#: A call hangs if it takes over the longer of this time and this part of the measurement's.
HANG_SECONDS, _HANG_PART = 15.0, 0.25

#: The median error of a trial fit to these timings, on held-out shapes, if it is known.
TrialFit = Callable[[Target, Mapping[Shape, Sequence[float]]], float | None]


class Deadline(Protocol):
    """When measuring must end, by the clock, given so many samples and shapes so far."""

    def __call__(self, samples: int, shapes: int) -> float: ...


class Workers(Protocol):
    """The plan's workers, by name. Each answers its requests in order."""

    def submit(self, worker: str, request: Request) -> None:
        """Send a request without waiting."""

    def pause(self, worker: str) -> None:
        """Stop an idle worker until its next request, since its library's threads may spin."""

    def receive(self) -> tuple[str, Reply | Warning]:
        """Wait for the next reply, or for a warning that was raised on the way to it.

        After a `Death`, that worker's other requests are forgotten.
        """


@dataclass
class Measurement:
    """What a measurement found besides its samples."""

    conditions: dict[Key, Conditions] = field(default_factory=dict)
    faults: dict[Key, Fault] = field(default_factory=dict)
    raised: dict[Key, list[str]] = field(default_factory=dict)  # the shapes that were left out
    facts: dict[str, WorkerFacts] = field(default_factory=dict)  # by device class
    warned: set[str] = field(default_factory=set)  # the texts of the workers' warnings
    links: tuple[Link, ...] = ()
    runtime: RuntimeCosts = field(default_factory=RuntimeCosts)


@dataclass(frozen=True, kw_only=True)
class MeasurementOptions:
    clock: Clock
    deadline: Deadline
    sink: Callable[[SampleBatch], None]  # is given the samples as they come
    origin: float  # the reading of the clock that `at_s` counts from
    earlier: Sequence[SampleBatch] = ()  # of an interrupted measurement, to go on from
    trial_fit: TrialFit | None = None  # for the plan's target error
    overheads: bool = False  # whether to measure links and the runtime's costs too
    warn: Callable[[Warning], None] = warnings.warn  # is given each of the workers' warnings once


def measure(plan: Plan, options: MeasurementOptions) -> Measurement:
    """Time the plan's targets, each for a part of the time that follows its weight."""
    found = Measurement()
    if options.overheads:
        seconds = options.deadline(0, 0) - options.clock()
        first = next((w for w in plan.machine.workers if not w.is_accelerator), None)
        groups = [plan.group(number) for number in range(len(plan.groups) or 1)]
        cores = next((group for group in groups if first in group), [])
        found.runtime = measure_runtime_costs(Machine(workers=tuple(cores)))
        found.links = _links(plan.machine, max(_LINK_PART * seconds, 0.01))
        options = _ending_no_sooner(options, options.clock() + _KERNEL_PART * seconds)
    run = _Dispatcher(plan, options, found)
    run.run(afresh=False)
    _retry_afresh(run, options, found)
    return found


def _ending_no_sooner(options: MeasurementOptions, end: float) -> MeasurementOptions:
    def deadline(samples: int, shapes: int) -> float:
        return max(options.deadline(samples, shapes), end)

    return dataclasses.replace(options, deadline=deadline)


def _retry_afresh(run: _Dispatcher, options: MeasurementOptions, found: Measurement) -> None:
    """Time in new interpreters the users' kernels that died at their first call.

    A forked process lacks the threads of its parent, which some libraries cannot work without.
    """
    targets = tuple(each for each in run.died_at_once if can_start_afresh(each))
    if not targets:
        return
    for target in targets:
        del found.faults[target.key]
    end = options.clock() + run.seconds * len(targets) / len(run.plan.targets)
    options = dataclasses.replace(options, deadline=lambda samples, shapes: end)
    _Dispatcher(dataclasses.replace(run.plan, targets=targets), options, found).run(afresh=True)


def _links(machine: Machine, seconds: float) -> tuple[Link, ...]:
    gpus = [worker for worker in machine.workers if worker.is_accelerator]
    if not gpus:
        return ()
    try:
        return tuple(call_on_devices(gpus, partial(links_of, gpus, seconds), seconds))
    except (RuntimeError, MemoryError) as error:
        message = f"copies to and from the GPUs could not be timed ({error}); calibrate again"
        warnings.warn(message, ModelWarning, stacklevel=2)
        return ()


def _priority(sampler: Sampler) -> tuple[bool, float]:
    """The least goes first. The second sample of a pair must come soon after the first."""
    weight = sum(each.target.weight for each in sampler.variants.values())
    return not sampler.is_following, sampler.spent / weight


def _compared_targets(plan: Plan) -> list[list[int]]:
    """The positions of the targets that differ only in the values of their choices."""
    together = defaultdict(list)
    for index, target in enumerate(plan.targets):
        held = [pair for pair in target.key.variant if pair[0] not in target.choices]
        together[target.key.kernel, target.key.device, target.group, *held].append(index)
    return list(together.values())


def _join_rivals(plan: Plan, samplers: Sequence[Sampler]) -> None:
    """Introduce the samplers that time the same calls, on classes that take turns."""
    by_call = defaultdict(list)
    for sampler in samplers:
        target = sampler.target
        if not (target.choices or plan.workers(target)[0].is_accelerator):
            by_call[target.kernel, target.key.variant, target.axes].append(sampler)
    for alike in by_call.values():
        for sampler in alike:
            sampler.rivals = [each for each in alike if each.target.group != sampler.target.group]


class _Turns:
    """Which group of CPU workers has the cores. Each gets time in proportion to its weight."""

    def __init__(self, weights: Mapping[int, float], clock: Clock) -> None:
        self._weights, self._clock = weights, clock
        self._spent = dict.fromkeys(weights, 0.0)
        self._began = clock()
        self.current = next(iter(weights), 0)

    def share(self, group: int) -> float:
        return self._weights[group] / sum(self._weights.values())

    def is_due(self) -> bool:
        """Whether the current group should hand the cores over."""
        return len(self._weights) > 1 and self._clock() - self._began > _TURN_SECONDS

    def offers(self) -> Iterator[int]:
        """End the turn, and offer the next to each group in order, until the caller stops."""
        if self._spent:
            self._spent[self.current] += self._clock() - self._began
        for group in sorted(self._spent, key=lambda g: self._spent[g] / self._weights[g]):
            self.current, self._began = group, self._clock()
            yield group


class _Dispatcher:
    """The measuring loop: it sends the samplers' requests to workers, and hands back replies."""

    def __init__(self, plan: Plan, options: MeasurementOptions, found: Measurement) -> None:
        self.plan = plan
        self.died_at_once: list[Target] = []
        self._options, self._found = options, found
        # They decide how much time must be kept for fitting.
        self._samples, self._shapes = sum(map(len, options.earlier)), 0
        self._lost_seconds = 0.0  # to calls that hung
        self._earliest_end = 0.0  # set once a worker is ready, however long that took
        self.seconds = max(self._deadline() - options.clock(), 0.0)
        self._specs = {spec.name: spec for spec in plan.machine.workers if plan.targets_of(spec)}
        targets = {name: plan.targets_of(spec) for name, spec in self._specs.items()}
        #: The group of each CPU worker. A GPU waits for no turn.
        self._groups = {
            name: next(iter(own.values())).group
            for name, own in targets.items()
            if not self._specs[name].is_accelerator
        }
        weights = {
            group: sum(target.weight for target in targets[name].values())
            for name, group in self._groups.items()
        }
        self._turns = _Turns(weights, options.clock)
        self._pending: dict[str, deque[tuple[Request, float]]] = {
            name: deque() for name in self._specs
        }
        self._started: set[str] = set()
        samplers = [self._sampler(indices) for indices in _compared_targets(plan)]
        _join_rivals(plan, samplers)
        self._samplers = {index: each for each in samplers for index in each.variants}
        self._variants = {index: each.variants[index] for index, each in self._samplers.items()}
        self._targets_of = {name: list(own) for name, own in targets.items()}
        # Cores share their library, so one of them checks for all. Each GPU checks for itself.
        self._unchecked = {self._checker(name): deque(own) for name, own in targets.items()}
        for index in itertools.chain(*self._unchecked.values()):
            self._variants[index].unchecked += 1
        self._without_reference: set[str] = set()  # device classes whose gemm is fatal
        self._threads: dict[str, int] = {}  # as observed, by worker
        by_key = {target.key: index for index, target in enumerate(plan.targets)}
        for batch in options.earlier:
            if (index := by_key.get(batch.key, -1)) >= 0:
                self._samplers[index].recall(index, batch)

    def run(self, *, afresh: bool) -> None:
        hang_seconds = max(HANG_SECONDS, _HANG_PART * self.seconds)
        specs = list(self._specs.values())
        with open_workers(self.plan, specs, self.seconds, hang_seconds, afresh) as workers:
            self._workers = workers
            self._refill_idle()
            while any(self._pending.values()):
                name, reply = workers.receive()
                if isinstance(reply, Warning):
                    self._pass_on(reply)
                    continue
                self._take(name, reply)
                self._refill(name)
                self._refill_idle()  # a reply may have unblocked work for them too
        for index in sorted(self._variants):
            self._conclude(self._variants[index])

    def _pass_on(self, warning: Warning) -> None:
        if str(warning) not in self._found.warned:
            self._found.warned.add(str(warning))
            self._options.warn(warning)

    def _refill_idle(self) -> None:
        """Give work to the idle workers. If none is then on the cores, begin the next turn."""
        unneeded = set()  # if one worker gets no request, neither would its equals
        for name in [name for name, held in self._pending.items() if not held]:
            if self._checker(name) not in unneeded or name not in self._started:
                self._refill(name)
                if not self._pending[name]:
                    unneeded.add(self._checker(name))
        if any(self._pending[name] for name in self._groups):
            return
        last = self._turns.current
        for group in self._turns.offers():
            for name, own in self._groups.items():
                if own == last != group:
                    self._workers.pause(name)
                elif own == group:
                    self._refill(name)
            if any(self._pending[name] for name in self._groups):
                return

    def _checker(self, name: str) -> tuple[str, str, int | None]:
        spec = self._specs[name]
        return spec.device, spec.memory, self._groups.get(name)

    def _deadline(self) -> float:
        end = self._options.deadline(self._samples, self._shapes)
        return max(end, self._earliest_end) + self._lost_seconds

    def _sampler(self, indices: Sequence[int]) -> Sampler:
        target = self.plan.targets[indices[0]]
        workers = self.plan.workers(target)
        part = sum(self.plan.targets[index].weight for index in indices)
        part /= sum(t.weight for t in self.plan.targets_of(workers[0]).values())
        part *= 1 if workers[0].is_accelerator else self._turns.share(target.group)
        share = max(self.seconds, 1e-3) * len(workers) * part
        if self.plan.target_error is not None:
            share *= _FIRST_TRIAL_PART
        samples = _SAMPLES_PER_WORKER * min(len(workers), _MOST_COUNTED_WORKERS) * part
        return Sampler(self.plan, indices, share=share, samples=max(int(samples), _FEWEST_SAMPLES))

    def _start(self, name: str) -> None:
        self._started.add(name)
        reference = self._specs[name].device not in self._without_reference
        seconds = max(self.seconds, 0.1) / (len(self.plan.groups) or 1)
        self._send(name, StartRequest(_WARM_UP_PART * seconds, reference))

    def _send(self, name: str, request: Request) -> None:
        self._pending[name].append((request, self._options.clock()))
        self._workers.submit(name, request)

    def _refill(self, name: str) -> None:
        turns = self._turns
        if name in self._groups and (self._groups[name] != turns.current or turns.is_due()):
            return
        if name not in self._started:
            self._start(name)
            return
        while len(self._pending[name]) < _DEPTH and (requests := self._next_requests(name)):
            for request in requests:
                self._send(name, request)

    def _next_requests(self, name: str) -> Sequence[Request]:
        unchecked = self._unchecked[self._checker(name)]
        while unchecked:
            if (variant := self._variants[unchecked.popleft()]).fault is None:
                return [variant.first_check()]
        deadline = self._deadline()
        left = deadline - self._options.clock()
        samplers = dict.fromkeys(self._samplers[index] for index in self._targets_of[name])
        for sampler in sorted((each for each in samplers if each.is_ready), key=_priority):
            if self.plan.target_error is not None and left > 0:
                self._try_fit(sampler, self.plan.target_error)
            if requests := sampler.next_requests(deadline, left):
                return requests
        return []

    def _try_fit(self, sampler: Sampler, wanted: float) -> None:
        """Once a sampler has spent its share, end it if its error is met, or double the share."""
        if sampler.finished or sampler.spent < sampler.share or self._options.trial_fit is None:
            return
        running = (each for each in sampler.variants.values() if not each.fault)
        errors = (self._options.trial_fit(each.target, each.timings()) for each in running)
        sampler.finished = all(error is not None and error <= wanted for error in errors)
        sampler.share = 2 * sampler.spent

    def _take(self, name: str, reply: Reply) -> None:
        request, sent = self._pending[name].popleft()
        if isinstance(reply, Death):
            self._replace(name, request, reply, self._options.clock() - sent)
        elif isinstance(request, StartRequest):
            assert isinstance(reply, WorkerFacts)
            self._earliest_end = self._earliest_end or self._options.clock() + self.seconds / 2
            self._found.facts.setdefault(self._specs[name].device, reply)
            self._threads[name] = reply.threads
        elif isinstance(request, CheckRequest):
            variant = self._variants[request.target]
            variant.fault = variant.fault or (reply if isinstance(reply, Fault) else None)
            variant.unchecked = max(variant.unchecked - 1, 0)
        else:
            assert isinstance(reply, TimingReply)
            self._take_timings(name, request, reply)

    def _take_timings(self, name: str, request: TimingRequest, reply: TimingReply) -> None:
        target = self.plan.targets[request.target]
        rounds = self._samplers[request.target].record(request, reply)
        if not rounds:
            return
        self._samples += len(rounds)
        self._shapes += rounds.count(0)
        timings, origin = reply.timings, self._options.origin
        warm = [timing.warm for timing in timings]
        singles = [timing.single or timing.seconds for timing in timings]
        batch = SampleBatch(
            key=target.key,
            worker=name,
            dims=target.kernel.dims,
            dispatch_s=reply.dispatch_seconds,
            shapes=[timing.shape for timing in timings],
            raw_s=[timing.seconds for timing in timings],
            preempted_s=[timing.preempted for timing in timings],
            reference_s=[timing.reference for timing in timings],
            round=rounds,
            at_s=[round(max(timing.ended - origin, 0), 6) for timing in timings],
            memory_s=reply.memory_seconds,
            warm_s=warm if any(warm) else [],
            single_s=singles if any(timing.single for timing in timings) else [],
            gpu_timer=[timing.gpu_timer for timing in timings if timing.gpu_timer],
        )
        self._options.sink(batch)

    def _replace(self, name: str, request: Request, death: Death, waited: float) -> None:
        """Blame what the worker was running, and give its other requests to its successor."""
        device = self._specs[name].device
        again = [each for each, _ in self._pending[name]]
        self._pending[name].clear()
        if death.fault.code == "hung":
            self._lost_seconds += waited / len(self.plan.group(self._turns.current))
        if isinstance(request, StartRequest) and not request.reference:
            fault = Fault(death.fault.code, f"its worker cannot start: {death.fault.reason}")
            for index in self._targets_of[name]:
                self._variants[index].fault = self._variants[index].fault or fault
            return
        if isinstance(request, StartRequest) or death.position == IN_REFERENCE:
            self._without_reference.add(device)
        else:
            self._blame(request, death)
        self._start(name)
        for each in [request, *again]:
            if not isinstance(each, StartRequest) and not self._variants[each.target].fault:
                self._send(name, each)
            elif isinstance(each, TimingRequest):  # the other variants' rounds must end without it
                self._samplers[each.target].record(each, TimingReply([], [], 0.0))

    def _blame(self, request: CheckRequest | TimingRequest, death: Death) -> None:
        variant = self._variants[request.target]
        if variant.fault is not None:
            return
        shape = request.shapes[min(death.position, len(request.shapes) - 1)]
        reason = f"at {variant.target.describe(shape)} {death.fault.reason}"
        variant.fault = Fault(death.fault.code, reason)
        if variant.unchecked and not variant.target.is_built_in:  # it was the first call
            self.died_at_once.append(variant.target)

    def _conclude(self, variant: SampledVariant) -> None:
        target, found = variant.target, self._found
        threads = (self._threads.get(each.name) for each in self.plan.workers(target))
        found.conditions[target.key] = self.plan.conditions(target, next(filter(None, threads), 0))
        if variant.fault is not None:
            found.faults[target.key] = variant.fault
        if variant.raised:
            found.raised[target.key] = list(variant.raised.values())
