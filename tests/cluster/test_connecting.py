"""Reaching a cluster, and refusing one that cannot be used."""

import json
import os
import socket
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perfcal_runtime import InputError, Runtime
from perfcal_runtime.executors.dask import connection
from perfcal_runtime.executors.dask.members import members

SCRIPT = """
import os, sys, numpy as np, psutil
from perfcal_runtime import RW, Runtime, codelet
assert "distributed" not in sys.modules

@codelet(modes=(RW,))
def double(x):
    print("from a task", flush=True)
    x *= 2
    return os.getpid()

x = np.ones(3)
with Runtime(cluster="local:2") as rt:
    handle = rt.register(x)
    pids = {rt.submit(double, handle, on=node).result() for node in ("node0", "node1")}
print(x.sum(), len(pids), psutil.Process().children())
"""


def test_a_script_with_no_main_guard_starts_two_nodes_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-W", "ignore", tmp_path / "script.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, check=False)
    assert (done.stdout, done.stderr) == ("12.0 2 []\n", "from a task\n" * 2)


LATE_LOG = """
import asyncio, logging, sys
if sys.argv[1] == "root":
    logging.basicConfig()
from perfcal_runtime.executors.dask.connection import connect

async def connection():
    try:
        await asyncio.Event().wait()
    finally:
        logging.getLogger("distributed.core").info("Connection has been closed.")

with connect("local:1") as client:
    kept = asyncio.run_coroutine_threadsafe(connection(), client.loop.asyncio_loop)
logging.getLogger("distributed.core").warning("of the program's own use of Dask")
"""


@pytest.mark.parametrize("handlers", ["Dask's", "root"])
def test_a_connection_that_closes_with_the_event_loop_is_not_logged(handlers):
    command = [sys.executable, "-c", LATE_LOG, handlers]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, check=True)
    (line,) = done.stderr.splitlines()
    assert line.endswith("of the program's own use of Dask")


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
def test_an_unreachable_scheduler_is_named(cli, monkeypatch, listening):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.5)
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        if listening:
            own.listen()
        address = f"tcp://127.0.0.1:{own.getsockname()[1]}"
        outcome = cli("calibrate", "--cluster", address, "--out", "out")
    assert outcome.status == 2
    assert f"no Dask scheduler answers at {address}" in outcome.err
    assert not os.path.exists("out")  # noqa: PTH110


def test_a_workers_address_is_not_a_schedulers(nodes):
    with pytest.raises(InputError, match="it is a Dask PrivateWorker"):
        Runtime(cluster=next(iter(members(nodes.client))))


def test_another_version_of_perfcal_is_refused(nodes, cli, tmp_path):
    (tmp_path / "perfcal-0.0.1.dist-info").mkdir()
    (tmp_path / "perfcal-0.0.1.dist-info/METADATA").write_text("Name: perfcal\nVersion: 0.0.1\n")
    worker = [max(members(nodes.client))]
    nodes.client.run(lambda folder: sys.path.insert(0, folder), str(tmp_path), workers=worker)
    try:
        outcome = cli("run", "gemm", "--size", 8, "--cluster", nodes.address)
    finally:
        nodes.client.run(lambda: sys.path.pop(0), workers=worker)
    assert outcome.status == 2
    assert f"worker {worker[0]} has perfcal 0.0.1, and this is perfcal" in outcome.err


def test_a_cluster_with_no_workers_is_refused(nodes):
    nodes.kill(0)
    nodes.kill(1)
    with pytest.raises(InputError, match="no worker that answers"):
        Runtime(cluster=nodes.address)


@pytest.mark.parametrize(
    ("cluster", "cause"),
    [
        ("local", "local:N needs"),
        ("local:0", "local:N needs"),
        ("LOCAL: two", "local:N needs"),
        ("local:100000", "from 1 to 64"),
        ("", "neither an address nor a file"),
        ("missing.json", "neither an address nor a file"),
        ("tcp://127.0.0.1:99999", "neither an address nor a file"),
        (2, "or a distributed.Client"),
    ],
)
def test_what_names_no_cluster_is_refused(cluster, cause):
    with pytest.raises(InputError, match=cause):
        Runtime(cluster=cluster)


FILE = json.dumps({"type": "Scheduler", "address": "tcp://127.0.0.1:8786"}, indent=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_scheduler_file_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "s.json").write_text(FILE, encoding=encoding, newline="\r\n")
    assert connection.scheduler_address(str(tmp_path / "s.json")) == "tcp://127.0.0.1:8786"


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(FILE)), st.integers(0, 30), st.binary(max_size=4))
def test_a_damaged_scheduler_file_gives_an_address_or_a_message(tmp_path, at, lost, added):
    path = tmp_path / "s.json"
    path.write_bytes(FILE[:at].encode() + added + FILE[at + lost :].encode())
    try:
        assert ":" in connection.scheduler_address(str(path))
    except InputError as error:
        assert str(error).startswith(f"{path}: not a scheduler file")
