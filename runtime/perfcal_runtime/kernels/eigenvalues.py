"""LAPACK's eigensolvers: symmetric or Hermitian, generalised and general; and sytrd.

They iterate, so their flops are nominal. A complex kernel of a family sy* is the Hermitian one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from perfcal_runtime.codelets import RW, Codelet, OperandSpec, W
from perfcal_runtime.devices.base import Array
from perfcal_runtime.kernels.checks import hermitian, relative_error, wide
from perfcal_runtime.kernels.define import (
    BLOCK,
    NO_CONVERGENCE,
    UPLO,
    Flag,
    Precision,
    Workspace,
    from_signature,
)

Arrays = Sequence[Array]
_JOBZ = Flag("jobz", "VN")
_RANGE = Flag("range", "AIV")
_SIDES = Flag("jobvl", "NV"), Flag("jobvr", "VN")


def syev(precision: Precision) -> Codelet:
    """w = the eigenvalues of a, by QR iteration. With jobz V, a = the eigenvectors."""
    return _symmetric(precision, "syev", _iteration_workspace, vector_flops=23 / 3)


def syevd(precision: Precision) -> Codelet:
    """As syev, by divide and conquer."""
    return _symmetric(precision, "syevd", _division_workspace, vector_flops=10 / 3)


def syevx(precision: Precision) -> Codelet:
    """w[:k] = the k lowest eigenvalues of a. With jobz V, z = their eigenvectors."""
    return _symmetric(precision, "syevx", _subset_workspace, vector_flops=2, subset=True)


def syevr(precision: Precision) -> Codelet:
    """As syevx, but the whole spectrum is found by relatively robust representations."""
    return _symmetric(precision, "syevr", _subset_workspace, vector_flops=2, subset=True)


def sygv(precision: Precision) -> Codelet:
    """As syev, for a x = w b x. The positive definite b becomes its Cholesky factor."""
    return _symmetric(precision, "sygv", _iteration_workspace, vector_flops=26 / 3, pencil=True)


def sygvd(precision: Precision) -> Codelet:
    """As sygv, by divide and conquer."""
    return _symmetric(precision, "sygvd", _division_workspace, vector_flops=13 / 3, pencil=True)


def sygvx(precision: Precision) -> Codelet:
    """As syevx, for a x = w b x."""
    return _symmetric(
        precision, "sygvx", _subset_workspace, vector_flops=3, subset=True, pencil=True
    )


def _iteration_workspace(precision: Precision, n: int, **_: Any) -> Workspace:
    return Workspace(1 + (BLOCK + 2) * n, 1 + 3 * n)


def _division_workspace(precision: Precision, n: int, jobz: str, **_: Any) -> Workspace:
    length = 1 + (BLOCK + 6) * n + (2 * n * n if jobz == "V" else 0)
    return Workspace(length, length if precision.is_complex else 0, 3 + 5 * n)


def _subset_workspace(precision: Precision, n: int, **_: Any) -> Workspace:
    unused = {"found": 1, "isuppz": 2 * n, "ifail": n}
    return Workspace((BLOCK + 26) * (n + BLOCK), 1 + 24 * n, 1 + 10 * n, unused)


def _symmetric(
    precision: Precision,
    family: str,
    workspace: Callable[..., Workspace],
    *,
    vector_flops: float,
    subset: bool = False,
    pencil: bool = False,
) -> Codelet:
    """An eigensolver in which each eigenvector costs `vector_flops` n^2.

    subset: it finds k eigenvalues, and writes their vectors to z.
    pencil: it has a second matrix, b.
    """
    modes = {"a": RW} | ({"b": RW} if pencil else {}) | {"w": W} | ({"z": W} if subset else {})

    def operands(n: int, k: int = 0, **_: Any) -> list[OperandSpec]:
        specs = {
            "a": OperandSpec((n, n), precision.dtype),
            "b": OperandSpec((n, n), precision.dtype, "dominant"),
            "w": OperandSpec((n,), precision.real_dtype),
            "z": OperandSpec((n, k), precision.dtype),
        }
        return [specs[name] for name in modes]

    def flops(n: int, k: int | None = None, jobz: str = "V", **_: Any) -> float:
        vectors = (n if k is None else k) if jobz.upper() == "V" else 0
        return (
            precision.weight * ((8 / 3 if pencil else 4 / 3) * n + vector_flops * vectors) * n * n
        )

    def terms(jobz: str, range: str = "A", **_: Any) -> list[str]:
        return ["n*n*n", "n*n*k"] if jobz == "V" and range != "A" else ["n*n*n"]

    def check(before: Arrays, after: Arrays, jobz: str = "V", uplo: str = "L", **_: Any) -> float:
        found = dict(zip(modes, after, strict=False))
        vectors = wide(found["z" if subset else "a"])
        values = wide(found["w"][: vectors.shape[1]])
        a = hermitian(before[0], uplo)
        if pencil:  # restated as a standard problem
            factor = np.linalg.cholesky(hermitian(before[1], uplo))
            a = np.linalg.solve(factor, np.linalg.solve(factor, a).conj().T)
            vectors = factor.conj().T @ vectors
        errors = [relative_error(values, np.linalg.eigvalsh(a)[: len(values)], a)]
        if jobz.upper() == "V":
            errors.append(relative_error(a @ vectors, vectors * values, a))
            errors.append(_length_error(vectors))
        return max(errors)

    of_a_subset: dict[str, Any] = {
        "valid": lambda n, k, range="A", **_: bool(k == n or (0 < k < n and range != "A")),
        "adjust": lambda n, k, range="A", **_: {"n": n, "k": n if range == "A" else min(n, k)},
    }
    return from_signature(
        precision,
        family,
        modes,
        rule="a and any b are n x n, and w is a real vector of n"
        + ("; z is n x k, where k is n for range A, and otherwise from 1 to n" if subset else ""),
        flags=(_JOBZ, _RANGE, UPLO) if subset else (_JOBZ, UPLO),
        sizes=lambda *shapes, **_: shapes[len(modes) - 1] if subset else shapes[0][:1],
        operands=operands,
        workspace=lambda **call: workspace(precision, **call),
        fixed=_lowest,
        failure=f"b is not positive definite, or {NO_CONVERGENCE}" if pencil else NO_CONVERGENCE,
        flops=flops,
        terms=terms,
        check=check,
        **of_a_subset if subset else {},
    )


def _lowest(k: int = 0, range: str = "A", **_: Any) -> dict[str, Any]:
    """The arguments that ask for the k lowest eigenvalues of a x = w x, or of a x = w b x.

    They stand for the k in an interval (range V) too, since z must have its size before the call.
    """
    chosen = b"A" if range == "A" else b"I"
    return {"itype": 1, "range": chosen, "il": 1, "iu": k, "vl": 0, "vu": 0, "abstol": 0}


def _length_error(vectors: Array) -> float:
    """Of columns that should be unit vectors. Zeros would satisfy any eigenvalue equation."""
    return relative_error(np.linalg.norm(vectors, axis=0), np.ones(vectors.shape[1]))


def sytrd(precision: Precision) -> Codelet:
    """a = Q T Q^H, where T has the diagonal d and e beside it. Q is left in a and tau."""

    def operands(n: int, **_: Any) -> list[OperandSpec]:
        beside = np.maximum(n - 1, 0)
        a, tau = precision.random((n, n), (beside,))
        return [a, *[OperandSpec((size,), precision.real_dtype) for size in (n, beside)], tau]

    def check(before: Arrays, after: Arrays, uplo: str = "L") -> float:
        d, e = map(wide, after[1:3])
        if not (np.isfinite(d).all() and np.isfinite(e).all()):
            return np.inf
        found = np.linalg.eigvalsh(np.diag(d) + np.diag(e, -1))
        return relative_error(found, np.linalg.eigvalsh(hermitian(before[0], uplo)))

    return from_signature(
        precision,
        "sytrd",
        {"a": RW, "d": W, "e": W, "tau": W},
        rule="a is n x n, d is a real vector of n, e is a real one of n - 1, and tau has n - 1",
        flags=(UPLO,),
        sizes=lambda a, *_, **__: a[:1],
        operands=operands,
        workspace=lambda n, **_: Workspace(BLOCK * (n + 1)),
        flops=lambda n, **_: precision.weight * 4 / 3 * n * n * n,
        terms=["n*n*n"],
        check=check,
    )


def geev(precision: Precision) -> Codelet:
    """w = the eigenvalues of a general a, and vl and vr = its left and right eigenvectors.

    A real kernel leaves the imaginary parts in wi, and a conjugate pair of vectors as two columns
    with the real and the imaginary part.
    """
    return _general(precision, "geev", _SIDES)


def geevx(precision: Precision) -> Codelet:
    """As geev, with a choice of balancing. The condition numbers of `sense` are not returned."""

    def valid(n: int, jobvl: str = "N", jobvr: str = "V", sense: str = "N", **_: Any) -> bool:
        return bool(n >= 0) and (sense in "NV" or jobvl == jobvr == "V")

    flags = Flag("balanc", "BNPS"), *_SIDES, Flag("sense", "NEVB")
    return _general(
        precision, "geevx", flags, "; sense E and B need both jobs to be V", valid=valid
    )


def _general(
    precision: Precision, family: str, flags: Sequence[Flag], note: str = "", **description: Any
) -> Codelet:
    modes = {"a": RW, "w": W} | ({} if precision.is_complex else {"wi": W}) | {"vl": W, "vr": W}

    def operands(n: int, jobvl: str, jobvr: str, **_: Any) -> list[OperandSpec]:
        vl, vr = ((n, n) if job == "V" else (1, 1) for job in (jobvl, jobvr))
        shapes = {"a": (n, n), "w": (n,), "wi": (n,), "vl": vl, "vr": vr}
        return precision.random(*[shapes[name] for name in modes])

    def workspace(n: int, sense: str = "N", **_: Any) -> Workspace:
        length = (2 * BLOCK + 4) * (n + 2 * BLOCK) + (n * n if sense in "VB" else 0)
        unused = {"ilo": 1, "ihi": 1, "abnrm": 1, "scale": n, "rconde": n, "rcondv": n}
        return Workspace(length, 2 * n, 2 * n, unused)

    def flops(n: int, jobvl: str = "N", jobvr: str = "V", **_: Any) -> float:
        sides = (jobvl + jobvr).upper().count("V")
        return precision.weight * (10.0, 25.0, 27.0)[sides] * n * n * n

    def check(before: Arrays, after: Arrays, jobvl: str = "N", jobvr: str = "V", **_: Any) -> float:
        a, found = wide(before[0]), dict(zip(modes, map(wide, after), strict=False))
        values = found["w"] + 1j * found.get("wi", 0)
        # Unlike the eigenvalues themselves, the sums of their powers are well conditioned.
        errors = [
            relative_error(values.sum(), a.trace(), a),
            relative_error((values**2).sum(), (a * a.T).sum(), np.vdot(a, a)),
        ]
        sides = (jobvl, "vl", a.conj().T, values.conj()), (jobvr, "vr", a, values)
        for job, name, matrix, scales in sides:
            if job.upper() == "V":
                vectors = found[name] if precision.is_complex else _paired(found[name], found["wi"])
                errors += [relative_error(matrix @ vectors, vectors * scales, a)]
                errors += [_length_error(vectors)]
        return max(errors)

    return from_signature(
        precision,
        family,
        modes,
        rule="a is n x n, w and any wi are vectors of n, and vl and vr are n x n for a job of V "
        "and 1 x 1 for N" + note,
        flags=flags,
        sizes=lambda a, *_, **__: a[:1],
        operands=operands,
        workspace=workspace,
        failure=NO_CONVERGENCE,
        flops=flops,
        terms=["n*n*n"],
        check=check,
        **description,
    )


def _paired(columns: Array, imaginary: Array) -> Array:
    """The complex eigenvectors that a real geev's columns stand for."""
    vectors, first = columns.astype(complex), np.flatnonzero(imaginary[:-1] > 0)
    vectors[:, first] += 1j * columns[:, first + 1]
    vectors[:, first + 1] = vectors[:, first].conj()
    return vectors
