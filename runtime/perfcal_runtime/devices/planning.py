"""Choosing workers: which device classes exist, how many of each, and on which cores."""

from __future__ import annotations

import itertools
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path

from perfcal_runtime.devices.base import (
    AbsentGpuError,
    DeviceKind,
    Machine,
    NoGpuError,
    WorkerSpec,
    kind_name,
)
from perfcal_runtime.devices.cpu import topology
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.cpu.openmp_binding import binding_variable
from perfcal_runtime.devices.cpu.topology import Core, Topology
from perfcal_runtime.devices.kinds import KINDS
from perfcal_runtime.errors import InputError

#: SciPy's OpenBLAS is built for this many callers in one process. More can exhaust its buffers,
#: which is fatal.
MOST_CPU_WORKERS = 64
_ACCELERATORS = {name: kind for name, kind in KINDS.items() if kind.discover is not None}

#: Tries accelerators, and gives for each one that fails its worker's name and a one-line reason.
Trial = Callable[[Sequence[WorkerSpec]], Mapping[str, str]]


@dataclass(frozen=True)
class _CpuClass:
    device: str
    tier: int
    blas: str | None = None


def plan_workers(
    workers: Mapping[str, int] | None = None,
    *,
    blas: Mapping[str, str] | None = None,
    threads: int = 1,
    separate_processes: bool = False,
    trial: Trial | None = None,
) -> Machine:
    """Choose the workers of this machine.

    workers: how many of each device class; classes left out are not used. None takes every GPU
        and every usable core, less one for each GPU's driver thread where cores allow.
    blas: libraries by name. Each makes the class `cpu-NAME`.
    threads: the cores of each CPU worker, which one BLAS call may use.
    separate_processes: whether each worker will be a process, so that `MOST_CPU_WORKERS` does not
        keep cores idle.
    trial: the accelerators that fail it are left out, or refused if they were asked for.
    """
    if not _is_count(threads) or threads < 1:
        raise InputError(f"threads must be a whole number from 1, not {threads!r}")
    counts = None if workers is None else checked_counts(workers)
    host = topology.read_topology()
    _warn_if_bound(host)
    classes = _cpu_classes(host, blas or {})
    gpus, errors = _choose_accelerators(counts, trial)
    most = max(len(host.cores) if separate_processes else 0, MOST_CPU_WORKERS)
    if counts is None:
        counts = _default_counts(host, classes, len(gpus), threads, most)
    for device in counts:
        if device not in classes and kind_name(device) not in _ACCELERATORS:
            raise InputError(
                f"workers: no device class {device!r} here; choose from {', '.join(classes)} or "
                f"{', '.join(_ACCELERATORS)}. A class cpu-NAME needs its library, as in "
                "--blas NAME=PATH"
            )
    wanted = _capped({classes[name]: n for name, n in counts.items() if name in classes}, most)
    return Machine(
        workers=_assign_cores(host, wanted, gpus, threads),
        no_gpu_reason="; ".join(map(str, errors)) or None,
        has_unusable_gpu=not all(isinstance(each, AbsentGpuError) for each in errors),
    )


def _warn_if_bound(host: Topology) -> None:
    if len(host.cores) == 1 < (os.cpu_count() or 1) and (variable := binding_variable()):
        warnings.warn(
            f"only one core is usable, and {variable} is set: OpenMP may have bound this thread "
            f"to it. Unset {variable} to use the others",
            RuntimeWarning,
            stacklevel=3,
        )


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _choose_accelerators(
    counts: Mapping[str, int] | None, trial: Trial | None
) -> tuple[list[WorkerSpec], list[NoGpuError]]:
    """The accelerators' workers, and the reasons if some were looked for and none was found."""
    chosen, reasons = [], []
    for kind in _ACCELERATORS.values():
        wanted = {d: n for d, n in (counts or {}).items() if n and kind_name(d) == kind.name}
        if counts is not None and not wanted:
            continue
        try:
            gpus = _choose_gpus(kind, wanted)
            chosen += _passing(gpus, trial(gpus) if trial else {}, needs_all=bool(wanted))
        except NoGpuError as error:
            if wanted:
                raise InputError(
                    f"workers: {next(iter(wanted))} was asked for, but {error}; "
                    "leave it out to use the CPU"
                ) from None
            reasons.append(error)
    return chosen, [] if chosen else reasons


def _passing(
    gpus: Sequence[WorkerSpec], faults: Mapping[str, str], *, needs_all: bool
) -> list[WorkerSpec]:
    """Leave out, with a warning, the GPUs that have a fault. NoGpuError if too few are left."""
    lines = [f"GPU {w.gpu} ({w.hardware}) {faults[w.name]}" for w in gpus if w.name in faults]
    if lines and (needs_all or len(lines) == len(gpus)):
        raise NoGpuError(lines[0])
    for line in lines:
        warnings.warn(f"{line}; it is left out", RuntimeWarning, stacklevel=4)
    return [gpu for gpu in gpus if gpu.name not in faults]


def checked_counts(workers: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(workers, Mapping):
        raise InputError(f"workers must be counts by class, like {{'cpu': 2}}, not {workers!r}")
    for device, count in workers.items():
        if not _is_count(count):
            raise InputError(f"workers: {device} needs a whole number from 0, not {count!r}")
    if not any(workers.values()):
        raise InputError("workers: none were asked for; give at least one, as in cpu=1")
    return {device: int(count) for device, count in workers.items()}


def _cpu_classes(host: Topology, blas: Mapping[str, str]) -> dict[str, _CpuClass]:
    tiers = sorted({core.tier for core in host.cores})
    names = {0: "cpu", 1: "cpu-e"}
    found = [_CpuClass(names.get(tier, f"cpu-e{tier}"), tier) for tier in tiers]
    for name in blas:
        if not re.fullmatch(r"(?!e\d*$)[A-Za-z0-9][A-Za-z0-9_-]*", name):
            raise InputError(
                f"blas: {name!r} cannot name a library; use letters, digits, - and _, "
                "and not e, e2, ..., which name types of core"
            )
    # Bare file names load first, since the loader would take a loaded library of the same name.
    in_order = sorted(blas, key=lambda name: "/" in str(blas[name]))
    paths = {name: _library_path(name, blas[name]) for name in in_order}
    found += [_CpuClass(f"cpu-{name}", tiers[0], paths[name]) for name in blas]
    return {each.device: each for each in found}


def _library_path(name: str, path: str) -> str:
    """An absolute path, or a bare file name for the loader to find. It is known to load."""
    if not path:
        raise InputError(f"blas: {name} has no path; write it as {name}=PATH")
    file = Path(path).expanduser()
    located = str(file.absolute()) if file.exists() else os.fspath(path)
    load_library(located)
    return located


def _choose_gpus(kind: DeviceKind, wanted: Mapping[str, int]) -> list[WorkerSpec]:
    """So many GPUs of each class of this kind, or all of them if no class is named."""
    assert kind.discover is not None
    gpus = kind.discover()
    present = Counter(gpu.device for gpu in gpus)
    for device, count in wanted.items():
        if count > present[device]:
            have = ",".join(f"{name}={n}" for name, n in present.items())
            raise InputError(
                f"workers: {device}={count} was asked for, but the visible GPUs are {have}; "
                f"ask for those or change {kind.visibility_variable}"
            )
    return [
        gpu
        for device, count in (wanted or present).items()
        for gpu in [each for each in gpus if each.device == device][:count]
    ]


def _default_counts(
    host: Topology, classes: Mapping[str, _CpuClass], gpus: int, threads: int, most: int
) -> dict[str, int]:
    """Deal each type's cores in turn to the classes that run on it."""
    usable = host.quota - gpus if host.quota - gpus >= threads else host.quota
    cores = Counter(core.tier for core in host.cores[: min(usable, most * threads)])
    counts: Counter[str] = Counter()
    for rank, (tier, count) in enumerate(cores.items()):
        sharing = [each.device for each in classes.values() if each.tier == tier]
        count_of_tier = max(count // threads, 0 if rank else len(sharing))
        counts.update(itertools.islice(itertools.cycle(sharing), count_of_tier))
    return counts


def _capped(wanted: Mapping[_CpuClass, int], most: int) -> dict[_CpuClass, int]:
    counts = {each: min(count, most) for each, count in wanted.items()}
    while sum(counts.values()) > most:
        counts[max(counts, key=counts.__getitem__)] -= 1
    if counts != wanted:
        warnings.warn(
            f"{sum(wanted.values())} CPU workers were asked for; using {most}, the most that may "
            "call BLAS at a time here",
            RuntimeWarning,
            stacklevel=3,
        )
    return counts


def _assign_cores(
    host: Topology, wanted: Mapping[_CpuClass, int], gpus: Sequence[WorkerSpec], threads: int
) -> tuple[WorkerSpec, ...]:
    needed = Counter(each.tier for each, n in wanted.items() for _ in range(n))
    present = Counter(core.tier for core in host.cores)
    busy = needed.total() * threads
    oversubscribed = busy > host.quota or any(
        n * threads > present[tier] for tier, n in needed.items()
    )
    if oversubscribed:
        warnings.warn(
            f"{needed.total()} CPU workers of {threads} thread(s) each are more than the usable "
            "cores of their type; they are not pinned and will slow each other down",
            RuntimeWarning,
            stacklevel=3,
        )
    free = [] if oversubscribed else list(host.cores)
    spare = Counter({tier: n - needed[tier] * threads for tier, n in present.items()})
    drivers = [_with_driver_core(host, gpu, free, spare) for gpu in gpus]
    placed: Counter[int] = Counter()  # CPU workers, by NUMA node
    specs = []
    for each, count in wanted.items():
        for index in range(count):
            cores = _next_cores([core for core in free if core.tier == each.tier], threads, placed)
            free = [core for core in free if core not in cores]
            placed.update(core.numa_node for core in cores[:1])
            specs.append(
                WorkerSpec(
                    name=f"{each.device}{'.' if each.device[-1].isdigit() else ''}{index}",
                    device=each.device,
                    kind="cpu",
                    cpus=_cpus(host, cores),
                    numa_node=cores[0].numa_node if cores else 0,
                    hardware=topology.cpu_model() + (", efficiency core" if each.tier else ""),
                    blas=each.blas,
                    threads=threads,
                )
            )
    return (*specs, *drivers)


def _next_cores(free: Sequence[Core], threads: int, placed: Counter[int]) -> Sequence[Core]:
    """A worker's cores, on the NUMA node with the fewest workers of those that have enough."""
    room = Counter(core.numa_node for core in free)
    nodes = [node for node, count in room.items() if count >= threads]
    if not nodes:
        return free[:threads]
    node = min(nodes, key=placed.__getitem__)
    return [core for core in free if core.numa_node == node][:threads]


def _with_driver_core(
    host: Topology, gpu: WorkerSpec, free: list[Core], spare: Counter[int]
) -> WorkerSpec:
    """The GPU's worker, pinned on its NUMA node. A core of its own is taken out of `free`.

    `spare` counts the cores of each type that no CPU worker needs.
    """
    near = [core for core in host.cores if core.numa_node == gpu.numa_node] or list(host.cores)
    usable = [core for core in near if core in free and spare[core.tier] > 0]
    if not usable:
        return replace(gpu, cpus=tuple(c.cpu for c in near) if len(near) < len(host.cores) else ())
    core = usable[-1]  # the last cores are the slowest, and a driver thread mostly waits
    free.remove(core)
    spare[core.tier] -= 1
    return replace(gpu, cpus=_cpus(host, [core]))


def _cpus(host: Topology, cores: Sequence[Core]) -> tuple[int, ...]:
    """Where a worker on these cores is pinned.

    Under a quota the cores are shared with other containers, which would all choose the first
    ones, so the worker may use any core of the same type and node.
    """
    if host.quota < len(host.cores):
        places = {(core.tier, core.numa_node) for core in cores}
        cores = [core for core in host.cores if (core.tier, core.numa_node) in places]
    return tuple(core.cpu for core in cores)
