"""Results against SciPy's own wrappers, with NaN wherever a kernel must not look."""

import itertools

import numpy as np
import pytest
from numpy.linalg import LinAlgError
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from perfcal_runtime import kernels
from perfcal_runtime.codelets import can_run
from perfcal_runtime.kernels.checks import near_identity, positive_definite, uniform

OPS = {"N": 0, "T": 1, "C": 2}


@pytest.fixture
def rng():
    return np.random.default_rng(2)


def each_precision(bench, family):
    """The family's kernels with their types. None, where the worker lacks the family."""
    found = [(kernels.get(p + family), dtype) for p, dtype in kernels.PRECISIONS.items()]
    lapack = family in ("potrf", "getrf", "gemqrt", "tpqrt", "tpmqrt")
    lacks = {"cpu-ref": lapack, "cpu-blis": lapack, "cuda": family == "tpqrt"}.get(
        bench.spec.device
    )
    assert [can_run(bench.spec, kernel) for kernel, _ in found] == [not lacks] * 4
    return [] if lacks else found


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=200 * np.finfo(found.dtype).eps)


def only(a, mask):
    return np.where(mask, a, np.nan)


def half(n, uplo):
    return np.tri(n, dtype=bool) if uplo == "L" else np.tri(n, dtype=bool).T


def test_gemm_with_zero_beta_ignores_what_c_held(bench, rng):
    for kernel, dtype in each_precision(bench, "gemm"):
        a, b = uniform(rng, dtype, 4, 6), uniform(rng, dtype, 5, 4)
        c = np.full((6, 5), np.nan, dtype)
        *_, c = bench.run(kernel, [a, b, c], transa="C", transb="t", alpha=2, beta=0)
        assert_same(c, 2 * a.conj().T @ b.T)


@pytest.mark.parametrize("family", ["trsm", "trmm"])
def test_triangular_kernels_read_one_triangle(bench, rng, family):
    for kernel, dtype in each_precision(bench, family):
        for side, uplo, trans in itertools.product("LR", "LU", "NC"):
            n = 6 if side == "L" else 5
            a, b = near_identity(rng, dtype, n), uniform(rng, dtype, 6, 5)
            expected = get_blas_funcs(family, dtype=dtype)(
                1, a, b, side=side == "R", lower=uplo == "L", trans_a=OPS[trans]
            )
            operands = [only(a, half(n, uplo)), b]
            assert_same(
                bench.run(kernel, operands, side=side, uplo=uplo, transa=trans)[1], expected
            )


def test_herk_and_potrf_leave_the_other_triangle_alone(bench, rng):
    for uplo, order in itertools.product("LU", "FC"):
        mask = half(6, uplo)
        for kernel, dtype in each_precision(bench, "herk"):
            a, c = uniform(rng, dtype, 6, 3), positive_definite(rng, dtype, 6)
            _, found = bench.run(kernel, [a, only(c, mask)], order=order, uplo=uplo, alpha=-1)
            assert_same(found, only(c - a @ a.conj().T, mask))
        for kernel, dtype in each_precision(bench, "potrf"):
            a = positive_definite(rng, dtype, 6)
            (found,) = bench.run(kernel, [only(a, mask)], order=order, uplo=uplo)
            assert_same(found, only(np.linalg.cholesky(a, upper=uplo == "U"), mask))


def test_potrf_names_the_failing_index_in_the_whole_matrix(bench):
    for kernel, dtype in each_precision(bench, "potrf"):
        a = np.diag([1, 2, -1, 4]).astype(dtype)
        with pytest.raises(LinAlgError, match=r"index 102 \(leading minor of order 103\)"):
            bench.run(kernel, [a], offset=100)


def test_getrf_pivots_as_lapack_does_and_reports_a_singular_matrix(bench, rng):
    for kernel, dtype in each_precision(bench, "getrf"):
        for shape in ((7, 4), (4, 7)):
            a = uniform(rng, dtype, *shape)
            factors, pivots, _ = get_lapack_funcs("getrf", dtype=dtype)(a)
            found, ipiv = bench.run(kernel, [a, np.zeros(4, np.int32)])
            assert_same(found, factors)
            assert list(ipiv) == list(pivots + 1)
        with pytest.raises(LinAlgError, match="singular: the pivot at index 1"):
            bench.run(kernel, [np.ones((3, 3), dtype), np.zeros(3, np.int32)])


def upper_blocks(t):
    rows, columns = np.indices(t.shape)
    return only(t, rows <= columns % len(t))


def test_gemqrt_applies_reflectors_that_share_a_tile_with_r(bench, rng):
    for kernel, dtype in each_precision(bench, "gemqrt"):
        geqrt, gemqrt = get_lapack_funcs(("geqrt", "gemqrt"), dtype=dtype)
        for (rows, columns), ib in (((7, 5), 2), ((4, 6), 3), ((5, 5), 32)):
            k = min(rows, columns)
            v, t, _ = geqrt(min(ib, k), uniform(rng, dtype, rows, columns))
            q = [only(v, np.tri(rows, columns, -1, dtype=bool)), upper_blocks(t)]
            for side, trans in itertools.product("LR", kernel.flags["trans"]):
                c = uniform(rng, dtype, *((rows, 3) if side == "L" else (3, rows)))
                expected, _ = gemqrt(v[:, :k], t, c, side=side, trans=trans)
                operands = [*q, c, np.full(3 * min(ib, k), np.nan, dtype)]
                assert_same(bench.run(kernel, operands, side=side, trans=trans, ib=ib)[2], expected)


def pentagon(rows, k, l):
    return np.triu(np.ones((rows, k), bool), l - rows)


def test_tpmqrt_takes_any_trapezoid_on_either_side(bench, rng):
    for kernel, dtype in each_precision(bench, "tpmqrt"):
        tpqrt, tpmqrt = get_lapack_funcs(("tpqrt", "tpmqrt"), dtype=dtype)
        shapes = [(6, 5, l, 2) for l in range(6)] + [(3, 7, 3, 3), (3, 7, 2, 4), (4, 4, 4, 4)]
        for rows, k, l, ib in shapes:
            _, v, t, _ = tpqrt(l, ib, near_identity(rng, dtype, k), uniform(rng, dtype, rows, k))
            q = [only(v, pentagon(rows, k, l)), upper_blocks(t)]
            for side, trans in itertools.product("LR", kernel.flags["trans"]):
                a, b = (
                    uniform(rng, dtype, *((n, 3) if side == "L" else (3, n))) for n in (k, rows)
                )
                expected = tpmqrt(l, v, t, a, b, side=side, trans=trans)
                operands = [*q, a, b, np.full(3 * ib, np.nan, dtype)]
                found = bench.run(kernel, operands, side=side, trans=trans, l=l, ib=ib)
                assert_same(found[2], expected[0])
                assert_same(found[3], expected[1])


def test_tpqrt_leaves_the_reflectors_below_both_triangles_alone(bench, rng):
    for kernel, dtype in each_precision(bench, "tpqrt"):
        a, b = uniform(rng, dtype, 5, 5), uniform(rng, dtype, 3, 5)
        r, v, _, _ = get_lapack_funcs("tpqrt", dtype=dtype)(3, 2, a, b)
        masks = half(5, "U"), pentagon(3, 5, 3)
        operands = [only(a, masks[0]), only(b, masks[1]), np.zeros((2, 5), dtype)]
        found = bench.run(kernel, [*operands, np.zeros(10, dtype)], l=5)  # l is lowered to 3
        assert_same(found[0], only(r, masks[0]))
        assert_same(found[1], only(v, masks[1]))


def test_syr_updates_one_triangle(rng):
    for name, uplo in itertools.product(["ssyr", "dsyr", "cher", "zher"], "LU"):
        dtype = kernels.PRECISIONS[name[0]]
        x, a = uniform(rng, dtype, 10)[::2], positive_definite(rng, dtype, 5)
        expected = get_blas_funcs(name[1:], dtype=dtype)(-1.5, x, lower=uplo == "L", a=a)
        a = only(a, half(5, uplo))
        kernels.get(name)(x, a, uplo=uplo, alpha=-1.5)
        assert_same(a, only(expected, half(5, uplo)))
