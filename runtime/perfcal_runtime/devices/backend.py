"""Which worker the calling thread is."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from perfcal_runtime.devices.base import WorkerSpec
from perfcal_runtime.devices.cpu.backend import CpuBackend
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.routines import BlasBackend


class _ThreadState(threading.local):
    backend: BlasBackend | None = None


_thread = _ThreadState()


def current_backend() -> BlasBackend:
    """The calling worker's backend. Any other thread gets SciPy's BLAS."""
    backend = _thread.backend
    if backend is None:
        backend = _thread.backend = CpuBackend(load_library(None))
    return backend


@contextmanager
def as_current(
    spec: WorkerSpec, opening: AbstractContextManager[BlasBackend]
) -> Iterator[BlasBackend]:
    """Pin the calling thread and make that backend its own; undo both afterwards."""
    previous = _thread.backend
    # Open first: threads that a library starts while it loads would inherit the pinning.
    with opening as backend, _pinned(spec.cpus):
        _thread.backend = backend
        try:
            yield backend
        finally:
            _thread.backend = previous


@contextmanager
def _pinned(cpus: tuple[int, ...]) -> Iterator[None]:
    if not cpus or not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    # Some sandboxes forbid pinning, and a batch system may take CPUs away. Work goes on unpinned.
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)
