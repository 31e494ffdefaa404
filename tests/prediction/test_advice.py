"""The command that `predict` and `simulate` print for extrapolated shapes works as it is."""

import shlex
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import perfcal
from perfcal.samples.table import read_samples
from perfcal_runtime import load_model
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models.schema import Key
from support.blas_libraries import debian_blas
from support.fake_workers import FakeWorkers
from support.made_up import calibration, entry

BOX = "my box's"
PANEL = ("dgemm", "m=3000", "n=3000", "k=8")


@pytest.fixture
def calibrated(monkeypatch):
    workers = FakeWorkers(noise=0.01).install(monkeypatch)
    workers.warm = lambda target, shape: workers.seconds(target, shape) / 2

    def calibrate(kernels="dgemm,dpotrf", **options):
        options = {"max_size": 128, "workers": {"cpu": 1}, "budget": 6} | options
        return perfcal.calibrate(kernels=kernels, out=BOX, report=False, quiet=True, **options)

    return calibrate


def follow(cli, outcome):
    """Run the printed command, and give its words."""
    [line] = [line for line in outcome.err.splitlines() if line.startswith("  perfcal calibrate")]
    done = cli(*shlex.split(line)[1:], "--no-report")
    assert done.status == 0, done.err
    assert "did not reach" not in done.err
    return shlex.split(line)


def test_the_command_covers_a_call_and_loses_nothing(calibrated, cli):
    before, samples = calibrated(cache="warm").file, read_samples(BOX)
    follow(cli, cli("predict", BOX, *PANEL))
    again, after = cli("predict", BOX, *PANEL, "--json"), load_model(BOX).file
    assert (again.json[0]["extrapolated"], again.err) == (False, "")
    assert again.json[0]["seconds"] == pytest.approx(2e-6 + 2 * 3000**2 * 8 / 50e9, rel=0.05)
    assert [e.conditions for e in after.entries] == [e.conditions for e in before.entries]
    assert (after.entries[1], after.devices) == (before.entries[1], before.devices)
    assert set(samples["time_s"]) < set(read_samples(BOX)["time_s"])
    assert not perfcal.predict(BOX, "dgemm", dict.fromkeys("mnk", 64))[0].extrapolated


def test_a_model_without_its_samples_is_not_fitted_again(calibrated, cli):
    before = calibrated().file
    Path(BOX, "samples.csv").unlink()
    assert "lacks the model's samples" in cli("predict", BOX, *PANEL).err
    assert cli("calibrate", "--out", BOX, "--cover", " ".join(PANEL)).status == 2
    assert load_model(BOX).file == before


def test_a_new_variant_reaches_as_far_as_the_one_that_stood_in(calibrated, cli):
    calibrated("dgemm:NN", max_size=1024)
    follow(cli, cli("predict", BOX, "dgemm", "m=64", "n=64", "k=64", "transb=T"))
    assert not perfcal.predict(BOX, "dgemm", dict.fromkeys("mnk", 960))[0].extrapolated


def test_the_command_names_the_library_the_threads_and_the_variant(calibrated, cli):
    blas = {"mine": debian_blas("ref")}
    before = calibrated("dgemm", blas=blas, workers={"cpu": 1, "cpu-mine": 1}, threads=[1, 2]).file
    call = ("predict", BOX, *PANEL, "transa=t", "--device", "cpu-mine-t2")
    assert f"mine={Path(blas['mine']).resolve()}" in follow(cli, cli(*call))
    assert not cli(*call, "--json").json[0]["extrapolated"]
    *kept, added = load_model(BOX).file.entries
    assert tuple(kept) == before.entries
    variant = {"transa": "T", "transb": "T", "beta": "1"}
    assert (Key.of(added), added.conditions.threads) == (
        Key.make("dgemm", "cpu-mine-t2", variant),
        2,
    )


@pytest.mark.parametrize("total", [(), ("--total",)])
def test_the_command_for_many_calls_names_their_table(calibrated, cli, total):
    calibrated()
    sizes = np.exp(np.random.default_rng(0).uniform(1, 7, (200, 3))).astype(int)
    pd.DataFrame(sizes, columns=list("mnk")).assign(kernel="dgemm").to_csv("a b.csv", index=False)
    call = ("predict", BOX, "--shapes", "a b.csv", *total, "--json")
    assert follow(cli, cli(*call))[-2:] == ["--cover", "a b.csv"]
    assert not any(each["extrapolated"] for each in cli(*call).json)
    assert not Path(BOX, "calls.csv").exists()


def test_an_applications_calibration_keeps_its_conditions_and_its_calls(calibrated, cli):
    calls = pd.DataFrame({"kernel": "dpotrf", "n": [40, 80, 120], "time_s": 1e-6, "ld": 200})
    [before] = calibrated(None, shapes=calls, max_size=None).file.entries
    kept = Path(BOX, "calls.csv").read_text()
    follow(cli, cli("predict", BOX, "dpotrf", "n=500"))
    [after] = load_model(BOX).file.entries
    assert before.conditions.cold_shares
    assert (after.conditions, after.range) == (before.conditions, {"n": (40, 500)})
    assert Path(BOX, "calls.csv").read_text() == kept


@pytest.mark.parametrize("command", [("simulate", "--tile"), ("tune", "--tiles")])
def test_the_command_covers_a_simulation(calibrated, cli, command):
    calibrated("dgemm,dpotrf,dtrsm,dsyrk")
    call = (command[0], "cholesky", "--size", 1500, command[1], 400, "--model", BOX, "--json")
    first = cli(*call)
    assert any("extrapolated" in each for each in first.json["guessed"])
    follow(cli, first)
    after = cli(*call).json
    assert not any("extrapolated" in each for each in after["guessed"])
    assert after["advice"] == []


@pytest.mark.parametrize("workload", ["qr", "gemm", "sparse"])
def test_other_workloads_need_no_second_command(calibrated, cli, workload):
    calibrated(None, precisions="d", max_size=64)
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (14, 14))
    scipy.io.mmwrite("grid.mtx", scipy.sparse.kronsum(scipy.sparse.kronsum(line, line), line))
    problem = ["grid.mtx"] if workload == "sparse" else ["--size", 900]
    call = ("simulate", workload, *problem, "--tile", 256, "--model", BOX, "--json")
    follow(cli, cli(*call))
    assert cli(*call).json["advice"] == []


def test_a_small_part_of_an_answer_gets_no_advice(tmp_path):
    table = pd.DataFrame({"kernel": "dpotrf", "n": [500, 1100], "count": [1000, 1]})
    folder = calibration(tmp_path / "c", [entry("dpotrf")])
    [total] = perfcal.predict(folder, shapes=table, total=True)
    assert (total.extrapolated > 0, total.advice) == (True, ())


@pytest.mark.parametrize(
    ("model", "call", "advice"),
    [
        (entry(device="cuda", source="table"), PANEL, "fit them together with its rows"),
        (entry("mine", built_in=False), ("mine", "n=5000"), "with --range n=8:5000."),
        (entry(), (*PANEL, "batch=4"), "times single calls"),
        (entry("dpotrf"), ("dpotrf", "n=1000000"), "measure a smaller one"),
    ],
)
def test_where_no_command_can_exist_a_sentence_says_what_to_measure(cli, model, call, advice):
    said = cli("predict", calibration(Path("c"), [model]), *call).err
    assert advice in said
    assert "perfcal calibrate" not in said


def test_another_machine_is_named_and_refused(cli):
    folder = calibration(Path("c"), [entry()])
    said = cli("predict", folder, *PANEL).err
    assert "on the calibrated machine" in said
    assert "other hardware" in cli(*shlex.split(said.splitlines()[-1])[1:]).err


def test_samples_of_another_library_are_not_joined(calibrated, cli):
    file = calibrated().file
    stale = msgspec.structs.replace(file.fingerprint, libraries={"cpu": "older 1.0"})
    text = msgspec.json.encode(msgspec.structs.replace(file, fingerprint=stale))
    Path(BOX, "model.json").write_bytes(text)
    assert "so calibrate again" in cli("predict", BOX, *PANEL).err
    with pytest.raises(InputError, match="new samples cannot join"):
        perfcal.calibrate(out=BOX, cover=" ".join(PANEL))


def test_a_short_budget_says_what_it_left(calibrated):
    calibrated()
    with pytest.warns(ModelWarning, match="did not reach 1 shape"):
        perfcal.calibrate(out=BOX, cover="dpotrf n=9000", budget=1, report=False, quiet=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cover": "dgemm m=64 n=64 k=64"}, "nothing to time"),
        ({"cover": "m=4000"}, "write a call as in"),
        ({"cover": "dgemm m=4000"}, "needs a size for n, k"),
        ({"cover": "absent.csv"}, "absent.csv"),
        ({"cover": "dpotrf n=400", "device": "cuda"}, "choose from cpu"),
        ({"cover": "dpotrf n=400", "cache": "warm"}, "leave out --cache"),
        ({"device": "cpu"}, "goes with --cover"),
    ],
)
def test_bad_input_changes_nothing(calibrated, options, cause):
    before = calibrated().file
    with pytest.raises(InputError, match=cause):
        perfcal.calibrate(out=BOX, **options)
    assert load_model(BOX).file == before
