"""The libraries that a program ran on, as device classes: from a run, or from a table of calls."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from perfcal.calibration.campaign import report_folder
from perfcal.calibration.settings import Settings
from perfcal.formats.folder import CALLS, require_compatible
from perfcal.installed_blas import InstalledLibrary, installed_libraries
from perfcal.messages import LenientStderr
from perfcal.record.calls import RecordedCalls, read_calls
from perfcal.record.libraries import ON, recorded_libraries, stored_path
from perfcal.record.recording import NO_CALLS, LibraryProfile, Recording, record_into
from perfcal.report.page import require_page
from perfcal.units import format_fraction, format_seconds
from perfcal_runtime.devices import fingerprint, plan_workers
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.publishing import require_writable

#: Of the time in BLAS, for a further library to get a class, and so an equal part of the budget.
_LEAST_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class RecordedProgram:
    """One run of `calibrate -- PROGRAM`."""

    calls: RecordedCalls
    blas: Mapping[str, str]  # the user's own libraries, and the program's
    device: str  # the class of the library that took most time
    uses_scipy: bool  # whether it called the very BLAS of the class `cpu`

    def with_own_workers(self, settings: Settings) -> Settings:
        """The settings, in which `--workers cpu=N` counts workers of the program's library."""
        if self.uses_scipy or not isinstance(settings.workers, Mapping):
            return settings
        workers = {self.device if k == "cpu" else k: n for k, n in settings.workers.items()}
        return msgspec.structs.replace(settings, workers=workers)


def record_program(
    program: Sequence[str | os.PathLike[str]],
    out: Path,
    blas: Mapping[str, str] | None,
    *,
    report: bool,
    quiet: bool,
) -> RecordedProgram:
    """Run the program, and make a class of each library that took a part of its time."""
    require_writable(out)
    require_compatible(out, fingerprint(plan_workers({"cpu": 1}, blas=blas)))
    if report:
        require_page(report_folder(out))
    recording, calls = _record(program)
    blas = dict(blas or {})
    devices: list[str] = []
    versions: dict[str, str] = {}
    for libraries in _by_blas(recording.libraries):
        if not devices or sum(each.share for each in libraries) >= _LEAST_SHARE:
            devices.append(_add_class(blas, libraries))
            described = load_library(blas.get(devices[-1].removeprefix("cpu-"))).describe()
            versions |= {each.version: described for each in libraries}
    # Exports find the class by its version, which a loaded library may word otherwise.
    table = calls.table.replace({"library_version": versions})
    if not quiet:
        print(*_introduction(recording, blas, devices), sep="\n", file=LenientStderr())
    return RecordedProgram(
        calls=dataclasses.replace(calls, table=table),
        blas=blas,
        device=devices[0],
        uses_scipy="cpu" in devices,
    )


def _record(program: Sequence[str | os.PathLike[str]]) -> tuple[Recording, RecordedCalls]:
    with tempfile.TemporaryDirectory(prefix="perfcal-") as scratch:
        recording = record_into(Path(scratch, CALLS), program)
        if recording.status == 130:
            raise KeyboardInterrupt
        if recording.status:
            raise InputError(
                f"{program[0]} ended with status {recording.status}, so nothing was calibrated. "
                "If that is as it should be, use perfcal record, and then --shapes"
            )
        if recording.out is None:
            raise InputError("the calls could not be saved" if recording.count else NO_CALLS)
        return recording, read_calls(recording.out)


def _by_blas(libraries: Sequence[LibraryProfile]) -> list[list[LibraryProfile]]:
    """Each BLAS with the LAPACK and the CBLAS that call it, from the one that took longest."""
    installed = installed_libraries(Path(each.blas_path).parent for each in libraries)
    groups: dict[tuple[str, str], list[LibraryProfile]] = defaultdict(list)
    for each in libraries:
        build = _build_of(each.blas_path, installed)
        groups[build.path if build else each.blas_path, each.version.rpartition(ON)[2]].append(each)
    return sorted(groups.values(), key=lambda group: -sum(each.share for each in group))


def _build_of(file: str, installed: Sequence[InstalledLibrary]) -> InstalledLibrary | None:
    return next((each for each in installed if file in each.files), None)


def _add_class(blas: dict[str, str], libraries: Sequence[LibraryProfile]) -> str:
    """The class of one BLAS. It is added to `blas` unless it is there already, or is SciPy's."""
    first = libraries[0].blas_path
    files = list(dict.fromkeys([first, *(each.path for each in libraries)]))
    scipys = load_library(None).controller
    if scipys and os.path.realpath(scipys.filepath) == first:
        return "cpu"
    build = _build_of(first, installed_libraries([Path(first).parent]))
    path = _loadable(files, build, libraries[0].version.rpartition(ON)[2])
    for name, given in blas.items():
        if os.path.realpath(given) == path:
            return f"cpu-{name}"
    stem = Path(path.split(os.pathsep)[0]).name.lower().removeprefix("lib").split(".")[0]
    name = re.sub(r"[^a-z0-9]+", "-", stem).strip("-")
    if build and build.source != "program":
        name = build.name  # as `perfcal devices` lists it
    while name in blas or re.fullmatch(r"e?\d*|t\d+", name):  # those name cores and threads
        name = f"{name}-own".strip("-")
    blas[name] = path
    return f"cpu-{name}"


def _loadable(files: Sequence[str], build: InstalledLibrary | None, version: str) -> str:
    """What `--blas` takes for a BLAS, which is the first of these files, and its LAPACK.

    A build's main file is preferred, since MKL's interface files cannot be loaded by themselves.
    """
    if build and set(files) <= set(build.files):
        with suppress(InputError):
            if load_library(build.path).describe() == version:
                return build.path
    load_library(files[0])
    try:
        load_library(path := os.pathsep.join(files))
    except InputError as error:
        warnings.warn(f"only the BLAS is calibrated: {error}", ModelWarning, stacklevel=2)
        return files[0]
    return path


def _introduction(
    recording: Recording, blas: Mapping[str, str], devices: Sequence[str]
) -> Iterator[str]:
    share = format_fraction(recording.blas_seconds / recording.wall_seconds)
    yield f"BLAS and LAPACK took {share} of the run's {format_seconds(recording.wall_seconds)}."
    for name in (device.removeprefix("cpu-") for device in devices if device != "cpu"):
        yield f"It ran on cpu-{name}, which is --blas {shlex.quote(f'{name}={blas[name]}')}"


def with_installed_library(
    calls: RecordedCalls, blas: Mapping[str, str] | None, *, may_add: bool
) -> tuple[Mapping[str, str] | None, str | None]:
    """`blas`, with the table's main library if that is missing, and the device class that has it.

    A table only chooses among the installed libraries. No path in it is ever loaded.
    """
    version, names = next(iter(recorded_libraries(calls.table).items()))
    if not names:
        return blas, None
    builds = _installed_builds(names, version)
    classes = {"cpu": None} | {f"cpu-{name}": file for name, file in (blas or {}).items()}
    files = {*names, *(file for each in builds[:1] for file in each.files)}
    for device, file in reversed(classes.items()):
        if (file and os.path.realpath(file) in files) or load_library(file).describe() == version:
            return blas, device
    if not may_add:
        return blas, None
    if builds and f"cpu-{builds[0].name}" not in classes:
        with suppress(InputError):
            path = _loadable([each.path for each in builds], builds[0], version)
            return {**(blas or {}), builds[0].name: path}, f"cpu-{builds[0].name}"
    warnings.warn(
        f"the program called {names[0]}, which is not among the installed libraries; add "
        "--blas recorded=PATH, or run perfcal calibrate -- PROGRAM",
        ModelWarning,
        stacklevel=2,
    )
    return blas, None


def _installed_builds(names: Sequence[str], version: str) -> list[InstalledLibrary]:
    """The installed BLAS that a table names, and then any LAPACK that it names with it."""

    def is_named(file: str) -> bool:
        is_blas_behind = version.startswith(f"{Path(file).name} (")
        return is_blas_behind or file in real or stored_path(file) in names

    real = {os.path.realpath(name) for name in names if Path(name).is_absolute()}
    named = [each for each in installed_libraries() if any(map(is_named, each.files))]
    lapacks = [each for each in named if Path(each.path).name.startswith("liblapack")]
    others = [each for each in named if each not in lapacks]
    if len(others) > 1:  # files of one name, in several folders
        others.sort(key=lambda each: not _has_version(each, version))
    return others[:1] + lapacks[:1]


def _has_version(library: InstalledLibrary, version: str) -> bool:
    with suppress(InputError):
        return load_library(library.path).describe() == version
    return False
