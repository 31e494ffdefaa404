"""What calibrating and fitting report of each entry."""

from __future__ import annotations

from collections.abc import Iterable

from perfcal_runtime.models.formula import describe
from perfcal_runtime.models.schema import Entry
from perfcal_runtime.records import Record


class Summary(Record, frozen=True, kw_only=True):
    """How good one model is. Errors and noise are fractions, and None where unknown."""

    kernel: str
    device: str
    variant: dict[str, str]
    median_error: float | None  # on shapes held out of the fit
    p95_error: float | None
    noise_floor: float | None  # the median error that a perfect model would score
    p95_noise_floor: float | None
    noise: float | None  # the same two figures, under their short names
    p95_noise: float | None
    gflops: float | None  # the best rate among the sampled shapes
    samples: int
    shapes: int
    formula: str  # in seconds
    warnings: tuple[str, ...]
    warning_codes: tuple[str, ...] = ()


def summarise(entries: Iterable[Entry]) -> list[Summary]:
    """A summary of each entry, in order."""
    return [
        Summary(
            kernel=entry.kernel,
            device=entry.device,
            variant=entry.variant,
            median_error=entry.error.median if entry.error else None,
            p95_error=entry.error.p95 if entry.error else None,
            noise_floor=floor.median if (floor := entry.noise_floor) else None,
            p95_noise_floor=floor.p95 if floor else None,
            noise=floor.median if floor else None,
            p95_noise=floor.p95 if floor else None,
            gflops=entry.peak_flops / 1e9 if entry.peak_flops else None,
            samples=entry.samples,
            shapes=entry.shapes,
            formula=describe(entry),
            warnings=entry.warnings,
            warning_codes=entry.warning_codes,
        )
        for entry in entries
    ]
