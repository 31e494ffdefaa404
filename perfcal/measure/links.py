"""Latency and bandwidth between each ordered pair of memories.

The host has two links with each GPU in each direction. The pageable one is what the runtime does
with a NumPy array, staging included. The pinned one is the bare link, from page-locked memory.
"""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

import numpy as np
from scipy.optimize import nnls

from perfcal.measure.records import Clock
from perfcal_runtime.devices import open_memory
from perfcal_runtime.devices.base import HOST, Array, DeviceMemory, WorkerSpec
from perfcal_runtime.models.schema import Link

_SIZES = tuple(2**power for power in (8, 12, 16, 19, 21, 23, 25))  # bytes
#: Copies move through this much pageable memory, since a run seldom finds a tile in the cache.
_PAGEABLE_BYTES = 2**27
_ITEM = np.dtype(float)
_FEWEST_SIZES, _FEWEST_COPIES, _MOST_COPIES = 4, 3, 15

Points = tuple[tuple[int, float], ...]


def links_of(gpus: Sequence[WorkerSpec], seconds: float) -> list[Link]:
    """Open these workers' memories in this process, and measure their links."""
    with ExitStack() as stack:
        memories = {gpu.memory: stack.enter_context(closing(open_memory(gpu))) for gpu in gpus}
        return measure_links(memories, seconds=seconds, clock=time.perf_counter)


def measure_links(
    memories: Mapping[str, DeviceMemory], *, seconds: float, clock: Clock
) -> list[Link]:
    """Time the copies of each GPU's memory, for about `seconds` in all.

    Where the host's memory cannot be page-locked, there are no pinned links to it.
    """
    if not memories:
        return []
    each = seconds / (len(memories) * (len(memories) + 3))
    length = _SIZES[-1] // _ITEM.itemsize
    buffers = {name: gpu.allocate((length,), _ITEM, "C") for name, gpu in memories.items()}
    pageable = np.ones(_PAGEABLE_BYTES // _ITEM.itemsize)
    links = []

    def add(gpu: DeviceMemory, source: str, target: str, *, pinned: bool) -> None:
        points = _time_copies(gpu.copy, buffers[target], buffers[source], each, clock)
        links.append(fit_link(source, target, pinned, points))

    for (name, gpu), pinned in itertools.product(memories.items(), (True, False)):
        buffers[HOST] = pageable[:length] if pinned else pageable
        with ExitStack() as stack:
            if pinned:
                try:
                    stack.enter_context(gpu.pinned(buffers[HOST]))
                except MemoryError:
                    continue
            gpu.copy(buffers[name], pageable[:length])
            add(gpu, HOST, name, pinned=pinned)
            add(gpu, name, HOST, pinned=pinned)
    for source, target in itertools.permutations(memories, 2):
        add(memories[target], source, target, pinned=True)
    return links


def _time_copies(
    copy: Callable[[Array, Array], None], target: Array, source: Array, seconds: float, clock: Clock
) -> Points:
    start = clock()
    points: list[tuple[int, float]] = []
    for size in _SIZES:
        if len(points) >= _FEWEST_SIZES and clock() - start > seconds / 2:
            break
        pairs = zip(_windows(target, size), _windows(source, size), strict=True)
        copy(*next(pairs))
        times: list[float] = []
        while len(times) < _MOST_COPIES:
            if len(times) >= _FEWEST_COPIES and sum(times) > seconds / len(_SIZES):
                break
            pair = next(pairs)
            began = clock()
            copy(*pair)
            times.append(clock() - began)
        points.append((size, max(statistics.median(times), 1e-9)))
    return tuple(points)


def _windows(array: Array, nbytes: int) -> Iterator[Array]:
    """Successive slices of that size, round and round."""
    length = nbytes // _ITEM.itemsize
    for first in itertools.cycle(range(0, len(array) - length + 1, length)):
        yield array[first : first + length]


def fit_link(source: str, target: str, pinned: bool, points: Points) -> Link:
    """Least relative error, so that small copies decide the latency and large ones the rate."""
    sizes, times = np.array(points).T
    (latency, longest), _ = nnls(np.c_[1 / times, sizes / sizes[-1] / times], np.ones(len(times)))
    return Link(
        source=source,
        target=target,
        pinned=pinned,
        latency=float(latency),
        bandwidth=float(sizes[-1] / (longest or times[-1])),
        points=points,
    )
