"""What perfcal tells its user besides results: errors, progress, and remarks on files."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Sequence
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


# Remarks on the lines of a user's file.

_SHOWN_PLACES = 10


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


# Lines of output, of which short output merges those of one kind.

#: A merged line names this many subjects, which keeps it near the width of a terminal.
_SHOWN_SUBJECTS = 3


@dataclass(frozen=True)
class Message:
    """A line of output, `subject: text`."""

    subject: str  # may be empty
    text: str
    #: Equal for messages of which any one can stand for the others. Without it, the text must be.
    kind: Hashable = None
    severity: float = 0.0  # the greatest of a kind is the one that is shown

    def __str__(self) -> str:
        return f"{self.subject}: {self.text}" if self.subject else self.text


def by_kind(messages: Iterable[Message]) -> list[list[Message]]:
    """The messages of each kind, without repeats, and the most severe first."""
    kinds: dict[Hashable, list[Message]] = {}
    for each in dict.fromkeys(messages):
        kinds.setdefault(each.kind or each.text, []).append(each)
    return [sorted(alike, key=lambda each: -each.severity) for alike in kinds.values()]


def merged_line(alike: Sequence[Message]) -> str:
    """One line for the messages of one kind, with the text of the first."""
    lead, others = alike[0], list(dict.fromkeys(each.subject for each in alike))[1:]
    if not others:
        return str(lead)
    joint = "and" if all(each.text == lead.text for each in alike) else "and, likewise,"
    rest = ", ".join(others) if len(others) < _SHOWN_SUBJECTS else f"{len(others)} others"
    return f"{lead.subject} {joint} {rest}: {lead.text}"


def lines_of(messages: Iterable[Message], *, verbose: bool) -> list[str]:
    """A line for each kind of message or, if `verbose`, for each message."""
    return list(map(str, messages) if verbose else map(merged_line, by_kind(messages)))
