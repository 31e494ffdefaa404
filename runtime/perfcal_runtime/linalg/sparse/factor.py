"""`sparse_factor` and `SparseFactor`: running a factorisation or a solve, and refining it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike, NDArray

from perfcal_runtime.core.handles import Handle
from perfcal_runtime.core.parts import Data, HandleList, Parts
from perfcal_runtime.core.registry import stand_in
from perfcal_runtime.errors import InputError, TaskError
from perfcal_runtime.linalg.arguments import as_array, dimensions, require_runtime, tile_size
from perfcal_runtime.linalg.elementwise import CHECK
from perfcal_runtime.linalg.graph import TaskGraph
from perfcal_runtime.linalg.sparse.analysis import Analysis, analyse, default_tile
from perfcal_runtime.linalg.sparse.equilibration import (
    backward_errors,
    componentwise_errors,
    residuals,
    unit_scales,
)
from perfcal_runtime.linalg.sparse.matrices import (
    Sparse,
    Symmetric,
    as_symmetric,
    on_pattern,
    stored_pattern,
    with_new_values,
)
from perfcal_runtime.linalg.sparse.numeric import PivotError
from perfcal_runtime.linalg.sparse.ordering import find_ordering
from perfcal_runtime.linalg.sparse.task_graph import ReusableGraph
from perfcal_runtime.runtime import Runtime, session_of

MAX_REFINEMENTS = 10
#: Backward errors, in units of eps: one that needs no refinement, and the least that is refused.
_GOOD, _REFUSED = 4, 40
_START_AGAIN = "factorise it with sparse_factor"

Array = NDArray[Any]


def sparse_factor(
    runtime: Runtime,
    a: Sparse | str | os.PathLike[str],
    *,
    method: str = "cholesky",
    tile: int | None = None,
) -> SparseFactor:
    """Order and factorise a sparse symmetric or Hermitian matrix, and wait for the result.

    a: a SciPy sparse matrix with both triangles, or a Matrix Market or Harwell-Boeing file.
    method: `cholesky`, or `ldlt` for a matrix that is indefinite or complex symmetric.
    tile: the most columns in one panel.

    Cholesky raises `numpy.linalg.LinAlgError`, with the index, if `a` is not positive definite.
    """
    require_runtime(runtime)
    size = default_tile(runtime) if tile is None else tile_size(tile)
    problem = as_symmetric(a, method)
    return SparseFactor(runtime, analyse(runtime, problem, find_ordering(problem.matrix), size))


class SparseFactor:
    """A sparse factorisation, as `sparse_factor` gives it. It outlives its runtime.

    shape, dtype: those of the matrix, as it was factorised.
    nnz: the entries of L, with its diagonal, and without the zeros that pad supernodes.
    replaced_pivots: the indices at which `ldlt` met a pivot too small to divide by.
    """

    def __init__(self, runtime: Runtime, analysis: Analysis) -> None:
        self._runtime, self._analysis = runtime, analysis
        self.shape: tuple[int, int] = analysis.problem.matrix.shape
        self.dtype: np.dtype[Any] = analysis.problem.matrix.dtype
        self._store = self._new_store(analysis)
        self._factorise(analysis, analysis.problem, analysis.problem.matrix.data)

    def __repr__(self) -> str:
        method = self._analysis.problem.method
        return f"<sparse {method} factor of order {self.shape[0]}, {self.nnz} {self.dtype} entries>"

    def refactor(self, a: Sparse | str | os.PathLike[str]) -> None:
        """Factorise in place a matrix of the same pattern, with the same ordering and task graph.

        It may have zeros where the first matrix had none, and is converted to the factor's
        precision. If it is refused, or is not positive definite, the factor stays as it was.
        """
        first = analysis = self._analysis
        before = self._problem
        problem = with_new_values(analysis.problem, analysis.mirrors, a) or self._like_the_first(
            as_symmetric(a, analysis.problem.method)
        )
        aligned = on_pattern(problem.matrix, analysis.problem.matrix)
        if isinstance(aligned, tuple):
            analysis = self._analysis_with_stored_zeros(problem)
            aligned = analysis.problem.matrix
        try:
            self._factorise(analysis, problem, aligned.data)
        except LinAlgError:
            if before is not None:
                old: Sparse = on_pattern(before.matrix, first.problem.matrix)
                self._factorise(first, before, old.data)
            raise

    def _like_the_first(self, problem: Symmetric) -> Symmetric:
        """The problem in the factor's precision, if the factor's form can hold it."""
        matrix, first, source = problem.matrix, self._analysis.problem, problem.source
        if matrix.shape != self.shape:
            found, needed = dimensions(matrix.shape), dimensions(self.shape)
            raise InputError(f"{source} is {found}, and the factor is {needed}: {_START_AGAIN}")
        is_complex = matrix.dtype.kind == "c" and matrix.data.imag.any()
        if is_complex and (self.dtype.kind != "c" or problem.hermitian != first.hermitian):
            kind = "Hermitian" if problem.hermitian else "complex symmetric"
            raise InputError(f"{source} is {kind}, unlike the first matrix: {_START_AGAIN}")
        if matrix.dtype == self.dtype:
            return problem
        with np.errstate(all="ignore"):
            converted = (matrix if is_complex else matrix.real).astype(self.dtype)
        if not (np.isfinite(converted.data).all() and converted.data.all()):
            fault = f"{source} has entries too large or too small for {self.dtype}"
            raise InputError(f"{fault}: {_START_AGAIN}")
        return replace(problem, matrix=converted)

    def _analysis_with_stored_zeros(self, problem: Symmetric) -> Analysis:
        """The first analysis left out the zeros that its matrix stored. This one has them all."""
        first = self._analysis.problem
        aligned = on_pattern(problem.matrix, stored_pattern(first))
        if isinstance(aligned, tuple):
            raise InputError(
                f"{problem.source} has an entry at {problem.source.entry(*aligned)}, where the "
                f"first matrix stored none: {_START_AGAIN}"
            )
        wider = replace(first, matrix=aligned)
        return analyse(self._runtime, wider, find_ordering(aligned), self._analysis.tile)

    def _factorise(self, analysis: Analysis, problem: Symmetric, values: Array) -> None:
        """`values` are the problem's entries, as the matrix that was analysed stores them."""
        tables, session = analysis.graphs.tables, session_of(self._runtime)
        session.require_not_capturing("the sparse solver")
        self._problem: Symmetric | None = None  # until the factor is whole
        if analysis is not self._analysis:
            self._analysis, self._store = analysis, self._new_store(analysis)
        np.take(values, analysis.picks, out=tables.values)
        arrays, self._scales = [self._store], None
        if tables.form.with_diagonal:
            self._scales = unit_scales(problem.matrix)
            tables.scales[...] = self._scales[analysis.order] ** 2
            arrays.append(np.zeros(self.shape[0], bool))
        try:
            run(self._runtime, analysis.graphs.factorisation, [], arrays)
        except PivotError as error:
            raise problem.source.not_positive_definite(analysis.order[error.args[0]]) from None
        replaced = analysis.order[arrays[1]] if tables.form.with_diagonal else ()
        self.replaced_pivots = tuple(sorted(map(int, replaced)))
        self._problem, self.nnz = problem, analysis.nnz

    def _new_store(self, analysis: Analysis) -> Array:
        shape = (int(analysis.graphs.tables.layout.offsets[-1]),)
        is_simulated = session_of(self._runtime).executor.simulated
        return stand_in(shape, self.dtype) if is_simulated else np.empty(shape, self.dtype)

    @property
    def _factorised(self) -> Symmetric:
        if self._problem is None:
            raise InputError("the last refactor did not end, so call it again first")
        return self._problem

    def solve(self, b: ArrayLike) -> Array:
        """The x with `a @ x = b`, for a vector or a matrix b, in the factor's precision.

        After `ldlt` the solution is refined, and LinAlgError is raised if it stays inaccurate.
        """
        session_of(self._runtime).require_not_capturing("the sparse solver")
        given = as_array(b, "b", vector=True)
        if len(given) != self._factorised.matrix.shape[0]:
            raise InputError(f"b must have {self.shape[0]} rows, as a has, and has {len(given)}")
        sides = given[:, None] if given.ndim == 1 else given
        if sides.dtype.kind == "c" and self.dtype.kind != "c":
            parts = np.hsplit(self._solve(np.hstack([sides.real, sides.imag]), sides), 2)
            return np.asarray(parts[0] + 1j * parts[1]).reshape(given.shape)
        return self._solve(sides, sides).reshape(given.shape)

    def _solve(self, sides: Array, original: Array) -> Array:
        CHECK(original, name="b")
        with np.errstate(all="ignore"):
            b = sides.astype(self.dtype, copy=False)
            x = self._substitute(b)
            checked = session_of(self._runtime).compute_on_host(lambda: self._checked(x, b))
        return x if checked is None else checked

    def _checked(self, x: Array, b: Array) -> Array:
        """The solution, known to be finite, and refined if the factor is an LDL^T."""
        if not np.isfinite(x).all():
            raise LinAlgError(
                f"the solution overflows {self.dtype}: {self._factorised.source} is "
                "nearly singular, or it and b need scaling"
            )
        return self._refine(x, b) if x.size and self._scales is not None else x

    def _substitute(self, b: Array) -> Array:
        order, graphs = self._analysis.order, self._analysis.graphs
        ordered = np.asfortranarray(b[order])
        if b.size:
            run(self._runtime, graphs.solve(b.shape[1]), [self._store], [ordered])
        x = np.empty_like(ordered)
        x[order] = ordered
        return x

    def _refine(self, x: Array, b: Array) -> Array:
        """Iterative refinement. With no row exchanges the factor may be inexact.

        It goes on while either backward error is poor and halves. The componentwise one sees small
        parts of a solution, but never falls where entries should be zero, so it refuses nothing.
        """
        matrix, eps = self._factorised.matrix, np.finfo(self.dtype).eps
        good = _GOOD * eps

        def errors_of(x: Array, b: Array) -> Array:
            normwise = backward_errors(matrix, x, b, self._scales)
            return np.stack([normwise, componentwise_errors(matrix, x, b)]).clip(min=good)

        errors = errors_of(x, b)
        (poor,) = np.nonzero((errors > good).any(axis=0))
        for _ in range(MAX_REFINEMENTS):
            if not len(poor):
                break
            missing = residuals(matrix, x[:, poor], b[:, poor]).astype(self.dtype)
            tried = x[:, poor] + self._substitute(missing)
            before, found = errors[:, poor], errors_of(tried, b[:, poor])
            better = (found[0] < before[0]) | ((found[0] == before[0]) & (found[1] < before[1]))
            x[:, poor[better]], errors[:, poor[better]] = tried[:, better], found[:, better]
            poor = poor[better & (found < before / 2).any(axis=0) & (found > good).any(axis=0)]
        own_rounding = np.finfo(float).eps * np.diff(matrix.indptr).max()  # of a residual
        if not errors[0].max() <= _REFUSED * eps + own_rounding:
            raise self._inaccurate(errors[0].max())
        return x

    def _inaccurate(self, error: float) -> LinAlgError:
        source = self._factorised.source
        cause = "its pivots are small"
        if self.replaced_pivots:
            cause = f"the pivot at {source.index(self.replaced_pivots[0])} is zero, or nearly"
        return LinAlgError(
            f"{source} is singular or needs row exchanges: {cause}, and refinement leaves a "
            f"backward error of {error:.1e}. If it is not singular, use scipy.sparse.linalg.splu"
        )


def run(
    runtime: Runtime, graph: ReusableGraph, read: Sequence[Array], written: Sequence[Array]
) -> None:
    """Run a graph on these arrays, and wait. Once the runtime has closed, this thread runs it."""
    arrays = [*read, *written]
    session, dtype = session_of(runtime), arrays[0].dtype

    def data(handles: Sequence[Handle], work: Sequence[Handle]) -> list[Data]:
        parts = [Parts(session.data, *each) for each in zip(handles, graph.cuts, strict=True)]
        return [*parts, HandleList(work)]

    if not session.is_open:
        work = [Handle((size,), dtype) for size in graph.work_sizes]
        graph.prepared.run_here(data([Handle.of(array) for array in arrays], work))
        return
    handles = [session.data.borrow(array) for array in arrays]
    work = [runtime.register(shape=size, dtype=dtype) for size in graph.work_sizes]
    results = handles[len(read) :]
    with _dropping(runtime, handles + work):
        tasks = TaskGraph(runtime)
        tasks.submit_prepared(graph.prepared, data(handles, work))
        session.data.start_write_back([leaf for each in results for leaf in each.leaves()])
        error = tasks.wait()
        for handle in results:  # after a failure too, or a GPU's copy might land on the next factor
            with suppress(TaskError):
                runtime.unregister(handle)
        session.scheduler.require_running()
        if error is not None:
            raise error


@contextmanager
def _dropping(runtime: Runtime, handles: Sequence[Handle]) -> Iterator[None]:
    """On leaving, let go of those handles that are still registered."""
    try:
        yield
    finally:
        with suppress(TaskError):  # a runtime that has stopped has let go of everything
            for handle in handles:
                if handle.owner is not None or handle.children is not None:
                    runtime.unregister(handle, write_back=False)
