"""Reading tables of calls."""

import pandas as pd
import pytest

from perfcal.record.calls import read_calls
from perfcal_runtime.errors import InputError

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
        ("kernel,n\n", "holds no call"),
        ("kernel,n\ndgemm,8\n", "there is no column m, k"),
        ("kernel,n,time_s,time_ms\ndpotrf,8,1,1\n", "both give the time"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
