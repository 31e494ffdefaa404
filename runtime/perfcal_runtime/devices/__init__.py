"""Workers and the libraries that they call. `contract` says what a kind of device offers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from perfcal_runtime.codelets import Codelet
from perfcal_runtime.devices.backend import as_current
from perfcal_runtime.devices.backend import current_backend as current_backend
from perfcal_runtime.devices.base import Array as Array
from perfcal_runtime.devices.base import Backend as Backend
from perfcal_runtime.devices.base import CallTime as CallTime
from perfcal_runtime.devices.base import DeviceMemory as DeviceMemory
from perfcal_runtime.devices.base import Machine as Machine
from perfcal_runtime.devices.base import WorkerSpec as WorkerSpec
from perfcal_runtime.devices.cpu.backend import open_cpu
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.cpu.threads import blas_threads as blas_threads
from perfcal_runtime.devices.cuda import memory
from perfcal_runtime.devices.cuda.backend import open_cuda
from perfcal_runtime.devices.fingerprints import fingerprint as fingerprint
from perfcal_runtime.devices.planning import plan_workers as plan_workers
from perfcal_runtime.devices.routines import BlasBackend

_BACKENDS: dict[str, Callable[[WorkerSpec], AbstractContextManager[BlasBackend]]] = {
    "cpu": open_cpu,
    "cuda": open_cuda,
}


def open_backend(spec: WorkerSpec) -> AbstractContextManager[Backend]:
    """Make the calling thread that worker: pin it and give it a backend, until the block ends."""
    return as_current(spec, _BACKENDS[spec.kind](spec))


def open_memory(spec: WorkerSpec) -> DeviceMemory:
    """The memory of a `cuda` worker's GPU."""
    return memory.CudaMemory(spec)


def can_run(spec: WorkerSpec, kernel: Codelet) -> bool:
    """Whether the kernel is implemented for this worker, and its library has what that needs."""
    if not any(each.kind == spec.kind for each in kernel.implementations):
        return False
    if spec.blas is None or kernel.routine is None:
        return True
    return load_library(spec.blas).address(kernel.routine) is not None
