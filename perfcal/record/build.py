"""Compiling the recorder with the user's C compiler, once for each version of its source."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from perfcal.record import store
from perfcal.record.routines import ROUTINES, RecordedRoutine
from perfcal_runtime.devices.signatures import RESULTS
from perfcal_runtime.errors import InputError
from perfcal_runtime.perfmodel.history import home

OTHER_ROUTE = (
    "a program that uses MKL can be run with MKL_VERBOSE=1 instead, and --shapes takes that log"
)
_SOURCE = Path(__file__).with_name("recorder.c")
_OPTIONS = ("-O2", "-std=gnu11", "-shared", "-fPIC")


def recorder_library() -> Path:
    """The compiled recorder, from the cache if it is there."""
    libc = platform.libc_ver()
    if libc[0] != "glibc":
        raise InputError(f"recording needs Linux with glibc; {OTHER_ROUTE}")
    header = _header()
    # Hosts of several kinds may share one home folder.
    identity = repr((_SOURCE.read_text(), header, _OPTIONS, platform.machine(), libc))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    library = home().absolute() / "recorder" / f"recorder-{digest}.so"
    if ":" in str(library):
        raise InputError(f"{library} has a colon, which LD_AUDIT forbids; set PERFCAL_HOME")
    if not library.exists():
        _compile(header, library)
    return library


def _compile(header: str, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if shutil.which(compiler[0]) is None:
        raise InputError(
            f"recording needs a C compiler once, and {compiler[0]} was not found; install one or "
            f"set CC. Otherwise {OTHER_ROUTE}"
        )
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        Path(folder, "routines.h").write_text(header)
        draft = Path(folder, library.name)
        command = [*compiler, *_OPTIONS, "-I", folder, str(_SOURCE), "-o", str(draft)]
        built = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if built.returncode:
            raise InputError(
                f"the compiler {compiler[0]} could not build the recorder; set CC to gcc or clang. "
                f"Otherwise {OTHER_ROUTE}\n{built.stderr[-2000:]}".rstrip()
            )
        draft.replace(library)


def _header() -> str:
    limits = [f"#define {name} {value}" for name, value in store.limits().items()]
    rows = [f"    {{{_row(routine)}}}," for routine in ROUTINES]
    return "\n".join([*limits, "static const struct routine ROUTINES[] = {", *rows, "};", ""])


def _row(routine: RecordedRoutine) -> str:
    """The initialiser of a `struct routine`."""
    is_complex = routine.precision in "cz"
    kinds = {name: "A" for name in routine.arguments if name.startswith("real_")}
    kinds |= {"incx": "v", "incy": "v", "real_beta": "B"}
    kinds |= {"alpha": "a", "beta": "b"} if is_complex else {"alpha": "A", "beta": "B"}
    kinds |= dict.fromkeys(("lwork", "lrwork", "liwork"), "w")
    kinds |= dict.fromkeys(routine.dims, "n") | dict.fromkeys(routine.flags, "f")
    letters = "".join(kinds.get(name, ".") for name in routine.arguments).rstrip(".")
    result = RESULTS.get(routine.family, " ")
    if result == "x" and is_complex:
        result = "z"
    is_double, has_layout = routine.precision in "dz", "a" in routine.arguments
    return f'"{routine.name}", "{letters}", {is_double:d}, {has_layout:d}, \'{result}\''
