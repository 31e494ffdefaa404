"""One calibration of a cluster into a folder.

The client measures the network, and then each node measures itself. The samples of a class are
pooled and fitted on the client. They go to one journal, under the place of the node that took
them, and it is kept until every node has finished.
"""

from __future__ import annotations

import dataclasses
import pickle
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from distributed import Client
from msgspec.structs import replace

from perfcal.calibration.budget import Budget
from perfcal.calibration.campaign import Calibration, CalibrationRun, NodeResult
from perfcal.calibration.checkpoint import Journal, abandoned
from perfcal.calibration.cluster.jobs import Part, run_parts
from perfcal.calibration.cluster.network import Network, measure_network
from perfcal.calibration.cluster.node import Finished, plan_node
from perfcal.calibration.progress import ProgressBar
from perfcal.calibration.results import Results
from perfcal.calibration.settings import Settings
from perfcal.formats.folder import MODEL
from perfcal.measure.kernel_spec import Choice
from perfcal.measure.measurement import Measurement
from perfcal.measure.overheads import RuntimeCosts
from perfcal.measure.quality import slow_workers
from perfcal.measure.records import Fault, Plan, SampleBatch, WorkerFacts
from perfcal.record.calls import RecordedCalls
from perfcal_runtime.devices import Machine
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.executors.dask.members import SLOW_SECONDS, ask
from perfcal_runtime.executors.dask.nodes import plan_fleet, probe_workers
from perfcal_runtime.executors.dask.remote import as_machine
from perfcal_runtime.models import load_model
from perfcal_runtime.models.schema import Diagnostic, with_warnings
from perfcal_runtime.publishing import require_writable
from perfcal_runtime.serialisation import serialise

_NETWORK_PART = 0.08
#: A guess at a node's samples for each second of the budget, to keep time for fitting them.
_SAMPLE_RATE = 2000


class ClusterCalibration(CalibrationRun):
    def __init__(
        self,
        client: Client,
        out: Path,
        settings: Settings,
        choices: Sequence[Choice] | None,
        *,
        blas: Mapping[str, str] | None,
        resume: bool,
    ) -> None:
        require_writable(out)
        self._client = client
        self._known = _known_classes(out)
        self._parts: list[Part] = []
        super().__init__(out, settings, choices, blas=blas, resume=resume)

    def _make_plan(
        self, settings: Settings, choices: Sequence[Choice], blas: Mapping[str, str] | None
    ) -> Plan:
        """Have each node plan its part, and give the plan of the whole."""
        if settings.threads not in (None, 1):
            raise InputError("threads: a cluster's workers have one core each; leave it out")
        fleet = plan_fleet(probe_workers(self._client, blas), settings.workers, self._known)
        nodes = {node.address: node for node in fleet.nodes if node.cpus}
        requests = {
            address: (serialise((as_machine(node.workers), settings, choices)),)
            for address, node in nodes.items()
        }
        self._parts, refusals = [], []
        for address, answer in ask(self._client, plan_node, requests, SLOW_SECONDS).items():
            node = nodes[address]
            if isinstance(answer, bytes):
                self._parts.append(Part(node, pickle.loads(answer)))
            else:
                cause = str(answer) if isinstance(answer, InputError) else repr(answer)
                refusals.append(f"{node.name} on {node.host}: {cause}")
        if not self._parts:
            raise InputError(refusals[0])
        for refusal in refusals:
            warnings.warn(f"left out {refusal}", ModelWarning, stacklevel=2)
        targets = {target.key: target for part in self._parts for target in part.plan.targets}
        covered = {key.kernel for key in targets}
        if lacking := sorted({choice.kernel.name for choice in choices} - covered):
            message = f"{', '.join(lacking)} cannot run on any node; left out"
            warnings.warn(message, ModelWarning, stacklevel=2)
        return dataclasses.replace(
            self._parts[0].plan,
            machine=Machine(workers=tuple(w for part in self._parts for w in part.node.workers)),
            targets=tuple(targets.values()),
            cluster=fleet.fingerprint,
        )

    def _spent(self, samples: Sequence[SampleBatch]) -> float:
        return 0  # each node counts for itself

    def _measure(
        self, journal: Journal, batches: list[SampleBatch], progress: ProgressBar, budget: Budget
    ) -> Results:
        parts = self._parts
        batches = _hand_out(parts, batches, journal.records(Finished))
        to_do = [part for part in parts if part.finished is None]
        progress.say(f"Calibrating {len(to_do)} of {len(parts)} nodes.")
        network = measure_network(
            self._client, [p.node for p in parts], _NETWORK_PART * budget.seconds
        )

        def keep(record: SampleBatch | Finished) -> None:
            journal.append(record)
            if isinstance(record, SampleBatch):
                progress.count(len(record))

        progress.begin("measuring")
        samples = int(_SAMPLE_RATE * budget.seconds * len(parts))
        deadline = budget.measuring_deadline()(samples, samples // 4)
        run_parts(self._client, to_do, deadline - time.perf_counter(), keep)
        for part in parts:
            batches += [replace(batch, worker=part.label) for batch in part.samples]
            if part.problem:
                warnings.warn(_left_off(part), ModelWarning, stacklevel=2)
        for text in sorted({text for p in parts if p.finished for text in p.finished.warned}):
            warnings.warn(text, ModelWarning, stacklevel=2)
        results = self._conclude(batches, _measurement(parts, network), progress, budget)
        return _with_remarks(results, parts)

    def _publish(
        self, results: Results, journal: Journal, calls: RecordedCalls | None
    ) -> Calibration:
        model = super()._publish(results, journal, calls)
        classes = results.readings.groupby("device")
        lags = {label: lag for _, rows in classes for label, lag in slow_workers(rows).items()}
        model.nodes = tuple(
            NodeResult(
                name=part.node.name,
                host=part.node.host,
                cpus=part.node.cpus,
                device=part.node.device,
                samples=sum(map(len, part.samples)),
                lag=lags.get(part.label),
                problem=part.problem,
            )
            for part in self._parts
        )
        return model

    def _retire(self, journal: Journal) -> None:
        if all(part.finished for part in self._parts):
            journal.remove()


def _known_classes(out: Path) -> Fingerprint | None:
    """What the folder calls each kind of hardware, if it has met any."""
    if (out / MODEL).exists():
        return load_model(out).file.fingerprint
    for journal in abandoned(out):
        with closing(journal), suppress(InputError):
            return journal.header().fingerprint
    return None


def _hand_out(
    parts: Sequence[Part], samples: Sequence[SampleBatch], ends: Sequence[Finished]
) -> list[SampleBatch]:
    """Give the parts what the journal has of them. The samples of nodes now gone are left over."""
    places, others = {part.place: part for part in parts}, list[SampleBatch]()
    for sample in samples:
        (places[sample.worker].samples if sample.worker in places else others).append(sample)
    for finished in ends:
        if part := places.get(finished.place):
            part.finished = finished
    return others


def _measurement(parts: Sequence[Part], network: Network) -> Measurement:
    """What the nodes found, as if they were one machine."""
    found = Measurement(
        links=network.links, runtime=RuntimeCosts(task_seconds=network.task_seconds)
    )
    for part in parts:
        found.conditions |= {each.key: part.plan.conditions(each) for each in part.plan.targets}
        device, finished = part.node.device, part.finished
        dispatch = finished.dispatch_seconds.get(device, 0.0) if finished else 0.0
        if dispatch or device not in found.facts:
            found.facts[device] = WorkerFacts(1, dispatch, network.launch_seconds, None)
        if finished is not None:
            for (key, why), code in zip(finished.refused, finished.codes, strict=False):
                found.faults[key] = Fault(code, f"on {part.label}, {why}")
            found.raised |= dict(finished.failures)
    for device in {p.node.device for p in parts if p.finished and not p.finished.is_cold}:
        found.facts[device] = found.facts[device]._replace(is_cold=False)
    return found


def _left_off(part: Part) -> str:
    return f"{part.label} did not finish, as {part.problem}; add --resume to finish its part"


def _with_remarks(results: Results, parts: Sequence[Part]) -> Results:
    """Add a warning to the entries of each class that has an unfinished node."""
    entries = []
    for entry in results.file.entries:
        short = [part for part in parts if part.problem and part.node.device == entry.device]
        entries.append(
            with_warnings(entry, [Diagnostic("unfinished", _left_off(p)) for p in short])
        )
    return dataclasses.replace(results, file=replace(results.file, entries=tuple(entries)))
