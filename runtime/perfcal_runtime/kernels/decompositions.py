"""LAPACK's orthogonal decompositions of a whole matrix: QR, the use of its Q, and the SVD.

Each takes one `work`, with room for LAPACK's blocked algorithm. `operands` tells its length.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from perfcal_runtime.codelets import RW, Codelet, OperandSpec, R, W
from perfcal_runtime.devices.base import Array
from perfcal_runtime.kernels.checks import random_operands, relative_error, triangle, wide
from perfcal_runtime.kernels.define import (
    BLOCK,
    NO_CONVERGENCE,
    PIVOT,
    Flag,
    Precision,
    Workspace,
    from_signature,
)
from perfcal_runtime.kernels.qr import geqrt_flops

Arrays = Sequence[Array]


def _times_q(reflectors: Array, tau: Array, c: Array, *, adjoint: bool = False) -> Array:
    """Q c or Q^H c, for the Q that geqrf leaves in `reflectors` and `tau`."""
    vectors, c = triangle(reflectors[:, : len(tau)], "L", "U"), wide(c)
    steps = list(zip(vectors.T, tau.conj() if adjoint else tau, strict=True))
    for v, scale in steps if adjoint else reversed(steps):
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
        workspace=lambda m, n: Workspace(BLOCK * (n + 1)),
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
        workspace=lambda m, n, k: Workspace(BLOCK * (n + 1)),
        valid=lambda m, n, k: bool(0 <= k <= n <= m),
        adjust=lambda m, n, k: {"m": max(m, n), "n": min(m, n), "k": min(m, n, k)},
        flops=flops,
        terms=["m*n*k"],
        check=check,
    )


def geqp3(precision: Precision) -> Codelet:
    """a[:, jpvt - 1] = Q R, with the columns in the order that keeps R's diagonal falling."""

    def operands(m: int, n: int) -> list[OperandSpec]:
        a, tau = precision.random((m, n), (np.minimum(m, n),))
        return [a, OperandSpec((n,), PIVOT, "pivots"), tau]

    def check(before: Arrays, after: Arrays) -> float:
        a, jpvt, tau = after[:3]
        if a.size and sorted(jpvt - 1) != list(range(len(jpvt))):
            return np.inf
        return relative_error(_times_q(a, tau, np.triu(a)), before[0][:, jpvt - 1])

    return from_signature(
        precision,
        "geqp3",
        {"a": RW, "jpvt": W, "tau": W},
        rule="a is m x n, jpvt is a vector of n, and tau is a vector of min(m, n)",
        sizes=lambda a, *_: a,
        operands=operands,
        workspace=lambda m, n: Workspace((BLOCK + 2) * (n + 1), 2 * n),
        flops=lambda m, n: precision.weight * geqrt_flops(m, n),
        terms=["m*n*min(m,n)"],
        check=check,
    )


def ormqr(precision: Precision) -> Codelet:
    """c = op(Q) c on the left, c op(Q) on the right, for k reflectors as geqrf leaves them.

    LAPACK writes to a and then restores it, so no other task may read a meanwhile.
    """

    def order(m: int, n: int, side: str = "L", **_: Any) -> int:
        return m if side.upper() == "L" else n

    def inputs(rng: np.random.Generator, m: int, n: int, k: int, **flags: Any) -> Arrays:
        assert made.operands is not None
        a, tau, *others = random_operands(made.operands, rng, m=m, n=n, k=k, **flags)
        tau[:] = 2 / (abs(triangle(a, "L", "U")) ** 2).sum(axis=0)  # which makes Q unitary
        return [a, tau, *others]

    def check(before: Arrays, after: Arrays, side: str = "L", trans: str = "N") -> float:
        a, tau, c = before[:3]
        is_left, is_adjoint = side.upper() == "L", trans.upper() != "N"
        if is_left:
            return relative_error(after[2], _times_q(a, tau, c, adjoint=is_adjoint))
        return relative_error(
            after[2].conj().T, _times_q(a, tau, c.conj().T, adjoint=not is_adjoint)
        )

    def flops(m: int, n: int, k: int, side: str = "L", **_: Any) -> float:
        return 2.0 * precision.weight * k * (2 * m * n - k * order(n, m, side))

    made = from_signature(
        precision,
        "ormqr",
        {"a": RW, "tau": R, "c": RW},
        rule="c is m x n, a is m x k on the left or n x k on the right, and no wider than high, "
        "and tau is a vector of k",
        flags=(Flag("side", "LR"), precision.flag("trans", "N" + precision.adjoint)),
        sizes=lambda a, tau, c, *_, **__: c + tau,
        operands=lambda m, n, k, **flags: precision.random((order(m, n, **flags), k), (k,), (m, n)),
        inputs=inputs,
        workspace=lambda m, n, k, side, **_: Workspace(BLOCK * (order(n, m, side) + BLOCK + 2)),
        valid=lambda m, n, k, **flags: bool(min(m, n, k) >= 0 and k <= order(m, n, **flags)),
        adjust=lambda m, n, k, **flags: {"m": m, "n": n, "k": min(k, order(m, n, **flags))},
        flops=flops,
        terms=lambda side, **_: ["m*n*k", "n*k*k" if side == "L" else "m*k*k"],
        check=check,
    )
    return made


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
        length = 1 + 7 * k + BLOCK * (m + n + k)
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
        failure=NO_CONVERGENCE,
        flops=flops,
        terms=lambda jobz: ["m*n*min(m,n)", "m*m*n", "m*n*n"] if jobz == "A" else ["m*n*min(m,n)"],
        check=check,
    )


def gesvd(precision: Precision) -> Codelet:
    """a = u diag(s) vt, by QR iteration.

    jobu and jobvt each ask for the leading vectors (S), all (A), none (N), or the leading ones
    written over a (O), which only one of them can be.
    """

    def operands(m: int, n: int, jobu: str, jobvt: str) -> list[OperandSpec]:
        k = np.minimum(m, n)
        u = {"S": (m, k), "A": (m, m)}.get(jobu, (1, 1))
        vt = {"S": (k, n), "A": (n, n)}.get(jobvt, (1, 1))
        values = OperandSpec((k,), precision.real_dtype)
        return [*precision.random((m, n)), values, *precision.random(u, vt)]

    def workspace(m: int, n: int, jobu: str, jobvt: str) -> Workspace:
        k = np.minimum(m, n)
        copies = 2 * k * k + (m * n if "O" in (jobu, jobvt) else 0)
        return Workspace(BLOCK * (m + n + k + 2 * BLOCK) + copies, 5 * k)

    def flops(m: int, n: int, jobu: str = "S", jobvt: str = "S") -> Any:
        """Nominal, since the work of an iteration depends on the matrix."""
        k, longer = np.minimum(m, n) * 1.0, np.maximum(m, n) * 1.0
        vectors = sum(
            {"N": 0, "A": 4.0 * size * k * (size + k)}.get(job.upper(), 8.0 * size * k * k)
            for job, size in ((jobu, m), (jobvt, n))
        )
        return precision.weight * (2 * k * k * (longer + k) + vectors)

    def terms(jobu: str, jobvt: str) -> list[str]:
        whole = [term for job, term in ((jobu, "m*m"), (jobvt, "n*n")) if job == "A"]
        return ["m*n*min(m,n)", *(f"{term}*min(m,n)" for term in whole)]

    def check(before: Arrays, after: Arrays, jobu: str = "S", jobvt: str = "S") -> float:
        a, s, u, vt = map(wide, after[:4])
        if not s.size:
            return 0.0
        jobu, jobvt, matrix = jobu.upper(), jobvt.upper(), wide(before[0])
        errors = [relative_error(s, np.linalg.svd(matrix, compute_uv=False))]
        u, vt = (a if jobu == "O" else u)[:, : len(s)], (a if jobvt == "O" else vt)[: len(s)]
        if jobu != "N":
            errors.append(relative_error(u @ (u.conj().T @ matrix), matrix))
            errors.append(relative_error(np.linalg.norm(u.conj().T @ matrix, axis=1), s))
        if jobvt != "N":
            errors.append(relative_error(matrix @ vt.conj().T @ vt, matrix))
            errors.append(relative_error(np.linalg.norm(matrix @ vt.conj().T, axis=0), s))
        return max(errors)

    return from_signature(
        precision,
        "gesvd",
        {"a": RW, "s": W, "u": W, "vt": W},
        rule="a is m x n and s is a real vector of k = min(m, n); u is m x k for jobu S and m x m "
        "for A, vt is k x n for jobvt S and n x n for A, and otherwise each is 1 x 1; "
        "only one job can be O",
        flags=(Flag("jobu", "SANO"), Flag("jobvt", "SANO")),
        sizes=lambda a, *_, **__: a,
        operands=operands,
        workspace=workspace,
        valid=lambda m, n, jobu="S", jobvt="S": bool(min(m, n) >= 0) and jobu + jobvt != "OO",
        failure=NO_CONVERGENCE,
        flops=flops,
        terms=terms,
        check=check,
    )
