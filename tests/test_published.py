"""The calibrations of published measurements, in calibrations/published."""

import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

from perfcal import import_model, simulate
from perfcal.borrowing import borrow_gpu
from perfcal_runtime import load_model
from perfcal_runtime.devices import fingerprint, plan_workers
from perfcal_runtime.models.formula import Formula
from perfcal_runtime.perfmodel.discovery import find_model

CALIBRATIONS = Path(__file__).resolve().parents[1] / "calibrations"
PUBLISHED = CALIBRATIONS / "published"
NAMES = ["a100", "h100", "sirocco"]


def test_each_holds_a_credited_model_and_no_samples():
    assert sorted(PUBLISHED.glob("*/*.*")) == [PUBLISHED / name / "model.json" for name in NAMES]
    for name in NAMES:
        file = load_model(PUBLISHED / name).file
        assert re.search(r"measurements by .*(MIT|CeCILL-C)", file.label)
        assert not any(entry.corrections for entry in file.entries)
        assert all(bool(entry.exact) == (name == "sirocco") for entry in file.entries)


@pytest.mark.parametrize("precision", "sd")
@pytest.mark.parametrize("name", NAMES)
def test_tasks_are_placed_on_the_gpu(name, precision):
    model = PUBLISHED / name
    if name != "sirocco":
        model = borrow_gpu(load_model(CALIBRATIONS / "example"), model).model
    run = simulate("cholesky", model=model, size=12288, tile=1024, precision=precision)
    assert run.tasks["cuda"] > 100


@pytest.mark.parametrize(("name", "tflops"), [("sirocco", 1.43), ("a100", 19.5), ("h100", 67)])
def test_the_header_has_a_gemm_near_the_nominal_peak(cli, name, tflops):
    done = cli("export", PUBLISHED / name, "--format", "c", "--precision", "d", "--out", ".")
    assert done.status == 0
    microseconds = re.search(r"define GEMM_GPU_A (\S+)", Path("generated_model.h").read_text())[1]
    assert 0.7 * tflops < 2e-6 / float(microseconds) < tflops


def test_none_is_taken_for_this_machine(monkeypatch):
    monkeypatch.setenv("PERFCAL_MODEL_PATH", str(PUBLISHED))
    here = fingerprint(plan_workers({"cpu": 1}))
    for gpu in ("NVIDIA A100", "NVIDIA H100", "NVIDIA Tesla K40m"):
        assert find_model(replace(here, hardware=here.hardware | {"cuda": gpu})) is None


def test_they_are_what_their_command_gives(shared_data):
    runpy.run_path(str(PUBLISHED / "make.py"))["make_all"](shared_data, Path())
    for name in NAMES:
        kept, made = load_model(PUBLISHED / name).file, load_model(name).file
        assert (kept.devices, kept.links, kept.label) == (made.devices, made.links, made.label)
        for old, new in zip(kept.entries, made.entries, strict=True):
            assert (old.kernel, old.device, old.range) == (new.kernel, new.device, new.range)
            sizes = [np.geomspace(*old.range[dim], 30).round() for dim in old.dims]
            # Another BLAS may round a tree's choice between two nearly equal splits otherwise.
            ratios = Formula(old).array(sizes) / Formula(new).array(sizes)
            assert np.median(abs(ratios - 1)) < (0.02 if old.boosting else 1e-3)


@pytest.mark.parametrize(
    ("name", "kernel", "table"),
    [
        ("a100", "dgemm", "fp64-gpus/a100_dgemm.csv"),
        ("a100", "sgemm", "gemm-tables/a100_fp32_irregular.csv"),
        ("h100", "dgemm", "fp64-gpus/gh200_dgemm.csv"),
        ("h100", "sgemm", "gemm-tables/h100_fp32.csv"),
    ],
)
def test_a_gpu_follows_its_table(shared_data, name, kernel, table):
    rows = pd.read_csv(shared_data / table)
    seconds = load_model(PUBLISHED / name).predict(kernel, device="cuda", **rows[[*"mnk"]])
    errors = abs(seconds / rows.time_s - 1)
    assert errors.median() < 0.05
    assert errors.quantile(0.95) < 0.2


def test_the_k40m_follows_every_measured_tile(shared_data):
    model = load_model(PUBLISHED / "sirocco")
    imported = import_model(shared_data / "chameleon/sampling", host="sirocco").model
    ratios = [
        Formula(replace(own, exact=())).scalar(tile.shape) / tile.seconds
        for e, own in zip(imported.file.entries, model.file.entries, strict=True)
        for tile in e.exact
        if e.device == "cuda"
    ]
    assert ratios == pytest.approx([1] * 40, abs=0.3)
    assert [e.exact for e in model.file.entries] == [e.exact for e in imported.file.entries]
