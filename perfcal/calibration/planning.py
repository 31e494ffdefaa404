"""From a calibration's settings to its plan, in which libraries and thread counts take turns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

from perfcal.calibration.settings import Settings
from perfcal.measure.kernel_spec import Choice
from perfcal.measure.plan import (
    machines_for,
    make_targets,
    require_covered,
    taking_turns,
    with_threaded_classes,
)
from perfcal.measure.records import Plan
from perfcal_runtime.devices import Machine
from perfcal_runtime.devices.base import kind_name
from perfcal_runtime.devices.cpu.backend import CPU
from perfcal_runtime.devices.cpu.topology import read_topology
from perfcal_runtime.errors import InputError


def make_plan(
    settings: Settings, choices: Sequence[Choice], blas: Mapping[str, str] | None
) -> Plan:
    """What to measure on this machine. Refuses what it cannot do."""
    callers = round(max(choice.recorded.callers or 0 for choice in choices)) or None
    without_scipy = any(choice.recorded.is_alone for choice in choices)

    def machines(workers: Mapping[str, int] | None, threads: int) -> list[Machine]:
        found = machines_for(workers, blas, threads, callers)
        return _without_scipy(found) if without_scipy and workers is None else found

    if isinstance(settings.threads, tuple):
        plans = [
            plan_for(machine, settings, choices)
            for machine in _machines_for_each_count(settings.workers, settings.threads, machines)
        ]
    else:
        cores = read_topology().quota
        by_threads: dict[int, list[Choice]] = {}
        for choice in choices:  # an application's kernels have the threads that they ran with
            threads = settings.threads or min(choice.recorded.threads or 1, cores)
            by_threads.setdefault(threads, []).append(choice)
        plans = [
            plan_for(machine, settings, chosen)
            for threads, chosen in sorted(by_threads.items())
            for machine in machines(settings.workers, threads)
        ]
    plan = taking_turns(plans)
    if settings.workers is None:
        plan = dataclasses.replace(plan, libraries=len(blas or {}) + (not without_scipy))
    require_covered(choices, plan)
    return plan


def _without_scipy(machines: Sequence[Machine]) -> list[Machine]:
    """The workers for each library, with the second library's in place of the first one's."""
    first, second, *others = machines
    gpus = [worker for worker in first.workers if worker.is_accelerator]
    return [dataclasses.replace(first, workers=(*second.workers, *gpus)), *others]


def plan_for(machine: Machine, settings: Settings, choices: Sequence[Choice]) -> Plan:
    """The plan for workers that are all busy at once."""
    return Plan(
        machine=machine,
        targets=make_targets(choices, machine, settings.max_size, settings.cache, settings.range),
        seed=settings.seed or 0,
        target_error=settings.target_error,
    )


def require_known_dims(settings: Settings, choices: Sequence[Choice]) -> None:
    dims = dict.fromkeys(dim for choice in choices for dim in choice.kernel.dims)
    flags = {flag for choice in choices for flag in choice.kernel.flags}
    if unknown := [dim for dim in settings.range or () if dim not in {*dims, *flags}]:
        raise InputError(
            f"range: no chosen kernel has a dimension {unknown[0]!r}; they have {', '.join(dims)}"
        )


def _machines_for_each_count(
    asked: Mapping[str, int] | None,
    counts: Sequence[int],
    machines: Callable[[Mapping[str, int] | None, int], list[Machine]],
) -> Iterator[Machine]:
    """The classes `cpu`, `cpu-t2`, and so on. GPUs belong to the first count alone."""
    for threads in counts:
        workers = asked
        if workers is not None:
            most = max(read_topology().quota // threads, 1)
            workers = {
                name: min(n, most) if kind_name(name) == CPU.name else n
                for name, n in workers.items()
            }
        for machine in machines(workers, threads):
            kept = (w for w in machine.workers if threads == counts[0] or not w.is_accelerator)
            yield with_threaded_classes(dataclasses.replace(machine, workers=tuple(kept)))
