"""Keeps the order of submission between runtimes of one process that have the same array.

Each runtime knows only its own tasks and replicas. So before one uses memory that another has
registered too, it waits for the other's tasks on that memory, and has the data written back. A
runtime that shares no array with another pays for none of this.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from numpy.typing import NDArray

from perfcal_runtime.codelets import Mode
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.errors import InputError


class Peer(Protocol):
    """What this module needs of a runtime's registry of handles."""

    lock: AbstractContextManager[Any]
    peers: set[Peer]

    @property
    def on_worker(self) -> Callable[[], bool]: ...

    def overlapping(self, array: NDArray[Any]) -> list[Handle]: ...

    def conflicts(self, array: NDArray[Any], mode: Mode) -> list[Handle]: ...

    def hand_over(self, handles: list[Handle]) -> None: ...


#: Guards `_open`, and makes the search for conflicts and the submission that follows one step.
#: It is never held during a wait, and never taken with a runtime's lock held.
_lock = threading.RLock()
_open: weakref.WeakSet[Peer] = weakref.WeakSet()


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.RLock()
    _open.clear()


os.register_at_fork(after_in_child=_forget_the_parents)


def enrol(registry: Peer) -> None:
    with _lock:
        _open.add(registry)


def withdraw(registry: Peer) -> None:
    with _lock:
        _open.discard(registry)
        for other in _open:
            other.peers.discard(registry)


def find_peers(registry: Peer, array: NDArray[Any]) -> None:
    """Make the runtime a peer of each other one that has registered some of the array."""
    if len(_open) < 2:
        return
    with _lock:
        for other in _open:
            # A task may run a runtime of its own on its operands, which are then the task's to use.
            if other is not registry and not other.on_worker() and other.overlapping(array):
                registry.peers.add(other)
                other.peers.add(registry)


@contextmanager
def after_peers(registry: Peer, accesses: Iterable[tuple[Handle, Mode]]) -> Iterator[None]:
    """Enter, with the runtime's lock held, once no peer's use conflicts with these accesses."""
    arrays = [
        (handle.host_array(), mode)
        for handle, mode in accesses
        if isinstance(handle, Handle) and not handle.temporary and mode is not Mode.SCRATCH
    ]
    while True:
        with _lock:
            conflicts = [
                (peer, handles)
                for peer in registry.peers
                for array, mode in arrays
                if not peer.on_worker() and (handles := peer.conflicts(array, mode))
            ]
            if not conflicts:
                with registry.lock:
                    yield
                return
        if registry.on_worker():
            raise InputError(
                f"another runtime is still using {conflicts[0][1][0]}, and a task or a callback "
                "cannot wait for it: call that runtime's wait() first"
            )
        for peer, handles in conflicts:
            peer.hand_over(handles)
