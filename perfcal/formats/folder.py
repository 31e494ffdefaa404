"""A calibration folder, which several jobs may add to while others read it.

Writers hold a lock from reading what is there until their last rename. Readers need none.
"""

from __future__ import annotations

import os
import re
import shutil
import warnings
from pathlib import Path

import msgspec
import pandas as pd

from perfcal.formats.code.languages import format_header
from perfcal.samples.table import (
    SAMPLES,
    format_samples,
    join_tables,
    read_sample_file,
    rows_of,
)
from perfcal_runtime.devices.fingerprints import Fingerprint, hardware_changes, library_changes
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.locks import folder_lock
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.loading import HEADER_NAME, MODEL_NAME
from perfcal_runtime.models.model import default_flags
from perfcal_runtime.models.schema import (
    VERSION,
    Diagnostic,
    Entry,
    FailedKernel,
    Key,
    ModelFile,
    with_warnings,
)
from perfcal_runtime.publishing import (
    ANY_FILE,
    require_writable,
    write_files,
)

MODEL, HEADER = MODEL_NAME, HEADER_NAME
#: Samples that no entry was fitted to, kept apart so that they are never pooled with good ones.
UNUSED = "unused_samples.csv"
#: The table of calls that `calibrate --shapes` was given, which the report weighs kernels by.
CALLS = "calls.csv"

# Written on one line. No string can match, since JSON escapes a string's line breaks.
_NUMBER_LIST = re.compile(r"\[\n[-+.,\de\s]+\]")

Folder = str | os.PathLike[str]


def require_compatible(folder: Folder, fingerprint: Fingerprint) -> None:
    """Refuse a folder that `publish` would: damaged, of a newer version, or of another machine."""
    earlier = _read_model(Path(folder))
    if earlier is not None:
        _require_same_hardware(Path(folder), earlier.fingerprint, fingerprint)
        read_sample_file(Path(folder) / SAMPLES, earlier.entries)


def publish(folder: Folder, file: ModelFile, samples: pd.DataFrame | None) -> Model:
    """Add a calibration to the folder: its keys replace what is there, and the rest is kept."""
    folder = Path(folder)
    require_writable(folder)
    samples = pd.DataFrame() if samples is None else samples
    used = rows_of(samples, file.entries)
    with folder_lock(folder):
        earlier = _read_model(folder)
        if earlier is None:
            _keep_foreign_files(folder)
            merged, rows = msgspec.structs.replace(file, version=VERSION), samples[used]
        else:
            merged = _merge(folder, earlier, file)
            rows = read_sample_file(folder / SAMPLES, earlier.entries)
            keys = set(map(_key, file.entries))
            replaced = [entry for entry in (*earlier.entries, *file.entries) if _key(entry) in keys]
            rows = join_tables(rows[~rows_of(rows, replaced)], samples[used])
        model = Model(merged, folder)
        texts = {folder / SAMPLES: format_samples(join_tables(rows))}
        if not used.all():
            unused = join_tables(read_sample_file(folder / UNUSED, ()), samples[~used])
            texts[folder / UNUSED] = format_samples(unused)
        texts[folder / HEADER] = format_header(model)
        texts[folder / MODEL] = _format_model(model.file)
        write_files(texts, ANY_FILE)
    return model


def _format_model(file: ModelFile) -> str:
    text = msgspec.json.encode(file)
    try:
        # Records are checked only when they are read, and a file must never lock its folder up.
        msgspec.json.decode(text, type=ModelFile)
    except msgspec.ValidationError as error:
        raise InputError(
            f"the new model is not valid ({error}), so nothing was written; "
            "look for an absurd size or time among the samples"
        ) from error
    indented = msgspec.json.format(text, indent=1).decode()
    return _NUMBER_LIST.sub(lambda match: "".join(match[0].split()), indented) + "\n"


def _read_model(folder: Path) -> ModelFile | None:
    return load_model(folder / MODEL).file if (folder / MODEL).exists() else None


def _keep_foreign_files(folder: Path) -> None:
    """Back up a user's own samples.csv or header, which has no model.json beside it."""
    for path in (folder / SAMPLES, folder / HEADER):
        if path.is_file():
            back_up(path)


def back_up(path: Path) -> None:
    """Copy a file that is about to be replaced, and say so."""
    copy = path
    while copy.exists():
        copy = copy.with_name(f"{copy.name}.orig")
    shutil.copy2(path, copy)
    _warn(f"{path} is replaced; the earlier file is kept as {copy.name}")


def _require_same_hardware(folder: Path, old: Fingerprint, new: Fingerprint) -> None:
    difference = "; ".join(hardware_changes(old, new))
    if old.hardware and new.hardware and not old.hardware.keys() & new.hardware.keys():
        difference = ", ".join(f"{name} {value!r}" for name, value in old.hardware.items())
    if difference:
        raise InputError(
            f"{folder} holds a calibration of other hardware ({difference}); "
            "choose another --out, or remove that folder"
        )


def _key(entry: Entry | FailedKernel) -> Key:
    """The entry's key, with the default for each flag that it does not state."""
    return Key.make(entry.kernel, entry.device, default_flags(entry.kernel) | entry.variant)


def _merge(folder: Path, old: ModelFile, new: ModelFile) -> ModelFile:
    _require_same_hardware(folder, old.fingerprint, new.fingerprint)
    replaced = {_key(entry) for entry in new.entries}
    kept = [entry for entry in old.entries if _key(entry) not in replaced]
    _warn_of_mixture(folder, old, new, kept)
    _warn_of_other_conditions(folder, old, new)
    if stale := "; ".join(library_changes(old.fingerprint, new.fingerprint)):
        # The fingerprint is about to name the new libraries, so the entries must remember.
        remark = f"measured before the libraries changed ({stale})"
        if kept:
            _warn(f"{folder} keeps {_names(kept)}, {remark}; calibrate those again")
        kept = [with_warnings(each, [Diagnostic("stale", remark)]) for each in kept]
    entries = {_key(entry): entry for entry in (*old.entries, *kept, *new.entries)}
    devices = {device.name: device for device in old.devices}
    for device in new.devices:
        # A table knows the names of devices and nothing more, so it does not replace them.
        if new.fingerprint.hardware or device.name not in devices:
            devices[device.name] = device
    links = {(link.source, link.target, link.pinned): link for link in (*old.links, *new.links)}
    failures = {_key(each): each for each in old.failures if _key(each) not in replaced}
    failures |= {_key(each): each for each in new.failures}
    return ModelFile(
        version=VERSION,
        created=new.created,
        fingerprint=Fingerprint(
            hardware=old.fingerprint.hardware | new.fingerprint.hardware,
            libraries=old.fingerprint.libraries | new.fingerprint.libraries,
        ),
        devices=tuple(devices.values()),
        links=tuple(links.values()),
        entries=tuple(entries.values()),
        notes=tuple(dict.fromkeys((*old.notes, *new.notes))),
        failures=tuple(failures.values()),
        label=new.label or old.label,
    )


def _warn_of_mixture(folder: Path, old: ModelFile, new: ModelFile, kept: list[Entry]) -> None:
    if kept and bool(old.fingerprint.hardware) != bool(new.fingerprint.hardware):
        _warn(
            f"{folder} now mixes models of known hardware with models that name none; "
            "use two folders unless they come from the same machine"
        )
    caches = {entry.conditions.cache for entry in new.entries} - {None}
    others = [entry for entry in kept if entry.conditions.cache not in (None, *caches)]
    if caches and others:
        _warn(
            f"{folder} keeps {_names(others)}, measured with a {others[0].conditions.cache} cache, "
            "unlike the new entries; put warm and cold calibrations in two folders"
        )


def _warn_of_other_conditions(folder: Path, old: ModelFile, new: ModelFile) -> None:
    """Warn where a new entry replaces one that answered a different question."""
    earlier = {_key(entry): entry.conditions for entry in old.entries}
    changes: dict[str, list[Entry]] = {}
    for entry in new.entries:
        for field in ("cache", "threads", "busy_workers") if _key(entry) in earlier else ():
            was, now = getattr(earlier[_key(entry)], field), getattr(entry.conditions, field)
            if None not in (was, now) and was != now:
                change = f"{field.replace('_', ' ')} {was} by one with {now}"
                changes.setdefault(change, []).append(entry)
                break
    for change, entries in changes.items():
        _warn(
            f"{folder} replaces a model with {change}, for {_names(entries)}; "
            "to keep both, use two folders, or a list such as --threads 1,2"
        )


def _names(entries: list[Entry]) -> str:
    return ", ".join(dict.fromkeys(f"{entry.kernel} on {entry.device}" for entry in entries))


def _warn(message: str) -> None:
    warnings.warn(message, ModelWarning, stacklevel=2)
