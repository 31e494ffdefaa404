"""Whether samples can be trusted."""

from __future__ import annotations

import numpy as np
import pandas as pd

from perfcal.fit.warning_kinds import (
    CONTRADICTED,
    IMPOSSIBLE_RATE,
    PREEMPTED,
    SLOW_WORKER,
    TOO_NOISY,
)
from perfcal.measure.readings import within_shape
from perfcal_runtime.models.formula import Formula
from perfcal_runtime.models.schema import Diagnostic, Entry, Spread

#: The noise floor past which a model is not published. Well before that, the fit warns.
_USELESS = 0.25
#: No drift explains timings that are typically this many times off the model that they gave.
_CONTRADICTED = 5.0
_SLOW_WORKER = 1.15
#: Time on the clock over time on the core, past which the machine counts as shared.
SHARED = 1.1


def unusable(rows: pd.DataFrame) -> str | None:
    """Why one target's rows of `Readings.frame` cannot be fitted."""
    if rows.empty:
        return "no shape could be timed"
    if rows.valid.mean() < 0.5:
        return "most of its timings were under a nanosecond or not a number"
    return None


def too_noisy(noise: Spread | None) -> str | None:
    """Why a fit with this noise says nothing of the kernel."""
    if noise is None or noise.median <= _USELESS:
        return None
    return TOO_NOISY.warning(f"its noise floor is {noise.median:.0%}").text


def impossible(entry: Entry, table: pd.DataFrame) -> str | None:
    """Why a fitted model of these samples cannot be true."""
    if entry.built_in and IMPOSSIBLE_RATE.code in entry.warning_codes:
        return entry.warnings[entry.warning_codes.index(IMPOSSIBLE_RATE.code)]
    predicted = Formula(entry).array(list(table[list(entry.dims)].to_numpy(float).T))
    ratio = float(np.median(table.raw_s / predicted))
    if not 1 / _CONTRADICTED < ratio < _CONTRADICTED:
        return CONTRADICTED.warning(f"its calls took {ratio:.2g} times what the model says").text
    return None


def device_warnings(frame: pd.DataFrame) -> dict[str, list[Diagnostic]]:
    """What is amiss with the workers behind `Readings.frame`, by device class."""
    found = {}
    for device, rows in frame[frame.settled].groupby("device"):
        found[device] = _slow_workers(str(device), rows)
        if (load := preemption(rows)) > SHARED:
            held = f"other processes held the cores of {device} for {1 - 1 / load:.0%}"
            found[device].append(PREEMPTED.warning(f"{held} of the timed span"))
    return found


def preemption(rows: pd.DataFrame) -> float:
    """The samples' time on the clock over their time on the core."""
    return float(rows.raw_s[rows.settled].sum() / rows.own_s[rows.settled].sum())


def slow_workers(rows: pd.DataFrame) -> dict[str, float]:
    """By how much each slow worker of one class lags, on the shapes that several of them timed."""
    rows = rows[rows.groupby("shape").worker.transform("nunique") > 1]
    lags = within_shape(rows, "own_s").groupby(rows.worker).agg(["median", "size"])
    lags = lags["median"][lags["size"] >= 20]
    if len(lags) < 2:
        return {}
    usual = lags.quantile(0.25, interpolation="lower")  # most of a class may be slow
    ratios = np.exp(lags - usual)
    return {str(worker): ratio - 1 for worker, ratio in ratios.items() if ratio > _SLOW_WORKER}


def _slow_workers(device: str, rows: pd.DataFrame) -> list[Diagnostic]:
    return [
        SLOW_WORKER.warning(
            f"{worker} takes {lag:.0%} longer than the other {device} workers, "
            "which share one model"
        )
        for worker, lag in slow_workers(rows).items()
    ]
