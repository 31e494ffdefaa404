import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import perfcal
from perfcal.cli import options
from perfcal.cli.output import print_json

EXAMPLE = """\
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


def command(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL|TRACE",
            help="A calibration folder, a model.json, a generated_model.h, or a run's trace.",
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
