"""Equilibration of a symmetric matrix, and the backward errors of solutions on that scale.

Giving the unknowns other units scales rows and columns alike. The equilibrated matrix stays the
same, so neither a pivot nor a solution is judged differently.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.linalg.sparse.matrices import Sparse, row_maxima

#: Each halves the logarithm of the imbalance between rows.
_BALANCING_SWEEPS = 10
_MOST_CG_STEPS = 200

Array = NDArray[Any]


def unit_scales(matrix: Sparse) -> NDArray[np.float64]:
    """The d for which the greatest entry in each row of `a[i, j] / (d[i] d[j])` is about 1.

    Many d do that, and Ruiz's sweeps end near where they start. So they start from the
    least-squares scaling of Curtis and Reid, which follows a change of units exactly.
    """
    entries = matrix.tocoo()
    magnitudes = abs(entries.data).astype(float)
    scales = _least_squares_scales(entries.row, entries.col, magnitudes, matrix.shape[0])
    for _ in range(_BALANCING_SWEEPS):
        maxima = row_maxima(matrix, magnitudes / scales[entries.row] / scales[entries.col])
        scales *= np.sqrt(np.where(maxima > 0, maxima, 1))
    return scales


def _least_squares_scales(
    rows: Array, columns: Array, magnitudes: Array, order: int
) -> NDArray[np.float64]:
    """Minimise the sum of `log(|a[i, j]| / (d[i] d[j]))^2` over the entries that are not zero."""
    from scipy.sparse import csr_array, diags_array
    from scipy.sparse.linalg import cg

    filled = magnitudes > 0
    rows, columns = rows[filled], columns[filled]
    if not len(rows):
        return np.ones(order)
    counts = np.maximum(np.bincount(rows, minlength=order), 1.0)
    pattern = csr_array((np.ones(len(rows)), (rows, columns)), shape=(order, order))
    logarithms, _ = cg(
        pattern + diags_array(counts),
        np.bincount(rows, np.log(magnitudes[filled]), order),
        M=diags_array(1 / counts),
        rtol=1e-8,
        atol=1e-3,
        maxiter=_MOST_CG_STEPS,
    )
    # Past this, the square of a scale would overflow.
    limit = np.log(np.finfo(float).max) / 2 - 1
    return np.asarray(np.exp(logarithms.clip(-limit, limit)))


def residuals(matrix: Sparse, x: Array, b: Array) -> Array:
    """b - a x in double precision, so that a single-precision x shows its own error."""
    return np.asarray(b - matrix @ x.astype(np.result_type(x, float), copy=False))


def backward_errors(matrix: Sparse, x: Array, b: Array, scales: Array | None = None) -> Array:
    """`|b - a x| / (|a| |x| + |b|)` in the infinity norm, for each column.

    With `unit_scales`, it is that of the equilibrated system.
    """
    d = np.ones((len(x), 1)) if scales is None else scales[:, None]
    if x.ndim == 1:
        d = d[:, 0]
    norm = (abs(matrix) @ (1 / d) / d).max(initial=0)
    size = norm * abs(x * d).max(axis=0, initial=0) + abs(b / d).max(axis=0, initial=0)
    worst = abs(residuals(matrix, x, b) / d).max(axis=0, initial=0)
    return np.asarray(worst / np.where(size > 0, size, 1))


def componentwise_errors(matrix: Sparse, x: Array, b: Array) -> Array:
    """The greatest `|b - a x| / (|a| |x| + |b|)` of any one row, for each column."""
    sizes = abs(matrix) @ abs(x).astype(float) + abs(b)
    errors = abs(residuals(matrix, x, b)) / np.where(sizes > 0, sizes, 1)
    return np.asarray(errors.max(axis=0, initial=0))
