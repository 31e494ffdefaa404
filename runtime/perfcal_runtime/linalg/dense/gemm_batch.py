"""Batched gemm: many products of different sizes in one graph, each split as the model advises.

In each round, every product whose pieces take more than half as long as the longest piece has the
longer of m and n halved. The round whose pieces end soonest under list scheduling wins. Splitting
gains balance, and loses to less efficient kernels, more transfers and the cost of each task.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from perfcal_runtime import kernels
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.errors import InputError
from perfcal_runtime.linalg.arguments import (
    MAX_TASKS,
    require_runtime,
)
from perfcal_runtime.linalg.dense.gemm import Product, Triple, as_operands, product_tasks
from perfcal_runtime.linalg.job import Job
from perfcal_runtime.linalg.operands import (
    Matrix,
    as_result,
    given_tile,
)
from perfcal_runtime.runtime import Runtime, session_of

#: Pieces for each worker that splitting may add. Finer ones cannot improve the balance.
MAX_PIECES = 64
#: A finer split must promise this share of the time.
LEAST_GAIN = 0.01
#: The runtime's cost for each task, where no model gives it.
TASK_SECONDS = 2e-5
_ALIGNMENT = 16
MAX_PRODUCTS = 200_000


class Piece(NamedTuple):
    best: float
    seconds: tuple[float, ...]  # on each worker, transfers included; infinite where it cannot run


class Splitter:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._platform = platform = session_of(runtime).platform
        devices = [platform.overheads(worker.spec) for worker in platform.workers]
        self._overhead = max(each.task_seconds for each in devices) or TASK_SECONDS
        self._known: dict[tuple[object, ...], Piece] = {}

    def steps(self, products: Sequence[Product]) -> list[Triple]:
        """The block along m, n and k for each product. k is never split."""
        steps = best = [
            (max(m, 1), max(n, 1), max(k, 1)) for m, n, k in (p.sizes for p in products)
        ]
        least, limit = math.inf, len(products) + MAX_PIECES * len(self._platform.workers)
        while True:
            pieces = [list(self._pieces(*each)) for each in zip(products, steps, strict=True)]
            every = [piece for each in pieces for piece in each]
            if len(every) > limit and least < math.inf:
                return best
            if (seconds := self._makespan(every)) < least * (1 - LEAST_GAIN):
                best, least = steps, seconds
            longest = max((piece.best for piece in every), default=0.0)
            finer = [
                _halved(step) if each and each[0].best >= longest / 2 else step
                for step, each in zip(steps, pieces, strict=True)
            ]
            if finer == steps or longest < 4 * self._overhead:
                return best
            steps = finer

    def _pieces(self, product: Product, step: Triple) -> Iterator[Piece]:
        m, n, k = product.sizes
        for i in range(0, m, step[0]):
            for j in range(0, n, step[1]):
                sizes = min(step[0], m - i), min(step[1], n - j), k
                key = (product.dtype, sizes)
                if key not in self._known:
                    self._known[key] = self._cost(product, sizes)
                yield self._known[key]

    def _cost(self, product: Product, sizes: Triple) -> Piece:
        m, n, k = sizes
        operands = [Handle(shape, product.dtype) for shape in ((m, k), (n, k), (m, n))]
        nbytes = sum(each.nbytes for each in operands)
        with session_of(self._runtime).executor.lock:
            kernel = kernels.for_dtype("gemm", product.dtype)
            call = session_of(self._runtime).predictor.call(kernel, operands, {})
        host, seconds = self._platform.host, []
        for worker in self._platform.workers:
            memory = worker.memory
            if worker not in call.workers or nbytes > memory.capacity:
                seconds.append(math.inf)
            else:
                moving = 0.0 if memory is host else memory.seconds_from(host, nbytes)
                seconds.append(call.best(worker.device).prior() + moving + self._overhead)
        return Piece(min(seconds), tuple(seconds))

    def _makespan(self, pieces: list[Piece]) -> float:
        """Longest first, each on the worker that ends it soonest."""
        free = [0.0] * len(self._platform.workers)
        for piece in sorted(pieces, reverse=True):
            ends = [start + seconds for start, seconds in zip(free, piece.seconds, strict=True)]
            free[ends.index(min(ends))] = min(ends)
        return max(*free, len(pieces) * self._overhead)  # one interpreter makes every call


def _halved(step: Triple) -> Triple:
    m, n, k = step
    half = -(-max(m, n) // 2)
    if half > 4 * _ALIGNMENT:
        half += -half % _ALIGNMENT  # BLAS is quickest on whole blocks of registers
    return (half, n, k) if m > n else (m, half, k)


def gemm_batch(
    runtime: Runtime,
    products: Iterable[Sequence[Matrix]],
    *,
    alpha: complex | Sequence[complex] = 1,
    beta: complex | Sequence[complex] = 0,
    transa: str | Sequence[str] = "N",
    transb: str | Sequence[str] = "N",
) -> list[Any]:
    """`gemm` for each `(a, b)` or `(a, b, c)`. The model decides how far each is split.

    Each option is one value for all, or a list with one for each product. Every product sees its
    `a` and `b` as they were before the batch.
    """
    require_runtime(runtime)
    given = list(products)
    if len(given) > MAX_PRODUCTS:
        raise InputError(f"{len(given):,} products are over the limit of {MAX_PRODUCTS:,} a batch")
    options = {"alpha": alpha, "beta": beta, "transa": transa, "transb": transb}
    columns = [_for_each(name, value, len(given)) for name, value in options.items()]
    checked = [
        _checked(runtime, *each) for each in zip(range(len(given)), given, *columns, strict=True)
    ]
    steps = _steps(runtime, checked)
    labels = [f" of product {index}" for index in range(len(given))]
    with Job(runtime, [operand for each in checked for operand in each.operands]) as job:
        plans = list(zip(checked, steps, labels, strict=True))
        outputs = [product.output(job, step, label) for product, step, label in plans]
        factors = [
            product.factors(job, step, c, label)
            for (product, step, label), c in zip(plans, outputs, strict=True)
        ]
        job.end_checks()
        for product, (a, b), c in zip(checked, factors, outputs, strict=True):
            product.add_tasks(job, a, b, c)
    return [as_result(job.result(c), *each[2:]) for c, each in zip(outputs, given, strict=True)]


def _for_each(name: str, value: Any, count: int) -> list[object]:
    if not isinstance(value, list | tuple | np.ndarray) or getattr(value, "ndim", 1) == 0:
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} has {len(value)} values for {count} products: give one for each")
    return list(value)


def _checked(runtime: Runtime, index: int, matrices: Sequence[Matrix], *options: object) -> Product:
    if not isinstance(matrices, list | tuple) or len(matrices) not in (2, 3):
        raise InputError(f"product {index} must be a tuple (a, b) or (a, b, c)")
    try:
        product = Product.checked(*as_operands(runtime, *matrices), *options)
        given_tile(None, product.operands)
    except InputError as error:
        raise InputError(f"product {index}: {error}") from None
    return product


def _steps(runtime: Runtime, products: Sequence[Product]) -> list[Triple]:
    """A product with a tiled operand keeps its tiles."""
    tiles = [given_tile(None, product.operands) for product in products]
    free = [product for product, tile in zip(products, tiles, strict=True) if tile is None]
    split = iter(Splitter(runtime).steps(free))
    steps = [next(split) if tile is None else (tile, tile, tile) for tile in tiles]
    tasks = sum(map(product_tasks, [product.sizes for product in products], steps))
    if tasks > MAX_TASKS:
        raise InputError(f"the batch makes {tasks:,} tasks, over the limit of {MAX_TASKS:,}")
    return steps
