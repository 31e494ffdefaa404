"""Identifiers and comments made from users' text, which must never become code."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping

from perfcal_runtime.codelets import IMPLEMENTATION_FLAG
from perfcal_runtime.models.model import builtin_flags
from perfcal_runtime.models.schema import (
    Entry,
)

#: What every generated name starts with, unless the user gives a prefix to take its place.
PREFIX = "perfcal"


def prefixed(code: str, prefix: str) -> str:
    """Code of our own, with another prefix on its names. Macros get it in capitals."""
    return re.sub(
        r"\b(?:(perfcal)|PERFCAL)_", lambda m: f"{prefix if m[1] else prefix.upper()}_", code
    )


def word(text: str) -> str:
    """Letters, digits and single underscores: C++ reserves names with two in a row."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:200]


class Names:
    """Hands out identifiers that start with `perfcal_` and differ from each other."""

    def __init__(
        self, taken: Iterable[str] = (), *, longest: int = 1000, ignores_case: bool = False
    ) -> None:
        self._taken = set(taken)
        self._longest = longest
        self._ignores_case = ignores_case

    def claim(self, *parts: str) -> str:
        wanted = "_".join(filter(None, ["perfcal", *map(word, parts)]))
        wanted = wanted.lower() if self._ignores_case else wanted
        name, number = wanted[: self._longest], 1
        while name in self._taken:
            number += 1
            name = f"{wanted[: self._longest - len(str(number)) - 1]}_{number}"
        self._taken.add(name)
        return name


def variant_suffix(entry: Entry) -> str:
    """`nn` for a gemm without transposes, and `nn_beta0` if its beta is 0."""
    order = dict.fromkeys([*builtin_flags(entry.kernel), *entry.variant])
    letters, words = "", []
    for flag in order:
        value = entry.variant.get(flag, "")
        if len(value) == 1 and value.isalpha() and flag != IMPLEMENTATION_FLAG:
            letters += value
        elif value and (flag, value) != ("beta", "1"):
            words.append(f"{flag}{value}" if value.isdigit() else value)
    return "_".join([letters, *words]).lower()


def describe_variant(variant: Mapping[str, str]) -> str:
    return " ".join(f"{flag}={value}" for flag, value in variant.items())


def plain(text: str) -> str:
    """One line of ASCII that can neither end a comment or a string, nor continue a line."""
    text = re.sub(r"[^ -~]|\\", " ", text).replace('"', "'")
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text)


def wrapped(paragraphs: Iterable[str]) -> list[str]:
    """The lines of a comment."""
    return [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(plain(paragraph), 94, break_on_hyphens=False)
    ]


def c_comment(*paragraphs: str) -> str:
    return "/* " + "\n * ".join(wrapped(paragraphs)) + " */"
