"""Operands for timed calls, at little cost.

Built-in kernels get matrices from a stock. Other kernels get copies of what their own `inputs`
made, which is kept for the repeats of the shape. Either way, what a call overwrites is restored
before it is used again, so operands never drift towards zero or infinity.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perfcal.measure.arena import (
    Allocator,
    Arena,
    GpuStock,
    HostMemory,
    Noise,
    Stock,
    Sweeper,
    clone,
)
from perfcal.measure.records import Cache, Target, TimingJob
from perfcal_runtime import kernels
from perfcal_runtime.codelets import Codelet, Shape, call_args
from perfcal_runtime.devices.base import Array
from perfcal_runtime.models.schema import Key

#: Limits on the inputs that are kept, and on the copies of them that one batch holds.
KEPT_BYTES, BATCH_BYTES = 2**29, 2**27


class StagedCall(NamedTuple):
    """A call on operands of its own."""

    run: Callable[[], object]
    renew: Callable[[], None]  # after `run`, prepares for another
    release: Callable[[], None]  # after the last, leaves the stock as it was


def arguments(target: Target, shape: Shape) -> dict[str, Any]:
    return call_args(target.kernel, target.function, target.named(shape), target.flags)


def make_inputs(target: Target, shape: Shape, seed: int) -> list[Array]:
    """Host operands from the kernel's own `inputs`."""
    kernel = target.kernel
    assert kernel.inputs is not None
    made = kernel.inputs(np.random.default_rng(seed), **target.named(shape), **target.flags)
    arrays = [made] if isinstance(made, np.ndarray) else list(made)
    if len(arrays) != len(kernel.modes) or not all(isinstance(a, np.ndarray) for a in arrays):
        found = ", ".join(type(each).__name__ for each in arrays)
        raise TypeError(f"inputs must give {len(kernel.modes)} NumPy array(s), not ({found})")
    return arrays


class Supply:
    """The operands of the workers beside one memory, for one batch of jobs at a time."""

    def __init__(self, memory: Allocator, cache: Cache, seed: int) -> None:
        self.memory, self.cold, self._seed = memory, cache == "cold", seed
        self._noises: dict[np.dtype[Any], Noise] = {}
        self._stocks: dict[np.dtype[Any], Stock] = {}
        self._workspaces: dict[np.dtype[Any], Array] = {}
        self._inputs: OrderedDict[tuple[Key, Shape], list[Array]] = OrderedDict()
        self._sweep: Sweeper | None = None
        self._kept_bytes = self._batch_bytes = 0

    def noise(self, kernel: str) -> Noise:
        """Of a built-in kernel's type."""
        dtype = kernels.PRECISIONS[kernels.get(kernel).precision]
        if dtype not in self._noises:
            self._noises[dtype] = Noise(self.memory, dtype, self._seed)
        return self._noises[dtype]

    def make_room(self, job: TimingJob) -> None:
        """Between batches: have a stock that is large enough for the job, and no larger."""
        if not uses_stock(job.target):
            return
        noise = self.noise(job.target.key.kernel)
        size = min(max(2 ** math.ceil(math.log2(max(job.shape))), 1024), job.target.largest)
        size = max(size, *job.shape)
        if noise.dtype not in self._stocks or self._stocks[noise.dtype].size < size:
            self._stocks.pop(noise.dtype, None)
            if isinstance(self.memory, HostMemory):
                self._stocks[noise.dtype] = Arena(noise, size, strided=self.cold)
            else:
                self._stocks[noise.dtype] = GpuStock(noise, size)

    def stage(self, job: TimingJob, *, first: bool) -> list[StagedCall]:
        """Calls for the job, or none if it must wait for the next batch.

        Cold calls each get their own operands. The `first` job of a batch makes do with fewer.
        """
        target, wanted = job.target, job.warm_ups + job.calls if self.cold else 1
        args = arguments(target, job.shape)
        if not uses_stock(target):
            return self._copies(job, args, wanted, first)
        assert target.kernel.operands is not None
        specs = target.kernel.operands(**target.named(job.shape), **target.flags)
        noise = self.noise(target.key.kernel)
        stock = self._stocks.get(noise.dtype)
        places: list[list[Array]] = []
        while stock is not None and len(places) < wanted:
            matrices = [stock.take(*each.shape) for each in specs if len(each.shape) == 2]
            if any(matrix is None for matrix in matrices):
                break
            places.append(matrices)
        if stock is None or (len(places) < wanted and not first):
            return []
        vectors = [
            self._workspace(each.dtype, *each.shape) for each in specs if len(each.shape) == 1
        ]
        runs = (partial(target.function, *matrices, *vectors, **args) for matrices in places)
        return [
            _on_matrices(run, target.kernel, specs[0].content == "dominant", matrices, stock, noise)
            for run, matrices in zip(runs, places, strict=True)
        ]

    def _workspace(self, dtype: np.dtype[Any], length: int) -> Array:
        """All calls share it, as a worker's tasks do."""
        if dtype not in self._workspaces or len(self._workspaces[dtype]) < length:
            self._workspaces[dtype] = clone(self.memory, np.zeros(2 * length, dtype))
        return self._workspaces[dtype][:length]

    def chill(self) -> None:
        """Push the staged operands out of the caches, if they are to be cold."""
        if self.cold:
            self._sweep = self._sweep or Sweeper(self.memory)
            self._sweep()

    def clear(self) -> None:
        """End the batch."""
        self._batch_bytes = 0
        for stock in self._stocks.values():
            stock.clear()

    def _copies(
        self, job: TimingJob, args: dict[str, Any], wanted: int, first: bool
    ) -> list[StagedCall]:
        originals = self._originals(job)
        size = max(_bytes(originals), 1)
        count = min(wanted, (BATCH_BYTES - self._batch_bytes) // size)
        if count < wanted and not first:
            return []
        count = max(count, 1)
        self._batch_bytes += count * size
        return [self._on_copies(job.target, args, originals) for _ in range(count)]

    def _originals(self, job: TimingJob) -> list[Array]:
        key = job.target.key, job.shape
        if key not in self._inputs:
            self._inputs[key] = make_inputs(job.target, job.shape, self._seed)
            self._kept_bytes += _bytes(self._inputs[key])
            while self._kept_bytes > KEPT_BYTES and len(self._inputs) > 1:
                self._kept_bytes -= _bytes(self._inputs.popitem(last=False)[1])
        self._inputs.move_to_end(key)
        return self._inputs[key]

    def _on_copies(
        self, target: Target, args: dict[str, Any], originals: list[Array]
    ) -> StagedCall:
        operands = [clone(self.memory, array) for array in originals]

        def renew() -> None:
            for mode, operand, array in zip(target.kernel.modes, operands, originals, strict=True):
                if mode.reads and mode.writes:
                    self.memory.copy(operand, array)

        return StagedCall(partial(target.function, *operands, **args), renew, lambda: None)


def _bytes(arrays: Sequence[Array]) -> int:
    return sum(array.nbytes for array in arrays)


def _on_matrices(
    run: Callable[..., object],
    kernel: Codelet,
    dominant: bool,
    matrices: list[Array],
    stock: Stock,
    noise: Noise,
) -> StagedCall:
    modes = kernel.modes
    written = [each for each, mode in zip(matrices, modes, strict=False) if mode.writes]

    def renew() -> None:
        if not kernel.repeatable:
            for matrix in written:
                noise.fill(matrix)
            if dominant and modes[0].writes:
                stock.dominate(matrices[0])

    def release() -> None:
        for matrix in written:
            stock.give_back(matrix, written=True)
        if dominant and not modes[0].writes:
            stock.give_back(matrices[0], written=False)

    if dominant:
        stock.dominate(matrices[0])
    return StagedCall(run, renew, release)


def uses_stock(target: Target) -> bool:
    """Whether the kernel is a built-in one whose inputs are all matrices."""
    kernel = target.kernel
    if kernel.operands is None or kernels.find(kernel.name) is not kernel:
        return False
    specs = kernel.operands(**dict.fromkeys(kernel.dims, 1), **target.flags)
    return all(len(each.shape) == 2 or each.content != "random" for each in specs)
