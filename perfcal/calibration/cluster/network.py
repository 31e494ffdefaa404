"""What Dask costs: a task, and a copy along each path that the cluster executor uses."""

from __future__ import annotations

import statistics
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from distributed import Client, Future, get_worker

from perfcal.measure.links import fit_link
from perfcal_runtime.devices.base import HOST
from perfcal_runtime.executors.dask import compat
from perfcal_runtime.executors.dask.members import QUICK_SECONDS
from perfcal_runtime.executors.dask.nodes import Node
from perfcal_runtime.executors.dask.remote import PREFIX, hold
from perfcal_runtime.models.schema import Link

_SIZES = (2**12, 2**18, 2**21, 2**23)  # bytes
_MOST_TOURS = 5
_BURST = 30

#: Seconds by source and target, and then by bytes.
_Timings = defaultdict[tuple[str, str], defaultdict[int, list[float]]]


class Network(NamedTuple):
    links: tuple[Link, ...] = ()
    task_seconds: float = 0.0  # for each of many tasks
    launch_seconds: float = 0.0  # what a lone task takes besides


def measure_network(client: Client, nodes: Sequence[Node], seconds: float) -> Network:
    """Send arrays from the client to a node, on to the next, and back, for about `seconds`.

    Nodes take turns, so in a large cluster only the first are measured. One that does not answer
    is passed over.
    """
    end = perf_counter() + seconds
    timings: _Timings = defaultdict(lambda: defaultdict(list))
    ring, costs = list(nodes), None
    for turn in range(_MOST_TOURS * len(nodes)):
        if not ring or (turn >= min(len(nodes), 2) and perf_counter() > end):
            break
        node, neighbour = ring[turn % len(ring)], ring[(turn + 1) % len(ring)]
        try:
            if costs is None:
                with compat.subscription(client, PREFIX, lambda event: None):
                    costs = _task_costs(client, node)
            _tour(client, node, neighbour, timings)
        except _Silent as silent:
            ring.remove(silent.node)
    links = [
        fit_link(*ends, True, tuple((n, statistics.median(t)) for n, t in sorted(sizes.items())))
        for ends, sizes in timings.items()
        if len(sizes) == len(_SIZES)
    ]
    return Network(tuple(links), *costs or ())


class _Silent(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


def _submit(client: Client, node: Node, function: Callable[..., Any], *args: Any) -> Future[Any]:
    key = f"{PREFIX}-{uuid.uuid4().hex}"
    return client.submit(function, *args, key=key, workers=[node.address])


def _await(node: Node, wait: Callable[[float], Any]) -> Any:
    try:
        return wait(QUICK_SECONDS)
    except (OSError, CancelledError) as error:
        raise _Silent(node) from error


def _tour(client: Client, node: Node, neighbour: Node, timings: _Timings) -> None:
    for size in _SIZES:
        array = np.random.default_rng(size).random(size // 8)  # which no compression shortens
        start = perf_counter()
        held = _submit(client, node, hold, array.copy())
        _await(node, held.exception)
        sent = perf_counter()
        array[...] = _await(node, held.result)
        timings[HOST, node.name][size].append(sent - start)
        timings[node.name, HOST][size].append(perf_counter() - sent)
        if neighbour is not node:
            fetched = _submit(client, neighbour, _fetch_seconds, held)
            timings[node.name, neighbour.name][size].append(_await(neighbour, fetched.result))


def _fetch_seconds(array: object) -> float:
    """On a node: how long Dask took to bring it the array, which is its latest transfer."""
    return compat.last_transfer_seconds(get_worker())


def _nothing(*operands: object) -> None:
    get_worker().log_event(PREFIX, [])  # as a task's report is sent


def _task_costs(client: Client, node: Node) -> tuple[float, float]:
    operands = [_submit(client, node, float) for _ in range(3)]

    def seconds(count: int) -> float:
        start = perf_counter()
        futures = [_submit(client, node, _nothing, *operands) for _ in range(count)]
        for future in reversed(futures):
            _await(node, future.exception)
        return perf_counter() - start

    lone = statistics.median(seconds(1) for _ in range(5))
    each = seconds(_BURST) / _BURST
    return each, max(lone - each, 0.0)
