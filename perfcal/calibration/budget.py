"""The budget of a calibration or a validation, and how it is divided.

    starting ─> measuring ─> fitting ─> publishing ─> the report

Measuring gets what the later steps are expected to leave, and at least a quarter of the whole.
Fitting gets at most a fixed part, and makes quick fits where full ones would not fit in that.
"""

from __future__ import annotations

import time
from collections.abc import Collection

from perfcal.measure.measurement import Deadline
from perfcal.measure.records import Target
from perfcal.report.page import estimated_seconds
from perfcal_runtime.devices.cpu.topology import read_topology
from perfcal_runtime.models.schema import Key

#: The part that is measured even where all else would take the whole.
MEASURING_PART = 0.25
_FITTING_PART = 0.15
#: Overtime that is better than a poorer model, and overtime that goes without saying.
_GRACE, _TOLERANCE = 0.05, 0.15
#: Rough seconds of one fit: at least, and for each shape.
_FULL_FIT, _QUICK_FIT = (0.1, 1e-4), (0.02, 5e-6)
#: Rough seconds of the Gaussian process of a kernel with choices, with importing scikit-learn.
_CHOICES_FIT = 1.3
#: Rough seconds of tabling and writing: at least, for each entry, and for each sample.
_PUBLISHING, _PER_ENTRY, _PER_SAMPLE = 0.1, 0.01, 1.2e-5


def fit_seconds(entries: int, shapes: int, *, quick: bool) -> float:
    """The expected time of fitting on one core."""
    least, per_shape = _QUICK_FIT if quick else _FULL_FIT
    return least * entries + per_shape * shapes


class Budget:
    """`seconds` from the clock reading `started`, less what an interrupted attempt has `spent`."""

    def __init__(self, seconds: float, started: float, spent: float = 0.0) -> None:
        self.seconds, self.started, self.spent = seconds, started, spent
        self.origin = started - spent
        self.end = self.origin + seconds
        self._cores = read_topology().quota
        self._new_entries = 0
        self._for_choices = self._after_fitting = 0.0

    def plan_outputs(self, new: Collection[Target], kept: Collection[Key], *, report: bool) -> None:
        """Keep time to fit the new entries, and for files that cover the kept ones too."""
        keys = {*(target.key for target in new), *kept}
        self._new_entries = len(new)
        self._for_choices = _CHOICES_FIT if any(target.choices for target in new) else 0.0
        self._after_fitting = _PUBLISHING + _PER_ENTRY * len(keys)
        self._after_fitting += estimated_seconds(keys) if report else 0.0

    def measuring_deadline(self) -> Deadline:
        """For a measurement that begins now."""
        earliest = time.perf_counter() + MEASURING_PART * max(self.seconds - self.spent, 0)

        def deadline(samples: int, shapes: int) -> float:
            return max(self.end - self._fitting(shapes) - self._outputs(samples), earliest)

        return deadline

    def fitting_deadline(self, samples: int) -> float:
        return max(self.end - self._outputs(samples), time.perf_counter()) + _GRACE * self.seconds

    def is_overrun(self) -> bool:
        return time.perf_counter() - self.origin > (1 + _TOLERANCE) * self.seconds

    def _fitting(self, shapes: int) -> float:
        if not self._new_entries:
            return 0.0
        cores = min(self._cores, self._new_entries)
        full, quick = (
            fit_seconds(self._new_entries, shapes, quick=q) / cores for q in (False, True)
        )
        return max(min(full + self._for_choices, _FITTING_PART * self.seconds), quick)

    def _outputs(self, samples: int) -> float:
        return self._after_fitting + _PER_SAMPLE * samples
