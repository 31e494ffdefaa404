"""The factor as column blocks, and the updates that pass between them.

A panel is a dense column-major array: its diagonal block, then only those rows below that are not
all zeros. Each run of these rows that faces the columns of one later panel makes an update.

           source                        target
         +--------+
         |diagonal|
         +--------+
    lo   |########|  ------------>  +-------------+   target[rows, columns] -=
    hi   |        |                 |  #  ##      |       source[lo:] @ source[lo:hi]^H
         |        |                 +-------------+
         +--------+                 |  #  ##      |
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.devices.base import Array
from perfcal_runtime.linalg.sparse.ordering import Indices
from perfcal_runtime.linalg.sparse.symbolic import Supernodes


class Panel(NamedTuple):
    first: int  # column
    width: int
    rows: Indices  # its own columns, then the rows below
    offset: int  # in the flat array that it shares with the other panels of its group

    def view(self, store: Array) -> Array:
        height = len(self.rows)
        return store[self.offset : self.offset + height * self.width].reshape(-1, height).T


class Update(NamedTuple):
    source: Panel
    target: Panel
    lo: int
    hi: int
    scattered: bool  # false where its rows are consecutive in the target, so gemm writes there


class Updates(NamedTuple):
    """All the updates as arrays, in order of source and then of target."""

    source: Indices
    target: Indices
    lo: Indices
    hi: Indices
    scattered: NDArray[np.bool_]


def panel_counts(supernodes: Supernodes, tile: int) -> Indices:
    """Into how many panels each supernode is cut."""
    return -(-np.diff(supernodes.starts) // tile)


class PanelLayout:
    """The supernodes, each cut into equal panels that are no wider than a tile."""

    def __init__(self, supernodes: Supernodes, rows: list[Indices], tile: int) -> None:
        self.rows: list[Indices] = []
        parents: list[int] = []
        counts = panel_counts(supernodes, tile)
        first_panels = np.concatenate([[0], np.cumsum(counts)])[supernodes.parent].tolist()
        widths = np.diff(supernodes.starts).tolist()
        for whole, width, count, above in zip(
            rows, widths, counts.tolist(), first_panels, strict=True
        ):
            self.rows += [whole[width * part // count :] for part in range(count)]
            parents += [*range(len(parents) + 1, len(parents) + count), above]
        self.parent = np.array(parents, np.int64)
        self._size = len(supernodes.order)
        self.firsts = np.array([each[0] for each in self.rows], np.int64)
        self.widths = np.diff(self.firsts, append=self._size)
        self.lengths = np.array([len(each) for each in self.rows], np.int64)
        self.heights = self.lengths - self.widths
        self.offsets = np.concatenate([[0], np.cumsum(self.lengths * self.widths)])
        self._panel_of = np.repeat(np.arange(len(self.rows)), self.widths)
        self.all_rows = np.concatenate([np.empty(0, np.int64), *self.rows])
        self.row_starts = np.concatenate([[0], np.cumsum(self.lengths)])
        self._owners = np.repeat(np.arange(len(self.rows)), self.lengths)
        self._keys = self._owners * self._size + self.all_rows

    def panels(self, bounds: list[int]) -> list[Panel]:
        """Given the first panel of each group, and at the end their number."""
        firsts, widths, offsets = self.firsts.tolist(), self.widths.tolist(), self.offsets.tolist()
        return [
            Panel(firsts[each], widths[each], self.rows[each], offsets[each] - offsets[start])
            for start, end in itertools.pairwise(bounds)
            for each in range(start, end)
        ]

    def addresses(self, rows: Indices, columns: Indices) -> Indices:
        """Where these entries lie, if all the panels are laid end to end."""
        panel = self._panel_of[columns]
        within = (columns - self.firsts[panel]) * self.lengths[panel] + self._position(panel, rows)
        return np.asarray(self.offsets[panel] + within, np.int64)

    def updates(self) -> Updates:
        faced = self._panel_of[self.all_rows]
        changes = (np.diff(faced, prepend=-1) != 0) | (np.diff(self._owners, prepend=-1) != 0)
        (starts,) = np.nonzero(changes)
        ends = np.append(starts, len(faced))[1:]
        below = faced[starts] != self._owners[starts]
        starts, ends = starts[below], ends[below]
        source, target = self._owners[starts], faced[starts]
        lasts = self.row_starts[source + 1] - 1
        top = self.all_rows[starts] - self.firsts[target]
        scattered = self._position(target, self.all_rows[lasts]) - top != lasts - starts
        origin = self.row_starts[source]
        return Updates(source, target, starts - origin, ends - origin, scattered)

    def _position(self, panel: Indices, row: Indices) -> Indices:
        found = np.searchsorted(self._keys, panel * self._size + row)
        return np.asarray(found - self.row_starts[panel], np.int64)
