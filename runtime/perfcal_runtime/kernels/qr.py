"""The kernels of tile QR: geqrt and tpqrt make reflectors, gemqrt and tpmqrt apply them.

With k reflectors in inner blocks of `ib`, t has at least ib rows and k columns. `work` has at least
ib x n elements, or m x ib on the right side. An `ib` or `l` above what LAPACK allows is lowered, so
the same arguments serve a ragged tile.

Calibration draws every dimension from one wide range, which suits neither `ib` nor `l`. The
`typical` functions map those two to what tile algorithms use, and leave a typical shape as it is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from perfcal_runtime.codelets import RW, SCRATCH, Codelet, OperandSpec, R, Shape, W
from perfcal_runtime.devices.base import Array
from perfcal_runtime.devices.kinds import current_backend
from perfcal_runtime.devices.routines import DType
from perfcal_runtime.errors import InputError
from perfcal_runtime.kernels.checks import near_identity, relative_error, triangle, uniform, wide
from perfcal_runtime.kernels.define import (
    Flag,
    Precision,
    define,
    locate_work,
    require_work,
    shape_error,
)

_INNER_BLOCKS = (8, 16, 24, 32, 32, 48, 64, 64, 96, 128)
_SKETCH_WIDTH = 16


def along(m: Any, n: Any, side: str) -> tuple[Any, Any]:
    """The extent that Q acts on, and the other one."""
    return (m, n) if side.upper() == "L" else (n, m)


def _typical_ib(ib: int, k: int) -> int:
    if ib not in _INNER_BLOCKS and not ib == k <= _INNER_BLOCKS[-1]:
        ib = _INNER_BLOCKS[ib % len(_INNER_BLOCKS)]
    return max(min(ib, k), 1)


def _typical_l(l: int, most: int) -> int:
    """A typical `l`: 0 as in a flat tree, a full triangle as in a binary one, or a trapezoid."""
    if l == most:
        return l
    return (0, 0, most, 0, most, min(l, most), most)[l % 7]


def typical_geqrt(m: int, n: int, ib: int) -> dict[str, int]:
    return {"m": m, "n": n, "ib": _typical_ib(ib, min(m, n))}


def typical_gemqrt(m: int, n: int, k: int, ib: int, side: str = "L", **_: Any) -> dict[str, int]:
    k = min(k, along(m, n, side)[0])
    return {"m": m, "n": n, "k": k, "ib": _typical_ib(ib, k)}


def typical_tpqrt(m: int, n: int, l: int, ib: int) -> dict[str, int]:
    return {"m": m, "n": n, "l": _typical_l(l, min(m, n)), "ib": _typical_ib(ib, n)}


def typical_tpmqrt(
    m: int, n: int, k: int, l: int, ib: int, side: str = "L", **_: Any
) -> dict[str, int]:
    l = _typical_l(l, min(k, along(m, n, side)[0]))
    return {"m": m, "n": n, "k": k, "l": l, "ib": _typical_ib(ib, k)}


def valid_gemqrt(m: int, n: int, k: int, ib: int, side: str = "L", **_: Any) -> bool:
    return bool(0 <= k <= along(m, n, side)[0] and 1 <= ib <= max(k, 1))


def valid_tpmqrt(m: int, n: int, k: int, l: int, ib: int, side: str = "L", **_: Any) -> bool:
    return bool(0 <= l <= min(k, along(m, n, side)[0]) and 1 <= ib <= max(k, 1))


def geqrt_flops(m: int, n: int) -> Any:
    k = np.minimum(m, n) * 1.0
    return 2 * k * k * (np.maximum(m, n) - k / 3)


def gemqrt_flops(m: int, n: int, k: int, side: str = "L", **_: Any) -> Any:
    rows, width = along(m, n, side)
    return 4.0 * width * k * (rows - (k - 1) / 2)


def tpqrt_flops(m: int, n: int, l: int) -> Any:
    """Flops of tpqrt: reflector j has min(m - l + j, m) entries, and updates n - j columns."""
    return 2.0 * m * n * n - 2.0 * l * l * (n - l / 3)


def tpmqrt_flops(m: int, n: int, k: int, l: int, side: str = "L", **_: Any) -> Any:
    rows, width = along(m, n, side)
    return 4.0 * width * (rows * k - l * (l - 1) / 2)


_SIDE = Flag("side", "LR")
Arrays = Sequence[Array]
Rng = np.random.Generator


def _inner_block(name: str, ib: int | None, t: Shape, work: Shape, k: int, width: int) -> int:
    """The inner block to use, once t and work are known to have room for it."""
    if ib is not None and ib < 1:
        raise InputError(f"{name}: ib must be at least 1, not {ib}")
    if len(t) != 2:
        raise shape_error(name, "t is a matrix", t)
    ib = inner_block(ib, t, k)
    if k and (t[0] < ib or t[1] < k):
        raise shape_error(name, f"t needs at least {ib} rows and {k} columns", t)
    require_work(name, work, ib * width if k else 0)
    return ib


def _trapezoid(name: str, l: int, rows: int, k: int) -> int:
    if l < 0:
        raise InputError(f"{name}: l must be at least 0, not {l}")
    return min(int(l), rows, k)


def _reflectors(rng: Rng, dtype: DType, rows: int, k: int) -> Array:
    """Columns of about unit length, as a factorisation leaves them."""
    v = uniform(rng, dtype, rows, k)
    v *= 2 / math.sqrt(max(rows, 1))
    return v


def _with_workspace(dtype: DType, length: int, *matrices: Shape) -> list[OperandSpec]:
    work = OperandSpec((length,), dtype, "workspace")
    return [*(OperandSpec(shape, dtype) for shape in matrices), work]


def geqrt(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}geqrt", precision.dtype

    def sizes(a: Shape, t: Shape, work: Shape, ib: int | None = None, **_: Any) -> Shape:
        if len(a) != 2:
            raise shape_error(name, "a is m x n", a)
        return *a, _inner_block(name, ib, t, work, min(a), a[1])

    def run(a: Array, t: Array, work: Array, *, ib: int | None = None) -> None:
        """a = Q R, leaving R in the upper triangle and the reflectors below it."""
        m, n, ib = sizes(a.shape, t.shape, work.shape, ib)
        backend = current_backend()
        tiles = *backend.locate(a, dtype, True), *backend.locate(t, dtype, True)
        room = locate_work(backend, work, dtype)
        if m and n:
            backend.routines[name](m, n, ib, *tiles, room, RuntimeError)

    def operands(m: int, n: int, ib: int) -> list[OperandSpec]:
        return _with_workspace(dtype, ib * n, (m, n), (ib, np.minimum(m, n)))

    return define(
        name,
        run,
        (RW, W, SCRATCH),
        dims="m n ib",
        sizes=sizes,
        operands=operands,
        valid=lambda m, n, ib: 1 <= ib <= max(min(m, n), 1),
        adjust=typical_geqrt,
        flops=lambda m, n, **_: precision.weight * geqrt_flops(m, n),
        terms=lambda **_: ["m*n*min(m,n)", "m*min(m,n)*ib"],
        check=check_geqrt,
    )


def gemqrt(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}gemqrt", precision.dtype
    adjoint = precision.adjoint
    op_q = precision.flag("trans", adjoint + "N")

    def sizes(
        v: Shape, t: Shape, c: Shape, work: Shape, side: str = "L", ib: int | None = None, **_: Any
    ) -> Shape:
        if len(v) == len(c) == 2:
            rows, width = c if _SIDE[side] == b"L" else c[::-1]
            if v[0] == rows:
                return *c, min(v), _inner_block(name, ib, t, work, min(v), width)
        raise shape_error(
            name, "c is m x n, and v has m rows on the left or n on the right", v, t, c
        )

    def run(
        v: Array,
        t: Array,
        c: Array,
        work: Array,
        *,
        side: str = "L",
        trans: str = adjoint,
        ib: int | None = None,
    ) -> None:
        """c = op(Q) c or c op(Q), with the Q of geqrt. Only v's strict lower triangle is read."""
        m, n, k, ib = sizes(v.shape, t.shape, c.shape, work.shape, side, ib)
        backend = current_backend()
        q = *backend.locate(v, dtype), *backend.locate(t, dtype)
        rest = *backend.locate(c, dtype, True), locate_work(backend, work, dtype)
        if m and n and k:
            backend.routines[name](_SIDE[side], op_q[trans], m, n, k, ib, *q, *rest, RuntimeError)

    def operands(m: int, n: int, k: int, ib: int, side: str = "L", **_: Any) -> list[OperandSpec]:
        rows, width = along(m, n, side)
        return _with_workspace(dtype, ib * width, (rows, k), (ib, k), (m, n))

    def inputs(rng: Rng, m: int, n: int, k: int, ib: int, side: str = "L", **_: Any) -> Arrays:
        rows, width = along(m, n, side)
        v = _reflectors(rng, dtype, rows, k)
        t = block_factors(unit_lower(v), ib, v)
        return [v, t, uniform(rng, dtype, m, n), np.zeros(ib * width, dtype)]

    return define(
        name,
        run,
        (R, R, RW, SCRATCH),
        dims="m n k ib",
        flags=(_SIDE, op_q),
        sizes=sizes,
        operands=operands,
        inputs=inputs,
        valid=valid_gemqrt,
        adjust=typical_gemqrt,
        flops=lambda **call: precision.weight * gemqrt_flops(**call),
        terms=lambda side="L", **_: ["m*n*k", "n*k*ib" if _SIDE[side] == b"L" else "m*k*ib"],
        check=check_gemqrt,
    )


def tpqrt(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}tpqrt", precision.dtype

    def sizes(
        a: Shape, b: Shape, t: Shape, work: Shape, l: int = 0, ib: int | None = None, **_: Any
    ) -> Shape:
        if len(a) == len(b) == 2 and a[0] >= a[1] == b[1]:
            m, n = b
            return m, n, _trapezoid(name, l, m, n), _inner_block(name, ib, t, work, n, n)
        raise shape_error(name, "b is m x n, and a has n columns and at least n rows", a, b)

    def run(
        a: Array, b: Array, t: Array, work: Array, *, l: int = 0, ib: int | None = None
    ) -> None:
        """QR of a's upper triangle on top of b, whose last `l` rows are an upper trapezoid."""
        m, n, l, ib = sizes(a.shape, b.shape, t.shape, work.shape, l, ib)
        backend = current_backend()
        tiles = [value for each in (a, b, t) for value in backend.locate(each, dtype, True)]
        room = locate_work(backend, work, dtype)
        if m and n:
            backend.routines[name](m, n, l, ib, *tiles, room, RuntimeError)
        else:
            t[:ib, :n] = 0  # Q is the identity

    def operands(m: int, n: int, ib: int, **_: Any) -> list[OperandSpec]:
        return _with_workspace(dtype, ib * n, (n, n), (m, n), (ib, n))

    def inputs(rng: Rng, m: int, n: int, ib: int, **_: Any) -> Arrays:
        t, work = np.zeros((ib, n), dtype, order="F"), np.zeros(ib * n, dtype)
        return [near_identity(rng, dtype, n), uniform(rng, dtype, m, n), t, work]

    return define(
        name,
        run,
        (RW, RW, W, SCRATCH),
        dims="m n l ib",
        sizes=sizes,
        operands=operands,
        inputs=inputs,
        valid=lambda m, n, l, ib: 0 <= l <= min(m, n) and 1 <= ib <= max(n, 1),
        adjust=typical_tpqrt,
        flops=lambda m, n, l, **_: precision.weight * tpqrt_flops(m, n, l),
        terms=lambda **_: ["m*n*n", "m*n*ib", "n*n*ib"],
        check=check_tpqrt,
    )


def tpmqrt(precision: Precision) -> Codelet:
    name, dtype = f"{precision.letter}tpmqrt", precision.dtype
    adjoint = precision.adjoint
    op_q = precision.flag("trans", adjoint + "N")

    def sizes(
        v: Shape,
        t: Shape,
        a: Shape,
        b: Shape,
        work: Shape,
        side: str = "L",
        l: int = 0,
        ib: int | None = None,
        **_: Any,
    ) -> Shape:
        if len(v) == len(a) == len(b) == 2:
            (rows, width), top = (b, a) if _SIDE[side] == b"L" else (b[::-1], a[::-1])
            k = v[1]
            if v[0] == rows and top[0] >= k and top[1] == width:
                ib = _inner_block(name, ib, t, work, k, width)
                return *b, k, _trapezoid(name, l, rows, k), ib
        rule = "b is m x n; v is m x k and a is k x n on the left, n x k and m x k on the right"
        raise shape_error(name, rule, v, t, a, b)

    def run(
        v: Array,
        t: Array,
        a: Array,
        b: Array,
        work: Array,
        *,
        side: str = "L",
        trans: str = adjoint,
        l: int = 0,
        ib: int | None = None,
    ) -> None:
        """Apply the Q of tpqrt to a's first k rows on top of b, or its first k columns beside b."""
        dims = sizes(v.shape, t.shape, a.shape, b.shape, work.shape, side, l, ib)
        backend = current_backend()
        q = *backend.locate(v, dtype), *backend.locate(t, dtype)
        tiles = *backend.locate(a, dtype, True), *backend.locate(b, dtype, True)
        room = locate_work(backend, work, dtype)
        if all(dims[:3]):
            backend.routines[name](_SIDE[side], op_q[trans], *dims, *q, *tiles, room, RuntimeError)

    def operands(m: int, n: int, k: int, ib: int, side: str = "L", **_: Any) -> list[OperandSpec]:
        rows, width = along(m, n, side)
        return _with_workspace(dtype, ib * width, (rows, k), (ib, k), along(k, width, side), (m, n))

    def inputs(
        rng: Rng, m: int, n: int, k: int, l: int, ib: int, side: str = "L", **_: Any
    ) -> Arrays:
        rows, width = along(m, n, side)
        v = _reflectors(rng, dtype, rows, k)
        t = block_factors(pentagon(v, l), ib, v)
        if not rows:
            t[...] = 0  # as tpqrt leaves it
        a = uniform(rng, dtype, *along(k, width, side))
        return [v, t, a, uniform(rng, dtype, m, n), np.zeros(ib * width, dtype)]

    return define(
        name,
        run,
        (R, R, RW, RW, SCRATCH),
        dims="m n k l ib",
        flags=(_SIDE, op_q),
        sizes=sizes,
        operands=operands,
        inputs=inputs,
        valid=valid_tpmqrt,
        adjust=typical_tpmqrt,
        flops=lambda **call: precision.weight * tpmqrt_flops(**call),
        terms=lambda side="L", **_: ["m*n*k", "n*k*ib" if _SIDE[side] == b"L" else "m*k*ib"],
        check=check_tpmqrt,
    )


# Householder reflectors in plain NumPy: operands for the kernels, and checks of their results.


def inner_block(ib: int | None, t: Sequence[int], k: int) -> int:
    """`ib` as LAPACK allows it: at most the number of reflectors. By default, the rows of t."""
    return max(min(t[0] if ib is None else int(ib), k), 1)


def unit_lower(v: Array) -> Array:
    """The reflectors that geqrt leaves below the diagonal."""
    return triangle(v[:, : min(v.shape)], "L", "U")


def pentagon(v: Array, l: int) -> Array:
    """The reflectors that tpqrt leaves, under the identity that they imply."""
    rows, k = v.shape
    return np.vstack([np.eye(k), wide(np.triu(v, min(l, rows, k) - rows))])


def block_factors(v: Array, ib: int, like: Array) -> Array:
    """The T that makes each block I - V T V^H of any reflectors unitary."""
    k = v.shape[1]
    t = np.zeros((ib, k), like.dtype, order="F")
    for i in range(0, k, ib):
        block = v[:, i : i + ib]
        gram = block.conj().T @ block
        t[: len(gram), i : i + ib] = np.linalg.inv(np.triu(gram) - np.diag(gram.diagonal() / 2))
    return t


def apply_q(v: Array, t: Array, c: Array, ib: int | None, left: bool, adjoint: bool) -> Array:
    """op(Q) c or c op(Q), in double precision."""
    if not left:
        return apply_q(v, t, c.conj().T, ib, True, not adjoint).conj().T
    c, k = wide(c), v.shape[1]
    ib = inner_block(ib, t.shape, k)
    for i in range(0, k, ib)[:: 1 if adjoint else -1]:
        block = v[:, i : i + ib]
        kb = block.shape[1]
        factor = triangle(t[:kb, i : i + kb], "U")
        c -= block @ ((factor.conj().T if adjoint else factor) @ (block.conj().T @ c))
    return c


def _sketch(c: Array, left: bool = True) -> Array:
    """A few random combinations of c's columns, or of its rows if Q comes from the right.

    Q commutes with taking them, and they keep a relative error (Freivalds' method). Applying Q to
    all of c in NumPy would take ten times as long as the kernel.
    """
    weights = np.random.default_rng(0).standard_normal((c.shape[1 if left else 0], _SKETCH_WIDTH))
    return wide(c) @ weights if left else weights.T @ wide(c)


def check_geqrt(before: Arrays, after: Arrays, ib: int | None = None) -> float:
    a, t = after[:2]
    product = apply_q(unit_lower(a), t, _sketch(np.triu(a)), ib, left=True, adjoint=False)
    return relative_error(product, _sketch(before[0]))


def check_tpqrt(before: Arrays, after: Arrays, l: int = 0, ib: int | None = None) -> float:
    a, b, t = after[:3]
    n = b.shape[1]
    r = np.vstack([np.triu(a[:n]), np.zeros_like(b)])
    original = np.vstack([np.triu(before[0][:n]), pentagon(before[1], l)[n:]])
    product = apply_q(pentagon(b, l), t, _sketch(r), ib, left=True, adjoint=False)
    return relative_error(product, _sketch(original))


def check_gemqrt(
    before: Arrays, after: Arrays, side: str = "L", trans: str = "C", ib: int | None = None
) -> float:
    (v, t, c), left = before[:3], side.upper() == "L"
    expected = apply_q(unit_lower(v), t, _sketch(c, left), ib, left, trans.upper() != "N")
    return relative_error(_sketch(after[2], left), expected)


def check_tpmqrt(
    before: Arrays,
    after: Arrays,
    side: str = "L",
    trans: str = "C",
    l: int = 0,
    ib: int | None = None,
) -> float:
    v, t = before[:2]
    left, k = side.upper() == "L", v.shape[1]

    def joined(a: Array, b: Array) -> Array:
        return _sketch(np.vstack([a[:k], b]) if left else np.hstack([a[:, :k], b]), left)

    expected = apply_q(pentagon(v, l), t, joined(*before[2:4]), ib, left, trans.upper() != "N")
    return relative_error(joined(*after[2:4]), expected)
