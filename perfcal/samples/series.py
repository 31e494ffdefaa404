"""A model entry together with the timings behind it, which is what figures and comparisons read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.samples.table import read_samples, rows_of, shape_medians
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet
from perfcal_runtime.models import Model
from perfcal_runtime.models.formula import Formula
from perfcal_runtime.models.schema import Entry, Exact

Floats = NDArray[np.float64]
#: One row for each shape, one column for each of the entry's dimensions.
Shapes = NDArray[np.int64]
Box = Mapping[str, tuple[int, int]]

#: Dimensions of the QR kernels that say how a call is blocked, not how large it is.
SETTINGS = ("l", "ib")


@dataclass(frozen=True)
class ShapeTimes:
    """The median seconds of each measured shape."""

    shapes: Shapes
    seconds: Floats
    uncertainty: Floats  # relative standard error; NaN for a shape that was timed once

    def __len__(self) -> int:
        return len(self.seconds)

    def take(self, which: NDArray[Any]) -> ShapeTimes:
        return ShapeTimes(self.shapes[which], self.seconds[which], self.uncertainty[which])

    def thinned(self, most: int) -> ShapeTimes:
        if len(self) <= most:
            return self
        return self.take(np.sort(np.random.default_rng(0).choice(len(self), most, replace=False)))


@dataclass(frozen=True, eq=False)
class Series:
    """One kernel, variant and device class of one calibration."""

    model: Model
    entry: Entry
    samples: pd.DataFrame  # this entry's rows, of which there may be none

    @property
    def title(self) -> str:
        return kernel_title(self.entry.kernel, self.entry.variant)

    @property
    def flags(self) -> dict[str, str]:
        return {flag: v for flag, v in self.entry.variant.items() if flag != IMPLEMENTATION_FLAG}

    @cached_property
    def codelet(self) -> Codelet | None:
        """The kernel's description, unless it is a user's own."""
        found = kernels.find(self.entry.kernel)
        return found if found is not None and found.dims == self.entry.dims else None

    @cached_property
    def timings(self) -> ShapeTimes:
        """An import's recorded times, which know their spread, or else from the samples."""
        dims, exact = self.entry.dims, self.entry.exact
        if not dims or len(self.samples) <= len(exact):
            return ShapeTimes(
                np.array([each.shape for each in exact], np.int64).reshape(len(exact), len(dims)),
                np.array([each.seconds for each in exact], float),
                np.array([_standard_error(each) for each in exact], float),
            )
        seconds = self.samples["time_s"]
        medians = shape_medians([self.samples[dim] for dim in dims], seconds)
        errors = np.log(seconds).groupby(medians.shape_of).sem().to_numpy(float)
        return ShapeTimes(medians.sizes.astype(np.int64), medians.seconds, errors)

    def named(self, shapes: Shapes) -> dict[str, Any]:
        return dict(zip(self.entry.dims, shapes.T, strict=True))

    def predict(self, shapes: Shapes) -> Floats:
        formula = Formula(self.entry)
        if not self.entry.dims:
            return np.full(len(shapes), formula.scalar(()))
        return formula.array(list(shapes.T.astype(float)))

    def gflops(self, shapes: Shapes, seconds: Floats) -> Floats | None:
        """None where the kernel has no flop count."""
        if self.codelet is None or self.codelet.flops is None:
            return None
        count, dims, flags = self.codelet.flops, self.entry.dims, self.flags
        flops = [count(**dict(zip(dims, row, strict=True)), **flags) for row in shapes.tolist()]
        return np.asarray(np.divide(flops, 1e9 * seconds), float)

    def valid(self, shapes: Shapes) -> NDArray[np.bool_]:
        """Which of the shapes are calls that exist."""
        if self.codelet is None or self.codelet.valid is None:
            return np.ones(len(shapes), bool)
        valid, dims, flags = self.codelet.valid, self.entry.dims, self.flags
        rows = shapes.tolist()
        return np.array([valid(**dict(zip(dims, row, strict=True)), **flags) for row in rows], bool)


def _standard_error(exact: Exact) -> float:
    return exact.deviation / exact.seconds / exact.count**0.5 if exact.count > 1 else np.nan


def load_series(model: Model) -> list[Series]:
    entries = model.file.entries
    # A header's entries count no samples: those in its folder belong to the model.json there.
    if model.folder is None or not any(entry.samples for entry in entries):
        return [Series(model, entry, pd.DataFrame()) for entry in entries]
    samples = read_samples(model.folder)
    groups = dict(iter(samples[samples["time_s"] > 0].groupby(["kernel", "device"], observed=True)))
    return [
        Series(model, entry, _own_rows(entry, groups.get((entry.kernel, entry.device))))
        for entry in entries
    ]


def _own_rows(entry: Entry, rows: pd.DataFrame | None) -> pd.DataFrame:
    if rows is None or not set(entry.dims) <= set(rows.columns):
        return pd.DataFrame()
    return rows[rows_of(rows, [entry])].dropna(subset=list(entry.dims))


def by_kernel(series: Sequence[Series]) -> list[list[Series]]:
    """The devices of each kernel and variant, with a family's precisions next to each other."""
    groups: dict[tuple[object, ...], list[Series]] = {}
    for each in sorted(series, key=lambda each: each.entry.device):
        entry = each.entry
        family = each.codelet.family if each.codelet else entry.kernel
        key = (family, entry.kernel, tuple(sorted(entry.variant.items())), entry.dims)
        groups.setdefault(key, []).append(each)
    return [groups[key] for key in sorted(groups)]


def name_of(model: Model) -> str:
    """The calibration's name on a page: its folder's, since a path would reveal a user's name."""
    return model.folder.resolve().name if model.folder else "calibration"


def kernel_title(kernel: str, variant: Mapping[str, str]) -> str:
    """Such as `dgemm NT`: letters as BLAS takes them, and other flags in full."""
    letters = "".join(value for value in variant.values() if len(value) == 1 and value.isupper())
    others = [
        f"{flag}={value}"
        for flag, value in variant.items()
        if not (len(value) == 1 and value.isupper()) and (flag, value) != ("beta", "1")
    ]
    return " ".join(filter(None, [kernel, letters, *others]))
