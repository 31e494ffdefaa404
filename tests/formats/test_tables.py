import contextlib
import gzip
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perfcal import fit_tables, predict
from perfcal.record.calls import read_calls
from perfcal.samples import csv_dialect, timing_table
from perfcal.samples.table import read_samples
from perfcal_runtime.codelets import RW, codelet
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model
from support.damage import damaged
from support.made_up import GEMM, calibration, entry, model_file

CLEAN = """\
kernel,device,m,n,k,transb,time_ms
dgemm,cpu,1024,16,32,T,0.125
dgemm,cpu,8,2048,64,N,1.5
dtrsm,cuda,100,200,,,1234.5
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "decimal commas": SEMICOLONS,
    "semicolons and points": CLEAN.replace(",", ";"),
    "grouped digits": SEMICOLONS.replace("1234", "1.234").replace("1024", "1.024"),
    "quoted groups": CLEAN.replace("1234.5", '"1,234.5"').replace("2048", '"2,048"'),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "upper case": CLEAN.upper(),
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,,\n"),
    "title": 'Kernel time by device, "March\nsep=;\n\n' + SEMICOLONS,
    "unit in brackets": CLEAN.replace("time_ms", "Time (ms)"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "joined files": CLEAN.replace("dtrsm", CLEAN.split("\n")[0] + "\n# next\ndtrsm"),
    "an old header in a comment": "# kernel,device,m,n,k,transb,beta,time_us\n" + CLEAN,
    "columns listed in a comment": "# kernel, device, k, n, m, transb, time_ms\n" + CLEAN,
    "the header in a comment": "# " + CLEAN.replace("dtrsm", "# m, n, k as above\ndtrsm"),
    "sizes with three decimals": CLEAN.replace(",16,", ",16.000,"),
    "sizes as floats": CLEAN.replace(",16,", ",16.0,").replace(",100,", ",1e2,"),
    "flags in words": CLEAN.replace(",T,", ",Transpose,").replace(",N,", ",CblasNoTrans,"),
}


def read_timings(source, **options):
    return timing_table.read_timings(source, timing_table.TableOptions(**options))


def saved(text, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(text, newline="")
    return path


@pytest.mark.parametrize("text", [CLEAN, *SAVED.values()], ids=["clean", *SAVED])
def test_a_table_reads_the_same_however_it_was_saved(text, tmp_path):
    timings = read_timings(saved(text, tmp_path))
    assert not timings.left_out
    assert timings.samples.astype(object).fillna("").to_numpy().tolist() == [
        ["dgemm", "cpu", 1024, 16, 32, "T", 0.000125],
        ["dgemm", "cpu", 8, 2048, 64, "N", 0.0015],
        ["dtrsm", "cuda", 100, 200, "", "", 1.2345],
    ]


def test_columns_may_be_lined_up_with_tabs_and_spaces_alike(tmp_path):
    text = "#kernel device  m n\tk time_ms\ndgemm\tcpu\t\t10 20\t 30\t4\n"
    samples = read_timings(saved(text, tmp_path)).samples
    assert samples.to_numpy().tolist() == [["dgemm", "cpu", 10, 20, 30, 0.004]]


@pytest.mark.parametrize(
    "text",
    [
        '"Rows","Time (us)"\n"8","1.5"\n"90","20"\n',
        "Rows;Time (us);\n8;1,5;\n90;20;\n",
        "Time of rows, by size\nRows,Time (us)\n8,1.5\n90,20\n",
        "Rows,Time (us),2024\n8,1.5,x\n90,20,x\n",
        'Rows Time (us)\n8 1.5\n"warming up again\n90 20\n',
    ],
)
def test_the_time_may_be_the_only_known_title(text, tmp_path):
    timings = read_timings(saved(text, tmp_path), kernel="mine", device="cpu")
    assert timings.samples[["rows", "time_s"]].to_numpy().tolist() == [[8, 1.5e-6], [90, 2e-5]]


def test_joined_runs_of_equal_length_are_told_apart_in_a_compressed_table(tmp_path):
    run = b"kernel,n,count,time_s,wall_s\ndpotrf,8,3,0.5,4\n"
    (tmp_path / "calls.csv.gz").write_bytes(gzip.compress(run * 2))
    assert read_calls(tmp_path / "calls.csv.gz").wall_seconds == 8


def test_a_table_of_shapes_may_have_one_column(tmp_path):
    calls = read_calls(saved("Orders of the run\nn\n8\n2000\n", tmp_path), kernel="dpotrf")
    assert calls.table.n.tolist() == [8, 2000]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("time_ms", "Time"), "line 1: column 'Time' has no known time unit"),
        (CLEAN.replace("time_ms", "speed"), "no column holds the time"),
        (CLEAN.replace("transb", "time_s"), "time_s and time_ms both"),
        (CLEAN.replace(",k,", ",depth,"), "no column k; dgemm needs m, n, k"),
        (CLEAN.replace("transb", "m"), "two columns are called m"),
        (CLEAN.replace("kernel", "label"), "--kernel"),
        (CLEAN.replace("dgemm,cpu,8", '"dgemm,cpu,8'), "line 3: a quotation mark"),
        ("kernel\tdevice\tn\ttime_us\ndpotrf\tcpu\t8\t1,234\n", "line 2: the comma in '1,234'"),
        ("kernel;device;n;time_us\ndpotrf;cpu;1.000;9\n", "line 2: the point in '1.000'"),
        ("kernel;device;n;time_us\ndpotrf;cpu;1,000;9\n", "line 2: the comma in '1,000'"),
        (CLEAN + CLEAN.replace("time_ms", "time_us"), "lines 1 and 5 are different headers"),
        (CLEAN + CLEAN.replace("m,n,k", "k,n,m"), "lines 1 and 5 are different headers"),
        (CLEAN + CLEAN.replace("transb", "transb,beta"), "lines 1 and 5 are different headers"),
        ("#n time_s\n8 1\n#n time_ms\n8 1\n", "lines 1 and 3 are different headers"),
        ("kernel,device,n,time_us\ndpotrf,cpu,8,1,5\n", "line 2: more cells"),
        (CLEAN.split("\n")[0], "has no rows"),
        ("1,2,3\n", "needs a header"),
        ("", "empty"),
        (CLEAN.encode("utf-16-le").decode(), "UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_timings(saved(text, tmp_path))


def test_a_table_past_the_limit_is_refused(tmp_path):
    with saved(CLEAN, tmp_path).open("r+") as stream:
        stream.truncate(csv_dialect.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 250 MB"):
        read_timings(tmp_path / "table.csv")


def gemm_table(count=40):
    m, n, k = np.rint(np.exp(np.random.default_rng(0).uniform(2, 7, (3, count)))).astype(int)
    return pd.DataFrame({"m": m, "n": n, "k": k, "time_us": 1e-4 * m * n * k + 2})


def test_unusable_rows_are_left_out_counted_and_reported_by_line(tmp_path, cli):
    lines = gemm_table().assign(note="=x").to_csv(index=False).splitlines()
    lines[3:3] = ["8,8,8,-1,", "", '8,8,8,n/a,"two\nlines"', "8.5,8,8,1,", "8,8", "8,8,8,inf,"]
    table = saved("Timings\n" + "\n".join(lines), tmp_path)
    out = tmp_path / "fitted"
    done = cli("fit", table, "--kernel", "sgemm", "--device", "cuda", "--out", out, "--json")
    (summary,) = done.json
    assert (summary["kernel"], summary["device"], summary["samples"]) == ("sgemm", "cuda", 40)
    assert summary["p95_error"] < 0.01
    assert "5 of 45 rows were left out" in done.err
    assert "lines 5, 7, 10: time_us is not a positive number" in done.err
    assert "line 9: m is not a whole number" in done.err
    assert set(read_samples(out).note) == {"=x"}
    (result,) = cli("predict", out, "sgemm", "m=100", "n=100", "k=100", "--json").json
    assert result["seconds"] == pytest.approx(102e-6, rel=0.01)


def test_a_dataframe_fits_and_its_samples_fit_again_to_the_same_model(tmp_path, cli):
    first = fit_tables(gemm_table(), kernel="dgemm", device="cpu", out=tmp_path / "a")
    assert fit_tables(tmp_path / "a" / "samples.csv").model.file.entries == first.model.file.entries
    printed = cli("fit", tmp_path / "a" / "samples.csv", "--out", tmp_path / "a", "--verbose").out
    assert "GFlop/s" in printed
    assert "dgemm on cpu = 1e-10*m*n*k" in printed
    assert len(read_samples(tmp_path / "a")) == 40


def test_a_missing_device_is_assumed_aloud():
    with pytest.warns(ModelWarning, match="cpu is assumed"):
        assert set(read_timings(gemm_table(), kernel="dgemm").samples.device) == {"cpu"}


def test_a_kernel_of_the_users_own_keeps_its_dimension_names(tmp_path):
    table = gemm_table().rename(columns={"m": "Rows", "n": "cols", "k": "rep"})
    table["time_us"] = table.Rows * table.cols / 8
    options = {"kernel": "Stencil", "device": "cpu"}
    model = fit_tables(table, **options).model
    assert model.predict("Stencil", rows=80, cols=100) == pytest.approx(1e-3, rel=0.01)

    table["attempt"] = range(len(table))
    with pytest.raises(InputError, match=r"--dims rows,cols .*rows, cols, attempt"):
        read_timings(table, **options)
    assert read_timings(table, dims=["ROWS"], **options).kernels["Stencil"].dims == ("rows",)

    @codelet(modes=(RW,), dims=("Rows", "cols"), flops=lambda Rows, cols: Rows * cols)
    def stencil(grid): ...

    (summary,) = fit_tables(table, kernel=stencil, device="cpu").summaries
    assert summary.gflops == pytest.approx(0.008)


ENTRIES = [
    entry(),
    entry(variant=GEMM | {"transb": "N"}, slope=2e-10),
    entry(device="cuda", slope=1e-12),
    entry("dtrsm", device="cuda"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return calibration(tmp_path_factory.mktemp("model"), ENTRIES)


def test_one_shape_is_predicted_on_every_device_that_has_the_kernel(folder, cli):
    results = cli("predict", folder, "DGEMM", "M=100", "n=100", "k=1e4", "--json").json
    assert [each["device"] for each in results] == ["cpu", "cuda"]
    assert [each["seconds"] for each in results] == pytest.approx([1.0001e-2, 1.01e-4])
    assert all(each["low"] < each["seconds"] < each["high"] for each in results)
    assert all(each["extrapolated"] for each in results)
    shown = cli("predict", folder, "dgemm", "m=100", "n=100", "k=100", "--device", "cpu").out
    assert "101 us" in shown
    assert "cuda" not in shown


def test_a_table_gives_one_result_for_each_row_in_order(folder, cli, tmp_path):
    text = (
        "Kernel;m;n;k;transb;device\ndgemm;100;100;100;;\ndtrsm;10;100;;;\n\n"
        "dgemm;100;100;100;N;cpu\ndgemm;100;100;100;;cuda\ndgemm;0;100;100;;\n"
    )
    results = cli("predict", folder, "--shapes", saved(text, tmp_path), "--json").json
    assert [each["device"] for each in results] == ["cpu", "cuda", "cpu", "cuda", "cpu"]
    expected = [101e-6, 11e-6, 201e-6, 2e-6, 1e-6]
    assert [each["seconds"] for each in results] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dgemm m=8 n=8", "needs a size for k"),
        ("dgemm m=8 n=8 k=-1", "k must be"),
        ("dgemm m=8 n=8 k=1.5", "whole number"),
        ("dgemm m=8 n=8 k=8 q=1", "'q'"),
        ("dgemm m=8 n=8 k=8 device=cpu", "--device"),
        ("dgemm 8 8 8", "m=512"),
        ("zgemm m=8 n=8 k=8", "dgemm, dtrsm"),
        ("dtrsm m=8 n=8 --device cpu", "cuda"),
        ("", "name a kernel"),
        ("--shapes absent.csv", "absent.csv"),
    ],
)
def test_a_bad_call_gets_one_message(folder, cli, words, message):
    refused = cli("predict", folder, *words.split())
    assert (refused.status, refused.out) == (2, "")
    assert message in refused.err


def test_a_bad_row_of_shapes_is_an_error_since_results_go_by_position(folder, tmp_path):
    with pytest.raises(InputError, match="line 3: n is not a whole number"):
        predict(folder, "dgemm", shapes=saved("m,n,k\n1,2,3\n1,x,3\n", tmp_path))


@settings(
    derandomize=True, max_examples=120, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(text=st.sampled_from([CLEAN, SEMICOLONS]).flatmap(damaged))
def test_a_damaged_table_is_read_or_refused_but_never_crashes(text, tmp_path):
    path = saved(text, tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)
        with contextlib.suppress(InputError):
            assert (read_timings(path).samples.time_s > 0).all()
        with contextlib.suppress(InputError):
            results = predict(Model(model_file(ENTRIES)), shapes=path)
            assert all(each.seconds > 0 for each in results)
