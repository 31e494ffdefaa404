"""The libraries that a program ran on, as device classes: from a run, or from a table of calls."""

from __future__ import annotations

import dataclasses
import itertools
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
from perfcal.formats.folder import CALLS, MODEL, require_compatible
from perfcal.installed_blas import InstalledLibrary, installed_libraries
from perfcal.measure.plan import measuring_machine
from perfcal.messages import LenientStderr
from perfcal.record.calls import RecordedCalls, read_calls
from perfcal.record.libraries import blas_version, describe_file, main_library, stored_path
from perfcal.record.recording import NO_CALLS, LibraryProfile, Recording, record_into
from perfcal.report.page import require_page
from perfcal.units import format_fraction, format_seconds
from perfcal_runtime.devices import fingerprint, plan_workers
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.planning import checked_counts
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import load_model
from perfcal_runtime.publishing import require_writable

#: Of the time in BLAS, for a further library to get a class, and so an equal part of the budget.
_LEAST_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class RecordedProgram:
    """One run of `calibrate -- PROGRAM`."""

    calls: RecordedCalls
    blas: Mapping[str, str]  # the user's own libraries, and the program's
    devices: Sequence[str]  # the classes of its libraries, from the one that took most time

    def with_own_workers(self, settings: Settings) -> Settings:
        """The settings, in which `--workers cpu=N` counts workers of the program's libraries."""
        if settings.workers is None or "cpu" not in settings.workers:
            return settings
        others = {name: count for name, count in settings.workers.items() if name != "cpu"}
        workers = dict.fromkeys(self.devices, settings.workers["cpu"]) | others
        return msgspec.structs.replace(settings, workers=workers)


def record_program(
    program: Sequence[str | os.PathLike[str]],
    out: Path,
    blas: Mapping[str, str] | None,
    workers: Mapping[str, int] | None,
    *,
    report: bool,
    quiet: bool,
) -> RecordedProgram:
    """Run the program, and make a class of each library that took a part of its time."""
    require_writable(out)
    require_compatible(out, fingerprint(plan_workers({"cpu": 1}, blas=blas)))
    if report:
        require_page(report_folder(out))
    counts = checked_counts(workers) if workers is not None else {}
    if gpus := {name: n for name, n in counts.items() if n and not name.startswith("cpu")}:
        measuring_machine(gpus)
    known = load_model(out).file.fingerprint.libraries if (out / MODEL).exists() else {}
    recording, calls = _record(program)
    blas = dict(blas or {})
    devices: list[str] = []
    versions: dict[str, str] = {}
    for libraries in _by_blas(recording.libraries):
        if not devices or sum(each.share for each in libraries) >= _LEAST_SHARE:
            devices.append(_add_class(blas, libraries, known))
            described = load_library(blas.get(devices[-1].removeprefix("cpu-"))).describe()
            versions |= {each.version: described for each in libraries}
    # Exports find the class by its version, which a loaded library may word otherwise.
    table = calls.table.replace({"library_version": versions})
    if not quiet:
        print(*_introduction(recording, blas, devices), sep="\n", file=LenientStderr())
    return RecordedProgram(
        calls=dataclasses.replace(calls, table=table),
        blas=blas,
        devices=devices,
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
        groups[build.path if build else each.blas_path, blas_version(each.version)].append(each)
    return sorted(groups.values(), key=lambda group: -sum(each.share for each in group))


def _build_of(file: str, installed: Sequence[InstalledLibrary]) -> InstalledLibrary | None:
    return next((each for each in installed if file in each.files), None)


def _add_class(
    blas: dict[str, str], libraries: Sequence[LibraryProfile], known: Mapping[str, str]
) -> str:
    """The class of one BLAS. It is added to `blas` unless it is there already, or is SciPy's.

    `known` has the library of each class in the folder, whose models must keep their own.
    """
    first, version = libraries[0].blas_path, blas_version(libraries[0].version)
    scipys = load_library(None).controller
    if scipys and os.path.realpath(scipys.filepath) == first:
        _require_same_kernels(version, load_library(None).describe())
        return "cpu"
    build = _build_of(first, installed_libraries([Path(first).parent]))
    path = _loadable(list(dict.fromkeys([first, *(e.path for e in libraries)])), build, version)
    described = load_library(path).describe()
    _require_same_kernels(version, described)
    for name, given in blas.items():
        if os.path.realpath(given) == path:
            return f"cpu-{name}"
    stem = Path(path.split(os.pathsep)[0]).name.lower().removeprefix("lib").split(".")[0]
    base = re.sub(r"[^a-z0-9]+", "-", stem).strip("-")
    if build and build.source != "program":
        base = build.name  # as `perfcal devices` lists it
    elif re.fullmatch(r"e?\d*|t\d+", base):  # those name types of core, and threads
        base = "own"
    names = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    name = next(n for n in names if n not in blas and known.get(f"cpu-{n}", described) == described)
    blas[name] = path
    return f"cpu-{name}"


def _require_same_kernels(recorded: str, loaded: str) -> None:
    """A wrapper of the program may have chosen a core type, which the version has in brackets."""
    have_core_types = all(re.search(r" \(\w+\)$", each) for each in (recorded, loaded))
    if have_core_types and recorded != loaded and _release(recorded) == _release(loaded):
        raise InputError(
            f"the program ran on {recorded}, but that library loads here as {loaded}. Set its "
            "OPENBLAS_CORETYPE or BLIS_ARCH_TYPE for perfcal too, as in: VAR=... perfcal calibrate"
        )


def _release(version: str) -> str:
    return version.partition(" (")[0]


def _loadable(files: Sequence[str], build: InstalledLibrary | None, version: str) -> str:
    """What `--blas` takes for a BLAS, which is the first of these files, and its LAPACK.

    A build's main file is preferred, since MKL's interface files cannot be loaded by themselves.
    """
    if build and set(files) <= set(build.files):
        with suppress(InputError):
            if _release(load_library(build.path).describe()) == _release(version):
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
    version, names = main_library(calls.table)
    if not names:
        return blas, None
    build, found = _installed_files(names, version)
    classes = {"cpu": None} | {f"cpu-{name}": file for name, file in (blas or {}).items()}
    files = {*names, *(build.files if build else ())}
    for device, file in reversed(classes.items()):
        if (file and os.path.realpath(file) in files) or load_library(file).describe() == version:
            return blas, device
    if not may_add:
        return blas, None
    if build and f"cpu-{build.name}" not in classes:
        with suppress(InputError):
            path = _loadable(found, build, version)
            return {**(blas or {}), build.name: path}, f"cpu-{build.name}"
    warnings.warn(
        f"the program called {names[0]}, which is not among the installed libraries; add "
        "--blas recorded=PATH, or run perfcal calibrate -- PROGRAM",
        ModelWarning,
        stacklevel=2,
    )
    return blas, None


def _installed_files(
    names: Sequence[str], version: str
) -> tuple[InstalledLibrary | None, list[str]]:
    """The installed library that a table names, and the files to load: it, and then any LAPACK.

    Many libraries have a `libblas.so.3`, so a file's name alone counts only with the same version.
    """
    paths = {os.path.realpath(name) for name in names if Path(name).is_absolute()}
    builds = {file: each for each in installed_libraries() for file in each.files}
    named = [file for file in builds if file in paths or stored_path(file) in names]
    lapacks = [file for file in named if Path(builds[file].path).name.startswith("liblapack")]
    # Where the library states no version, that names the file, also behind a LAPACK.
    candidates = itertools.chain(
        (file for file in (*named, *builds) if describe_file(file) == version),
        (file for file in named if file in paths and file not in lapacks),
        (file for file in named if _has_version(builds[file], version)),
    )
    if (first := next(candidates, None)) is None:
        return None, []
    return builds[first], list(dict.fromkeys([first, *lapacks[:1]]))


def _has_version(library: InstalledLibrary, version: str) -> bool:
    with suppress(InputError):
        return load_library(library.path).describe() == version
    return False
