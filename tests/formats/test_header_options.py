"""What every export says of its origin, `--prefix`, and the options that a header keeps."""

import runpy
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from perfcal import export_model, import_model
from perfcal.formats.export import EXPORTERS
from perfcal.formats.folder import header_fits
from perfcal_runtime.models import load_model
from perfcal_runtime.models.classic import Macros
from perfcal_runtime.models.formula import parse_monomial
from perfcal_runtime.models.schema import Conditions, Term
from support.c_programs import evaluate
from support.made_up import calibration, entry
from support.tools import require

HEADER = "generated_model.h"
FROZEN = Path(__file__).parents[1] / "frozen"


def machine(folder, slope=1e-10):
    conditions = Conditions(cache="warm", threads=4)
    kernels = [letter + family for letter in "sd" for family in ("gemm", "trsm", "potrf", "syrk")]
    entries = [entry(kernel, slope=slope, conditions=conditions) for kernel in kernels]
    return calibration(folder, entries, libraries={"cpu": "someblas 7.1"})


@pytest.mark.parametrize("format", EXPORTERS)
def test_every_file_names_the_library_the_threads_the_cache_and_the_date(tmp_path, format):
    for path in export_model(machine(tmp_path / "model"), format=format, out="out").files:
        text = path.read_text()
        assert "Calibrated on 2026-01-02." in text, path
        assert "someblas 7.1; 4 threads; warm cache." in text, path


def test_two_machines_headers_serve_one_program_with_prefixes(tmp_path):
    for name, slope in ("one", 1e-10), ("Two_b", 3e-10):
        model = machine(tmp_path / f"model-{name}", slope)
        export_model(model, format="c", out=tmp_path / name, prefix=name)
    preamble = "\n".join(f'#include "{name}/{HEADER}"' for name in ("one", "Two_b", "model-one"))
    values = ["one_dgemm_nt_cpu(100, 100, 100)", "Two_b_dgemm_nt_cpu(100, 100, 100)"]
    values += ["ONE_GEMM_CPU_A", "TWO_B_TRSM_CPU_A", "GEMM_CPU_A", "TWO_B_HAS_DGEMM_NT_CPU"]
    expected = [101e-6, 301e-6, 1e-4, 3e-4, 1e-4, 1]
    assert evaluate(tmp_path, preamble, values) == pytest.approx(expected, rel=1e-3)
    assert "perfcal_" not in (tmp_path / "one" / HEADER).read_text().lower()
    for model in load_model(tmp_path / "Two_b"), import_model(tmp_path / "Two_b" / HEADER).model:
        assert model.predict("strsm", m=1000, n=10) == pytest.approx(31e-6, rel=1e-3)


def test_without_prefixes_a_second_machines_header_stops_the_compiler(tmp_path):
    machine(tmp_path / "a"), machine(tmp_path / "b", 2e-10)
    with pytest.raises(AssertionError, match="perfcal export --prefix"):
        evaluate(tmp_path, f'#include "a/{HEADER}"\n#include "b/{HEADER}"', [])


def test_the_prefix_reaches_python_and_starpu(tmp_path):
    model = machine(tmp_path / "model")
    (path,) = export_model(model, format="python", out="out", prefix="box").files
    module = runpy.run_path(str(path))
    assert module["box_dpotrf_cpu"](100) == module["predict"]("dpotrf", n=100) > 1e-4
    export_model(model, format="starpu", out="out", prefix="box")
    costs = Path("out/perfcal_starpu.h").read_text()
    assert "box_starpu_sgemm(" in costs and "perfcal_" not in costs.lower()


def test_the_longest_prefix_keeps_fortran_within_its_limits(tmp_path):
    require("gfortran")
    prefix, model = "p" * 24, calibration(tmp_path, [entry(), entry("k" * 60)])
    (path,) = export_model(model, format="fortran", out="out", prefix=prefix).files
    use = f"use {prefix}_model\nprint *, {prefix}_dgemm_cpu(1d2, 1d2, 1d2)\nend"
    Path("main.f90").write_text(use)
    subprocess.run(["gfortran", "-std=f2008", "-Werror", path, "main.f90"], check=True)
    assert float(subprocess.check_output("./a.out")) == pytest.approx(101e-6)


def test_a_later_save_keeps_the_options_of_the_header(tmp_path):
    laws = {"m*n*k": 1e-10, "m*k": 5e-9}  # the classic formula lacks the second
    terms = tuple(Term(coefficient=c, factors=parse_monomial(t)) for t, c in laws.items())
    odd = "cpu-*/"
    calibration(machine(tmp_path), [entry(device=odd, terms=terms), entry("dtrsm", odd)])
    calls = pd.DataFrame({"kernel": ["dgemm"], "m": 1000, "n": 8, "k": 1000})
    options = {"trsm_order": "rows", "precision": "d", "prefix": "box", "device": odd}
    with pytest.warns(match="squares the wrong dimension"):
        export_model(tmp_path, format="c", out=tmp_path, shapes=calls, force=True, **options)
    before = (tmp_path / HEADER).read_text()
    model = load_model(calibration(tmp_path, [entry("dgetrf")]))
    assert (tmp_path / HEADER).read_text() == before
    shown = header_fits(model)[0].microseconds
    macros = [f"BOX_GEMM_CPU_{letter}" for letter in "ABCDEF"]
    assert evaluate(tmp_path, f'#include "{HEADER}"', macros) == pytest.approx(shown)


def test_a_released_header_keeps_its_order_and_its_precision(tmp_path):
    text = (FROZEN / "v1" / HEADER).read_text()
    (machine(tmp_path) / HEADER).write_text(text + '#define PERFCAL_GEMM_CPU_KERNEL "dgemm"\n')
    for kernel in "dgetrf", "sgetrf":
        macros = Macros(calibration(tmp_path, [entry(kernel)]) / HEADER)
        assert macros.text("PERFCAL_TRSM_ORDER", "") == "rows"
        assert macros.text("PERFCAL_TRSM_CPU_KERNEL", "") == "dtrsm"
