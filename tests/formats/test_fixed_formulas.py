"""The formulas that other programs fix, compiled and held to a solver's tiles and panels."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from perfcal import export_model, import_model
from perfcal.samples.table import read_samples
from perfcal_runtime.models import load_model
from perfcal_runtime.models.formula import parse_monomial
from perfcal_runtime.models.schema import Term
from support.c_programs import evaluate
from support.made_up import calibration, entry

EXAMPLE = Path(__file__).resolve().parents[2] / "calibrations" / "example"
#: The sgemm and strsm of a real default calibration on a Zen 3. How closely a fixed formula can
#: follow a model depends on the machine, so the bounds on that are for these two.
ZEN3 = Path(__file__).with_name("zen3")
INCLUDE = '#include "generated_model.h"'


def sizes(low, high, seed):
    return np.rint(np.exp(np.random.default_rng(seed).uniform(np.log(low), np.log(high), 500)))


TILES = dict.fromkeys("mnk", sizes(128, 1024, 1))
PANELS = {"m": sizes(128, 1024, 2), "n": sizes(32, 256, 3), "k": sizes(32, 256, 4)}


def classic_gemm(folder):
    a, b, c, d, e, f = evaluate(folder, INCLUDE, [f"1e-6 * GEMM_CPU_{x}" for x in "ABCDEF"])
    return lambda m, n, k: a * m * n * k + b * m * n + c * n * k + d * m + e * n + f


def classic_trsm(folder):
    a, b, c = evaluate(folder, INCLUDE, [f"1e-6 * TRSM_CPU_{x}" for x in "ABC"])
    return lambda i, j: a * i * i * j + b * i + c


def errors(found, kernel, shapes, source=ZEN3):
    """The median and 95th percentile against the full model."""
    model = load_model(source)
    dims = model.find(kernel, "cpu", {}).dims
    expected = model.predict(kernel, **{dim: shapes[dim] for dim in dims})
    return np.quantile(np.abs(found / expected - 1), [0.5, 0.95])


def test_the_gemm_macros_follow_the_model_on_tiles_and_panels(tmp_path):
    export_model(ZEN3, format="c", out=tmp_path)
    gemm = classic_gemm(tmp_path)
    assert errors(gemm(**TILES), "sgemm", TILES)[1] < 0.10
    # The formula has no term in m*k, so better panels would cost the tiles their accuracy.
    assert (errors(gemm(**PANELS), "sgemm", PANELS) < (0.075, 0.25)).all()


@pytest.mark.parametrize("letter", "sd")
def test_the_gemm_macros_have_no_bias_on_large_samples(letter, tmp_path):
    export_model(EXAMPLE, format="c", out=tmp_path, precision=letter)
    large = f"kernel == '{letter}gemm' and m >= 128 and n >= 128 and k >= 128"
    rows = read_samples(EXAMPLE).query(large + " and transa == 'N' and transb == 'T'")
    assert len(rows) > 20
    found = classic_gemm(tmp_path)(*(rows[dim].astype(float) for dim in "mnk"))
    assert np.median(found / rows.time_s) == pytest.approx(1, abs=0.1)


def test_trsm_fits_panels_with_the_triangle_first_and_the_header_reads_back(tmp_path, cli):
    done = cli("export", ZEN3, "--format", "c", "--out", tmp_path)
    assert (done.status, done.err) == (0, "")
    found = classic_trsm(tmp_path)(PANELS["n"], PANELS["m"])
    assert errors(found, "strsm", PANELS)[0] < 0.11
    loaded = load_model(tmp_path / "generated_model.h")
    assert loaded.predict("strsm", m=PANELS["m"], n=PANELS["n"]) == pytest.approx(found)


def test_the_stated_bias_is_the_true_one_and_a_large_one_is_a_warning(tmp_path, cli):
    done = cli("export", EXAMPLE, "--format", "c", "--out", tmp_path, "--trsm-order", "rows")
    header = (tmp_path / "generated_model.h").read_text()
    model, trsm = load_model(EXAMPLE), classic_trsm(tmp_path)
    true = [
        100 * np.median(trsm(s["m"], s["n"]) / model.predict("strsm", m=s["m"], n=s["n"]) - 1)
        for s in (TILES, PANELS)
    ]
    for text in done.out, header:
        stated = re.search(r"strsm on cpu, bias (\S+)% on tiles .* and (\S+)% on panels", text)
        assert list(map(float, stated.groups())) == pytest.approx(true, rel=0.3, abs=3)
    assert re.fullmatch(r"warning: TRSM_CPU: .*--trsm-order triangle\n", done.err)
    assert header.count("WARNING") == 1


WRAPPER = """
#define __STARPU_BLAS_WRAPPER_H__
#include "generated_model.h"
static double solve(unsigned nx, unsigned ny) {
    double i = nx - ny, j = ny;
    return 1e-6 * (TRSM_CPU_A * i * i * j + TRSM_CPU_B * i + TRSM_CPU_C);
}
"""


@pytest.mark.parametrize("order", ["triangle", "rows"])
def test_starpus_wrapper_which_passes_rows_first_gets_the_models_times(tmp_path, order):
    export_model(EXAMPLE, format="c", out=tmp_path, trsm_order=order)
    m, n = np.array([(512, 512), (1000, 128), (1000, 32), (4000, 128), (20000, 32)]).T
    found = evaluate(tmp_path, WRAPPER, [f"solve({i + j}, {j})" for i, j in zip(m, n, strict=True)])
    assert found == pytest.approx(load_model(EXAMPLE).predict("strsm", m=m, n=n))


def test_the_wrapper_gets_a_right_side_solve_from_a_model_of_the_left_side(tmp_path):
    left = {"side": "L", "uplo": "L", "transa": "N", "diag": "N"}
    terms = (Term(coefficient=1e-10, factors=parse_monomial("m*m*n")),)
    calibration(tmp_path, [entry("dtrsm", variant=left, terms=terms)])
    assert evaluate(tmp_path, WRAPPER, ["solve(1010, 10)"]) == pytest.approx([1e-10 * 100 * 1000])


def test_one_called_shape_leaves_the_macros_right_at_others(tmp_path):
    folder = calibration(tmp_path / "model", [entry()])
    calls = pd.DataFrame({"kernel": ["dgemm"], "m": 300, "n": 200, "k": 100})
    export_model(folder, format="c", out=tmp_path, shapes=calls)
    assert classic_gemm(tmp_path)(900, 900, 900) == pytest.approx(1e-10 * 900**3, rel=0.01)


def test_pastixs_potrf_is_the_sum_of_the_calls_that_it_makes(tmp_path):
    def law(kernel, monomial, slope):
        terms = (Term(coefficient=slope, factors=parse_monomial(monomial)), Term(coefficient=1e-7))
        return entry(kernel, terms=terms)

    parts = [law("dsyr", "n*n", 3e-10), law("dscal", "n", 1e-9), entry("dtrsm"), entry("dsyrk")]
    model = load_model(calibration(tmp_path / "model", [entry(), *parts]))

    def potrf(order):
        seconds = 0
        for start in range(0, order, 64):
            width, rest = min(64, order - start), max(order - start - 64, 0)
            seconds += sum(model.predict(k, n=n) for k in ("dsyr", "dscal") for n in range(width))
            if rest:
                seconds += model.predict("dtrsm", m=rest, n=64)
                seconds += model.predict("dsyrk", n=rest, k=64)
        return seconds

    export_model(model, format="pastix", out=tmp_path)
    orders = [4, 16, 40, 150, 300]
    found = evaluate(tmp_path, '#include "perf.h"', [f"PERF_POTRF({n})" for n in orders])
    assert found == pytest.approx([potrf(n) for n in orders], rel=0.1)


def test_pastix_formulas_follow_the_model_on_tiles_and_panels(tmp_path):
    export_model(EXAMPLE, format="pastix", out=tmp_path)
    for file in "perf.h", "pastix_cpu.csv":
        read = import_model(tmp_path / file).model
        for kernel, dims in ("dgemm", "mnk"), ("dtrsm", "mn"), ("dpotrf", "n"):
            for shapes in TILES, PANELS:
                found = read.predict(kernel, **{dim: shapes[dim] for dim in dims})
                assert errors(found, kernel, shapes, EXAMPLE)[0] < 0.12, (file, kernel)


def test_starpu_gets_the_whole_model_at_each_tile(tmp_path):
    tiles = np.array([128, 320, 960])
    export_model(ZEN3, format="starpu", out=tmp_path, tiles=tiles.tolist())
    found = import_model(tmp_path).model.predict("sgemm", m=tiles, n=tiles, k=tiles)
    assert errors(found, "sgemm", dict.fromkeys("mnk", tiles))[1] < 1e-3
    assert errors(classic_gemm(tmp_path)(**TILES), "sgemm", TILES)[1] < 0.10


def test_the_macros_are_microseconds_of_the_chosen_precision(tmp_path):
    folder = calibration(tmp_path / "model", [entry(), entry("sgemm", slope=4e-11), entry("strsm")])
    macros = ["GEMM_CPU_A", "GEMM_CPU_F", "TRSM_CPU_C >= 1e30"]
    assert evaluate(folder, INCLUDE, macros) == pytest.approx([4e-5, 1, 0], rel=1e-3)
    notes = export_model(folder, format="c", out=tmp_path, precision="D").notes
    assert evaluate(tmp_path, INCLUDE, macros) == pytest.approx([1e-4, 1, 1], rel=1e-3)
    assert "never chosen" in notes[1]


def test_shapes_fit_the_calls_that_take_the_time_in_their_precision(tmp_path):
    laws = {"m*n*k": 1e-10, "m*k": 5e-9}  # the classic formula lacks the second
    terms = tuple(Term(coefficient=c, factors=parse_monomial(t)) for t, c in laws.items())
    folder = calibration(tmp_path / "model", [entry(terms=terms), entry("sgemm")])
    calls = pd.DataFrame(
        [("dgemm", 1000, 8, 1000, 500), ("dgemm", 0, 8, 8, 9), ("sgemm", 64, 64, 64, 10)],
        columns=["kernel", "m", "n", "k", "count"],
    )
    notes = export_model(folder, format="c", out=tmp_path, shapes=calls).notes
    assert classic_gemm(tmp_path)(1000, 8, 1000) == pytest.approx(5.8e-3, rel=0.01)
    assert "dgemm on cpu, bias +0% on your calls" in notes[0]


def test_each_group_of_macros_has_the_precision_that_its_kernel_was_called_in(tmp_path):
    folder = calibration(tmp_path / "model", [entry(), entry("strsm", slope=3e-11)])
    calls = pd.DataFrame({"kernel": ["dgemm", "strsm"], "m": 300, "n": 200, "k": [100, None]})
    export_model(folder, format="c", out=tmp_path, shapes=calls)
    found = evaluate(tmp_path, INCLUDE, ["GEMM_CPU_A", "TRSM_CPU_A"])
    assert found == pytest.approx([1e-4, 3e-5], rel=0.02)


def test_left_side_solves_are_fitted_with_their_triangle(tmp_path):
    folder = calibration(tmp_path / "model", [entry("dtrsm")])
    (tmp_path / "calls.csv").write_text("kernel,side,m,n\ndtrsm,L,50,900\ndtrsm,R,400,200\n")
    export_model(folder, format="c", out=tmp_path, shapes=tmp_path / "calls.csv")
    assert classic_trsm(tmp_path)(50, 900) == pytest.approx(226e-6, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format c --precision z", "neither zgemm nor ztrsm"),
        ("--format c --precision double", "one of s, d, c and z"),
        ("--format c --trsm-order columns", "rows or triangle"),
        ("--format c --shapes calls.csv", "no gemm or trsm call"),
        ("--format c --precision d --shapes calls.csv", "no gemm or trsm call"),
        ("--format c --prefix 1st", "with a letter first"),
        ("--format c --prefix a*/b", "with a letter first"),
        ("--format pastix --prefix box", "--prefix belongs to --format c or fortran or"),
        ("--format fortran --precision d", "--precision belongs to --format c or pastix"),
        ("--format python --trsm-order rows", "--trsm-order belongs to --format c"),
    ],
)
def test_a_bad_option_writes_nothing(options, message, cli):
    Path("calls.csv").write_text("kernel,n\ndpotrf,100\n")
    done = cli("export", calibration(Path("model"), [entry()]), "--out", "out", *options.split())
    assert done.status == 2
    assert message in done.err
    assert not Path("out").exists()
