"""`calibrate --shapes`: the kernels, threads and strides of an application's calls."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from perfcal.measure.kernel_spec import Choice
from perfcal.measure.records import Plan, RecordedUse
from perfcal.record.calls import RecordedCalls, read_calls
from perfcal.samples.columns import Source
from perfcal.samples.table import STRIDED
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG, Codelet
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models.schema import BATCH

#: The least weight of a variant, where the one with all the time has 1.
_LEAST_WEIGHT = 0.02


def application_calls(source: Source, named: Sequence[Choice] | None) -> RecordedCalls:
    """Read a table of calls, which may hold a user's own kernels among those that are `named`."""
    codelets = {choice.kernel.name: choice.kernel for choice in named or ()}
    own = {name: kernel for name, kernel in codelets.items() if kernels.find(name) is not kernel}
    only = next(iter(codelets)) if len(codelets) == 1 else None
    return read_calls(source, codelets=own, kernel=only)


def application_choices(
    calls: RecordedCalls, named: Sequence[Choice] | None, device: str | None, *, alone: bool
) -> list[Choice]:
    """A choice for each variant in a table of calls. Kernels that are `named` narrow them down.

    `device` is the class that has the recorded library. With `alone`, SciPy's is not timed too.
    """
    codelets = {choice.kernel.name: choice.kernel for choice in named or ()}
    table = calls.table
    is_timed = table["time_s"].notna().all() and table["time_s"].any()
    speed = table["arithmetic_s"].median() if "arithmetic_s" in table else 0
    run = RecordedUse(
        callers=calls.callers,
        device=device,
        is_alone=alone,
        arithmetic_seconds=float(speed) if speed > 0 else None,
    )
    choices: list[Choice] = []
    unknown = []
    for name, rows in table.groupby("kernel", sort=False):
        kernel = codelets.get(name) if named else kernels.find(name)
        if kernel is not None:
            choices += _variants(kernel, rows, run, is_timed)
        elif not named:
            unknown.append(name)
    if not choices:
        listed = ", ".join(table["kernel"].unique()[:12])
        raise InputError(
            f"there is no call of a kernel to calibrate (the calls are of {listed}); "
            "name a kernel of your own with --kernels FILE.py:NAME"
        )
    if unknown:
        message = f"there is no built-in kernel for {', '.join(unknown)}; left out"
        warnings.warn(message, ModelWarning, stacklevel=2)
    # Time goes where the program's goes, tempered so that small parts get a model too.
    total = sum(choice.weight for choice in choices)
    return [c._replace(weight=max(math.sqrt(c.weight / total), _LEAST_WEIGHT)) for c in choices]


def _variants(
    kernel: Codelet, rows: pd.DataFrame, run: RecordedUse, is_timed: bool
) -> Iterator[Choice]:
    """Each choice's weight is its recorded time, or else an estimate from its flops."""
    dims = list(kernel.dims)
    flags = {
        flag: rows[flag].fillna(values[0]) if flag in rows else values[0]
        for flag, values in kernel.flags.items()
    }
    rows = rows.assign(**flags, _strided=rows.get(IMPLEMENTATION_FLAG, "") == STRIDED)
    rows = rows[(rows[[dim for dim in dims if dim != "l"]] > 0).all(axis=1)]
    if BATCH in rows and BATCH not in dims:  # a batch is timed as its products
        batch = rows[BATCH].fillna(1).clip(lower=1)
        rows = rows.assign(count=rows["count"] * batch, time_s=rows["time_s"] / batch)
    for (is_strided, *values), calls in rows.groupby(["_strided", *flags], sort=False):
        variant = dict(zip(flags, values, strict=True))
        if any(value not in kernel.flags[flag] for flag, value in variant.items()):
            continue
        each = calls["time_s"] if is_timed else _guessed_seconds(kernel, calls[dims], variant)
        calls = calls.assign(total=calls["count"] * each + 1e-12)
        by_shape = calls.groupby(dims, as_index=False)[["total", "count"]].sum()
        shapes = list(map(tuple, by_shape[dims].astype(int).to_numpy().tolist()))
        total, means = by_shape["total"].sum(), by_shape["total"] / by_shape["count"]
        recorded = run._replace(
            seconds=dict(zip(shapes, means, strict=True)) if is_timed else None,
            threads=_typical(calls.dropna(subset="threads"), "threads"),
            leading_dimension=_typical(calls, "ld") if "ld" not in dims else None,
            increment=(_typical(calls, "inc") or 2) if is_strided else 1,
        )
        focus = tuple(zip(shapes, by_shape["total"] / total, strict=True))
        yield Choice(kernel, variant, True, weight=float(total), focus=focus, recorded=recorded)


def _typical(calls: pd.DataFrame, column: str) -> int | None:
    """The column's median by time, with an empty cell as 0. None without the column or rows."""
    if column not in calls or calls.empty:
        return None
    values, weights = calls[column].fillna(0), calls["total"]
    return int(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _guessed_seconds(kernel: Codelet, shapes: pd.DataFrame, flags: Mapping[str, str]) -> np.ndarray:
    """Rough times that only divide the budget."""
    rows = shapes.astype(int).to_dict("records")
    flops = kernel.flops or (lambda **call: math.prod(call[dim] for dim in kernel.dims))
    return np.array([1e-7 + 3e-11 * flops(**dims, **flags) for dims in rows])


def describe_conditions(plan: Plan) -> Iterator[str]:
    """A line for each cache mode and thread count, with the kernels that got it."""
    groups: dict[tuple[str, int], dict[str, None]] = {}
    for target in plan.targets:
        threads = plan.workers(target)[0].threads
        flags = "".join(target.flags[flag] for flag in target.kernel.flags)
        name = f"{target.key.kernel}:{flags}" if flags else target.key.kernel
        mode = target.cache if target.cold_shares is None else "warm and cold"
        groups.setdefault((mode, threads), {})[name] = None
    for (cache, threads), names in groups.items():
        count = "1 thread" if threads == 1 else f"{threads} threads"
        yield f"Timing {cache}, with {count}: {', '.join(names)}."
