"""Locks between processes, which may belong to several users and run on several hosts.

They are `flock` locks on files of their own, so one ends with its process, however that ends.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from perfcal_runtime.errors import InputError


class InUseError(InputError):
    """Another process holds the lock."""


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Wait until no other process is changing the folder, and keep them out. Makes the folder."""
    with _locked(folder / ".lock", fcntl.LOCK_EX):
        yield


@contextmanager
def exclusive_use(path: Path) -> Iterator[None]:
    """Be the only process that writes this file, or raise `InUseError` at once."""
    lock = path.with_name(f".{path.name}.lock")
    while True:
        with _locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, path) as descriptor:
            if os.fstat(descriptor).st_nlink:  # or its last holder has just removed it
                try:
                    yield
                    return
                finally:
                    with suppress(OSError):  # it may be another user's, in a sticky folder
                        lock.unlink()


@contextmanager
def _locked(lock: Path, operation: int, subject: Path | None = None) -> Iterator[int]:
    descriptor = None
    try:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            descriptor = _open(lock)
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            raise InUseError(
                f"another run of perfcal is writing {subject}; wait for it, or choose another --out"
            ) from None
        except OSError as error:
            raise InputError(
                f"cannot lock {lock}: {error.strerror}; choose another folder, or remove that "
                "file if no run of perfcal is using it"
            ) from error
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may still have it open
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _open(lock: Path) -> int:
    """NFS locks only a file that is open for writing, so every user may write a new lock file."""
    with suppress(FileExistsError):
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        with suppress(OSError):  # some file systems have no modes
            os.fchmod(descriptor, 0o666)
        return descriptor
    try:
        return os.open(lock, (os.O_RDWR if os.access(lock, os.W_OK) else 0) | os.O_NOFOLLOW)
    except FileNotFoundError:  # its holder has just removed it
        return _open(lock)
