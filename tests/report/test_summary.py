import subprocess
import sys

import numpy as np
import pytest

from perfcal import fit_tables
from perfcal.report.summary import verdict_sentence
from perfcal_runtime.models.schema import FailedKernel, Spread
from support.made_up import entry
from support.timings import gemm_law, timed

ORDERS = np.arange(1, 21) * 64
FAIR, LARGE = Spread(median=0.08, p95=0.3), Spread(median=0.2, p95=0.5)
USABLE = "Typical error on unseen shapes is 2.0%, close enough to place tasks, but "


def warned(code):
    return {"warnings": ("a warning",), "warning_codes": (code,)}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({}, "Typical error on unseen shapes is 2.0%, and every model is good: use them"),
        ({"error": FAIR}, USABLE + "dgemm NT on cpu can be well off at single shapes: time"),
        ({"error": LARGE}, USABLE + "the fit is poor for dgemm NT on cpu: time more shapes"),
        (
            {"error": LARGE, "noise_floor": LARGE},
            USABLE + "noise limits dgemm NT on cpu: measure on",
        ),
        ({"error": LARGE, **warned("preempted")}, USABLE + "other processes disturbed dgemm NT"),
        ({"error": None}, USABLE + "dgemm NT on cpu had too few shapes to check"),
        (warned("drift"), "Typical error on unseen shapes is 2.0%, and every model is good"),
        (warned("slow-worker"), USABLE + "read the warning on dgemm NT on cpu first."),
        (warned("impossible-rate"), "Do not use dgemm NT on cpu: no hardware is that fast"),
    ],
)
def test_the_verdict_names_what_limits_a_model_and_the_next_step(fields, start):
    assert verdict_sentence([entry("a"), entry("b"), entry(**fields)]).startswith(start)


@pytest.mark.parametrize(
    ("n", "k", "kind"),
    [
        (ORDERS, ORDERS, "m = n = k"),
        (ORDERS, 4 * ORDERS, "m = n = 0.25*k"),
        (ORDERS + 1, ORDERS[::-1], "m ~ n"),
        (ORDERS, 0 * ORDERS + 256, "m = n, k = 256"),
    ],
)
def test_the_verdict_names_the_only_shapes_that_a_table_has(n, k, kind):
    table = timed(gemm_law, {"m": ORDERS, "n": n, "k": k})
    verdict = verdict_sentence(fit_tables(table).model.file.entries)
    assert f"For dgemm on cpu that holds only where {kind}: time other shapes" in verdict
    assert "every model is good" not in verdict


def test_a_table_of_squares_vouches_for_no_panel(shared_data):
    model = fit_tables(shared_data.parent / "cases/extrapolation/squares_only.csv").model
    found = model.estimate("dgemm", m=[4000, 4000, 8], n=[4000, 8, 4000], k=[8, 4000, 4000])
    assert found.extrapolated.all()
    assert found.seconds == pytest.approx(6.72e-3, rel=0.05)
    assert found.low.max() < 6.72e-3 < found.high.min()


def test_large_errors_are_not_called_close_enough():
    noisy = [entry(name, error=LARGE, noise_floor=LARGE) for name in "abc"]
    assert verdict_sentence([*noisy, entry(error=FAIR)]) == (
        "Typical error on unseen shapes is 20.0%, and noise limits 3 of 4 models: "
        "measure on a quieter machine, or for longer."
    )
    assert "noise limits every model" in verdict_sentence(noisy)


def test_failures_and_unknown_errors_are_the_whole_verdict():
    failures = [
        FailedKernel(kernel=name, variant={}, device="cpu", code="hung", reason="")
        for name in "abc"
    ]
    assert verdict_sentence([entry()], failures).startswith(
        "Calibration failed for a on cpu and 2 others: "
    )
    assert verdict_sentence([entry(error=None)]).startswith("The error on unseen shapes is unknown")


def test_the_verdict_does_not_load_matplotlib():
    code = "import sys, perfcal.report.summary; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
