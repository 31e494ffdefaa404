"""Figures of the machine as a whole: its links, and its drift while it was measured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from perfcal.report import style
from perfcal.samples.series import Series
from perfcal.units import format_bytes
from perfcal_runtime.devices.base import HOST
from perfcal_runtime.models.schema import Link

_DRIFT_BINS = 120
_DIRECTIONS = {
    (True, False): ("to GPU", style.GREEN),
    (False, True): ("to host", style.PURPLE),
    (False, False): ("GPU to GPU", style.ORANGE),
    (True, True): ("within the host", style.SKY),
}


def draw_transfers(ax: Axes, links: Sequence[Link]) -> None:
    """Achieved bandwidth, on which both the latency and the peak can be read."""
    sizes = [count for link in links for count, _ in link.points if count > 0] or [10**3, 10**9]
    counts = np.geomspace(min(sizes), max(sizes), 60)
    keys: dict[str, Artist] = {}
    for link in links:
        label, colour = _DIRECTIONS[link.source == HOST, link.target == HOST]
        line, marker = ("-", "o") if link.pinned else ("--", "^")
        fitted = counts / (link.latency + counts / link.bandwidth)
        ax.plot(counts, fitted / 1e9, line, color=colour, lw=1.2)
        if link.points:
            moved, seconds = np.array(link.points).T
            ax.plot(moved, moved / seconds / 1e9, marker, color=colour, ms=4, mew=0)
        keys[label if link.pinned else f"{label}, pageable"] = style.swatch(
            colour, line=line, marker=marker if link.points else ""
        )
    style.log_axis(ax, "x", "size of the copy", format_bytes, 5)
    style.log_axis(ax, "y", "GB/s")
    style.grid(ax)
    style.finish(ax, "Transfers", list(keys.items()))


def drift_samples(series: Sequence[Series]) -> pd.DataFrame:
    """The device, moment and drift factor of each sample that has them."""
    wanted = ["device", "at_s", "drift"]
    parts = [each.samples[wanted] for each in series if set(wanted) <= set(each.samples.columns)]
    return pd.concat(parts).dropna() if parts else pd.DataFrame(columns=wanted)


def draw_drift(ax: Axes, samples: pd.DataFrame, colours: Mapping[str, str]) -> None:
    keys: list[tuple[str, Artist]] = []
    width = max(float(samples["at_s"].max()), 1e-9) / _DRIFT_BINS
    for device, rows in samples.groupby("device", observed=True):
        bins = (rows["drift"] - 1).groupby(rows["at_s"] // width)
        middle, low, high = (bins.quantile(share) for share in (0.5, 0.1, 0.9))
        at = (middle.index.to_numpy() + 0.5) * width
        ax.fill_between(at, low, high, color=colours[device], alpha=0.2, lw=0)
        ax.plot(at, middle, color=colours[device], lw=1.2)
        keys.append((device, style.swatch(colours[device], line="-")))
    ax.axhline(0, color=style.MUTED, lw=0.8)
    ax.set(xlabel="time since measuring began (s)", ylabel="slower than usual by")
    ax.set_ylim(min(-0.05, 1.1 * ax.dataLim.y0), max(0.05, 1.1 * ax.dataLim.y1))
    ax.yaxis.set_major_formatter(style.percent)
    style.grid(ax)
    style.finish(ax, "Drift while measuring", keys)
