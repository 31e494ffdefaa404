"""One calibration into a folder: its checks, its journal, its budget and its files."""

from __future__ import annotations

import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
from msgspec.structs import replace

from perfcal.calibration.application import describe_conditions
from perfcal.calibration.budget import Budget
from perfcal.calibration.checkpoint import Journal, find_resumable, header_of
from perfcal.calibration.fitting import fit_all, trial_error
from perfcal.calibration.planning import make_plan, require_known_dims
from perfcal.calibration.progress import ProgressBar
from perfcal.calibration.results import UNUSABLE, Results, conclude
from perfcal.calibration.settings import DEFAULT_BUDGET, Settings
from perfcal.formats.folder import MODEL, publish, require_compatible
from perfcal.measure.command import warn_of_thread_dimensions
from perfcal.measure.kernel_spec import Choice, choose
from perfcal.measure.measurement import Measurement, MeasurementOptions, measure
from perfcal.measure.records import Plan, SampleBatch
from perfcal.messages import MeasurementError
from perfcal.record.calls import RecordedCalls
from perfcal.report.page import require_page
from perfcal.report.writing import write_report
from perfcal.samples.table import format_samples
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.schema import Entry, FailedKernel, Key, ModelFile
from perfcal_runtime.publishing import (
    ANY_FILE,
    require_writable,
    write_files,
)


@dataclass(frozen=True, kw_only=True)
class NodeResult:
    name: str
    host: str
    cpus: tuple[int, ...]
    device: str
    samples: int
    lag: float | None  # of a slow node: how much longer it takes than its class, as a fraction
    problem: str | None  # why its part is not finished


class Calibration(Model):
    """The model of a folder, with what was just `measured` or `failed`, and the `report`'s path."""

    measured: tuple[Entry, ...] = ()
    failed: tuple[FailedKernel, ...] = ()  # the kernels that got no new model, and why
    report: Path | None = None
    nodes: tuple[NodeResult, ...] = ()  # of a cluster


def report_folder(out: Path) -> Path:
    """`reports/NAME` for `calibrations/NAME`, and otherwise inside the folder."""
    if out.name in ("", "..") or not out.parent.name:
        out = out.resolve()
    is_usual = out.parent.name == "calibrations"
    return out.parent.parent / "reports" / out.name if is_usual else out / "report"


class CalibrationRun:
    """A calibration of this machine. The constructor checks the input, and `run` does the work."""

    def __init__(
        self,
        out: Path,
        settings: Settings,
        choices: Sequence[Choice] | None,
        *,
        blas: Mapping[str, str] | None,
        resume: bool,
    ) -> None:
        require_writable(out)
        # The header and the report cover the folder's earlier entries too.
        earlier = load_model(out).file.entries if (out / MODEL).exists() else ()
        self._kept = [Key.of(entry) for entry in earlier]
        planner = partial(self._make_plan, blas=blas)
        self._out, self._resume = out, resume
        self._journal: Journal | None = None
        if found := resume and find_resumable(out, settings, choices, planner):
            self._journal, self._settings, self._plan = found
        else:
            self._settings = settings
            choices = choices or choose(None, None)
            require_known_dims(settings, choices)
            self._plan = planner(settings, choices)

    def run(
        self, started: float, calls: RecordedCalls | None, *, report: bool, quiet: bool
    ) -> Calibration:
        """`started` is the reading of `time.perf_counter` that the budget counts from."""
        with closing(self._open_journal(calls, report)) as journal:
            dims = {target.key: target.kernel.dims for target in self._plan.targets}
            batches = [each for each in journal.samples() if dims.get(each.key) == each.dims]
            budget = Budget(self._settings.budget or DEFAULT_BUDGET, started, self._spent(batches))
            budget.plan_outputs(self._plan.targets, self._kept, report=report)
            progress = ProgressBar(budget, quiet=quiet)
            self._introduce(progress, sum(map(len, batches)))
            with progress.shown():
                try:
                    results = self._measure(journal, batches, progress, budget)
                except KeyboardInterrupt:
                    progress.say(
                        f"Interrupted. {journal.path} keeps the samples; add --resume to go on."
                    )
                    raise
                model = self._publish(results, journal, calls)
                if report:
                    progress.begin("writing the report")
                    folder, count = report_folder(self._out), progress.count_figures
                    model.report = write_report(model, out=folder, progress=count)
        return model

    def _make_plan(
        self, settings: Settings, choices: Sequence[Choice], blas: Mapping[str, str] | None
    ) -> Plan:
        return make_plan(settings, choices, blas)

    def _spent(self, batches: Sequence[SampleBatch]) -> float:
        """The part of the budget that these samples of an earlier attempt have taken."""
        return max((batch.at_s[-1] for batch in batches), default=0.0)

    def _retire(self, journal: Journal) -> None:
        journal.remove()

    def _open_journal(self, calls: RecordedCalls | None, report: bool) -> Journal:
        try:
            require_compatible(self._out, self._plan.fingerprint, calls)
            if report:
                require_page(report_folder(self._out))
        except BaseException:
            if self._journal is not None:
                self._journal.close()
            raise
        return self._journal or Journal.create(self._out, header_of(self._plan, self._settings))

    def _introduce(self, progress: ProgressBar, recalled: int) -> None:
        machine = self._plan.machine
        if machine.no_gpu_reason:
            progress.say(f"No GPU: {machine.no_gpu_reason}. Calibrating the CPU.")
        if self._journal is not None:
            progress.say(f"Resuming with {recalled} samples.")
        elif self._resume:
            progress.say(f"{self._out} holds no interrupted calibration. Starting afresh.")
        for line in describe_conditions(self._plan) if self._settings.has_shapes else ():
            progress.say(line)
        warn_of_thread_dimensions(self._plan)
        progress.samples = recalled

    def _measure(
        self, journal: Journal, batches: list[SampleBatch], progress: ProgressBar, budget: Budget
    ) -> Results:
        def sink(batch: SampleBatch) -> None:
            journal.append(batch)
            batches.append(batch)
            progress.count(len(batch))

        progress.begin("measuring")
        options = MeasurementOptions(
            clock=time.perf_counter,
            deadline=budget.measuring_deadline(),
            sink=sink,
            origin=budget.origin,
            earlier=tuple(batches),
            trial_fit=trial_error,
            overheads=True,
        )
        found = measure(self._plan, options)
        return self._conclude(batches, found, progress, budget)

    def _conclude(
        self,
        batches: Sequence[SampleBatch],
        found: Measurement,
        progress: ProgressBar,
        budget: Budget,
    ) -> Results:
        progress.begin("fitting")
        deadline = budget.fitting_deadline(sum(map(len, batches)))
        return conclude(self._plan, batches, found, partial(fit_all, self._plan, deadline=deadline))

    def _publish(
        self, results: Results, journal: Journal, calls: RecordedCalls | None
    ) -> Calibration:
        file = replace(results.file, label=self._settings.label or "")
        reasons = [f"{Key.of(each)}: {each.reason}" for each in file.failures]
        try:
            if not file.entries:
                reasons += self._keep_failures(file, results.table, journal)
            else:
                model = Calibration(publish(self._out, file, results.table, calls).file, self._out)
        except InputError as error:
            raise InputError(f"{error}. {journal.path} keeps the samples for --resume") from error
        self._retire(journal)
        if not file.entries:
            raise MeasurementError("no model was written: " + "; ".join(reasons))
        for reason in reasons:
            warnings.warn(f"no new model of {reason}", ModelWarning, stacklevel=2)
        model.measured, model.failed = file.entries, file.failures
        return model

    def _keep_failures(self, file: ModelFile, table: pd.DataFrame, journal: Journal) -> list[str]:
        """Where no kernel succeeded, save the faults and the samples, and say where those are."""
        if any(each.code != UNUSABLE for each in file.failures):
            publish(self._out, file, None)
        if table.empty:
            return []
        kept = journal.path.with_name(f"rejected-{journal.path.stem[-8:]}.csv")
        write_files({kept: format_samples(table)}, ANY_FILE)
        return [f"the samples are kept in {kept}"]
