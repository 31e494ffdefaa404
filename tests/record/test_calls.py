"""Reading tables of calls."""

from pathlib import Path

import pandas as pd
import pytest

from perfcal.record.calls import read_calls
from perfcal_runtime.errors import InputError, ModelWarning

FROZEN = Path(__file__).parents[1] / "frozen/v2/calls.csv"
MKL_LOG = Path(__file__).with_name("mkl_verbose.log")

RECORDED = """\
kernel,device,m,n,k,transa,transb,beta,count,time_s,threads,callers,wall_s
dgemm,cpu,64,32,16,N,T,1,10,0.1,1,2,4
dgesdd,cpu,64,32,,,,,2,0.5,1,2,4
"""


def read(tmp_path, text):
    (tmp_path / "calls.csv").write_text(text)
    return read_calls(tmp_path / "calls.csv")


def test_calls_made_side_by_side_count_once_in_the_share_of_the_run(tmp_path):
    calls = read(tmp_path, RECORDED)
    assert (calls.wall_seconds, calls.blas_seconds) == (4, 1)
    assert calls.table["kernel"].tolist() == ["dgemm", "dgesdd"]
    assert calls.table["m"].tolist() == [64, 64]
    assert calls.table["beta"].fillna("").tolist() == ["1", ""]


def test_joined_tables_are_runs_that_follow_each_other(tmp_path):
    calls = read(tmp_path, RECORDED + RECORDED.replace(",2,4\n", ",1,3\n"))
    assert (calls.wall_seconds, calls.blas_seconds) == (7, 3)


def test_a_table_needs_only_kernels_and_sizes():
    calls = read_calls(pd.DataFrame({"Kernel": ["DPOTRF"], "N": [64], "uplo": ["upper"]}))
    row = calls.table.iloc[0]
    assert (row["kernel"], row["n"], row["uplo"], row["count"]) == ("dpotrf", 64, "U", 1)
    assert row[["time_s", "threads"]].isna().all()
    assert (calls.wall_seconds, calls.blas_seconds) == (None, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kernel,n,count\ndpotrf,8,-1\n", "line 2: count is not a number"),
        ("kernel,n,count\ndpotrf,8,0\n", "holds no call"),
        ("kernel,n,count\ndpotrf,8,2\nTotal,,2\n", "line 3: 'Total' sums up other rows"),
        ("kernel,n\n", "holds no call"),
        ("kernel,n\ndgemm,8\n", "there is no column m, k"),
        ("kernel,n,time_s,time_ms\ndpotrf,8,1,1\n", "both give the time"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_table_that_was_recorded_by_this_version_opens():
    calls = read_calls(FROZEN)
    assert len(calls.table) == 15
    assert (calls.wall_seconds, calls.blas_seconds) == pytest.approx((1.248887, 0.6746), rel=1e-3)
    assert calls.table.iloc[3].dropna().to_dict() == {
        "kernel": "zgemm",
        "m": 300,
        "n": 200,
        "k": 100,
        "transa": "C",
        "transb": "N",
        "beta": "0",
        "count": 1,
        "time_s": 0.00898312,
        "threads": 1,
    }


def test_a_log_of_mkl_agrees_with_the_recording_of_the_same_run():
    def shapes(calls):
        columns = ["kernel", "m", "n", "k", "transa", "transb", "trans", "uplo", "jobz", "count"]
        return {tuple(row) for row in calls.table[columns].astype(object).fillna(0).to_numpy()}

    logged, recorded = read_calls(MKL_LOG), read_calls(FROZEN)
    assert {row[0] for row in shapes(logged) - shapes(recorded)} == {"dlaswp", "dgetrf"}
    assert len(shapes(logged) & shapes(recorded)) == 13
    assert logged.table["time_s"].iloc[[0, 4]].tolist() == pytest.approx([29.83e-3, 58.56e-6])
    assert logged.wall_seconds is None


def test_a_log_may_have_other_output_the_tags_of_ranks_and_a_cut_line(tmp_path):
    line = "MKL_VERBOSE DPOTRF(l,50,0x7f,50,0) 1.50s CNR:OFF Dyn:1 FastMM:1 TID:0  NThr:4\r\n"
    text = f"n,kernel\n[0] {line}[1] {line.replace('1.50s', '500.00ms')}{line[:30]}"
    with pytest.warns(ModelWarning, match="line 4: a call is cut short"):
        calls = read(tmp_path, text)
    assert calls.table.to_dict("records") == [
        {"kernel": "dpotrf", "n": 50, "uplo": "L", "count": 2, "time_s": 1, "threads": 4}
    ]
