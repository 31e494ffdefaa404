"""What a comparison finds. A ratio is the new time over the old, so above 1 is slower."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from perfcal.messages import Message
from perfcal.samples.series import kernel_title
from perfcal.significance import DEFAULT_TOLERANCE, Limit, Verdict
from perfcal_runtime.records import Record

#: Stands in place of a kernel's name for all the calls of a workload.
TOTAL = "total"
#: The machine counts as slower or faster past this ratio. Clock steps stay below it.
OTHER_SPEED = 1.04


class Ratio(Record, frozen=True, kw_only=True):
    """A geometric mean of new time over old, with its interval."""

    ratio: float
    low: float
    high: float
    significant: bool  # whether 1 lies outside `low`..`high`
    verdict: Verdict


class Region(Ratio, frozen=True, kw_only=True):
    """A band of sizes, of a kernel that did not change alike in all of them."""

    range: dict[str, tuple[int, int]]  # of one dimension, or of `size`, their geometric mean
    shapes: int


class Change(Ratio, frozen=True, kw_only=True):
    """One kernel and variant on one device, on two sides."""

    kernel: str
    device: str
    variant: dict[str, str]
    old: str
    new: str
    old_device: str
    drift_known: bool  # if not, a change under 10% is never significant
    range: dict[str, tuple[int, int]] = {}  # what both measured  # noqa: RUF012
    shapes: int = 0  # how many measured shapes the ratio rests on; 0 if on two models alone
    pairs: int = 0  # how many pairs of samples it rests on, if the sides were timed in turns
    regions: tuple[Region, ...] = ()  # the greatest change first
    machine_slowdown: float | None = None  # the ratio that the machine's speed alone would give
    # With a workload, which `ratio` is then weighed by:
    share: float | None = None  # of its recorded time, or of its calls
    extrapolated: float | None = None  # the share that lies outside either side's measurements
    run_ratio: float | None = None  # of the whole program, if the table says how long that ran

    @property
    def subject(self) -> str:
        """The kernel, and its device unless that is what the sides are named after."""
        title = kernel_title(self.kernel, self.variant)
        return f"{title} on {self.device}" if self.device == self.old_device else title


class Difference(Record, frozen=True, kw_only=True):
    """A fact of hardware, libraries or conditions that is not the same everywhere."""

    topic: str
    name: str
    values: tuple[str | None, ...]  # one for each side; None where it is not stated

    @property
    def text(self) -> str:
        return " -> ".join(value or "not stated" for value in self.values)


class Step(Change, frozen=True, kw_only=True):
    """A lasting change in a series, between the calibrations `old` and `new`.

    The ratio is of the level after it over the level before.
    """

    label: str  # of `new`
    differences: tuple[Difference, ...]  # between `old` and `new`
    gradual: bool = False  # whether it builds up over the calibrations between the two


class Timeline(Record, frozen=True, kw_only=True):
    """One kernel and variant on one device, along a series."""

    kernel: str
    variant: dict[str, str]
    device: str
    ratios: tuple[float | None, ...]  # to the first level, for each side; None without a model
    spikes: tuple[str, ...]  # the sides that stand out alone
    machine_slowdowns: tuple[float | None, ...] = ()  # for each side, to the first that has one
    #: The first side and the ratio of the likeliest further change, which noise could explain.
    unconfirmed: tuple[str, float] | None = None

    @property
    def subject(self) -> str:
        return f"{kernel_title(self.kernel, self.variant)} on {self.device}"


class Comparison(Record, frozen=True, kw_only=True):
    """Each further side against the first or, in a trend, the steps along all sides."""

    changes: tuple[Change, ...]
    sides: tuple[str, ...] = ()
    differences: tuple[Difference, ...] = ()
    omissions: tuple[Message, ...] = ()
    caveats: tuple[Message, ...] = ()
    failed: tuple[Message, ...] = ()
    labels: tuple[str, ...] = ()  # each side's own, such as a commit, or ""
    timelines: tuple[Timeline, ...] | None = None  # of a trend
    weighed: bool = False  # by a workload
    strict: bool = False
    tolerance: float = DEFAULT_TOLERANCE
    same_speed: bool = False  # whether the ratios have the machine's change of speed taken out
    of_classes: bool = False  # whether the sides are parts of one calibration

    @property
    def left_out(self) -> tuple[str, ...]:
        """What could not be compared, and why."""
        return tuple(map(str, self.omissions))

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the compared models say against themselves."""
        return tuple(map(str, self.caveats))

    @property
    def failures(self) -> tuple[str, ...]:
        """The kernels that a side could not calibrate, and why."""
        return tuple(map(str, self.failed))

    @property
    def limit(self) -> Limit:
        return Limit(f"{100 * self.tolerance}%")

    def steps_of(self, kernel: Timeline | Change) -> list[Step]:
        """The steps of one kernel, variant and device, oldest first."""
        name = kernel.kernel, kernel.variant, kernel.device
        steps = [each for each in self.changes if isinstance(each, Step)]
        return [each for each in steps if (each.kernel, each.variant, each.device) == name]

    def regressions(self, above: float | str = 0.0) -> list[Change]:
        """The changes that a gate at this limit, such as `"10%"` or 0.1, stops.

        Those are significantly slower, by more than `above`, or have a region whose whole
        interval lies past it. With a workload only its total counts, and in a trend only a step
        that later ones have not undone.
        """
        above = Limit(above)
        return [
            change
            for change in self._gated()
            if (change.significant and change.ratio * self._undone(change) > 1 + above)
            or any(region.low > 1 + above for region in change.regions)
        ]

    def gate(self, above: float | str | None = None) -> list[str]:
        """Why a gate at this limit, or else at the tolerance, fails. Empty if it passes."""

        def names(changes: list[Change]) -> str:
            return ", ".join(dict.fromkeys(change.subject for change in changes))

        above = Limit(self.limit if above is None else above)
        causes, limit = list(self.failures), above.text
        if slower := self.regressions(above):
            cause = f"slower by more than {limit}: {names(slower)}"
            causes.append("; ".join([cause, *self._other_causes(slower)]))
        if self.strict:
            doubtful = [c for c in self._gated() if c not in slower and self._worst(c) > 1 + above]
            if doubtful:
                causes.append(f"the interval allows a slowdown past {limit}: {names(doubtful)}")
            unsure = [each.subject for each, *_ in self.unconfirmed_slowdowns(above)]
            if unsure:
                causes.append(f"the series allows a slowdown past {limit}: {', '.join(unsure)}")
            causes += [f"not compared: {line}" for line in self.left_out]
            if len(self.sides) == 1:
                causes.append(f"there is no earlier calibration to compare {self.sides[0]} with")
        return causes

    def unconfirmed_slowdowns(self, above: float) -> list[tuple[Timeline, str, float]]:
        """The slowdowns past this fraction that are too uncertain to be steps, the worst first."""
        found = [
            (each, *each.unconfirmed)
            for each in self.timelines or ()
            if each.unconfirmed and (each.kernel == TOTAL or not self.weighed)
        ]
        return sorted((each for each in found if each[2] > 1 + above), key=lambda each: -each[2])

    def hardware_text(self, differences: Iterable[Difference]) -> str | None:
        """A clause on the hardware among these differences, unless classes are what is compared."""
        facts: dict[str, str] = {}
        for each in differences:
            values = list(dict.fromkeys(filter(None, each.values)))
            if each.topic == "hardware" and len(values) > 1 and not self.of_classes:
                name = "processor" if each.name == "cpu" else each.name
                facts.setdefault(" -> ".join(values), name)
        clauses = [f"the {name} differs ({values})" for values, name in facts.items()]
        return f"the hardware is not the same: {', '.join(clauses)}" if clauses else None

    def _other_causes(self, slower: Sequence[Change]) -> Iterator[str]:
        """What may explain these slowdowns, other than the code under test."""
        steps = [each for each in slower if isinstance(each, Step)]
        facts = [fact for step in steps for fact in step.differences] if steps else self.differences
        if hardware := self.hardware_text(facts):
            yield hardware
        machine = max(each.machine_slowdown or 1 for each in slower)
        if machine > OTHER_SPEED and not self.same_speed:
            yield f"the machine itself was {machine - 1:.0%} slower, which --same-speed takes out"

    def _gated(self) -> list[Change]:
        changes = [each for each in self.changes if each.kernel == TOTAL or not self.weighed]
        return [each for each in changes if self.timelines is None or each.ratio > 1]

    def _undone(self, change: Change) -> float:
        """The ratio of all later steps of the same kernel together."""
        if not isinstance(change, Step):
            return 1.0
        steps = self.steps_of(change)
        return math.prod(each.ratio for each in steps[steps.index(change) + 1 :])

    def _worst(self, change: Change) -> float:
        slower = [region.high for region in change.regions if region.low > 1]
        return max([change.high * self._undone(change), *slower])
