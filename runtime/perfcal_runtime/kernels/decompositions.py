"""LAPACK's orthogonal decompositions of a whole matrix: geqrf, orgqr, syevd and gesdd.

Each takes one `work`, with room for LAPACK's blocked algorithm. `operands` tells its length.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from perfcal_runtime.codelets import RW, Codelet, OperandSpec, R, W
from perfcal_runtime.devices.base import Array
from perfcal_runtime.kernels.define import UPLO, Flag, Precision
from perfcal_runtime.kernels.from_signature import Workspace, from_signature
from perfcal_runtime.kernels.operands import hermitian, relative_error, triangle, wide
from perfcal_runtime.kernels.qr import geqrt_flops

Arrays = Sequence[Array]
_BLOCK = 64  # twice LAPACK's usual block, so that no library falls back to its unblocked code
_NO_CONVERGENCE = "the iteration did not converge"


def _times_q(reflectors: Array, tau: Array, c: Array) -> Array:
    """Q c, for the Q that geqrf leaves in `reflectors` and `tau`."""
    vectors, c = triangle(reflectors[:, : len(tau)], "L", "U"), wide(c)
    for v, scale in zip(vectors.T[::-1], tau[::-1], strict=True):
        c -= np.outer(scale * v, v.conj() @ c)
    return c


def geqrf(precision: Precision) -> Codelet:
    """a = Q R"""

    def check(before: Arrays, after: Arrays) -> float:
        return relative_error(_times_q(after[0], after[1], np.triu(after[0])), before[0])

    return from_signature(
        precision,
        "geqrf",
        {"a": RW, "tau": W},
        rule="a is m x n, and tau is a vector of min(m, n)",
        sizes=lambda a, *_: a,
        operands=lambda m, n: precision.random((m, n), (np.minimum(m, n),)),
        workspace=lambda m, n: Workspace(_BLOCK * (n + 1)),
        flops=lambda m, n: precision.weight * geqrt_flops(m, n),
        terms=["m*n*min(m,n)"],
        check=check,
    )


def orgqr(precision: Precision) -> Codelet:
    """a = the first n columns of Q, from k reflectors as geqrf leaves them."""

    def flops(m: int, n: int, k: int) -> float:
        return precision.weight * (4.0 * m * n * k - 2.0 * (m + n) * k * k + 4 / 3 * k * k * k)

    def check(before: Arrays, after: Arrays) -> float:
        a, tau = before[:2]
        return relative_error(after[0], _times_q(a, tau, np.eye(*a.shape, dtype=a.dtype)))

    return from_signature(
        precision,
        "orgqr",
        {"a": RW, "tau": R},
        rule="a is m x n and tau is a vector of k, where k <= n <= m",
        sizes=lambda a, tau, *_: a + tau,
        operands=lambda m, n, k: precision.random((m, n), (k,)),
        workspace=lambda m, n, k: Workspace(_BLOCK * (n + 1)),
        valid=lambda m, n, k: bool(0 <= k <= n <= m),
        adjust=lambda m, n, k: {"m": max(m, n), "n": min(m, n), "k": min(m, n, k)},
        flops=flops,
        terms=["m*n*k"],
        check=check,
    )


def syevd(precision: Precision) -> Codelet:
    """w = the eigenvalues of a symmetric or Hermitian a. With jobz V, a = the eigenvectors."""

    def operands(n: int, **_: Any) -> list[OperandSpec]:
        return [*precision.random((n, n)), OperandSpec((n,), precision.real_dtype)]

    def workspace(n: int, jobz: str, **_: Any) -> Workspace:
        length = 1 + (_BLOCK + 6) * n + (2 * n * n if jobz == "V" else 0)
        return Workspace(length, length if precision.is_complex else 0, 3 + 5 * n)

    def flops(n: int, jobz: str = "V", **_: Any) -> float:
        """Nominal, since the work of an iteration depends on the matrix."""
        return precision.weight * (14 / 3 if jobz.upper() == "V" else 4 / 3) * n * n * n

    def check(before: Arrays, after: Arrays, jobz: str = "V", uplo: str = "L") -> float:
        a, (vectors, values) = hermitian(before[0], uplo), map(wide, after[:2])
        if jobz.upper() == "V":
            return relative_error(vectors * values @ vectors.conj().T, a)
        return relative_error(values, np.linalg.eigvalsh(a))

    return from_signature(
        precision,
        "syevd",
        {"a": RW, "w": W},
        rule="a is n x n, and w is a real vector of n",
        flags=(Flag("jobz", "VN"), UPLO),
        sizes=lambda a, *_, **__: a[:1],
        operands=operands,
        workspace=workspace,
        failure=_NO_CONVERGENCE,
        flops=flops,
        terms=["n*n*n"],
        check=check,
    )


def gesdd(precision: Precision) -> Codelet:
    """a = u diag(s) vt.

    jobz asks for the leading vectors (S), all (A), none (N), or the leading ones with the larger
    of u and vt written over a (O).
    """

    def operands(m: int, n: int, jobz: str) -> list[OperandSpec]:
        k = np.minimum(m, n)
        u, vt = {
            "S": ((m, k), (k, n)),
            "A": ((m, m), (n, n)),
            "N": ((1, 1), (1, 1)),
            "O": ((k, k), (k, k)),
        }[jobz]
        values = OperandSpec((k,), precision.real_dtype)
        return [*precision.random((m, n)), values, *precision.random(u, vt)]

    def workspace(m: int, n: int, jobz: str) -> Workspace:
        k = np.minimum(m, n)
        length = 1 + 7 * k + _BLOCK * (m + n + k)
        if jobz == "N":
            return Workspace(length, 7 * k, 8 * k)
        rwork = 5 * k * (k + 1) + 2 * m * n if precision.is_complex else 0
        return Workspace(length + 5 * k * k + (m * n if jobz == "O" else 0), rwork, 8 * k)

    def flops(m: int, n: int, jobz: str = "S") -> Any:
        """Nominal, since the work of an iteration depends on the matrix."""
        k, longer = np.minimum(m, n) * 1.0, np.maximum(m, n) * 1.0
        vectors = {"N": 0, "A": 4 * longer * longer * k}.get(jobz.upper(), 4 * longer * k * k)
        return precision.weight * (2 * k * k * (longer + k) + vectors)

    def check(before: Arrays, after: Arrays, jobz: str = "S") -> float:
        a, s, u, vt = map(wide, after[:4])
        if not s.size:
            return 0.0
        if jobz.upper() == "N":
            return relative_error(s, np.linalg.svd(wide(before[0]), compute_uv=False))
        if jobz.upper() == "O":
            u, vt = (a, vt) if a.shape[0] >= a.shape[1] else (u, a)
        return relative_error(u[:, : len(s)] * s @ vt[: len(s)], before[0])

    return from_signature(
        precision,
        "gesdd",
        {"a": RW, "s": W, "u": W, "vt": W},
        rule="a is m x n and s is a real vector of k = min(m, n); u and vt are m x k and k x n for "
        "jobz S, m x m and n x n for A, k x k for O, and 1 x 1 for N",
        flags=(Flag("jobz", "SANO"),),
        sizes=lambda a, *_, **__: a,
        operands=operands,
        workspace=workspace,
        failure=_NO_CONVERGENCE,
        flops=flops,
        terms=lambda jobz: ["m*n*min(m,n)", "m*m*n", "m*n*n"] if jobz == "A" else ["m*n*min(m,n)"],
        check=check,
    )
