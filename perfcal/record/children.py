"""Noticing the processes of a recorded program that the recorder is not in."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from perfcal.record.store import STORE_NAME

#: A new program takes less than this to load the recorder.
_START_SECONDS = 0.005


class UnseenProcesses:
    """Those that have not mapped the store, as after `env -i`, or in a static or setuid program.

    It sees only processes that are running when it looks, so it can miss a short one.
    """

    def __init__(self, program: int) -> None:
        self._program = program
        self._names: dict[int, str] = {}

    @property
    def names(self) -> list[str]:
        return sorted(set(self._names.values()))

    def look(self) -> None:
        for pid in _tree(self._program):
            with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
                is_seen = _has_store(pid)
                if is_seen is False and pid not in self._names:
                    time.sleep(_START_SECONDS)
                    is_seen = _has_store(pid)
                if is_seen:
                    self._names.pop(pid, None)
                elif is_seen is False:
                    name = Path(f"/proc/{pid}/comm").read_text(errors="replace")
                    self._names[pid] = name.strip()


def _has_store(pid: int) -> bool | None:
    """None for a process that is ending, and has nothing mapped."""
    try:
        mapped = Path(f"/proc/{pid}/maps").read_bytes()
    except PermissionError:  # it runs as another user
        return False
    # The stack is among the last mappings, so a list without it was cut short by the end.
    return STORE_NAME in mapped or (False if b"[stack]" in mapped else None)


def _tree(pid: int) -> Iterator[int]:
    yield pid
    with suppress(OSError):  # it has ended
        for listed in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in listed.read_text().split():
                yield from _tree(int(child))
