"""The coefficients of the 18 classic macros, which are fitted apart from the full models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from perfcal.fit.refit import Refit, refit
from perfcal_runtime.kernels import family_of
from perfcal_runtime.models import Cost, Model
from perfcal_runtime.models.batch import unbatched
from perfcal_runtime.models.classic import GROUPS, MICROSECOND, NEVER_CHOSEN, MacroGroup

#: The calls of a Cholesky factorisation, which the classic formulas and PaStiX's describe.
CHOLESKY_VARIANTS: Mapping[str, Mapping[str, str]] = {
    "gemm": {"transa": "N", "transb": "T"},
    "trsm": {"side": "R", "uplo": "L", "transa": "T"},
    "syrk": {"uplo": "L", "trans": "N"},
    "potrf": {"uplo": "L"},
}


@dataclass(frozen=True)
class ClassicFit:
    """One group of macros. `refit` is None where its kernel or its device was not measured."""

    group: MacroGroup
    refit: Refit | None

    @property
    def microseconds(self) -> tuple[float, ...]:
        """The values of A, B, C, ..., for the terms in `group.terms`."""
        if self.refit is None:
            return (*[0.0] * (len(self.group.terms) - 1), NEVER_CHOSEN)
        return tuple(seconds / MICROSECOND for seconds in self.refit.coefficients)


def fit_classic(model: Model, samples: pd.DataFrame) -> list[ClassicFit]:
    """The four groups, in single precision where that was measured.

    An entry with too few samples, or none, is refitted from its predictions.
    """
    fits, model = [], unbatched(model)
    for group in GROUPS:
        names = [letter + group.family for letter in "sdcz"]
        cost = first_cost(model, names, group.kind, group.dims)
        fits.append(ClassicFit(group, refit(cost, group.terms, samples) if cost else None))
    return fits


def devices_of_kind(model: Model, kind: str) -> list[str]:
    """The classes of `cpu` or `cuda` workers, the one with the plain name first."""
    names = [device.name for device in model.file.devices if device.kind == kind]
    return sorted(names, key=lambda name: name != kind)


def first_cost(model: Model, kernels: Sequence[str], kind: str, dims: Sequence[str]) -> Cost | None:
    """The first of the kernels that a device of this kind has, as Cholesky would call it."""
    for device in devices_of_kind(model, kind):
        for kernel in kernels:
            cost = model.find(kernel, device, CHOLESKY_VARIANTS.get(family_of(kernel), {}))
            if cost and set(cost.entry.dims) == set(dims):
                return cost
    return None
