"""What the kernels that are built from a signature add to the checks of every kernel."""

import itertools
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import perfcal
from perfcal_runtime import kernels
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.formula import parse_monomial
from support.blas_libraries import debian_blas
from support.kernel_bench import bench_on


def inputs(name, **call):
    return kernels.get(name).inputs(np.random.default_rng(0), **call)


@pytest.mark.parametrize("precision", "dc")
def test_the_workspace_serves_the_blocked_algorithms(precision):
    calls = [("syevd", {"n": 70}, {"jobz": jobz}) for jobz in "VN"]
    calls += [("geqrf", {"m": 140, "n": 150}, {}), ("orgqr", {"m": 150, "n": 140, "k": 135}, {})]
    for (m, n), jobz in itertools.product([(300, 30), (30, 300), (60, 50), (50, 60)], "SANO"):
        calls.append(("gesdd", {"m": m, "n": n}, {"jobz": jobz}))
    for m, n in [(300, 30), (30, 300), (150, 140)]:
        calls += [(family, {"m": m, "n": n, "k": 3}, {}) for family in ("gels", "gelsd")]
        calls += [("geqp3", {"m": m, "n": n}, {}), ("ormqr", {"m": m, "n": n, "k": min(m, n)}, {})]
        for jobu, jobvt in ("SS", "AA", "OS", "SO", "NN"):
            calls.append(("gesvd", {"m": m // 2, "n": n // 2}, {"jobu": jobu, "jobvt": jobvt}))
    calls += [(family, {"n": 80}, {}) for family in ("syev", "sygv", "sygvd", "sytrd", "getri")]
    calls.append(("geev", {"n": 80}, {"jobvl": "V"}))
    for family, k in itertools.product(("syevx", "syevr", "sygvx"), (20, 70)):
        calls.append((family, {"n": 70, "k": k}, {"range": "I"}))
    with bench_on({"cpu": 1}) as bench:
        for family, dims, flags in calls:
            kernel, before = (
                kernels.get(precision + family),
                inputs(precision + family, **dims, **flags),
            )
            after = bench.run(kernel, before, **flags)
            assert kernel.check(before, after, **flags) < 1e-4, (kernel, dims, flags)


@pytest.mark.parametrize(
    ("name", "dims", "flags", "spoilt"),
    [
        ("dsyev", {"n": 6}, {}, 0),
        ("zhegvx", {"n": 6, "k": 2}, {"range": "I"}, 3),
        ("dgeev", {"n": 6}, {}, 4),
        ("dgesvd", {"m": 6, "n": 4}, {"jobvt": "N"}, 2),
        ("dgesvd", {"m": 6, "n": 4}, {"jobu": "N"}, 3),
    ],
)
def test_a_check_notices_wrong_vectors_beside_right_values(name, dims, flags, spoilt):
    kernel, before = kernels.get(name), inputs(name, **dims, **flags)
    after = [each.copy("F") for each in before]
    kernel(*after, **flags)
    vectors = after[spoilt]
    for wrong in (0 * vectors, vectors[::-1, ::-1]):
        after[spoilt] = wrong
        assert kernel.check(before, after, **flags) > 0.01


def test_a_function_gives_its_value_while_it_is_timed():
    x, y, result = np.array([1j, 2]), np.array([3, 4j]), np.zeros(1, complex)
    with bench_on({"cpu": 1}) as bench:
        bench.backend.time_call(lambda: kernels.get("zdotc")(x, y, result))
    assert result[0] == 5j


def test_kernels_have_the_names_that_libraries_use():
    names = [kernels.get(name).name for name in ("diamax", "znrm2", "zdot", "corgqr", "zsyevd")]
    assert names == ["idamax", "dznrm2", "zdotc", "cungqr", "zheevd"]
    assert kernels.find("zsymv") is None  # LAPACK's zsymv is not zhemv


def test_every_leading_term_is_one_that_a_model_can_hold():
    for kernel in kernels.built_in_kernels():
        for values in itertools.product(*kernel.flags.values()):
            terms = kernel.terms(**dict(zip(kernel.flags, values, strict=True)))
            assert terms and all(map(parse_monomial, terms)), kernel


def test_operands_that_would_lead_the_library_astray_are_refused():
    a, ipiv, b = inputs("dgetrs", n=4, k=2)
    with pytest.raises(InputError, match="each pivot must be from 1 to 4"):
        kernels.get("dgetrs")(a, ipiv + 4, b)
    with pytest.raises(InputError, match="do not fit: a is n x n"):
        kernels.get("dgetrs")(a[:3], ipiv, b)
    a, tau, work = inputs("dgeqrf", m=4, n=3)
    with pytest.raises(InputError, match="work has shape"):
        kernels.get("dgeqrf")(a, tau, work[:5])
    with pytest.raises(InputError, match="k <= n <= m"):
        kernels.get("dorgqr")(a.T, tau, work)
    with pytest.raises(TypeError, match="no argument 'alpha'"):
        kernels.get("dgeqrf")(a, tau, work, alpha=2)


def test_a_singular_matrix_names_its_pivot():
    with pytest.raises(np.linalg.LinAlgError, match="pivot at index 1"):
        kernels.get("dgesv")(np.ones((2, 2)), np.zeros(2, np.int32), np.ones((2, 1)))


def test_a_table_may_still_give_such_a_name_dimensions_of_its_own():
    sizes = np.arange(10, 200, 10)
    table = pd.DataFrame({"kernel": "dgeqrf", "device": "cpu", "n": sizes, "time_ns": sizes**3})
    (entry,) = perfcal.fit_tables(table).model.file.entries
    assert (entry.kernel, entry.dims) == ("dgeqrf", ("n",))


RANK_ONE_UPDATES = """
void dsyr_(char *, int *, double *, double *, int *, double *, int *);
int main(void) {
    static double a[64 * 64], x[64] = {1};
    double alpha = -1;
    int one = 1, ld = 64;
    for (int n = 63; n > 0; n--) dsyr_("L", &n, &alpha, x, &one, a, &ld);
}
"""


def test_recorded_calls_of_dsyr_are_calibrated(cli):
    library = Path(debian_blas("ref"))
    command = ["cc", "-x", "c", "-", "-x", "none", library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run(command, input=RANK_ONE_UPDATES, text=True, check=True)
    assert cli("record", "--", "./a.out").status == 0
    model = perfcal.calibrate(shapes="calls.csv", budget=2, out="out", report=False, quiet=True)
    assert {(each.kernel, each.variant["uplo"]) for each in model.file.entries} == {("dsyr", "L")}
