"""What perfcal knows of other tools: the names that many of them use, and `TOOLS`.

Most tools print a plain table that the usual names explain. These are spelled as `column_name`
gives them, in order of preference. A tool whose output needs more has a row in `TOOLS`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from perfcal_runtime import kernels
from perfcal_runtime.models.schema import NUMBER_TYPES

Record = dict[str, Any]

#: Columns that name the kernel whatever they hold.
KERNEL_COLUMNS = ("function", "routine", "benchmark")
#: Columns that name the kernel if they hold BLAS names. Often they name an implementation.
BLAS_NAME_COLUMNS = (
    *KERNEL_COLUMNS,
    *("rocblas_function", "func", "op", "op_name", "operation", "operationkind"),
    *("kernel_name", "kernelname", "name"),
)
DEVICE_COLUMNS = ("device_name", "gpu", "gpu_name", "gpu_model", "gfx", "gcnarchname")
BATCH_COLUMNS = ("batch_count", "batchcount", "batch", "batch_size", "batchsize")
TRANSPOSE_COLUMNS = re.compile(r"trans(?:pose)?_?([ab]?)")
#: The values of CBLAS's enumerations, which Chameleon and PLASMA print.
CBLAS_FLAGS = {"111": "N", "112": "T", "113": "C", "121": "U", "122": "L"}
CBLAS_FLAGS |= {"131": "N", "132": "U", "141": "L", "142": "R"}
#: Columns that hold a number type whatever their cells are.
TYPE_COLUMNS = re.compile(r"(?:(?:gemm|in|input|a)_)?(?:dtype|data_?type)|a_type")
#: Columns that hold a number type if all their cells are known ones.
POSSIBLE_TYPE_COLUMNS = ("precision", "prec", "type", "a", "t")

_TYPES = {
    "fp32": r"s|single|float|(?:f|fp|float)32|32f",
    "fp64": r"d|double|(?:f|fp|float)64|64f",
    "complex64": r"c|complex64|c32|cf32|f32_c",
    "complex128": r"z|complex128|c64|cf64|f64_c",
    "fp16": r"h|half|(?:f|fp|float)16|16f",
    "bf16": r"(?:bf|bfloat)16|16bf",
    "tf32": r"(?:tf|xf|tfloat|tensorfloat)32",
    "fp8": r"(?:f|bf|fp|float)8(?:_?(?:e\dm\d|fn|fnuz)\w*)?|(?:8f_|f)?e[45]m[23]",
}
_TYPE_AFFIXES = re.compile(r"^(?:torch\.|np\.|numpy\.|cuda_r_|hip_r_|__(?:nv_)?)|(?:_r|_t|:\w+)$")
_PRECISION_OF_TYPE = {"fp32": "s", "fp64": "d", "complex64": "c", "complex128": "z"}

_LIBRARY_PREFIX = re.compile(r"^(?:cblas|cublas|rocblas|hipblas|lapacke|magma|bm)_?")
_GPU = re.compile(
    r"(?<![a-z0-9])(?:nvidia(?! grace)|geforce|quadro|tesla|titan [vx]|radeon|instinct"
    r"|[rg]tx(?: ?\d+)?|gfx\d{2}\w+|sm_?\d{2,3}a?|mi\d{2,3}[ax]?|g?[abhpv][1238]00"
    r"|a[1-4]0g?|a[2-6]000|l4|l40s?|t4|k[248]0[mx]?|arc [ab]\d+|data center gpu)(?![a-z0-9])"
)


def number_type(cell: str) -> str | None:
    """`bf16` for `torch.bfloat16` or `bf16_r`, and so on. None for an unknown type."""
    plain = _TYPE_AFFIXES.sub("", cell.casefold())
    return next((name for name, forms in _TYPES.items() if re.fullmatch(forms, plain)), None)


def computed_type(stored: str, compute_type: str, op_class: str, operation: str) -> str:
    """The type in which a product is computed. Tensor cores round single-precision inputs.

    rocBLAS and hipBLASLt say so in `compute_type`, and CUTLASS in `op_class` and the kernel's name.
    """
    if number_type(stored) != "fp32":
        return stored
    if "tensorop" in op_class.casefold():
        return half[1] if (half := re.search(r"\d(b?f16)gemm", operation)) else "tf32"
    return "tf32" if re.search("[tx]f32", compute_type.casefold()) else stored


def blas_name(cell: str) -> str | None:
    """The built-in kernel or family that a name such as `cublasSgemm` stands for, if any."""
    plain = _LIBRARY_PREFIX.sub("", cell.casefold())
    plain = re.sub(r"(?<=gemm)_?(?:strided)?_?(?:batched)?_?(?:ex|v2)?$|_$", "", plain)
    return plain if kernels.find(plain) or plain in kernels.FAMILIES else None


def typed_kernel(kernel: str, cell: str) -> tuple[str, str]:
    """The kernel and the value of its `dtype` flag for a row that states a number type.

    The type chooses a built-in kernel's precision. One that BLAS has no letter for is a variant
    of single precision.
    """
    known = number_type(cell)
    stated = kernels.find(kernel)
    family = kernels.family_of(kernel)
    if not cell or family not in kernels.FAMILIES:
        return kernel, known or cell
    letter = _PRECISION_OF_TYPE.get(known or "", "s")
    if stated and stated.precision in "cz":
        # The type of a complex kernel is often given as that of its parts.
        letter = {"s": "c", "d": "z"}.get(letter, letter)
    if known is None:
        return (kernel if stated else kernels.get(letter + family).name), cell
    return kernels.get(letter + family).name, known if known in NUMBER_TYPES else ""


def names_gpu(text: str) -> bool:
    """Whether the text holds a GPU's product name or architecture, such as `H100` or `gfx942`."""
    plain = text.casefold()
    return not plain.startswith("cpu") and bool(_GPU.search(plain))


def is_gpu(device: str) -> bool:
    """Whether a table's device is a GPU, by its class or its product name."""
    return device.casefold().startswith(("cuda", "gpu")) or names_gpu(device)


class ToolResults(NamedTuple):
    """A row for each timing. Where the tool tells them, the columns that are sizes."""

    frame: pd.DataFrame
    sizes: tuple[str, ...] = ()


class Tool(NamedTuple):
    """How to know a tool's output, and what its columns mean."""

    name: str
    marks: set[str]  # titles that its table has, all of them
    read: Callable[[Any], ToolResults] = ToolResults  # is given that table
    nested: bool = False  # its JSON is no table, so `marks` are keys and `read` is given it all
    time: str = ""  # as `--time` would say it, where the title has no unit
    parameters: str = ""  # the pattern of a parameter's title, with a group for its name
    device: str = "cpu"  # is assumed where nothing names one


def _nvbench(document: Record) -> ToolResults:
    gpus = {device["id"]: device["name"] for device in document["devices"] or ()}
    records = []
    axis_types: dict[str, str] = {}
    for benchmark in document["benchmarks"]:
        for state in benchmark["states"]:
            axes = state["axis_values"] or ()
            axis_types |= {axis["name"]: axis["type"] for axis in axes}
            summaries = {each["tag"]: each.get("data", ()) for each in state["summaries"] or ()}
            # The mean seconds of one launch: timed alone, among many, or on the CPU only.
            alone, batched, on_cpu = (
                _by_name(summaries.get(f"nv/{tag}/mean", ())).get("value")
                for tag in ("cold/time/gpu", "batch/time/gpu", "cpu_only/time/cpu")
            )
            device = "cpu" if on_cpu else gpus.get(state["device"])
            records.append(
                {"benchmark": benchmark["name"], "device_name": device, **_by_name(axes)}
                | {"time_s": alone or batched or on_cpu, "batch_time_s": batched}
                | {"status": "skipped" if state["is_skipped"] else "ok"}
            )
    sizes = tuple(name for name, kind in axis_types.items() if kind == "int64")
    return ToolResults(pd.DataFrame(records), sizes)


def _by_name(values: Iterable[Record]) -> Record:
    return {each["name"]: each["value"] for each in values}


def _kernel_tuner_cache(document: Record) -> ToolResults:
    problem = document.get("problem_size")
    extents = zip("xyz", problem if isinstance(problem, list) else [problem], strict=False)
    # An extent may also be an expression in the tunable parameters.
    sizes = {f"size_{axis}": size for axis, size in extents if isinstance(size, int)}
    tunables = tuple(document["tune_params_keys"])
    common = {"benchmark": document["kernel_name"], "device_name": document["device_name"], **sizes}
    records = [
        common | {name: result[name] for name in tunables} | _tuned_time(result.get("time"))
        for result in document["cache"].values()
    ]
    return ToolResults(pd.DataFrame(records), tuple(sizes))


def _kernel_tuner_results(document: Record) -> ToolResults:
    """What `store_output_file` writes. It names no kernel, device or problem size."""
    records = [
        result["configuration"] | _tuned_time(_by_name(result["measurements"]).get("time"))
        for result in document["results"]
    ]
    tunables = tuple(document["results"][0]["configuration"]) if records else ()
    return ToolResults(pd.DataFrame(records), tunables)


def _tuned_time(milliseconds: object) -> Record:
    """A configuration that did not run has no time, or the name of its error in place of one."""
    ran = isinstance(milliseconds, (int, float))
    return {"time_ms": milliseconds if ran else None, "status": "ok" if ran else "failed"}


_HYPERFINE_PARAMETER = r"parameters?[._](.+)"
_RUN_OPTION = re.compile(r"(min_(warmup_)?time|iterations|repeats):.*|(real|manual|process)_time")
_NOT_COUNTERS = frozenset(
    {"name", "run_name", "run_type", "family_index", "per_family_instance_index", "iterations"}
    | {"repetitions", "repetition_index", "aggregate_name", "aggregate_unit"}
    | {"error_occurred", "skipped"}
)


def _google_benchmark(runs: pd.DataFrame) -> ToolResults:
    """`BM_gemm/m:64/128_mean` gives the columns `m` and `arg2`, and the name `BM_gemm_mean`."""
    parsed = pd.DataFrame(map(_parse_run_name, runs.to_dict("records")), index=runs.index)
    if "threads" in parsed:
        parsed["threads"] = parsed["threads"].fillna("1")
    counters = runs[[title for title in runs if title not in _NOT_COUNTERS and title not in parsed]]
    sizes = tuple(title for title in parsed if title not in ("benchmark", "status", "threads"))
    return ToolResults(pd.concat([parsed, counters], axis=1), sizes)


def _parse_run_name(run: Mapping[str, Any]) -> Record:
    name, statistic = split_statistic(str(run["name"]))
    if isinstance(stated := run.get("aggregate_name"), str) and stated:
        # A statistic of the user's own need not be a time.
        name = str(run["name"]).removesuffix(f"_{stated}")
        statistic = stated if stated in ("mean", "median") else "stddev"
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
    benchmark = "/".join(labels) + (statistic and f"_{statistic}")
    return {"benchmark": benchmark, **arguments, "status": "failed" if failed else "ok"}


def split_statistic(name: str) -> tuple[str, str]:
    """`gemm` and `stddev` for the row `gemm_stddev`. A plain row's statistic is empty."""
    match = re.fullmatch(r"(.*)_(mean|median|stddev|cv|BigO|RMS)", name)
    return (match[1], match[2]) if match else (name, "")


def _hyperfine(runs: pd.DataFrame) -> ToolResults:
    """Each command gets `{n}` for its parameter's value again, so that it names one program."""
    commands = runs["command"].astype(str).tolist()
    for match in filter(None, map(re.compile(_HYPERFINE_PARAMETER).fullmatch, runs)):
        for at, value in enumerate(map(str, runs[match[0]])):
            if value.isdecimal():
                commands[at] = f"{{{match[1]}}}".join(
                    re.split(rf"(?<!\d){value}(?!\d)", commands[at])
                )
    codes = runs.get("exit_codes", [()] * len(runs))
    runs = runs.assign(
        command=commands, status=["failed" if set(each) - {0} else "ok" for each in codes]
    )
    return ToolResults(runs.drop(columns="times", errors="ignore"))


def _pytest_benchmark(runs: pd.DataFrame) -> ToolResults:
    """The benchmark of `test_sort[64]` is `test_sort`."""
    runs = runs.assign(benchmark=runs["name"].str.partition("[")[0])
    return ToolResults(runs.drop(columns="stats.data", errors="ignore"))


def _cutlass(runs: pd.DataFrame) -> ToolResults:
    """An operand such as `f16:row` is transposed if its layout is not the result's."""
    if not {"A", "B", "C"} <= set(runs):
        return ToolResults(runs)
    a, b, c = (runs[operand].astype(str).str.contains(":row") for operand in "ABC")
    letters = {False: "N", True: "T"}
    return ToolResults(runs.assign(transa=(a != c).map(letters), transb=(b != c).map(letters)))


TOOLS = (
    Tool(
        "CUTLASS", {"Provider", "op_class", "Runtime"}, _cutlass, time="Runtime:ms", device="cuda"
    ),
    Tool("Google Benchmark", {"name", "real_time", "cpu_time", "time_unit"}, _google_benchmark),
    Tool(
        "hyperfine",
        {"command", "mean", "median", "user", "system"},
        _hyperfine,
        time="median:s",
        parameters=_HYPERFINE_PARAMETER,
    ),
    Tool("Kernel Tuner", {"cache", "tune_params_keys"}, _kernel_tuner_cache, nested=True),
    Tool("Kernel Tuner", {"results", "schema_version"}, _kernel_tuner_results, nested=True),
    Tool("NVBench", {"benchmarks", "devices"}, _nvbench, nested=True),
    Tool(
        "pytest-benchmark",
        {"name", "stats.mean", "stats.median", "stats.rounds"},
        _pytest_benchmark,
        time="stats.median:s",
        parameters=r"params\.(.+)",
    ),
)
#: Stands for any other source of a table.
UNKNOWN_TOOL = Tool("", set())


def tool_of(marks: Iterable[str], nested: bool = False) -> Tool:
    """The tool that writes a table with these titles, or nested JSON with these keys."""
    found = set(marks)
    return next((t for t in TOOLS if t.nested == nested and t.marks <= found), UNKNOWN_TOOL)
