"""Debian's BLAS libraries, which `.ci/run` installs."""

import sysconfig
from pathlib import Path

import pytest

FILES = {
    "ref": "blas/libblas.so.3",
    "blis": "blis-serial/libblis.so.4",
    "openblas": "openblas-pthread/libopenblas.so.0",
    "ilp64": "openblas64-pthread/libopenblas64.so.0",
    "lapack": "lapack/liblapack.so.3",
}
#: These serve only the tests of thread limits.
THREADED = {
    "blis-openmp": "blis-openmp/libblis.so.4",
    "blis-openmp-blas": "blis-openmp/libblas.so.3",
}


def debian_blas(name):
    """The library's path. Skips the test where it is not installed."""
    path = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "", (FILES | THREADED)[name])
    if not path.exists():
        pytest.skip(f"needs Debian's {path.name}")
    return str(path)
