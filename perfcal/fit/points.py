"""What a model is fitted to: shapes with their times, and a kernel's dimensions and flags."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.samples.table import FLAGS, METADATA
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet, flag_text
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.formula import Floats
from perfcal_runtime.models.model import builtin_value, takes_batch
from perfcal_runtime.models.schema import BATCH, TYPE_FLAG, Range

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Points:
    """Shapes and their times. Some may be borrowed from other variants of the kernel."""

    dims: tuple[str, ...]
    sizes: Floats  # a row for each shape, a column for each dimension
    seconds: Floats
    weights: Floats  # about 1 for a well-repeated shape
    lender: Indices  # 0 for the variant's own points, and a number for each other variant

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, rows: NDArray[Any]) -> Points:
        columns = self.sizes, self.seconds, self.weights, self.lender
        return Points(self.dims, *(column[rows] for column in columns))

    @property
    def shapes(self) -> dict[str, Floats]:
        return dict(zip(self.dims, self.sizes.T, strict=True))

    @property
    def own(self) -> NDArray[np.bool_]:
        return np.equal(self.lender, 0)

    @property
    def range(self) -> Range:
        return {dim: (int(x.min()), int(np.ceil(x.max()))) for dim, x in self.shapes.items()}

    def sample(self, count: int) -> Indices:
        """At most `count` rows, drawn repeatably, the variant's own before any borrowed ones."""
        lots = np.random.default_rng(0).random(len(self)) + ~self.own
        return np.sort(np.argsort(lots)[:count])


class HeldOut(NamedTuple):
    """Predictions for some of a variant's own points, by fits that never saw their shapes."""

    rows: Indices
    seconds: Floats


def joined(parts: Sequence[Points]) -> Points:
    """The points of all the parts, which have the same dimensions."""
    return Points(
        parts[0].dims,
        np.concatenate([part.sizes for part in parts]),
        np.concatenate([part.seconds for part in parts]),
        np.concatenate([part.weights for part in parts]),
        np.concatenate([part.lender for part in parts]),
    )


MOST_DIMS = 8  # each further dimension doubles the candidate terms


@dataclass(frozen=True)
class KernelColumns:
    """What the fit knows of one kernel."""

    kernel: str
    codelet: Codelet | None
    dims: tuple[str, ...]
    flags: tuple[str, ...]

    @property
    def builtin(self) -> bool:
        return self.codelet is not None and bool(self.codelet.family)

    def flag_text(self, flag: str, value: Any) -> str:
        """A cell of a flag's column as a variant spells it. Empty where the row does not say."""
        if pd.isna(value) or not str(value).strip():
            return ""
        if self.codelet and self.builtin and flag in self.codelet.flags:
            return builtin_value(self.kernel, flag, value, self.codelet.flags[flag])
        return flag_text(value)

    def all_flags(self, variant: Mapping[str, str]) -> dict[str, str]:
        """A value for each of the codelet's flags: the variant's, or else the main one."""
        flags = self.codelet.flags if self.codelet else {}
        return {flag: variant.get(flag, allowed[0]) for flag, allowed in flags.items()}


def layout_of(
    kernel: str,
    rows: pd.DataFrame,
    codelet: Codelet | None,
    dims: Sequence[str] | None,
    further_flags: Sequence[str] = (),
) -> KernelColumns:
    """The layout of a kernel whose samples are `rows`. `dims` overrides the codelet's."""
    codelet = codelet or kernels.find(kernel)
    known = (*codelet.flags, IMPLEMENTATION_FLAG) if codelet else FLAGS
    known = tuple(dict.fromkeys((*known, TYPE_FLAG, *further_flags)))
    if dims is None and codelet:
        dims = codelet.dims
    elif dims is None:
        dims = [dim for dim in whole_number_columns(rows) if dim not in (*known, "count")]
    if absent := [dim for dim in dims if dim not in rows]:
        raise InputError(f"the samples of {kernel} need a column for {', '.join(absent)}")
    if len(dims) > MOST_DIMS:
        raise InputError(
            f"{kernel} has {len(dims)} dimensions ({', '.join(dims)}), and a fit takes at most "
            f"{MOST_DIMS}; leave out the columns that its time does not depend on"
        )
    flags = tuple(flag for flag in known if flag in rows and flag not in dims)
    return KernelColumns(kernel, codelet, tuple(dims), flags)


def with_batch(layout: KernelColumns, rows: pd.DataFrame) -> tuple[KernelColumns, pd.DataFrame]:
    """The layout and the rows of one device, with `batch` a dimension if some gemm was batched."""
    if not takes_batch(layout.kernel) or BATCH not in rows or BATCH in layout.flags:
        return layout, rows
    batches = rows[BATCH].astype(object).where(rows[BATCH].notna() & (rows[BATCH] != ""), 1)
    dims = tuple(dim for dim in layout.dims if dim != BATCH)
    if (pd.to_numeric(batches, errors="coerce") == 1).all():
        return replace(layout, dims=dims), rows
    return replace(layout, dims=(*dims, BATCH)), rows.assign(**{BATCH: batches})


def whole_number_columns(rows: pd.DataFrame) -> list[str]:
    """The columns that can be the dimensions of a kernel with no codelet."""
    found = []
    for name, column in rows.select_dtypes("number").items():
        named = str(name).isascii() and str(name).isidentifier()
        if named and name not in METADATA and name not in FLAGS:
            sizes = column.to_numpy(dtype=float, na_value=-1.0)
            if ((sizes >= 0) & (sizes == sizes.round())).all():
                found.append(str(name))
    return found
