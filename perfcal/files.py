"""Reading a whole file within a size limit."""

from __future__ import annotations

import io
from pathlib import Path
from typing import BinaryIO

from perfcal.units import format_bytes
from perfcal_runtime.errors import InputError


def read_text(path: Path, limit: int) -> str:
    """The text of a UTF-8 file of at most `limit` bytes, with plain line ends."""
    try:
        require_size(path, path.stat().st_size, limit)
        return decode(path.open("rb"), path, limit)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error


def decode(stream: BinaryIO, path: Path, limit: int) -> str:
    """Read and close a stream, whose size may be unknown, as that of a pipe or an archive is."""
    # A stray byte in a title or a comment should not cost the whole file.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as reader:
        text = reader.read(limit + 1)
    require_size(path, len(text), limit)
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as plain text or CSV in UTF-8")
    return text


def require_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        most = format_bytes(limit)
        raise InputError(f"{path} is larger than the limit of {most}; split or thin it")
