"""The space of shapes: a shape's size, measured ranges, and the line that curves follow."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from perfcal.samples.series import SETTINGS, Box, Floats, Series, Shapes
from perfcal_runtime.models.schema import Entry


def size_dims(dims: Sequence[str]) -> list[str]:
    return [dim for dim in dims if dim not in SETTINGS] or list(dims)


def sizes_of(entry: Entry) -> list[str]:
    """The entry's dimensions that say how large a call is. It may have choices alone."""
    return size_dims([dim for dim in entry.dims if dim not in entry.choices])


def varying_dims(dims: Sequence[str], box: Box) -> list[str]:
    """The sizes that were measured at more than one value."""
    return [dim for dim in size_dims(dims) if box[dim][0] < box[dim][1]]


def columns(dims: Sequence[str], shapes: Shapes, wanted: Sequence[str]) -> Floats:
    """These dimensions of the shapes, ready for a log scale."""
    return np.maximum(shapes[:, [list(dims).index(dim) for dim in wanted]], 1).astype(float)


def size(dims: Sequence[str], shapes: Shapes, wanted: Sequence[str] | None = None) -> Floats:
    """The geometric mean of the dimensions, which for a square call is its order."""
    logs = np.log(columns(dims, shapes, wanted or size_dims(dims)))
    return np.asarray(np.exp(logs.mean(axis=1)), float)


def size_label(dims: Sequence[str]) -> str:
    sized = size_dims(dims)
    return sized[0] if len(sized) == 1 else f"geometric mean of {', '.join(sized)}"


def shape_text(dims: Sequence[str], shape: Sequence[int]) -> str:
    if len(set(shape)) == 1:
        return "=".join([*dims, str(shape[0])])
    return " ".join(f"{dim}={value}" for dim, value in zip(dims, shape, strict=True))


def range_text(box: Box) -> str:
    return ", ".join(
        f"{dim} {low}" if low == high else f"{dim} {low}\N{EN DASH}{high}"
        for dim, (low, high) in box.items()
    )


def common_range(group: Sequence[Series]) -> Box | None:
    """What all of them measured, or None if they do not meet."""
    box = {
        dim: (
            max(each.entry.range[dim][0] for each in group),
            min(each.entry.range[dim][1] for each in group),
        )
        for dim in group[0].entry.dims
    }
    return box if all(low <= high for low, high in box.values()) else None


def whole_range(group: Sequence[Series]) -> Box:
    """What any of them measured."""
    return {
        dim: (
            min(each.entry.range[dim][0] for each in group),
            max(each.entry.range[dim][1] for each in group),
        )
        for dim in group[0].entry.dims
    }


def inside(dims: Sequence[str], shapes: Shapes, box: Box) -> NDArray[np.bool_]:
    low, high = np.array([box[dim] for dim in dims]).reshape(-1, 2).T
    return np.asarray(((shapes >= low) & (shapes <= high)).all(axis=1))


def with_settings(dims: Sequence[str], box: Box, sizes: dict[str, Floats]) -> Shapes:
    """Shapes with these sizes, no triangular part, the least batch and a middling inner block."""
    values = {dim: np.rint(column) for dim, column in sizes.items()}
    smallest = np.min(list(values.values()), axis=0)
    for dim in dims:
        if dim not in values:
            low, high = box[dim]
            values[dim] = np.clip(smallest, low, round((low * high) ** 0.5) if dim == "ib" else low)
    return np.column_stack([values[dim] for dim in dims]).astype(np.int64)


def diagonal(dims: Sequence[str], box: Box, points: int = 96) -> Shapes:
    """Growing square shapes. A dimension stays at the edge of its range where it must."""
    sized = size_dims(dims)
    least = max(1, min(box[dim][0] for dim in sized))
    orders = np.geomspace(least, max(least, *(box[dim][1] for dim in sized)), points)
    shapes = with_settings(dims, box, {dim: np.clip(orders, *box[dim]) for dim in sized})
    return np.unique(shapes, axis=0)


def near_diagonal(dims: Sequence[str], box: Box, shapes: Shapes) -> NDArray[np.bool_]:
    """Which shapes are within a factor of two of the diagonal in every dimension."""
    sized = size_dims(dims)
    line = np.log2(columns(dims, diagonal(dims, box, 48), sized))
    apart = np.abs(np.log2(columns(dims, shapes, sized))[:, None] - line)
    return np.asarray(apart.max(axis=2).min(axis=1) <= 1)
