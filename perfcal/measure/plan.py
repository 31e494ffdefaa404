"""Planning a measurement: its workers, and for each chosen kernel the sizes that it may take."""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

from perfcal.measure.design import small_shape
from perfcal.measure.kernel_spec import Choice
from perfcal.measure.operands import make_inputs, operand_bytes, operand_specs, uses_pools
from perfcal.measure.processes import call_on_devices
from perfcal.measure.ranges import LARGEST_SIZE, Ranges, parse_range, range_text
from perfcal.measure.records import Axis, Cache, Plan, Target
from perfcal.samples.table import STRIDED
from perfcal.units import format_bytes
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, can_run
from perfcal_runtime.devices import (
    KINDS,
    Machine,
    WorkerSpec,
    open_memory,
    plan_workers,
    start_faults,
)
from perfcal_runtime.devices.cpu.topology import host_bytes, read_topology
from perfcal_runtime.devices.planning import checked_counts
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models.schema import Key

#: The least size of a user's kernel by default, since it may not expect the very smallest.
_USERS_SMALLEST = 8
#: The operands, a copy to work on, and room for a check or the kernel's temporaries.
_COPIES = 4

#: The bytes of a target's operands when its free dimensions reach a size.
Footprint = Callable[[int], float]
#: Without recorded times, an application's calls with smaller operands are taken to run warm.
_WARM_BYTES = 2**20
#: So are those with a thousandth of its time, which are not worth filling cold operand pools for.
_NEGLIGIBLE_WEIGHT = 0.001**0.5


def measuring_machine(
    workers: Mapping[str, int] | None = None,
    *,
    blas: Mapping[str, str] | None = None,
    threads: int = 1,
) -> Machine:
    """`plan_workers` for a measurement, whose workers are processes of their own."""
    return plan_workers(workers, blas=blas, threads=threads, separate_processes=True, trial=_trial)


def _trial(gpus: Sequence[WorkerSpec]) -> dict[str, str]:
    """A GPU that cannot compile kernels passes, since the plain timer needs none."""
    try:
        return call_on_devices(gpus, partial(start_faults, gpus, compiling=False), 0.0)
    except RuntimeError as error:
        return {gpu.name: f"cannot start ({error}); check it with nvidia-smi" for gpu in gpus}


def machines_for(
    workers: Mapping[str, int] | None,
    blas: Mapping[str, str] | None,
    threads: int,
    callers: int | None = None,
) -> list[Machine]:
    """This machine's workers for each library, all on the same cores. The first has the GPUs.

    Without `workers`, all cores are used, or as many as `callers` calls side by side need.
    """
    cores = read_topology().quota
    if threads > cores:
        raise InputError(
            f"threads: one call cannot have {threads} cores, since {cores} are usable here; "
            f"give --threads {cores} or fewer"
        )
    libraries = [f"cpu-{name}" for name in blas or {}]
    if workers is None:
        first = measuring_machine(threads=threads)
        idle = [each for each in first.workers if each.device == "cpu"][callers or cores :]
        first = dataclasses.replace(first, workers=tuple(w for w in first.workers if w not in idle))
        cpu = [worker for worker in first.workers if worker.device == "cpu"]
        others = [measuring_machine({n: len(cpu)}, blas=blas, threads=threads) for n in libraries]
        return [first, *(_on_cores_of(cpu, each) for each in others)]
    counts = checked_counts(workers)
    groups = [{device: n for device, n in counts.items() if n and device not in libraries}]
    groups += [{device: n} for device, n in counts.items() if n and device in libraries]
    return [measuring_machine(group, blas=blas, threads=threads) for group in groups if group]


def _on_cores_of(workers: Sequence[WorkerSpec], machine: Machine) -> Machine:
    """The machine with its workers where these are, and so off the cores that GPUs have kept."""
    pairs = zip(machine.workers, workers, strict=True)
    moved = (dataclasses.replace(own, cpus=to.cpus, numa_node=to.numa_node) for own, to in pairs)
    return dataclasses.replace(machine, workers=tuple(moved))


def threaded_class(device: str, threads: int) -> str:
    """The name of a CPU class in a calibration of several thread counts."""
    return device if threads == 1 else f"{device}-t{threads}"


def with_threaded_classes(machine: Machine) -> Machine:
    """The machine with each CPU class named after its number of threads."""
    workers = []
    for number, worker in enumerate(machine.workers):
        if not worker.is_accelerator and worker.threads > 1:
            device = threaded_class(worker.device, worker.threads)
            worker = dataclasses.replace(worker, device=device, name=f"{device}.{number}")
        workers.append(worker)
    return dataclasses.replace(machine, workers=tuple(workers))


def taking_turns(plans: Sequence[Plan]) -> Plan:
    """The plan in which the workers of these plans take turns on the cores."""
    plans = [plan for plan in plans if plan.targets] or plans[:1]
    if len(plans) == 1:
        return plans[0]
    workers: dict[str, WorkerSpec] = {}
    groups, targets = [], []
    for number, plan in enumerate(plans):
        own = [
            dataclasses.replace(each, name=f"{each.name}/{number}")
            if each.name in workers
            else each
            for each in plan.machine.workers
        ]
        workers |= {each.name: each for each in own}
        groups.append(frozenset(each.name for each in own))
        # A long call far out would part the samples that are to be compared in pairs.
        targets += [dataclasses.replace(each, group=number, far_bytes=0) for each in plan.targets]
    return dataclasses.replace(
        plans[0],
        machine=dataclasses.replace(plans[0].machine, workers=tuple(workers.values())),
        targets=tuple(targets),
        groups=tuple(groups),
    )


def make_targets(
    choices: Sequence[Choice],
    machine: Machine,
    max_size: int | None = None,
    cache: Cache | None = "cold",
    ranges: Ranges | None = None,
) -> tuple[Target, ...]:
    """The targets on each device class. Sizes that do not fit in memory are refused.

    Without `cache`, an application's calls are timed as warm as they ran, and others cold.
    """
    targets: dict[Key, Target] = {}
    for worker in {worker.device: worker for worker in machine.workers}.values():
        sharing = sum(each.memory == worker.memory for each in machine.workers)
        room = capacity(worker)
        for choice, flags in (pair for each in choices for pair in _worded(each, ranges or {})):
            for target in targets_of(choice, worker):
                target = _with_cache(target, worker, cache)
                target = _bounded(target, worker, room, sharing, max_size, ranges or {})
                compared = () if target.focus else (*_compared_dims(target), *flags)
                targets[target.key] = dataclasses.replace(target, choices=compared)
    return tuple(targets.values())


def _worded(choice: Choice, ranges: Ranges) -> Iterator[tuple[Choice, tuple[str, ...]]]:
    """A variant for each combination of the words listed for its flags, with the flags compared."""
    kernel, listed = choice.kernel, {}
    for flag, given in {**kernel.range, **ranges}.items():
        if flag in kernel.flags:
            typed = (word.strip() for word in range_text(given).split(","))
            listed[flag] = tuple(dict.fromkeys(kernel.spellings.get(w, w) for w in typed))
            if not set(listed[flag]) <= set(kernel.flags[flag]):
                raise InputError(
                    f"range: {flag} of {kernel.name} takes {', '.join(kernel.flags[flag])}, "
                    f"not {range_text(given)!r:.60}"
                )
    compared = tuple(flag for flag, words in listed.items() if len(words) > 1)
    for words in itertools.product(*listed.values()):
        yield choice._replace(flags=choice.flags | dict(zip(listed, words, strict=True))), compared


def _compared_dims(target: Target) -> list[str]:
    """Those with listed values. Of a built-in kernel's, all but the inner block size are sizes."""
    pairs = zip(target.kernel.dims, target.axes, strict=True)
    listed = [dim for dim, axis in pairs if len(axis.values) > 1]
    return [dim for dim in listed if dim == "ib" or not target.is_built_in]


def _with_cache(target: Target, worker: WorkerSpec, cache: Cache | None) -> Target:
    if cache or worker.is_accelerator or not (target.focus and target.kernel.modes):
        return dataclasses.replace(target, cache=cache or "cold")
    if target.recorded.seconds and target.weight > _NEGLIGIBLE_WEIGHT:
        return dataclasses.replace(target, cold_shares=())
    shape, _ = max(target.focus, key=lambda each: each[1])
    specs = operand_specs(target, shape) if target.is_built_in else ()
    is_small = 0 < sum(math.prod(each.shape) * each.dtype.itemsize for each in specs) < _WARM_BYTES
    return dataclasses.replace(target, cache="warm" if is_small else "cold")


def require_covered(choices: Sequence[Choice], plan: Plan) -> None:
    """Warn of kernels that no worker can run, and refuse a plan with nothing to measure."""
    covered = {target.kernel for target in plan.targets}
    named = [choice for choice in choices if not choice.is_optional]
    lacking = ", ".join(dict.fromkeys(c.kernel.name for c in named if c.kernel not in covered))
    devices = ", ".join(dict.fromkeys(worker.device for worker in plan.machine.workers))
    if not plan.targets:
        raise InputError(f"kernels: {lacking} cannot run on {devices}; choose others, or --workers")
    if lacking:
        warnings.warn(f"{lacking} cannot run on {devices}; left out", ModelWarning, stacklevel=2)


def targets_of(choice: Choice, worker: WorkerSpec) -> Iterator[Target]:
    """One for each implementation that the worker can run. The axes are still to be set."""
    kernel, recorded = choice.kernel, choice.recorded
    is_strided = recorded.increment > 1
    if is_strided and worker.is_accelerator:
        return  # a vector reaches a GPU packed
    for each in kernel.implementations if can_run(worker, kernel) else ():
        if each.kind == worker.kind:
            name = STRIDED if is_strided else each.name
            variant = choice.flags | ({IMPLEMENTATION_FLAG: name} if name else {})
            yield Target(
                key=Key.make(kernel.name, worker.device, variant),
                kernel=kernel,
                function=each.function,
                axes=(Axis(1, LARGEST_SIZE),) * len(kernel.dims),
                weight=choice.weight,
                focus=choice.focus,
                recorded=recorded,
                leading_dimension=None if worker.is_accelerator else recorded.leading_dimension,
                increment=recorded.increment,
            )


def capacity(worker: WorkerSpec) -> int:
    """The bytes that operands may take in this worker's memory."""
    if not worker.is_accelerator:
        return host_bytes() * 3 // 4
    if probe := KINDS[worker.kind].probe_capacity:
        return probe(worker)
    with closing(open_memory(worker)) as memory:
        return memory.capacity()


def fitting_size(target: Target, room: float, size: int) -> int:
    """`size`, halved until the target's operands fit in `room` bytes at that size."""
    need = _footprint(target)
    while size > 1 and need(size) > room:
        size = 2 ** math.ceil(math.log2(size) - 1)
    return size


def _bounded(
    target: Target, worker: WorkerSpec, room: int, sharing: int, size: int | None, ranges: Ranges
) -> Target:
    """The target with its axes: as named, as the application used them, or up to a default."""
    kernel = target.kernel
    if unknown := [dim for dim in kernel.range if dim not in (*kernel.dims, *kernel.flags)]:
        raise InputError(
            f"kernels: {kernel.name} has a range for {unknown[0]}, but no such dimension"
        )
    given = {**kernel.range, **ranges}
    named = {dim: parse_range(dim, given[dim]) for dim in kernel.dims if dim in given}
    if target.focus:
        columns = zip(kernel.dims, *(shape for shape, _ in target.focus), strict=True)
        used = {
            dim: Axis(min(sizes), min(max(sizes), size or LARGEST_SIZE)) for dim, *sizes in columns
        }
        axes = [Axis(min(axis.low, axis.high), axis.high) for axis in used.values()]
        return dataclasses.replace(target, axes=tuple(map(named.get, kernel.dims, axes)))
    target = dataclasses.replace(target, axes=tuple(map(named.get, kernel.dims, target.axes)))
    need = _footprint(target)
    if len(named) == len(kernel.dims):
        if need(target.largest) > room:
            raise InputError(
                f"range: {target.key} needs {format_bytes(need(target.largest))} at its largest, "
                f"where there is room for {format_bytes(room)}; narrow --range"
            )
        return target
    if size and need(size) > room:
        raise InputError(
            f"max-size: {size} needs {format_bytes(need(size))} for {target.key}, where there is "
            f"room for {format_bytes(room)}; try --max-size {fitting_size(target, room, size)}"
        )
    # Each worker has operands of its own.
    limit = fitting_size(target, room / sharing / _COPIES, size or _default_size(target, worker))
    if size and limit < size:
        message = (
            f"sizes on {worker.device} end at {limit}, so that all workers' operands fit in memory"
        )
        warnings.warn(message, ModelWarning, stacklevel=2)
    least = 1 if target.is_built_in else min(_USERS_SMALLEST, max(limit // _USERS_SMALLEST, 1))
    free = Axis(least, limit)
    target = dataclasses.replace(target, axes=tuple(named.get(dim, free) for dim in kernel.dims))
    # Only a default range is passed, and only by kernels whose operands cost little to make.
    goes_further = not (size or named) and uses_pools(target) and _has_matrix(target)
    far_bytes = min(need(2 * limit), room / sharing / _COPIES) if goes_further else 0
    return dataclasses.replace(target, far_bytes=far_bytes)


def _has_matrix(target: Target) -> bool:
    specs = operand_specs(target, (1,) * len(target.axes)) if target.is_built_in else ()
    return any(len(spec.shape) == 2 for spec in specs)


def _default_size(target: Target, worker: WorkerSpec) -> int:
    kind, need = KINDS[worker.kind], _footprint(target)
    if _has_matrix(target):
        # More threads pay only on larger matrices.
        return kind.max_size * min(math.ceil(worker.threads**0.5), 4)
    if need(2**20) == need(2**10):  # its dimensions are counts of something else
        return KINDS["cpu"].max_size
    return max((2**n for n in range(31) if need(2**n) <= kind.max_operand_bytes), default=1)


def _footprint(target: Target) -> Footprint:
    if not target.is_built_in:
        return _users_footprint(target)

    def need(size: int) -> float:
        shape = tuple(size if axis.high == LARGEST_SIZE else axis.high for axis in target.axes)
        return float(operand_bytes(target, shape))

    return need


def _users_footprint(target: Target) -> Footprint:
    """A power law through what `inputs` makes at two small sizes."""
    seen: dict[int, int] = {}
    growing = [i for i, axis in enumerate(target.axes) if not axis.values] or range(
        len(target.axes)
    )
    first = max(4, min(target.axes[i].low for i in growing) if target.kernel.modes else 4)
    for size in (first * 2**step for step in range(6)):
        try:
            shape = small_shape(target, size)
            arrays = [] if shape is None else make_inputs(target, shape, 0)
        except Exception as error:  # a user's functions may raise anything
            raise InputError(
                f"kernels: {target.kernel.name}: making operands of size {size} raised "
                f"{type(error).__name__}: {error}; correct `inputs`, or rule out sizes with `valid`"
            ) from error
        if shape is not None:
            reach = max(1, *(shape[i] for i in growing))
            seen[reach] = max(sum(array.nbytes for array in arrays), 1)
        if len(seen) > 1 and max(seen.values()) > 2**18:
            break
    if not seen:
        raise InputError(f"kernels: {target.kernel.name}: `valid` accepts no small shape")
    last, *before = sorted(seen, reverse=True)
    power = math.log(seen[last] / seen[before[0]], last / before[0]) if before else 1
    return lambda size: seen[last] * (size / last) ** max(round(power), 0)
