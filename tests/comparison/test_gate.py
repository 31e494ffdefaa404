"""Failures, workloads, pooled baselines, strictness and trends."""

import numpy as np
import pandas as pd
import pytest

import perfcal
from perfcal.comparison import text
from perfcal.comparison.page import TIMELINE_SIZE, draw_timeline
from perfcal.comparison.trend import find_steps
from perfcal.report.rendering import Drawing, Gallery, Picture, house_style
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model
from perfcal_runtime.models.schema import FailedKernel, Spread
from support.made_up import calibration, entry, model_file
from support.pages import Page, label_faults

# By the models, the gemm calls take 1.01 s and the potrf calls 10.1 ms. The run took 2.02 s.
WORKLOAD = pd.DataFrame(
    {"kernel": ["dgemm", "dpotrf"], "m": 100, "n": 100, "k": 100, "count": [10_000, 100]}
).assign(time_s=1e-4, wall_s=2.02)
NOISY = Spread(median=0.075, p95=0.25)


def scaled(kernel="dgemm", scale=1.0, **fields):
    return entry(kernel, slope=1e-10 * scale, fixed=1e-6 * scale, **fields)


def bare(*entries, **fields):
    return Model(model_file(entries, **fields))


def series(*scales):
    return [bare(scaled(scale=scale), scaled("dpotrf")) for scale in scales]


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(Gallery, "__call__", lambda *_: Picture("", "", 1, 1, {}, wide=False))


@pytest.mark.parametrize("kept", [["dgemm", "dtrsm"], ["dgemm"], []])
def test_a_failed_kernel_comes_first_and_fails_the_gate(tmp_path, cli, undrawn, kept):
    variant = entry("dtrsm").variant
    failure = FailedKernel(kernel="dtrsm", variant=variant, device="cpu", code="hung", reason="n=8")
    old = calibration(tmp_path / "old", [entry(), entry("dtrsm")])
    rows = pd.DataFrame(columns=["kernel", "device", "time_s"])
    new = calibration(tmp_path / "new", list(map(entry, kept)), rows, failures=(failure,))
    outcome = cli("compare", old, new, "--fail-above", 0.5, "--out", tmp_path / "r")
    headline, first, *rest = outcome.out.splitlines()
    assert (outcome.status, headline[:16]) == (1, "1 kernel failed.")
    assert "dtrsm" in first and "failed in new (hung): n=8" in first
    assert not any("dtrsm" in line for line in rest)
    assert "failed in new (hung)" in Page(tmp_path / "r" / "index.html").text
    assert "failed in new" in cli("compare", old, new, "--json").err
    for options in ({"trend": True}, {"shapes": WORKLOAD}):
        assert "(hung)" in perfcal.compare(old, new, **options).gate(0.5)[0]


def test_a_workload_weighs_the_kernels_in_the_gate_too():
    old = bare(scaled(), scaled("dpotrf"), scaled("dsyrk"))
    minor = bare(scaled(), scaled("dpotrf", 3), scaled("dsyrk", 9))
    comparison = perfcal.compare(old, minor, shapes=WORKLOAD)
    total, *kernels = comparison.changes
    assert (total.kernel, total.ratio) == ("total", pytest.approx(103 / 101))
    assert [each.share for each in kernels] == pytest.approx([100 / 101, 1 / 101, 0])
    assert comparison.gate(0.1) == []
    assert "the choice is undecided" in text.headline(comparison)
    major = perfcal.compare(old, bare(scaled(scale=1.3), scaled("dpotrf", 0.1)), shapes=WORKLOAD)
    assert major.gate(0.1) == ["slower by more than 10%: total on cpu"]


def test_classes_are_weighed_on_like_terms_and_the_page_opens_with_the_decision(tmp_path, undrawn):
    model = bare(scaled(), scaled("dpotrf"), scaled(scale=0.5, device="cpu-blis"))
    comparison = perfcal.compare(model, shapes=WORKLOAD, out=tmp_path, strict=True)
    assert comparison.changes[0].ratio == pytest.approx(0.5)
    assert comparison.gate(0.1) == [
        "not compared: dpotrf (1%) of the workload: no model in cpu-blis"
    ]
    assert (
        "For this workload choose cpu-blis over cpu: it takes 0.50 of the time in BLAS, "
        "and the whole run takes 0.75 of the time."
    ) in Page(tmp_path / "index.html").text


def test_the_whole_run_ratio_does_not_depend_on_which_side_comes_first():
    quick, slow = series(1, 9)
    forth = perfcal.compare(quick, slow, shapes=WORKLOAD).changes[0].run_ratio
    back = perfcal.compare(slow, quick, shapes=WORKLOAD).changes[0].run_ratio
    # 1.01 s of the run are outside BLAS, and potrf takes 10.1 ms.
    assert (forth, 1 / back) == pytest.approx([10.1101 / 2.0301] * 2)


def test_strict_stops_a_wide_interval_and_a_missing_model(tmp_path, cli):
    old = calibration(tmp_path / "old", [scaled(noise_floor=NOISY)])
    new = calibration(tmp_path / "new", [scaled(scale=1.3)])
    assert cli("compare", old, new, "--fail-above", 0.1).status == 0
    outcome = cli("compare", old, new, "--fail-above", 0.1, "--strict")
    assert (outcome.status, "allows a slowdown past 10%: dgemm NT" in outcome.err) == (1, True)
    assert cli("compare", new, new, "--fail-above", 0.1, "--strict").status == 0
    assert cli("compare", new, new, "--strict").status == 2
    [cause] = perfcal.compare(*series(1), bare(scaled()), strict=True).gate(0.5)
    assert cause.startswith("not compared: dpotrf")


def test_a_pooled_baseline_outvotes_a_disturbed_run():
    disturbed, new = bare(scaled(scale=1.3, noise_floor=NOISY)), bare(scaled(scale=1.46))
    assert not perfcal.compare(disturbed, new).gate(0.1)
    quiet = [bare(scaled(scale=scale)) for scale in (0.99, 1, 1.02, 0.98)]
    comparison = perfcal.compare(disturbed, *quiet, new, baseline=5)
    [change] = comparison.regressions(0.1)
    assert change.ratio == pytest.approx(1.46)


@pytest.mark.parametrize("shapes", [None, WORKLOAD.head(1)])
def test_baselines_that_disagree_widen_the_interval(shapes):
    steady, wild = (
        perfcal.compare(*series(*scales, 1.25), baseline=4, shapes=shapes).changes[0]
        for scales in ((0.99, 1 / 0.99, 1, 1), (0.8, 1 / 0.8, 0.9, 1 / 0.9))
    )
    assert (steady.ratio, wild.ratio) == pytest.approx((1.25, 1.25))
    assert (steady.significant, wild.significant) == (True, False)


def test_a_trend_names_each_step_and_what_changed_there(tmp_path, cli, undrawn):
    folders = [
        calibration(
            tmp_path / f"day{day}",
            [scaled(scale=1.2 if day >= 3 else 1)],
            label=f"c0ffee{day}",
            libraries={"blas": "new" if day >= 3 else "old"},
        )
        for day in range(6)
    ]
    outcome = cli("compare", *folders, "--trend", "--json", "--fail-above", 0.1, "--out", "r")
    [step] = outcome.json
    assert (outcome.status, step["old"], step["new"]) == (1, "day2", "day3")
    assert (step["label"], step["ratio"]) == ("c0ffee3", pytest.approx(1.2))
    assert "At day3 (c0ffee3), dgemm NT on cpu is 20% slower" in Page("r/index.html").text
    comparison = perfcal.compare(*folders, trend=True)
    drawing = Drawing(
        "",
        "",
        lambda ax: draw_timeline(ax, comparison.timelines[0], comparison, "t"),
        TIMELINE_SIZE,
    )
    with house_style():
        figure = drawing.figure()
        assert label_faults(figure) == []
    assert figure.axes[0].texts[0].get_text() == "20% slower; blas: old -> new"
    assert figure.axes[0].get_xticklabels()[3].get_text() == "c0ffee3"


def test_a_step_that_was_undone_passes_the_gate_and_a_spike_is_no_step():
    undone = perfcal.compare(*series(1, 1, 1, 1.3, 1.3, 1.3, 1, 1), trend=True)
    assert [step.ratio for step in undone.changes] == pytest.approx([1.3, 1 / 1.3])
    assert undone.gate(0.1) == []
    assert text.headline(undone).endswith("30% slower, which a later step undoes.")
    spike = perfcal.compare(*series(1, 1, 1, 1.5, 1, 1), trend=True)
    assert (spike.changes, spike.timelines[0].spikes) == ((), ("calibration (4)",))


@pytest.mark.parametrize(
    ("scales", "where"),
    [((1, 1, 1, 1.4), "In the last one, calibration (4),"), ((1, 1, 1.4, 1.4), "(3) on,")],
)
def test_a_slowdown_too_noisy_to_be_a_step_is_named_and_fails_a_strict_gate(scales, where):
    noisy = [bare(scaled(scale=s, noise_floor=Spread(median=0.3, p95=0.5))) for s in scales]
    comparison = perfcal.compare(*noisy, trend=True)
    assert (comparison.changes, comparison.gate(0.1)) == ((), [])
    assert text.headline(comparison).startswith("No clear step")
    assert f"{where} dgemm NT on cpu is 40% slower, but the series" in text.headline(comparison)
    strict = perfcal.compare(*noisy, trend=True, strict=True)
    assert strict.gate(0.1) == ["the series allows a slowdown past 10%: dgemm NT on cpu"]
    assert strict.gate(0.5) == []
    flat = perfcal.compare(*series(1, 1.02, 1), trend=True, strict=True)
    assert (text.headline(flat), flat.gate(0.1)) == ("No step in 3 calibrations of 2 kernels.", [])


def test_the_kernel_that_matters_most_is_drawn_first(tmp_path, undrawn):
    old, new = (bare(scaled("dpotrf", scale), scaled()) for scale in (1, 2))
    perfcal.compare(old, new, shapes=WORKLOAD, out=tmp_path)
    assert "Summary dgemm NT dpotrf L" in Page(tmp_path / "index.html").text


def test_a_trend_follows_a_workload():
    total, gemm = perfcal.compare(*series(1, 1, 1, 2, 2), trend=True, shapes=WORKLOAD).changes
    assert (total.kernel, total.ratio, total.new) == ("total", pytest.approx(201 / 101), gemm.new)


def test_a_trend_says_what_its_total_leaves_out_or_extrapolates():
    assert perfcal.compare(*series(1, 1), trend=True, shapes=WORKLOAD).warnings == ()
    gemms = [bare(scaled()) for _ in range(2)]
    comparison = perfcal.compare(*gemms, trend=True, shapes=WORKLOAD.assign(m=10**6))
    assert comparison.warnings == ("No side has a model of 1% of the workload: dpotrf (1%).",)
    assert comparison.left_out[0].startswith("99% of the workload: only extrapolated in")


def test_steps_are_found_in_noise_and_not_invented():
    right = false = 0
    for seed in range(100):
        noise, own = np.random.default_rng(seed).normal(0, 0.025, 16), np.full(16, 0.02)
        false += len(find_steps(noise, own, 0.025))
        noise[2 + seed % 12 :] += np.log(1.15)
        right += [each.first_after for each in find_steps(noise, own, 0.025)] == [2 + seed % 12]
    assert right >= 95
    assert false <= 5


def test_the_top_of_the_page_names_a_slowdown_before_any_gain(tmp_path, undrawn):
    old = bare(scaled(), scaled("dtrsm"), scaled("dsyrk"))
    new = bare(scaled(scale=1.2), scaled("dtrsm", 0.569), scaled("dsyrk", 0.2))
    perfcal.compare(old, new, out=tmp_path)
    assert (
        "dgemm NT on cpu: 20% slower dsyrk LN on cpu: 5x faster dtrsm RLTN on cpu: 76% faster"
    ) in Page(tmp_path / "index.html").text


def test_a_device_class_is_named_once():
    other = [
        scaled(device="cpu-ob", warnings=("odd",), warning_codes=("odd",)),
        scaled("dpotrf", device="cpu-ob"),
    ]
    comparison = perfcal.compare(bare(scaled(), *other))
    assert comparison.warnings == ("dgemm NT on cpu-ob: odd",)
    assert comparison.left_out == ("dpotrf L: in cpu-ob, not in cpu",)


@pytest.mark.parametrize(
    ("count", "options", "cause"),
    [
        (2, {"baseline": 2}, "leave a calibration"),
        (2, {"baseline": 0}, "at least 1"),
        (3, {"baseline": 2, "trend": True}, "either"),
        (1, {"trend": True}, "needs a series"),
        (2, {"shapes": pd.DataFrame({"kernel": ["other"]})}, "no kernel of the table"),
    ],
)
def test_options_that_do_not_fit_get_a_message(count, options, cause):
    with pytest.raises(InputError, match=cause):
        perfcal.compare(*series(*[1] * count), **options)


def test_a_gradual_change_is_gated_as_a_whole(tmp_path):
    comparison = perfcal.compare(*series(*np.geomspace(1, 1.17, 12)), trend=True)
    [gradual] = comparison.changes
    assert (gradual.gradual, gradual.ratio) == (True, pytest.approx(1.17))
    assert (len(comparison.gate(0.1)), comparison.gate(0.2)) == (1, [])
    assert text.headline(comparison) == (
        "1 gradual change in 12 calibrations of 2 kernels. "
        "From calibration (1) to calibration (12), dgemm NT on cpu is 17% slower."
    )
    timeline = comparison.timelines[0]
    drawing = Drawing("", "", lambda ax: draw_timeline(ax, timeline, comparison, ""), TIMELINE_SIZE)
    line = drawing.figure().axes[0].lines[2].get_xydata()
    assert line == pytest.approx(np.array([[-0.5, 1], [0, 1], [11, 1.17], [11.5, 1.17]]))


def test_a_gradual_change_is_found_after_a_step():
    scales = [2, 2, 2, 2, *np.geomspace(1, 1.17, 10)]
    gain, gradual = perfcal.compare(*series(*scales), trend=True).changes
    assert (gain.ratio, gradual.ratio, gradual.gradual) == pytest.approx((0.5, 1.17, True))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_few_shapes_that_were_timed_often_give_a_narrow_interval(tmp_path, count):
    """The entries have the wide interval and unknown error of a fit to few shapes."""
    sizes, rng = 100 + 20 * np.arange(count), np.random.default_rng(0)
    n, folders = np.tile(sizes, 30), []
    for scale in (1, 1.5):
        made = entry("dpotrf", sizes=(100, int(sizes[-1])), error=None, interval=(0.5, 2))
        rows = pd.DataFrame({"kernel": "dpotrf", "device": "cpu", "uplo": "L", "n": n})
        rows["time_s"] = scale * 1e-10 * n**3 * rng.lognormal(0, 0.005, len(n))
        rows["round"] = np.repeat(range(30), count)
        folders.append(calibration(tmp_path / str(scale), [made], rows))
    comparison = perfcal.compare(*folders, shapes=pd.DataFrame({"kernel": "dpotrf", "n": sizes}))
    assert 1.4 < comparison.changes[0].low < 1.5 < comparison.changes[0].high < 1.6
    assert comparison.gate(0.1)


def test_the_recorded_class_is_the_baseline_and_the_reference_of_the_whole_run():
    libraries = {"cpu": "OpenBLAS", "cpu-blis": "BLIS"}
    other = scaled(scale=2, device="cpu-blis", mean_over_median=1.25)
    model = bare(scaled(scale=1.25), other, libraries=libraries)
    calls = WORKLOAD.head(1).assign(library_version="BLIS", wall_s=2.0)  # 1 s in BLAS
    comparison = perfcal.compare(model, shapes=calls)
    total = comparison.changes[0]
    assert comparison.sides == ("cpu-blis", "cpu")
    assert (total.ratio, total.run_ratio) == pytest.approx((0.5, 0.75))
    given = perfcal.compare(model, shapes=calls, devices=["cpu", "cpu-blis"])
    assert (given.sides[0], given.changes[0].run_ratio) == ("cpu", pytest.approx(1 / 0.75))
