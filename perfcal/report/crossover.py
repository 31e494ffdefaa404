"""Which device is fastest at a shape, with and without moving the operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perfcal.report import space
from perfcal.samples.series import Floats, Series, Shapes
from perfcal_runtime.codelets import Mode
from perfcal_runtime.models.schema import HOST, Device

# Distinct and falling, as the QR kernels need, so that an axis's length names its dimension.
_PROBE_SIZES = (13, 11, 7, 5, 3)


@dataclass(frozen=True)
class Operand:
    axes: tuple[str | int, ...]  # a dimension's name, or a fixed length
    item_bytes: int
    mode: Mode


@dataclass(frozen=True)
class DeviceTimes:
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
        return self.device is not None and self.device.kind == "cuda"

    @cached_property
    def operands(self) -> list[Operand] | None:
        """Read off the operands of one tiny call. None for a kernel that we cannot describe."""
        codelet = self.series.codelet
        if codelet is None or codelet.inputs is None:
            return None
        probe = dict(zip(codelet.dims, _PROBE_SIZES, strict=False))
        names = {length: dim for dim, length in probe.items()}
        arrays = codelet.inputs(np.random.default_rng(0), **probe, **self.series.flags)
        return [
            Operand(tuple(names.get(axis, axis) for axis in array.shape), array.itemsize, mode)
            for array, mode in zip(arrays, codelet.modes, strict=True)
        ]

    def seconds(self, shapes: Shapes) -> Floats:
        """With the operands already in the device's memory."""
        return self.series.predict(shapes) + (self.device.launch_seconds if self.device else 0.0)

    def seconds_from_host(self, shapes: Shapes) -> Floats | None:
        """With every input copied in and every output copied back. None if that is unknown."""
        total = self.seconds(shapes)
        if not self.is_gpu:
            return total
        model = self.series.model
        there, back = model.link(HOST, self.memory), model.link(self.memory, HOST)
        if self.memory == HOST or there is None or back is None or self.operands is None:
            return None
        lengths = self.series.named(shapes)
        for operand in self.operands:
            count = np.full(len(shapes), float(operand.item_bytes))
            for axis in operand.axes:
                count *= lengths[axis] if isinstance(axis, str) else axis
            for link, used in ((there, operand.mode.reads), (back, operand.mode.writes)):
                if used:
                    total = total + link.latency + count / link.bandwidth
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


def crossovers(group: Sequence[Series]) -> list[Crossover]:
    contenders = [DeviceTimes(each) for each in group if each.entry.dims]
    cpu = next((each for each in contenders if not each.is_gpu), None)
    if cpu is None:
        return []
    found = []
    for gpu in (each for each in contenders if each.is_gpu):
        box = space.common_range([cpu.series, gpu.series])
        if box is None:
            continue
        dims = gpu.series.entry.dims
        shapes = space.diagonal(dims, box, 256)
        varying = space.varying_dims(dims, box)
        steps = space.columns(dims, shapes, varying).astype(np.int64)
        rival, own = cpu.seconds(shapes), gpu.seconds(shapes)
        found.append(
            Crossover(
                title=gpu.series.title,
                gpu=gpu.series.entry.device,
                cpu=cpu.series.entry.device,
                in_place=_wins_from(varying, steps, own, rival),
                from_host=_wins_from(varying, steps, gpu.seconds_from_host(shapes), rival),
                largest=space.shape_text(dims, shapes[-1]),
                speedup=float(rival[-1] / own[-1]),
            )
        )
    return found


def _wins_from(dims: Sequence[str], shapes: Shapes, own: Floats | None, rival: Floats) -> str:
    if own is None:
        return "transfers unknown"
    losses = np.flatnonzero(own >= rival)
    if len(losses) == 0:
        return "at every measured size"
    if len(losses) == len(shapes):
        return "at no measured size"
    if losses[-1] == len(shapes) - 1:
        return f"only up to {space.shape_text(dims, shapes[np.flatnonzero(own < rival)[-1]])}"
    return f"from {space.shape_text(dims, shapes[losses[-1] + 1])}"
