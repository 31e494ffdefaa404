"""Noticing the processes of a recorded program that the recorder is not in."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from perfcal.record.store import STORE_NAME

#: A new program takes less than this to load the recorder.
_START_SECONDS = 0.005
#: Among the last mappings, so a list without it was cut short by the end of its process.
_STACK = b"[stack]"


class UnseenProcesses:
    """Those that have not mapped the store, as after `env -i`, or in a static or setuid program.

    It sees only processes that are running when it looks, so it can miss a short one.
    """

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    @property
    def names(self) -> list[str]:
        return sorted(set(self._names.values()))

    def look(self, processes: Iterable[int]) -> None:
        for pid in processes:
            with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
                name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                mapped = _mappings(pid)
                # The recorder is loaded before the C library. Any other process may be starting.
                has_started = b"/libc" in mapped and b"/recorder-" not in mapped
                if STORE_NAME not in mapped and not has_started and pid not in self._names:
                    time.sleep(_START_SECONDS)
                    mapped = _mappings(pid)
                if STORE_NAME in mapped:
                    self._names.pop(pid, None)
                elif _STACK in mapped:
                    self._names[pid] = name


def _mappings(pid: int) -> bytes:
    try:
        return Path(f"/proc/{pid}/maps").read_bytes()
    except PermissionError:  # it runs as another user, and so has not loaded the recorder
        return _STACK
