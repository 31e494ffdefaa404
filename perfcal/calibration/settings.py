"""The options of a measurement, their limits and defaults, and the plan that follows from them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real

import msgspec

from perfcal.measure.kernel_spec import LARGEST_SIZE, Choice, Ranges, listed_words, parse_range
from perfcal.measure.plan import (
    machines_for,
    make_targets,
    require_covered,
    taking_turns,
    with_threaded_classes,
)
from perfcal.measure.records import Cache, Plan
from perfcal_runtime.devices import Machine
from perfcal_runtime.devices.base import kind_name
from perfcal_runtime.devices.cpu.backend import CPU
from perfcal_runtime.devices.cpu.topology import read_topology
from perfcal_runtime.errors import InputError

# The options of a measurement: their limits, their defaults, and what `--resume` may change.

DEFAULT_BUDGET = 60.0
_LONGEST_LABEL = 200
_LONGEST_BUDGET = 7 * 24 * 3600


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The options of a calibration that are plain data. None leaves the choice open."""

    budget: float | None = None
    max_size: int | None = None
    cache: Cache | None = None
    threads: int | tuple[int, ...] | None = None
    seed: int | None = None
    target_error: float | None = None
    workers: Mapping[str, int] | None = None
    range: dict[str, str] | None = None
    label: str | None = None
    has_shapes: bool | None = None  # whether the kernels are those of a table of calls

    def otherwise(self, fallback: Settings) -> Settings:
        """These settings, with the open ones taken from `fallback`."""
        chosen = {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}
        return msgspec.structs.replace(fallback, **chosen)


def checked(
    *,
    budget: object = None,
    max_size: object = None,
    cache: object = None,
    threads: object = None,
    seed: object = None,
    target_error: object = None,
    workers: Mapping[str, int] | None = None,
    range: Ranges | None = None,
    label: object = None,
    has_shapes: bool | None = None,
) -> Settings:
    """Settings from a caller's or a journal's values. `plan_workers` checks the workers."""
    return Settings(
        budget=None if budget is None else budget_of(budget),
        max_size=None if max_size is None else _whole(max_size, "max-size", 1, LARGEST_SIZE),
        cache=None if cache is None else _cache(cache),
        threads=None if threads is None else _threads(threads),
        seed=None if seed is None else seed_of(seed),
        target_error=None if target_error is None else _target_error(target_error),
        workers=workers,
        range=None if range is None else _ranges(range),
        label=None if label is None else _label(label),
        has_shapes=has_shapes,
    )


def budget_of(value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) <= _LONGEST_BUDGET:
        raise InputError(f"budget must be seconds above 0 and up to a week, not {value!r}")
    return float(value)


def _target_error(value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"target-error must be between 0 and 1 (0.03 is 3%), not {value!r}")
    return float(value)


def _whole(value: object, option: str, least: int, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f"from {least}" + (f" to {most}" if most < math.inf else "")
        raise InputError(f"{option} must be a whole number {limits}, not {value!r}")
    return int(value)


def seed_of(value: object) -> int:
    return _whole(value, "seed", 0, 2**53)


def _cache(value: object) -> Cache:
    word = str(value).strip().lower()
    if word not in ("cold", "warm"):
        raise InputError(f"cache must be cold or warm, not {value!r}")
    return "cold" if word == "cold" else "warm"


def _threads(value: object) -> int | tuple[int, ...]:
    """One count, or several different ones in rising order."""
    given = value if isinstance(value, list | tuple | range) and value else [value]
    counts = sorted({_whole(count, "threads", 1) for count in given})
    return counts[0] if len(counts) == 1 else tuple(counts)


def _ranges(ranges: Ranges) -> dict[str, str] | None:
    if not isinstance(ranges, Mapping):
        raise InputError(
            f"range must be sizes by dimension, like {{'n': '64:4096'}}, not {ranges!r}"
        )
    texts = {}
    for name, given in ranges.items():
        if words := listed_words(given):
            texts[name] = ",".join(words)
        else:
            axis = parse_range(name, given)
            texts[name] = ",".join(map(str, axis.values)) or f"{axis.low}:{axis.high}"
    return texts or None


def _label(value: object) -> str:
    if not isinstance(value, str) or len(value) > _LONGEST_LABEL or not value.isprintable():
        raise InputError(f"label must be one line of up to {_LONGEST_LABEL} characters")
    return value


# From a calibration's settings to its plan, in which libraries and thread counts take turns.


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
