"""Giving every run of a program the standard input that its first run read."""

from __future__ import annotations

import os
import select
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def saved_input(copy: Path) -> Iterator[int | None]:
    """Copy our standard input. Gives a descriptor for the first run, or None if `copy` serves.

    A pipe is copied only as the program reads it, since it may never end. A terminal gives nothing.
    """
    mode = 0
    with suppress(OSError):  # it is closed
        mode = os.fstat(0).st_mode
    with copy.open("wb", buffering=0) as saved:
        if stat.S_ISREG(mode):
            with os.fdopen(0, "rb", closefd=False) as file:
                shutil.copyfileobj(file, saved)
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            yield None
            return
        reader, writer = os.pipe()

        def pump() -> None:
            with suppress(OSError), os.fdopen(writer, "wb") as program:
                # The writing end is "readable" once the other has been closed.
                while select.select([0, writer], [], [])[0] == [0] and (data := os.read(0, 2**16)):
                    saved.write(data)
                    program.write(data)
                    program.flush()

        thread = threading.Thread(target=pump, daemon=True)
        thread.start()
        try:
            yield reader
        finally:
            os.close(reader)
            thread.join()
