"""Whether samples can be trusted."""

from __future__ import annotations

import numpy as np
import pandas as pd

from perfcal.measure.drift import within_shape
from perfcal_runtime.models.schema import Diagnostic, Spread

#: Median noise past which a model is not published. Well before that, the fit warns.
_USELESS = 0.50
_DRIFTING = 1.5
_SLOW_WORKER = 1.15
#: Time on the clock over time on the core, past which the machine counts as shared.
SHARED = 1.1


def unusable(rows: pd.DataFrame) -> str | None:
    """Why one target's rows of `Readings.frame` cannot be fitted."""
    if rows.empty:
        return "no shape could be timed"
    if rows.valid.mean() < 0.5:
        bad = int((~rows.valid).sum())
        return f"{bad} of its {len(rows)} timings were zero, negative or not a number"
    return None


def too_noisy(noise: Spread | None) -> str | None:
    """Why a fit with this noise says nothing of the kernel."""
    if noise is None or noise.median <= _USELESS:
        return None
    return f"repeats of one shape differ by {noise.median:.0%}; stop other work on the machine"


def device_warnings(frame: pd.DataFrame) -> dict[str, list[Diagnostic]]:
    """What is amiss with the workers behind `Readings.frame`, by device class."""
    found = {}
    for device, rows in frame[frame.settled].groupby("device"):
        found[device] = _slow_workers(str(device), rows)
        if (load := rows.raw_s.sum() / rows.own_s.sum()) > SHARED:
            found[device].append(
                Diagnostic(
                    "preempted",
                    f"other processes held the cores of {device} for {1 - 1 / load:.0%} of the "
                    "timed span; the models leave that time out, but an idle machine gives "
                    "better ones",
                )
            )
        own = rows.speed / rows.groupby("worker").speed.transform("median")
        low, high = np.quantile(own, [0.05, 0.95])
        if high / low > _DRIFTING:
            found[device].append(
                Diagnostic(
                    "drift",
                    f"the speed of {device} varied by a factor of {high / low:.1f} while it was "
                    "measured; the models give its typical speed",
                )
            )
    return found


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
        Diagnostic(
            "slow-worker",
            f"{worker} takes {lag:.0%} longer than the other {device} workers, "
            "which share one model",
        )
        for worker, lag in slow_workers(rows).items()
    ]
