"""A task sees its arguments and its context as they were at submission, and writes no input."""

import collections
import contextvars
import mmap
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from perfcal_runtime import RW, SCRATCH, R, Runtime, TaskError, codelet
from support.gpu_double import fake_gpus
from support.programs import BOTH, call, fill

Pair = collections.namedtuple("Pair", "label array")


@pytest.fixture
def rt():
    with Runtime(workers={"cpu": 1}) as runtime:
        yield runtime


@contextmanager
def held_back(rt):
    """The one worker starts no task of the block before the block ends."""
    gate = threading.Event()
    rt.submit(call, rt.register(shape=1), args={"function": gate.wait})
    try:
        yield
    finally:
        gate.set()


@codelet(modes=(RW,))
def add(x, v, pick):
    x += pick(v)


@codelet(modes=())
def echo(v):
    return v


def received(rt, value):
    return rt.submit(echo, args={"v": value}).result()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("wrap", "pick"),
    [
        (lambda v: v, lambda v: v),
        (lambda v: [1, v], lambda v: v[1]),
        (lambda v: {"a": ([v],)}, lambda v: v["a"][0][0]),
        (lambda v: Pair("a", v), lambda v: v.array),
        (lambda v: collections.defaultdict(int, a=v), lambda v: v["a"] + v["absent"]),
        (lambda v: read_only(v[:]), lambda v: v),
        (lambda v: np.broadcast_to(v, (10**12, 3)), lambda v: v[-1]),
        (lambda v: np.frombuffer(memoryview(v).toreadonly()), lambda v: v),
        (lambda v: np.lib.stride_tricks.sliding_window_view(v, 3), lambda v: v[0]),
    ],
    ids=["bare", "list", "nested", "named", "subclass", "view", "broadcast", "buffer", "window"],
)
def test_an_array_in_args_may_be_reused_at_once(rt, wrap, pick):
    x, v = rt.register(np.zeros(3)), np.zeros(3)
    args = {"v": wrap(v), "pick": pick}
    with held_back(rt):
        for value in range(5):
            v[...] = value
            rt.submit(add, x, args=args)
    assert rt.unregister(x).tolist() == [10, 10, 10]


def test_a_copy_is_read_only_and_otherwise_like_the_array(rt):
    v = np.ma.masked_less(np.asfortranarray(np.eye(3, dtype="f4")), 1)
    first, second = received(rt, [v, v])
    assert first is second
    assert (first.dtype, first.strides, first.count()) == (v.dtype, v.strides, 3)
    assert v.flags.writeable and not first.flags.writeable


@pytest.mark.parametrize(
    ("container", "change"),
    [([np.ones(1)], lambda v: v.append(1)), ({0: np.ones(1)}, lambda v: v.update(a=1))],
)
def test_a_change_to_a_copied_container_is_not_lost_in_silence(rt, container, change):
    with pytest.raises(TaskError, match="a change to it would be lost"):
        rt.submit(add, rt.register(shape=1), args={"v": container, "pick": change}).result()


def test_what_needs_no_copy_is_passed_as_it_is(rt):
    constant, cycle = read_only(np.ones(4)), [threading.Event()]
    cycle.append(cycle)
    mapped = np.frombuffer(mmap.mmap(-1, 8, access=mmap.ACCESS_READ))
    for value in (constant, constant[1:], np.frombuffer(bytes(8)), mapped, [], [constant], cycle):
        assert received(rt, value) is value


def test_a_registered_array_in_args_has_what_earlier_tasks_write():
    x = np.zeros(4)
    with fake_gpus(1), Runtime(workers={"cpu": 1, "cuda": 1}) as rt:
        handle = rt.register(x)
        rt.submit(fill, handle, args={"value": 7}, on="cuda")
        task = rt.submit(echo, args={"v": x[1:]})
        rt.submit(fill, handle, args={"value": 8}, on="cpu")
        assert task.result().tolist() == [7, 7, 7]


@pytest.mark.parametrize("modes", [(R,), (R, SCRATCH), (R, R)])
def test_a_task_cannot_write_what_it_only_reads(rt, modes):
    @codelet(modes=modes)
    def cheat(x, *_):
        x += 1

    x = np.ones((4, 4))
    tile = rt.partition(rt.register(x), 2)[1, 1]
    with pytest.raises(TaskError, match="read-only"):
        rt.submit(cheat, *[tile] * len(modes)).result()
    assert (x == 1).all()
    rt.submit(fill, tile, args={"value": 2}).result()
    assert x.sum() == 20


def test_a_handle_that_is_given_twice_is_one_array(rt):
    same = codelet(modes=(R, RW), name="same")(lambda x, y: x is y)
    x = rt.register(shape=2)
    assert rt.submit(same, x, x).result()


def test_the_error_state_at_submission_reaches_the_task(rt):
    @codelet(modes=(RW,))
    def invert(x):
        np.divide(1, x, out=x)

    with held_back(rt):
        with np.errstate(divide="raise"):
            strict = rt.submit(invert, rt.register(shape=1))
        with np.errstate(divide="ignore"):
            lenient = rt.submit(invert, rt.register(shape=1))
    with pytest.raises(TaskError, match="FloatingPointError: divide by zero"):
        strict.result()
    lenient.result()


@pytest.mark.parametrize("device", BOTH)
def test_tasks_and_callbacks_run_in_a_copy_of_the_submitters_context(device):
    variable, seen = contextvars.ContextVar("variable", default=None), []

    @codelet(modes=(RW,), devices=BOTH)
    def look(x):
        seen.append(variable.get())

    def callback(task):
        seen.append(-variable.get())
        variable.set("the callback's")

    with fake_gpus(1), Runtime(workers={device: 1}) as rt:
        for value in (1, 2):
            variable.set(value)
            rt.submit(look, rt.register(shape=1), callback=callback)
            rt.wait()
    assert (seen, variable.get()) == ([1, -1, 2, -2], 2)


def test_a_row_of_a_structured_array_is_copied_too(rt):
    table = np.zeros(1, [("value", float)])
    with held_back(rt):
        task = rt.submit(echo, args={"v": table[0]})
        table["value"] = 1
    assert task.result()["value"] == 0
