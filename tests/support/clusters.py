"""Real Dask workers on loopback, which tests may kill, freeze and replace."""

import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import dask

from perfcal_runtime.executors.dask.local_cluster import loopback_cluster, start_worker
from perfcal_runtime.executors.dask.members import members

NAMES = ("00", "01")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not come true in time"
        time.sleep(0.02)


class TwoNodes:
    def __init__(self, client):
        self.client = client
        self.address = client.scheduler.address
        self.replacements = []
        self.folder = Path(client.security.tls_ca_file).parent
        self.pids = self._pids()

    def _pids(self):
        """By node number."""
        found = self.client.run(lambda dask_worker: (int(dask_worker.name), os.getpid()))
        return dict(found.values())

    def kill(self, node):
        os.kill(self.pids.pop(node), signal.SIGKILL)

    def mend(self):
        """Replace the workers that were killed."""
        if len(self.pids) == len(NAMES):
            return
        wait_until(lambda: len(members(self.client)) == len(self.pids))
        for node, name in enumerate(NAMES):
            if node not in self.pids:
                self.replacements.append(start_worker(self.address, name, 1, self.folder))
        wait_until(lambda: len(members(self.client)) == len(NAMES))
        self.pids = self._pids()

    def held_bytes(self):
        return sum(self.client.run(lambda dask_worker: dask_worker.state.nbytes).values())


def tls_settings(client):
    """Dask's configuration, with which the cluster's owner can dial its address."""
    names = ("ca-file", "client.cert", "client.key")
    return {f"distributed.comm.tls.{name}": client.security.tls_ca_file for name in names}


@contextmanager
def two_nodes():
    with loopback_cluster("2", threads=1) as client, dask.config.set(tls_settings(client)):
        nodes = TwoNodes(client)
        try:
            yield nodes
        finally:
            for process in nodes.replacements:
                process.kill()
                process.wait()
