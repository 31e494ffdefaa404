"""`calibrate` and `validate`. They import the rest once they have started the budget's clock."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from perfcal.address_space import load_blas_within_limit, require_buffers

if TYPE_CHECKING:
    from perfcal.calibration.campaign import Calibration
    from perfcal.calibration.validation import Validation
    from perfcal.measure.kernel_spec import KernelNames
    from perfcal.samples.columns import Source
    from perfcal_runtime.executors.dask.connection import Cluster
    from perfcal_runtime.models import Model


def calibrate(
    *,
    out: str | os.PathLike[str] = "calibrations/local",
    kernels: KernelNames | None = None,
    precisions: str | Sequence[str] | None = None,
    budget: float | None = None,
    max_size: int | None = None,
    workers: Mapping[str, int] | None = None,
    cache: str | None = None,
    blas: Mapping[str, str] | None = None,
    cluster: Cluster | None = None,
    threads: int | Sequence[int] | None = None,
    seed: int | None = None,
    target_error: float | None = None,
    resume: bool = False,
    report: bool = True,
    quiet: bool = False,
    shapes: Source | None = None,
    range: Mapping[str, str | Sequence[int] | Sequence[str]] | None = None,
    command: str | Sequence[str] | None = None,
    time_pattern: str | None = None,
    label: str | None = None,
    program: Sequence[str | os.PathLike[str]] | None = None,
    cover: Source | Sequence[Source] | None = None,
    device: str | Sequence[str] | None = None,
) -> Calibration:
    """Time kernels on this machine, fit them, add them to the folder `out`, and return its model.

    kernels: names as `--kernels` takes them, or codelets. By default, those that linalg calls.
    precisions: of s, d, c and z. By default s and d.
    budget: seconds for the whole call, 60 by default.
    max_size: the greatest dimension. The default suits each device.
    workers: how many of each device class to use and keep busy. By default, all.
    cache: `cold` (the default) or `warm`.
    blas: libraries by name. Each adds the device class `cpu-NAME`.
    cluster: calibrate every node of a Dask cluster instead, named as for `Runtime`.
    threads: the cores of each CPU worker, 1 by default. Several give the classes `cpu-tN`.
    seed: of shapes, order and operands, 0 by default.
    target_error: a median error at which a kernel needs no more time.
    resume: go on with an interrupted calibration. Options left out are then as they were.
    report: whether to write the HTML report.
    quiet: print no progress on stderr.
    shapes: a table of an application's calls, which then decides kernels, ranges and effort.
    range: sizes and choices, such as `{"n": "64:4096", "bs": [16, 32], "way": ["rows", "tiles"]}`.
    command: a program to time as the kernel that `kernels` names, such as `"./prog {n}"`.
    time_pattern: finds the time in the program's output, such as `"Elapsed: (.+) us"`.
    label: a text to save with the calibration, such as a commit.
    program: an application and its arguments. It is run once, outside the budget, and the
        libraries that it ran on are then calibrated for its calls.
    cover: calls such as `"dgemm m=4000 n=4000 k=8"`, or tables of calls. Those that the folder's
        entries extrapolate to are timed under the same conditions, and join their samples. The
        default budget then follows from their predicted times.
    device: the classes that `cover` applies to. By default, all.

    A kernel that crashes, hangs or computes a wrong result gets a warning and is listed in the
    result's `failed`. The others are published.

    Bad input raises `InputError` before anything is timed. If no kernel gives a usable result,
    `RuntimeError` says why, and the folder's entries stay as they were.
    """
    started = time.perf_counter()
    load_blas_within_limit()
    # The budget covers these imports, which take a second or two.
    from perfcal.calibration.application import application_calls, application_choices
    from perfcal.calibration.campaign import CalibrationRun
    from perfcal.calibration.programs import record_program, with_installed_library
    from perfcal.calibration.settings import checked
    from perfcal.measure.command import command_codelet
    from perfcal.measure.kernel_spec import Choice, choose
    from perfcal_runtime.errors import InputError

    settings = checked(
        budget=budget,
        max_size=max_size,
        cache=cache,
        threads=threads,
        seed=seed,
        target_error=target_error,
        workers=workers,
        range=range,
        label=label,
        has_shapes=None if shapes is None and program is None and cover is None else True,
    )
    _require_command(command, time_pattern)
    if cover is not None:
        from perfcal.calibration.covering import CoveringRun

        _require_cover_alone(
            kernels=kernels,
            precisions=precisions,
            max_size=max_size,
            workers=workers,
            cache=cache,
            cluster=cluster,
            threads=threads,
            target_error=target_error,
            shapes=shapes,
            range=range,
            command=command,
            program=program,
        )
        for library in (blas or {}).values():
            require_buffers(library)
        sources = [cover] if isinstance(cover, str) or not isinstance(cover, Sequence) else cover
        devices = device.split(",") if isinstance(device, str) else device or ()
        covering = CoveringRun(Path(out), settings, sources, devices, blas=blas, resume=resume)
        return covering.run(started, None, report=report, quiet=quiet)
    if device is not None:
        raise InputError("--device goes with --cover; otherwise choose classes with --workers")
    choices = None
    if command is not None:
        choices = [
            Choice(command_codelet(kernels, command, settings.range or {}, time_pattern), {})
        ]
    elif kernels is not None or precisions is not None:
        choices = choose(kernels, precisions)
    calls = None
    if program is not None:
        _require_program_alone(shapes=shapes, command=command, cluster=cluster)
        paused = time.perf_counter()
        run = record_program(program, Path(out), blas, workers, report=report, quiet=quiet)
        started += time.perf_counter() - paused
        calls, blas, settings = run.calls, run.blas, run.with_own_workers(settings)
        choices = application_choices(
            calls, choices, run.devices[0], alone="cpu" not in run.devices
        )
    elif shapes is not None:
        calls = application_calls(shapes, choices)
        may_add = workers is None and cluster is None
        blas, device = with_installed_library(calls, blas, may_add=may_add)
        choices = application_choices(calls, choices, device, alone=False)
    if cluster is not None:
        from perfcal_runtime.executors.dask.connection import connect

        with connect(cluster) as client:
            from perfcal.calibration.cluster.campaign import ClusterCalibration

            fleet = ClusterCalibration(
                client, Path(out), settings, choices, blas=blas, resume=resume
            )
            return fleet.run(started, calls, report=report, quiet=quiet)
    for library in (blas or {}).values():
        require_buffers(library)
    campaign = CalibrationRun(Path(out), settings, choices, blas=blas, resume=resume)
    return campaign.run(started, calls, report=report, quiet=quiet)


def _require_program_alone(**others: object) -> None:
    from perfcal_runtime.errors import InputError

    for name in (name for name, value in others.items() if value is not None):
        advice = "use perfcal record, and then --shapes" if name == "cluster" else "give one"
        raise InputError(f"--{name} does not go with a program to record; {advice}")


def _require_cover_alone(**others: object) -> None:
    from perfcal_runtime.errors import InputError

    for name in (name for name, value in others.items() if value is not None):
        option = "a program" if name == "program" else f"--{name.replace('_', '-')}"
        raise InputError(f"--cover keeps the folder's own conditions, so leave out {option}")


def _require_command(command: object, time_pattern: str | None) -> None:
    from perfcal_runtime.errors import InputError

    if command is None and time_pattern is not None:
        raise InputError("time-pattern: it reads the output of --command; give that too")


def validate(
    model: str | os.PathLike[str] | Model,
    *,
    budget: float = 15.0,
    kernels: KernelNames | None = None,
    workers: Mapping[str, int] | None = None,
    blas: Mapping[str, str] | None = None,
    seed: int = 0,
    quiet: bool = False,
    command: str | Sequence[str] | None = None,
    time_pattern: str | None = None,
) -> list[Validation]:
    """Time shapes that the model has not seen, and say how each of its entries fares.

    Each entry is timed within its measured range, with the cache mode, threads and busy workers
    that it was measured with. Nothing is written.

    budget: seconds for the whole call.
    kernels: only these. A model loads no code, so a kernel of your own must be named again.
    workers: only these device classes, with this many workers busy.
    blas: the libraries behind `cpu-NAME` classes, as given to `calibrate`.
    seed: of the shapes.
    quiet: print no progress on stderr.
    command: the program behind a kernel, as given to `calibrate`. `kernels` names that, if the
        model has several of your own.
    time_pattern: finds the time in the program's output, as given to `calibrate`.

    A kernel that crashes, hangs or computes a wrong result, now or in the calibration, has the
    verdict `failed` and infinite errors.
    """
    started = time.perf_counter()
    load_blas_within_limit()
    # The budget covers these imports, which take a second or two.
    from perfcal.calibration.budget import Budget
    from perfcal.calibration.settings import budget_of, seed_of
    from perfcal.calibration.validation import plan_validation, program_choice, run_validation
    from perfcal.measure.kernel_spec import Choice, choose
    from perfcal_runtime.models import load_model

    seconds, seed, loaded = budget_of(budget), seed_of(seed), load_model(model)
    _require_command(command, time_pattern)
    if command is not None:
        choices: list[Choice] | None = [program_choice(loaded, kernels, command, time_pattern)]
    else:
        choices = None if kernels is None else choose(kernels, "sdcz")
    for library in (blas or {}).values():
        require_buffers(library)
    planned = plan_validation(loaded, choices, workers=workers, blas=blas, seed=seed)
    return run_validation(planned, Budget(seconds, started), quiet=quiet)
