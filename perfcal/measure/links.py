"""Latency and bandwidth between each ordered pair of memories."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Mapping
from contextlib import nullcontext

import numpy as np
from scipy.optimize import nnls

from perfcal.measure.records import Clock
from perfcal_runtime.devices.base import HOST, Array, DeviceMemory
from perfcal_runtime.models.schema import Link

_SIZES = tuple(2**power for power in (8, 12, 16, 19, 21, 23, 25))  # bytes
_ITEM = np.dtype(float)
_FEWEST_SIZES, _FEWEST_COPIES, _MOST_COPIES = 4, 3, 15

Points = tuple[tuple[int, float], ...]


def measure_links(gpus: Mapping[str, DeviceMemory], *, seconds: float, clock: Clock) -> list[Link]:
    """Time copies as the runtime makes them, for about `seconds` in all. `GPUs` is by memory."""
    if not gpus:
        return []
    each = seconds / (len(gpus) * (len(gpus) + 3))
    host = np.ones(_SIZES[-1] // _ITEM.itemsize)
    buffers = {name: gpu.allocate(host.shape, _ITEM, "C") for name, gpu in gpus.items()}
    buffers[HOST] = host
    links = []

    def add(gpu: DeviceMemory, source: str, target: str, *, pinned: bool) -> None:
        points = _time_copies(gpu.copy, buffers[target], buffers[source], each, clock)
        links.append(fit_link(source, target, pinned, points))

    for (name, gpu), pinned in itertools.product(gpus.items(), (True, False)):
        with gpu.pinned(host) if pinned else nullcontext():
            gpu.copy(buffers[name], host)
            add(gpu, HOST, name, pinned=pinned)
            add(gpu, name, HOST, pinned=pinned)
    for source, target in itertools.permutations(gpus, 2):
        add(gpus[target], source, target, pinned=True)
    return links


def _time_copies(
    copy: Callable[[Array, Array], None], target: Array, source: Array, seconds: float, clock: Clock
) -> Points:
    start = clock()
    points: list[tuple[int, float]] = []
    for size in _SIZES:
        if len(points) >= _FEWEST_SIZES and clock() - start > seconds / 2:
            break
        pair = target[: size // _ITEM.itemsize], source[: size // _ITEM.itemsize]
        copy(*pair)
        times: list[float] = []
        while len(times) < _MOST_COPIES:
            if len(times) >= _FEWEST_COPIES and sum(times) > seconds / len(_SIZES):
                break
            began = clock()
            copy(*pair)
            times.append(clock() - began)
        points.append((size, max(statistics.median(times), 1e-9)))
    return tuple(points)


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
