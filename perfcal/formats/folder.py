"""A calibration folder, which several jobs may add to while others read it.

Writers hold a lock from reading what is there until their last rename. Readers need none.
"""

from __future__ import annotations

import os
import re
import shutil
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from perfcal.fit.classic import ClassicFit
from perfcal.fit.warning_kinds import STALE
from perfcal.formats.code.header import (
    HEADER_FILE,
    HeaderOptions,
    classic_fits,
    is_edited,
    make_header,
    read_options,
)
from perfcal.formats.subject import Subject, subject_of
from perfcal.messages import Notice
from perfcal.record.calls import RecordedCalls, kernels_of, read_calls
from perfcal.record.libraries import stored_path
from perfcal.record.recording import RECORDING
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
    Entry,
    FailedKernel,
    Key,
    Link,
    ModelFile,
    with_warnings,
)
from perfcal_runtime.publishing import (
    ANY_FILE,
    FileKind,
    require_replaceable,
    require_writable,
    write_files,
)

MODEL, HEADER = MODEL_NAME, HEADER_NAME
#: Samples that no entry was fitted to, kept apart so that they are never pooled with good ones.
UNUSED = "unused_samples.csv"
#: The calls of the application that it was calibrated for, which the report and exports follow.
CALLS = "calls.csv"
#: The table that `export --shapes` fitted the folder's header to.
HEADER_CALLS = "header_calls.csv"
#: Holds a calibration for each save that replaced something, with what it replaced.
REPLACED = "replaced"

_CALLS_FILE = FileKind("a table of calls", RECORDING.signature + rb"|kernel,[^\n]*,wall_s\n")
#: Beside a model, any samples.csv is that model's. Without one, only measurements are recognised.
_MEASUREMENTS = FileKind("a table of samples", rb"kernel,device,[^\n]*time_s,raw_s,round,")

_LIBRARY_CELL = re.compile(r"(?<=,)/[^,\n]*")
# Written on one line. No string can match, since JSON escapes a string's line breaks.
_NUMBER_LIST = re.compile(r"\[\n[-+.,\de\s]+\]")

Folder = str | os.PathLike[str]


def require_compatible(
    folder: Folder, fingerprint: Fingerprint, calls: RecordedCalls | None = None
) -> None:
    """Refuse a folder that `publish` would.

    That is one that is damaged, of a newer version or of another machine, or that has a user's own
    file under the name of one of ours.
    """
    folder = Path(folder)
    earlier = _read_model(folder)
    _require_own_files(folder, earlier, calls)
    if earlier is not None:
        _require_same_hardware(folder, earlier.fingerprint, fingerprint)
        read_sample_file(folder / SAMPLES, earlier.entries)
        read_options(folder / HEADER, Model(earlier))


def publish(
    folder: Folder,
    file: ModelFile,
    samples: pd.DataFrame | None,
    calls: RecordedCalls | None = None,
) -> Model:
    """Add a calibration to the folder, with the calls that it was made for, if any.

    Its keys replace what is there, which first goes to `replaced/`. The rest is kept.
    """
    folder = Path(folder)
    require_writable(folder)
    samples = pd.DataFrame() if samples is None else samples
    used = rows_of(samples, file.entries)
    with folder_lock(folder):
        earlier = _read_model(folder)
        _require_own_files(folder, earlier, calls)
        if earlier is None:
            merged, rows = file, samples[used]
            options, outgoing = HeaderOptions(), _present(folder, SAMPLES)
        else:
            merged = _merge(folder, earlier, file)
            rows = read_sample_file(folder / SAMPLES, earlier.entries)
            rows, outgoing = _split(earlier, file, rows, samples[used])
            rows = join_tables(rows, samples[used])
            options = read_options(folder / HEADER, Model(earlier))
        model = Model(merged, folder)
        texts: dict[Path, str | bytes] = {folder / SAMPLES: format_samples(join_tables(rows))}
        if not used.all():
            unused = join_tables(read_sample_file(folder / UNUSED, ()), samples[~used])
            texts[folder / UNUSED] = format_samples(unused)
        held = _shareable_calls(folder)
        if calls is not None and not _holds(folder, calls):
            texts[folder / CALLS] = calls.to_csv()
            outgoing |= held
        elif held != _present(folder, CALLS):
            texts[folder / CALLS] = held[CALLS]
        if is_edited(folder / HEADER):
            outgoing |= _present(folder, HEADER)
        subject = _header_subject(model, options, calls)
        texts[folder / HEADER] = make_header(subject, options.trsm_order, options.prefix).text
        texts[folder / MODEL] = _format_model(model.file)
        if outgoing and earlier is not None:
            empty = _format_model(msgspec.structs.replace(earlier, entries=(), links=()))
            outgoing = {MODEL: empty} | held | outgoing
        kept = _keep(folder, outgoing) if outgoing else None
        write_files(texts, ANY_FILE)
    if kept is not None:
        warnings.warn(f"What this save replaced is kept in {kept}", Notice, stacklevel=2)
    for text in subject.warnings:
        _warn(f"{folder / HEADER}: {text}")
    return model


def _require_own_files(folder: Path, model: ModelFile | None, calls: RecordedCalls | None) -> None:
    require_replaceable(folder / HEADER, HEADER_FILE)
    if model is None:
        require_replaceable(folder / SAMPLES, _MEASUREMENTS)
    if calls is not None and not _holds(folder, calls):
        require_replaceable(folder / CALLS, _CALLS_FILE)


def _holds(folder: Path, calls: RecordedCalls) -> bool:
    """Whether the folder's table of calls is this one, as where it was given as `--shapes`."""
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        return read_calls(folder / CALLS).to_csv() == calls.to_csv()
    return False


def _present(folder: Path, name: str) -> dict[str, str | bytes]:
    return {name: (folder / name).read_bytes()} if (folder / name).is_file() else {}


def _shareable_calls(folder: Path) -> dict[str, str | bytes]:
    """The folder's table of calls, without the private folders that earlier releases stored."""
    path = folder / CALLS
    if not (path.is_file() and _CALLS_FILE.matches(path)):
        return _present(folder, CALLS)
    text = os.fsdecode(path.read_bytes())
    return {CALLS: os.fsencode(_LIBRARY_CELL.sub(lambda cell: stored_path(cell[0]), text))}


def _split(
    old: ModelFile, new: ModelFile, rows: pd.DataFrame, incoming: pd.DataFrame
) -> tuple[pd.DataFrame, dict[str, str | bytes]]:
    """The old samples that stay, and the files of a calibration with all that `new` replaces."""
    keys, routes = set(map(_key, new.entries)), set(map(_route, new.links))
    entries = tuple(entry for entry in old.entries if _key(entry) in keys)
    links = tuple(link for link in old.links if _route(link) in routes)
    goes = rows_of(rows, [*entries, *new.entries])
    is_same = all(e in new.entries for e in entries) and all(link in new.links for link in links)
    if is_same and (not goes.any() or _same_times(rows[goes], incoming)):
        return rows[~goes], {}  # as when the same table is fitted again
    outgoing = msgspec.structs.replace(old, entries=entries, links=links, failures=())
    texts = {SAMPLES: format_samples(join_tables(rows[goes])), MODEL: _format_model(outgoing)}
    return rows[~goes], dict(texts)


def _same_times(old: pd.DataFrame, new: pd.DataFrame) -> bool:
    return len(old) == len(new) and np.allclose(old["time_s"], new["time_s"], rtol=1e-12, atol=0)


def replaced_now(folder: Path) -> Path:
    """Its `replaced/TIME`, where TIME is in UTC and sorts."""
    return folder / REPLACED / datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")


def _keep(folder: Path, files: Mapping[str, str | bytes]) -> Path:
    """Write them into a new `replaced/TIME`, with the modes of the files they come from."""
    kept = replaced_now(folder)
    parent = kept.parent
    try:
        if not parent.is_dir():
            parent.mkdir()
            shutil.copymode(folder, parent)  # in a shared folder, others add to it too
        kept.mkdir(mode=0o700)
        with ExitStack() as on_failure:
            on_failure.callback(shutil.rmtree, kept)
            write_files({kept / name: content for name, content in files.items()}, ANY_FILE)
            on_failure.pop_all()
        for name in (name for name in files if (folder / name).exists()):
            shutil.copymode(folder / name, kept / name)
        shutil.copymode(folder, kept)
    except OSError as error:
        raise InputError(
            f"cannot keep the earlier models in {parent}: {error.strerror}; choose another --out"
        ) from error
    return kept


def kept_calls(model: Model, name: str = CALLS) -> RecordedCalls | None:
    """The table of calls in the model's folder, if there is one that can be read."""
    if model.folder is None or not (model.folder / name).is_file():
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # they were given when it was first read
            return read_calls(model.folder / name, codelets=kernels_of(model.file.entries))
    except InputError as error:
        _warn(f"{name} is left out: {error}")
        return None


def header_fits(model: Model) -> list[ClassicFit]:
    """The classic macros, as the header in the model's folder has them."""
    options = read_options(model.folder / HEADER, model) if model.folder else HeaderOptions()
    return classic_fits(_header_subject(model, options, None), options.trsm_order)


def _header_subject(model: Model, options: HeaderOptions, calls: RecordedCalls | None) -> Subject:
    """Options of a header that was exported from another model may not suit this one."""
    calls, shapes = calls or kept_calls(model), options.shapes and kept_calls(model, HEADER_CALLS)
    try:
        return subject_of(
            model, calls, device=options.device, precision=options.precision, shapes=shapes or None
        )
    except InputError as error:
        _warn(f"{HEADER} loses the options that it was exported with: {error}")
        return subject_of(model, calls)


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


def _route(link: Link) -> tuple[str, str, bool]:
    return link.source, link.target, link.pinned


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
        kept = [with_warnings(each, [STALE.warning(remark)]) for each in kept]
    entries = {_key(entry): entry for entry in (*old.entries, *kept, *new.entries)}
    devices = {device.name: device for device in old.devices}
    for device in new.devices:
        known = devices.get(device.name, device)
        # A table knows the names of devices and nothing more, so it does not replace them. Nor does
        # a run on fewer workers, where models of the wider run stay.
        is_narrower = device.workers < known.workers and any(e.device == known.name for e in kept)
        devices[device.name] = device if new.fingerprint.hardware and not is_narrower else known
    links = {_route(link): link for link in (*old.links, *new.links)}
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
    if kept and new.devices and bool(old.fingerprint.hardware) != bool(new.fingerprint.hardware):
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
