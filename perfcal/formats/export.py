"""Writing a model in the form that another program reads."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path

from perfcal.formats.base import ExportFiles
from perfcal.formats.code.header import checked_prefix, describe_macros, macros_warning, make_header
from perfcal.formats.code.identifiers import PREFIX
from perfcal.formats.code.languages import format_fortran, format_module
from perfcal.formats.folder import HEADER, HEADER_CALLS, MODEL, Folder, kept_calls
from perfcal.formats.pastix.writing import write_pastix
from perfcal.formats.starpu.writing import format_cost_header, write_histories
from perfcal.formats.subject import Subject, subject_of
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


def _c(subject: Subject, trsm_order: str | None = None, prefix: str | None = None) -> ExportFiles:
    header = make_header(subject, trsm_order, prefix)
    kinds = {device.kind for device in subject.model.file.devices}
    notes = [
        f"{f.group.prefix}: {describe_macros(f)}" for f in header.fits if f.group.kind in kinds
    ]
    poor = [f"{fit.group.prefix}: {text}" for fit in header.fits if (text := macros_warning(fit))]
    return ExportFiles({HEADER: header.text}, notes, poor)


def _python(subject: Subject, prefix: str = PREFIX) -> ExportFiles:
    return ExportFiles({"generated_model.py": format_module(subject.model, prefix)})


def _fortran(subject: Subject, prefix: str = PREFIX) -> ExportFiles:
    return ExportFiles({"generated_model.f90": format_fortran(subject.model, prefix)})


def _starpu(
    subject: Subject,
    host: str | None = None,
    tiles: Sequence[int] = (),
    symbols: str | Mapping[str, str] = "cholesky",
    prefix: str | None = None,
) -> ExportFiles:
    single = unbatched(subject.chosen)
    headers = {
        HEADER: make_header(subject, None, prefix).text,
        "perfcal_starpu.h": format_cost_header(single, prefix or PREFIX),
    }
    histories = write_histories(single, host, tiles, symbols, subject.calls)
    return ExportFiles(histories.texts | headers, histories.notes)


#: Each takes the subject, and as keywords those options of `export_model` that belong to it.
EXPORTERS: Mapping[str, Callable[..., ExportFiles]] = {
    "c": _c,
    "fortran": _fortran,
    "python": _python,
    "starpu": _starpu,
    "pastix": write_pastix,
}
#: The formats with fixed formulas, which have one precision and are fitted to some shapes.
_FITTED = ("c", "pastix")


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
    prefix: str | None = None,
    force: bool = False,
) -> Exported:
    """Write the model into the folder `out`, as `c`, `fortran`, `python`, `starpu` or `pastix`.

    By default, a calibration of an application gives that one's library, precision and calls.

    device: the one class to export of its kind, such as `cpu-blis`.
    precision, shapes: for the classic macros of `c` and for `pastix`, the precision that the
        formulas describe, and a table of calls to fit them to.
    trsm_order: whether i in the classic trsm formula is the `triangle` (the default) or the `rows`.
    prefix: what every generated name starts with, so that several machines' models can be linked.
    host, tiles, symbols: for StarPU, the host in the files' names, the tile sizes to list, and
        `cholesky` (the default), `chameleon`, or the kernel of each symbol of your own.
    force: replace files that exist and differ. Otherwise nothing is written if one does.
    """
    format = format.lower()
    if format not in EXPORTERS:
        raise InputError(f"there is no format {format!r}; choose one of {', '.join(EXPORTERS)}")
    every: dict[str, object] = {"trsm_order": trsm_order and trsm_order.lower(), "host": host}
    every |= {"tiles": list(tiles) or None, "symbols": symbols or None}
    every["prefix"] = None if prefix is None else checked_prefix(prefix)
    options = {name: value for name, value in every.items() if value is not None}
    owners = {
        name: [key for key, write in EXPORTERS.items() if name in signature(write).parameters]
        for name in options
    }
    fitting = {"precision": precision, "shapes": shapes}
    owners |= {name: list(_FITTED) for name, value in fitting.items() if value is not None}
    for name, formats in owners.items():
        if format not in formats:
            option = name.replace("_", "-")
            raise InputError(f"--{option} belongs to --format {' or '.join(formats)}; leave it out")
    loaded = load_model(model)
    require_writable(out)
    calls = None if shapes is None else read_calls(shapes)
    subject = subject_of(
        loaded, kept_calls(loaded), device=device, precision=precision, shapes=calls
    )
    output = EXPORTERS[format](subject, **options)
    files = {Path(out, name): text for name, text in output.texts.items()}
    if calls is not None and HEADER in output.texts and Path(out, MODEL).exists():
        files[Path(out, HEADER_CALLS)] = calls.to_csv()  # for the header of a later save
    if not force:
        _require_no_loss(files)
    write_files(files, ANY_FILE)
    for text in (*subject.warnings, *output.warnings):
        warnings.warn(text, ModelWarning, stacklevel=2)
    return Exported(list(files), output.notes)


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
