"""Codelets that pass once over a tile: copying, checking, clearing and filling.

They are tasks like any other, so that they run in parallel and count in a simulation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from perfcal_runtime.codelets import RW, R, W, codelet
from perfcal_runtime.errors import InputError
from perfcal_runtime.linalg.grid import Triangle

Tile = NDArray[Any]
#: Gives the entries of a matrix in a slice of its rows and a slice of its columns.
Entries = Callable[[slice, slice], ArrayLike]


class Origin(NamedTuple):
    """Where a tile lies in an argument, and which part of it must be finite."""

    name: str
    row: int
    column: int
    part: Triangle | None = None


def _require_finite(tile: Tile, origin: Origin) -> None:
    finite = np.isfinite(tile)
    if finite.all():
        return
    bad = ~finite if origin.part is None else ~finite & origin.part.mask(*tile.shape)
    if bad.any():
        i, j = np.unravel_index(bad.argmax(), bad.shape)
        found = "NaN" if np.isnan(tile[i, j]) else "infinite"
        raise InputError(
            f"{origin.name} is {found} at row {origin.row + i}, column {origin.column + j}: "
            "replace every entry that is not a finite number"
        )


def _check(tile: Tile, *, transposed: bool, origin: Origin) -> None:
    _require_finite(tile.T if transposed else tile, origin)


def _copy(
    source: Tile,
    target: Tile,
    *,
    transposed: tuple[bool, bool],
    conjugate: bool = False,
    origin: Origin | None = None,
) -> None:
    """Convert the leading part of the source, and pad it with zeros where the target is larger."""
    source = source.T if transposed[0] else source
    target = target.T if transposed[1] else target
    rows, columns = map(min, source.shape, target.shape)
    if (rows, columns) != target.shape:
        target[...] = 0
    with np.errstate(over="ignore"):  # the check says where
        target[:rows, :columns] = source[:rows, :columns]
    if origin is not None:
        _require_finite(target, origin)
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
    _require_finite(tile, Origin("the function's matrix", row, column))


# Not decorators: the functions keep their names, so they can be pickled for other processes.
CHECK = codelet(modes=(R,), name="check_finite")(_check)
COPY = codelet(modes=(R, W), name="copy_tile")(_copy)
ZERO = codelet(modes=(W,), name="zero_tile")(_zero)
SCALE = codelet(modes=(RW,), name="scale_tile")(_scale)
KEEP_TRIANGLE = codelet(modes=(RW,), name="keep_triangle")(_keep_triangle)
CHECK_DIAGONAL = codelet(modes=(R, RW), name="check_diagonal", dims=("n",))(_check_diagonal)
CHECK_SOLUTION = codelet(modes=(R,), name="check_solution")(_check_solution)
FILL = codelet(modes=(W,), name="fill_tile")(_fill)
