"""The nested dissection ordering, its elimination tree, and the exact size of the factor.

It takes a few Python steps for each column and none for each entry.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.csgraph import minimum_spanning_tree

from perfcal_runtime.errors import InputError
from perfcal_runtime.linalg.sparse.matrices import Sparse

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Ordering:
    """Columns are numbered as they are eliminated, which is a postorder of their tree."""

    order: Indices  # the caller's number for each
    parent: Indices  # the number of columns, for a root
    counts: Indices  # of the factor's entries in each, the diagonal included

    @property
    def entries(self) -> int:
        return int(self.counts.sum())

    @property
    def flops(self) -> float:
        """In real arithmetic."""
        return float(np.square(self.counts, dtype=float).sum())


def find_ordering(matrix: Sparse) -> Ordering:
    size = matrix.shape[0]
    entries = matrix.tocoo()
    off_diagonal = entries.row != entries.col
    edges = entries.row[off_diagonal], entries.col[off_diagonal]
    place = _nested_dissection(_graph(*edges, size))
    rows, columns = place[edges[0]], place[edges[1]]
    rows, columns = rows[rows > columns], columns[rows > columns]
    parent = _tree(rows, columns, size)
    rank, sizes = postorder(parent)
    by_rank = inverse(rank)
    parent = np.append(rank, size)[parent[by_rank]]
    counts = _column_counts(_graph(rank[rows], rank[columns], size), parent, sizes[by_rank])
    return Ordering(inverse(rank[place]), parent, counts)


def inverse(permutation: Indices) -> Indices:
    inverted = np.empty_like(permutation)
    inverted[permutation] = np.arange(len(permutation))
    return inverted


def postorder(parent: Indices) -> tuple[Indices, Indices]:
    """Each node's place in a postorder, and its subtree's size. Parents must follow children."""
    count, parents = len(parent), parent.tolist()
    sizes = [1] * (count + 1)
    for node, above in enumerate(parents):
        sizes[above] += sizes[node]
    places, ends = [0] * count, [count] * (count + 1)  # of the room left for a node's children
    for node in reversed(range(count)):
        above = parents[node]
        places[node] = ends[node] = ends[above] - 1
        ends[above] -= sizes[node]
    return np.array(places, np.int64), np.array(sizes[:-1], np.int64)


def _graph(rows: NDArray[Any], columns: NDArray[Any], size: int) -> Sparse:
    graph = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
    graph.sort_indices()
    return graph


def _nested_dissection(graph: Sparse) -> Indices:
    """The position of each vertex in METIS's nested dissection ordering."""
    try:
        import pymetis
    except ImportError as error:
        raise InputError(
            "the sparse solver orders its matrix with pymetis, which is missing: "
            "install perfcal's extra 'sparse', or run: pip install pymetis"
        ) from error
    if not graph.nnz:
        return np.arange(graph.shape[0])
    _, place = pymetis.nested_dissection(pymetis.CSRAdjacency(graph.indptr, graph.indices))
    return np.asarray(place, np.int64)


def _tree(rows: Indices, columns: Indices, size: int) -> Indices:
    """The elimination tree, from the entries below the diagonal.

    It records only when components join as rows are added, and a minimum spanning tree that is
    weighted by row joins them at the same moments with far fewer edges.
    """
    parent, ancestor = [size] * size, list(range(size))
    if len(rows):
        places = rows.astype(np.int32), columns.astype(np.int32)  # as csgraph needs them
        weighted = scipy.sparse.csr_array((rows.astype(float), places), (size, size))
        spanning = minimum_spanning_tree(weighted).tocoo()
        later = np.maximum(spanning.row, spanning.col)
        earlier = np.minimum(spanning.row, spanning.col)
        turns = np.argsort(later, kind="stable")
        for row, root in zip(later[turns].tolist(), earlier[turns].tolist(), strict=True):
            while (above := ancestor[root]) != root:
                ancestor[root] = row
                root = above
            parent[root] = ancestor[root] = row
    return np.array(parent, np.int64)


def _column_counts(below: Sparse, parent: Indices, sizes: Indices) -> Indices:
    """The entries in each column of the factor.

    A row of the factor is the union of the paths from the matrix's entries up to the diagonal. Put
    +1 on each entry, -1 where the paths of two neighbouring entries meet, and -1 above the
    diagonal. The sum over a column's subtree is then 1 if the row reaches it, and otherwise 0.
    """
    size = len(parent)
    lower = (below + _graph(np.arange(size), np.arange(size), size)).tocoo()
    neighbours = lower.row[1:] == lower.row[:-1]
    # In a postorder, the paths from i and from j meet at the greatest parent of i, ..., j - 1.
    meetings = _range_maxima(parent, lower.col[:-1][neighbours], lower.col[1:][neighbours])
    marks = np.bincount(lower.col, minlength=size + 1)
    marks -= np.bincount(meetings, minlength=size + 1) + np.bincount(parent, minlength=size + 1)
    sums = np.concatenate([[0], np.cumsum(marks[:size])])
    ends = np.arange(1, size + 1)
    return np.asarray(sums[ends] - sums[ends - sizes], np.int64)


def _range_maxima(values: Indices, starts: Indices, ends: Indices) -> Indices:
    """The greatest of each `values[start:end]`, from two windows as long as a power of two."""
    maxima = np.empty(len(starts), np.int64)
    powers = np.frexp(ends - starts)[1] - 1
    for power in range(powers.max(initial=-1) + 1):
        window = 1 << power
        (asked,) = np.nonzero(powers == power)
        maxima[asked] = np.maximum(values[starts[asked]], values[ends[asked] - window])
        values = np.maximum(values[:-window], values[window:])
    return maxima
