"""A model entry together with the timings behind it, which is what figures and comparisons read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace
from numpy.typing import NDArray

from perfcal.samples.table import FLAGS, read_samples, shape_medians
from perfcal_runtime import kernels
from perfcal_runtime.codelets import Codelet
from perfcal_runtime.models import Cost, Model
from perfcal_runtime.models.schema import BATCH, Entry, Exact, Key

Floats = NDArray[np.float64]
#: One row for each shape, one column for each of the entry's dimensions.
Shapes = NDArray[np.int64]
Box = Mapping[str, tuple[int, int]]

#: Dimensions that say how a call is blocked or how often it is repeated, not how large it is.
SETTINGS = ("l", "ib", BATCH)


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
        """Those that the built-in kernel takes. An entry may have more, such as `dtype`."""
        known = self.codelet.flags if self.codelet else ()
        return {flag: value for flag, value in self.entry.variant.items() if flag in known}

    @cached_property
    def cost(self) -> Cost:
        return Cost(self.entry)

    @cached_property
    def codelet(self) -> Codelet | None:
        """The kernel's description, unless it is a user's own."""
        return builtin_of(self.entry)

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
        logs, counts, shape_of = np.log(seconds.to_numpy(float)), medians.counts, medians.shape_of
        residuals = logs - (np.bincount(shape_of, logs) / counts)[shape_of]
        freedom = np.where(counts > 1, counts - 1, np.nan)
        errors = np.sqrt(np.bincount(shape_of, residuals**2) / freedom / counts)
        return ShapeTimes(medians.sizes.astype(np.int64), medians.seconds, errors)

    @cached_property
    def errors(self) -> Floats:
        """The model's relative error at each of `timings`."""
        return self.predict(self.timings.shapes) / self.timings.seconds - 1

    def named(self, shapes: Shapes) -> dict[str, Any]:
        return dict(zip(self.entry.dims, shapes.T, strict=True))

    def predict(self, shapes: Shapes) -> Floats:
        return np.full(len(shapes), self.cost.predict(self.named(shapes)), float)

    def interval(self, shapes: Shapes) -> tuple[Floats, Floats]:
        """The seconds between which 90% of fresh timings of each shape lie."""
        estimate = self.cost.estimate(self.named(shapes))
        return estimate.low, estimate.high

    def gflops(self, shapes: Shapes, seconds: Floats) -> Floats | None:
        """None where the kernel has no flop count."""
        if self.codelet is None or self.codelet.flops is None:
            return None
        flops = np.array(self._at_each(self.codelet.flops, shapes), float)
        return np.asarray(flops * self.named(shapes).get(BATCH, 1) / (1e9 * seconds), float)

    def valid(self, shapes: Shapes) -> NDArray[np.bool_]:
        """Which of the shapes are calls that exist."""
        if self.codelet is None or self.codelet.valid is None:
            return np.ones(len(shapes), bool)
        return np.array(self._at_each(self.codelet.valid, shapes), bool)

    def _at_each(self, function: Callable[..., Any], shapes: Shapes) -> list[Any]:
        """A function of the built-in kernel's dimensions and flags, at each shape."""
        columns = {dim: each.tolist() for dim, each in self.named(shapes).items() if dim != BATCH}
        flags, rows = self.flags, zip(*columns.values(), strict=True)
        return [function(**dict(zip(columns, row, strict=True)), **flags) for row in rows]


@dataclass(frozen=True, eq=False)
class _Slice(Series):
    """A series with one dimension held at one value. Its `entry` lacks that dimension."""

    whole: Series
    held: Mapping[str, int]

    def predict(self, shapes: Shapes) -> Floats:
        return self.whole.predict(self._completed(shapes))

    def interval(self, shapes: Shapes) -> tuple[Floats, Floats]:
        return self.whole.interval(self._completed(shapes))

    def _completed(self, shapes: Shapes) -> Shapes:
        [(dim, value)] = self.held.items()
        return np.insert(shapes, self.whole.entry.dims.index(dim), value, axis=1)


def values_of(entry: Entry) -> dict[str, list[str]]:
    """The value of each of its flags, and the listed values of each dimension that is a choice."""
    listed = {dim: list(map(str, entry.choices[dim])) for dim in entry.dims if dim in entry.choices}
    return {flag: [value] for flag, value in entry.variant.items()} | listed


def at_value(series: Series, name: str, value: str) -> Series:
    """The series at one of its `values_of`, as that of a kernel without this flag or dimension."""
    entry = series.entry
    if name in entry.variant:
        variant = {flag: each for flag, each in entry.variant.items() if flag != name}
        return Series(series.model, replace(entry, variant=variant), series.samples)
    rest = {dim: entry.range[dim] for dim in entry.dims if dim != name}
    samples = series.samples
    return _Slice(
        series.model,
        replace(entry, dims=tuple(rest), range=rest, exact=()),
        samples[samples[name] == int(value)] if len(samples) else samples,
        whole=series,
        held={name: int(value)},
    )


def builtin_of(entry: Entry) -> Codelet | None:
    """The built-in kernel of which the entry models one call, or a batch of calls."""
    found = kernels.find(entry.kernel)
    dims = tuple(dim for dim in entry.dims if dim != BATCH)
    return found if found is not None and found.dims == dims else None


def _standard_error(exact: Exact) -> float:
    return exact.deviation / exact.seconds / exact.count**0.5 if exact.count > 1 else np.nan


def load_series(model: Model) -> list[Series]:
    entries = model.file.entries
    # A header's entries count no samples: those in its folder belong to the model.json there.
    if model.folder is None or not any(entry.samples for entry in entries):
        return [Series(model, entry, pd.DataFrame()) for entry in entries]
    samples = read_samples(model.folder)
    samples = samples[samples["time_s"] > 0]
    of_kernel = samples.groupby("kernel", observed=True).indices
    rows: dict[Key, pd.DataFrame] = {}
    for kernel, dims in dict.fromkeys((entry.kernel, entry.dims) for entry in entries):
        if kernel in of_kernel and set(dims) <= set(samples.columns):
            own = [entry for entry in entries if (entry.kernel, entry.dims) == (kernel, dims)]
            rows |= _rows_by_key(samples.iloc[of_kernel[kernel]].dropna(subset=list(dims)), own)
    return [Series(model, entry, rows.get(Key.of(entry), pd.DataFrame())) for entry in entries]


def _rows_by_key(rows: pd.DataFrame, entries: Sequence[Entry]) -> dict[Key, pd.DataFrame]:
    """The samples of each entry, in one pass. All are of one kernel, with the same dimensions."""
    kernel, wanted = entries[0].kernel, set(map(Key.of, entries))
    flags = set(FLAGS).union(*(entry.variant for entry in entries)) - set(entries[0].dims)
    used = [flag for flag in flags if flag in rows]
    groups = rows.groupby(["kernel", "device", *used], sort=False, dropna=False, observed=True)
    found = {}
    for (_, device, *cells), at in groups.indices.items():
        given = {flag: str(v) for flag, v in zip(used, cells, strict=True) if not pd.isna(v)}
        if (key := Key.make(kernel, device, given)) in wanted:
            found[key] = rows.iloc[at]
    return found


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
