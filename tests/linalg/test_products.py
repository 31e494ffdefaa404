import itertools

import numpy as np
import pytest

from perfcal_runtime import InputError, linalg, simulate
from perfcal_runtime.core.registry import stand_in
from support.matrices import (
    DTYPES,
    LAYOUTS,
    assert_close,
    frozen,
    laid_out,
    made_up_model,
    op,
    random,
)


def factors(dtype, m, n, k, transa="N", transb="N"):
    a = random(dtype, *((m, k) if transa == "N" else (k, m)), seed=1)
    return a, random(dtype, *((k, n) if transb == "N" else (n, k)), seed=2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gemm_with_every_transpose(anywhere, dtype):
    alpha, beta = (2 - 1j, 0.5j) if np.dtype(dtype).kind == "c" else (2, -0.5)
    for ta, tb in itertools.product("NTC", repeat=2):
        (a, b), c = factors(dtype, 13, 11, 9, ta, tb), random(dtype, 13, 11)
        expected = alpha * op(a, ta) @ op(b, tb) + beta * c
        flags = {"alpha": alpha, "beta": beta, "transa": ta, "transb": tb}
        assert linalg.gemm(anywhere, a, b, c, tile=7, **flags) is c
        assert_close(c, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gemm_with_every_layout(rt, layout):
    for la, lb, ta, tb in itertools.product(["F", "C", "strided"], ["block", "C"], "NTC", "NTC"):
        a, b = factors(complex, 7, 6, 5, ta, tb)
        c = laid_out(random(complex, 7, 6), layout)
        expected = op(a, ta) @ op(b, tb) + c
        a, b = frozen(laid_out(a, la)), frozen(laid_out(b, lb))
        linalg.gemm(rt, a, b, c, beta=1, transa=ta, transb=tb, tile=4)
        assert_close(c, expected)


def test_row_major_and_strided_operands_on_any_device(anywhere):
    for layout in LAYOUTS:
        a, b, c = (laid_out(random(float, 9, 9, seed=seed), layout) for seed in range(3))
        expected = a @ b - c
        assert_close(linalg.gemm(anywhere, a, b, c, beta=-1, tile=5), expected)


def test_any_size(rt):
    for (m, n, k), tile in itertools.product(itertools.product([0, 1, 7], repeat=3), [3, None]):
        (a, b), c = factors(float, m, n, k), random(float, m, n)
        assert_close(linalg.matmul(rt, a, b, tile=tile), a @ b, a, b)
        expected = a @ b + 3 * c
        assert_close(linalg.gemm(rt, a, b, c, beta=3, tile=tile), expected)


def test_vectors_follow_numpy(rt):
    a, x, y = random(float, 5, 7), random(float, 14)[::2], random(float, 5)
    assert_close(linalg.matmul(rt, a, x, tile=3), a @ x)
    assert_close(linalg.matmul(rt, y, a, tile=3), y @ a)
    assert linalg.matmul(rt, x, x, tile=3) == pytest.approx(x @ x)
    assert linalg.matmul(rt, [[1, 2]], [3, 4]).tolist() == [11]


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("i8", "i1", "f8"),
        ("?", "u1", "f8"),
        ("f2", "f2", "f4"),
        ("f4", "c8", "c8"),
        (">f8", "f4", "f8"),
    ],
)
def test_other_types_are_converted(rt, left, right, result):
    a = (np.arange(30).reshape(5, 6) % 2).astype(left)
    b = (np.arange(24).reshape(6, 4) % 5).astype(right)
    product = linalg.matmul(rt, a, b, tile=4)
    assert product.dtype == result
    assert np.array_equal(product, a.astype(complex) @ b.astype(complex))


def test_inputs_are_read_in_place_and_the_result_has_their_order(rt):
    for order in "FC":
        a = random(float, 8, 8, order=order)
        assert linalg.matmul(rt, a, a, tile=4).flags[f"{order}_CONTIGUOUS"]
    assert set(rt.statistics().kernels) == {"dgemm", "check_finite"}


def test_a_zero_beta_ignores_nan_in_c(anywhere):
    for k in (0, 6):
        a, b = factors(float, 6, 6, k)
        c = np.full((6, 6), np.nan)
        assert_close(linalg.gemm(anywhere, a, b, c, tile=4), a @ b)


def test_c_may_be_a_factor_or_a_block_beside_one(rt):
    a = random(float, 9, 9)
    expected = a @ a.T + a
    assert_close(linalg.gemm(rt, a, a.T, a, beta=1, tile=4), expected)
    expected = a[3:, 3:] - a[3:, :3] @ a[:3, 3:]
    linalg.gemm(rt, a[3:, :3], a[:3, 3:], a[3:, 3:], alpha=-1, beta=1, tile=4)
    assert_close(a[3:, 3:], expected)


def test_with_no_model_equal_workers_get_a_few_large_tiles(rt):
    a = random(np.float32, 800, 800)
    assert_close(linalg.matmul(rt, a, a), a @ a)
    assert rt.statistics().kernels["sgemm"] == {"cpu": 8}


def test_thin_products_make_few_tasks(rt):
    a = random(float, 2, 5000)
    assert_close(linalg.matmul(rt, a, a.T, tile=16), a @ a.T)
    assert rt.statistics().kernels["dgemm"] == {"cpu": 5}


@pytest.mark.parametrize("order", "FC")
def test_nan_is_located_and_leaves_c_as_it_was(rt, order):
    a, b = random(float, 9, 9), random(float, 9, 9, order=order)
    b[6, 1], b[8, 8] = np.nan, np.inf
    c = np.ones((9, 9))
    with pytest.raises(InputError, match="b is NaN at row 6, column 1"):
        linalg.gemm(rt, a, b, c, transb="T", tile=4)
    assert (c == 1).all()
    with pytest.raises(InputError, match="b is NaN at row 6, column 1"):
        linalg.matmul(rt, a, b, tile=4)


EYE = frozen(np.eye(3))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.ones((2, 4)), EYE), {}, "cannot multiply 2 x 4 by 3 x 3"),
        ((EYE, EYE, np.ones((3, 2))), {}, "the product is 3 x 3, but c is 3 x 2"),
        ((EYE, EYE, EYE), {}, "c is read-only"),
        ((EYE, EYE, np.ones((3, 3), int)), {}, "c is int64"),
        ((EYE, EYE, np.ones((3, 3))), {"alpha": 1j}, "make it complex128"),
        ((EYE, EYE, EYE.tolist()), {}, "must be an array, not list"),
        ((stand_in((10**7, 1), float),) * 2, {"transb": "T", "tile": 10**6}, "800,000.0 GB"),
        ((EYE, EYE), {"beta": 1}, "there is no c"),
        ((EYE, EYE), {"alpha": np.nan}, "alpha must be a finite number"),
        ((EYE, EYE), {"transa": "H"}, "transa must be one of N, T, C"),
        ((EYE, EYE), {"tile": 0}, "tile must be a whole number"),
        ((EYE, EYE), {"tile": 2.5}, "tile must be a whole number"),
        ((np.ones((3, 3, 3)), EYE), {}, r"a must be a matrix, and has shape \(3, 3, 3\)"),
        (([[1, 2], [3]], EYE), {}, "rows differ in length"),
        ((EYE, None), {}, "b must be a dense array of numbers, not NoneType"),
        ((EYE.astype(str), EYE), {}, "a must be a dense array of numbers"),
        ((np.ma.masked_equal(EYE, 0), EYE), {}, "a is a masked array"),
        ((stand_in((10**5,) * 2, float),) * 2, {"tile": 100}, "1,000,000,000 tasks"),
    ],
)
def test_bad_arguments_are_named(rt, arguments, options, message):
    with pytest.raises(InputError, match=message):
        linalg.gemm(rt, *arguments, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_batch_is_right_for_every_transpose_and_size(anywhere, dtype):
    flags = list(itertools.product("NTC", repeat=2))
    sizes = [(150, 97, 40), (0, 3, 2), (1, 1, 1), (5, 7, 0), (31, 2, 17)] * 2
    batch = [
        (*factors(dtype, *size, *pair), random(dtype, *size[:2], order="FC"[size[0] % 2]))
        for size, pair in zip(sizes, flags, strict=False)
    ]
    expected = [
        2 * op(a, ta) @ op(b, tb) + beta * c
        for beta, ((a, b, c), (ta, tb)) in enumerate(zip(batch, flags, strict=True))
    ]
    transa, transb = zip(*flags, strict=True)
    options = {"alpha": 2, "beta": np.arange(9), "transa": transa, "transb": transb}
    results = linalg.gemm_batch(anywhere, batch, **options)
    for result, (_, _, c), right in zip(results, batch, expected, strict=True):
        assert result is c
        assert_close(result, right)


@pytest.mark.parametrize(("ta", "tb"), list(itertools.product("NTC", repeat=2)))
def test_a_large_product_is_split_for_every_transpose(rt, ta, tb):
    a, b = factors(complex, 301, 203, 100, ta, tb)
    for pair in ((a, b), (np.ascontiguousarray(a), np.ascontiguousarray(b))):
        (product,) = linalg.gemm_batch(rt, [pair], transa=ta, transb=tb)
        assert_close(product, op(a, ta) @ op(b, tb))
    assert rt.statistics().kernels["zgemm"]["cpu"] >= 4


def simulated_batch(orders, model, workers):
    batch = [(stand_in((n, n), float),) * 2 for n in orders]
    return simulate(lambda rt: linalg.gemm_batch(rt, batch), model, workers=workers)


def test_the_model_decides_how_far_to_split():
    def pieces(orders, cores, fixed=1e-6):
        run = simulated_batch(orders, made_up_model(fixed=fixed), {"cpu": cores})
        return run.kernels["dgemm"]["cpu"]

    assert pieces([2048], 1) == 1
    assert pieces([2048], 8) == 8
    assert pieces([512] * 8, 8) == 8
    assert pieces([2048], 8, fixed=1000) == 1  # every call costs so much that nothing is gained
    assert 21 < pieces([2048] + [64] * 20, 8) <= 20 + 64


def test_splitting_balances_unequal_workers():
    run = simulated_batch([4096], made_up_model(cuda_slope=2e-11), {"cpu": 2, "cuda": 1})
    assert run.kernels["dgemm"].keys() == {"cpu", "cuda"}
    assert run.seconds < 0.9 * 2e-11 * 4096**3


def test_a_batch_reads_what_was_there_before_it(rt):
    a, b = random(float, 6, 6), random(float, 6, 6, seed=1)
    expected = [a @ a, b @ b]
    linalg.gemm_batch(rt, [(a, a, b), (b, b, a)])
    assert_close(b, expected[0])
    assert_close(a, expected[1])
    assert linalg.gemm_batch(rt, []) == []


def test_a_bad_product_is_named_and_nothing_is_written(rt):
    c = np.zeros((3, 3))
    for second, options, message in [
        ((EYE, np.ones((2, 2))), {}, "product 1: cannot multiply 3 x 3 by 2 x 2"),
        ((EYE, EYE * np.nan), {}, "b of product 1 is NaN at row 0, column 0"),
        ((EYE, EYE, c.T), {}, "c of product 1 shares memory"),
        (EYE, {}, "product 1 must be a tuple"),
        ((EYE, EYE), {"alpha": [1, 2, 3]}, "alpha has 3 values for 2 products"),
    ]:
        with pytest.raises(InputError, match=message):
            linalg.gemm_batch(rt, [(EYE, EYE, c), second], **options)
        assert not c.any()
