"""What a comparison finds. A ratio is the new time over the old, so above 1 is slower."""

from __future__ import annotations

from perfcal_runtime.records import Record


class Region(Record, frozen=True, kw_only=True):
    """A box of shapes that changed otherwise than the rest of its kernel."""

    range: dict[str, tuple[int, int]]  # the dimensions that set it apart; none for all other shapes
    shapes: int
    ratio: float
    low: float
    high: float
    significant: bool


class Change(Record, frozen=True, kw_only=True):
    """One kernel and variant on one device, in two calibrations."""

    kernel: str
    device: str
    ratio: float  # the geometric mean over `range`
    significant: bool  # whether 1 lies outside `low`..`high`
    low: float
    high: float
    variant: dict[str, str]
    old: str
    new: str
    old_device: str
    range: dict[str, tuple[int, int]]  # what both measured
    shapes: int  # how many measured shapes the ratio rests on; 0 if on two models alone
    drift_known: bool  # if not, a change under 10% is never significant
    regions: tuple[Region, ...]  # the greatest change first


class Difference(Record, frozen=True, kw_only=True):
    """A fact of hardware, libraries or conditions that is not the same everywhere."""

    topic: str
    name: str
    values: tuple[str | None, ...]  # one for each side; None where it is not stated


class Comparison(Record, frozen=True, kw_only=True):
    """Each further side against the first."""

    sides: tuple[str, ...]
    changes: tuple[Change, ...]
    differences: tuple[Difference, ...]
    left_out: tuple[str, ...]  # what could not be compared, and why
    warnings: tuple[str, ...]  # what the compared models say against themselves

    def regressions(self, above: float = 0.0) -> list[Change]:
        """The changes that a gate at this fraction stops.

        Those are significantly slower, by more than `above`, or have a region whose whole
        interval lies past it.
        """
        return [
            change
            for change in self.changes
            if (change.significant and change.ratio > 1 + above)
            or any(region.low > 1 + above for region in change.regions)
        ]
