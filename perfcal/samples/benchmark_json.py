"""The nested results of Google Benchmark, NVBench and Kernel Tuner, flattened to plain tables.

Each gives the columns `benchmark`, `status`, a time with its unit, and one for each parameter.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from perfcal.samples.csv_dialect import Cells

Record = dict[str, Any]


class ToolResults(NamedTuple):
    """A record for each timing, and which of its keys are sizes and which other settings."""

    records: list[Record]
    sizes: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()


def tool_results(document: Any) -> ToolResults | None:
    """The results in a JSON document, or None if none of the tools wrote it."""
    if not isinstance(document, dict):
        return None
    if {"benchmarks", "devices"} <= document.keys():
        return _nvbench(document)
    if {"benchmarks", "context"} <= document.keys():
        return ToolResults(document["benchmarks"])  # `with_benchmark_arguments` does the rest
    if {"cache", "tune_params_keys"} <= document.keys():
        return _kernel_tuner_cache(document)
    if {"results", "schema_version"} <= document.keys():
        return _kernel_tuner_results(document)
    return None


#: NVBench's mean seconds of one launch: timed alone, among many launches, or on the CPU only.
_NVBENCH_TIMES = ("nv/cold/time/gpu/mean", "nv/batch/time/gpu/mean", "nv/cpu_only/time/cpu/mean")


def _nvbench(document: Record) -> ToolResults:
    gpus = {device["id"]: device["name"] for device in document["devices"] or ()}
    records = []
    axis_types: dict[str, str] = {}
    for benchmark in document["benchmarks"]:
        for state in benchmark["states"]:
            axes = state["axis_values"] or ()
            axis_types |= {axis["name"]: axis["type"] for axis in axes}
            summaries = {each["tag"]: each.get("data", ()) for each in state["summaries"] or ()}
            alone, batched, on_cpu = (
                _by_name(summaries.get(tag, ())).get("value") for tag in _NVBENCH_TIMES
            )
            records.append(
                {
                    "benchmark": benchmark["name"],
                    "device_name": "cpu" if on_cpu else gpus.get(state["device"]),
                    **_by_name(axes),
                    "time_s": alone or batched or on_cpu,
                    "batch_time_s": batched,
                    "status": "skipped" if state["is_skipped"] else "ok",
                }
            )
    sizes = tuple(name for name, kind in axis_types.items() if kind == "int64")
    return ToolResults(records, sizes, tuple(axis_types))


def _by_name(values: Iterable[Record]) -> Record:
    return {each["name"]: each["value"] for each in values}


def _kernel_tuner_cache(document: Record) -> ToolResults:
    problem = document.get("problem_size")
    extents = zip("xyz", problem if isinstance(problem, list) else [problem], strict=False)
    # An extent may also be an expression in the tunable parameters.
    sizes = {f"size_{axis}": size for axis, size in extents if isinstance(size, int)}
    tunables = tuple(document["tune_params_keys"])
    records = [
        {
            "benchmark": document["kernel_name"],
            "device_name": document["device_name"],
            **sizes,
            **{name: result[name] for name in tunables},
            **_tuned_time(result.get("time")),
        }
        for result in document["cache"].values()
    ]
    return ToolResults(records, tuple(sizes), tunables)


def _kernel_tuner_results(document: Record) -> ToolResults:
    """What `store_output_file` writes. It names no kernel, device or problem size."""
    records = [
        {**result["configuration"], **_tuned_time(_by_name(result["measurements"]).get("time"))}
        for result in document["results"]
    ]
    tunables = tuple(document["results"][0]["configuration"]) if records else ()
    return ToolResults(records, tunables, tunables)


def _tuned_time(milliseconds: object) -> Record:
    """A configuration that did not run has no time, or the name of its error in place of one."""
    ran = isinstance(milliseconds, (int, float))
    return {"time_ms": milliseconds if ran else None, "status": "ok" if ran else "failed"}


_AGGREGATE = re.compile(r"_(?:mean|median|stddev|cv|BigO|RMS)$")
_RUN_OPTION = re.compile(
    r"(?:min_time|min_warmup_time|iterations|repeats|threads):.*|(?:real|manual|process)_time"
)
_NOT_COUNTERS = frozenset(
    {"name", "run_name", "run_type", "family_index", "per_family_instance_index", "iterations"}
    | {"repetitions", "repetition_index", "aggregate_name", "aggregate_unit"}
    | {"error_occurred", "skipped"}
)


def with_benchmark_arguments(cells: Cells) -> Cells:
    """Google Benchmark's JSON or CSV, with a column for each argument in a name.

    `BM_gemm/m:64/128_mean` gives `m`, `arg2`, and the benchmark `BM_gemm_mean`. Any other table
    is returned as it is.
    """
    titles = set(cells.titles)
    if not {"name", "real_time", "cpu_time", "time_unit"} <= titles or cells.frame.empty:
        return cells
    runs = cells.frame.set_axis(list(cells.titles), axis=1)
    parsed = pd.DataFrame(map(_parse_name, runs.to_dict("records")), index=runs.index)
    arguments = tuple(title for title in parsed if title not in ("benchmark", "status"))
    counters = runs[[title for title in runs if title not in _NOT_COUNTERS and title not in parsed]]
    joined = pd.concat([parsed, counters], axis=1)
    frame = joined.set_axis(range(joined.shape[1]), axis=1)
    return replace(cells, frame=frame, titles=tuple(joined), sizes=arguments, settings=arguments)


def _parse_name(run: Mapping[str, Any]) -> Record:
    name = str(run["name"])
    statistic = run.get("aggregate_name")
    if isinstance(statistic, str) and statistic:
        name = name.removesuffix(f"_{statistic}")
        # A statistic of the user's own need not be a time.
        suffix = f"_{statistic}" if statistic in ("mean", "median") else "_stddev"
    else:
        suffix = found[0] if (found := _AGGREGATE.search(name)) else ""
        name = name.removesuffix(suffix)
    labels: list[str] = []
    arguments: dict[str, str] = {}
    for part in name.split("/"):
        if _RUN_OPTION.fullmatch(part):
            continue
        if argument := re.fullmatch(r"(?:(.+):)?(-?\d+)", part):
            arguments[argument[1] or f"arg{len(arguments) + 1}"] = argument[2]
        else:
            labels.append(part)
    failed = any(str(run.get(key)).casefold() == "true" for key in ("error_occurred", "skipped"))
    status = "failed" if failed else "ok"
    return {"benchmark": "/".join(labels) + suffix, **arguments, "status": status}
