"""Reading a whole file within a size limit."""

from __future__ import annotations

from pathlib import Path

from perfcal.units import format_bytes
from perfcal_runtime.errors import InputError


def read_text(path: Path, limit: int) -> str:
    """The text of a UTF-8 file of at most `limit` bytes, with plain line ends."""
    too_large = f"{path} is larger than the limit of {format_bytes(limit)}; split or thin it"
    try:
        if path.stat().st_size > limit:
            raise InputError(too_large)
        # A stray byte in a title or a comment should not cost the whole file.
        with path.open(encoding="utf-8-sig", errors="replace") as stream:
            text = stream.read(limit + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    if len(text) > limit:
        raise InputError(too_large)
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as plain text or CSV in UTF-8")
    return text
