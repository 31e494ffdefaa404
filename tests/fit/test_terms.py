"""The terms that a table leaves open: tied ones, and a leading one that no shape shows."""

import math

import numpy as np
import pandas as pd
import pytest

from perfcal.fit.entries import fit_entries
from perfcal.fit.points import KernelColumns
from perfcal.fit.work import leading_terms
from perfcal_runtime.codelets import codelet
from perfcal_runtime.models.formula import describe_monomial, parse_monomial
from support.timings import errors, fitted, model_of, random_shapes, timed

ORDERS = np.rint(np.geomspace(16, 3000, 30))
SKINNY = {
    "m": np.array([3000, 3000, 16]),
    "n": np.array([3000, 16, 3000]),
    "k": np.array([16, 3000, 3000]),
}


def flops_and_bytes(m, n, k):
    return 3e-12 * m * n * k + 5e-10 * (m * n + m * k + n * k) + 8e-6


def mine(dims=("n",), **declared):
    return codelet(name="mine", modes=(), dims=dims, **declared)(lambda: None)


@pytest.mark.parametrize(
    "shapes",
    [
        {"m": ORDERS, "n": ORDERS, "k": ORDERS},
        {"m": ORDERS, "n": ORDERS, "k": 4 * ORDERS},
        {"m": ORDERS + 1, "n": ORDERS, "k": ORDERS + np.arange(30) % 2},
    ],
    ids=["squares", "one proportion", "nearly squares"],
)
def test_terms_that_the_shapes_tie_follow_the_bytes(shapes):
    model = fitted(timed(flops_and_bytes, shapes, noise=0.005))
    found, truth = model.estimate("dgemm", **SKINNY), flops_and_bytes(**SKINNY)
    assert found.seconds == pytest.approx(truth, rel=0.1)
    assert found.extrapolated.all()
    assert ((found.low < truth) & (truth < found.high)).all()


def test_with_one_size_held_the_operands_areas_stand_for_their_sides():
    shapes = random_shapes(60) | {"k": np.full(60, 64)}
    (entry,) = fit_entries(timed(flops_and_bytes, shapes, noise=0))
    assert {describe_monomial(term.factors) for term in entry.terms} == {"m*n*k", "m*k", "n*k", "1"}


def test_squares_of_an_unknown_kernel_favour_no_dimension():
    samples = timed(flops_and_bytes, dict.fromkeys("mnk", ORDERS), kernel="mine", noise=0)
    assert fitted(samples).predict("mine", **SKINNY) == pytest.approx(flops_and_bytes(**SKINNY))


@pytest.mark.parametrize(
    ("dims", "flops", "expected"),
    [
        ("n", lambda n: n**3 / 3 + n**2 / 2 + n / 6, {"n^3"}),
        ("n", lambda n: 2 * n**3 / 3 - n**2 / 2, {"n^3"}),
        ("n", lambda n: 5 * n * math.log2(n), {"n*log2(1+n)"}),
        ("n b", lambda n, b: 2 * n**3, {"n^3"}),
        ("m n", lambda m, n: 2 * m * n * n - 2 * n**3 / 3, {"m*n^2"}),
        ("m n k", lambda m, n, k: m * n + n * k, {"m*n", "n*k"}),
        ("n", lambda n: 7, set()),
        ("n", lambda n: {3: 1}[n], set()),
    ],
)
def test_the_leading_terms_are_read_from_the_flops(dims, flops, expected):
    dims = tuple(dims.split())
    leading = leading_terms(KernelColumns("mine", mine(dims, flops=flops), dims, ()), {})
    assert set(map(describe_monomial, leading.monomials)) == expected


@pytest.mark.parametrize("declared", [{"flops": lambda n: 2 * n**3}, {"terms": lambda: ["n^3"]}])
@pytest.mark.parametrize("count", [2, 5, 16])
@pytest.mark.parametrize("seed", range(4))
def test_a_starved_calibration_keeps_the_declared_leading_term(declared, count, seed):
    sizes = {"n": np.rint(np.linspace(8, 23, count))}
    samples = timed(lambda n: 1e-3 + 1e-11 * n**3, sizes, kernel="mine", noise=0.05, seed=seed)
    (entry,) = fit_entries(samples, codelets={"mine": mine(**declared)})
    assert entry.terms[0].factors == parse_monomial("n^3")
    assert entry.terms[0].coefficient * 23**3 > 0.005 * 1e-3
    assert model_of(entry).predict("mine", n=[8, 23]) == pytest.approx(1e-3, rel=0.15)


def test_a_slow_start_does_not_make_the_hidden_leading_term_slow():
    samples = timed(lambda n: 0.02 + 0 * n, {"n": np.arange(8, 24)}, kernel="mine")
    (entry,) = fit_entries(samples, codelets={"mine": mine(flops=lambda n: 2 * n**3)})
    assert 0.1 < model_of(entry).predict("mine", n=1000) < 1.1


def test_flops_leave_open_what_else_the_time_grows_with():
    def law(n, p):
        return 1e-10 * n**3 / p + 1e-5 * p

    grid = np.meshgrid(np.rint(np.geomspace(16, 1024, 9)), [1, 2, 4, 8, 16])
    shapes = {"n": grid[0].ravel(), "p": grid[1].ravel()}
    declared = mine(("n", "p"), flops=lambda n, p: n**3)
    model = fitted(timed(law, shapes, kernel="mine", noise=0), codelets={"mine": declared})
    assert model.predict("mine", n=700, p=3) == pytest.approx(law(700, 3), rel=0.02)


def test_shapes_far_out_set_the_leading_term_and_leave_the_range():
    def law(m, n, k):
        return 1e-14 * m * n * k + 5e-6

    near = timed(law, random_shapes(60, low=8, high=200))
    far = timed(
        law, {"m": np.array([4096, 30000]), "n": np.array([4096, 512]), "k": np.full(2, 4096)}
    )
    model = fitted(pd.concat([near, far.assign(far_out="yes")]))
    (entry,) = model.file.entries
    assert max(high for _, high in entry.range.values()) <= 200
    assert entry.shapes == 62
    assert errors(model, law, dict.fromkeys("mnk", 3000)) < 0.05
    found = model.estimate("dgemm", m=[4096, 3000], n=4096, k=4096)
    assert found.extrapolated.tolist() == [False, True]
