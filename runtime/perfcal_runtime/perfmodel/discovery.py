"""Finds the calibration of this machine, by its hardware and libraries and never by its name."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from perfcal_runtime import devices, kernels
from perfcal_runtime.devices.fingerprints import Fingerprint, hardware_changes, library_changes
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.publishing import home


def search_path() -> list[Path]:
    """Folders that are calibrations or hold some, in the order in which they are tried."""
    named = os.environ.get("PERFCAL_MODEL_PATH", "").split(os.pathsep)
    return [*map(Path, filter(None, named)), Path("calibrations"), home() / "calibrations"]


def find_model(here: Fingerprint) -> Model | None:
    """The best calibration of this hardware: up to date, early on the path, cold, then newest."""
    best: tuple[tuple[object, ...], Model] | None = None
    for position, folder in enumerate(search_path()):
        for model in _models(folder):
            file = model.file
            shared = file.fingerprint.hardware.keys() & here.hardware.keys()
            if shared and not hardware_changes(file.fingerprint, here):
                current = not library_changes(file.fingerprint, here)
                cold = all(entry.conditions.cache != "warm" for entry in file.entries)
                # An application's calibration may have no class that calls SciPy's BLAS.
                serves = any(entry.device == "cpu" for entry in file.entries)
                rank = (serves, current, -position, cold, file.created)
                if best is None or rank > best[0]:
                    best = (rank, model)
    return best[1] if best else None


def warn_if_unfit(model: Model | None, here: Fingerprint) -> None:
    if model is None:
        places = ", ".join(map(str, search_path()))
        message = (
            f"no calibration of this machine in {places}, so tasks are timed as they run. "
            "Make one with: perfcal calibrate"
        )
    else:
        then = model.file.fingerprint
        changes = hardware_changes(then, here)
        state = "is of other hardware" if changes else "is stale"
        changes += library_changes(then, here)
        if not changes:
            return
        message = (
            f"the model {model.folder or 'given'} {state}: {'; '.join(changes)}. "
            "Make a new one with: perfcal calibrate"
        )
    warnings.warn(message, ModelWarning, stacklevel=4)


def warn_of_gaps(model: Model, gaps: Iterable[tuple[str, str]]) -> None:
    """One warning for all the built-in kernels that ran on a device with no model of them."""
    missing = sorted(gaps)
    families = ",".join(sorted({kernels.get(kernel).family for kernel, _ in missing}))
    precisions = ",".join(sorted({kernels.get(kernel).precision for kernel, _ in missing}))
    here = devices.fingerprint(devices.plan_workers({"cpu": 1}))
    ours = model.folder and not hardware_changes(model.file.fingerprint, here)
    out = f" --out {model.folder}" if ours else ""
    warnings.warn(
        f"no model of {', '.join(f'{kernel} on {device}' for kernel, device in missing)}, so such "
        f"tasks are timed as they run. Fill the gap with: "
        f"perfcal calibrate --kernels {families} --precisions {precisions}{out}",
        ModelWarning,
        stacklevel=4,
    )


def _models(folder: Path) -> Iterator[Model]:
    for path in [*folder.glob("model.json"), *sorted(folder.glob("*/model.json"))]:
        try:
            yield load_model(path.parent)
        except (InputError, OSError) as error:
            warnings.warn(f"passed over: {error}", ModelWarning, stacklevel=2)
