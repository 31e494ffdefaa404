"""Several threads, interrupts, and waits that cannot end."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from perfcal_runtime import RW, InputError, R, Runtime, TaskError
from perfcal_runtime.executors import wall_clock
from perfcal_runtime.policies import POLICIES, plan
from support.gpu_double import fake_gpus
from support.programs import call, fill, work, xpay


@pytest.fixture
def rt(monkeypatch):
    monkeypatch.setattr(wall_clock, "POLL_SECONDS", 0.01)
    with Runtime(workers={"cpu": 1}) as runtime:
        yield runtime


@pytest.fixture
def restless():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def count_up(rt, one, seed):
    """Add to the tiles of an array in every way there is, and check the sums."""
    rng, array, expected = np.random.default_rng(seed), np.zeros(32), np.zeros((4, 8))
    whole = rt.register(array)
    tiles = rt.partition(whole, 8)
    for _ in range(60):
        at, action = rng.integers(4), rng.integers(12)
        if action == 0:
            np.testing.assert_array_equal(rt.acquire(tiles[at], R), expected[at])
            rt.acquire(one, R)
            rt.release(tiles[at])
            rt.release(one)
        elif action == 1:
            rt.join(whole)
            tiles = rt.partition(whole, 8)
        elif action == 2:
            rt.wait(write_back=False)
        else:
            on = str(rng.choice(list(rt.workers)))
            rt.submit(xpay, one, tiles[at], on=on, callback=lambda _: rt.submit(work, spare(rt)))
            expected[at] += 1
    np.testing.assert_array_equal(rt.unregister(whole), expected.ravel())


def spare(rt):
    return rt.register(shape=8)


def check_threads(policy, seed):
    workers = {"cpu": 2, "cuda": 2}
    with (
        fake_gpus(2, memory_bytes=1024),
        Runtime(workers=workers, policy=policy, window=1 + seed % 3 * 20) as rt,
        ThreadPoolExecutor(3) as pool,
    ):
        one = rt.register(np.ones(8))
        list(pool.map(lambda offset: count_up(rt, one, 3 * seed + offset), range(3)))


@pytest.mark.parametrize(("seed", "policy"), list(enumerate(POLICIES)))
def test_threads_share_a_runtime(restless, policy, seed):
    check_threads(policy, seed)


def test_a_full_window_does_not_stop_the_program_that_holds_it_up():
    x = np.ones(1)
    with Runtime(workers={"cpu": 1}, window=2) as rt:
        handle = rt.register(x)
        rt.acquire(handle)
        for _ in range(5):
            rt.submit(xpay, handle, handle)
        assert x[0] == 1
        rt.release(handle)
    assert x[0] == 32


def test_a_handle_that_a_dead_thread_holds_does_not_hang(rt):
    handle, acquired = rt.register(shape=1), threading.Event()
    threading.Thread(target=lambda: (rt.acquire(handle), acquired.set(), time.sleep(0.05))).start()
    acquired.wait()
    with pytest.raises(InputError, match="for ever"):
        rt.submit(work, handle).result(timeout=60)


def test_of_two_threads_that_want_each_others_handles_one_is_told(rt):
    handles, both = [rt.register(shape=1), rt.register(shape=1)], threading.Barrier(2)

    def cross(mine, theirs):
        rt.acquire(mine)
        both.wait()
        try:
            rt.acquire(theirs)
            rt.release(theirs)
        except InputError:
            return "told"
        finally:
            rt.release(mine)
        return "served"

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(cross, handles, handles[::-1])) == ["served", "told"]


def test_a_reader_gives_back_its_own_hold(rt):
    handle = rt.register(shape=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rt.acquire, handle, R).result()
        rt.acquire(handle, R)
        rt.release(handle)
        writer = rt.submit(work, handle)
        pool.submit(lambda: (time.sleep(0.05), rt.release(handle)))
        writer.result()


def test_a_refused_unregister_keeps_the_data(rt):
    handle = rt.register(shape=4)
    rt.submit(fill, handle, args={"value": 3})
    part = rt.partition(handle, 2)[1]
    rt.acquire(part, RW)
    with pytest.raises(InputError, match="release it first"):
        rt.unregister(handle)
    rt.release(part)
    for refused in (lambda _: rt.unregister(handle), lambda _: rt.close()):
        rt.submit(work, part, callback=refused)
        with pytest.raises(TaskError, match="a callback cannot"):
            rt.wait()
    assert rt.unregister(handle).tolist() == [3] * 4


def test_an_interrupt_as_the_lock_is_taken_does_not_leave_it_held():
    class Interrupted(wall_clock._SpinLock):
        def acquire(self, blocking):
            super().acquire(blocking)
            raise KeyboardInterrupt

    gate = Interrupted()
    with pytest.raises(KeyboardInterrupt), gate:
        pass
    with pytest.raises(RuntimeError, match="un-acquired"):
        gate.release()


@pytest.mark.filterwarnings("ignore:the runtime has closed")
def test_a_running_task_is_given_its_grace_once(monkeypatch):
    clock, waits, running, end = [0.0], [], threading.Event(), threading.Event()

    def join(thread, seconds):
        waits.append(seconds)
        clock[0] += seconds

    with suppress(KeyboardInterrupt), Runtime(workers={"cpu": 1}) as rt:
        rt.submit(call, spare(rt), args={"function": lambda: (running.set(), end.wait())})
        running.wait()
        monkeypatch.setattr(rt._executor, "now", lambda: clock[0])
        monkeypatch.setattr(threading.Thread, "join", join)
        rt._scheduler.stop(KeyboardInterrupt())  # as an interrupted wait does
        raise KeyboardInterrupt
    monkeypatch.undo()
    end.set()
    for thread in rt._executor._threads:
        thread.join()
    assert sum(waits) == wall_clock.GRACE_SECONDS


def test_closing_can_be_finished_after_an_interrupt(rt, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(rt._executor, "close", interrupt)
        with pytest.raises(KeyboardInterrupt):
            rt.close()
    rt.close()
    assert not any(thread.is_alive() for thread in rt._executor._threads)


LEFT_OPEN = """
import sys, numpy as np
from perfcal_runtime import RW, Runtime, codelet

rt = Runtime(workers={"cpu": 1})
x = rt.register(np.memmap("x.bin", float, "w+", shape=2))
rt.acquire(x)  # so that the task cannot start before the exit
rt.submit(codelet(modes=(RW,), name="fill")(lambda x: x.fill(7)), x)
eval(sys.argv[1])
"""


@pytest.mark.parametrize(("ending", "value"), [("0", 7), ("sys.exit(3)", 7), ("1 / 0", 0)])
def test_the_exit_of_python_ends_a_runtime_as_a_with_block_would(ending, value):
    command = [sys.executable, "-W", "ignore:no calibration", "-c", LEFT_OPEN, ending]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, check=False)
    assert ("tasks are abandoned" in done.stderr) == (value == 0)
    assert (np.fromfile("x.bin") == value).all()


def test_polling_makes_plan_hand_its_tasks_out(monkeypatch):
    monkeypatch.setattr(plan, "PATIENCE_SECONDS", 1e9)
    with Runtime(workers={"cpu": 1}, policy="plan") as rt:
        task = rt.submit(work, spare(rt))
        assert task.worker is None
        task.done()
        assert task.worker is not None
