"""Where a run's time went: idle workers, the critical path, and tasks that the model missed."""

from __future__ import annotations

import graphlib
from dataclasses import dataclass

import numpy as np
import pandas as pd

from perfcal.prediction import space
from perfcal.report.trace import Indices, ParsedTrace, Spans
from perfcal.samples.series import Floats
from perfcal_runtime.errors import InputError


@dataclass(frozen=True)
class Load:
    """One worker's seconds."""

    name: str
    device: str
    tasks: int
    busy: float
    before: float  # idle until its first task
    between: float
    after: float  # idle from its last task


@dataclass(frozen=True)
class KernelUse:
    kernel: str
    device: str
    tasks: int
    seconds: float
    predicted: float | None  # None unless every task has a prediction
    median_error: float | None


@dataclass(frozen=True)
class TaskRow:
    name: str
    kernel: str
    worker: str
    shape: str
    start: float
    seconds: float
    predicted: float | None


def loads(trace: ParsedTrace) -> list[Load]:
    found = []
    for lane, worker in enumerate(trace.workers):
        own = trace.tasks.lane == lane
        start, end = trace.tasks.start[own], trace.tasks.end[own]
        first, last = (start.min(), end.max()) if own.any() else (trace.seconds, trace.seconds)
        busy = _covered(start, end)
        between = max(0.0, last - first - busy)
        after = trace.seconds - last
        found.append(Load(worker.name, worker.device, len(start), busy, first, between, after))
    return found


def _covered(start: Floats, end: Floats) -> float:
    """The length of the union, since a GPU's tasks may overlap."""
    order = np.argsort(start)
    reached = np.r_[-np.inf, np.maximum.accumulate(end[order])][:-1]
    return float(np.maximum(end[order] - np.maximum(start[order], reached), 0).sum())


def critical_path(trace: ParsedTrace) -> Indices:
    """The chain of dependent tasks with the greatest total time, which no schedule could beat."""
    events, seconds = trace.tasks.events, trace.tasks.seconds.tolist()
    rows = {event.args.id: row for row, event in enumerate(events)}
    waits = [[rows[each] for each in event.args.after if each in rows] for event in events]
    length, previous = [0.0] * len(events), [-1] * len(events)
    try:
        for row in graphlib.TopologicalSorter(dict(enumerate(waits))).static_order():
            length[row] = seconds[row]
            if waits[row]:
                previous[row] = max(waits[row], key=length.__getitem__)
                length[row] += length[previous[row]]
    except graphlib.CycleError as error:
        ids = ", ".join(str(events[row].args.id) for row in error.args[1][:8])
        raise InputError(
            f"the trace {trace.name}: tasks {ids} wait for each other, which no run can do; "
            "write the trace again"
        ) from error
    path = [int(np.argmax(length))]
    while previous[path[-1]] >= 0:
        path.append(previous[path[-1]])
    return np.array(path[::-1])


def predictions(tasks: Spans) -> Floats:
    """Seconds, with NaN where a task has none."""
    return np.array([(event.args.predicted_us or np.nan) / 1e6 for event in tasks.events])


def kernel_uses(trace: ParsedTrace, rows: Indices | slice = slice(None)) -> list[KernelUse]:
    """Totals of these tasks for each kernel and device class, the greatest first."""
    seconds, predicted = trace.tasks.seconds, predictions(trace.tasks)
    devices = np.array([*(worker.device for worker in trace.workers), "host"], object)
    table = pd.DataFrame(
        {
            "kernel": trace.kernel,
            "device": devices[trace.tasks.lane],
            "seconds": seconds,
            "predicted": predicted,
            "error": np.abs(predicted / np.where(seconds > 0, seconds, np.nan) - 1),
        }
    ).iloc[rows]
    totals = table.groupby(["kernel", "device"]).agg(
        tasks=("seconds", "size"),
        seconds=("seconds", "sum"),
        known=("predicted", "count"),
        predicted=("predicted", "sum"),
        error=("error", "median"),
    )
    return [
        KernelUse(
            kernel=trace.kernels[row.Index[0]],
            device=row.Index[1],
            tasks=row.tasks,
            seconds=row.seconds,
            predicted=row.predicted if row.known == row.tasks else None,
            median_error=None if np.isnan(row.error) else row.error,
        )
        for row in totals.sort_values("seconds", ascending=False).itertuples()
    ]


def worst_predicted(trace: ParsedTrace, count: int) -> list[TaskRow]:
    """By the seconds that the prediction was off, which is what upsets a schedule."""
    miss = np.nan_to_num(np.abs(predictions(trace.tasks) - trace.tasks.seconds))
    rows = np.argsort(-miss, kind="stable")[:count]
    return [task_at(trace, row) for row in rows if miss[row] > 0.01 * trace.tasks.seconds[row]]


def task_at(trace: ParsedTrace, row: int) -> TaskRow:
    event = trace.tasks.events[row]
    dims, predicted = event.args.dims, event.args.predicted_us
    return TaskRow(
        name=event.name,
        kernel=trace.kernels[trace.kernel[row]],
        worker=trace.workers[event.tid].name if event.tid < len(trace.workers) else "host",
        shape=space.shape_text(list(dims), list(dims.values())),
        start=float(trace.tasks.start[row]),
        seconds=event.dur / 1e6,
        predicted=predicted / 1e6 if predicted else None,
    )
