"""A search leaves the program's files as one run would, and other people's as they are."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from perfcal import speed_up
from perfcal.measure.processes import fork
from perfcal.speedup import files
from perfcal_runtime import InputError

pytestmark = pytest.mark.usefixtures("small_machine")

ADVANCE = "n=$(cat step 2>/dev/null || echo 0); echo $((n + 1)) > step; echo $n >> log"


@pytest.fixture
def outside(tmp_path_factory, monkeypatch):
    """A folder that perfcal knows nothing of."""
    monkeypatch.setenv("OUTSIDE", str(path := tmp_path_factory.mktemp("outside")))
    return path


def search(script, *words, **options):
    command = ["sh", "-c", script, "sh", *words]
    return speed_up(command, keep=["OPENBLAS_THREAD_TIMEOUT"], quiet=True, **options)


def contents(folder="."):
    paths = (each for each in Path(folder).rglob("*") if "speedup" not in each.parts[:1])
    return {str(p.relative_to(folder)): p.is_dir() or p.read_text() for p in paths}


def replaced():
    return [each.read_text() for each in Path("speedup/replaced").rglob("*") if each.is_file()]


def in_run(number, action):
    """Part of a script: in that run alone, it stands in for a user who works in the folder."""
    return f'echo >> "$OUTSIDE/runs"; [ $(wc -l < "$OUTSIDE/runs") != {number} ] || {action}'


@pytest.mark.parametrize(
    "script",
    [
        ADVANCE,
        "n=$(ls | wc -l); mkdir out$n; echo $n > out$n/data",
        "[ ! -e result ] || mv result result.bak; echo 1 > result",
        "rm $(ls job* | head -1)",
        "rm $(ls inbox/* | head -1)",
        "echo $(($(cat turn 2>/dev/null || echo 0) + 1)) > turn; echo new > job$(cat turn)",
        "rm -rf work; mkdir -p work/deep; echo 1 > work/deep/a; ln -s deep/a work/link",
        '[ -z "$OPENBLAS_NUM_THREADS" ] || { echo 1 > core; exit 1; }',
        ': >> solver.log; [ -z "$OPENBLAS_NUM_THREADS" ] || echo threads >> solver.log',
        'exec 3>> job1; sleep 0.3; [ -z "$OPENBLAS_NUM_THREADS" ] || echo threads >&3',
        'echo start > result; [ -z "$OPENBLAS_NUM_THREADS" ] || sleep 600; echo END >> result',
    ],
)
def test_the_folder_ends_as_after_one_run(script, outside):
    for place in (Path(), outside):
        (place / "inbox").mkdir()
        for name in ("job1", "job2", "job3", "inbox/red", "inbox/green", "inbox/blue"):
            (place / name).write_text("old")
    (outside / "speedup").mkdir()
    subprocess.run(["sh", "-c", script], cwd=outside, check=True)
    (outside / "speedup").rmdir()
    found = search(script)
    assert sum(each.runs for each in found.tried) > 3
    assert contents() == contents(outside)


def test_every_later_run_starts_from_the_same_files(outside):
    found = search(f'cat step >> "$OUTSIDE/seen"; {ADVANCE}')
    assert (outside / "seen").read_text() == "1\n" * (sum(each.runs for each in found.tried) - 1)
    assert sorted(replaced()) == ["0\n1\n", "2\n"]  # once, however many runs wrote them
    assert "speedup/replaced/" in found.summary[-1]


def test_of_files_with_random_names_those_of_one_run_remain():
    search("echo 1 > $(tr -dc a-z < /dev/urandom | head -c 12)")
    assert len(contents()) == 1


def test_files_outside_the_folder_are_put_back_if_they_are_named_linked_or_seen(outside):
    (outside / "linked").mkdir()
    Path("results").symlink_to(outside / "linked")
    script = 'echo 1 >> "$1"; echo 1 >> results/a; exec >> "$OUTSIDE/open"; echo 1; sleep 0.3'
    search(script, outside / "named")
    assert contents(outside) == {"linked": True} | dict.fromkeys(
        ("linked/a", "named", "open"), "1\n"
    )


@pytest.mark.parametrize("run", [1, 2, 4])
@pytest.mark.parametrize("name", ["input", "notes"])
def test_what_the_user_saves_meanwhile_stays_in_place(outside, run, name):
    Path("input").write_text("old\n")
    found = search(f"{ADVANCE}; {in_run(run, f'echo mine > {name}')}")
    assert contents() == {"step": "1\n", "log": "0\n", "input": "old\n", name: "mine\n"}
    assert (f"were left so: {name}." in found.summary[-1]) == (run > 1)


@pytest.mark.parametrize(
    "loop",
    ["exec > job.log; while :; do echo; sleep 0.3; done", "while :; do echo >> job.log; done"],
)
def test_another_process_s_log_is_not_the_program_s(loop, monkeypatch):
    monkeypatch.setattr(files, "_IDLE_SECONDS", 0.2)
    Path("job.log").touch()
    inode = Path("job.log").stat().st_ino
    with subprocess.Popen(["sh", "-c", loop]) as logger:
        try:
            search(f"{ADVANCE}; sleep 0.35")
        finally:
            logger.kill()
    assert Path("job.log").stat().st_ino == inode
    assert not list(Path("speedup").rglob("job.log"))
    assert Path("step").read_text() == "1\n"


def test_a_user_s_change_to_the_program_s_file_is_kept(outside):
    search(f"{ADVANCE}; {in_run(3, 'echo mine >> log')}")
    assert "0\n1\nmine\n" in replaced()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("run", [2, 4])
def test_an_interrupted_search_leaves_the_files_of_one_run(outside, number, run):
    Path("draft").write_text("mine")
    waiting = in_run(run, '{ mv draft thesis; touch partial "$OUTSIDE/now"; sleep 600; }')

    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        sys.stderr = None
        search(f"{ADVANCE}; {waiting}; echo END >> log")

    pid = fork(interrupted)
    while not (outside / "now").exists():
        time.sleep(0.01)
    os.kill(pid, number)
    assert os.waitpid(pid, 0)[1] != 0
    assert contents() == {"step": "1\n", "log": "0\nEND\n", "thesis": "mine"}


def test_a_run_that_the_budget_ends_leaves_no_trace(outside):
    found = search(f"{ADVANCE}; {in_run(2, 'sleep 600')}", budget=5)
    assert contents() == {"step": "1\n", "log": "0\n"}
    assert found.summary[0].startswith("No other setting could be tried")
    assert "--budget" in found.summary[1]


def test_too_much_to_put_back_stops_the_search_after_one_run():
    with pytest.raises(InputError, match=r"wrote 2.15 GB.* only once.*--reset"):
        search(f"{ADVANCE}; truncate -s 2G big")
    assert Path("step").read_text() == "1\n"


def test_a_file_that_only_later_runs_change_stops_the_search():
    Path("state").write_text("0\n")
    with pytest.raises(InputError, match=r"state changes in every run but the first.*--reset"):
        search("[ ! -e started ] || echo 1 >> state; touch started")
    assert replaced() == ["0\n"]


def test_a_program_that_deletes_what_cannot_be_copied_runs_only_once(monkeypatch):
    monkeypatch.setattr(files, "_SPARE_BYTES", 5)
    for name in ("red", "green", "blue"):
        Path(f"{name}.dat").write_text("data")
    with pytest.raises(InputError, match=r"deletes files.* only once"):
        search("rm $(ls *.dat | head -1)")
    assert set(contents()) == {"red.dat", "green.dat"}


def test_the_user_s_new_files_stay_also_if_they_come_in_every_run(outside):
    names = "set -- - notes plot paper; shift $(wc -l < $OUTSIDE/runs) && touch ${1:-paper}"
    search(f'{ADVANCE}; echo >> "$OUTSIDE/runs"; [ $(wc -l < "$OUTSIDE/runs") -gt 3 ] || ({names})')
    assert set(contents()) == {"step", "log", "notes", "plot", "paper"}


def test_another_job_s_open_file_stays_even_if_it_has_a_name_like_the_program_s(outside):
    job = 'until [ -e "$OUTSIDE/go" ]; do sleep 0.01; done; exec sleep 600 > out_2'
    start = '{ touch "$OUTSIDE/go"; until [ -e out_2 ]; do sleep 0.01; done; }'
    with subprocess.Popen(["sh", "-c", job]) as other:
        try:
            search(f"echo 1 > out_1; {in_run(3, start)}")
        finally:
            other.kill()
    assert set(contents()) == {"out_1", "out_2"}


def test_a_hard_link_keeps_following_the_program_s_file():
    Path("log").touch()
    Path("copy").hardlink_to("log")
    search(ADVANCE)
    assert Path("copy").samefile("log") and Path("copy").read_text() == "0\n"


def test_too_many_files_are_refused_before_any_run_unless_the_user_resets(monkeypatch):
    monkeypatch.setattr(files, "MOST_FILES", 5)
    for number in range(6):
        Path(f"data{number}").touch()
    with pytest.raises(InputError, match="more than 5 files"):
        search(ADVANCE)
    assert not Path("step").exists()
    search(ADVANCE, reset="rm -f step log")
    assert Path("step").read_text() == "1\n"


def test_with_reset_nothing_is_moved_and_the_last_run_is_an_ordinary_one():
    script = 'mkdir once || exit 1; [ -z "$OPENBLAS_NUM_THREADS" ] || sleep 600; echo 1 > once/a'
    with pytest.raises(InputError, match=r"fails when it is run again \(--reset"):
        search(script)
    search(script, reset="rm -r once")
    assert contents() == {"once": True, "once/a": "1\n"}
    assert not Path("speedup/replaced").exists()


def test_with_reset_the_written_files_are_still_compared():
    found = search("echo 7${OPENBLAS_NUM_THREADS} > result", reset="true")
    assert "line 1 of result, '7', became '71'" in found.tried[-1].rejected
    assert Path("result").read_text() == "7\n"
