"""What is to be measured, what a worker is asked, and what comes back. Seconds throughout."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import gt
from typing import Literal, NamedTuple

import msgspec

from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet, Function, Shape
from perfcal_runtime.devices import Machine, WorkerSpec, fingerprint
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.models.schema import ColdShares, Conditions, Key
from perfcal_runtime.records import Count, NonNegative

#: What a timer gives for a call that it could not tell from an empty one. No call is that quick.
LEAST_SECONDS = 1e-9

Clock = Callable[[], float]
Cache = Literal["cold", "warm"]
#: How a GPU's call was timed: behind the blocking kernel, or by plain events.
GpuTimer = Literal["blocked", "plain"]


class Axis(NamedTuple):
    """The sizes that one dimension takes: all from `low` to `high`, or only `values`."""

    low: int
    high: int
    values: tuple[int, ...] = ()

    def nearest(self, size: float) -> int:
        if self.values:
            return min(self.values, key=lambda value: abs(math.log((value + 1) / (size + 1))))
        return min(max(round(size), self.low), self.high)


class RecordedUse(NamedTuple):
    """How an application called one variant of a kernel. None stands for what is not known."""

    seconds: Mapping[Shape, float] | None = None  # the mean of each shape
    threads: int | None = None  # of its library
    callers: float | None = None  # the calls that were made side by side
    device: str | None = None  # the class that has its library
    is_alone: bool = False  # whether no class with SciPy's BLAS is to be timed beside that one
    arithmetic_seconds: float | None = None  # of the reference loop, during the recording
    leading_dimension: int | None = None
    increment: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Target:
    """One implementation of one variant of a kernel, on one device class."""

    key: Key
    kernel: Codelet
    function: Function
    axes: tuple[Axis, ...]  # one for each dimension
    group: int = 0  # of the plan's workers, the one that times it
    cache: Cache = "cold"
    weight: float = 1.0  # its share of the time, relative to the other targets of its class
    #: An application's shapes, each with its share of that application's time in this target.
    focus: tuple[tuple[Shape, float], ...] = ()
    recorded: RecordedUse = RecordedUse()  # noqa: RUF009 (it is immutable)
    leading_dimension: int | None = None  # 0 packs the matrices; None leaves it to the cache mode
    increment: int = 1
    #: Unless this is None, each sample is timed cold and then warm. Empty until they are solved.
    cold_shares: ColdShares | None = None
    choices: tuple[str, ...] = ()  # the dimensions and flags whose listed values are compared
    far_bytes: float = 0  # that the operands of a few shapes beyond the axes may take

    @cached_property
    def flags(self) -> dict[str, str]:
        return {flag: value for flag, value in self.key.variant if flag != IMPLEMENTATION_FLAG}

    @property
    def size_axes(self) -> list[Axis]:
        pairs = zip(self.kernel.dims, self.axes, strict=True)
        return [axis for dim, axis in pairs if dim not in self.choices]

    @property
    def largest(self) -> int:
        return max((axis.high for axis in self.size_axes or self.axes), default=1)

    @property
    def is_built_in(self) -> bool:
        return kernels.find(self.key.kernel) is self.kernel

    def named(self, shape: Shape) -> dict[str, int]:
        return dict(zip(self.kernel.dims, shape, strict=True))

    def accepts(self, shape: Shape) -> bool:
        valid = self.kernel.valid
        return valid is None or bool(valid(**self.named(shape), **self.flags))

    def is_far_out(self, shape: Shape) -> bool:
        """Whether it is one of the few shapes beyond the axes."""
        return bool(self.far_bytes) and any(map(gt, shape, (axis.high for axis in self.axes)))

    def describe(self, shape: Shape) -> str:
        return " ".join(f"{dim}={size}" for dim, size in self.named(shape).items())

    def work(self, shape: Shape) -> float:
        """A number that grows with the time of a call: its flops, or else its volume."""
        if self.kernel.flops is not None:
            return max(float(self.kernel.flops(**self.named(shape), **self.flags)), 1.0)
        # A dimension with listed values is a setting, such as a block size, and no amount of work.
        sizes = [size for size, axis in zip(shape, self.axes, strict=True) if not axis.values]
        return float(max(math.prod(sizes or shape), 1))


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that decides a measurement."""

    machine: Machine
    targets: tuple[Target, ...]
    seed: int = 0
    target_error: float | None = None
    avoid: frozenset[tuple[Key, Shape]] = frozenset()
    cluster: Fingerprint | None = None  # where the workers are a cluster's, and not this machine's
    #: The names of the workers that are busy at once, where several such groups need the same
    #: cores and so take turns on them. Empty where all workers form one group.
    groups: tuple[frozenset[str], ...] = ()
    libraries: int = 1  # how many a runtime would deal the cores to, of those that take turns here

    @property
    def fingerprint(self) -> Fingerprint:
        return self.cluster or fingerprint(self.machine)

    def group(self, number: int) -> list[WorkerSpec]:
        workers = self.machine.workers
        return [w for w in workers if not self.groups or w.name in self.groups[number]]

    def workers(self, target: Target) -> list[WorkerSpec]:
        """Those that time the target."""
        return [worker for worker in self.group(target.group) if worker.device == target.key.device]

    def targets_of(self, worker: WorkerSpec) -> dict[int, Target]:
        """Those that the worker times, by their position."""
        return {
            index: target
            for index, target in enumerate(self.targets)
            if target.key.device == worker.device
            and (not self.groups or worker.name in self.groups[target.group])
        }

    def conditions(self, target: Target, observed_threads: int | None = None) -> Conditions:
        workers = self.workers(target)
        devices = {each.key.device for each in self.targets if each.group == target.group}
        busy = [each for each in self.group(target.group) if each.device in devices]
        return Conditions(
            cache=target.cache,
            threads=observed_threads or workers[0].threads,
            busy_workers=sum(each.kind == workers[0].kind for each in busy),
            cpus=tuple(sorted({cpu for worker in workers for cpu in worker.cpus})),
            cold_shares=target.cold_shares,
            leading_dimension=target.leading_dimension,
            increment=target.increment if target.increment > 1 else None,
        )


class StartRequest(NamedTuple):
    """A worker's first request: warm up, and answer with `WorkerFacts`."""

    warm_up: float  # the most seconds to spend on it
    reference: bool  # whether to run a gemm, which a broken library may not survive


class CheckRequest(NamedTuple):
    """Check a kernel's results at ever larger shapes, and answer with a `Fault` or None."""

    target: int  # its position in the plan
    shapes: list[Shape]
    allowance: float  # seconds that computing one expected result may take
    runs_last: bool = True  # whether to run the last shape even where it cannot be compared


class TimingRequest(NamedTuple):
    """Take one sample of each shape, and answer with a `TimingReply`."""

    target: int
    shapes: list[Shape]
    expected: list[float]  # the seconds of one call of each, roughly
    span: float  # the seconds that a sample should cover, with several calls if need be
    deadline: float = math.inf  # by `time.perf_counter`, after which no further shape is begun


Request = StartRequest | CheckRequest | TimingRequest


class WorkerFacts(NamedTuple):
    """What a worker finds out about itself. The overheads are those of a 1x1 gemm."""

    threads: int  # that its BLAS really uses
    dispatch_seconds: float  # Python's part of a call
    launch_seconds: float  # from the call until the host sees it end
    memory_bytes: int | None  # of an accelerator
    is_cold: bool = True  # whether it can keep cold operands out of the caches


class Fault(NamedTuple):
    """Why a target gets no model. The codes are those of `FailedKernel`."""

    code: str
    reason: str


class Timing(NamedTuple):
    """One sample, as a worker gives it."""

    shape: Shape
    seconds: float  # of one call
    preempted: float  # the part of that in which the core ran something else
    reference: float  # the seconds of the reference at about that moment
    ended: float  # by `time.perf_counter`
    cost: float  # all that the sample took, with the preparation of its operands
    gpu_timer: GpuTimer | None = None
    warm: float = 0.0  # the seconds of the same call made again, where that was timed
    single: float = 0.0  # of the first call, where `seconds` is the median of several

    @property
    def own_seconds(self) -> float:
        return self.seconds - self.preempted


class TimingReply(NamedTuple):
    timings: list[Timing]
    raised: list[tuple[Shape, str]]  # the shapes at which the kernel raised, with the error
    dispatch_seconds: float
    memory_seconds: float = 0.0  # of the memory loop, where the reference is the arithmetic loop


class Death(NamedTuple):
    """Stands for the reply of a worker whose process ended or hung. A new one has its place."""

    fault: Fault
    position: int  # among the request's shapes, or `IN_REFERENCE`


#: The position of a worker that is running the reference, or is still starting.
IN_REFERENCE = -1

Reply = WorkerFacts | Fault | TimingReply | Death | None


class SampleBatch(msgspec.Struct, frozen=True, kw_only=True):
    """Samples of one target by one worker, in columns. It is plain data, to be stored and sent."""

    key: Key
    worker: str
    dims: tuple[str, ...]
    dispatch_s: NonNegative
    shapes: list[tuple[Count, ...]]
    raw_s: list[float]
    preempted_s: list[NonNegative]
    reference_s: list[float]
    round: list[Count]  # the rounds that each shape's size had before
    at_s: list[NonNegative]
    gpu_timer: list[GpuTimer] = []  # empty on a CPU
    memory_s: NonNegative = 0.0  # of the memory loop; 0 where `reference_s` is of a gemm
    warm_s: list[NonNegative] = []  # see `Timing.warm`; empty where no call was made again
    single_s: list[float] = []  # see `Timing.single`; empty where each sample is one call

    def __post_init__(self) -> None:
        columns = self.shapes, self.raw_s, self.preempted_s, self.reference_s, self.round, self.at_s
        if len({len(column) for column in columns}) != 1 or not self.shapes:
            raise ValueError("the columns of a batch need one length, above 0")
        if not {len(self.gpu_timer), len(self.warm_s), len(self.single_s)} <= {0, len(self.shapes)}:
            raise ValueError("either each sample or none needs each of the optional columns")
        if set(map(len, self.shapes)) != {len(self.dims)}:
            raise ValueError("each shape needs a size for each dimension")

    def __len__(self) -> int:
        return len(self.shapes)
