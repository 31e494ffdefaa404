"""The fits of a calibration: trial ones for a target error, and the final ones on all cores."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection, Pipe

import pandas as pd

from perfcal.calibration.budget import fit_seconds
from perfcal.fit.entries import fit_entries
from perfcal.measure.processes import fork, kill
from perfcal.measure.records import Plan, Target
from perfcal.measure.sampler import FEWEST_SHAPES
from perfcal_runtime.codelets import Codelet, Shape
from perfcal_runtime.devices.base import kind_name
from perfcal_runtime.devices.cpu.backend import CPU
from perfcal_runtime.devices.cpu.topology import read_topology
from perfcal_runtime.models.schema import (
    Entry,
    Key,
)


def _is_compact(device: str) -> bool:
    """Whether to limit the corrections. A CPU gives tens of thousands of shapes in a minute.

    Trees without a limit would take their time out of the budget, and swell the header.
    """
    return kind_name(device) == CPU.name


def trial_error(target: Target, timings: Mapping[Shape, Sequence[float]]) -> float | None:
    """The cross-validated median error of a fit to the timings so far, if they are enough."""
    if sum(len(times) > 1 for times in timings.values()) < 2 * FEWEST_SHAPES:
        return None
    key, medians = target.key, [statistics.median(times) for times in timings.values()]
    table = pd.DataFrame(list(timings), columns=target.kernel.dims)
    table = table.assign(kernel=key.kernel, device=key.device, time_s=medians, **dict(key.variant))
    entries = fit_entries(
        table[table.time_s > 1e-9],
        codelets={key.kernel: target.kernel},
        compact=_is_compact(key.device),
    )
    return entries[0].error.median if entries and entries[0].error else None


def fit_all(plan: Plan, tables: Mapping[Key, pd.DataFrame], deadline: float) -> list[Entry]:
    """An entry for each table, in order: full fits while time allows, the weightiest first."""
    weights = {target.key: target.weight for target in plan.targets}
    groups: dict[tuple[str, str], list[pd.DataFrame]] = {}
    for key in sorted(tables, key=lambda key: -weights[key]):
        # Variants are fitted together, to borrow from each other.
        groups.setdefault((key.kernel, key.device), []).append(tables[key])
    codelets = {target.key.kernel: target.kernel for target in plan.targets}
    fit = partial(_fit_in_time, codelets=codelets, deadline=deadline)
    listed, cores = list(groups.values()), min(read_topology().quota, len(groups))
    with ExitStack() as stack:
        connections = []
        for core in range(1, cores):
            ours, theirs = Pipe(duplex=False)
            with theirs:
                stack.callback(
                    kill, fork(partial(_send, theirs, partial(fit, listed[core::cores])))
                )
            connections.append(stack.enter_context(ours))
        entries = fit(listed[:: max(cores, 1)])
        for core, connection in enumerate(connections, 1):
            try:
                entries += connection.recv()
            except EOFError:  # the fit has failed there, and will say why here
                entries += fit(listed[core::cores])
    order = {key: position for position, key in enumerate(tables)}
    return sorted(entries, key=lambda entry: order[Key.of(entry)])


def _send(connection: Connection, fit: partial[list[Entry]]) -> None:
    try:
        entries = fit()
    except Exception:
        return
    connection.send(entries)


def _fit_in_time(
    groups: Sequence[Sequence[pd.DataFrame]], *, codelets: Mapping[str, Codelet], deadline: float
) -> list[Entry]:
    sizes = [(len(group), sum(int((t["round"] == 0).sum()) for t in group)) for group in groups]
    entries: list[Entry] = []
    for position, group in enumerate(groups):
        later = sum(fit_seconds(*size, quick=True) for size in sizes[position + 1 :])
        needed = fit_seconds(*sizes[position], quick=False) + later
        # Without its correction a model of many shapes is far worse, so the first always gets one.
        quick = position > 0 and time.perf_counter() + needed > deadline
        table = pd.concat(group, ignore_index=True)
        compact = _is_compact(table.device.iloc[0])
        entries += fit_entries(table, codelets=codelets, quick=quick, compact=compact)
    return entries
