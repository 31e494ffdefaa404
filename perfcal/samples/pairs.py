"""Pairs of samples: two timings of one shape, which met the machine in the same state."""

from __future__ import annotations

import pandas as pd

from perfcal.samples.series import Series

#: Two samples are no pair if they lie further apart than this many times the median pair.
_WIDEST_GAP = 4
#: `at_s` is stored in whole milliseconds.
_TICK_SECONDS = 1e-3


def paired_samples(old: Series, new: Series) -> pd.DataFrame:
    """A row for each pair, with the dimensions, `at_s`, and the `ratio` of new time to old.

    Each new sample pairs with the nearest old one, and an old one keeps only its nearest. There
    are no rows unless the two were timed in turns.
    """
    dims = list(new.entry.dims)
    if not _took_turns(old, new):
        return pd.DataFrame(columns=[*dims, "at_s", "ratio"])
    olds, news = (
        each.samples[[*dims, "at_s", "time_s"]].dropna().astype(float).sort_values("at_s")
        for each in (old, new)
    )
    olds = olds.assign(old_at_s=olds["at_s"], old_row=range(len(olds)))
    pairs = pd.merge_asof(news, olds, on="at_s", by=dims or None, direction="nearest").dropna()
    pairs["gap"] = (pairs["at_s"] - pairs["old_at_s"]).abs()
    pairs["ratio"] = pairs["time_s_x"] / pairs["time_s_y"]
    pairs = pairs.sort_values("gap", kind="stable").drop_duplicates("old_row")
    is_near = pairs["gap"] <= _WIDEST_GAP * (pairs["gap"].median() + _TICK_SECONDS)
    return pairs.loc[is_near, [*dims, "at_s", "ratio"]]


def _took_turns(old: Series, new: Series) -> bool:
    """Whether one measurement timed both, on the same cores.

    A folder may hold several measurements, whose moments all count from 0. The saved speed tells
    them apart, since each has its own. Without one, only the values of a choice are known to pair.
    """
    a, b = old.entry, new.entry
    return (
        old.model is new.model
        and all("at_s" in each.samples for each in (old, new))
        and (a.speed, a.conditions.cpus) == (b.speed, b.conditions.cpus)
        and (a.speed is not None or bool(a.choices and a.device == b.device))
    )
