"""Whole files: read within a size limit, and published by rename."""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from perfcal.units import format_bytes
from perfcal_runtime.errors import InputError

_NAME_BYTES = 6  # of the random part of a draft's name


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

    A reader sees each one whole, and a full disk leaves the earlier versions as they were. Drafts
    that killed processes have left in the same folders are removed.
    """
    for folder in {path.parent for path in texts}:
        _remove_abandoned_drafts(folder)
    drafts = {}
    try:
        with ExitStack() as stack:
            for path, text in texts.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                drafts[path], stream = stack.enter_context(_draft(path.parent))
                stream.write(text)
                stream.flush()
                os.fsync(stream.fileno())
            for path, draft in drafts.items():
                draft.replace(path)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = (
            "free some space there, or choose another --out" if full else "choose another --out"
        )
        raise InputError(f"cannot write {path}: {error.strerror}; {advice}") from error


@contextmanager
def _draft(folder: Path) -> Iterator[tuple[Path, TextIO]]:
    """A new hidden file. It is locked while it is open, which tells it from an abandoned one."""
    while True:
        draft = folder / f".{secrets.token_hex(_NAME_BYTES)}.part"
        # Not `tempfile`, whose files only their owner can read.
        with draft.open("x", encoding="utf-8", newline="") as stream:
            try:
                with suppress(OSError):  # where there are no locks, no draft is removed either
                    fcntl.flock(stream, fcntl.LOCK_EX)
                if draft.exists():  # or another process removed it just before the lock
                    yield draft, stream
                    return
            finally:
                draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove the drafts that nobody has locked. A lock ends with its process, however that ends."""
    with suppress(OSError):
        for draft in folder.glob(f".{'[0-9a-f]' * 2 * _NAME_BYTES}.part"):
            with suppress(OSError), draft.open("r+b") as stream:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()
