"""Runs that other processes disturb do not count. The kernel's counters are made up."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest

from perfcal.speedup import load

#: Beside other jobs one thread is quicker, and on an idle machine it is not.
SCRIPT = '[ "$OPENBLAS_NUM_THREADS" = 1 ] || [ ! -e "$BUSY" ] || sleep 0.2'
WORDS = "--keep", "OPENBLAS_THREAD_TIMEOUT", "--json", "--", "sh", "-c", SCRIPT


@pytest.mark.parametrize(
    ("cpus", "quota", "busy", "programs", "others"),
    [(2, 2, 20, 10, 1), (2, 2, 20, 19, 0), (64, 4, 340, 40, 0), (64, 4, 640, 20, 62)],
)
def test_the_load_is_what_the_program_did_not_cause(
    monkeypatch, cpus, quota, busy, programs, others
):
    clock = SimpleNamespace(monotonic=lambda: 0, process_time=lambda: 0, sleep=lambda _: None)
    core = SimpleNamespace(ticks=0)
    monkeypatch.setattr(load, "time", clock)
    monkeypatch.setattr(load.os, "sched_getaffinity", lambda _: set(range(cpus)))
    monkeypatch.setattr(load, "busy_ticks", lambda: dict.fromkeys(range(128), core.ticks))
    meter = load.OtherLoad(quota)
    clock.monotonic, core.ticks = lambda: 10, busy / cpus * load.os.sysconf("SC_CLK_TCK")
    assert meter.cores(programs) == pytest.approx(others)


@pytest.fixture
def busy(small_machine, folder, monkeypatch):
    """Sets the load at the looks that follow."""
    mark = folder / "busy"
    monkeypatch.setenv("BUSY", str(mark))
    monkeypatch.setattr(load, "_LOOK_SECONDS", 0)
    monkeypatch.setattr(load, "_PATIENCE_SECONDS", 0.2)

    def set_load(readings):
        def begin(self, _):
            self.load = next(readings, 0.0)
            mark.touch() if self.load else mark.unlink(missing_ok=True)

        monkeypatch.setattr(load.OtherLoad, "__init__", begin)
        monkeypatch.setattr(load.OtherLoad, "cores", lambda self, *_: self.load)

    return set_load


@pytest.mark.parametrize("readings", [[1.0], [1.0, 1.0, *[0.0, 1.0] * 9]])
def test_lasting_load_gives_no_advice(cli, busy, readings):
    busy(itertools.cycle(readings))
    done = cli("speedup", *WORDS)
    assert (done.status, done.out) == (2, "")
    assert "other processes keep 1.0 of the cores busy" in done.err and "--shared" in done.err
    assert not Path("speedup/env.sh").exists()


def test_shared_takes_the_load_as_normal(cli, busy):
    busy(itertools.repeat(1.0))
    found = cli("speedup", "--shared", *WORDS).json
    assert found["environment"] == {"OPENBLAS_NUM_THREADS": "1"}


def test_disturbed_runs_are_repeated(cli, busy):
    busy(iter([1.0, 1.0, 0.0, 1.0, 1.0]))
    found = cli("speedup", *WORDS).json
    assert max(each["seconds"] for each in found["tried"]) < 0.2
    assert "Not counted: 2 runs that other processes disturbed." in found["summary"]
