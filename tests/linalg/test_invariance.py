"""No solver's answer depends on the units of the unknowns, or on their order."""

import numpy as np
import pytest
import scipy.sparse

from perfcal_runtime import linalg
from perfcal_runtime.linalg.sparse.equilibration import unit_scales
from support.matrices import DTYPES, definite, random

ORDER = 20


def indefinite(rng, zero_diagonal=0.0):
    """A symmetric matrix of small integers, many of them zero, that is well conditioned."""
    while True:
        a = np.tril(rng.integers(-4, 5, (ORDER, ORDER)) * (rng.random((ORDER, ORDER)) < 0.3))
        a = a + np.tril(a, -1).T
        a[np.diag_indices(ORDER)] *= rng.random(ORDER) >= zero_diagonal
        if np.linalg.cond(a) < 300:
            return a.astype(float)


def units(rng, dtype):
    most = 17 if np.finfo(dtype).bits == 64 else 10
    return 2.0 ** rng.integers(-most, most + 1, ORDER)


def assert_accurate(found, x):
    assert abs(found - x).max() <= 3000 * np.finfo(found.dtype).eps * abs(x).max()


def by_cholesky(rt, a, b):
    lower = linalg.cholesky(rt, a, tile=8)
    y = linalg.solve_triangular(rt, lower, b, tile=8)
    return linalg.solve_triangular(rt, lower, y, trans="C", tile=8)


def by_sparse(method):
    def solve(rt, a, b):
        return linalg.sparse_factor(rt, scipy.sparse.csr_array(a), method=method).solve(b)

    return solve


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("solve", [by_cholesky, by_sparse("cholesky"), by_sparse("ldlt")])
def test_definite_systems(rt, solve, dtype):
    rng = np.random.default_rng(1)
    a, x = definite(dtype, ORDER), random(dtype, ORDER)
    a, d, order = (a + a.conj().T) / 2, units(rng, dtype), rng.permutation(ORDER)
    scaled = (a * np.outer(d, d))[np.ix_(order, order)].astype(dtype)
    assert_accurate(
        (solve(rt, scaled, (d * (a @ x))[order].astype(dtype)) * d[order]).astype(dtype), x[order]
    )


def by_qr(rt, a, b):
    return linalg.lstsq(rt, a, b, tile=8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("solve", [by_cholesky, by_qr, by_sparse("cholesky"), by_sparse("ldlt")])
def test_the_solvers_own_arithmetic_does_not_trip_a_strict_error_state(rt, solve, dtype):
    a, x = definite(dtype, ORDER), random(dtype, ORDER)
    a = (a + a.conj().T) / 2
    with np.errstate(all="raise"):
        assert_accurate(solve(rt, a, a @ x), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("zero_diagonal", [0, 1])
def test_indefinite_systems(rt, dtype, zero_diagonal):
    def outcome(a, b, d):
        try:
            found = by_sparse("ldlt")(rt, (a * np.outer(d, d)).astype(dtype), (d * b).astype(dtype))
        except np.linalg.LinAlgError:
            return None
        return (found * d).astype(dtype)

    rng, solved = np.random.default_rng(2), 0
    for _ in range(12):
        order = rng.permutation(ORDER)
        a, x = indefinite(rng, zero_diagonal)[np.ix_(order, order)], rng.integers(-9, 9, ORDER)
        for d in (np.ones(ORDER), units(rng, dtype)):
            if (found := outcome(a, a @ x, d)) is not None:
                assert_accurate(found, x)
                solved += 1
    assert solved >= 20  # the rest may be refused, since no rows are exchanged


@pytest.mark.parametrize("zero_diagonal", [0, 0.5, 1])
def test_the_equilibrated_matrix_has_no_units(zero_diagonal):
    rng = np.random.default_rng(3)
    a, d = indefinite(rng, zero_diagonal), units(rng, float)

    def equilibrated(a):
        scales = unit_scales(scipy.sparse.csr_array(a))
        return a / np.outer(scales, scales)

    assert equilibrated(a * np.outer(d, d)) == pytest.approx(equilibrated(a), rel=0.01)


@pytest.mark.parametrize("dtype", DTYPES)
def test_least_squares(rt, dtype):
    rng = np.random.default_rng(4)
    a, x, d = random(dtype, 50, ORDER), random(dtype, ORDER), units(rng, dtype).astype(dtype)
    rows, columns = rng.permutation(50), rng.permutation(ORDER)
    scaled = (a * d)[np.ix_(rows, columns)]
    assert_accurate(linalg.lstsq(rt, scaled, (a @ x)[rows], tile=8) * d[columns], x[columns])
    least_norm = np.linalg.lstsq(a.T, x)[0]
    assert_accurate(linalg.lstsq(rt, scaled.T, (d * x)[columns], tile=8), least_norm[rows])


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_of_lower_rank_are_refused(rt, dtype):
    for seed in range(15):
        a = random(dtype, 60, 19, seed=seed) @ random(dtype, 19, 20, seed=seed)
        with pytest.raises(np.linalg.LinAlgError, match=r"full rank: column 1[89]"):
            linalg.lstsq(rt, a, np.ones(60, dtype), tile=12)


@pytest.mark.parametrize("tile", [2, 64])
def test_a_small_difference_of_large_columns_is_dependent(rt, tile):
    rng = np.random.default_rng(5)
    start, duration = 1.7e9 + rng.integers(0, 10**7, 40), rng.integers(1, 3600, 40)
    a = np.column_stack([start, start + duration, duration])
    with pytest.raises(np.linalg.LinAlgError, match="full rank: column 2"):
        linalg.lstsq(rt, a, np.ones(40), tile=tile)
    assert linalg.lstsq(rt, a[:, :2], duration, tile=tile) == pytest.approx([-1, 1])


def test_ill_conditioned_columns_of_full_rank_are_solved(rt):
    a = np.vander(np.linspace(0, 1, 200), 16)  # its condition is about 1e11
    assert linalg.lstsq(rt, a, a.sum(axis=1), tile=6) == pytest.approx(np.ones(16), abs=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_numbers_at_the_ends_of_the_range_are_solved_or_refused(rt, dtype):
    a, limits = definite(dtype, 6), np.finfo(dtype)
    subnormal, small, b = a * (limits.tiny / 1000), a * (limits.tiny * 1000), a[:, 0]
    for solve in (linalg.lstsq, linalg.solve_triangular):
        with pytest.raises(np.linalg.LinAlgError, match="too small"):
            solve(rt, subnormal, subnormal[:, 0], tile=4)
        with pytest.raises(np.linalg.LinAlgError, match="overflows"):
            solve(rt, small, b * 1e8, tile=4)
        for scaled in (small, a * (limits.max / 1000)):
            assert_accurate(solve(rt, scaled, scaled[:, 0], tile=4), np.eye(6)[0])


def test_numpy_takes_a_tiled_matrix_for_its_entries(rt):
    a = random(float, 5, 3)
    tiled = linalg.TiledMatrix.from_array(rt, a, tile=2)
    assert np.array_equal(np.asarray(tiled), a)
    assert np.array(tiled, np.float32).dtype == np.float32
    assert np.linalg.norm(tiled) == pytest.approx(np.linalg.norm(a))
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(tiled, copy=False)
