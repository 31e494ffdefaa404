"""From chosen kernels to targets: on which devices they run, and up to which size."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from perfcal.measure.arena import Arena
from perfcal.measure.kernel_spec import Choice
from perfcal.measure.operands import make_inputs, uses_stock
from perfcal.measure.records import Target
from perfcal.measure.shapes import small_shape
from perfcal.units import format_bytes
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, can_run
from perfcal_runtime.devices import KINDS, open_memory
from perfcal_runtime.devices.base import Machine, WorkerSpec
from perfcal_runtime.devices.cpu.topology import host_bytes
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models.schema import Key

_SMALLEST = 8
#: A user's inputs, a copy to work on, and room for the kernel's temporaries.
_COPIES = 4
#: BLAS counts in 32-bit integers.
LARGEST_SIZE = 2**31 - 1


def capacity(worker: WorkerSpec) -> int:
    """Bytes, in this worker's memory."""
    if worker.kind == "cpu":
        return host_bytes() * 3 // 4
    with closing(open_memory(worker)) as gpu:
        return gpu.capacity()


#: The bytes that a target needs when its dimensions reach a size.
Footprint = Callable[[int], float]


def make_targets(
    choices: Sequence[Choice], machine: Machine, max_size: int | None
) -> tuple[Target, ...]:
    """Refuses a size that does not fit in memory, and a choice that leaves nothing to measure."""
    targets: list[Target] = []
    for worker in {worker.device: worker for worker in machine.workers}.values():
        found = [target for choice in choices for target in targets_of(choice, worker)]
        limits = size_limits(found, worker, max_size, insist=True)
        targets += [_bounded(target, limits[target]) for target in found]
    covered = {target.kernel for target in targets}
    lacking = ", ".join(dict.fromkeys(c.kernel.name for c in choices if c.kernel not in covered))
    devices = ", ".join(dict.fromkeys(worker.device for worker in machine.workers))
    if not targets:
        raise InputError(f"kernels: {lacking} cannot run on {devices}; choose others, or --workers")
    if lacking:
        warnings.warn(f"{lacking} cannot run on {devices}; left out", ModelWarning, stacklevel=2)
    return tuple(targets)


def targets_of(choice: Choice, worker: WorkerSpec) -> Iterator[Target]:
    """One for each implementation that the worker can run. The bounds are still to be set."""
    kernel = choice.kernel
    for each in kernel.implementations if can_run(worker, kernel) else ():
        if each.kind == worker.kind:
            variant = choice.flags | ({IMPLEMENTATION_FLAG: each.name} if each.name else {})
            yield Target(
                key=Key.make(kernel.name, worker.device, variant),
                kernel=kernel,
                function=each.function,
                bounds=((1, LARGEST_SIZE),) * len(kernel.dims),
            )


def size_limits(
    targets: Sequence[Target], worker: WorkerSpec, size: int | None, *, insist: bool
) -> dict[Target, int]:
    """The greatest dimension of each target: `size`, or a default, lowered to fit in memory.

    With `insist`, a `size` that does not fit is refused instead.
    """
    room = capacity(worker)

    def fitting(need: Footprint, default: int, subject: str) -> int:
        limit = size or default
        while limit > 1 and need(limit) > room:
            limit = 2 ** math.ceil(math.log2(limit) - 1)
        if insist and size and limit < size:
            raise InputError(
                f"max-size: {size} needs {format_bytes(need(size))} for {subject}, where there is "
                f"room for {format_bytes(room)}; try --max-size {limit}"
            )
        return limit

    # More threads pay only on larger matrices.
    default = KINDS[worker.kind].max_size * min(math.ceil(worker.threads**0.5), 4)
    tiled = [target for target in targets if uses_stock(target)]
    limits = dict.fromkeys(tiled, fitting(_arenas(tiled), default, f"operands on {worker.device}"))
    for target in targets:
        if target not in limits:
            need = _own_inputs(target)
            own = _default_size(need, _COPIES * KINDS[worker.kind].max_operand_bytes)
            limits[target] = fitting(need, own, str(target.key))
    return limits


def _bounded(target: Target, size: int) -> Target:
    least = min(_SMALLEST, max(size // _SMALLEST, 1))
    return dataclasses.replace(target, bounds=((least, size),) * len(target.bounds))


def _arenas(targets: Sequence[Target]) -> Footprint:
    letters = {target.kernel.precision for target in targets}
    itemsizes = sum(kernels.PRECISIONS[letter].itemsize for letter in letters)
    return lambda size: math.prod(Arena.extent(size)) * itemsizes


def _own_inputs(target: Target) -> Footprint:
    """A power law through what `inputs` makes at two small sizes."""
    seen: dict[int, int] = {}
    for size in (4, 8, 16, 32, 64, 128):
        try:
            shape = small_shape(target, size)
            arrays = [] if shape is None else make_inputs(target, shape, 0)
        except Exception as error:  # a user's functions may raise anything
            raise InputError(
                f"kernels: {target.kernel.name}: making operands of size {size} raised "
                f"{type(error).__name__}: {error}; correct `inputs`, or rule out sizes with `valid`"
            ) from error
        if shape is not None:
            seen[max(*shape, 1)] = max(sum(array.nbytes for array in arrays), 1)
        if len(seen) > 1 and max(seen.values()) > 2**18:
            break
    if not seen:
        raise InputError(f"kernels: {target.kernel.name}: `valid` accepts no small shape")
    last, *before = sorted(seen, reverse=True)
    power = math.log(seen[last] / seen[before[0]], last / before[0]) if before else 1
    return lambda size: _COPIES * seen[last] * (size / last) ** max(round(power), 0)


def _default_size(bytes_at: Footprint, allowed: int) -> int:
    if bytes_at(2) == bytes_at(1):  # its dimensions are counts of something else
        return KINDS["cpu"].max_size
    return max((2**power for power in range(31) if bytes_at(2**power) <= allowed), default=1)
