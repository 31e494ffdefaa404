"""Recognising another program's model files, and making a calibration of them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from perfcal.fit.summaries import Summary, summarise
from perfcal.formats.base import ForeignModel
from perfcal.formats.folder import HEADER, MODEL, Folder, publish
from perfcal.formats.pastix import reading as pastix
from perfcal.formats.pastix.writing import CPU_FILE, GPU_FILE
from perfcal.formats.starpu.reading import codelet_files, read_starpu
from perfcal.messages import Remark
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model
from perfcal_runtime.models.classic import read_classic_header
from perfcal_runtime.publishing import require_writable

_SNIFFED = 200_000  # characters: PaStiX's header opens with a long licence
_CLASSIC = re.compile(r"define\s+\w*(?:GEMM|TRSM)_[CG]PU_[A-F]\b")
_PERF_HEADER = re.compile(r"define\s+(?:GEMM|TRSM|POF|POTRF)_A\b")
_LOG = re.compile(
    "^" + "".join(rf"(?=.*\b{title}\b)" for title in ("kernel", "m", "n", "k", "time")),
    re.IGNORECASE | re.MULTILINE,
)
_STARPU = re.compile(r"[ \t]*\d+[ \t]*(?:#.*)?")
_EXPECTED = (
    "give a StarPU sampling folder or codelet file, a generated_model.h, or PaStiX's perf.h, "
    "model CSV or log. For a table of timings, use `perfcal fit`"
)


@dataclass(frozen=True)
class Imported:
    """The model, what was read into it, what was not, and what was read but looks wrong."""

    model: Model
    format: str
    read: list[Summary]
    left_out: list[Remark]
    suspect: list[Remark]


class ImportOptions(NamedTuple):
    host: str | None
    symbols: Mapping[str, str]
    device: str | None


class Importer(NamedTuple):
    """One format that `import` reads."""

    recognises: Callable[[Path, str], object]  # given the path, and the beginning of a file
    read: Callable[[Path, ImportOptions], ForeignModel]
    names_devices: str = ""  # why --device does not apply, if it does not


def import_model(
    path: str | os.PathLike[str],
    *,
    out: Folder | None = None,
    host: str | None = None,
    symbols: Mapping[str, str] | None = None,
    device: str | None = None,
) -> Imported:
    """Read StarPU's or PaStiX's models, or a classic header, as an ordinary calibration.

    out: the calibration folder to add it to. Without it, nothing is written.
    host, symbols: for StarPU, the host to read, and the kernel of each symbol of your own.
    device: for PaStiX, the device that a file describes, where it does not say.
    """
    if out is not None:
        require_writable(out)
    found = _read(Path(path).expanduser(), ImportOptions(host, symbols or {}, device))
    if not found.file.entries:
        causes = "; ".join(map(str, found.left_out[:3])) or f"{path} holds no model"
        raise InputError(f"nothing can be imported: {causes}")
    model = Model(found.file) if out is None else publish(out, found.file, found.samples)
    summaries = summarise(found.file.entries)
    return Imported(model, found.format, summaries, found.left_out, found.suspect)


def _read(path: Path, options: ImportOptions) -> ForeignModel:
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path}: no such file or folder; {_EXPECTED}")
    top = "" if path.is_dir() else _beginning(path)
    importer = next((each for each in IMPORTERS if each.recognises(path, top)), None)
    if (options.host or options.symbols) and importer is not STARPU:
        raise InputError(f"{path} is not StarPU's, so --host and --symbols do not apply")
    if importer is None:
        raise InputError(f"{path} is in no known format; {_EXPECTED}")
    if options.device and importer.names_devices:
        raise InputError(f"{importer.names_devices}; leave out --device")
    return importer.read(path, options)


def _is_starpu(path: Path, top: str) -> bool:
    """A folder with codelet files, or a file whose first datum is a format number."""
    if path.is_dir():
        return bool(codelet_files(path))
    data = next((line for line in top.split("\n") if line.strip()[:1] not in ("", "#")), "")
    return bool(_STARPU.fullmatch(data)) and "define" not in top


def _beginning(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as stream:
            return stream.read(_SNIFFED)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _read_folder(folder: Path, device: str | None) -> ForeignModel:
    """A folder that `export` wrote."""
    if (folder / MODEL).exists():
        raise InputError(f"{folder} is a calibration already; use it as it is")
    paths = [path for name in (CPU_FILE, GPU_FILE) if (path := folder / name).is_file()]
    if paths:
        if device:
            raise InputError(f"--device is for one file; give {paths[0]}, or leave it out")
        return pastix.read_model_csvs(paths, None)
    if (folder / HEADER).is_file():
        return _read(folder / HEADER, ImportOptions(None, {}, device))
    raise InputError(f"{folder} holds no codelets folder; {_EXPECTED}")


STARPU = Importer(
    _is_starpu,
    lambda path, options: read_starpu(path, options.host, options.symbols),
    "StarPU's files name their devices",
)
#: The first that recognises a path reads it.
IMPORTERS = (
    STARPU,
    Importer(
        lambda path, _: path.is_dir(), lambda path, options: _read_folder(path, options.device)
    ),
    Importer(
        lambda _, top: _CLASSIC.search(top),
        lambda path, _: ForeignModel(format="classic header", file=read_classic_header(path)),
        "the classic header names its devices",
    ),
    Importer(
        lambda _, top: _PERF_HEADER.search(top),
        lambda path, options: pastix.read_perf_header(path, options.device),
    ),
    Importer(
        lambda _, top: pastix.CSV_LINE.search(top),
        lambda path, options: pastix.read_model_csvs([path], options.device),
    ),
    Importer(
        lambda _, top: _LOG.search(top), lambda path, options: pastix.read_log(path, options.device)
    ),
)
