"""Whole files: read within a size limit, and published by rename."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping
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


def write_files(texts: Mapping[Path, str]) -> None:
    """Write all the files, then rename them into place in order.

    A reader sees each one whole, and a full disk leaves the earlier versions as they were.
    """
    drafts = {path: path.with_name(f".{secrets.token_hex(6)}.part") for path in texts}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Not `tempfile`, whose files only their owner can read.
            with draft.open("x", encoding="utf-8", newline="") as stream:
                stream.write(texts[path])
                stream.flush()
                os.fsync(stream.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another --out") from error
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()
