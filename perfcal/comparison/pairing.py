"""The things being compared, and which of their models belong together."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from perfcal.report import space
from perfcal.samples.series import Box, Series, by_kernel, load_series, name_of
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model, load_model

Source = str | os.PathLike[str] | Model


@dataclass(frozen=True, eq=False)
class Side:
    """A calibration, or one device class of it."""

    label: str
    model: Model
    series: Sequence[Series]

    @property
    def devices(self) -> list[str]:
        return sorted({each.entry.device for each in self.series})


@dataclass(frozen=True, eq=False)
class Pair:
    side: Side  # the new one
    old: Series
    new: Series
    box: Box


def load_sides(sources: Sequence[Source], devices: Sequence[str]) -> list[Side]:
    models = [load_model(source) for source in sources]
    wholes = [
        Side(label, model, [each for group in by_kernel(load_series(model)) for each in group])
        for label, model in zip(_labels(models), models, strict=True)
    ]
    if len(wholes) == 1:
        [whole] = wholes
        names = list(dict.fromkeys(devices)) or whole.devices
        if len(names) < 2:
            raise InputError(
                f"nothing to compare {whole.label} with: give a second calibration, "
                f"or two of its device classes with --devices (it has {_listed(whole.devices)})"
            )
        return [_one_device(whole, name, name) for name in names]
    if not devices:
        return wholes
    if len(devices) not in (1, len(wholes)):
        raise InputError(
            f"--devices names {len(devices)} device classes for {len(wholes)} calibrations; "
            "give one for all of them, or one for each"
        )
    each = list(devices) * (len(wholes) // len(devices))
    return [
        _one_device(whole, name, whole.label if len(set(each)) == 1 else f"{whole.label} {name}")
        for whole, name in zip(wholes, each, strict=True)
    ]


def _labels(models: Sequence[Model]) -> list[str]:
    """The folders' names or, where those repeat, their parents' or a number."""
    names = [name_of(model) for model in models]
    parents = [model.folder.resolve().parent.name if model.folder else "" for model in models]
    for labels in (names, [f"{p}/{name}" for p, name in zip(parents, names, strict=True)]):
        if len(set(labels)) == len(labels):
            return labels
    return [f"{name} ({place})" for place, name in enumerate(names, 1)]


def _one_device(whole: Side, device: str, label: str) -> Side:
    series = [each for each in whole.series if each.entry.device == device]
    if not series:
        raise InputError(
            f"{whole.label} has no device class {device!r}; choose from {_listed(whole.devices)}"
        )
    return Side(label, whole.model, series)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(names)) or "none"


def match(old: Side, new: Side) -> tuple[list[Pair], list[str]]:
    """The pairs that can be compared, and a line for each model that cannot."""
    # With one device class each, those are what is meant, whatever they are called.
    any_device = len(old.devices) == len(new.devices) == 1
    pairs, left_out, disjoint, used = [], [], set(), set()
    for series in new.series:
        alike = [each for each in old.series if _alike(each, series, any_device)]
        if not alike:
            left_out.append(f"{_subject(series)}: in {new.label}, not in {old.label}")
            continue
        variant = series.entry.variant
        partner = max(alike, key=lambda each: (each.entry.variant == variant, each.entry.samples))
        used.add(partner)
        box = space.common_range([partner, series])
        if box is None:
            left_out.append(
                f"{_subject(series)}: the ranges do not meet ({old.label} has "
                f"{space.range_text(partner.entry.range)}; {new.label} has "
                f"{space.range_text(series.entry.range)})"
            )
            disjoint.add(left_out[-1])
        else:
            pairs.append(Pair(new, partner, series, box))
    unused = [each for each in old.series if each not in used]
    left_out += [f"{_subject(each)}: in {old.label}, not in {new.label}" for each in unused]
    if not pairs:
        left_out.sort(key=lambda line: line not in disjoint)  # the nearest misses first
        raise InputError(
            f"{old.label} and {new.label} have nothing to compare: {'; '.join(left_out[:4])}"
            f"{'; and more' if len(left_out) > 4 else ''}. "
            "Measure the same kernels and sizes in both, "
            "or pair device classes of other names with --devices"
        )
    return pairs, left_out


def _alike(old: Series, new: Series, any_device: bool) -> bool:
    """Whether two models are of the same call. A flag that only one states is ignored."""
    a, b = old.entry, new.entry
    return (
        (a.kernel, a.dims) == (b.kernel, b.dims)
        and (any_device or a.device == b.device)
        and a.variant.get(IMPLEMENTATION_FLAG) == b.variant.get(IMPLEMENTATION_FLAG)
        and all(b.variant.get(flag, value) == value for flag, value in a.variant.items())
    )


def _subject(series: Series) -> str:
    return f"{series.title} on {series.entry.device}"
