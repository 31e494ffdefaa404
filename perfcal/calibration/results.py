"""From the samples and findings of a measurement to a model file."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pandas as pd
from msgspec.structs import replace

from perfcal.calibration.cold_shares import blended, solved_conditions
from perfcal.calibration.known_speeds import against_known_speeds
from perfcal.fit.entries import LONGEST_TAIL
from perfcal.fit.intervals import widened
from perfcal.fit.warning_kinds import (
    FAILED_SHAPES,
    NOT_COLD,
    OUTDATED_CORE_TYPE,
    SHORT_RANGE,
    TOO_NOISY,
)
from perfcal.measure.measurement import Measurement
from perfcal.measure.quality import device_warnings, impossible, too_noisy, unusable
from perfcal.measure.readings import Readings
from perfcal.measure.records import Fault, Plan, SampleBatch, Target, WorkerFacts
from perfcal.samples.table import COMPARED_BY, FAR_OUT, FLAGS, FURTHER_FLAGS
from perfcal_runtime import kernels
from perfcal_runtime.devices.base import HOST, kind_name
from perfcal_runtime.devices.cpu.backend import CPU
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.models.formula import Formula
from perfcal_runtime.models.schema import (
    VERSION,
    Device,
    Diagnostic,
    Entry,
    FailedKernel,
    Key,
    ModelFile,
    with_warnings,
)

Fit = Callable[[Mapping[Key, pd.DataFrame]], list[Entry]]
#: The code of a failure that is the machine's, and not the kernel's.
UNUSABLE = TOO_NOISY.code


@dataclass(frozen=True)
class Results:
    file: ModelFile
    table: pd.DataFrame  # what was fitted, and all samples of the targets that failed
    readings: pd.DataFrame  # the rows of `Readings.frame` that were fitted


def conclude(plan: Plan, batches: Sequence[SampleBatch], found: Measurement, fit: Fit) -> Results:
    readings = read(plan, batches, found)
    targets = {target.key: target for target in plan.targets}
    faults = faults_of(plan, readings, found)
    tables = {key: _table(readings, each) for key, each in targets.items() if key not in faults}
    entries = []
    for entry in fit(tables):
        key = Key.of(entry)
        if why := too_noisy(entry.noise_floor) or impossible(entry, tables[key]):
            faults[key] = Fault(UNUSABLE, why)
            continue
        entry = replace(
            entry,
            conditions=found.conditions[key],
            seed=plan.seed,
            speed=readings.machine_speed(key),
            mean_over_median=readings.mean_drift(key) * _mean(targets[key], entry, tables[key]),
        )
        remarks = [*_core_type_warning(plan, targets[key]), *_remarks(targets[key], entry, found)]
        is_cold_cpu = entry.conditions.cache == "cold" and kind_name(key.device) == CPU.name
        entries.append(with_warnings(widened(entry, is_cold_cpu=is_cold_cpu), remarks))
    entries = against_known_speeds(entries, _hardware(plan))
    fitted = pd.concat([readings.frame[:0], *(readings.of(Key.of(entry)) for entry in entries)])
    warnings, used = device_warnings(fitted), fitted[fitted.settled]
    unfitted = [key for key in faults if key not in tables and len(readings.of(key))]
    parts = [*tables.values(), *(readings.table(key, settled=False) for key in unfitted)]
    # A device class that gave nothing must not replace what an earlier calibration knew of it.
    names = dict.fromkeys(entry.device for entry in entries)
    devices = [_device(name, plan, batches, found, entries) for name in names]
    memories = {HOST, *(memory for device in devices for memory in device.memories)}
    file = ModelFile(
        version=VERSION,
        created=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        fingerprint=plan.fingerprint,
        devices=tuple(devices),
        links=tuple(each for each in found.links if {each.source, each.target} <= memories),
        entries=tuple(with_warnings(each, warnings.get(each.device, ())) for each in entries),
        failures=tuple(
            FailedKernel(kernel=k.kernel, variant=dict(k.variant), device=k.device, **f._asdict())
            for k, f in faults.items()
        ),
    )
    return Results(file, _joined(parts), used)


def read(plan: Plan, batches: Sequence[SampleBatch], found: Measurement) -> Readings:
    """The samples as they are to be fitted. It completes the conditions that were `found`."""
    readings = Readings(batches, found.conditions, _hardware(plan))
    if all(target.cold_shares is None for target in plan.targets):
        return readings
    found.conditions = solved_conditions(plan.targets, batches, readings, found.conditions)
    batches = blended(batches, plan.targets, found.conditions)
    return Readings(batches, found.conditions, _hardware(plan))


def _table(readings: Readings, target: Target) -> pd.DataFrame:
    """The samples, with the columns by which a later fit knows its choices and far shapes."""
    table, flags = readings.table(target.key), [f for f in target.flags if f not in FLAGS]
    if target.choices:
        table[COMPARED_BY] = " ".join(target.choices)
    if target.far_bytes:
        shapes = table[list(target.kernel.dims)].itertuples(index=False, name=None)
        table[FAR_OUT] = ["yes" if target.is_far_out(shape) else None for shape in shapes]
    if flags and not target.is_built_in:
        table[FURTHER_FLAGS] = " ".join(flags)
    return table


def _hardware(plan: Plan) -> dict[str, str]:
    return {worker.device: worker.hardware for worker in plan.machine.workers}


def faults_of(plan: Plan, readings: Readings, found: Measurement) -> dict[Key, Fault]:
    """The targets that have nothing to fit, each with the reason."""
    faults = dict(found.faults)
    for key in (target.key for target in plan.targets if target.key not in faults):
        if why := unusable(readings.of(key)):
            raised = found.raised.get(key)
            faults[key] = Fault("raised", f"{why}: {raised[0]}") if raised else Fault(UNUSABLE, why)
    return faults


def _joined(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One table, with all kernels' dimensions and flags before the times."""
    if not tables:
        return pd.DataFrame()
    table = pd.concat(tables, ignore_index=True)
    measured = list(dict.fromkeys(name for each in tables for name in each.loc[:, "time_s":]))
    return table[[*(name for name in table if name not in measured), *measured]]


def _core_type_warning(plan: Plan, target: Target) -> list[Diagnostic]:
    """A warning for a built-in kernel whose BLAS does not use what this machine's CPU has."""
    worker = plan.workers(target)[0]
    if (
        plan.cluster
        or worker.is_accelerator
        or kernels.find(target.key.kernel) is not target.kernel
    ):
        return []
    found = load_library(worker.blas).outdated_core_type()
    return [OUTDATED_CORE_TYPE.warning(str(found))] if found else []


def _remarks(target: Target, entry: Entry, found: Measurement) -> list[Diagnostic]:
    remarks = []
    if raised := found.raised.get(target.key):
        text = f"{len(raised)} shape(s) were left out; the first, {raised[0]}"
        remarks.append(FAILED_SHAPES.warning(text))
    if max(high for _, high in entry.range.values()) < target.largest / 2:
        remarks.append(SHORT_RANGE.warning(f"the budget did not reach sizes near {target.largest}"))
    facts = found.facts.get(target.key.device)
    if facts and not facts.is_cold and target.cache == "cold" and target.kernel.modes:
        remarks.append(NOT_COLD.warning("cold operands may have stayed in the cache"))
    return remarks


def _mean(target: Target, entry: Entry, table: pd.DataFrame) -> float:
    """The mean of corrected timings over their predictions, weighted by where the time goes."""
    sizes = table[list(entry.dims)]
    predicted = Formula(entry).array(list(sizes.to_numpy(float).T))
    ratios = np.minimum(table.time_s.to_numpy() / predicted, LONGEST_TAIL)
    shapes, shares = list(sizes.itertuples(index=False, name=None)), dict(target.focus)
    repeats = Counter(shapes)
    weights = np.array([shares.get(shape, 0) / repeats[shape] for shape in shapes])
    if not weights.any():
        # The root keeps the few longest calls, and their noise, from deciding alone.
        weights = np.sqrt(np.broadcast_to(predicted, ratios.shape))
    return float(np.average(ratios, weights=weights))


def _device(
    name: str,
    plan: Plan,
    batches: Sequence[SampleBatch],
    found: Measurement,
    entries: Sequence[Entry],
) -> Device:
    workers = plan.workers(next(each for each in plan.targets if each.key.device == name))
    facts = found.facts.get(name, WorkerFacts(1, 0.0, 0.0, None))
    own = [entry for entry in entries if entry.device == name]
    means, samples = [each.mean_over_median or 1 for each in own], [each.samples for each in own]
    # All of the time of a user's function is its own, so only built-in kernels show dispatch.
    dispatches = [
        batch.dispatch_s
        for batch in batches
        if batch.key.device == name and batch.dispatch_s > 0 and kernels.find(batch.key.kernel)
    ]
    costs = found.runtime._asdict()
    if workers[0].is_accelerator:
        costs["copy_bandwidth"] = costs["native"] = None
    return Device(
        name=name,
        kind=workers[0].kind,
        workers=len(workers)
        if workers[0].is_accelerator
        else max(len(workers) // plan.libraries, 1),
        hardware=workers[0].hardware,
        memories=tuple(dict.fromkeys(worker.memory for worker in workers)),
        memory_bytes=facts.memory_bytes,
        dispatch_seconds=statistics.median(dispatches or [facts.dispatch_seconds]),
        launch_seconds=facts.launch_seconds,
        mean_over_median=float(np.average(means, weights=samples)),
        **costs,
    )
