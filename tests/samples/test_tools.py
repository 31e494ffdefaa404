"""What tools call a flag, a device and a type, and the tools that have a row in `TOOLS`."""

import json
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from perfcal import fit_tables, predict
from perfcal.samples import tools
from perfcal.samples.timing_table import TableOptions, read_timings
from perfcal_runtime.errors import InputError, ModelWarning
from support.tool_tables import gemms
from support.tools import require

pytestmark = pytest.mark.filterwarnings("ignore:.*no device column")

SIZES = (30, 50, 80, 120, 200, 300, 500, 800)


def read(source, kernel=None, **options):
    return read_timings(source, TableOptions(kernel, **options))


def saved(content, name="results.json"):
    if isinstance(content, pd.DataFrame):
        content.to_csv(name := "results.csv", index=False)
    else:
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


@pytest.mark.parametrize(
    ("kernel", "cells", "expected"),
    [
        ("dsyrk", {"transA": "T"}, {"trans": "T"}),
        ("dgemv", {"transpose_a": "T", "transB": "N"}, {"trans": "T"}),
        ("dtrsm", {"trans": "notrans"}, {"transa": "N"}),
        ("dtrsm", {"Transpose": "N"}, {"transa": "N"}),
        ("dsyrk", {"trans": "", "transa": "T"}, {"trans": "T"}),
        ("dsyrk", {"trans": "N", "transa": "T"}, {"trans": "N"}),
        ("dgemm", {"transA": 112, "transB": 111.0}, {"transa": "T", "transb": "N"}),
        ("dtrsm", {"side": 141, "uplo": 121, "diag": 132}, {"side": "L", "uplo": "U", "diag": "U"}),
        ("zgemm", {"beta": "(0: 0)"}, {"beta": "0"}),
        ("zgemm", {"beta": "(0: -2)"}, {"beta": "1"}),
        ("zgemm", {"beta": "(0.0,0.0)"}, {"beta": "0"}),
    ],
)
def test_a_flag_is_read_however_the_tool_spells_it(kernel, cells, expected):
    samples = read(gemms().assign(**cells), kernel).samples
    assert samples[list(expected)].drop_duplicates().to_dict("records") == [expected]


def test_one_transpose_beside_a_gemm_is_not_dropped_in_silence():
    with pytest.warns(ModelWarning, match="trans is not read"):
        read(gemms().assign(trans="NT"), "dgemm")


def test_a_devices_number_is_no_name():
    with pytest.raises(InputError, match="give --device cuda"):
        read(gemms().assign(device=1), "dgemm")
    assert set(read(gemms().assign(device=1), "dgemm", device="cuda").samples.device) == {"cuda"}
    several = gemms().assign(device=[0, 0, 1, 1, 1])
    assert set(read(several, "dgemm", device="cuda").samples.device) == {"cuda-0", "cuda-1"}
    assert set(read(several.assign(gpu="H100"), "dgemm").samples.device) == {"H100"}


@pytest.mark.parametrize(
    ("operation", "op_class", "stored", "expected"),
    [
        ("cutlass_simt_sgemm_64x64", "simt", "f32:column", ("sgemm", None)),
        ("cutlass_tensorop_s1688f16gemm_64x64", "tensorop", "f32:column", ("sgemm", "fp16")),
        ("cutlass_tensorop_s1688bf16gemm_64x64", "tensorop", "f32:column", ("sgemm", "bf16")),
        ("cutlass_tensorop_s1688tf32gemm_64x64", "tensorop", "f32:column", ("sgemm", "tf32")),
        ("cutlass_tensorop_d884gemm_64x64", "tensorop", "f64:column", ("dgemm", None)),
    ],
)
def test_a_cutlass_kernel_has_the_type_that_it_computes_in(operation, op_class, stored, expected):
    table = gemms().assign(Provider="CUTLASS", OperationKind="gemm", Operation=operation)
    table = table.assign(op_class=op_class, A=stored, Runtime=table.pop("time_s") * 1e3)
    row = read(saved(table.drop(columns="time_s", errors="ignore"))).samples.iloc[0]
    assert (row.kernel, row.get("dtype"), row.device) == (*expected, "cuda")
    assert row.time_s == pytest.approx(gemms().time_s[0])


@pytest.mark.parametrize(
    ("layouts", "flags"),
    [("row column column", "TN"), ("column row column", "NT"), ("row row row", "NN")],
)
def test_cutlass_layouts_are_transposes(layouts, flags):
    table = gemms().assign(Provider="CUTLASS", OperationKind="gemm", op_class="simt")
    operands = {name: f"f32:{each}" for name, each in zip("ABC", layouts.split(), strict=True)}
    table = table.assign(**operands, Runtime=table.pop("time_s") * 1e3)
    samples = read(saved(table)).samples
    assert set(samples.transa + samples.transb) == {flags}


def test_google_benchmarks_threads_are_kept_apart():
    runs = [
        {"name": f"BM_sum/{n}{suffix}", "real_time": n / count, "cpu_time": n, "time_unit": "us"}
        for n in SIZES
        for suffix, count in [("", 1), ("/threads:4", 4)]
    ]
    path = saved(pd.DataFrame(runs))
    with pytest.raises(InputError, match="threads is 1 in some and 4 in others"):
        fit_tables(path)
    model = fit_tables(path, where={"threads": 4}).model
    assert model.predict("BM_sum", arg1=400) == pytest.approx(100e-6, rel=0.01)


def pytest_benchmark(tests):
    runs = [
        {"name": f"{name}[{n}]", "params": {"n": n}, "options": {"min_time": 5e-6, "min_rounds": 5}}
        | {"stats": {"mean": 9, "median": n * factor, "rounds": n // 7, "iterations": 10}}
        for name, factor in tests.items()
        for n in SIZES
    ]
    return saved({"machine_info": {}, "benchmarks": runs})


def test_pytest_benchmark_needs_no_option():
    path = pytest_benchmark({"test_sort": 1e-6, "test_sum": 3e-6})
    assert fit_tables(path).model.predict("test_sum", n=100) == pytest.approx(3e-4, rel=0.01)
    assert "columns benchmark, name;" in fit_tables(path, kernel="both").summaries[0].warnings[0]


def test_options_may_still_name_a_parameter_by_its_title():
    path = pytest_benchmark({"test_sort": 1e-6})
    assert read(path, "k", dims=["params.n"]).kernels["k"].dims == ("params_n",)
    assert read(path, "k", time="stats.mean:s").kernels["k"].dims == ("params_n",)
    for columns in ({}, {"n": "params.n"}):
        samples = read(path, "dpotrf", time="stats.median:s", columns=columns).samples
        assert tuple(samples.n) == SIZES


@pytest.mark.parametrize("form", ["json", "csv"])
def test_hyperfines_own_output_needs_only_the_kernels_name(form):
    require("hyperfine")
    words = ["hyperfine", "-N", "-r", "2", "-L", "n", "1,20,300", "seq {n}", "seq -w {n}"]
    subprocess.run([*words, "--export-json", "r.json", "--export-csv", "r.csv"], check=True)
    timings = read(f"r.{form}", "seq")
    assert timings.kernels["seq"].dims == ("n",)
    assert timings.samples.n.tolist() == [1, 1, 20, 20, 300, 300]
    assert timings.samples.command.tolist() == ["seq {n}", "seq -w {n}"] * 3
    medians = [each["median"] for each in json.loads(Path("r.json").read_text())["results"]]
    assert timings.samples.time_s.tolist() == pytest.approx(medians)


@pytest.mark.filterwarnings("ignore:.*left out")
def test_hyperfines_programs_are_told_apart_and_its_failures_left_out():
    runs = [
        {"command": f"./{name} {n}", "median": n * factor, "mean": 1, "user": 0, "system": 0}
        | {"exit_codes": [0, int(name == "broken")], "parameters": {"n": str(n)}}
        for n in SIZES
        for name, factor in {"a": 1e-3, "b": 4e-3, "broken": 1e-6}.items()
    ]
    path = saved({"results": runs})
    fitted = fit_tables(path, kernel="job")
    assert "unused column command;" in fitted.summaries[0].warnings[0]
    assert len(fitted.left_out[0].places) == len(SIZES)
    model = fit_tables(path, kernel="job", by="command").model
    (result,) = predict(model, "job", {"n": 100, "command": "./b {n}"})
    assert result.seconds == pytest.approx(0.4, rel=0.01)


def test_a_log_of_mkl_is_fitted():
    lines = [
        f"MKL_VERBOSE DPOTRF(U,{n},0x1,{n},0) {n**3 / 1e4}us CNR:OFF Dyn:1 FastMM:1 TID:0  NThr:2"
        for n in SIZES
    ]
    lines.append("MKL_VERBOSE DUNHEARD(7,0x1) 3.1us CNR:OFF Dyn:1 FastMM:1 TID:0  NThr:2")
    with pytest.warns(ModelWarning, match="dunheard left out"):
        model = fit_tables(saved("\n".join(lines), "run.log")).model
    assert model.predict("dpotrf", n=100, uplo="U") == pytest.approx(1e-4, rel=0.01)


def test_a_tool_is_added_with_one_row(monkeypatch):
    row = tools.Tool("ticker", {"job", "took"}, time="took:us", parameters=r"arg_(.+)")
    monkeypatch.setattr(tools, "TOOLS", (*tools.TOOLS, row))
    samples = read(saved("job,arg_n,took,laps\nx,8,2,5\nx,16,4,7\n", "t.csv"), "k").samples
    assert samples[["n", "time_s"]].to_numpy().tolist() == [[8, 2e-6], [16, 4e-6]]
