"""How many threads a BLAS call may use.

Most libraries keep one count for the whole process, and two runtimes may start and end in any
order. So limits are not nested: the newest that is still held applies, and the user's own setting
comes back when the last one ends.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from perfcal_runtime.devices.base import Machine
from perfcal_runtime.devices.cpu.library import Library, load_library

#: The variables from which libraries learn their number of threads as they start.
_COUNTS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"),
    *("NUMEXPR_NUM_THREADS", "RAYON_NUM_THREADS"),
)
#: BLIS takes a number of threads for each of these loops, its ways, which override its count.
_BLIS_LOOPS = ("jc", "pc", "ic", "jr", "ir")
_NO_WAYS = (-1,) * len(_BLIS_LOOPS)
_OVERRIDES = (*(f"BLIS_{loop.upper()}_NT" for loop in _BLIS_LOOPS), "MKL_DOMAIN_NUM_THREADS")


@contextmanager
def thread_variables(count: int) -> Iterator[None]:
    """For the block, have the environment give `count` threads to libraries and programs."""
    saved = {name: os.environ.pop(name) for name in (*_COUNTS, *_OVERRIDES) if name in os.environ}
    os.environ.update(dict.fromkeys(_COUNTS, str(count)))
    try:
        yield
    finally:
        for name in _COUNTS:
            os.environ.pop(name, None)
        os.environ.update(saved)


@dataclass
class _Pool:
    """The threads of one library."""

    controller: Any
    original: int
    original_ways: tuple[int, ...]
    limits: dict[object, int] = field(default_factory=dict)  # by holder, oldest first


_lock = threading.RLock()
_pools: dict[str, _Pool] = {}
# A fork waits for the lock, so that the child finds it free and the pools whole.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextmanager
def blas_threads(machine: Machine) -> Iterator[dict[str, int]]:
    """Limit every loaded BLAS to the workers' thread count, for the whole process.

    Gives the count that each device class then really has.
    """
    from threadpoolctl import ThreadpoolController

    # A limit reaches only the libraries that are already loaded.
    libraries = {w.device: load_library(w.blas) for w in machine.workers if w.kind == "cpu"}
    limit = max((worker.threads for worker in machine.workers), default=1)
    holder = object()
    try:
        with _lock:
            for library in libraries.values():
                _start(library, limit)
            for each in ThreadpoolController().select(user_api="blas").lib_controllers:
                pool = _pools.setdefault(each.filepath, _Pool(each, each.num_threads, _ways(each)))
                pool.limits[holder] = limit
                _set_threads(each, limit)
            observed = {w.device: _observed(libraries.get(w.device)) for w in machine.workers}
        yield observed
    finally:
        _release(holder)


def _start(library: Library, count: int) -> None:
    """Make a library's first call, at which one without a controller reads its count for good."""
    if library.controller is None:
        with thread_variables(count):
            _ = library.integer_bytes


@contextmanager
def own_threads(library: Library, count: int) -> Iterator[None]:
    """Apply the limit again on a worker's thread, where a library counts for each thread apart."""
    controller = library.controller
    with ExitStack() as stack:
        if controller is None:
            if count == 1:
                _disable_openmp(library.handle, stack)
        # MKL's count for a thread also overrides those for its domains, which it does not report.
        elif controller.internal_api == "mkl" or (
            getattr(controller, "threading_layer", "") == "openmp"
            and controller.num_threads != count
        ):
            stack.callback(controller.set_num_threads, controller.num_threads)
            controller.set_num_threads(count)
        yield


def _disable_openmp(handle: ctypes.CDLL, stack: ExitStack) -> None:
    """Give this thread's parallel regions one thread, even in a library that started with more."""
    levels = getattr(handle, "omp_get_max_active_levels", lambda: 0)()
    if levels:
        handle.omp_set_max_active_levels(0)
        stack.callback(handle.omp_set_max_active_levels, levels)


def _ways(controller: Any) -> tuple[int, ...]:
    if controller.internal_api != "blis":
        return _NO_WAYS
    return tuple(controller.dynlib[f"bli_thread_get_{loop}_nt"]() for loop in _BLIS_LOOPS)


def _set_ways(controller: Any, ways: tuple[int, ...]) -> None:
    controller.dynlib.bli_thread_set_ways(*map(ctypes.c_ssize_t, ways))


def _set_threads(controller: Any, count: int) -> None:
    """Set a library's count from any thread.

    From version 3.8, threadpoolctl ignores every thread but the first that set OpenBLAS's count.
    """
    forget_first_thread = getattr(controller, "clear_controlling_thread", lambda force: None)
    forget_first_thread(force=True)
    if max(_ways(controller)) > 0:  # before BLIS 1.0, setting the count leaves them
        _set_ways(controller, _NO_WAYS)
    if controller.num_threads != count:  # in a forked process, OpenBLAS would start all its threads
        controller.set_num_threads(count)
    forget_first_thread(force=True)


def _observed(library: Library | None) -> int:
    if library is None or library.controller is None:
        return 1
    if getattr(library.controller, "threading_layer", "") in ("disabled", "sequential"):
        return 1  # a serial BLIS repeats whatever count it was given
    return int(library.controller.num_threads)


def _release(holder: object) -> None:
    with _lock:
        for path, pool in list(_pools.items()):
            is_held = pool.limits.pop(holder, None) is not None
            if not pool.limits:
                _set_threads(pool.controller, pool.original)
                if max(pool.original_ways) > 1:
                    _set_ways(pool.controller, pool.original_ways)
                del _pools[path]
            elif is_held:
                _set_threads(pool.controller, next(reversed(pool.limits.values())))
