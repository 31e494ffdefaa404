"""CPU cores as a kind of device, and the backend of a CPU worker."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from time import perf_counter

import numpy as np

from perfcal_runtime.devices.base import Array, CallTime, DeviceKind, WorkerSpec
from perfcal_runtime.devices.cpu.fortran import Stopwatch, bind, null_ufunc
from perfcal_runtime.devices.cpu.library import Library, load_library
from perfcal_runtime.devices.cpu.threads import own_threads
from perfcal_runtime.devices.routines import DType, LayoutError, Routines, leading_dimension

# The backend of a CPU worker.


#: No kernel is quicker, however the cost of the null call happened to be measured.
_LEAST_SECONDS = 1e-8

# NumPy's ABI puts the data pointer first in an array object. Reading it there is several times
# quicker than `array.ctypes.data`, which would be the largest part of a call's cost.
_DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


@cache
def _check_data_offset() -> None:
    """Refuse a NumPy that keeps the pointer elsewhere, since kernels would then write anywhere."""
    view = np.empty(2)[1:]
    if _word_at(id(view) + _DATA_OFFSET).value != view.ctypes.data:
        raise RuntimeError(
            f"NumPy {np.__version__} does not keep an array's data pointer where perfcal reads "
            "it: install a newer perfcal or an older NumPy"
        )


class CpuBackend:
    """Calls one library on the calling thread."""

    def __init__(self, library: Library) -> None:
        _check_data_offset()
        self._watch = Stopwatch()
        self.routines = Routines(partial(bind, library, self._watch))
        self.pivot_dtype: DType = np.dtype(f"i{library.integer_bytes}")

    def locate(self, array: Array, dtype: DType, written: bool = False) -> tuple[int, int]:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"a CPU worker needs NumPy arrays, not {type(array).__name__}")
        if array.dtype is not dtype and array.dtype != dtype:
            raise TypeError(f"an operand is {array.dtype} where {dtype} is needed")
        flags = array.flags
        if written and not flags.writeable:
            raise ValueError("an operand that the kernel writes is read-only")
        if not flags.aligned:
            raise LayoutError
        address = _word_at(id(array) + _DATA_OFFSET).value
        if flags.f_contiguous:
            return address, len(array) or 1
        return address, leading_dimension(array.shape, array.strides, dtype.itemsize)

    def packed(self, array: Array) -> Array:
        return np.array(array, order="F")

    def accumulate(self, operation: np.ufunc, target: Array, operand: Array) -> None:
        if self._watch.running:
            self._watch.time(operation, (target, operand, target), null_ufunc())
        else:
            operation(target, operand, target)

    def time_call(self, call: Callable[[], object]) -> CallTime:
        watch = self._watch
        watch.running, watch.calls, watch.seconds = True, 0, 0.0
        try:
            start = perf_counter()
            call()
            whole = perf_counter() - start
        finally:
            watch.running = False
        kernel = max(watch.seconds if watch.calls else whole, _LEAST_SECONDS)
        return CallTime(kernel, max(whole - kernel, 0.0))

    def launch(self, call: Callable[[], object]) -> Callable[[], float]:
        start = perf_counter()
        call()
        seconds = perf_counter() - start
        return lambda: seconds


@contextmanager
def open_cpu(spec: WorkerSpec) -> Iterator[CpuBackend]:
    library = load_library(spec.blas)
    with own_threads(library, spec.threads):
        yield CpuBackend(library)


# The `DeviceKind` of CPU cores.


CPU = DeviceKind(
    name="cpu",
    open_backend=open_cpu,
    describe_libraries=lambda spec: load_library(spec.blas).describe(),
    survives_fork=True,
    seconds_per_flop=3e-11,
    seconds_per_byte=3e-10,
    copy_bandwidth=3e9,
    dispatch_seconds=4e-6,
    queue_seconds=0.15,  # only a core of a cluster's node has a link, whose latency is Dask's
    sparse_tile=256,
    max_size=1024,
    max_operand_bytes=2**25,
    reference_size=96,
    warm_up_seconds=0.05,
)
