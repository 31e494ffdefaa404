"""What a kind of device offers to calibration and to the runtime.

A `DeviceKind` describes one kind, and `kinds.KINDS` lists them all. A `WorkerSpec` says where one
worker runs. `open_backend(spec)`, entered on the worker's own thread, gives its `Backend`, which
built-in kernels reach through `current_backend()`. A worker with a memory of its own also has a
`DeviceMemory`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from perfcal_runtime.devices.routines import DType, Routine

#: The memory that CPU workers use. A GPU's memory is `cuda0`, `cuda1`, ...
HOST = "host"
#: The memories of a cluster's nodes are `node0`, `node1`, ... and `host` is then the client's.
NODE = "node"

#: A NumPy array on the host or a CuPy array on a GPU.
Array = Any


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """One worker: a core (or `threads` cores) that calls one BLAS, or a GPU."""

    name: str  # cpu0, cpu-ref0, cuda1
    device: str  # its class: cpu, cpu-ref, cuda, cuda-t4
    kind: str  # the name of its `DeviceKind`
    memory: str = HOST
    cpus: tuple[int, ...] = ()  # where its thread is pinned; empty leaves it free
    numa_node: int = 0
    hardware: str = ""
    blas: str | None = None  # the library's path; None is SciPy's
    threads: int = 1
    gpu: int | None = None  # the driver's device number

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The workers chosen on this machine."""

    workers: tuple[WorkerSpec, ...]
    no_gpu_reason: str | None = None  # one line, where accelerators were looked for in vain
    has_unusable_gpu: bool = False  # whether that reason is a fault, and not an absence


class CallTime(NamedTuple):
    """Seconds of one call: the kernel as C code would see it, and Python's cost around it."""

    kernel: float
    dispatch: float


class Backend(Protocol):
    """A worker's view of its device, for use on that worker's thread only."""

    def time_call(self, call: Callable[[], object]) -> CallTime:
        """Make the call, wait for the device, and raise what the work raised."""

    def launch(self, call: Callable[[], object]) -> Callable[[], float]:
        """Make the call without waiting for the device.

        The returned function, which any thread may call, blocks without the GIL until the work
        has ended. It returns the seconds that the work took, or raises what went wrong there.
        """


@runtime_checkable
class BlockingBackend(Backend, Protocol):
    """A backend whose `time_call` holds the device back until the whole call is queued.

    That keeps the host's latency out of the time, but fails for a call that waits for the device.
    `time_call` raises NoGpuError if the kernel that holds the device back cannot be compiled.
    """

    def timed_out(self) -> bool:
        """Whether the last `time_call` failed in that way, so that its time is not to be used."""

    def time_unblocked(self, call: Callable[[], object]) -> CallTime:
        """Time any call on the idle device. The result includes some of the host's latency."""


class DeviceMemory(Protocol):
    """The memory of one accelerator. Any thread may call these."""

    def capacity(self) -> int:
        """Bytes that operands may take."""

    def cache_bytes(self) -> int:
        """The size of the device's last-level cache, which is a GPU's L2."""

    def allocation_unit(self) -> int:
        """Each allocation takes a multiple of this many bytes."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], order: str) -> Array:
        """An uninitialised contiguous array in order `C` or `F`. Dropping it frees it."""

    def copy(self, target: Array, source: Array) -> None:
        """Copy between this GPU and the host, itself or another GPU, and wait without the GIL.

        The arrays have one shape and dtype and may be strided. Each calling thread has a stream
        of its own, so copies overlap with kernels and with each other.
        """

    def pinned(self, array: Array) -> AbstractContextManager[None]:
        """Page-lock a host array's memory in place, or raise MemoryError.

        That is slow, and `copy` does not need it. It serves to measure the bare link.
        """

    def close(self) -> None:
        """Give back to the driver what has been freed."""


class BlasBackend(Backend, Protocol):
    """What built-in kernels need of a worker's backend."""

    @property
    def routines(self) -> Mapping[str, Routine]:
        """The routines of `SIGNATURES` that the device has, in each precision."""

    @property
    def pivot_dtype(self) -> DType:
        """The integer type in which the library writes pivots."""

    def locate(self, array: Array, dtype: DType, written: bool = False) -> tuple[int, int]:
        """The address and leading dimension of a column-major matrix or contiguous vector.

        Raises TypeError for an array of another type or memory, ValueError for a read-only one
        that is to be written, and LayoutError for other strides.
        """

    def packed(self, array: Array) -> Array:
        """A column-major copy in the same memory."""

    def accumulate(self, operation: np.ufunc, target: Array, operand: Array) -> None:
        """target = operation(target, operand), element by element, timed like a routine."""


class NoGpuError(Exception):
    """A kind of accelerator is absent or unusable. The message says why, in one line."""


class AbsentGpuError(NoGpuError):
    """The hardware or its software is not installed, which is no fault."""


@dataclass(frozen=True, kw_only=True)
class DeviceKind:
    """All that differs between CPUs, CUDA GPUs and any further kind of device."""

    name: str  # also that of its first device class, and the prefix of the others
    open_backend: Callable[[WorkerSpec], AbstractContextManager[BlasBackend]]
    describe_libraries: Callable[[WorkerSpec], str]  # for the fingerprint
    #: Versions, by name, of further libraries that all its device classes use.
    shared_libraries: Callable[[], dict[str, str]] = dict
    #: Whether a forked process can use the device after its parent has.
    survives_fork: bool
    #: The families of built-in kernels that it runs. None is all of them.
    families: Collection[str] | None = None
    #: For an accelerator: a worker for each usable device, or NoGpuError.
    discover: Callable[[], list[WorkerSpec]] | None = None
    open_memory: Callable[[WorkerSpec], DeviceMemory] | None = None
    #: A memory's `capacity`, where opening the memory would keep other processes off the device.
    probe_capacity: Callable[[WorkerSpec], int] | None = None
    #: Whether this process holds a device that admits only one process at a time.
    is_held_exclusively: Callable[[], bool] = lambda: False
    visibility_variable: str = ""  # the environment variable that hides devices

    # Guesses that stand in for what has not been measured.
    seconds_per_flop: float
    seconds_per_byte: float
    copy_bandwidth: float
    dispatch_seconds: float

    #: Predicted seconds of queued work that hide the latency of a link to the worker.
    queue_seconds: float
    #: The widest panel of a sparse factor. Wider ones scatter less, and leave fewer tasks.
    sparse_tile: int

    # Defaults of a calibration.
    max_size: int  # the greatest dimension of a built-in kernel
    max_operand_bytes: int  # which decide the greatest dimension of a user's kernel
    reference_size: int  # of the gemm that tracks drift
    warm_up_seconds: float


def kind_name(device: str) -> str:
    """The kind that a device class such as `cuda-t4` belongs to."""
    return str(device).partition("-")[0]
