"""Writing a model in the form that another program reads."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import pandas as pd

from perfcal.files import write_files
from perfcal.formats.base import ExportFiles
from perfcal.formats.code.c_header import format_header
from perfcal.formats.code.fortran_module import format_fortran
from perfcal.formats.code.python_module import format_module
from perfcal.formats.folder import HEADER, Folder, require_writable
from perfcal.formats.pastix.writing import write_pastix
from perfcal.formats.starpu.cost_header import format_cost_header
from perfcal.formats.starpu.writing import write_histories
from perfcal.samples.table import read_samples
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.batch import unbatched


@dataclass(frozen=True)
class Exported:
    """The files written, and what their user should know: errors of refits, gaps, settings."""

    files: list[Path]
    notes: list[str]


class StarpuOptions(NamedTuple):
    """The options of an export, which so far only StarPU's takes."""

    host: str | None
    tiles: Sequence[int]
    symbols: str | Mapping[str, str]


def _c(model: Model, options: StarpuOptions) -> ExportFiles:
    return ExportFiles({HEADER: format_header(model, _samples(model))})


def _python(model: Model, options: StarpuOptions) -> ExportFiles:
    return ExportFiles({"generated_model.py": format_module(model)})


def _fortran(model: Model, options: StarpuOptions) -> ExportFiles:
    return ExportFiles({"generated_model.f90": format_fortran(model)})


def _starpu(model: Model, options: StarpuOptions) -> ExportFiles:
    single = unbatched(model)
    headers = _c(model, options).texts | {"perfcal_starpu.h": format_cost_header(single)}
    histories = write_histories(single, *options)
    return ExportFiles(histories.texts | headers, histories.notes)


def _pastix(model: Model, options: StarpuOptions) -> ExportFiles:
    return write_pastix(unbatched(model), _samples(model))


EXPORTERS: Mapping[str, Callable[[Model, StarpuOptions], ExportFiles]] = {
    "c": _c,
    "fortran": _fortran,
    "python": _python,
    "starpu": _starpu,
    "pastix": _pastix,
}


def export_model(
    model: str | os.PathLike[str] | Model,
    *,
    format: str,
    out: Folder,
    device: str | None = None,
    host: str | None = None,
    tiles: Sequence[int] = (),
    symbols: str | Mapping[str, str] | None = None,
    force: bool = False,
) -> Exported:
    """Write the model into the folder `out`, as `c`, `fortran`, `python`, `starpu` or `pastix`.

    device: the one class to export of its kind, such as `cpu-blis`.
    host, tiles, symbols: for StarPU, the host in the files' names, the tile sizes to list, and
        `cholesky` (the default), `chameleon`, or the kernel of each symbol of your own.
    force: replace files that exist and differ. Otherwise nothing is written if one does.
    """
    format = format.lower()
    if format not in EXPORTERS:
        raise InputError(f"there is no format {format!r}; choose one of {', '.join(EXPORTERS)}")
    if format != "starpu" and (host or len(tiles) or symbols):
        raise InputError("--host, --tiles and --symbols belong to --format starpu; leave them out")
    loaded = load_model(model) if device is None else _narrowed(load_model(model), device)
    require_writable(out)
    output = EXPORTERS[format](loaded, StarpuOptions(host, list(tiles), symbols or "cholesky"))
    files = {Path(out, name): text for name, text in output.texts.items()}
    if not force:
        _require_no_loss(files)
    write_files(files)
    return Exported(list(files), output.notes)


def _samples(model: Model) -> pd.DataFrame:
    sampled = any(entry.samples for entry in model.file.entries)
    return read_samples(model.folder) if model.folder and sampled else pd.DataFrame()


def _narrowed(model: Model, name: str) -> Model:
    """The model without the other classes of this device's kind."""
    file = model.file
    chosen = next((device for device in file.devices if device.name == name), None)
    if chosen is None:
        names = ", ".join(device.name for device in file.devices)
        raise InputError(f"the model has no device {name!r}; choose one of {names}")
    devices = {
        each.name: each for each in file.devices if each.kind != chosen.kind or each is chosen
    }
    entries = tuple(entry for entry in file.entries if entry.device in devices)
    narrowed = msgspec.structs.replace(file, devices=tuple(devices.values()), entries=entries)
    return Model(narrowed, model.folder)


def _require_no_loss(files: Mapping[Path, str]) -> None:
    taken = [
        path
        for path, text in files.items()
        if os.path.lexists(path) and not (path.is_file() and path.read_bytes() == text.encode())
    ]
    if taken:
        others = f" and {len(taken) - 1} more files exist" if len(taken) > 1 else " exists"
        raise InputError(
            f"{taken[0]}{others}, so nothing was written; choose another --out, or give --force"
        )
