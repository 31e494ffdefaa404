"""Converting callers' matrices to a job's operands and back, and choosing their tile size."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from perfcal_runtime.core.registry import stand_in
from perfcal_runtime.errors import InputError
from perfcal_runtime.linalg.arguments import (
    as_array,
    require_runtime,
    tile_size,
)
from perfcal_runtime.linalg.grid import Grid
from perfcal_runtime.linalg.job import Operand
from perfcal_runtime.linalg.tiled import TiledMatrix, grid_of, usable_grid
from perfcal_runtime.runtime import Runtime
from perfcal_runtime.simulation.autotune import choose_tile

Matrix = ArrayLike | TiledMatrix


def as_operand(runtime: Runtime, value: Matrix, name: str) -> Operand:
    require_runtime(runtime)
    if isinstance(value, TiledMatrix):
        return usable_grid(value, runtime, name)
    return as_array(value, name)


def as_operand_or_vector(
    runtime: Runtime, value: Matrix, name: str, *, row: bool = False
) -> tuple[Operand, bool]:
    """The operand, and whether it was a vector, which becomes one column or one `row`."""
    if isinstance(value, TiledMatrix):
        return as_operand(runtime, value, name), False
    array = as_array(value, name, vector=True)
    if array.ndim == 2:
        return as_operand(runtime, array, name), False
    return as_operand(runtime, array[None, :] if row else array[:, None], name), True


def as_result(result: Operand, *given: object, vector: bool = False) -> Any:
    """The result in the caller's terms. One that was overwritten is the very object `given`."""
    if isinstance(result, Grid):
        same = [each for each in given if isinstance(each, TiledMatrix) and grid_of(each) is result]
        return same[0] if same else TiledMatrix(result)
    if vector:
        return result[:, 0] if result.shape[1] == 1 else result[0]
    return result


def tile_for(
    runtime: Runtime,
    tile: int | None,
    function: Callable[..., object],
    operands: Sequence[Operand],
    guess: int | None = None,
    /,
    **options: Hashable,
) -> int:
    """The tile size: that of the tiled operands, the one asked for, or the best in simulation.

    `function(runtime, *operands, tile=tile, **options)` is the call that needs it.
    """
    fixed = given_tile(tile, operands)
    if fixed is not None:
        return fixed
    layouts = tuple((each.shape, np.dtype(each.dtype)) for each in operands)
    longest = max(max(shape) for shape, _ in layouts)

    def program(simulated: Runtime, size: int) -> object:
        return function(simulated, *[stand_in(*each) for each in layouts], tile=size, **options)

    key = (function.__name__, layouts, *options.items())
    return choose_tile(runtime, key, max(longest, 1), program, guess)


def given_tile(tile: int | None, operands: Sequence[Operand]) -> int | None:
    """The one size that the argument and the tiled operands name, if they name any."""
    sizes = {each.blocks[0] for each in operands if isinstance(each, Grid)}
    sizes |= set() if tile is None else {tile_size(tile)}
    if len(sizes) > 1:
        found = " and ".join(map(str, sorted(sizes)))
        raise InputError(f"tiles of {found} do not fit together: use one size for all operands")
    return sizes.pop() if sizes else None
