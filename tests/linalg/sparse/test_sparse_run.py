import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import scipy.io
import scipy.sparse as sp

import perfcal
from perfcal.workloads import sparse as workloads
from perfcal_runtime import linalg, simulate
from support import made_up
from support.sparse_matrices import laplacian, with_pattern

CUBE = laplacian(9, 9, 9)


def saved(a):
    scipy.io.mmwrite("a.mtx", a)
    return "a.mtx"


@pytest.mark.parametrize("precision", "sdcz")
@pytest.mark.parametrize("name", ["sparse", "sparse-ldlt"])
def test_each_precision_reports_its_backward_error(name, precision):
    a = with_pattern(CUBE, complex if precision in "cz" else float, signs=name != "sparse")
    done = perfcal.run(name, saved(a), precision=precision)
    low, high = (1e-9, 1e-6) if precision in "sc" else (1e-18, 2e-15)
    assert done.passed and low < done.residual < high
    assert done.shape == (729, 729) and done.predicted_seconds is None


def test_a_wrong_solution_fails_the_run(cli, monkeypatch):
    monkeypatch.setattr("perfcal_runtime.linalg.sparse.factor.run", lambda *_: None)
    done = cli("run", "sparse", saved(CUBE))
    assert done.status == 1 and "the result is wrong" in done.err


def test_the_prediction_is_the_simulation_plus_the_analysis(cli, monkeypatch):
    entries = [made_up.entry(name) for name in ("dgemm", "dtrsm", "dpotrf")]
    model = made_up.calibration(Path("model"), entries)
    clock = itertools.count(step=100.0)  # the ordering and the planning then take 100 s each
    monkeypatch.setattr(workloads, "time", SimpleNamespace(perf_counter=clock.__next__))
    flags = "--model", model, "--workers", "cpu=2", "--tile", 40, "--json"
    done = cli("run", "sparse", saved(CUBE), *flags).json
    tasks = simulate(lambda rt: linalg.sparse_factor(rt, CUBE, tile=40).solve([1] * 729), model)
    assert done["predicted_seconds"] - 200 == pytest.approx(tasks.seconds)
    assert (done["tasks"], done["tile"], done["bytes_moved"]) == (tasks.tasks, 40, 0)


def test_noise_in_the_analysis_does_not_choose_the_tile(monkeypatch):
    entries = [made_up.entry(name) for name in ("dgemm", "dtrsm", "dpotrf")]
    model = made_up.calibration(Path("model"), entries)
    slowing = (float(tick**2) for tick in itertools.count())
    monkeypatch.setattr(workloads, "time", SimpleNamespace(perf_counter=slowing.__next__))
    assert perfcal.tune("sparse", saved(CUBE), tiles=[4, 128], model=model).tile == 128


def test_a_run_on_a_gpu(gpu):
    done = perfcal.run("sparse", saved(laplacian(6, 6, 6)), workers={"cuda": 1})
    assert done.passed and done.tasks["cuda"] and done.bytes_moved


def test_an_empty_matrix_runs():
    Path("a.mtx").write_text("%%MatrixMarket matrix coordinate real symmetric\n0 0 0\n")
    assert perfcal.run("sparse", "a.mtx").residual == 0


@pytest.mark.parametrize(
    ("a", "flags", "message"),
    [
        ([[1, 0], [0, -1]], (), "a.mtx is not positive definite at index 1 (row 2 of the file)"),
        ([[1, 0], [0, 0]], (), "(row 2 of the file), where its row and column are all zeros"),
        ([[2, 1], [3, 2]], (), "a.mtx is not symmetric, since row 1, column 2 holds 1.0"),
        ([[2, 0], [1, 2]], (), "say so in the file's header"),
        ([[1.0, 0], [0, float("nan")]], (), "a.mtx is NaN at row 2, column 2"),
        ([[2, 1j], [-1j, 2]], (), "use --precision z or c"),
        ([[1e300]], ("--precision", "s"), "too large for float32"),
        ([[1]], ("--size", 5), "leave out --size"),
        (None, (), "sparse needs a matrix file"),
    ],
)
def test_bad_input_exits_with_one_message(cli, a, flags, message):
    done = cli("run", "sparse", *([] if a is None else [saved(sp.csr_array(a))]), *flags)
    assert done.status == 2 and message in done.err and done.err.count("\n") == 1
