"""Reads the trace of a real or simulated run into arrays. Times become seconds from its start."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from perfcal.files import read_text
from perfcal.graphs.reading import read_graph
from perfcal.graphs.trace_file import (
    REAL,
    ParsedEvent,
    TracedWorker,
    TraceHeader,
    decode_trace,
    real_events,
    tasks_in,
)
from perfcal.samples.series import Floats

MAX_BYTES = 1_000_000_000

Indices = NDArray[np.intp]

_KINDS = {("X", "task"), ("X", "transfer"), ("X", "marker"), ("X", REAL)}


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
    return read_runs(path)[-1]


def read_runs(path: Path) -> list[ParsedTrace]:
    """The trace's own run, after the real one that the simulation of a graph may hold."""
    header, events = decode_trace(path, read_text(path, MAX_BYTES).encode())
    transfers = [each for each in events if each.ph == "X" and each.cat == "transfer"]
    markers = [each for each in events if each.ph in ("X", "i") and each.cat == "marker"]
    unknown = {(each.ph, each.cat) for each in events if each.dur} - _KINDS
    if unknown:
        kinds = ", ".join(f"ph {ph!r:.20} with cat {cat!r:.20}" for ph, cat in sorted(unknown)[:5])
        warnings.warn(f"{path}: events of an unknown kind are left out ({kinds})", stacklevel=2)
    own = _parsed(path.stem, header, tasks_in(path, header, events), transfers, markers)
    real = [each for each in events if each.cat == REAL]
    return [_real_trace(path, real), own] if real else [own]


def read_starpu_run(path: Path) -> ParsedTrace:
    events = msgspec.convert(
        msgspec.to_builtins([*real_events(read_graph(path))]), list[ParsedEvent]
    )
    for event in events:
        event.ts, event.dur = 1e6 * event.ts, 1e6 * event.dur
    return _real_trace(path, [each for each in events if each.cat == REAL])


def _real_trace(path: Path, events: list[ParsedEvent]) -> ParsedTrace:
    workers = [TracedWorker(each.args.name, each.args.device) for each in events if each.ph == "M"]
    header = TraceHeader(workers=tuple(workers))
    return _parsed(path.stem, header, tasks_in(path, header, events, REAL), [], [])


def _parsed(
    name: str,
    header: TraceHeader,
    tasks: list[ParsedEvent],
    transfers: list[ParsedEvent],
    markers: list[ParsedEvent],
) -> ParsedTrace:
    origin = min(each.ts for each in (*tasks, *transfers))
    routes = [f"{each.args.source} \N{RIGHTWARDS ARROW} {each.args.target}" for each in transfers]
    links, link = np.unique(routes, return_inverse=True)
    spans = _spans(tasks, np.array([each.tid for each in tasks]), origin)
    copies = _spans(transfers, link, origin)
    kernels, kernel = _kernels(spans)
    return ParsedTrace(
        name=name,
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


def _spans(events: list[ParsedEvent], lane: Indices, origin: float) -> Spans:
    start = (np.array([each.ts for each in events], float) - origin) / 1e6
    return Spans(events, lane, start, start + np.array([each.dur for each in events]) / 1e6)


def _kernels(tasks: Spans) -> tuple[list[str], Indices]:
    codes: dict[str, int] = {}
    met = np.array([codes.setdefault(e.args.kernel or e.name, len(codes)) for e in tasks.events])
    order, names = np.argsort(-np.bincount(met, tasks.seconds), kind="stable"), list(codes)
    return [names[code] for code in order], np.argsort(order)[met]
