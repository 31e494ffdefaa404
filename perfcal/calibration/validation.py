"""Validation: timing fresh shapes under an entry's own conditions, and comparing with its model."""

from __future__ import annotations

import dataclasses
import math
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from perfcal.calibration.progress import ProgressBar
from perfcal.calibration.results import faults
from perfcal.errors import MeasurementError
from perfcal.fit.linear import spread
from perfcal.fit.timings import round_noise
from perfcal.measure.kernel_spec import Choice
from perfcal.measure.plan import size_limits, targets_of
from perfcal.measure.quality import SHARED
from perfcal.measure.records import Cache, Plan, Sample, Target
from perfcal.measure.survey import MEASURING_PART, survey
from perfcal.measure.table import SECONDS_PER_SAMPLE, Readings
from perfcal.samples.table import read_samples, rows_of, shape_medians
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet, Shape
from perfcal_runtime.devices import fingerprint, plan_workers
from perfcal_runtime.devices.base import Machine, WorkerSpec
from perfcal_runtime.devices.fingerprints import Fingerprint, hardware_changes, library_changes
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model
from perfcal_runtime.models.model import Cost
from perfcal_runtime.models.schema import Entry, Key, Spread
from perfcal_runtime.records import Record

#: Keeps the shapes apart from those of a calibration with the same seed.
_FRESH = 2**60


@dataclass
class _ConditionGroup:
    """Entries whose conditions can all hold at once."""

    cache: Cache
    threads: int | None = None  # of its CPU workers
    counts: dict[str, int] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    def admit(self, target: Target, cache: Cache, threads: int | None, count: int) -> bool:
        device = target.key.device
        same_threads = None in (threads, self.threads) or threads == self.threads
        if cache != self.cache or not same_threads or self.counts.get(device, count) != count:
            return False
        self.threads = self.threads or threads
        self.counts[device] = count
        self.targets.append(target)
        return True


def plan_validation(
    model: Model,
    choices: Sequence[Choice] | None,
    *,
    workers: Mapping[str, int] | None,
    blas: Mapping[str, str] | None,
    seed: int,
    tiles: bool,
) -> tuple[list[Plan], dict[Key, Entry]]:
    """The plans, and the entry behind each target. One warning names the entries left out."""
    machine = plan_workers(workers, blas=blas)
    entries: dict[Key, Entry] = {}
    left_out: dict[str, list[str]] = defaultdict(list)
    sittings: list[_ConditionGroup] = []
    for entry, kernel in _chosen(model, choices):
        worker = next((each for each in machine.workers if each.device == entry.device), None)
        target = _target(entry, kernel, worker)
        if isinstance(target, str):
            if worker is not None or workers is None:
                left_out[target].append(f"{entry.kernel} on {entry.device}")
            continue
        assert worker is not None
        entries[target.key] = entry
        cache = entry.conditions.cache or "cold"
        threads = (entry.conditions.threads or 1) if worker.kind == "cpu" else None
        count = (workers or {}).get(entry.device) or _busy(entry, worker, machine)
        if not any(each.admit(target, cache, threads, count) for each in sittings):
            sittings.append(_ConditionGroup(cache, threads, {entry.device: count}, [target]))
    gaps = "; ".join(f"{', '.join(dict.fromkeys(names))}: {why}" for why, names in left_out.items())
    if not entries:
        held = ", ".join(dict.fromkeys(f"{e.kernel} on {e.device}" for e in model.file.entries))
        unmatched = f"--kernels and --workers match none of the model's entries ({held})"
        raise InputError(f"nothing to time here: {gaps or unmatched}")
    if gaps:
        _warn(f"left out {gaps}")
    _warn_of_changes(model.file.fingerprint, fingerprint(machine))
    avoid = _sampled(model, entries)
    plans = [
        Plan(
            machine=plan_workers(each.counts, blas=blas, threads=each.threads or 1),
            targets=tuple(each.targets),
            cache=each.cache,
            seed=seed + _FRESH,
            tiles=tiles,
            avoid=avoid,
        )
        for each in sittings
    ]
    return plans, entries


def _chosen(model: Model, choices: Sequence[Choice] | None) -> list[tuple[Entry, Codelet | None]]:
    """A kernel that is named without a variant stands for all of its entries."""
    if choices is None:
        return [(entry, kernels.find(entry.kernel)) for entry in model.file.entries]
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


def _target(entry: Entry, kernel: Codelet | None, worker: WorkerSpec | None) -> Target | str:
    """The target that times this entry, or why there is none."""
    if worker is None:
        is_library = entry.device.startswith("cpu-")
        return "no such device here" + (" (give --blas as before)" if is_library else "")
    if kernel is None:
        return "not built in (give --kernels FILE.py:NAME as before)"
    if set(entry.dims) != set(kernel.dims):
        return "the model has other dimensions than the kernel"
    for target in targets_of(Choice(kernel, _flags(entry, kernel)), worker):
        code = dict(target.key.variant).get(IMPLEMENTATION_FLAG)
        if code == entry.variant.get(IMPLEMENTATION_FLAG):
            ranges = [entry.range[dim] for dim in kernel.dims]
            # A model that was never sampled claims all sizes.
            largest = max(1, *(high for _, high in ranges)) if entry.samples else None
            limit = size_limits([target], worker, largest, insist=False)[target]
            bounds = tuple((min(low, limit), min(high, limit)) for low, high in ranges)
            return dataclasses.replace(target, bounds=bounds)
    return "no such implementation for that device"


def _busy(entry: Entry, worker: WorkerSpec, machine: Machine) -> int:
    """As many workers as were busy then, or as many as there are now."""
    classes = Counter(each.device for each in machine.workers if each.kind == worker.kind)
    present = classes[worker.device]
    if worker.kind == "cpu":
        present = max(classes.total() // (entry.conditions.threads or 1), 1)
    wanted = entry.conditions.busy_workers or 1
    if wanted > present:
        _warn(f"{entry.device} was measured with {wanted} busy workers, and has {present} here")
    return min(wanted, present)


def _sampled(model: Model, entries: Mapping[Key, Entry]) -> frozenset[tuple[Key, Shape]]:
    """The shapes that the model was fitted to, unless so few exist that they must serve again."""
    if model.folder is None:
        return frozenset()
    samples = read_samples(model.folder)
    seen: set[tuple[Key, Shape]] = set()
    for key, entry in entries.items():
        rows = samples[rows_of(samples, [entry])]
        possible = math.prod(high - low + 1 for low, high in entry.range.values())
        if len(rows) and entry.shapes <= possible / 2:
            shapes = rows[list(entry.dims)].drop_duplicates().astype(int)
            seen.update((key, shape) for shape in shapes.itertuples(index=False, name=None))
    return frozenset(seen)


def _warn_of_changes(then: Fingerprint, now: Fingerprint) -> None:
    if changes := hardware_changes(then, now) + library_changes(then, now):
        _warn(f"the model is of other hardware or libraries: {'; '.join(changes)}")


def _warn(message: str) -> None:
    warnings.warn(message, ModelWarning, stacklevel=2)


def time_fresh_shapes(
    plans: list[Plan], *, budget: float, started: float, quiet: bool
) -> dict[Key, pd.DataFrame]:
    """The samples of each target. `started` is when the budget began, by `time.perf_counter`."""
    meter = ProgressBar(budget, started, time.perf_counter, quiet=quiet)
    tables: dict[Key, pd.DataFrame] = {}
    failed: dict[Key, str] = {}
    with meter.shown():
        for index, plan in enumerate(plans):
            part = len(plan.targets) / sum(len(each.targets) for each in plans[index:])
            seconds = part * (started + budget - time.perf_counter())
            found, lost = _time(plan, seconds, MEASURING_PART * budget / len(plans), meter)
            tables |= found
            failed |= lost
    reasons = "; ".join(f"{key}: {why}" for key, why in failed.items())
    if not tables:
        raise MeasurementError(f"nothing could be timed: {reasons}")
    if failed:
        warnings.warn(f"left out {reasons}", ModelWarning, stacklevel=2)
    return tables


def _time(
    plan: Plan, seconds: float, at_least: float, meter: ProgressBar
) -> tuple[dict[Key, pd.DataFrame], Mapping[Key, str]]:
    samples: list[Sample] = []

    def sink(sample: Sample) -> None:
        samples.append(sample)
        meter.count()

    def reserve() -> float:
        return 0.02 * len(plan.targets) + SECONDS_PER_SAMPLE * len(samples)

    findings = survey(
        plan,
        seconds=seconds,
        sink=sink,
        clock=time.perf_counter,
        reserve=reserve,
        at_least=at_least,
        links=False,
    )
    readings = Readings(samples)
    failed = faults(plan, readings, findings)
    rows = {each.key: readings.of(each.key) for each in plan.targets if each.key not in failed}
    conditions = findings.conditions
    return {
        k: readings.table(own.index[own.settled], conditions) for k, own in rows.items()
    }, failed


Verdict = Literal["ok", "slower", "faster", "wrong shape"]

#: Differences below these are ordinary between two runs on one machine.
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
    noise: float | None
    p95_noise: float | None
    ratio: float  # the median of measured over predicted time
    shape_error: float  # the median error once predictions are multiplied by `ratio`
    p95_shape_error: float
    coverage: float  # the share of single timings inside the model's 90% interval
    samples: int
    shapes: int
    verdict: Verdict


def validate_entry(entry: Entry, rows: pd.DataFrame) -> Validation:
    """`rows` are fresh samples of this entry, in the columns of `samples.csv`."""
    estimate = Cost(entry).estimate({dim: rows[dim].to_numpy(float) for dim in entry.dims})
    seconds, raw = rows.time_s.to_numpy(float), rows.raw_s.to_numpy(float)
    if (load := raw.sum() / seconds.sum()) > SHARED:
        # Other processes interrupt long calls more often than short ones, but slow all work alike.
        seconds = seconds * load
    medians = shape_medians([rows[dim] for dim in entry.dims], seconds / estimate.seconds)
    ratios, shape_of = medians.seconds, medians.shape_of
    ratio = float(np.median(ratios))
    error, rest = spread(1 / ratios - 1), spread(ratio / ratios - 1)
    noise = round_noise(seconds, shape_of, rows["round"].to_numpy(float))
    return Validation(
        kernel=entry.kernel,
        device=entry.device,
        variant=entry.variant,
        median_error=error.median,
        p95_error=error.p95,
        noise=noise.median if noise else None,
        p95_noise=noise.p95 if noise else None,
        ratio=ratio,
        shape_error=rest.median,
        p95_shape_error=rest.p95,
        coverage=float(np.mean((raw >= estimate.low) & (raw <= estimate.high))),
        samples=len(rows),
        shapes=len(ratios),
        verdict=_verdict(ratio, rest, entry.error, noise),
    )


def _verdict(ratio: float, rest: Spread, error: Spread | None, noise: Spread | None) -> Verdict:
    """Twice the fit's own `error`, or twice today's `noise`, is no news."""
    error, noise = error or _NONE, noise or _NONE
    median = max(_USUAL.median, min(2 * error.median, _POOR.median), 2 * noise.median)
    p95 = max(_USUAL.p95, min(2 * error.p95, _POOR.p95), 2 * noise.p95)
    if rest.median > median or rest.p95 > p95:
        return "wrong shape"
    if max(ratio, 1 / ratio) - 1 > max(_USUAL.median, rest.median):
        return "slower" if ratio > 1 else "faster"
    return "ok"
