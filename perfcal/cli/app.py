"""Builds the `perfcal` program and turns errors into exit statuses."""

import codecs
import io
import json
import os
import sys
import traceback
import warnings
from contextlib import redirect_stderr
from typing import Annotated, TextIO, cast

import typer

from perfcal.address_space import load_blas_within_limit
from perfcal.cli import calibrating, files, predicting, programs, reporting, workloads
from perfcal.cli.output import restore_stdout
from perfcal.messages import LenientStderr, Notice

FAILED_CHECK, BAD_INPUT, CRASHED = 1, 2, 3
#: What a shell reports for a program that SIGINT or SIGPIPE has ended.
INTERRUPTED, PIPE_CLOSED = 130, 141
#: How Python and the loader say that a thread's stack or a library could not be mapped.
_NO_ADDRESS_SPACE = ("can't start new thread", "failed to map segment", "cannot allocate memory")
#: These commands call no BLAS of SciPy's, and so run under a lower `ulimit -v` than the others.
_WITHOUT_BLAS = ("predict", "record", "speedup")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"perfcal {version('perfcal')}")
        raise typer.Exit


def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Time BLAS and LAPACK kernels, fit cost models, and place tasks with them.

    Start with: perfcal calibrate --out calibrations/mybox
    """
    if context.invoked_subcommand not in _WITHOUT_BLAS:
        load_blas_within_limit()


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    # Each command imports the toolkit when it runs, so that `--help` stays quick.
    for module in (calibrating, files, predicting, reporting, programs, workloads):
        app.registered_commands += module.app.registered_commands
    return app


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(message if isinstance(message, Notice) else f"warning: {message}", file=sys.stderr)


def _as_json_escapes(error: UnicodeError) -> tuple[str, int]:
    """Write what the stream cannot encode as JSON would, so that `--json` stays valid."""
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, is a failed allocation."""
    if error is None:
        return False
    unmapped = any(words in str(error).lower() for words in _NO_ADDRESS_SPACE)
    return isinstance(error, MemoryError) or unmapped or _is_out_of_memory(error.__cause__)


def _is_input_error(error: ValueError) -> bool:
    from perfcal_runtime.errors import InputError

    return isinstance(error, InputError)


def _report(error: Exception) -> int:
    """Print the error, and give the exit status."""
    if _is_out_of_memory(error):
        advice = "use a smaller problem or fewer workers, or raise the limit (see ulimit -v)"
        cause = f" ({error})" if str(error) else ""
        print(f"error: out of memory{cause}: {advice}", file=sys.stderr)
        return BAD_INPUT
    # The runtime is not imported for other errors, since its import may be what failed.
    if isinstance(error, OSError) or (isinstance(error, ValueError) and _is_input_error(error)):
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    traceback.print_exception(error)
    print("error: the command crashed, for the reason above", file=sys.stderr)
    return CRASHED


def _run(argv: list[str] | None) -> int | str | None:
    """The exit status, or None if the program returned without one."""
    try:
        build_app()(args=argv, prog_name="perfcal")
    except SystemExit as stop:
        # Typer and Rich exit with the status of a failed check on these two.
        if stop.code == FAILED_CHECK and isinstance(stop.__context__, BrokenPipeError):
            return PIPE_CLOSED
        if stop.code == FAILED_CHECK and isinstance(stop.__context__, typer.Abort):
            return INTERRUPTED
        return stop.code or 0
    except Exception as error:
        return _report(error)
    return None


def _flush(status: int | str | None) -> int | str | None:
    """Write what is left of the output, while a failure can still be explained."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError as error:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return status or PIPE_CLOSED
        print(f"error: cannot write to standard output: {error.strerror}", file=sys.stderr)
        return BAD_INPUT
    return status


def main(argv: list[str] | None = None) -> None:
    """Exit with 0 when done, 1 when a requested check failed, 2 for bad input and 3 on a crash."""
    owns_process = argv is None and sys.stdout is sys.__stdout__
    codecs.register_error("perfcal-escape", _as_json_escapes)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="perfcal-escape")
    with warnings.catch_warnings(), redirect_stderr(cast(TextIO, LenientStderr())):
        warnings.showwarning = _print_warning
        try:
            status = _flush(_run(argv))
        finally:
            # Libraries still write as the process exits, so only a calling program gets it back.
            if not owns_process:
                restore_stdout()
    if status is not None:
        sys.exit(status)
