import itertools
import json
import re
import runpy
import subprocess
import sys

import msgspec
import numpy as np
import pandas as pd
import pytest

from perfcal import export_model
from perfcal.formats.code.functions import OPERATIONS
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.batch import unbatched
from perfcal_runtime.models.schema import (
    Band,
    Boosting,
    Correction,
    Exact,
    Factor,
    Feature,
    Term,
    Tree,
)
from support.c_programs import evaluate
from support.made_up import GEMM, calibration, entry, model_file, samples
from support.timings import fitted, gemm_law, model_of, random_shapes, timed
from support.tools import require

INCLUDE = '#include "generated_model.h"\n#include "generated_model.h"'
SHAPES = [(64, 64, 64), (17, 333, 9), (0, 5, 5), (1, 1, 1), (150000, 128, 128), (2**40, 3, 1000)]


def term(coefficient, *factors):
    made = (Factor(dims=tuple(dims), op=op, block=b, power=p) for dims, op, b, p in factors)
    return Term(coefficient=coefficient, factors=tuple(made))


def rich_entry(**fields):
    """An entry with every kind of part that a model file can hold."""
    rng = np.random.default_rng(0)
    corrections = [
        Correction(
            features=tuple(term(0.7, (dim, "log", 1, 1)) for dim in dims),
            centres=tuple(map(tuple, rng.uniform(2, 7, (20, len(dims))).tolist())),
            weights=tuple(rng.normal(0, 0.1, 20).tolist()),
            range=dict.fromkeys("mnk", (8, 1024)),
        )
        for dims in ("mnk", "k")
    ]
    terms = (
        term(1e-10, ("m", "pad", 8, 1), ("n", "size", 1, 2), ("k", "size", 1, -1)),
        term(1e-9, ("m", "edge", 16, 1), ("nk", "size", 1, 1)),
        term(1e-7, ("n", "ragged", 4, 1), ("k", "log", 1, 2)),
        term(2e-9, ("k", "excess", 256, 1)),
        term(-4e-7),
        *(term(1e-6 + 1e-7 * i, ("mn", op, 100, 1)) for i, op in enumerate(OPERATIONS)),
    )
    exact = (Exact(shape=(64, 64, 64), seconds=0.25, deviation=0.05),)
    features = (
        Feature(factors=term(1, ("m", "edge", 12, 1)).factors),
        Feature(factors=term(1, ("n", "size", 1, 1), ("k", "size", 1, -1)).factors),
        Feature(coefficient=1 / 16, factors=term(1, ("m", "pad", 16, 1)).factors, wave=6),
    )
    trees = tuple(
        Tree(
            features=tuple(rng.permutation(3).tolist()),
            thresholds=tuple(rng.uniform(0, 2, 3).tolist()),
            leaves=tuple(rng.integers(-500, 500, 8).tolist()),
        )
        for _ in range(40)
    )
    fields["boosting"] = Boosting(features=features, trees=trees, unit=1e-4)
    fields["bands"] = (Band(start=0, interval=(0.5, 2)), Band(start=1e-3, interval=(0.9, 1.2)))
    return entry(terms=terms, corrections=tuple(corrections), exact=exact, **fields)


@pytest.fixture
def machine(tmp_path):
    entries = [
        rich_entry(),
        entry(variant=GEMM | {"transb": "N"}, slope=2e-10),
        entry(variant=GEMM | {"beta": "0"}, slope=3e-10),
        entry("dtrsm"),
        entry(device="cuda", slope=1e-12),
    ]
    return load_model(calibration(tmp_path, entries, samples(entry("dtrsm"))))


@pytest.mark.parametrize("language", ["c", "c++"])
def test_the_header_compiles_strictly_and_agrees_with_python(machine, language):
    calls = {
        "perfcal_dgemm_cpu": {},
        "perfcal_dgemm_nt_cpu": {},
        "perfcal_dgemm_nn_cpu": {"transb": "N"},
        "perfcal_dgemm_nt_beta0_cpu": {"beta": 0},
        "perfcal_dgemm_cuda": {"device": "cuda"},
    }
    expected = {
        f"{name}({m}., {n}., {k}.)": machine.predict("dgemm", m=m, n=n, k=k, **flags)
        for (name, flags), (m, n, k) in itertools.product(calls.items(), SHAPES)
    }
    expected["perfcal_dtrsm_cpu(100, 30)"] = machine.predict("dtrsm", m=100, n=30)
    expected["perfcal_transfer_host_cuda0(1e6)"] = 1e-5 + 1e6 / 1e10
    expected["PERFCAL_HAS_GPU"] = expected["PERFCAL_HAS_DGEMM_NN_CPU"] = 1
    expected["PERFCAL_HAS_DGEMM_CPU"] = expected["perfcal_dgemm_cpu_in_range(8, 9, 1024)"] = 1
    expected["perfcal_dgemm_nt_cpu_in_range(8, 9, 1025)"] = 0
    bare = model_of(msgspec.structs.replace(rich_entry(), corrections=(), boosting=None))
    expected["perfcal_dgemm_cpu_poly(17, 333, 9)"] = bare.predict("dgemm", m=17, n=333, k=9)
    found = evaluate(machine.folder, INCLUDE, expected, language)
    np.testing.assert_allclose(found, list(expected.values()), rtol=1e-9)


def in_fortran(folder, expressions):
    require("gfortran")
    prints = "".join(f"print '(es26.17e3)', &\n{each}\n" for each in expressions)
    (folder / "main.f90").write_text(f"program main\nuse perfcal_model\n{prints}end program\n")
    command = ["gfortran", "-std=f2008", "-Wall", "-Werror", "generated_model.f90", "main.f90"]
    built = subprocess.run(command, cwd=folder, text=True, capture_output=True)
    assert built.returncode == 0, built.stderr
    return [float(line) for line in subprocess.check_output([folder / "a.out"], text=True).split()]


def test_the_fortran_module_compiles_strictly_and_agrees_with_python(machine, tmp_path):
    export_model(machine, format="fortran", out=tmp_path / "f")
    expected = {
        f"perfcal_dgemm_nt_cpu({m}d0, {n}d0, {k}d0)": machine.predict("dgemm", m=m, n=n, k=k)
        for m, n, k in SHAPES
    }
    expected["perfcal_dtrsm_cpu(1d2, 3d1)"] = machine.predict("dtrsm", m=100, n=30)
    expected["merge(1d0, 0d0, perfcal_dtrsm_cpu_in_range(1d2, 3d0))"] = 0
    expected["perfcal_transfer_host_cuda0(1d6)"] = 1e-5 + 1e6 / 1e10
    found = in_fortran(tmp_path / "f", expected)
    np.testing.assert_allclose(found, list(expected.values()), rtol=1e-9)


def test_batches_and_number_types_reach_every_export(tmp_path):
    def law(m, n, k, batch):
        return batch * gemm_law(m, n, k) * (1 + 0.3 * (m > 100))

    shapes = random_shapes(300) | {"batch": np.arange(300) % 4 + 1}
    single = timed(law, shapes, kernel="sgemm", rounds=1)
    half = single.assign(dtype="fp16", time_s=single.time_s / 8)
    entries = fitted(pd.concat([half, half, single])).file.entries
    model = Model(model_file([*entries, entry()]))
    call = {"m": 200, "n": 90, "k": 64}
    one, three = (model.predict("sgemm", **call, **more) for more in ({}, {"batch": 3}))
    fp16 = model.predict("sgemm", **call, dtype="FP16")
    assert [one, three / 3, fp16 * 8] == pytest.approx([law(**call, batch=1)] * 3, rel=0.1)
    repeated = model.estimate("dgemm", **call, batch=5)
    assert repeated.seconds == pytest.approx(5 * model.predict("dgemm", **call))
    assert repeated.extrapolated
    assert unbatched(model).predict("sgemm", **call) == pytest.approx(one)
    for format in ("c", "fortran", "python", "starpu", "pastix"):
        export_model(model, format=format, out=tmp_path, tiles=[64] if format == "starpu" else ())
    calls = ["perfcal_sgemm_cpu(200, 90, 64)", "perfcal_sgemm_cpu_batched(200, 90, 64, 3)"]
    calls.append("perfcal_sgemm_fp16_cpu(200, 90, 64)")
    assert evaluate(tmp_path, INCLUDE, calls) == pytest.approx([one, three, fp16], rel=1e-9)
    in_double = [re.sub(r"(\d)([,)])", r"\1d0\2", each) for each in calls]
    assert in_fortran(tmp_path, in_double) == pytest.approx([one, three, fp16], rel=1e-9)
    assert evaluate(tmp_path, INCLUDE, ["GEMM_CPU_A"]) == pytest.approx([6e-5], rel=0.3)
    module = runpy.run_path(str(tmp_path / "generated_model.py"))
    for kernel, more in [
        ("sgemm", {"dtype": "fp32"}),
        ("sgemm", {"batch": 3, "dtype": "fp16"}),
        ("sgemm", {"dtype": "fp8"}),
        ("dgemm", {"batch": 5}),
    ]:
        expected = tuple(model.estimate(kernel, **call, **more))
        assert module["estimate"](kernel, **call, **more) == pytest.approx(expected)


def test_a_flag_of_numbers_is_priced_as_itself(tmp_path):
    entries = [entry("fft", variant={"radix": str(r)}, fixed=float(r)) for r in (1, 2, 4)]
    model = Model(model_file(entries))
    module = runpy.run_path(str(*export_model(model, format="python", out=tmp_path).files))
    for radix in (1, "2", 4, 4.0):
        for predict in (model.predict, module["predict"]):
            assert predict("fft", n=8, radix=radix) == pytest.approx(float(radix))
    assert model_of(entries[0]).estimate("fft", n=8, radix=4).extrapolated


def test_the_header_defines_only_the_classic_names_and_our_own(machine):
    header = (machine.folder / "generated_model.h").read_text()
    names = re.findall(r"^(?:#define|static inline \w+) (\w+)", header, re.MULTILINE)
    classic = [f"GEMM_{kind}_{letter}" for kind in ("CPU", "GPU") for letter in "ABCDEF"]
    classic += [f"TRSM_{kind}_{letter}" for kind in ("GPU", "CPU") for letter in "ABC"]
    assert [name for name in names if not name.lower().startswith("perfcal_")] == classic


def test_the_python_module_reproduces_times_intervals_and_marks(machine, tmp_path):
    (path,) = export_model(machine, format="python", out=tmp_path / "py").files
    module = runpy.run_path(str(path))
    flags = [{}, {"transb": "n"}, {"beta": 0.0}, {"beta": -2.5, "transa": "C"}, {"device": "cuda"}]
    calls = [
        ("dgemm", dict(zip("mnk", shape, strict=True)) | each)
        for shape, each in itertools.product(SHAPES, flags)
    ]
    for kernel, call in [*calls, ("dtrsm", {"m": 500, "n": 20, "side": "L"})]:
        expected = machine.estimate(kernel, **call)
        assert module["estimate"](kernel, **call) == pytest.approx(tuple(expected), rel=1e-9)
        assert module["predict"](kernel, **call) == pytest.approx(expected.seconds, rel=1e-9)
    for wrong in ({"m": 1}, {"m": -1, "n": 1}, {"m": 1, "n": 1, "side": "X"}):
        with pytest.raises(ValueError, match="dtrsm takes"):
            module["predict"]("dtrsm", **wrong)
    subprocess.run([sys.executable, "-I", "-S", path], check=True)


def test_hostile_and_colliding_names_stay_text(tmp_path):
    hostile = '*/ #error "x" /* \\\n??/\n"""; raise SystemExit #\u202e'
    names = [hostile, "a-b", "a_b", "a b", "\u03b1", "\u03b2", "transfer"]
    odd_dims = ("int", "lambda", "I", "perfcal_seconds", hostile)
    entries = [
        entry(name, fixed=1e-6 * (i + 1), warnings=(hostile,), warning_codes=("",))
        for i, name in enumerate(names)
    ]
    entries += [
        entry("max", device="\u03b3"),
        entry("flagged", variant={hostile: hostile}),
        entry("nothing", dims=(), range={}, terms=(Term(coefficient=2.0),)),
        entry(
            "odd",
            dims=odd_dims,
            range=dict.fromkeys(odd_dims, (0, 9)),
            terms=(Term(coefficient=1.0, factors=(Factor(dims=("lambda",)),)),),
        ),
    ]
    model = Model(model_file(entries))
    export_model(model, format="c", out=tmp_path)
    calls = ["perfcal_a_b_cpu(0)", "perfcal_a_b_cpu_2(0)", "perfcal_odd_cpu(1, 7, 1, 1, 1)"]
    for language in ("c", "c++"):
        found = evaluate(tmp_path, f"#define I 1\n{INCLUDE}", calls, language)
        assert found == pytest.approx([2e-6, 3e-6, 7])
    export_model(model, format="fortran", out=tmp_path)
    assert in_fortran(tmp_path, ["perfcal_a_b_cpu_2(0d0)"]) == pytest.approx([3e-6])
    module = runpy.run_path(str(*export_model(model, format="python", out=tmp_path).files))
    for each in entries:
        sizes = dict.fromkeys(each.dims, 9)
        expected = model.predict(each.kernel, device=each.device, **sizes)
        assert module["predict"](each.kernel, device=each.device, **sizes) == pytest.approx(
            expected
        )


def test_our_header_without_a_gpu_invents_none(tmp_path, cli):
    header = calibration(tmp_path, [entry()]) / "generated_model.h"
    assert evaluate(tmp_path, INCLUDE, ["PERFCAL_HAS_GPU", "GEMM_GPU_F"]) == [0, 1e30]
    assert "never chosen" in header.read_text()
    model = load_model(header)
    assert [(each.kernel, each.device) for each in model.file.entries] == [("dgemm", "cpu")]
    assert [device.name for device in model.file.devices] == ["cpu"]
    (result,) = cli("predict", header, "dgemm", "m=500", "n=500", "k=500", "--json").json
    assert result["seconds"] == pytest.approx(1e-10 * 500**3, rel=0.03)


OLD_HEADER = """\
/* #define GEMM_CPU_A 5 */
#define GEMM_CPU_A  1.000000e-04
#define GEMM_CPU_B (2e-3)
#define GEMM_CPU_C 0.1f // tuned
  # define GEMM_CPU_D -3.000000e-01
#define GEMM_CPU_E \\
    -0.2
#define GEMM_CPU_F 20
#define TRSM_GPU_A 1e-5
#define TRSM_GPU_B .5
#define TRSM_GPU_C -40.
"""


def test_an_old_header_loads_and_never_predicts_a_negative_time(tmp_path):
    path = tmp_path / "old.h"
    path.write_text("\ufeff" + OLD_HEADER, newline="\r\n")
    model = load_model(path)
    expected = 1000 + 200 + 1000 - 300 - 20 + 20
    assert model.predict("sgemm", m=1000, n=100, k=100) == pytest.approx(expected * 1e-6)
    assert model.predict("strsm", device="cuda", m=1000, n=100) == pytest.approx(1460e-6)
    assert model.predict("strsm", device="cuda", m=10, n=32) > 0
    export_model(path, format="c", out=tmp_path / "again")
    assert evaluate(tmp_path / "again", INCLUDE, ["GEMM_CPU_D"]) == [-0.3]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("#define GEMM_CPU_F 20\n", "", "GEMM_CPU_F is missing"),
        (" 20\n", " system(1)\n", "line 8: GEMM_CPU_F"),
        (" 20\n", " 1e999\n", "line 8: GEMM_CPU_F"),
        (" 20\n", " 20\n#define GEMM_CPU_F 21\n", "lines 8 and 9"),
        ("_", "", "no model"),
    ],
)
def test_a_damaged_header_is_refused_by_line(tmp_path, old, new, message):
    (tmp_path / "old.h").write_text(OLD_HEADER.replace(old, new))
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "old.h")


def test_export_overwrites_nothing_unasked(machine, tmp_path, cli):
    out = tmp_path / "src"
    command = ["export", machine.folder, "--format", "c", "--out", out, "--json"]
    header = out / "generated_model.h"
    assert json.loads(cli(*command).out)["files"] == [str(header)]
    assert cli(*command).status == 0  # the same text again is no loss
    header.write_text("mine")
    refused = cli(*command)
    assert (refused.status, header.read_text()) == (2, "mine")
    assert "--force" in refused.err
    assert cli(*command, "--force").status == 0
    assert header.read_text() == (machine.folder / "generated_model.h").read_text()


def test_every_language_marks_the_same_shapes(tmp_path):
    drawn = random_shapes(300)
    kept = (drawn["m"] * drawn["n"] * drawn["k"] < 10**7) & (drawn["m"] < 4 * drawn["k"])
    near = timed(gemm_law, {dim: sizes[kept] for dim, sizes in drawn.items()})
    far = timed(gemm_law, {"m": np.array([4096]), "n": 64, "k": 64}).assign(far_out="yes")
    squares = dict.fromkeys("mn", np.arange(1, 21) * 48)
    factorised = timed(lambda m, n: 1e-10 * m * n * n, squares, kernel="dgetrf")
    model = fitted(pd.concat([near, far, factorised]))
    for format in ("c", "fortran", "python"):
        export_model(model, format=format, out=tmp_path)
    module = runpy.run_path(str(tmp_path / "generated_model.py"))
    shapes = np.column_stack(list(random_shapes(200, low=4, high=2048, seed=1).values())).tolist()
    shapes += [[4096, 64, 64], [0, 5, 5], [5, 0, 0], [198, 99, 99], [199, 99, 99]]
    for kernel, dims in (("dgemm", "mnk"), ("dgetrf", "mn")):
        calls = [dict(zip(dims, map(int, shape), strict=False)) for shape in shapes]
        expected = [model.estimate(kernel, **call) for call in calls]
        inside = [not each.extrapolated for each in expected]
        assert 10 < sum(inside) < len(inside) - 10
        name = f"perfcal_{kernel}_cpu_in_range"
        in_c = [f"{name}({', '.join(map(str, call.values()))})" for call in calls]
        assert list(evaluate(tmp_path, INCLUDE, in_c)) == inside
        doubles = [re.sub(r"(\d)([,)])", r"\1d0\2", each) for each in in_c]
        assert in_fortran(tmp_path, [f"merge(1d0, 0d0, {each})" for each in doubles]) == inside
        assert [module[name](*call.values()) for call in calls] == inside
        for call, each in zip(calls, expected, strict=True):
            assert module["estimate"](kernel, **call) == pytest.approx(tuple(each))
