"""The fingerprint by which a model is matched to a machine, and how two fingerprints differ.

Only what both state can differ: a run need not use every GPU or library that was measured.
"""

from __future__ import annotations

import os
import platform

from perfcal_runtime.devices.base import Machine
from perfcal_runtime.devices.cpu import topology
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.cuda.discovery import describe_libraries
from perfcal_runtime.models.schema import Fingerprint


def fingerprint(machine: Machine) -> Fingerprint:
    """Hardware and libraries, whatever the number of workers and the affinity mask.

    The processor and SciPy's BLAS (`cpu`) are always there. A GPU model or a `--blas` library
    appears under its device class when it has a worker, so compare the keys that two fingerprints
    share.
    """
    hardware = {
        "cpu": topology.cpu_model(),
        "architecture": platform.machine(),
        "logical_cpus": str(os.cpu_count()),
    }
    libraries = {"cpu": load_library(None).describe()}
    for worker in {worker.device: worker for worker in machine.workers}.values():
        if worker.kind == "cuda":
            hardware[worker.device] = worker.hardware
            libraries[worker.device] = describe_libraries(worker)
        elif worker.blas is not None:
            libraries[worker.device] = load_library(worker.blas).describe()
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
