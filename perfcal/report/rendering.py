"""Rendering figures as embedded pictures and as files, and pages from their templates."""

from __future__ import annotations

import base64
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from perfcal.prediction import space
from perfcal.report import style
from perfcal.report.page import INDEX, PAGE
from perfcal.report.totals import share_text
from perfcal.units import format_bytes, format_fraction
from perfcal_runtime.errors import InputError
from perfcal_runtime.publishing import FileKind, write_files

FILE_DPI = 300
_DPI, _LEAST_DPI = 168, 96
#: Up to this many pictures are sharp on a dense screen; more share the same number of bytes.
_SHARP_PICTURES = 130

_FIGURE_CREDIT = "perfcal, with Matplotlib"
_FIGURE = FileKind("a figure", rb"(?:\x89PNG|<\?xml|%PDF).*" + _FIGURE_CREDIT.encode())

FORMATS = ("png", "svg", "pdf")
#: Inches. Three of these fill a row of a page, and one fills a telephone or a paper's column.
PANEL = (3.9, 3.1)
BANNER = (11.5, 2.4)
_STYLE = {
    "font.size": 9,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "text.color": style.INK,
    "axes.labelcolor": style.INK,
    "axes.edgecolor": style.MUTED,
    "xtick.color": style.MUTED,
    "ytick.color": style.MUTED,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.fonttype": "none",
}


@dataclass(frozen=True)
class Drawing:
    """A figure that has not been drawn yet."""

    name: str
    caption: str
    draw: Callable[[Axes], object]
    size: tuple[float, float] = PANEL

    def figure(self) -> Figure:
        figure = Figure(figsize=self.size)
        FigureCanvasAgg(figure)
        ax = figure.add_subplot()
        self.draw(ax)
        if self.size == PANEL:
            _lay_out_panel(figure, ax)
        elif figure.get_layout_engine() is None:
            figure.tight_layout(pad=0.6)
        return figure


def _lay_out_panel(figure: Figure, ax: Axes) -> None:
    """Set the margins by rule, since measuring every label takes as long as drawing it."""
    width, height = PANEL
    ticks = ax.yaxis.get_major_formatter().format_ticks(list(ax.yaxis.get_majorticklocs()))
    left = 0.36 + 0.072 * max(map(len, ticks), default=0)
    right = 0.9 if ax.child_axes else 0.2  # a colour bar, or half a tick label
    legend_and_gap = ax.titleOffsetTrans.transform((0, 0))[1] / figure.dpi  # type: ignore[attr-defined]
    top, bottom = legend_and_gap + 0.19, 0.48
    figure.subplots_adjust(left / width, bottom / height, 1 - right / width, 1 - top / height)
    ax.xaxis.set_label_coords(0.5, -0.26 / (height - top - bottom))
    ax.yaxis.set_label_coords(-(left - 0.2) / (width - left - right), 0.5)


@dataclass(frozen=True)
class Picture:
    """A drawing as a page shows it."""

    caption: str
    uri: str
    width: int
    height: int
    files: dict[str, str]  # each format's address, relative to the page
    wide: bool  # whether it takes a whole row


@contextmanager
def house_style() -> Iterator[None]:
    """Our look, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def check_formats(formats: Sequence[str]) -> list[str]:
    names = [formats] if isinstance(formats, str) else formats
    chosen = list(dict.fromkeys(name.lower() for name in names))
    for name in chosen:
        if name not in FORMATS:
            raise InputError(f"figures cannot be written as {name!r}; use {', '.join(FORMATS)}")
    return chosen


def save_figure(figure: Figure, path: Path) -> None:
    """Write the figure in the format that the path's suffix names."""
    suffix, content = path.suffix.lower().lstrip("."), io.BytesIO()
    credit = {"Software" if suffix == "png" else "Creator": _FIGURE_CREDIT}
    figure.savefig(content, format=suffix, dpi=FILE_DPI, metadata=credit)
    write_files({path: content.getvalue()}, _FIGURE)


class Gallery:
    """Draws the pictures of one page, and writes each to `figures/` in the chosen formats."""

    def __init__(
        self,
        out: Path,
        formats: Sequence[str],
        count: int = 1,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self._count = count
        self._progress = progress
        self._out = out
        self._formats = formats
        self._taken: set[str] = set()
        self._drawn: dict[Drawing, Picture] = {}
        # A picture's bytes grow about as its width does.
        self._dpi = max(_LEAST_DPI, min(_DPI, math.floor(_DPI * _SHARP_PICTURES / max(count, 1))))

    def __call__(self, drawing: Drawing) -> Picture:
        """A drawing that a page shows twice is drawn once."""
        if drawing not in self._drawn:
            self._drawn[drawing] = self._draw(drawing)
        return self._drawn[drawing]

    def _draw(self, drawing: Drawing) -> Picture:
        stem = self._stem(drawing.name)
        files = {suffix: f"figures/{stem}.{suffix}" for suffix in self._formats}
        with house_style():
            figure = drawing.figure()
            for address in files.values():
                save_figure(figure, self._out / address)
            uri = self._embed(figure)
        if self._progress is not None:
            self._progress(len(self._taken), self._count)
        width, height = (round(96 * inches) for inches in figure.get_size_inches())
        return Picture(drawing.caption, uri, width, height, files, wide=drawing.size != PANEL)

    def _stem(self, name: str) -> str:
        """A file name that a user's kernel name cannot lead out of the folder."""
        stem = base = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:80]
        copy = 1
        while stem in self._taken:
            copy += 1
            stem = f"{base}-{copy}"
        self._taken.add(stem)
        return stem

    def _embed(self, figure: Figure) -> str:
        """A palette PNG, whose size, unlike an SVG's, does not grow with the number of points."""
        figure.set_dpi(self._dpi)
        canvas = FigureCanvasAgg(figure)
        pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
        image = Image.frombytes("RGB", size, pixels, "raw", "RGBX")
        image = image.quantize(128, Image.Quantize.FASTOCTREE)
        # The background is averaged with its neighbours, and would show against the page.
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        palette[np.asarray(image)[0, 0]] = 255
        image.putpalette(palette.ravel().tolist())
        packed = io.BytesIO()
        image.save(packed, "PNG", compress_level=4)
        return "data:image/png;base64," + base64.b64encode(packed.getvalue()).decode()


def write_page(template: str, out: Path, **values: object) -> Path:
    """Write `out/index.html` by rename, so that no reader sees half of it."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("perfcal.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        seconds=style.seconds,
        bytes=format_bytes,
        fraction=format_fraction,
        share=share_text,
        rate=lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}",
        count="{:,}".format,
        ranges=space.range_text,
    )
    text = environment.get_template(template).render(version=version("perfcal"), **values)
    write_files({out / INDEX: text}, PAGE)
    return out / INDEX
