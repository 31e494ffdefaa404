"""Finding the amount of work at which a library changes algorithm.

OpenBLAS, for one, multiplies without packing while m*n*k is at most a million, and the time jumps
there by tens of percent. No smooth formula follows that, so terms may apply on one side only.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from perfcal.fit.linear import System
from perfcal.fit.points import Indices, Points
from perfcal_runtime.models.formula import Floats, Monomial
from perfcal_runtime.models.schema import Factor
from perfcal_runtime.records import MAX_SIZE

_LEAST_SHAPES = 12  # on each side
_LEAST_GAIN = 20.0  # in n log(squared error); the best of many splits of mere noise gains less


class Switch(NamedTuple):
    """The factors that are 1 on either side of a threshold, and 0 on the other."""

    upto: Factor
    above: Factor


def find_switch(points: Points, leading: Monomial, chosen: System, plain: Floats) -> Switch | None:
    """The split by the size of the leading term at which the formula gains most by differing.

    chosen: the linearised problem for the terms chosen so far.
    plain: the columns, in the same problem, of the terms that may differ between the sides.
    """
    dims = tuple(f.dims[0] for f in leading if f.op == "size" for _ in range(f.power))
    if len(points) < 3 * _LEAST_SHAPES or not dims or any(len(f.dims) > 1 for f in leading):
        return None
    volume = np.prod([points.shapes[dim] for dim in dims], axis=0)
    order = np.argsort(volume)
    volume = volume[order]
    gains = _gains(chosen, plain, order)
    allowed = np.zeros(len(volume), dtype=bool)
    allowed[_LEAST_SHAPES - 1 : -_LEAST_SHAPES] = True
    allowed[:-1] &= (volume[1:] >= volume[:-1] + 1) & (volume[1:] <= MAX_SIZE) & (volume[:-1] > 0)
    gains[~allowed] = 0
    last = int(gains.argmax())
    if gains[last] < _LEAST_GAIN:
        return None
    block = _roundest(volume[last], volume[last + 1])
    return Switch(
        Factor(dims=dims, op="upto", block=block), Factor(dims=dims, op="above", block=block)
    )


def _gains(chosen: System, plain: Floats, order: Indices) -> Floats:
    """For each i, what freeing the plain terms on the first i + 1 rows gains, by running sums."""
    basis = np.linalg.qr(chosen.matrix)[0][order]
    residual = chosen.target[order] - basis @ (chosen.target[order] @ basis)
    columns = plain[order] / np.linalg.norm(plain, axis=0)
    overlap = np.cumsum(basis[:, :, None] * columns[:, None, :], axis=0)
    gram = np.cumsum(columns[:, :, None] * columns[:, None, :], axis=0)
    gram += 1e-9 * np.eye(columns.shape[1]) - overlap.transpose(0, 2, 1) @ overlap
    pull = np.cumsum(columns * residual[:, None], axis=0)
    explained = (pull * np.linalg.solve(gram, pull[:, :, None])[:, :, 0]).sum(axis=1)
    share = np.clip(explained / (residual @ residual + 1e-8 * len(order)), 0, 1 - 1e-9)
    return np.asarray(-len(order) * np.log1p(-share))


def _roundest(low: float, high: float) -> int:
    """A threshold in [low, high). Libraries favour powers of ten and of two."""
    for base in (10, 2):
        if (power := base ** max(0, math.ceil(math.log(low, base) - 1e-12))) < high:
            return int(power)
    return max(math.ceil(low), int(math.sqrt(low * high)))
