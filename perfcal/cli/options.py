"""Arguments and options that several commands share, so that they mean the same in each."""

import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from perfcal.cli.output import reserve_stdout

_MODEL_HELP = "A calibration folder, a model.json or a generated_model.h."

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
ModelOption = Annotated[Path | None, typer.Option("--model", metavar="MODEL", help=_MODEL_HELP)]
Json = Annotated[
    bool,
    typer.Option("--json", callback=reserve_stdout, help="Print one JSON value and nothing else."),
]
Verbose = Annotated[
    bool, typer.Option("--verbose", help="Print every row, polynomial and warning.")
]
Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write to.")]
OptionalOut = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="The folder to write to.")
]
Seed = Annotated[
    int, typer.Option("--seed", min=0, metavar="N", help="Seed of all random choices.")
]
Kernel = Annotated[
    str | None, typer.Option("--kernel", metavar="K", help="A kernel, such as dgemm.")
]
Device = Annotated[
    str | None, typer.Option("--device", metavar="D", help="A device class, such as cpu or cuda.")
]
Workers = Annotated[
    str | None,
    typer.Option(
        "--workers", metavar="CLASS=N,...", help="Workers of each device class: cpu=2,cuda=1."
    ),
]
Blas = Annotated[
    list[str] | None,
    typer.Option(
        "--blas",
        metavar="NAME=PATH",
        help="Add the device class cpu-NAME, which calls this BLAS library. Repeatable.",
    ),
]
Cluster = Annotated[
    str | None,
    typer.Option(
        "--cluster",
        metavar="ADDRESS",
        help="Use the nodes of a Dask cluster: tcp://HOST:8786, a scheduler file, or local:N. "
        "ADDRESS,nodes=8 waits for 8 workers.",
    ),
]
Threads = Annotated[
    int | None,
    typer.Option("--threads", metavar="N", help="Cores of each CPU worker, for one BLAS call."),
]
Kernels = Annotated[
    list[str] | None,
    typer.Option(
        "--kernels",
        metavar="K,...",
        help="Such as gemm, dtrsm, gemm:NN, gemm:transa=T, trsm:all, all, or my_file.py:fft.",
    ),
]
Command = Annotated[
    str | None,
    typer.Option(
        "--command",
        metavar='"PROGRAM {n}"',
        help="The kernel is this program, run without a shell. It prints a line like time_us=7.1.",
    ),
]
TimePattern = Annotated[
    str | None,
    typer.Option(
        "--time-pattern",
        metavar="REGEX",
        help='Finds the time in the output of --command, such as "Elapsed: (.+) us".',
    ),
]
Budget = Annotated[
    float, typer.Option("--budget", metavar="SECONDS", help="How long to spend in all.")
]


def _parse_limit(text: str) -> float:
    from perfcal.significance import Limit

    try:
        return Limit(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


FailAbove = Annotated[
    float | None,
    typer.Option(
        "--fail-above",
        parser=_parse_limit,
        metavar="X",
        help="Exit with 1 past this limit: 10%, or 0.1.",
    ),
]
Figures = Annotated[
    str,
    typer.Option(
        "--figures",
        metavar="png,svg,pdf",
        help="Also write each figure to DIR/figures in these formats.",
        show_default=False,
    ),
]
Workload = Annotated[
    str, typer.Argument(metavar="WORKLOAD", help="gemm, cholesky, qr, sparse or sparse-ldlt.")
]
Matrix = Annotated[
    Path | None,
    typer.Argument(metavar="[MATRIX]", help="For sparse: a Matrix Market or Harwell-Boeing file."),
]
SimulatedName = Annotated[
    str,
    typer.Argument(metavar="WORKLOAD", help="gemm, cholesky, qr, sparse, sparse-ldlt or graph."),
]
MatrixOrGraph = Annotated[
    Path | None,
    typer.Argument(
        metavar="[FILE]",
        help="For sparse: a Matrix Market or Harwell-Boeing file. For graph: StarPU's tasks.rec, "
        "StarVZ's table of tasks, a trace, or JSON.",
    ),
]
With = Annotated[
    str | None,
    typer.Option(
        "--with",
        metavar="CALIBRATION[:CLASS]",
        help="Add that calibration's GPU class and its links, for this command only.",
    ),
]
GpuLink = Annotated[
    str | None,
    typer.Option(
        "--link",
        metavar="RATE[,LATENCY]",
        help="Each GPU's link to the host: 12GB/s,10us. The latency is 20us if left out.",
    ),
]
TaskOverhead = Annotated[
    str | None,
    typer.Option(
        "--task-overhead",
        metavar="TIME",
        help="What each task costs its worker, such as 2us, in place of Python's overhead.  "
        "[default: 0 for a foreign graph]",
    ),
]
Size = Annotated[int | None, typer.Option("--size", metavar="N", help="The order of the matrix.")]
Columns = Annotated[
    int | None,
    typer.Option("--columns", metavar="N", help="For qr: the columns, with --size as the rows."),
]
Tile = Annotated[
    int | None,
    typer.Option("--tile", metavar="B", help="The order of a tile.  [default: by simulation]"),
]
Tiles = Annotated[
    str | None, typer.Option("--tiles", metavar="B,...", help="Tile sizes, such as 320,960.")
]
Precision = Annotated[
    str, typer.Option("--precision", metavar="s|d|c|z", help="Real or complex, single or double.")
]
Policy = Annotated[
    str | None,
    typer.Option(
        "--policy",
        metavar="P",
        help="eager, ws, dm, dmda, dmdas or plan, in the Python scheduler.  "
        "[default: the native executor where it can serve, and else dmdas]",
    ),
]
Trace = Annotated[
    Path | None, typer.Option("--trace", metavar="FILE", help="Write a trace that Perfetto opens.")
]


def split_list(text: str) -> list[str]:
    """The items of `a,b,c`."""
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_pairs(items: list[str] | None, option: str, form: str) -> dict[str, str]:
    """A mapping from items such as `name=value`."""
    pairs: dict[str, str] = {}
    for item in items or ():
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value:
            raise typer.BadParameter(f"expected {form}, got {item!r}", param_hint=option)
        if name in pairs:
            raise typer.BadParameter(f"{name!r} is given twice", param_hint=option)
        pairs[name] = value
    return pairs


def parse_workers(text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    pairs = parse_pairs(split_list(text), "--workers", "CLASS=N, such as cpu=2")
    for device, count in pairs.items():
        if not count.isdecimal():
            message = f"{device} needs a whole number of workers, got {count!r}"
            raise typer.BadParameter(message, param_hint="--workers")
    return {device: int(count) for device, count in pairs.items()}


def parse_worker_lists(text: str | None) -> dict[str, int | list[int]] | None:
    """As `parse_workers`, where a class may have several numbers: `cpu=8,16,cuda=4`."""
    if text is None:
        return None
    items: list[str] = []
    further = defaultdict[int, list[int]](list)
    for item in split_list(text):
        if items and item.isdecimal() and len(item) < 10:
            further[len(items) - 1].append(int(item))
        else:
            items.append(item)
    firsts = parse_workers(",".join(items)) or {}
    return {
        name: [count, *further[at]] if further[at] else count
        for at, (name, count) in enumerate(firsts.items())
    }


def parse_tiles(text: str | None) -> list[int]:
    sizes = split_list(text or "")
    if not all(size.isdecimal() and len(size) < 10 for size in sizes):
        message = f"expected sizes such as 320,960, got {text!r}"
        raise typer.BadParameter(message, param_hint="--tiles")
    return [int(size) for size in sizes]


def parse_blas(items: list[str] | None) -> dict[str, str] | None:
    return parse_pairs(items, "--blas", "NAME=PATH") or None


def example(lines: str) -> str:
    """The end of a command's help. A paragraph that opens with \\b keeps its line breaks."""
    return "\b\nExample:\n" + textwrap.indent(lines, "  ")
