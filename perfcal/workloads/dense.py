"""The dense workloads, on random column-major matrices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfcal.workloads.problems import Inputs, Problem, Workload, whole_number
from perfcal_runtime import InputError, Runtime, devices, linalg
from perfcal_runtime.core.registry import stand_in
from perfcal_runtime.kernels.checks import relative_error, uniform
from perfcal_runtime.kernels.qr import geqrt_flops
from perfcal_runtime.linalg.arguments import require_few_tasks
from perfcal_runtime.linalg.dense.gemm import Product, product_steps, product_tasks, product_tile
from perfcal_runtime.linalg.dense.geqrf import count_qr_tasks
from perfcal_runtime.linalg.dense.potrf import cholesky_tasks
from perfcal_runtime.runtime import SessionRuntime
from perfcal_runtime.session import threaded_session

#: Rows or columns. BLAS counts them in 32 bits, and NumPy the bytes of a matrix in 64.
MAX_SIZE = 500_000_000
#: Up to this size a residual is exact. Past it, it is that of `PROBES` random vectors.
EXACT_SIZE, PROBES = 256, 16


class Dense(Workload):
    arguments = 1  # matrices that the call takes
    rectangular = False

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.matrix is not None:
            raise InputError(f"{self.name} makes its own matrix: leave out {problem.matrix}")
        if problem.size is None:
            raise InputError(f"{self.name} needs a size, such as --size 4096")
        if problem.columns is not None and not self.rectangular:
            raise InputError(f"the matrices of {self.name} are square: leave out --columns")
        rows = whole_number("size", problem.size)
        columns = rows if problem.columns is None else whole_number("columns", problem.columns)
        if max(rows, columns) > MAX_SIZE:
            raise InputError(f"{max(rows, columns):,} is too large: the limit is {MAX_SIZE:,}")
        self.shape = rows, columns
        self._weight = 4 if self.dtype.kind == "c" else 1

    def inputs(self, seed: int) -> Inputs:
        rng = np.random.default_rng(seed)
        return tuple(uniform(rng, self.dtype, *self.shape) for _ in range(self.arguments))

    def stand_ins(self) -> Inputs:
        return tuple(stand_in(self.shape, self.dtype) for _ in range(self.arguments))

    @property
    def nbytes(self) -> int:
        return (self.arguments + 1) * math.prod(self.shape) * self.dtype.itemsize

    @property
    def output_bytes(self) -> int:
        return self.nbytes - self.arguments * math.prod(self.shape) * self.dtype.itemsize

    def _probes(self) -> NDArray[Any]:
        columns = self.shape[1]
        if self.longest <= EXACT_SIZE or columns <= PROBES:
            return np.eye(columns, dtype=self.dtype)
        return np.asarray(uniform(np.random.default_rng(columns), self.dtype, columns, PROBES))


class Gemm(Dense):
    name = "gemm"
    arguments = 2

    def call(self, runtime: Runtime, inputs: Inputs, tile: int) -> Any:
        return linalg.matmul(runtime, *inputs, tile=tile)

    def residual(self, inputs: Inputs, result: Any) -> float:
        (a, b), x = inputs, self._probes()
        return relative_error(result @ x, a @ (b @ x))

    @property
    def flops(self) -> float:
        return 2.0 * self._weight * self.longest**3

    def pick_tile(self, runtime: Runtime, tile: int | None = None) -> int:
        return product_tile(runtime, Product.checked(*self.stand_ins()), tile)

    def require_tile(self, tile: int) -> None:
        sizes = (self.longest,) * 3
        require_few_tasks(product_tasks(sizes, product_steps(sizes, tile)), tile)


class Cholesky(Dense):
    name = "cholesky"

    def inputs(self, seed: int) -> Inputs:
        """A positive definite matrix whose diagonal is only just large enough.

        The eigenvalues of a random Hermitian matrix lie within 0.82 sqrt(n) of zero. A diagonal of
        n, the usual choice, would hide wrong entries elsewhere from the residual.
        """
        (a,), order = super().inputs(seed), self.longest
        for first in range(0, order, 64):
            block, after = slice(first, first + 64), slice(first + 64, None)
            a[block, after] = a[after, block].conj().T
            below = np.tril(a[block, block], -1)
            a[block, block] = below + below.conj().T
        np.fill_diagonal(a, 1 + 1.5 * math.sqrt(order))
        return (a,)

    def call(self, runtime: Runtime, inputs: Inputs, tile: int) -> Any:
        return linalg.cholesky(runtime, *inputs, tile=tile)

    def residual(self, inputs: Inputs, result: Any) -> float:
        x = self._probes()
        return relative_error(result @ (result.T @ x.conj()).conj(), inputs[0] @ x)

    @property
    def flops(self) -> float:
        return self._weight * self.longest**3 / 3

    def require_tile(self, tile: int) -> None:
        require_few_tasks(cholesky_tasks(self.longest, tile), tile)


class Qr(Dense):
    name = "qr"
    rectangular = True

    def call(self, runtime: Runtime, inputs: Inputs, tile: int) -> Any:
        return linalg.qr(runtime, *inputs, tile=tile)

    def residual(self, inputs: Inputs, result: Any) -> float:
        x, r = self._probes(), result.r
        padded = np.zeros((self.shape[0], x.shape[1]), self.dtype, order="F")
        padded[: len(r)] = r @ x
        # A runtime of its own keeps the check out of the run's trace, counts and history.
        with SessionRuntime(threaded_session(devices.plan_workers({"cpu": 1}))) as runtime:
            product = linalg.apply_q(runtime, result, padded, overwrite=True)
        return relative_error(product, inputs[0] @ x)

    @property
    def flops(self) -> float:
        return self._weight * float(geqrt_flops(*self.shape))

    @property
    def nbytes(self) -> int:
        return super().nbytes * 3 // 2  # with R

    def require_tile(self, tile: int) -> None:
        require_few_tasks(count_qr_tasks(self.shape, tile), tile)
