"""The records of `model.json`. Seconds and bytes throughout; errors are fractions.

`migrations.py` has the history of the format.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, NamedTuple

import msgspec

from perfcal_runtime.devices.base import HOST
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.records import MAX_SIZE, Count, NonNegative, Positive, Real, Record

VERSION = 4
Range = dict[str, tuple[Count, Count]]
#: For some amounts of work, how far the time lies from the warm (0) to the cold one (1).
ColdShares = tuple[tuple[Positive, NonNegative], ...]

#: The dimension that counts the equal products of a batched gemm. It is 1 where it is left out.
BATCH = "batch"
#: The flag that names a number type other than the kernel's own precision, and its values.
TYPE_FLAG = "dtype"
NUMBER_TYPES = ("fp16", "bf16", "tf32", "fp8")


class Factor(Record, frozen=True, kw_only=True, omit_defaults=True):
    """`op(x) ** power`, where x is the smallest of `dims` (usually there is one).

    size: x.  pad: x rounded up to a multiple of `block`.  edge: x mod `block`.
    ragged: 1 unless `block` divides x.  excess: max(x - block, 0).  log: log2(1 + x).
    upto, above: 1 where the product of `dims` is at most, or more than, `block`, and else 0.
    The power may be negative, as in `m*n*k/ib`.
    """

    dims: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    power: Annotated[int, msgspec.Meta(ge=-8, le=8)] = 1
    op: Literal["size", "pad", "edge", "ragged", "excess", "log", "upto", "above"] = "size"
    block: Annotated[int, msgspec.Meta(ge=1, le=MAX_SIZE)] = 1


class Term(Record, frozen=True, kw_only=True):
    """Seconds: the coefficient times the factors. No factors make a constant."""

    coefficient: Real
    factors: tuple[Factor, ...] = ()


class Correction(Record, frozen=True, kw_only=True):
    """A smooth factor on the polynomial, which fades outside the measured range.

    point  = the value of each of `features`, evaluated like any other term
    r[i]   = the Euclidean distance from point to centres[i]
    fade   = the least of 1 and, over `range`, (1 + x) / (1 + low) and (1 + high) / (1 + x)
    factor = exp(fade * sum(weights[i] * (1 + r[i]) * exp(-r[i])))
    """

    features: Annotated[tuple[Term, ...], msgspec.Meta(min_length=1)]
    centres: Annotated[tuple[tuple[Real, ...], ...], msgspec.Meta(min_length=1)]
    weights: tuple[Real, ...]
    range: Range


class Feature(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A number that trees test: x, the coefficient times the factors.

    With a `wave`, x counts tiles that a GPU computes that many at a time. The number is then how
    full those waves are: x over x rounded up to a multiple of `wave`.
    """

    coefficient: Real = 1.0
    factors: tuple[Factor, ...]
    wave: Annotated[int, msgspec.Meta(ge=0, le=MAX_SIZE)] = 0


class Tree(Record, frozen=True, kw_only=True):
    """A decision tree with one test for each level: whether a feature is above a threshold.

    The answers are the binary digits of a leaf's index, the first being the highest.
    """

    features: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1, max_length=12)]
    thresholds: tuple[Real, ...]
    leaves: tuple[Annotated[int, msgspec.Meta(ge=-(10**9), le=10**9)], ...]


class Boosting(Record, frozen=True, kw_only=True):
    """A factor on the polynomial: exp(fade * unit * the sum of the leaves that a shape reaches).

    The trees are of one depth. `fade` is as for a `Correction`, over the entry's range.
    """

    features: Annotated[tuple[Feature, ...], msgspec.Meta(min_length=1)]
    trees: Annotated[tuple[Tree, ...], msgspec.Meta(min_length=1)]
    unit: Positive


class Band(Record, frozen=True, kw_only=True):
    """The interval of predictions from `start` seconds up to the start of the next band."""

    start: NonNegative
    interval: tuple[Positive, Positive]


class Exact(Record, frozen=True, kw_only=True):
    """A time recorded for one shape, which stands in for the formula there."""

    shape: tuple[Count, ...]
    seconds: Positive
    deviation: NonNegative = 0.0
    count: Count = 1
    interval: tuple[Positive, Positive] | None = None  # as an entry's; else from `deviation`


class Span(Record, frozen=True, kw_only=True):
    """The least and greatest value that a product of sizes, such as m*n or m/n, was measured at."""

    factors: Annotated[tuple[Factor, ...], msgspec.Meta(min_length=1)]
    low: Positive
    high: Positive


class MeasuredRegion(Record, frozen=True, kw_only=True):
    """Where in its range an entry was measured. `region.py` has the rule that reads it."""

    work: Span | None = None  # of the leading term
    pairs: tuple[Span, ...] = ()  # of the ratio and of the product of each two sizes


class Spread(Record, frozen=True, kw_only=True):
    """The median and 95th percentile of relative differences."""

    median: NonNegative
    p95: NonNegative


class MachineSpeed(Record, frozen=True, kw_only=True):
    """The times of two fixed reference loops, by which one moment is compared with another."""

    arithmetic_seconds: Positive  # when nothing disturbed the machine, as the model describes it
    memory_seconds: Positive
    mean_slowdown: Positive = 1.0  # of the arithmetic loop, with the disturbances


class Conditions(Record, frozen=True, kw_only=True):
    """How samples were taken. None means that their source does not say."""

    cache: Literal["cold", "warm"] | None = None
    threads: int | None = None
    busy_workers: int | None = None
    cpus: tuple[int, ...] | None = None
    # These follow an application's calls. `cache` is then the mode that the times are nearer to.
    cold_shares: ColdShares | None = None
    leading_dimension: Count | None = None  # 0 for packed matrices
    increment: Count | None = None


class Entry(Record, frozen=True, kw_only=True):
    """The model of one kernel, variant and device class.

    A shape listed in `exact` takes that time. One where any of `formula.extents(entry)` is zero
    takes `formula.call_seconds(entry)`. Any other takes the sum of `terms` times the factor of
    each of `corrections` and of `boosting`, and at least `floor`.
    """

    kernel: str
    variant: dict[str, str]
    device: str
    dims: tuple[str, ...]
    terms: tuple[Term, ...]
    floor: Positive  # no prediction is smaller
    range: Range  # the least and greatest measured value of each dimension
    interval: tuple[Positive, Positive]  # a prediction times these bounds 90% of fresh timings
    region: MeasuredRegion | None = None  # without one, the whole range counts as measured
    corrections: tuple[Correction, ...] = ()
    boosting: Boosting | None = None
    bands: tuple[Band, ...] = ()  # `interval` by the length of the call; the first starts at 0
    exact: tuple[Exact, ...] = ()
    error: Spread | None = None  # on shapes held out of the fit
    noise: Spread | None = None  # between odd and even rounds; kept where a file has it, and unused
    noise_floor: Spread | None = None  # the `error` that a perfect model would score
    mean_over_median: Positive | None = None  # a prediction times this is the mean of many calls
    speed: MachineSpeed | None = None
    #: The dimensions and flags whose values were timed in pairs, with those values.
    choices: dict[str, tuple[Count | str, ...]] = {}  # noqa: RUF012
    tie_margin: NonNegative | None = None  # the least lead that tells two of those apart
    samples: Count = 0
    shapes: Count = 0
    peak_flops: NonNegative | None = None  # the best rate among the sampled shapes, per second
    conditions: Conditions = Conditions()
    seed: int | None = None
    source: str = "measured"  # or `table`, or the format that it was imported from
    warnings: tuple[str, ...] = ()
    warning_codes: tuple[str, ...] = ()  # one for each warning
    built_in: bool = True  # False for a user's kernel, which may have the name of a built-in one


class Diagnostic(NamedTuple):
    """A warning about an entry: a code for programs, such as `noisy`, and a text for people."""

    code: str
    text: str


def diagnostics_of(entry: Entry) -> list[Diagnostic]:
    """The entry's warnings, each with its code."""
    return [Diagnostic(*each) for each in zip(entry.warning_codes, entry.warnings, strict=True)]


def with_warnings(entry: Entry, added: Iterable[Diagnostic]) -> Entry:
    """The entry with further warnings after its own."""
    every = [*diagnostics_of(entry), *added]
    return msgspec.structs.replace(
        entry,
        warnings=tuple(each.text for each in every),
        warning_codes=tuple(each.code for each in every),
    )


class NativeCosts(Record, frozen=True, kw_only=True):
    """What the native executor adds to the kernels' own time."""

    graph_seconds: NonNegative = 0.0  # the program's cost of starting a graph and seeing it end
    batch_seconds: NonNegative = 0.0  # of building each batch of tasks, and each kind of task
    build_seconds: NonNegative = 0.0  # and of each task
    task_seconds: NonNegative = 0.0  # the cost of each task to its worker
    copy_bandwidth: Positive | None = None  # of one worker copying to touched pages, while all do
    scan_bandwidth: Positive | None = None  # of one worker reading tiles


class Device(Record, frozen=True, kw_only=True):
    """A class of equal workers."""

    name: str
    kind: str  # the name of a `DeviceKind`
    workers: Count
    hardware: str = ""
    memories: tuple[str, ...] = (HOST,)  # one for each GPU, or the one that its cores share
    memory_bytes: Count | None = None  # of one GPU
    dispatch_seconds: NonNegative = 0.0  # Python's cost of making one call
    launch_seconds: NonNegative = 0.0  # from a launch until the host sees an empty kernel end
    task_seconds: NonNegative = 0.0  # the runtime's own cost for each task
    submit_seconds: NonNegative = 0.0  # the program's cost of making and submitting one
    mean_over_median: Positive = 1.0  # of timings: models give the median, and runs add up the mean
    copy_bandwidth: Positive | None = None  # of one worker copying tiles, while all do
    cold_task_seconds: NonNegative = 0.0  # `task_seconds`, after a kernel has flushed the caches
    step_seconds: NonNegative = 0.0  # the program's cost of a partition, a join or the like
    scan_bandwidth: Positive | None = None  # of one worker reading tiles
    touch_bandwidth: Positive | None = None  # of first writes to new pages, a part of a copy
    native: NativeCosts | None = None

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"


class Link(Record, frozen=True, kw_only=True):
    """A copy from one memory to another takes `latency + bytes / bandwidth`."""

    source: str
    target: str
    latency: NonNegative
    bandwidth: Positive
    pinned: bool = True  # whether the host side, if any, is page-locked
    points: tuple[tuple[Count, Real], ...] = ()  # the (bytes, seconds) that it was fitted to


class FailedKernel(Record, frozen=True, kw_only=True):
    """A kernel that the latest calibration of it could not model.

    An entry with the same key, if there is one, is from an earlier calibration.
    """

    kernel: str
    variant: dict[str, str]
    device: str
    code: str  # `wrong-result`, `raised`, `crashed`, `hung` or `unusable`
    reason: str


class ModelFile(Record, frozen=True, kw_only=True):
    """The whole of `model.json`."""

    version: int
    created: str  # ISO 8601, UTC
    fingerprint: Fingerprint
    devices: tuple[Device, ...]
    links: tuple[Link, ...]
    entries: tuple[Entry, ...]
    notes: tuple[str, ...] = ()
    failures: tuple[FailedKernel, ...] = ()
    label: str = ""  # the user's own, such as a commit


class Key(msgspec.Struct, frozen=True, array_like=True):
    """The kernel, device class and variant that identify a model entry and its samples."""

    kernel: str
    device: str
    variant: tuple[tuple[str, str], ...] = ()  # sorted by flag

    @classmethod
    def make(cls, kernel: str, device: str, variant: Mapping[str, str]) -> Key:
        return cls(kernel, device, tuple(sorted(variant.items())))

    @classmethod
    def of(cls, entry: Entry | FailedKernel) -> Key:
        return cls.make(entry.kernel, entry.device, entry.variant)

    def __str__(self) -> str:
        flags = " ".join(f"{flag}={value}" for flag, value in self.variant)
        return f"{self.kernel}{f' ({flags})' if flags else ''} on {self.device}"
