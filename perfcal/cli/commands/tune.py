from typing import Annotated

import typer

from perfcal.cli import options
from perfcal.cli.output import print_json, print_table
from perfcal.units import format_seconds

EXAMPLE = """\
perfcal tune cholesky --size 8000 --model calibrations/mybox
perfcal tune gemm --size 4096 --tiles 256,512,1024 --confirm 2"""

_BAR = 30


def command(
    workload: options.Workload,
    matrix: options.Matrix = None,
    size: options.Size = None,
    columns: options.Columns = None,
    tiles: options.Tiles = None,
    precision: options.Precision = "d",
    model: options.ModelOption = None,
    policy: options.Policy = None,
    workers: options.Workers = None,
    blas: options.Blas = None,
    confirm: Annotated[
        int,
        typer.Option("--confirm", min=0, metavar="N", help="Run the best N for real, and choose."),
    ] = 0,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Find the best tile size and policy by simulation, and show the curve."""
    from perfcal.workloads.tune import tune

    best = tune(
        workload,
        matrix,
        size=size,
        columns=columns,
        tiles=options.parse_tiles(tiles),
        precision=precision,
        model=model,
        policy=policy,
        workers=options.parse_workers(workers),
        blas=options.parse_blas(blas),
        confirm=confirm,
        seed=seed,
    )
    if as_json:
        print_json(best)
        return
    least = min(trial.seconds for trial in best.trials)
    rows = [
        (
            trial.tile,
            trial.policy,
            trial.tasks,
            format_seconds(trial.seconds),
            *([format_seconds(trial.measured_seconds)] if confirm else []),
            "#" * round(_BAR * least / (trial.seconds or 1)),
        )
        for trial in best.trials
    ]
    measured = ["measured"] if confirm else []
    print_table(("tile", "policy", "tasks", "simulated", *measured, "speed"), rows)
    seconds = format_seconds(best.measured_seconds or best.seconds)
    print(f"\nBest: --tile {best.tile} --policy {best.policy} ({seconds})")
