"""Calling a Fortran routine through ctypes, in about a microsecond and without the GIL.

Fortran takes every argument by address. Making a ctypes object for each would cost more than a
small kernel, so a call owns one buffer and one ready tuple of arguments:

    buffer      | 'N' | m | alpha | address of a | lda | ...      one `pack_into` fills it
    arguments     &[0]  &[1] &[2]    [3] itself     &[4]
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from perfcal_runtime.devices.cpu.library import Library
from perfcal_runtime.devices.routines import PRECISIONS, Routine, split_name
from perfcal_runtime.devices.signatures import RESULTS, argument_kinds
from perfcal_runtime.errors import InputError

_Function = ctypes.CFUNCTYPE(None)
_FLAGS = "tsud"


#: A call that costs what a timed one costs in Python, and does nothing.
Null = tuple[Callable[..., object], Sequence[Any]]
_LONGEST_NULL = 5e-6


class Stopwatch:
    """Adds up the seconds spent in foreign code while it is `running`."""

    __slots__ = ("calls", "running", "seconds")

    def __init__(self) -> None:
        self.running = False
        self.calls = 0
        self.seconds = 0.0

    def time(self, function: Callable[..., object], arguments: Sequence[Any], null: Null) -> None:
        """Time a call, less the cost of an empty foreign call, which is timed beside it."""
        nothing, ignored = null
        nothing(*ignored)
        first = perf_counter()
        nothing(*ignored)
        second = perf_counter()
        function(*arguments)
        # An interruption of the null call must not cancel the kernel's time.
        self.seconds += perf_counter() - second - min(second - first, _LONGEST_NULL)
        self.calls += 1


@functools.cache
def null_function() -> Callable[..., object]:
    """A C function that ignores its arguments."""
    return _untyped(ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value or 0)


@functools.cache
def null_ufunc() -> Null:
    """A NumPy loop over one element."""
    target = np.zeros((1, 1))
    return np.add, (target, np.zeros((1, 1)), target)


def bind(library: Library, watch: Stopwatch, name: str) -> Routine:
    """The routine `name` of a library, for use by one thread."""
    address = library.address(name)
    if address is None:
        raise InputError(f"{library.label} has no {name}; run it on a worker with another library")
    precision, family = split_name(name)
    signature, dtype = argument_kinds(family, precision), PRECISIONS[precision]
    real = dtype.char.lower()
    integer = "i" if library.integer_bytes == 4 else "q"
    formats = dict.fromkeys(_FLAGS, "c") | {"i": integer, "!": integer, "p": "P", "r": real}
    formats["x"] = real * 2 if dtype.kind == "c" else real
    fields = [formats[letter] for letter in signature]
    layout = struct.Struct("".join(fields))
    buffer = (ctypes.c_int64 * (layout.size // 8 + 1))()
    offsets = [
        struct.calcsize("".join(fields[: i + 1])) - struct.calcsize(field)
        for i, field in enumerate(fields)
    ]
    start = ctypes.addressof(buffer)
    pointers = [
        ctypes.c_void_p.from_buffer(buffer, at) if letter == "p" else ctypes.c_void_p(start + at)
        for letter, at in zip(signature, offsets, strict=True)
    ]
    if library.hidden_lengths:
        pointers += [ctypes.c_void_p(1) for letter in signature if letter in _FLAGS]

    function: Any = _untyped(address)
    if family in RESULTS:
        function.restype = _result_type(formats[RESULTS[family]])
        if RESULTS[family] == "x" and dtype.kind == "c":
            result = function.restype()
            if returns_through_argument(address):
                function.restype = None
                pointers.insert(0, ctypes.c_void_p(ctypes.addressof(result)))
            routine = _caller(name, function, tuple(pointers), layout, buffer, watch)
            return lambda *values: complex(*(routine(*values) or result).parts)
    routine = _caller(name, function, tuple(pointers), layout, buffer, watch)
    if dtype.kind == "c" and "x" in signature:
        return _with_complex_scalars(routine, signature)
    if signature.endswith("!"):
        info = ctypes.c_int32 if integer == "i" else ctypes.c_int64
        return _with_info(name, routine, info.from_buffer(buffer, offsets[-1]))
    return routine


def returns_through_argument(address: int) -> bool:
    """Whether a complex dot product leaves its result in a hidden first argument.

    Intel's Fortran and f2c do that, and MKL chooses as it runs. The first argument of this call
    reads as a length of 0 or less, and is overwritten if it takes the result.
    """
    first, zero = (ctypes.c_int64 * 2)(-(2**32), 0), (ctypes.c_int64 * 2)()
    ctypes.CFUNCTYPE(None)(address)(first, *[zero] * 5)
    return bool(first[0] != -(2**32))


def _result_type(code: str) -> Any:
    """The C type that a `struct` format stands for. Two reals are returned as a complex one is."""
    part = np.ctypeslib.as_ctypes_type(np.dtype(code[0]))
    if len(code) == 1:
        return part
    return type("Complex", (ctypes.Structure,), {"_fields_": [("parts", part * 2)]})


def _untyped(address: int) -> Callable[..., Any]:
    """A foreign function with no `argtypes`, to which ctypes passes ready pointers quickly."""
    function = _Function(address)
    function.argtypes = None  # type: ignore[assignment]
    return function


def _caller(
    name: str,
    function: Any,
    arguments: tuple[ctypes.c_void_p, ...],
    layout: struct.Struct,
    buffer: Any,
    watch: Stopwatch,
) -> Routine:
    fill = functools.partial(layout.pack_into, buffer, 0)
    null = (null_function(), arguments)

    def routine(*values: Any) -> Any:
        try:
            fill(*values)
        except struct.error as error:
            raise ValueError(f"{name}: a scalar or size does not fit its type: {error}") from None
        if watch.running:
            watch.time(function, arguments, null)
            # Timing drops a function's value. A function changes nothing, so it is called again.
            if function.restype is None:
                return None
        return function(*arguments)

    return routine


def _with_complex_scalars(routine: Routine, signature: str) -> Routine:
    places = [i for i, letter in enumerate(signature) if letter == "x"][::-1]

    def split(*values: Any) -> None:
        parts = list(values)
        for i in places:
            scalar = complex(parts[i])
            parts[i : i + 1] = scalar.real, scalar.imag
        routine(*parts)

    return split


def _with_info(name: str, routine: Routine, info: ctypes.c_int32 | ctypes.c_int64) -> Routine:
    def checked(*values: Any) -> None:
        routine(*values[:-1], 0)
        if info.value > 0:
            raise values[-1](info.value)
        if info.value < 0:
            raise ValueError(f"{name}: the library refused argument {-info.value}")

    return checked
