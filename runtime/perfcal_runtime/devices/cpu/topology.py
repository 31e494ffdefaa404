"""The cores and the memory that this process may use, from Linux's sysfs and cgroups.

On other systems all CPUs count as equal.
"""

from __future__ import annotations

import functools
import itertools
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from perfcal_runtime.devices.cpu.openmp_binding import unbound
from perfcal_runtime.errors import InputError

#: Favoured cores of one type turbo a few percent higher. Another type is slower by more than this.
_SAME_TYPE = 0.85

SYSFS = Path("/sys/devices")
CPUINFO = Path("/proc/cpuinfo")
MEMINFO = Path("/proc/meminfo")
PCI_DEVICES = Path("/sys/bus/pci/devices")
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Core:
    """A physical core, by the first of its CPUs that the affinity mask allows."""

    cpu: int
    numa_node: int
    tier: int  # 0 for the machine's fastest type of core


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]  # the fastest type first, then node by node
    quota: int  # how many of them may be busy at once


def read_topology() -> Topology:
    with unbound():
        allowed = _affinity()
    tiers = _tiers()
    nodes = {
        cpu: int(node.name.removeprefix("node"))
        for node in (SYSFS / "system/node").glob("node[0-9]*")
        for cpu in _cpu_list(node / "cpulist")
    }
    cores = [
        Core(cpu, nodes.get(cpu, 0), tiers.get(cpu, 0))
        for cpu in allowed
        if cpu == min(allowed & _siblings(cpu))
    ]
    cores.sort(key=lambda core: (core.tier, core.numa_node, core.cpu))
    return Topology(tuple(cores), min([len(cores), *_cpu_quotas()]))


def _cpu_quotas() -> Iterator[int]:
    """The whole cores that each enclosing cgroup allows. With one more, all would be throttled."""
    for folder in _cgroup_folders("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # of version 2, and of version 1
        words = [word for name in names for word in _read(folder / name).split()]
        if len(words) == 2 and words[0].isdecimal():
            yield max(int(words[0]) // int(words[1]), 1)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, since the limit of each of them applies."""
    for _, controllers, name in (line.split(":", 2) for line in _read(OWN_CGROUPS).splitlines()):
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS
            yield from (root / each.relative_to("/") for each in (Path(name), *Path(name).parents))


def numa_node_of(pci_address: str) -> int:
    """The NUMA node of a PCI device such as `0000:3b:00.0`, or 0 if Linux knows of none."""
    text = _read(PCI_DEVICES / pci_address / "numa_node")
    return int(text) if text.isdecimal() else 0


@functools.cache
def cpu_model() -> str:
    """The processor's name with its family and model, as hypervisors often leave the name vague."""
    facts = cpu_facts()
    if "model name" in facts and "cpu family" in facts:
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts.get('model')})"
    if "CPU part" in facts:
        return f"Arm implementer {facts.get('CPU implementer')}, part {facts['CPU part']}"
    if "cpu" in facts:
        return facts["cpu"]
    import cpuinfo  # takes a second

    return str(cpuinfo.get_cpu_info().get("brand_raw", platform.machine()))


def cpu_facts() -> dict[str, str]:
    """What Linux says of the first processor, such as its `flags`. Empty on other systems."""
    first = _read(CPUINFO).partition("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): " ".join(value.split()) for key, _, value in pairs}


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _siblings(cpu: int) -> set[int]:
    return {cpu} | _cpu_list(SYSFS / f"system/cpu/cpu{cpu}/topology/thread_siblings_list")


def _tiers() -> dict[int, int]:
    """Core types of the whole machine, so that a class means the same under any affinity mask."""
    if atoms := _cpu_list(SYSFS / "cpu_atom/cpus"):
        return dict.fromkeys(atoms, 1)
    folders = list((SYSFS / "system/cpu").glob("cpu[0-9]*"))
    for rating in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        texts = {int(folder.name[3:]): _read(folder / rating) for folder in folders}
        speeds = {cpu: int(text) for cpu, text in texts.items() if text.isdigit()}
        levels = sorted(set(speeds.values()), reverse=True)
        steps = [low for high, low in itertools.pairwise(levels) if low < _SAME_TYPE * high]
        if steps:
            return {cpu: sum(speed <= step for step in steps) for cpu, speed in speeds.items()}
    return {}


def _cpu_list(path: Path) -> set[int]:
    """The CPUs in a file such as `0-3,8`."""
    spans = (span.split("-") for span in _read(path).split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


@functools.cache
def host_bytes() -> int:
    """The machine's memory, or less under a container's or a batch job's limit."""
    names = "memory.max", "memory.limit_in_bytes"  # of cgroups in version 2, and in version 1
    limits = [_read(folder / name) for folder in _cgroup_folders("memory") for name in names]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def available_bytes() -> int:
    """`host_bytes`, or less where other programs have taken much of the machine's memory."""
    found = re.search(r"MemAvailable: +(\d+) kB", _read(MEMINFO))
    return min(host_bytes(), int(found[1]) * 1024) if found else host_bytes()


def require_host_memory(what: str, nbytes: int, advice: str) -> None:
    if nbytes > 0.9 * host_bytes():
        raise InputError(
            f"{what} needs {nbytes / 1e9:,.1f} GB, over 90% of the {host_bytes() / 1e9:,.1f} GB "
            f"of memory here: {advice}"
        )
