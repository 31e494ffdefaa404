"""Memory that is filled with random numbers once, and from which operands are cut."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from perfcal_runtime.devices.base import Array

#: Entries are this small so that, with `_DIAGONAL` on its diagonal, any tile that fits in memory
#: is positive definite and well conditioned, as a whole and as a triangle with or without it.
_SCALE, _DIAGONAL = 2.0**-7, 4.0
_CHUNK, _PLAY = 1024, 128
#: Tiles start on multiples of this many rows, and keep as many free below them for prefetchers.
_BAND = 32
_ALIGNMENT = 128


class Allocator(Protocol):
    """The part of `DeviceMemory` that the host has too."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], order: str) -> Array: ...

    def copy(self, target: Array, source: Array) -> None: ...


class HostMemory:
    """Pages lie on the NUMA node of the thread that first writes them."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], order: str) -> Array:
        return np.empty(shape, dtype, order="F" if order == "F" else "C")

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source)


def clone(memory: Allocator, array: Array) -> Array:
    """A contiguous copy of a host array in `memory`, in the same order."""
    order = "F" if array.ndim > 1 and array.strides[0] < array.strides[-1] else "C"
    made = memory.allocate(array.shape, array.dtype, order)
    memory.copy(made, array)
    return made


class Sweeper:
    """Pushes everything else out of the caches."""

    def __init__(self, memory: Allocator) -> None:
        self._memory = memory
        if isinstance(memory, HostMemory):
            self._buffers = [np.ones(min(2 * _last_level_bytes(), 2**27) // 8)]
        else:  # twice the largest L2 cache of today's GPUs
            self._buffers = [memory.allocate((2**23,), np.dtype(float), "C") for _ in range(2)]
            memory.copy(self._buffers[0], np.zeros(2**23))

    def __call__(self) -> None:
        if len(self._buffers) == 1:
            self._buffers[0][::8].sum()  # one word of each cache line
        else:
            self._memory.copy(self._buffers[1], self._buffers[0])


def _last_level_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(path.read_text().strip("K\n")) * 1024 for path in sizes), default=2**25)


def random_matrix(side: int, dtype: np.dtype[Any], seed: int) -> Array:
    real = np.finfo(dtype).dtype
    values = np.random.default_rng(seed).random(
        (side, side * dtype.itemsize // real.itemsize), real
    )
    return ((values - 0.5) * (2 * _SCALE)).view(dtype).T


class Noise:
    """A source of random entries of one type, at the speed of a copy."""

    def __init__(self, memory: Allocator, dtype: np.dtype[Any], seed: int) -> None:
        self.memory, self.dtype = memory, dtype
        self._offsets = random.Random(seed)
        self._block = clone(memory, random_matrix(_CHUNK + _PLAY, dtype, seed))

    def fill(self, matrix: Array) -> None:
        """Each chunk comes from another offset, or a large matrix would be singular."""
        rows, columns = matrix.shape
        for column in range(0, columns, _CHUNK):
            for row in range(0, rows, _CHUNK):
                height, width = min(_CHUNK, rows - row), min(_CHUNK, columns - column)
                top, left = divmod(self._offsets.randrange(_PLAY**2), _PLAY)
                source = self._block[top : top + height, left : left + width]
                self.memory.copy(matrix[row : row + height, column : column + width], source)

    def matrix(self, rows: int, columns: int) -> Array:
        made = self.memory.allocate((rows, columns), self.dtype, "F")
        self.fill(made)
        return made


class Stock(Protocol):
    """Hands out random column-major matrices, for one batch of calls at a time."""

    size: int  # it has room for the operands of any call whose dimensions go up to here

    def take(self, rows: int, columns: int) -> Array | None:
        """None if this batch has no room left."""

    def dominate(self, matrix: Array) -> None:
        """Make a square matrix positive definite, and its triangles well conditioned."""

    def give_back(self, matrix: Array, *, written: bool) -> None:
        """Undo `dominate`, or whatever was written."""

    def clear(self) -> None:
        """End the batch."""


@dataclass
class _Shelf:
    """Some columns of an arena, in which tiles of about that width lie below each other."""

    column: int
    columns: int
    row: int = 0  # the first free one


class Arena:
    """A stock on the host. Strided, it is one large matrix and hands out its tiles."""

    def __init__(self, noise: Noise, size: int, *, strided: bool) -> None:
        self.size = size
        self._noise, self._strided = noise, strided
        self._matrix = noise.matrix(*self.extent(size))
        self._flat = self._matrix.reshape(-1, order="F")
        self.clear()

    @staticmethod
    def extent(size: int) -> tuple[int, int]:
        """Rows and columns. Rows are an odd multiple of 16, far from a power of two."""
        rows = max(size + 8 * _BAND, min(2 * size, 2048) + 2 * _BAND, 512)
        return -(-rows // _BAND) * _BAND + _BAND // 2, 3 * size + 512

    def clear(self) -> None:
        self._used = 0  # elements if packed, and columns if strided
        self._shelves: list[_Shelf] = []

    def take(self, rows: int, columns: int) -> Array | None:
        if self._strided:
            return self._take_strided(rows, columns)
        start, size = self._used, rows * columns
        if start + size > self._flat.size:
            return None
        self._used += size + -size % _ALIGNMENT
        return self._flat[start : start + size].reshape((rows, columns), order="F")

    def _take_strided(self, rows: int, columns: int) -> Array | None:
        height, width = self._matrix.shape
        for shelf in reversed(self._shelves):
            if columns <= shelf.columns <= 2 * columns + _BAND and shelf.row + rows <= height:
                break
        else:
            if rows > height or self._used + columns > width:
                return None
            shelf = _Shelf(self._used, min(columns + -columns % _BAND, width - self._used))
            self._shelves.append(shelf)
            self._used += shelf.columns
        top, shelf.row = shelf.row, shelf.row + rows + -rows % _BAND + _BAND
        return self._matrix[top : top + rows, shelf.column : shelf.column + columns]

    def dominate(self, matrix: Array) -> None:
        np.fill_diagonal(matrix, _DIAGONAL)

    def give_back(self, matrix: Array, *, written: bool) -> None:
        self._noise.fill(matrix if written else np.einsum("ii->i", matrix)[:, None])


class GpuStock:
    """A stock on a GPU: packed matrices from its memory pool, as the runtime's tiles are."""

    def __init__(self, noise: Noise, size: int) -> None:
        self.size = size
        self._noise = noise
        corner = random_matrix(_CHUNK, noise.dtype, 0)
        np.fill_diagonal(corner, _DIAGONAL)
        self._corner = clone(noise.memory, corner)
        self.clear()

    def clear(self) -> None:
        self._room = math.prod(Arena.extent(self.size))

    def take(self, rows: int, columns: int) -> Array | None:
        if rows * columns > self._room:
            return None
        self._room -= rows * columns
        return self._noise.matrix(rows, columns)

    def dominate(self, matrix: Array) -> None:
        for start in range(0, len(matrix), _CHUNK):
            block = matrix[start : start + _CHUNK, start : start + _CHUNK]
            self._noise.memory.copy(block, self._corner[: len(block), : len(block)])

    def give_back(self, matrix: Array, *, written: bool) -> None:
        """The matrix is not used again."""
