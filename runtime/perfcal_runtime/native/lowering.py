"""Turns a kernel's call into the table from which the executor's C makes it.

No kernel is described again for that. Its own Python function runs once for each kind of task, on
operands that have a layout and no memory, and with a backend that only records the routine and
its arguments. Where a kernel does anything else, such as copying an operand that BLAS cannot read
or converting pivots, the recording fails, and the executor hands those tasks back to Python.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from perfcal_runtime.codelets import SCRATCH, Codelet
from perfcal_runtime.core.estimates import MAX_SHAPES
from perfcal_runtime.core.handles import Layout
from perfcal_runtime.devices.cpu.fortran import returns_through_argument
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.kinds import current_backend, using_backend
from perfcal_runtime.devices.routines import (
    PRECISIONS,
    DType,
    Failure,
    LayoutError,
    Routines,
    leading_dimension,
    split_name,
)
from perfcal_runtime.devices.signatures import argument_kinds
from perfcal_runtime.native.library import kernel_library

#: Of one call, with the lengths of its character arguments.
MOST_ARGUMENTS = 32
#: A recorded address is the operand's position plus one, shifted so far, plus an offset in bytes.
_POSITION_SHIFT = 80
#: The fields of `struct call` before its arguments, and the types of `enum result` from 1 on.
_HEAD, _RESULT_TYPES = struct.Struct("=Qqqq"), "ifdFD"
_CONSTANTS = (bool, int, float, complex, str, tuple, type(None))


class ArgumentSource(enum.IntEnum):
    """`enum source` in executor.h."""

    OPERAND = 0
    CONSTANT = 1
    PARAMETER = 2
    SCRATCH = 3
    INFO = 4
    ADDRESS = 5


class NeedsPythonError(Exception):
    """The kernel does something that the executor's C cannot."""


class _Flags(NamedTuple):
    aligned: bool
    f_contiguous: bool


class Placeholder:
    """Stands for an operand, or a view of one, whose address is known only when a task runs."""

    def __init__(self, layout: Layout, address: int) -> None:
        self.layout, self.address = layout, address
        self.shape, self.strides, self.dtype = layout.shape, layout.strides, layout.dtype

    @property
    def flags(self) -> _Flags:
        expected, is_contiguous = self.dtype.itemsize, True
        for length, stride in zip(self.shape, self.strides, strict=True):
            is_contiguous &= length == 1 or stride == expected
            expected *= length
        return _Flags(self.layout.aligned, is_contiguous or not expected)

    @property
    def T(self) -> Placeholder:
        return self.view(self.shape[::-1], self.strides[::-1])

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Placeholder:
        layout = self.layout._replace(shape=tuple(shape), strides=tuple(strides))
        return Placeholder(layout, self.address + offset)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | tuple[slice, ...] | None) -> Placeholder:
        if index is None:
            return self.view((1, *self.shape), (0, *self.strides))
        shape, offset = list(self.shape), 0
        for axis, cut in enumerate(index if isinstance(index, tuple) else (index,)):
            kept = range(*cut.indices(shape[axis]))
            if kept.step != 1 or self.strides[axis] < 0:
                raise NeedsPythonError
            shape[axis], offset = len(kept), offset + kept.start * self.strides[axis]
        return self.view(shape, self.strides, offset)

    def __setitem__(self, index: int, value: object) -> None:
        """A kernel stores its function's value, for which the recorder has stood in."""
        if not isinstance(value, _Recorder):
            raise NeedsPythonError
        value.store_result(self)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise NeedsPythonError


class Parameter(NamedTuple):
    """Stands for an integer argument that differs from task to task."""

    number: int


class LibraryRoutine(NamedTuple):
    """Stands for the address of a routine in the library of the worker's class."""

    name: str


#: Stands for the address of an integer that a kernel sets if its Python function must run.
INFO = ArgumentSource.INFO


class _Recorder:
    """A backend that packs the one call made on it, as `struct call` in executor.h."""

    def __init__(self, kernel: Codelet, blas: str | None) -> None:
        self.routines = Routines(lambda name: functools.partial(self._routine, name))
        self.packed = _HEAD.pack(0, 0, 0, 0)
        self.failure: Failure | None = None
        self._modes, self._library, self._has_called = kernel.modes, load_library(blas), False

    def locate(self, array: Any, dtype: DType, written: bool = False) -> tuple[int, int]:
        if not isinstance(array, Placeholder) or array.dtype != dtype:
            raise NeedsPythonError
        if not array.layout.aligned:
            raise LayoutError
        if array.flags.f_contiguous:
            return array.address, len(array) or 1
        return array.address, leading_dimension(array.shape, array.strides, dtype.itemsize)

    def record(self, function: int | None, values: Sequence[object], lengths: int = 0) -> None:
        if function is None or self._has_called or len(values) + lengths > MOST_ARGUMENTS:
            raise NeedsPythonError
        self._has_called = True
        head = _HEAD.pack(function, 0, 0, len(values))
        self.packed = b"".join([head, *map(self._pack, values)])

    def store_result(self, operand: Placeholder) -> None:
        function, _, _, count = _HEAD.unpack_from(self.packed)
        if operand.dtype.kind == "c" and returns_through_argument(function):
            raise NeedsPythonError
        result = 1 + _RESULT_TYPES.index(operand.dtype.char)
        head = _HEAD.pack(function, result, (operand.address >> _POSITION_SHIFT) - 1, count)
        self.packed = head + self.packed[_HEAD.size :]

    def _routine(self, name: str, *values: Any) -> Self:
        precision, family = split_name(name)
        dtype, converted = PRECISIONS[precision], list[object]()
        integer = np.dtype(f"i{self._library.integer_bytes}")
        for kind, value in zip(_argument_kinds(family, precision), values, strict=True):
            if kind == "p":
                value = _Address(value)
            elif kind in "ixr":
                types = {"i": integer, "x": dtype, "r": np.dtype(dtype.char.lower())}
                value = _exactly(value, types[kind])
            converted.append(value)
        lengths = sum(isinstance(value, bytes) for value in values)
        self.record(self._library.address(name), converted, lengths)
        return self

    def _pack(self, value: object) -> bytes:
        """One `struct argument`."""
        if isinstance(value, Placeholder):
            value = _Address(value.address)
        if isinstance(value, _Address):
            position, offset = divmod(value.value, 1 << _POSITION_SHIFT)
            is_scratch = self._modes[position - 1] is SCRATCH
            if not position or self._modes.count(SCRATCH) > 1:
                raise NeedsPythonError
            source = ArgumentSource.SCRATCH if is_scratch else ArgumentSource.OPERAND
            return struct.pack("=qqq", source, position - 1, offset)
        if isinstance(value, LibraryRoutine):
            return struct.pack("=qQq", ArgumentSource.ADDRESS, self._library.address(value.name), 0)
        if isinstance(value, np.ndarray):
            return struct.pack("=qQq", ArgumentSource.ADDRESS, value.ctypes.data, 0)
        if isinstance(value, Parameter):
            return struct.pack("=qqq", ArgumentSource.PARAMETER, value.number, 0)
        if value is INFO or callable(value):
            self.failure = value if callable(value) else None
            return struct.pack("=qqq", INFO, 0, 0)
        constant = np.int64(value) if isinstance(value, int) else value
        assert isinstance(constant, bytes | np.generic)
        content = constant if isinstance(constant, bytes) else constant.tobytes()
        return struct.pack("=q16s", ArgumentSource.CONSTANT, content)


class _Address(NamedTuple):
    value: int


_argument_kinds = functools.cache(argument_kinds)


def _exactly(value: Any, dtype: DType) -> np.generic:
    """A number as a routine takes it. What the Python backend would refuse is refused here too."""
    code = dtype.char.lower() if dtype.kind != "i" else "iq"[dtype.itemsize == 8]
    parts = (complex(value).real, complex(value).imag) if dtype.kind == "c" else (value,)
    found: np.generic = np.frombuffer(struct.pack(code * len(parts), *parts), dtype)[0]
    return found


def call_c(source: Path, name: str, dtype: DType, *values: object) -> None:
    """From a codelet's `native` function: the task is this call of one of perfcal's C kernels.

    Each value is passed by address: a `Placeholder`, `Parameter`, `LibraryRoutine` or `INFO`, an
    integer as int64_t, a NumPy scalar, a letter as bytes, or an array that outlives the graph.
    A function in place of `INFO` makes the task's exception from the `info` that the kernel sets.
    """
    library = kernel_library(source, dtype) if dtype in PRECISIONS.values() else None
    operands = [each for each in values if isinstance(each, Placeholder)]
    if library is None or not all(each.layout.aligned for each in operands):
        raise NeedsPythonError
    recorder = current_backend()
    assert isinstance(recorder, _Recorder)
    recorder.record(ctypes.cast(getattr(library, name), ctypes.c_void_p).value, values)


def _recorded(
    kernel: Codelet, blas: str | None, layouts: Sequence[Layout], args: Mapping[str, Any]
) -> _Recorder | None:
    if kernel.native is None:
        return None
    recorder = _Recorder(kernel, blas)
    operands = [Placeholder(each, at << _POSITION_SHIFT) for at, each in enumerate(layouts, 1)]
    try:
        with using_backend(recorder):  # type: ignore[arg-type]
            kernel.native(*operands, **args)
    except Exception:  # if the fault is the caller's, the Python function raises it in the task
        return None
    return recorder


def lower(
    kernel: Codelet,
    blas: str | None,
    layouts: tuple[Layout, ...],
    args: Mapping[str, Any],
    parameters: Sequence[str] = (),
) -> bytes | None:
    """The packed call on a worker with this library, or None if Python must make it."""
    given = {**args, **{name: Parameter(at) for at, name in enumerate(parameters)}}
    is_constant = all(isinstance(value, _CONSTANTS) for value in args.values())
    try:
        return (_cached if is_constant else _cached.__wrapped__)(kernel, blas, layouts, **given)
    except TypeError:  # a tuple that cannot be hashed
        return None


@functools.lru_cache(maxsize=MAX_SHAPES, typed=True)
def _cached(
    kernel: Codelet, blas: str | None, layouts: tuple[Layout, ...], /, **args: Any
) -> bytes | None:
    recorder = _recorded(kernel, blas, layouts, args)
    return None if recorder is None else recorder.packed


def routine_error(
    kernel: Codelet, blas: str | None, layouts: Sequence[Layout], args: Mapping[str, Any], info: int
) -> Exception | None:
    """The error of a call that gave this `info`, or None if the Python function must decide."""
    recorder = _recorded(kernel, blas, layouts, args)
    if recorder is None or recorder.failure is None:
        return None
    if info < 0:
        return ValueError(f"{kernel.name}: the library refused argument {-info}")
    return recorder.failure(info)
