import json
from pathlib import Path

import numpy as np
import pytest

import perfcal
from perfcal.workloads import dense
from perfcal.workloads.registry import make_workload
from perfcal_runtime import ModelWarning, linalg, simulate
from support import made_up
from support.matrices import made_up_model

NAMES = ["gemm", "cholesky", "qr"]
pytestmark = pytest.mark.filterwarnings("ignore::perfcal_runtime.ModelWarning")


@pytest.mark.parametrize("precision", "sdcz")
@pytest.mark.parametrize("name", NAMES)
def test_each_workload_is_right(name, precision):
    for size in (0, 1, 67, 263):
        done = perfcal.run(name, size=size, precision=precision, tile=100 if size > 1 else None)
        assert done.passed
        assert done.residual < (1e-5 if precision in "sc" else 1e-14)
        assert done.predicted_seconds is None


def test_json_has_the_prediction_and_the_trace_has_the_same_tasks(cli):
    model = made_up.calibration(Path("model"), made_up_model().file.entries)
    flags = "--size", 200, "--tile", 50, "--workers", "cpu=2", "--policy", "eager"
    done = cli("run", "cholesky", *flags, "--model", model, "--trace", "run.json", "--json").json
    workload = make_workload("cholesky", size=200)
    predicted = simulate(
        lambda rt: workload.call(rt, workload.stand_ins(), 50), model, policy="eager"
    )
    assert done["predicted_seconds"] == pytest.approx(predicted.seconds)
    assert (done["tile"], done["policy"], done["bytes_moved"]) == (50, "eager", 0)
    assert done["tasks"] == predicted.tasks
    assert done["kernels"]["dgemm"] == {"cpu": 4}
    assert done["seconds"] > 0 < done["residual"] < 1e-14
    events = json.loads(Path("run.json").read_text())["traceEvents"]
    assert sum(event["name"] == "dpotrf" for event in events) == 4


@pytest.mark.parametrize("name", NAMES)
def test_a_run_on_a_gpu(gpu, name):
    done = perfcal.run(name, size=60, tile=20, workers={"cuda": 1})
    assert done.passed and done.tasks["cuda"] and done.bytes_moved


def test_kernels_with_no_model_are_guessed_and_named():
    model = made_up.calibration(Path("model"), [made_up.entry("sgemm")])
    for name, kernel in [("qr", "dgeqrt"), ("gemm", "dgemm")]:
        with pytest.warns(ModelWarning, match=f"no model of {kernel} on cpu"):
            done = perfcal.run(name, size=20, model=model)
        assert type(done.predicted_seconds) is float


def test_the_summary_of_a_tall_qr(cli):
    outcome = cli("run", "qr", "--size", 900, "--columns", 30)
    assert outcome.status == 0
    for text in ("qr, 900 x 30", "Measured:", "Predicted: no model", "Residual:", "cpu"):
        assert text in outcome.out


@pytest.mark.parametrize(("name", "function"), [("gemm", "matmul"), ("cholesky",) * 2, ("qr",) * 2])
def test_one_wrong_entry_gives_status_1(cli, monkeypatch, name, function):
    right = getattr(linalg, function)

    def wrong(*args, **options):
        result = right(*args, **options)
        getattr(result, "_packed", result)[290, 7] += 0.5
        return result

    monkeypatch.setattr(linalg, function, wrong)
    outcome = cli("run", name, "--size", 300, "--tile", 100, "--precision", "s", "--json")
    assert outcome.status == 1
    assert not outcome.json["passed"]
    assert "the result is wrong" in outcome.err


def test_a_seed_fixes_the_input():
    workload = make_workload("cholesky", size=150, precision="z")
    (a,), (again,), (other,) = workload.inputs(1), workload.inputs(1), workload.inputs(2)
    assert np.array_equal(a, again) and not np.array_equal(a, other)
    assert np.array_equal(a, a.conj().T)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lu --size 8", "no workload is called 'lu'"),
        ("gemm", "needs a size"),
        ("gemm --size -1", "size must be a whole number"),
        ("gemm --size 8 --columns 4", "leave out --columns"),
        ("gemm a.mtx --size 8", "leave out a.mtx"),
        ("gemm --size 8 --tile 0", "tile must be a whole number"),
        ("gemm --size 8 --tile " + "9" * 200, "tile is too large"),
        ("gemm --size 8 --precision h", "precision must be one of s, d, c, z"),
        ("gemm --size 8 --policy best", "unknown policy"),
        ("gemm --size 8 --workers tpu=1", "tpu"),
        ("gemm --size 8 --model absent", "absent"),
        ("gemm --size 8 --trace absent/run.json", "cannot write the trace"),
        ("cholesky --size 10000000", "use a smaller size"),
        ("cholesky --size " + "9" * 400, "too large"),
        *((f"{name} --size 2000 --tile 2", "use a larger tile") for name in NAMES),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_is_refused_before_any_work(cli, monkeypatch, arguments, message):
    monkeypatch.setattr(dense.Dense, "inputs", None)
    outcome = cli("run", *arguments.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
