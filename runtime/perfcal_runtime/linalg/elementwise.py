"""Codelets that pass once over a tile: copying, checking, clearing and filling.

They are tasks like any other, so that they run in parallel and count in a simulation. Most
have a twin in elementwise.c for the native executor. Whatever that finds suspect, and any
conversion between types, is left to the Python function.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from perfcal_runtime.codelets import RW, R, W, codelet, native_codelet
from perfcal_runtime.devices.routines import leading_dimension
from perfcal_runtime.errors import InputError
from perfcal_runtime.linalg.grid import Triangle
from perfcal_runtime.native.lowering import INFO, NeedsPythonError, Placeholder, call_c

C_SOURCE = Path(__file__).with_suffix(".c")

Tile = NDArray[Any]
#: Gives the entries of a matrix in a slice of its rows and a slice of its columns.
Entries = Callable[[slice, slice], ArrayLike]


def _require_finite(tile: Tile, name: str, row: int, column: int, part: Triangle | None) -> None:
    """The tile starts at this row and column of the argument `name`, of which `part` is read."""
    finite = np.isfinite(tile)
    if finite.all():
        return
    bad = ~finite if part is None or row != column else ~finite & part.mask(*tile.shape)
    if bad.any():
        i, j = np.unravel_index(bad.argmax(), bad.shape)
        found = "NaN" if np.isnan(tile[i, j]) else "infinite"
        raise InputError(
            f"{name} is {found} at row {row + i}, column {column + j}: "
            "replace every entry that is not a finite number"
        )


def _check(
    tile: Tile,
    *,
    name: str,
    transposed: bool = False,
    part: Triangle | None = None,
    row: int = 0,
    column: int = 0,
) -> None:
    _require_finite(tile.T if transposed else tile, name, row, column, part)


def _copy(
    source: Tile,
    target: Tile,
    *,
    transposed: tuple[bool, bool] = (False, False),
    conjugate: bool = False,
    name: str | None = None,
    part: Triangle | None = None,
    row: int = 0,
    column: int = 0,
) -> None:
    """Convert the leading part of the source, and pad it with zeros where the target is larger.

    Given the source's name, its entries are checked too.
    """
    source = source.T if transposed[0] else source
    target = target.T if transposed[1] else target
    rows, columns = map(min, source.shape, target.shape)
    if (rows, columns) != target.shape:
        target[...] = 0
    with np.errstate(over="ignore"):  # the check says where
        target[:rows, :columns] = source[:rows, :columns]
    if name is not None:
        _require_finite(target, name, row, column, part)
    if conjugate:
        np.conjugate(target, out=target)


def _zero(tile: Tile) -> None:
    tile[...] = 0


def _scale(tile: Tile, *, factor: complex) -> None:
    tile *= factor


def _keep_triangle(tile: Tile, *, uplo: str) -> None:
    # Through the transpose, both the mask and a column-major tile are walked in memory order.
    np.copyto(tile.T, 0, where=Triangle(uplo == "L", unit=True).mask(*tile.T.shape))


def _check_diagonal(tile: Tile, solution: Tile, *, offset: int) -> None:
    """Refuse a zero or tiny diagonal. The solution is an operand so that a failure reaches it."""
    # BLAS multiplies by the diagonal's reciprocals, which must not overflow.
    with np.errstate(under="ignore"):  # the bound is a subnormal number
        (faults,) = np.nonzero(np.abs(tile.diagonal()) <= 1 / np.finfo(tile.dtype).max)
    if not len(faults):
        return
    index = offset + faults[0]
    if tile.diagonal()[faults[0]] == 0:
        raise np.linalg.LinAlgError(f"a is singular: its diagonal is zero at index {index}")
    raise np.linalg.LinAlgError(
        f"the diagonal of a is too small for {tile.dtype} at index {index}: scale a"
    )


def _check_solution(tile: Tile) -> None:
    if not np.isfinite(tile).all():
        raise np.linalg.LinAlgError(
            f"the solution overflows {tile.dtype}: a is nearly singular, or it and b need scaling"
        )


def _fill(tile: Tile, *, entries: Entries, row: int, column: int) -> None:
    rows, columns = slice(row, row + tile.shape[0]), slice(column, column + tile.shape[1])
    values = np.asarray(entries(rows, columns))
    try:
        np.copyto(tile, values)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the function gave {values.dtype} of shape {values.shape} for a tile of "
            f"{tile.dtype} of shape {tile.shape}: return that shape and kind of number"
        ) from error
    _require_finite(tile, "the function's matrix", row, column, None)


def _steps(tile: Placeholder) -> tuple[int, int]:
    """The entries from one row to the next, and from one column to the next."""
    down, across = tile.strides
    if down % tile.dtype.itemsize or across % tile.dtype.itemsize:
        raise NeedsPythonError
    return down // tile.dtype.itemsize, across // tile.dtype.itemsize


def _column_major(tile: Placeholder) -> tuple[int, int, Placeholder, int]:
    """The arguments that describe a tile that is written."""
    rows, columns = tile.shape
    return rows, columns, tile, leading_dimension(tile.shape, tile.strides, tile.dtype.itemsize)


def _check_in_c(tile: Placeholder, **_: object) -> None:
    call_c(C_SOURCE, "check_finite", tile.dtype, *tile.shape, tile, *_steps(tile), INFO)


def _copy_in_c(
    source: Placeholder,
    target: Placeholder,
    *,
    transposed: tuple[bool, bool] = (False, False),
    conjugate: bool = False,
    name: object = None,
    **_: object,
) -> None:
    if source.dtype != target.dtype:
        raise NeedsPythonError
    source = source if transposed[0] == transposed[1] else source.T
    read = *map(min, source.shape, target.shape), source, *_steps(source)
    options = conjugate, name is not None
    call_c(C_SOURCE, "copy_tile", target.dtype, *read, *_column_major(target), *options, INFO)


def _zero_in_c(tile: Placeholder) -> None:
    call_c(C_SOURCE, "zero_tile", tile.dtype, *_column_major(tile))


def _scale_in_c(tile: Placeholder, *, factor: complex) -> None:
    with np.errstate(over="raise"):
        call_c(C_SOURCE, "scale_tile", tile.dtype, *_column_major(tile), tile.dtype.type(factor))


def _keep_triangle_in_c(tile: Placeholder, *, uplo: str) -> None:
    call_c(C_SOURCE, "keep_triangle", tile.dtype, uplo.encode(), *_column_major(tile))


def _check_diagonal_in_c(tile: Placeholder, solution: Placeholder, **_: object) -> None:
    call_c(C_SOURCE, "check_diagonal", tile.dtype, len(tile), tile, sum(_steps(tile)), INFO)


# Not decorators: the functions keep their names, so they can be pickled for other processes.
CHECK = native_codelet("check_finite", (R,), _check, _check_in_c)
COPY = native_codelet("copy_tile", (R, W), _copy, _copy_in_c)
ZERO = native_codelet("zero_tile", (W,), _zero, _zero_in_c)
SCALE = native_codelet("scale_tile", (RW,), _scale, _scale_in_c)
KEEP_TRIANGLE = native_codelet("keep_triangle", (RW,), _keep_triangle, _keep_triangle_in_c)
CHECK_DIAGONAL = native_codelet(
    "check_diagonal", (R, RW), _check_diagonal, _check_diagonal_in_c, dims="n"
)
CHECK_SOLUTION = native_codelet("check_solution", (R,), _check_solution, _check_in_c)
FILL = codelet(modes=(W,), name="fill_tile")(_fill)
