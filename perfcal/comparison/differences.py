"""The facts of hardware, libraries and conditions in which calibrations differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from perfcal.comparison.pairing import Side
from perfcal.comparison.records import Difference
from perfcal.units import format_bytes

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
