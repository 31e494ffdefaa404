"""Simulating a program that was written for `Runtime`, on a machine built from its calibration."""

from __future__ import annotations

import gc
import itertools
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from perfcal_runtime import kernels
from perfcal_runtime.codelets import Codelet
from perfcal_runtime.core.handles import Route
from perfcal_runtime.core.interfaces import Policy
from perfcal_runtime.core.platform import Platform
from perfcal_runtime.devices.base import HOST, NODE, WorkerSpec, kind_name
from perfcal_runtime.devices.planning import MOST_CPU_WORKERS
from perfcal_runtime.errors import InputError
from perfcal_runtime.executors.simulated import (
    SimulatedExecutor,
    TimeSpent,
    as_modelled,
    with_noise,
)
from perfcal_runtime.executors.task_costs import Durations
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.schema import Device
from perfcal_runtime.perfmodel.history import History
from perfcal_runtime.policies import make_policy
from perfcal_runtime.runtime import Runtime, SessionRuntime, session_of
from perfcal_runtime.session import Session, Statistics
from perfcal_runtime.simulation.bounds import Bounds
from perfcal_runtime.simulation.guesses import ExtrapolatedCall, find_guesses
from perfcal_runtime.trace import Trace

MAX_WORKERS = 4096
#: Every pair of memories has a route, so their number is limited apart.
MAX_MEMORIES = 256
RUNS = 21
#: New objects between the collector's passes while a simulation runs. Python's default is 700.
_COLLECT_EVERY = 2_000_000


class UnmodelledError(InputError):
    """The model lacks a kernel, so no other tile size will fare better."""


def modelled_platform(
    model: Model,
    workers: Mapping[str, int] | None,
    *,
    link: Route | None = None,
    task_overhead: float | None = None,
    streams: int = 1,
) -> Platform:
    """The calibrated workers, or any other number of each class.

    A further GPU or node has the links of the first one of its class, unless `link` gives each
    GPU's. A GPU has `streams` workers. `task_overhead` is as in `Platform`.
    """
    records = {device.name: device for device in model.file.devices}
    counts = _counts(records, workers)
    taken = {memory for device in records.values() for memory in device.memories}
    specs, capacities, linked_like = [], {}, {}
    for name, count in counts.items():
        device = records[name]
        memories = _memories(device, count, taken)
        for index, memory in enumerate(memories):
            labels = [memory if device.is_accelerator else f"{name}{index}"]
            if device.is_accelerator and streams > 1:
                labels = [f"{memory}.{stream}" for stream in range(streams)]
            specs += [
                WorkerSpec(name=label, device=name, kind=device.kind, memory=memory)
                for label in labels
            ]
            if memory not in device.memories and device.memories:
                linked_like[memory] = device.memories[0]
            if memory != HOST and device.memory_bytes:
                capacities[memory] = device.memory_bytes
    if len({spec.memory for spec in specs}) > MAX_MEMORIES:
        raise InputError(f"a simulation has at most {MAX_MEMORIES} GPUs or nodes")
    modelled = {(entry.kernel, entry.device) for entry in model.file.entries}

    def can_run(spec: WorkerSpec, kernel: Codelet) -> bool:
        """A built-in kernel runs only where it was measured. Others fall back on their guess."""
        if (kernel.name, spec.device) in modelled or kernels.find(kernel.name) is not kernel:
            return True
        if not any((kernel.name, device) in modelled for device in counts):
            raise UnmodelledError(
                f"the model has no {kernel.name} on {' or '.join(counts)}, so it cannot be "
                f"simulated. Measure it with: perfcal calibrate --kernels {kernel.family} "
                f"--precisions {kernel.precision}"
            )
        return False

    made = Platform(specs, model, capacities=capacities, can_run=can_run, linked_like=linked_like)
    made.task_overhead = task_overhead
    if link is not None:
        made.link_gpus(link)
    return made


def _counts(records: Mapping[str, Device], workers: Mapping[str, int] | None) -> dict[str, int]:
    if workers is None:
        workers = usual_workers(records)
    for name, count in workers.items():
        if not isinstance(count, numbers.Integral) or count < 0:
            raise InputError(f"{name} needs a whole number of workers, not {count!r}")
        if count and name not in records:
            raise InputError(f"the model has no device {name!r}, only {', '.join(records)}")
    if not 0 < sum(workers.values()) <= MAX_WORKERS:
        raise InputError(f"a simulation needs from 1 to {MAX_WORKERS} workers")
    return {name: count for name, count in workers.items() if count}


def usual_workers(records: Mapping[str, Device]) -> dict[str, int]:
    """The workers of each class that a runtime would have on the calibrated machine."""
    return {name: _usual_count(records[name]) for name in _on_separate_cores(records)}


def _usual_count(device: Device) -> int:
    """A calibration uses every core, but a runtime in one process may not."""
    is_in_process = set(device.memories) <= {HOST} and device.kind == "cpu"
    return max(min(device.workers, MOST_CPU_WORKERS) if is_in_process else device.workers, 1)


def _on_separate_cores(classes: Collection[str]) -> list[str]:
    """Of classes such as `cpu`, `cpu-t2` and `cpu-t4`, which share their cores, only the first."""
    first: dict[str, str] = {}
    for name in sorted(classes, key=lambda name: (len(name), name)):
        first.setdefault(re.sub(r"-t\d+$", "", name) if kind_name(name) == "cpu" else name, name)
    return [name for name in classes if name in first.values()]


def _memories(device: Device, count: int, taken: set[str]) -> list[str]:
    """The memory of each worker. GPUs have one each, and nodes fill up one after another."""
    known = [memory for memory in device.memories if memory != HOST]
    if device.kind == "cpu" and not known:
        return [HOST] * count
    stem, sharing = device.kind, 1
    if device.kind == "cpu":
        stem, sharing = NODE, max(1, device.workers // len(known))
    unused = (name for number in itertools.count() if (name := f"{stem}{number}") not in taken)
    names = list(itertools.islice(itertools.chain(known, unused), -(-count // sharing)))
    taken.update(names)
    return [names[index // sharing] for index in range(count)]


Program = Callable[[Runtime], object]
LimitedBy = Literal["area", "critical path", "overhead"]


@dataclass(frozen=True, kw_only=True)
class Simulation(Statistics):
    """The statistics of a simulated run. With noise, they are those of the median run."""

    low: float | None  # with noise, 90% of the runs lie between these
    high: float | None
    lower_bound_seconds: float
    limited_by: LimitedBy
    critical_path_seconds: float
    area_seconds: float
    overhead_seconds: float  # the runtime's own cost of all tasks, which it pays one at a time
    guessed: list[str]  # sentences on what was not measured
    extrapolated: float  # the share of the tasks' and transfers' time that is among that
    extrapolated_calls: list[ExtrapolatedCall]


def simulate(
    program: Program,
    model: Model | str | os.PathLike[str],
    *,
    workers: Mapping[str, int] | None = None,
    policy: str | Policy | None = None,
    noise: bool = False,
    runs: int = RUNS,
    seed: int = 0,
    trace: str | os.PathLike[str] | None = None,
) -> Simulation:
    """Predict `program(runtime)` on the calibrated machine, or on other `workers` of its classes.

    The real policies and coherence logic run, but no codelet does, so the program must not depend
    on what its tasks compute. With `noise`, it is run `runs` times on scattered durations.
    With a `policy`, graphs go through the Python scheduler, as they would in a real run.
    """
    if not callable(program):
        raise InputError(f"the program must be a function of a runtime, not {program!r}")
    platform = modelled_platform(load_model(model), workers)
    return simulate_on(program, platform, policy, noise=noise, runs=runs, seed=seed, trace=trace)


def simulate_on(
    program: Program,
    platform: Platform,
    policy: str | Policy | None,
    *,
    noise: bool,
    runs: int,
    seed: int,
    trace: str | os.PathLike[str] | None,
) -> Simulation:
    """As `simulate`, on a platform that has been built."""
    for name, value, least in (("runs", runs, 1), ("seed", seed, 0)):
        if not isinstance(value, numbers.Integral) or value < least:
            raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")
    chosen = None if policy is None else make_policy(policy)
    recorder = None if trace is None else Trace(Path(trace))
    durations: Durations = as_modelled
    low = high = None
    if noise:
        seeds = [int(each) for each in np.random.SeedSequence(seed).generate_state(runs)]
        if runs > 1:
            times = [
                simulate_once(program, platform, chosen, with_noise(each)).seconds for each in seeds
            ]
            low, high = map(float, np.quantile(times, [0.05, 0.95]))
            seeds = [seeds[np.argsort(times)[runs // 2]]]
        durations = with_noise(seeds[0])
    bounds, spent = Bounds(platform), TimeSpent()
    run = simulate_once(program, platform, chosen, durations, spent, trace=recorder, bounds=bounds)
    limits: dict[LimitedBy, float] = {
        "area": bounds.area(),
        "critical path": bounds.critical_path,
        "overhead": min(spent.interpreter, run.seconds),
    }
    guesses = find_guesses(platform, spent)
    return Simulation(
        **vars(run),
        low=low,
        high=high,
        lower_bound_seconds=max(limits.values()),
        limited_by=max(limits, key=limits.__getitem__),
        critical_path_seconds=limits["critical path"],
        area_seconds=limits["area"],
        overhead_seconds=limits["overhead"],
        guessed=guesses.sentences,
        extrapolated=guesses.share,
        extrapolated_calls=guesses.calls,
    )


def simulate_once(
    program: Program,
    platform: Platform,
    policy: Policy | None,
    durations: Durations = as_modelled,
    spent: TimeSpent | None = None,
    *,
    trace: Trace | None = None,
    bounds: Bounds | None = None,
) -> Statistics:
    """One simulated run on a twin of the platform. It fills in `bounds` and `spent`."""
    with (
        rare_collections(),
        virtual_runtime(platform, policy, durations, trace=trace, spent=spent) as runtime,
    ):
        if bounds is not None:
            session_of(runtime).scheduler.observers.append(bounds)
        program(runtime)
        runtime.wait()
        return runtime.statistics()


@contextmanager
def rare_collections() -> Iterator[None]:
    """Make garbage collections rare. Tasks are freed by their reference counts anyway."""
    before = gc.get_threshold()
    if not 0 < before[0] < _COLLECT_EVERY:  # the program's own choice, or another simulation's
        yield
        return
    gc.set_threshold(_COLLECT_EVERY)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def virtual_runtime(
    platform: Platform,
    policy: Policy | None,
    durations: Durations = as_modelled,
    *,
    trace: Trace | None = None,
    spent: TimeSpent | None = None,
) -> Runtime:
    """As for `Runtime`, graphs go to the native executor where no policy is named."""
    parts = platform.twin(), SimulatedExecutor(durations, spent), History(), make_policy(policy)
    return SessionRuntime(Session(*parts, trace, native=policy is None))
