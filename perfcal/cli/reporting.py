"""The commands that compare and show calibrations."""

import enum
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import perfcal
from perfcal.cli import options
from perfcal.cli.output import print_json, print_table, print_warnings

if TYPE_CHECKING:
    from perfcal.comparison.results import Comparison

app = typer.Typer()

_COMPARE_EXAMPLE = """\
perfcal compare calibrations/before calibrations/after --fail-above 10%
perfcal compare calibrations/programs --values build=old,new --fail-above 10%
perfcal compare calibrations/mybox --devices cpu,cpu-blis --shapes calls.csv --out reports/blis
perfcal compare --history calibrations/nightly --trend --out reports/trend"""


class Format(enum.StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"


@app.command("compare", epilog=options.example(_COMPARE_EXAMPLE))
def compare_command(
    models: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="MODEL",
            help="Calibrations, each compared with the first. One alone: its device classes.",
            show_default=False,
        ),
    ] = None,
    history: Annotated[
        Path | None,
        typer.Option(
            "--history",
            metavar="DIR",
            help="Take the calibrations in DIR by date, and judge the newest.",
        ),
    ] = None,
    devices: Annotated[
        str,
        typer.Option(
            "--devices",
            metavar="OLD,NEW",
            help="Device classes to compare: of one calibration, or one of each.",
            show_default=False,
        ),
    ] = "",
    values: Annotated[
        str | None,
        typer.Option(
            "--values",
            metavar="NAME=OLD,NEW",
            help="Values of a choice to compare, within one calibration.",
        ),
    ] = None,
    out: options.OptionalOut = None,
    figures: options.Figures = "",
    fail_above: options.FailAbove = None,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict",
            help="With --fail-above, also fail on what is not compared or may be past X.",
        ),
    ] = False,
    baseline: Annotated[
        int | None,
        typer.Option(
            "--baseline",
            metavar="N",
            help="Pool N calibrations as the old side: 1, or 3 with --history.",
        ),
    ] = None,
    same_speed: Annotated[
        bool, typer.Option("--same-speed", help="Take out the change in the machine's own speed.")
    ] = False,
    trend: Annotated[
        bool, typer.Option("--trend", help="Find lasting changes in a series, oldest first.")
    ] = False,
    shapes: Annotated[
        Path | None,
        typer.Option("--shapes", metavar="TABLE", help="Weigh by this table of calls."),
    ] = None,
    form: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="How to print the tables.")
    ] = Format.TEXT,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Show which kernels got slower or faster, where, and what else differs."""
    from perfcal.comparison import text

    if strict and fail_above is None:
        raise typer.BadParameter("it needs a limit; add --fail-above X", param_hint="--strict")
    comparison = perfcal.compare(
        *models or (),
        devices=options.split_list(devices),
        values=values,
        fail_above=fail_above,
        out=out,
        figures=options.split_list(figures),
        shapes=shapes,
        baseline=baseline,
        trend=trend,
        strict=strict,
        history=history,
        same_speed=same_speed,
    )
    if as_json:
        print_json(comparison.changes)
        if fail_above is None:
            print_warnings(text.failures(comparison, verbose=verbose))
        # The list has no place for what is missing from it.
        print_warnings(text.omissions(comparison, verbose=verbose))
    elif form is Format.MARKDOWN:
        print(text.markdown(comparison, verbose=verbose))
    else:
        _print_text(comparison, verbose)
    if out is not None:
        print(f"Wrote {out / 'index.html'}", file=sys.stderr)
    if fail_above is not None and (causes := comparison.gate(fail_above)):
        for cause in causes:
            print(f"failed: {cause}", file=sys.stderr)
        raise typer.Exit(1)


def _print_text(comparison: "Comparison", verbose: bool) -> None:
    from perfcal.comparison import text

    print(text.headline(comparison), *text.failures(comparison, verbose=verbose), sep="\n- ")
    for table in text.tables(comparison, verbose=verbose):
        print(f"\n{table.title}")
        print_table(table.columns, table.rows)
    if remarks := text.remarks(comparison, verbose=verbose):
        print("", *remarks, sep="\n- ")


_REPORT_EXAMPLE = """\
perfcal report calibrations/mybox --out reports/mybox --figures png,pdf
perfcal report real.json --simulated simulated.json --out reports/run"""


class _FigureCounter:
    """Says on stderr how far the page is, once in a while, so that a short report says nothing."""

    PERIOD_SECONDS = 2.0

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, drawn: int, count: int) -> None:
        if time.monotonic() - self._last >= self.PERIOD_SECONDS:
            print(f"Drew {drawn} of {count} figures", file=sys.stderr)
            self._last = time.monotonic()


@app.command("report", epilog=options.example(_REPORT_EXAMPLE))
def report_command(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL|TRACE",
            help="A calibration folder, a model.json, a generated_model.h, a run's trace, or "
            "StarPU's tasks.rec.",
        ),
    ],
    out: options.Out,
    figures: options.Figures = "",
    simulated: Annotated[
        Path | None,
        typer.Option(metavar="TRACE", help="The trace of the run's simulation, to show beside it."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a self-contained page about a calibration or a run."""
    formats = options.split_list(figures)
    page = perfcal.write_report(
        source, out=out, figures=formats, simulated=simulated, progress=_FigureCounter()
    )
    if as_json:
        print_json({"page": page})
    else:
        print(f"Wrote {page}")


_PLOT_EXAMPLE = "perfcal plot calibrations/mybox rate --kernel dgemm --out dgemm.pdf"

_FIGURES = (
    "rate: GFlop/s against size. accuracy: predicted against measured time. errors: the error at "
    "each shape. winners: the fastest device at each shape. winners-with-transfers: the same, with "
    "copies to and from the host. choices: the time against a choice. best: the best choice "
    "against size. transfers: each link's bandwidth. drift: the machine's speed over time."
)


@app.command("plot", epilog=options.example(_PLOT_EXAMPLE))
def plot_command(
    model: options.ModelArgument,
    out: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="The .png, .svg or .pdf file to write.")
    ],
    figure: Annotated[str, typer.Argument(metavar="[FIGURE]", help=_FIGURES)] = "rate",
    kernel: options.Kernel = None,
    device: options.Device = None,
    variant: Annotated[
        str,
        typer.Option(
            "--variant",
            metavar="FLAG=VALUE,...",
            help="Another variant than the main one: transb=N.",
            show_default=False,
        ),
    ] = "",
    as_json: options.Json = False,
) -> None:
    """Write one figure of a calibration."""
    flags = options.parse_pairs(options.split_list(variant), "--variant", "FLAG=VALUE")
    perfcal.plot(model, figure, kernel=kernel, device=device, variant=flags, out=out)
    if as_json:
        print_json({"figure": out})
    else:
        print(f"Wrote {out}")
