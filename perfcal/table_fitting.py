"""Fitting models to timings that were taken elsewhere."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import pandas as pd

from perfcal.fit.entries import fit_entries
from perfcal.fit.summary import Summary, summarise
from perfcal.formats.folder import Folder, publish, require_compatible, require_writable
from perfcal.remarks import Remark
from perfcal.samples.columns import Source
from perfcal.samples.tool_output import read_timings
from perfcal_runtime.codelets import Codelet
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model
from perfcal_runtime.models.classic import file_of_entries


@dataclass(frozen=True)
class Fitted:
    """The model, how good each new entry is, and the rows that could not be used."""

    model: Model
    summaries: list[Summary]
    left_out: list[Remark]


def fit_tables(
    tables: Source | Sequence[Source],
    *,
    out: Folder | None = None,
    kernel: str | Codelet | None = None,
    device: str | None = None,
    dims: Sequence[str] = (),
) -> Fitted:
    """Fit a model to each kernel, variant and device in some files or DataFrames.

    out: the calibration folder to add them to. Without it, nothing is written.
    kernel, device: stand in for missing columns. A codelet also brings its dimensions, flags,
        terms and flops.
    dims: the columns that are the dimensions of a kernel that is not built in.
    """
    sources = [tables] if isinstance(tables, (str, os.PathLike, pd.DataFrame)) else list(tables)
    if not sources:
        raise InputError("there is no table to fit; give a file or a DataFrame")
    if out is not None:
        require_writable(out)
        require_compatible(out, Fingerprint())
    codelets = {kernel.name: kernel} if isinstance(kernel, Codelet) else {}
    parts: list[pd.DataFrame] = []
    left_out: list[Remark] = []
    for source in sources:
        timings = read_timings(
            source,
            kernel=kernel.name if isinstance(kernel, Codelet) else kernel,
            device=device,
            dims=[dims] if isinstance(dims, str) else dims,
            codelets=codelets,
            devices={name for part in parts for name in part["device"].unique()},
        )
        codelets |= timings.kernels
        parts.append(timings.samples)
        left_out += timings.left_out
    samples = pd.concat(parts, ignore_index=True)
    del parts, timings  # a million rows are worth holding only once
    if left_out:
        warnings.warn(_describe(left_out, len(samples)), ModelWarning, stacklevel=2)
    entries = [
        msgspec.structs.replace(entry, source="table")
        for entry in fit_entries(samples, codelets=codelets)
    ]
    file = file_of_entries(entries)
    model = Model(file) if out is None else publish(out, file, samples)
    return Fitted(model, summarise(entries), left_out)


def _describe(left_out: Sequence[Remark], used: int) -> str:
    count = sum(len(each.places) for each in left_out)
    return "\n  ".join([f"{count} of {count + used} rows were left out:", *map(str, left_out)])
