"""The shapes at which an entry is extrapolated, and whether `calibrate --cover` can time them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from perfcal.samples.table import STRIDED, read_samples, rows_of
from perfcal.units import format_bytes
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet, Shape
from perfcal_runtime.devices.base import NODE
from perfcal_runtime.devices.cpu.topology import host_bytes
from perfcal_runtime.models import Cost, Model
from perfcal_runtime.models.loading import MODEL_NAME
from perfcal_runtime.models.model import Variants, default_flags
from perfcal_runtime.models.schema import BATCH, TYPE_FLAG, Entry, Key
from perfcal_runtime.simulation.guesses import ExtrapolatedCall

#: The shapes that are timed of each variant. Those between them are then no extrapolation.
MOST_SHAPES = 32
#: A calibration's seconds for all but the shapes, for each variant, and for each second of a shape.
_LEAST_BUDGET, _VARIANT_BUDGET, _REPEATS = 15.0, 3.0, 12.0
#: Making and flushing cold operands, which takes longer than a thin call does.
_SECONDS_PER_BYTE = 2e-9
#: The operands, a copy to work on, and room for a check.
_COPIES = 3
_LONGEST_CALL = 3600.0


@dataclass(frozen=True)
class Gap:
    """Calls of one variant on one class. The entry is the one that serves, under their variant."""

    entry: Entry
    #: The longest call, the extreme ones, and then each as unlike those before as can be.
    shapes: list[Shape]
    seconds: list[float]  # predicted, of each
    is_batched: bool

    def text(self, shape: Shape) -> str:
        """The call as `predict` and `--cover` take it."""
        pairs = (*zip(self.entry.dims, shape, strict=True), *self.entry.variant.items())
        return " ".join([self.entry.kernel, *(f"{name}={value}" for name, value in pairs)])

    def nbytes(self, shape: Shape) -> int:
        """Of the operands of a built-in kernel."""
        kernel = kernels.get(self.entry.kernel)
        assert kernel.operands is not None
        flags = {flag: self.entry.variant[flag] for flag in kernel.flags}
        operands = kernel.operands(**dict(zip(self.entry.dims, shape, strict=True)), **flags)
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in operands)

    @property
    def budget(self) -> float:
        """The seconds to time each shape several times."""
        once = sum(self.seconds) + _SECONDS_PER_BYTE * sum(map(self.nbytes, self.shapes))
        return _VARIANT_BUDGET + _REPEATS * once


def built_in(entry: Entry) -> Codelet | None:
    """The built-in kernel that an entry models. A user's codelet may only share its name."""
    return kernels.find(entry.kernel) if entry.built_in else None


def find_gaps(model: Model, calls: Iterable[ExtrapolatedCall]) -> list[Gap]:
    """The calls by variant and class. One that has nothing to do, or is invalid, is left out."""
    given: dict[tuple[Key, bool], list[ExtrapolatedCall]] = defaultdict(list)
    for call in calls:
        key = Key.make(call.kernel, call.device, call.variant)
        given[key, call.sizes.get(BATCH, 1) > 1].append(call)
    # Calls that leave a flag out share a variant with those that state it.
    groups: dict[tuple[Key, bool], tuple[Entry, Cost, set[Shape]]] = {}
    for (key, is_batched), alike in given.items():
        entry, cost = _serving(model, key)
        *_, shapes = groups.setdefault((Key.of(entry), is_batched), (entry, cost, set()))
        shapes.update(tuple(each.sizes.get(dim, 1) for dim in entry.dims) for each in alike)
    return [
        _gap(entry, cost, valid, is_batched=is_batched)
        for (_, is_batched), (entry, cost, shapes) in groups.items()
        if (valid := [shape for shape in sorted(shapes) if _is_valid(entry, shape)])
    ]


def _serving(model: Model, key: Key) -> tuple[Entry, Cost]:
    """The entry that predicts these calls, with their own variant in place of a stand-in's."""
    own = [e for e in model.file.entries if (e.kernel, e.device) == (key.kernel, key.device)]
    variants = Variants(own)
    flags = variants.checked(dict(key.variant))
    cost = variants.cost(flags)
    variant = {**variants.main.variant, **flags} if cost.stands_in else cost.entry.variant
    defaults = default_flags(key.kernel) if built_in(cost.entry) else {}
    variant = defaults | {flag: value for flag, value in variant.items() if value}
    conditions, is_strided = cost.entry.conditions, variant.get(IMPLEMENTATION_FLAG) == STRIDED
    increment = (conditions.increment or 2) if is_strided else None
    conditions = msgspec.structs.replace(conditions, increment=increment)
    return msgspec.structs.replace(cost.entry, variant=variant, conditions=conditions), cost


def _is_valid(entry: Entry, shape: Shape) -> bool:
    kernel, sizes = built_in(entry), dict(zip(entry.dims, shape, strict=True))
    if kernel is None or set(kernel.dims) != sizes.keys():
        return bool(shape)
    flags = {flag: entry.variant[flag] for flag in kernel.flags}
    has_work = all(size > 0 for dim, size in sizes.items() if dim != "l")
    return has_work and (kernel.valid is None or bool(kernel.valid(**sizes, **flags)))


def _gap(entry: Entry, cost: Cost, shapes: Sequence[Shape], *, is_batched: bool) -> Gap:
    sizes = np.array(shapes, dtype=float)
    seconds = cost.predict(dict(zip(entry.dims, sizes.T, strict=True)))
    logs, ranges = np.log1p(sizes), np.array([entry.range[dim] for dim in entry.dims])
    lowest = sizes.argmin(axis=0)[sizes.min(axis=0) < ranges[:, 0]]
    highest = sizes.argmax(axis=0)[sizes.max(axis=0) > ranges[:, 1]]
    extremes = [seconds.argmax(), logs.sum(axis=1).argmax(), *highest, *lowest]
    rows = list(dict.fromkeys(map(int, extremes)))
    distances = np.min([np.linalg.norm(logs - logs[row], axis=1) for row in rows], axis=0)
    while len(rows) < min(len(shapes), MOST_SHAPES):
        rows.append(int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(logs - logs[rows[-1]], axis=1))
    return Gap(entry, [shapes[row] for row in rows], seconds[rows].tolist(), is_batched)


def unmeasurable(model: Model, gap: Gap) -> str | None:
    """Why `calibrate --cover` cannot time these calls, with what to measure instead."""
    entry = gap.entry
    device = next((each for each in model.file.devices if each.name == entry.device), None)
    if entry.source != "measured":
        if entry.source == "table":
            return "time such calls as the table's were timed, and fit them together with its rows"
        return "time such calls with the program that the model came from, and import it again"
    if built_in(entry) is None:
        return f"a model stores no code, so repeat its calibration with {_ranges(gap)}"
    if gap.is_batched or BATCH in entry.dims or TYPE_FLAG in entry.variant:
        return "calibrate times single calls in BLAS's own types; time these yourself, and fit them"
    is_folder = model.folder is not None and (model.folder / MODEL_NAME).is_file()
    if not is_folder or device is None or any(each.startswith(NODE) for each in device.memories):
        return f"repeat its calibration with {_ranges(gap)}"
    if max(gap.seconds) > _LONGEST_CALL:
        return "one call would take over an hour, so measure a smaller one"
    needed = _COPIES * max(map(gap.nbytes, gap.shapes))
    if device.is_accelerator:
        room = device.memory_bytes or math.inf
    else:
        room, needed = host_bytes(), needed * (entry.conditions.busy_workers or 1)
    if needed > room:
        return f"timing that needs {format_bytes(needed)} of memory, so measure a smaller one"
    if _lacks_samples(model, entry):
        return (
            f"the folder lacks the model's samples, so repeat its calibration with {_ranges(gap)}"
        )
    return None


def _lacks_samples(model: Model, entry: Entry) -> bool:
    """Whether fitting the entry again would rest on fewer shapes than it does."""
    if model.folder is None or Key.of(entry) not in map(Key.of, model.file.entries):
        return False
    samples = read_samples(model.folder)
    rows = samples[rows_of(samples, [entry])].reindex(columns=list(entry.dims))
    return len(rows.drop_duplicates()) < entry.shapes


def _ranges(gap: Gap) -> str:
    """The `--range` options that reach the gap, or `--shapes` if each size is in range."""
    options = []
    for dim, sizes in zip(gap.entry.dims, zip(*gap.shapes, strict=True), strict=True):
        low, high = gap.entry.range[dim]
        if min(sizes) < low or max(sizes) > high:
            listed = sorted({*map(int, gap.entry.choices.get(dim, ())), *sizes})
            ends = f"{min(low, *sizes)}:{max(high, *sizes)}"
            values = ",".join(map(str, listed)) if dim in gap.entry.choices else ends
            options.append(f"--range {dim}={values}")
    return " ".join(options) or "such calls in a table for --shapes"


def budget_for(gaps: Sequence[Gap]) -> float:
    """The seconds of the whole calibration, as a round number."""
    return 5.0 * math.ceil((_LEAST_BUDGET + sum(gap.budget for gap in gaps)) / 5)
