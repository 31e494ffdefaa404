"""A folder of calibrations on a runner whose hardware and speed may change."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import perfcal
from perfcal.comparison import text
from perfcal.formats.export import export_model
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.models import Model
from perfcal_runtime.models.schema import MachineSpeed
from support.made_up import calibration, entry, model_file, samples
from support.pages import Page

CALLS = pd.DataFrame({"kernel": ["dgemm"], "m": 100, "n": 100, "k": 100})
FORMS = [{"baseline": 3}, {"trend": True}]


def gemm(scale=1.0, machine=None):
    speed = machine and MachineSpeed(arithmetic_seconds=machine * 1e-5, memory_seconds=1e-4)
    return entry(slope=1e-10 * scale, fixed=1e-6 * scale, speed=speed)


def builds(folder, *scales):
    """Folders 1, 2, 3..., a day apart."""
    for day, scale in enumerate(scales, 1):
        calibration(folder / str(day), [gemm(scale)], created=f"2027-01-{day:02}T03:00:00Z")
    return folder


def test_a_history_is_taken_by_date_and_the_order_of_a_shell_gets_a_warning(tmp_path, cli):
    history = builds(tmp_path / "h", *[1] * 9, 1.3, 1.3)
    globbed = cli("compare", *sorted(map(str, history.iterdir())), "--trend", "--json")
    assert "warning: the dates are out of order: 11 (2027-01-11" in globbed.err
    trend = cli("compare", "--history", history, "--trend", "--fail-above", 0.1, "--json")
    assert (trend.status, [step["new"] for step in trend.json]) == (1, ["10"])
    assert "dates" not in trend.err
    assert perfcal.compare(history=history).sides == ("8..10", "11")
    assert perfcal.compare(history=history).gate(0.1)
    assert perfcal.compare(history=history, baseline=1).sides == ("10", "11")


def test_equal_dates_are_ordered_by_number_and_a_header_has_none(tmp_path, cli):
    for name in ("build10", "build9"):
        calibration(tmp_path / "h" / name, [gemm()])
    assert perfcal.compare(history=tmp_path / "h").sides == ("build9", "build10")
    export_model(tmp_path / "h/build9", format="c", out="code")
    assert "dates" not in cli("compare", "code/generated_model.h", tmp_path / "h/build9").err


@pytest.mark.parametrize("form", [(), ("--trend",)])
def test_a_history_works_from_the_first_build_on(tmp_path, cli, form):
    words = ("compare", "--history", builds(tmp_path / "h", 1), "--fail-above", 0.1, *form)
    first = cli(*words, "--out", "r")
    assert (first.status, first.out[:27]) == (0, "1 is the first calibration,")
    assert "1 is the first calibration" in Page("r/index.html").text
    strict = cli(*words, "--strict")
    assert (strict.status, "no earlier calibration to compare 1 with" in strict.err) == (1, True)
    as_json = cli(*words, "--json")
    assert (as_json.json, "first calibration" in as_json.err) == ([], True)
    calibration(tmp_path / "h/0", [gemm(3)], created="2027-02-01T00:00:00Z")
    assert cli(*words).status == 1


def test_a_calibration_that_was_cut_short_is_not_passed_over(tmp_path):
    history = builds(tmp_path / "h", 1, 1)
    (history / "3").mkdir()
    causes = perfcal.compare(history=history, strict=True).gate(0.1)
    assert causes == ["not compared: 3: the folder has no model.json"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((), "give either"),
        (("h/1", "--history", "h"), "give either"),
        (("--history", "none"), "there is no folder none"),
        (("--history", "h/1"), "no subfolder of h/1 is a calibration"),
        (("--history", "h", "--baseline", 0), "at least 1"),
        (("--history", "h", "--devices", "a,b"), "one name"),
    ],
)
def test_a_history_that_cannot_be_used_gets_a_message(cli, words, cause):
    builds(Path("h"), 1)
    outcome = cli("compare", *words)
    assert (outcome.status, cause in outcome.err) == (2, True)


@pytest.mark.parametrize("options", FORMS)
@pytest.mark.parametrize("processors", ["AAAB", "AABB"])
def test_other_hardware_is_named_in_the_headline_and_the_failure(options, processors):
    sides = [
        Model(
            model_file(
                [gemm(1.3 if cpu == "B" else 1)], fingerprint=Fingerprint(hardware={"cpu": cpu})
            )
        )
        for cpu in processors
    ]
    comparison = perfcal.compare(*sides, **options)
    [cause] = comparison.gate(0.1)
    assert "the processor differs (A" in cause
    assert "the processor differs (A" in text.headline(comparison)


@pytest.mark.parametrize("options", FORMS)
@pytest.mark.parametrize("shapes", [None, CALLS])
def test_same_speed_takes_out_the_machine_and_leaves_the_code(options, shapes):
    def compared(code, machine, **more):
        runs = [(1, 1), (1, 1), (1, 1), (code, machine)]
        sides = [Model(model_file([gemm(c * m, m)])) for c, m in runs]
        return perfcal.compare(*sides, shapes=shapes, **options, **more)

    slow_machine = compared(1, 1.3)
    assert slow_machine.changes[0].machine_slowdown == pytest.approx(1.3)
    assert "the machine itself was 30% slower" in slow_machine.gate(0.1)[0]
    corrected = compared(1, 1.3, same_speed=True, strict=True)
    assert corrected.gate(0.2) == []
    assert "30%" in text.headline(corrected) and "taken out" in text.headline(corrected)
    assert compared(1.3, 1 / 1.3).gate(0.1) == []  # a quicker machine hides the regression
    [found] = compared(1.3, 1 / 1.3, same_speed=True).regressions(0.1)
    assert found.ratio == pytest.approx(1.3)


def test_same_speed_evens_out_a_baseline():
    sides = [Model(model_file([gemm(m, m)])) for m in (1, 1.4, 0.8, 1.1)]
    [change] = perfcal.compare(*sides, baseline=3, same_speed=True).changes
    assert 0.93 < change.low < change.ratio == pytest.approx(1)


def test_a_side_without_a_saved_speed_is_compared_as_measured_and_named(tmp_path, cli):
    old, new = calibration(tmp_path / "old", [gemm()]), calibration(tmp_path / "new", [gemm(1, 2)])
    outcome = cli("compare", old, new, "--same-speed", "--fail-above", 0.1, "--json")
    assert (outcome.status, outcome.json[0]["ratio"]) == (0, pytest.approx(1))
    assert "the machine's speed: none is saved for 1 model in old" in outcome.err
    assert cli("compare", old, new, "--same-speed", "--fail-above", 0.1, "--strict").status == 1
    assert "old has models of the machine's typical speed" in cli("compare", old, new).out


def test_a_correction_that_falls_short_widens_the_interval_and_is_no_slowdown(tmp_path):
    rows = samples(gemm(), seed=1, levels=[1.5, 1, 1.5, 1, 1.5, 1])
    rows["time_s"] *= np.where(rows["drift"] > 1, 1.2, 1)
    old = calibration(tmp_path / "old", [gemm(1, 1)])
    [change] = perfcal.compare(old, calibration(tmp_path / "new", [gemm(1, 1)], rows)).changes
    assert (change.low < 1 < change.high, change.verdict) == (True, "undecided")
