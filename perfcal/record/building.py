"""Compiling the recorder with the user's C compiler, once for each version of its source."""

from __future__ import annotations

import platform
import warnings
from pathlib import Path

from perfcal.record.routines import Interface, forms
from perfcal.record.store import MAX_FLAGS, MAX_SIZES, limits
from perfcal_runtime.compiling import CompilerError, built_library
from perfcal_runtime.errors import InputError, ModelWarning

OTHER_ROUTE = (
    "a program that uses MKL can be run with MKL_VERBOSE=1 instead, and --shapes takes that log"
)
_SOURCE = Path(__file__).with_name("recorder.c")
_OPTIONS = ("-std=gnu11", "-fno-strict-aliasing")
#: The words that the recorder can pass on, and that it keeps of a grouped batch. Both are even, so
#: that the stack stays aligned.
_MAX_WORDS, _MAX_GROUPED_WORDS = 40, 16
#: Before this version, glibc sends an audited program's calls between libraries by a slow path.
_QUICK_GLIBC = (2, 35)


def recorder_library() -> Path:
    """The compiled recorder, from the cache if it is there."""
    libc = platform.libc_ver()
    if libc[0] != "glibc":
        raise InputError(f"recording needs Linux with glibc; {OTHER_ROUTE}")
    if tuple(map(int, libc[1].split(".")[:2])) < _QUICK_GLIBC:
        message = (
            f"glibc {libc[1]} is older than 2.35, so recording may slow every call between the "
            "program's libraries, and the times may be too long. Before 2.32, a program with much "
            f"static TLS does not start. If either happens, {OTHER_ROUTE}"
        )
        warnings.warn(message, ModelWarning, stacklevel=3)
    sources = [_SOURCE, *sorted(_SOURCE.parent.glob("*.h"))]
    try:
        library = built_library(sources, _OPTIONS, {"forms.h": _header()})
    except CompilerError as error:
        cause, _, printed = str(error).partition("\n")
        message = f"recording needs a C compiler once, and {cause}. Otherwise {OTHER_ROUTE}"
        raise InputError(f"{message}\n{printed}".rstrip()) from error
    if ":" in str(library):
        raise InputError(f"{library} has a colon, which LD_AUDIT forbids; set PERFCAL_HOME")
    return library


def _header() -> str:
    constants = limits() | {"MAX_WORDS": _MAX_WORDS, "MAX_GROUPED_WORDS": _MAX_GROUPED_WORDS}
    kernels: dict[str, int] = {}
    rows = [_row(form, kernels.setdefault(form.routine.kernel, len(kernels))) for form in forms()]
    macros = [f"#define {name} {value}" for name, value in constants.items()]
    return "\n".join([*macros, "static const struct form FORMS[] = {", *rows, "};", ""])


def _row(form: Interface, kernel: int) -> str:
    """The initialiser of a `struct form`, once it is known to be within the recorder's limits."""
    routine = form.routine
    most_words = _MAX_GROUPED_WORDS if routine.is_grouped else _MAX_WORDS - form.lengths
    for what, count, limit in [
        ("arguments", form.words, most_words),
        ("sizes", len(routine.dims), MAX_SIZES),
        ("flags", form.letters.count("f"), MAX_FLAGS),
    ]:
        if count > limit:
            raise InputError(
                f"{form.symbol} has {count} {what} in this version of SciPy, and the recorder "
                f"takes {limit}; install another version of SciPy or perfcal"
            )
    group_count_at = form.words - 2 if routine.is_grouped else 0
    is_double, returns_complex = routine.name[0] in "dz", routine.returns_complex and not form.is_c
    numbers = (
        kernel,
        form.words,
        form.lengths,
        form.is_c,
        is_double,
        group_count_at,
        returns_complex,
    )
    texts = f'"{form.symbol}", "{form.letters.rstrip(".")}"'
    return f"    {{{texts}, {', '.join(f'{number:d}' for number in numbers)}}},"
