"""What `--range` means: `64:4096` for sizes, `16,32,64` for values, and `rows,tiles` for words."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from numbers import Integral

from perfcal.measure.records import Axis
from perfcal_runtime.errors import InputError

#: BLAS counts in 32-bit integers.
LARGEST_SIZE = 2**31 - 1

Range = str | Sequence[int] | Sequence[str]
Ranges = Mapping[str, Range]


def range_text(given: Range) -> str:
    listed = [given] if isinstance(given, str | Integral) else given
    return ",".join(map(str, listed))


def listed_words(given: Range) -> tuple[str, ...]:
    """The values of a range such as `rows,tiles`. There are none for numbers, right or mistyped."""
    text = range_text(given)
    words = tuple(dict.fromkeys(word.strip() for word in text.split(",")))
    return words if all(words) and any(each.isalpha() for each in text) and ":" not in text else ()


def parse_range(dim: str, given: Range) -> Axis:
    """The axis for `64:4096`, for `16,32,64`, or for a sequence of values."""
    text = "".join(range_text(given).split())
    if not re.fullmatch(r"\d{1,10}(:\d{1,10}|(,\d{1,10})*)", text, re.ASCII):
        raise InputError(
            f"range: {dim}={text:.60} is neither two ends, as in {dim}=64:4096, "
            f"nor whole values, as in {dim}=16,32,64"
            + (". Words suit only a flag, or a place in --command" if listed_words(given) else "")
        )
    sizes = [int(size) for size in re.split("[:,]", text)]
    if max(sizes) > LARGEST_SIZE or (":" in text and sizes[0] > sizes[1]):
        raise InputError(f"range: {dim}={text:.60} must rise, and end by {LARGEST_SIZE}")
    return Axis(min(sizes), max(sizes), () if ":" in text else tuple(sorted(set(sizes))))
