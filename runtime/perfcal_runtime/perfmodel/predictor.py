"""Builds the profiles and estimates of one runtime from its model, its codelets and its history."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from perfcal_runtime import kernels
from perfcal_runtime.codelets import (
    IMPLEMENTATION_FLAG,
    SCRATCH,
    Codelet,
    Implementation,
    Shape,
    dimensions,
    variant,
)
from perfcal_runtime.core.estimates import MAX_SHAPES, Call, Estimate, Profile, TaskCount
from perfcal_runtime.core.handles import Handle, Layout
from perfcal_runtime.core.platform import Platform, Worker
from perfcal_runtime.devices import KINDS
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.schema import Device
from perfcal_runtime.perfmodel.history import MAX_SIZE, History

#: The one dimension of a codelet that names none: the size of what it writes, or else reads.
BYTES = ("bytes",)
_NORMAL_90 = 2 * 1.645  # the width of a 90% interval, in deviations
_NORMAL_MEDIAN = 0.6745  # the median distance from the centre, likewise
_shape = attrgetter("shape")


class Predictor:
    """Predicts each task's duration from the calibration, the codelet or the history."""

    def __init__(self, platform: Platform, history: History) -> None:
        self.history = history
        self.profiles: dict[tuple[object, ...], Profile] = {}
        self.task_counts: dict[tuple[str, str], TaskCount] = {}  # by kernel and device
        self.gaps: set[tuple[str, str]] = set()  # built-in kernels and devices with no model
        self._platform = platform
        self._calls: dict[tuple[object, ...], Call] = {}
        self._checked: dict[tuple[object, ...], Call] = {}  # the same, by shapes and arguments
        self._classes: dict[str, list[Worker]] = {}
        for worker in platform.workers:
            self._classes.setdefault(worker.device, []).append(worker)
        self._devices = {name: platform.overheads(of[0].spec) for name, of in self._classes.items()}
        self._able: dict[tuple[str, ...], frozenset[Worker]] = {}

    def call(
        self, kernel: Codelet, handles: Sequence[Handle | Layout], args: Mapping[str, Any]
    ) -> Call:
        """The `Call` for these operands and arguments. BLAS calls are checked once and cached."""
        if kernel.routine is None:
            return self._by_dimensions(kernel, handles, args)
        key = (kernel, *map(_shape, handles), *args, *args.values())
        try:
            found = self._checked.get(key)
        except TypeError:  # an argument that cannot be hashed, such as a 0-d array
            return self._by_dimensions(kernel, handles, args)
        if found is None:
            if len(self._checked) >= MAX_SHAPES:
                self._checked.clear()
            self._checked[key] = found = self._by_dimensions(kernel, handles, args)
        return found

    def _by_dimensions(
        self, kernel: Codelet, handles: Sequence[Handle | Layout], args: Mapping[str, Any]
    ) -> Call:
        if kernel.dims:
            try:
                shape = dimensions(kernel, [handle.shape for handle in handles], args)
            except InputError:
                raise
            except Exception as error:
                what = f"cannot take {', '.join(map(str, handles)) or 'these arguments'}"
                raise _refusal(kernel, what, error) from error
        else:
            shape = (handles[0].nbytes if len(handles) == 1 else _size(kernel, handles),)
        key = (kernel, shape, *map(args.get, kernel.flags)) if kernel.flags else (kernel, shape)
        try:
            return self._calls[key]
        except KeyError:
            pass
        except TypeError:  # a flag or a size that cannot be hashed, such as a 0-d array
            return self._new_call(kernel, shape, args)
        if len(self._calls) >= MAX_SHAPES:
            self._calls.clear()
        self._calls[key] = found = self._new_call(kernel, shape, args)
        return found

    def priced_call(self, kernel: Codelet, seconds: Mapping[str, float]) -> Call:
        """A call whose duration on each device class the program has worked out itself."""

        def estimate(profile: Profile) -> Estimate:
            given = seconds.get(profile.device) if isinstance(seconds, Mapping) else None
            if given is None or not _is_amount(given):
                raise InputError(f"`seconds` needs a time for {profile.device}, got {seconds!r}")
            return Estimate(profile, given)

        return self._build(kernel, {}, (), True, estimate)

    def _new_call(self, kernel: Codelet, sizes: Shape, args: Mapping[str, Any]) -> Call:
        try:
            shape, flags = tuple(map(int, sizes)), variant(kernel, args)
        except (TypeError, ValueError, OverflowError) as error:
            raise _refusal(kernel, "has a dimension or flag that is no number", error) from error
        names = kernel.dims or BYTES
        if len(shape) != len(names) or not all(0 <= size < MAX_SIZE for size in shape):
            raise InputError(
                f"{kernel.name} needs a size from 0 up for each of {', '.join(names)}, not {shape}"
            )
        return self._build(kernel, flags, shape, False, lambda each: each.estimate(shape))

    def _build(
        self,
        kernel: Codelet,
        flags: Mapping[str, str],
        shape: Shape,
        priced: bool,
        estimate: Callable[[Profile], Estimate],
    ) -> Call:
        options = {}
        for device, (worker, *_) in self._classes.items():
            if self._platform.can_run(worker.spec, kernel):
                options[device] = [
                    estimate(self._profile(kernel, flags, device, each, priced))
                    for each in kernel.implementations
                    if each.kind == worker.spec.kind
                ]
        able = tuple(device for device in options if options[device])
        if not able:
            raise InputError(
                f"none of these workers can run {kernel.name}: {', '.join(self._classes)}"
            )
        if able not in self._able:
            self._able[able] = frozenset(each for name in able for each in self._classes[name])
        dims = dict(zip(kernel.dims or BYTES, shape, strict=False))
        return Call(kernel, dims, {name: options[name] for name in able}, self._able[able])

    def _profile(
        self,
        kernel: Codelet,
        flags: Mapping[str, str],
        device: str,
        implementation: Implementation,
        priced: bool,
    ) -> Profile:
        key = (kernel.name, kernel.dims, implementation, device, priced, *flags.values())
        if key not in self.profiles:
            record = self._devices[device]
            full = {**flags, IMPLEMENTATION_FLAG: implementation.name}
            profile = Profile(
                kernel=kernel.name,
                variant=full if implementation.name else flags,
                device=device,
                dims=kernel.dims or BYTES,
                function=implementation.function,
                modelled=True,
                work=math.prod,
                first_rate=1.0,
                task_count=self.task_counts.setdefault((kernel.name, device), TaskCount()),
                dispatch=record.dispatch_seconds,
            )
            if not priced and not self._use_model(profile, kernel):
                _guess(profile, kernel, flags, implementation.kind, record)
                self.history.recall(profile)
                if kernel.routine is not None and kernels.find(kernel.name):
                    self.gaps.add((kernel.name, device))
            if len(self.profiles) >= MAX_SHAPES:  # the program makes a codelet for each task
                del self.profiles[next(iter(self.profiles))]
            self.profiles[key] = profile
        return self.profiles[key]

    def _use_model(self, profile: Profile, kernel: Codelet) -> bool:
        model, names = self._platform.model, profile.dims
        cost = model.find(kernel.name, profile.device, profile.variant) if model else None
        if (
            cost is not None
            and set(cost.needed) <= set(names)
            and cost.entry.variant.get(IMPLEMENTATION_FLAG)
            == profile.variant.get(IMPLEMENTATION_FLAG)
        ):
            used = [(name, names.index(name)) for name in cost.needed]
            profile.work = lambda shape: cost.seconds(**{name: shape[at] for name, at in used})
            profile.cost, profile.mean_over_median = cost, cost.entry.mean_over_median
            low, high = cost.entry.interval
            profile.spread = math.log(high / low) / _NORMAL_90
            if cost.entry.dims == names:
                exact = cost.entry.exact
                profile.spreads = {each.shape: each.deviation / each.seconds for each in exact}
            if floor := cost.entry.noise_floor:  # half-runs differ by twice the floor
                profile.shift = 2 * floor.median / _NORMAL_MEDIAN
            return True
        if (own := kernel.cost) is not None:
            profile.work = lambda shape: _ask(kernel, "cost", partial(own, profile.device), shape)
        return own is not None


def _guess(
    profile: Profile, kernel: Codelet, flags: Mapping[str, str], kind: str, record: Device
) -> None:
    """Without a model, take time to grow with the flops, or else with the size."""
    if (flops := kernel.flops) is not None:
        profile.work = lambda shape: 1 + _ask(kernel, "flops", partial(flops, **flags), shape)
        rate = KINDS[kind].seconds_per_flop
    else:
        profile.work = lambda shape: 1 + math.prod(shape)
        bandwidth = record.copy_bandwidth
        rate = 1 / bandwidth if bandwidth else KINDS[kind].seconds_per_byte
    profile.rate = profile.first_rate = rate
    profile.modelled = profile.trusted = False


def _ask(kernel: Codelet, name: str, hook: Callable[..., float], shape: Shape) -> float:
    """Call the codelet's `cost` or `flops` function, and refuse a result that is no amount."""
    dims = dict(zip(kernel.dims, shape, strict=False))
    try:
        amount = hook(**dims)
    except Exception as error:
        raise _refusal(kernel, f"has a {name} function that fails at {dims}", error) from error
    if not _is_amount(amount):
        raise InputError(
            f"{kernel.name} has a {name} function that gives {amount!r} at {dims}: "
            "it must give a finite number from 0 up"
        )
    return float(amount)


def _is_amount(value: float) -> bool:
    return isinstance(value, float | int | numbers.Real) and 0 <= value < math.inf


def _refusal(kernel: Codelet, what: str, error: Exception) -> InputError:
    return InputError(f"{kernel.name} {what}: {type(error).__name__}: {error}")


def _size(kernel: Codelet, handles: Sequence[Handle | Layout]) -> int:
    written = read = 0
    for handle, mode in zip(handles, kernel.modes, strict=True):
        if mode.writes:
            written += handle.nbytes
        elif mode is not SCRATCH:
            read += handle.nbytes
    return written or read
