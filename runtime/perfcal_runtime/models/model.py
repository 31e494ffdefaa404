"""A loaded calibration: which entry serves a call, and its prediction with an interval."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, flag_text, is_switch
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.formula import Floats, Formula, describe_monomial, rows_of
from perfcal_runtime.models.privacy import shareable_file
from perfcal_runtime.models.region import DIMENSION_POWER, SpanLimit, excesses, limits_of, widening
from perfcal_runtime.models.schema import (
    BATCH,
    NUMBER_TYPES,
    TYPE_FLAG,
    Entry,
    Exact,
    Factor,
    Link,
    ModelFile,
)
from perfcal_runtime.records import MAX_SIZE

_Z90 = 1.645  # standard deviations that hold 90% of a normal distribution
# The variant was never measured, so this only keeps the interval from looking sure of itself.
STAND_IN_WIDENING = 1.25
_REMEMBERED_CALLS = 16384

_NUMBERS = (int, float, np.integer)


class Prediction(NamedTuple):
    """Seconds, with an interval for 90% of fresh timings. Each is an array if a size was one."""

    seconds: Any
    low: Any
    high: Any
    extrapolated: Any  # the shape is outside the measured region, or the variant was not measured


def takes_batch(kernel: str) -> bool:
    """Whether calls of the kernel may state a `batch`, as those of the built-in gemms may."""
    found = kernels.find(kernel)
    return found is not None and found.family == "gemm"


class Cost:
    """An entry as it serves one variant.

    `stands_in` tells that the entry is of another variant, and `swapped` that it is of the other
    side, so that m and n change places. A gemm's `batch` is 1 where a call leaves it out, and an
    entry without that dimension takes a batch as that many calls.
    """

    def __init__(self, entry: Entry, *, stands_in: bool = False, swapped: bool = False) -> None:
        self.entry = entry
        self.stands_in = stands_in
        self.swapped = swapped
        other = {"m": "n", "n": "m"} if swapped else {}
        #: The dimension of the call that each of the entry's stands for.
        self.dims = [other.get(dim, dim) for dim in entry.dims]
        self._batched = takes_batch(entry.kernel)
        #: The dimensions that a call must state.
        self.needed = tuple(dim for dim in entry.dims if not (self._batched and dim == BATCH))
        self._repeats = self._batched and BATCH not in entry.dims

    @cached_property
    def _formula(self) -> Formula:
        return Formula(self.entry)

    @cached_property
    def _exact(self) -> dict[tuple[float, ...], Exact]:
        return {each.shape: each for each in self.entry.exact}

    @cached_property
    def _limits(self) -> list[SpanLimit]:
        return limits_of(self.entry)

    def seconds(self, **dims: float) -> float:
        """The time of one shape. Sizes are not checked, and further dimensions are ignored."""
        if self._batched:
            dims.setdefault(BATCH, 1)
        try:
            seconds = self._formula.scalar(tuple([float(dims[dim]) for dim in self.dims]))
        except KeyError:
            raise self._missing(dims) from None
        return seconds * max(dims[BATCH], 1) if self._repeats else seconds

    def predict(self, dims: Mapping[str, Any]) -> Any:
        """Seconds: a float, or an array where sizes are arrays, which broadcast."""
        shape = []
        for dim in self.dims:
            size = dims.get(dim, 1 if dim == BATCH and self._batched else None)
            if not (isinstance(size, _NUMBERS) and 0 <= size <= MAX_SIZE):
                break
            shape.append(float(size))
        if len(shape) == len(self.dims) and not (self._repeats and BATCH in dims):
            return self._formula.scalar(tuple(shape))
        columns, calls, layout = self._columns(dims)
        return _arranged(self._formula.array(columns) * calls, layout)

    def estimate(self, dims: Mapping[str, Any]) -> Prediction:
        """As `predict`, with the interval and the mark."""
        columns, calls, layout = self._columns(dims)
        seconds = self._formula.array(columns)
        wider = widening(self.entry, self._limits, dict(zip(self.entry.dims, columns, strict=True)))
        low, high = self._intervals(seconds)
        for row, shape in enumerate(rows_of(columns) if self._exact else ()):
            if exact := self._exact.get(shape):
                wider[row] = 1
                if exact.interval:
                    low[row], high[row] = exact.interval
                elif exact.deviation:
                    high[row] = 1 + _Z90 * exact.deviation / exact.seconds
                    low[row] = 1 / high[row]
        lower, higher = (
            wider.T * calls**DIMENSION_POWER * (STAND_IN_WIDENING if self.stands_in else 1)
        )
        seconds *= calls
        fields = seconds, seconds * low / lower, seconds * high * higher, higher > 1
        return Prediction(*(_arranged(field, layout) for field in fields))

    def outside(self, dims: Mapping[str, Any]) -> list[dict[str, tuple[float, float]]]:
        """For each shape, what lies outside the measurements, with its least and greatest there.

        Those are its dimensions that are out of range. If none is, it is the work or the pair of
        sizes that lies furthest out, named as in `m*n*k` or `m/k`.
        """
        columns, calls, _ = self._columns(dims)
        shapes = dict(zip(self.entry.dims, columns, strict=True))
        beyond = excesses(self._limits, shapes)
        ranges = [self.entry.range[dim] for dim in self.entry.dims]
        found = []
        for shape, count, excess in zip(
            rows_of(columns), np.broadcast_to(calls, len(beyond)), beyond, strict=True
        ):
            causes: dict[str, tuple[float, float]] = {}
            if shape not in self._exact:
                sizes = zip(self.dims, shape, ranges, strict=True)
                causes = {dim: ends for dim, x, ends in sizes if not ends[0] <= x <= ends[1]}
                if not causes and excess.max(initial=1) > 1:
                    span = self._limits[excess.argmax()].span
                    causes = {self._name(span.factors): (span.low, span.high)}
            found.append(causes | ({BATCH: (1, 1)} if count > 1 else {}))
        return found

    def _name(self, factors: Sequence[Factor]) -> str:
        """A product of the entry's sizes, in the dimensions of the call."""
        of_call = dict(zip(self.entry.dims, self.dims, strict=True))
        return describe_monomial(
            tuple(Factor(dims=tuple(of_call[d] for d in f.dims), power=f.power) for f in factors)
        )

    def _intervals(self, seconds: Floats) -> tuple[Floats, Floats]:
        """The low and the high factor on each of these predictions."""
        bands = self.entry.bands
        factors = np.array([band.interval for band in bands] or [self.entry.interval], dtype=float)
        chosen = np.searchsorted([band.start for band in bands[1:]], seconds, side="right")
        return factors[chosen, 0], factors[chosen, 1]

    def _missing(self, dims: Mapping[str, Any]) -> InputError:
        absent = ", ".join(dim for dim in self.entry.dims if dim not in self._filled(dims))
        example = " ".join(f"{dim}={self.entry.range[dim][1]}" for dim in self.entry.dims)
        return InputError(f"{self.entry.kernel} needs a size for {absent}, as in {example}")

    def _filled(self, dims: Mapping[str, Any]) -> Mapping[str, Any]:
        return {BATCH: 1, **dims} if self._batched else dims

    def _columns(self, dims: Mapping[str, Any]) -> tuple[list[Floats], Any, tuple[int, ...]]:
        """Checked sizes as a flat array for each dimension, the calls, and the result's layout."""
        names = [*self.dims, BATCH] if self._repeats and BATCH in dims else self.dims
        dims = self._filled(dims)
        if not all(dim in dims for dim in names):
            raise self._missing(dims)
        arrays = [self._sizes(dim, dims[dim]) for dim in names]
        try:
            layout = np.broadcast_shapes(*(array.shape for array in arrays))
        except ValueError:
            found = ", ".join(f"{d} {a.shape}" for d, a in zip(names, arrays, strict=True))
            raise InputError(f"{self.entry.kernel}: sizes do not broadcast: {found}") from None
        columns = [np.broadcast_to(array, layout).ravel() for array in arrays]
        calls = np.maximum(columns.pop(), 1) if len(names) > len(self.dims) else 1
        return columns, calls, layout

    def _sizes(self, dim: str, value: Any) -> Floats:
        expected = f"{self.entry.kernel}: {dim} must be a size from 0 to 2^53"
        try:
            sizes = np.asarray(value, dtype=float)
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{expected}, not {value!r:.60}") from None
        wrong = sizes[~((sizes >= 0) & (sizes <= MAX_SIZE))]
        if wrong.size:
            raise InputError(f"{expected}, not {wrong[0]:g}")
        return sizes


def _arranged(values: np.ndarray[Any, Any], layout: tuple[int, ...]) -> Any:
    return values.reshape(layout) if layout else values.item()


# How much a difference in each flag tends to change the time. Any other flag counts 1.
_WEIGHTS = {
    TYPE_FLAG: 32.0,
    IMPLEMENTATION_FLAG: 16.0,
    "side": 4.0,
    "trans": 2.0,
    "transa": 2.0,
    "transb": 2.0,
}


def builtin_flags(kernel: str) -> Mapping[str, Sequence[str]]:
    """The flags of a built-in kernel with their values, the main one first."""

    found = kernels.find(kernel)
    return found.flags if found else {}


def default_flags(kernel: str) -> dict[str, str]:
    """What each flag is taken to be in an entry that does not state it."""
    return {flag: values[0] for flag, values in builtin_flags(kernel).items()}


def builtin_value(kernel: str, flag: str, value: Any, allowed: Sequence[str]) -> str:
    """The one of `allowed` that a user's spelling of a built-in kernel's flag stands for."""
    text = str(value).strip().upper()
    if set(allowed) == {"0", "1"}:
        try:
            return "1" if complex(value) else "0"
        except (TypeError, ValueError):
            raise InputError(f"{kernel}: {flag} must be a number, not {value!r:.60}") from None
    if (
        text == "C" and kernels.get(kernel).precision in "sd"
    ):  # real types have nothing to conjugate
        text = "T"
    if text not in allowed:
        raise InputError(f"{kernel}: {flag} must be {' or '.join(allowed)}, not {value!r:.60}")
    return text


def number_type(kernel: str, value: Any) -> str:
    """A gemm's `dtype` as a variant spells it. It is empty for the kernel's own precision."""
    text = str(value).strip().lower()
    own = {"s": "fp32", "d": "fp64"}.get(kernels.get(kernel).precision, "")
    if text not in (*NUMBER_TYPES, own, ""):
        choices = ", ".join(filter(None, [own, *NUMBER_TYPES]))
        raise InputError(f"{kernel}: {TYPE_FLAG} must be one of {choices}, not {value!r:.60}")
    return "" if text == own else text


class Variants:
    """The entries of one kernel on one device."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._kernel = entries[0].kernel
        self.dims = frozenset(dim for entry in entries for dim in entry.dims)
        if takes_batch(self._kernel):
            self.dims |= {BATCH}
        self._costs: dict[frozenset[tuple[str, str]], Cost] = {}

    @cached_property
    def _builtin(self) -> Mapping[str, Sequence[str]]:
        return builtin_flags(self._kernel)

    @cached_property
    def _defaults(self) -> dict[str, str]:
        return {IMPLEMENTATION_FLAG: "", TYPE_FLAG: ""} | default_flags(self._kernel)

    @cached_property
    def main(self) -> Entry:
        """The kernel's first flag values where measured here, or else the most sampled."""
        if len(self._entries) == 1:
            return self._entries[0]

        def rank(entry: Entry) -> tuple[bool, bool, bool, int, float]:
            distance = self._distance(entry, self._defaults)
            first = bool(self._builtin) and distance == 0 and entry.source == "measured"
            own_type = not entry.variant.get(TYPE_FLAG)
            return (
                own_type,
                not entry.variant.get(IMPLEMENTATION_FLAG),
                first,
                entry.samples,
                -distance,
            )

        return max(self._entries, key=rank)

    def checked(self, flags: Mapping[str, Any]) -> dict[str, str]:
        """Flags as a user gave them, in the spelling of the entries."""
        return {flag: self._checked_value(flag, value) for flag, value in flags.items()}

    def cost(self, flags: Mapping[str, str]) -> Cost:
        """The nearest entry. Flags left out are those of the main variant."""
        key = frozenset(flags.items())
        if key not in self._costs:
            self._costs[key] = self._nearest(flags) if flags else Cost(self.main)
        return self._costs[key]

    def _checked_value(self, flag: str, value: Any) -> str:
        measured = [entry.variant[flag] for entry in self._entries if flag in entry.variant]
        text = flag_text(value)
        if text in measured:
            return text
        if flag == TYPE_FLAG and takes_batch(self._kernel):
            return number_type(self._kernel, value)
        if flag in self._builtin:
            return builtin_value(self._kernel, flag, value, self._builtin[flag])
        if not measured and flag != IMPLEMENTATION_FLAG:
            flags = dict.fromkeys([*self.main.variant, *self._builtin])
            raise InputError(
                f"{self._kernel} has no dimension or flag {flag!r}; its dimensions are "
                f"{', '.join(self.main.dims) or 'none'} and its flags {', '.join(flags) or 'none'}"
            )
        if isinstance(value, (int, float, complex)) and is_switch(measured):
            return "1" if value else "0"
        return next((each for each in measured if each.casefold() == text.casefold()), text)

    def _distance(self, entry: Entry, wanted: Mapping[str, str]) -> float:
        total = 0.0
        for flag, value in wanted.items():
            own = entry.variant.get(flag)
            if own is None:
                own = self._defaults.get(flag, value)
            if own != value:
                total += 0.5 if {own, value} == {"T", "C"} else _WEIGHTS.get(flag, 1.0)
        return total

    def _nearest(self, flags: Mapping[str, str]) -> Cost:
        wanted = {IMPLEMENTATION_FLAG: "", TYPE_FLAG: "", **self.main.variant, **flags}
        entry = min(self._entries, key=lambda e: (self._distance(e, wanted), -e.samples))
        sides = {each.get("side", self._defaults.get("side")) for each in (entry.variant, wanted)}
        swapped = sides == {"L", "R"} and {"m", "n"} <= set(entry.dims) and bool(self._builtin)
        return Cost(entry, stands_in=self._distance(entry, wanted) > 0, swapped=swapped)


class Model:
    """The cost models of one machine. `load_model` makes one. Threads may share it."""

    def __init__(self, file: ModelFile, folder: Path | None = None) -> None:
        self.file = file = shareable_file(file)  # every export and report is made from this
        self.folder = folder
        grouped: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in file.entries:
            grouped[entry.kernel, entry.device].append(entry)
        self._variants = {key: Variants(entries) for key, entries in grouped.items()}
        self._links = {(link.source, link.target, link.pinned): link for link in file.links}
        self._remembered: dict[tuple[Any, ...], float] = {}

    def __repr__(self) -> str:
        place = f" from {self.folder}" if self.folder else ""
        return f"<Model of {len(self.file.entries)} entries{place}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.file, self.folder)

    def predict(self, kernel: str, *, device: str = "cpu", **call: Any) -> Any:
        """The kernel's time in seconds, without Python's cost of calling it. Always positive.

        `call` holds every dimension, and any flags. Sizes that are arrays broadcast, and give an
        array. Flags left out are those of the main variant.
        """
        key = (kernel, device, *call, *call.values())
        try:
            return self._remembered[key]
        except KeyError:
            hashable = True
        except TypeError:
            hashable = False
        seconds = self._cost(kernel, device, call).predict(call)
        if hashable and isinstance(seconds, float):
            if len(self._remembered) >= _REMEMBERED_CALLS:
                self._remembered.clear()
            self._remembered[key] = seconds
        return seconds

    def estimate(self, kernel: str, *, device: str = "cpu", **call: Any) -> Prediction:
        """As `predict`, with a 90% interval and a mark on what lies outside the measurements."""
        return self._cost(kernel, device, call).estimate(call)

    def find(self, kernel: str, device: str, variant: Mapping[str, str]) -> Cost | None:
        """The cost of the nearest variant, or None if the device has no model of the kernel."""
        variants = self._variants.get((kernel, device))
        return variants.cost(variant) if variants else None

    def device_class(self, name: str) -> str:
        """The name itself, or for `cpu` the only CPU class, such as an application's library."""
        cpus = [each.name for each in self.file.devices if not each.is_accelerator]
        return cpus[0] if name.casefold() == "cpu" and len(cpus) == 1 else name

    def link(self, source: str, target: str, pinned: bool = True) -> Link | None:
        """The link between two memories. If only one kind of host memory was measured, that."""
        links = self._links
        return links.get((source, target, pinned)) or links.get((source, target, not pinned))

    def _cost(self, kernel: str, device: str, call: Mapping[str, Any]) -> Cost:
        variants = self._variants.get((kernel, device)) or self._respelled(kernel, device)
        flags = {name: value for name, value in call.items() if name not in variants.dims}
        return variants.cost(variants.checked(flags) if flags else flags)

    def _respelled(self, kernel: str, device: str) -> Variants:
        """The entries whose names differ only in letter case, or an error that lists them all."""
        on_devices = {
            known_device: variants
            for (known, known_device), variants in self._variants.items()
            if known.casefold() == str(kernel).casefold()
        }
        for known_device, variants in on_devices.items():
            if known_device.casefold() == self.device_class(str(device)).casefold():
                return variants
        place = self.folder or "the model"
        if on_devices:
            raise InputError(
                f"{place} has no {kernel} on device {device!r}; "
                f"choose one of the devices that have it: {', '.join(sorted(on_devices))}"
            )
        kernels = ", ".join(sorted({known for known, _ in self._variants})) or "none"
        raise InputError(
            f"{place} has no kernel {kernel!r}; it has {kernels}. "
            "Choose one of those, or add it with `perfcal calibrate`"
        )
