"""What is to be measured, and what comes back. Seconds throughout."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet, Function, Shape
from perfcal_runtime.devices.base import Machine, WorkerSpec
from perfcal_runtime.devices.fingerprints import Fingerprint, fingerprint
from perfcal_runtime.models.schema import Conditions, Key
from perfcal_runtime.records import Count, NonNegative

Clock = Callable[[], float]
Cache = Literal["cold", "warm"]


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    """One timing of one shape. It is plain data, so it can be stored and sent."""

    key: Key
    dims: dict[str, Count]
    raw_s: float
    stolen_s: NonNegative = 0.0  # the part of `raw_s` in which the core ran something else
    dispatch_s: NonNegative
    reference_s: float  # the reference kernel, timed beside it on the same worker
    round: Count  # how often this shape had been timed before
    at_s: NonNegative
    worker: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Target:
    """One implementation of one variant of a kernel, on one device class."""

    key: Key
    kernel: Codelet
    function: Function
    bounds: tuple[tuple[int, int], ...]  # the least and greatest value of each dimension

    @property
    def flags(self) -> dict[str, str]:
        return {flag: value for flag, value in self.key.variant if flag != IMPLEMENTATION_FLAG}

    @property
    def largest(self) -> int:
        return max((high for _, high in self.bounds), default=1)

    def named(self, shape: Shape) -> dict[str, int]:
        return dict(zip(self.kernel.dims, shape, strict=True))

    def work(self, shape: Shape) -> float:
        """A number that grows with the time of a call."""
        if self.kernel.flops is None:
            return float(max(math.prod(shape), 1))
        return max(self.kernel.flops(**self.named(shape), **self.flags), 1.0)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that decides a measurement."""

    machine: Machine
    targets: tuple[Target, ...]
    cache: Cache = "cold"
    seed: int = 0
    target_error: float | None = None
    tiles: bool = True  # whether to mix the shapes of tiled runs into the log-uniform ones
    avoid: frozenset[tuple[Key, Shape]] = frozenset()

    cluster: Fingerprint | None = None  # where the workers are a cluster's, and not this machine's

    @property
    def fingerprint(self) -> Fingerprint:
        return self.cluster or fingerprint(self.machine)

    def workers(self, device: str) -> list[WorkerSpec]:
        return [worker for worker in self.machine.workers if worker.device == device]

    def conditions(self, device: str, threads: Mapping[str, int]) -> Conditions:
        """`threads` is what `blas_threads` observed."""
        workers = self.workers(device)
        return Conditions(
            cache=self.cache,
            threads=threads.get(device, workers[0].threads),
            busy_workers=len(workers),
            cpus=tuple(sorted({cpu for worker in workers for cpu in worker.cpus})),
        )


class TimingJob(NamedTuple):
    """A request for one sample: `warm_ups` calls that do not count, then `calls` that do."""

    target: Target
    shape: Shape
    warm_ups: int
    calls: int
    cost: float  # expected, with the preparation of operands


class Timing(NamedTuple):
    """The answer to a job."""

    kernel: float
    dispatch: float
    reference: float
    cost: float
    stolen: float = 0.0
