"""The built-in kernels, by their BLAS and LAPACK names."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from perfcal_runtime.codelets import Codelet
from perfcal_runtime.devices.routines import PRECISIONS as PRECISIONS
from perfcal_runtime.devices.signatures import routine_name
from perfcal_runtime.errors import InputError
from perfcal_runtime.kernels import (
    blas3,
    blas12,
    decompositions,
    eigenvalues,
    linear_systems,
    qr,
)
from perfcal_runtime.kernels.define import Precision

_DEFINITIONS: tuple[Callable[[Precision], Codelet], ...] = (
    blas3.gemm,
    blas3.trsm,
    blas3.syrk,
    blas3.herk,
    blas3.trmm,
    linear_systems.potrf,
    linear_systems.getrf,
    qr.geqrt,
    qr.gemqrt,
    qr.tpqrt,
    qr.tpmqrt,
    linear_systems.sytrf,
    blas12.gemv,
    blas12.trsv,
    blas12.scal,
    blas12.copy,
    blas12.axpy,
    blas12.geadd,
)

#: What applications call besides. They are calibrated when named, or for a table of calls.
_FOR_APPLICATIONS: tuple[Callable[[Precision], Codelet], ...] = (
    blas3.symm,
    blas3.hemm,
    blas3.syr2k,
    blas3.her2k,
    blas12.ger,
    blas12.gerc,
    blas12.syr,
    blas12.symv,
    blas12.trmv,
    blas12.swap,
    blas12.rot,
    blas12.rscal,
    blas12.dot,
    blas12.dotu,
    blas12.nrm2,
    blas12.asum,
    blas12.iamax,
    linear_systems.potrs,
    linear_systems.trtrs,
    linear_systems.getrs,
    linear_systems.posv,
    linear_systems.gesv,
    linear_systems.gels,
    linear_systems.gelsd,
    linear_systems.trtri,
    linear_systems.potri,
    linear_systems.getri,
    linear_systems.gecon,
    linear_systems.pocon,
    linear_systems.trcon,
    decompositions.geqrf,
    decompositions.geqp3,
    decompositions.orgqr,
    decompositions.ormqr,
    decompositions.gesdd,
    decompositions.gesvd,
    eigenvalues.syev,
    eigenvalues.syevd,
    eigenvalues.syevx,
    eigenvalues.syevr,
    eigenvalues.sygv,
    eigenvalues.sygvd,
    eigenvalues.sygvx,
    eigenvalues.sytrd,
    eigenvalues.geev,
    eigenvalues.geevx,
)

#: The families of tiled and sparse algorithms, which `--kernels all` stands for.
MAIN_FAMILIES = tuple(define.__name__ for define in _DEFINITIONS)
FAMILIES = MAIN_FAMILIES + tuple(define.__name__ for define in _FOR_APPLICATIONS)

#: Families that differ from another in complex arithmetic alone. Their real kernels are that
#: family's, and share its models.
_WHEN_REAL = {
    "herk": "syrk",
    "hemm": "symm",
    "her2k": "syr2k",
    "gerc": "ger",
    "dotu": "dot",
    "rscal": "scal",
}


def _build() -> dict[str, Codelet]:
    built = {
        routine_name(letter, define.__name__): define(Precision(letter, dtype))
        for define in (*_DEFINITIONS, *_FOR_APPLICATIONS)
        for letter, dtype in PRECISIONS.items()
        if letter in "cz" or define.__name__ not in _WHEN_REAL
    }
    return built | {
        letter + family: built[letter + real]
        for family, real in _WHEN_REAL.items()
        for letter in "sd"
    }


_KERNELS = _build()
_LETTERS = {dtype: letter for letter, dtype in PRECISIONS.items()}


def find(name: str) -> Codelet | None:
    """The built-in kernel called `name`, such as `dgemm`, if there is one."""
    return _KERNELS.get(name)


def get(name: str) -> Codelet:
    """As `find`, but an unknown name raises InputError.

    A precision and a family also name a kernel that is spelt otherwise: `diamax` gives idamax.
    """
    if name[:1] in PRECISIONS and name[1:] in FAMILIES:
        name = routine_name(name[0], name[1:])
    if name not in _KERNELS:
        raise InputError(
            f"no kernel is called {name!r}; write a precision ({', '.join(PRECISIONS)}) "
            f"and then one of {', '.join(FAMILIES)}, as in dgemm"
        )
    return _KERNELS[name]


def for_dtype(family: str, dtype: DTypeLike) -> Codelet:
    """The kernel of a family, such as `gemm`, for arrays of this type. A real herk is syrk."""
    letter = _LETTERS.get(np.dtype(dtype))
    if letter is None:
        types = ", ".join(map(str, PRECISIONS.values()))
        raise InputError(
            f"{family} has no version for {np.dtype(dtype)}; convert to one of {types}"
        )
    return get(letter + family)


def family_of(name: str) -> str:
    """The family of a built-in kernel, such as `gemm` for `dgemm`. Any other name is its own."""
    return _KERNELS[name].family if name in _KERNELS else name


def built_in_kernels() -> list[Codelet]:
    return list(dict.fromkeys(_KERNELS.values()))
