"""The map of which device is fastest at each shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from perfcal.prediction import space
from perfcal.prediction.crossover import DeviceTimes
from perfcal.report import style
from perfcal.samples.series import Box, Floats, Series

_CELLS = 48
#: How strong a colour is where a model extrapolates, and where it lies behind curves.
_PALE, _BEHIND = 0.35, 0.22
#: A lead smaller than this is within the models' error.
_TIE = 0.05
_TIED = "#aab2bb"


def can_map(group: Sequence[Series], *, transfers: bool) -> bool:
    """Whether there are rivals, several sizes and, for transfers, a GPU with a price on them."""
    dims = group[0].entry.dims
    if len(group) < 2 or not space.varying_dims(dims, space.whole_range(group)):
        return False
    if not transfers:
        return True
    shape = space.diagonal(dims, group[0].entry.range, 1)
    gpus = [each for each in map(DeviceTimes, group) if each.is_gpu]
    return bool(gpus) and all(each.seconds_from_host(shape) is not None for each in gpus)


def draw_winners(
    ax: Axes, group: Sequence[Series], colours: Mapping[str, str], *, transfers: bool
) -> None:
    """A map over the dimensions that vary or, where only one does, each device's time along it."""
    dims, box = group[0].entry.dims, space.whole_range(group)
    varying = space.varying_dims(dims, box)
    across, up = (varying[:-1], varying[-1:]) if len(varying) > 1 else (varying, [])
    held = {dim: box[dim] for dim in space.size_dims(dims) if dim not in varying}
    x_edges, y_edges = _edges(box, across), _edges(box, up) if up else np.array([0.0, 1.0])
    x, y = (each.ravel() for each in np.meshgrid(_middles(x_edges), _middles(y_edges)))
    sizes = {dim: np.full(len(x), float(value)) for dim, (value, _) in held.items()}
    shapes = space.with_settings(dims, box, sizes | dict.fromkeys(across, x) | dict.fromkeys(up, y))

    rivals = [DeviceTimes(each) for each in group]
    times = np.array([(r.seconds_from_host if transfers else r.seconds)(shapes) for r in rivals])
    best, second = np.sort(times, axis=0)[:2]
    tied = second < (1 + _TIE) * best
    palette = [*(colours[each.entry.device] for each in group), _TIED]
    winners = np.array(list(map(to_rgb, palette)))[np.where(tied, -1, times.argmin(axis=0))]
    measured = np.all([space.inside(dims, shapes, each.entry.range) for each in group], axis=0)
    strength = np.where(measured, 1.0, _PALE) * group[0].valid(shapes) * (1 if up else _BEHIND)
    cells = (1 - strength[:, None] * (1 - winners)).reshape(len(y_edges) - 1, -1, 3)

    if up:
        ax.pcolormesh(x_edges, y_edges, cells, rasterized=True)
        style.log_axis(ax, "y", up[0])
    else:
        ax.pcolormesh(x_edges, y_edges, cells, rasterized=True, transform=ax.get_xaxis_transform())
        for seconds, colour in zip(times, palette, strict=False):
            ax.plot(x, seconds, color=colour, lw=1.8)
        ax.set_ylim(times.min() / 1.5, times.max() * 1.5)
        style.log_axis(ax, "y", "time", style.seconds)
    style.log_axis(ax, "x", " = ".join(across) + (f", at {space.range_text(held)}" if held else ""))
    ax.set_xlim(x_edges[0], x_edges[-1])

    keys: list[tuple[str, Artist]] = [
        (each.entry.device, Patch(color=colours[each.entry.device])) for each in group
    ]
    if tied.any():
        keys.append((f"within {_TIE:.0%}", Patch(color=_TIED)))
    if not measured.all():
        keys.append(("paler: extrapolated", Patch(color=palette[0], alpha=_PALE * _PALE, lw=0)))
    subject = "fastest, with transfers" if transfers else "fastest, data in place"
    style.finish(ax, f"{group[0].title}: {subject}", keys)


def _edges(box: Box, dims: Sequence[str]) -> Floats:
    low = max(1, min(box[dim][0] for dim in dims))
    high = max(box[dim][1] for dim in dims)
    return np.geomspace(low, high if high > low else 2 * low, _CELLS + 1)


def _middles(edges: Floats) -> Floats:
    return np.sqrt(edges[:-1] * edges[1:])
