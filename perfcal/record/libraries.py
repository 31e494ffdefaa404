"""How a table of calls names the libraries that served them, and which classes have those."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

import pandas as pd

from perfcal.installed_blas import SYSTEM_FOLDERS
from perfcal_runtime.devices.cpu.library import name_and_size
from perfcal_runtime.models import Model

#: In `library_version`, between a LAPACK or CBLAS and the BLAS that it calls, where neither
#: states a version.
ON = " on "


def describe_file(path: str) -> str:
    """A library that states no version, as a model names it, or by its name if it is gone."""
    with suppress(OSError):
        return name_and_size(Path(path))
    return Path(path).name


def stored_path(path: str) -> str:
    """A system library's path, or any other's file name, since its folders may name a user."""
    is_shared = any(map(Path(path).is_relative_to, (*SYSTEM_FOLDERS, "/lib", "/lib64")))
    return path if is_shared else Path(path).name


def blas_version(library_version: str) -> str:
    """The part of a `library_version` that describes the BLAS."""
    return library_version.rpartition(ON)[2]


def main_library(calls: pd.DataFrame) -> tuple[str, list[str]]:
    """The version of the BLAS that took most time, and its files, from the one that took longest.

    A table that names no library gives an empty version with no files.
    """
    names = calls.reindex(columns=["library", "library_version"]).astype(object).fillna("")
    versions = names["library_version"].map(blas_version)
    spent = calls["count"] * calls["time_s"].fillna(1)
    by_file = spent.groupby([versions, names["library"]]).sum().sort_values(ascending=False)
    main = spent.groupby(versions).sum().sort_values(ascending=False).index[0]
    return main, [file for version, file in by_file.index if version == main and file]


def recorded_version(calls: pd.DataFrame) -> str:
    """Of the library that took most time. Empty if the table does not tell."""
    return main_library(calls)[0]


def library_of(model: Model, device: str) -> str | None:
    """A class's library and its version, whatever its threads and its type of core."""
    libraries = model.file.fingerprint.libraries
    return libraries.get(device) or libraries.get(base_class(device))


def base_class(device: str) -> str:
    """The class of the same library with one thread, on the main type of core."""
    return re.sub(r"(-e\d*)?(-t\d+)?$", "", device)


def classes_with_library(model: Model, calls: pd.DataFrame) -> list[str]:
    """The CPU classes that call the library in which these calls spent most time."""
    version = recorded_version(calls)
    cpus = [each.name for each in model.file.devices if not each.is_accelerator]
    return [name for name in cpus if version and library_of(model, name) == version]
