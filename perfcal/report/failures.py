"""What pages, comparisons and predictions say of a kernel that could not be calibrated."""

from __future__ import annotations

from perfcal_runtime.models.schema import FailedKernel, Key, ModelFile


def failure_text(
    failure: FailedKernel, file: ModelFile, place: str = "the latest calibration"
) -> str:
    key = Key.of(failure)
    text = f"{key} failed in {place} ({failure.code}): {failure.reason.rstrip('.')}"
    if key in map(Key.of, file.entries):
        text += ". Its model is from an earlier calibration"
    return text
