"""What a simulated task costs besides its kernel's model: Python, and passes over memory.

Python's part of a task is several times slower after a kernel has flushed the interpreter out of
the core's caches. And the first write to a new matrix waits for the system to clear its pages.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.codelets import W
from perfcal_runtime.core.estimates import Call, Estimate
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.core.parts import Data, Parts
from perfcal_runtime.core.platform import Worker
from perfcal_runtime.core.runnable import RunnableGraph
from perfcal_runtime.core.task import Task
from perfcal_runtime.models.schema import Device

#: Operands of this size are taken to flush a core's own caches. It is what `calibrate` times.
FLUSHING_BYTES = 2 * 320 * 320 * 8
#: NumPy asks for pages of this size for a large array.
HUGE_PAGE_BYTES = 2 << 20


class TaskCost(NamedTuple):
    """What is the same for all tasks of one call and implementation."""

    interpreter_seconds: float  # of scheduling and dispatch
    factor: float  # on the estimate's duration
    first_writes: tuple[int, ...]  # the operands that may lie in untouched pages


def task_cost(task: Task, device: Device, *, on_host: bool) -> TaskCost:
    assert task.call is not None
    seconds, writes = device.task_seconds, []
    if on_host and device.cold_task_seconds > seconds:
        flushed = min(sum(handle.nbytes for handle in task.handles) / FLUSHING_BYTES, 1)
        seconds += flushed * (device.cold_task_seconds - seconds)
    # A call with no dimensions has its whole duration from the program.
    if on_host and task.call.dims:
        writes = [position for position, mode in enumerate(task.modes) if mode is W]
    mean = task.estimate.profile.mean_over_median or device.mean_over_median
    factor = mean * pass_factor(task.call, task.estimate, device)
    return TaskCost(seconds + task.estimate.profile.dispatch, factor, tuple(writes))


def pass_factor(call: Call, estimate: Estimate, device: Device, *, in_c: bool = False) -> float:
    """The factor on the guess for a codelet that has neither a model nor a count of flops.

    The predictor guesses a copy into untouched pages. Here those pages are counted apart, and a
    codelet that fills no operand only scans.
    """
    copy, scan, touch = device.copy_bandwidth, device.scan_bandwidth, device.touch_bandwidth
    if estimate.profile.modelled or call.codelet.flops or not (copy and scan and touch):
        return 1.0
    copying, scanning = max(1 / copy - 1 / touch, 1 / scan), 1 / scan
    if in_c and call.codelet.native and (own := device.native) and own.copy_bandwidth:
        copying, scanning = 1 / own.copy_bandwidth, 1 / (own.scan_bandwidth or scan)
    return copy * (copying if W in call.codelet.modes else scanning)


def native_seconds(runnable: RunnableGraph, device: Device) -> NDArray[np.float64]:
    """Each task's duration on one class, by the models' medians. Infinite where it cannot run."""
    factors = [
        pass_factor(call, call.best(device.name), device, in_c=True)
        if (call := operation.call) and device.name in call.options
        else 1.0
        for operation in runnable.operations
    ]
    return np.asarray(runnable.seconds[device.name] * np.array(factors)[runnable.graph.kind])


class FreshPages:
    """Follows which parts of the host's temporaries have been written."""

    def __init__(self) -> None:
        self._touched: dict[Handle, set[object]] = {}  # by root

    def touch(self, handle: Handle) -> int:
        """The bytes that a write of the handle is the first to touch."""
        if handle.parent is None:
            return self._first(handle, handle, handle.nbytes)
        return self._touch_part(handle.parent, handle.index, handle, handle.nbytes)

    def touch_datum(self, data: Data, number: int) -> int:
        """The same for a datum of a graph, which may have no handle of its own."""
        if not isinstance(data, Parts) or data.whole is None:
            return self.touch(data.handles()[number])
        return self._touch_part(data.root, data.index(number), number, data.layout(number).nbytes)

    def _touch_part(self, parent: Handle, index: Sequence[slice], part: object, nbytes: int) -> int:
        if len(index) == 2 and parent.order == "F":
            column_bytes = parent.shape[0] * parent.dtype.itemsize
            if column_bytes <= HUGE_PAGE_BYTES:  # so a tile shares pages with all those above it
                part = parent, index[1].start
                nbytes = column_bytes * (index[1].stop - index[1].start)
        return self._first(parent.root(), part, nbytes)

    def _first(self, root: Handle, part: object, nbytes: int) -> int:
        if not root.temporary:
            return 0
        touched = self._touched.setdefault(root, set())
        if part in touched:
            return 0
        touched.add(part)
        return nbytes

    def forget(self, root: Handle) -> None:
        self._touched.pop(root, None)


#: The seconds that a task's kernel really takes on a worker.
Durations = Callable[[Task, Worker], float]
