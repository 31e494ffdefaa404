"""Odd arguments, odd arrays and broken codelets give the right result or one clear message."""

import gc
import math
import sys

import numpy as np
import pytest

from perfcal_runtime import RW, InputError, Runtime, TaskError, codelet, kernels
from perfcal_runtime.core.task import KEPT, Failure
from perfcal_runtime.perfmodel import predictor
from support.gpu_double import fake_gpus
from support.programs import call, copy, fail, fill, virtual_runtime, work, work_model, xpay


@pytest.fixture
def rt():
    with Runtime(workers={"cpu": 1}) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priority": math.nan}, "priority"),
        ({"priority": np.float32("nan")}, "priority"),
        ({"priority": "high"}, "priority"),
        ({"callback": 3}, "callback"),
        ({"args": (1, 2)}, "args must map"),
        ({"args": {"n": -1}}, "size from 0 up for each of n"),
        ({"args": {"n": "many"}}, "work cannot take"),
        ({"seconds": 0.1}, "a time for cpu"),
        ({"seconds": {"cpu": "1"}}, "a time for cpu"),
    ],
)
def test_a_bad_option_is_refused_and_the_runtime_goes_on(rt, options, message):
    handle = rt.register(shape=1)
    with pytest.raises(InputError, match=message):
        rt.submit(work, handle, **options)
    rt.submit(work, handle).result()


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"sizes": lambda shape: shape[1]}, "cannot take <handle 1 float64>: IndexError"),
        ({"sizes": lambda shape: (1, 2)}, "for each of n"),
        ({"sizes": lambda shape: (math.nan,)}, "no number"),
        ({"cost": lambda device, n: 1 / 0}, "cost function that fails at .*ZeroDivisionError"),
        ({"cost": lambda device, n: math.nan}, "gives nan"),
        ({"cost": lambda device, n: None}, "gives None"),
        ({"flops": lambda n: -n}, "flops function that gives -1"),
    ],
)
def test_a_broken_hook_is_named(rt, hooks, message):
    broken = codelet(modes=(RW,), name="broken", dims="n", **hooks)(lambda x: None)
    with pytest.raises(InputError, match=f"broken .*{message}"):
        rt.submit(broken, rt.register(shape=1))


@pytest.mark.parametrize("seconds", [None, {"cpu": 1}])
@pytest.mark.parametrize(
    ("kernel", "args", "advice"),
    [
        ("dgemm", None, '"transb": "N"} for a @ b, or .* for a @ b.T'),
        ("zgemm", {"alpha": 2, "beta": 0}, "needs its flags"),
        ("strsm", {}, r'"side": "L", "uplo": "L", "transa": "N"} for inv\(a\) @ b'),
        ("dtrmm", {"alpha": 2}, "for b @ a.T"),
        ("dscal", None, '"alpha"'),
        ("zdscal", None, '"alpha"'),
        ("drot", None, "cosine and sine"),
        ("dgecon", {"norm": "I"}, '"anorm"'),
        ("dpocon", None, '"anorm"'),
    ],
)
def test_a_kernel_with_surprising_defaults_needs_its_arguments(rt, kernel, args, advice, seconds):
    handles = [rt.register(shape=(2, 2)) for _ in kernels.get(kernel).modes]
    with pytest.raises(InputError, match=f"{kernel} .*{advice}"):
        rt.submit(kernel, *handles, args=args, seconds=seconds)


def test_a_built_in_kernel_does_not_write_one_of_its_inputs(rt):
    a, b = rt.register(np.ones((2, 2))), rt.register(np.ones((2, 2)))
    with pytest.raises(InputError, match=r"dgemm writes .* also another of its operands"):
        rt.submit("dgemm", a, b, a, args={"transb": "N"})
    assert (rt.unregister(a) == 1).all()


def test_a_masked_array_is_refused_where_it_would_lose_its_mask(rt):
    masked = np.ma.masked_less(np.arange(3.0), 1)
    with fake_gpus(1), Runtime(workers={"cuda": 1}) as gpu, pytest.raises(InputError, match="mask"):
        gpu.register(masked)
    total = codelet(modes=(RW,), name="total")(lambda x: x.count())
    assert rt.submit(total, rt.register(masked)).result() == 2


def test_numpy_scalars_serve_as_flags_and_priorities(rt):
    a, c = rt.register(np.ones((2, 2))), rt.register(np.ones((2, 2)))
    args = {"transb": "N", "beta": np.array(2.0)}
    task = rt.submit("dgemm", a, a, c, args=args, priority=np.uint8(1))
    assert -task.priority == -1
    assert rt.unregister(c).tolist() == [[4, 4], [4, 4]]


@pytest.mark.parametrize("dtype", ["real", object])
def test_a_temporary_holds_numbers(rt, dtype):
    with pytest.raises(InputError, match="dtype"):
        rt.register(shape=1, dtype=dtype)


def test_a_temporary_that_cannot_be_made_fails_only_its_task(rt):
    with pytest.raises(TaskError, match="task 'fill'"):
        rt.submit(fill, rt.register(shape=(2**28, 2**28))).result()
    rt.submit(fill, rt.register(shape=1)).result()


def test_a_task_that_exits_is_a_failure(rt):
    rt.submit(call, rt.register(shape=1), args={"function": sys.exit})
    with pytest.raises(TaskError, match="SystemExit"):
        rt.wait()


def test_codelets_of_one_function_keep_their_own_dimensions(rt, tmp_path):
    handle = rt.register(shape=(2, 3))
    for dims in ("m", ("m", "n")) * 3:
        rt.submit(codelet(modes=(RW,), name="size", dims=dims)(np.size), handle)
    rt.wait()
    rt.save_samples(tmp_path / "run.csv")
    assert "size,cpu,2,3," in (tmp_path / "run.csv").read_text()
    with pytest.raises(InputError, match="it is a folder"):
        rt.save_samples(tmp_path)


def test_failures_take_bounded_memory_and_are_all_counted():
    with Runtime(workers={"cpu": 1}, window=20) as rt:
        shared, last = rt.register(np.ones(1)), rt.register(np.ones(1))
        for _ in range(1500):
            rt.submit(fail, shared, rt.register(shape=1))
        rt.submit(fail, shared, last)
        gc.collect()
        assert sum(type(each) is Failure for each in gc.get_objects()) < 8 * KEPT
        cancelled = rt.submit(work, shared)
        with pytest.raises(TaskError, match="on purpose") as caught:
            rt.wait()
        assert caught.value.__notes__[0].startswith("1500 more failed")
        assert cancelled.failure is not None
        rt.submit(xpay, shared, last).result()


ARRAYS = {
    "empty": lambda: np.ones((0, 3)),
    "scalar": lambda: np.array(2.0),
    "backwards": lambda: np.arange(24.0).reshape(4, 6)[::-1, ::-2],
    "permuted": lambda: np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2),
}


@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
def test_odd_arrays_travel_between_gpus(make):
    x, y = make(), make()
    x.flags.writeable = False
    with fake_gpus(2), Runtime(workers={"cpu": 1, "cuda": 2}) as rt:
        hx, hy, spare = rt.register(x), rt.register(y), rt.register(shape=x.shape)
        rt.submit(copy, hx, spare, on="cuda0")
        for place in ("cuda1", "cpu", "cuda0"):
            rt.submit(xpay, spare, hy, on=place)
    np.testing.assert_array_equal(y, 4 * make())


def test_the_clock_of_the_statistics_stops_on_closing(rt):
    rt.close()
    assert rt.statistics() == rt.statistics()


@pytest.mark.parametrize("policy", ["dmdas", "plan"])
def test_a_simulated_program_may_poll(policy):
    with virtual_runtime(work_model(cpu=1.0), {"cpu": 1}, policy=policy) as rt:
        handle = rt.register(shape=1)
        tasks = [rt.submit(work, handle) for _ in range(5)]
        assert any(tasks[2].done() for _ in range(10))
        assert rt.statistics().seconds == pytest.approx(3)


def test_a_codelet_for_each_task_takes_bounded_memory(rt, monkeypatch):
    monkeypatch.setattr(predictor, "MAX_SHAPES", 8)
    handle = rt.register(shape=1)
    for _ in range(50):
        rt.submit(codelet(modes=(RW,), name="once")(lambda x: None), handle)
    rt.wait()
    assert len(rt._predictor.profiles) <= 8
    assert rt.statistics().kernels == {"once": {"cpu": 50}}


@pytest.mark.parametrize("length", [0, 4])
def test_another_runtime_cannot_join_a_partition(rt, length):
    handle = rt.register(shape=length)
    rt.partition(handle, 2)
    with Runtime(workers={"cpu": 1}) as other, pytest.raises(InputError, match="another runtime"):
        other.join(handle)
    rt.join(handle)
