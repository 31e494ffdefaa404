"""Linear algebra on a `Runtime`, in single, double, complex and double complex precision.

Given arrays, a function waits for its own tasks and returns arrays. Given only tiled matrices, it
returns tiled matrices at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perfcal_runtime.linalg.dense.gels import lstsq
from perfcal_runtime.linalg.dense.gemm import gemm, matmul
from perfcal_runtime.linalg.dense.gemm_batch import gemm_batch
from perfcal_runtime.linalg.dense.geqrf import QR, apply_q, qr
from perfcal_runtime.linalg.dense.potrf import cholesky
from perfcal_runtime.linalg.dense.trsm import solve_triangular
from perfcal_runtime.linalg.tiled import TiledMatrix

if TYPE_CHECKING:
    from perfcal_runtime.linalg.sparse.factor import SparseFactor, sparse_factor

__all__ = [
    "QR",
    "SparseFactor",
    "TiledMatrix",
    "apply_q",
    "cholesky",
    "gemm",
    "gemm_batch",
    "lstsq",
    "matmul",
    "qr",
    "solve_triangular",
    "sparse_factor",
]


def __getattr__(name: str) -> Any:
    """The sparse solver loads on first use, since it brings SciPy with it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.sparse.factor"), name)
