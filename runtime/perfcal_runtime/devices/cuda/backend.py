"""The backend of a GPU worker: one stream, with any number of calls in flight on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np

from perfcal_runtime.devices.base import Array, CallTime, WorkerSpec
from perfcal_runtime.devices.cuda import qr
from perfcal_runtime.devices.cuda.cupy_adapter import Cuda, Runs, Stream
from perfcal_runtime.devices.routines import (
    PRECISIONS,
    SIGNATURES,
    DType,
    Failure,
    Routine,
    Routines,
    leading_dimension,
    split_name,
)
from perfcal_runtime.errors import InputError

# Keeps the host's latency out of a GPU timing, by NVBench's method.
#
# A blocking kernel spins on a flag in pinned host memory while the start event, the call and the
# end event are queued behind it. Once the host sets the flag, the three run back to back.
#
# A call that waits for the GPU would never set the flag. It may synchronise, allocate, load a
# module or fill the launch queue. The blocking kernel therefore gives up after a timeout, which the
# GPU itself keeps. The events then time only the rest of the call, which is of no use.


#: Long enough to queue some hundreds of launches.
TIMEOUT_SECONDS = 0.01

_RELEASED, _TIMED_OUT = 0, 1  # places of the two flags
SOURCE = r"""
static __device__ unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

extern "C" __global__ void block_stream(volatile int *flags, unsigned long long timeout) {
    const unsigned long long began = nanoseconds();
    while (flags[0] == 0) {
        if (nanoseconds() - began > timeout) {
            flags[1] = 1;
            __threadfence_system();
            return;
        }
    }
}
"""


class BlockingKernel:
    """Blocks the calling thread's current stream. The stream must be idle before each `block`."""

    def __init__(self, cuda: Cuda) -> None:
        self._flags = cuda.empty_pinned((2,), np.dtype(np.int32))
        self._launch = partial(
            cuda.single_thread_kernel(SOURCE, "block_stream"),
            (np.uint64(cuda.address(self._flags)), np.uint64(TIMEOUT_SECONDS * 1e9)),
        )

    def block(self) -> None:
        self._flags[:] = 0
        self._launch()

    def release(self) -> None:
        self._flags[_RELEASED] = 1

    def timed_out(self) -> bool:
        """Whether the last block ended by its timeout. Ask once the stream is idle again."""
        return bool(self._flags[_TIMED_OUT])


_CUBLAS = {family: SIGNATURES[family] for family in ("gemm", "trsm", "trmm", "syrk", "herk")}
_CUBLAS["geam"] = "ttiixpixpipi"  # c = alpha op(a) + beta op(b), which BLAS lacks
_COMPOSED: dict[str, Routine] = {"gemqrt": qr.gemqrt, "tpmqrt": qr.tpmqrt}
_INFO = np.dtype(np.int32)
_BYTE = np.dtype(np.uint8)
_EVENT_RESOLUTION = 5e-7
#: cuSOLVER's workspace starts as this share of the free memory, and grows when a call needs more.
_WORKSPACE_SHARE = 1e-3
#: The factorisations of one launch that can keep their `info` on the GPU until its end event.
#: A built-in kernel makes one.
_INFO_SLOTS = 8


@dataclass(eq=False)
class _Launch:
    """One launch. CuPy's pool reuses a dropped buffer at once, so this holds them until it ends."""

    held: list[object] = field(default_factory=list)
    on_gpu: list[Failure] = field(default_factory=list)  # for each slot that holds an `info`
    statuses: list[tuple[Array, Failure]] = field(default_factory=list)  # `info`, on the host
    # On the host's clock:
    began_at: float = 0.0
    first_routine_at: float | None = None
    submission: float = 0.0  # the seconds that queuing it took


class CudaBackend:
    """The backend of one GPU, for a thread whose current device and stream are these."""

    pivot_dtype: DType = _INFO

    def __init__(self, cuda: Cuda, gpu: int, stream: Stream) -> None:
        self._cuda, self._gpu, self._stream = cuda, gpu, stream
        self._flags = cuda.flag_values()
        self._pending = _Launch()
        self._in_flight: set[_Launch] = set()
        # These are taken now, while there is room. All launches share them, in the stream's order.
        self._workspace = cuda.empty((int(cuda.available_bytes() * _WORKSPACE_SHARE) + 1,), _BYTE)
        self._info = cuda.empty((_INFO_SLOTS,), _INFO)
        self.routines = Routines(self._bind)

    def locate(self, array: Array, dtype: DType, written: bool = False) -> tuple[int, int]:
        gpu = self._cuda.gpu_of(array)
        if gpu is None or (gpu != self._gpu and array.size):
            where = type(array).__name__ if gpu is None else f"one on GPU {gpu}"
            raise TypeError(f"this worker needs CuPy arrays on GPU {self._gpu}, not {where}")
        if array.dtype != dtype:
            raise TypeError(f"an operand is {array.dtype} where {dtype} is needed")
        ld = leading_dimension(array.shape, array.strides, dtype.itemsize)
        return self._cuda.address(array), ld

    def packed(self, array: Array) -> Array:
        return array.copy(order="F")

    def accumulate(self, operation: np.ufunc, target: Array, operand: Array) -> None:
        self._mark()
        operation(target, operand, out=target)

    def time_call(self, call: Callable[[], object]) -> CallTime:
        self._cuda.wait(self._stream)
        blocker, pending = self._blocker, self._pending
        blocker.block()
        try:
            finish = self.launch(call)
        finally:
            blocker.release()
        seconds, submission = finish(), pending.submission
        if blocker.timed_out():
            submission = max(submission - TIMEOUT_SECONDS, 0.0)
        return CallTime(max(seconds, _EVENT_RESOLUTION), submission)

    def timed_out(self) -> bool:
        return self._blocker.timed_out()

    def time_unblocked(self, call: Callable[[], object]) -> CallTime:
        self._cuda.wait(self._stream)
        pending = self._pending
        pending.first_routine_at = None
        seconds = self.launch(call)()
        # The idle GPU waits while Python checks the arguments; C code would not see that.
        waiting = (pending.first_routine_at or pending.began_at) - pending.began_at
        return CallTime(max(seconds - waiting, _EVENT_RESOLUTION), pending.submission)

    @cached_property
    def _blocker(self) -> BlockingKernel:
        """Compiled on first use, since a calibration can do without it."""
        return BlockingKernel(self._cuda)

    def launch(self, call: Callable[[], object]) -> Callable[[], float]:
        pending = self._pending
        pending.held.append(call)
        start = self._cuda.record(self._stream)
        pending.began_at = perf_counter()
        try:
            call()
            pending.submission = perf_counter() - pending.began_at
            last = end = self._cuda.record(self._stream)
            if pending.on_gpu:  # after the end event, since the copy is no part of the kernel
                began = perf_counter()
                self._fetch_infos()
                last = self._cuda.record(self._stream)
                pending.submission += perf_counter() - began
        except BaseException:
            self._cuda.wait(self._stream)  # what it queued before failing still uses its operands
            raise
        finally:
            self._pending = _Launch()
        self._in_flight.add(pending)

        def finish() -> float:
            seconds = self._cuda.seconds(self._gpu, start, end, last)
            self._in_flight.discard(pending)
            pending.held.clear()
            for info, failure in pending.statuses:
                if info[0] > 0:
                    raise failure(int(info[0]))
                if info[0] < 0:
                    raise ValueError(f"cuSOLVER refused argument {-info[0]}")
            return seconds

        return finish

    def warm_up(self) -> None:
        """Make the handles and load cuBLAS's code, which would add a second to a first task."""
        self._cuda.make_handles()
        tiny = self._cuda.empty((2,), PRECISIONS["d"])
        self._cuda.clear(tiny, self._stream)
        a = self._cuda.address(tiny)
        gemm = self.routines["dgemm"]
        self.launch(lambda: gemm(b"N", b"T", 1, 1, 1, 1.0, a, 1, a, 1, 1.0, a + 8, 1))()

    def close(self) -> None:
        """Wait for launches that nobody waited for, and let go of all buffers."""
        self._cuda.wait(self._stream)
        for pending in [self._pending, *self._in_flight]:
            pending.held.clear()
        self._in_flight.clear()
        self._workspace = self._info = None

    def _bind(self, name: str) -> Routine:
        letter, family = split_name(name)
        if family in _CUBLAS:
            return self._bind_blas(name, _CUBLAS[family])
        if family in _COMPOSED:
            return partial(_COMPOSED[family], self.routines, letter)
        solvers: dict[str, Routine] = {"potrf": self._potrf, "getrf": self._getrf}
        if family in solvers:
            return partial(solvers[family], letter)
        raise InputError(f"{name} does not run on a GPU; run it on a CPU worker")

    def _bind_blas(self, name: str, signature: str) -> Routine:
        function = self._cuda.blas(name, signature, self._stream)
        dtype = PRECISIONS[split_name(name)[0]]
        flags = [(i, self._flags[each]) for i, each in enumerate(signature) if each in self._flags]
        # cuBLAS reads a host scalar before it returns, so one slot serves every call.
        slots = {
            i: np.zeros(1, dtype if each == "x" else np.finfo(dtype).dtype)
            for i, each in enumerate(signature)
            if each in "xr"
        }
        scalars = [(i, slot, slot.ctypes.data) for i, slot in slots.items()]

        def routine(*values: Any) -> None:
            arguments = list(values)
            for i, numbers in flags:
                arguments[i] = numbers[values[i]]
            for i, slot, address in scalars:
                try:
                    slot[0] = values[i]
                except TypeError as error:
                    raise ValueError(f"{name}: a scalar does not fit its type: {error}") from None
                arguments[i] = address
            self._mark()
            function(*arguments)

        return routine

    def _potrf(self, letter: str, uplo: bytes, n: int, a: int, lda: int, failure: Failure) -> None:
        problem = self._flags["u"][uplo], n, a, lda
        size = self._cuda.solver(f"{letter}potrf_bufferSize")(*problem)
        self._factor(f"{letter}potrf", problem, size, size, failure)

    def _getrf(
        self, letter: str, m: int, n: int, a: int, lda: int, ipiv: int, failure: Failure
    ) -> None:
        size = self._cuda.solver(f"{letter}getrf_bufferSize")(m, n, a, lda)
        self._factor(f"{letter}getrf", (m, n, a, lda), size, ipiv, failure)

    def _factor(
        self, name: str, problem: tuple[int, ...], size: int, after_work: int, failure: Failure
    ) -> None:
        """Queue a factorisation. Its `info` is read when the launch has ended."""
        cuda = self._cuda
        nbytes = size * PRECISIONS[split_name(name)[0]].itemsize
        if nbytes > self._workspace.nbytes:
            self._pending.held.append(self._workspace)  # earlier launches may still use it
            self._workspace = cuda.empty((nbytes,), _BYTE)
        if len(self._pending.on_gpu) == _INFO_SLOTS:
            self._fetch_infos()
        info = cuda.address(self._info) + len(self._pending.on_gpu) * _INFO.itemsize
        function = cuda.solver(name)
        self._mark()
        function(*problem, cuda.address(self._workspace), after_work, info)
        self._pending.on_gpu.append(failure)

    def _fetch_infos(self) -> None:
        """Queue a copy of the used `info` slots to the host, which frees them for later calls."""
        failures = self._pending.on_gpu
        on_host = self._cuda.empty_pinned((len(failures),), _INFO)
        self._pending.statuses += [(on_host[i:], each) for i, each in enumerate(failures)]
        self._cuda.copy(on_host, self._info, Runs(on_host.nbytes, 1, 0, 0), self._stream)
        failures.clear()

    def _mark(self) -> None:
        if self._pending.first_routine_at is None:
            self._pending.first_routine_at = perf_counter()


@contextmanager
def open_cuda(spec: WorkerSpec) -> Iterator[CudaBackend]:
    cuda, gpu = Cuda(), spec.gpu or 0
    stream = cuda.new_stream(gpu)
    with cuda.using(gpu, stream):
        backend = CudaBackend(cuda, gpu, stream)
        try:
            backend.warm_up()
            yield backend
        finally:
            backend.close()
            cuda.release_cache()
