"""Validation: timing fresh shapes under an entry's own conditions, and comparing with its model."""

from __future__ import annotations

import dataclasses
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from perfcal.calibration.budget import Budget
from perfcal.calibration.progress import ProgressBar
from perfcal.calibration.results import faults_of, read
from perfcal.fit.intervals import RUN_TO_RUN
from perfcal.fit.linear import spread
from perfcal.fit.variant_samples import noise_floor, single_calls
from perfcal.measure.command import THREADS, command_codelet, placeholders
from perfcal.measure.kernel_spec import Choice, KernelNames
from perfcal.measure.measurement import MeasurementOptions, measure
from perfcal.measure.plan import (
    capacity,
    fitting_size,
    machines_for,
    measuring_machine,
    taking_turns,
    targets_of,
    threaded_class,
    with_threaded_classes,
)
from perfcal.measure.quality import SHARED, preemption
from perfcal.measure.readings import Readings
from perfcal.measure.records import Axis, Fault, Plan, RecordedUse, SampleBatch, Target
from perfcal.messages import MeasurementError
from perfcal.prediction.gaps import built_in
from perfcal.samples.table import read_samples, rows_of, shape_medians
from perfcal.significance import ratio_interval
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet, Shape
from perfcal_runtime.devices import KINDS, fingerprint
from perfcal_runtime.devices.base import Machine, WorkerSpec
from perfcal_runtime.devices.fingerprints import Fingerprint, hardware_changes, library_changes
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model
from perfcal_runtime.models.formula import Floats
from perfcal_runtime.models.model import Cost
from perfcal_runtime.models.schema import Entry, FailedKernel, Key, Spread
from perfcal_runtime.records import Record

#: Keeps the shapes apart from those of a calibration with the same seed.
_FRESH = 2**60
_MOST_LISTED = 32


class _Load(NamedTuple):
    """The conditions of an entry that its workers decide. Entries with the same share workers."""

    device: str  # as `plan_workers` names it
    is_renamed: bool  # whether the entry's class is called `cpu-tN`
    threads: int
    workers: int

    def machine(self, blas: Mapping[str, str] | None, usable: Machine) -> Machine:
        gpus = [w for w in usable.workers if w.is_accelerator and w.device == self.device]
        if gpus:  # these have passed their trial, which takes seconds
            return Machine(workers=tuple(gpus[: self.workers]))
        machine = measuring_machine({self.device: self.workers}, blas=blas, threads=self.threads)
        return with_threaded_classes(machine) if self.is_renamed else machine


class ValidationPlan(NamedTuple):
    plan: Plan | None  # None if there are only failures to report
    entries: dict[Key, Entry]  # behind each target
    failures: list[FailedKernel]  # of the calibration, for kernels that are not timed again


def plan_validation(
    model: Model,
    choices: Sequence[Choice] | None,
    *,
    workers: Mapping[str, int] | None = None,
    blas: Mapping[str, str] | None = None,
    seed: int = 0,
) -> ValidationPlan:
    """Plan to time each entry under its own conditions. One warning names those left out."""
    machine = Machine(workers=tuple(w for m in machines_for(workers, blas, 1) for w in m.workers))
    entries: dict[Key, Entry] = {}
    left_out: dict[str, list[str]] = defaultdict(list)
    groups: dict[_Load, list[Target]] = defaultdict(list)
    samples = read_samples(model.folder) if model.folder else pd.DataFrame()
    for entry, kernel in _chosen(model, choices):
        threads = entry.conditions.threads or 1
        worker = next(
            (
                w
                for w in machine.workers
                if entry.device in (w.device, threaded_class(w.device, threads))
            ),
            None,
        )
        target = _target(entry, kernel, worker, _sampled_shapes(samples, entry))
        if isinstance(target, str):
            if worker is not None or workers is None:
                left_out[target].append(f"{entry.kernel} on {entry.device}")
            continue
        assert worker is not None
        entries[target.key] = entry
        count = (workers or {}).get(entry.device) or _busy(entry, worker, machine)
        threads = 1 if worker.is_accelerator else threads
        groups[_Load(worker.device, worker.device != entry.device, threads, count)].append(target)
    failures = [
        each
        for each in model.file.failures
        if Key.of(each) not in entries
        and (choices is None or any(choice.kernel.name == each.kernel for choice in choices))
        and (workers is None or each.device in workers)
    ]
    gaps = "; ".join(f"{', '.join(dict.fromkeys(names))}: {why}" for why, names in left_out.items())
    if not entries and not failures:
        held = ", ".join(dict.fromkeys(f"{e.kernel} on {e.device}" for e in model.file.entries))
        unmatched = f"--kernels and --workers match none of the model's entries ({held})"
        raise InputError(f"nothing to time here: {gaps or unmatched}")
    if gaps:
        _warn(f"left out {gaps}")
    _warn_of_changes(model.file.fingerprint, fingerprint(machine))
    avoid = frozenset(
        (target.key, shape)
        for targets in groups.values()
        for target in targets
        for shape in _to_avoid(target, _sampled_shapes(samples, entries[target.key]))
    )
    plans = [
        Plan(
            machine=load.machine(blas, machine),
            targets=tuple(targets),
            seed=seed + _FRESH,
            avoid=avoid,
        )
        for load, targets in groups.items()
    ]
    return ValidationPlan(taking_turns(plans) if plans else None, entries, failures)


def time_fresh_shapes(
    plan: Plan, budget: Budget, *, quiet: bool
) -> tuple[Readings, dict[Key, Fault]]:
    """The samples, and the targets that failed."""
    progress, batches = ProgressBar(budget, quiet=quiet), []

    def sink(batch: SampleBatch) -> None:
        batches.append(batch)
        progress.count(len(batch))

    with progress.shown():
        progress.begin("measuring")
        deadline = budget.measuring_deadline()
        options = MeasurementOptions(
            clock=time.perf_counter, deadline=deadline, sink=sink, origin=budget.origin
        )
        found = measure(plan, options)
    readings = read(plan, batches, found)
    faults = faults_of(plan, readings, found)
    for key, raised in found.raised.items():
        if key not in faults:
            _warn(f"{key}: {len(raised)} shape(s) were left out; the first, {raised[0]}")
    return readings, faults


def run_validation(planned: ValidationPlan, budget: Budget, *, quiet: bool) -> list[Validation]:
    results = [
        _failed(Key.of(each), f"in the calibration, {each.reason}") for each in planned.failures
    ]
    if planned.plan is None:
        return results
    readings, faults = time_fresh_shapes(planned.plan, budget, quiet=quiet)
    if faults.keys() >= planned.entries.keys():
        reasons = "; ".join(f"{key}: {fault.reason}" for key, fault in faults.items())
        raise MeasurementError(f"nothing could be timed: {reasons}")
    for key, entry in planned.entries.items():
        if key in faults:
            results.append(_failed(key, faults[key].reason))
        else:
            results.append(validate_entry(entry, readings.table(key), preemption(readings.of(key))))
    return results


def program_choice(
    model: Model, names: KernelNames | None, command: str | Sequence[str], time_pattern: str | None
) -> Choice:
    """The program as the kernel that is named, or as the model's only one that is not built in."""
    own = list(dict.fromkeys(e.kernel for e in model.file.entries if built_in(e) is None))
    given = own if names is None else [names] if isinstance(names, str | Codelet) else list(names)
    if len(given) != 1 or given[0] not in own:
        advice = f"give --kernels with one of {', '.join(own)}" if own else "it has none"
        raise InputError(f"--command is the program of one of the model's own kernels; {advice}")
    entries = [entry for entry in model.file.entries if entry.kernel == given[0]]
    # The sizes are taken from the entries later, so any will do here.
    ranges: dict[str, str | list[str]] = {dim: "1" for entry in entries for dim in entry.dims}
    for flag in dict.fromkeys(flag for entry in entries for flag in entry.variant):
        ranges[flag] = [entry.variant[flag] for entry in entries if flag in entry.variant]
    words = command.split() if isinstance(command, str) else list(map(str, command))
    if unknown := [name for name in placeholders(words) if name not in (*ranges, THREADS)]:
        raise InputError(f"command: {given[0]} has no {{{unknown[0]}}}, only {', '.join(ranges)}")
    return Choice(command_codelet(given[0], command, ranges, time_pattern), {})


def _chosen(model: Model, choices: Sequence[Choice] | None) -> list[tuple[Entry, Codelet | None]]:
    """A kernel that is named without a variant stands for all of its entries."""
    if choices is None:
        return [(entry, built_in(entry)) for entry in model.file.entries]
    chosen: list[tuple[Entry, Codelet | None]] = []
    for entry in model.file.entries:
        own = [each for each in choices if each.kernel.name == entry.kernel]
        if own and any(
            not each.explicit or each.flags == _flags(entry, each.kernel) for each in own
        ):
            chosen.append((entry, own[0].kernel))
    return chosen


def _flags(entry: Entry, kernel: Codelet) -> dict[str, str]:
    values = {flag: entry.variant.get(flag, allowed[0]) for flag, allowed in kernel.flags.items()}
    return {flag: kernel.spellings.get(value, value) for flag, value in values.items()}


def _target(
    entry: Entry, kernel: Codelet | None, worker: WorkerSpec | None, sampled: Collection[Shape]
) -> Target | str:
    """The target that times this entry, or why there is none."""
    if worker is None:
        is_library = entry.device.startswith("cpu-")
        advice = f" (give --blas {entry.device[4:]}=PATH; perfcal devices lists the installed ones)"
        return "no such device here" + (advice if is_library else "")
    if kernel is None:
        return "not built in (give --kernels FILE.py:NAME, or --command, as before)"
    if set(entry.dims) != set(kernel.dims):
        return "the model has other dimensions than the kernel"
    then = entry.conditions
    used = RecordedUse(leading_dimension=then.leading_dimension, increment=then.increment or 1)
    for target in targets_of(Choice(kernel, _flags(entry, kernel), recorded=used), worker):
        code = dict(target.key.variant).get(IMPLEMENTATION_FLAG)
        if code == entry.variant.get(IMPLEMENTATION_FLAG):
            return dataclasses.replace(
                target,
                key=Key.make(entry.kernel, entry.device, dict(target.key.variant)),
                axes=_axes(entry, target, worker, sampled),
                cache="cold" if then.cold_shares else then.cache or "cold",
                cold_shares=then.cold_shares or None,
                choices=tuple(entry.choices),
            )
    return "no such implementation for that device"


def _busy(entry: Entry, worker: WorkerSpec, machine: Machine) -> int:
    """As many workers as were busy then, or as many as there are now."""
    present = sum(each.device == worker.device for each in machine.workers)
    wanted, cpus = entry.conditions.busy_workers or 1, entry.conditions.cpus
    if not worker.is_accelerator:
        threads = entry.conditions.threads or 1
        present = max(present // threads, 1)
        wanted = min(wanted, max(len(cpus) // threads, 1)) if cpus else wanted  # of its own class
    if wanted > present:
        _warn(f"{entry.device} was measured with {wanted} busy workers, and has {present} here")
    return min(wanted, present)


def _sampled_shapes(samples: pd.DataFrame, entry: Entry) -> set[Shape]:
    if not set(entry.dims) <= set(samples):
        return set()
    shapes = samples.loc[rows_of(samples, [entry]), list(entry.dims)].dropna().astype(int)
    return set(shapes.itertuples(index=False, name=None))


def _axes(
    entry: Entry, target: Target, worker: WorkerSpec, sampled: Collection[Shape]
) -> tuple[Axis, ...]:
    """The measured ranges. A user's dimension that took a few values alone keeps to those."""
    axes = []
    for dim in target.kernel.dims:
        values = sorted({shape[entry.dims.index(dim)] for shape in sampled})
        is_listed = not target.is_built_in and 0 < len(values) <= min(
            _MOST_LISTED, len(sampled) / 2
        )
        listed = entry.choices.get(dim) or (values if is_listed else ())
        axes.append(Axis(*entry.range[dim], tuple(map(int, listed))))
    if entry.source == "measured" or not target.is_built_in:
        return tuple(axes)
    # A model from elsewhere may claim sizes that do not fit here, or all sizes.
    largest = max(axis.high for axis in axes) if entry.samples else KINDS[worker.kind].max_size
    limit = fitting_size(target, capacity(worker) / 4, max(largest, 1))
    return tuple(Axis(min(axis.low, limit), min(axis.high, limit)) for axis in axes)


def _to_avoid(target: Target, sampled: Collection[Shape]) -> Collection[Shape]:
    """The shapes that the model was fitted to, unless so few exist that they must serve again."""
    possible = math.prod(len(axis.values) or axis.high - axis.low + 1 for axis in target.axes)
    return sampled if len(sampled) <= possible / 2 else ()


def _warn_of_changes(then: Fingerprint, now: Fingerprint) -> None:
    if changes := hardware_changes(then, now) + library_changes(then, now):
        _warn(f"the model is of other hardware or libraries: {'; '.join(changes)}")


def _warn(message: str) -> None:
    warnings.warn(message, ModelWarning, stacklevel=2)


Verdict = Literal["ok", "slower", "faster", "wrong shape", "failed"]

#: Errors of shape below these are ordinary between two runs on one machine.
_USUAL = Spread(median=0.05, p95=0.25)
#: A model that is worse than this is not excused by having said so.
_POOR = Spread(median=0.15, p95=0.75)
_NONE = Spread(median=0, p95=0)


class Validation(Record, frozen=True, kw_only=True):
    """How one entry fares on fresh shapes. Errors and noise are fractions."""

    kernel: str
    device: str
    variant: dict[str, str]
    median_error: float
    p95_error: float
    noise_floor: float | None = None  # the median error that a perfect model would score
    noise: float | None = None  # the same figure under its short name, and its 95th percentile
    p95_noise: float | None = None
    ratio: float  # the median of measured over predicted time
    shape_error: float  # the median error once predictions are multiplied by `ratio`
    p95_shape_error: float
    coverage: float  # the share of single timings inside the model's 90% interval
    samples: int
    shapes: int
    verdict: Verdict
    failure: str | None = None  # why, for the verdict `failed`


def validate_entry(entry: Entry, rows: pd.DataFrame, load: float = 1.0) -> Validation:
    """`rows` are fresh samples of this entry, in the columns of `samples.csv`.

    load: their time on the clock over their time on the core.
    """
    estimate = Cost(entry).estimate({dim: rows[dim].to_numpy(float) for dim in entry.dims})
    seconds, raw = rows.time_s.to_numpy(float), single_calls(rows)
    if load > SHARED:
        # Other processes interrupt long calls more often than short ones, but slow all work alike.
        seconds = raw = seconds * load
    medians = shape_medians([rows[dim] for dim in entry.dims], seconds / estimate.seconds)
    ratios, floor = medians.seconds, noise_floor(seconds, medians.shape_of)
    ratio = float(np.median(ratios))
    error, rest = spread(1 / ratios - 1), spread(ratio / ratios - 1)
    return Validation(
        kernel=entry.kernel,
        device=entry.device,
        variant=entry.variant,
        median_error=error.median,
        p95_error=error.p95,
        noise=floor.median if floor else None,
        p95_noise=floor.p95 if floor else None,
        noise_floor=floor.median if floor else None,
        ratio=ratio,
        shape_error=rest.median,
        p95_shape_error=rest.p95,
        coverage=float(np.mean((raw >= estimate.low) & (raw <= estimate.high))),
        samples=len(rows),
        shapes=len(ratios),
        verdict=_verdict(ratios, rest, entry.error, floor),
    )


def _verdict(ratios: Floats, rest: Spread, error: Spread | None, noise: Spread | None) -> Verdict:
    """The shape is wrong only if its error exceeds twice the fit's error and twice the floor."""
    error, noise = error or _NONE, noise or _NONE
    median = max(_USUAL.median, min(2 * error.median, _POOR.median), 2 * noise.median)
    p95 = max(_USUAL.p95, min(2 * error.p95, _POOR.p95), 2 * noise.p95)
    if rest.median > median or rest.p95 > p95:
        return "wrong shape"
    interval = ratio_interval(np.log(ratios).tolist(), RUN_TO_RUN, trim=0.25)
    if interval.significant:
        return "slower" if interval.ratio > 1 else "faster"
    return "ok"


def _failed(key: Key, reason: str) -> Validation:
    """The errors are infinite, so that a program's own limit on them is exceeded too."""
    return Validation(
        kernel=key.kernel,
        device=key.device,
        variant=dict(key.variant),
        median_error=math.inf,
        p95_error=math.inf,
        ratio=math.inf,
        shape_error=math.inf,
        p95_shape_error=math.inf,
        coverage=0.0,
        samples=0,
        shapes=0,
        verdict="failed",
        failure=reason,
    )
