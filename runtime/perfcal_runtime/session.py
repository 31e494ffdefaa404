"""Where a runtime runs: its workers, what carries their tasks out, and what it remembers."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from perfcal_runtime import devices
from perfcal_runtime.core.interfaces import Executor
from perfcal_runtime.core.platform import Platform
from perfcal_runtime.core.scheduler import Scheduler
from perfcal_runtime.executors.dask.connection import Cluster, connect
from perfcal_runtime.executors.threads import LocalExecutor
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.schema import Fingerprint
from perfcal_runtime.perfmodel.discovery import find_model, warn_if_unfit
from perfcal_runtime.perfmodel.history import History, history_path
from perfcal_runtime.perfmodel.predictor import Predictor


@dataclass(frozen=True, kw_only=True)
class Statistics:
    seconds: float  # since the runtime started
    tasks: dict[str, int]  # that succeeded, by device class
    kernels: dict[str, dict[str, int]]  # the same, by kernel first
    bytes_moved: int
    links: dict[str, int]  # bytes, by `source->target`
    idle_seconds: dict[str, float]  # by worker


def gather_statistics(scheduler: Scheduler, catalogue: Predictor, seconds: float) -> Statistics:
    workers = scheduler.platform.workers
    tasks = Counter({worker.device: 0 for worker in workers})
    kernels: dict[str, dict[str, int]] = {}
    for (kernel, device), tally in catalogue.tallies.items():
        if tally.ran:
            tasks[device] += tally.ran
            kernels.setdefault(kernel, {})[device] = tally.ran
    moved = scheduler.coherence.bytes_moved if scheduler.coherence else {}
    return Statistics(
        seconds=seconds,
        tasks=dict(tasks),
        kernels=kernels,
        bytes_moved=sum(moved.values()),
        links={f"{source}->{target}": count for (source, target), count in moved.items()},
        idle_seconds={each.name: max(seconds - each.busy_seconds, 0.0) for each in workers},
    )


class Setting(NamedTuple):
    platform: Platform
    executor: Executor
    history: History


def this_machine(
    model: Model | str | os.PathLike[str] | None,
    workers: Mapping[str, int] | None,
    blas: Mapping[str, str] | None,
) -> Setting:
    loaded = None if model is None else load_model(model)
    machine = devices.plan_workers(workers, blas=blas)
    here = devices.fingerprint(machine)
    loaded = loaded or find_model(here)
    warn_if_unfit(loaded, here)
    return on_threads(machine, loaded, History(history_path(here)))


def on_threads(machine: devices.Machine, model: Model | None, history: History) -> Setting:
    executor = LocalExecutor(machine)
    try:
        capacities = executor.open_gpus()
    except BaseException:
        executor.close()  # the GPUs before the one that failed
        raise
    platform = Platform(machine.workers, model, capacities=capacities, can_run=devices.can_run)
    return Setting(platform, executor, history)


def on_cluster(
    cluster: Cluster,
    model: Model | str | os.PathLike[str] | None,
    workers: Mapping[str, int] | None,
    blas: Mapping[str, str] | None,
) -> Setting:
    """With no model, a calibration of these nodes serves, or else one of the first node alone."""
    loaded = None if model is None else load_model(model)
    with ExitStack() as resources:
        client = resources.enter_context(connect(cluster))
        # These need Dask, whose absence `connect` has explained.
        from perfcal_runtime.executors.dask.executor import DaskExecutor
        from perfcal_runtime.executors.dask.nodes import plan_fleet, probe_workers

        probes = probe_workers(client, blas)
        fleet = plan_fleet(probes, workers, loaded.file.fingerprint if loaded else None)
        here, alone = fleet.fingerprint, probes[fleet.nodes[0].address].fingerprint
        loaded = loaded or find_model(here) or find_model(alone)
        both = Fingerprint(hardware=here.hardware | alone.hardware, libraries=here.libraries)
        warn_if_unfit(loaded, both)
        platform = Platform(fleet.workers, loaded, capacities={}, can_run=fleet.can_run)
        history = History(history_path(here))
        return Setting(platform, DaskExecutor(client, fleet, resources.pop_all()), history)
