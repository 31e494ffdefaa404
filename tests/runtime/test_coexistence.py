"""A runtime beside other runtimes, forked children and OpenMP, and tasks that outlast it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from perfcal_runtime import RW, R, Runtime, TaskError, codelet, linalg
from perfcal_runtime.devices.cpu import backend, topology
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.executors import wall_clock
from support.gpu_double import fake_gpus
from support.programs import call, xpay

ONE = {"cpu": 1}


WAITING, CHANGED = [], threading.Condition()


@pytest.fixture(autouse=True)
def list_waiting_threads(monkeypatch):
    block = wall_clock.ThreadedExecutor.block

    def listed(*arguments):
        with CHANGED:
            WAITING.append(threading.get_ident())
            CHANGED.notify_all()
        try:
            return block(*arguments)
        finally:
            WAITING.remove(threading.get_ident())

    monkeypatch.setattr(wall_clock.ThreadedExecutor, "block", listed)


@codelet(modes=(RW,))
def slow_increment(x):
    """Writes only once a thread waits in a runtime, so one that does not wait sees old data."""
    seen = x.copy()
    with CHANGED:
        assert CHANGED.wait_for(lambda: WAITING, timeout=30)
    x[...] = seen + 1


@codelet(modes=(R,))
def look(x, then=lambda: None):
    then()
    return x.sum()


@pytest.fixture
def pair():
    with Runtime(workers=ONE) as first, Runtime(workers=ONE) as second:
        yield first, second


def python(script, **environment):
    command = [sys.executable, "-W", "ignore:no calibration", "-c", script]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("threads", [1, 2])
def test_an_array_in_two_runtimes_loses_no_update(pair, threads):
    x = np.zeros(4)

    def count(rt):
        handle = rt.register(x[:])
        for _ in range(10):
            rt.submit(slow_increment, handle)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(count, pair))
    for rt in pair:
        rt.wait()
    assert x.tolist() == [20] * 4


def test_acquire_and_linalg_see_what_another_runtime_is_writing(pair):
    first, second = pair
    x = np.zeros((2, 2))
    mine, theirs = first.register(x), second.register(x)
    first.submit(slow_increment, mine)
    assert second.acquire(theirs, R).sum() == 4
    second.release(theirs)
    second.unregister(theirs)
    first.submit(slow_increment, mine)
    assert linalg.matmul(second, x, x).sum() == 32


def test_a_replica_on_a_gpu_follows_another_runtimes_update():
    x, total = np.ones(2), np.zeros(2)
    with fake_gpus(1), Runtime(workers={"cuda": 1}) as gpu, Runtime(workers=ONE) as cpu:
        there, summed, here = gpu.register(x), gpu.register(total), cpu.register(x)
        gpu.submit(xpay, there, summed).result()
        cpu.submit(slow_increment, here)
        gpu.submit(xpay, there, summed)
        gpu.submit(xpay, there, there).result()
        assert cpu.submit(look, here).result() == 8
    assert total.tolist() == [3, 3]


def test_readers_and_disjoint_parts_do_not_wait_for_each_other(pair):
    x, both = np.zeros(4), threading.Barrier(2, timeout=30)
    tiles = [rt.partition(rt.register(x), 2) for rt in pair]
    for rt, parts in zip(pair, tiles, strict=True):
        rt.submit(look, parts[0], args={"then": both.wait})
    writer = codelet(modes=(RW,), name="writer")(lambda x: both.wait())
    tasks = [rt.submit(writer, tiles[at][at]) for at, rt in enumerate(pair)]
    assert {task.result() for task in tasks} == {0, 1}


def test_a_task_may_give_its_operand_to_another_runtime(pair):
    first, second = pair

    @codelet(modes=(RW,))
    def delegate(x):
        second.submit(slow_increment, second.register(x)).result()

    x = np.zeros(1)
    first.submit(delegate, first.register(x)).result(timeout=30)
    assert x[0] == 1


def test_a_callback_is_refused_an_array_that_another_runtime_is_using(pair):
    first, second = pair
    x, end = np.zeros(1), threading.Event()
    mine, theirs = first.register(x), second.register(x)
    first.submit(look, mine, args={"then": end.wait})
    second.submit(look, theirs, callback=lambda _: second.submit(slow_increment, theirs))
    with pytest.raises(TaskError, match="another runtime is still using"):
        second.wait()
    end.set()


def test_open_runtimes_take_different_cores_while_there_are_any(tmp_path, monkeypatch):
    for cpu in range(3):
        (tmp_path / f"system/cpu/cpu{cpu}").mkdir(parents=True)
    monkeypatch.setattr(topology, "SYSFS", tmp_path)
    monkeypatch.setattr(topology, "_affinity", lambda: {0, 1, 2})
    monkeypatch.setattr(topology, "CGROUPS", tmp_path)

    def cores(rt):
        return [worker.spec.cpus for worker in rt._session.workers]

    with Runtime(workers=ONE) as first, Runtime(workers=ONE) as second:
        assert (cores(first), cores(second)) == ([(0,)], [(1,)])
        with Runtime(workers={"cpu": 2}) as third:
            assert cores(third) == [(2,), (0, 1, 2)]
        first.close()
        with Runtime(workers=ONE) as fourth:
            assert cores(fourth) == [(0,)]


@pytest.mark.parametrize("where", ["task", "the callback of task"])
def test_what_outlasts_the_block_is_named(monkeypatch, where):
    monkeypatch.setattr(wall_clock, "GRACE_SECONDS", 0.01)
    running, end = threading.Event(), threading.Event()

    def linger(*_):
        running.set()
        end.wait()

    options = {"args": {"function": linger if where == "task" else int}, "callback": linger}
    with (
        pytest.warns(RuntimeWarning, match=f"but {where} 'slow'.* may still write"),
        suppress(KeyError),
        Runtime(workers=ONE) as rt,
    ):
        rt.submit(call, rt.register(shape=1), name="slow", **options)
        running.wait()
        raise KeyError
    end.set()


def test_a_short_task_ends_before_an_exception_leaves_the_block(recwarn):
    x, running = np.zeros(1), threading.Event()

    def write():
        running.set()
        assert rt._session.executor._closing.wait(30)
        x[0] = 1

    with suppress(KeyError), Runtime(workers=ONE) as rt:
        rt.submit(call, rt.register(x), args={"function": write})
        running.wait()
        raise KeyError
    assert x[0] == 1
    assert not [each for each in recwarn if each.category is RuntimeWarning]


FORK = """
import os, sys, threading, numpy as np
from pathlib import Path
from perfcal_runtime import R, Runtime, TaskError, codelet, linalg

look = codelet(modes=(R,), name="look")(lambda x, then=int: then())
held, end = threading.Event(), threading.Event()
with Runtime(workers={"cpu": 1}, trace="trace.json") as rt:
    x = rt.register(np.ones(1))
    for _ in range(5):
        rt.submit(look, x).result()

    def hold_the_lock():
        with rt._lock:
            held.set()
            end.wait()

    task = rt.submit(look, x, args={"then": hold_the_lock})
    held.wait()
    if not os.fork():
        a = 4 * np.eye(4)
        for use in (task.result, rt.wait, lambda: rt.submit(look, x), lambda: rt.acquire(x),
                    lambda: linalg.cholesky(rt, a, tile=2)):
            try:
                use()
            except TaskError as error:
                print("forked" in str(error))
        from perfcal_runtime import devices, kernels
        machine = devices.plan_workers({"cpu": 1})
        with devices.blas_threads(machine), devices.open_backend(machine.workers[0]):
            kernels.get("dpotrf")(a)
        with Runtime(workers={"cpu": 1}) as own:
            print(own.submit(look, own.register(a), args={"then": a.sum}).result())
        sys.exit(0)
    print(os.wait()[1], Path("trace.json").exists(), os.listdir(os.environ["PERFCAL_HOME"]))
    end.set()
print(task.done(), Path("trace.json").exists())
"""


def test_a_forked_child_is_refused_its_parents_runtime_and_leaves_its_files_alone():
    lines = python(FORK).stdout.splitlines()
    assert lines == ["True"] * 5 + ["8.0", "0 False []", "True True"]


OPENMP = """
import ctypes, os, warnings
from perfcal_runtime.devices import plan_workers

before = plan_workers()
ctypes.CDLL("libgomp.so.1")
bound = os.sched_getaffinity(0)
print(len(bound), plan_workers() == before, os.sched_getaffinity(0) == bound)

from perfcal_runtime.devices.cpu import openmp_binding
openmp_binding._places, os.cpu_count = list, lambda: 2  # as with another OpenMP library
plan_workers()
"""


def test_openmps_binding_takes_no_core_away_or_else_is_named():
    done = python(OPENMP, OMP_PROC_BIND="true")
    assert done.stdout == "1 True True\n"
    assert "Unset OMP_PROC_BIND" in done.stderr


def test_a_numpy_that_moves_its_data_pointer_is_refused(monkeypatch):
    monkeypatch.setattr(backend, "_DATA_OFFSET", 0)
    backend._check_data_offset.cache_clear()
    with pytest.raises(RuntimeError, match="data pointer"):
        backend.CpuBackend(load_library(None))
