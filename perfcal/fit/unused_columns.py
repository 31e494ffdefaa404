"""Warns where the rows of one shape disagree, and differ in a column that the fit ignores."""

from __future__ import annotations

import shlex
from collections.abc import Collection

import numpy as np
import pandas as pd

from perfcal.fit.warning_kinds import UNUSED_COLUMN
from perfcal.samples.csv_dialect import column_name
from perfcal.samples.table import METADATA
from perfcal.samples.time_column import is_timing
from perfcal_runtime.models.schema import Diagnostic, Entry

_LEAST_SPREAD = 0.08  # the standard deviation of the time's logarithm within a shape
_SHOWN_COLUMNS = 6


def unused_column_warning(
    rows: pd.DataFrame, entry: Entry, titles: Collection[str]
) -> Diagnostic | None:
    """The warning for an entry's samples. It quotes no cell, since it is stored with the model.

    `titles` are the columns of the user's tables, some of which the samples keep as `table_NAME`.
    """
    shapes = [rows[dim] for dim in entry.dims] or np.zeros(len(rows))
    logs = np.log(rows["time_s"].astype(float)).groupby(shapes)
    if not logs.var().mean() >= _LEAST_SPREAD**2:
        return None
    used = {*entry.dims, *entry.variant, *METADATA}
    unused = [t for t in rows if not used & {t, column_name(t)} and not is_timing(column_name(t))]
    by_shape = rows.groupby(shapes)
    varying = [title for title in unused if by_shape[title].nunique(dropna=False).max() > 1]
    if not varying:
        return None
    # A setting has fewer values than a measured quantity or an identifier.
    varying.sort(key=lambda title: rows[title].nunique())
    names = [title if title in titles else title.removeprefix("table_") for title in varying]
    shown = ", ".join(names[:_SHOWN_COLUMNS]) + " and more" * (len(names) > _SHOWN_COLUMNS)
    column = names[0] if len(names) == 1 else "COLUMN"
    return UNUSED_COLUMN.warning(
        f"rows of one shape differ up to {np.exp((logs.max() - logs.min()).max()):.1f}-fold in "
        f"time, and also in the unused column{'s' * (len(names) > 1)} {shown}; unless that is "
        f"noise, give --by {shlex.quote(column)} for a variant of each value, "
        f"--where {shlex.quote(f'{column}=VALUE')} for one value, --best for the quickest row of "
        "each shape, or --columns or --dims for a device, a type, a batch or a size",
    )
