"""The calls that built-in kernels make, in one form for every kind of device.

A routine takes its arguments in Fortran's order. Each letter of a signature is one of them:

    t s u d   the transpose, side, triangle, and diagonal or job flags, as one-letter bytes
    i         an integer
    x r       a scalar of the matrix's type, or of its real type
    p         the address of an operand in the device's memory
    !         in place of `info`, a `Failure`

Routines check nothing. Their callers have validated every size, and pass no empty problem.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from perfcal_runtime.devices.signatures import ARGUMENTS, argument_kinds, routine_name

DType = np.dtype[Any]
#: It returns a number if Fortran's is a function, as dot is, and otherwise None.
Routine = Callable[..., Any]
#: Makes the exception for a positive `info`. A device raises it once the call has ended.
Failure = Callable[[int], Exception]

PRECISIONS: dict[str, DType] = {
    "s": np.dtype(np.float32),
    "d": np.dtype(np.float64),
    "c": np.dtype(np.complex64),
    "z": np.dtype(np.complex128),
}

SIGNATURES = {family: argument_kinds(family) for family in ARGUMENTS}

_FAMILIES = {routine_name(p, family): (p, family) for family in ARGUMENTS for p in PRECISIONS}
_LARGEST_LD = 2**31 - 1


class LayoutError(Exception):
    """An operand cannot be described by an address and a leading dimension."""


class Routines(dict[str, Routine]):
    """Routines by name, such as `dgemm`, each bound on first use."""

    def __init__(self, bind: Callable[[str], Routine]) -> None:
        self._bind = bind

    def __missing__(self, name: str) -> Routine:
        self[name] = routine = self._bind(name)
        return routine


def leading_dimension(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    """BLAS's `ld`, or LayoutError. The stride of an axis of length 0 or 1 means nothing."""
    if len(shape) == 2 and strides[0] == itemsize:  # the usual tile, on every task's path
        ld = strides[1] // itemsize
        if 0 < shape[0] <= ld <= _LARGEST_LD and ld * itemsize == strides[1]:
            return ld
    rows = shape[0]
    columns = shape[1] if len(shape) > 1 else 1
    if rows > 1 and columns and strides[0] != itemsize:
        raise LayoutError
    if columns < 2 or not rows:
        return rows or 1
    ld, rest = divmod(strides[1], itemsize)
    if rest or not rows <= ld <= _LARGEST_LD:
        raise LayoutError
    return ld


def split_name(routine: str) -> tuple[str, str]:
    """The precision letter and the family of a routine's name: `d` and `gemm` for `dgemm`."""
    return _FAMILIES.get(routine) or (routine[:1], routine[1:])
