"""The sparse workloads: factorise the matrix of a file, and solve for a known vector."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from perfcal.workloads.problems import Inputs, Problem, Workload
from perfcal_runtime import InputError, Runtime
from perfcal_runtime.core.registry import stand_in
from perfcal_runtime.kernels.checks import uniform
from perfcal_runtime.linalg.sparse import numeric
from perfcal_runtime.linalg.sparse.analysis import analyse, default_tile
from perfcal_runtime.linalg.sparse.equilibration import backward_errors
from perfcal_runtime.linalg.sparse.factor import SparseFactor
from perfcal_runtime.linalg.sparse.io import read_matrix
from perfcal_runtime.linalg.sparse.matrices import Source, Symmetric, as_symmetric
from perfcal_runtime.linalg.sparse.ordering import Ordering, find_ordering
from perfcal_runtime.runtime import session_of


class SparseCholesky(Workload):
    name = "sparse"
    method = "cholesky"
    c_source = numeric.C_SOURCE

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        path = problem.matrix
        if path is None:
            raise InputError(f"{self.name} needs a matrix file, as in: {self.name} matrix.mtx")
        if problem.size is not None or problem.columns is not None:
            raise InputError(
                f"{self.name} takes its size from {path}: leave out --size and --columns"
            )
        matrix = read_matrix(path)
        if matrix.dtype.kind == "c" and self.dtype.kind != "c":
            raise InputError(f"{path} is complex: use --precision z or c")
        with np.errstate(over="ignore"):
            self._matrix = matrix.astype(self.dtype)
        if np.isfinite(matrix.data).all() and not np.isfinite(self._matrix.data).all():
            raise InputError(
                f"{path} has entries too large for {self.dtype}: use --precision d or z"
            )
        self._source = Source(path)
        self.shape = matrix.shape

    def inputs(self, seed: int) -> Inputs:
        return (self._matrix @ uniform(np.random.default_rng(seed), self.dtype, self.shape[0]),)

    def stand_ins(self) -> Inputs:
        return (stand_in(self.shape[:1], self.dtype),)

    def call(self, runtime: Runtime, inputs: Inputs, tile: int) -> Any:
        """The steps of `linalg.sparse_factor`. Simulations share one ordering, and time it."""
        ordered = session_of(runtime).compute_on_host(self._order)
        problem, elimination, seconds = ordered or self._ordered
        start = time.perf_counter()
        analysis = analyse(runtime, problem, elimination, tile)
        # The first timing stands, or its noise would decide between the trials of a tuning.
        self.serial_seconds = self.serial_seconds or seconds + time.perf_counter() - start
        with _as_bad_input():
            return SparseFactor(runtime, analysis).solve(*inputs)

    def residual(self, inputs: Inputs, result: Any) -> float:
        return float(backward_errors(self._matrix.tocsr(), result, inputs[0]))

    @property
    def flops(self) -> float:
        elimination = self._ordered[1]
        return (4 if self.dtype.kind == "c" else 1) * (elimination.flops + 4 * elimination.entries)

    @property
    def nbytes(self) -> int:
        return self._ordered[1].entries * self.dtype.itemsize

    @property
    def longest(self) -> int:
        """The factor's longest column, which bounds the width of a true supernode."""
        return int(self._ordered[1].counts.max(initial=0))

    @property
    def tolerance(self) -> float:
        """The greatest residual. It grows with the order, which bounds a row's length."""
        return float(10 * np.finfo(self.dtype).eps * max(self.shape[0], 16) ** 0.5)

    def pick_tile(self, runtime: Runtime, tile: int | None = None) -> int:
        """The tile asked for, or the default. Trying others would need an analysis for each."""
        return default_tile(runtime) if tile is None else tile

    @functools.cached_property
    def _ordered(self) -> tuple[Symmetric, Ordering, float]:
        return self._order()

    def _order(self) -> tuple[Symmetric, Ordering, float]:
        start = time.perf_counter()
        with _as_bad_input():
            problem = as_symmetric(self._matrix, self.method, self._source)
        return problem, find_ordering(problem.matrix), time.perf_counter() - start


class SparseLdlt(SparseCholesky):
    name = "sparse-ldlt"
    method = "ldlt"


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except np.linalg.LinAlgError as error:
        raise InputError(str(error)) from error
