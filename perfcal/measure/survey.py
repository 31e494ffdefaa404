"""Measuring this machine: its links, its launches and a plan's kernels. Nothing is written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from perfcal.measure.bench import LiveBench, open_bench
from perfcal.measure.links import measure_links
from perfcal.measure.loop import Outcome, Reviewer, measure
from perfcal.measure.records import Clock, Plan, Sample, Target
from perfcal.measure.runtime_costs import RuntimeCosts, measure_runtime_costs
from perfcal.measure.study import Review
from perfcal_runtime.codelets import Shape
from perfcal_runtime.models.schema import Conditions, Link

_WARM_UP_PART, _LINK_PART = 0.2, 0.08
#: The part of a budget that commands measure for, even where all else would take the whole.
MEASURING_PART = 0.25


@dataclass(frozen=True, kw_only=True)
class MachineFacts:
    """What a survey learnt besides its samples. Mappings are by device class."""

    outcome: Outcome
    conditions: dict[str, Conditions]
    dispatch_seconds: dict[str, float]  # of the least call
    launch_seconds: dict[str, float]
    memory_bytes: dict[str, int]
    links: tuple[Link, ...]
    runtime: RuntimeCosts = RuntimeCosts()  # noqa: RUF009 (immutable)


def survey(
    plan: Plan,
    *,
    seconds: float,
    sink: Callable[[Sample], None],
    clock: Clock,
    origin: float | None = None,
    earlier: Iterable[Sample] = (),
    review: Reviewer | None = None,
    reserve: Callable[[], float] = float,
    at_least: float = 0.0,
    links: bool = True,
) -> MachineFacts:
    """Start the plan's workers, run `loop.measure` on them, and stop them, all in `seconds`.

    `sink` is called on the workers' threads, one at a time, and should be quick.
    """
    end = clock() + seconds
    runtime = measure_runtime_costs(plan.machine) if links else RuntimeCosts()
    devices = {worker.device: worker for worker in plan.machine.workers}
    on_gpus = {device: worker for device, worker in devices.items() if worker.kind != "cpu"}
    with open_bench(
        plan, warm_up=_WARM_UP_PART * max(seconds, at_least, 0.1), clock=clock
    ) as bench:
        overheads = {device: bench.overheads(worker) for device, worker in devices.items()}
        room = {device: bench.gpus[each.memory].capacity() for device, each in on_gpus.items()}
        gpus = bench.gpus if links else {}
        found = measure_links(gpus, seconds=_LINK_PART * max(seconds, at_least), clock=clock)
        outcome = measure(
            plan,
            bench,
            seconds=end - clock(),
            clock=clock,
            sink=sink,
            origin=origin,
            earlier=earlier,
            review=review and partial(_at_rest, bench, review),
            reserve=reserve,
            at_least=at_least,
        )
        return MachineFacts(
            outcome=outcome,
            conditions={device: plan.conditions(device, bench.threads) for device in devices},
            dispatch_seconds={device: overheads[device].dispatch for device in devices},
            launch_seconds={device: overheads[device].launch for device in on_gpus},
            memory_bytes=room,
            links=tuple(found),
            runtime=runtime,
        )


def _at_rest(
    bench: LiveBench, review: Reviewer, target: Target, timings: Mapping[Shape, Sequence[float]]
) -> Review | None:
    bench.rest()
    return review(target, timings)
