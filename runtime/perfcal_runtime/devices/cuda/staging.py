"""Copies between pageable host arrays and a GPU, through two reusable pinned buffers.

Pinning a user's array in place can take longer than all the arithmetic on it. Instead the array
travels in pieces: while the GPU copies one buffer, the host fills or empties the other.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from perfcal_runtime.devices.base import Array
from perfcal_runtime.devices.cuda.cupy_adapter import Cuda, Event, Runs, Stream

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
