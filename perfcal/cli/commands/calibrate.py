from pathlib import Path
from typing import Annotated

import typer

from perfcal.cli import options
from perfcal.cli.output import measuring

EXAMPLE = """\
perfcal calibrate --out calibrations/mybox
perfcal calibrate --kernels gemm:NN,trsm --precisions d --budget 20 --out calibrations/mybox
perfcal calibrate --kernels my_file.py:fft --out calibrations/mybox"""


def command(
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
    threads: options.Threads = None,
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
) -> None:
    """Time kernels on this machine, fit cost models, and write model files.

    By default: gemm, trsm, syrk and potrf, on the CPU and on every GPU.
    """
    from perfcal.calibration.commands import calibrate
    from perfcal.cli.summary import print_summaries

    with measuring(as_json):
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
            threads=threads,
            seed=seed,
            target_error=target_error,
            resume=resume,
            report=not no_report,
        )

    from perfcal.fit.summary import summarise

    print_summaries(summarise(model.measured), as_json)
    if not as_json:
        if model.nodes:
            from perfcal.cli.summary import print_nodes

            print_nodes(model.nodes)
        print(f"Models: {out}" + (f"\nReport: {model.report}" if model.report else ""))
