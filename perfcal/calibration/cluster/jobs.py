"""The nodes' parts of a calibration, which run side by side."""

from __future__ import annotations

import pickle
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

import msgspec
from distributed import Client, Future, get_worker

from perfcal.calibration.budget import MEASURING_PART
from perfcal.calibration.results import trial_error
from perfcal.calibration.settings import plan_for
from perfcal.measure.measurement import HANG_SECONDS, MeasurementOptions, measure
from perfcal.measure.plan import require_covered
from perfcal.measure.records import Plan, SampleBatch
from perfcal_runtime.errors import ModelWarning
from perfcal_runtime.executors.dask import compat
from perfcal_runtime.executors.dask.members import members
from perfcal_runtime.executors.dask.nodes import Node
from perfcal_runtime.executors.dask.remote import MEASURING, PREFIX
from perfcal_runtime.models.privacy import host_digest, shareable_text
from perfcal_runtime.models.schema import Key
from perfcal_runtime.serialisation import serialise

# A node's part of a calibration. This runs on the nodes.


class Finished(msgspec.Struct, frozen=True, kw_only=True):
    """What a job learnt besides its samples. In the journal, it marks that part as done."""

    place: str
    refused: list[tuple[Key, str]]
    failures: list[tuple[Key, list[str]]]
    dispatch_seconds: dict[str, float]
    codes: list[str] = []  # of the faults in `refused`; version 1 has none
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


# Runs the nodes' jobs side by side, so that one which dies or hangs costs only its own part.

#: A job hangs if its time is up and it has sent nothing for this long, which leaves it the
#: time to give up a kernel that hangs.
SILENT_SECONDS = 2 * HANG_SECONDS + 10.0
_POLL_SECONDS = 0.2
_DECODER = msgspec.msgpack.Decoder(SampleBatch)


@dataclass(eq=False)
class Part:
    """One node's share of a calibration."""

    node: Node
    plan: Plan
    samples: list[SampleBatch] = field(default_factory=list)
    finished: Finished | None = None
    problem: str | None = None  # why it is not finished

    @property
    def label(self) -> str:
        return f"{self.node.name}@{self.node.host}"

    @property
    def place(self) -> str:
        """What `--resume` knows the node by, whatever its number and its port have become."""
        cpus = "+".join(map(str, self.node.cpus))
        return f"{host_digest(self.node.host)}/{self.node.device}/{cpus}"


@dataclass(eq=False)
class _Job:
    part: Part
    future: Future[Finished]
    due: float
    heard: float


def run_parts(
    client: Client,
    parts: Sequence[Part],
    seconds: float,
    keep: Callable[[SampleBatch | Finished], None],
) -> None:
    """Give each part `seconds`, less what it has had. `keep` is handed each record as it comes."""
    topic = f"{PREFIX}-{uuid.uuid4().hex}"
    messages: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
    with compat.subscription(client, topic, messages.put):
        jobs = {part.place: _start(client, part, topic, seconds) for part in parts}
        _follow(client, jobs, messages, keep)


def _follow(
    client: Client,
    jobs: dict[str, _Job],
    messages: SimpleQueue[tuple[float, bytes]],
    keep: Callable[[SampleBatch | Finished], None],
) -> None:
    try:
        while jobs:
            time.sleep(_POLL_SECONDS)
            # A job's samples arrive before its end does, so look for ends first.
            ended = _ended(client, list(jobs.values()))
            for batch in _drain(messages):
                if job := jobs.get(batch.worker):
                    job.heard = time.monotonic()
                    job.part.samples.append(batch)
                    keep(batch)
            for job in ended:
                jobs.pop(job.part.place).future.release()
                if job.part.finished is not None:
                    keep(job.part.finished.shareable())
    finally:
        for job in jobs.values():
            job.future.release()


def _start(client: Client, part: Part, topic: str, seconds: float) -> _Job:
    spent = max((batch.at_s[-1] for batch in part.samples), default=0.0)
    left = max(seconds - spent, MEASURING_PART * seconds)
    future = client.submit(
        measure_node,
        serialise((part.plan, part.samples)),
        part.place,
        topic,
        left,
        workers=[part.node.address],
        allow_other_workers=False,
        pure=False,
    )
    return _Job(part, future, due=time.monotonic() + left, heard=time.monotonic())


def _drain(messages: SimpleQueue[tuple[float, Any]]) -> list[SampleBatch]:
    samples = []
    with suppress(Empty):
        while True:
            samples.append(_DECODER.decode(messages.get_nowait()[1]))
    return samples


def _ended(client: Client, jobs: Sequence[_Job]) -> list[_Job]:
    """Those that have just ended, each part with its result or its problem."""
    present = None
    if client.status == "running":
        with suppress(OSError):
            present = members(client)
    now = time.monotonic()
    for job in jobs:
        part, status = job.part, job.future.status
        if client.status != "running" or status == "cancelled":
            part.problem = "the connection to the scheduler was lost"
        elif present is not None and part.node.address not in present:
            part.problem = "it died"
        elif status == "error":
            part.problem = f"its job raised {job.future.exception()!r}"
        elif status == "finished":
            with suppress(OSError):  # it has died or hangs, which the next look will show
                part.finished = job.future.result(SILENT_SECONDS)
        if not part.finished and now > job.due and now > job.heard + SILENT_SECONDS:
            part.problem = part.problem or "it stopped answering"
    return [job for job in jobs if job.part.finished or job.part.problem]
