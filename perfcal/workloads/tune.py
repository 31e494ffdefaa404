"""`perfcal tune`: the best tile and policy for a workload, by simulation."""

from __future__ import annotations

import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from perfcal.graphs.trace_file import TraceBesideReal
from perfcal.workloads.execution import program_of, require_memory, timed_call
from perfcal.workloads.graph import (
    CLEARLY,
    GraphSimulator,
    GraphTuning,
    Progress,
    advice_on,
    is_graph,
)
from perfcal.workloads.machines import MachineOptions, WorkerCounts, model_for, one_machine
from perfcal.workloads.problems import Workload, whole_number
from perfcal.workloads.registry import WORKLOADS, make_workload
from perfcal_runtime import InputError, Model, Runtime
from perfcal_runtime.core.platform import Platform
from perfcal_runtime.executors.simulated import TimeSpent, as_modelled
from perfcal_runtime.policies import DEFAULT, POLICIES, make_policy, policy_name
from perfcal_runtime.runtime import session_of
from perfcal_runtime.simulation.autotune import candidate_tiles, rule_of_thumb
from perfcal_runtime.simulation.guesses import Guesses, find_guesses
from perfcal_runtime.simulation.simulator import UnmodelledError, simulate_once, virtual_runtime

#: The sweep ends at a tiling this much slower than the best, or with this many tasks.
PAST_THE_BEST, MOST_TASKS, MOST_NATIVE_TASKS = 1.04, 30_000, 500_000
REAL_ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class Trial:
    tile: int
    policy: str
    executor: str  # native, which a run has only if it names no policy; threads; or dask
    seconds: float  # simulated
    tasks: int
    extrapolated: float  # the share of its time that is guessed or extrapolated
    measured_seconds: float | None = None  # the median of real runs, where it was confirmed

    @property
    def named_policy(self) -> str | None:
        """The `policy` argument that makes a run like this one."""
        return None if self.executor == "native" else self.policy


@dataclass(frozen=True, kw_only=True)
class Tuning:
    tile: int
    policy: str
    executor: str  # native, which a run has only if it names no policy; threads; or dask
    seconds: float
    measured_seconds: float | None
    trials: tuple[Trial, ...]  # by tile, then policy
    # Of the best trial, as `simulate` gives them:
    guessed: list[str]
    extrapolated: float
    advice: list[str]
    borrowed: str | None  # whose GPU it is


class _Simulations:
    """The trials of one workload on one machine, with what each guessed."""

    def __init__(self, job: Workload, platform: Platform) -> None:
        self.job, self.platform = job, platform
        self.guesses: dict[tuple[int, str | None], Guesses] = {}  # by tile and named policy

    def trial(self, tile: int, policy: str | None) -> Trial:
        """With no policy, on the native executor if the machine allows that."""
        program, spent = program_of(self.job, tile), TimeSpent()
        chosen = None if policy is None else make_policy(policy)
        with virtual_runtime(self.platform, chosen) as runtime:
            executor = session_of(runtime).executor_name()
        run = simulate_once(program, self.platform, chosen, as_modelled, spent)
        guesses = find_guesses(self.platform, spent)
        trial = Trial(
            tile=tile,
            policy=policy_name(make_policy(chosen)),
            executor=executor,
            seconds=run.seconds + self.job.serial_seconds,
            tasks=sum(run.tasks.values()),
            extrapolated=guesses.share,
        )
        self.guesses[tile, trial.named_policy] = guesses
        return trial


def tune(
    workload: str,
    matrix: str | os.PathLike[str] | None = None,
    *,
    size: int | None = None,
    columns: int | None = None,
    tiles: Sequence[int] | None = None,
    precision: str = "d",
    model: Model | str | os.PathLike[str] | None = None,
    with_: str | os.PathLike[str] | None = None,
    policy: str | None = None,
    workers: WorkerCounts | None = None,
    link: str | None = None,
    task_overhead: str | float | None = None,
    blas: Mapping[str, str] | None = None,
    confirm: int = 0,
    trace: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Tuning | GraphTuning:
    """Simulate a sweep of tiles and then the other policies, or rank the policies for a graph.

    tiles: those to try. By default, from one tile to ever finer, while that pays.
    policy: keep to this one.
    confirm: run the best so many for real on this machine, and choose among them by that.
    trace: write the best trial's trace to this file.
    with_, link, task_overhead, progress: as for `simulate`.
    """
    options, counts = MachineOptions.parse(link, task_overhead), one_machine(workers, "tune")
    first = None if policy is None else policy_name(make_policy(policy))
    recorder = None if trace is None else TraceBesideReal(Path(trace))
    unused = {"size": size, "columns": columns, "tiles": tiles, "blas": blas, "confirm": confirm}
    if is_graph(workload, **unused, precision=precision != "d"):
        return GraphSimulator(matrix, model, with_, options, progress).tune(
            counts, policy, recorder
        )
    if confirm and with_ is not None:
        raise InputError("--confirm runs on this machine, which lacks the GPU that --with borrows")
    if str(workload).lower() not in WORKLOADS:
        raise InputError(
            f"no workload is called {workload!r}: use {', '.join(WORKLOADS)} or graph. "
            "To tune a kernel of your own, "
            "time the values of its choices with `perfcal calibrate --kernels NAME "
            '--command "./prog {n} {bs}" --range n=64:2048 --range bs=16,32,64 --out DIR`, or with '
            "--kernels FILE.py:NAME, and rank them with `perfcal predict DIR NAME n=1000`"
        )
    job = make_workload(workload, size=size, columns=columns, precision=precision, matrix=matrix)
    loaded, borrowed = model_for(model, blas, with_)
    platform = options.platform(loaded, counts)
    if whole_number("confirm", confirm):
        require_memory(job, len(platform.workers))
    for tile in tiles or ():
        job.require_tile(whole_number("tile", tile, 1))
    simulations = _Simulations(job, platform)
    if tiles:
        trials = [simulations.trial(tile, first) for tile in dict.fromkeys(tiles)]
    else:
        trials = _sweep(simulations, first)
    best = min(trials, key=_merit)
    if policy is None and (best.executor != "native" or best.tasks <= MOST_TASKS):
        trials += [simulations.trial(best.tile, name) for name in _rivals(platform)]
    trials.sort(key=_merit)
    if confirm:
        counts = counts or {device.name: device.workers for device in loaded.file.devices}
        trials[:confirm] = _confirmed(job, trials[:confirm], loaded, counts, blas, seed)
    if recorder is not None:
        program = program_of(job, trials[0].tile)
        named = trials[0].named_policy
        simulate_once(program, platform, make_policy(named) if named else None, trace=recorder)
    guesses = simulations.guesses[trials[0].tile, trials[0].named_policy]
    return Tuning(
        tile=trials[0].tile,
        policy=trials[0].policy,
        executor=trials[0].executor,
        seconds=trials[0].seconds,
        measured_seconds=trials[0].measured_seconds,
        trials=tuple(sorted(trials, key=lambda trial: (trial.tile, trial.policy))),
        guessed=guesses.sentences,
        extrapolated=guesses.share,
        advice=advice_on(loaded, guesses.calls),
        borrowed=borrowed,
    )


def _merit(trial: Trial) -> float:
    return trial.seconds * (CLEARLY if trial.policy == DEFAULT else 1)


def _sweep(simulations: _Simulations, policy: str | None) -> list[Trial]:
    job, platform = simulations.job, simulations.platform
    trials: list[Trial] = []
    usual, refusal = rule_of_thumb(platform, job.longest), None
    for tile in candidate_tiles(max(job.longest, 1), steps=3):
        try:
            trials.append(simulations.trial(tile, policy))
        except UnmodelledError:
            raise
        except InputError as error:  # such as a tile that no GPU can hold
            refusal = error
            continue
        least = min(trial.seconds for trial in trials)
        past_the_best = tile <= usual and trials[-1].seconds > PAST_THE_BEST * least
        most = MOST_NATIVE_TASKS if trials[-1].executor == "native" else MOST_TASKS
        if past_the_best or trials[-1].tasks > most:
            break
    if not trials and refusal is not None:
        raise refusal
    return trials


def _rivals(platform: Platform) -> Iterable[str]:
    """The other policies worth trying. On equal workers the dm policies differ only in order."""
    alike = len({(worker.device, worker.memory) for worker in platform.workers}) == 1
    return ("ws", "dmda") if alike else (name for name in POLICIES if name != DEFAULT)


def _confirmed(
    job: Workload,
    trials: Sequence[Trial],
    model: Model,
    workers: Mapping[str, int],
    blas: Mapping[str, str] | None,
    seed: int,
) -> list[Trial]:
    """Real runs, in turns so that drift hits all alike. The quickest comes first."""
    inputs = job.inputs(whole_number("seed", seed))
    times: dict[Trial, list[float]] = {trial: [] for trial in trials}
    for trial in [*trials] * REAL_ROUNDS:
        with Runtime(model, workers=workers, policy=trial.named_policy, blas=blas) as runtime:
            times[trial].append(timed_call(job, runtime, inputs, trial.tile)[1])
    medians = {trial: statistics.median(each) for trial, each in times.items()}
    ranked = sorted(medians, key=medians.__getitem__)
    return [replace(trial, measured_seconds=medians[trial]) for trial in ranked]
