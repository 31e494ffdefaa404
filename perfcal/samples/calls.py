"""A table of calls to predict. Every row must be usable, since results are matched by position."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.samples.columns import Rows, Source, Table, described
from perfcal.samples.csv_dialect import column_name
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model
from perfcal_runtime.models.model import builtin_flags
from perfcal_runtime.models.schema import Entry


class Batch(NamedTuple):
    """Rows of one kernel, device and variant."""

    kernel: str
    device: str
    flags: dict[str, str]
    sizes: dict[str, list[int]]
    rows: list[int]


def read_shapes(
    source: Source, model: Model, *, kernel: str | None, device: str | None
) -> list[Batch]:
    entries = model.file.entries
    dims = {column_name(dim) for entry in entries for dim in entry.dims}
    table = Table(source, dims.__contains__, f"the dimensions ({', '.join(sorted(dims))})")
    names = list(dict.fromkeys(entry.kernel for entry in entries))
    if kernel is None and len(names) == 1 and "kernel" not in table:
        kernel = names[0]
    devices = table.labels("device", device, {entry.device for entry in entries})
    batches: list[Batch] = []
    for name, rows in table.kernels(kernel, names).items():
        if own := [entry for entry in entries if entry.kernel == name]:
            batches += _batches(table, own, rows, devices[rows])
        elif failed := [each for each in model.file.failures if each.kernel == name]:
            table.reject(rows, f"{name} failed in the latest calibration: {failed[0].reason}")
        else:
            table.reject(rows, f"the model has no kernel {name!r}; it has {', '.join(names)}")
    if faults := table.left_out():
        raise InputError(f"{'; '.join(map(str, faults[:3]))}. Correct or remove such rows")
    return batches


def is_recording(source: Source) -> bool:
    """Whether the table is a program's calls, with how often each was made and how long it took."""
    if isinstance(source, pd.DataFrame):
        return {"count", "time_s"} <= {column_name(str(title)) for title in source.columns}
    if not Path(source).is_file():  # a pipe can be read only once
        return False
    with contextlib.suppress(InputError):  # `read_shapes` has the better message
        table = Table(source, {"count", "time_s"}.__contains__, "kernel and the dimensions")
        return "count" in table and "time_s" in table
    return False


def kernel_of(entries: Sequence[Entry]) -> Codelet:
    """A description of the entries' kernel, with all their dimensions and flags."""
    flags: dict[str, Sequence[str]] = dict(builtin_flags(entries[0].kernel))
    for entry in entries:
        for flag, value in entry.variant.items():
            if flag != IMPLEMENTATION_FLAG and value not in flags.get(flag, ()):
                flags[flag] = [*flags.get(flag, ()), value]
    dims = dict.fromkeys(dim for entry in entries for dim in entry.dims)
    return described(entries[0].kernel, list(dims), flags)


def _batches(
    table: Table, entries: Sequence[Entry], rows: Rows, devices: NDArray[np.object_]
) -> Iterator[Batch]:
    kernel = kernel_of(entries)
    if lack := table.lacking(kernel):
        raise InputError(f"{table.cells.header}: {lack}")
    having = list(dict.fromkeys(entry.device for entry in entries))
    devices[devices == ""] = "cpu" if "cpu" in having else having[0]
    sizes = {dim: table.sizes(dim, rows, least=0) for dim in kernel.dims}
    flags = table.flags(kernel, rows)
    for (device, *values), group in pd.DataFrame({"device": devices, **flags}).groupby(
        ["device", *flags], sort=False
    ):
        at = group.index.to_numpy()
        if device not in having:
            cause = f"the model has {kernel.name} on {', '.join(having)}, not on {device!r}"
            table.reject(rows[at], cause)
        elif table.usable[rows[at]].all():
            given = {flag: value for flag, value in zip(flags, values, strict=True) if value}
            shapes = {dim: column[at].astype(int).tolist() for dim, column in sizes.items()}
            yield Batch(kernel.name, device, given, shapes, rows[at].tolist())
