"""LDL^T of a diagonal block with no row exchanges, for which LAPACK has no routine.

The structure is fixed before the numbers are seen, so a pivot that is too small to divide by is
replaced, and the solve makes up for that by iterative refinement.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import get_blas_funcs, get_lapack_funcs

#: A pivot under eps ** TINY, on the scale of its row, becomes eps ** REPLACEMENT.
TINY, REPLACEMENT = 0.75, 0.5
LDLT_BLOCK = 32

Block = NDArray[Any]


def factorise_block(block: Block, scales: Block, hermitian: bool) -> list[int]:
    """Put D on the diagonal and the unit L below it. Gives the pivots that were replaced."""
    if hermitian and _factorise_definite(block, scales):
        return []
    if len(block) <= LDLT_BLOCK:
        return _factorise_columns(block, scales, hermitian)
    half = len(block) // 2
    head, below, tail = block[:half, :half], block[half:, :half], block[half:, half:]
    replaced = factorise_block(head, scales[:half], hermitian)
    trsm = get_blas_funcs("trsm", (block,))
    scaled = trsm(1, head, below, side=1, lower=1, trans_a=2 if hermitian else 1, diag=1)
    below[...] = scaled / head.diagonal()
    tail -= below @ (scaled.conj() if hermitian else scaled).T
    return replaced + [half + each for each in factorise_block(tail, scales[half:], hermitian)]


def _factorise_definite(block: Block, scales: Block) -> bool:
    """Try potrf, which is far quicker than a loop. False if the block is not definite."""
    sign = -1 if block[0, 0].real < 0 else 1
    factor, info = get_lapack_funcs("potrf", (block,))(sign * block, lower=1, overwrite_a=1)
    roots = factor.diagonal().real
    if info or not np.all(roots * roots >= np.finfo(block.dtype).eps ** TINY * scales):
        return False
    np.divide(factor, roots, out=block)
    np.fill_diagonal(block, sign * roots * roots)
    return True


def _factorise_columns(block: Block, scales: Block, hermitian: bool) -> list[int]:
    eps, replaced = float(np.finfo(block.dtype).eps), []
    for j, scale in enumerate(scales.tolist()):
        pivot = block[j, j].real if hermitian else block[j, j]
        if abs(pivot) < eps**TINY * scale:
            pivot = eps**REPLACEMENT * scale * (-1 if pivot.real < 0 else 1)
            replaced.append(j)
        block[j, j] = pivot
        column = block[j + 1 :, j]
        scaled = np.conjugate(column) if hermitian else column.copy()
        column /= pivot
        block[j + 1 :, j + 1 :] -= column[:, None] * scaled
    return replaced
