"""BLAS and LAPACK libraries: SciPy's, through its Cython pointers, and those named by a path."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

from perfcal_runtime.devices.cpu.core_types import OutdatedCoreType, find_outdated_core_type
from perfcal_runtime.errors import InputError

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

    def outdated_core_type(self) -> OutdatedCoreType | None:
        """What to change if the library runs generic or older kernels than the CPU supports."""
        if self.controller is None:
            return None
        facts = self.controller.info()
        found = find_outdated_core_type(facts["internal_api"], facts.get("architecture"))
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
