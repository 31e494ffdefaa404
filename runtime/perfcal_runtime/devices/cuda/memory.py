"""A GPU's memory: allocating in it, and copying to and from it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.lib.array_utils import byte_bounds

from perfcal_runtime.devices.base import Array, WorkerSpec
from perfcal_runtime.devices.cuda.cupy_adapter import Cuda, Event, Runs, Stream
from perfcal_runtime.devices.routines import DType

# Copies between pageable host arrays and a GPU, through two reusable pinned buffers.
#
# Pinning a user's array in place can take longer than all the arithmetic on it. Instead the array
# travels in pieces: while the GPU copies one buffer, the host fills or empties the other.


BUFFER_BYTES = 4 << 20
_BYTE = np.dtype(np.uint8)


class Staging:
    """One thread's buffers. The array on the GPU is contiguous; the host's has any strides."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        try:
            self._buffers = [cuda.empty_pinned((BUFFER_BYTES,), _BYTE) for _ in range(2)]
        except (MemoryError, RuntimeError):
            # No more memory can be locked. CUDA copies from pageable buffers too, more slowly.
            self._buffers = [np.empty(BUFFER_BYTES, _BYTE) for _ in range(2)]

    def upload(self, target: Array, source: Array, stream: Stream) -> None:
        """Queue the copy. The caller waits for the stream before the buffers are used again."""
        sent: list[Event] = []
        for on_host, buffer, on_gpu in self._pieces(source, target):
            if len(sent) == len(self._buffers):
                sent.pop(0).synchronize()
            buffer[...] = on_host
            sent.append(self._queue(on_gpu, buffer, stream))

    def download(self, target: Array, source: Array, stream: Stream) -> None:
        arriving: list[tuple[Event, Array, Array]] = []

        def deliver_oldest() -> None:
            event, buffer, on_host = arriving.pop(0)
            event.synchronize()
            on_host[...] = buffer

        for on_host, buffer, on_gpu in self._pieces(target, source):
            if len(arriving) == len(self._buffers):
                deliver_oldest()
            arriving.append((self._queue(buffer, on_gpu, stream), buffer, on_host))
        while arriving:
            deliver_oldest()

    def _pieces(self, on_host: Array, on_gpu: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Each piece on the host, in the buffer whose turn it is, and on the GPU."""
        if not on_gpu.flags.c_contiguous:
            on_host, on_gpu = on_host.T, on_gpu.T
        for turn, (near, far) in enumerate(_split(on_host, on_gpu)):
            buffer = self._buffers[turn % len(self._buffers)]
            yield near, np.ndarray(near.shape, near.dtype, buffer), far

    def _queue(self, target: Array, source: Array, stream: Stream) -> Event:
        if not self._cuda.copy(target, source, Runs(source.nbytes, 1, 0, 0), stream):
            raise RuntimeError(f"CUDA refused a copy of {source.nbytes} contiguous bytes")
        return self._cuda.record(stream)


def _split(on_host: Array, on_gpu: Array) -> Iterator[tuple[Array, Array]]:
    """Cut both along their leading axes into pieces that fit a buffer."""
    if on_host.nbytes <= BUFFER_BYTES:
        yield on_host, on_gpu
    elif rows := BUFFER_BYTES // (on_host.nbytes // len(on_host)):
        for first in range(0, len(on_host), rows):
            yield on_host[first : first + rows], on_gpu[first : first + rows]
    else:
        for row in range(len(on_host)):
            yield from _split(on_host[row], on_gpu[row])


#: The rest is for library handles, workspaces and the temporaries of users' kernels.
_OPERAND_SHARE = 0.9
_LARGEST_PITCH = 2**31 - 1


class _CopyingThread(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}  # by GPU
        self.staging: Staging | None = None


class CudaMemory:
    """The `DeviceMemory` of one GPU."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._cuda = Cuda()
        self._gpu = spec.gpu or 0
        # CuPy's pool reuses a freed block on the stream that allocated it, without waiting. This
        # stream runs nothing, so no operand gets a block that a kernel's temporary still uses.
        self._allocating = self._cuda.new_stream(self._gpu)
        self._thread = _CopyingThread()
        self._peers = {self._gpu}
        with self._cuda.using(self._gpu, self._allocating):
            self._capacity = int(self._cuda.available_bytes() * _OPERAND_SHARE)
            self._unit = self._cuda.allocation_unit()

    def capacity(self) -> int:
        return self._capacity

    def cache_bytes(self) -> int:
        return self._cuda.gpus()[self._gpu].cache_bytes

    def allocation_unit(self) -> int:
        return self._unit

    def allocate(self, shape: tuple[int, ...], dtype: DType, order: str) -> Array:
        with self._cuda.using(self._gpu, self._allocating):
            return self._cuda.empty(shape, dtype, order)

    def copy(self, target: Array, source: Array) -> None:
        if target.shape != source.shape or target.dtype != source.dtype:
            raise ValueError(
                f"cannot copy {source.dtype} {source.shape} to {target.dtype} {target.shape}"
            )
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise ValueError("cannot copy to a read-only array")
        if not target.size:
            return
        self._reach(target, source)
        if isinstance(source, np.ndarray):
            self._upload(target, source)
        elif isinstance(target, np.ndarray):
            self._download(target, source)
        elif not self._copy_runs(target, source):
            self._rearrange(target, source)

    @contextmanager
    def pinned(self, array: Array) -> Iterator[None]:
        low, high = byte_bounds(array)
        with self._cuda.using(self._gpu, self._allocating):
            if not self._cuda.pin(low, high - low):
                raise MemoryError(f"CUDA cannot page-lock {high - low:,} bytes")
        try:
            yield
        finally:
            with self._cuda.using(self._gpu, self._allocating):
                self._cuda.unpin(low)

    def close(self) -> None:
        with self._cuda.using(self._gpu, self._allocating):
            self._cuda.release_cache()

    @contextmanager
    def _own_stream(self, gpu: int) -> Iterator[Stream]:
        """Work on the calling thread's stream for a GPU, and wait for it."""
        streams = self._thread.streams
        if gpu not in streams:
            streams[gpu] = self._cuda.new_stream(gpu)
        with self._cuda.using(gpu, streams[gpu]):
            try:
                yield streams[gpu]
            finally:
                self._cuda.wait(streams[gpu])

    def _reach(self, *arrays: Array) -> None:
        for gpu in map(self._cuda.gpu_of, arrays):
            if gpu is not None and gpu not in self._peers:
                self._cuda.reach_peer(self._gpu, gpu)
                self._cuda.reach_peer(gpu, self._gpu)
                self._peers.add(gpu)

    def _copy_runs(self, target: Array, source: Array) -> bool:
        runs = _common_runs(target, source)
        if runs is None:
            return False
        with self._own_stream(self._gpu) as stream:
            return self._cuda.copy(target, source, runs, stream)

    def _upload(self, target: Array, source: Array) -> None:
        if self._is_pinned(source) and self._copy_runs(target, source):
            return
        whole = self._contiguous(target, _order(target))
        with self._own_stream(self._gpu) as stream:
            self._staging().upload(whole, source, stream)
        self._assign(target, whole)

    def _download(self, target: Array, source: Array) -> None:
        if self._is_pinned(target) and self._copy_runs(target, source):
            return
        whole = self._contiguous(source, _order(source))
        self._assign(whole, source)
        with self._own_stream(self._gpu) as stream:
            self._staging().download(target, whole, stream)

    def _rearrange(self, target: Array, source: Array) -> None:
        """Copy between arrays on GPUs whose layouts differ."""
        order = _order(target)
        outgoing, incoming = self._contiguous(source, order), self._contiguous(target, order)
        self._assign(outgoing, source)
        if not self._copy_runs(incoming, outgoing):
            raise RuntimeError(f"CUDA refused a copy of {source.nbytes} contiguous bytes")
        self._assign(target, incoming)

    def _is_pinned(self, array: Array) -> bool:
        with self._cuda.using(self._gpu, self._allocating):
            return self._cuda.is_pinned(array)

    def _staging(self) -> Staging:
        if self._thread.staging is None:
            self._thread.staging = Staging(self._cuda)
        return self._thread.staging

    def _contiguous(self, array: Array, order: str) -> Array:
        """The array itself if it is contiguous in that order, or else a buffer on its GPU."""
        if array.flags.c_contiguous if order == "C" else array.flags.f_contiguous:
            return array
        with self._own_stream(self._gpu_of(array)):
            return self._cuda.empty(array.shape, array.dtype, order)

    def _assign(self, target: Array, source: Array) -> None:
        """Copy within one GPU."""
        if target is not source:
            with self._own_stream(self._gpu_of(target)):
                target[...] = source

    def _gpu_of(self, array: Array) -> int:
        gpu = self._cuda.gpu_of(array)
        assert gpu is not None
        return gpu


def probe_capacity(spec: WorkerSpec) -> int:
    """The `capacity` of a GPU's memory, found without keeping a context there."""
    return int(Cuda().probe_available_bytes(spec.gpu or 0) * _OPERAND_SHARE)


def _order(array: Array) -> str:
    return "C" if array.flags.c_contiguous else "F"


def _common_runs(target: Array, source: Array) -> Runs | None:
    """The copy as equally spaced runs of bytes, if the two layouts allow that."""
    axes = sorted(
        (to, start, n)
        for to, start, n in zip(target.strides, source.strides, target.shape, strict=True)
        if n > 1
    )
    length = target.dtype.itemsize
    while axes and axes[0][:2] == (length, length):
        length *= axes.pop(0)[2]
    if not axes:
        return Runs(length, 1, length, length)
    target_pitch, source_pitch, count = axes[0]
    if len(axes) == 1 and all(length <= pitch <= _LARGEST_PITCH for pitch in axes[0][:2]):
        return Runs(length, count, target_pitch, source_pitch)
    return None
