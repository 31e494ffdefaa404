"""A model of single calls, for programs that know no batches."""

from __future__ import annotations

from typing import TypeVar

import msgspec
import numpy as np

from perfcal_runtime.models.formula import closeness, monomial_values
from perfcal_runtime.models.model import Model, takes_batch
from perfcal_runtime.models.schema import BATCH, Entry, Factor, Feature, MeasuredRegion, Span, Term

_Product = TypeVar("_Product", Term, Feature)
_replace = msgspec.structs.replace


def is_batched(entry: Entry) -> bool:
    return BATCH in entry.dims and takes_batch(entry.kernel)


def unbatched(model: Model) -> Model:
    """The model with each gemm's `batch` set to 1, so that it is no dimension any more."""
    entries = model.file.entries
    if not any(map(is_batched, entries)):
        return model
    entries = tuple(_single(entry) if is_batched(entry) else entry for entry in entries)
    return Model(_replace(model.file, entries=entries), model.folder)


def _single(entry: Entry) -> Entry:
    fade = float(closeness({BATCH: entry.range[BATCH]}, {BATCH: np.ones(1)})[0])
    boosting, axis = entry.boosting, entry.dims.index(BATCH)
    if boosting:
        features = tuple(map(_at_one, boosting.features))
        boosting = _replace(boosting, features=features, unit=fade * boosting.unit)
    bounds = {dim: ends for dim, ends in entry.range.items() if dim != BATCH}
    return _replace(
        entry,
        dims=tuple(dim for dim in entry.dims if dim != BATCH),
        range=bounds,
        region=entry.region and _single_region(entry.region),
        terms=tuple(map(_at_one, entry.terms)),
        boosting=boosting,
        corrections=tuple(
            _replace(
                each,
                features=tuple(map(_at_one, each.features)),
                weights=tuple(fade * weight for weight in each.weights),
                range=bounds,
            )
            for each in entry.corrections
        ),
        exact=tuple(
            _replace(each, shape=each.shape[:axis] + each.shape[axis + 1 :])
            for each in entry.exact
            if each.shape[axis] == 1
        ),
    )


def _single_region(region: MeasuredRegion) -> MeasuredRegion:
    """The region with a batch of 1 in its work. No pair has the batch."""
    work: Span | None = None
    if region.work and (sizes := tuple(f for f in region.work.factors if BATCH not in f.dims)):
        work = _replace(region.work, factors=sizes)
    return _replace(region, work=work)


def _at_one(term: _Product) -> _Product:
    """The term with its factors of the batch worked out. A batch of 1 is the least of any sizes."""
    fixed: tuple[Factor, ...] = tuple(f for f in term.factors if BATCH in f.dims)
    ones = {dim: [1.0] for factor in fixed for dim in factor.dims}
    return _replace(
        term,
        coefficient=term.coefficient * float(monomial_values([fixed], ones)[0, 0]),
        factors=tuple(factor for factor in term.factors if factor not in fixed),
    )
