"""The total time of a table of calls on each device class, and on the best class for each call.

A model that is too high at one shape is too high at its neighbours, and a machine that is slow is
slow in every kernel. So a total's bounds are the sums of its calls' bounds, as if all erred
together: they do not shrink with the number of calls.

A model gives the median call, and a program pays the mean, so totals include each entry's
`mean_over_median`. Where the model has the class that the calls were recorded on, that is the
reference class: each variant's recorded time is scaled by its prediction on a class over that on
the reference. What the models of two classes miss alike then cancels. Where a class's calls would
then outlast its whole run, the models contradict the recording, and the run is unknown.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
import numpy as np
import pandas as pd

from perfcal.borrowing import note_on
from perfcal.prediction.advice import MUCH, advise
from perfcal.prediction.crossover import DeviceTimes
from perfcal.prediction.mix import (
    CallGroup,
    CallMix,
    GroupTimes,
    extrapolated_calls,
    predict_mix,
    recorded_class,
    unmodelled,
)
from perfcal.record.libraries import library_of
from perfcal.samples.series import Floats, Series
from perfcal.significance import DEFAULT_TOLERANCE
from perfcal_runtime.models import Model
from perfcal_runtime.records import Record

BEST = "best"
Times = Mapping[CallGroup, GroupTimes]
Transfers = Literal["counted", "not counted", "unknown"] | None


class KernelTotal(Record, frozen=True, kw_only=True):
    """All the calls of one kernel. Shares are of the whole table."""

    kernel: str
    calls: float
    seconds: float
    low: float
    high: float
    recorded_seconds: float | None
    share: float
    extrapolated: float


class Total(Record, frozen=True, kw_only=True):
    """The calls that a device class has models of.

    Shares are of the recorded time, or of the calls where the table has no times. None stands for
    what is unknown.
    """

    device: str
    seconds: float | None  # the sum of the calls, also of those made side by side
    low: float | None
    high: float | None
    covered: float
    extrapolated: float
    recorded_seconds: float | None  # of the same calls
    common_seconds: float  # of only those calls that every class has a model of
    run_seconds: float | None  # of the whole program, with all else as it was recorded
    speedup: float | None  # the recorded run's time over that
    kernels: tuple[KernelTotal, ...]  # the longest first
    unmodelled: dict[str, float]  # each kernel without a model, and its share
    #: Whether the time includes copies to and from a GPU. None where no GPU is involved.
    transfers: Transfers = None
    placement: dict[str, float] | None = None  # of `best`: the share that each class takes
    anchor: str | None = None  # the reference class, to which the whole run is relative
    callers: float = 1.0  # the calls that were made side by side, on average
    recorded_run_seconds: float | None = None
    startup_seconds: float | None = None  # of the recorded libraries: in the run, and in no call
    advice: tuple[str, ...] = ()  # what to measure, where much is extrapolated
    borrowed: str | msgspec.UnsetType = msgspec.UNSET  # whose GPU it uses, if that is another's


def totals(model: Model, mix: CallMix, devices: Sequence[str]) -> list[Total]:
    """A total for each of these classes and, if there are several, one for `best`."""
    adder = _Adder.of(model, mix, devices)
    found = [adder.of_class(device) for device in devices]
    return [*found, adder.best(devices)] if len(devices) > 1 else found


def with_advice(model: Model, mix: CallMix, found: Sequence[Total], table: object) -> list[Total]:
    """The totals with one advice, which those have that are extrapolated for much of their time."""
    calls = {
        each.device: list(extrapolated_calls(_mean_times(model, mix, each.device)))
        for each in found
    }
    wanting = [name for name, own in calls.items() if sum(each.share for each in own) >= MUCH]
    advice = tuple(advise(model, [call for name in wanting for call in calls[name]], table))
    return [
        msgspec.structs.replace(each, advice=advice) if each.device in wanting else each
        for each in found
    ]


def best_with_one_library(model: Model, mix: CallMix, devices: Sequence[str]) -> Total:
    """`best` as a program can have it: from the GPUs and the classes of one CPU library."""
    adder = _Adder.of(model, mix, devices)
    gpus = [device for device in devices if adder.is_gpu(device)]
    libraries: dict[str, list[str]] = defaultdict(list)
    for device in (each for each in devices if each not in gpus):
        libraries[library_of(model, device) or device].append(device)
    choices = [adder.best([*cpus, *gpus]) for cpus in libraries.values()] or [adder.best(gpus)]
    return min(choices, key=lambda each: (-round(each.covered, 9), each.seconds or 0.0))


def _mean_times(model: Model, mix: CallMix, device: str) -> Times:
    found = predict_mix(mix, [each for each in model.file.entries if each.device == device])
    for group, times in found.items():
        factor = times.cost.entry.mean_over_median or 1.0
        seconds, low, high = (factor * each for each in (times.seconds, times.low, times.high))
        found[group] = replace(times, seconds=seconds, low=low, high=high)
    return found


@dataclass(frozen=True)
class _Adder:
    """Adds up one table of calls on the classes of one model."""

    model: Model
    mix: CallMix
    times: Mapping[str, Times]  # of each class, the reference included
    common: Sequence[CallGroup]
    reference: str | None

    @classmethod
    def of(cls, model: Model, mix: CallMix, devices: Sequence[str]) -> _Adder:
        reference = recorded_class(model, mix) if mix.summed_seconds else None
        times = {each: _mean_times(model, mix, each) for each in {*devices, reference} if each}
        common = [group for group in mix.groups if all(group in times[d] for d in devices)]
        return cls(model, mix, times, common, reference)

    def is_gpu(self, device: str) -> bool:
        return any(each.name == device and each.is_accelerator for each in self.model.file.devices)

    def of_class(self, device: str) -> Total:
        return self._total(
            device, self.times[device], "not counted" if self.is_gpu(device) else None
        )

    def best(self, devices: Sequence[str]) -> Total:
        """Each call on its quickest class. A class on which its kernel failed is not offered."""
        failed = {(each.kernel, each.device) for each in self.model.file.failures}
        chosen, known = {}, []
        placement: dict[str, float] = defaultdict(float)
        for group in self.mix.groups:
            offers = {}
            for device in devices:
                if group in self.times[device] and (group.kernel, device) not in failed:
                    offers[device], copies = _from_host(
                        self.model, group, self.times[device][group]
                    )
                    known += [] if copies is None else [copies]
            if offers:
                winners = np.argmin([each.seconds for each in offers.values()], axis=0)
                chosen[group] = _chosen(list(offers.values()), winners)
                for place, device in enumerate(offers):
                    placement[device] += float(group.shares[winners == place].sum())
        transfers: Transfers = None if not known else "counted" if all(known) else "unknown"
        return self._total(BEST, chosen, transfers, dict(placement))

    def _total(
        self,
        device: str,
        times: Times,
        transfers: Transfers,
        placement: dict[str, float] | None = None,
    ) -> Total:
        mix = self.mix
        names = dict.fromkeys(group.kernel for group in times)
        kernels = [_kernel_total(name, mix, times) for name in names]
        covered, missing = sum(k.share for k in kernels), unmodelled(mix, list(times))
        seconds = sum(each.seconds for each in kernels) if kernels else None
        run, speedup = self._whole_run(times, seconds)
        return Total(
            device=device,
            seconds=seconds,
            low=sum(each.low for each in kernels) if kernels else None,
            high=sum(each.high for each in kernels) if kernels else None,
            covered=float(covered) if missing else 1.0,
            extrapolated=min(1.0, float(sum(each.extrapolated for each in kernels))),
            recorded_seconds=mix.summed_seconds and mix.summed_seconds * covered,
            common_seconds=float(
                sum(g.counts @ times[g].seconds for g in self.common if g in times)
            ),
            run_seconds=run,
            speedup=speedup,
            kernels=tuple(sorted(kernels, key=lambda each: -each.seconds)),
            unmodelled=missing,
            transfers=transfers,
            placement=placement,
            anchor=self.reference,
            callers=mix.callers,
            recorded_run_seconds=mix.wall_seconds if mix.summed_seconds else None,
            startup_seconds=mix.startup_seconds,
            borrowed=note_on(self.model, placement or [device]) or msgspec.UNSET,
        )

    def _whole_run(self, times: Times, seconds: float | None) -> tuple[float | None, float | None]:
        """Its time and its speed-up, if the calls, which take `seconds`, have room in it."""
        run, wall = self._run_seconds(times), self.mix.wall_seconds
        if not (run and wall and seconds):
            return None, None
        calls = seconds / self.mix.callers
        # A run that is nearly all calls would otherwise be unknown for a model's ordinary error.
        if calls > (1 + DEFAULT_TOLERANCE) * run:
            return None, None
        return max(run, calls), wall / run

    def _run_seconds(self, times: Times) -> float | None:
        """Calls that the recorded class has no model of are set against their recorded time."""
        summed = self.mix.summed_seconds or 0.0
        on_reference = self.times[self.reference] if self.reference else {}
        change = 0.0
        for group, each in times.items():
            seconds, recorded = group.counts @ each.seconds, summed * group.shares.sum()
            if group in on_reference:
                change += recorded * (seconds / (group.counts @ on_reference[group].seconds) - 1)
            else:
                change += seconds - recorded
        return self.mix.run_seconds(0.0, float(change))


def _kernel_total(kernel: str, mix: CallMix, times: Times) -> KernelTotal:
    own = [(group, each) for group, each in times.items() if group.kernel == kernel]
    share = float(sum(group.shares.sum() for group, _ in own))
    return KernelTotal(
        kernel=kernel,
        calls=float(sum(group.counts.sum() for group, _ in own)),
        seconds=float(sum(group.counts @ each.seconds for group, each in own)),
        low=float(sum(group.counts @ each.low for group, each in own)),
        high=float(sum(group.counts @ each.high for group, each in own)),
        recorded_seconds=mix.summed_seconds and mix.summed_seconds * share,
        share=share,
        extrapolated=float(sum(group.shares @ each.extrapolated for group, each in own)),
    )


def _from_host(model: Model, group: CallGroup, times: GroupTimes) -> tuple[GroupTimes, bool | None]:
    """The times with a GPU's launch and copies, and whether those are known. None for a CPU."""
    on_device = DeviceTimes(Series(model, times.cost.entry, pd.DataFrame()))
    if not on_device.is_gpu:
        return times, None
    copies = on_device.transfer_seconds(group.sizes, group.flags)
    extra: Floats | float = on_device.launch_seconds + (0.0 if copies is None else copies)
    seconds, low, high = (each + extra for each in (times.seconds, times.low, times.high))
    return replace(times, seconds=seconds, low=low, high=high), copies is not None


def _chosen(offers: Sequence[GroupTimes], winners: np.ndarray) -> GroupTimes:
    rows = np.arange(len(winners))
    fields = zip(*((o.seconds, o.low, o.high, o.extrapolated) for o in offers), strict=True)
    return GroupTimes(offers[0].cost, *(np.array(field)[winners, rows] for field in fields))
