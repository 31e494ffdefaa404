from types import SimpleNamespace

import pytest

from perfcal.speedup import advice, files, libraries, load
from support.tools import require


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("speedup")


@pytest.fixture
def small_machine(private_home, folder, monkeypatch):
    """Two cores and no other library. Other tests run meanwhile, and their load is not seen."""
    require("cc")
    monkeypatch.setenv("PERFCAL_HOME", str(folder))
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    monkeypatch.setattr(libraries, "installed_libraries", list)
    monkeypatch.setattr(advice, "read_topology", lambda: SimpleNamespace(quota=2))
    monkeypatch.setattr(load.OtherLoad, "cores", lambda *_: 0.0)
    monkeypatch.setattr(files, "_IDLE_SECONDS", 0.05)
