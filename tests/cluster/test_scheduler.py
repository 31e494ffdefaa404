"""What a runtime does to a long-lived client and scheduler, and a late or frozen scheduler."""

import gc
import json
import threading
import weakref

import dask
import numpy as np
import pytest
from distributed import Client, stealing

from perfcal_runtime import InputError, R, Runtime, TaskError, codelet
from perfcal_runtime.executors import wall_clock
from perfcal_runtime.executors.dask import compat, connection, executor
from perfcal_runtime.executors.dask.connection import connect
from support.clusters import wait_until
from support.programs import fill

total = codelet(modes=(R,), name="total")(lambda x: x.sum())


def footprint(client):
    def on_scheduler(dask_scheduler):
        return (
            sorted(stealing.fast_tasks),
            sorted(dask_scheduler.plugins),
            sorted(map(id, dask_scheduler.extensions["amm"].policies)),
            [topic for topic in dask_scheduler._broker._topics if topic.startswith("perfcal")],
        )

    return (
        client.run_on_scheduler(on_scheduler),
        sorted(client._event_handlers),
        client.scheduler_comm.interval,
        dask.config.get("distributed.admin.large-graph-warning-threshold"),
    )


def test_the_memory_manager_drops_other_replicas_and_not_ours(nodes):
    client = nodes.client
    with Runtime(cluster=client) as rt:
        x = rt.register(shape=1000)
        rt.submit(fill, x, args={"value": 1}, on="node0")
        rt.submit(total, x, on="node1").result()
        theirs = client.scatter(np.ones(3), broadcast=True)
        client.amm.run_once()
        wait_until(lambda: len(client.who_has([theirs])[theirs.key]) == 1)
        (ours,) = {each.array for each in x.replicas.values()} - {None}
        assert len(client.who_has([ours])[ours.key]) == 2


def test_runtimes_that_close_in_any_order_leave_nothing_behind(nodes):
    before = footprint(nodes.client)
    first, second = Runtime(cluster=nodes.client), Runtime(cluster=nodes.client)
    first.submit(total, first.register(np.ones(3))).result()
    first.close()
    assert "perfcal" in stealing.fast_tasks
    assert second.submit(total, second.register(np.ones(3))).result() == 3
    second.close()
    assert footprint(nodes.client) == before
    assert not any(
        "update-graph" in str(each) for each in nodes.client.scheduler_comm.recent_message_log
    )
    executors = [weakref.ref(rt._executor) for rt in (first, second)]
    del first, second
    gc.collect()
    assert [each() for each in executors] == [None, None]


def test_a_client_that_goes_away_takes_its_changes_along(nodes):
    before = footprint(nodes.client)
    with Client(nodes.address, set_as_default=False) as client:
        client.run_on_scheduler(compat._keep_placement, "perfcal", "perfcal-1", client.id)
        client.log_event("perfcal-1", "report")
        assert footprint(nodes.client) != before
    wait_until(lambda: footprint(nodes.client) == before)


def test_a_frozen_scheduler_is_warned_of_and_then_stops_the_run(nodes, monkeypatch):
    for module, name in [(executor, "_WATCH"), (executor, "CLOSING"), (compat, "CLOSING")]:
        monkeypatch.setattr(module, f"{name}_SECONDS", 0.05)
    monkeypatch.setattr(wall_clock, "GRACE_SECONDS", 0.05)
    monkeypatch.setattr(executor, "dask_timeout", {"tcp": 0.3}.get)
    thaw = threading.Event()
    with Client(nodes.address, set_as_default=False) as client:
        try:
            with (
                pytest.warns(RuntimeWarning, match="has not answered"),
                pytest.raises(TaskError, match="scheduler has not answered for"),
                Runtime(cluster=client) as rt,
            ):
                nodes.client.loop.add_callback(thaw.wait)
                rt.submit(total, rt.register(np.ones(3))).result()
        finally:
            thaw.set()


def test_a_scheduler_file_is_waited_for(nodes, tmp_path):
    path = tmp_path / "scheduler.json"
    threading.Timer(0.15, path.write_text, [json.dumps({"address": nodes.address})]).start()
    with connect(f"{path},nodes=2") as client:
        assert client.scheduler.address == nodes.address


@pytest.mark.parametrize(
    ("cluster", "cause"),
    [
        ("missing.json,nodes=1", "missing.json.* after 0.3 s; to wait longer"),
        ("{},nodes=3", "only 2 of 3 workers have joined. That is after 0.3 s"),
        ("{},nodes=0", "whole number of nodes from 1"),
        (",nodes=2", "needs an address or a file"),
    ],
)
def test_waiting_ends_at_dasks_timeout(nodes, monkeypatch, cluster, cause):
    monkeypatch.setattr(connection, "dask_timeout", {"connect": 0.3}.get)
    with pytest.raises(InputError, match=cause):
        Runtime(cluster=cluster.format(nodes.address))


def test_the_timeouts_are_dasks_own():
    with dask.config.set({"distributed.comm.timeouts.connect": "10 minutes"}):
        assert connection.dask_timeout("connect") == 600


def test_the_profiler_pauses_for_the_block(nodes):
    def states():
        import time

        from distributed import get_worker
        from tornado.ioloop import PeriodicCallback

        def running():
            handled = threading.Event()
            worker.loop.add_callback(handled.set)
            handled.wait()
            return sampler.is_running()

        worker = get_worker()
        sampler = worker.periodic_callbacks["profile"] = PeriodicCallback(time.time, 1000)
        worker.loop.add_callback(sampler.start)
        before = running()
        with compat.profiler_paused(worker):
            during = running()
        return before, during, running()

    assert nodes.client.submit(states).result() == (True, False, True)
