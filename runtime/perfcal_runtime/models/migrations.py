"""Bringing a `model.json` of any format up to the current one, as it is loaded.

Format history, kept because every version must stay readable:

1. The first.
2. Adds an entry's `boosting`, `bands`, `warning_codes` and `built_in`, and the file's `failures`
   and `label`.
3. Adds an entry's `speed`, `mean_over_median`, `noise_floor`, `choices` and `tie_margin`, an
   exact time's `interval`, and the conditions `cold_shares`, `leading_dimension` and `increment`.
4. Adds an entry's `region`.

Most of those fields have defaults, and the others are filled in here. A save keeps the entries that
it does not replace, so a file may hold entries older than its `version`. Each step therefore asks
whether its field is missing.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from perfcal_runtime import kernels
from perfcal_runtime.models.region import measured_region
from perfcal_runtime.models.schema import VERSION, Entry, ModelFile, Spread


def migrated(file: ModelFile, stored_fields: Sequence[Collection[str]]) -> ModelFile:
    """The checked file in the current format. `stored_fields` are those that each entry had."""
    entries = []
    for entry, fields in zip(file.entries, stored_fields, strict=True):
        if "built_in" not in fields:
            entry = replace(entry, built_in=_was_built_in(entry))
        entries.append(_with_region(_with_noise_floor(_with_warning_codes(entry))))
    return replace(file, version=VERSION, entries=tuple(entries))


def _was_built_in(entry: Entry) -> bool:
    """The releases that left the field out could time only the main families themselves."""
    kernel = kernels.find(entry.kernel)
    if kernel is None:
        return False
    return entry.source != "measured" or kernel.family in kernels.MAIN_FAMILIES


def _with_warning_codes(entry: Entry) -> Entry:
    """A warning that was stored without a code gets the empty one."""
    count = len(entry.warnings)
    return replace(entry, warning_codes=(entry.warning_codes + ("",) * count)[:count])


def _with_noise_floor(entry: Entry) -> Entry:
    """The noise between rounds, which was once the only figure, is about twice the floor."""
    if entry.noise_floor or not entry.noise:
        return entry
    floor = Spread(median=entry.noise.median / 2, p95=entry.noise.p95 / 2)
    return replace(entry, noise_floor=floor)


def _with_region(entry: Entry) -> Entry:
    """The region is known if the entry lists every shape that was measured."""
    if entry.region or not entry.exact or len(entry.exact) != entry.shapes:
        return entry
    sizes = np.array([each.shape for each in entry.exact], dtype=float).T
    return replace(entry, region=measured_region(entry, dict(zip(entry.dims, sizes, strict=True))))
