"""Whether a BLAS library runs the kernels that an x86 processor is capable of.

OpenBLAS and BLIS hold kernels for many core types and choose one as they load. A build that is
older than the processor may not recognise it, and falls back to generic kernels. An environment
variable overrides the choice. Only the instruction set is compared: Haswell's kernels on a Zen 3
are as wide as the processor allows, and get no warning.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from perfcal_runtime.devices.cpu import topology

#: From the oldest, each with its flag in /proc/cpuinfo.
_INSTRUCTION_SETS = {"SSE": "sse2", "AVX": "avx", "AVX2": "avx2", "AVX-512": "avx512vl"}


class _Dispatch(NamedTuple):
    """How one library chooses its kernels."""

    name: str
    variable: str
    #: The core types of each instruction set. The first runs on any processor that has the set.
    core_types: Mapping[str, str]


#: By threadpoolctl's names of the libraries.
_DISPATCH = {
    "openblas": _Dispatch(
        "OpenBLAS",
        "OPENBLAS_CORETYPE",
        {
            "SSE": "Prescott Katmai Coppermine Northwood Banias Atom Core2 Penryn Dunnington "
            "Nehalem Athlon Opteron Opteron_SSE3 Barcelona Nano Bobcat generic",
            "AVX": "Sandybridge Bulldozer Piledriver Steamroller",
            "AVX2": "Haswell Excavator Zen",
            "AVX-512": "SkylakeX",
        },
    ),
    "blis": _Dispatch(
        "BLIS",
        "BLIS_ARCH_TYPE",
        {
            "SSE": "generic penryn",
            "AVX": "sandybridge bulldozer piledriver steamroller",
            "AVX2": "haswell excavator zen zen2 zen3",
            "AVX-512": "skx",
        },
    ),
    "mkl": _Dispatch(
        "MKL",
        "MKL_ENABLE_INSTRUCTIONS",
        {"SSE": "SSE4_2", "AVX": "AVX", "AVX2": "AVX2 AVX2_E1", "AVX-512": "AVX512"},
    ),
}


@dataclass(frozen=True, kw_only=True)
class OutdatedCoreType:
    """A library that runs kernels for an older instruction set than the processor has."""

    library: str  # OpenBLAS, BLIS or MKL
    variable: str  # the environment variable that chooses its kernels
    forced: str | None  # the variable's value, if it is set
    core_type: str  # that the library runs
    supported: str  # the processor's newest instruction set: AVX, AVX2 or AVX-512
    better: str  # the value of the variable that asks for kernels of that set

    def __str__(self) -> str:
        found = (
            f"{self.library} runs its {self.core_type} kernels on a CPU with {self.supported}, "
            "which can be several times slower"
        )
        if self.forced is None:
            return (
                f"{found}. Use a newer build, or set {self.variable}={self.better} and check "
                "the results, since old builds are wrong on some new CPUs"
            )
        return (
            f"{found}. Try without {self.variable}={self.forced}, unless that is deliberate: "
            "old builds are wrong on some new CPUs"
        )


def find_outdated_core_type(
    library: str, core_type: str | None, environment: Mapping[str, str] = os.environ
) -> OutdatedCoreType | None:
    """None if the kernels suit this machine's processor, or if that cannot be told.

    `library` and `core_type` are threadpoolctl's `internal_api` and `architecture`, of a library
    that was loaded under `environment`.
    """
    if (dispatch := _DISPATCH.get(library)) is None:
        return None
    facts, forced = topology.cpu_facts(), environment.get(dispatch.variable) or None
    if library == "mkl":  # it reports no core type, and heeds its variable on Intel's CPUs only
        core_type = forced if facts.get("vendor_id") == "GenuineIntel" else None
    flags = facts.get("flags", "").split()
    usable = [name for name, flag in _INSTRUCTION_SETS.items() if flag in flags]
    older = " ".join(dispatch.core_types[name] for name in usable[:-1])
    if core_type is None or core_type.lower() not in older.lower().split():
        return None
    return OutdatedCoreType(
        library=dispatch.name,
        variable=dispatch.variable,
        forced=forced,
        core_type=core_type,
        supported=usable[-1],
        better=dispatch.core_types[usable[-1]].split()[0],
    )
