"""The matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from perfcal_runtime.core.platform import Worker
from perfcal_runtime.errors import InputError
from perfcal_runtime.kernels import PRECISIONS
from perfcal_runtime.linalg.arguments import (
    dimensions,
    flag,
    require_few_tasks,
    scalar,
    working_dtype,
)
from perfcal_runtime.linalg.dense.tile_tasks import add_gemms
from perfcal_runtime.linalg.elementwise import SCALE, ZERO
from perfcal_runtime.linalg.grid import Grid, Pair, tile_count
from perfcal_runtime.linalg.job import Job, Operand, is_row_major
from perfcal_runtime.linalg.operands import (
    Matrix,
    as_operand,
    as_operand_or_vector,
    as_result,
    tile_for,
)
from perfcal_runtime.linalg.tiled import TiledMatrix
from perfcal_runtime.runtime import Runtime, session_of
from perfcal_runtime.simulation.autotune import SMALLEST, candidate_tiles

Triple = tuple[int, int, int]  # along m, n and k

_LARGEST_TILE = 2048


def matmul(runtime: Runtime, a: Matrix, b: Matrix, *, tile: int | None = None) -> Any:
    """The product `a @ b`. Either may be a vector."""
    left, is_row = as_operand_or_vector(runtime, a, "a", row=True)
    right, is_column = as_operand_or_vector(runtime, b, "b")
    result = _multiply(runtime, Product.checked(left, right), tile)
    product = as_result(result, vector=is_row or is_column)
    return product[0] if is_row and is_column else product


def gemm(
    runtime: Runtime,
    a: Matrix,
    b: Matrix,
    c: Matrix | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    transa: str = "N",
    transb: str = "N",
    tile: int | None = None,
) -> Any:
    """`alpha op(a) op(b) + beta c`, written into `c` if there is one, and returned.

    transa, transb: N, T for the transpose, or C for the conjugate transpose.
    """
    product = Product.checked(*as_operands(runtime, a, b, c), alpha, beta, transa, transb)
    return as_result(_multiply(runtime, product, tile), c)


def as_operands(
    runtime: Runtime, a: Matrix, b: Matrix, c: Matrix | None = None
) -> tuple[Operand, Operand, Operand | None]:
    if c is not None and not isinstance(c, np.ndarray | TiledMatrix):
        raise InputError(f"c is updated in place, so it must be an array, not {type(c).__name__}")
    left, right = as_operand(runtime, a, "a"), as_operand(runtime, b, "b")
    return left, right, None if c is None else as_operand(runtime, c, "c")


@dataclass(frozen=True)
class Product:
    """The arguments of one gemm, found to fit together."""

    a: Operand
    b: Operand
    c: Operand | None
    alpha: complex
    beta: complex
    transa: str
    transb: str
    dtype: np.dtype[Any]
    sizes: Triple

    @classmethod
    def checked(
        cls,
        a: Operand,
        b: Operand,
        c: Operand | None = None,
        alpha: object = 1,
        beta: object = 0,
        transa: object = "N",
        transb: object = "N",
    ) -> Self:
        flags = flag("transa", transa, "NTC"), flag("transb", transb, "NTC")
        scalars = scalar("alpha", alpha), scalar("beta", beta)
        (m, k), (depth, n) = _op(a.shape, flags[0]), _op(b.shape, flags[1])
        if k != depth:
            raise InputError(
                f"cannot multiply {m} x {k} by {depth} x {n}: the first needs as many columns "
                "as the second has rows"
            )
        dtype = working_dtype(a.dtype, b.dtype)
        if any(each.imag for each in scalars):
            dtype = np.promote_types(dtype, np.complex64)
        if c is not None:
            _require_output(c, (m, n), dtype)
        elif scalars[1]:
            raise InputError(f"beta is {beta!r}, but there is no c for it to scale: pass c")
        return cls(a, b, c, *scalars, *flags, dtype if c is None else c.dtype, (m, n, k))

    @property
    def operands(self) -> list[Operand]:
        return [self.a, self.b] if self.c is None else [self.a, self.b, self.c]

    @property
    def row_major(self) -> bool:
        """Whether the result is stored by rows."""
        return all(map(is_row_major, [self.a, self.b] if self.c is None else [self.c]))

    def output(self, job: Job, steps: Triple, label: str = "") -> Grid:
        if self.c is None:
            return job.new(self.sizes[:2], self.dtype, steps[:2], self.row_major)
        if not job.can_write(self.c):
            raise InputError(f"c{label} is read-only or a broadcast, and cannot take the result")
        if job.overwrites(self.c):
            raise InputError(f"c{label} shares memory with an earlier c: give each its own")
        return job.in_place(self.c, f"c{label}" if self.beta else None, steps[:2])

    def factors(self, job: Job, steps: Triple, c: Grid, label: str = "") -> tuple[Grid, Grid]:
        """op(a) and op(b)."""
        m, n, k = steps
        a = job.readable(self.a, f"a{label}", self.dtype, _op((m, k), self.transa))
        b = job.readable(self.b, f"b{label}", self.dtype, _op((k, n), self.transb))
        return job.expressible(a.op(self.transa), c), job.expressible(b.op(self.transb), c)

    def add_tasks(self, job: Job, a: Grid, b: Grid, c: Grid) -> None:
        (i, j), graph = c.positions(), job.graph
        if self.sizes[2] == 0 and self.beta:
            graph.add(SCALE, c[i, j], args={"factor": self.beta})
        elif self.sizes[2] == 0:
            graph.add(ZERO, c[i, j])
        elif a.counts[1] == 1:
            add_gemms(graph, (a, b, c), (i, j, 0), self.alpha, self.beta)
        else:
            tile, k = np.divmod(np.arange(len(i) * (a.counts[1] - 1)), a.counts[1] - 1)
            with graph.interleaved():
                add_gemms(graph, (a, b, c), (i, j, 0), self.alpha, self.beta, np.arange(len(i)))
                add_gemms(graph, (a, b, c), (i[tile], j[tile], k + 1), self.alpha, 1, tile)
        job.keep(c)


def product_steps(sizes: Triple, tile: int) -> Triple:
    """The block of each task. Axes shorter than a tile lengthen the others, by whole tiles."""
    steps, volume = [tile] * 3, float(tile**3)
    for done, axis in enumerate(sorted(range(3), key=sizes.__getitem__)):
        steps[axis] *= max(1, int(volume ** (1 / (3 - done)) / tile + 1e-9))
        volume /= max(1, min(sizes[axis], steps[axis]))
    return steps[0], steps[1], steps[2]


def product_tasks(sizes: Triple, steps: Triple) -> int:
    m, n, k = map(tile_count, sizes, steps)
    return m * n * max(k, 1)


def product_tile(runtime: Runtime, product: Product, tile: int | None) -> int:
    # Only whether the scalars are zero or complex bears on the time.
    alpha, beta = (1j if product.dtype.kind == "c" else 1), int(product.beta != 0)
    flags = {"transa": product.transa, "transb": product.transb}
    guess = _coarse_tile(product.sizes, session_of(runtime).workers) if tile is None else None
    return tile_for(runtime, tile, gemm, product.operands, guess, alpha=alpha, beta=beta, **flags)


def _coarse_tile(sizes: Triple, workers: Sequence[Worker]) -> int | None:
    """The largest tile that equal workers can share evenly, if there is one.

    A product has no long critical path, and the larger the tile, the less BLAS spends on packing.
    """
    if len({worker.device for worker in workers}) > 1:
        return None
    count = len(workers)
    for tile in candidate_tiles(max(*sizes, 1)):
        steps = product_steps(sizes, tile)
        chains = tile_count(sizes[0], steps[0]) * tile_count(sizes[1], steps[1])
        even = chains >= 2 * count - 1 and chains >= 0.94 * count * tile_count(chains, count)
        if even and tile <= _LARGEST_TILE:
            return tile if tile >= 2 * SMALLEST else None
    return None


def _multiply(runtime: Runtime, product: Product, tile: int | None) -> Operand:
    size = product_tile(runtime, product, tile)
    tiled = any(isinstance(each, Grid) for each in product.operands)
    steps = (size, size, size) if tiled else product_steps(product.sizes, size)
    require_few_tasks(product_tasks(product.sizes, steps), size)
    with Job(runtime, product.operands) as job:
        c = product.output(job, steps)
        a, b = product.factors(job, steps, c)
        job.end_checks()
        product.add_tasks(job, a, b, c)
    return job.result(c)


def _require_output(c: Operand, shape: Pair, dtype: np.dtype[Any]) -> None:
    if c.shape != shape:
        raise InputError(f"the product is {dimensions(shape)}, but c is {dimensions(c.shape)}")
    if c.dtype not in PRECISIONS.values() or not np.can_cast(dtype, c.dtype, "same_kind"):
        raise InputError(f"c is {c.dtype} and cannot take the product: make it {dtype}")


def _op(shape: Sequence[int], trans: str) -> Pair:
    return (shape[0], shape[1]) if trans == "N" else (shape[1], shape[0])
