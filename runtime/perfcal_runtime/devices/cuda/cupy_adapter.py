"""Every call into CuPy, which is imported only when a GPU is looked for.

CuPy's array-level BLAS copies strided tiles, so kernels go through its thin cuBLAS and cuSOLVER
wrappers. Those are outside its compatibility promise, which is why they are all in this file.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import CDLL, c_char_p, c_int, c_size_t, c_uint, c_void_p, pointer
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perfcal_runtime.devices.base import AbsentGpuError, Array, NoGpuError
from perfcal_runtime.devices.routines import DType, split_name

# The GPUs' primary contexts, through the driver's own interface.
#
# CUDA's runtime opens a context on any GPU that a thread selects, and never closes it. A context
# takes hundreds of megabytes, and keeps other processes off a GPU that is in exclusive mode.


_COMPUTE_MODE = 20  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
_EXCLUSIVE_PROCESS = 3  # CU_COMPUTEMODE_EXCLUSIVE_PROCESS


class Contexts:
    """Asks about contexts, and leaves none open. A failed call raises RuntimeError."""

    def __init__(self, driver: CDLL) -> None:
        self._driver = driver

    def is_open(self, gpu: int) -> bool:
        """Whether this process has a context on the GPU."""
        flags, active = c_uint(), c_int()
        self._call("cuDevicePrimaryCtxGetState", self._device(gpu), pointer(flags), pointer(active))
        return bool(active.value)

    def is_exclusive(self, gpu: int) -> bool:
        """Whether only one process at a time may have a context on the GPU."""
        mode = c_int()
        self._call("cuDeviceGetAttribute", pointer(mode), c_int(_COMPUTE_MODE), self._device(gpu))
        return mode.value == _EXCLUSIVE_PROCESS

    def probe(self, gpu: int) -> tuple[int, int]:
        """Open a context for a moment. Returns the GPU's free and total bytes with it open."""
        device, context = self._device(gpu), c_void_p()
        free, total = c_size_t(), c_size_t()
        self._call("cuDevicePrimaryCtxRetain", pointer(context), device)
        try:
            self._call("cuCtxPushCurrent_v2", context)
            try:
                self._call("cuMemGetInfo_v2", pointer(free), pointer(total))
            finally:
                self._call("cuCtxPopCurrent_v2", pointer(context))
        finally:
            self._call("cuDevicePrimaryCtxRelease_v2", device)
        return free.value, total.value

    def _device(self, gpu: int) -> c_int:
        device = c_int()
        self._call("cuDeviceGet", pointer(device), c_int(gpu))
        return device

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            text = c_char_p()
            self._driver.cuGetErrorString(c_int(status), pointer(text))
            raise RuntimeError(text.value.decode() if text.value else f"CUDA error {status}")


Stream = Any
Event = Any

_INVALID_VALUE = 1
_NO_DEVICE = 100
_PINNED_HOST = 1  # a type of memory
_PORTABLE = 1  # pinned for every GPU
_OLDER_CUDA = "install a CUDA that supports this GPU, such as perfcal's extra cuda12 for an old one"
_MEMORY_OR_DRIVER = "free some of the GPU's memory, or update the driver"


@dataclass(frozen=True)
class GpuProperties:
    number: int
    name: str
    bus_width: int
    multiprocessors: int
    cache_bytes: int
    pci_address: str


class Runs(NamedTuple):
    """A copy of `number` runs of `length` bytes, which start a pitch apart on each side."""

    length: int
    number: int
    target_pitch: int
    source_pitch: int


class Cuda:
    """CuPy and the libraries behind it. Making one raises NoGpuError unless they all work."""

    def __init__(self) -> None:
        try:
            # Importing CuPy takes a second, so look for the driver first.
            self._contexts = Contexts(CDLL("libcuda.so.1"))
        except OSError:
            raise AbsentGpuError("no NVIDIA driver was found") from None
        try:
            import cupy
            import cupyx

            self._count = int(cupy.cuda.runtime.getDeviceCount())
            # Only this form of import finds CUDA libraries that pip installed.
            from cupy_backends.cuda.libs import cublas, cusolver, nvrtc

            # The runtime reports the CUDA that CuPy was built with, and NVRTC the installed one.
            self._toolkit = ".".join(map(str, nvrtc.getVersion()))
        except (ImportError, OSError, RuntimeError) as error:
            raise _no_gpu(error) from None
        self._cupy, self._cupyx, self._cublas, self._cusolver = cupy, cupyx, cublas, cusolver
        self._cuda, self._runtime = cupy.cuda, cupy.cuda.runtime

    def gpus(self) -> list[GpuProperties]:
        """Those that CUDA_VISIBLE_DEVICES leaves, by CUDA's numbers."""
        try:
            found = [self._runtime.getDeviceProperties(number) for number in range(self._count)]
        except RuntimeError as error:
            raise _no_gpu(error) from None
        return [
            GpuProperties(
                i,
                each["name"].decode(),
                each["memoryBusWidth"],
                each["multiProcessorCount"],
                each["l2CacheSize"],
                "{pciDomainID:04x}:{pciBusID:02x}:{pciDeviceID:02x}.0".format_map(each),
            )
            for i, each in enumerate(found)
        ]

    def free_and_total_bytes(self, gpu: int) -> tuple[int, int]:
        """Raises RuntimeError if no context can be opened there. It leaves no new one open."""
        if not self._contexts.is_open(gpu):
            return self._contexts.probe(gpu)
        with self._selected(gpu):
            free, total = self._runtime.memGetInfo()
            return int(free + self._cupy.get_default_memory_pool().free_bytes()), int(total)

    def probe_available_bytes(self, gpu: int) -> int:
        """`available_bytes` of any GPU. It leaves no new context open."""
        if self._contexts.is_open(gpu):
            with self._selected(gpu):
                return self.available_bytes()
        free, total = self._contexts.probe(gpu)
        # CuPy's pool tells its limit only for the current GPU, so read the pool's own setting.
        setting = os.environ.get("CUPY_GPU_MEMORY_LIMIT") or "0"
        limit = int(float(setting[:-1]) / 100 * total) if setting.endswith("%") else int(setting)
        return min(free, limit or free)

    def holds_exclusive_gpu(self) -> bool:
        """Whether this process has a context on a GPU in exclusive-process mode."""
        contexts = self._contexts
        return any(contexts.is_open(i) and contexts.is_exclusive(i) for i in range(self._count))

    def versions(self) -> str:
        """Of the installed CUDA and cuBLAS. It makes no handle, which would open a context."""
        # Each worker's handle is new, and so has the default mode.
        blas, mode = self._cublas.getVersion(0), self._cublas.CUBLAS_DEFAULT_MATH
        return f"CUDA {self._toolkit}, cuBLAS {blas}, math mode {mode}"

    def driver_version(self) -> str:
        """The newest CUDA that the driver supports."""
        return _dotted(self._runtime.driverGetVersion())

    def solver_version(self) -> str:
        major_minor_patch = (self._cusolver.getProperty(part) for part in range(3))
        return ".".join(map(str, major_minor_patch))

    def new_stream(self, gpu: int) -> Stream:
        with self._selected(gpu):
            return self._cuda.Stream(non_blocking=True)

    @contextmanager
    def using(self, gpu: int, stream: Stream) -> Iterator[None]:
        """Make the GPU and stream the calling thread's current ones."""
        with self._selected(gpu), stream:
            yield

    @contextmanager
    def _selected(self, gpu: int) -> Iterator[None]:
        """Like `with Device(gpu)`, but it goes back only to a GPU that has a context.

        A new thread starts on GPU 0, and selecting that again would open a context there.
        """
        previous = self._runtime.getDevice()
        self._runtime.setDevice(gpu)
        try:
            yield
        finally:
            if previous != gpu and self._contexts.is_open(previous):
                self._runtime.setDevice(previous)

    def record(self, stream: Stream) -> Event:
        """An event after what the stream now holds. Waiting for it sleeps instead of spinning."""
        return stream.record(self._cuda.Event(block=True))

    def wait(self, stream: Stream) -> None:
        self.record(stream).synchronize()

    def seconds(self, gpu: int, start: Event, end: Event, last: Event) -> float:
        """Wait, on any thread, for `last`, which is `end` or follows it. Gives `end - start`."""
        with self._selected(gpu):
            last.synchronize()
            return float(self._cuda.get_elapsed_time(start, end)) / 1e3

    def single_thread_kernel(self, source: str, name: str) -> Callable[[tuple[Any, ...]], None]:
        """Compile CUDA C, or raise NoGpuError. The result launches it on the current stream."""
        kernel = self._cupy.RawKernel(source, name)
        try:
            kernel.compile()
        except OSError as error:
            raise NoGpuError(f"cannot compile kernels: {_no_gpu(error)}") from None
        except (RuntimeError, self._cuda.compiler.CompileException) as error:
            raise NoGpuError(
                f"cannot compile kernels with CUDA {self._toolkit} ({_line(error)}); {_OLDER_CUDA}"
            ) from None
        return partial(kernel, (1,), (1,))

    def empty(self, shape: tuple[int, ...], dtype: DType, order: str = "F") -> Array:
        return self._cupy.empty(shape, dtype, order)

    def empty_pinned(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self._cupyx.empty_pinned(shape, dtype)

    def gpu_of(self, array: Array) -> int | None:
        """The GPU that holds a CuPy array; None for anything else."""
        return array.data.device_id if isinstance(array, self._cupy.ndarray) else None

    def address(self, array: Array) -> int:
        return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)

    def allocation_unit(self) -> int:
        """The bytes that the current allocator takes for an array of one byte."""
        return int(self.empty((1,), np.dtype(np.uint8)).data.mem.size)

    def clear(self, array: Array, stream: Stream) -> None:
        self._runtime.memsetAsync(array.data.ptr, 0, array.nbytes, stream.ptr)

    def copy(self, target: Array, source: Array, runs: Runs, stream: Stream) -> bool:
        """Queue a copy. False if CUDA refuses it, as for a partly pinned host range."""
        to, start, kind = self.address(target), self.address(source), self._runtime.memcpyDefault
        length, count, to_pitch, pitch = runs
        try:
            if count == 1:
                self._runtime.memcpyAsync(to, start, length, kind, stream.ptr)
            else:
                self._runtime.memcpy2DAsync(
                    to, to_pitch, start, pitch, length, count, kind, stream.ptr
                )
        except self._runtime.CUDARuntimeError as error:
            if error.status != _INVALID_VALUE:
                raise
            return False
        return True

    def reach_peer(self, gpu: int, peer: int) -> None:
        """Let copies go directly between two GPUs. Otherwise CUDA takes them through the host."""
        if self._runtime.deviceCanAccessPeer(gpu, peer):
            with self._selected(gpu), suppress(self._runtime.CUDARuntimeError):
                self._runtime.deviceEnablePeerAccess(peer)  # raises if it is enabled already

    def pin(self, address: int, size: int) -> bool:
        try:
            self._runtime.hostRegister(address, size, _PORTABLE)
        except self._runtime.CUDARuntimeError:
            return False  # read-only, pinned already, or beyond the limit on locked memory
        return True

    def is_pinned(self, array: Array) -> bool:
        """Whether a host array starts in page-locked memory."""
        return bool(self._runtime.pointerGetAttributes(self.address(array)).type == _PINNED_HOST)

    def unpin(self, address: int) -> None:
        self._runtime.hostUnregister(address)

    def available_bytes(self) -> int:
        """On the current GPU, counting what CuPy's pool has cached, and within its limit."""
        pool = self._cupy.get_default_memory_pool()
        free = int(self._runtime.memGetInfo()[0] + pool.free_bytes())
        limit = pool.get_limit()
        return min(free, int(limit - pool.used_bytes())) if limit else free

    def release_cache(self) -> None:
        self._cupy.get_default_memory_pool().free_all_blocks()

    def flag_values(self) -> dict[str, dict[bytes, int]]:
        """cuBLAS's number for each flag of a signature."""
        cublas = self._cublas
        return {
            "t": {b"N": cublas.CUBLAS_OP_N, b"T": cublas.CUBLAS_OP_T, b"C": cublas.CUBLAS_OP_C},
            "s": {b"L": cublas.CUBLAS_SIDE_LEFT, b"R": cublas.CUBLAS_SIDE_RIGHT},
            "u": {b"L": cublas.CUBLAS_FILL_MODE_LOWER, b"U": cublas.CUBLAS_FILL_MODE_UPPER},
            "d": {b"N": cublas.CUBLAS_DIAG_NON_UNIT, b"U": cublas.CUBLAS_DIAG_UNIT},
        }

    def make_handles(self) -> None:
        """Make this thread's cuBLAS and cuSOLVER handles, or raise NoGpuError."""
        try:
            self._cuda.device.get_cublas_handle()
            self._cuda.device.get_cusolver_handle()
        except RuntimeError as error:
            remedy = _OLDER_CUDA if "ARCH_MISMATCH" in str(error) else _MEMORY_OR_DRIVER
            raise NoGpuError(
                f"cannot start the libraries of CUDA {self._toolkit} ({_line(error)}); {remedy}"
            ) from None

    def blas(self, name: str, signature: str, stream: Stream) -> Callable[..., object]:
        """A cuBLAS function on this thread's handle. It takes scalars by their host address."""
        handle = self._cuda.device.get_cublas_handle()
        self._cublas.setPointerMode(handle, self._cublas.CUBLAS_POINTER_MODE_HOST)
        _, family = split_name(name)
        if family == "trmm":
            trmm = self._unwrapped(name, signature + "pi", handle, stream)
            return lambda *values: trmm(*values, *values[-2:])  # in place: the result is b
        if family == "herk":
            return self._unwrapped(name, signature, handle, stream)
        return partial(getattr(self._cublas, name), handle)

    def solver(self, name: str) -> Callable[..., Any]:
        """A cuSOLVER function on this thread's handle."""
        return partial(getattr(self._cusolver, name), self._cuda.device.get_cusolver_handle())

    def _unwrapped(
        self, name: str, signature: str, handle: int, stream: Stream
    ) -> Callable[..., None]:
        # Under this name the loader returns the cuBLAS that CuPy loaded, which made the handle.
        library = CDLL(f"libcublas.so.{self._cublas.getVersion(handle) // 10_000}")
        function = library[f"cublas{name.capitalize()}_v2"]
        function.argtypes = [
            c_void_p,
            *(c_void_p if each in "pxr" else c_int for each in signature),
        ]

        def call(*values: int) -> None:
            self._cublas.setStream(handle, stream.ptr)
            if status := function(handle, *values):
                raise self._cublas.CUBLASError(status)

        return call


def _dotted(version: int) -> str:
    major, minor = divmod(version // 10, 100)
    return f"{major}.{minor}"


def _no_gpu(error: Exception) -> NoGpuError:
    if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
        return AbsentGpuError("CuPy is not installed (install perfcal's extra cuda12 or cuda13)")
    if getattr(error, "status", None) == _NO_DEVICE:
        return AbsentGpuError("the NVIDIA driver shows no GPU (check CUDA_VISIBLE_DEVICES)")
    if isinstance(error, OSError) and error.filename:
        return NoGpuError(
            f"CuPy cannot write its kernel cache ({_line(error)}); "
            "set CUPY_CACHE_DIR to a writable folder"
        )
    return NoGpuError(f"CuPy cannot use CUDA ({_line(error)})")


def _line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
