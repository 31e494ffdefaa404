"""BLAS and LAPACK libraries: SciPy's, through its Cython pointers, and those named by a path."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from perfcal_runtime.devices.cpu import topology
from perfcal_runtime.errors import InputError

# Whether a BLAS library runs the kernels that an x86 processor is capable of.
#
# OpenBLAS and BLIS hold kernels for many core types and choose one as they load. A build that is
# older than the processor may not recognise it, and falls back to generic kernels. An environment
# variable overrides the choice. Only the instruction set is compared: Haswell's kernels on a Zen 3
# are as wide as the processor allows, and get no warning.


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
class OldKernels:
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


def find_old_kernels(
    library: str, core_type: str | None, environment: Mapping[str, str] = os.environ
) -> OldKernels | None:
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
    return OldKernels(
        library=dispatch.name,
        variable=dispatch.variable,
        forced=forced,
        core_type=core_type,
        supported=usable[-1],
        better=dispatch.core_types[usable[-1]].split()[0],
    )


#: How builds decorate a Fortran name: plainly, for 64-bit integers, and in Python wheels.
_SYMBOL_FORMS = ("{}_", "{}", "{}_64_", "{}_64", "scipy_{}_", "scipy_{}_64_")
#: A library's calls to its own routines must not land in another BLAS that the process has loaded.
_OWN_SYMBOLS_FIRST = os.RTLD_LOCAL | getattr(os, "RTLD_DEEPBIND", 0)

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _SymbolInfo(ctypes.Structure):
    """C's `Dl_info`."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


class Library:
    """A loaded library. It stays loaded, since unloading one that owns threads is not safe."""

    label: str
    handle: ctypes.CDLL
    hidden_lengths: bool  # whether each flag brings a string length after the last argument

    def address(self, routine: str) -> int | None:
        """Where a routine such as `dgemm` starts, or None if the library lacks it."""
        raise NotImplementedError

    # Before Python 3.12 a `cached_property` has a lock, which a forked child might find held.
    @property
    @functools.cache  # noqa: B019 (a library is never freed)
    def integer_bytes(self) -> int:
        """The size of the library's integers, 4 or 8, from a ddot whose length is 1 or negative."""
        ddot = ctypes.CFUNCTYPE(ctypes.c_double)(self.address("ddot") or 0)
        length = (ctypes.c_int32 * 2)(1, -1)
        step = (ctypes.c_int32 * 2)(1, 0)
        one = (ctypes.c_double * 1)(1.0)
        return 4 if ddot(length, one, step, one, step) == 1.0 else 8

    @property
    @functools.cache  # noqa: B019
    def controller(self) -> Any:
        """threadpoolctl's controller of this library's threads, or None if it knows of none."""
        from threadpoolctl import ThreadpoolController

        for each in ThreadpoolController().select(user_api="blas").lib_controllers:
            for name in getattr(each, "check_symbols", ()):
                found = _symbol(self.handle, name)
                if found is not None and found == _symbol(each.dynlib, name):
                    return each
        return None

    def describe(self) -> str:
        """Name, version and chosen core type, with no path."""
        if self.controller is None:
            return self._build()
        facts = self.controller.info()
        text = f"{facts['internal_api']} {facts['version']}"
        return f"{text} ({facts['architecture']})" if facts.get("architecture") else text

    def old_kernels(self) -> OldKernels | None:
        """What to change if the library runs generic or older kernels than the CPU supports."""
        if self.controller is None:
            return None
        facts = self.controller.info()
        found = find_old_kernels(facts["internal_api"], facts.get("architecture"))
        if found and found.library == "BLIS" and str(facts["version"]).startswith("0."):
            return dataclasses.replace(found, better=self._blis_number(found.better))
        return found

    def _blis_number(self, core_type: str) -> str:
        """Before 1.0, BLIS_ARCH_TYPE takes a core type's number, and reads any name as 0."""
        name_of = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(
            _symbol(self.controller.dynlib, "bli_arch_string") or 0
        )
        number = 0
        while name_of(number).decode() not in (core_type, "generic"):  # the list ends with generic
            number += 1
        return str(number)

    def _build(self) -> str:
        """What identifies a library that does not report a version."""
        raise NotImplementedError


class SciPyLibrary(Library):
    """The BLAS and LAPACK that SciPy links, without its wrappers, which hold the GIL and copy."""

    label = "SciPy's BLAS"
    hidden_lengths = False

    def __init__(self) -> None:
        from scipy.linalg import cython_blas, cython_lapack

        self.handle = ctypes.CDLL(cython_blas.__file__)
        self._capsules = cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__

    def address(self, routine: str) -> int | None:
        capsule = self._capsules.get(routine)
        return None if capsule is None else _capsule_pointer(capsule, _capsule_name(capsule))

    def _build(self) -> str:
        import scipy

        return f"scipy {scipy.__version__}"


class SharedLibrary(Library):
    """A shared object with the Fortran interface, or a BLAS and a LAPACK, as `BLAS:LAPACK`."""

    hidden_lengths = True

    def __init__(self, path: str) -> None:
        self.label = path
        files = [path] if os.path.exists(path) else path.strip(":").split(":")  # noqa: PTH110
        # In this order, a LAPACK that needs `libblas.so.3` takes the one that was just loaded.
        self.handle, *self._further = map(_open_library, files)
        # With BLIS_ARCH_TYPE set, BLIS aborts if it is asked for its core type before this call.
        if hasattr(self.handle, "bli_init"):
            self.handle.bli_init()
        for self._form in _SYMBOL_FORMS:
            if self.address("dgemm") and self.address("ddot"):
                self._require_one_blas()
                return
        raise InputError(
            f"{path}: not a BLAS library, as it lacks dgemm_ or ddot_; "
            "give the library that has the Fortran interface"
        )

    def address(self, routine: str) -> int | None:
        name = self._form.format(routine)
        return next(filter(None, (_symbol(h, name) for h in (self.handle, *self._further))), None)

    def _require_one_blas(self) -> None:
        name = self._form.format("dgemm")
        if any(_symbol(each, name) not in (None, self.address("dgemm")) for each in self._further):
            raise InputError(
                f"{self.label}: a later file calls another BLAS than the first; "
                "put the first one's folder in LD_LIBRARY_PATH, and calibrate it by itself"
            )

    def _build(self) -> str:
        return name_and_size(file_at(self.address("dgemm")))


def name_and_size(file: Path) -> str:
    """What stands for the version of a library that states none."""
    return f"{file.name} ({file.stat().st_size} bytes)"


def _open_library(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path, mode=_OWN_SYMBOLS_FIRST)
    except (OSError, ValueError) as error:
        cause = str(error).removeprefix(f"{path}: ")
        raise InputError(
            f"{path}: cannot load this BLAS library ({cause}); "
            "give the path of a shared library such as libopenblas.so.0"
        ) from None


def file_at(address: int | None) -> Path:
    """The shared object that holds the code at this address."""
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return Path(os.fsdecode(info.file or b"")).resolve()


@functools.cache
def load_library(path: str | None) -> Library:
    """The library at `path`, or SciPy's for None. Raises InputError for anything but a BLAS."""
    return SciPyLibrary() if path is None else SharedLibrary(path)


def _symbol(handle: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(getattr(handle, name, 0), ctypes.c_void_p).value
