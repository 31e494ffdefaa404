"""`compare`: calibrations or device classes against the first, and how their machines differ."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from perfcal.comparison.pairing import Pair, Side, Source, load_sides, match
from perfcal.comparison.records import Comparison, Difference
from perfcal.comparison.significance import assess
from perfcal.formats.folder import require_writable
from perfcal.report.summary import group_remarks
from perfcal.units import format_bytes
from perfcal_runtime.errors import InputError


def compare(
    old: Source,
    *new: Source,
    devices: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    figures: Sequence[str] = (),
) -> Comparison:
    """The time ratio of each kernel, new over old, with its interval and changed regions.

    old, new: calibration folders, model files or loaded models. Each new one is compared with
        `old`. With none, the device classes of `old` are compared with the first of them.
    devices: the classes to compare within one calibration. With several calibrations, one class
        for all or one for each.
    out: also write the page `out/index.html`.
    figures: also write each of its figures to `out/figures` in these formats (png, svg, pdf).
    """
    if out is not None:
        from perfcal.report.rendering import check_formats

        figures = check_formats(figures)
        require_writable(out)
    elif figures:
        raise InputError("--figures needs a folder to write to; add --out DIR")
    sides = load_sides([old, *new], [devices] if isinstance(devices, str) else devices)
    matches = [match(sides[0], side) for side in sides[1:]]
    pairs = [pair for found, _ in matches for pair in found]
    comparison = Comparison(
        sides=tuple(side.label for side in sides),
        changes=tuple(assess(sides[0].label, pairs)),
        differences=tuple(differences(sides)),
        left_out=tuple(line for _, lines in matches for line in lines),
        warnings=tuple(_warnings(sides, pairs)),
    )
    if out is not None:
        from perfcal.comparison.page import write_comparison_page

        write_comparison_page(comparison, sides, pairs, Path(out), figures)
    return comparison


def _warnings(sides: Sequence[Side], pairs: Sequence[Pair]) -> list[str]:
    compared = {series for pair in pairs for series in (pair.old, pair.new)}
    lines = []
    for side in sides:
        used = [each for each in side.series if each in compared]
        found = group_remarks(used, lambda each: each.entry.warnings)
        lines += [f"{each.subject} in {side.label}: {each.text}" for each in found]
    return lines


Fact = tuple[tuple[str, str], str]  # its topic and name, and its value


def differences(sides: Sequence[Side]) -> list[Difference]:
    alone = all(len(side.devices) == 1 for side in sides)
    facts = [dict(_facts(side, alone)) for side in sides]
    found = []
    for key in dict.fromkeys(key for each in facts for key in each):
        values = tuple(each.get(key) for each in facts)
        if len(set(values)) > 1:
            found.append(Difference(topic=key[0], name=key[1], values=values))
    topics = ["hardware", "libraries", "conditions"]
    return sorted(found, key=lambda each: topics.index(each.topic))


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
        if device and device.memory_bytes:
            yield ("hardware", f"{prefix}memory"), format_bytes(device.memory_bytes)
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
