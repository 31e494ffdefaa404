"""Predictions for one shape or for a table of them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.records import Record

if TYPE_CHECKING:
    from perfcal.samples.columns import Source


class Predicted(Record, frozen=True, kw_only=True):
    """The time of one call, with an interval for 90% of fresh timings."""

    kernel: str
    device: str
    call: dict[str, int | str]  # the dimensions, and the flags that were given
    seconds: float
    low: float
    high: float
    extrapolated: bool


def predict(
    model: str | os.PathLike[str] | Model,
    kernel: str | None = None,
    call: Mapping[str, Any] | None = None,
    *,
    shapes: Source | None = None,
    device: str | None = None,
) -> list[Predicted]:
    """Predict one call, such as `{"m": 512, "n": 512, "k": 512}`, or each row of a table.

    One call gives a result for each device that has the kernel, unless `device` names one.
    `shapes`, a file or a DataFrame, gives exactly one result for each row, in order. There
    `kernel` and `device` stand in for missing columns, and a row without a device takes `cpu`
    or else the first device that has its kernel.
    """
    loaded = load_model(model)
    if shapes is not None:
        if call:
            raise InputError("give either sizes such as m=512 or --shapes, not both")
        from perfcal.samples.calls import read_shapes

        results: dict[int, Predicted] = {}
        for batch in read_shapes(shapes, loaded, kernel=kernel, device=device):
            columns = _estimate(loaded, batch.kernel, batch.device, batch.sizes, batch.flags)
            results.update(zip(batch.rows, columns, strict=True))
        return [results[row] for row in sorted(results)]
    if kernel is None:
        raise InputError("name a kernel and its sizes, as in dgemm m=8 n=8 k=8, or give --shapes")
    return _predict_call(loaded, kernel, call or {}, device)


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
    dims = {dim for entry in entries for dim in entry.dims}
    known = dims.union(*(entry.variant for entry in entries))
    spellings = {name.casefold(): name for name in known}
    named = {n if n in known else spellings.get(n.casefold(), n): v for n, v in call.items()}
    if "device" in named or "kernel" in named or len(named) < len(call):
        raise InputError("give each size once, and the kernel and --device apart from the sizes")
    sizes = {dim: [_size(kernel, dim, value)] for dim, value in named.items() if dim in dims}
    flags = {flag: str(value) for flag, value in named.items() if flag not in dims}
    # With no such kernel, any device leads to the model's own message, which lists what it has.
    devices = [device] if device is not None else having or ["cpu"]
    return [_estimate(model, kernel, each, sizes, flags)[0] for each in devices]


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
    fields = [field.tolist() if sizes else [field] for field in estimate]
    return [
        Predicted(
            kernel=kernel,
            device=device,
            call={**dict(zip(sizes, shape, strict=True)), **flags},
            seconds=seconds,
            low=low,
            high=high,
            extrapolated=extrapolated,
        )
        for seconds, low, high, extrapolated, *shape in zip(*fields, *sizes.values(), strict=True)
    ]
