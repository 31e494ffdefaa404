"""Pickles code for another process. Built-in kernels go by name, and the user's code by value."""

from __future__ import annotations

import functools
import io
import pickle
from typing import Any

import cloudpickle

from perfcal_runtime import kernels
from perfcal_runtime.codelets import Codelet, Function
from perfcal_runtime.kernels import built_in_kernels


def serialise(value: object) -> bytes:
    """What `pickle.loads` turns back into the value wherever perfcal is installed."""
    with io.BytesIO() as buffer:
        _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
        return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Codelet) and kernels.find(value.name) is value:
            return kernels.get, (value.name,)
        if found := _built_in_functions().get(id(value)):
            return _built_in_function, found
        return super().reducer_override(value)


@functools.cache
def _built_in_functions() -> dict[int, tuple[str, int]]:
    return {
        id(each.function): (kernel.name, position)
        for kernel in built_in_kernels()
        for position, each in enumerate(kernel.implementations)
        if each.function.__module__.startswith(kernels.__name__)
    }


def _built_in_function(kernel: str, position: int) -> Function:
    return kernels.get(kernel).implementations[position].function
