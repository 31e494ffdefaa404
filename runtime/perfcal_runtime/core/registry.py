"""Registering, partitioning, acquiring and unregistering handles, in the order of the tasks."""

from __future__ import annotations

import itertools
import math
import numbers
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike, NDArray

from perfcal_runtime.codelets import RW, Mode, R, W
from perfcal_runtime.core import sharing
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.core.overlap import AddressIndex, overlaps_itself
from perfcal_runtime.core.scheduler import Scheduler
from perfcal_runtime.core.task import Task
from perfcal_runtime.errors import InputError, TaskError

MAX_TILES = 1_000_000

Filter = Callable[[NDArray[Any]], Sequence[NDArray[Any]]]


class Cuts(NamedTuple):
    """For each axis of a handle, where each part starts, and at the end the axis's length."""

    bounds: Sequence[Sequence[int]]


def tile_cuts(parent: Handle, tile: int | Sequence[int]) -> Cuts:
    """The cuts into tiles. The last along each axis may be smaller."""
    sizes = tuple(tile) if isinstance(tile, Sequence) else (tile,) * len(parent.shape)
    whole = all(isinstance(size, numbers.Integral) and size > 0 for size in sizes)
    if not whole or len(sizes) != len(parent.shape) or not sizes:
        raise InputError(f"{parent} needs a positive tile size, or one per axis, not {tile!r}")
    starts = [range(0, length, size) for length, size in zip(parent.shape, sizes, strict=True)]
    if (count := math.prod(map(len, starts))) > MAX_TILES:
        raise InputError(
            f"tile {tile} cuts {parent} into {count:,} tiles, and the limit is "
            f"{MAX_TILES:,}: use a larger tile"
        )
    return Cuts([[*axis, axis.stop] for axis in starts])


def cut_up(parent: Handle, cuts: Cuts) -> NDArray[np.object_]:
    """A grid of handles with as many axes as the parent."""
    slices = [list(itertools.starmap(slice, itertools.pairwise(axis))) for axis in cuts.bounds]
    counts = [len(axis) for axis in slices]
    grid = np.empty(math.prod(counts), dtype=object)
    for position, index in enumerate(itertools.product(*slices)):
        child = Handle(tuple([cut.stop - cut.start for cut in index]), parent.dtype, parent.order)
        child.index = index
        grid[position] = _as_child(parent, child)
    return grid.reshape(counts)


def filtered(parent: Handle, split: Filter) -> NDArray[np.object_]:
    """A handle for each of the disjoint views that the filter cuts from the parent's array."""
    array = parent.host_array()
    views = list(split(array))
    parts = np.empty(len(views), dtype=object)
    spans = AddressIndex()
    for position, view in enumerate(views):
        if not isinstance(view, np.ndarray) or not _lies_within(view, array):
            raise InputError(
                f"part {position} of the filter is not a view of {parent}: "
                "cut parts by slicing and reshaping, which do not copy"
            )
        if parent.writable and spans.overlapping(view):
            raise InputError(f"part {position} of the filter overlaps an earlier part")
        parts[position] = _as_child(parent, Handle.of(view))
        spans.add(parts[position])
    return parts


def _lies_within(view: NDArray[Any], array: NDArray[Any]) -> bool:
    (start, end), (low, high) = byte_bounds(view), byte_bounds(array)
    return view.size == 0 or (low <= start and end <= high)


def _as_child(parent: Handle, child: Handle) -> Handle:
    child.parent = parent
    child.temporary = parent.temporary
    child.writable &= parent.writable
    return child


class Registry:
    """The handles of one runtime. Each operation is a step in the order of the tasks."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.lock = scheduler.executor.lock
        self._spans = AddressIndex()
        self.on_worker = scheduler.executor.on_worker
        #: The registries of other runtimes that have registered some of the same memory.
        self.peers: set[sharing.Peer] = set()

    def register(self, array: NDArray[Any]) -> Handle:
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            found = "an array of objects" if isinstance(array, np.ndarray) else type(array).__name__
            raise InputError(f"only a NumPy array of numbers can be registered, not {found}")
        if self._scheduler.coherence is not None and isinstance(array, np.ma.MaskedArray):
            raise InputError(
                "a mask does not travel to a GPU or a node: register the array's data and its "
                "mask separately"
            )
        if array.flags.writeable and overlaps_itself(array):
            raise InputError("the array's elements overlap one another: register a copy")
        handle = Handle.of(array)
        with self.lock:
            for other in self._spans.overlapping(array):
                if handle.writable or other.writable:
                    raise InputError(
                        f"the array shares memory with {other}, and one of them is writable. "
                        "Use that handle or a partition of it, or unregister it first"
                    )
            self._spans.add(handle)
            self._adopt(handle)
        self._find_peers(array)
        return handle

    def create(self, shape: int | Sequence[int], dtype: DTypeLike, order: str = "F") -> Handle:
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        if not all(isinstance(size, numbers.Integral) and size >= 0 for size in sizes):
            raise InputError(f"a shape is made of whole numbers from 0 up, not {shape!r}")
        try:
            kind = np.dtype(dtype)
        except (TypeError, ValueError):
            kind = None
        if kind is None or kind.hasobject:
            raise InputError(f"dtype must be a NumPy type of numbers, not {dtype!r}")
        return self._adopt(Handle(tuple(map(int, sizes)), kind, order))

    def borrow(self, array: NDArray[Any]) -> Handle:
        """A handle for one blocking call, on an array that the program may have registered too.

        The tasks that use that memory end first, so the call sees what they wrote.
        """
        handle = Handle.of(array)
        if self._scheduler.executor.simulated:
            handle.array, handle.writable = None, True
            return self._adopt(handle)
        self._scheduler.require_running()
        with self.lock:
            others = [leaf for each in self._spans.overlapping(array) for leaf in each.leaves()]
        self._write_back_and_wait(others)
        self._find_peers(array)
        return self._adopt(handle)

    def partition(
        self, handle: Handle, by: int | Sequence[int] | Filter | Cuts
    ) -> NDArray[np.object_]:
        with self.lock:
            self.require_usable(handle)
            if callable(by):
                parts = filtered(handle, by)
            else:
                parts = cut_up(handle, by if isinstance(by, Cuts) else tile_cuts(handle, by))
            children = [self._adopt(part) for part in parts.ravel().tolist()]
            self._step("partition", [handle, *children], [RW] + [W] * len(children))
            handle.children, handle.owner = children, None
        return parts

    def join(self, handle: Handle) -> None:
        with self.lock:
            self._require_ours(handle)
            if handle.children is None:
                raise InputError(f"{handle} is not partitioned")
            self._join(handle, RW)

    def acquire(self, handle: Handle, mode: Mode) -> NDArray[Any]:
        scheduler = self._scheduler
        if mode not in (R, W, RW):
            raise InputError(f"a handle is acquired as R, W or RW, not {mode!r}")
        with sharing.after_peers(self, [(handle, mode)]) if self.peers else self.lock:
            self.require_usable(handle, mode)
            hold = self._step("acquire", [handle], [mode], self._hold)
        try:
            scheduler.block(lambda: hold.value is not None)
            if hold.failure is not None:
                raise scheduler.report(hold.failure)
        except Exception:
            with self.lock:
                hold.callback = None
                if hold in scheduler.holds:
                    scheduler.release(hold)
            raise
        array = self._host_view(handle).view()
        if not mode.writes:
            array.flags.writeable = False
        return array

    def release(self, handle: Handle) -> None:
        with self.lock:
            holders, thread = self._scheduler.holds, threading.current_thread()
            holds = [hold for hold in holders if hold.handles[0] is handle]
            if not holds:
                raise InputError(f"{handle} is not acquired")
            # Several threads may be reading it, and each gives back its own hold.
            self._scheduler.release(max(holds, key=lambda hold: holders[hold] is thread))

    def unregister(self, handle: Handle, write_back: bool) -> NDArray[Any] | None:
        mode = RW if write_back else W
        with self.lock:
            self._require_ours(handle)
            if handle.parent is not None:
                raise InputError(f"{handle} is a part: unregister the handle that it was cut from")
            if write_back:
                self._require_able_to_wait(handle)
            if handle.children is not None:
                self._join(handle, mode)
            step = self._step("unregister", [handle], [mode], self._forget)
            handle.owner = None
        if not write_back:
            return None
        if not step.finished:
            self._scheduler.block(lambda: step.finished)
        if step.failure is not None:
            raise self._scheduler.report(step.failure)
        return self._host_view(handle)

    def write_back(self) -> None:
        """Bring the users' arrays up to date on the host, and drop their other replicas."""
        coherence = self._scheduler.coherence
        if coherence is not None:
            with self.lock:
                away = {handle: None for memory in coherence.others for handle in memory.resident}
            self._write_back_and_wait([handle for handle in away if not handle.temporary])

    def start_write_back(self, handles: Sequence[Handle]) -> None:
        """Have each handle copied to the host once its tasks so far have ended, without waiting."""
        if self._scheduler.coherence is not None:
            with self.lock:
                for handle in handles:
                    self._step("write back", [handle], [R])

    def overlapping(self, array: NDArray[Any]) -> list[Handle]:
        """The registered handles that have an element in common with the array."""
        with self.lock:
            return self._spans.overlapping(array)

    def conflicts(self, array: NDArray[Any], mode: Mode) -> list[Handle]:
        """The handles that must be handed over before another runtime uses the array so."""
        scheduler = self._scheduler
        with self.lock:
            if scheduler.stopped is not None:
                return []
            held = {hold.handles[0] for hold in scheduler.holds}
            return [
                leaf
                for root in self._spans.overlapping(array)
                for leaf in root.leaves()
                if leaf not in held
                and self._is_in_use(leaf, mode)
                and np.shares_memory(leaf.host_array(), array)
            ]

    def hand_over(self, handles: list[Handle]) -> None:
        """Wait for the handles' tasks, and leave their data on the host alone."""
        with suppress(TaskError):  # it has stopped meanwhile, which its own next call will tell
            self._write_back_and_wait(handles)

    def await_writers(self, array: NDArray[Any]) -> None:
        """Bring the array up to date, if any of it is registered and tasks have written it."""
        self._write_back_and_wait(self.conflicts(array, R))

    def _is_in_use(self, handle: Handle, mode: Mode) -> bool:
        """Whether the host's copy is out of date, or a write would spoil a task or a replica."""
        host = self._scheduler.platform.host
        away = [memory for memory in handle.replicas if memory is not host]
        if handle.writer is not None and not handle.writer.finished:
            return True
        if mode.writes or handle.is_commuting:
            return bool(away) or not all(task.finished for task in handle.readers)
        return bool(away) and not (host in handle.replicas and handle.replicas[host].valid)

    def _find_peers(self, array: NDArray[Any]) -> None:
        if not self._scheduler.executor.simulated:
            sharing.find_peers(self, array)

    def require_usable(self, handle: Handle, mode: Mode = R) -> None:
        self._require_ours(handle)
        if handle.children is not None:
            raise InputError(f"{handle} is partitioned: use its parts, or join it first")
        if mode.writes and not handle.writable:
            raise InputError(f"{handle} is read-only, and cannot be used as {mode.name}")

    def _require_able_to_wait(self, root: Handle) -> None:
        """Refuse a wait that cannot end before the handle is given up, and its data lost."""
        if self._scheduler.executor.on_worker():
            raise InputError("a task or a callback cannot wait: unregister with write_back=False")
        for hold, thread in self._scheduler.holds.items():
            if thread is threading.current_thread() and hold.handles[0].root() is root:
                raise InputError(f"{hold.handles[0]} is acquired: release it first")

    def _require_ours(self, handle: Handle) -> None:
        self._scheduler.require_running()
        if not isinstance(handle, Handle):
            raise InputError(f"expected a handle, got {type(handle).__name__}: register it first")
        # A partitioned handle has no owner, but its last writer is the step that cut it.
        cut = handle.writer if handle.children is not None else None
        if (cut.scheduler if cut else handle.owner) is not self._scheduler:
            raise InputError(f"{handle} has been unregistered or joined, or is another runtime's")

    def _adopt(self, handle: Handle) -> Handle:
        handle.owner = self._scheduler
        if self._scheduler.coherence is not None:
            self._scheduler.coherence.adopt(handle)
        return handle

    def _join(self, handle: Handle, mode: Mode) -> None:
        children = handle.children or []
        for child in children:
            if child.children is not None:
                self._join(child, mode)
            child.owner = None
        self._step("join", [handle, *children], [W] + [mode] * len(children))
        handle.children, handle.owner = None, self._scheduler

    def _write_back_and_wait(self, handles: list[Handle]) -> None:
        with self.lock:
            held = {hold.handles[0] for hold in self._scheduler.holds}
            handles = [handle for handle in handles if handle not in held]
            if not handles:
                return
            # A step for each, so that one handle's failure does not spread to the others.
            steps = [self._step("write back", [handle], [RW]) for handle in handles]

        def done() -> bool:
            while steps and steps[-1].finished:
                steps.pop()
            return not steps

        self._scheduler.block(done)

    def _step(
        self,
        name: str,
        handles: list[Handle],
        modes: list[Mode],
        action: Callable[[Task], None] | None = None,
    ) -> Task:
        step = Task(self._scheduler, name, tuple(handles), tuple(modes))
        step.callback = action
        step.args = {"thread": threading.current_thread()}
        self._scheduler.submit(step)
        return step

    def _hold(self, step: Task) -> None:
        self._scheduler.holds[step] = step.args["thread"]

    def _forget(self, step: Task) -> None:
        self._spans.discard(step.handles[0])
        self._scheduler.executor.forget(step.handles[0])

    def _host_view(self, handle: Handle) -> NDArray[Any]:
        if not self._scheduler.executor.simulated:
            with self.lock:
                return handle.host_array()
        return stand_in(handle.shape, handle.dtype)


def stand_in(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array of any shape that takes no memory, for a simulated program to pass around."""
    return np.lib.stride_tricks.as_strided(np.zeros(1, dtype), shape, (0,) * len(shape))
