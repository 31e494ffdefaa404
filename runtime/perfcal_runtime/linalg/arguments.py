"""Checks of the arguments and size limits, before any task is made. No array entry is read."""

from __future__ import annotations

import cmath
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.errors import InputError
from perfcal_runtime.kernels import PRECISIONS
from perfcal_runtime.runtime import Runtime, session_of

#: Kernel calls in one graph.
MAX_TASKS = 2_000_000
#: BLAS counts rows in 32 bits.
MAX_TILE = 2**31 - 1


def require_few_tasks(count: int, tile: int) -> None:
    if count > MAX_TASKS:
        raise InputError(
            f"tile {tile} makes about {count:,} tasks, and the limit is {MAX_TASKS:,}: "
            "use a larger tile"
        )


def require_runtime(runtime: object) -> None:
    if not isinstance(runtime, Runtime):
        raise InputError(f"the first argument must be a Runtime, not {type(runtime).__name__}")
    session_of(runtime).scheduler.require_running()


def as_array(value: object, name: str, *, vector: bool = False) -> NDArray[Any]:
    """A matrix of numbers, with no copy of an array. With `vector`, one axis will do."""
    if isinstance(value, np.ma.MaskedArray):
        raise InputError(f"{name} is a masked array: fill it first, with {name}.filled(0) or such")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not a matrix: its rows differ in length") from error
    if array.dtype.kind not in "biufc":
        found = f"an array of {array.dtype}" if array.ndim else type(value).__name__
        raise InputError(f"{name} must be a dense array of numbers, not {found}")
    if array.ndim != 2 and not (vector and array.ndim == 1):
        kind = "a matrix or a vector" if vector else "a matrix"
        raise InputError(f"{name} must be {kind}, and has shape {array.shape}")
    return array


def working_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """The precision that holds them all. Integers count as double."""
    common = np.result_type(*dtypes)
    dtype = np.dtype(np.float64) if common.kind in "biu" else np.promote_types(common, np.float32)
    if dtype not in PRECISIONS.values():
        names = ", ".join(map(str, PRECISIONS.values()))
        raise InputError(f"BLAS has no routines for {common}: convert to one of {names}")
    return dtype


def flag(name: str, value: object, letters: str) -> str:
    """One of BLAS's letters, given in either case."""
    if not isinstance(value, str) or value.upper() not in tuple(letters):
        raise InputError(f"{name} must be one of {', '.join(letters)}, not {value!r}")
    return value.upper()


def scalar(name: str, value: object) -> complex:
    """A Python number, which is a float unless it has an imaginary part."""
    if not isinstance(value, numbers.Complex) or not cmath.isfinite(number := complex(value)):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    return number if number.imag else number.real


def tile_size(tile: object) -> int:
    if isinstance(tile, bool) or not isinstance(tile, numbers.Integral) or int(tile) < 1:
        raise InputError(f"tile must be a whole number from 1 up, not {tile!r}")
    if int(tile) > MAX_TILE:
        raise InputError(f"tile is too large: the limit is {MAX_TILE:,}")
    return int(tile)


def require_square(shape: tuple[int, ...], name: str) -> None:
    if shape[0] != shape[1]:
        raise InputError(f"{name} must be square, and is {dimensions(shape)}")


def require_length(shape: tuple[int, ...], name: str, side: str, length: int, why: str) -> int:
    """Of an operand's rows for side L, or its columns for R. Gives its length the other way."""
    along, across = shape if side == "L" else shape[::-1]
    if along != length:
        axis = "rows" if side == "L" else "columns"
        raise InputError(f"{why}, so {name} needs {length} {axis}, and it is {dimensions(shape)}")
    return across


def dimensions(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))
