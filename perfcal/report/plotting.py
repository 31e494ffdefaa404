"""`plot`: one of a report's figures by itself."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes

from perfcal.report import style
from perfcal.report.figures.drawings import OF_CHOICES, OF_KERNEL, OF_MACHINE
from perfcal.report.rendering import FORMATS, Drawing, house_style, save_figure
from perfcal.samples.series import Series, by_kernel, load_series, name_of
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.model import Variants
from perfcal_runtime.publishing import require_writable

_SAMPLES = "the samples that the model was fitted to"
_NEEDS = {
    "rate": "a kernel with dimensions",
    "accuracy": _SAMPLES,
    "errors": _SAMPLES,
    "winners": "the kernel on two devices, at several sizes",
    "winners-with-transfers": "a built-in kernel on a GPU and another device, and the GPU's links",
    "choices": "a kernel that was calibrated with listed values, as by --range bs=16,32,64",
    "best": "a kernel that was calibrated with listed values, at several sizes",
    "transfers": "links to a GPU",
    "drift": "samples from `perfcal calibrate`",
}


def plot(
    model: str | os.PathLike[str] | Model,
    figure: str = "rate",
    *,
    kernel: str | None = None,
    device: str | None = None,
    variant: Mapping[str, str] | None = None,
    ax: Axes | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Axes:
    """Draw one figure of a calibration, and return its axes.

    figure: rate, accuracy, errors, winners, winners-with-transfers, choices or best, which are
        about one kernel, or transfers or drift. `choices` and `best` show its first choice.
    kernel: may be left out where the model has only one. `drift` then shows all.
    device: draw only this device class. `errors` shows one, the first by default.
    variant: flags such as `{"transb": "N"}`. Those left out are the main variant's.
    ax: the axes to draw on. By default a new figure is made, without pyplot: it is `ax.figure`.
    out: also save the figure to this .png, .svg or .pdf file.
    """
    if out is not None:
        _check_target(Path(out))
    drawing = _choose(load_model(model), figure.lower(), kernel, device, variant or {})
    if ax is not None:
        drawing.draw(ax)
    with house_style():
        ax = ax or drawing.figure().axes[0]
        if out is not None:
            save_figure(ax.figure.figure, Path(out))
    return ax


def _check_target(out: Path) -> None:
    if out.suffix.lower().lstrip(".") not in FORMATS:
        raise InputError(f"cannot tell a format from {out}; end the name in .png, .svg or .pdf")
    require_writable(out.parent)


def _choose(
    model: Model, figure: str, kernel: str | None, device: str | None, flags: Mapping[str, str]
) -> Drawing:
    if figure not in _NEEDS:
        raise InputError(f"there is no figure {figure!r}; choose one of {', '.join(_NEEDS)}")
    series = load_series(model)
    colours = style.colours_of(model.file)
    place = name_of(model)
    if device is not None:
        device = _spelled(device, [each.entry.device for each in series], "device", place)
        series = [each for each in series if each.entry.device == device]
        place = f"{device} of {place}"
    if figure not in OF_MACHINE or kernel is not None or flags:
        kernel = _spelled(kernel, [each.entry.kernel for each in series], "kernel", place)
        series = [each for each in series if each.entry.kernel == kernel]
    if figure in OF_KERNEL or flags:
        series = _variant_group(series, flags)
    found = (OF_KERNEL | OF_CHOICES | OF_MACHINE)[figure](series, colours)
    if not found:
        raise InputError(
            f"the figure {figure!r} needs {_NEEDS[figure]}, which {place} lacks; "
            "`perfcal report` draws all the figures that a model allows"
        )
    return found[0]


def _spelled(name: str | None, known: Sequence[str], what: str, place: str) -> str:
    """The one of `known` that a user means."""
    names = list(dict.fromkeys(known))
    if name in names:
        return str(name)
    matches = [each for each in names if name is None or each.casefold() == name.casefold()]
    if len(matches) == 1:
        return matches[0]
    cause = f"this figure needs a {what}" if name is None else f"there is no {what} {name!r}"
    raise InputError(f"{place}: {cause}; give --{what} one of: {', '.join(names) or 'none'}")


def _variant_group(series: Sequence[Series], flags: Mapping[str, str]) -> list[Series]:
    variants = Variants([each.entry for each in series])
    cost = variants.cost(variants.checked(flags))
    groups = by_kernel(series)
    if any(cost.entry.variant.get(f) != value for f, value in variants.checked(flags).items()):
        measured = ", ".join(group[0].title for group in groups)
        raise InputError(f"that variant was not measured; choose one of: {measured}")
    return next(group for group in groups if any(each.entry is cost.entry for each in group))
