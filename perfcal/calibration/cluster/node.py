"""A node's part of a calibration. This runs on the nodes."""

from __future__ import annotations

import pickle
import warnings
from time import perf_counter

import msgspec
from distributed import Worker, get_worker

from perfcal.calibration.budget import Fitting
from perfcal.calibration.run import plan_for
from perfcal.measure.records import Sample
from perfcal.measure.survey import survey
from perfcal_runtime.errors import ModelWarning
from perfcal_runtime.executors.dask import compat
from perfcal_runtime.executors.dask.remote import MEASURING
from perfcal_runtime.executors.dask.serialisation import serialise
from perfcal_runtime.models.schema import Key

_BATCH_SECONDS = 0.2


class Finished(msgspec.Struct, frozen=True, kw_only=True):
    """What a job learnt besides its samples. In the journal, it marks that part as done."""

    place: str
    refused: list[tuple[Key, str]]
    failures: list[tuple[Key, list[str]]]
    dispatch_seconds: dict[str, float]


class Abandoned(BaseException):
    """Nobody waits for this job any more."""


def plan_node(packed: bytes) -> bytes:
    """Plan a node's part on that node, which alone knows its memory and its library."""
    with warnings.catch_warnings(action="ignore", category=ModelWarning):  # the client warns
        return serialise(plan_for(*pickle.loads(packed)))


def measure_node(packed: bytes, place: str, topic: str, seconds: float) -> Finished:
    """Measure for `seconds`, going on from any earlier samples, and send new ones to `topic`."""
    plan, earlier = pickle.loads(packed)
    worker = get_worker()
    stream = _Stream(worker, place, topic)
    with MEASURING:
        try:
            findings = survey(
                plan,
                seconds=seconds,
                sink=stream.add,
                clock=perf_counter,
                origin=perf_counter() - (earlier[-1].at_s if earlier else 0),
                earlier=earlier,
                review=Fitting(plan, perf_counter).review,
                at_least=seconds / 2,
                links=False,
            )
        finally:
            stream.flush()
    return Finished(
        place=place,
        refused=list(findings.outcome.refused.items()),
        failures=list(findings.outcome.failures.items()),
        dispatch_seconds=findings.dispatch_seconds,
    )


class _Stream:
    """Sends samples in batches, since sending takes the GIL from the calls that follow."""

    def __init__(self, worker: Worker, place: str, topic: str) -> None:
        self._worker, self._place, self._topic = worker, place, topic
        self._is_cancelled = compat.cancellation_check(worker)
        self._batch: list[Sample] = []
        self._due = 0.0

    def add(self, sample: Sample) -> None:
        self._batch.append(msgspec.structs.replace(sample, worker=self._place))
        if perf_counter() >= self._due:
            if self._is_cancelled():  # Dask cannot stop a running task itself
                raise Abandoned
            self.flush()

    def flush(self) -> None:
        batch, self._batch = self._batch, []
        self._worker.log_event(self._topic, msgspec.msgpack.encode(batch))
        self._due = perf_counter() + _BATCH_SECONDS
