import itertools

import numpy as np
import pytest
import scipy.linalg

from perfcal_runtime import InputError, linalg
from support.matrices import DTYPES, LAYOUTS, assert_close, frozen, laid_out, op, random
from support.programs import call

FLAGS = [
    dict(zip(("side", "uplo", "trans", "diag"), each, strict=True))
    for each in itertools.product("LR", "LU", "NTC", "NU")
]


def solve_and_check(rt, dtype, n, others, flags, orders="FF", **options):
    """What is not to be read is NaN."""
    a = random(dtype, n, n) / max(n, 1) + np.eye(n, dtype=dtype) * 2
    triangle, unit = np.tril if flags["uplo"] == "L" else np.triu, flags["diag"] == "U"
    meant, given = triangle(a), np.where(triangle(np.ones((n, n))), a, np.nan)
    if unit:
        np.fill_diagonal(meant, 1)
        np.fill_diagonal(given, np.nan)
    b = random(dtype, *((n, others) if flags["side"] == "L" else (others, n)))
    given = frozen(laid_out(given, orders[0]))
    x = linalg.solve_triangular(rt, given, laid_out(b, orders[1]), **flags, **options)
    meant = op(meant, flags["trans"])
    assert x.dtype == dtype
    assert_close(meant @ x if flags["side"] == "L" else x @ meant, b)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_side_and_triangle(anywhere, dtype):
    for flags in FLAGS:
        solve_and_check(anywhere, dtype, 7, 5, flags, tile=4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(rt, layout):
    for flags, order, overwrite in itertools.product(FLAGS, "FC", [False, True]):
        solve_and_check(rt, complex, 7, 4, flags, [order, layout], tile=3, overwrite=overwrite)


def test_any_size(rt):
    for n, others, flags in itertools.product([0, 1, 13], [0, 1, 5], FLAGS[::5]):
        solve_and_check(rt, float, n, others, flags, tile=4)
    solve_and_check(rt, float, 70, 3, FLAGS[0])


def test_vectors_and_integers(rt):
    a, b = np.tril(np.arange(1, 26).reshape(5, 5)), np.arange(5)
    expected = scipy.linalg.solve_triangular(a, b, lower=True)
    assert_close(linalg.solve_triangular(rt, a, b, tile=2), expected)
    assert_close(linalg.solve_triangular(rt, a.T, b, side="r", uplo="u", tile=2), expected)


def test_overwrite_uses_b_even_if_it_is_a(rt):
    a = np.asfortranarray(np.tril(random(float, 6, 6)) + 9 * np.eye(6))
    assert linalg.solve_triangular(rt, a, a, tile=4, overwrite=True) is a
    assert_close(a, np.eye(6))


def test_a_zero_on_the_diagonal_is_named_and_b_is_kept(anywhere):
    a, b = np.diag([1.0, 1, 1, 0, 1, 0]), np.ones((6, 2))
    for overwrite in (False, True):
        with pytest.raises(np.linalg.LinAlgError, match="zero at index 3"):
            linalg.solve_triangular(anywhere, a, b, tile=2, overwrite=overwrite)
        assert (b == 1).all()


def solve_ones(rt, a, tiled, **options):
    operands = [a, np.ones((len(a), 1))]
    if tiled:
        operands = [linalg.TiledMatrix.from_array(rt, each, tile=2) for each in operands]
    return np.asarray(linalg.solve_triangular(rt, *operands, tile=2, **options))[:, 0]


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("place", [(0, 1), (0, 4), (2, 3)])
def test_an_upper_triangular_matrix_needs_its_uplo(anywhere, tiled, place):
    a = np.eye(5)
    a[place] = 3
    with pytest.raises(InputError, match='none below: give uplo="U"'):
        solve_ones(anywhere, a, tiled)
    assert_close(a @ solve_ones(anywhere, a, tiled, uplo="U"), np.ones(5))
    assert_close(solve_ones(anywhere, a, tiled, uplo="L"), np.ones(5))


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("places", [[], [(4, 0)], [(0, 1), (4, 2)], [(0, 4), (3, 2)]])
def test_any_other_matrix_is_taken_as_lower_triangular(rt, tiled, places):
    a = np.eye(5)
    for place in places:
        a[place] = 3
    assert_close(np.tril(a) @ solve_ones(rt, a, tiled), np.ones(5))


def test_nan_above_a_diagonal_is_no_data(rt):
    assert_close(solve_ones(rt, np.where(np.tri(5), np.eye(5), np.nan), False), np.ones(5))


def test_the_triangles_are_judged_after_earlier_tasks_and_before_b_is_overwritten(rt):
    def make_upper():
        a[0, 1] = 1

    a, b = 2 * np.eye(3), np.ones(3)
    rt.submit(call, rt.register(a), args={"function": make_upper})
    with pytest.raises(InputError, match="none below"):
        linalg.solve_triangular(rt, a, b, tile=2, overwrite=True)
    assert (b == 1).all()


def test_bad_arguments_are_named(rt):
    with pytest.raises(InputError, match="a is 3 x 3, so b needs 3 columns, and it is 3 x 2"):
        linalg.solve_triangular(rt, np.eye(3), np.ones((3, 2)), side="R")
    with pytest.raises(InputError, match="uplo must be one of L, U, not True"):
        linalg.solve_triangular(rt, np.eye(3), np.ones(3), uplo=True)
    with pytest.raises(InputError, match="b is NaN at row 1"):
        linalg.solve_triangular(rt, np.eye(3), [1, np.nan, 1])
