"""The commands that measure this machine."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from perfcal.cli import options
from perfcal.cli.output import measuring, print_json, print_table
from perfcal.cli.ranks import own_output
from perfcal.units import format_bytes, format_fraction

app = typer.Typer()

_CALIBRATE_EXAMPLE = """\
perfcal calibrate --out calibrations/mybox
perfcal calibrate --kernels gemm:NN,trsm --precisions d --budget 20 --out calibrations/mybox
perfcal calibrate --kernels my_file.py:fft --out calibrations/mybox
perfcal calibrate --out calibrations/solver -- ./solver input.dat
perfcal calibrate --shapes calls.csv --out calibrations/app
perfcal calibrate --cover "dgemm m=4000 n=4000 k=8" --out calibrations/mybox
perfcal calibrate --kernels mine --command "./prog {n} {bs}" --range n=64:4096 --range bs=16,32"""


@app.command("calibrate", epilog=options.example(_CALIBRATE_EXAMPLE))
def calibrate_command(
    application: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- PROGRAM ARGS...]",
            help="Record this program once, and calibrate its libraries for its calls.",
        ),
    ] = None,
    kernels: options.Kernels = None,
    precisions: Annotated[
        str | None, typer.Option(metavar="s,d,c,z", help="Precisions of families.  [default: s,d]")
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="How long to spend in all.  [default: 60]"),
    ] = None,
    max_size: Annotated[
        int | None,
        typer.Option(metavar="N", help="The greatest dimension.  [default: cpu 1024, cuda 8192]"),
    ] = None,
    workers: options.Workers = None,
    cache: Annotated[
        str | None,
        typer.Option(
            metavar="cold|warm",
            help="Cold tiles of large matrices, or a packed, repeated loop.  [default: cold]",
        ),
    ] = None,
    blas: options.Blas = None,
    cluster: options.Cluster = None,
    threads: Annotated[
        str | None,
        typer.Option(
            metavar="N,...", help="Cores of each CPU worker. Several give cpu, cpu-t2, ..."
        ),
    ] = None,
    shapes: Annotated[
        Path | None,
        typer.Option(metavar="TABLE", help="Follow an application's calls, from perfcal record."),
    ] = None,
    cover: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CALL|TABLE", help="Add calls that the folder extrapolates to. Repeatable."
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="D,...", help="The classes to --cover.  [default: all]")
    ] = None,
    ranges: Annotated[
        list[str] | None,
        typer.Option(
            "--range", metavar="DIM=SIZES", help="Such as n=64:4096 or bs=16,32,64. Repeatable."
        ),
    ] = None,
    program: options.Command = None,
    time_pattern: options.TimePattern = None,
    label: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Saved with the calibration, such as a commit."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Seed of all random choices.  [default: 0]")
    ] = None,
    target_error: Annotated[
        float | None,
        typer.Option(metavar="X", help="Stop early at this median error (0.03 is 3%)."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with an interrupted calibration.")
    ] = False,
    no_report: Annotated[bool, typer.Option("--no-report", help="Write no HTML report.")] = False,
    out: options.Out = Path("calibrations/local"),
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Time kernels on this machine, fit cost models, and write model files.

    By default: gemm, trsm, syrk, potrf and the QR kernels, on the CPU and on every GPU. Exits with
    1 if a kernel crashed, hung or computed a wrong result.
    """
    from perfcal.calibration.commands import calibrate

    if cluster is None:
        out = own_output(out, "calibrate")
    with measuring(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no new model of ")  # the summary merges these
        model = calibrate(
            out=out,
            kernels=kernels,
            precisions=precisions,
            budget=budget,
            max_size=max_size,
            workers=options.parse_workers(workers),
            cache=cache,
            blas=options.parse_blas(blas),
            cluster=cluster,
            threads=_thread_counts(threads),
            shapes=shapes,
            range=options.parse_pairs(ranges, "--range", "DIM=SIZES, such as n=64:4096") or None,
            command=program,
            time_pattern=time_pattern,
            label=label,
            seed=seed,
            target_error=target_error,
            resume=resume,
            report=not no_report,
            program=application or None,
            cover=cover or None,
            device=device,
        )

    from perfcal.calibration.results import UNUSABLE
    from perfcal.cli.summary import print_calibration

    print_calibration(model, out, as_json=as_json, verbose=verbose)
    if broken := [each for each in model.failed if each.code != UNUSABLE]:
        names = ", ".join(dict.fromkeys(f"{each.kernel} on {each.device}" for each in broken))
        print(f"error: {names} failed; the other models are published", file=sys.stderr)
        raise typer.Exit(1)


def _thread_counts(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(count) for count in text.split(",")]
    except ValueError:
        raise typer.BadParameter(
            f"expected N or N,N,..., got {text!r}", param_hint="--threads"
        ) from None


_VALIDATE_EXAMPLE = "perfcal validate calibrations/mybox --budget 10 --fail-above 0.1"

_COLUMNS = ("error", "error p95", "noise floor", "shape error", "in interval")
_MEANINGS = {
    "slower": "every shape takes longer by about one ratio. Look for other load or a lower clock.",
    "faster": "every shape takes less by about one ratio. The calibration may have met other load.",
    "wrong shape": "no one ratio explains the error. Calibrate again, with a larger --budget.",
}


@app.command("validate", epilog=options.example(_VALIDATE_EXAMPLE))
def validate_command(
    model: options.ModelArgument,
    budget: options.Budget = 15,
    fail_above: options.FailAbove = None,
    kernels: options.Kernels = None,
    workers: options.Workers = None,
    blas: options.Blas = None,
    seed: options.Seed = 0,
    program: options.Command = None,
    time_pattern: options.TimePattern = None,
    as_json: options.Json = False,
) -> None:
    """Time fresh shapes against a model.

    Tells a machine that is uniformly slower now from a model of the wrong shape. --fail-above
    applies to each median error. A kernel that fails always gives the status 1.
    """
    from perfcal.calibration.commands import validate

    with measuring():
        results = validate(
            model,
            budget=budget,
            kernels=kernels,
            workers=options.parse_workers(workers),
            blas=options.parse_blas(blas),
            seed=seed,
            command=program,
            time_pattern=time_pattern,
        )

    detailed = len({(each.kernel, each.device) for each in results}) < len(results)
    labels = [
        " ".join([each.kernel, *(f"{flag}={v}" for flag, v in each.variant.items() if detailed)])
        for each in results
    ]
    if as_json:
        print_json(results)
    else:
        rows = []
        for label, each in zip(labels, results, strict=True):
            parts = each.median_error, each.p95_error, each.noise, each.shape_error, each.coverage
            cells = *map(format_fraction, parts), f"{each.ratio:.2f}", each.verdict
            if each.failure:
                cells = *("-" for _ in cells[1:]), each.verdict
            rows.append((label, each.device, each.shapes, *cells))
        print_table(("kernel", "device", "shapes", *_COLUMNS, "ratio", "verdict"), rows)
        print("\nRatio is measured over predicted time; shape error is the error left after it.")
        for verdict, meaning in _MEANINGS.items():
            if any(each.verdict == verdict for each in results):
                print(f"{verdict.capitalize()}: {meaning}")
    over = [
        f"{label} on {each.device} ({format_fraction(each.median_error)})"
        for label, each in zip(labels, results, strict=True)
        if fail_above is not None and not each.failure and each.median_error > fail_above
    ]
    if over:
        print(
            f"median error above {format_fraction(fail_above)}: {', '.join(over)}", file=sys.stderr
        )
    for label, each in zip(labels, results, strict=True):
        if each.failure:
            print(f"error: {label} on {each.device} failed: {each.failure}", file=sys.stderr)
    if over or any(each.failure for each in results):
        raise typer.Exit(1)


_DEVICES_EXAMPLE = """\
perfcal devices
perfcal devices --blas ref=libblas.so.3 --json"""


@app.command("devices", epilog=options.example(_DEVICES_EXAMPLE))
def devices_command(
    workers: options.Workers = None,
    blas: options.Blas = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """List the device classes and workers that perfcal would use, and the BLAS libraries here."""
    from perfcal.calibration.devices import list_devices

    classes = list_devices(
        workers=options.parse_workers(workers),
        blas=options.parse_blas(blas),
        threads=1 if threads is None else threads,
    )
    if as_json:
        print_json(classes)
        return
    rows = [
        (
            each.device,
            each.workers,
            each.hardware,
            each.library,
            ",".join(map(str, each.cpus)) or "any",
            format_bytes(each.memory_bytes),
        )
        for each in classes
    ]
    print_table(("device", "workers", "hardware", "library", "CPUs", "usable memory"), rows)
    if libraries := [
        (lib.name, lib.source, lib.path) for each in classes for lib in each.installed
    ]:
        print()
        print_table(("installed library", "source", "path"), libraries)
