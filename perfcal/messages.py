"""What perfcal tells its user besides results: errors, progress, and remarks on files."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

# What measuring raises besides `InputError`. The command line imports this, so it stays light.


class MeasurementError(RuntimeError):
    """Nothing that was measured can be used. The message says why."""


class Notice(UserWarning):
    """Something that perfcal did, which its user should know of though nothing is wrong."""


# Progress and warnings, which are not worth a job's results.


class LenientStderr:
    """A stderr that drops what it cannot write, so that a closed or full one ends no job."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError, AttributeError):  # it is None if it was closed at start
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError, AttributeError):
            self._stream.flush()

    def isatty(self) -> bool:
        with suppress(ValueError, AttributeError):
            return self._stream.isatty()
        return False

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


# Remarks on the lines of a user's file, and the merging of like warnings into one line.

_SHOWN_PLACES = 10
#: A merged line names this many subjects, which keeps it near the width of a terminal.
_SHOWN_SUBJECTS = 3
#: A figure that stands alone, or a range of two. The digits in a name such as `cpu-t2` are none.
_FIGURE = re.compile(r"(?<![\w.=-])\d+(?:\.\d+)?%?(?: to \d+(?:\.\d+)?%?)?")
_PERCENTAGE = re.compile(r"(\d+(?:\.\d+)?)%")


@dataclass(frozen=True)
class Remark:
    """Something amiss at some places of a file, or in the whole of it."""

    source: str
    places: tuple[int, ...]
    cause: str
    unit: str = "line"  # a DataFrame has rows

    def __str__(self) -> str:
        if not self.places:
            return f"{self.source}: {self.cause}"
        shown = ", ".join(map(str, self.places[:_SHOWN_PLACES]))
        hidden = len(self.places) - _SHOWN_PLACES
        unit = f"{self.unit}s" if len(self.places) > 1 else self.unit
        more = f" and {hidden} more" if hidden > 0 else ""
        return f"{self.source}, {unit} {shown}{more}: {self.cause}"


class Remarks:
    """Collects remarks, and joins those that differ in their line alone."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], set[int]] = {}

    def add(self, source: object, cause: str, *lines: int) -> None:
        self._places.setdefault((str(source), cause), set()).update(lines)

    def as_list(self) -> list[Remark]:
        return [Remark(at, tuple(sorted(lines)), why) for (at, why), lines in self._places.items()]


def without_figures(text: str) -> str:
    """What two warnings have in common if they are alike."""
    return _FIGURE.sub("#", text)


def merge_alike(lines: Iterable[str]) -> list[str]:
    """Lines such as `subject: text`, with one for all whose texts differ in figures alone."""
    alike: dict[str, list[tuple[str, str]]] = {}
    for line in dict.fromkeys(lines):
        subject, _, text = line.partition(": ")
        alike.setdefault(without_figures(text) or line, []).append((subject, text))
    return [merged_line(each) for each in alike.values()]


def merged_line(said: list[tuple[str, str]]) -> str:
    """One line for some subjects and their like texts. The greatest percentage leads."""
    said = sorted(said, key=lambda each: -max(map(float, _PERCENTAGE.findall(each[1])), default=0))
    subjects, text = list(dict.fromkeys(subject for subject, _ in said)), said[0][1]
    joint = " and " if all(own == text for _, own in said) else " and, likewise, "
    first, *others = subjects
    rest = ", ".join(others) if len(subjects) <= _SHOWN_SUBJECTS else f"{len(others)} others"
    return ": ".join(filter(None, [first + joint + rest if others else first, text]))
