"""Reads the trace of a real or simulated run into arrays. Times become seconds from its start."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from perfcal.files import read_text
from perfcal.samples.series import Floats
from perfcal_runtime.errors import InputError

VERSION = 1
MAX_BYTES = 1_000_000_000

Indices = NDArray[np.intp]
Moment = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]
Duration = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

_KINDS = {("X", "task"), ("X", "transfer"), ("X", "marker")}
_NEXT_STEP = "write it again with `perfcal run --trace FILE`"


class Arguments(msgspec.Struct, gc=False):
    id: int | None = None
    kernel: str = ""
    device: str = ""
    dims: dict[str, int] = {}
    predicted_us: Duration | None = None
    after: tuple[int, ...] = ()
    failed: bool = False
    bytes: Count = 0
    source: str = ""
    target: str = ""


class ParsedEvent(msgspec.Struct, gc=False):
    ph: str
    name: str = ""
    cat: str = ""
    ts: Moment = 0.0
    dur: Duration = 0.0
    tid: int = 0
    failed: bool = False
    args: Arguments = msgspec.field(default_factory=Arguments)

    @property
    def has_failed(self) -> bool:
        return self.failed or self.args.failed


class TracedWorker(msgspec.Struct):
    name: str
    device: str


class _TraceHeader(msgspec.Struct):
    producer: str = ""
    version: int = VERSION
    simulated: bool = False
    policy: str | None = None
    workers: tuple[TracedWorker, ...] = ()


class _Outline(msgspec.Struct, rename="camel"):
    """The events stay unparsed until the header says that they are ours."""

    trace_events: msgspec.Raw
    other_data: _TraceHeader = msgspec.field(default_factory=_TraceHeader)


@dataclass(frozen=True)
class Spans:
    """Events that take time, each in a lane."""

    events: list[ParsedEvent]
    lane: Indices
    start: Floats
    end: Floats

    @property
    def seconds(self) -> Floats:
        return self.end - self.start


@dataclass(frozen=True)
class ParsedTrace:
    name: str
    simulated: bool
    policy: str | None
    workers: tuple[TracedWorker, ...]
    tasks: Spans  # a lane is a worker's index, or one past the last for the runtime's own tasks
    kernels: list[str]  # the greatest total time first
    kernel: Indices  # of each task
    links: list[str]
    transfers: Spans  # a lane is a link's index
    markers: Spans
    seconds: float


def is_trace(path: Path) -> bool:
    """Whether the file opens as a trace does."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return b'"traceEvents"' in stream.read(1 << 20)


def read_trace(path: Path) -> ParsedTrace:
    header, events = _decode(path)
    tasks = [each for each in events if each.ph == "X" and each.cat == "task"]
    transfers = [each for each in events if each.ph == "X" and each.cat == "transfer"]
    markers = [each for each in events if each.ph in ("X", "i") and each.cat == "marker"]
    unknown = {(each.ph, each.cat) for each in events if each.dur} - _KINDS
    if unknown:
        kinds = ", ".join(f"ph {ph!r:.20} with cat {cat!r:.20}" for ph, cat in sorted(unknown)[:5])
        warnings.warn(f"{path}: events of an unknown kind are left out ({kinds})", stacklevel=2)
    if not tasks:
        raise InputError(f"{path} holds no tasks; trace a run that submits some")
    for task in tasks:
        if not 0 <= task.tid <= len(header.workers):
            raise InputError(
                f"{path}: task {task.name!r:.60} ran on lane {task.tid}, but `otherData.workers` "
                f"lists {len(header.workers)} workers; {_NEXT_STEP}"
            )
    origin = min(each.ts for each in (*tasks, *transfers))
    routes = [f"{each.args.source} \N{RIGHTWARDS ARROW} {each.args.target}" for each in transfers]
    links, link = np.unique(routes, return_inverse=True)
    spans = _spans(tasks, np.array([each.tid for each in tasks]), origin)
    copies = _spans(transfers, link, origin)
    kernels, kernel = _kernels(spans)
    return ParsedTrace(
        name=path.stem,
        simulated=header.simulated,
        policy=header.policy,
        workers=header.workers,
        tasks=spans,
        kernels=kernels,
        kernel=kernel,
        links=links.tolist(),
        transfers=copies,
        markers=_spans(markers, np.zeros(len(markers), np.intp), origin),
        seconds=max(float(spans.end.max()), float(copies.end.max(initial=0)), 1e-9),
    )


def _decode(path: Path) -> tuple[_TraceHeader, list[ParsedEvent]]:
    text = read_text(path, MAX_BYTES)
    try:
        outline = msgspec.json.decode(text, type=_Outline)
        header = outline.other_data
        ours = (header.producer, header.version) == ("perfcal", VERSION)
        events = msgspec.json.decode(outline.trace_events, type=list[ParsedEvent]) if ours else []
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(f"{path} is not a readable trace ({error}); {_NEXT_STEP}") from error
    if header.producer != "perfcal":
        raise InputError(f"{path} is a trace of another program; {_NEXT_STEP}")
    if not ours:
        raise InputError(
            f"{path}: `otherData.version` is {header.version}, and this perfcal reads version "
            f"{VERSION}; upgrade perfcal"
        )
    return header, events


def _spans(events: list[ParsedEvent], lane: Indices, origin: float) -> Spans:
    start = (np.array([each.ts for each in events], float) - origin) / 1e6
    return Spans(events, lane, start, start + np.array([each.dur for each in events]) / 1e6)


def _kernels(tasks: Spans) -> tuple[list[str], Indices]:
    codes: dict[str, int] = {}
    met = np.array([codes.setdefault(e.args.kernel or e.name, len(codes)) for e in tasks.events])
    order, names = np.argsort(-np.bincount(met, tasks.seconds), kind="stable"), list(codes)
    return [names[code] for code in order], np.argsort(order)[met]
