"""Each size has its own winner, and its own margin for a tie."""

import subprocess
import sys

import perfcal
from perfcal_runtime.models import Model
from perfcal_runtime.models.formula import parse_monomial
from perfcal_runtime.models.schema import Band, Term
from support.made_up import calibration, entry, model_file


def winners(entries, kernel, **call):
    results = perfcal.predict(Model(model_file(entries)), kernel, call)
    return sorted((*each.call.values(), each.device) for each in results if each.tied)


def test_each_size_has_its_own_winner(tmp_path, cli):
    entries = [entry("dpotrf"), entry("dpotrf", "cuda", slope=1e-12, fixed=1e-3)]
    assert winners(entries, "dpotrf", n=[64, 1024]) == [(64, "cpu"), (1024, "cuda")]
    folder = calibration(tmp_path / "c", entries)
    small, large, *_ = cli("predict", folder, "dpotrf", "n=64,1024").out.splitlines()
    assert small.startswith("n=64: Best: device=cpu.")
    assert large.startswith("n=1024: Best: device=cuda.")
    alone = cli("predict", folder, "dpotrf", "n=64,1024", "--device", "cpu").out
    assert "best" not in alone.lower()


def blocked(**fields):
    """Blocks of 32 take 5% longer than blocks of 16."""
    terms = [("n*n", 19e-9), ("n*n*bs", 1e-9 / 16)]
    return entry(
        "mine",
        dims=("n", "bs"),
        terms=tuple(Term(coefficient=c, factors=parse_monomial(text)) for text, c in terms),
        range={"n": (8, 1024), "bs": (16, 32)},
        **fields,
    )


def test_the_margin_follows_the_interval_at_that_size():
    bands = Band(start=0, interval=(0.8, 1.25)), Band(start=1e-3, interval=(0.98, 1.02))
    paired = blocked(choices={"bs": (16, 32)}, tie_margin=0.04, bands=bands)
    assert winners([paired], "mine", n=[16, 1000]) == [
        (16, 16, "cpu"),
        (16, 32, "cpu"),
        (1000, 16, "cpu"),
    ]


def test_extrapolated_times_need_a_greater_lead():
    entries = [entry("dpotrf"), entry("dpotrf", "cpu-b", slope=1.2e-10)]
    assert winners(entries, "dpotrf", n=[1000, 16000]) == [
        (1000, "cpu"),
        (16000, "cpu"),
        (16000, "cpu-b"),
    ]


def test_in_a_table_a_size_is_what_the_time_grows_with():
    model = Model(model_file([blocked(source="table")]))
    results = perfcal.predict(model, "mine", {"n": [100, 200], "bs": [16, 32]})
    assert [each.size for each in results] == [{"n": 100}] * 2 + [{"n": 200}] * 2


def test_one_prediction_loads_no_statistics(tmp_path):
    folder = calibration(tmp_path / "c", [entry("dpotrf"), entry("dpotrf", "cpu-b")])
    script = (
        f"import sys, perfcal; perfcal.predict({str(folder)!r}, 'dpotrf', dict(n=100)); "
        "assert not {'scipy.stats', 'pandas'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
