"""The commands that run a user's program."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perfcal.cli import options
from perfcal.cli.output import print_json, print_table
from perfcal.cli.ranks import own_output
from perfcal.speedup import DEFAULT_BUDGET, speed_up
from perfcal.units import counted, format_fraction, format_seconds

if TYPE_CHECKING:
    from perfcal.record.recording import Recording

app = typer.Typer()

_RECORD_EXAMPLE = "perfcal record --out calls.csv -- ./app input.dat"

_SHOWN_KERNELS = 10


@app.command("record", epilog=options.example(_RECORD_EXAMPLE))
def record_command(
    program: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    out: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="The table of calls to write.")
    ] = Path("calls.csv"),
    json: options.Json = False,
) -> None:
    """Run a program, and record its BLAS and LAPACK calls.

    The program must be dynamically linked. Its input, output, signals and exit status are passed
    through, and the profile goes to standard error. With --json, so does the program's output.
    If the program succeeds but no table is written, the status is 2.
    """
    from perfcal.record.recording import record_calls

    out = own_output(out, "record")
    recording = record_calls(program, out=out, stdout=sys.__stderr__ if json else None)
    if json:
        print_json(recording)
    elif recording.kernels:
        with redirect_stdout(sys.stderr):
            _print_profile(recording)
    raise typer.Exit(recording.status or (0 if recording.out else 2))


def _print_profile(recording: "Recording") -> None:
    share = format_fraction(recording.blas_seconds / recording.wall_seconds)
    print(
        f"\nBLAS and LAPACK took {share} of the run: {format_seconds(recording.blas_seconds)} "
        f"of {format_seconds(recording.wall_seconds)}, in {counted(recording.count, 'call')}.\n"
    )
    shown, others = recording.kernels[:_SHOWN_KERNELS], recording.kernels[_SHOWN_KERNELS:]
    rows = [
        [
            each.kernel,
            " ".join(f"{flag}={value}" for flag, value in each.variant.items()),
            format_fraction(each.share),
            format_seconds(each.seconds),
            f"{each.count:,}",
            f"{each.shapes:,}",
            " ".join(f"{dim}={size}" for dim, size in each.heaviest.items()),
        ]
        for each in shown
    ]
    print_table(["kernel", "variant", "share", "time", "calls", "shapes", "most time at"], rows)
    if others:
        share = format_fraction(sum(each.share for each in others))
        print(f"and {counted(len(others), 'other variant')}, with {share}")
    if unknown := [each for each in recording.kernels if not each.built_in]:
        distinct = list(dict.fromkeys(each.kernel for each in unknown))
        names = ", ".join(distinct[:_SHOWN_KERNELS])
        if len(distinct) > _SHOWN_KERNELS:
            names += f" and {len(distinct) - _SHOWN_KERNELS} more"
        share = format_fraction(sum(each.share for each in unknown))
        print(f"{share} of that time has no built-in kernel to calibrate: {names}")
    for library in recording.libraries:
        print(f"{format_fraction(library.share)} in {library.version}: {library.path}")
    if startup := recording.startup_seconds:
        print(f"The libraries' start-up took another {format_seconds(startup)}.")
    if out := recording.out:
        print(f"\nWrote {out}. Next: perfcal calibrate --shapes {out} --out DIR")


_SPEEDUP_EXAMPLE = """\
perfcal speedup -- python job.py
perfcal speedup --try OMP_NUM_THREADS=2,4 -- ccx beam
perfcal speedup --check "grep -q converged" --budget 3600 -- mpirun -n 4 ./app input.dat"""


@app.command("speedup", epilog=options.example(_SPEEDUP_EXAMPLE))
def speedup_command(
    program: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    blas: Annotated[
        list[str] | None,
        typer.Option(
            "--blas", metavar="NAME=PATH", help="A library to try besides those found. Repeatable."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option("--keep", metavar="VAR,...", help="Environment variables to leave alone."),
    ] = None,
    try_: Annotated[
        list[str] | None,
        typer.Option(
            "--try", metavar="VAR=A,B", help="A variable of the program's own to try. Repeatable."
        ),
    ] = None,
    check: Annotated[
        str | None,
        typer.Option(
            "--check",
            metavar="COMMAND",
            help="A shell command that must succeed after each run, in place of perfcal's "
            "comparison of the answers. It reads the run's output.",
        ),
    ] = None,
    reset: Annotated[
        str | None,
        typer.Option(
            "--reset",
            metavar="COMMAND",
            help="A shell command that runs before each run, in place of putting files back.",
        ),
    ] = None,
    shared: Annotated[
        bool, typer.Option("--shared", help="Other processes' load is normal here.")
    ] = False,
    budget: options.Budget = DEFAULT_BUDGET,
    out: options.Out = Path("speedup"),
    as_json: options.Json = False,
) -> None:
    """Find the environment variables that make a program faster, by running it many times.

    It tries thread counts, how long idle threads spin, other BLAS libraries and their core types.
    The best setting that gives the same answer is confirmed on fresh runs, and written to
    DIR/env.sh. The program's files end as after one run.
    """
    result = speed_up(
        program,
        blas=options.parse_blas(blas),
        keep=",".join(keep or ()),
        try_=options.parse_pairs(try_, "--try", "VAR=A,B"),
        check=check,
        reset=reset,
        shared=shared,
        budget=budget,
        out=own_output(out, "speedup"),
    )
    if as_json:
        print_json(result)
        return
    print(*result.summary, sep="\n")
    if result.commands:
        print("", *(f"    {line}" for line in result.commands), sep="\n")
    print(f"\nWrote {result.script} and {result.report}")
