"""Runs one task on a node.

Dask may read an input again, send it elsewhere, or run the task a second time. So a task gets its
inputs read-only, and works on copies of those that it writes, which become its result. How long
it took and what it returned or raised go to the client as an event, which spares a round trip.
"""

from __future__ import annotations

import functools
import pickle
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from distributed import Worker, get_worker
from numpy.typing import NDArray

from perfcal_runtime import devices
from perfcal_runtime.codelets import Function
from perfcal_runtime.devices.base import HOST
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.executors.dask import compat
from perfcal_runtime.serialisation import serialise

#: Opens every key of ours, and is the name under which Dask's dashboard shows them.
PREFIX = "perfcal"
#: Held by a measuring job, so that no other work of ours starts on its node.
MEASURING = threading.Lock()


class RemoteOperand(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Any
    written: bool
    returned: bool  # a workspace is written and not returned


class TaskMessage(NamedTuple):
    session: str  # the name of the node's `WorkerSlots`, and the topic of the report
    serial: int
    function: bytes
    args: bytes  # the function's keywords, and those of the submitter's `np.errstate`
    routine: str | None
    operands: list[RemoteOperand]  # one for each handle
    positions: list[int]  # the operand of each parameter


class TaskReport(NamedTuple):
    serial: int
    address: str
    start: float  # on the node's clock
    end: float
    failed: bool
    outcome: bytes  # what was returned or raised


class WorkerSlots:
    """A node's workers for the life of one runtime. Each task borrows one."""

    def __init__(self, specs: Sequence[devices.WorkerSpec]) -> None:
        machine = as_machine(specs)
        self._free: SimpleQueue[devices.WorkerSpec] = SimpleQueue()
        for spec in machine.workers:
            self._free.put(spec)
        self.closed = False
        self._limits = ExitStack()
        self._limits.enter_context(devices.blas_threads(machine))

    @contextmanager
    def taken(self, routine: str | None) -> Iterator[None]:
        spec = slot = self._free.get()
        try:
            if routine and spec.blas and load_library(spec.blas).address(routine) is None:
                spec = replace(spec, blas=None)  # it is the work of a node that has died
            with devices.open_backend(spec):
                yield
        finally:
            self._free.put(slot)

    def close(self) -> None:
        self.closed = True
        self._limits.close()


def as_machine(specs: Sequence[devices.WorkerSpec]) -> devices.Machine:
    """A node's workers as the node itself sees them."""
    return devices.Machine(workers=tuple(replace(spec, memory=HOST) for spec in specs))


def open_slots(session: str, specs: Sequence[devices.WorkerSpec], dask_worker: Worker) -> None:
    compat.worker_storage(dask_worker)[session] = WorkerSlots(specs)


def close_slots(session: str, dask_worker: Worker) -> None:
    compat.worker_storage(dask_worker).pop(session).close()


def hold(array: NDArray[Any]) -> NDArray[Any]:
    """Keep an array on a node. The scheduler keeps a task's argument if the node dies."""
    return array


def execute(packed: bytes, *inputs: NDArray[Any] | None) -> Any:
    """Run one task. Gives the operand that it writes, or a tuple of them. No input means zeros."""
    order: TaskMessage = pickle.loads(packed)
    worker = get_worker()
    slots = compat.worker_storage(worker).get(order.session)  # one that joined later has none
    with MEASURING:
        pass
    with slots.taken(order.routine) if slots else ExitStack():
        operands = [_prepare(*each) for each in zip(order.operands, inputs, strict=True)]
        start = end = perf_counter()
        try:
            function = _unpack_function(order.function)
            args, error_state = pickle.loads(order.args)
            with np.errstate(**error_state):
                start = perf_counter()
                value = function(*[operands[position] for position in order.positions], **args)
                end = perf_counter()
            failed, outcome = False, b"" if value is None else serialise(value)
        except BaseException as error:
            end, failed, outcome = perf_counter(), True, _pack_error(error, worker.address)
    report = TaskReport(order.serial, worker.address, start, end, failed, outcome)
    if not (slots and slots.closed):  # the scheduler would keep an event that nobody hears
        worker.log_event(order.session, list(report))
    results = [array for array, each in zip(operands, order.operands, strict=True) if each.returned]
    return results[0] if len(results) == 1 else tuple(results)


def _prepare(operand: RemoteOperand, data: NDArray[Any] | None) -> NDArray[Any]:
    if data is None:
        array = np.zeros(operand.shape, operand.dtype, operand.order)
    else:
        array = np.array(data, order=operand.order) if operand.written else data.view()
    array.flags.writeable = operand.written
    return array


@functools.lru_cache(maxsize=64)
def _unpack_function(packed: bytes) -> Function:
    function: Function = pickle.loads(packed)
    return function


def _pack_error(error: BaseException, address: str) -> bytes:
    note = f"On worker {address}:\n" + "".join(traceback.format_tb(error.__traceback__)[1:])
    try:
        portable: BaseException = pickle.loads(serialise(error.with_traceback(None)))
    except Exception:  # an exception of the user's may hold anything
        portable = RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note(note.rstrip())
    return serialise(portable)
