"""Quantities as people read them."""

from __future__ import annotations

from collections.abc import Sequence


def _scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    scale, unit = next((each for each in units if abs(value) >= 0.9995 * each[0]), units[-1])
    value /= scale
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return _scaled(seconds, ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")))


def format_bytes(count: float) -> str:
    return _scaled(count, ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")))


def format_fraction(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
