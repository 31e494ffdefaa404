"""The figures that a calibration offers, by the names that pages and `perfcal plot` share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from perfcal.prediction import space
from perfcal.report.figures import choices, devices, kernel, machine
from perfcal.report.rendering import BANNER, Drawing
from perfcal.samples.series import Series
from perfcal_runtime.kernels import family_of

Colours = Mapping[str, str]
#: Gives no drawings where the calibration lacks what they need.
Maker = Callable[[Sequence[Series], Colours], list[Drawing]]


def families_in_turn(kernels: Mapping[int, str]) -> list[int]:
    """These kernels' keys in order, but a first of each family before a second of any."""
    seen: Counter[str] = Counter()
    turns = {}
    for index, name in kernels.items():
        turns[index] = seen[family_of(name)]
        seen[family_of(name)] += 1
    return sorted(turns, key=turns.__getitem__)


def _rate(group: Sequence[Series], colours: Colours) -> list[Drawing]:
    if not group[0].entry.dims:
        return []
    if any(each.entry.choices for each in group):
        return _span(group, colours)
    caption = (
        "The model with its 90% interval, on the squarest shapes of its range. Points are measured."
    )
    draw = partial(kernel.draw_rate, group=group, colours=colours)
    return [Drawing(f"{group[0].title} rate", caption, draw)]


def _span(group: Sequence[Series], colours: Colours) -> list[Drawing]:
    sized = [each for each in group if len(each.timings) and space.sizes_of(each.entry)]
    caption = "The model at the timed sizes: the best choices, and the band up to the worst."
    draw = partial(choices.draw_span, group=sized, colours=colours)
    return [Drawing(f"{group[0].title} rate", caption, draw)] if sized else []


def _times_by_choice(series: Sequence[Series], colours: Colours) -> list[Drawing]:
    return [each for group in choices.comparisons(series) for each in choices.time_drawings(group)]


def _best_by_size(series: Sequence[Series], colours: Colours) -> list[Drawing]:
    return [each for group in choices.comparisons(series) for each in choices.best_drawings(group)]


def _checkable(series: Series) -> bool:
    """Whether it has timings besides the recorded ones, at which the model is always right."""
    entry = series.entry
    recorded = 0 if entry.choices else len(entry.exact)  # those of choices are fitted too
    return bool(space.sizes_of(entry)) and len(series.timings) > recorded


def _accuracy(group: Sequence[Series], colours: Colours) -> list[Drawing]:
    timed = [each for each in group if _checkable(each)]
    if not timed:
        return []
    caption = "Predicted against measured time, on the shapes that were fitted."
    draw = partial(kernel.draw_accuracy, group=timed, colours=colours)
    return [Drawing(f"{group[0].title} accuracy", caption, draw)]


def _errors(group: Sequence[Series], colours: Colours) -> list[Drawing]:
    return [
        Drawing(
            f"{each.title} errors {each.entry.device}",
            _worst_miss(each),
            partial(kernel.draw_errors, series=each, colours=colours),
        )
        for each in group
        if _checkable(each)
    ]


def _worst_miss(series: Series) -> str:
    timings = series.timings
    ratios = 1 + series.errors
    worst = np.argmax(np.abs(np.log(ratios)))
    shape = space.shape_text(series.entry.dims, timings.shapes[worst])
    lead = "The median error in each cell" if kernel.is_crowded(series) else "Where the error sits"
    return f"{lead}. The worst miss is {ratios[worst] - 1:+.0%}, at {shape}."


def _winners(group: Sequence[Series], colours: Colours, *, transfers: bool) -> list[Drawing]:
    if group[0].entry.choices or not devices.can_map(group, transfers=transfers):
        return []
    caption = (
        "The fastest single worker when inputs come from the host and outputs go back."
        if transfers
        else "The fastest single worker when the operands are already in its memory."
    )
    name = f"{group[0].title} winners{' with transfers' if transfers else ''}"
    draw = partial(devices.draw_winners, group=group, colours=colours, transfers=transfers)
    return [Drawing(name, caption, draw)]


def _transfers(series: Sequence[Series], colours: Colours) -> list[Drawing]:
    links = series[0].model.file.links if series else ()
    if not links:
        return []
    caption = "Each link's latency and bandwidth as a line, with any timed copies as points."
    return [Drawing("transfers", caption, partial(machine.draw_transfers, links=links))]


def _drift(series: Sequence[Series], colours: Colours) -> list[Drawing]:
    samples = machine.drift_samples(series)
    if samples.empty:
        return []
    low, high = samples["drift"].quantile([0.05, 0.95]) - 1
    caption = (
        f"The change in speed that was taken out of the samples: from {low:+.1%} to {high:+.1%} "
        "for nine in ten."
    )
    draw = partial(machine.draw_drift, samples=samples, colours=colours)
    return [Drawing("drift", caption, draw, BANNER)]


#: These take the devices of one kernel and variant.
OF_KERNEL: dict[str, Maker] = {
    "rate": _rate,
    "accuracy": _accuracy,
    "errors": _errors,
    "winners": partial(_winners, transfers=False),
    "winners-with-transfers": partial(_winners, transfers=True),
}
#: These take all variants of the kernels that have choices.
OF_CHOICES: dict[str, Maker] = {"choices": _times_by_choice, "best": _best_by_size}
#: These take every series of a calibration.
OF_MACHINE: dict[str, Maker] = {"transfers": _transfers, "drift": _drift}
