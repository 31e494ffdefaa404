"""Recording real programs: every interface, and every way to end."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import perfcal
from perfcal.record import store
from perfcal.record.calls import read_calls
from perfcal_runtime.errors import InputError, ModelWarning
from support.blas_libraries import debian_blas
from support.tools import require

CIRCUMSTANCES = ["kernel", "count", "time_s", "threads", "arithmetic_s", "memory_s", "inc", "ld"]
CIRCUMSTANCES += ["library", "library_version"]


def build(folder, integer, *libraries):
    require("cc")
    paths = [Path(debian_blas(name)) for name in libraries]
    search = [f"-Wl,-rpath,{path.parent}" for path in paths]
    source, program = Path(__file__).with_name("program.c"), folder / libraries[0]
    command = ["cc", f"-DINT={integer}", "-pthread", source, "-o", program, *paths, *search]
    subprocess.run(command, check=True)
    return program


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(autouse=True)
def _one_cache(private_home, folder, monkeypatch):
    require("cc")
    monkeypatch.setenv("PERFCAL_HOME", str(folder))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def program(folder):
    return build(folder, "int", "openblas")


def recorded():
    """The count of each call in calls.csv, by a line such as `dpotrf n=200 uplo=U`."""
    counts = {}
    for _, row in read_calls("calls.csv").table.iterrows():
        cells = row.drop(CIRCUMSTANCES, errors="ignore").dropna().sort_index()
        words = [f"{name}={str(value).removesuffix('.0')}" for name, value in cells.items()]
        counts[" ".join([row["kernel"], *words])] = row["count"]
    return counts


@pytest.mark.parametrize("link", [("int", "openblas"), ("long", "ilp64"), ("int", "ref", "lapack")])
def test_outermost_calls_are_recorded_as_column_major_and_give_the_same_bits(cli, folder, link):
    program = build(folder, *link)
    outcome = cli("record", "--", program)
    assert (outcome.status, outcome.out) == (0, subprocess.check_output(program, text=True))
    assert recorded() == {
        "dgemm beta=0 k=3 m=5 n=4 transa=N transb=T": 1,
        "dgemm beta=1 k=2 m=6 n=7 transa=N transb=T": 1,
        "dtrsm diag=U m=9 n=3 side=R transa=T uplo=U": 1,
        "zherk beta=0 k=2 n=4 trans=C uplo=L": 1,
        "sgemv beta=0 m=8 n=2 trans=T": 1,
        "zdotc n=5": 1,
        "idamax n=200": 1,
        "dpotrf n=200 uplo=U": 1,
    }
    assert "of the run" in outcome.err and "n=200" in outcome.err


def test_numpy_scipy_and_lapacke_are_seen_with_their_threads():
    script = """
import ctypes, numpy as np, scipy.linalg
np.ones((5, 3)) @ np.ones((3, 4)), np.linalg.solve(np.eye(6), np.ones((6, 2)))
scipy.linalg.cholesky(np.eye(7)), scipy.linalg.eigh(np.eye(8, dtype=complex))
lapack = ctypes.CDLL(scipy.linalg.cython_lapack.__file__)
assert lapack.scipy_LAPACKE_dpotrf(101, 76, 9, np.zeros(81).ctypes, 9) == 1
"""
    assert perfcal.record_calls([sys.executable, "-c", script]).status == 0
    assert recorded().keys() >= {
        "dgemm beta=0 k=3 m=4 n=5 transa=N transb=N",
        "dgesv k=2 n=6",
        "zheevr jobz=V k=8 n=8 range=A uplo=L",
        "dpotrf n=9 uplo=L",
    }
    assert any(call.startswith("dpotrf n=7") for call in recorded())
    assert set(read_calls("calls.csv").table["threads"]) == {1}


def test_threads_and_children_add_up(program):
    recording = perfcal.record_calls(["sh", "-c", f"{program} together & {program} together; wait"])
    assert recorded() == {f"ddot n={n}": 2 * 5 * 200 for n in range(1, 101)}
    assert 0 < recording.blas_seconds <= recording.wall_seconds
    assert read_calls("calls.csv").blas_seconds == pytest.approx(recording.blas_seconds, rel=1e-2)


def test_the_share_of_the_run_follows_the_busiest_thread():
    shared = store.Store()
    shared._fields["caller_count"] = 3
    callers = shared._fields["callers"]
    callers["first"][:3], callers["last"][:3] = [1e9, 1e9, 5e9], [3e9, 3e9, 6e9]
    callers["nanoseconds"][:3] = [1e9, 0.8e9, 0.25e9]
    assert shared.busiest_seconds() == pytest.approx(1.25)
    shared.close()


def test_a_killed_program_leaves_its_calls_and_its_status(cli, program):
    outcome = cli("record", "--", program, "killed")
    assert (outcome.status, sum(recorded().values())) == (128 + signal.SIGKILL, 20_000)


def test_input_and_signals_reach_the_program_and_the_table_is_saved_meanwhile(program):
    command = [sys.executable, "-m", "perfcal", "record", "--", program, "waits"]
    other = [*command[:4], "--out", "other.csv", *command[4:]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as fed, subprocess.Popen(other, **pipes) as ended:
        assert fed.stdout.readline() == ended.stdout.readline() == b"ready\n"
        while not Path("calls.csv").exists():
            time.sleep(0.05)
        with pytest.raises(InputError, match="another run of perfcal is writing"):
            perfcal.record_calls(["touch", "ran"])
        assert not Path("ran").exists()
        ended.terminate()
        fed.communicate(b"A")
        assert (fed.wait(), ended.wait()) == (ord("A"), 128 + signal.SIGTERM)


def test_past_the_limit_sizes_are_rounded_and_then_calls_are_left_out(program, monkeypatch):
    monkeypatch.setattr(store, "EXACT_ENTRIES", 64)
    with pytest.warns(ModelWarning, match="later calls were rounded"):
        assert perfcal.record_calls([program, "sizes", "200"]).count == 200
    assert recorded()["ddot n=192"] == 8
    with pytest.warns(ModelWarning) as caught:
        recording = perfcal.record_calls([program, "sizes", "5000"])
    assert f"lacks {5000 - recording.count:,} calls" in str(caught[-1].message)
    assert len(recorded()) == 128


def test_json_holds_the_profile_and_fit_reads_the_table(cli, program):
    outcome = cli("record", "--json", "--", program, "sizes", "40")
    (kernel,) = outcome.json["kernels"]
    assert (kernel["kernel"], kernel["count"], kernel["shapes"]) == ("ddot", 40, 40)
    text = Path("calls.csv").read_text()
    Path("calls.csv").write_text(
        text + text.replace("ddot", "dsum").replace(",1,,/", ",,,/")
    )  # which is not built in
    entries = perfcal.fit_tables("calls.csv").model.file.entries
    assert {(entry.kernel, entry.dims) for entry in entries} == {("ddot", ("n",)), ("dsum", ("n",))}


@pytest.mark.parametrize(("own", "status"), [(0, 2), (3, 3)])
def test_with_no_call_the_run_fails_and_an_earlier_table_is_set_aside(cli, program, own, status):
    perfcal.record_calls([program])
    earlier = Path("calls.csv").read_text()
    Path("calls.csv.old").write_text("mine")
    outcome = cli("record", "--", "sh", "-c", f"exit {own}")
    assert outcome.status == status
    assert "no BLAS or LAPACK call was seen" in outcome.err and "MKL_VERBOSE" in outcome.err
    left = {path.name: path.read_text() for path in Path().iterdir()}
    assert left == {"calls.csv.old": "mine", "calls.csv.old2": earlier}


def test_on_a_full_disk_the_run_fails_and_leaves_no_older_table(cli, program, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    perfcal.record_calls([program])
    monkeypatch.setattr(os, "fsync", full)
    outcome = cli("record", "--", program)
    assert (outcome.status, os.listdir()) == (2, ["calls.csv.old"])  # noqa: PTH208
    assert "No space left" in outcome.err and "of the run" in outcome.err


def test_a_hand_written_table_is_kept_and_released_recordings_are_replaced(cli, program):
    Path("calls.csv").write_text(mine := "kernel,device,n,count,time_s\ndpotrf,cpu,8,1,1e-6\n")
    assert cli("record", "--", program).status == 2
    assert Path("calls.csv").read_text() == mine
    for version in "v2", "v3":
        shutil.copyfile(Path(__file__).parents[1] / "frozen" / version / "calls.csv", "calls.csv")
        assert cli("record", "--", program).status == 0


def test_a_child_with_a_cleared_environment_is_named(program):
    with pytest.warns(ModelWarning, match=r"child process were not seen \(sleep\)"):
        script = f"{program}; env -i sleep 1; true"
        assert perfcal.record_calls(["sh", "-c", script]).unseen == ["sleep"]
    with pytest.warns(ModelWarning, match="child process were not seen"):
        script = f"{program}; for i in $(seq 500); do env -i {program} sizes 1; done"
        perfcal.record_calls(["sh", "-c", script])
    script = f"for i in $(seq 100); do {program} sizes 1; done; sleep 0.2"
    assert perfcal.record_calls(["sh", "-c", script]).unseen == []


def test_it_needs_neither_a_writable_home_nor_pythons_memfd_create(program, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("PERFCAL_HOME", "file/home")
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert perfcal.record_calls([program, "sizes", "3"]).count == 3


@pytest.mark.parametrize("command", ["record", "speedup", "calibrate"])
@pytest.mark.parametrize("launcher", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_as_one_of_several_ranks_it_names_the_right_command(cli, monkeypatch, command, launcher):
    monkeypatch.setenv(launcher, "2")
    outcome = cli(command, "--", "touch", "ran")
    assert (outcome.status, list(Path().iterdir())) == (2, [])
    assert f"perfcal {command} -- mpirun -n 2 ./app" in outcome.err


def test_each_rank_may_have_a_table_and_a_batch_script_is_no_rank(cli, program, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert cli("record", "--", program).status == 0
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setenv("PMI_RANK", "1")
    assert cli("record", "--out", "calls-{rank}.csv", "--", program).status == 0
    assert sorted(path.name for path in Path().iterdir()) == ["calls-1.csv", "calls.csv"]


def test_what_cannot_work_is_refused_before_the_program_runs(cli, monkeypatch, tmp_path):
    assert "cannot run ./absent" in cli("record", "--", "./absent").err
    assert "cannot write" in cli("record", "--out", os.devnull, "--", "touch", "ran").err
    monkeypatch.setenv("PERFCAL_HOME", str(tmp_path))
    for compiler, message in [("absent-cc", "was not found"), ("false", "could not build")]:
        monkeypatch.setenv("CC", compiler)
        outcome = cli("record", "--", "touch", "ran")
        assert outcome.status == 2 and message in outcome.err and "MKL_VERBOSE" in outcome.err
    assert not Path("ran").exists()
