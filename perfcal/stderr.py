"""Progress and warnings, which are not worth a job's results."""

from __future__ import annotations

import sys
from contextlib import suppress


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
