"""`simulate` and `run`: a workload on a virtual clock, and for real beside its prediction."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from resource import getpagesize
from typing import Any

import numpy as np

from perfcal.address_space import THREAD_BYTES, address_space
from perfcal.graphs.trace_file import TraceBesideReal
from perfcal.units import format_bytes, format_seconds
from perfcal.workloads.graph import GraphSimulator, Progress, SimulatedGraph, advice_on, is_graph
from perfcal.workloads.machines import (
    MachineOptions,
    WorkerCounts,
    is_table,
    machines_in,
    model_for,
    one_machine,
)
from perfcal.workloads.problems import Inputs, Workload, whole_number
from perfcal.workloads.registry import make_workload
from perfcal_runtime import InputError, Model, Policy, Runtime, devices, load_model
from perfcal_runtime.devices.cpu.topology import require_host_memory
from perfcal_runtime.executors.dask.connection import Cluster
from perfcal_runtime.linalg.arguments import tile_size
from perfcal_runtime.native.library import kernel_library
from perfcal_runtime.policies import make_policy, policy_name
from perfcal_runtime.policies.plan import forget_plans
from perfcal_runtime.runtime import session_of
from perfcal_runtime.session import Statistics
from perfcal_runtime.simulation import simulator
from perfcal_runtime.simulation.simulator import modelled_platform, simulate_once
from perfcal_runtime.trace import Trace

# `perfcal simulate`: a workload on a virtual clock.


@dataclass(frozen=True, kw_only=True)
class SimulatedWorkload(simulator.Simulation):
    workload: str
    shape: tuple[int, int]
    precision: str
    tile: int
    policy: str
    executor: str  # native, threads or dask
    workers: dict[str, int]
    gflops: float
    analysis_seconds: float  # of a sparse matrix: timed here, and part of `seconds`
    borrowed: str | None  # whose GPU it is
    advice: list[str]  # what to measure, where much is extrapolated


Simulated = SimulatedWorkload | SimulatedGraph


def simulate(
    workload: str,
    matrix: str | os.PathLike[str] | None = None,
    *,
    size: int | None = None,
    columns: int | None = None,
    tile: int | None = None,
    precision: str = "d",
    model: Model | str | os.PathLike[str] | None = None,
    with_: str | os.PathLike[str] | None = None,
    policy: str | Policy | None = None,
    workers: WorkerCounts | None = None,
    link: str | None = None,
    task_overhead: str | float | None = None,
    blas: Mapping[str, str] | None = None,
    noise: bool = False,
    runs: int = simulator.RUNS,
    trace: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Simulated | list[Simulated]:
    """Predict what `run` would do, or simulate the task graph in a file, on any `workers`.

    matrix: the file of a sparse workload, or of the workload "graph".
    with_: `CALIBRATION[:CLASS]`, whose GPU class and links are added to the model.
    workers: where a class has a list of numbers, the result is a list, with one for each machine.
    link: each GPU's link to the host, such as "12GB/s,10us".
    task_overhead: what each task costs its worker, in place of Python's costs: "2us", or seconds.
    blas: as for `run`. The model must have those classes, and no library is loaded.
    noise: make `runs` runs on durations that scatter as measured, which gives an interval.
    progress: for a graph, is called with what is being done, and the share of it that is done.
    """
    options = MachineOptions.parse(link, task_overhead)
    chosen = None if policy is None else make_policy(policy)
    machines = machines_in(workers) if trace is None else [one_machine(workers, "--trace")]
    unused = {"size": size, "columns": columns, "tile": tile, "blas": blas, "noise": noise}
    results: list[Simulated] = []
    if is_graph(workload, **unused, precision=precision != "d"):
        recorder = None if trace is None else TraceBesideReal(Path(trace))
        graph = GraphSimulator(matrix, model, with_, options, progress)
        results += [graph.simulate(each, policy, recorder) for each in machines]
        return results if is_table(workers) else results[0]
    job = make_workload(workload, size=size, columns=columns, precision=precision, matrix=matrix)
    loaded, borrowed = model_for(model, blas, with_)
    if tile is not None:
        job.require_tile(whole_number("tile", tile, 1))
    for platform in [options.platform(loaded, each) for each in machines]:
        with simulator.virtual_runtime(platform, chosen) as runtime:
            used = job.pick_tile(runtime, tile)
        run = simulator.simulate_on(
            program_of(job, used),
            platform,
            chosen,
            noise=noise,
            runs=runs,
            seed=whole_number("seed", seed),
            trace=trace,
        )
        run = _delayed(run, job.serial_seconds)
        result = SimulatedWorkload(
            **vars(run),
            workload=job.name,
            shape=job.shape,
            precision=precision.lower(),
            tile=used,
            policy=policy_name(make_policy(chosen)),
            executor=session_of(runtime).executor_name(),
            workers=runtime.workers,
            gflops=job.flops / run.seconds / 1e9 if run.seconds else 0.0,
            analysis_seconds=job.serial_seconds,
            borrowed=borrowed,
            advice=advice_on(loaded, run.extrapolated_calls),
        )
        results.append(result)
    return results if is_table(workers) else results[0]


def _delayed(run: simulator.Simulation, seconds: float) -> simulator.Simulation:
    low, high = (None if each is None else each + seconds for each in (run.low, run.high))
    return replace(run, seconds=run.seconds + seconds, low=low, high=high)


def program_of(job: Workload, tile: int) -> simulator.Program:
    def program(runtime: Runtime) -> object:
        return job.call(runtime, job.stand_ins(), tile)

    return program


# Runs a workload for real, beside its prediction.

#: A task holds the GIL for up to about this long, so a run that ends tasks faster waits for it.
_MOST_PYTHON_SECONDS, _FEW_TASKS = 2e-4, 100


@dataclass(frozen=True, kw_only=True)
class Run:
    workload: str
    shape: tuple[int, int]
    precision: str
    tile: int
    policy: str
    executor: str  # native, threads or dask
    workers: dict[str, int]
    seconds: float  # of the whole linalg call, the choice of the tile included
    predicted_seconds: float | None  # None with no model
    gflops: float
    residual: float
    tolerance: float
    passed: bool  # whether the residual is within the tolerance
    tasks: dict[str, int]  # by device class
    kernels: dict[str, dict[str, int]]  # the same, by kernel first
    bytes_moved: int
    advice: list[str]  # where the Python scheduler limited the run, what to do about it


def run(
    workload: str,
    matrix: str | os.PathLike[str] | None = None,
    *,
    size: int | None = None,
    columns: int | None = None,
    tile: int | None = None,
    precision: str = "d",
    model: Model | str | os.PathLike[str] | None = None,
    policy: str | Policy | None = None,
    workers: Mapping[str, int] | None = None,
    blas: Mapping[str, str] | None = None,
    cluster: Cluster | None = None,
    trace: str | os.PathLike[str] | None = None,
    seed: int = 0,
) -> Run:
    """Predict a workload, run it on a random problem, and check the result.

    size: the rows of a dense matrix, and its columns unless those are given.
    tile: by default, the best in simulation.
    model, policy, workers, blas, cluster, trace: as for `Runtime`.
    """
    job = make_workload(workload, size=size, columns=columns, precision=precision, matrix=matrix)
    # The runtime would refuse bad workers, a bad model and a bad trace too, but
    # only once the input has been made.
    threads = len(devices.plan_workers(workers, blas=blas).workers) if cluster is None else 1
    require_memory(job, threads)
    if tile is not None:
        job.require_tile(tile_size(tile))
    loaded, chosen = None if model is None else load_model(model), make_policy(policy)
    if trace is not None:
        Trace(Path(trace))

    inputs = job.inputs(whole_number("seed", seed))
    with Runtime(
        loaded, workers=workers, policy=policy, blas=blas, cluster=cluster, trace=trace
    ) as runtime:
        executor = session_of(runtime).executor_name()
        start = time.perf_counter()
        used = job.pick_tile(runtime, tile)
        choosing = time.perf_counter() - start
        predicted = _predict(job, runtime, used)
        result, calling = timed_call(job, runtime, inputs, used)
        counts = runtime.statistics()
    seconds = choosing + calling
    residual = job.residual(inputs, result)
    return Run(
        workload=job.name,
        shape=job.shape,
        precision=precision.lower(),
        tile=used,
        policy=policy_name(chosen),
        executor=executor,
        workers=runtime.workers,
        seconds=seconds,
        predicted_seconds=predicted,
        gflops=job.flops / seconds / 1e9,
        residual=residual,
        tolerance=job.tolerance,
        passed=residual <= job.tolerance,
        tasks=counts.tasks,
        kernels=counts.kernels,
        bytes_moved=counts.bytes_moved,
        advice=_python_limit(runtime, counts, is_named=policy is not None),
    )


def _python_limit(runtime: Runtime, counts: Statistics, *, is_named: bool) -> list[str]:
    """A sentence if the Python scheduler, which serves one task at a time, limits the run."""
    session, tasks = session_of(runtime), sum(counts.tasks.values())
    each = counts.seconds / max(tasks, 1)
    if session.is_native() or tasks < _FEW_TASKS or each > _MOST_PYTHON_SECONDS:
        return []
    pace = f"it passed a task every {format_seconds(each)}, which is about its own cost"
    remedy = "leave out --policy" if is_named else "install a C compiler"
    native = f", or {remedy} for the native executor" if len(session.platform.memories) == 1 else ""
    return [f"The Python scheduler limits this run: {pace}. Use larger tiles{native}."]


def require_memory(job: Workload, threads: int) -> None:
    """Refuse a run that the machine's memory, or a limit on this process, cannot hold.

    A BLAS library that fails to allocate may exit or hang, so the refusal has to come first.
    """
    what = f"{job.name} of {job.shape[0]:,} x {job.shape[1]:,}"
    advice = "use a smaller size, or predict it with perfcal simulate"
    require_host_memory(what, job.nbytes, advice)
    needed = job.nbytes + (threads + 1) * THREAD_BYTES
    if (space := address_space()) and needed > space.left:
        raise InputError(
            f"{what} needs about {format_bytes(needed)} of memory, and ulimit {space.option} "
            f"leaves {format_bytes(space.left)}: raise that limit, or {advice}"
        )


def timed_call(
    job: Workload, runtime: Runtime, inputs: Inputs, tile: int, *, warm_up: bool = True
) -> tuple[Any, float]:
    """The result and the seconds of the call, with the search for a plan if the policy makes one.

    A hypervisor may take back free memory within seconds. Mapping it again costs many times the
    system's own first touch, and only in some runs, so `warm_up` has it mapped beforehand.
    """
    forget_plans()
    if session_of(runtime).is_native():  # compiling happens once on a machine, so it is not timed
        kernel_library(job.c_source, job.dtype)
    if warm_up:
        np.empty(job.output_bytes, np.uint8)[:: getpagesize()] = 0
    session_of(runtime).restart_clock()
    start = time.perf_counter()
    result = job.call(runtime, inputs, tile)
    return result, time.perf_counter() - start


def _predict(job: Workload, runtime: Runtime, tile: int) -> float | None:
    """What `simulate` gives for these workers. Where it would refuse, guesses fill the gaps."""
    if runtime.model is None:
        return None
    session, program = session_of(runtime), program_of(job, tile)
    # A policy holds the state of one run, so the simulation gets a copy.
    policy = None if session.is_native() else copy.copy(session.scheduler.policy)
    try:
        run = simulate_once(program, modelled_platform(runtime.model, runtime.workers), policy)
    except InputError:
        run = simulate_once(program, session.platform, policy)
    return job.serial_seconds + run.seconds
