"""Checking a kernel's result before it is timed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from perfcal.measure.arena import Allocator, clone
from perfcal.measure.operands import arguments, make_inputs
from perfcal.measure.records import Target
from perfcal.measure.shapes import small_shape
from perfcal_runtime.codelets import Codelet, Mode
from perfcal_runtime.devices.base import Array, Backend


def check_result(target: Target, backend: Backend, memory: Allocator) -> str | None:
    """Make one small call on this thread's worker, and say what is wrong with it, if anything."""
    shape = small_shape(target)
    if shape is None:
        return "it accepts none of the shapes that were tried"
    sizes = " ".join(f"{dim}={size}" for dim, size in target.named(shape).items())
    try:
        before, args = make_inputs(target, shape, 0), arguments(target, shape)
        operands = [clone(memory, array) for array in before]
        backend.time_call(partial(target.function, *operands, **args))
        after = [np.empty_like(array) for array in before]
        for array, operand in zip(after, operands, strict=True):
            memory.copy(array, operand)
        fault = _judge(target.kernel, before, after, args)
    except Exception as error:  # a user's kernel may raise anything
        fault = f"it raised {type(error).__name__}: {error}"
    return fault and f"at {sizes} {fault}"


def _judge(
    kernel: Codelet, before: Sequence[Array], after: Sequence[Array], args: dict[str, Any]
) -> str | None:
    for number, (mode, old, new) in enumerate(zip(kernel.modes, before, after, strict=True), 1):
        if mode is Mode.R and old.tobytes() != new.tobytes():
            return f"it changed operand {number}, whose mode is R"
        if mode is Mode.RW and np.isfinite(old).all() and not np.isfinite(new).all():
            return f"it left values that are not finite in operand {number}"
    if kernel.check is None:
        return None
    # Half of the digits: far above rounding, and far below any mistake.
    precisions = [np.finfo(array.dtype).eps for array in before if array.dtype.kind in "fc"]
    allowed = float(max(precisions, default=np.finfo(float).eps)) ** 0.5
    error = kernel.check(before, after, **args)
    if error <= allowed:
        return None
    return f"its result is wrong (relative error {error:.1e}, where {allowed:.0e} is allowed)"
