"""A node's part of a calibration. This runs on the nodes."""

from __future__ import annotations

import pickle
import warnings
from time import perf_counter

import msgspec
from distributed import get_worker

from perfcal.calibration.fitting import trial_error
from perfcal.calibration.planning import plan_for
from perfcal.measure.measurement import MeasurementOptions, measure
from perfcal.measure.plan import require_covered
from perfcal.measure.records import SampleBatch
from perfcal_runtime.errors import ModelWarning
from perfcal_runtime.executors.dask import compat
from perfcal_runtime.executors.dask.remote import MEASURING
from perfcal_runtime.models.privacy import shareable_text
from perfcal_runtime.models.schema import Key
from perfcal_runtime.serialisation import serialise


class Finished(msgspec.Struct, frozen=True, kw_only=True):
    """What a job learnt besides its samples. In the journal, it marks that part as done."""

    place: str
    refused: list[tuple[Key, str]]
    failures: list[tuple[Key, list[str]]]
    dispatch_seconds: dict[str, float]
    codes: list[str] = []  # of the faults in `refused`
    warned: list[str] = []  # the texts of its workers' warnings
    is_cold: bool = True  # see `WorkerFacts`

    def shareable(self) -> Finished:
        """What the journal keeps: no text of the user's kernel or program."""
        return msgspec.structs.replace(
            self,
            refused=[(key, shareable_text(why)) for key, why in self.refused],
            failures=[(key, list(map(shareable_text, texts))) for key, texts in self.failures],
            warned=[],
        )


class Abandoned(BaseException):
    """Nobody waits for this job any more."""


def plan_node(packed: bytes) -> bytes:
    """Plan a node's part on that node, which alone knows its memory and its library."""
    machine, settings, choices = pickle.loads(packed)
    with warnings.catch_warnings(action="ignore", category=ModelWarning):  # the client warns
        plan = plan_for(machine, settings, choices)
        require_covered(choices, plan)
    return serialise(plan)


def measure_node(packed: bytes, place: str, topic: str, seconds: float) -> Finished:
    """Measure for `seconds`, going on from any earlier samples, and send new ones to `topic`."""
    plan, earlier = pickle.loads(packed)
    worker = get_worker()
    is_cancelled = compat.cancellation_check(worker)

    def send(batch: SampleBatch) -> None:
        if is_cancelled():  # Dask cannot stop a running task itself
            raise Abandoned
        worker.log_event(
            topic, msgspec.msgpack.encode(msgspec.structs.replace(batch, worker=place))
        )

    with MEASURING, compat.profiler_paused(worker):
        began = perf_counter()
        options = MeasurementOptions(
            clock=perf_counter,
            deadline=lambda samples, shapes: began + seconds,
            sink=send,
            origin=began - max((batch.at_s[-1] for batch in earlier), default=0.0),
            earlier=earlier,
            trial_fit=trial_error,
            warn=lambda warning: None,  # the client warns
        )
        found = measure(plan, options)
    return Finished(
        place=place,
        refused=[(key, fault.reason) for key, fault in found.faults.items()],
        codes=[fault.code for fault in found.faults.values()],
        warned=sorted(found.warned),
        failures=list(found.raised.items()),
        dispatch_seconds={device: facts.dispatch_seconds for device, facts in found.facts.items()},
        is_cold=all(facts.is_cold for facts in found.facts.values()),
    )
