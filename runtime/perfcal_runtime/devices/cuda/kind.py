"""The `DeviceKind` of NVIDIA GPUs: finding them, and naming their device classes."""

from __future__ import annotations

import os
import re
import warnings

from perfcal_runtime.devices.base import AbsentGpuError, DeviceKind, NoGpuError, WorkerSpec
from perfcal_runtime.devices.cpu.topology import numa_node_of
from perfcal_runtime.devices.cuda.backend import open_cuda
from perfcal_runtime.devices.cuda.cupy_adapter import Cuda, GpuProperties
from perfcal_runtime.devices.cuda.memory import CudaMemory, probe_capacity

_BRANDS = ("nvidia", "tesla", "geforce", "quadro")
#: The libraries' code and handles need about this much, or an eighth of a very small memory.
_LEAST_FREE_BYTES = 256 << 20


def gpu_workers() -> list[WorkerSpec]:
    """A worker for each usable GPU, or NoGpuError. GPUs of one model are one class."""
    cuda = Cuda()
    gpus = cuda.gpus()
    if not gpus:
        raise AbsentGpuError("the NVIDIA driver shows no GPU (check CUDA_VISIBLE_DEVICES)")
    # The memory bus tells a compute GPU from a graphics GPU that has more multiprocessors.
    # Unusable GPUs count here, so that a class keeps its name while one of them is busy.
    fastest = max(gpus, key=lambda gpu: (gpu.bus_width, gpu.multiprocessors, gpu.name))
    return [
        WorkerSpec(
            name=f"cuda{gpu.number}",
            device="cuda" if gpu.name == fastest.name else f"cuda-{_suffix(gpu.name)}",
            kind="cuda",
            memory=f"cuda{gpu.number}",
            hardware=gpu.name,
            gpu=gpu.number,
            numa_node=numa_node_of(gpu.pci_address),
        )
        for gpu in _usable(cuda, gpus)
    ]


def _usable(cuda: Cuda, gpus: list[GpuProperties]) -> list[GpuProperties]:
    """Leave out, with a warning, each GPU that is busy or full. NoGpuError if all of them are."""
    faults = {
        gpu: f"GPU {gpu.number} ({gpu.name}) {fault}"
        for gpu in gpus
        if (fault := _fault(cuda, gpu.number))
    }
    if len(faults) == len(gpus):
        raise NoGpuError("; ".join(faults.values()))
    for fault in faults.values():
        warnings.warn(f"{fault}; it is left out", RuntimeWarning, stacklevel=2)
    return [gpu for gpu in gpus if gpu not in faults]


def _fault(cuda: Cuda, gpu: int) -> str | None:
    try:
        free, total = cuda.free_and_total_bytes(gpu)
    except RuntimeError as error:
        return f"cannot be used: {' '.join(str(error).split())}"
    if free < min(_LEAST_FREE_BYTES, total // 8):
        return f"is full: {free >> 20:,} MiB of {total >> 20:,} are free"
    return None


def describe_libraries(spec: WorkerSpec) -> str:
    """Versions, and the settings that change which arithmetic cuBLAS uses."""
    settings = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith(("NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULAT", "CUBLAS_WORKSPACE_CONFIG"))
    ]
    return ", ".join([Cuda().versions(), *settings])


def shared_libraries() -> dict[str, str]:
    cuda = Cuda()
    return {"CUDA driver": cuda.driver_version(), "cuSOLVER": cuda.solver_version()}


def _suffix(name: str) -> str:
    words = re.findall("[a-z0-9]+", name.lower())
    return "-".join([word for word in words if word not in _BRANDS] or words)


CUDA = DeviceKind(
    name="cuda",
    open_backend=open_cuda,
    describe_libraries=describe_libraries,
    shared_libraries=shared_libraries,
    survives_fork=False,
    families=("gemm", "trsm", "trmm", "syrk", "herk", "potrf", "getrf", "gemqrt", "tpmqrt"),
    discover=gpu_workers,
    open_memory=CudaMemory,
    probe_capacity=probe_capacity,
    is_held_exclusively=lambda: Cuda().holds_exclusive_gpu(),
    visibility_variable="CUDA_VISIBLE_DEVICES",
    seconds_per_flop=1e-12,
    seconds_per_byte=1e-11,
    copy_bandwidth=5e10,
    dispatch_seconds=2e-5,
    queue_seconds=1e-3,  # a further task would only stand before urgent ones
    sparse_tile=512,
    max_size=8192,
    max_operand_bytes=2**29,
    reference_size=2304,  # an sgemm of 24 Gflop, over 350 us at an H100's peak
    warm_up_seconds=0.25,
)
