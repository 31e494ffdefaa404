"""The CPUs of a process in which OpenMP has bound the main thread to one of them.

With `OMP_PROC_BIND` set, GNU's libgomp binds the thread that loads it to the first of its places,
and every later thread and child process inherits that. The places together are what the process
was granted. Other OpenMP libraries are not asked for theirs, since asking makes them bind.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def binding_variable() -> str | None:
    """The environment variable that tells a loaded OpenMP library to bind threads, if any does."""
    for name in _BINDING_VARIABLES:
        if os.environ.get(name, "").strip().lower() not in ("", "false", "none", "disabled"):
            return name if _openmp_libraries() else None
    return None


@contextmanager
def unbound() -> Iterator[None]:
    """For the block, let a thread that libgomp has bound use all of that library's places."""
    places = _places() if hasattr(os, "sched_getaffinity") and binding_variable() else []
    if not places or os.sched_getaffinity(0) != places[0]:
        yield
        return
    with suppress(OSError):
        os.sched_setaffinity(0, set().union(*places))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, places[0])


def _openmp_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)


def _places() -> list[set[int]]:
    """Of the copy of libgomp that was loaded first. Later ones saw only the narrowed mask."""
    copies = [each.dynlib for each in _openmp_libraries() if each.prefix == "libgomp"]
    able = [library for library in copies if hasattr(library, "omp_get_num_places")]
    return max(map(_places_of, able), key=len, default=[])


def _places_of(library: ctypes.CDLL) -> list[set[int]]:
    places = []
    for place in range(library.omp_get_num_places()):
        cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
        library.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places
