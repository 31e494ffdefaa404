"""What a model is fitted to: a kernel's dimensions and flags, and one time for each shape."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.fit.linear import spread
from perfcal.samples.table import FAR_OUT, FLAGS, METADATA, is_disturbed, shape_medians, undisturbed
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet, flag_text
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.formula import Floats
from perfcal_runtime.models.model import builtin_value, takes_batch
from perfcal_runtime.models.schema import BATCH, TYPE_FLAG, Conditions, Range, Spread
from perfcal_runtime.records import MAX_SIZE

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


# The samples of one variant, reduced to a time for each shape and to their noise.

# Far beyond any clock on either side, and well within what the arithmetic can take.
_LEAST_SECONDS, _MOST_SECONDS = 1e-15, 1e12
#: A shape's weight in the fit if all its samples were disturbed, and so rest on a correction.
_DISTURBED_WEIGHT = 0.3


@dataclass(frozen=True)
class VariantSamples:
    """Everything measured for one kernel, variant and device."""

    variant: dict[str, str]
    conditions: Conditions
    points: Points  # each shape's time: the median of its undisturbed samples
    shape_of: Indices  # for each sample, its row in `points`
    singles: Floats  # each sample as the clock gave it, drift included
    noise: Spread | None
    noise_floor: Spread | None
    far_out: VariantSamples | None = None  # the few shapes beyond a calibration's range


def timings_by_variant(
    rows: pd.DataFrame, layout: KernelColumns, device: str
) -> Iterator[VariantSamples]:
    """Split the samples of one kernel and device by their flags."""
    name, spelled = f"{layout.kernel} on {device}", {}
    for flag in layout.flags:
        codes, values = pd.factorize(rows[flag], use_na_sentinel=False)
        texts = np.array([layout.flag_text(flag, value) for value in values.tolist()], dtype=object)
        if any(texts):
            spelled[flag] = texts[codes]
    groups = rows.groupby(list(spelled.values()), sort=True) if spelled else [((), rows)]
    for values, group in groups:
        variant = {flag: value for flag, value in zip(spelled, values, strict=True) if value}
        timings = partial(_timings, layout=layout, variant=variant, name=name)
        is_far = group[FAR_OUT].eq("yes") if FAR_OUT in group else np.zeros(len(group), bool)
        if is_far.any() and not is_far.all():
            yield replace(timings(group[~is_far]), far_out=timings(group[is_far]))
        else:
            yield timings(group)


def _timings(
    rows: pd.DataFrame, layout: KernelColumns, variant: dict[str, str], name: str
) -> VariantSamples:
    seconds = _numbers(rows, "time_s", _LEAST_SECONDS, _MOST_SECONDS, name)
    columns = [_numbers(rows, dim, 0, MAX_SIZE, name) for dim in layout.dims]
    shape_of = shape_medians(columns, seconds).shape_of
    used = undisturbed(rows, shape_of)
    medians = shape_medians([column[used] for column in columns], seconds[used])
    # Repeats remove a shape's noise but not the model's own error, so their worth levels off.
    weights = medians.counts / (medians.counts + 1)
    weights[shape_of[used & is_disturbed(rows)]] *= _DISTURBED_WEIGHT
    lender = np.zeros(len(weights), dtype=np.intp)
    raw = _optional(rows, "raw_s")
    return VariantSamples(
        variant=variant,
        conditions=_conditions(rows, name),
        points=Points(layout.dims, medians.sizes, medians.seconds, weights, lender),
        shape_of=shape_of,
        singles=np.where((raw > _LEAST_SECONDS) & (raw < _MOST_SECONDS), raw, seconds),
        noise=round_noise(seconds, shape_of, _optional(rows, "round")),
        noise_floor=noise_floor(seconds[used], shape_of[used]),
    )


def _optional(rows: pd.DataFrame, column: str) -> Floats:
    """A column as numbers, with NaN wherever there is none."""
    if column not in rows:
        return np.full(len(rows), np.nan)
    numbers = pd.to_numeric(rows[column], errors="coerce")
    return np.asarray(numbers.to_numpy(dtype=float, na_value=np.nan))


def _numbers(rows: pd.DataFrame, column: str, least: float, most: float, name: str) -> Floats:
    numbers = _optional(rows, column)
    wrong = ~((numbers >= least) & (numbers <= most))
    if wrong.any():
        raise InputError(
            f"{name}: {column} must be a number from {least:g} to {most:g}, not "
            f"{rows[column].iloc[int(wrong.argmax())]}; correct that sample or leave it out"
        )
    return numbers


def round_noise(seconds: Floats, shape_of: Indices, rounds: Floats) -> Spread | None:
    """How far each shape's median over the odd rounds lies from that over the even ones.

    Where rounds were not recorded, a shape's repeats are taken to be its rounds.
    """
    samples = pd.Series(seconds)
    if not np.isfinite(rounds).all():
        rounds = samples.groupby(shape_of).cumcount().to_numpy()
    odd = rounds % 2 == 1
    first, second = (samples[half].groupby(shape_of[half]).median() for half in (odd, ~odd))
    differences = (2 * (first - second) / (first + second)).dropna()
    return spread(differences.to_numpy()) if len(differences) else None


def noise_floor(seconds: Floats, shape_of: Indices) -> Spread | None:
    """The error that a perfect model would score against the median of each shape's samples.

    The medians of two halves of a shape's samples differ by the errors of both, and each has only
    half of the samples. So that difference is scaled down to the error of the whole median.
    """
    logs, counts = pd.Series(np.log(seconds)), np.bincount(shape_of)
    odd = logs.groupby(shape_of).cumcount().to_numpy() % 2 == 1
    first, second = (logs[half].groupby(shape_of[half]).median() for half in (odd, ~odd))
    differences = (first - second).dropna()
    if differences.empty:
        return None
    repeats = counts[differences.index]
    halves = _median_variance(repeats // 2) + _median_variance(repeats - repeats // 2)
    of_one_sample = differences.to_numpy() / np.sqrt(halves)
    # A shape with a single sample is taken to be as noisy as the others.
    singles = np.resize(of_one_sample, np.count_nonzero(counts == 1))
    errors = np.concatenate([of_one_sample * np.sqrt(_median_variance(repeats)), singles])
    return spread(np.expm1(errors))


def _median_variance(counts: Indices) -> Floats:
    """The variance of the median of so many normal samples, over that of one, to within 2%."""
    approximation = np.pi / 2 / (counts + np.where(counts % 2, 0.5, 1.3))
    return np.asarray(np.where(counts <= 2, 1 / counts, approximation))


def _conditions(rows: pd.DataFrame, name: str) -> Conditions:
    cache = _shared(rows, "cache", name)
    threads, busy = (_shared(rows, column, name) for column in ("threads", "busy"))
    return Conditions(
        cache=cache if cache in ("cold", "warm") else None,
        threads=int(threads) if str(threads).isdecimal() else None,
        busy_workers=int(busy) if str(busy).isdecimal() else None,
    )


def _shared(rows: pd.DataFrame, column: str, name: str) -> Any:
    """The one value that a condition has in all of the rows, as text."""
    if column not in rows:
        return None
    cells = ("" if pd.isna(cell) else str(cell) for cell in rows[column].unique().tolist())
    values = list(dict.fromkeys(cell.strip().lower().removesuffix(".0") for cell in cells))
    if len(values) > 1:
        first, second = (value or "empty" for value in values[:2])
        raise InputError(
            f"{name}: the samples were taken under different conditions: {column} is {first} in "
            f"some and {second} in others; fit each set into a folder of its own"
        )
    return values[0]
