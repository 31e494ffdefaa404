"""The commands that read other programs' timings and models, and write models for them."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perfcal.cli import options
from perfcal.cli.output import print_json, warnings_last
from perfcal.units import counted, format_bytes, format_seconds

if TYPE_CHECKING:
    from perfcal_runtime.models.schema import Link

app = typer.Typer()

_FIT_EXAMPLE = """\
perfcal fit timings.csv --kernel sgemm --device cuda --out calibrations/v100
perfcal fit transfers.csv --link host,cuda0 --out calibrations/v100"""


@app.command("fit", epilog=options.example(_FIT_EXAMPLE))
def fit_command(
    tables: Annotated[
        list[Path],
        typer.Argument(metavar="TABLE...", help="Tables with the dimensions and the time."),
    ],
    out: options.Out,
    kernel: options.Kernel = None,
    device: options.Device = None,
    dims: Annotated[
        str,
        typer.Option(
            "--dims", metavar="NAME,...", help="The columns that are a kernel of your own's sizes."
        ),
    ] = "",
    time: Annotated[
        str | None,
        typer.Option(
            "--time",
            metavar="COLUMN:UNIT",
            help="Where the time is: Runtime:ms, or total/calls:s for the time of several calls.",
        ),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            "--columns",
            metavar="NAME=COLUMN,...",
            help="Which column holds which of perfcal's names: batch=B,k=N.",
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option("--where", metavar="COLUMN=VALUE", help="Keep only these rows. Repeatable."),
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option("--by", metavar="COLUMN,...", help="Fit a variant for each value."),
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Keep only the quickest row of each shape.")
    ] = False,
    terms: Annotated[
        str,
        typer.Option("--terms", metavar="TERM,...", help='The leading terms, such as "n*n/p,p".'),
    ] = "",
    header: Annotated[
        str,
        typer.Option("--header", metavar="NAME,...", help="The columns of a table with no header."),
    ] = "",
    link: Annotated[
        str | None,
        typer.Option(
            "--link", metavar="FROM,TO", help="The table has bytes and a time: fit this link."
        ),
    ] = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Fit models to timings taken elsewhere.

    A table is text, JSON, Parquet or an Excel workbook, with the kernel, the device, the
    dimensions, any flags, and a time such as time_ms. --kernel and --device stand in for missing
    columns. Where a table is unclear, the message gives the option to add.
    """
    from perfcal.calibration.tables import fit_tables
    from perfcal.cli.summary import print_summaries
    from perfcal.report.summary import verdict_sentence

    kept: dict[str, list[str]] = {}
    for column, value in _pairs(where or [], "--where", "COLUMN=VALUE"):
        kept.setdefault(column, []).append(value)
    renamed = _pairs(options.split_list(",".join(columns or ())), "--columns", "NAME=COLUMN")
    if len(dict(renamed)) < len(renamed):
        raise typer.BadParameter("a name is given twice", param_hint="--columns")
    with warnings_last(verbose):
        fitted = fit_tables(
            tables,
            out=out,
            kernel=kernel,
            device=device,
            dims=options.split_list(dims),
            time=time,
            columns=dict(renamed),
            where=kept,
            by=options.split_list(",".join(by or ())),
            best=best,
            terms=terms,
            header=[header] if header else (),
            link=link,
        )
        if fitted.link:
            (print_json if json else _print_link)(fitted.link)
            return
        if not json:
            print(
                verdict_sentence(fitted.model.file.entries, fitted.model.file.failures), end="\n\n"
            )
        print_summaries(fitted.summaries, fitted.model, json, polynomials=verbose, verbose=verbose)


def _print_link(link: "Link") -> None:
    (least, _), (most, _) = link.points[0], link.points[-1]
    print(
        f"The link from {link.source} to {link.target} has {format_bytes(link.bandwidth)}/s and a "
        f"latency of {format_seconds(link.latency)}, by {counted(len(link.points), 'size')} from "
        f"{format_bytes(least)} to {format_bytes(most)}."
    )


def _pairs(items: list[str], option: str, form: str) -> list[tuple[str, str]]:
    """The two sides of items such as `name=value`. The value may be empty."""
    pairs = []
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if not name or not equals:
            raise typer.BadParameter(f"expected {form}, got {item!r}", param_hint=option)
        pairs.append((name, value))
    return pairs


_IMPORT_EXAMPLE = "perfcal import ~/.starpu/sampling --host node1 --out calibrations/node1"


@app.command("import", epilog=options.example(_IMPORT_EXAMPLE))
def import_command(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A file or a folder.")],
    out: options.Out,
    host: Annotated[
        str | None, typer.Option("--host", metavar="H", help="StarPU: the host to read.")
    ] = None,
    symbols: Annotated[
        str,
        typer.Option(
            "--symbols", metavar="NAME=KERNEL,...", help="StarPU: the kernels of your own symbols."
        ),
    ] = "",
    device: Annotated[
        str | None,
        typer.Option("--device", metavar="D", help="PaStiX: the device that the file describes."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Make a calibration of StarPU's or PaStiX's models.

    PATH is a StarPU sampling folder or codelet file, an old generated_model.h, or PaStiX's perf.h,
    model CSV or raw log.
    """
    from perfcal.cli.summary import print_summaries
    from perfcal.formats.importing import import_model

    own = options.parse_pairs(options.split_list(symbols), "--symbols", "NAME=KERNEL")
    done = import_model(path, out=out, host=host, symbols=own, device=device)
    file = done.model.file
    if json:
        found = {"format": done.format, "devices": file.devices, "read": done.read}
        print_json(found | {"left_out": done.left_out, "suspect": done.suspect})
    else:
        print_summaries(done.read, done.model, as_json=False)
        workers = ", ".join(f"{device.workers} {device.name}" for device in file.devices)
        print(f"Imported from {done.format} into {out}: {workers}; {len(file.links)} links.")
    for label, remarks in (("left out", done.left_out), ("warning", done.suspect)):
        for remark in remarks:
            print(f"{label}: {remark}", file=sys.stderr)


_EXPORT_EXAMPLE = """\
perfcal export calibrations/mybox --format c --out src
perfcal export calibrations/mybox --format starpu --tiles 320,960 --out sampling"""


@app.command("export", epilog=options.example(_EXPORT_EXAMPLE))
def export_command(
    model: options.ModelArgument,
    format: Annotated[
        str,
        typer.Option("--format", metavar="c|fortran|python|starpu|pastix", help="What to write."),
    ],
    out: options.Out,
    device: Annotated[
        str | None,
        typer.Option(
            "--device", metavar="D", help="Export this class alone among the CPU or GPU classes."
        ),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            "--precision",
            metavar="s|d|c|z",
            help="C, PaStiX: the precision that the classic macros and perf.h describe.",
        ),
    ] = None,
    shapes: Annotated[
        Path | None,
        typer.Option(
            "--shapes", metavar="TABLE", help="C, PaStiX: fit the formulas to these calls."
        ),
    ] = None,
    trsm_order: Annotated[
        str | None,
        typer.Option(
            "--trsm-order",
            metavar="rows|triangle",
            help="C: what i is in the macros' trsm formula. Default: triangle.",
        ),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            "--host",
            metavar="H",
            help="StarPU: the host in the files' names. Default: $STARPU_HOSTNAME, or this one.",
        ),
    ] = None,
    tiles: options.Tiles = None,
    symbols: Annotated[
        str | None,
        typer.Option(
            "--symbols",
            metavar="SET|NAME=KERNEL,...",
            help="StarPU: cholesky (the default), chameleon, or your own symbols.",
        ),
    ] = None,
    prefix: Annotated[
        str | None,
        typer.Option("--prefix", metavar="NAME", help="Start every generated name with this."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    json: options.Json = False,
) -> None:
    """Write a model as a C header, a Fortran or Python module, or files for StarPU or PaStiX."""
    from perfcal.formats.export import export_model

    own = options.split_list(symbols) if symbols and "=" in symbols else None
    exported = export_model(
        model,
        format=format,
        out=out,
        device=device,
        precision=precision,
        shapes=shapes,
        trsm_order=trsm_order,
        host=host,
        tiles=options.parse_tiles(tiles),
        symbols=options.parse_pairs(own, "--symbols", "NAME=KERNEL") or symbols,
        prefix=prefix,
        force=force,
    )
    if json:
        print_json(exported)
    else:
        print(*exported.notes, *(f"Wrote {path}" for path in exported.files), sep="\n")
