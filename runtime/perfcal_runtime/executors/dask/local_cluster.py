"""`local:N`: a scheduler in this process and N worker processes, which only their owner can use.

Every user of a machine can reach its loopback ports. So each member listens on one port, with TLS,
and admits only those who have the cluster's key. That lies in a private folder until the end.
"""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
from distributed import Client, Security, SpecCluster

from perfcal_runtime.devices.cpu.openmp_binding import unbound
from perfcal_runtime.devices.cpu.topology import read_topology
from perfcal_runtime.errors import InputError
from perfcal_runtime.executors.dask import compat
from perfcal_runtime.executors.dask.members import SLOW_SECONDS, members

MOST_NODES = 64
_HOST = "127.0.0.1"
_CREDENTIALS = "cluster.pem"
_WORKER_ENVIRONMENT = {
    "DASK_LOGGING__DISTRIBUTED": "critical",
    # The profiler takes the GIL a hundred times a second, in the middle of timed calls too.
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    # A worker that wants a tile of a dead one keeps knocking for this long, by default for 30 s.
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "5s",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


@contextmanager
def loopback_cluster(
    count: str, threads: int | None = None, *, in_process: bool = False
) -> Iterator[Client]:
    """A client of `count` new workers, which by default divide all the cores between them.

    An `in_process` client hands its messages and tiles to the scheduler with no socket between.
    """
    if not count.isdecimal() or len(count) > 9 or not 1 <= int(count) <= MOST_NODES:
        raise InputError(
            f"cluster: local:N needs from 1 to {MOST_NODES} nodes, as in local:2, not {count!r}"
        )
    nodes = int(count)
    threads = threads or max(read_topology().quota // nodes, 1)
    with ExitStack() as stack:
        stack.enter_context(_quiet_logs())
        # A `TemporaryDirectory` would be removed by the exit of a forked child too.
        folder = Path(tempfile.mkdtemp(prefix="perfcal-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        security = _new_credentials(folder / _CREDENTIALS)
        cluster = _start_scheduler(security, folder)
        stack.callback(cluster.close)
        processes = []
        for index in range(nodes):
            with unbound():
                processes.append(
                    start_worker(cluster.scheduler_address, f"{index:02}", threads, folder)
                )
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)  # they hold nothing that is still wanted
        address = compat.listen_in_process(cluster) if in_process else cluster.scheduler_address
        client = Client(
            address,
            loop=cluster.loop,
            security=security,
            set_as_default=False,
            direct_to_workers=True,
        )
        stack.callback(client.close)
        _await_workers(client, processes)
        yield client


@contextmanager
def _quiet_logs() -> Iterator[None]:
    """Keep the scheduler's log, which tells of every connection, from the program's handlers.

    Dask's own `silence_logs` ends while its event loop is still closing connections, and does not
    cover the root logger's handlers.
    """

    def is_shown(record: logging.LogRecord) -> bool:
        return record.name.split(".")[0] != "distributed" or record.levelno >= logging.CRITICAL

    with ExitStack() as stack:
        for handler in [*logging.getLogger("distributed").handlers, *logging.getLogger().handlers]:
            handler.addFilter(is_shown)
            stack.callback(handler.removeFilter, is_shown)
        yield


def _new_credentials(path: Path) -> Security:
    """Write a new key and its self-signed certificate, which is the only one that members trust."""
    made = Security.temporary()
    path.touch(mode=0o600, exist_ok=False)
    path.write_text(f"{made.tls_ca_file}{made.tls_worker_key}")
    roles, parts = ("client", "scheduler"), ("cert", "key")
    files = {f"tls_{role}_{part}": str(path) for role in roles for part in parts}
    return Security(require_encryption=True, tls_ca_file=str(path), **files)


def _start_scheduler(security: Security, folder: Path) -> SpecCluster:
    options = {
        "protocol": "tls",
        "host": _HOST,
        "port": 0,
        "security": security,
        "dashboard": False,
        # It goes on `sys.path`, and by default lies in a folder that another user may have made.
        "local_directory": str(folder),
    }
    with dask.config.set({"distributed.worker.profile.enabled": False}):
        spec = {"cls": compat.PrivateScheduler, "options": options}
        return SpecCluster(scheduler=spec, security=security)


def start_worker(scheduler: str, name: str, threads: int, folder: Path) -> subprocess.Popen[bytes]:
    """Start a Dask worker as a subprocess. `multiprocessing` would run the user's script again.

    `folder` is the cluster's. The worker ends by itself when it loses the scheduler.
    """
    options = {
        "--name": name,
        "--nthreads": str(threads),
        "--host": _HOST,
        "--protocol": "tls",
        **dict.fromkeys(("--tls-ca-file", "--tls-cert", "--tls-key"), folder / _CREDENTIALS),
        "--worker-class": f"{compat.__name__}.{compat.PrivateWorker.__name__}",
        "--local-directory": folder,
        "--death-timeout": str(SLOW_SECONDS),
    }
    command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", scheduler]
    path = os.pathsep.join(each or os.curdir for each in sys.path)
    return subprocess.Popen(
        [*command, "--no-nanny", "--no-dashboard", *(f"{k}={v}" for k, v in options.items())],
        env=os.environ | _WORKER_ENVIRONMENT | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        stdout=2,  # what tasks print must not end up in `--json`
        start_new_session=True,  # Ctrl-C is for the client to handle
    )


def _await_workers(client: Client, processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + SLOW_SECONDS
    while len(members(client, SLOW_SECONDS)) < len(processes):
        if time.monotonic() > deadline or any(each.poll() is not None for each in processes):
            raise InputError(
                "cluster: a local worker did not start; check that `dask worker --help` runs"
            )
        time.sleep(0.05)
