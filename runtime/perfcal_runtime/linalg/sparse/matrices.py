"""Turns what the caller has into a matrix that is known to be finite and symmetric."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from numpy.linalg import LinAlgError
from numpy.typing import NDArray

from perfcal_runtime.errors import InputError
from perfcal_runtime.linalg.arguments import require_square, working_dtype
from perfcal_runtime.linalg.sparse.io import read_matrix

METHODS = ("cholesky", "ldlt")
#: Mirrored entries may differ by this many roundings, as they do after a product or an assembly.
ROUNDINGS = 100

#: A SciPy sparse array or matrix.
Sparse = Any


@dataclass(frozen=True)
class Source:
    """How messages name a matrix and its entries. A file counts from 1."""

    path: Path | None = None

    def __str__(self) -> str:
        return "a" if self.path is None else str(self.path)

    def index(self, index: int) -> str:
        return f"index {index}" + ("" if self.path is None else f" (row {index + 1} of the file)")

    def entry(self, row: int, column: int) -> str:
        base = 0 if self.path is None else 1
        return f"row {row + base}, column {column + base}"

    def not_positive_definite(self, index: int) -> LinAlgError:
        return LinAlgError(
            f"{self} is not positive definite at {self.index(index)}: "
            "if it is meant to be indefinite, factorise it with ldlt"
        )


@dataclass(frozen=True)
class Symmetric:
    """Both triangles in CSR, with no explicit zero. The upper one mirrors the lower exactly."""

    matrix: Sparse
    method: str
    hermitian: bool  # false only for a complex matrix that equals its plain transpose
    source: Source
    #: The rows and the columns of the zeros that the caller's matrix stored.
    stored_zeros: tuple[NDArray[Any], NDArray[Any]]


def as_symmetric(a: object, method: object, source: Source | None = None) -> Symmetric:
    if not isinstance(method, str) or method.lower() not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    method = method.lower()
    if isinstance(a, str | os.PathLike):
        source = Source(Path(a))
        a = read_matrix(Path(a))
    source = source or Source()
    matrix, stored_zeros = _compressed(a, method, source)
    _require_finite(matrix, source)
    hermitian = _is_hermitian(matrix, method, source)
    below = scipy.sparse.tril(matrix, -1, format="csr")
    diagonal = matrix.diagonal().real if hermitian else matrix.diagonal()
    whole = below + (below.conj() if hermitian else below).T + _diagonal_matrix(diagonal)
    whole = scipy.sparse.csr_array(whole, dtype=matrix.dtype)
    whole.eliminate_zeros()
    whole.sort_indices()
    return Symmetric(whole, method, hermitian, source, stored_zeros)


def with_new_values(first: Symmetric, mirrors: NDArray[Any], a: Sparse) -> Symmetric | None:
    """`as_symmetric` at a tenth of the cost, for a matrix that is stored just as the first one is.

    `mirrors` holds the position of each entry's mirror image. None for any other matrix, and for
    one that has a zero, or is not finite and exactly symmetric.
    """
    known = first.matrix
    if not scipy.sparse.issparse(a) or a.format not in ("csr", "csc") or a.dtype != known.dtype:
        return None
    if a.shape != known.shape or not _has_pattern_of(a, known):
        return None
    mirrored = a.data[mirrors]
    is_symmetric = np.array_equal(a.data, mirrored.conj() if first.hermitian else mirrored)
    if not (is_symmetric and np.isfinite(mirrored).all() and mirrored.all()):
        return None
    values = mirrored if a.format == "csc" else a.data.copy()
    matrix = scipy.sparse.csr_array((values, known.indices, known.indptr), known.shape)
    return replace(first, matrix=matrix, source=Source())


def mirror_positions(matrix: Sparse) -> NDArray[Any]:
    """For each entry of a CSR matrix whose pattern is symmetric, where its mirror image lies."""
    arrays = np.arange(matrix.nnz), matrix.indices, matrix.indptr
    return np.asarray(scipy.sparse.csr_array(arrays, matrix.shape).tocsc().data)


def _has_pattern_of(a: Sparse, other: Sparse) -> bool:
    return np.array_equal(a.indptr, other.indptr) and np.array_equal(a.indices, other.indices)


def on_pattern(matrix: Sparse, pattern: Sparse) -> Sparse | tuple[int, int]:
    """The matrix with the entries that another one stores, or else a place where it has one more.

    Both are in CSR, with sorted rows.
    """
    if _has_pattern_of(matrix, pattern):
        return matrix
    own, others = _keys(matrix), _keys(pattern)
    places = others.searchsorted(own)
    outside = np.append(others, -1)[places] != own
    if outside.any():
        return divmod(int(own[outside.argmax()]), matrix.shape[1])
    values = np.zeros(pattern.nnz, matrix.dtype)
    values[places] = matrix.data
    return scipy.sparse.csr_array((values, pattern.indices, pattern.indptr), pattern.shape)


def stored_pattern(problem: Symmetric) -> Sparse:
    """A matrix with an entry wherever the caller's matrix, or its transpose, stored one."""
    entries, (rows, columns) = problem.matrix.tocoo(), problem.stored_zeros
    places = np.r_[entries.row, rows, columns], np.r_[entries.col, columns, rows]
    return scipy.sparse.csr_array((np.ones(len(places[0]), bool), places), entries.shape)


def _keys(matrix: Sparse) -> NDArray[np.int64]:
    rows = np.repeat(np.arange(matrix.shape[0], dtype=np.int64), np.diff(matrix.indptr))
    return np.asarray(rows * matrix.shape[1] + matrix.indices)


def row_maxima(matrix: Sparse, values: NDArray[Any]) -> NDArray[Any]:
    """The greatest in each row of a CSR matrix's pattern, filled with these magnitudes."""
    maxima = np.zeros(matrix.shape[0], values.dtype)
    filled = np.diff(matrix.indptr) > 0
    maxima[filled] = np.maximum.reduceat(values, matrix.indptr[:-1][filled])
    return maxima


def _diagonal_matrix(values: NDArray[Any]) -> Sparse:
    places = np.arange(len(values))
    return scipy.sparse.csr_array((values, (places, places)), shape=(len(values),) * 2)


def _compressed(a: Sparse, method: str, source: Source) -> tuple[Sparse, tuple[Any, Any]]:
    """The matrix in CSR with no stored zero, and the rows and columns of those that it had."""
    if not scipy.sparse.issparse(a):
        raise InputError(
            f"a must be a SciPy sparse matrix or the path of a file, not {type(a).__name__}: "
            "convert it with scipy.sparse.csr_array"
        )
    if a.ndim != 2:
        raise InputError(f"a must be a matrix, and has shape {a.shape}")
    require_square(a.shape, str(source))
    entries = a.tocoo()
    values = entries.data.astype(working_dtype(a.dtype))
    # Before anything of the matrix's order is allocated, since a file may claim any order.
    kept = values != 0
    rows, columns = entries.row[kept], entries.col[kept]
    empty = _first_absent(np.concatenate([rows, columns]), a.shape[0])
    if empty is not None:
        fault = "not positive definite" if method == "cholesky" else "singular"
        raise LinAlgError(
            f"{source} is {fault} at {source.index(empty)}, where its row and column are all "
            "zeros: remove them, or put a 1 on the diagonal"
        )
    matrix = scipy.sparse.csr_array((values[kept], (rows, columns)), shape=a.shape)
    return matrix, (entries.row[~kept], entries.col[~kept])


def _first_absent(indices: NDArray[Any], order: int) -> int | None:
    present = np.zeros(min(order, len(indices) + 1), bool)
    present[indices[indices < len(present)]] = True
    return None if present.all() else int(present.argmin())


def _require_finite(matrix: Sparse, source: Source) -> None:
    finite = np.isfinite(matrix.data)
    if not finite.all():
        entries, at = matrix.tocoo(), finite.argmin()
        raise InputError(
            f"{source} is {'NaN' if np.isnan(entries.data[at]) else 'infinite'} at "
            f"{source.entry(entries.row[at], entries.col[at])}: "
            "replace every entry that is not a finite number"
        )


def _is_hermitian(matrix: Sparse, method: str, source: Source) -> bool:
    place = _asymmetry(matrix, matrix.conj().T)
    if place is None:
        return True
    is_complex = matrix.dtype.kind == "c"
    if is_complex and _asymmetry(matrix, matrix.T) is None:
        if method == "ldlt":
            return False
        raise InputError(f"{source} is complex symmetric, not Hermitian: factorise it with ldlt")
    i, j = place
    found = f"{source.entry(i, j)} holds {matrix[i, j]}"
    if i != j:
        found += f" and {source.entry(j, i)} holds {matrix[j, i]}"
    advice = "this solver has no LU factorisation; use scipy.sparse.linalg.splu"
    if not (scipy.sparse.tril(matrix, -1).nnz and scipy.sparse.triu(matrix, 1).nnz) and i != j:
        how = "add its mirror image" if source.path is None else "say so in the file's header"
        advice = f"if it is one triangle of a symmetric matrix, {how}"
    kind = "Hermitian" if is_complex else "symmetric"
    raise InputError(f"{source} is not {kind}, since {found}: {advice}")


def _asymmetry(matrix: Sparse, mirrored: Sparse) -> tuple[int, int] | None:
    """An entry that differs from its mirror image by more than rounding in its row and column."""
    difference = (matrix - mirrored).tocoo()
    scale = row_maxima(matrix, abs(matrix.data))
    allowed = np.minimum(scale[difference.row], scale[difference.col])
    (wrong,) = np.nonzero(abs(difference.data) > ROUNDINGS * np.finfo(matrix.dtype).eps * allowed)
    return (int(difference.row[wrong[0]]), int(difference.col[wrong[0]])) if len(wrong) else None
