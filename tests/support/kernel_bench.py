"""Runs a kernel on one worker, with each operand a tile inside a larger guarded array."""

from contextlib import contextmanager

import numpy as np

from perfcal_runtime import devices
from perfcal_runtime.codelets import Mode

GUARD = -77


class Bench:
    def __init__(self, spec, backend):
        self.spec, self.backend = spec, backend
        self.one_gpu = devices.open_memory(spec) if spec.kind == "cuda" else None

    def run(self, kernel, operands, *, order="F", **args):
        """The operands after the call. Fails if it wrote outside them, or to one that it reads."""
        orders = order * len(operands) if len(order) == 1 else order
        inside = [tuple(slice(2, 2 + n) for n in each.shape) for each in operands]
        frames = []
        for operand, where, layout in zip(operands, inside, orders, strict=True):
            frames.append(np.full([n + 5 for n in operand.shape], GUARD, operand.dtype, layout))
            frames[-1][where] = operand
        placed = [self._place(frame, layout) for frame, layout in zip(frames, orders, strict=True)]
        tiles = [frame[where] for frame, where in zip(placed, inside, strict=True)]
        self.backend.launch(lambda: kernel(*tiles, **args))()

        results = []
        for frame, there, where, mode in zip(frames, placed, inside, kernel.modes, strict=True):
            after = self._fetch(there)
            results.append(after[where].copy())
            if mode is not Mode.R:
                after[where] = frame[where]
            assert np.array_equal(after, frame, equal_nan=True), f"{kernel} wrote out of bounds"
        return results

    def _place(self, array, order):
        if self.one_gpu is None:
            return array.copy(order)
        placed = self.one_gpu.allocate(array.shape, array.dtype, order)
        self.one_gpu.copy(placed, array)
        return placed

    def _fetch(self, array):
        if self.one_gpu is None:
            return array
        host = np.empty(array.shape, array.dtype)
        self.one_gpu.copy(host, array)
        return host


@contextmanager
def bench_on(workers, blas=None):
    machine = devices.plan_workers(workers, blas=blas)
    with devices.blas_threads(machine), devices.open_backend(machine.workers[0]) as backend:
        yield Bench(machine.workers[0], backend)
