"""Figures of a kernel's choices: what each value costs, and which is best at each size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from perfcal.prediction import space
from perfcal.prediction.ranking import Rival, are_tied
from perfcal.report import style
from perfcal.report.rendering import Drawing
from perfcal.report.summary import TextTable
from perfcal.samples.series import Series, kernel_title
from perfcal_runtime.models.schema import Entry

#: The sizes that fit in a plot of curves, in a map, and in the table.
_CURVES, _COLUMNS, _ROWS = 4, 16, 8
_MOST_LABELS = 12  # of a choice's values along an axis
_MOST_TIES_NAMED = 4
#: A map gives its darkest colour to a value that takes this many times the best one's time.
_DARKEST = 2.0


@dataclass(frozen=True)
class Compared:
    """The variants of one kernel on one device class whose choices were timed in pairs."""

    variants: Sequence[Series]

    @property
    def entry(self) -> Entry:
        return self.variants[0].entry

    @property
    def title(self) -> str:
        entry = self.entry
        held = {flag: value for flag, value in entry.variant.items() if flag not in entry.choices}
        return f"{kernel_title(entry.kernel, held)} on {entry.device}"

    @property
    def size_dims(self) -> list[str]:
        return [dim for dim in self.entry.dims if dim not in self.entry.choices]

    @cached_property
    def cells(self) -> list[pd.DataFrame]:
        """For each timed size, the least first: its combinations, the quickest first.

        Beside the dimensions and choices are `@seconds`, by the model, and `@tied`.
        """
        parts = []
        for series in self.variants:
            shapes, entry = series.timings.shapes, series.entry
            words = {flag: value for flag, value in entry.variant.items() if flag in entry.choices}
            columns = series.named(shapes) | words | {"@seconds": series.predict(shapes)}
            parts.append(pd.DataFrame(columns))
        table = pd.concat(parts, ignore_index=True).sort_values("@seconds", kind="stable")
        sizes = [rows for _, rows in table.groupby(self.size_dims)] if self.size_dims else [table]
        sizes.sort(key=lambda rows: rows[self.size_dims].iloc[0].to_numpy(float).prod())
        return [rows.assign(**{"@tied": self._tied(rows)}) for rows in sizes]

    def _tied(self, rows: pd.DataFrame) -> list[bool]:
        rivals = [Rival(self.entry, {}, seconds) for seconds in rows["@seconds"]]
        return [are_tied(rivals[0], each) for each in rivals]

    def some_sizes(self, most: int) -> list[pd.DataFrame]:
        """Evenly spaced ones, up to half of which are the largest powers of two."""
        sizes = [rows[self.size_dims].iloc[0].to_numpy(np.int64) for rows in self.cells]
        powers = [at for at, size in enumerate(sizes) if not (size & (size - 1)).any()]
        others = [at for at in range(len(sizes)) if at not in powers]
        powers = powers[-max(most // 2, most - len(others)) :]
        spaced = np.linspace(len(others) - 1, 0, min(most - len(powers), len(others)))
        return [self.cells[at] for at in sorted([*powers, *(others[round(x)] for x in spaced)])]

    def label(self, rows: pd.DataFrame) -> str:
        return " ".join(f"{dim}={rows[dim].iloc[0]}" for dim in self.size_dims)

    def combination(self, rows: pd.DataFrame, at: int) -> str:
        return " ".join(f"{name}={rows[name].iloc[at]}" for name in self.entry.choices)

    def losses(self, rows: pd.DataFrame, choice: str) -> pd.Series:
        """Each value's time over the best one's, with the other choices at their best for it."""
        least = rows.groupby(choice)["@seconds"].min().reindex(self.entry.choices[choice])
        return least / least.min()


def comparisons(series: Sequence[Series]) -> list[Compared]:
    groups: dict[tuple[object, ...], list[Series]] = {}
    for each in series:
        entry = each.entry
        if entry.choices and len(each.timings):
            held = sorted(pair for pair in entry.variant.items() if pair[0] not in entry.choices)
            key = entry.kernel, entry.device, entry.dims, *entry.choices.items(), *held
            groups.setdefault(key, []).append(each)
    return [Compared(variants) for variants in groups.values()]


def best_table(compared: Compared) -> TextTable:
    """The winner and its ties at some of the timed sizes."""
    rows = []
    for cells in compared.some_sizes(_ROWS):
        count, seconds = int(cells["@tied"].sum()), cells["@seconds"]
        ties = [compared.combination(cells, at) for at in range(1, min(count, _MOST_TIES_NAMED))]
        ties += [f"{count - _MOST_TIES_NAMED} more"] if count > _MOST_TIES_NAMED else []
        rows.append(
            (
                compared.label(cells) or "-",
                "any" if count == len(cells) else compared.combination(cells, 0),
                style.seconds(seconds.iloc[0]),
                "all" if count == len(cells) else ", ".join(ties) or "none",
                f"{seconds.iloc[-1] / seconds.iloc[0]:.2f}\N{MULTIPLICATION SIGN}",
            )
        )
    columns = ("Size", "Best", "Time", "Tied", "Worst")
    return TextTable(f"The best choice for {compared.title}", columns, rows)


def time_drawings(compared: Compared) -> list[Drawing]:
    others = ", with the other choices at their best" if len(compared.entry.choices) > 1 else ""
    return [
        Drawing(
            f"{compared.title} time by {choice}",
            f"The model's time for each value of {choice}{others}.",
            partial(_draw_times, compared=compared, choice=choice),
        )
        for choice in compared.entry.choices
    ]


def best_drawings(compared: Compared) -> list[Drawing]:
    return [
        Drawing(
            f"{compared.title} best {choice}",
            f"The best {choice} at each timed size, and what the other values cost.",
            partial(_draw_best, compared=compared, choice=choice),
        )
        for choice in (compared.entry.choices if len(compared.cells) > 1 else ())
    ]


def _times(ratio: float, _position: object = None) -> str:
    return f"{ratio:.3g}\N{MULTIPLICATION SIGN}"


def _value_ticks(values: Sequence[int | str]) -> tuple[range, list[str]]:
    ticks = range(0, len(values), -(-len(values) // _MOST_LABELS))
    return ticks, [style.plain(str(values[at]), 10) for at in ticks]


def _draw_times(ax: Axes, compared: Compared, choice: str) -> None:
    """Several sizes are each scaled to their best, or their spread would flatten the curves."""
    values, keys = compared.entry.choices[choice], list[tuple[str, Artist]]()
    is_scaled = len(compared.cells) > 1
    for rows, colour in zip(compared.some_sizes(_CURVES), style.COLOURS, strict=False):
        best, marker = rows["@seconds"].iloc[0], style.marker_of(colour)
        heights = compared.losses(rows, choice).to_numpy() * (1 if is_scaled else best)
        ax.plot(heights, color=colour, marker=marker, ms=4, lw=1.4)
        label = f"{compared.label(rows)}: {style.seconds(best)}"
        keys.append((label, style.swatch(colour, marker=marker, line="-")))
    # At least a tenth, so that values which hardly differ do not look as if they did.
    ax.update_datalim([(0, 1.1 * ax.dataLim.y0)])
    if is_scaled:
        style.log_axis(ax, "y", "time over the best", _times)
    else:
        style.log_axis(ax, "y", "time", style.seconds)
    ax.set_xticks(*_value_ticks(values))
    ax.set_xlabel(style.plain(choice))
    style.grid(ax)
    style.finish(ax, f"{compared.title}: time by {choice}", keys if compared.size_dims else ())


def _draw_best(ax: Axes, compared: Compared, choice: str) -> None:
    values, sizes = compared.entry.choices[choice], compared.some_sizes(_COLUMNS)
    losses = np.column_stack([compared.losses(rows, choice) for rows in sizes])
    cells = ax.imshow(
        losses, cmap="Oranges", norm="log", vmin=1, vmax=_DARKEST, origin="lower", aspect="auto"
    )
    for column, rows in enumerate(sizes):
        tied = [values.index(each) for each in rows.loc[rows["@tied"], choice].unique()]
        face = style.INK if len(tied) == 1 else "none"
        ax.plot([column] * len(tied), tied, "o", ms=5, mec=style.INK, mfc=face, mew=0.9)
    labels = [
        "\N{MULTIPLICATION SIGN}".join(map(str, rows[compared.size_dims].iloc[0])) for rows in sizes
    ]
    # Every other label stands lower, so that twice as many fit.
    step = max(-(-len(sizes) * (max(map(len, labels)) + 1) // 84), 1)
    ticks = range(len(sizes) - 1, -1, -step)[::-1]
    ax.set_xticks(ticks, ["\n" * (i % 2) + labels[at] for i, at in enumerate(ticks)], size=6.5)
    ax.tick_params(axis="x", pad=1, length=2)
    ax.set_yticks(*_value_ticks(values))
    ax.set_xlabel(" \N{MULTIPLICATION SIGN} ".join(compared.size_dims), labelpad=1)
    ax.set_ylabel(style.plain(choice))
    bar = ax.figure.colorbar(
        cells,
        cax=ax.inset_axes((1.03, 0, 0.04, 1)),
        extend="max",
        label="time over the best",
        ticks=[1, 1.2, 1.5, _DARKEST],
        format=FuncFormatter(_times),
    )
    bar.minorticks_off()
    hollow = style.swatch(style.INK, marker="o")
    hollow.set(markerfacecolor="none", markeredgewidth=0.9)
    keys = [("best", style.swatch(style.INK, marker="o")), ("tied", hollow)]
    style.finish(ax, f"{compared.title}: best {choice}", keys)


def draw_span(ax: Axes, group: Sequence[Series], colours: Mapping[str, str]) -> None:
    """One variant's time against the size, from its best combination to its worst."""
    keys: list[tuple[str, Artist]] = []
    for series in group:
        compared, colour = Compared([series]), colours[series.entry.device]
        dims = space.sizes_of(series.entry)
        sizes = [
            np.prod(rows[dims].iloc[0].to_numpy(float)) ** (1 / len(dims))
            for rows in compared.cells
        ]
        best, worst = np.array([rows["@seconds"].iloc[[0, -1]] for rows in compared.cells]).T
        ax.fill_between(sizes, best, worst, color=colour, alpha=0.15, lw=0)
        ax.plot(sizes, best, color=colour, lw=1.5, marker=style.marker_of(colour), ms=3)
        keys.append((series.entry.device, style.swatch(colour, line="-")))
    style.log_axis(ax, "x", space.size_label(dims))
    style.log_axis(ax, "y", "time", style.seconds)
    style.grid(ax)
    style.finish(ax, group[0].title, keys)
