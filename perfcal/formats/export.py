"""Writing a model in the form that another program reads."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path

import msgspec

from perfcal.fit.classic import PRECISIONS, fit_classic
from perfcal.formats.base import ExportFiles
from perfcal.formats.code.languages import (
    describe_macros,
    format_fortran,
    format_header,
    format_module,
    macros_warning,
)
from perfcal.formats.folder import HEADER, Folder
from perfcal.formats.pastix.formulas import write_pastix
from perfcal.formats.starpu.writing import format_cost_header, write_histories
from perfcal.record.calls import read_calls
from perfcal.samples.columns import Source
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.batch import unbatched
from perfcal_runtime.publishing import (
    ANY_FILE,
    require_writable,
    write_files,
)


@dataclass(frozen=True)
class Exported:
    """The files written, and what their user should know: errors of refits, gaps, settings."""

    files: list[Path]
    notes: list[str]


def _c(
    model: Model,
    precision: str | None = None,
    shapes: Source | None = None,
    trsm_order: str = "rows",
) -> ExportFiles:
    precision, trsm_order = precision and precision.lower(), trsm_order.lower()
    if precision not in (None, *PRECISIONS):
        raise InputError(f"--precision must be one of s, d, c and z, not {precision!r:.60}")
    calls = None if shapes is None else read_calls(shapes).table
    fits = fit_classic(model, precision=precision, calls=calls, trsm_order=trsm_order)
    if precision and not any(fit.refit for fit in fits):
        raise InputError(
            f"the model has neither {precision}gemm nor {precision}trsm; "
            f"add them with `perfcal calibrate --precisions {precision}`"
        )
    kinds = {device.kind for device in model.file.devices}
    notes = [f"{f.group.prefix}: {describe_macros(f)}" for f in fits if f.group.kind in kinds]
    poor = [f"{fit.group.prefix}: {text}" for fit in fits if (text := macros_warning(fit))]
    return ExportFiles({HEADER: format_header(model, fits, trsm_order)}, notes, poor)


def _python(model: Model) -> ExportFiles:
    return ExportFiles({"generated_model.py": format_module(model)})


def _fortran(model: Model) -> ExportFiles:
    return ExportFiles({"generated_model.f90": format_fortran(model)})


def _starpu(
    model: Model,
    host: str | None = None,
    tiles: Sequence[int] = (),
    symbols: str | Mapping[str, str] = "cholesky",
) -> ExportFiles:
    single = unbatched(model)
    headers = {HEADER: format_header(model), "perfcal_starpu.h": format_cost_header(single)}
    histories = write_histories(single, host, tiles, symbols)
    return ExportFiles(histories.texts | headers, histories.notes)


def _pastix(model: Model) -> ExportFiles:
    return write_pastix(unbatched(model))


#: Each takes the model, and as keywords those options of `export_model` that belong to it.
EXPORTERS: Mapping[str, Callable[..., ExportFiles]] = {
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
    precision: str | None = None,
    shapes: Source | None = None,
    trsm_order: str | None = None,
    host: str | None = None,
    tiles: Sequence[int] = (),
    symbols: str | Mapping[str, str] | None = None,
    force: bool = False,
) -> Exported:
    """Write the model into the folder `out`, as `c`, `fortran`, `python`, `starpu` or `pastix`.

    device: the one class to export of its kind, such as `cpu-blis`.
    precision, shapes, trsm_order: for the classic macros of `c`, the precision that they describe,
        a table of calls to fit them to, and whether trsm's i is the `rows` or the `triangle`.
    host, tiles, symbols: for StarPU, the host in the files' names, the tile sizes to list, and
        `cholesky` (the default), `chameleon`, or the kernel of each symbol of your own.
    force: replace files that exist and differ. Otherwise nothing is written if one does.
    """
    format = format.lower()
    if format not in EXPORTERS:
        raise InputError(f"there is no format {format!r}; choose one of {', '.join(EXPORTERS)}")
    every: dict[str, object] = {
        "precision": precision,
        "shapes": shapes,
        "trsm_order": trsm_order,
        "host": host,
    }
    every |= {"tiles": list(tiles) or None, "symbols": symbols or None}
    options = {name: value for name, value in every.items() if value is not None}
    for name in options:
        owners = [key for key, write in EXPORTERS.items() if name in signature(write).parameters]
        if format not in owners:
            raise InputError(
                f"--{name.replace('_', '-')} belongs to --format {owners[0]}; leave it out"
            )
    loaded = load_model(model) if device is None else _narrowed(load_model(model), device)
    require_writable(out)
    output = EXPORTERS[format](loaded, **options)
    files = {Path(out, name): text for name, text in output.texts.items()}
    if not force:
        _require_no_loss(files)
    write_files(files, ANY_FILE)
    for text in output.warnings:
        warnings.warn(text, ModelWarning, stacklevel=2)
    return Exported(list(files), output.notes)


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
