"""The test of full rank for least squares, as tasks on the tiles of R.

Let S be R with each column divided by its norm. Column j depends on those before it, to within
rounding, where column j of inv(S) is huge. The diagonal alone does not show that: a small
difference of large columns leaves a diagonal entry far above its own rounding error.

Solving `S^T w = p` for a few random vectors p estimates the norms of all those columns at once,
since row j of w is the product of column j of inv(S) with p.
"""

from __future__ import annotations

import numpy as np

from perfcal_runtime.codelets import RW, R, codelet
from perfcal_runtime.linalg.elementwise import Tile
from perfcal_runtime.linalg.grid import UPPER, Grid
from perfcal_runtime.linalg.job import Job

_PROBES = 8
#: The rows of the state, which has a column for each of R. The first is the greatest magnitude so
#: far. Relative to that come the sum of squares, and the products with w, which w then replaces.
_PEAK, _SQUARES, _W = 0, 1, slice(2, None)


def require_full_rank(job: Job, r: Grid, length: int, line: str, eps: float) -> None:
    """Add tasks that fail at the first dependent `line` of a, each of which has this length."""
    # All these tasks write it, so they run in order and only the first fault is reported.
    state = job.temporary((2 + _PROBES, r.shape[1]), r.dtype)
    rank = {"rounding": eps * length**0.5, "line": line}
    (i, j), k = r.positions(UPPER), np.arange(r.counts[1])
    i, j, (height, width) = i[i < j], j[i < j], r.blocks
    with job.graph.interleaved():
        job.graph.add(ESTIMATE, r[i, j], state, each={"row": i * height, "offset": j * width}, at=j)
        job.graph.add(CHECK_RANK, r[k, k], state, args=rank, each={"offset": k * width}, at=k)


def _absorb(tile: Tile, own: Tile) -> Tile:
    """Count the tile into its columns' state. Gives the tile, divided by the columns' peaks."""
    least = np.finfo(tile.dtype).tiny
    peaks = np.maximum(own[_PEAK].real, np.abs(tile).max(axis=0))
    inverse = 1 / np.maximum(peaks, least)
    shrink, scaled = own[_PEAK].real * inverse, tile * inverse
    own[_PEAK] = peaks
    own[_SQUARES] = own[_SQUARES] * shrink**2 + np.square(np.abs(scaled)).sum(axis=0)
    own[_W] *= shrink
    return np.asarray(scaled)


def _estimate(tile: Tile, state: Tile, *, row: int, offset: int) -> None:
    own = state[:, offset : offset + tile.shape[1]]
    with np.errstate(all="ignore"):  # the check of the diagonal tile names the column
        scaled = _absorb(tile, own)
        own[_W] += state[_W, row : row + len(tile)] @ scaled


def _check_rank(tile: Tile, state: Tile, *, rounding: float, line: str, offset: int) -> None:
    from scipy.linalg import solve_triangular

    own = state[:, offset : offset + len(tile)]
    probes = np.random.default_rng(offset).standard_normal((_PROBES, len(tile)))
    with np.errstate(all="ignore"):
        scaled = _absorb(tile, own)
        negligible = np.abs(scaled.diagonal()) <= 10 * rounding
        np.fill_diagonal(scaled, np.where(negligible, 1, scaled.diagonal()))
        sides = (probes * np.sqrt(own[_SQUARES].real) - own[_W]).astype(tile.dtype)
        own[_W] = solve_triangular(scaled, sides.T, trans="T", check_finite=False).T
        inverse_norms = np.sqrt(np.square(np.abs(own[_W])).mean(axis=0))
    peaks, limits = own[_PEAK].real, np.finfo(tile.dtype)
    out_of_range = (peaks != 0) & ~((peaks >= limits.tiny) & (peaks <= limits.max))
    (faults,) = np.nonzero(out_of_range | negligible | ~(inverse_norms * rounding < 1))
    if not len(faults):
        return
    place = f"{line} {offset + faults[0]}"
    if out_of_range[faults[0]]:
        size = "small" if peaks[faults[0]] < 1 else "large"
        raise np.linalg.LinAlgError(f"{place} of a is too {size} for {tile.dtype}: scale it")
    raise np.linalg.LinAlgError(
        f"a does not have full rank: {place} is zero or, to within rounding, a combination of "
        "those before it"
    )


# Not decorators: the functions keep their names, so they can be pickled for other processes.
ESTIMATE = codelet(modes=(R, RW), name="estimate_condition", dims=("m", "n"))(_estimate)
CHECK_RANK = codelet(modes=(RW, RW), name="check_rank", dims=("n",))(_check_rank)
