"""Printing results as JSON or as tables, apart from what users' kernels print."""

import ctypes
import fcntl
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

import typer

from perfcal.address_space import address_space
from perfcal.messages import MeasurementError, Message, Notice, lines_of

#: While standard output is reserved: the stream that leads to it, and the steps that restore it.
_json_stream: TextIO | None = None
_reservation = ExitStack()


def reserve_stdout(as_json: bool) -> bool:
    """With `--json`, keep standard output for `print_json`, and send all else to stderr.

    Descriptor 1 itself is redirected, which covers C and Fortran libraries and child processes.
    """
    global _json_stream
    if not as_json or sys.stdout is None or _json_stream is not None:
        return as_json
    _flush_stdout()
    _json_stream = stream = sys.stdout
    saved = fcntl.fcntl(1, fcntl.F_DUPFD_CLOEXEC, 3)  # 0 or 2 may be free, and must stay so
    _reservation.callback(os.close, saved)
    _reservation.callback(os.dup2, saved, 1)
    _reservation.callback(_flush_stdout)
    with suppress(OSError):  # a calling program's stream may have no descriptor
        if stream.fileno() == 1:
            _json_stream = os.fdopen(
                saved, "w", encoding=stream.encoding, errors=stream.errors, closefd=False
            )
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(2 if sys.__stderr__ else nowhere.fileno(), 1)
    _reservation.enter_context(redirect_stdout(sys.stderr))
    return as_json


def restore_stdout() -> None:
    global _json_stream
    _json_stream = None
    _reservation.close()


def _flush_stdout() -> None:
    with suppress(OSError):
        sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)


def print_json(value: object) -> None:
    """Print records, lists and paths as one JSON value."""
    import msgspec

    text = msgspec.json.format(msgspec.json.encode(value, enc_hook=_plain)).decode()
    try:
        print(text, file=_json_stream, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(f"cannot write to standard output: {error.strerror}") from error


def _plain(value: object) -> object:
    """NumPy's numbers stay numbers, and anything else, such as a path, becomes text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose cells stay text and are never cut short."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    console.print(table)


def print_warnings(lines: Iterable[str]) -> None:
    for line in lines:
        print(f"warning: {line}", file=sys.stderr)


def print_advice(sentences: Iterable[str]) -> None:
    """Say what to measure next. It goes to stderr, so that the answer alone can be piped."""
    _flush_stdout()
    for sentence in dict.fromkeys(sentences):
        print(f"\n{sentence}", file=sys.stderr)


@contextmanager
def warnings_last(verbose: bool) -> Iterator[None]:
    """Print Python's warnings after the result. Unless `verbose`, merge those of one kind."""
    held: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as held:
            yield
    finally:
        for notice in (each.message for each in held if each.category is Notice):
            print(notice, file=sys.stderr)
        messages = [_message_in(each.message) for each in held if each.category is not Notice]
        print_warnings(lines_of(messages, verbose=verbose))


def _message_in(warning: Warning | str) -> Message:
    match warning:
        case Warning(args=(Message() as message,)):
            return message
    return Message("", str(warning))


@contextmanager
def measuring() -> Iterator[None]:
    """Exit with 1 if nothing was usable, unless a limit on memory is the cause."""
    try:
        yield
    except MeasurementError as error:
        if address_space() is not None and "MemoryError" in str(error):
            raise MemoryError(str(error)) from error
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from error
