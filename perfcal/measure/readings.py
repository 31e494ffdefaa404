"""From samples to the table that is fitted: warm-up left out, drift taken out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.machine_speed import MOST_SLOWDOWN, baseline_seconds, speed_of
from perfcal.measure.records import LEAST_SECONDS, SampleBatch
from perfcal_runtime import kernels
from perfcal_runtime.models.schema import Conditions, Key, MachineSpeed

#: A worker's first samples count as warm-up while they take this many times what others do.
_WARM_UP_RATIO = 3.0
_COLUMNS = ("raw_s", "preempted_s", "reference_s", "round", "at_s")


class Readings:
    """The samples of one measurement, with what can be told of each from the others.

    `frame` has a row for each sample: `target` and `shape` (numbers that stand for them),
    `device`, `worker`, `at_s`, `raw_s`, `single_s`, `reference_s`, and

    own_s: `raw_s` without the time in which the core ran something else.
    valid: the time is positive and finite.  settled: it is valid, and not part of a warm-up.
        Of a shape that was timed by both of a GPU's timers, only the blocked samples are settled.
    gpu_timer: `blocked` or `plain`, and empty on a CPU.
    speed: the reference's time, over its time at the speed that the models describe.
    power: of `speed`, by which this target was seen to follow it.
    drift: `speed ** power`, times `raw_s / own_s`.
    pool: names the samples whose references are comparable.
    """

    def __init__(
        self,
        batches: Sequence[SampleBatch],
        conditions: Mapping[Key, Conditions],
        hardware: Mapping[str, str] = {},
    ) -> None:
        """`hardware` names the processor of each device class."""
        self._conditions = conditions
        self._pools: dict[str, pd.DataFrame] = {}
        self._batches: dict[Key, list[SampleBatch]] = {}
        for batch in batches:
            self._batches.setdefault(batch.key, []).append(batch)
        self._sizes = {key: _stacked(own, "shapes", int) for key, own in self._batches.items()}
        self._rows: dict[Key, slice] = {}
        parts, rows, shapes = [], 0, 0
        for number, (key, own) in enumerate(self._batches.items()):
            shape_of = np.unique(self._sizes[key], axis=0, return_inverse=True)[1].ravel()
            columns = {name: _stacked(own, name, float) for name in _COLUMNS}
            workers = np.repeat([batch.worker for batch in own], list(map(len, own))).astype(object)
            timers = [timer for batch in own for timer in batch.gpu_timer or ("",) * len(batch)]
            labels = {
                "gpu_timer": np.array(timers, object),
                "target": number,
                "device": key.device,
                "pool": np.array(
                    [_pool(batch, conditions[key], hardware) for batch in own], object
                ).repeat(list(map(len, own))),
                "memory_s": np.repeat([batch.memory_s for batch in own], list(map(len, own))),
                "built_in": kernels.find(key.kernel) is not None,
            }
            singles = [seconds for batch in own for seconds in batch.single_s or batch.raw_s]
            columns["single_s"] = np.array(singles, float)
            parts.append(
                pd.DataFrame({"shape": shapes + shape_of, "worker": workers, **labels, **columns})
            )
            self._rows[key] = slice(rows, rows + len(shape_of))
            rows, shapes = rows + len(shape_of), shapes + int(shape_of.max()) + 1
        names = [
            "shape",
            "worker",
            "target",
            "device",
            "pool",
            "memory_s",
            "built_in",
            "gpu_timer",
            "single_s",
            *_COLUMNS,
        ]
        frame = (
            pd.concat(parts, ignore_index=True)
            if parts
            else pd.DataFrame(columns=names, dtype=float)
        )
        frame["own_s"] = frame.raw_s - frame.preempted_s
        frame["valid"] = np.isfinite(frame.own_s) & (frame.own_s > LEAST_SECONDS)
        has_blocked = frame["shape"].isin(frame["shape"][frame.gpu_timer == "blocked"])
        usable = frame.valid & ((frame.gpu_timer == "blocked") | ~has_blocked)
        warming = _warming(frame[usable]).reindex(frame.index, fill_value=False)
        frame["settled"] = usable & ~warming
        frame["speed"] = _speed(frame[frame.settled]).reindex(frame.index).fillna(1.0)
        frame["power"] = frame.target.map(_sensitivity(frame[frame.settled])).fillna(0.0)
        frame["drift"] = frame.speed**frame.power
        frame["drift"] *= (frame.raw_s / frame.own_s).where(frame.valid, 1.0)
        self.frame = frame

    def of(self, key: Key) -> pd.DataFrame:
        return self.frame.iloc[self._rows.get(key, slice(0))]

    def machine_speed(self, key: Key) -> MachineSpeed | None:
        """The speed that the target's times are corrected to, if the reference loops were read."""
        rows = self._pooled_with(key)
        rows = rows[rows.memory_s > 0]
        return speed_of(rows.reference_s, rows.memory_s, _spans(rows)) if len(rows) else None

    def mean_drift(self, key: Key) -> float:
        """The mean factor by which interference lengthened such a kernel's calls.

        It is taken over the whole measurement, so classes that are compared get the same factor.
        """
        rows = self._pooled_with(key)
        power = self.of(key).power.iloc[0]
        return float(np.average(rows.speed**power, weights=_spans(rows))) if len(rows) else 1.0

    def _pooled_with(self, key: Key) -> pd.DataFrame:
        pool = self.of(key).pool.iloc[-1]
        if pool not in self._pools:
            frame = self.frame
            self._pools[pool] = frame[
                frame.settled & (frame.pool == pool) & (frame.reference_s > 0)
            ]
        return self._pools[pool]

    def table(self, key: Key, *, settled: bool = True) -> pd.DataFrame:
        """One target's samples in the columns of `samples.csv`: the settled ones, or else all."""
        rows, conditions = self.of(key), self._conditions[key]
        kept = rows.settled.to_numpy() if settled else np.ones(len(rows), bool)
        rows, sizes = rows[kept], self._sizes[key][kept]
        columns = {
            "kernel": key.kernel,
            "device": key.device,
            **dict(zip(self._batches[key][0].dims, sizes.T, strict=True)),
            **dict(key.variant),
            "time_s": _rounded((rows.raw_s / rows.drift).to_numpy()),
            "raw_s": _rounded(rows.raw_s.to_numpy()),
            "round": rows["round"].to_numpy(int),
            "at_s": rows.at_s.round(3).to_numpy(),
            "drift": rows.drift.round(3).to_numpy(),
            "worker": rows.worker.to_numpy(),
            "cache": conditions.cache,
            "threads": conditions.threads,
            "busy": conditions.busy_workers,
        }
        if (is_median := rows.single_s.ne(rows.raw_s) & rows.valid).any():
            columns["single_s"] = _rounded(rows.single_s.where(is_median).to_numpy())
        if rows.gpu_timer.ne("").any():
            columns["gpu_timer"] = rows.gpu_timer.to_numpy()
        return pd.DataFrame(columns)


def _stacked(batches: Sequence[SampleBatch], column: str, kind: type) -> NDArray[Any]:
    return np.array([cell for batch in batches for cell in getattr(batch, column)], kind)


def _rounded(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """To five digits, since more would only make the file larger."""
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.clip(4 - np.floor(np.log10(np.abs(seconds))), 0, 22)
        return np.asarray(np.rint(seconds * scale) / scale)


def _warming(frame: pd.DataFrame) -> pd.Series:
    """Marks each worker's unbroken run of slow first samples of each target."""
    usual = frame.groupby("shape").own_s.transform("min")
    slow = frame.own_s > _WARM_UP_RATIO * usual
    # A shape that was never seen at its usual speed must not end the run.
    alone = frame.groupby("shape").raw_s.transform("size") == 1
    unbroken = (slow | alone).groupby([frame.target, frame.worker]).cummin()
    return (slow & unbroken).astype(bool)


def _pool(batch: SampleBatch, conditions: Conditions, hardware: Mapping[str, str]) -> str:
    """The loops take the same time on equal cores under equal load. A gemm's is its library's."""
    device, threads = batch.key.device, conditions.threads or 1
    if batch.memory_s:
        return f"{hardware.get(device, device)}, {threads * (conditions.busy_workers or 1)} busy"
    return f"{device}, {threads} threads"


def _spans(rows: pd.DataFrame) -> pd.Series:
    """About how long each sample's reading of the reference stood for the machine's speed."""
    return rows.raw_s.clip(1e-4, 1e-2)


def _speed(frame: pd.DataFrame) -> pd.Series:
    """The reference's time at each sample, over its baseline time.

    A gemm is held to its median instead, since a GPU is quickest only until it has warmed up.
    """
    read = frame[np.isfinite(frame.reference_s) & (frame.reference_s > 0)]
    levels = {
        pool: (baseline_seconds if rows.memory_s.any() else np.median)(rows.reference_s)
        for pool, rows in read.groupby("pool")
    }
    speed = read.reference_s / read.pool.map(levels).astype(float)
    return speed.clip(1 / MOST_SLOWDOWN, MOST_SLOWDOWN)


def within_shape(frame: pd.DataFrame, column: str) -> pd.Series:
    """The logarithm of a column, less its mean over the repeats of each shape."""
    logs = np.log(frame[column])
    return logs - logs.groupby(frame["shape"]).transform("mean")


def _sensitivity(frame: pd.DataFrame) -> pd.Series:
    """By target, the slope of its time against the reference's, both on a log scale.

    A kernel that waits for memory follows the reference less than gemm does, and a reference
    that is mostly noise earns a slope near zero, so the correction cannot do much harm.
    """
    x, y = within_shape(frame, "speed"), within_shape(frame, "own_s")
    y = x + (y - x).clip(-0.7, 0.7)  # an interruption is no evidence
    moments = pd.DataFrame({"xy": x * y, "xx": x * x}).groupby(frame.target).sum()
    # Where repeats show little drift, a built-in kernel is taken to follow the reference.
    assumed, prior = frame.built_in.groupby(frame.target).mean(), 0.005
    return ((moments.xy + prior * assumed) / (moments.xx + prior)).clip(0, 1.25)
