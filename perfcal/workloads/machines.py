"""A machine that a few options describe: its workers, its GPUs' link, and the cost of a task."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perfcal.borrowing import borrow_gpu
from perfcal_runtime import InputError, Model, devices, load_model
from perfcal_runtime.core.handles import Route
from perfcal_runtime.core.platform import UNMEASURED_ROUTE, Platform
from perfcal_runtime.perfmodel.discovery import find_model
from perfcal_runtime.simulation.simulator import modelled_platform

#: The number of each class, or several numbers to compare.
WorkerCounts = Mapping[str, int | Sequence[int]]

MAX_MACHINES = 64
_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(\S*)\s*", re.IGNORECASE)
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "μs": 1e-6, "ns": 1e-9}
_RATES = {
    f"{prefix}{binary}B/s": base**power
    for power, prefixes in enumerate([[""], "kK", "M", "G", "T"])
    for prefix in prefixes
    for binary, base in (("", 1000.0), ("i", 1024.0))
}
_LONGEST_COST, _SLOWEST_LINK = 1e3, 1.0  # seconds; bytes a second


@dataclass(frozen=True)
class MachineOptions:
    """`--link` and `--task-overhead`, where they are given."""

    link: Route | None = None
    task_overhead: float | None = None

    @classmethod
    def parse(cls, link: str | None, task_overhead: str | float | None) -> MachineOptions:
        overhead = None if task_overhead is None else _duration("--task-overhead", task_overhead)
        return cls(None if link is None else _link(link), overhead)

    def platform(
        self, model: Model, workers: Mapping[str, int] | None, streams: int = 1
    ) -> Platform:
        return modelled_platform(
            model, workers, link=self.link, task_overhead=self.task_overhead, streams=streams
        )


def _amount(text: str, units: Mapping[str, float]) -> float:
    """NaN unless the text is a number and one of the units. Zero needs no unit."""
    found = _QUANTITY.fullmatch(text)
    if not found:
        return math.nan
    return float(found[1]) * units.get(found[2], math.nan if float(found[1]) or found[2] else 0.0)


def _duration(option: str, given: str | float) -> float:
    seconds = float(given) if isinstance(given, int | float) else _amount(str(given), _SECONDS)
    if not 0 <= seconds <= _LONGEST_COST:
        raise InputError(
            f"{option} needs a time from 0 to {_LONGEST_COST:g}s with its unit (ns, us, ms or s), "
            f"such as 2us, not {given!r}"
        )
    return seconds


def _link(text: str) -> Route:
    rate, has_latency, latency = str(text).partition(",")
    bandwidth = _amount(rate, _RATES)
    if not _SLOWEST_LINK <= bandwidth < math.inf:
        raise InputError(
            "--link needs a rate in bytes (MB/s, GB/s, GiB/s or TB/s) and maybe a latency, "
            f"such as 12GB/s,10us, not {text!r}"
        )
    seconds = _duration("--link's latency", latency) if has_latency else UNMEASURED_ROUTE.latency
    return Route(seconds, 1 / bandwidth)


def is_table(workers: WorkerCounts | None) -> bool:
    """Whether some class has a list of numbers, so that the answer is a list too."""
    return any(isinstance(each, list | tuple | range) for each in (workers or {}).values())


def machines_in(workers: WorkerCounts | None) -> list[dict[str, int] | None]:
    """Every combination of the classes' numbers. None stands for the usual workers."""
    if workers is None:
        return [None]
    lists: list[Sequence[Any]] = [
        each if isinstance(each, list | tuple | range) else [each] for each in workers.values()
    ]
    if not 0 < math.prod(map(len, lists)) <= MAX_MACHINES:
        raise InputError(f"--workers may list from 1 to {MAX_MACHINES} machines")
    return [dict(zip(workers, counts, strict=True)) for counts in itertools.product(*lists)]


def one_machine(workers: WorkerCounts | None, what: str) -> dict[str, int] | None:
    first, *others = machines_in(workers)
    if others:
        raise InputError(f"{what} is for one machine: give --workers one number for each class")
    return first


def local_model() -> Model | None:
    return find_model(devices.fingerprint(devices.plan_workers()))


def model_for(
    model: Model | str | os.PathLike[str] | None,
    blas: Mapping[str, str] | None,
    with_: str | os.PathLike[str] | None,
) -> tuple[Model, str | None]:
    """The model named, or else this machine's, and the note on the GPU that it borrows."""
    if model is None:
        model = local_model()
    if model is None:
        raise InputError(
            "there is no calibration of this machine to simulate with: "
            "name one with --model, or make one with perfcal calibrate"
        )
    loaded = load_model(model)
    for name in blas or ():
        if not any(device.name == f"cpu-{name}" for device in loaded.file.devices):
            raise InputError(f"the model has no cpu-{name}: calibrate with --blas {name}=PATH")
    return (loaded, None) if with_ is None else borrow_gpu(loaded, with_)
