"""From the samples and findings of a measurement to a model file."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import pandas as pd
from msgspec.structs import replace

from perfcal.measure import quality
from perfcal.measure.records import Plan, Sample, Target
from perfcal.measure.survey import MachineFacts
from perfcal.measure.table import Readings
from perfcal_runtime import kernels
from perfcal_runtime.devices.base import HOST
from perfcal_runtime.models.schema import (
    VERSION,
    Device,
    Diagnostic,
    Entry,
    Key,
    ModelFile,
    with_warnings,
)

Fit = Callable[[pd.DataFrame, Sequence[Key]], list[Entry]]


@dataclass(frozen=True)
class Results:
    file: ModelFile
    table: pd.DataFrame  # what was fitted, and all samples of the targets that failed
    failed: dict[Key, str]  # why each of these has no entry
    readings: pd.DataFrame  # the rows of `Readings.frame` that were fitted


def conclude(plan: Plan, samples: Sequence[Sample], findings: MachineFacts, fit: Fit) -> Results:
    readings = Readings(samples)
    frame = readings.frame
    targets = {target.key: target for target in plan.targets}
    failed = faults(plan, readings, findings)
    keys = [key for key in targets if key not in failed]
    set_aside = frame.target.isin([readings.keys.get(key) for key in failed])
    table = readings.table(frame.index[frame.settled & ~set_aside], findings.conditions)
    warnings = quality.device_warnings(frame[~set_aside])
    entries = []
    for entry in fit(table, keys):
        key = Key.of(entry)
        if why := quality.too_noisy(entry.noise):
            failed[key] = why
            continue
        entry = with_warnings(entry, _remarks(targets[key], entry, findings))
        conditions = findings.conditions[key.device]
        entries.append(replace(entry, conditions=conditions, seed=plan.seed))
    if set_aside.any():
        raw = readings.table(frame.index[set_aside], findings.conditions)
        table = pd.concat([table, raw], ignore_index=True) if len(table) else raw
    # A device class that gave nothing must not replace what an earlier calibration knew of it.
    names = dict.fromkeys(entry.device for entry in entries)
    used = frame[frame.settled & ~set_aside]
    devices = [_device(name, plan, samples, findings, _skew(used, name)) for name in names]
    memories = {HOST, *(memory for device in devices for memory in device.memories)}
    file = ModelFile(
        version=VERSION,
        created=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        fingerprint=plan.fingerprint,
        devices=tuple(devices),
        links=tuple(each for each in findings.links if {each.source, each.target} <= memories),
        entries=tuple(with_warnings(each, warnings.get(each.device, ())) for each in entries),
    )
    return Results(file, table, failed, used)


def faults(plan: Plan, readings: Readings, findings: MachineFacts) -> dict[Key, str]:
    """The targets that have nothing to fit, each with the reason."""
    found = dict(findings.outcome.refused)
    for key in (target.key for target in plan.targets if target.key not in found):
        if why := quality.unusable(readings.of(key)):
            raised = findings.outcome.failures.get(key)
            found[key] = f"{why}: {raised[0]}" if raised else why
    return found


def _remarks(target: Target, entry: Entry, findings: MachineFacts) -> list[Diagnostic]:
    remarks = []
    if raised := findings.outcome.failures.get(target.key):
        text = f"{len(raised)} shape(s) were left out; the first, {raised[0]}"
        remarks.append(Diagnostic("failed-shapes", text))
    if max(high for _, high in entry.range.values()) < target.largest / 2:
        text = f"the budget did not reach sizes near {target.largest}; raise --budget"
        remarks.append(Diagnostic("short-range", text))
    return remarks


def _skew(frame: pd.DataFrame, device: str) -> float:
    """The mean timing over its shape's typical one. Disturbances only ever add time."""
    ours = frame[frame.device == device]
    typical = (ours.raw_s / ours.drift).groupby(ours["shape"]).transform("median")
    # Short calls are timed as a median of several, which hides their tail.
    ratios = (ours.own_s / typical)[typical > 1e-4].clip(upper=3)
    return max(float(ratios.mean()), 1.0) if len(ratios) else 1.0


def _device(
    name: str, plan: Plan, samples: Sequence[Sample], findings: MachineFacts, skew: float
) -> Device:
    workers = plan.workers(name)
    # All of the time of a user's function is its own, so only built-in kernels show dispatch.
    dispatches = [
        sample.dispatch_s
        for sample in samples
        if sample.key.device == name and sample.dispatch_s > 0 and kernels.find(sample.key.kernel)
    ]
    return Device(
        name=name,
        kind=workers[0].kind,
        workers=len(workers),
        hardware=workers[0].hardware,
        memories=tuple(dict.fromkeys(worker.memory for worker in workers)),
        memory_bytes=findings.memory_bytes.get(name),
        dispatch_seconds=statistics.median(dispatches or [findings.dispatch_seconds[name]]),
        launch_seconds=findings.launch_seconds.get(name, 0.0),
        task_seconds=findings.runtime.task_seconds,
        submit_seconds=findings.runtime.submit_seconds,
        mean_over_median=skew,
        copy_bandwidth=findings.runtime.copy_bandwidth if workers[0].kind == "cpu" else None,
    )
