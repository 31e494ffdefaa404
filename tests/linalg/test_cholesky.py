import threading

import numpy as np
import pytest
import scipy.linalg

from perfcal_runtime import RW, InputError, Runtime, TaskError, codelet, kernels, linalg
from support.gpu_double import fake_gpus
from support.matrices import DTYPES, LAYOUTS, assert_close, definite, frozen, laid_out


def assert_factor_of(lower, a):
    assert not np.triu(lower, 1).any()
    assert_close(lower @ lower.conj().T, a)
    assert_close(lower, scipy.linalg.cholesky(a, lower=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_agrees_with_lapack(anywhere, dtype):
    for order in "FC":
        a = definite(dtype, 23, order)
        lower = linalg.cholesky(anywhere, frozen(a.copy(order)), tile=6)
        assert lower.dtype == dtype
        assert_factor_of(lower, a)
        given = a.copy(order)
        assert linalg.cholesky(anywhere, given, tile=6, overwrite=True) is given
        assert_factor_of(given, a)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_size_and_layout(rt, layout):
    for n, tile in [(0, 4), (1, 4), (3, 1), (3, 8), (8, 4), (13, 4), (67, None)]:
        a = definite(complex, n)
        given = laid_out(a, layout)
        assert_factor_of(linalg.cholesky(rt, given, tile=tile), a)
        assert np.array_equal(given, a)
        assert_factor_of(linalg.cholesky(rt, given, tile=tile, overwrite=True), a)


def test_overwrite_copies_what_it_cannot_write(rt):
    a = np.array([[4, 2], [2, 10]])
    for given in (a, frozen(a.astype(float)), a.tolist()):
        assert linalg.cholesky(rt, given, tile=1, overwrite=True).tolist() == [[2, 0], [1, 3]]
        assert np.array_equal(given, [[4, 2], [2, 10]])


@pytest.mark.parametrize("order", "FC")
@pytest.mark.parametrize("overwrite", [False, True])
def test_only_the_lower_triangle_is_read(rt, order, overwrite):
    a = definite(float, 10)
    given = a.copy(order)
    given[np.triu_indices(10, 1)] = np.nan
    assert_factor_of(linalg.cholesky(rt, given, tile=4, overwrite=overwrite), a)


@pytest.mark.parametrize("order", "FC")
def test_an_indefinite_matrix_names_the_index_and_the_runtime_goes_on(anywhere, order):
    a = definite(float, 14, order)
    bad = a.copy(order)
    bad[9, 9] = -1
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite at index 9"):
        linalg.cholesky(anywhere, bad, tile=4)
    anywhere.wait()
    assert_factor_of(linalg.cholesky(anywhere, a, tile=4), a)


@pytest.mark.parametrize("overwrite", [False, True])
def test_several_nans_give_one_error_and_lose_nothing(anywhere, overwrite):
    a = definite(float, 14, "C")
    a[9, 2], a[13, 13], a[12, 5] = np.inf, np.nan, np.nan
    before = a.copy()
    with pytest.raises(InputError, match="a is infinite at row 9, column 2"):
        linalg.cholesky(anywhere, a, tile=4, overwrite=overwrite)
    anywhere.wait()
    assert np.array_equal(a, before, equal_nan=True)


def test_bad_arguments_are_named(rt):
    with pytest.raises(InputError, match="a must be square, and is 2 x 3"):
        linalg.cholesky(rt, np.ones((2, 3)))
    with pytest.raises(InputError, match="first argument must be a Runtime, not ndarray"):
        linalg.cholesky(np.eye(2), rt)
    with pytest.raises(InputError, match="use a larger tile"):
        linalg.cholesky(rt, np.eye(300), tile=1)


def test_a_call_neither_waits_for_other_tasks_nor_takes_their_failures(rt):
    gate = threading.Event()

    @codelet(modes=(RW,))
    def fail_late(x):
        assert gate.wait(60)
        raise KeyError("mine")

    other = rt.submit(fail_late, rt.register(shape=1))
    a = definite(float, 9)
    assert_factor_of(linalg.cholesky(rt, a, tile=4), a)
    assert not other.done()
    gate.set()
    assert_factor_of(linalg.cholesky(rt, a, tile=4), a)
    with pytest.raises(TaskError, match="mine"):
        rt.wait()


def test_a_call_sees_what_earlier_tasks_write_to_its_array(rt):
    @codelet(modes=(RW,))
    def quadruple(x):
        x *= 4

    a = np.eye(5)
    rt.submit(quadruple, rt.register(a))
    assert np.array_equal(linalg.cholesky(rt, a, tile=2), 2 * np.eye(5))


def test_a_matrix_larger_than_the_gpu_and_nothing_left_on_it():
    a = definite(float, 192)
    with fake_gpus(memory_bytes=160_000) as gpus, Runtime(workers={"cuda": 1}) as rt:
        assert_factor_of(linalg.cholesky(rt, a, tile=48), a)
        assert rt.statistics().kernels["dgemm"] == {"cuda": 4}
        assert not any(memory.resident for memory in rt._scheduler.coherence.others)
        assert gpus.pinned() == 0


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_stacked_updates_on_equal_workers_give_the_same_factor(dtype, order):
    parts = np.random.default_rng(0).random((2, 97, 97))
    root = parts[0] + (1j * parts[1] if dtype is np.complex128 else 0)
    a = np.array(root @ root.conj().T + np.eye(97), order=order)
    with Runtime(workers={"cpu": 2}) as rt:
        factor = linalg.cholesky(rt, a, tile=8)  # the last of 13 tiles is one row high
        assert sum(rt.statistics().kernels[kernels.for_dtype("gemm", dtype).name].values()) < 200
    np.testing.assert_allclose(factor, np.linalg.cholesky(a), atol=1e-10)


def test_a_matrix_given_by_its_upper_triangle_is_refused_and_kept(rt):
    whole = definite(complex, 6)
    a = np.triu(whole)
    with pytest.raises(InputError, match=r"none below: .* pass a.conj\(\).T"):
        linalg.cholesky(rt, a, tile=4, overwrite=True)
    assert_factor_of(linalg.cholesky(rt, a.conj().T, tile=4), whole)
