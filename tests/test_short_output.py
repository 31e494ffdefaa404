"""What `calibrate`, `fit`, `compare` and `predict` print with and without --verbose."""

import pandas as pd
import pytest

from perfcal.calibration import results
from perfcal.cli.summary import print_summaries
from perfcal.fit.diagnostics import GOOD, verdict_of
from perfcal.fit.summaries import summarise
from perfcal.fit.warning_kinds import IMPOSSIBLE_RATE, MISSING_NUMBER_TYPE, POOR_FIT, SLOW_WORKER
from perfcal.measure.quality import too_noisy
from perfcal.report.summary import verdict_sentence
from perfcal_runtime import load_model
from perfcal_runtime.devices.cpu.core_types import OutdatedCoreType
from perfcal_runtime.devices.cpu.library import SciPyLibrary
from perfcal_runtime.models import Model
from perfcal_runtime.models.classic import Macros
from perfcal_runtime.models.schema import Diagnostic, FailedKernel, Spread, with_warnings
from support.fake_workers import FakeWorkers
from support.made_up import calibration, entry, model_file

QUICK = ("--workers", "cpu=1", "--no-report", "--out", "box")
GENERIC = OutdatedCoreType(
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
    monkeypatch.setattr(SciPyLibrary, "outdated_core_type", lambda library: GENERIC)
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


def test_an_outdated_core_type_is_stored_and_does_not_make_a_model_bad(cli, monkeypatch):
    FakeWorkers(noise=0.01).install(monkeypatch)
    monkeypatch.setattr(SciPyLibrary, "outdated_core_type", lambda library: GENERIC)
    result = cli("calibrate", "--kernels", "dpotrf", "--budget", 2, "--verbose", *QUICK)
    assert "dpotrf on cpu = " in result.out
    (stored,) = load_model("box").file.entries
    assert (stored.warning_codes, stored.warnings) == (("old-kernels",), (str(GENERIC),))
    assert verdict_of(stored) == GOOD


def test_kernels_that_noise_made_unusable_share_a_line(cli, monkeypatch):
    FakeWorkers(noise=0.01).install(monkeypatch)
    floors = iter([None, *(Spread(median=share / 100, p95=1) for share in range(60, 65))])
    monkeypatch.setattr(results, "too_noisy", lambda noise: too_noisy(next(floors)))
    result = cli("calibrate", "--kernels", "potrf,syrk,trsm", "--budget", 2, *QUICK)
    (line,) = [line for line in result.err.splitlines() if "no new model" in line]
    assert "and, likewise, 4 others: its noise floor is 60%; stop other work" in line


def short_warnings(capsys, *entries):
    print_summaries(summarise(entries), Model(model_file(entries)), as_json=True)
    return [line.removeprefix("warning: ") for line in capsys.readouterr().err.splitlines()]


def test_the_worst_warning_of_a_kind_stands_for_the_others(capsys):
    entries = [
        with_warnings(entry(name, error=Spread(median=error, p95=1)), [POOR_FIT.warning(finding)])
        for name, error, finding in [("a", 0.2, "bad"), ("b", 0.4, "worst"), ("c", 0.3, "worse")]
    ]
    assert short_warnings(capsys, *entries) == [
        f"b on cpu and, likewise, c on cpu, a on cpu: worst; {POOR_FIT.advice}"
    ]


def test_warnings_of_one_code_stay_apart_if_they_name_other_things_or_advise_otherwise(capsys):
    workers = [SLOW_WORKER.warning(f"worker {number} takes longer") for number in (1, 2)]
    rates = [kind.warning("too quick") for kind in (IMPOSSIBLE_RATE, MISSING_NUMBER_TYPE)]
    entries = [with_warnings(entry(name), [*workers, rates[name == "b"]]) for name in "ab"]
    assert short_warnings(capsys, *entries) == [
        "every model on cpu: worker 1 takes longer",
        "every model on cpu: worker 2 takes longer",
        f"a on cpu: {rates[0].text}",
        f"b on cpu: {rates[1].text}",
    ]


def test_warnings_are_in_the_order_of_their_rank(capsys):
    found = [Diagnostic(code, code) for code in ("few-shapes", "unheard-of", "old-kernels")]
    lines = short_warnings(capsys, with_warnings(entry(), found))
    assert [line.split()[-1] for line in lines] == ["old-kernels", "unheard-of", "few-shapes"]


def test_predict_gives_one_line_to_kernels_that_failed_alike(cli, tmp_path):
    failures = tuple(
        FailedKernel(kernel="mine", variant={}, device=device, code="unusable", reason=reason)
        for device, floor in (("cpu-a", 0.3), ("cpu-b", 0.5))
        for reason in [too_noisy(Spread(median=floor, p95=1))]
    )
    folder = calibration(tmp_path / "c", [entry("mine")], failures=failures)
    short, full = (cli("predict", folder, "mine", "n=9", *more).err for more in ((), ["--verbose"]))
    assert (short.count("noise floor"), full.count("noise floor")) == (1, 2)
    assert "cpu-a" in short and "cpu-b" in short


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
