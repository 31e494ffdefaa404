"""Symbolic factorisation: supernodes, their amalgamation, and the rows of each.

Columns with the same rows make a supernode for nothing. Most of those are too narrow to be worth
their calls, so they are amalgamated, at the price of stored zeros, wherever the model predicts a
gain: a child with its parent, or else with its neighbouring sibling.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from perfcal_runtime.linalg.sparse.matrices import Sparse
from perfcal_runtime.linalg.sparse.ordering import Indices, Ordering, inverse, postorder

#: Whatever the gain in time, a supernode stores at most so many zeros, plus a share of its entries.
FREE_ZEROS, ZEROS_PER_ENTRY = 4096, 0.5
#: The same for the native executor. Its small calls find their operands in the cache, so they cost
#: less than a model of cold calls says, and more zeros would cost memory and gain nothing.
NATIVE_FREE_ZEROS = 256

#: The seconds of a supernode with so many columns, and so many rows below them.
SupernodeCost = Callable[[int, int], float]


@dataclass(frozen=True)
class Supernodes:
    """In a postorder of their tree. Each one's columns are consecutive."""

    order: Indices  # the caller's number for each column
    starts: Indices  # each one's first column, and at the end the number of columns
    parent: Indices  # the number of supernodes, for a root


class _Forest:
    """Supernodes that are being merged. The later of two stands for both."""

    def __init__(
        self, widths: Indices, heights: Indices, cost: SupernodeCost, free_zeros: int
    ) -> None:
        self.widths: list[int] = widths.tolist()
        self.heights: list[int] = heights.tolist()
        self.entries: list[int] = (widths * (widths + 1) // 2 + widths * heights).tolist()
        self.merged_into = list(range(len(widths)))
        self._cost = functools.cache(cost)
        self._free_zeros = free_zeros

    def merge(self, earlier: int, later: int, height: int) -> bool:
        """Make one supernode of that height out of two, if it pays."""
        widths, heights, cost = self.widths, self.heights, self._cost
        width, entries = (
            widths[earlier] + widths[later],
            self.entries[earlier] + self.entries[later],
        )
        zeros = width * (width + 1) // 2 + width * height - entries
        if zeros > self._free_zeros + ZEROS_PER_ENTRY * entries:
            return False
        apart = cost(widths[earlier], heights[earlier]) + cost(widths[later], heights[later])
        if cost(width, height) > apart:
            return False
        widths[later], heights[later], self.entries[later] = width, height, entries
        self.merged_into[earlier] = later
        return True

    def merge_siblings(self, siblings: list[int], most_rows: int) -> None:
        """Merge neighbouring siblings, assuming that they share as few rows as they can."""
        for earlier, later in itertools.pairwise(siblings):
            self.merge(earlier, later, min(self.heights[earlier] + self.heights[later], most_rows))

    def survivors(self) -> Indices:
        """What stands for each of the first supernodes in the end."""
        into = np.array(self.merged_into, np.int64)
        while not np.array_equal(further := into[into], into):
            into = further
        return into


def amalgamate(
    elimination: Ordering, cost: SupernodeCost, free_zeros: int = FREE_ZEROS
) -> Supernodes:
    counts, size = elimination.counts, len(elimination.counts)
    continues = np.zeros(size, bool)
    continues[:-1] = (elimination.parent[:-1] == np.arange(1, size)) & (np.diff(counts) == -1)
    (lasts,) = np.nonzero(~continues)
    node_of = np.searchsorted(lasts, np.arange(size + 1))
    parent = node_of[elimination.parent[lasts]]

    forest = _Forest(np.diff(lasts, prepend=-1), counts[lasts] - 1, cost, free_zeros)
    waiting: dict[int, list[int]] = {}
    for node, above in enumerate(parent.tolist()):
        if children := waiting.pop(node, None):
            height, most_rows = forest.heights[node], forest.heights[node] + forest.widths[node]
            children.sort(key=forest.heights.__getitem__, reverse=True)  # the fewest zeros first
            left = [child for child in children if not forest.merge(child, node, height)]
            if len(left) > 1:
                forest.merge_siblings(sorted(left), most_rows)
        waiting.setdefault(above, []).append(node)
    forest.merge_siblings(waiting.get(len(parent), []), 0)

    kept, merged = np.unique(forest.survivors(), return_inverse=True)
    parent = np.append(merged, len(kept))[parent[kept]]
    rank, _ = postorder(parent)
    supernode_of = rank[merged[node_of[:size]]]
    return Supernodes(
        order=elimination.order[np.argsort(supernode_of, kind="stable")],
        starts=np.concatenate([[0], np.cumsum(np.bincount(supernode_of))]).astype(np.int64),
        parent=np.append(rank, len(kept))[parent[inverse(rank)]],
    )


def find_rows(supernodes: Supernodes, lower: Sparse) -> list[Indices]:
    """Each one's own columns and then the rows below, given the reordered triangle in CSC."""
    found = []
    inherited: dict[int, list[Indices]] = {}
    spans = itertools.pairwise(supernodes.starts.tolist())
    for node, ((first, end), above) in enumerate(
        zip(spans, supernodes.parent.tolist(), strict=True)
    ):
        own = lower.indices[lower.indptr[first] : lower.indptr[end]]
        rows = np.concatenate([np.arange(first, end), own, *inherited.pop(node, ())])
        rows.sort()
        rows = rows[np.concatenate([[True], rows[1:] != rows[:-1]])]
        inherited.setdefault(above, []).append(rows[end - first :])
        found.append(rows)
    return found
