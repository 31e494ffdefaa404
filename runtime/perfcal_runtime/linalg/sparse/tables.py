"""The factor's panels and updates, in the order of the tasks that use them.

The C kernels read these arrays as they are. A Python codelet may run on another node, so it is
given records of only its own panels and updates, which are made here when first needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.linalg.sparse.blocks import Panel, PanelLayout, Update, Updates
from perfcal_runtime.linalg.sparse.ordering import Indices

Args = dict[str, Any]


class Form(NamedTuple):
    """L L^H, L D L^H or L D L^T. D takes the place of L's unit diagonal."""

    with_diagonal: bool
    hermitian: bool

    @property
    def adjoint(self) -> str:
        return "C" if self.hermitian else "T"

    @property
    def diag(self) -> str:
        return "U" if self.with_diagonal else "N"


class Entries(NamedTuple):
    """The part of the matrix that belongs to a group."""

    places: Indices
    values: NDArray[Any]


class Stage(NamedTuple):
    """A panel, and its updates of later panels in its own group."""

    panel: Panel
    updates: Sequence[Update]
    scales: NDArray[np.float64] | None  # of its pivots, where there is a D


class Tables:
    """`values` and `scales` are filled in before each factorisation."""

    def __init__(
        self,
        layout: PanelLayout,
        bounds: Indices,
        updates: Updates,
        inner_count: int,
        places: Indices,
        form: Form,
        dtype: np.dtype[Any],
    ) -> None:
        """`updates` begin with those that stay in their group, in the order of their sources.

        bounds: the first panel of each group, and at the end their number.
        places: where each entry of the matrix's lower triangle lies in the factor.
        """
        self.layout, self.bounds, self.form, self.dtype = layout, bounds, form, dtype
        self.places, self.values = places, np.zeros(len(places), dtype)
        self.scales = np.ones(int(layout.widths.sum()))
        inner = updates.source[:inner_count].searchsorted(np.arange(len(layout.widths) + 1))
        sizes = layout.firsts, layout.widths, layout.lengths
        starts = layout.offsets[:-1], layout.row_starts[:-1], inner[:-1], inner[1:]
        # Their rows are `struct panel` and `struct update` in numeric.c.
        self.panels = np.column_stack([*sizes, *starts]).astype(np.int64)
        self.updates = np.column_stack(updates).astype(np.int64)
        arrays = self.panels, self.updates, layout.all_rows, places, self.values, self.scales
        assert all(each.flags.c_contiguous for each in arrays)
        assert layout.all_rows.dtype == places.dtype == np.int64
        #: `struct tables` in numeric.c.
        self.header = np.array([*(each.ctypes.data for each in arrays), *form], np.int64)

    def assembly_args(self, first_panel: int, first_entry: int, end_entry: int, **_: Any) -> Args:
        own = slice(first_entry, end_entry)
        places = self.places[own] - self.layout.offsets[first_panel]
        return {"entries": Entries(places, self.values[own])}

    def factor_args(self, first_panel: int, end_panel: int, **_: Any) -> Args:
        stages = []
        for panel, (first, end) in zip(
            self._panels[first_panel:end_panel],
            self.panels[first_panel:end_panel, -2:].tolist(),
            strict=True,
        ):
            scales = self.scales[panel.first : panel.first + panel.width]
            updates = self._updates[first:end]
            stages.append(Stage(panel, updates, scales if self.form.with_diagonal else None))
        return {"stages": stages, "form": self.form}

    def update_args(self, first_update: int, end_update: int, **_: Any) -> Args:
        """The updates are listed for one target after another."""
        targets = self.bounds.searchsorted(self.updates[first_update:end_update, 1], "right")
        cuts = [first_update, *(np.flatnonzero(np.diff(targets)) + first_update + 1), end_update]
        updates = [self._updates[first:end] for first, end in itertools.pairwise(cuts)]
        return {"updates": updates, "form": self.form}

    def sweep_args(self, first_panel: int, end_panel: int, **_: Any) -> Args:
        """A sweep's part of the factor may span several groups."""
        offsets = self.layout.offsets[first_panel:end_panel] - self.layout.offsets[first_panel]
        own = zip(self._panels[first_panel:end_panel], offsets.tolist(), strict=True)
        return {"panels": [Panel(*each[:3], offset) for each, offset in own], "form": self.form}

    @cached_property
    def _panels(self) -> list[Panel]:
        return self.layout.panels(self.bounds.tolist())

    @cached_property
    def _updates(self) -> list[Update]:
        panels, rows = self._panels, self.updates.tolist()
        return [Update(panels[source], panels[target], *rest) for source, target, *rest in rows]
