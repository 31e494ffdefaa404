"""Runs the nodes' jobs side by side, so that one which dies or hangs costs only its own part."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import msgspec
from distributed import Client, Future

from perfcal.calibration.budget import MEASURING_PART
from perfcal.calibration.cluster.node import Finished, measure_node
from perfcal.measure.measurement import HANG_SECONDS
from perfcal.measure.records import Plan, SampleBatch
from perfcal_runtime.executors.dask import compat
from perfcal_runtime.executors.dask.members import members
from perfcal_runtime.executors.dask.nodes import Node
from perfcal_runtime.executors.dask.remote import PREFIX
from perfcal_runtime.models.privacy import host_digest
from perfcal_runtime.serialisation import serialise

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
