"""One calibration into a folder: its checks, its journal, its budget and its files."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from perfcal.calibration.budget import Fitting
from perfcal.calibration.checkpoint import Journal, find_resumable, header_of
from perfcal.calibration.progress import ProgressBar
from perfcal.calibration.results import Results, conclude
from perfcal.calibration.settings import DEFAULT_BUDGET, Settings
from perfcal.errors import MeasurementError
from perfcal.files import write_files
from perfcal.formats.folder import MODEL, publish, require_compatible, require_writable
from perfcal.measure.kernel_spec import Choice, choose
from perfcal.measure.plan import make_targets
from perfcal.measure.records import Plan, Sample
from perfcal.measure.survey import MEASURING_PART, survey
from perfcal.measure.table import SECONDS_PER_SAMPLE
from perfcal.samples.table import format_samples
from perfcal_runtime.devices import Machine, plan_workers
from perfcal_runtime.devices.cpu.topology import read_topology
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.schema import Entry, Key

#: Overtime that is better than a poorer model, as a part of the budget.
_GRACE = 0.05


@dataclass(frozen=True, kw_only=True)
class NodeResult:
    name: str
    host: str
    cpus: tuple[int, ...]
    device: str
    samples: int
    lag: float | None  # of a slow node: how much longer it takes than its class, as a fraction
    problem: str | None  # why its part is not finished


#: Rough seconds of publishing, at least and for each entry, and of a report, likewise by figure.
_PUBLISHING, _REPORTING = (0.1, 0.02), (0.5, 0.11)


class Calibration(Model):
    """The model of a folder, with the entries just `measured` and the path of the `report`."""

    measured: tuple[Entry, ...] = ()
    report: Path | None = None
    nodes: tuple[NodeResult, ...] = ()  # of a cluster


def report_folder(out: Path) -> Path:
    """`reports/NAME` for `calibrations/NAME`, and otherwise inside the folder."""
    if out.name in ("", "..") or not out.parent.name:
        out = out.resolve()
    is_usual = out.parent.name == "calibrations"
    return out.parent.parent / "reports" / out.name if is_usual else out / "report"


def make_plan(
    settings: Settings, choices: Sequence[Choice], blas: Mapping[str, str] | None
) -> Plan:
    """What to measure on this machine. Refuses what it cannot do."""
    threads, cores = settings.threads or 1, read_topology().quota
    if threads > cores:
        raise InputError(
            f"threads: one call cannot have {threads} cores, since {cores} are usable here; "
            f"give --threads {cores} or fewer"
        )
    machine = plan_workers(settings.workers, blas=blas, threads=threads)
    return plan_for(machine, settings, choices)


def plan_for(machine: Machine, settings: Settings, choices: Sequence[Choice]) -> Plan:
    return Plan(
        machine=machine,
        targets=make_targets(choices, machine, settings.max_size),
        cache=settings.cache or "cold",
        seed=settings.seed or 0,
        target_error=settings.target_error,
    )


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
            self._plan = planner(settings, choices or choose(None, None))
        self._budget = self._settings.budget or DEFAULT_BUDGET

    def run(self, started: float, *, report: bool, quiet: bool) -> Calibration:
        """`started` is the reading of `time.perf_counter` that the budget counts from."""
        with closing(self._open_journal(report)) as journal:
            dims = {target.key: target.kernel.dims for target in self._plan.targets}
            samples = [each for each in journal.samples() if dims.get(each.key) == (*each.dims,)]
            spent = self._spent(samples)
            origin = started - spent
            meter = ProgressBar(self._budget, started, time.perf_counter, quiet=quiet, spent=spent)
            self._introduce(meter, len(samples))
            with meter.shown():
                try:
                    results = self._measure(journal, samples, meter, origin, report)
                except KeyboardInterrupt:
                    meter.say(
                        f"Interrupted. {journal.path} keeps the samples; add --resume to go on."
                    )
                    raise
                model = self._publish(results, journal)
                if report:
                    from perfcal.report.page import write_report

                    meter.show("writing the report")
                    model.report = write_report(model, out=report_folder(self._out))
        return model

    def _make_plan(
        self, settings: Settings, choices: Sequence[Choice], blas: Mapping[str, str] | None
    ) -> Plan:
        return make_plan(settings, choices, blas)

    def _spent(self, samples: Sequence[Sample]) -> float:
        """The part of the budget that these samples of an earlier attempt have taken."""
        return samples[-1].at_s if samples else 0

    def _afterwards(self, samples: float, report: bool) -> float:
        """Seconds of what follows the fits."""
        keys = {*self._kept, *(target.key for target in self._plan.targets)}
        reporting = _linear(_REPORTING, _figures(keys)) if report else 0
        return _linear(_PUBLISHING, len(keys)) + SECONDS_PER_SAMPLE * samples + reporting

    def _retire(self, journal: Journal) -> None:
        journal.remove()

    def _open_journal(self, report: bool) -> Journal:
        try:
            require_compatible(self._out, self._plan.fingerprint)
            if report:
                require_writable(report_folder(self._out))
        except BaseException:
            if self._journal is not None:
                self._journal.close()
            raise
        return self._journal or Journal.create(self._out, header_of(self._plan, self._settings))

    def _introduce(self, meter: ProgressBar, recalled: int) -> None:
        machine = self._plan.machine
        if machine.no_gpu_reason:
            meter.say(f"No GPU: {machine.no_gpu_reason}. Calibrating the CPU.")
        if self._journal is not None:
            meter.say(f"Resuming with {recalled} samples.")
        elif self._resume:
            meter.say(f"{self._out} holds no interrupted calibration. Starting afresh.")
        meter.samples = recalled

    def _measure(
        self,
        journal: Journal,
        samples: list[Sample],
        meter: ProgressBar,
        origin: float,
        report: bool,
    ) -> Results:
        plan, clock, end = self._plan, time.perf_counter, origin + self._budget
        fitting = Fitting(plan, clock)
        left = self._budget - self._spent(samples)

        def sink(sample: Sample) -> None:
            journal.append(sample)
            samples.append(sample)
            meter.count()

        def afterwards() -> float:
            return self._afterwards(len(samples), report)

        findings = survey(
            plan,
            seconds=end - clock(),
            sink=sink,
            clock=clock,
            origin=origin,
            earlier=tuple(samples),
            review=fitting.review,
            reserve=lambda: fitting.reserve(self._budget) + afterwards(),
            at_least=MEASURING_PART * max(left, 0),
        )
        meter.show("fitting")
        deadline = max(end - afterwards(), clock()) + _GRACE * self._budget
        return conclude(plan, samples, findings, partial(fitting.finish, deadline=deadline))

    def _publish(self, results: Results, journal: Journal) -> Calibration:
        reasons = [f"{key}: {why}" for key, why in results.failed.items()]
        if not results.file.entries:
            if len(results.table):
                kept = journal.path.with_name(f"rejected-{journal.path.stem[-8:]}.csv")
                write_files({kept: format_samples(results.table)})
                reasons.append(f"the samples are kept in {kept}")
            self._retire(journal)
            raise MeasurementError("no model was written: " + "; ".join(reasons))
        for reason in reasons:
            warnings.warn(f"no new model of {reason}", ModelWarning, stacklevel=2)
        model = Calibration(publish(self._out, results.file, results.table).file, self._out)
        model.measured = results.file.entries
        self._retire(journal)
        return model


def _linear(seconds: tuple[float, float], count: int) -> float:
    return seconds[0] + seconds[1] * count


def _figures(keys: Iterable[Key]) -> int:
    """A variant has two, one more for each device, and two maps where devices compete."""
    devices = Counter((key.kernel, key.variant) for key in keys)
    return 1 + sum(2 + count + 2 * (count > 1) for count in devices.values())
