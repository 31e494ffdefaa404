"""What is known of a page before it is drawn: its file, its size, and how long it takes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from perfcal_runtime.models.schema import Key
from perfcal_runtime.publishing import FileKind, require_replaceable

INDEX = "index.html"
PAGE = FileKind("a report", "<!DOCTYPE html>.{0,400}<title>[^<]* · perfcal</title>".encode())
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


def require_page(out: str | os.PathLike[str]) -> None:
    """Refuse a folder that a report could not be written to, or whose page is not a report."""
    require_replaceable(Path(out, INDEX), PAGE)
