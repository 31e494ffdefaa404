"""A GPU's memory: allocating in it, copying to and from it, and pinning host arrays for it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.lib.array_utils import byte_bounds

from perfcal_runtime.devices.base import Array, WorkerSpec
from perfcal_runtime.devices.cuda.cupy_adapter import Cuda, Runs, Stream
from perfcal_runtime.devices.routines import DType

#: The rest is for library handles, workspaces and the pool's rounding.
_OPERAND_SHARE = 0.9
#: Pinning takes time for every page spanned, so a view that skips most of them is left alone.
_SPARSEST_PINNED = 16
_LARGEST_PITCH = 2**31 - 1

# CUDA pins a range once for the whole process, whichever GPU or runtime asks.
_pin_lock = threading.Lock()
_pin_users: Counter[tuple[int, int]] = Counter()


class _Streams(threading.local):
    def __init__(self) -> None:
        self.by_gpu: dict[int, Stream] = {}


class CudaMemory:
    """The `DeviceMemory` of one GPU."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._cuda = Cuda()
        self._gpu = spec.gpu or 0
        # CuPy's pool reuses a freed block on the stream that allocated it, without waiting. This
        # stream runs nothing, so no operand gets a block that a kernel's temporary still uses.
        self._allocating = self._cuda.new_stream(self._gpu)
        self._streams = _Streams()
        self._peers = {self._gpu}
        with self._cuda.using(self._gpu, self._allocating):
            self._capacity = int(self._cuda.available_bytes() * _OPERAND_SHARE)

    def capacity(self) -> int:
        return self._capacity

    def cache_bytes(self) -> int:
        return self._cuda.gpus()[self._gpu].cache_bytes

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
        if self._copy_runs(target, source):
            return
        # Rearrange on the host where there is a choice, as that takes none of the GPU's memory.
        on_gpu = source if isinstance(target, np.ndarray) else target
        order = "C" if on_gpu.flags.c_contiguous else "F"
        outgoing, incoming = self._staged(source, order), self._staged(target, order)
        self._assign(outgoing, source)
        if not self._copy_runs(incoming, outgoing):
            raise RuntimeError(f"CUDA refused a copy of {source.nbytes} contiguous bytes")
        self._assign(target, incoming)

    @contextmanager
    def pinned(self, array: Array) -> Iterator[None]:
        span = self._pin(array)
        try:
            yield
        finally:
            if span is not None:
                self._unpin(span)

    def close(self) -> None:
        with self._cuda.using(self._gpu, self._allocating):
            self._cuda.release_cache()

    @contextmanager
    def _own_stream(self, gpu: int) -> Iterator[Stream]:
        """Work on the calling thread's stream for a GPU, and wait for it."""
        streams = self._streams.by_gpu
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

    def _staged(self, array: Array, order: str) -> Array:
        """A contiguous buffer in the array's memory. A contiguous GPU array serves as its own."""
        gpu = self._cuda.gpu_of(array)
        if gpu is None:
            return np.empty(array.shape, array.dtype, "C" if order == "C" else "F")
        if array.flags.c_contiguous if order == "C" else array.flags.f_contiguous:
            return array
        with self._own_stream(gpu):
            return self._cuda.empty(array.shape, array.dtype, order)

    def _assign(self, target: Array, source: Array) -> None:
        """Copy within one memory."""
        gpu = self._cuda.gpu_of(target)
        if gpu is None:
            target[...] = source
        elif target is not source:
            with self._own_stream(gpu):
                target[...] = source

    def _pin(self, array: Array) -> tuple[int, int] | None:
        low, high = byte_bounds(array)
        if not array.size or high - low > _SPARSEST_PINNED * array.nbytes:
            return None
        with _pin_lock, self._cuda.using(self._gpu, self._allocating):
            span = next((each for each in _pin_users if each[0] <= low and high <= each[1]), None)
            if span is None and self._cuda.pin(low, high - low):
                span = low, high
            if span is not None:
                _pin_users[span] += 1
            return span

    def _unpin(self, span: tuple[int, int]) -> None:
        with _pin_lock, self._cuda.using(self._gpu, self._allocating):
            _pin_users[span] -= 1
            if not _pin_users[span]:
                del _pin_users[span]
                self._cuda.unpin(span[0])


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
