"""Random operands for timing, and the plain NumPy arithmetic that checks results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from perfcal_runtime.codelets import OperandSpec
from perfcal_runtime.devices.base import Array
from perfcal_runtime.devices.routines import (
    DType,
)


def uniform(rng: np.random.Generator, dtype: DType, *shape: int) -> Array:
    """A column-major array whose real and imaginary parts lie in [-0.5, 0.5)."""
    real = np.finfo(dtype).dtype
    values = rng.random(math.prod(shape) * (dtype.itemsize // real.itemsize), dtype=real)
    values -= 0.5
    return values.view(dtype).reshape(shape, order="F")


def near_identity(rng: np.random.Generator, dtype: DType, n: int) -> Array:
    """Either triangle is well conditioned, and solving or multiplying by it keeps a scale."""
    a = uniform(rng, dtype, n, n)
    a *= 0.5 / max(n, 1)
    a[np.diag_indices(n)] += 1
    return a


def positive_definite(rng: np.random.Generator, dtype: DType, n: int) -> Array:
    a = near_identity(rng, dtype, n)
    return np.add(a, a.conj().T, order="F")


def wide(a: Array) -> Array:
    """A copy in double precision."""
    return np.array(a, dtype=np.result_type(a.dtype, np.float64))


def op(a: Array, trans: str) -> Array:
    return {"N": a, "T": a.T, "C": a.conj().T}[trans.upper()]


def triangle(a: Array, uplo: str, diag: str = "N") -> Array:
    """The part of `a` that a routine refers to, in double precision."""
    part = wide(np.tril(a) if uplo.upper() == "L" else np.triu(a))
    if diag.upper() == "U":
        np.fill_diagonal(part, 1)
    return part


def hermitian(a: Array, uplo: str) -> Array:
    """The whole matrix that one triangle of `a` stands for, in double precision."""
    half = triangle(a, uplo)
    return half + half.conj().T - np.diag(half.diagonal().real)


def relative_error(found: Array, expected: Array, *terms: Array) -> float:
    """In the Frobenius norm. The `terms` of a sum set its scale where they cancel."""
    scale = max(float(np.linalg.norm(each)) for each in (expected, *terms))
    error = float(np.linalg.norm(found - expected)) / (scale or 1.0)
    return error if math.isfinite(error) else math.inf


def update_error(found: Array, product: Array, beta: complex, old: Array) -> float:
    """Of `product + beta * old`, where a zero beta ignores even a NaN."""
    return relative_error(found, product + beta * wide(old) if beta else product, product)


def random_operands(
    operands: Callable[..., Sequence[OperandSpec]], rng: np.random.Generator, **call: Any
) -> list[Array]:
    """Valid operands for a call, as `operands(**call)` describes them."""
    return [_random_operand(spec, rng) for spec in operands(**call)]


def _random_operand(spec: OperandSpec, rng: np.random.Generator) -> Array:
    if spec.content == "dominant":
        return near_identity(rng, spec.dtype, spec.shape[0])
    if spec.content == "random":
        return uniform(rng, spec.dtype, *spec.shape)
    return np.zeros(spec.shape, spec.dtype, order="F")
