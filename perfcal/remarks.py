"""Remarks on the lines of a user's file that were left out or look wrong."""

from __future__ import annotations

from dataclasses import dataclass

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
