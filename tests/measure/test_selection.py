import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from perfcal.measure.kernel_spec import choose
from perfcal_runtime import RW, Runtime, codelet, kernels, linalg
from perfcal_runtime.errors import InputError
from perfcal_runtime.runtime import session_of

SOURCE = """
from perfcal_runtime import RW, codelet

@codelet(modes=(RW,), dims=("n",), flags={"way": ("up", "down")},
         inputs=lambda rng, n, way: [rng.random(n)])
def order(x, way="up"):
    x.sort()
"""


def chosen(names, precisions=None):
    return [f"{c.kernel.name} {''.join(c.flags.values())}" for c in choose(names, precisions)]


@pytest.mark.parametrize(
    ("names", "precisions", "expected"),
    [
        ("GEMM", None, ["sgemm NT1", "dgemm NT1"]),
        ("zgemm, gemm,dgemm", "D", ["zgemm NT1", "dgemm NT1"]),
        ("gemm:NN,trsm:llnn", "d", ["dgemm NN1", "dtrsm LLNN"]),
        (["gemm:transa=T:beta=0", "gemm:NN0"], ["d"], ["dgemm TT0", "dgemm NN0"]),
        ("gemm:NC", "d,z", ["dgemm NT1", "zgemm NC1"]),
        ("potrf:all", "s", ["spotrf L", "spotrf U"]),
        ("dtrsm:side=all", None, ["dtrsm RLTN", "dtrsm LLTN"]),
        ("syrk", "dz", ["dsyrk LN1", "zsyrk LN1", "zherk LN1"]),
        ("syrk:ut", "z", ["zsyrk UT1", "zherk UC1"]),
        ("zsyrk,herk", "d", ["zsyrk LN1", "dsyrk LN1"]),
    ],
)
def test_names_stand_for_kernels_and_variants(names, precisions, expected):
    assert chosen(names, precisions) == expected


@pytest.mark.parametrize(
    ("names", "precisions", "words"),
    [
        ("gem", None, "no kernel 'gem'; choose from gemm, trsm"),
        ("gem:NN", None, "no kernel or module 'gem'"),
        ("gemm:XN", None, "transa cannot be 'X'; its flags, in order, are transa"),
        ("gemm:side=L", None, "no flag 'side'"),
        ("potrf:LL", None, "'LL' is no variant"),
        (" , ", None, "none were named"),
        ("gemm", "double", "'double' is none of"),
        ("gemm", "", "is none of"),
        ("absent.py:f", None, "no file absent.py"),
        ([len], None, "decorate with @codelet"),
    ],
)
def test_bad_names_are_refused(names, precisions, words):
    with pytest.raises(InputError, match=words):
        choose(names, precisions)


def test_a_codelet_comes_from_a_file_or_a_module(monkeypatch):
    Path("my_sorting.py").write_text(SOURCE)
    monkeypatch.delitem(sys.modules, "my_sorting", raising=False)
    path = list(sys.path)
    assert chosen("my_sorting.py") == chosen("my_sorting:order") == ["order up"]
    assert chosen("my_sorting.py:order,my_sorting.py:order:way=down") == ["order up", "order down"]
    assert sys.path == path
    with pytest.raises(InputError, match="no codelet 'fft'; it has order"):
        choose("my_sorting.py:fft", None)


@pytest.mark.parametrize(
    ("text", "words"),
    [("x = 1\n1 / 0\n", "line 2: ZeroDivisionError"), ("def f(:\n", "SyntaxError.*line 1")],
)
def test_a_fault_in_the_file_is_placed(text, words):
    Path("broken.py").write_text(text)
    with pytest.raises(InputError, match=f"broken.py.*{words}"):
        choose("broken.py:f", None)


def test_a_codelet_must_be_fit_for_calibration():
    def make(**options):
        return codelet(modes=(RW,), name="f", **options)(lambda x: None)

    with pytest.raises(InputError, match="needs `dims` and `inputs`"):
        choose(make(), None)
    with pytest.raises(InputError, match="'round' is a column"):
        choose(make(dims="round", inputs=list), None)
    with pytest.raises(InputError, match="two are called 'f'"):
        choose([make(dims="n", inputs=list), make(dims="n", inputs=list)], None)


@pytest.mark.parametrize(("order", "precision"), [("C", "d"), ("F", "d"), ("C", "z")])
def test_the_default_covers_what_linalg_calls_on_numpy_arrays(order, precision):
    dtype = {"d": float, "z": complex}[precision]
    a = np.array(np.eye(24) * 30 + 1, dtype, order=order)
    with Runtime(workers={"cpu": 1}) as rt:
        linalg.cholesky(rt, a, tile=8)
        linalg.matmul(rt, a, a, tile=8)
        linalg.solve_triangular(rt, a, a, tile=8)
        linalg.qr(rt, a, tile=8)
        profiles = session_of(rt).predictor.profiles.values()
    called = {
        f"{p.kernel} {''.join(p.variant.values())}" for p in profiles if kernels.find(p.kernel)
    }
    assert len(called) >= 9
    assert called <= set(chosen(None, precision))


@pytest.mark.parametrize(("precision", "update"), [("d", "dsyrk"), ("z", "zherk")])
def test_the_default_gives_more_time_to_choleskys_variants_and_to_more_dimensions(
    precision, update
):
    weights = defaultdict(list)
    for choice in choose(None, precision):
        weights[choice.kernel.name].append(choice.weight)
    names = f"{precision}gemm", f"{precision}trsm", update, f"{precision}potrf"
    gemm, trsm, syrk, potrf = (weights[name] for name in names)
    assert gemm[0] > trsm[0] == syrk[0] > potrf[0]
    assert all(main > 2 * max(others) for main, *others in (gemm, trsm, syrk, potrf))
