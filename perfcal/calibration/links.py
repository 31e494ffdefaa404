"""`fit --link`: a table of transfers becomes the link between two memories."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from perfcal.formats.folder import MODEL, Folder
from perfcal.measure.links import fit_link
from perfcal.samples.columns import Source, described
from perfcal.samples.timing_table import TableOptions, TimingTable, read_timings
from perfcal.units import format_fraction
from perfcal_runtime.devices import KINDS
from perfcal_runtime.devices.base import HOST, NODE
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import load_model
from perfcal_runtime.models.schema import Link

_TRANSFER = described("transfer", ["bytes"], {})
#: A link that misses a quarter of its rows by more than this deserves a warning.
_POOR = 0.25


def link_ends(link: str | Sequence[str], out: Folder | None) -> tuple[str, str]:
    """The source and the target. Where the folder has GPUs or nodes, they must be among those."""
    names = [str(each).strip() for each in (link.split(",") if isinstance(link, str) else link)]
    if len(names) != 2 or names[0] == names[1]:
        raise InputError(f"--link: give two different memories, as in host,cuda0, not {link!r}")
    devices = load_model(out).file.devices if out and Path(out, MODEL).exists() else ()
    known = list(dict.fromkeys([HOST, *(name for each in devices for name in each.memories)]))
    stems = "|".join([NODE, *(kind for kind in KINDS if kind != "cpu")])
    for name in names:
        if name not in known and (len(known) > 1 or not re.fullmatch(rf"({stems})\d+", name)):
            choices = ", ".join(known) if len(known) > 1 else "host, cuda0, cuda1 and so on"
            raise InputError(f"--link: there is no memory {name!r}; choose from {choices}")
    return names[0], names[1]


def read_transfers(source: Source, options: TableOptions) -> TimingTable:
    """A table of timings whose one dimension is `bytes`. It needs no kernel and no device."""
    if re.search(r"(?i)(?<![a-z])[kmg]i?b", sizes := options.columns.get("bytes", "")):
        raise InputError(f"the column {sizes} does not seem to be in bytes; convert it to those")
    columns = {"kernel": "", "device": "", **options.columns}
    options = replace(options, kernel=_TRANSFER.name, device=HOST, columns=columns)
    return read_timings(source, options, {_TRANSFER.name: _TRANSFER})


def link_of(source: str, target: str, samples: pd.DataFrame) -> Link:
    """The link of the median time at each size."""
    medians = samples.groupby("bytes")["time_s"].median()
    if len(medians) < 2 or medians.iloc[-1] <= medians.iloc[0]:
        raise InputError(
            "the time of these transfers does not grow with their bytes, so they tell no "
            "bandwidth; give a small size and a large one, such as 1 kB and 64 MB"
        )
    points = tuple((int(size), float(seconds)) for size, seconds in medians.items())
    # It takes the place of the link that the runtime uses, which for the host is the pageable one.
    link = fit_link(source, target, HOST not in (source, target), points)
    errors = (link.latency + samples["bytes"] / link.bandwidth) / samples["time_s"] - 1
    words = samples.drop(columns=["kernel", "device"]).select_dtypes(exclude="number")
    if mixed := [name for name in words if 1 < words[name].nunique() <= len(words) / len(medians)]:
        kinds = ", ".join(map(str, words[mixed[0]].dropna().unique()[:4]))
        raise InputError(
            f"a link has one speed, and these transfers differ in {mixed[0]} ({kinds}); "
            f"choose one with --where {mixed[0]}=VALUE"
        )
    if (error := float(np.quantile(np.abs(errors), 0.75))) > _POOR:
        message = (
            f"the link misses a quarter of the rows by {format_fraction(error)} or more; if they "
            "mix directions, devices or kinds of memory, choose one with --where"
        )
        warnings.warn(message, ModelWarning, stacklevel=3)
    return link
