from typing import Annotated

import typer

from perfcal.cli import options
from perfcal.cli.output import print_json, print_table
from perfcal.units import format_bytes, format_fraction, format_seconds

EXAMPLE = """\
perfcal simulate cholesky --size 30000 --model calibrations/mybox
perfcal simulate qr --size 20000 --model calibrations/mybox --workers cpu=30,cuda=2 --noise"""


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
    noise: Annotated[
        bool, typer.Option("--noise", help="Scatter durations as measured, for an interval.")
    ] = False,
    runs: Annotated[
        int, typer.Option("--runs", min=1, metavar="N", help="How many runs --noise makes.")
    ] = 21,
    trace: options.Trace = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Predict a run from a calibration alone, beside the time that no schedule can beat."""
    from perfcal.workloads.simulate import simulate

    done = simulate(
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
        noise=noise,
        runs=runs,
        trace=trace,
        seed=seed,
    )
    if as_json:
        print_json(done)
        return
    interval = f", 90% in {format_seconds(done.low)} to {format_seconds(done.high)}"
    print(
        f"{done.workload}, {done.shape[0]} x {done.shape[1]}, precision {done.precision}, "
        f"tile {done.tile}, policy {done.policy}\n"
        f"Simulated:   {format_seconds(done.seconds)} ({done.gflops:.1f} GFlop/s)"
        f"{'' if done.low is None else interval}\n"
        f"Lower bound: {format_seconds(done.lower_bound_seconds)}, set by the {done.limited_by} "
        f"(critical path {format_seconds(done.critical_path_seconds)}, "
        f"area {format_seconds(done.area_seconds)})\n"
        f"Moved:       {format_bytes(done.bytes_moved)}\n"
    )
    idle = iter(done.idle_seconds.values())
    rows = [
        (device, count, done.tasks[device], sum(next(idle) for _ in range(count)) / count)
        for device, count in done.workers.items()
    ]
    print_table(
        ("device", "workers", "tasks", "idle"),
        [(*row, format_fraction(seconds / (done.seconds or 1))) for *row, seconds in rows],
    )
