"""The options of a measurement: their limits, their defaults, and what `--resume` may change."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral, Real

import msgspec

from perfcal.measure.ranges import LARGEST_SIZE, Ranges, listed_words, parse_range
from perfcal.measure.records import Cache
from perfcal_runtime.errors import InputError

DEFAULT_BUDGET = 60.0
_LONGEST_LABEL = 200
_LONGEST_BUDGET = 7 * 24 * 3600


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The options of a calibration that are plain data. None leaves the choice open."""

    budget: float | None = None
    max_size: int | None = None
    cache: Cache | None = None
    threads: int | tuple[int, ...] | None = None
    seed: int | None = None
    target_error: float | None = None
    workers: Mapping[str, int] | None = None
    range: dict[str, str] | None = None
    label: str | None = None
    has_shapes: bool | None = None  # whether the kernels are those of a table of calls

    def otherwise(self, fallback: Settings) -> Settings:
        """These settings, with the open ones taken from `fallback`."""
        chosen = {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}
        return msgspec.structs.replace(fallback, **chosen)


def checked(
    *,
    budget: object = None,
    max_size: object = None,
    cache: object = None,
    threads: object = None,
    seed: object = None,
    target_error: object = None,
    workers: Mapping[str, int] | None = None,
    range: Ranges | None = None,
    label: object = None,
    has_shapes: bool | None = None,
) -> Settings:
    """Settings from a caller's or a journal's values. `plan_workers` checks the workers."""
    return Settings(
        budget=None if budget is None else budget_of(budget),
        max_size=None if max_size is None else _whole(max_size, "max-size", 1, LARGEST_SIZE),
        cache=None if cache is None else _cache(cache),
        threads=None if threads is None else _threads(threads),
        seed=None if seed is None else seed_of(seed),
        target_error=None if target_error is None else _target_error(target_error),
        workers=workers,
        range=None if range is None else _ranges(range),
        label=None if label is None else _label(label),
        has_shapes=has_shapes,
    )


def budget_of(value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) <= _LONGEST_BUDGET:
        raise InputError(f"budget must be seconds above 0 and up to a week, not {value!r}")
    return float(value)


def _target_error(value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"target-error must be between 0 and 1 (0.03 is 3%), not {value!r}")
    return float(value)


def _whole(value: object, option: str, least: int, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f"from {least}" + (f" to {most}" if most < math.inf else "")
        raise InputError(f"{option} must be a whole number {limits}, not {value!r}")
    return int(value)


def seed_of(value: object) -> int:
    return _whole(value, "seed", 0, 2**53)


def _cache(value: object) -> Cache:
    word = str(value).strip().lower()
    if word not in ("cold", "warm"):
        raise InputError(f"cache must be cold or warm, not {value!r}")
    return "cold" if word == "cold" else "warm"


def _threads(value: object) -> int | tuple[int, ...]:
    """One count, or several different ones in rising order."""
    given = value if isinstance(value, list | tuple | range) and value else [value]
    counts = sorted({_whole(count, "threads", 1) for count in given})
    return counts[0] if len(counts) == 1 else tuple(counts)


def _ranges(ranges: Ranges) -> dict[str, str] | None:
    if not isinstance(ranges, Mapping):
        raise InputError(
            f"range must be sizes by dimension, like {{'n': '64:4096'}}, not {ranges!r}"
        )
    texts = {}
    for name, given in ranges.items():
        if words := listed_words(given):
            texts[name] = ",".join(words)
        else:
            axis = parse_range(name, given)
            texts[name] = ",".join(map(str, axis.values)) or f"{axis.low}:{axis.high}"
    return texts or None


def _label(value: object) -> str:
    if not isinstance(value, str) or len(value) > _LONGEST_LABEL or not value.isprintable():
        raise InputError(f"label must be one line of up to {_LONGEST_LABEL} characters")
    return value
