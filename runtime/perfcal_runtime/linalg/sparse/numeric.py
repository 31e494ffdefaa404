"""The codelets of the numerical factorisation and of the forward and backward substitution.

Each works on the flat arrays that groups of panels lie in, which are NumPy's or CuPy's. The
Python functions serve GPUs, clusters, and machines with no compiler. The native executor calls
their twins in numeric.c, which read the whole `Tables`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime import kernels
from perfcal_runtime.codelets import RW, SCRATCH, Codelet, R, W, native_codelet
from perfcal_runtime.devices.base import Array
from perfcal_runtime.devices.cpu.backend import CPU
from perfcal_runtime.devices.cuda.kind import CUDA
from perfcal_runtime.devices.kinds import current_backend
from perfcal_runtime.linalg.sparse.blocks import Panel, Update
from perfcal_runtime.linalg.sparse.ldlt import factorise_block
from perfcal_runtime.linalg.sparse.ordering import Indices
from perfcal_runtime.linalg.sparse.tables import Entries, Form, Stage, Tables
from perfcal_runtime.native.lowering import LibraryRoutine, Placeholder, call_c

#: Entries that a core scatters at once, so that their addresses stay in its cache.
_SCATTER_ENTRIES = 1 << 15
#: The kinds of device whose arrays `beside` and `on_host` know.
_ARRAY_KINDS = (CPU.name, CUDA.name)

C_SOURCE = Path(__file__).with_suffix(".c")


def beside(operand: Array, values: NDArray[Any]) -> Array:
    """The values, in the memory that the operand is in."""
    if isinstance(operand, np.ndarray):
        return values
    import cupy

    return cupy.asarray(values)


def on_host(operand: Array) -> NDArray[Any]:
    """The operand itself, or a copy, for which the worker waits."""
    return operand if isinstance(operand, np.ndarray) else operand.get()


def add_at(store: Array, places: Array, values: Array) -> None:
    """Add values at distinct places of a flat array."""
    if isinstance(store, np.ndarray):
        np.add.at(store, places, values)  # one pass, where `+=` makes three
    else:
        store[places] += values  # CuPy's `add.at` takes no complex numbers


class PivotError(np.linalg.LinAlgError):
    """Cholesky met a pivot that is not positive. The argument is its column in the factor."""


def _assemble(store: Array, *, entries: Entries) -> None:
    store.fill(0)
    store[beside(store, entries.places)] = beside(store, entries.values)


def _factor(
    work: Array, store: Array, flags: Array | None = None, *, stages: Sequence[Stage], form: Form
) -> None:
    """Factorise a group that has had all its updates. `flags` marks its replaced pivots."""
    trsm, replaced = kernels.for_dtype("trsm", store.dtype), []
    for panel, updates, scales in stages:
        whole = panel.view(store)
        block, below = whole[: panel.width], whole[panel.width :]
        if scales is None:
            _cholesky(block, panel.first)
        else:
            replaced += [panel.first + each for each in _ldlt(block, scales, form)]
        if len(below):
            trsm(block, below, transa=form.adjoint, diag=form.diag)
            if form.with_diagonal:
                below /= block.diagonal()
            _apply(updates, work, store, store, form)
    if flags is not None:
        columns = np.arange(len(flags)) + stages[0].panel.first
        flags[...] = beside(flags, np.isin(columns, replaced))


def _update(
    work: Array, source: Array, *targets: Array, updates: Sequence[Sequence[Update]], form: Form
) -> None:
    """Pass a factorised group's updates on to each of some later groups."""
    for target, its_updates in zip(targets, updates, strict=True):
        _apply(its_updates, work, source, target, form)


def _cholesky(block: Array, first: int) -> None:
    """The potrf kernel, but with an error that the caller can put in the user's numbering."""
    backend, name = current_backend(), kernels.for_dtype("potrf", block.dtype).name
    address, ld = backend.locate(block, block.dtype, True)
    backend.routines[name](b"L", len(block), address, ld, lambda info: PivotError(first + info - 1))


def _ldlt(block: Array, scales: NDArray[np.float64], form: Form) -> list[int]:
    values = on_host(block)
    with np.errstate(all="ignore"):  # an overflow shows in the solution, which is checked
        replaced = factorise_block(values, scales, form.hermitian)
    if values is not block:
        block[...] = beside(block, values)
    return replaced


def _apply(
    updates: Sequence[Update], work: Array, sources: Array, store: Array, form: Form
) -> None:
    gemm, adjoint = kernels.for_dtype("gemm", store.dtype), form.adjoint
    for source, target, lo, hi, scattered in updates:
        whole = source.view(sources)
        left, right = whole[lo:], whole[lo:hi]
        if form.with_diagonal:
            right = right * whole.diagonal()
        m, n = len(left), hi - lo
        if scattered:
            product = work[: m * n].reshape(n, m)
            gemm(left, right, product.T, transb=adjoint, alpha=-1, beta=0)
            _scatter(product, target.rows.searchsorted(source.rows[lo:]), target, store)
        else:
            top = source.rows[lo] - target.first
            part = target.view(store)[top : top + m, top : top + n]
            gemm(left, right, part, transb=adjoint, alpha=-1)


def _scatter(columns: Array, positions: Indices, target: Panel, store: Array) -> None:
    """Add columns to a panel. Their first rows face its diagonal block, so name its columns too."""
    count, length = columns.shape
    rows = beside(store, positions)
    starts = rows[:count, None] * len(target.rows) + target.offset
    step = _SCATTER_ENTRIES // length + 1 if rows is positions else count
    for first in range(0, count, step):
        part = slice(first, first + step)
        add_at(store, (starts[part] + rows).reshape(-1), columns[part].reshape(-1))


def _gathered(x: Array, rows: Array, work: Array) -> Array:
    """Some rows of x, as a column-major matrix in the workspace."""
    matrix = work[: len(rows) * x.shape[1]].reshape(x.shape[1], len(rows)).T
    matrix[...] = x[rows]
    return matrix


def _forward(work: Array, store: Array, x: Array, *, panels: Sequence[Panel], form: Form) -> None:
    trsm, gemm = kernels.for_dtype("trsm", x.dtype), kernels.for_dtype("gemm", x.dtype)
    for panel in panels:
        whole, width = panel.view(store), panel.width
        own = x[panel.first : panel.first + width]
        trsm(whole[:width], own, side="L", transa="N", diag=form.diag)
        if len(whole) > width:
            rows = beside(x, panel.rows[width:])
            others = _gathered(x, rows, work)
            gemm(whole[width:], own, others, transb="N", alpha=-1)
            x[rows] = others
        if form.with_diagonal:
            own /= whole.diagonal()[:, None]


def _backward(work: Array, store: Array, x: Array, *, panels: Sequence[Panel], form: Form) -> None:
    trsm, gemm = kernels.for_dtype("trsm", x.dtype), kernels.for_dtype("gemm", x.dtype)
    for panel in reversed(panels):
        whole, width = panel.view(store), panel.width
        own = x[panel.first : panel.first + width]
        if len(whole) > width:
            others = _gathered(x, beside(x, panel.rows[width:]), work)
            gemm(whole[width:], others, own, transa=form.adjoint, transb="N", alpha=-1)
        trsm(whole[:width], own, side="L", transa=form.adjoint, diag=form.diag)


def _call_c(name: str, tables: Tables, values: Sequence[object], families: str = "") -> None:
    """The kernel's last arguments are the routines of these families, and maybe `info`."""
    last: list[object] = [
        LibraryRoutine(kernels.for_dtype(family, tables.dtype).name) for family in families.split()
    ]
    if "potrf" in families:
        last.append(lambda info: PivotError(info - 1))
    call_c(C_SOURCE, name, tables.dtype, tables.header, *values, *last)


def _assemble_in_c(store: Placeholder, *, tables: Tables, **spans: object) -> None:
    _call_c("sparse_assemble", tables, [store, *spans.values()])


def _factor_in_c(*operands: Placeholder, tables: Tables, **panels: object) -> None:
    if tables.form.with_diagonal:
        _call_c("sparse_ldlt", tables, [*operands, *panels.values()], "trsm gemm")
    else:
        _call_c("sparse_cholesky", tables, [*operands, *panels.values()], "potrf trsm gemm")


def _update_in_c(*operands: Placeholder, tables: Tables, **spans: object) -> None:
    _call_c("sparse_update", tables, [*operands[:2], *spans.values()], "gemm")


def _sweep_in_c(is_forward: bool, *operands: Placeholder, tables: Tables, **spans: object) -> None:
    values = [is_forward, *operands, len(operands[-1]), *spans.values()]
    _call_c("sparse_sweep", tables, values, "trsm gemm trsv gemv")


_codelet = partial(native_codelet, devices=_ARRAY_KINDS)

# Not decorators: the functions keep their names, so they can be pickled for other processes.
ASSEMBLE = _codelet("sparse_assemble", (W,), _assemble, _assemble_in_c)
FACTOR = _codelet("sparse_factor", (SCRATCH, RW), _factor, _factor_in_c)
UPDATE = _codelet("sparse_update", (SCRATCH, R, RW), _update, _update_in_c)
FORWARD = _codelet("sparse_forward", (SCRATCH, R, RW), _forward, partial(_sweep_in_c, True))
BACKWARD = _codelet("sparse_backward", (SCRATCH, R, RW), _backward, partial(_sweep_in_c, False))


@cache
def factor_codelet(dtype: np.dtype[Any], with_diagonal: bool) -> Codelet:
    """It names potrf, so that it avoids libraries with no LAPACK."""
    modes = (*FACTOR.modes, W) if with_diagonal else FACTOR.modes
    return replace(FACTOR, modes=modes, routine=kernels.for_dtype("potrf", dtype).routine)


@cache
def update_codelet(targets: int) -> Codelet:
    return replace(UPDATE, modes=(SCRATCH, R, *[RW] * targets))
