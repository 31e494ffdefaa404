import pickle
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import scipy.linalg

from perfcal_runtime import RW, InputError, Runtime, codelet, linalg, simulate
from perfcal_runtime.core.registry import stand_in
from perfcal_runtime.linalg import TiledMatrix, elementwise
from perfcal_runtime.policies.eager import Eager
from support.matrices import assert_close, definite, made_up_model, random


def tiled(rt, *arrays, tile=4):
    return [TiledMatrix.from_array(rt, each, tile=tile) for each in arrays]


def test_a_factorisation_and_its_solve_form_one_graph(anywhere):
    a, b = definite(complex, 10, "C"), random(complex, 10, 5)
    ta, tb = tiled(anywhere, a, b)
    lower = linalg.cholesky(anywhere, ta)
    y = linalg.solve_triangular(anywhere, lower, tb)
    x = linalg.solve_triangular(anywhere, lower, y, trans="C", overwrite=True)
    assert x is y
    assert_close(linalg.matmul(anywhere, ta, x).to_array(), b, a, np.linalg.solve(a, b))
    assert_close(lower.to_array(), scipy.linalg.cholesky(a, lower=True))
    assert np.array_equal(ta.to_array(), a)


def test_qr_of_a_tiled_matrix_stays_tiled(anywhere):
    a, b = random(float, 14, 6), random(float, 14, 2)
    ta, tb = tiled(anywhere, a, b)
    factors = linalg.qr(anywhere, ta, tree="binary")
    x, rotated, r = (
        linalg.lstsq(anywhere, factors, tb),
        linalg.apply_q(anywhere, factors, ta, trans="C"),
        factors.r,
    )
    factors.free()
    assert_close(x.to_array(), scipy.linalg.lstsq(a, b)[0])
    assert_close(rotated.to_array()[:6], r.to_array())


def test_calls_on_tiled_matrices_do_not_wait(rt):
    gate = threading.Event()

    def entries(rows, columns):
        assert gate.wait(60)
        return 4 * np.eye(9)[rows, columns]

    a = TiledMatrix.from_function(rt, entries, shape=(9, 9), tile=4)
    lower = linalg.cholesky(rt, a)
    (square,) = linalg.gemm_batch(rt, [(lower, lower)])
    x = linalg.lstsq(rt, square, linalg.solve_triangular(rt, lower, a))
    gate.set()
    assert (x.shape, x.dtype, x.tile) == ((9, 9), float, 4)
    assert_close(x.to_array(), np.eye(9) / 2)


def test_an_array_among_the_operands_gives_an_array(rt):
    a, b = random(np.float32, 9, 9), random(float, 9, 3, order="C")
    ta, tc = tiled(rt, a, b)
    assert_close(linalg.matmul(rt, ta, b), a @ b)
    assert linalg.gemm(rt, a, b, tc, beta=1) is tc
    assert_close(tc.to_array(), a @ b + b)
    assert_close(linalg.gemm(rt, ta, ta, ta).to_array(), a @ a)


def test_tiles_take_tasks_of_your_own(rt):
    @codelet(modes=(RW,))
    def shift(tile):
        tile += np.eye(len(tile))

    (a,) = tiled(rt, np.zeros((6, 6), int))
    for tile in a.tiles.diagonal():
        rt.submit(shift, tile)
    assert np.array_equal(a.to_array(), np.eye(6))


def test_a_failure_reaches_whoever_asks_for_the_result(rt):
    bad, b = tiled(rt, np.diag([1.0, 1, 1, 1, 1, 0, 1, 1, 0]), np.ones((9, 1)))
    lower = linalg.cholesky(rt, bad)
    x = linalg.solve_triangular(rt, lower, b)
    for result in (x, x, lower):
        with pytest.raises(np.linalg.LinAlgError, match="not positive definite at index 5"):
            result.to_array()
    with pytest.raises(np.linalg.LinAlgError, match="zero at index 5"):
        linalg.solve_triangular(rt, bad, b).to_array()
    with pytest.raises(np.linalg.LinAlgError, match="column 5"):
        linalg.lstsq(rt, bad, b).to_array()


def test_misuse_is_named(rt):
    (a,), (other,) = tiled(rt, np.eye(5)), tiled(rt, np.eye(5), tile=3)
    with pytest.raises(InputError, match="tiles of 3 and 4 do not fit"):
        linalg.matmul(rt, a, other)
    with pytest.raises(InputError, match="tiles of 2 and 4 do not fit"):
        linalg.cholesky(rt, a, tile=2)
    with Runtime(workers={"cpu": 1}) as second, pytest.raises(InputError, match="another runtime"):
        linalg.cholesky(second, a)
    a.free()
    with pytest.raises(InputError, match="a has been freed"):
        linalg.cholesky(rt, a)
    with pytest.raises(InputError, match="array is NaN at row 0, column 1"):
        tiled(rt, [[1, np.nan]])
    with pytest.raises(InputError, match="shape must be two whole numbers"):
        TiledMatrix.from_function(rt, np.ones, shape=5, tile=2)
    with pytest.raises(InputError, match=r"gave float64 of shape \(3, 3\) for a tile"):
        TiledMatrix.from_function(rt, lambda *_: np.eye(3), shape=(2, 2), tile=2).to_array()


def test_priorities_are_bottom_levels():
    pushed = []

    class Watching(Eager):
        def push(self, task):
            pushed.append(task)
            super().push(task)

    def program(rt):
        linalg.cholesky(rt, stand_in((1280, 1280), float), tile=256)

    run = simulate(program, made_up_model(), policy=Watching())
    assert max(task.priority for task in pushed) == pytest.approx(run.critical_path_seconds)
    assert len({task.priority for task in pushed if task.name == "dgemm"}) > 3


def test_a_simulation_allocates_no_matrix():
    a = stand_in((40_000, 40_000), float)

    def program(rt):
        x = linalg.solve_triangular(rt, linalg.cholesky(rt, a, tile=10_000), a, tile=10_000)
        linalg.lstsq(rt, linalg.qr(rt, x, tile=10_000, overwrite=True), a)
        linalg.gemm(rt, a, a, x, beta=1, tile=10_000)

    model = made_up_model(cuda_slope=1e-12)
    tracemalloc.start()
    try:
        run = simulate(program, model)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert run.tasks["cuda"] and run.bytes_moved
    assert peak < a.nbytes / 100


@pytest.mark.parametrize("order", "FC")
def test_overwrite_needs_little_memory(rt, order):
    a, b = np.eye(1024, order=order), random(float, 1024, 1024, order=order)
    for call in (
        lambda: linalg.cholesky(rt, a, tile=128, overwrite=True),
        lambda: linalg.solve_triangular(rt, a, b, tile=128, overwrite=True),
        lambda: linalg.gemm(rt, a, a, b, tile=128),
        lambda: linalg.qr(rt, b, tile=128, overwrite=True),
    ):
        tracemalloc.start()
        try:
            call()
            assert tracemalloc.get_traced_memory()[1] < 0.3 * a.nbytes
        finally:
            tracemalloc.stop()


def test_the_functions_of_tasks_can_be_sent_to_other_processes():
    function = elementwise.COPY.implementations[0].function
    assert pickle.loads(pickle.dumps(function)) is function


def test_importing_linalg_does_not_load_scipy():
    code = "import sys; from perfcal_runtime import linalg; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
