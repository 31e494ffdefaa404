import sys

import typer

from perfcal.cli import options
from perfcal.cli.output import print_json, print_table
from perfcal.units import format_bytes, format_seconds

EXAMPLE = """\
perfcal run cholesky --size 4096 --model calibrations/mybox
perfcal run gemm --size 2000 --tile 500 --precision z --workers cpu=2 --trace gemm.json
perfcal run qr --size 100000 --columns 256"""


def command(
    workload: options.Workload,
    matrix: options.Matrix = None,
    size: options.Size = None,
    columns: options.Columns = None,
    tile: options.Tile = None,
    precision: options.Precision = "d",
    model: options.ModelOption = None,
    policy: options.Policy = None,
    workers: options.Workers = None,
    blas: options.Blas = None,
    cluster: options.Cluster = None,
    trace: options.Trace = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Run a tiled workload, check its result, and print predicted and measured time.

    Exits with 1 if the residual is too large.
    """
    from perfcal.workloads.run import run

    done = run(
        workload,
        matrix,
        size=size,
        columns=columns,
        tile=tile,
        precision=precision,
        model=model,
        policy=policy,
        workers=options.parse_workers(workers),
        blas=options.parse_blas(blas),
        cluster=cluster,
        trace=trace,
        seed=seed,
    )
    if as_json:
        print_json(done)
    else:
        predicted = done.predicted_seconds
        print(
            f"{done.workload}, {done.shape[0]} x {done.shape[1]}, precision {done.precision}, "
            f"tile {done.tile}, policy {done.policy}\n"
            f"Measured:  {format_seconds(done.seconds)} ({done.gflops:.1f} GFlop/s)\n"
            f"Predicted: {'no model' if predicted is None else format_seconds(predicted)}\n"
            f"Residual:  {done.residual:.1e}\n"
            f"Moved:     {format_bytes(done.bytes_moved)}\n"
        )
        rows = [(device, count, done.tasks[device]) for device, count in done.workers.items()]
        print_table(("device", "workers", "tasks"), rows)
    if not done.passed:
        message = f"the residual {done.residual:.1e} is above the {done.tolerance:.1e} allowed"
        print(f"error: {message}, so the result is wrong", file=sys.stderr)
        raise typer.Exit(1)
