"""What a kind of device offers to calibration and to the runtime.

A `WorkerSpec` says where a worker sits. `open_backend(spec)`, entered on the worker's own thread,
gives its `Backend`, which built-in kernels reach through `current_backend()`. A worker with a
memory of its own also has a `DeviceMemory`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from perfcal_runtime.models.schema import HOST

#: A NumPy array on the host or a CuPy array on a GPU.
Array = Any


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """One worker: a core (or `threads` cores) that calls one BLAS, or a GPU."""

    name: str  # cpu0, cpu-ref0, cuda1
    device: str  # its class: cpu, cpu-ref, cuda, cuda-t4
    kind: Literal["cpu", "cuda"]
    memory: str = HOST
    cpus: tuple[int, ...] = ()  # where its thread is pinned; empty leaves it free
    numa_node: int = 0
    hardware: str = ""
    blas: str | None = None  # the library's path; None is SciPy's
    threads: int = 1
    gpu: int | None = None  # CUDA's device number


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The workers chosen on this machine."""

    workers: tuple[WorkerSpec, ...]
    no_gpu_reason: str | None = None  # one line, where CUDA was tried and is of no use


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


class DeviceMemory(Protocol):
    """The memory of one accelerator. Any thread may call these."""

    def capacity(self) -> int:
        """Bytes that operands may take."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], order: str) -> Array:
        """An uninitialised contiguous array in order `C` or `F`. Dropping it frees it."""

    def copy(self, target: Array, source: Array) -> None:
        """Copy between this GPU and the host, itself or another GPU, and wait without the GIL.

        The arrays have one shape and dtype and may be strided. Each calling thread has a stream
        of its own, so copies overlap with kernels and with each other.
        """

    def pinned(self, array: Array) -> AbstractContextManager[None]:
        """Page-lock a host array's memory in place where that is possible."""

    def close(self) -> None:
        """Give back to the driver what has been freed."""
