"""`calibrate --cover`: adds the shapes that a folder's entries extrapolate to.

The shapes are timed under each entry's own conditions, and the entry is fitted again to its earlier
samples together with the new ones.
"""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
from msgspec.structs import replace

from perfcal.calibration.budget import Budget
from perfcal.calibration.campaign import Calibration, CalibrationRun
from perfcal.calibration.fitting import fit_all
from perfcal.calibration.progress import ProgressBar
from perfcal.calibration.results import Results, conclude
from perfcal.calibration.settings import Settings
from perfcal.calibration.validation import plan_validation
from perfcal.measure.design import nearest_valid
from perfcal.measure.kernel_spec import Choice
from perfcal.measure.measurement import Measurement
from perfcal.measure.records import Plan, SampleBatch
from perfcal.prediction.calls import predict
from perfcal.prediction.gaps import Gap, budget_for, find_gaps, unmeasurable
from perfcal.prediction.mix import extrapolated_calls, predict_mix, read_mix
from perfcal.record.calls import RecordedCalls
from perfcal.samples.columns import Source
from perfcal.samples.table import join_tables, read_samples, rows_of
from perfcal.units import counted
from perfcal_runtime.devices.fingerprints import library_changes
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.schema import Entry, Key
from perfcal_runtime.simulation.guesses import ExtrapolatedCall


class CoveringRun(CalibrationRun):
    """`cover` has calls such as `dgemm m=4000 n=4000 k=8`, and tables of calls."""

    def __init__(
        self,
        out: Path,
        settings: Settings,
        cover: Sequence[Source],
        devices: Sequence[str],
        *,
        blas: Mapping[str, str] | None,
        resume: bool,
    ) -> None:
        self._earlier = load_model(out)
        calls = [call for each in cover for call in _calls(self._earlier, each, devices)]
        self._gaps = _measurable_gaps(self._earlier, calls)
        self._covering = _plan(self._earlier, self._gaps, blas, settings.seed or 0)
        settings = replace(settings, budget=settings.budget or budget_for(self._gaps))
        choices = [Choice(each.kernel, each.flags) for each in self._covering.targets]
        super().__init__(out, settings, choices, blas=blas, resume=resume)

    def run(
        self, started: float, calls: RecordedCalls | None, *, report: bool, quiet: bool
    ) -> Calibration:
        model = super().run(started, calls, report=report, quiet=quiet)
        if left := sum(_still_extrapolated(model, gap) for gap in self._gaps):
            message = (
                f"the budget did not reach {counted(left, 'shape')}; run this again with a "
                f"--budget above {self._settings.budget:g}"
            )
            warnings.warn(message, ModelWarning, stacklevel=2)
        return model

    def _make_plan(
        self, settings: Settings, choices: Sequence[Choice], blas: Mapping[str, str] | None
    ) -> Plan:
        return self._covering

    def _conclude(
        self,
        batches: Sequence[SampleBatch],
        found: Measurement,
        progress: ProgressBar,
        budget: Budget,
    ) -> Results:
        progress.begin("fitting")
        deadline = budget.fitting_deadline(sum(map(len, batches)))
        samples, file = read_samples(self._out), self._earlier.file
        earlier = {Key.of(entry): entry for entry in file.entries}

        def kept(keys: Sequence[Key]) -> pd.DataFrame:
            rows = samples[rows_of(samples, [earlier[key] for key in keys if key in earlier])]
            return rows.dropna(axis=1, how="all")

        def fit(tables: Mapping[Key, pd.DataFrame]) -> list[Entry]:
            joined = {key: join_tables(kept([key]), table) for key, table in tables.items()}
            return fit_all(self._plan, joined, deadline)

        for entry in (gap.entry for gap in self._gaps if Key.of(gap.entry) in found.conditions):
            # Blended samples are called by the mode that they are nearer to, and `busy_workers`
            # counts other classes too. The new samples share both with the earlier ones.
            then, now = entry.conditions, found.conditions[Key.of(entry)]
            same = replace(now, cache=then.cache, busy_workers=then.busy_workers)
            found.conditions[Key.of(entry)] = same
        results = conclude(self._plan, batches, found, fit)
        entries = tuple(_with_mean_of(earlier.get(Key.of(e)), e) for e in results.file.entries)
        # The classes and the links stay as the whole calibration found them.
        return dataclasses.replace(
            results,
            file=replace(results.file, entries=entries, devices=file.devices, links=()),
            table=join_tables(kept(list(map(Key.of, entries))), results.table),
        )


def _with_mean_of(earlier: Entry | None, entry: Entry) -> Entry:
    """A few long calls say less about the tail of all timings than the earlier samples did."""
    return replace(entry, mean_over_median=earlier.mean_over_median) if earlier else entry


def _calls(model: Model, source: Source, devices: Sequence[str]) -> list[ExtrapolatedCall]:
    """The extrapolated calls that one call or one table stands for, on these classes or on all."""
    entries, names = model.file.entries, [each.name for each in model.file.devices]
    if unknown := [name for name in devices if name not in names]:
        raise InputError(f"there is no device class {unknown[0]!r}; choose from {', '.join(names)}")
    if isinstance(source, str) and "=" in source and not os.path.lexists(source):
        kernel, *words = source.split()
        if "=" in kernel or not all("=" in word for word in words):
            raise InputError(f"cover: write a call as in 'dgemm m=4000 n=4000 k=8', not {source!r}")
        call = dict(word.split("=", 1) for word in words)
        results = [each for each in predict(model, kernel, call) if each.extrapolated]
        return [each.as_call(0.0) for each in results if each.device in (devices or names)]
    own = {entry.kernel for entry in entries}
    mix = read_mix(source, entries, own.pop() if len(own) == 1 else None)
    by_device = ([entry for entry in entries if entry.device == name] for name in devices or names)
    return [call for some in by_device for call in extrapolated_calls(predict_mix(mix, some))]


def _measurable_gaps(model: Model, calls: Sequence[ExtrapolatedCall]) -> list[Gap]:
    gaps, refusals = [], []
    for gap in find_gaps(model, calls):
        if cause := unmeasurable(model, gap):
            refusals.append(f"{Key.of(gap.entry)}: {cause}")
        else:
            gaps.append(gap)
    if not gaps:
        nothing = f"{model.folder} extrapolates to none of these calls, so there is nothing to time"
        raise InputError(f"cover: {'; '.join(refusals) or nothing}")
    for refusal in refusals:
        warnings.warn(f"left out {refusal}", ModelWarning, stacklevel=2)
    return gaps


def _plan(model: Model, gaps: Sequence[Gap], blas: Mapping[str, str] | None, seed: int) -> Plan:
    """A validation's plan, whose targets reach out to the gaps and spend their time there."""
    by_key = {Key.of(gap.entry): gap for gap in gaps}
    entries = tuple(map(_reaching, gaps))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the model is of other hardware")  # refused below
        reaching = Model(replace(model.file, entries=entries, failures=()))
        plan = plan_validation(reaching, None, blas=blas).plan
    assert plan is not None
    if changes := library_changes(model.file.fingerprint, plan.fingerprint):
        raise InputError(
            f"cover: {'; '.join(changes)}, so new samples cannot join those in {model.folder}; "
            "give the same --blas as before, or calibrate again"
        )
    targets = []
    for target in plan.targets:
        gap = by_key[target.key]
        order = [gap.entry.dims.index(dim) for dim in target.kernel.dims]
        shapes = [tuple(shape[at] for at in order) for shape in gap.shapes]
        if target.key not in map(Key.of, model.file.entries):
            # A new variant takes over from its stand-in, so it must reach as far.
            corner = nearest_valid(target, [gap.entry.range[dim][1] for dim in target.kernel.dims])
            shapes = list(dict.fromkeys([*shapes, *filter(None, [corner])]))
        focus = tuple((shape, 1 / len(shapes)) for shape in shapes)
        targets.append(dataclasses.replace(target, focus=focus, weight=gap.budget))
    return dataclasses.replace(plan, targets=tuple(targets), seed=seed)


def _reaching(gap: Gap) -> Entry:
    entry = gap.entry
    columns = zip(entry.dims, zip(*gap.shapes, strict=True), strict=True)
    reached = {dim: (*entry.range[dim], *sizes) for dim, sizes in columns}
    return replace(entry, range={dim: (min(ends), max(ends)) for dim, ends in reached.items()})


def _still_extrapolated(model: Model, gap: Gap) -> int:
    entry = gap.entry
    sizes = dict(zip(entry.dims, zip(*gap.shapes, strict=True), strict=True))
    call = {**sizes, **entry.variant}
    return int(model.estimate(entry.kernel, device=entry.device, **call).extrapolated.sum())
