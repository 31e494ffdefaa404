"""LAPACK's triangular factorisations, and its solves, inverses and condition estimates."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from perfcal_runtime.codelets import (
    RW,
    SCRATCH,
    Codelet,
    Mode,
    OperandSpec,
    R,
    RequiredArgs,
    Shape,
    W,
)
from perfcal_runtime.devices.base import Array, BlasBackend
from perfcal_runtime.devices.kinds import current_backend
from perfcal_runtime.kernels.checks import (
    hermitian,
    near_identity,
    op,
    positive_definite,
    random_operands,
    relative_error,
    triangle,
    uniform,
    wide,
)
from perfcal_runtime.kernels.define import (
    BLOCK,
    DIAG,
    NO_CONVERGENCE,
    OTHER_TRIANGLE,
    PIVOT,
    UPLO,
    Flag,
    Precision,
    Workspace,
    define,
    from_signature,
    locate_work,
    require_work,
    shape_error,
)

_SYTRF_BLOCK = 64  # LAPACK's default
Arrays = Sequence[Array]
_ANORM = RequiredArgs(
    frozenset({"anorm"}), 'needs the norm of the matrix that was factorised, as args={"anorm": ...}'
)
_NORM = Flag("norm", "OI")  # the one-norm and the infinity norm
_SINGULAR = "the matrix is singular: the pivot at index {index} is exactly zero"


def _not_positive_definite(offset: int, info: int) -> LinAlgError:
    order = offset + info
    return LinAlgError(
        f"the matrix is not positive definite at index {order - 1} (leading minor of order {order})"
    )


def potrf(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}potrf", precision.dtype

    def sizes(a: Shape, **_: Any) -> Shape:
        if len(a) == 2 and a[0] == a[1]:
            return a[:1]
        raise shape_error(name, "a is n x n", a)

    def run(a: Array, *, uplo: str = "L", offset: int = 0) -> None:
        """a = L L^H or U^H U. `offset` is the tile's place on a larger diagonal, for errors."""
        (n,) = sizes(a.shape)
        backend = current_backend()
        pa, lda = backend.locate(a, dtype, True)
        if n:
            backend.routines[name](UPLO[uplo], n, pa, lda, partial(_not_positive_definite, offset))

    def check(before: Sequence[Array], after: Sequence[Array], uplo: str = "L", **_: Any) -> float:
        factor = triangle(after[0], uplo)
        lower = factor if UPLO[uplo] == b"L" else factor.conj().T
        return relative_error(triangle(lower @ lower.conj().T, uplo), triangle(before[0], uplo))

    def inputs(rng: np.random.Generator, n: int, **_: Any) -> Sequence[Array]:
        return [positive_definite(rng, dtype, n)]

    return define(
        name,
        run,
        (RW,),
        dims="n",
        flags=(UPLO,),
        mirror=lambda a, uplo="L", **_: ((a,), {"uplo": OTHER_TRIANGLE[UPLO[uplo]]}),
        operands=lambda n, **_: [OperandSpec((n, n), dtype, "dominant")],
        repeatable=True,
        sizes=sizes,
        inputs=inputs,
        flops=lambda n, **_: precision.weight * (n + 1.0) * (n + 0.5) * n / 3,
        terms=lambda **_: ["n*n*n"],
        check=check,
    )


def _singular(info: int) -> LinAlgError:
    return LinAlgError(f"the matrix is singular: the pivot at index {info - 1} is exactly zero")


def _with_pivots(backend: BlasBackend, ipiv: Array, factor: Callable[[int], None]) -> None:
    """Call `factor` with an address for the pivots, which a library may write in 64 bits."""
    address, _ = backend.locate(ipiv, PIVOT, True)
    if backend.pivot_dtype == PIVOT:
        factor(address)
        return
    pivots = ipiv.astype(backend.pivot_dtype)
    try:
        factor(backend.locate(pivots, backend.pivot_dtype)[0])
    finally:
        ipiv[...] = pivots


def getrf(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}getrf", precision.dtype

    def sizes(a: Shape, ipiv: Shape, **_: Any) -> Shape:
        if len(a) == 2 and len(ipiv) == 1 and ipiv[0] >= min(a):
            return a
        raise shape_error(name, "a is m x n, and ipiv is a vector of at least min(m, n)", a, ipiv)

    def run(a: Array, ipiv: Array) -> None:
        """a = P L U. `ipiv` is int32 and counts rows from 1, as in LAPACK."""
        m, n = sizes(a.shape, ipiv.shape)
        backend = current_backend()
        pa, lda = backend.locate(a, dtype, True)
        if m and n:
            routine = backend.routines[name]
            _with_pivots(backend, ipiv, lambda at: routine(m, n, pa, lda, at, _singular))

    def operands(m: int, n: int) -> list[OperandSpec]:
        return [OperandSpec((m, n), dtype), OperandSpec((np.minimum(m, n),), PIVOT, "pivots")]

    def flops(m: int, n: int) -> Any:
        k = np.minimum(m, n) * 1.0
        return precision.weight * k * k * (np.maximum(m, n) - k / 3)

    return define(
        name,
        run,
        (RW, W),
        dims="m n",
        sizes=sizes,
        operands=operands,
        flops=flops,
        terms=lambda **_: ["m*n*min(m,n)"],
        check=_check_getrf,
    )


def _check_getrf(before: Sequence[Array], after: Sequence[Array]) -> float:
    factors, ipiv = after
    k = min(factors.shape)
    rows = np.arange(len(factors))
    for i, pivot in enumerate(ipiv[:k] - 1):
        if not i <= pivot < len(rows):
            return math.inf
        rows[[i, pivot]] = rows[[pivot, i]]
    product = triangle(factors[:, :k], "L", "U") @ triangle(factors[:k], "U")
    return relative_error(product, before[0][rows])


def sytrf(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}sytrf", precision.dtype

    def sizes(a: Shape, ipiv: Shape, work: Shape, **_: Any) -> Shape:
        if len(a) == 2 and len(ipiv) == 1 and a[0] == a[1] <= ipiv[0]:
            require_work(name, work, min(a[0], 1))
            return a[:1]
        raise shape_error(name, "a is n x n, and ipiv is a vector of at least n", a, ipiv)

    def run(a: Array, ipiv: Array, work: Array, *, uplo: str = "L") -> None:
        """a = L D L^T with Bunch-Kaufman pivots. Less than 64 n of `work` makes it slower."""
        (n,) = sizes(a.shape, ipiv.shape, work.shape)
        backend = current_backend()
        pa, lda = backend.locate(a, dtype, True)
        if n:
            problem = UPLO[uplo], n, pa, lda
            room = locate_work(backend, work, dtype), work.size
            routine = backend.routines[name]
            _with_pivots(backend, ipiv, lambda at: routine(*problem, at, *room, _singular))

    def inputs(rng: np.random.Generator, n: int, **_: Any) -> Sequence[Array]:
        a = near_identity(rng, dtype, n)
        return [np.add(a, a.T, order="F"), np.zeros(n, PIVOT), np.zeros(_SYTRF_BLOCK * n, dtype)]

    return define(
        name,
        run,
        (RW, W, SCRATCH),
        operands=lambda n, **_: [
            OperandSpec((n, n), dtype, "dominant"),
            OperandSpec((n,), PIVOT, "pivots"),
            OperandSpec((_SYTRF_BLOCK * n,), dtype, "workspace"),
        ],
        dims="n",
        flags=(UPLO,),
        sizes=sizes,
        inputs=inputs,
        flops=lambda n, **_: precision.weight * (n + 1.0) * (n + 0.5) * n / 3,
        terms=lambda **_: ["n*n*n"],
        check=_check_sytrf,
    )


def _check_sytrf(before: Sequence[Array], after: Sequence[Array], uplo: str = "L") -> float:
    """The backward error of a solve with the factors."""
    from scipy.linalg import get_lapack_funcs

    half = triangle(before[0], uplo)
    a, n = half + half.T - np.diag(half.diagonal()), len(half)
    factors, ipiv = wide(after[0]), after[1][:n]
    if not n or not np.all((ipiv != 0) & (abs(ipiv) <= n)):
        return math.inf if n else 0.0
    b = np.cos(np.arange(n)).astype(a.dtype)[:, None]
    x, _ = get_lapack_funcs("sytrs", (factors,))(factors, ipiv, b, lower=UPLO[uplo] == b"L")
    return relative_error(a @ x, b, abs(a) @ abs(x))


def potrs(precision: Precision) -> Codelet:
    """b = inv(L L^H) b, or with U^H U, where a holds the factor."""

    def check(before: Arrays, after: Arrays, uplo: str = "L") -> float:
        return _backward_error(_cholesky_product(before[0], uplo), before, after)

    return _solve(precision, "potrs", {"a": R, "b": RW}, flags=(UPLO,), check=check)


def trtrs(precision: Precision) -> Codelet:
    """b = inv(op(a)) b, for a triangular a."""

    def check(
        before: Arrays, after: Arrays, uplo: str = "L", trans: str = "N", diag: str = "N"
    ) -> float:
        return _backward_error(op(triangle(before[0], uplo, diag), trans), before, after)

    flags = UPLO, precision.transposes("trans", "N"), DIAG
    modes = {"a": R, "b": RW}
    return _solve(precision, "trtrs", modes, triangles=1, flags=flags, check=check)


def getrs(precision: Precision) -> Codelet:
    """b = inv(op(P L U)) b, where a and ipiv are as getrf leaves them."""

    def inputs(rng: np.random.Generator, n: int, k: int, **_: Any) -> Arrays:
        return [*_lu_factors(rng, precision, n), uniform(rng, precision.dtype, n, k)]

    def check(before: Arrays, after: Arrays, trans: str = "N") -> float:
        return _backward_error(op(_lu_product(*before[:2]), trans), before, after)

    return _solve(
        precision,
        "getrs",
        {"a": R, "ipiv": R, "b": RW},
        flags=(precision.transposes("trans", "N"),),
        inputs=inputs,
        needs_inputs=True,
        check=check,
    )


def posv(precision: Precision) -> Codelet:
    """potrf and then potrs."""

    def inputs(rng: np.random.Generator, n: int, k: int, **_: Any) -> Arrays:
        return [positive_definite(rng, precision.dtype, n), uniform(rng, precision.dtype, n, k)]

    def check(before: Arrays, after: Arrays, uplo: str = "L") -> float:
        return _backward_error(hermitian(before[0], uplo), before, after)

    return _solve(
        precision,
        "posv",
        {"a": RW, "b": RW},
        cubes=1 / 3,
        flags=(UPLO,),
        failure="the matrix is not positive definite at index {index}",
        inputs=inputs,
        check=check,
    )


def gesv(precision: Precision) -> Codelet:
    """getrf and then getrs."""

    def check(before: Arrays, after: Arrays) -> float:
        return _backward_error(wide(before[0]), before, after)

    # Without a large diagonal, rows are interchanged as they are in most real calls.
    modes = {"a": RW, "ipiv": W, "b": RW}
    return _solve(precision, "gesv", modes, cubes=2 / 3, content="random", check=check)


def _cholesky_product(a: Array, uplo: str) -> Array:
    factor = triangle(a, uplo)
    lower = factor if uplo.upper() == "L" else factor.conj().T
    return lower @ lower.conj().T


def _lu_factors(rng: np.random.Generator, precision: Precision, n: int) -> tuple[Array, Array]:
    """A matrix and pivots such as getrf leaves."""
    ipiv = rng.integers(np.arange(n), max(n, 1), dtype=PIVOT) + 1
    return near_identity(rng, precision.dtype, n), ipiv


def _lu_product(factors: Array, ipiv: Array) -> Array:
    a = triangle(factors, "L", "U") @ triangle(factors, "U")
    for row, pivot in reversed(list(enumerate(ipiv - 1))):
        a[[row, pivot]] = a[[pivot, row]]
    return a


def _backward_error(a: Array, before: Arrays, after: Arrays) -> float:
    b, x = before[-1], after[-1]
    return relative_error(a @ x, b, abs(a) @ abs(x))


def _solve(
    precision: Precision,
    family: str,
    modes: Mapping[str, Mode],
    *,
    triangles: int = 2,
    cubes: float = 0,
    content: Any = "dominant",
    failure: str = _SINGULAR,
    **description: Any,
) -> Codelet:
    """A kernel that solves with so many `triangles`, after a factorisation of `cubes` n^3 flops."""

    def operands(n: int, k: int, **_: Any) -> list[OperandSpec]:
        specs = {
            "a": OperandSpec((n, n), precision.dtype, content),
            "ipiv": OperandSpec((n,), PIVOT, "pivots"),
            "b": OperandSpec((n, k), precision.dtype),
        }
        return [specs[name] for name in modes]

    return from_signature(
        precision,
        family,
        modes,
        rule="a is n x n, b is n x k, and any ipiv is a vector of n",
        sizes=lambda *shapes, **_: shapes[-1],
        operands=operands,
        flops=lambda n, k, **_: 1.0 * precision.weight * n * n * (triangles * k + cubes * n),
        terms=["n*n*k", "n*n*n"] if cubes else ["n*n*k"],
        failure=failure,
        **description,
    )


def gels(precision: Precision) -> Codelet:
    """b's first rows = the x of least norm that minimises |op(a) x - b|, for an a of full rank."""
    return _least_squares(
        precision,
        "gels",
        {"a": RW, "b": RW},
        flags=(precision.flag("trans", "N" + precision.adjoint),),
        workspace=lambda m, n, k, **_: Workspace((BLOCK + 1) * (np.minimum(m, n) + k + BLOCK)),
        failure="the matrix lacks full rank: the pivot at index {index} is exactly zero",
    )


def gelsd(precision: Precision) -> Codelet:
    """As gels, for any rank, by the singular values s."""

    def workspace(m: int, n: int, k: int) -> Workspace:
        least = np.minimum(m, n)
        levels = 27  # of divide and conquer at most, as it stops at 25 rows out of 2^31
        tree = (62 + 8 * levels) * least + 26**2
        work = tree + least * (least + k) + BLOCK * (m + n + k + least + BLOCK)
        rwork = tree + (n + 77) * (k + 1) if precision.is_complex else 0
        return Workspace(work, rwork, 1 + (11 + 3 * levels) * least, {"rank": 1})

    return _least_squares(
        precision,
        "gelsd",
        {"a": RW, "b": RW, "s": W},
        workspace=workspace,
        fixed=lambda **_: {"rcond": -1},  # the machine's precision
        valid=lambda m, n, k: bool(min(m, n, k) > 0),
        failure=NO_CONVERGENCE,
    )


def _least_squares(
    precision: Precision, family: str, modes: Mapping[str, Mode], **description: Any
) -> Codelet:
    def operands(m: int, n: int, k: int, **_: Any) -> list[OperandSpec]:
        values = OperandSpec((np.minimum(m, n),), precision.real_dtype)
        return [*precision.random((m, n), (np.maximum(m, n), k)), values][: len(modes)]

    def flops(m: int, n: int, k: int, **_: Any) -> Any:
        least, most = np.minimum(m, n) * 1.0, np.maximum(m, n)
        return precision.weight * least * (2 * least * (most - least / 3) + k * (4 * most - least))

    def check(before: Arrays, after: Arrays, trans: str = "N") -> float:
        """By the normal equations, which hold to rounding however a is conditioned."""
        a = op(wide(before[0]), trans)
        b, x, adjoint = before[1][: a.shape[0]], after[1][: a.shape[1]], a.conj().T
        return relative_error(adjoint @ (a @ x), adjoint @ b, abs(adjoint) @ (abs(a) @ abs(x)))

    return from_signature(
        precision,
        family,
        modes,
        rule="a is m x n and b is max(m, n) x k"
        + ("; s is a real vector of min(m, n), and none is empty" if "s" in modes else ""),
        sizes=lambda a, b, *_, **__: a + b[1:],
        operands=operands,
        flops=flops,
        terms=["m*n*min(m,n)", "m*n*k"],
        check=check,
        **description,
    )


def trtri(precision: Precision) -> Codelet:
    """a = inv(a), for a triangular a."""

    def check(before: Arrays, after: Arrays, uplo: str = "L", diag: str = "N") -> float:
        return _inverse_error(triangle(before[0], uplo, diag), triangle(after[0], uplo, diag))

    return _inverse(precision, "trtri", {"a": RW}, 1 / 3, flags=(UPLO, DIAG), check=check)


def potri(precision: Precision) -> Codelet:
    """One triangle of a = inv(L L^H), or with U^H U, where a holds the factor."""

    def inputs(rng: np.random.Generator, n: int, **_: Any) -> Arrays:
        return [positive_definite(rng, precision.dtype, n)]  # a factor's diagonal is real

    def check(before: Arrays, after: Arrays, uplo: str = "L") -> float:
        return _inverse_error(_cholesky_product(before[0], uplo), hermitian(after[0], uplo))

    return _inverse(precision, "potri", {"a": RW}, 2 / 3, flags=(UPLO,), inputs=inputs, check=check)


def getri(precision: Precision) -> Codelet:
    """a = inv(P L U), where a and ipiv are as getrf leaves them."""

    def workspace(n: int) -> Workspace:
        return Workspace(BLOCK * (n + 1))

    def inputs(rng: np.random.Generator, n: int) -> Arrays:
        work = random_operands(lambda: [workspace(n).operand(precision)], rng)
        return [*_lu_factors(rng, precision, n), *work]

    return _inverse(
        precision,
        "getri",
        {"a": RW, "ipiv": R},
        4 / 3,
        workspace=workspace,
        inputs=inputs,
        needs_inputs=True,
        check=lambda before, after: _inverse_error(_lu_product(*before[:2]), after[0]),
    )


def _inverse_error(a: Array, inverse: Array) -> float:
    return relative_error(a @ inverse, np.eye(len(a)))


def _inverse(
    precision: Precision, family: str, modes: Mapping[str, Mode], cubes: float, **description: Any
) -> Codelet:
    """A kernel that inverts a matrix in place, in `cubes` n^3 flops."""

    def operands(n: int, **_: Any) -> list[OperandSpec]:
        a = OperandSpec((n, n), precision.dtype, "dominant")
        return [a, OperandSpec((n,), PIVOT, "pivots")][: len(modes)]

    return from_signature(
        precision,
        family,
        modes,
        rule="a is n x n, and any ipiv is a vector of n",
        sizes=lambda a, *_, **__: a[:1],
        operands=operands,
        flops=lambda n, **_: precision.weight * cubes * n * n * n,
        terms=["n*n*n"],
        failure=_SINGULAR,
        **description,
    )


def gecon(precision: Precision) -> Codelet:
    """rcond = an estimate of 1 / (anorm |inv(L U)|), where a is as getrf leaves it."""

    def factors(a: Array, **_: Any) -> Array:
        from scipy.linalg import lu_factor

        return np.asfortranarray(lu_factor(a)[0]) if a.size else a

    def exact(a: Array, norm: str = "O", anorm: float = 1) -> float:
        return 1 / (anorm * _norm(np.linalg.inv(triangle(a, "L", "U") @ triangle(a, "U")), norm))

    return _condition(
        precision, "gecon", factors, exact, flags=(_NORM,), scalars={"anorm": 1}, required=_ANORM
    )


def pocon(precision: Precision) -> Codelet:
    """As gecon in the one-norm, where a is as potrf leaves it."""

    def factors(a: Array, uplo: str = "L") -> Array:
        lower = np.linalg.cholesky(a @ a.conj().T + np.eye(len(a), dtype=a.dtype))
        return np.asfortranarray(lower if uplo.upper() == "L" else lower.conj().T)

    def exact(a: Array, uplo: str = "L", anorm: float = 1) -> float:
        return 1 / (anorm * _norm(np.linalg.inv(_cholesky_product(a, uplo)), "O"))

    return _condition(
        precision, "pocon", factors, exact, flags=(UPLO,), scalars={"anorm": 1}, required=_ANORM
    )


def trcon(precision: Precision) -> Codelet:
    """rcond = an estimate of 1 / (|a| |inv(a)|), for a triangular a."""

    def factors(a: Array, uplo: str = "L", diag: str = "N", **_: Any) -> Array:
        upper = np.asarray(np.linalg.qr(a, mode="r"))
        if diag.upper() == "U":
            upper /= upper.diagonal()[:, None]
        return np.asfortranarray(upper.T if uplo.upper() == "L" else upper)

    def exact(a: Array, norm: str = "O", uplo: str = "L", diag: str = "N") -> float:
        a = triangle(a, uplo, diag)
        return 1 / (_norm(a, norm) * _norm(np.linalg.inv(a), norm))

    return _condition(precision, "trcon", factors, exact, flags=(_NORM, UPLO, DIAG))


def _norm(a: Array, norm: str) -> float:
    return float(abs(a).sum(axis=0 if norm.upper() == "O" else 1).max())


def _condition(
    precision: Precision,
    family: str,
    factors: Callable[..., Array],
    exact: Callable[..., float],
    **description: Any,
) -> Codelet:
    """A kernel that estimates `exact(a, **args)`, by a few triangular solves.

    Those take a quicker path near the identity, so it is timed on the `factors` of a random matrix.
    """

    def inputs(rng: np.random.Generator, n: int, **flags: Any) -> Arrays:
        assert made.operands is not None
        a, rcond, work = random_operands(made.operands, rng, n=n, **flags)
        return [factors(a, **flags), np.zeros_like(rcond), work]

    def check(before: Arrays, after: Arrays, **args: Any) -> float:
        ratio = after[1][0] / (exact(before[0], **args) if before[0].size else 1)
        # But for rounding the estimate is never too low, and it is seldom three times too high.
        return 0.0 if 0.5 < ratio < 10 else np.inf

    made = from_signature(
        precision,
        family,
        {"a": R, "rcond": W},
        rule="a is n x n, and rcond is a real vector of one element",
        sizes=lambda a, *_, **__: a[:1],
        operands=lambda n, **_: [
            *precision.random((n, n)),
            OperandSpec((1,), precision.real_dtype),
        ],
        workspace=lambda n, **_: Workspace(4 * n, 2 * n, n),
        inputs=inputs,
        needs_inputs=True,
        terms=["n*n"],
        failure="the estimate is not finite",
        check=check,
        **description,
    )
    return made
