"""The calibrations, classes or values being compared, the models that pair, and what differs."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from statistics import median

from msgspec import structs

from perfcal import machine_speed
from perfcal.comparison.results import Difference
from perfcal.formats.folder import REPLACED
from perfcal.prediction import space
from perfcal.samples.series import Box, Series, at_value, by_kernel, load_series, name_of, values_of
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.loading import MODEL_NAME
from perfcal_runtime.models.schema import FailedKernel, Key

Source = str | os.PathLike[str] | Model
Fact = tuple[tuple[str, str], str]  # its topic and name, and its value


@dataclass(frozen=True)
class Pool:
    """How a kernel's models in several calibrations lie around the one that stands for them."""

    members: Sequence[Series]
    offset: float  # their median log time, less that model's
    scatter: float  # the standard deviation of their log times
    deviation: float  # the median of what each run by itself suggests for that


@dataclass(frozen=True, eq=False)
class Side:
    """A calibration, or one device class or one value of a choice within it."""

    label: str
    model: Model
    series: Sequence[Series]  # without those whose kernel has failed since
    failures: Sequence[FailedKernel] = ()
    pools: Mapping[Series, Pool] = field(default_factory=dict)  # of a pooled baseline
    members: Sequence[Side] = ()  # likewise
    same_speed: bool = False  # whether ratios to it have the machine's change of speed taken out

    @property
    def devices(self) -> list[str]:
        failed = {each.device for each in self.failures}
        return sorted(failed.union(each.entry.device for each in self.series))

    @property
    def has_gpu(self) -> bool:
        return any(d.is_accelerator and d.name in self.devices for d in self.model.file.devices)


@dataclass(frozen=True, eq=False)
class Pair:
    side: Side  # the new one
    old: Series
    new: Series
    box: Box
    pool: Pool | None = None  # of the old one

    @property
    def olds(self) -> Sequence[Series]:
        return self.pool.members if self.pool else [self.old]

    @property
    def machine_slowdown(self) -> float | None:
        """How many times slower the machine was for the new model, if both saved its speed."""
        each = (machine_speed.slowdown(old.entry, self.new.entry) for old in self.olds)
        known = list(filter(None, each))
        return median(known) if known else None

    @property
    def log_scale(self) -> float:
        """What to add to the old model's log times, for its pool and for the machine's speed."""
        slowdown = machine_speed.slowdown(self.old.entry, self.new.entry)
        speed = math.log(slowdown) if slowdown and self.side.same_speed else 0.0
        return speed + (self.pool.offset if self.pool else 0.0)


def read_history(folder: Path) -> tuple[list[Model], list[Path]]:
    """The calibrations in a folder, oldest first, and its other subfolders."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}; calibrate with --out {folder / 'NAME'}")
    inside = [each for each in folder.iterdir() if each.is_dir() and each.name[0] != "."]
    inside = [each for each in inside if each.name != REPLACED or (each / MODEL_NAME).exists()]
    # Dates are in whole seconds, so names decide a tie, with 2 before 10.
    inside.sort(key=lambda each: re.sub(r"\d+", lambda digits: digits[0].zfill(32), each.name))
    models = {each: load_model(each) for each in inside if (each / MODEL_NAME).exists()}
    if not models:
        raise InputError(
            f"no subfolder of {folder} is a calibration; give each its own, "
            f"as with `perfcal calibrate --out {folder / 'NAME'}`"
        )
    dates = {}
    for path, model in models.items():
        if (date := _date(model)) is None:
            raise InputError(f"{path / MODEL_NAME}: `created` is not a date in ISO 8601")
        dates[model] = date
    return sorted(dates, key=dates.__getitem__), [each for each in inside if each not in models]


def _date(model: Model) -> datetime | None:
    try:
        date = datetime.fromisoformat(model.file.created)
    except ValueError:
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def order_warning(sides: Sequence[Side]) -> str | None:
    """Says so if the order contradicts the dates. A header has no samples, and no date."""
    sampled = [side for side in sides if any(each.samples for each in side.model.file.entries)]
    dated = [(side, date) for side in sampled if (date := _date(side.model))]
    for (first, first_date), (second, second_date) in pairwise(dated):
        if first_date > second_date:
            return (
                f"the dates are out of order: {first.label} ({first.model.file.created}) is given "
                f"before {second.label} ({second.model.file.created}); give the oldest first, "
                "or their folder with --history"
            )
    return None


def class_sides(model: Model, devices: Sequence[str], first: str | None = None) -> list[Side]:
    """A side for each of these classes of one calibration, or else for all, from `first` on."""
    whole = _whole(name_of(model), model)
    # The calibration's order is the user's, and by name `new` would come before `old`.
    given = [first, *(each.name for each in model.file.devices), *whole.devices]
    names = list(dict.fromkeys(devices)) or sorted(whole.devices, key=given.index)
    if len(names) < 2:
        raise InputError(
            f"nothing to compare {whole.label} with: give a second calibration, "
            f"or two of its device classes with --devices (it has {_listed(whole.devices)})"
        )
    return [_one_device(whole, name, name) for name in names]


def value_sides(whole: Side, name: str, values: Sequence[str]) -> list[Side]:
    """A side for each of these values of one choice."""
    stated = [values_of(each.entry) for each in whole.series]
    stated += [{flag: [value] for flag, value in each.variant.items()} for each in whole.failures]
    known = {key: [v for each in stated for v in each.get(key, ())] for s in stated for key in s}
    if name not in known:
        choices = [key for key, own in known.items() if len(set(own)) > 1]
        raise InputError(
            f"{whole.label} has no choice {name!r} (it has {_listed(choices)}); "
            f"time the values with `perfcal calibrate --range {name}={','.join(values)}`"
        )
    if unknown := [value for value in values if value not in known[name]]:
        raise InputError(
            f"{whole.label} has no {name}={unknown[0]}; choose from {_listed(known[name])}"
        )
    return [_one_value(whole, name, value) for value in values]


def _one_value(whole: Side, name: str, value: str) -> Side:
    having = [each for each in whole.series if value in values_of(each.entry).get(name, ())]
    failures = [
        structs.replace(each, variant={k: v for k, v in each.variant.items() if k != name})
        for each in whole.failures
        if each.variant.get(name, value) == value
    ]
    return Side(
        f"{name}={value}", whole.model, [at_value(s, name, value) for s in having], failures
    )


def calibration_sides(models: Sequence[Model], devices: Sequence[str]) -> list[Side]:
    """A side for each calibration: the whole of it, or one class."""
    wholes = list(map(_whole, _labels(models), models))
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


def _whole(label: str, model: Model) -> Side:
    failures = model.file.failures
    failed = set(map(Key.of, failures))
    series = [each for each in load_series(model) if Key.of(each.entry) not in failed]
    return Side(label, model, [each for group in by_kernel(series) for each in group], failures)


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
    if device not in whole.devices:
        raise InputError(
            f"{whole.label} has no device class {device!r}; choose from {_listed(whole.devices)}"
        )
    failures = [each for each in whole.failures if each.device == device]
    return Side(label, whole.model, series, failures)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(names)) or "none"


def one_class_each(sides: Iterable[Side]) -> bool:
    """If so, those classes are what is meant to be compared, whatever they are called."""
    return all(len(side.devices) <= 1 for side in sides)


def span_label(sides: Sequence[Side]) -> str:
    return "..".join(dict.fromkeys([sides[0].label, sides[-1].label]))


def match(old: Side, new: Side) -> list[Pair]:
    """The pairs of models that can be compared."""
    any_device, pairs = one_class_each([old, new]), []
    for series in new.series:
        if others := [each for each in old.series if alike(each, series, any_device)]:
            variant = series.entry.variant
            partner = max(others, key=lambda c: (c.entry.variant == variant, c.entry.samples))
            if (box := space.common_range([partner, series])) is not None:
                pairs.append(Pair(new, partner, series, box, old.pools.get(partner)))
    return pairs


def histories(sides: Sequence[Side]) -> list[dict[Side, Series]]:
    """For each kernel, variant and class, its model in each of the sides that has one."""
    any_device = one_class_each(sides)
    found: dict[tuple[Key, tuple[str, ...]], dict[Side, Series]] = {}
    for side in sides:
        for series in side.series:
            entry = series.entry
            key = Key.make(entry.kernel, "" if any_device else entry.device, entry.variant)
            found.setdefault((key, entry.dims), {})[side] = series
    return list(found.values())


def alike(old: Series, new: Series, any_device: bool) -> bool:
    """Whether two models are of the same call. A flag that only one states is ignored."""
    a, b = old.entry, new.entry
    return (
        (a.kernel, a.dims) == (b.kernel, b.dims)
        and (any_device or a.device == b.device)
        and a.variant.get(IMPLEMENTATION_FLAG) == b.variant.get(IMPLEMENTATION_FLAG)
        and all(b.variant.get(flag, value) == value for flag, value in a.variant.items())
    )


def differences(sides: Sequence[Side]) -> list[Difference]:
    """The facts of hardware, libraries and conditions that are not the same on all sides."""
    facts = [_pooled_facts(side.members or [side], one_class_each(sides)) for side in sides]
    found = []
    for key in dict.fromkeys(key for each in facts for key in each):
        values = tuple(each.get(key) for each in facts)
        if len(set(values)) > 1:
            found.append(Difference(topic=key[0], name=key[1], values=values))
    topics = ["hardware", "libraries", "conditions"]
    return sorted(found, key=lambda each: topics.index(each.topic))


def _pooled_facts(members: Sequence[Side], alone: bool) -> dict[tuple[str, str], str]:
    values: dict[tuple[str, str], list[str]] = {}
    for member in members:
        for key, value in dict(_facts(member, alone)).items():
            values.setdefault(key, []).append(value)
    return {key: " or ".join(dict.fromkeys(each)) for key, each in values.items()}


def _facts(side: Side, alone: bool) -> Iterator[Fact]:
    """Where each side is one device class, their facts share names, so that they line up."""
    file = side.model.file
    prefixes = {name: "" if alone else f"{name} " for name in side.devices}
    others = {device.name for device in file.devices} - set(prefixes)
    # A fingerprint keeps each device class's library and GPU under the name of that class.
    for name, value in file.fingerprint.libraries.items():
        if name not in others:
            yield ("libraries", f"{prefixes[name]}library" if name in prefixes else name), value
    for name, value in file.fingerprint.hardware.items():
        if name not in others and name not in prefixes:
            yield ("hardware", name), value
    for name, prefix in prefixes.items():
        entries = [each.entry for each in side.series if each.entry.device == name]
        device = next((each for each in file.devices if each.name == name), None)
        if hardware := file.fingerprint.hardware.get(name) or (device and device.hardware):
            yield ("hardware", f"{prefix}processor"), hardware
        conditions = {
            "source": _joined(entry.source for entry in entries),
            "cache": _joined(entry.conditions.cache for entry in entries),
            "threads": _joined(entry.conditions.threads for entry in entries),
            "busy workers": _joined(entry.conditions.busy_workers for entry in entries),
            "CPUs": _joined(cpu for entry in entries for cpu in entry.conditions.cpus or ()),
        }
        for condition, value in conditions.items():
            if value:
                yield ("conditions", prefix + condition), value


def _joined(values: Iterable[str | int | None]) -> str:
    return ", ".join(map(str, sorted({value for value in values if value is not None})))
