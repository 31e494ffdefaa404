"""From samples to the table that is fitted: warm-up left out, drift taken out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from perfcal.measure.records import Sample
from perfcal_runtime.models.schema import Conditions, Key

#: Reference readings are smoothed over this many samples of one worker, taken without a pause.
_WINDOW, _PAUSE = 5, 0.15
#: A worker's first samples count as warm-up while they take this many times what others do.
_WARM_UP_RATIO = 3.0
#: Roughly what a sample costs after it is taken: tabling, fitting and writing.
SECONDS_PER_SAMPLE = 3e-5


class Readings:
    """The samples of one measurement, with what can be told of each from the others.

    `frame` has a row for each sample: `target` and `shape` (numbers that stand for them),
    `device`, `worker`, `at_s`, `raw_s`, `reference_s`, and

    own_s: `raw_s` without the time in which the core ran something else.
    valid: the time is positive and finite.  settled: it is valid, and not part of a warm-up.
    speed: the smoothed reference time, over its median in the device class.
    drift: `speed` to the power by which this target was seen to follow it, times `raw_s / own_s`.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self.keys: dict[Key, int] = {}
        shapes: dict[tuple[int, ...], int] = {}
        rows = []
        for each in samples:
            target = self.keys.setdefault(each.key, len(self.keys))
            shape = shapes.setdefault((target, *each.dims.values()), len(shapes))
            times = each.at_s, each.raw_s, each.raw_s - each.stolen_s, each.reference_s
            rows.append((target, shape, each.key.device, each.worker, *times))
        names = ["target", "shape", "device", "worker", "at_s", "raw_s", "own_s", "reference_s"]
        frame = pd.DataFrame(rows, columns=names)
        frame = self.frame = frame.astype(dict.fromkeys(names[-4:], float))
        frame["valid"] = np.isfinite(frame.own_s) & (frame.own_s > 0)
        frame["settled"] = frame.valid & ~_warming(frame[frame.valid]).reindex(
            frame.index, fill_value=False
        )
        settled = frame[frame.settled]
        frame["speed"] = _speed(settled).reindex(frame.index).fillna(1.0)
        powers = _sensitivity(frame[frame.settled])
        frame["drift"] = frame.speed ** frame.target.map(powers).fillna(0.0)
        frame["drift"] *= (frame.raw_s / frame.own_s).where(frame.valid, 1.0)

    def of(self, key: Key) -> pd.DataFrame:
        return self.frame[self.frame.target == self.keys.get(key, -1)]

    def table(self, rows: pd.Index, conditions: Mapping[str, Conditions]) -> pd.DataFrame:
        """These rows of `frame` in the columns of `samples.csv`."""
        samples = [self.samples[row] for row in rows]
        chosen = self.frame.loc[rows].reset_index(drop=True)
        known = [conditions[each.key.device] for each in samples]
        names = {"kernel": [each.key.kernel for each in samples], "device": chosen.device}
        rest = {
            "time_s": _rounded(chosen.raw_s / chosen.drift),
            "raw_s": _rounded(chosen.raw_s),
            "round": [each.round for each in samples],
            "at_s": chosen.at_s.round(3),
            "drift": chosen.drift.round(4),
            "worker": chosen.worker,
            "cache": [each.cache for each in known],
            "threads": [each.threads for each in known],
            "busy": [each.busy_workers for each in known],
        }
        parts = names, [each.dims for each in samples], [dict(each.key.variant) for each in samples]
        return pd.concat([pd.DataFrame(part) for part in (*parts, rest)], axis=1)


def _rounded(seconds: pd.Series) -> list[float]:
    """More digits would only make the file larger."""
    return [float(f"{each:.5g}") for each in seconds]


def _warming(frame: pd.DataFrame) -> pd.Series:
    """Marks each worker's unbroken run of slow first samples of each target."""
    usual = frame.groupby("shape").own_s.transform("min")
    slow = frame.own_s > _WARM_UP_RATIO * usual
    # A shape that was never seen at its usual speed must not end the run.
    alone = frame.groupby("shape").raw_s.transform("size") == 1
    unbroken = (slow | alone).groupby([frame.target, frame.worker]).cummin()
    return (slow & unbroken).astype(bool)


def _speed(frame: pd.DataFrame) -> pd.Series:
    reference = frame.reference_s.where(np.isfinite(frame.reference_s) & (frame.reference_s > 0))
    previous = frame.shift()
    pause = frame.at_s - previous.at_s - frame.raw_s > _PAUSE
    stretch = (pause | (frame.worker != previous.worker)).cumsum()
    windows = reference.groupby(stretch).rolling(_WINDOW, center=True, min_periods=1)
    smooth = windows.median().droplevel(0)
    return smooth / smooth.groupby(frame.device).transform("median")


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
    prior = 0.005  # draws the slope to 1 where there is little drift to learn from
    moments = pd.DataFrame({"xy": x * y, "xx": x * x}).groupby(frame.target).sum() + prior
    return (moments.xy / moments.xx).clip(0, 1.25)
