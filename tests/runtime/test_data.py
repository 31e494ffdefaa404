import numpy as np
import pytest

from perfcal_runtime import RW, InputError, R, Runtime, W, codelet
from support.gpu_double import fake_gpus
from support.programs import copy, fill, xpay


@pytest.fixture
def rt():
    with Runtime(workers={"cpu": 2}) as runtime:
        yield runtime


@pytest.mark.parametrize("order", "CF")
def test_tasks_work_in_place_on_a_strided_matrix(rt, order):
    whole = np.zeros((9, 9), order=order)
    tiles = rt.partition(rt.register(whole[1:8, 2:7]), (3, 2))
    assert [tile.shape for tile in tiles[:, -1]] == [(3, 1), (3, 1), (1, 1)]
    for tile in tiles.flat:
        rt.submit(fill, tile, args={"value": 1})
    rt.wait()
    assert whole[1:8, 2:7].all()
    assert whole.sum() == 35


def test_a_filter_splits_a_work_vector_and_its_parts_nest(gpu):
    data = np.zeros(3 + 16 + 2)
    with Runtime(workers={"cpu": 1, "cuda": 1}) as rt:
        whole = rt.register(data)
        head, matrix, tail = rt.partition(whole, lambda v: (v[:3], v[3:19].reshape(4, 4), v[19:]))
        rt.submit(fill, head, args={"value": 1})
        rt.submit(fill, tail, args={"value": 3}, on="cuda")
        rt.submit(fill, rt.partition(matrix, 2)[0, 1], args={"value": 2}, on="cuda")
        rt.join(whole)
        rt.submit(xpay, whole, whole, on="cuda")
    assert list(data / 2) == [1] * 3 + [0, 0, 2, 2] * 2 + [0] * 8 + [3] * 2


@pytest.mark.parametrize(
    ("split", "cause"),
    [(lambda v: (v[:3], v[2:]), "overlaps"), (lambda v: (v[:3].copy(),), "not a view")],
)
def test_a_bad_filter_is_refused_and_the_handle_stays_usable(rt, split, cause):
    handle = rt.register(np.zeros(5))
    with pytest.raises(InputError, match=cause):
        rt.partition(handle, split)
    rt.submit(fill, handle, args={"value": 2})
    assert list(rt.unregister(handle)) == [2] * 5


def test_writable_overlaps_are_refused_until_unregistered(rt):
    matrix = np.zeros((6, 6))
    left, _right = rt.register(matrix[:, :3]), rt.register(matrix[:, 3:5])
    for view in (matrix, matrix[2, :1], matrix.T[:2], np.broadcast_to(matrix[0], (2, 6))):
        with pytest.raises(InputError, match="shares memory"):
            rt.register(view)
    rt.unregister(left)
    assert rt.register(matrix[:, :2]).shape == (6, 2)
    with pytest.raises(InputError, match="overlap one another"):
        rt.register(np.lib.stride_tricks.as_strided(np.zeros(4), (3, 2), (8, 8)))


def test_read_only_arrays_may_overlap_and_are_never_written(rt):
    data = np.arange(4.0)
    data.flags.writeable = False
    first, second, total = rt.register(data[:3]), rt.register(data[1:]), rt.register(shape=3)
    rt.submit(xpay, first, total)
    rt.submit(xpay, second, total)
    assert list(rt.unregister(total)) == [1, 3, 5]
    with pytest.raises(InputError, match="read-only"):
        rt.submit(fill, first)


def test_handles_out_of_use_are_refused(rt):
    whole = rt.register(shape=(4, 4))
    tile = rt.partition(whole, 2)[0, 0]
    with pytest.raises(InputError, match="is partitioned"):
        rt.submit(fill, whole)
    rt.join(whole)
    with pytest.raises(InputError, match="joined"):
        rt.submit(fill, tile)
    with pytest.raises(InputError, match="register it first"):
        rt.submit(fill, np.zeros(3))
    with Runtime(workers={"cpu": 1}) as other, pytest.raises(InputError, match="another runtime"):
        other.submit(fill, whole)
    with pytest.raises(InputError, match="limit is 1,000,000"):
        rt.partition(rt.register(shape=(10**6, 10**6)), 10)


def test_later_tasks_wait_for_a_release_and_waiting_for_them_is_refused(rt):
    x, y = rt.register(shape=2), rt.register(shape=2)
    array = rt.acquire(x, W)
    task = rt.submit(copy, x, y)
    with pytest.raises(InputError, match="release it first"):
        rt.wait()
    assert not task.done()
    array[:] = 7
    rt.release(x)
    seen = rt.acquire(y, R)
    assert list(seen) == [7, 7]
    assert not seen.flags.writeable


def test_data_stays_on_the_gpu_until_it_is_written_back(gpu):
    x = np.ones(100)
    with Runtime(workers={"cuda": 1}) as rt:
        handle, temporary = rt.register(x), rt.register(shape=100)
        rt.submit(copy, handle, temporary)
        for _ in range(3):
            rt.submit(xpay, temporary, handle)
            rt.wait(write_back=False)
        assert rt.statistics().links == {"host->cuda0": 800}
        rt.wait()
        assert rt.statistics().links == {"host->cuda0": 800, "cuda0->host": 800}
        assert (x == 4).all()


def test_a_problem_larger_than_the_gpu_runs_and_leaves_nothing_behind():
    matrix = np.ones((256, 256), order="F")
    with fake_gpus(1, memory_bytes=matrix.nbytes // 4) as gpus:
        with Runtime(workers={"cuda": 1}) as rt:
            whole = rt.register(matrix)
            with pytest.raises(InputError, match="more than the memory"):
                rt.submit(fill, whole)
            for tile in [*rt.partition(whole, 32).flat] * 2:
                rt.submit(xpay, tile, tile)
            rt.wait()
        assert (gpus.allocated(), gpus.pinned()) == (0, 0)
    assert (matrix == 4).all()


def test_a_task_too_large_for_the_gpu_goes_to_a_core():
    @codelet(modes=(RW,), devices=("cpu", "cuda"), cost=lambda device: 1 if device == "cpu" else 0)
    def double(x):
        x *= 2

    x = np.ones(10_000)
    with fake_gpus(1, memory_bytes=8192), Runtime(workers={"cpu": 1, "cuda": 1}) as rt:
        rt.submit(double, rt.register(x))
    assert (x == 2).all()
    assert rt.statistics().tasks == {"cpu": 1, "cuda": 0}
