"""The history-based model: durations of codelets with no calibration, kept between runs.

Format history, kept beside the number because every version must stay readable:

1. The first.
"""

from __future__ import annotations

import csv
import hashlib
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from perfcal_runtime.core.estimates import RECENT, Profile
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models.schema import Key
from perfcal_runtime.records import Record, escape_cell

#: Shapes stored for each profile, the latest ones.
STORED_SHAPES = 256
MAX_SIZE = 2**62


class ShapeHistory(Record, frozen=True, kw_only=True):
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, lt=MAX_SIZE)], ...]
    seconds: tuple[Annotated[float, msgspec.Meta(gt=0)], ...]


class KernelHistory(Record, frozen=True, kw_only=True):
    kernel: str
    variant: dict[str, str]
    device: str
    dims: tuple[str, ...]
    shapes: tuple[ShapeHistory, ...]


class HistoryFile(Record, frozen=True, kw_only=True):
    version: Literal[1]
    entries: tuple[KernelHistory, ...]


def home() -> Path:
    """Where a user's own calibrations and histories are kept."""
    return Path(os.environ.get("PERFCAL_HOME") or Path.home() / ".perfcal")


def history_path(fingerprint: Fingerprint) -> Path:
    identity = msgspec.json.encode(fingerprint, order="sorted")
    return home() / "history" / f"{hashlib.sha256(identity).hexdigest()[:16]}.json"


class History:
    """The history of one machine and its libraries. With no path it is empty and stays so."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._entries = self._read()

    def recall(self, profile: Profile) -> None:
        entry = self._entries.get(_key(profile))
        for timed in entry.shapes if entry else ():
            if len(timed.shape) == len(profile.dims):
                with suppress(InputError):  # the codelet has changed, and refuses that shape
                    for seconds in timed.seconds:
                        profile.estimate(timed.shape).add(seconds)
        profile.first_rate = profile.rate

    def save(self, profiles: Iterable[Profile]) -> None:
        """Add what this run learned to what any other has stored meanwhile."""
        learned = [each for each in profiles if each.trusted and not each.modelled and each.warm]
        if self._path is None or not learned:
            return
        from filelock import FileLock

        path = self._path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(".lock"), timeout=5):
                entries = self._read() | {_key(each): _history_of(each) for each in learned}
                if self._path is not None:
                    file = HistoryFile(version=1, entries=tuple(entries.values()))
                    path.with_suffix(".new").write_bytes(msgspec.json.encode(file))
                    path.with_suffix(".new").replace(path)
        except OSError as error:
            message = f"the history was not saved ({error}): set PERFCAL_HOME to a writable folder"
            warnings.warn(message, ModelWarning, stacklevel=2)

    def _read(self) -> dict[tuple[object, ...], KernelHistory]:
        if self._path is None or not os.path.isfile(self._path):  # noqa: PTH113 (never raises)
            return {}
        try:
            file = msgspec.json.decode(self._path.read_bytes(), type=HistoryFile)
        except (ValueError, OSError, msgspec.DecodeError) as error:
            message = f"{self._path}: {error}. It is neither used nor changed; delete it to go on"
            warnings.warn(message, ModelWarning, stacklevel=2)
            self._path = None
            return {}
        return {_key(entry): entry for entry in file.entries}


def _key(each: Profile | KernelHistory) -> tuple[Key, tuple[str, ...]]:
    return Key.make(each.kernel, each.device, each.variant), each.dims


def _history_of(profile: Profile) -> KernelHistory:
    shapes = [
        ShapeHistory(shape=tuple(map(int, shape)), seconds=tuple(estimate.durations)[-RECENT:])
        for shape, estimate in profile.shapes.items()
        if estimate.durations
    ]
    return KernelHistory(
        kernel=profile.kernel,
        variant=dict(profile.variant),
        device=profile.device,
        dims=profile.dims,
        shapes=tuple(shapes[-STORED_SHAPES:]),
    )


def write_samples(path: Path, profiles: Iterable[Profile]) -> None:
    """A table for `perfcal fit`, of kernel times: Python's dispatch is taken out."""
    rows: list[dict[str, object]] = []
    for profile in profiles:
        labels = {"kernel": profile.kernel, "device": profile.device, **profile.variant}
        cells = {column: escape_cell(text) for column, text in labels.items()}
        for shape, estimate in profile.shapes.items():
            dims = dict(zip(profile.dims, shape, strict=True))
            rows += [
                {**cells, **dims, "time_s": max(seconds - profile.dispatch, seconds / 2)}
                for seconds in estimate.durations
            ]
    named = (column for row in rows for column in row if column != "time_s")
    columns = [*dict.fromkeys(["kernel", "device", *named]), "time_s"]
    try:
        with path.open("w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, columns)
            table.writeheader()
            table.writerows(rows)
    except OSError as error:
        raise InputError(f"cannot write the samples to {path}: {error.strerror}") from error
