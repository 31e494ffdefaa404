"""The BLAS and LAPACK libraries that are installed, found by their file names. None is loaded."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from perfcal_runtime.records import Record

SYSTEM_FOLDERS = (
    f"/usr/lib/{sysconfig.get_config_var('MULTIARCH') or ''}",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/lib",
    "/usr/local/lib64",
)
#: Distributions keep the builds that they switch between in folders with such names.
_BUILD_FOLDER = re.compile(r"(open|flexi)?blas|lapack|blis|atlas|mkl")
#: The file through which a program uses a library. The group names the library.
_MAIN_FILE = re.compile(
    r"lib(?:scipy_)?(openblas(?:64)?|blis(?:64)?|mkl(?=_rt)|flexiblas(?:64)?|armpl|flame)"
    r"[\w.-]*\.so[.\d]*"
)
#: Files that pass calls on to the main file in their folder. Where there is none, they are
#: libraries of their own, such as the reference BLAS.
_INTERFACE_FILE = re.compile(
    r"lib(c?blas(?:64)?|lapacke?(?:64)?|mkl_(?:intel|gf)_i?lp64)\.so[.\d]*"
)


class InstalledLibrary(Record, frozen=True, kw_only=True):
    """One build of a library. Paths have no symbolic links."""

    name: str  # unique among those found, and fit for `--blas NAME=PATH`
    path: str  # the file to load
    source: str  # system, LD_LIBRARY_PATH, conda, MKLROOT, pip, or wheel for a package's own copy
    files: tuple[str, ...]  # `path`, and the other files of this build that a program may call


def installed_libraries(also: Iterable[Path] = ()) -> list[InstalledLibrary]:
    """Those of the system, the active conda and Python environments, MKLROOT, and these folders."""
    found: dict[str, InstalledLibrary] = {}
    for source, folder in [*_folders(), *(("program", folder) for folder in also)]:
        files = _files_in(folder)
        main = [(m[1], file) for file in files if (m := _MAIN_FILE.fullmatch(file.name))]
        others = [(m[1], file) for file in files if (m := _INTERFACE_FILE.fullmatch(file.name))]
        alone = [(name, file) for name, file in others if name.startswith(("blas", "lapack"))]
        for name, file in main or alone:
            if str(file) not in found:
                shared = [str(other) for _, other in others if main]
                found[str(file)] = InstalledLibrary(
                    name=_unique(name, source, folder, {each.name for each in found.values()}),
                    path=str(file),
                    source=source,
                    files=(str(file), *shared),
                )
    return list(found.values())


def _folders() -> Iterator[tuple[str, Path]]:
    for folder in map(Path, SYSTEM_FOLDERS):
        yield "system", folder
        builds = (each for each in _entries(folder) if _BUILD_FOLDER.match(each.name))
        yield from (("system", each) for each in builds)
    for source, variable in (("conda", "CONDA_PREFIX"), ("MKLROOT", "MKLROOT")):
        if prefix := os.environ.get(variable):
            yield from ((source, Path(prefix, each)) for each in ("lib", "lib/intel64"))
    # Environment modules announce their libraries here.
    for each in filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        yield "LD_LIBRARY_PATH", Path(each)
    for prefix in filter(None, (sys.prefix, os.environ.get("VIRTUAL_ENV"))):
        yield "pip", Path(prefix, "lib")
    for packages in (Path(each) for each in sys.path if each.endswith("-packages")):
        for entry in _entries(packages):
            if entry.name.endswith(".libs"):
                yield "wheel", entry
            elif entry.name.startswith("scipy_openblas"):
                yield "wheel", entry / "lib"


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _files_in(folder: Path) -> list[Path]:
    """The candidates that really lie in a folder. A link to another folder's file is left out."""
    names = (_MAIN_FILE, _INTERFACE_FILE)
    named = (each for each in _entries(folder) if any(n.fullmatch(each.name) for n in names))
    real = dict.fromkeys(Path(os.path.realpath(each)) for each in named)
    home = Path(os.path.realpath(folder))
    return [file for file in real if file.parent == home and os.access(file, os.R_OK)]


def _unique(name: str, source: str, folder: Path, taken: set[str]) -> str:
    """Such as `blis-serial`, `mkl-conda` or `openblas64-numpy`."""
    if source == "wheel":
        name += f"-{folder.stem if folder.suffix else 'pip'}"
    elif source == "system":
        name = folder.name if _BUILD_FOLDER.match(folder.name) else name
    elif source in ("conda", "pip"):
        name += f"-{source}"
    name = re.sub(r"[^a-z0-9]+", "-", name.lower())
    return next(
        n for n in (name, *(f"{name}-{i + 2}" for i in range(len(taken)))) if n not in taken
    )
