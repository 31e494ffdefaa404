"""The files that `speedup` leaves, and which earlier ones they may replace."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from perfcal.formats.folder import REPLACED
from perfcal.record.recording import RECORDING, set_aside
from perfcal.report.page import INDEX, require_page
from perfcal_runtime.locks import exclusive_use
from perfcal_runtime.publishing import FileKind, require_replaceable, write_files

SCRIPT, CALLS = "env.sh", "calls.csv"

_CHECKSUM = re.compile(rb"^# checksum (\w+): [^\n]*\n", re.MULTILINE)
#: Releases that wrote no checksum wrote only these variables.
_VARIABLE = (
    rb"(?:(?:OPENBLAS|BLIS|MKL|OMP)_NUM_THREADS|OPENBLAS_(?:CORETYPE|THREAD_TIMEOUT)|BLIS_ARCH_TYPE"
    rb"|MKL_(?:ENABLE_INSTRUCTIONS|THREADING_LAYER|INTERFACE_LAYER)|KMP_BLOCKTIME|GOMP_SPINCOUNT)"
)
_LINE = (
    rb"unset %b|export %b=[\w,]+" % (_VARIABLE, _VARIABLE)
    + rb'|export (LD_PRELOAD|LD_LIBRARY_PATH)=[^\n]*"\$\{\1:\+:\$\1\}"'
)


class _ScriptKind(FileKind):
    """People add lines to a script, so it is perfcal's only while its checksum holds."""

    def matches(self, path: Path) -> bool:
        content = path.read_bytes()
        if stated := _CHECKSUM.search(content):
            return stated[1].decode() == _checksum(content.replace(stated[0], b"", 1))
        return super().matches(path)


_SCRIPT_KIND = _ScriptKind(
    "an unedited script", rb"# perfcal speedup: [^\n]*\n(?:(?:%b)\n)*\Z" % _LINE
)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def own_files(out: Path) -> list[Path]:
    return [out / name for name in (SCRIPT, CALLS, INDEX, REPLACED)]


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Keep other runs out of the folder. Refuses one in which a user's file would be replaced."""
    require_replaceable(out / SCRIPT, _SCRIPT_KIND)
    require_replaceable(out / CALLS, RECORDING)
    require_page(out)
    with exclusive_use(out / SCRIPT):
        yield


def write_script(out: Path, headline: str, commands: Sequence[str]) -> None:
    title = f"# perfcal speedup: {headline}\n".encode()
    body = b"".join(os.fsencode(f"{line}\n") for line in commands)
    stated = f"# checksum {_checksum(title + body)}: perfcal never replaces an edited script\n"
    write_files({out / SCRIPT: title + stated.encode() + body}, _SCRIPT_KIND)


def write_calls(out: Path, recorded: Path | None) -> None:
    """Publish the program's table. Without one, an earlier program's must not stand for it."""
    if recorded is not None:
        write_files({out / CALLS: recorded.read_bytes()}, RECORDING)
    elif (out / CALLS).is_file() and RECORDING.matches(out / CALLS):
        set_aside(out / CALLS)
