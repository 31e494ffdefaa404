"""A table of calls in groups of one kernel and variant, and what a device class predicts for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.formats.folder import CALLS
from perfcal.record.calls import kernels_of, read_calls
from perfcal.record.libraries import classes_with_library
from perfcal.samples.columns import Source
from perfcal.samples.series import Floats
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet
from perfcal_runtime.models import Cost, Model
from perfcal_runtime.models.model import Variants, takes_batch
from perfcal_runtime.models.schema import BATCH, Entry
from perfcal_runtime.simulation.guesses import ExtrapolatedCall


@dataclass(frozen=True, eq=False)
class CallGroup:
    """The distinct calls of one kernel and variant. Each array has an item for each."""

    kernel: str
    flags: dict[str, str]
    sizes: dict[str, Floats]  # empty for a kernel that no model describes
    rows: NDArray[np.intp]  # in the table
    counts: Floats
    shares: Floats  # of the table's recorded time, or of its calls where it has no times


@dataclass(frozen=True)
class CallMix:
    """All the calls of a program."""

    groups: Sequence[CallGroup]
    summed_seconds: float | None  # the recorded time of all calls; None unless each has one
    blas_seconds: float | None  # less than that where calls ran side by side
    wall_seconds: float | None
    table: pd.DataFrame  # as in `RecordedCalls`
    startup_seconds: float | None = None  # of the libraries, which is in no call

    @property
    def callers(self) -> float:
        """How many calls were made side by side, on average."""
        summed, blas = self.summed_seconds, self.blas_seconds
        return round(summed / blas, 6) if summed and blas else 1.0

    def run_seconds(self, covered: float, seconds: float) -> float | None:
        """How long the run would take if this share of its calls took `seconds` in all."""
        if not (self.wall_seconds and self.blas_seconds and self.summed_seconds):
            return None
        blas = min(self.blas_seconds, self.wall_seconds)
        return self.wall_seconds + blas * (seconds / self.summed_seconds - covered)


@dataclass(frozen=True)
class GroupTimes:
    """The predicted seconds of one call of each of a group's shapes."""

    cost: Cost
    seconds: Floats
    low: Floats
    high: Floats
    extrapolated: NDArray[np.bool_]


def read_mix(source: Source, entries: Sequence[Entry], kernel: str | None = None) -> CallMix:
    """Read a table of calls, with the dimensions and flags that these entries know."""
    codelets = kernels_of(entries)
    recorded = read_calls(source, kernel=kernel, codelets=codelets)
    table = recorded.table
    spent = table["count"] * table["time_s"]
    timed = bool(spent.notna().all() and spent.sum() > 0)
    weights = spent if timed else table["count"]
    groups = call_groups(table, codelets, (weights / weights.sum()).to_numpy(float))
    summed = float(spent.sum()) if timed else None
    blas, wall = recorded.blas_seconds, recorded.wall_seconds
    return CallMix(list(groups), summed, blas, wall, table, recorded.startup_seconds)


def call_groups(
    table: pd.DataFrame, codelets: Mapping[str, Codelet], shares: Floats | None = None
) -> Iterator[CallGroup]:
    """The rows of each kernel and variant. Without `shares`, each row is one call with none."""
    for kernel, rows in table.groupby("kernel", sort=False):
        codelet = codelets.get(str(kernel))
        dims, flags = list(codelet.dims if codelet else ()), []
        if codelet:
            flags = [flag for flag in (*codelet.flags, IMPLEMENTATION_FLAG) if flag in rows]
        if codelet and takes_batch(codelet.name):
            rows = rows.assign(**{BATCH: rows.get(BATCH, 1)})
            dims += [BATCH] if BATCH not in dims and (rows[BATCH] > 1).any() else []
        for (_, *values), part in rows.groupby(["kernel", *flags], sort=False, dropna=False):
            at = part.index.to_numpy(np.intp)
            yield CallGroup(
                str(kernel),
                {flag: str(v) for flag, v in zip(flags, values, strict=True) if not pd.isna(v)},
                {dim: part[dim].to_numpy(float) for dim in dims},
                at,
                np.ones(len(at)) if shares is None else part["count"].to_numpy(float),
                np.zeros(len(at)) if shares is None else shares[at],
            )


def predict_mix(mix: CallMix, entries: Sequence[Entry]) -> dict[CallGroup, GroupTimes]:
    """The times of each group that one device class, with these entries, has a model of."""
    names = dict.fromkeys(entry.kernel for entry in entries)
    variants = {name: Variants([e for e in entries if e.kernel == name]) for name in names}
    times = {}
    for group in mix.groups:
        if group.kernel in variants:
            cost = variants[group.kernel].cost(group.flags)
            fields = [np.broadcast_to(f, group.counts.shape) for f in cost.estimate(group.sizes)]
            if BATCH in group.sizes and not (BATCH in cost.dims or takes_batch(group.kernel)):
                fields[:3] = [group.sizes[BATCH] * field for field in fields[:3]]
            times[group] = GroupTimes(cost, *fields)
    return times


def extrapolated_calls(times: Mapping[CallGroup, GroupTimes]) -> Iterator[ExtrapolatedCall]:
    """Each has its share of the table or of the predicted time, whichever is greater."""
    total = sum(group.counts @ each.seconds for group, each in times.items())
    for group, each in times.items():
        shares = np.maximum(group.shares, group.counts * each.seconds / total)
        for row in np.flatnonzero(each.extrapolated):
            sizes = {dim: int(column[row]) for dim, column in group.sizes.items()}
            device = each.cost.entry.device
            yield ExtrapolatedCall(group.kernel, device, group.flags, sizes, float(shares[row]))


def recorded_class(model: Model, mix: CallMix | None = None) -> str | None:
    """The CPU class with the library and the threads that the program was recorded with.

    Without `mix`, the calls are those that the model's folder keeps. None if there are no calls,
    if they do not name their library, or if no class has it with those threads.
    """
    if mix is None:
        if model.folder is None or not (model.folder / CALLS).is_file():
            return None
        mix = read_mix(model.folder / CALLS, model.file.entries)
    shares = {
        device: _share_with_recorded_threads(model, mix, device)
        for device in classes_with_library(model, mix.table)
    }
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best and shares[best] > 0.5 else None


def _share_with_recorded_threads(model: Model, mix: CallMix, device: str) -> float:
    """Of the calls that the class has models of. A library that tells no count has one thread."""
    threads = mix.table["threads"].fillna(1).to_numpy()
    same = modelled = 0.0
    for group in mix.groups:
        if cost := model.find(group.kernel, device, group.flags):
            same += group.shares @ (threads[group.rows] == (cost.entry.conditions.threads or 1))
            modelled += group.shares.sum()
    return float(same / modelled) if modelled else 0.0


def unmodelled(mix: CallMix, modelled: Sequence[CallGroup]) -> dict[str, float]:
    """The share of each other kernel, the greatest first."""
    shares: dict[str, float] = {}
    for group in mix.groups:
        if group not in modelled:
            shares[group.kernel] = shares.get(group.kernel, 0) + float(group.shares.sum())
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
