"""Predictions for one call, for every combination of some values, or for a table of calls."""

from __future__ import annotations

import itertools
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import msgspec
import numpy as np

from perfcal.borrowing import borrow_gpu, note_on
from perfcal.fit.warning_kinds import failure_message
from perfcal.messages import Message
from perfcal.prediction.ranking import Rival, are_tied, problem_dims, untimed_values
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.model import Variants
from perfcal_runtime.models.schema import BATCH, Entry, FailedKernel, Key, ModelFile
from perfcal_runtime.records import Record
from perfcal_runtime.simulation.guesses import ExtrapolatedCall

if TYPE_CHECKING:
    import pandas as pd

    from perfcal.prediction.totals import Total
    from perfcal.samples.columns import Source

ModelSource = str | os.PathLike[str] | Model
MOST_COMBINATIONS = 100_000
_MOST_NAMED = 8


class Predicted(Record, frozen=True, kw_only=True):
    """The time of one call, with an interval for 90% of fresh timings."""

    kernel: str
    device: str
    call: dict[str, int | str]  # the dimensions, and the flags that were given
    seconds: float
    low: float
    high: float
    extrapolated: bool
    #: Each dimension that lies outside its measured range, with that range. If none does, the work
    #: or the pair of sizes that does, such as `m*n*k` or `m/k`.
    outside: dict[str, tuple[float, float]] = {}  # noqa: RUF012
    stand_in: dict[str, str] | None = None  # the variant that served one that was not measured
    #: With lists of values: the dimensions that its rivals share, and whether it is the quickest
    #: of those or cannot be told from that.
    size: dict[str, int | str] | msgspec.UnsetType = msgspec.UNSET
    tied: bool | msgspec.UnsetType = msgspec.UNSET
    borrowed: str | msgspec.UnsetType = msgspec.UNSET  # whose GPU it is, if it is another's

    def as_call(self, share: float) -> ExtrapolatedCall:
        sizes = {name: value for name, value in self.call.items() if isinstance(value, int)}
        flags = {name: value for name, value in self.call.items() if isinstance(value, str)}
        return ExtrapolatedCall(self.kernel, self.device, flags, sizes, share)


@overload
def predict(
    model: ModelSource,
    kernel: str | None = None,
    call: Mapping[str, Any] | None = None,
    *,
    shapes: Source | None = None,
    device: str | None = None,
    with_: str | os.PathLike[str] | None = None,
    total: Literal[False] = False,
) -> list[Predicted]: ...
@overload
def predict(
    model: ModelSource,
    kernel: str | None = None,
    call: Mapping[str, Any] | None = None,
    *,
    shapes: Source | None = None,
    device: str | None = None,
    with_: str | os.PathLike[str] | None = None,
    total: Literal[True],
) -> list[Total]: ...
def predict(
    model: ModelSource,
    kernel: str | None = None,
    call: Mapping[str, Any] | None = None,
    *,
    shapes: Source | None = None,
    device: str | None = None,
    with_: str | os.PathLike[str] | None = None,
    total: bool = False,
) -> list[Predicted] | list[Total]:
    """Predict one call, such as `{"m": 512, "n": 512, "k": 512}`, or a table of calls.

    One call gives a result for each device that has the kernel, unless `device` names one. Where
    values are lists, as in `{"n": 777, "bs": [16, 32]}` or `"16,32"`, there is a result for every
    combination, the quickest first, and `tied` marks the best of each size. A choice that is left
    out takes all of its timed values.

    `shapes`, a file or a DataFrame, gives exactly one result for each row, in order. There
    `kernel` and `device` stand in for missing columns, and a row without a device takes `cpu`
    or else the first device that has its kernel. A recorded table may hold kernels without a
    model, whose rows are left out with a warning.

    `total` gives the time of the whole table on each device class instead, weighing each row by
    its `count`.

    `with_`, which is `CALIBRATION[:CLASS]`, adds that calibration's GPU class for this call. The
    results that rest on it say whose it is, in `borrowed`.
    """
    loaded = load_model(model)
    if with_ is not None:
        loaded = borrow_gpu(loaded, with_).model
    device = device and loaded.device_class(device)
    if shapes is not None and call:
        raise InputError("give either sizes such as m=512 or --shapes, not both")
    if total:
        if shapes is None:
            raise InputError("--total adds up a table of calls; give one with --shapes")
        return _predict_total(loaded, shapes, kernel, device)
    if shapes is not None:
        results = _predict_table(loaded, shapes, kernel, device)
    elif kernel is not None:
        results = _predict_call(loaded, kernel, call or {}, device)
    else:
        raise InputError("name a kernel and its sizes, as in dgemm m=8 n=8 k=8, or give --shapes")
    _warn_of_failures(loaded, {each.kernel for each in results}, device)
    return results


def _failures(model: Model, kernels: Iterable[str], device: str | None) -> list[Message]:
    names = {kernel.casefold() for kernel in kernels}
    return [
        failed_in(each, model.file)
        for each in model.file.failures
        if each.kernel.casefold() in names
        and (device or each.device).lower() == each.device.lower()
    ]


def _warn_of_failures(model: Model, kernels: Iterable[str], device: str | None) -> None:
    for message in _failures(model, kernels, device):
        warnings.warn(ModelWarning(message), stacklevel=3)


def _device_classes(model: Model, device: str | None) -> list[str]:
    """All classes that have models, or the one that the user named."""
    names = list(dict.fromkeys(entry.device for entry in model.file.entries))
    if not names:
        failed = [str(failed_in(each, model.file)) for each in model.file.failures[:3]]
        raise InputError("; ".join(["the calibration holds no models", *failed]))
    if device is None or device in names:
        return [device] if device else names
    for name in names:
        if name.casefold() == device.casefold():
            return [name]
    raise InputError(f"there is no device class {device!r}; choose from {', '.join(names)}")


def _predict_total(
    model: Model, shapes: Source, kernel: str | None, device: str | None
) -> list[Total]:
    from perfcal.prediction.mix import read_mix
    from perfcal.prediction.totals import totals, with_advice

    devices = _device_classes(model, device)
    mix = read_mix(shapes, model.file.entries, kernel)
    _warn_of_failures(model, (group.kernel for group in mix.groups), device)
    found = totals(model, mix, devices)
    return with_advice(model, mix, found, shapes if kernel is None else None)


def _predict_table(
    model: Model, shapes: Source, kernel: str | None, device: str | None
) -> list[Predicted]:
    from perfcal.prediction.mix import call_groups
    from perfcal.record.calls import kernels_of, read_rows

    _device_classes(model, None)
    table = read_rows(shapes, model.file, kernel=kernel, device=device)
    if "device" not in table:
        table = _with_devices(model, table, device)
    results: dict[int, Predicted] = {}
    for name, rows in table.groupby("device", sort=False):
        for group in call_groups(rows, kernels_of(model.file.entries)):
            sizes = {dim: column.astype(int).tolist() for dim, column in group.sizes.items()}
            found = _estimate(model, group.kernel, str(name), sizes, group.flags)
            at = group.rows.tolist()
            results.update(zip(at, found if sizes else found * len(at), strict=True))
    return [results[row] for row in sorted(results)]


def _with_devices(model: Model, recorded: pd.DataFrame, device: str | None) -> pd.DataFrame:
    """The rows that have a model, each with its class. The recorded device plays no part."""
    devices = sorted(_device_classes(model, device), key=lambda name: name != "cpu")
    chosen = {
        kernel: next((each for each in devices if model.find(kernel, each, {})), None)
        for kernel in recorded["kernel"].unique()
    }
    if missing := sorted(kernel for kernel, name in chosen.items() if name is None):
        _warn_of_failures(model, missing, device)
        message = f"rows left out, since there is no model of {', '.join(missing)}"
        warnings.warn(message, ModelWarning, stacklevel=4)
    return recorded.assign(device=recorded["kernel"].map(chosen)).dropna(subset="device")


def _predict_call(
    model: Model, kernel: str, call: Mapping[str, Any], device: str | None
) -> list[Predicted]:
    entries = [e for e in model.file.entries if e.kernel == kernel] or [
        e for e in model.file.entries if e.kernel.casefold() == kernel.casefold()
    ]
    kernel = entries[0].kernel if entries else kernel
    having = list(dict.fromkeys(entry.device for entry in entries))
    if device is not None and device not in having:
        device = next((each for each in having if each.casefold() == device.casefold()), device)
    # With no such kernel, any device leads to the model's own message, which lists what it has.
    devices = [device] if device is not None else having or ["cpu"]
    if devices[0] not in having and (failed := _failures(model, [kernel], device)):
        raise InputError(f"{'; '.join(map(str, failed[:3]))}. Mend that, and calibrate it again")
    dims = {dim for entry in entries for dim in Variants([entry]).dims}
    known = dims.union(*(entry.variant for entry in entries))
    spellings = {name.casefold(): name for name in known}
    named = {n if n in known else spellings.get(n.casefold(), n): v for n, v in call.items()}
    if "device" in named or "kernel" in named or len(named) < len(call):
        raise InputError("give each size once, and the kernel and --device apart from the sizes")
    measured = {each for entry in entries for each in entry.variant.items()}
    values = {
        name: [value] if isinstance(value, str) and (name, value) in measured else _values(value)
        for name, value in named.items()
    }
    for entry in (each for each in entries if each.device in devices):
        values |= {name: listed for name, listed in entry.choices.items() if name not in values}
    results = _combinations(model, kernel, devices, values, dims)
    rivals = _rivals(results, entries)
    if untimed := {pair: None for each in rivals for pair in untimed_values(each).items()}:
        names = ", ".join(f"{name}={value}" for name, value in list(untimed)[:_MOST_NAMED])
        message = f"{kernel} was not timed with {names}; add to --range what you want to compare"
        warnings.warn(message, ModelWarning, stacklevel=3)
    if all(len(each) == 1 for each in values.values()):
        return results
    ranked = _ranked(results, rivals, [entry for entry in entries if entry.device in devices])
    return sorted(ranked, key=lambda each: each.seconds)


def _ranked(
    results: Sequence[Predicted], rivals: Sequence[Rival], entries: Sequence[Entry]
) -> Iterator[Predicted]:
    """Each result with its size, and whether it ties with the quickest of that size."""
    sized = {BATCH}.union(*map(problem_dims, entries))
    sized -= {name for entry in entries for name in entry.choices}
    sizes = [tuple(pair for pair in each.call.items() if pair[0] in sized) for each in results]
    quickest_last = sorted(zip(sizes, rivals, strict=True), key=lambda pair: -pair[1].seconds)
    best = dict(quickest_last)
    for result, size, rival in zip(results, sizes, rivals, strict=True):
        tied = rival is best[size] or are_tied(best[size], rival)
        yield msgspec.structs.replace(result, size=dict(size), tied=tied)


def _rivals(results: Sequence[Predicted], entries: Sequence[Entry]) -> list[Rival]:
    """Each result with the entry that gave it, and with its flags as that entry spells them."""
    by_device = {
        device: Variants([entry for entry in entries if entry.device == device])
        for device in {result.device for result in results}
    }
    rivals = []
    for result in results:
        variants = by_device[result.device]
        flags = variants.checked({k: v for k, v in result.call.items() if k not in variants.dims})
        call, interval = {**result.call, **flags}, (result.low, result.high)
        rivals.append(Rival(variants.cost(flags).entry, call, result.seconds, interval))
    return rivals


def _values(given: Any) -> Sequence[Any]:
    if isinstance(given, str):
        if re.fullmatch(r"\d{1,3}(,\d{3})*,0\d\d(,\d{3})*", given):
            raise InputError(
                f"commas separate values, so write {given} as {given.replace(',', '')}"
            )
        return [each.strip() for each in given.split(",")]
    if isinstance(given, np.ndarray):
        return list(given.ravel())
    return given if isinstance(given, Sequence) else [given]


def _combinations(
    model: Model,
    kernel: str,
    devices: Sequence[str],
    values: Mapping[str, Sequence[Any]],
    dims: set[str],
) -> list[Predicted]:
    count = len(devices) * math.prod(map(len, values.values()))
    if not 0 < count <= MOST_COMBINATIONS:
        raise InputError(
            f"those values and device classes make {count:,} combinations; "
            f"give from 1 to {MOST_COMBINATIONS:,}"
        )
    axes = {
        dim: dict.fromkeys(_size(kernel, dim, value) for value in given)
        for dim, given in values.items()
        if dim in dims
    }
    columns = zip(*itertools.product(*axes.values()), strict=True)
    sizes = dict(zip(axes, map(list, columns), strict=True))
    flags = {flag: dict.fromkeys(map(str, v)) for flag, v in values.items() if flag not in dims}
    return [
        result
        for device in devices
        for variant in itertools.product(*flags.values())
        for result in _estimate(
            model, kernel, device, sizes, dict(zip(flags, variant, strict=True))
        )
    ]


def _size(kernel: str, dim: str, value: Any) -> int:
    try:
        if float(value).is_integer():
            return int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{kernel}: {dim} must be a whole number, as in {dim}=512, not {value!r:.60}")


def _estimate(
    model: Model, kernel: str, device: str, sizes: Mapping[str, list[int]], flags: Mapping[str, str]
) -> list[Predicted]:
    """A result for each shape. A kernel without dimensions has one shape."""
    estimate = model.estimate(kernel, device=device, **sizes, **flags)
    variants = Variants([e for e in model.file.entries if (e.kernel, e.device) == (kernel, device)])
    cost = variants.cost(variants.checked(flags))
    fields = [field.tolist() if sizes else [field] for field in estimate]
    results = []
    rows = zip(*fields, cost.outside(sizes), *sizes.values(), strict=True)
    for seconds, low, high, extrapolated, outside, *shape in rows:
        call = dict(zip(sizes, shape, strict=True))
        results.append(
            Predicted(
                kernel=kernel,
                device=device,
                call={**call, **flags},
                seconds=seconds,
                low=low,
                high=high,
                extrapolated=extrapolated,
                outside=outside,
                stand_in=cost.entry.variant if cost.stands_in else None,
                borrowed=note_on(model, [device]) or msgspec.UNSET,
            )
        )
    return results


def failed_in(
    failure: FailedKernel, file: ModelFile, place: str = "the latest calibration"
) -> Message:
    """What predictions, pages and comparisons say of a kernel that could not be calibrated."""
    key, reason = Key.of(failure), failure.reason.rstrip(".")
    if key in map(Key.of, file.entries):
        reason += ". Its model is from an earlier calibration"
    return failure_message(f"{key} failed in {place} ({failure.code})", failure.code, reason)
