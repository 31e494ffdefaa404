"""What `calibrate`, `fit`, `compare` and `predict` print with and without --verbose."""

import pandas as pd
import pytest

from perfcal.calibration import results
from perfcal.fit.diagnostics import GOOD, verdict_of
from perfcal.messages import merge_alike
from perfcal.report.summary import verdict_sentence
from perfcal_runtime import load_model
from perfcal_runtime.devices.cpu.core_types import OldKernels
from perfcal_runtime.devices.cpu.library import SciPyLibrary
from perfcal_runtime.models.classic import Macros
from perfcal_runtime.models.schema import Diagnostic
from support.fake_workers import FakeWorkers
from support.made_up import calibration, entry

QUICK = ("--workers", "cpu=1", "--no-report", "--out", "box")
GENERIC = OldKernels(
    library="BLIS",
    variable="BLIS_ARCH_TYPE",
    forced=None,
    core_type="generic",
    supported="AVX2",
    better="haswell",
)


def test_all_default_kernels_on_a_troubled_machine_fit_a_terminal(cli, monkeypatch, tmp_path):
    FakeWorkers(noise=0.3).install(monkeypatch)
    troubles = [Diagnostic(word, word) for word in ("preempted", "drift", "slow-worker")]
    monkeypatch.setattr(results, "device_warnings", lambda frame: {"cpu": troubles})
    monkeypatch.setattr(SciPyLibrary, "old_kernels", lambda library: GENERIC)
    result = cli("calibrate", "--budget", 4, "--no-report", "--out", tmp_path)
    assert len((result.out + result.err).splitlines()) <= 24  # make prints one more
    file, (machine, verdict, *_) = load_model(tmp_path).file, result.out.splitlines()
    assert file.fingerprint.libraries["cpu"] in machine
    assert file.fingerprint.hardware["cpu"] in machine
    assert verdict == verdict_sentence(file.entries, file.failures)
    assert "\ndgemm " in result.out
    assert "more warning" in result.out
    assert f"warning: every model on cpu: {GENERIC}" in result.err
    header = Macros(tmp_path / "generated_model.h")
    printed = result.out.split("GEMM_CPU_A..F = ")[1].split(";")[0].split(", ")
    written = header.coefficients("GEMM_CPU", 6)
    assert list(map(float, printed)) == pytest.approx(written, rel=0.01)


def test_old_kernels_are_stored_and_do_not_make_a_model_bad(cli, monkeypatch):
    FakeWorkers(noise=0.01).install(monkeypatch)
    monkeypatch.setattr(SciPyLibrary, "old_kernels", lambda library: GENERIC)
    result = cli("calibrate", "--kernels", "dpotrf", "--budget", 2, "--verbose", *QUICK)
    assert "dpotrf on cpu = " in result.out
    (stored,) = load_model("box").file.entries
    assert (stored.warning_codes, stored.warnings) == (("old-kernels",), (str(GENERIC),))
    assert verdict_of(stored) == GOOD


def test_kernels_that_noise_made_unusable_share_a_line(cli, monkeypatch):
    FakeWorkers(noise=0.01).install(monkeypatch)
    reasons = iter([None, *(f"repeats differ by {share}%" for share in range(60, 65))])
    monkeypatch.setattr(results, "too_noisy", lambda noise: next(reasons))
    result = cli("calibrate", "--kernels", "potrf,syrk,trsm", "--budget", 2, *QUICK)
    (line,) = [line for line in result.err.splitlines() if "no new model" in line]
    assert line.endswith("and, likewise, 4 others: repeats differ by 64%")


def test_lines_merge_only_where_figures_alone_differ():
    lines = ["a: off by 5%", "b: off by 7.5% to 9%", "c: not in v1", "d: not in v2", "e: not in v1"]
    assert merge_alike([*lines, "no subject 1", "no subject 2"]) == [
        "b and, likewise, a: off by 7.5% to 9%",
        "c and e: not in v1",
        "d: not in v2",
        "no subject 1",
        "no subject 2",
    ]


def test_fit_merges_warnings_and_keeps_polynomials_for_verbose(cli):
    rows = [(f"k{i}", n, 1e-6 * n) for i in range(5) for n in range(1, 4 + i)]
    pd.DataFrame(rows, columns=["kernel", "n", "time_s"]).to_csv("t.csv", index=False)
    command = ("fit", "t.csv", "--dims", "n", "--device", "cpu", "--out")
    short, full = cli(*command, "a"), cli(*command, "b", "--verbose")
    assert (short.err.count("distinct shapes"), full.err.count("distinct shapes")) == (1, 5)
    assert (short.out.count(" on cpu = "), full.out.count(" on cpu = ")) == (0, 5)


@pytest.fixture
def workload(tmp_path):
    """Four kernels have 0.1% each, and the last of them is a thousand times slower afterwards."""
    names = ["dpotrf", "spotrf", "dgetrf", "zpotrf", "cpotrf"]
    table = pd.DataFrame({"kernel": names, "n": 500, "count": [996, 1, 1, 1, 1], "time_s": 0.01})
    table.to_csv("calls.csv", index=False)
    before = [entry(name) for name in names]
    after = [*before[:-1], entry("cpotrf", slope=1e-7)]
    return calibration(tmp_path / "before", before), calibration(tmp_path / "after", after)


@pytest.mark.parametrize("command", ["compare", "predict"])
def test_minor_kernels_share_a_row_unless_they_have_grown(workload, cli, command):
    sides = workload if command == "compare" else (workload[1], "--total")
    words = (command, *sides, "--shapes", "calls.csv")
    short, full = cli(*words).out, cli(*words, "--verbose").out
    assert "3 under 1% each" in short
    assert "\ncpotrf" in short
    assert "zpotrf" not in short
    assert "zpotrf" in full
    assert "under 1%" not in full
    assert "zpotrf" in cli(*words, "--json").out


def test_a_long_comparison_lists_what_changed(tmp_path, cli):
    same = [entry("dpotrf", f"cpu-{letter}") for letter in "abcdef"]
    many = [entry(letter + name) for letter in "sdcz" for name in ("potrf", "getrf", "syrk")]
    before = calibration(tmp_path / "before", [entry(), *many, *same])
    after = calibration(tmp_path / "after", [entry(slope=2e-10), *many])
    short, full = cli("compare", before, after).out, cli("compare", before, after, "--verbose").out
    assert "\ndgemm" in short
    assert "\n12 others" in short
    assert (short.count("Left out"), full.count("Left out")) == (1, 6)
    assert "\nzsyrk" in full
