"""What the steps of a sparse factorisation should take on each class of device.

No two tasks share a shape, so a task's time is the sum of its kernels' polynomials, of the
executor's cost for each call, and of the bytes that it scatters. Sizes may be numbers or arrays.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np

from perfcal_runtime import kernels
from perfcal_runtime.codelets import variant
from perfcal_runtime.core.estimates import InnerCalls
from perfcal_runtime.devices import KINDS
from perfcal_runtime.devices.base import WorkerSpec
from perfcal_runtime.linalg.sparse.blocks import PanelLayout
from perfcal_runtime.linalg.sparse.ordering import Indices
from perfcal_runtime.models.schema import NativeCosts
from perfcal_runtime.runtime import Runtime, session_of

#: A number, or an array of them.
Sizes = Any
#: Where no calibration gives them: a task of the Python scheduler, a call in C, and a pass in C.
_TASK_SECONDS, _NATIVE_CALL_SECONDS, _NATIVE_BANDWIDTH = 3e-5, 3e-7, 8e9
#: A native task costs about so many calls, since it may move to another core.
_NATIVE_TASK_CALLS = 4

# The work round the kernels, in calls: see `numeric.py`.
_VIEW_CALLS, _SCATTER_CALLS = 1, 2
#: Panels that a supernode typically updates, for use before its rows are known.
_TYPICAL_TARGETS = 6


class KernelCost:
    """One variant of a built-in kernel on one device class."""

    def __init__(
        self, runtime: Runtime, spec: WorkerSpec, name: str, dispatch: float, **flags: Any
    ) -> None:
        self._codelet, self._device = kernels.get(name), spec.device
        self._flags = variant(self._codelet, flags)
        model = runtime.model
        self._cost = model.find(self._codelet.name, spec.device, self._flags) if model else None
        self._rate, self._dispatch = KINDS[spec.kind].seconds_per_flop, dispatch
        if self._cost is None:
            session_of(runtime).predictor.gaps.add((self._codelet.name, spec.device))

    def __call__(self, **dims: Sizes) -> Sizes:
        if self._cost is not None:
            return self._cost.predict(dims) + self._dispatch
        assert self._codelet.flops is not None
        return self._codelet.flops(**dims, **self._flags) * self._rate + self._dispatch

    def calls(self, **dims: Indices) -> InnerCalls:
        return InnerCalls(self._codelet, self._device, self._flags, dims)


class SparseCosts:
    def __init__(self, runtime: Runtime, spec: WorkerSpec, dtype: np.dtype[Any]) -> None:
        device = session_of(runtime).platform.overheads(spec)
        self.task = device.task_seconds or _TASK_SECONDS
        self._call = device.dispatch_seconds or KINDS[spec.kind].dispatch_seconds
        self._entry = dtype.itemsize / (device.copy_bandwidth or KINDS[spec.kind].copy_bandwidth)
        self._scattered_entry, self._is_native = self._entry, session_of(runtime).is_native()
        if self._is_native:
            own = device.native or NativeCosts()
            self._call = own.task_seconds or _NATIVE_CALL_SECONDS
            self.task = _NATIVE_TASK_CALLS * self._call
            bandwidth = own.scan_bandwidth or device.scan_bandwidth or _NATIVE_BANDWIDTH
            self._scattered_entry = dtype.itemsize / bandwidth

        def kernel(family: str, **flags: Any) -> KernelCost:
            name = kernels.for_dtype(family, dtype).name
            return KernelCost(runtime, spec, name, self._call, **flags)

        self._potrf = kernel("potrf")
        self._trsm = kernel("trsm", transa="C")
        self._gemm = kernel("gemm", transb="C", beta=0)
        self._left_trsm = kernel("trsm", side="L", transa="N")
        self._plain_gemm = kernel("gemm", transb="N", beta=0)

    def assembly(self, entries: Sizes) -> Sizes:
        """Touching memory for the first time, which is what `copy_bandwidth` measures."""
        return entries * self._entry

    def panel(self, width: Sizes, height: Sizes) -> Sizes:
        """Its diagonal block, and the rows below."""
        return _VIEW_CALLS * self._call + self._potrf(n=width) + self._trsm(m=height, n=width)

    def update(self, m: Sizes, n: Sizes, k: Sizes, scattered: Sizes) -> Sizes:
        product = _VIEW_CALLS * self._call + self._gemm(m=m, n=n, k=k)
        return product + scattered * self._scatter(m * n)

    def supernode(self, width: Sizes, height: Sizes) -> Sizes:
        """A panel and all its updates, which together fill about half a square."""
        count = np.minimum(height, _TYPICAL_TARGETS)
        update = self.update(np.ceil(height / 2), np.ceil(height / _TYPICAL_TARGETS), width, True)
        return self.assembly((width + height) * width) + self.panel(width, height) + count * update

    def substitution(self, width: Sizes, height: Sizes, columns: int) -> Sizes:
        """One panel's part in one of the two sweeps of a solve."""
        if self._is_native and columns == 1:  # BLAS 2, which reads the panel once
            return self._scatter((width / 2 + height) * width)
        product = self._plain_gemm(m=height, n=columns, k=width) + self._scatter(height * columns)
        return self._left_trsm(m=width, n=columns) + product

    def inner_calls(self, layout: PanelLayout) -> Iterator[InnerCalls]:
        """The kernels' calls in a factorisation."""
        table = layout.updates()
        m, n = layout.lengths[table.source] - table.lo, table.hi - table.lo
        yield self._potrf.calls(n=layout.widths)
        yield self._trsm.calls(m=layout.heights, n=layout.widths)
        yield self._gemm.calls(m=m, n=n, k=layout.widths[table.source])

    def _scatter(self, entries: Sizes) -> Sizes:
        return _SCATTER_CALLS * self._call + entries * self._scattered_entry


class SupernodeTable:
    """`SparseCosts.supernode` by interpolation, since amalgamation asks for thousands of them."""

    def __init__(self, costs: SparseCosts, largest: int) -> None:
        steps = np.arange(2 * max(largest, 128).bit_length() + 1)
        sizes = np.unique(np.append(0, np.rint(2 ** (steps / 2))))
        self._sizes: list[float] = sizes.tolist()
        self._seconds: list[list[float]] = costs.supernode(sizes[:, None], sizes).tolist()

    def __call__(self, width: int, height: int) -> float:
        (i, across), (j, down) = self._locate(width), self._locate(height)
        narrow, wide = (row[j] + down * (row[j + 1] - row[j]) for row in self._seconds[i : i + 2])
        return narrow + across * (wide - narrow)

    def _locate(self, size: int) -> tuple[int, float]:
        sizes = self._sizes
        at = bisect.bisect_right(sizes, size, hi=len(sizes) - 1) - 1
        return at, (size - sizes[at]) / (sizes[at + 1] - sizes[at])


def device_costs(runtime: Runtime, dtype: np.dtype[Any]) -> dict[str, SparseCosts]:
    specs = {worker.device: worker.spec for worker in session_of(runtime).workers}
    return {device: SparseCosts(runtime, spec, dtype) for device, spec in specs.items()}
