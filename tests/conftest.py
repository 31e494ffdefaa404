import gc
import json
import os
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from perfcal.cli.app import main
from perfcal.measure import worker
from perfcal_runtime.devices.cpu.library import SciPyLibrary
from support.gpu_double import gpu  # noqa: F401
from support.memories import SmallCache

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_collection_finish():
    """Every full garbage collection would otherwise walk all the imported modules and tests."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("the third-party data in ../shared/data is absent")
    return SHARED / "data"


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Keep the user's own calibrations and histories out of the tests, and the reverse."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("PERFCAL_HOME", str(home))
    monkeypatch.delenv("PERFCAL_MODEL_PATH", raising=False)
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    return home


@pytest.fixture(autouse=True)
def small_operand_pools(monkeypatch):
    """Filling pools for the real last-level cache takes longer than most tests measure.

    Workers that are new interpreters, and commands in a subprocess, still use the real size.
    """
    monkeypatch.setattr(worker, "HostMemory", SmallCache)


@pytest.fixture(autouse=True)
def any_core_type(monkeypatch):
    """A test machine may force OPENBLAS_CORETYPE, which would add a warning to every model."""
    monkeypatch.setattr(SciPyLibrary, "outdated_core_type", lambda library: None)


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_is_heard():
    """A shell starts its background jobs with SIGINT ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Run `perfcal ARGS...` in this process."""

    def run(*args):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Outcome(stop.value.code or 0, *capfd.readouterr())

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a skip would hide a missing tool, so only tests for real GPUs may skip there."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        absent_data = "shared_data" in item.fixturenames and not SHARED.is_dir()
        if not absent_data:
            report.outcome = "failed"
            report.longrepr = f"only GPU tests may skip in CI: {report.longrepr}"
    return report


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip."""
    skipped = terminalreporter.stats.get("skipped", [])
    for reason, count in Counter(report.longrepr[2] for report in skipped).most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")
