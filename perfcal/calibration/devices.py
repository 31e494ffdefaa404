"""`perfcal devices`."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from perfcal.installed_blas import InstalledLibrary, installed_libraries
from perfcal.measure.plan import capacity, measuring_machine
from perfcal_runtime import kernels
from perfcal_runtime.codelets import can_run
from perfcal_runtime.devices import fingerprint
from perfcal_runtime.records import Record


class DeviceClass(Record, frozen=True, kw_only=True):
    """A class of equal workers on this machine."""

    device: str
    workers: int
    hardware: str
    library: str
    threads: int  # of each worker
    cpus: tuple[int, ...]  # where the workers are pinned
    numa_nodes: tuple[int, ...]
    memories: tuple[str, ...]
    memory_bytes: int  # that operands may take in each memory
    kernels: tuple[str, ...]  # the built-in families that it runs
    #: For the class `cpu`, the libraries on this machine that `--blas` can name.
    installed: tuple[InstalledLibrary, ...] = ()


def list_devices(
    *,
    workers: Mapping[str, int] | None = None,
    blas: Mapping[str, str] | None = None,
    threads: int = 1,
    quiet: bool = False,
) -> list[DeviceClass]:
    """The workers that `calibrate` would use with these options.

    Unless `quiet`, a line on stderr says why there is no GPU among them.
    """
    machine = measuring_machine(workers, blas=blas, threads=threads)
    if machine.no_gpu_reason and not quiet:
        print(f"No GPU: {machine.no_gpu_reason}.", file=sys.stderr)
    libraries = fingerprint(machine).libraries
    classes = []
    for device in dict.fromkeys(worker.device for worker in machine.workers):
        members = [worker for worker in machine.workers if worker.device == device]
        first = members[0]
        found = DeviceClass(
            device=device,
            workers=len(members),
            hardware=first.hardware,
            library=libraries.get(device, libraries["cpu"]),
            threads=first.threads,
            cpus=tuple(sorted({cpu for worker in members for cpu in worker.cpus})),
            numa_nodes=tuple(sorted({worker.numa_node for worker in members})),
            memories=tuple(dict.fromkeys(worker.memory for worker in members)),
            memory_bytes=capacity(first),
            kernels=tuple(f for f in kernels.FAMILIES if can_run(first, kernels.get(f"z{f}"))),
            installed=tuple(installed_libraries()) if device == "cpu" else (),
        )
        classes.append(found)
    return classes
