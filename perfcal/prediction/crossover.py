"""Which device is fastest at a shape, with and without moving the operands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from perfcal.prediction.space import columns, common_range, diagonal, shape_text, size, varying_dims
from perfcal.samples.series import Floats, Series, Shapes
from perfcal_runtime.devices.base import HOST
from perfcal_runtime.models.schema import BATCH, Device


@dataclass(frozen=True)
class DeviceTimes:
    """The time of a kernel on one device class, with and without its transfers."""

    series: Series

    @cached_property
    def device(self) -> Device | None:
        name = self.series.entry.device
        return next((each for each in self.series.model.file.devices if each.name == name), None)

    @cached_property
    def memory(self) -> str:
        return self.device.memories[0] if self.device and self.device.memories else HOST

    @property
    def is_gpu(self) -> bool:
        return self.device is not None and self.device.is_accelerator

    @property
    def launch_seconds(self) -> float:
        return self.device.launch_seconds if self.device else 0.0

    def seconds(self, shapes: Shapes) -> Floats:
        """With the operands already in the device's memory."""
        return self.series.predict(shapes) + self.launch_seconds

    def seconds_from_host(self, shapes: Shapes) -> Floats | None:
        """With every input copied in and every output copied back. None if that is unknown."""
        copies = self.transfer_seconds(self.series.named(shapes), {}) if self.is_gpu else 0.0
        return None if copies is None else self.seconds(shapes) + copies

    def transfer_seconds(self, sizes: Mapping[str, Any], flags: Mapping[str, str]) -> Floats | None:
        """The time of a GPU's copies alone. Flags that are left out are the entry's."""
        model, codelet = self.series.model, self.series.codelet
        there, back = model.link(HOST, self.memory), model.link(self.memory, HOST)
        if self.memory == HOST or there is None or back is None:
            return None
        if codelet is None or codelet.operands is None:
            return None
        own = self.series.flags | {flag: flags[flag] for flag in codelet.flags if flag in flags}
        operands = codelet.operands(**{dim: sizes[dim] for dim in codelet.dims}, **own)
        total = np.zeros(1)
        for operand, mode in zip(operands, codelet.modes, strict=True):
            count = math.prod(operand.shape, start=float(operand.dtype.itemsize))
            for link, used in ((there, mode.reads), (back, mode.writes)):
                if used:
                    total = total + link.latency + count * sizes.get(BATCH, 1) / link.bandwidth
        return total


@dataclass(frozen=True)
class Crossover:
    """Where a GPU starts to beat one CPU worker, along growing square shapes."""

    title: str
    gpu: str
    cpu: str
    in_place: str
    from_host: str
    largest: str
    speedup: float  # at the largest shape that both measured, operands in place
    #: The sizes from which the GPU wins. None where it wins at every size, or not at the largest.
    in_place_size: float | None
    from_host_size: float | None


def crossovers(group: Sequence[Series]) -> list[Crossover]:
    contenders = [DeviceTimes(each) for each in group if each.entry.dims]
    cpu = next((each for each in contenders if not each.is_gpu), None)
    if cpu is None:
        return []
    found = []
    for gpu in (each for each in contenders if each.is_gpu):
        box = common_range([cpu.series, gpu.series])
        if box is None:
            continue
        dims = gpu.series.entry.dims
        shapes = diagonal(dims, box, 256)
        varying = varying_dims(dims, box)
        steps = columns(dims, shapes, varying).astype(np.int64)
        rival, own = cpu.seconds(shapes), gpu.seconds(shapes)
        sizes, from_host = size(dims, shapes), gpu.seconds_from_host(shapes)
        found.append(
            Crossover(
                title=gpu.series.title,
                gpu=gpu.series.entry.device,
                cpu=cpu.series.entry.device,
                in_place=_wins_from(varying, steps, own, rival),
                from_host=_wins_from(varying, steps, from_host, rival),
                largest=shape_text(dims, shapes[-1]),
                speedup=float(rival[-1] / own[-1]),
                in_place_size=_winning_size(sizes, own, rival),
                from_host_size=_winning_size(sizes, from_host, rival),
            )
        )
    return found


def _winning_size(sizes: Floats, own: Floats | None, rival: Floats) -> float | None:
    if own is None or own[-1] >= rival[-1] or (own < rival).all():
        return None
    return float(sizes[np.flatnonzero(own >= rival)[-1] + 1])


def _wins_from(dims: Sequence[str], shapes: Shapes, own: Floats | None, rival: Floats) -> str:
    if own is None:
        return "transfers unknown"
    losses = np.flatnonzero(own >= rival)
    if len(losses) == 0:
        return "at every measured size"
    if len(losses) == len(shapes):
        return "at no measured size"
    if losses[-1] == len(shapes) - 1:
        return f"only up to {shape_text(dims, shapes[np.flatnonzero(own < rival)[-1]])}"
    return f"from {shape_text(dims, shapes[losses[-1] + 1])}"
