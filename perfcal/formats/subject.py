"""What an export describes: which device class, which precision and which calls.

A calibration of an application keeps that one's calls. They name the library that it ran on, and
every export then describes that library, unless the user chooses another class.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
from msgspec.structs import replace

from perfcal.fit.classic import PRECISIONS, precisions_by_time
from perfcal.record.calls import RecordedCalls
from perfcal.record.libraries import classes_with_library, library_of, recorded_version
from perfcal_runtime.errors import InputError
from perfcal_runtime.kernels import family_of
from perfcal_runtime.models import Model
from perfcal_runtime.models.schema import Device, Entry

#: The class that calls SciPy's BLAS, where its plain name has gone to an application's library.
_SCIPY_CLASS = "cpu-scipy"


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A model as it is to be exported."""

    model: Model  # every class that gets functions. `cpu` is the application's, if there is one
    chosen: Model  # the classes that fixed formulas and other runtimes' files may describe
    calls: pd.DataFrame | None  # to fit fixed formulas to
    called: str  # the precisions of those calls, from the one that takes longest
    # What the user asked for, which a header records.
    device: str | None
    precision: str | None
    has_shapes: bool
    warnings: Sequence[str]

    def precisions(self, usual: str) -> str:
        """Those that fixed formulas may describe, in order of preference."""
        return self.precision or self.called + usual


def subject_of(
    model: Model,
    kept: RecordedCalls | None,
    *,
    device: str | None = None,
    precision: str | None = None,
    shapes: RecordedCalls | None = None,
) -> Subject:
    """`kept` are the calls that the model was calibrated for. The keywords are `export`'s."""
    precision = precision and precision.lower()
    if precision not in (None, *PRECISIONS):
        raise InputError(f"--precision must be one of s, d, c and z, not {precision!r:.60}")
    calls = None if (source := shapes or kept) is None else source.table
    recorded = None if calls is None else _recorded_class(model, calls)
    name = recorded if device is None else model.device_class(device)
    chosen = model if name is None else _narrowed(model, name)
    warnings = [] if device or calls is None else list(_gaps(model, chosen, calls, recorded))
    model = model if device is None else chosen
    if recorded and name == recorded:
        model = _as_plain_cpu(model, recorded)
    called = "" if calls is None else precisions_by_time(chosen, calls)
    if shapes is not None and not set(called) & set(precision or PRECISIONS):
        raise InputError(
            "the table holds no gemm or trsm call that the formulas could describe; "
            "calibrate for it with `perfcal calibrate --shapes`, or leave --shapes out"
        )
    kernels = {entry.kernel for entry in chosen.file.entries}
    if precision and not kernels & {f"{precision}gemm", f"{precision}trsm"}:
        raise InputError(
            f"{name or 'the model'} has neither {precision}gemm nor {precision}trsm; "
            + ("choose another --device, or " if name else "")
            + f"add them with `perfcal calibrate --precisions {precision}`"
        )
    return Subject(
        model=model,
        chosen=chosen,
        calls=calls,
        called=called,
        device=device,
        precision=precision,
        has_shapes=shapes is not None,
        warnings=warnings,
    )


def _gaps(model: Model, chosen: Model, calls: pd.DataFrame, recorded: str | None) -> Iterator[str]:
    """Where the export cannot describe the application's library."""
    if (
        recorded is None
        and (version := recorded_version(calls))
        and model.file.fingerprint.libraries
    ):
        yield (
            f"the program ran on {version}, which no class has, so this describes another "
            "library; calibrate its own with: perfcal calibrate -- PROGRAM"
        )
    kept = {family_of(entry.kernel) for entry in chosen.file.entries}
    others = {family_of(entry.kernel): entry.device for entry in model.file.entries}
    if lost := [each for each in ("gemm", "trsm") if each in others and each not in kept]:
        yield (
            f"{recorded}, which the program ran on, has no model of {' or '.join(lost)}, so this "
            f"has none either; for another library's, export with --device {others[lost[0]]}"
        )


def _recorded_class(model: Model, calls: pd.DataFrame) -> str | None:
    """Of the classes with the recorded library, the one with the threads of most of the calls."""
    spent = (calls["count"] * calls["time_s"].fillna(1)).groupby(calls["threads"].fillna(1)).sum()

    def likeness(device: str) -> tuple[float, bool]:
        own = [entry.conditions.threads or 1 for entry in _entries_of(model, device)]
        # Two builds may state one version. The class that was added for the program is its own.
        is_added = device != "cpu" and device in model.file.fingerprint.libraries
        return max(spent.get(threads, 0.0) for threads in own), is_added

    classes = [each for each in classes_with_library(model, calls) if _entries_of(model, each)]
    return max(classes, key=likeness, default=None)


def _entries_of(model: Model, device: str) -> list[Entry]:
    return [entry for entry in model.file.entries if entry.device == device]


def _narrowed(model: Model, name: str) -> Model:
    """The model without the other classes of this device's kind."""
    file = model.file
    chosen = next((device for device in file.devices if device.name == name), None)
    if chosen is None:
        names = ", ".join(device.name for device in file.devices)
        raise InputError(f"the model has no device {name!r}; choose one of {names}")
    devices = {
        each.name: each for each in file.devices if each.kind != chosen.kind or each is chosen
    }
    entries = tuple(entry for entry in file.entries if entry.device in devices)
    return Model(replace(file, devices=tuple(devices.values()), entries=entries), model.folder)


def _as_plain_cpu(model: Model, name: str) -> Model:
    """The model in which this class is `cpu` as well, so that code for any header gets it."""
    file, fingerprint = model.file, model.file.fingerprint
    if name == "cpu" or _SCIPY_CLASS in (each.name for each in file.devices):
        return model
    sources = {each.name: each.name for each in file.devices}
    if "cpu" in sources:
        sources[_SCIPY_CLASS] = "cpu"
    sources["cpu"] = name
    devices = {each.name: each for each in file.devices}
    libraries = {new: text for new, old in sources.items() if (text := library_of(model, old))}
    renamed = replace(
        file,
        fingerprint=replace(fingerprint, libraries=fingerprint.libraries | libraries),
        devices=tuple(replace(devices[old], name=new) for new, old in sources.items()),
        entries=tuple(
            replace(entry, device=new)
            for new, old in sources.items()
            for entry in _entries_of(model, old)
        ),
    )
    return Model(renamed, model.folder)


def provenance(model: Model) -> list[str]:
    """Sentences on when the model was made, and on what each class was timed with."""
    label = f" ({model.file.label})" if model.file.label else ""
    classes = [each for each in model.file.devices if _entries_of(model, each.name)]
    return [
        f"Calibrated on {model.file.created[:10]}{label}.",
        *(_describe_class(model, each) for each in classes),
    ]


def _describe_class(model: Model, device: Device) -> str:
    conditions = [entry.conditions for entry in _entries_of(model, device.name)]
    counts = sorted({each.threads for each in conditions if each.threads})
    threads = f"{' or '.join(map(str, counts))} thread{'s' * (counts != [1])}"
    modes = {"recorded" if each.cold_shares else each.cache for each in conditions}
    caches = [f"{mode} cache" for mode in ("cold", "warm") if mode in modes]
    if "recorded" in modes:
        caches.append("cache between warm and cold, as recorded")
    facts = [
        device.hardware,
        library_of(model, device.name) or "library not known",
        "" if device.is_accelerator else threads if counts else "threads not known",
        " or ".join(caches) or "cache mode not known",
    ]
    return f"{device.name}: {'; '.join(filter(None, facts))}."
