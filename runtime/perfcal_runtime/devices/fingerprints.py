"""The fingerprint by which a model is matched to a machine, and how two fingerprints differ.

Only what both state can differ: a run need not use every GPU or library that was measured.
"""

from __future__ import annotations

import os
import platform

import msgspec

from perfcal_runtime.devices.base import Machine
from perfcal_runtime.devices.cpu import topology
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.kinds import KINDS
from perfcal_runtime.records import Record


class Fingerprint(Record, frozen=True, kw_only=True):
    """What a machine is, without its name, its users or its paths.

    Other `hardware` is another machine. Other `libraries` make a model stale.
    """

    hardware: dict[str, str] = msgspec.field(default_factory=dict)
    libraries: dict[str, str] = msgspec.field(default_factory=dict)


def fingerprint(machine: Machine) -> Fingerprint:
    """Hardware and libraries, whatever the number of workers and the affinity mask.

    The processor and SciPy's BLAS (`cpu`) are always there. A GPU model or a `--blas` library
    appears under its device class when it has a worker, and a GPU's driver and solver under their
    own names, which older fingerprints lack. So compare the keys that two fingerprints share.
    """
    hardware = {
        "cpu": topology.cpu_model(),
        "architecture": platform.machine(),
        "logical_cpus": str(os.cpu_count()),
    }
    libraries = {"cpu": load_library(None).describe()}
    for worker in {worker.device: worker for worker in machine.workers}.values():
        if worker.is_accelerator:
            hardware[worker.device] = worker.hardware
            libraries |= KINDS[worker.kind].shared_libraries()
        if worker.is_accelerator or worker.blas is not None:
            libraries[worker.device] = KINDS[worker.kind].describe_libraries(worker)
    return Fingerprint(hardware=hardware, libraries=libraries)


def hardware_changes(then: Fingerprint, now: Fingerprint) -> list[str]:
    return _changes(then.hardware, now.hardware, "{}")


def library_changes(then: Fingerprint, now: Fingerprint) -> list[str]:
    return _changes(then.libraries, now.libraries, "the {} library")


def _changes(then: dict[str, str], now: dict[str, str], subject: str) -> list[str]:
    return [
        f"{subject.format(name)} was {value!r} and is {now[name]!r}"
        for name, value in then.items()
        if now.get(name, value) != value
    ]
