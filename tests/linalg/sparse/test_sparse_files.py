import bz2
import gzip
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import HealthCheck, given, settings

from perfcal_runtime import InputError, linalg
from perfcal_runtime.linalg.sparse.io import read_matrix
from support.damage import damaged
from support.sparse_matrices import laplacian, scaled_residual, with_pattern

EXPECTED = np.array([[4, -1.5, 0], [-1.5, 30, -1], [0, -1, 2]])
MARKET = """\
%%MatrixMarket matrix coordinate real symmetric
% three springs
3 3 5
1 1 4.0
2 1 -1.5
2 2 3.0e+01
3 2 -1
3 3 2
"""
BOEING = """\
Three springs                                                           SPRINGS
             4             1             1             2             0
RSA                        3             3             5             0
(4I1)           (8I1)           (1P,3D10.3)
1356
12233
 4.000D+00-1.500D+00 3.000+001
   -10.000     20000
"""
UPPER = MARKET.replace("2 1 -", "1 2 -").replace("3 2 -", "2 3 -")
GENERAL = MARKET.replace("symmetric", "general").replace("3 3 5", "3 3 7") + "1 2 -1.5\n2 3 -1\n"


def read(text, name="a.mtx"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_matrix(Path(name)).toarray()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.mtx", MARKET),
        ("a.mtx", UPPER),
        ("a.mtx", GENERAL),
        ("a.txt", MARKET.upper()),
        ("a.mtx", "\ufeff" + MARKET.replace("\n", "\r\n").rstrip()),
        ("a.mtx", "\n" + MARKET.replace("\n", " \n\n").replace(" ", "\t") + "% the end\n"),
        ("a.mtx", MARKET.replace("e+01", "D+01")),
        ("a.mtx", MARKET.replace("springs", "Federn für").encode("latin-1")),
        ("A.MTX.GZ", gzip.compress(MARKET.encode())),
        ("a.mtx.bz2", bz2.compress(MARKET.encode())),
        ("a.rsa", BOEING),
        ("a.RB", BOEING.lower().replace("2             0\n", "2\n").replace("\n", "\r\n")),
        ("a.rsa.gz", gzip.compress(BOEING.encode())),
    ],
    ids=lambda each: each if len(each) < 12 else "",
)
def test_every_spelling_gives_the_same_matrix(name, text):
    np.testing.assert_array_equal(read(text, name), EXPECTED)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "hermitian", "skew-symmetric"])
def test_what_scipy_writes_is_read(symmetry, dense):
    a = with_pattern(laplacian(3, 2), complex, hermitian=symmetry != "symmetric")
    if symmetry in ("general", "skew-symmetric"):
        a = sp.tril(a, -1) - (1 if "skew" in symmetry else 3) * sp.tril(a, -1).T
    scipy.io.mmwrite("a.mtx", a.toarray() if dense else a, symmetry=symmetry)
    np.testing.assert_array_equal(read_matrix(Path("a.mtx")).toarray(), a.toarray())


def test_scipys_harwell_boeing_is_read():
    a = sp.csc_array(with_pattern(laplacian(4, 5)))
    scipy.io.hb_write("a.rua", a)
    np.testing.assert_allclose(read_matrix(Path("a.rua")).toarray(), a.toarray(), rtol=1e-15)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.mtx", "", "a.mtx is empty"),
        ("a.mtx", "1 1 4.0\n", "line 1: expected a banner"),
        ("a.mtx", gzip.compress(MARKET.encode()), "expected a banner"),
        ("a.mtx", MARKET.replace("real", "pattern"), "only a pattern"),
        ("a.mtx", MARKET.replace("symmetric", "symetric"), "line 1: expected one of general, "),
        ("a.mtx", MARKET.replace("3 3 5", "3 4 5"), "must be square, and is 3 x 4"),
        ("a.mtx", MARKET.replace("3 3 5", "3 3"), "line 3: expected the numbers of rows"),
        ("a.mtx", MARKET.replace("3 3 5", f"{10**12} {10**12} 5"), "line 3: expected an order"),
        ("a.mtx", MARKET.replace("3 3 5", f"3 3 {10**15}"), "ends before entry 6 of the 1,000,"),
        ("a.mtx", MARKET.replace("3 3 5", "3 3 4"), "line 8: expected no more than the 4 entries"),
        (
            "a.mtx",
            MARKET.replace("-1.5", "-1,5"),
            "line 5: .* point for decimals, found '2 1 -1,5'",
        ),
        ("a.mtx", MARKET.replace("-1.5", "-1.5 2"), "line 5: expected row, column, value"),
        ("a.mtx", MARKET.replace("2 1 -", "2.5 1 -"), "line 5: expected row, column, value"),
        ("a.mtx", MARKET.replace("1 1 4", "0 0 4"), "entry 1 is at row 0, .* count from 1 to 3"),
        ("a.mtx", GENERAL.replace("general", "symmetric"), r"has both \(2, 1\) and \(1, 2\)"),
        ("a.mtx", MARKET + "1" * 100_000, "line 9: expected a line of under"),
        ("a.mtx.gz", MARKET, "cannot read a.mtx.gz: Not a gzipped file"),
        ("a.mtx.gz", gzip.compress(MARKET.encode())[:-12], "cannot read a.mtx.gz"),
        ("a.tar.gz", b"", "is an archive: unpack it"),
        ("a.psa", BOEING.replace("RSA", "PSA"), "only a pattern"),
        ("a.rse", BOEING.replace("RSA", "RSE"), "lists finite elements"),
        ("a.rsa", MARKET, "line 2: expected the four or five counts"),
        ("a.rsa", BOEING.replace("1356", "1536"), "line 5: expected column pointers that rise"),
        ("a.rsa", BOEING.replace("     20000", ""), "line 8: expected 2 values"),
        ("a.rsa", BOEING.rstrip()[:-2], "ends before the last of its values does"),
        ("a.rsa", BOEING[: BOEING.index("12233")], "ends before its 5 row indices do"),
    ],
    ids=lambda each: each if len(each) < 12 else "",
)
def test_a_bad_file_is_refused(name, text, message):
    with pytest.raises(InputError, match=message):
        read(text, name)


def test_a_missing_file_and_a_folder(rt):
    for path in ("absent.mtx", Path()):
        with pytest.raises(InputError, match=r"cannot read .*; check the path"):
            linalg.sparse_factor(rt, path)


@pytest.mark.parametrize(
    ("name", "clean"), [("a.mtx", MARKET), ("a.rsa", BOEING)], ids=["mm", "hb"]
)
def test_damage_gives_a_solution_or_a_message(rt, name, clean):
    @settings(
        derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(damaged(clean))
    def attempt(text):
        Path(name).write_text(text)
        with suppress(InputError, np.linalg.LinAlgError):
            factor = linalg.sparse_factor(rt, name)
            b = np.ones(factor.shape[0])
            assert scaled_residual(read_matrix(Path(name)), factor.solve(b), b) < 30

    attempt()


@pytest.mark.parametrize("name", ["bcsstk03.mtx", "bcsstk14.mtx", "bcsstk18.mtx"])
def test_published_matrices(rt, shared_data, name):
    path = shared_data / "matrices" / name
    a = sp.csr_array(scipy.io.mmread(path))
    assert (read_matrix(path) != a).nnz == 0
    b = a @ np.linspace(-1, 1, a.shape[0])
    for matrix, method in ((path, "cholesky"), (a, "ldlt")):
        assert scaled_residual(a, linalg.sparse_factor(rt, matrix, method=method).solve(b), b) < 10


def test_a_published_harwell_boeing_file(rt, shared_data):
    path = shared_data / "matrices" / "bcsstk02.rsa"
    a = read_matrix(path).toarray()
    assert np.count_nonzero(a) == 66 * 66
    assert a[0, 0] == float(path.read_text().splitlines()[4 + 5 + 139].split()[0])
    x = linalg.sparse_factor(rt, path).solve(a.sum(axis=1))
    np.testing.assert_allclose(x, 1, rtol=1e-9)
