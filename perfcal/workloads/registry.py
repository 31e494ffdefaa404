"""The workloads, by name."""

from __future__ import annotations

import os
from pathlib import Path

from perfcal.workloads.dense import Cholesky, Gemm, Qr
from perfcal.workloads.problems import Problem, Workload
from perfcal.workloads.sparse import SparseCholesky, SparseLdlt
from perfcal_runtime import InputError
from perfcal_runtime.kernels import PRECISIONS

_KINDS: tuple[type[Workload], ...] = (Gemm, Cholesky, Qr, SparseCholesky, SparseLdlt)
WORKLOADS = {kind.name: kind for kind in _KINDS}


def make_workload(
    name: str,
    *,
    size: int | None = None,
    columns: int | None = None,
    precision: str = "d",
    matrix: str | os.PathLike[str] | None = None,
) -> Workload:
    kind, dtype = WORKLOADS.get(str(name).lower()), PRECISIONS.get(str(precision).lower())
    if kind is None:
        raise InputError(
            f"no workload is called {name!r}: use {', '.join(WORKLOADS)}, or simulate graph FILE. "
            "To tune a kernel of your own, calibrate it with its values listed, as in "
            "--range bs=16,32,64, and then predict"
        )
    if dtype is None:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    path = None if matrix is None else Path(matrix)
    return kind(Problem(dtype=dtype, size=size, columns=columns, matrix=path))
