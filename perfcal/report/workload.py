"""What a calibration predicts for the table of calls that its folder holds."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perfcal.formats.folder import CALLS
from perfcal.prediction.mix import CallGroup, CallMix, GroupTimes, predict_mix, read_mix
from perfcal.prediction.totals import BEST, Total, best_with_one_library, totals
from perfcal.record.libraries import library_of
from perfcal.report.totals import share_text
from perfcal.samples.series import kernel_title
from perfcal.units import format_seconds
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model

#: A smaller extrapolated share hardly moves a total, and is left to the table.
_MOST_EXTRAPOLATED = 0.05
#: Above this share of a run, the rest is too short for its ratio to mean much.
_NEARLY_ALL = 0.98


@dataclass(frozen=True)
class PredictedWorkload:
    """The calls of a program on each device class that has a model of any of them."""

    totals: Sequence[Total]
    #: Each kernel's part of the recorded time, or else of the predicted time, by its title.
    shares: Mapping[str, float]
    is_timed: bool
    best: Total  # with one CPU library, since a program cannot call several
    blas_share: float | None  # of the recorded run, if the table tells how long that took
    libraries: Mapping[str, str | None]  # of each class

    @property
    def headline(self) -> str:
        """What can be gained, which class wins, and what to know before acting on that."""
        sentences = [*filter(None, [self._bound()]), self._ranking()]
        if self.best.transfers == "counted" and len(self.totals) > 1:
            seconds = format_seconds(self.best.seconds)
            sentences.append(f"With transfers, the best class for each call gives {seconds}.")
        extrapolated = max(each.extrapolated for each in self.totals)
        if extrapolated > _MOST_EXTRAPOLATED:
            sentences.append(f"{extrapolated:.0%} of the workload is outside the measured range.")
        return " ".join(sentences)

    def _bound(self) -> str | None:
        """Amdahl's law."""
        if (share := self.blas_share) is None:
            return None
        takes = f"BLAS and LAPACK take {share_text(share)} of the run"
        if share > _NEARLY_ALL:
            return f"{takes}, so it gains nearly as much as they do."
        return f"{takes}, so faster ones can make it at most {1 / (1 - share):.3g} times as fast."

    def _name(self, total: Total) -> str:
        transfers = "without transfers" if total.transfers == "not counted" else None
        remarks = ", ".join(filter(None, [self.libraries.get(total.device), transfers]))
        return f"{total.device} ({remarks})" if remarks else total.device

    def _ranking(self) -> str:
        """By the calls that all the classes have a model of."""
        classes = [each for each in self.totals if each.device != BEST]
        first, *others = sorted(classes, key=lambda each: each.common_seconds)
        if not others:
            calls = _calls(first.covered)
            return f"On {self._name(first)}, {calls} take {format_seconds(first.seconds)}."
        if not first.common_seconds:
            return "The classes have models of different calls, so none can be called the fastest."
        second = others[0]
        whole = not any(each.unmodelled for each in classes)
        calls = "these calls" if whole else "the calls that every class has a model of"
        times = (
            f"{format_seconds(first.common_seconds)}, against "
            f"{format_seconds(second.common_seconds)} on {self._name(second)}"
        )
        assert first.high and first.seconds and second.low and second.seconds  # both have calls
        high, low = first.high / first.seconds, second.low / second.seconds
        if high * first.common_seconds >= low * second.common_seconds:
            return f"{self._name(first)} leads for {calls}, but within the models' error: {times}."
        return f"{self._name(first)} is the fastest for {calls}: {times}."


def _calls(covered: float) -> str:
    return "these calls" if covered == 1 else f"the calls with a model ({share_text(covered)})"


def read_workload(model: Model) -> PredictedWorkload | None:
    """None unless the model's folder holds a table of calls, some of which it has a model of."""
    entries = model.file.entries
    if model.folder is None or not entries or not (model.folder / CALLS).is_file():
        return None
    try:
        mix = read_mix(model.folder / CALLS, entries)
    except InputError as error:
        warnings.warn(f"the report leaves out {CALLS}: {error}", ModelWarning, stacklevel=2)
        return None
    called = {group.kernel for group in mix.groups}
    devices = list(dict.fromkeys(entry.device for entry in entries if entry.kernel in called))
    if not devices:
        return None
    return PredictedWorkload(
        totals(model, mix, devices),
        _shares(model, mix, devices),
        is_timed=mix.summed_seconds is not None,
        best=best_with_one_library(model, mix, devices),
        blas_share=min(mix.blas_seconds / mix.wall_seconds, 1)
        if mix.blas_seconds and mix.wall_seconds
        else None,
        libraries={device: library_of(model, device) for device in devices},
    )


def _shares(model: Model, mix: CallMix, devices: Sequence[str]) -> dict[str, float]:
    """Calls count for the variant that predicts them, on the first class that has their kernel."""
    times: dict[CallGroup, GroupTimes] = {}
    for device in reversed(devices):
        times |= predict_mix(mix, [each for each in model.file.entries if each.device == device])
    predicted = sum(group.counts @ each.seconds for group, each in times.items())
    shares: dict[str, float] = defaultdict(float)
    for group, each in times.items():
        title = kernel_title(each.cost.entry.kernel, each.cost.entry.variant)
        share = (
            group.shares.sum() if mix.summed_seconds else group.counts @ each.seconds / predicted
        )
        shares[title] += float(share)
    return dict(shares)
