"""The `DeviceKind` of NVIDIA GPUs: finding them, and naming their device classes."""

from __future__ import annotations

import os
import re

from perfcal_runtime.devices.base import DeviceKind, NoGpuError, WorkerSpec
from perfcal_runtime.devices.cuda.backend import open_cuda
from perfcal_runtime.devices.cuda.cupy_adapter import Cuda
from perfcal_runtime.devices.cuda.memory import CudaMemory

_BRANDS = ("nvidia", "tesla", "geforce", "quadro")


def gpu_workers() -> list[WorkerSpec]:
    """A worker for each visible GPU, or NoGpuError. GPUs of one model are one class."""
    gpus = Cuda().gpus()
    if not gpus:
        raise NoGpuError("the NVIDIA driver shows no GPU (check CUDA_VISIBLE_DEVICES)")
    # The memory bus tells a compute GPU from a graphics GPU that has more multiprocessors.
    fastest = max(gpus, key=lambda gpu: (gpu.bus_width, gpu.multiprocessors, gpu.name))
    return [
        WorkerSpec(
            name=f"cuda{gpu.number}",
            device="cuda" if gpu.name == fastest.name else f"cuda-{_suffix(gpu.name)}",
            kind="cuda",
            memory=f"cuda{gpu.number}",
            hardware=gpu.name,
            gpu=gpu.number,
        )
        for gpu in gpus
    ]


def describe_libraries(spec: WorkerSpec) -> str:
    """Versions, and the settings that change which arithmetic cuBLAS uses."""
    settings = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith(("NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULAT", "CUBLAS_WORKSPACE_CONFIG"))
    ]
    return ", ".join([Cuda().versions(spec.gpu or 0), *settings])


def _suffix(name: str) -> str:
    words = re.findall("[a-z0-9]+", name.lower())
    return "-".join([word for word in words if word not in _BRANDS] or words)


CUDA = DeviceKind(
    name="cuda",
    open_backend=open_cuda,
    describe_libraries=describe_libraries,
    survives_fork=False,
    families=("gemm", "trsm", "trmm", "syrk", "herk", "potrf", "getrf", "gemqrt", "tpmqrt"),
    discover=gpu_workers,
    open_memory=CudaMemory,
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
