"""Keeps runtimes that are open at the same time, in any process, off each other's cores.

A runtime claims a core with an advisory lock on that CPU's folder in sysfs. Nothing is written,
and the system drops the lock when the process ends. Where such locks do not work, every core is
free.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import ExitStack
from dataclasses import replace

from perfcal_runtime.devices.base import Machine, WorkerSpec
from perfcal_runtime.devices.cpu import topology


def claim_cores(machine: Machine, claims: ExitStack) -> Machine:
    """The machine with its pinned workers on cores that are theirs until `claims` closes.

    A worker whose core is taken gets a free one of the same type, if it can on the same NUMA node.
    If there is none it may use any core of that type, so that the system spreads the load.
    """
    pinned = [spec for spec in machine.workers if len(spec.cpus) == 1]
    displaced = [spec for spec in pinned if not _claim(spec.cpus[0], claims)]
    if not displaced:
        return machine
    cores = topology.read_topology().cores
    tiers = {core.cpu: core.tier for core in cores}
    tried = {spec.cpus[0] for spec in pinned}

    def moved(spec: WorkerSpec) -> WorkerSpec:
        alike = [core for core in cores if core.tier == tiers.get(spec.cpus[0])]
        for core in sorted(alike, key=lambda core: core.numa_node != spec.numa_node):
            if core.cpu not in tried:
                tried.add(core.cpu)
                if _claim(core.cpu, claims):
                    return replace(spec, cpus=(core.cpu,), numa_node=core.numa_node)
        return replace(spec, cpus=tuple(core.cpu for core in alike))

    workers = tuple(moved(spec) if spec in displaced else spec for spec in machine.workers)
    return replace(machine, workers=workers)


def _claim(cpu: int, claims: ExitStack) -> bool:
    """Claim a CPU until `claims` closes. False if another runtime has it."""
    try:
        folder = os.open(topology.SYSFS / f"system/cpu/cpu{cpu}", os.O_RDONLY)
    except OSError:
        return True
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(folder)
        return not isinstance(error, BlockingIOError)
    claims.callback(os.close, folder)
    claims.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a forked child may still have it open
    return True
