"""Task programs on real worker processes."""

import json
import os
import threading
import time
from collections import Counter

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from distributed import Client

from perfcal_runtime import RW, InputError, R, Runtime, TaskError, codelet, kernels, linalg
from perfcal_runtime.executors.dask import executor
from support.blas_libraries import debian_blas
from support.clusters import wait_until
from support.programs import call, copy, fail, fill, swap, xpay


def positive_definite(order):
    a = np.random.default_rng(order).standard_normal((order, order))
    return a @ a.T + order * np.eye(order)


def kernel_matrix():
    def entries(rows, columns):
        i, j = np.ogrid[rows, columns]
        return 1 / (1 + abs(i - j)) + 4 * (i == j)

    return entries


@pytest.fixture
def rt(nodes):
    with Runtime(cluster=nodes.client) as runtime:
        yield runtime


def ask(rt, function, on):
    return rt.submit(call, rt.register(shape=1), args={"function": function}, on=on)


@pytest.mark.parametrize("policy", ["eager", "ws", "dmdas", "plan"])
def test_a_random_program_means_what_it_would_in_sequence(nodes, policy):
    rng = np.random.default_rng(1)
    arrays = [rng.random((3, 4)) for _ in range(4)] + [np.zeros((3, 4))]
    expected = [each.copy() for each in arrays]
    with Runtime(cluster=nodes.client, policy=policy) as rt:
        handles = [*map(rt.register, arrays[:4]), rt.register(shape=(3, 4))]
        spare = rt.register(shape=(3, 4))
        for step in range(40):
            kernel, (i, j) = (xpay, copy, swap)[step % 3], rng.permutation(5)[:2]
            i = j if step % 9 == 0 else i  # one handle twice
            extra = kernel is swap
            on = (None, "node0", "node1")[rng.integers(3)]
            rt.submit(kernel, handles[i], handles[j], *[spare] * extra, on=on)
            kernel(expected[i], expected[j], *[np.empty((3, 4))] * extra)
        arrays[4] = rt.unregister(handles[4])
    np.testing.assert_array_equal(arrays, expected)
    assert nodes.client.status == "running"


def test_an_array_may_be_changed_between_waits(rt):
    x, y = np.ones(4), np.zeros(4)
    hx, hy = rt.register(x), rt.register(y)
    for value in (1, 10):
        x[...] = value
        rt.submit(xpay, hx, hy, on="node1")
        rt.wait()
    assert y.tolist() == [11] * 4


def test_a_pinned_task_is_not_stolen_by_an_idle_node(rt, nodes):
    tasks = [ask(rt, lambda: time.sleep(0.25) or os.getpid(), "node1") for _ in range(8)]
    assert {task.result() for task in tasks} == {nodes.pids[1]}
    with pytest.raises(InputError, match="there are node0, node1"):
        ask(rt, os.getpid, "node2")


def test_nodes_have_cpus_of_their_own_and_one_blas_thread(nodes):
    def threads():
        from threadpoolctl import threadpool_info

        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    def set_threads(count):
        import scipy.linalg  # noqa: F401
        from threadpoolctl import threadpool_limits

        threadpool_limits(count)

    nodes.client.run(set_threads, 2)
    with Runtime(cluster=nodes.client) as rt:
        masks = [ask(rt, lambda: os.sched_getaffinity(0), f"node{n}").result() for n in (0, 1)]
        assert not masks[0] & masks[1]
        assert ask(rt, threads, "node0").result() == {1}
    assert list(nodes.client.run(threads).values()) == [{2}, {2}]
    nodes.client.run(set_threads, 1)


def test_an_array_in_args_may_be_reused_at_once(rt):
    add = codelet(modes=(RW,), name="add")(lambda x, parts: np.add(x, parts["v"][0], x).size)
    x, v = rt.register(np.zeros(1)), np.zeros(1)
    for value in range(5):
        v[...] = value
        rt.submit(add, x, args={"parts": {"v": [v]}})
    assert rt.unregister(x) == 10


def test_the_error_state_at_submission_reaches_the_nodes(rt):
    def handler(kind, flag):
        raise OverflowError(kind)

    for mode, cause in [("raise", "FloatingPointError"), ("call", "OverflowError")]:
        with np.errstate(divide=mode, call=handler):
            task = ask(rt, lambda: 1 / np.zeros(1), None)
        with pytest.raises(TaskError, match=f"{cause}: divide by zero"):
            task.result()
    assert ask(rt, np.geterr, None).result() == np.geterr()


def test_a_codelet_gets_its_order_on_the_nodes(rt):
    @codelet(modes=(R, RW), order="F")
    def add(x, y):
        y += x
        return x.flags.f_contiguous and y.flags.f_contiguous

    x, y = np.arange(6.0).reshape(2, 3), rt.register(np.ones((2, 3)))
    assert rt.submit(add, rt.register(x), y).result()
    np.testing.assert_array_equal(rt.unregister(y), x + 1)


def test_a_task_cannot_change_what_it_only_reads(rt):
    @codelet(modes=(R,))
    def cheat(x):
        x += 1

    x = np.ones(3)
    with pytest.raises(TaskError, match="read-only"):
        rt.submit(cheat, rt.register(x)).result()
    rt.wait()
    assert x.tolist() == [1, 1, 1]


def test_a_failure_comes_with_its_cause_and_cancels_only_its_dependants(rt):
    x, y, z = (rt.register(np.ones(2)) for _ in range(3))
    rt.submit(fail, x, y)
    rt.submit(xpay, y, x)
    rt.submit(fill, z, args={"value": 7})
    with pytest.raises(TaskError, match="cancelled: 1") as caught:
        rt.wait()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "in fail" in caught.value.__cause__.__notes__[0]
    assert rt.unregister(z).tolist() == [7, 7]


def test_what_cannot_be_pickled_fails_only_its_own_task(rt):
    lock = threading.Lock()
    for function in (lambda: lock.locked(), threading.Lock):
        with pytest.raises(TaskError, match="pickle"):
            ask(rt, function, None).result()
    assert ask(rt, lambda: 3, None).result() == 3


def test_linalg_gives_the_usual_results_and_errors(rt):
    a = positive_definite(90)
    np.testing.assert_allclose(linalg.cholesky(rt, a, tile=40), np.linalg.cholesky(a), atol=1e-12)
    np.testing.assert_allclose(linalg.matmul(rt, a, a.T, tile=50), a @ a.T, atol=1e-8)
    a[60, 60] = -1
    with pytest.raises(np.linalg.LinAlgError, match="index 60"):
        linalg.cholesky(rt, a, tile=40)


def test_the_sparse_solver_runs_on_nodes(nodes, cli):
    line = scipy.sparse.diags([-1.0, 2.1, -1.0], [-1, 0, 1], shape=(20, 20))
    scipy.io.mmwrite("grid.mtx", scipy.sparse.kronsum(line, line))
    assert cli("run", "sparse", "grid.mtx", "--cluster", nodes.address, "--json").json["passed"]


def test_tiles_made_on_the_nodes_never_touch_the_client(rt):
    matrix = linalg.TiledMatrix.from_function(rt, kernel_matrix(), shape=(96, 96), tile=32)
    factor = linalg.cholesky(rt, matrix)
    rt.submit(xpay, rt.register(shape=5), rt.register(shape=5))
    rt.wait()
    assert all(tile.root().array is None for each in (matrix, factor) for tile in each.tiles.flat)
    assert not [link for link in rt.statistics().links if "host" in link]
    whole = kernel_matrix()(slice(0, 96), slice(0, 96))
    np.testing.assert_allclose(factor.to_array(), np.linalg.cholesky(whole), atol=1e-12)


def test_old_versions_of_a_tile_are_freed_and_then_everything(nodes):
    @codelet(modes=(RW,))
    def increment(x):
        x += 1

    with Runtime(cluster=nodes.client) as rt:
        x = rt.register(np.zeros(2**17))
        for step in range(12):
            rt.submit(increment, x, on=f"node{step // 3 % 2}")
        rt.wait(write_back=False)
        wait_until(lambda: nodes.held_bytes() == x.nbytes)
    wait_until(lambda: nodes.held_bytes() == 0)


def test_one_node_calls_the_reference_blas(nodes):
    def library():
        from perfcal_runtime.devices import current_backend

        a = np.ones((2, 2), order="F")
        kernels.get("dgemm")(a, a, a.copy("F"))
        try:
            kernels.get("dpotrf")(np.eye(2, order="F"))
        except Exception:
            return "no LAPACK"
        return type(current_backend()).__name__

    options = {"workers": {"cpu": 1, "cpu-ref": 1}, "blas": {"ref": debian_blas("ref")}}
    with Runtime(cluster=nodes.client, **options) as rt:
        assert ask(rt, library, "node0").result() == "CpuBackend"
        assert ask(rt, library, "node1").result() == "no LAPACK"
        a = positive_definite(64)
        np.testing.assert_allclose(linalg.cholesky(rt, a, tile=16), np.linalg.cholesky(a), 0, 1e-12)
        assert rt.statistics().kernels["dpotrf"] == {"cpu": 4}
    with pytest.raises(InputError, match="cannot load this BLAS"):
        Runtime(cluster=nodes.client, blas={"ref": "/no/such/libblas.so"})


def test_run_takes_a_scheduler_file_and_writes_a_trace(nodes, cli, tmp_path):
    (tmp_path / "scheduler.json").write_text(json.dumps({"address": nodes.address}))
    cluster = ("--cluster", tmp_path / "scheduler.json")
    done = cli(
        "run", "qr", "--size", 90, "--tile", 30, *cluster, "--trace", "t.json", "--json"
    ).json
    assert done["passed"]
    assert done["workers"] == {"cpu": 2}
    assert done["bytes_moved"] >= 2 * 90 * 90 * 8
    with open("t.json") as file:  # noqa: PTH123
        events = [each for each in json.load(file)["traceEvents"] if each.get("cat") == "task"]
    tasks = {each["args"]["id"]: each for each in events}
    for task in tasks.values():
        for earlier in map(tasks.get, task["args"]["after"]):
            assert earlier["ts"] + earlier["dur"] <= task["ts"] + 1


@pytest.mark.parametrize(
    ("policy", "victim", "reference"), [("dmdas", 1, False), ("plan", 0, True)]
)
def test_a_factorisation_survives_the_death_of_a_node(nodes, policy, victim, reference):
    """With the reference BLAS on the other node, the one that dies is the only one with potrf."""
    a, ran = positive_definite(192), []

    class Killer:
        submitted = copied = staticmethod(lambda *_: None)

        def ran(self, task, *_):
            ran.append(task.worker.node if task.worker else None)
            if ran.count(f"node{victim}") == 18 and victim in nodes.pids:
                nodes.kill(victim)

    blas = {"ref": debian_blas("ref")} if reference else None
    with (
        pytest.warns(RuntimeWarning, match=f"node{victim} on .* has left"),
        Runtime(cluster=nodes.client, policy=policy, blas=blas) as rt,
    ):
        rt._scheduler.observers.append(Killer())
        factor = linalg.cholesky(rt, a, tile=32)
        assert victim not in nodes.pids
        wait_until(lambda: rt._scheduler._lost)
        ran.clear()
        product = linalg.matmul(rt, factor, factor.T, tile=96)
        assert set(Counter(ran)) == {f"node{1 - victim}", None}
        assert ask(rt, os.getpid, f"node{victim}").result() == nodes.pids[1 - victim]
        again = linalg.cholesky(rt, a, tile=96)
    np.testing.assert_allclose(
        [factor, again], [scipy.linalg.cholesky(a, lower=True)] * 2, 0, 1e-12
    )
    np.testing.assert_allclose(product, a, atol=1e-10)


def test_a_client_that_is_closed_under_a_run_stops_it(nodes):
    client = Client(nodes.address, set_as_default=False)
    with pytest.raises(TaskError), Runtime(cluster=client) as rt:
        task = ask(rt, lambda: time.sleep(1), None)
        client.close()
        task.result()


def test_a_run_that_loses_every_node_says_so(nodes, monkeypatch):
    monkeypatch.setattr(executor, "NO_WORKER_SECONDS", 0.5)
    with (
        pytest.warns(RuntimeWarning, match="has left"),
        pytest.raises(TaskError, match="every worker of the cluster has died"),
        Runtime(cluster=nodes.client) as rt,
    ):
        ask(rt, lambda: time.sleep(60), None)
        nodes.kill(0)
        nodes.kill(1)


def test_a_task_sees_the_variables_of_its_function_as_they_are_now(rt):
    @codelet(modes=(RW,))
    def step(x):
        x += increment

    x = np.zeros(1)
    handle = rt.register(x)
    for increment in (1, 10, 100):  # noqa: B007
        rt.submit(step, handle)
        rt.wait()
    assert x[0] == 111
