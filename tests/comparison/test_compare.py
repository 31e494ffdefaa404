from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import perfcal
from perfcal.comparison import page
from perfcal.report.rendering import Gallery, house_style
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model
from perfcal_runtime.models.schema import Conditions, Device
from support.made_up import GEMM, calibration, entry, model_file, samples
from support.pages import Page, label_faults


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory):
    """gemm gets 50% slower, potrf stays, and syrk is measured only afterwards."""
    root = tmp_path_factory.mktemp("compare")
    warm = Conditions(cache="warm")
    slower = entry(slope=1.5e-10, fixed=1.5e-6, conditions=warm, warnings=("it was noisy",))
    return (
        calibration(root / "before", [entry(), entry("dpotrf")]),
        calibration(
            root / "after",
            [slower, entry("dpotrf"), entry("dsyrk")],
            libraries={"blas": "OpenBLAS 0.3.30"},
        ),
    )


def bare(*entries, **fields):
    return Model(model_file(entries, **fields))


def test_json_lists_each_kernel(upgrade, cli):
    rows = cli("compare", *upgrade, "--json").json
    assert [(r["kernel"], r["device"], r["ratio"], r["significant"]) for r in rows] == [
        ("dgemm", "cpu", pytest.approx(1.5), True),
        ("dpotrf", "cpu", pytest.approx(1), False),
    ]


def test_it_says_what_differs_and_what_was_left_out(upgrade, cli):
    text = " ".join(cli("compare", *upgrade).out.split())
    assert text.startswith("after is slower than before on 1 of 2 kernels.")
    for fact in (
        "50% slower",
        "blas OpenBLAS 0.3.21 OpenBLAS 0.3.30",
        "cache not stated warm",
        "dgemm NT on cpu in after: it was noisy",
        "dsyrk LN on cpu: in after, not in before",
    ):
        assert fact in text


def test_the_gate_stops_only_slowdowns_past_its_limit(upgrade, cli):
    failed = cli("compare", *upgrade, "--fail-above", 0.1, "--json")
    assert (failed.status, len(failed.json)) == (1, 2)
    assert "slower by more than 10%: dgemm NT on cpu\n" in failed.err
    assert cli("compare", *upgrade, "--fail-above", 0.6).status == 0
    assert cli("compare", *reversed(upgrade), "--fail-above", 0).status == 0


def test_the_gate_stops_a_slow_region_that_the_mean_hides(upgrade, tmp_path):
    rows = samples(entry(), seed=5, factor=lambda m, n, k: np.where(k < 16, 3, 0.85))
    comparison = perfcal.compare(upgrade[0], calibration(tmp_path / "c", [entry()], rows))
    assert comparison.changes[0].ratio < 1.1
    assert comparison.regressions(1.0) == list(comparison.changes)
    assert comparison.regressions("250%") == []


@pytest.mark.parametrize(
    ("limit", "verdict", "headline"),
    [
        ((), "same", "b is the same as a, within 10%, on 1 of 1 kernel."),
        (("--fail-above", "3%"), "undecided", "Undecided on 1 of 1 kernel: b may differ from a"),
    ],
)
def test_same_and_undecided_follow_the_limit_in_every_output(cli, limit, verdict, headline):
    words = "compare", *(calibration(Path(name), [entry()]) for name in "ab"), *limit
    assert cli(*words, "--json").json[0]["verdict"] == verdict
    assert cli(*words, "--out", "r").out.startswith(headline)
    assert f"| {verdict} |" in cli(*words, "--format", "markdown").out
    assert headline in Page("r/index.html").text


def test_a_limit_is_a_percentage_or_a_fraction_up_to_one(upgrade, cli):
    limits = "10%", "0.1", "60%", "1", "250%"
    assert [cli("compare", *upgrade, "--fail-above", x).status for x in limits] == [1, 1, 0, 0, 0]
    comparison = perfcal.compare(*upgrade, fail_above="20%")
    assert comparison.gate() == comparison.gate(0.2) == ["slower by more than 20%: dgemm NT on cpu"]
    for refused in comparison.gate, comparison.regressions:
        with pytest.raises(InputError, match="such as 10%"):
            refused(10)


@pytest.mark.parametrize("command", ["compare", "validate"])
@pytest.mark.parametrize("limit", ["10", "-5%", "nan", "inf%", "ten", "%"])
def test_a_wrong_limit_is_refused_with_the_right_form(upgrade, cli, command, limit):
    outcome = cli(command, upgrade[0], "--fail-above", limit)
    assert (outcome.status, "such as 10%" in " ".join(outcome.err.split())) == (2, True)


def test_markdown_keeps_names_as_text(tmp_path, cli):
    name = "a|b <i>*x*\n@all"
    old, new = (calibration(tmp_path / each, [entry(name)]) for each in ("old", "new"))
    lines = cli("compare", old, new, "--format", "markdown").out.splitlines()
    header, rule, row = (line for line in lines if line.startswith("|"))
    assert row.startswith(r"| a\|b \<i\>\*x\* @&#8203;all | cpu | 1.00 |")
    assert header.count(" | ") == rule.count(" | ") == row.count(" | ")


def test_the_page_has_the_answer_and_an_overview_file(upgrade, tmp_path, monkeypatch):
    drawn = []

    class Recording(Gallery):
        def __call__(self, drawing):
            drawn.append(drawing)
            return super().__call__(drawing)

    monkeypatch.setattr(page, "Gallery", Recording)
    perfcal.compare(*upgrade, out=tmp_path, figures=["svg"])
    shown = Page(tmp_path / "index.html")
    assert "dgemm NT on cpu: 50% slower blas: OpenBLAS 0.3.21 → OpenBLAS 0.3.30" in shown.text
    assert len(shown.attributes("src")) == 5
    assert "after: OpenBLAS 0.3.30" in (tmp_path / "figures" / "overview.svg").read_text()
    with house_style():
        assert [label_faults(each.figure()) for each in drawn[:3]] == [[], [], []]


def test_device_classes_of_one_calibration_are_compared():
    libraries = {"cpu": "OpenBLAS", "cpu-blis": "BLIS"}
    model = bare(entry(), entry(device="cpu-blis", slope=2e-10, fixed=2e-6), libraries=libraries)
    comparison = perfcal.compare(model)
    [change] = comparison.changes
    assert (change.old, change.device, change.ratio) == ("cpu", "cpu-blis", pytest.approx(2))
    assert [each.values for each in comparison.differences] == [("OpenBLAS", "BLIS")]
    [reverse] = perfcal.compare(model, devices=["cpu-blis", "cpu"]).changes
    assert reverse.ratio == pytest.approx(0.5)


def test_further_calibrations_are_each_compared_with_the_first():
    models = [bare(entry(slope=1e-10 * scale, fixed=1e-6 * scale)) for scale in (1, 2, 4)]
    comparison = perfcal.compare(*models)
    assert [change.ratio for change in comparison.changes] == pytest.approx([2, 4])
    assert len(set(comparison.sides)) == 3


def test_variants_pair_unless_their_flags_conflict():
    other = entry(variant=GEMM | {"transb": "N"}, slope=9e-10)
    [change] = perfcal.compare(bare(other, entry()), bare(entry())).changes
    assert change.ratio == 1
    assert len(perfcal.compare(bare(entry(variant={})), bare(entry(device="v100"))).changes) == 1
    with pytest.raises(InputError, match="nothing to compare"):
        perfcal.compare(bare(other), bare(entry()))


def test_kernels_without_dimensions_are_compared(tmp_path):
    def sizeless(seconds):
        made = entry("mine", dims=(), terms=(), range={}, floor=seconds)
        rows = pd.DataFrame(
            {"kernel": "mine", "device": "cpu", "time_s": seconds, "round": range(4)}
        )
        return calibration(tmp_path / str(seconds), [made], rows)

    [change] = perfcal.compare(sizeless(1.0), sizeless(2.0), out=tmp_path / "r").changes
    assert (change.ratio, change.significant) == (pytest.approx(2), True)


@pytest.mark.parametrize(
    ("models", "options", "cause"),
    [
        ([bare(entry())], {}, "give a second calibration"),
        ([bare(entry())], {"devices": ["cpu", "cuda"]}, "no device class 'cuda'"),
        ([bare(entry())] * 2, {"devices": ["a", "b", "c"]}, "3 device classes for 2"),
        ([bare(entry()), bare(entry(sizes=(2048, 4096)))], {}, "the ranges do not meet"),
        ([bare(entry())] * 2, {"figures": ["png"]}, "add --out"),
        ([bare(entry())] * 2, {"figures": ["gif"], "out": "r"}, "'gif'"),
    ],
)
def test_what_cannot_be_compared_gets_one_message(models, options, cause):
    with pytest.raises(InputError, match=cause):
        perfcal.compare(*models, **options)


def test_a_gpus_free_memory_is_no_difference_of_hardware():
    def with_free(memory_bytes):
        gpu = Device(
            name="cuda", kind="cuda", workers=1, hardware="H100", memory_bytes=memory_bytes
        )
        return bare(entry(device="cuda"), devices=(gpu,))

    assert not perfcal.compare(with_free(70 << 30), with_free(60 << 30)).differences
