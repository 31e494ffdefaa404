"""`calibrate` and `validate`. They import the rest once they have started the budget's clock."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from perfcal.calibration.run import Calibration
    from perfcal.calibration.validation import Validation
    from perfcal.measure.kernel_spec import KernelNames
    from perfcal_runtime.executors.dask.connection import Cluster
    from perfcal_runtime.models import Model
    from perfcal_runtime.models.schema import Entry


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
    threads: int | None = None,
    seed: int | None = None,
    target_error: float | None = None,
    resume: bool = False,
    report: bool = True,
    quiet: bool = False,
) -> Calibration:
    """Time kernels on this machine, fit them, add them to the folder `out`, and return its model.

    kernels: names as `--kernels` takes them, or codelets. By default gemm, trsm, syrk and potrf.
    precisions: of s, d, c and z. By default s and d.
    budget: seconds for the whole call, 60 by default.
    max_size: the greatest dimension. The default suits each device.
    workers: how many of each device class to use and keep busy. By default, all.
    cache: `cold` (the default) or `warm`.
    blas: libraries by name. Each adds the device class `cpu-NAME`.
    cluster: calibrate every node of a Dask cluster instead, named as for `Runtime`.
    threads: the cores of each CPU worker, 1 by default.
    seed: of shapes, order and operands, 0 by default.
    target_error: a median error at which a kernel needs no more time.
    resume: go on with an interrupted calibration. Options left out are then as they were.
    report: whether to write the HTML report.
    quiet: print no progress on stderr.

    Bad input raises `InputError` before anything is timed. If no kernel gives a usable result,
    `RuntimeError` says why, and the folder's model stays as it was.
    """
    started = time.perf_counter()
    # The budget covers these imports, which take a second or two.
    from perfcal.calibration.run import CalibrationRun
    from perfcal.calibration.settings import checked
    from perfcal.measure.kernel_spec import choose

    settings = checked(
        budget=budget,
        max_size=max_size,
        cache=cache,
        threads=threads,
        seed=seed,
        target_error=target_error,
        workers=workers,
    )
    choices = None if kernels is None and precisions is None else choose(kernels, precisions)
    if cluster is not None:
        from perfcal_runtime.executors.dask.connection import connect

        with connect(cluster) as client:
            from perfcal.calibration.cluster.run import ClusterCalibration

            fleet = ClusterCalibration(
                client, Path(out), settings, choices, blas=blas, resume=resume
            )
            return fleet.run(started, report=report, quiet=quiet)
    campaign = CalibrationRun(Path(out), settings, choices, blas=blas, resume=resume)
    return campaign.run(started, report=report, quiet=quiet)


def validate(
    model: str | os.PathLike[str] | Model,
    *,
    budget: float = 15.0,
    kernels: KernelNames | None = None,
    workers: Mapping[str, int] | None = None,
    blas: Mapping[str, str] | None = None,
    seed: int = 0,
    quiet: bool = False,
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
    """
    started = time.perf_counter()
    from perfcal.calibration.validation import validate_entry

    pairs = _fresh(
        model, started, budget, seed=seed, kernels=kernels, workers=workers, blas=blas, quiet=quiet
    )
    return [validate_entry(entry, rows) for entry, rows in pairs]


def fresh_samples(
    model: str | os.PathLike[str] | Model, *, budget: float, seed: int = 0, tiles: bool = True
) -> pd.DataFrame:
    """What `validate` judges by, in the columns of `samples.csv`.

    Without `tiles`, all shapes are log-uniform, with none of the round squares of tiled runs.
    """
    started = time.perf_counter()
    import pandas as pd

    pairs = _fresh(model, started, budget, seed=seed, tiles=tiles)
    return pd.concat([rows for _, rows in pairs], ignore_index=True)


def _fresh(
    model: str | os.PathLike[str] | Model,
    started: float,
    budget: float,
    *,
    seed: int,
    kernels: KernelNames | None = None,
    workers: Mapping[str, int] | None = None,
    blas: Mapping[str, str] | None = None,
    tiles: bool = True,
    quiet: bool = True,
) -> list[tuple[Entry, pd.DataFrame]]:
    # The budget covers these imports, which take a second or two.
    from perfcal.calibration.settings import budget_of, seed_of
    from perfcal.calibration.validation import plan_validation, time_fresh_shapes
    from perfcal.measure.kernel_spec import choose
    from perfcal_runtime.models import load_model

    budget, seed, loaded = budget_of(budget), seed_of(seed), load_model(model)
    choices = None if kernels is None else choose(kernels, "sdcz")
    plans, entries = plan_validation(
        loaded, choices, workers=workers, blas=blas, seed=seed, tiles=tiles
    )
    tables = time_fresh_shapes(plans, budget=budget, started=started, quiet=quiet)
    return [(entry, tables[key]) for key, entry in entries.items() if key in tables]
