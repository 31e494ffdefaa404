"""Fitting a model entry for each kernel, variant and device in a table of samples."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType

import numpy as np
import pandas as pd
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from perfcal.fit.choices import ChoiceModel, choices_of
from perfcal.fit.curve import Fitter
from perfcal.fit.diagnostics import diagnose
from perfcal.fit.intervals import intervals, often_timed
from perfcal.fit.linear import balanced, spread
from perfcal.fit.points import HeldOut, KernelColumns, Points, joined, layout_of, with_batch
from perfcal.fit.selection import Leading
from perfcal.fit.variant_samples import VariantSamples, timings_by_variant
from perfcal.fit.work import leading_terms
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.formula import Formula, extents
from perfcal_runtime.models.region import measured_region
from perfcal_runtime.models.schema import BATCH, TYPE_FLAG, Entry, Exact, with_warnings
from perfcal_runtime.records import MAX_VALUE

_RATED_SHAPES = 1500  # searched for the best rate
#: The often-timed shapes that keep their own time. Generated code searches them one by one.
_MOST_EXACT, _COMPACT_EXACT = 256, 32
_BORROW_UP_TO = 160  # shapes, own and borrowed together

#: A timing counts in a mean up to this multiple of its shape's median. A longer one is an accident,
#: such as a first call or a suspended process, that a few samples cannot put a rate on.
LONGEST_TAIL = 5.0
# The least that any call takes. It matters where the fit found no constant term.
_CALL_SECONDS = 5e-8


def fit_entries(
    samples: pd.DataFrame,
    *,
    codelets: Mapping[str, Codelet] = MappingProxyType({}),
    dims: Mapping[str, Sequence[str]] = MappingProxyType({}),
    flags: Sequence[str] = (),
    quick: bool = False,
    compact: bool = False,
) -> list[Entry]:
    """One entry for each kernel, variant and device, in the order of their first samples.

    samples: `kernel`, `device`, the dimensions, any flags and `time_s`; optionally `raw_s`,
        `single_s`, `round`, `cache`, `threads`, `busy` and `far_out`.
    codelets: the kernels that are not built in, by name.
    dims: the dimension columns of kernels with no codelet. By default, those that hold whole
        numbers in all of the kernel's rows.
    flags: further columns, each value of which is a variant of its own.
    quick: fit the polynomial alone and validate it less, to steer a measurement in progress.
    compact: few trees and no Gaussian process, which is quick to fit, to store and to evaluate.
    """
    if samples.empty:
        return []
    if absent := [column for column in ("kernel", "device", "time_s") if column not in samples]:
        raise InputError(f"the samples need a column for {', '.join(absent)}")
    # Threads only slow matrices this small. A quick fit leaves a measurement's own limit alone.
    with nullcontext() if quick else threadpool_limits(1):
        return list(_entries(samples, codelets, dims, flags, quick, compact))


def _entries(
    samples: pd.DataFrame,
    codelets: Mapping[str, Codelet],
    dims: Mapping[str, Sequence[str]],
    flags: Sequence[str],
    quick: bool,
    compact: bool,
) -> Iterator[Entry]:
    for kernel, of_kernel in samples.groupby("kernel", sort=False, observed=True):
        layout = layout_of(str(kernel), of_kernel, codelets.get(kernel), dims.get(kernel), flags)
        for device, rows in of_kernel.groupby("device", sort=False, observed=True):
            columns, rows = with_batch(layout, rows)
            variants = list(timings_by_variant(rows, columns, str(device)))
            models: dict[tuple[str, ...], ChoiceModel] = {}
            for each in variants:
                model = _choice_model(rows, columns, each.variant, models)
                yield _entry(columns, str(device), each, variants, quick, compact, model)


def _choice_model(
    rows: pd.DataFrame,
    layout: KernelColumns,
    variant: Mapping[str, str],
    made: dict[tuple[str, ...], ChoiceModel],
) -> ChoiceModel | None:
    """The one model of this variant and those it was compared with, if it has choices."""
    if not (choices := choices_of(rows, layout)):
        return None
    held = {flag: variant.get(flag, "") for flag in layout.flags if flag not in choices}
    key = tuple(held.values())
    if key not in made:
        for flag, value in held.items():
            rows = rows[[layout.flag_text(flag, cell) == value for cell in rows[flag].tolist()]]
        if choices := choices_of(rows, layout):
            made[key] = ChoiceModel(rows, layout, choices)
    return made.get(key)


def _entry(
    layout: KernelColumns,
    device: str,
    timings: VariantSamples,
    variants: Sequence[VariantSamples],
    quick: bool,
    compact: bool,
    choices: ChoiceModel | None,
) -> Entry:
    blank = _blank(layout, device, timings)
    working = _working(timings.points, blank)
    rows = np.flatnonzero(working if working.any() else ~working)
    own = timings.points[rows]
    lent = [] if choices else _borrowed(layout, timings, variants, blank)
    medians = timings.points.seconds
    held_out: HeldOut | None
    if choices:
        entry, held_out = choices.fit(blank, timings.points)
    else:
        # Where every sample is of an empty call, a leading term may divide by zero.
        leading = leading_terms(layout, timings.variant) if working.any() else Leading()
        far = timings.far_out.points if timings.far_out else None
        fitter = Fitter(blank, joined([own, *lent]), far, leading, layout.builtin, quick, compact)
        entry, held_out = fitter.fit()
        if held_out:
            held_out = HeldOut(rows[held_out.rows], held_out.seconds)
        predicted = Formula(entry).array(list(timings.points.sizes.T))
        exact = often_timed(timings, predicted, _COMPACT_EXACT if compact else _MOST_EXACT)
        entry = replace(entry, exact=exact + _recorded(timings.far_out))
    interval, bands = intervals(timings, held_out)
    entry = replace(
        entry,
        error=spread(held_out.seconds / medians[held_out.rows] - 1) if held_out else None,
        region=measured_region(entry, own.shapes),
        interval=interval,
        bands=bands,
        mean_over_median=_mean_over_median(timings),
        peak_flops=_peak_flops(layout, entry, own[balanced(own.seconds, _RATED_SHAPES)]),
    )
    return with_warnings(entry, diagnose(entry, borrowed=bool(lent)))


def _mean_over_median(timings: VariantSamples) -> float:
    """The sum of all timings over the sum of their shapes' medians. A program pays the former."""
    medians = timings.points.seconds[timings.shape_of]
    return float(np.minimum(timings.singles, LONGEST_TAIL * medians).sum() / medians.sum())


def _recorded(far_out: VariantSamples | None) -> tuple[Exact, ...]:
    """The times of the shapes far out. They are too few to vouch for any shape between them."""
    if far_out is None:
        return ()
    points, counts = far_out.points, np.bincount(far_out.shape_of).tolist()
    return tuple(
        Exact(shape=tuple(map(int, sizes)), seconds=float(seconds), count=count)
        for sizes, seconds, count in zip(points.sizes, points.seconds, counts, strict=True)
    )


def _blank(layout: KernelColumns, device: str, timings: VariantSamples) -> Entry:
    bounds = timings.points.range
    parts = [timings, timings.far_out] if timings.far_out else [timings]
    if layout.builtin:
        # A timed empty call must not make zero an ordinary size of a BLAS dimension.
        bounds = {
            dim: (low, high) if dim == "l" else (max(low, 1), max(high, 1))
            for dim, (low, high) in bounds.items()
        }
    return Entry(
        kernel=layout.kernel,
        variant=timings.variant,
        device=device,
        dims=layout.dims,
        terms=(),
        floor=min(_CALL_SECONDS, float(timings.points.seconds.min()) / 2),
        range=bounds,
        interval=(1, 1),
        noise_floor=timings.noise_floor,
        samples=sum(len(each.singles) for each in parts),
        shapes=sum(len(each.points) for each in parts),
        conditions=timings.conditions,
        built_in=layout.builtin,
    )


def _working(points: Points, blank: Entry) -> np.typing.NDArray[np.bool_]:
    """Which points are of calls with something to do."""
    axes = [points.dims.index(dim) for dim in extents(blank)]
    return np.asarray((points.sizes[:, axes] > 0).all(axis=1))


def _borrowed(
    layout: KernelColumns, timings: VariantSamples, variants: Sequence[VariantSamples], blank: Entry
) -> list[Points]:
    """Points of other variants that run the same algorithm under the same conditions."""
    room = _BORROW_UP_TO - len(timings.points)
    own = timings.variant
    lent: list[Points] = []
    for other in sorted(variants, key=lambda each: -len(each.points)):
        alike = all(other.variant.get(f) == own.get(f) for f in (IMPLEMENTATION_FLAG, TYPE_FLAG))
        if other is timings or not alike or other.conditions != timings.conditions or room <= 0:
            continue
        points = other.points
        if other.variant.get("side") != own.get("side"):
            if not (layout.builtin and "side" in own and "side" in other.variant):
                continue
            order = [points.dims.index({"m": "n", "n": "m"}.get(d, d)) for d in points.dims]
            points = dataclasses.replace(points, sizes=points.sizes[:, order])
        points = points[_working(points, blank)]
        points = points[points.sample(room)]
        if len(points):
            lent.append(dataclasses.replace(points, lender=np.full(len(points), len(lent) + 1)))
            room -= len(points)
    return lent


def _peak_flops(layout: KernelColumns, entry: Entry, points: Points) -> float | None:
    codelet = layout.codelet
    if codelet is None or codelet.flops is None or not set(codelet.dims) <= set(points.dims):
        return None
    if set(points.dims) - {*codelet.dims, BATCH}:
        return None
    flags = layout.all_flags(entry.variant)
    counts = []
    for sizes in points.sizes.tolist():
        shape = dict(zip(points.dims, map(int, sizes), strict=True))
        batch = 1 if BATCH in codelet.dims else shape.pop(BATCH, 1)
        counts.append(batch * codelet.flops(**shape, **flags))
    # A rate counts only if the model bears it out, so that one freak time cannot set it.
    seconds = np.maximum(points.seconds, Formula(entry).array(list(points.sizes.T)))
    return float(np.clip(np.max(np.array(counts, dtype=float) / seconds), 0, MAX_VALUE))
