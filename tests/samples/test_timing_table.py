"""Other tools' tables, read into samples."""

import gzip
import json
import re
import sys
import warnings
from pathlib import Path

import pandas as pd
import pytest

from perfcal.samples import table_files
from perfcal.samples.timing_table import TableOptions, read_timings
from perfcal.samples.tools import is_gpu
from perfcal_runtime.errors import InputError, ModelWarning
from support import tool_tables as tools
from support.tool_tables import gemms

pytestmark = pytest.mark.filterwarnings("ignore:.*no device column")

RATE = 2 * gemms().m * gemms().n * gemms().k / gemms().time_s / 1e9


def saved(text, name="table.txt"):
    Path(name).write_text(text)
    return name


def read(source, kernel="sgemm", device=None, **options):
    return read_timings(source, TableOptions(kernel, device, **options))


def assert_the_gemms(samples):
    assert samples[["m", "n", "k"]].to_numpy().tolist() == [list(each) for each in tools.SHAPES]
    assert samples.time_s.tolist() == pytest.approx(gemms().time_s.tolist(), rel=1e-5)


def timed(**columns):
    return gemms().drop(columns="time_s").assign(**columns)


@pytest.mark.parametrize(
    ("text", "kernel", "expected"),
    [
        (tools.google_benchmark(), None, {"device": "cpu"}),
        (tools.google_benchmark(plain_runs=False), None, {}),
        (tools.google_benchmark_csv(), None, {}),
        (tools.nvbench(), None, {"device": "NVIDIA L40S"}),
        (tools.rocblas_bench(), "sgemm", {"device": "cuda", "transb": "T", "beta": "0"}),
        (tools.hipblaslt_bench(), "gemm", {"device": "cuda", "transa": "T", "dtype": "tf32"}),
        (tools.blaspp_tester(), "gemm", {"device": "cpu", "transb": "T", "beta": "1"}),
        (tools.blaspp_tester(two_line_header=True), "dgemm", {"transa": "N"}),
    ],
    ids=["google", "aggregates", "csv", "nvbench", "rocblas", "hipblaslt", "blaspp", "old blaspp"],
)
def test_each_tools_output_gives_its_timings(text, kernel, expected):
    timings = read(saved(text), kernel)
    assert_the_gemms(timings.samples)
    for column, value in {"kernel": "sgemm", **expected}.items():
        assert set(timings.samples[column]) == {value}
    assert timings.doubt is None
    assert all("skipped" in remark.cause for remark in timings.left_out)


def test_arguments_without_names_get_the_option_that_names_them():
    path = saved(tools.google_benchmark(named=False))
    with pytest.raises(
        InputError, match=r"--columns m=COLUMN,n=COLUMN,k=COLUMN .*arg1, arg2, arg3"
    ):
        read(path)
    assert_the_gemms(read(path, columns={"m": "arg1", "n": "arg2", "k": "arg3"}).samples)
    assert read(path, "mine").kernels["mine"].dims == ("arg1", "arg2", "arg3")


@pytest.mark.parametrize("closed", [True, False])
def test_a_kernel_tuner_cache_is_read_even_while_it_is_open(closed):
    timings = read(saved(tools.kernel_tuner_cache(4000, closed)), None)
    assert timings.kernels["vector_add"].dims == ("size_x",)
    columns = ["device", "size_x", "block_size_x", "time_s"]
    assert timings.samples[columns].to_numpy().tolist() == [
        ["NVIDIA A40", 4000, "32", 0.008],
        ["NVIDIA A40", 4000, "64", 0.004],
    ]
    assert [remark.places for remark in timings.left_out] == [(2,)]


def test_kernel_tuners_results_have_the_tunable_parameters_as_dimensions():
    results = [
        {"configuration": {"tile": tile}, "measurements": [{"name": "time", "value": 8 / tile}]}
        for tile in (2, 4)
    ]
    samples = read(saved(json.dumps({"results": results, "schema_version": "1.0.0"})), "k").samples
    assert samples[["tile", "time_s"]].to_numpy().tolist() == [[2, 0.004], [4, 0.002]]


WRITERS = {
    "t.parquet": pd.DataFrame.to_parquet,
    "t.xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2),
    "t.csv.gz": pd.DataFrame.to_csv,
    "t.zip": pd.DataFrame.to_csv,
    "columns.json": pd.DataFrame.to_json,
    "split.json": lambda table, path: table.to_json(path, orient="split"),
    "records.json.xz": lambda table, path: table.to_json(path, orient="records"),
    "lines.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "index.csv": lambda table, path: table.to_csv(path, index_label=False),
}


@pytest.mark.filterwarnings("ignore:.*row index")
@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_samples(name):
    WRITERS[name](timed(time_us=gemms().time_s * 1e6, notes=[[1, 2]] * 5), name)
    assert_the_gemms(read(name).samples)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.parquet", "m,n,k", "as Parquet"),
        ("t.xlsx", "m,n,k", "as an Excel workbook"),
        ("t.gz", "m,n,k", "as compressed text"),
        ("t.json", tools.nvbench()[:-9], "as JSON"),
        ("t.json", tools.nvbench().replace("states", "x"), "whole output of"),
        ("t.json", "// timings\n[]", "as JSON"),
        ("t.json", "[]", "no column holds the time"),
        ("t.log", "Took : elapsed in seconds for all\n\nrun 7 1.5\n", "there is no header"),
        (
            "t.log",
            "Wall : elapsed in seconds for all\nCode Size Wall\nA 7 1.5\n",
            "--time Wall:UNIT",
        ),
        ("t.csv", "m,n,k,time_s\n1,1,1,1\n1,1,x,1\n1,x,1,1\n", "only 1 of 3 rows"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(text, name))


def test_the_size_limit_holds_after_unpacking(monkeypatch):
    Path("t.gz").write_bytes(gzip.compress(b"1,1,1,1\n" * 1000))
    monkeypatch.setattr(table_files, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="limit of"):
        read("t.gz")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"extra 'tables'.*pip install '\.\[tables\]'"):
        read(saved("", "t.parquet"))


@pytest.mark.parametrize(
    "columns",
    [
        {"latency (ms)": gemms().time_s * 1e3},
        {"usec": gemms().time_s * 1e6},
        {"duration_s": gemms().time_s, "start_time": 5},
        {"std_ms": 1, "min_ms": 1, "mean_ms": 1, "median_ms": gemms().time_s * 1e3},
        {"cpu_time_ns": 1, "gpu_time_ns": gemms().time_s * 1e9},
        {"time": gemms().time_s * 1e3, "unit": "ms"},
        {"Runtime": gemms().time_s * 1e3, "GFLOPs": RATE},
        {"TFlop/s": RATE / 1e3},
        {"time_s": gemms().time_s, "iters": 50, "gflops": RATE},
        {"time_s": gemms().time_s * 50, "iters": 50, "gflops": RATE},
        {"time_s": gemms().time_s, "count": 50, "threads": 1},
        {"time_s": gemms().time_s, "ms": 7, "ref_time_s": 1},
    ],
    ids=",".join,
)
def test_the_time_is_found_by_its_usual_names(columns):
    timings = read(timed(**columns))
    assert_the_gemms(timings.samples)
    assert timings.doubt is None
    assert_the_gemms(read(timings.samples.drop(columns="kernel")).samples)


@pytest.mark.parametrize(
    ("columns", "option"),
    [
        ({"latency": gemms().time_s * 1e3}, "latency:ms"),
        ({"Runtime": gemms().time_s * 1e6, "gflops": RATE * 30}, "Runtime:us"),
        ({"time_ms": gemms().time_s * 1e3, "time_s": 1}, "time_ms:ms"),
    ],
)
def test_an_unclear_time_is_refused_with_the_option_that_reads_it(columns, option):
    with pytest.raises(InputError) as refusal:
        read(timed(**columns), device="cuda")
    assert re.search(r"--time (\S+)", str(refusal.value))[1] == option
    samples = read(timed(**columns), time=option).samples
    assert_the_gemms(read(samples).samples)


def test_a_time_beside_a_number_of_calls_is_doubted_until_the_user_settles_it():
    table = timed(time_s=gemms().time_s * 50, Iterations=50)
    assert "--time time_s/Iterations:s" in read(table).doubt
    settled = read(table, time="time_s/Iterations:s")
    assert_the_gemms(settled.samples)
    assert (
        settled.doubt is read(settled.samples).doubt is read(table, time="time_s:s").doubt is None
    )


@pytest.mark.parametrize(
    ("kernel", "cell", "expected"),
    [
        ("sgemm", "float32", ("sgemm", None)),
        ("sgemm", "torch.float64", ("dgemm", None)),
        ("dgemm", "torch.bfloat16", ("sgemm", "bf16")),
        ("gemm", "f16:row", ("sgemm", "fp16")),
        ("gemm", "float8_e4m3fn", ("sgemm", "fp8")),
        ("gemm", "f64_c", ("zgemm", None)),
        ("cgemm", "double", ("zgemm", None)),
        ("sgemm", "int4_wo", ("sgemm", "int4_wo")),
    ],
)
def test_the_number_type_gives_the_precision_or_a_variant(kernel, cell, expected):
    row = read(gemms().assign(gemm_dtype=cell), kernel).samples.iloc[0]
    assert (row.kernel, row.get("dtype")) == expected


def test_a_column_that_only_looks_like_a_type_or_a_kernel_is_a_remark():
    table = gemms().assign(type="square", kernelName="tile_64", A="s")
    assert read(table).samples.columns[-3:].tolist() == ["type", "kernelName", "A"]
    with pytest.raises(InputError, match="no kernel column"):
        read(table, None)
    assert set(read(table.assign(function="cublasDgemm_v2"), None).samples.kernel) == {"dgemm"}


def test_only_gemm_has_a_batch_and_only_where_it_is_above_one():
    table = gemms().assign(batch_count=[1, 2, None, 4, 0])
    timings = read(table)
    assert timings.samples.batch.tolist() == [1, 2, 1, 4]
    assert "batch_count is not a whole number" in timings.left_out[0].cause
    assert "batch" not in read(table, columns={"batch": ""}).samples
    assert "batch" not in read(table.assign(batch_count=1)).samples
    with pytest.warns(ModelWarning, match="only gemm has a batch"):
        assert "batch" not in read(table, "strsm").samples


def test_transposes_may_be_spelled_out():
    samples = read(gemms().assign(**{"Trans A": True, "transposeB": "N"})).samples
    assert samples[["transa", "transb"]].iloc[0].tolist() == ["T", "N"]


@pytest.mark.parametrize(("title", "unit", "factor"), [("timer", "s", 1), ("Dauer", "us", 1e6)])
def test_a_column_that_agrees_with_the_rate_is_the_time_whatever_its_title(title, unit, factor):
    table = timed(lda=gemms().m, **{title: gemms().time_s * factor}, gflops=RATE / 1.024)
    with pytest.warns(ModelWarning, match=f"{title} is taken as the time, in {unit},"):
        assert_the_gemms(read(table).samples)


def test_a_rate_is_named_where_another_column_may_be_the_time():
    with pytest.warns(ModelWarning, match="computed from gflops; if timer is the time"):
        assert_the_gemms(read(timed(timer=gemms().time_s * 30, gflops=RATE)).samples)
    with warnings.catch_warnings(action="error"):
        assert_the_gemms(read(timed(gflops=RATE), device="cpu").samples)


def test_the_largest_sheet_of_a_workbook_is_read():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"about": ["timings"]}).to_excel(book, sheet_name="Notes")
        gemms().to_excel(book, sheet_name="Runs")
    with pytest.warns(ModelWarning, match="only the largest, 'Runs'"):
        assert_the_gemms(read("t.xlsx").samples)


def test_columns_may_change_places():
    table = gemms().rename(columns={"n": "K", "k": "N"}).assign(B=8)
    samples = read(table, columns={"n": "K", "k": "N", "batch": "B"}).samples
    assert_the_gemms(samples)
    assert set(samples.batch) == {8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "time_s:hours"}, "COLUMN:UNIT with one of s, ms"),
        ({"time": "speed:s"}, "no column 'speed'; it has m, n, k, time_s, lib"),
        ({"columns": {"bacth": "lib"}}, "'bacth' is no dimension or flag"),
        ({"columns": {"batch": "B"}}, "--columns: .* no column 'B'"),
        ({"where": {"lib": ["mkl"]}}, "has lib=mkl; its values are blis"),
        ({"by": ["gpu"]}, "--by: .* no column 'gpu'"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        read(gemms().assign(lib="blis"), **options)


def test_gpus_are_known_by_their_product_names():
    gpus = ["NVIDIA RTX 6000", "Tesla V100-SXM2", "h100_pcie", "MI300X", "gfx90a", "A100", "cuda-1"]
    cpus = [
        "AMD EPYC 7763",
        "NVIDIA Grace",
        "Xeon E5-2680",
        "A64FX",
        "cpu-a100",
        "Apple M2",
        "node4",
    ]
    assert [name for name in gpus + cpus if is_gpu(name)] == gpus


def test_two_rates_are_refused_unless_they_are_one_in_two_units():
    with pytest.raises(InputError, match="--time a_gflops:gflops or --time b_gflops:gflops"):
        read(timed(a_gflops=RATE, b_gflops=RATE * 0.97))
    assert_the_gemms(read(timed(gflops=RATE, tflops=(RATE / 1e3).round(1))).samples)


@pytest.mark.parametrize(
    ("columns", "kernel", "advice"),
    [
        ({"min_time": 5e-6, "took": RATE}, "sgemm", "vary are m, n, k, took$"),
        ({"min_time": 5e-6, "elapsed": RATE}, "mine", "give --time elapsed:UNIT with"),
        ({"time_s": 1, "time_ms": RATE}, "sgemm", "choose with --time time_ms:ms$"),
        ({"heads": 8, "time_s": RATE}, "mine", r"--dims m,n,k \(.*: m, n, k\)$"),
        ({"k": None, "nb": 8, "time_s": RATE}, "dgesv", "dgesv needs the column k; .*--dims m,n "),
    ],
)
def test_advice_names_no_constant_column(columns, kernel, advice):
    with pytest.raises(InputError, match=advice):
        read(timed(**columns).dropna(axis=1), kernel)


def test_a_programs_messages_may_outnumber_its_rows_and_hold_numbers():
    block = (
        "Case M N K Time(s)\nrun {} {} {} {}\nended at 10:30 on day 4 of 7\nerror 1e-9 is fine\n"
    )
    text = "".join(block.format(*shape, tools.seconds(*shape)) for shape in tools.SHAPES)
    timings = read(saved(text + "run 64 64\n"))
    assert_the_gemms(timings.samples)
    assert [remark.places for remark in timings.left_out] == [(21,)]


def headless(row):
    lines = (row.format(*shape, tools.seconds(*shape) * 1e3) for shape in tools.SHAPES)
    return "".join(f"{line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "header"),
    [
        (headless("{},{},{},{}"), "m,n,k,time_ms"),
        ("Timings\n" + headless("{} {}\t{}  {}"), "m,n,k,time_ms"),
        (headless("{};{};{};{}ms").replace(".", ","), "m,n,k,time"),
        (headless("{}, {}, {}, {} ms"), "m,n,k,time_s"),
        (headless("gemm {} {} {} {} ms"), ",m,n,k,time,unit"),
        ("m,n,k,time_ms\n" + headless("{},{},{},{}"), "m,n,k,time_ms"),
    ],
)
def test_a_header_may_be_given(text, header):
    timings = read(saved(text), header=header.split(","))
    assert_the_gemms(timings.samples)
    assert not timings.left_out


@pytest.mark.parametrize(
    ("text", "header", "message"),
    [
        (headless("{},{},{},{}"), "", "there is no header.*--header"),
        ("Name Time CPU\n" + headless("x/{0} {3} ms {3} ms"), "", "there is no header"),
        (headless("{},{},{}"), "m,n,k,time_ms", "names 4 columns, but the rows .* have fewer"),
        ("k,n,m,time_s\n" + headless("{},{},{},{}"), "m,n,k,time_ms", "line 1: .* has a header"),
        (gemms().to_json(), "m,n,k,time_ms", "leave out --header"),
    ],
)
def test_a_missing_or_wrong_header_is_named_as_the_cause(text, header, message):
    with pytest.raises(InputError, match=message):
        read(saved(text), header=header.split(",") if header else ())


@pytest.mark.parametrize("write", [pd.DataFrame.to_csv, pd.DataFrame.to_json, None])
@pytest.mark.parametrize("known_first", [True, False])
def test_a_table_of_too_many_columns_is_refused(write, known_first):
    parts = [gemms(), pd.DataFrame(1, index=range(5), columns=[f"c{i}" for i in range(1000)])]
    table = pd.concat(parts if known_first else parts[::-1], axis=1)
    with pytest.raises(InputError, match="limit of 1,000 columns"):
        read(saved(write(table)) if write else table)
