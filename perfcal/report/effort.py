"""How much of a calibration's page is drawn in full, and how long that takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from perfcal_runtime.models.schema import Key

#: A page draws every figure of this many kernels, and a small chart for each of the others.
FULL_KERNELS = 8

# Seconds of one core: for loading matplotlib and the samples, for a picture, and for an entry.
_START_SECONDS, _PICTURE_SECONDS, _ENTRY_SECONDS = 1.3, 0.08, 0.005


def estimated_seconds(keys: Iterable[Key]) -> float:
    """About how long `write_report` takes on a calibration with these entries."""
    devices = Counter((key.kernel, key.variant) for key in keys)
    # A kernel has its rate, its accuracy, an error map for each device, and a map of winners.
    pictures = sum(2 + count + (count > 1) for _, count in devices.most_common(FULL_KERNELS))
    return _START_SECONDS + _PICTURE_SECONDS * pictures + _ENTRY_SECONDS * devices.total()
