"""Only its owner can use a `local:N` cluster."""

import asyncio
import os
import ssl
import stat
import sys
from pathlib import Path

import psutil
import pytest
from distributed import Security, rpc

from perfcal_runtime import InputError, Runtime
from perfcal_runtime.executors.dask.connection import connect
from perfcal_runtime.executors.dask.members import members


def addresses(nodes):
    return [nodes.address, *members(nodes.client)]


def identity(address, arguments):
    async def ask():
        async with rpc(address, connection_args=arguments, timeout=2) as peer:
            return await asyncio.wait_for(peer.identity(), 2)

    return asyncio.run(ask())["type"]


def test_the_only_ports_are_the_members_own_with_tls_on_loopback(nodes):
    listening = {
        f"tls://{each.laddr.ip}:{each.laddr.port}"
        for pid in (os.getpid(), *nodes.pids.values())
        for each in psutil.Process(pid).net_connections()
        if each.status == "LISTEN"
    }
    assert listening == set(addresses(nodes))
    assert all(address.startswith("tls://127.0.0.1:") for address in listening)


@pytest.mark.parametrize("member", [0, 1], ids=["scheduler", "worker"])
def test_a_member_answers_only_those_who_have_the_key(nodes, member):
    address, ours = addresses(nodes)[member], nodes.client.security
    assert identity(address, ours.get_connection_args("client")).endswith(("Scheduler", "Worker"))
    # These two trust the cluster, so it is the member that refuses.
    other_key = Security.temporary()
    other_key.tls_ca_file = ours.tls_ca_file
    no_key = ssl.create_default_context(cafile=ours.tls_ca_file)
    no_key.check_hostname = False
    for place, arguments in [
        (address.replace("tls:", "tcp:"), {}),
        (address, other_key.get_connection_args("client")),
        (address, {"ssl_context": no_key}),
    ]:
        with pytest.raises(OSError):
            identity(place, arguments)


def test_the_key_is_in_a_private_file_and_on_no_command_line(nodes):
    key = Path(nodes.client.security.tls_client_key)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (key, key.parent)] == [0o600, 0o700]
    secret = key.read_text().splitlines()[-3]
    for process in map(psutil.Process, nodes.pids.values()):
        assert secret not in f"{process.cmdline()} {process.environ()}"


def test_what_members_import_from_and_spill_to_is_private(nodes):
    scheduler = nodes.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.local_directory)
    workers = nodes.client.run(lambda dask_worker: dask_worker.local_directory)
    assert all(Path(each).is_relative_to(nodes.folder) for each in (scheduler, *workers.values()))


def test_each_cluster_has_its_own_key_which_ends_with_it(nodes):
    with connect("local:1") as client:
        key = Path(client.security.tls_client_key)
        assert key.read_text() != Path(nodes.client.security.tls_client_key).read_text()
    assert not key.parent.exists()


@pytest.mark.parametrize("package", ["distributed", "cryptography"])
def test_a_missing_package_names_the_extra(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"{package} is not installed; .*\[cluster\]"):
        Runtime(cluster="local:1")
