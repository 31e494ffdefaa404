"""Short calibrations that really call the kernels, on the CPU and on the GPU double."""

import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from perfcal import calibrate, list_devices, validate
from perfcal.measure import quality
from perfcal.measure.kernel_spec import choose
from perfcal.measure.operands import OperandSource
from perfcal.measure.plan import make_targets
from perfcal_runtime import load_model
from perfcal_runtime.devices import Machine, open_backend, open_memory, plan_workers
from support.blas_libraries import debian_blas
from support.gpu_double import fake_gpus

SMALL = {"budget": 0.5, "max_size": 48, "report": False, "quiet": True}
SOURCE = """
from pathlib import Path
from perfcal_runtime import RW, codelet

Path("loaded").touch()
print("This must stay out of the JSON.")

@codelet(modes=(RW,), dims=("n",), inputs=lambda rng, n: [rng.random(n)])
def order(x):
    x.sort()

@order.implement("cpu")
def stable(x):
    x.sort(kind="stable")
"""


@pytest.fixture(autouse=True)
def any_noise_will_do(monkeypatch):
    """These tests may share their cores with others."""
    monkeypatch.setattr(quality, "_USELESS", float("inf"))


def test_devices_are_listed_and_a_missing_gpu_is_explained(cli):
    with fake_gpus(0):
        result = cli("devices", "--json")
        assert cli("calibrate", "--workers", "cuda=1").status == 2
    assert result.json[0]["device"] == "cpu"
    assert result.json[0]["workers"] >= 1
    assert result.err.startswith("No GPU: ")
    assert len(result.err.splitlines()) == 1
    with fake_gpus(2):
        one_gpu = list_devices()[-1]
    assert (one_gpu.device, one_gpu.workers, one_gpu.memories) == ("cuda", 2, ("cuda0", "cuda1"))
    assert "gemm" in one_gpu.kernels
    assert "geqrt" not in one_gpu.kernels


def test_a_users_kernel_gets_the_same_files_and_is_never_loaded_by_its_model(cli):
    Path("mine.py").write_text(SOURCE)
    options = "--budget", 0.5, "--workers", "cpu=1", "--json"
    result = cli("calibrate", "--kernels", "mine.py:order", "--max-size", 500, *options)
    assert [each["variant"] for each in result.json] == [{}, {"impl": "stable"}]
    assert load_model("calibrations/local").predict("order", n=100) > 0
    assert "perfcal_order_cpu" in Path("calibrations/local/generated_model.h").read_text()
    assert "order" in Path("reports/local/index.html").read_text()
    Path("loaded").unlink()
    refused = cli("validate", "calibrations/local", *options)
    assert refused.status == 2
    assert "give --kernels" in refused.err
    assert not Path("loaded").exists()
    again = cli("validate", "calibrations/local", "--kernels", "mine.py:order", *options)
    assert [each["variant"] for each in again.json] == [{}, {"impl": "stable"}]


@pytest.mark.filterwarnings("ignore:.*more than the usable cores")
def test_a_library_without_lapack_lacks_those_kernels():
    library = Path(debian_blas("ref"))
    options = {"blas": {"ref": str(library)}, "workers": {"cpu": 1, "cpu-ref": 1}}
    model = calibrate(kernels="dgemm,dpotrf", **options, **SMALL)
    keys = [(entry.kernel, entry.device) for entry in model.file.entries]
    assert keys == [("dgemm", "cpu"), ("dpotrf", "cpu"), ("dgemm", "cpu-ref")]
    assert all(device.dispatch_seconds > 0 for device in model.file.devices)
    assert str(library.parent) not in Path("calibrations/local/model.json").read_text()
    with pytest.warns(UserWarning, match="dgemm on cpu-ref.*give --blas"):
        assert len(validate(model, budget=0.2, kernels="gemm", quiet=True)) == 1


def test_a_gpus_operands_are_filled_once_and_its_flush_follows_its_cache():
    with fake_gpus(cache_bytes=2**16):
        (spec,) = plan_workers({"cuda": 1}).workers
        (target,) = make_targets(choose("strsm", None), Machine(workers=(spec,)), 64)
        with closing(open_memory(spec)) as memory, open_backend(spec):
            copy, copies = memory.copy, []
            source = OperandSource(memory, 0)
            for _ in range(3):  # the first fills the pools, and only the last is counted
                copies.clear()
                memory.copy = lambda to, data: (
                    copies.append((type(data), data.nbytes)) or copy(to, data)
                )
                source.flush(source.stage(target, (40, 30), 2, must_fit=True))
                source.release()
            del source
    assert np.ndarray not in {kind for kind, _ in copies}
    assert max(nbytes for _, nbytes in copies) == 2 * 2**16


def test_ctrl_c_keeps_the_samples():
    command = [sys.executable, "-m", "perfcal", "calibrate", "--kernels", "dgemm", "--out", "box"]
    # A shell's background job ignores Ctrl-C, and would pass that on.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": heed}
    with subprocess.Popen([*command, "--max-size", "64"], **options) as job:
        try:
            while not any(p.stat().st_size > 20_000 for p in Path("box").glob("journal-*")):
                assert job.poll() is None
                time.sleep(0.05)
            job.send_signal(signal.SIGINT)
            _, errors = job.communicate(timeout=60)
        finally:
            job.kill()
    assert job.returncode == 130
    assert "--resume" in errors
    assert "Traceback" not in errors
    (journal,) = Path("box").glob("journal-*")
    kept = len(journal.read_text().splitlines()) - 1
    (entry,) = calibrate(out="box", resume=True, budget=0.1, report=False, quiet=True).measured
    assert entry.samples >= 0.9 * kept


@pytest.mark.parametrize(("name", "threads"), [("blis-openmp-blas", 2), ("ref", 1)])
def test_the_saved_threads_are_those_that_a_library_without_controls_used(name, threads):
    options = {"blas": {"x": debian_blas(name)}, "workers": {"cpu-x": 1}, "threads": 2}
    (entry,) = calibrate(kernels="dgemm", **options, **SMALL).measured
    assert entry.conditions.threads == threads
