"""The double is as strict as the tests that rely on it assume, and it mirrors the real CuPy."""

import ast
import importlib
import inspect
import re
import sys
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

from perfcal_runtime.devices.cuda import backend, cupy_adapter
from support.gpu_double import Runtime, fake_gpus
from support.gpu_double_core import Misuse
from support.gpu_double_libraries import CONSTANTS, Libraries


@contextmanager
def misusing(message):
    """The block must break a rule, and the double must remember that until it ends."""
    with pytest.raises(AssertionError, match=message), fake_gpus(), pytest.raises(Misuse):
        yield sys.modules["cupy"]


def dsyrk(cupy, alpha, a):
    cublas = sys.modules["cupy_backends.cuda.libs"].cublas
    c = cupy.empty((1, 1))
    handle = cupy.cuda.device.get_cublas_handle()
    cublas.dsyrk(handle, 0, 0, 1, 1, alpha, a, 1, alpha, c.data.ptr, 1)


def test_a_host_pointer_is_refused():
    one = np.ones(1)
    with misusing("host pointer") as cupy:
        dsyrk(cupy, one.ctypes.data, one.ctypes.data)


def test_a_plain_float_as_alpha_is_refused():
    with misusing("only integers and addresses") as cupy:
        a = cupy.empty(1)
        dsyrk(cupy, 1.0, a.data.ptr)


def test_a_read_before_synchronisation_is_refused():
    with misusing("before synchronisation") as cupy:
        a = cupy.empty(1)
        with cupy.cuda.Stream():
            a.fill(1)
        a.get()


def test_dropping_a_buffer_that_a_stream_still_needs_is_noticed():
    with pytest.raises(AssertionError, match="dropped"), fake_gpus():
        cupy = sys.modules["cupy"]
        a = cupy.empty(1)
        with cupy.cuda.Stream():
            a.fill(1)
        del a


def real_modules():
    """By the adapter's names for them. Imported like this, the wrappers need no CUDA library."""
    names = {
        "_cupy": "cupy",
        "_cupyx": "cupyx",
        "_cuda": "cupy.cuda",
        "_runtime": "cupy.cuda.runtime",
        "_cublas": "cupy_backends.cuda.libs.cublas",
        "_cusolver": "cupy_backends.cuda.libs.cusolver",
    }
    return {field: importlib.import_module(name) for field, name in names.items()}


def parameters(function):
    """Of a Cython function, from the signature that starts its docstring."""
    listed = re.match(r"\w+\((.*?)\)", function.__doc__)[1]
    return [each.split()[-1] for each in listed.split(",") if each]


def test_each_cupy_name_that_the_adapter_uses_is_in_the_real_wheel():
    modules = real_modules()
    tree = ast.parse(Path(cupy_adapter.__file__).read_text())
    chains = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    chains = {re.sub(r"^(self\.|(?=cublas\.|cupy\.))_?", "_", each) for each in chains}
    used = [each.split(".") for each in chains if "(" not in each]
    used = [names for names in used if names[0] in modules]
    assert len(used) > 35
    for field, *names in used:
        reduce(getattr, names, modules[field])

    cupy = modules["_cupy"]
    members = {
        cupy.cuda.MemoryPool: "free_bytes used_bytes get_limit free_all_blocks",
        cupy.cuda.MemoryPointer: "ptr device_id mem",
        cupy.cuda.Stream: "record __enter__",
        cupy.cuda.Memory: "size",
        cupy.RawKernel: "compile __call__",
        cupy.cuda.Event: "synchronize",
        cupy.ndarray: "data flags strides nbytes T copy __setitem__",
    }
    assert all(hasattr(owner, name) for owner, names in members.items() for name in names.split())
    assert list(inspect.signature(cupy.empty).parameters)[:3] == ["shape", "dtype", "order"]
    assert hasattr(cupy.cuda.runtime.PointerAttributes, "type")
    assert "block" in inspect.signature(cupy.cuda.Event).parameters
    assert "non_blocking" in inspect.signature(cupy.cuda.Stream).parameters


def test_the_double_takes_the_arguments_that_the_real_wheel_takes():
    modules = real_modules()
    for name, value in CONSTANTS.items():
        assert getattr(modules["_cublas"], name) == value
    assert modules["_runtime"].memcpyDefault == Runtime.memcpyDefault
    for name, function in inspect.getmembers(Runtime, inspect.isfunction):
        if not name.startswith("_"):
            expected = parameters(getattr(modules["_runtime"], name))
            assert list(inspect.signature(function).parameters)[1:] == expected

    for letter in "sdcz":
        for family in ("gemm", "geam", "trsm", "syrk"):
            found = parameters(getattr(modules["_cublas"], letter + family))
            assert "".join(map(signature_letter, found[1:])) == backend._CUBLAS[family]
        for family in ("potrf", "getrf"):
            found = parameters(getattr(modules["_cusolver"], letter + family))
            mine = list(inspect.signature(getattr(Libraries, f"_{family}")).parameters)
            assert [each.lower().removeprefix("dev") for each in found[1:]] == mine[2:]
            sizing = parameters(getattr(modules["_cusolver"], f"{letter}{family}_bufferSize"))
            assert sizing == found[:5]


def signature_letter(parameter):
    if parameter in ("alpha", "beta"):
        return "x"
    if parameter.startswith(("trans", "side", "uplo", "diag")):
        return parameter[0]
    return "p" if parameter[0].isupper() else "i"
