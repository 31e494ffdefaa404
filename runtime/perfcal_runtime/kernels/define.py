"""What the definitions of built-in kernels share: flags, layouts and the making of a codelet."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.linalg import LinAlgError

from perfcal_runtime.codelets import SCRATCH, Codelet, Function, Mode, OperandSpec, Shape
from perfcal_runtime.devices import KINDS
from perfcal_runtime.devices.base import Array, BlasBackend
from perfcal_runtime.devices.kinds import current_backend
from perfcal_runtime.devices.routines import (
    PRECISIONS,
    DType,
    LayoutError,
    leading_dimension,
    split_name,
)
from perfcal_runtime.devices.signatures import DIMENSIONS, argument_names, routine_name
from perfcal_runtime.errors import InputError
from perfcal_runtime.kernels.checks import random_operands

#: Restates a call on row-major operands, given their transposes, as `(operands, args)`.
Mirror = Callable[..., tuple[Sequence[Array], Mapping[str, Any]]]
PIVOT = np.dtype(np.int32)
BLOCK = 64  # twice LAPACK's usual block, so that no library falls back to its unblocked code
NO_CONVERGENCE = "the iteration did not converge"
_INTEGER_BYTES = 8  # room for a library of either width


@dataclass(frozen=True)
class Precision:
    letter: str
    dtype: DType

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def real_dtype(self) -> DType:
        return PRECISIONS[{"c": "s", "z": "d"}.get(self.letter, self.letter)]

    def random(self, *shapes: tuple[Any, ...]) -> list[OperandSpec]:
        """Operands of this type that may hold any small values."""
        return [OperandSpec(shape, self.dtype) for shape in shapes]

    @property
    def adjoint(self) -> str:
        """The flag for the conjugate transpose."""
        return "C" if self.is_complex else "T"

    @property
    def weight(self) -> int:
        """Real operations in one multiply-add, over the two of real arithmetic."""
        return 4 if self.is_complex else 1

    def transposes(self, name: str, main: str) -> Flag:
        """A flag that takes N, T and C."""
        others = "NTC".replace(main, "")
        return self.flag(name, main + (others if self.is_complex else others.replace("C", "")))

    def flag(self, name: str, letters: str) -> Flag:
        """A flag that takes these letters, the main one first. For reals, C means T."""
        if not self.is_complex and "T" in letters:
            return Flag(name, letters, C="T")
        return Flag(name, letters)


class Flag(dict[str, bytes]):
    """Each accepted spelling of a flag, and the letter that BLAS gets for it.

    `synonyms` are further letters, each with the one that it stands for.
    """

    def __init__(self, name: str, letters: str, **synonyms: str) -> None:
        self.name = name
        self.letters = letters
        for letter in (*letters, *synonyms):
            self[letter] = self[letter.lower()] = synonyms.get(letter, letter).encode()

    def __missing__(self, value: object) -> NoReturn:
        raise InputError(f"{self.name} must be one of {', '.join(self.letters)}, not {value!r}")


UPLO = Flag("uplo", "LU")
DIAG = Flag("diag", "NU")
OTHER_TRIANGLE = {b"L": "U", b"U": "L"}


def shape_error(name: str, rule: str, *shapes: Shape) -> InputError:
    """The error for operands whose shapes break a kernel's rule."""
    return InputError(
        f"{name}: operands of shapes {', '.join(map(str, shapes))} do not fit: {rule}"
    )


def require_work(name: str, work: Shape, size: int) -> None:
    if not work or math.prod(work) < size:
        raise InputError(f"{name}: work has shape {work}, but needs at least {size} elements")


def locate_work(backend: BlasBackend, work: Array, dtype: DType) -> int:
    """The address of a workspace, which is used as one run of elements."""
    if not work.flags.f_contiguous:
        raise LayoutError
    return backend.locate(work, dtype, True)[0]


def define(
    name: str,
    function: Function,
    modes: Sequence[Mode],
    *,
    dims: str,
    flags: Sequence[Flag] = (),
    beta: bool = False,
    operands: Callable[..., Sequence[OperandSpec]],
    mirror: Mirror | None = None,
    **description: Any,
) -> Codelet:
    """The codelet of a function that works on column-major operands.

    `description` holds further fields of `Codelet`.
    """
    values = {flag.name: tuple(flag.letters) for flag in flags}
    defaults: dict[str, Any] = {
        "routine": name,
        "valid": _any_size,
        "inputs": functools.partial(random_operands, operands),
    }
    precision, family = split_name(name)
    made = Codelet(
        name=name,
        family=family,
        operands=operands,
        precision=precision,
        modes=tuple(modes),
        dims=tuple(dims.split()),
        flags=values | ({"beta": ("1", "0")} if beta else {}),
        spellings={text: letter.decode() for flag in flags for text, letter in flag.items()},
        **defaults | description,
    )
    for kind in KINDS.values():
        if kind.families is None or family in kind.families:
            made.implement(kind.name)(_for_any_layout(function, modes, mirror))
    made.native = _for_any_layout(function, modes, mirror)
    return made


def _any_size(**values: Any) -> bool:
    return all(isinstance(value, str) or value >= 0 for value in values.values())


def _for_any_layout(function: Function, modes: Sequence[Mode], mirror: Mirror | None) -> Function:
    @functools.wraps(function)
    def run(*operands: Array, **args: Any) -> object:
        try:
            return function(*operands, **args)
        except LayoutError:
            pass  # a kernel locates every operand before it changes any
        if mirror is not None and all(_is_column_major(each.T) for each in operands):
            mirrored, flags = mirror(*[each.T for each in operands], **args)
            return function(*mirrored, **args | dict(flags))
        backend = current_backend()
        copies = [
            each if _is_usable(each, mode) else backend.packed(each)
            for each, mode in zip(operands, modes, strict=True)
        ]
        for operand, mode in zip(operands, modes, strict=True):
            if mode.writes and not getattr(operand.flags, "writeable", True):
                raise ValueError("an operand that the kernel writes is read-only")
        function(*copies, **args)
        for operand, copy, mode in zip(operands, copies, modes, strict=True):
            if mode.writes and copy is not operand:
                operand[...] = copy
        return None

    return run


def _is_usable(array: Array, mode: Mode) -> bool:
    return _is_column_major(array) and (mode is not Mode.SCRATCH or array.flags.f_contiguous)


def _is_column_major(array: Array) -> bool:
    try:
        leading_dimension(array.shape, array.strides, array.dtype.itemsize)
    except LayoutError:
        return False
    return bool(getattr(array.flags, "aligned", True))


class Workspace(NamedTuple):
    """The lengths of LAPACK's work, rwork and iwork, which a kernel cuts from its one `work`.

    unused: the lengths of results that the kernel does not return. They lie behind iwork, and
        their elements are integers or reals.
    """

    work: Any
    rwork: Any = 0
    iwork: Any = 0
    unused: Mapping[str, Any] = {}

    def offsets(self, precision: Precision) -> tuple[Any, Any, Any]:
        """In bytes: where rwork and iwork start, and where all ends."""
        rwork = self.work * precision.dtype.itemsize
        iwork = rwork + self.rwork * precision.real_dtype.itemsize
        return rwork, iwork, iwork + (self.iwork + sum(self.unused.values()) + 1) * _INTEGER_BYTES

    def operand(self, precision: Precision) -> OperandSpec:
        length = self.offsets(precision)[-1] // precision.dtype.itemsize + 1
        return OperandSpec((length,), precision.dtype, "workspace")

    def arguments(self, precision: Precision, address: int) -> dict[str, int]:
        rwork, iwork, _ = (address + int(offset) for offset in self.offsets(precision))
        starts = {"work": address, "rwork": rwork, "iwork": iwork + -iwork % _INTEGER_BYTES}
        end = starts["iwork"] + int(self.iwork) * _INTEGER_BYTES
        for name, length in self.unused.items():
            starts[name], end = end, end + int(length) * _INTEGER_BYTES
        lengths = {"lwork": self.work, "lrwork": self.rwork, "liwork": self.iwork}
        return starts | {name: int(length) for name, length in lengths.items()}


def from_signature(
    precision: Precision,
    family: str,
    modes: Mapping[str, Mode],
    *,
    rule: str,
    sizes: Callable[..., Shape],
    operands: Callable[..., Sequence[OperandSpec]],
    terms: Sequence[str] | Callable[..., Sequence[str]],
    flags: Sequence[Flag] = (),
    workspace: Callable[..., Workspace] | None = None,
    scalars: Mapping[str, float] = {},
    fixed: Callable[..., Mapping[str, Any]] | None = None,
    failure: str = "",
    **description: Any,
) -> Codelet:
    """The codelet of a routine. Its alpha and beta default to 1.

    modes: the operands, by their names in the signature. `result` takes a function's value.
    rule: what their shapes must be, for messages.
    sizes: `(*shapes, **flags)` reads the dimensions off shapes that may be wrong.
    terms: the leading terms of the time, or `(**flags)` that gives them.
    workspace: `(**dims, **flags)`, for a routine that has one. It adds a last operand, `work`.
    scalars: further numbers that a caller may give, with their defaults.
    fixed: `(**dims, **flags)` gives the arguments that a caller does not choose.
    failure: what a positive `info` means.
    """
    name = routine_name(precision.letter, family)
    arguments = [each.removeprefix("real_") for each in argument_names(family, precision.letter)]
    dims = [dim for dim in DIMENSIONS if dim in arguments or (dim == "k" and "found" in arguments)]
    scalars = {scalar: 1 for scalar in ("alpha", "beta") if scalar in arguments} | {**scalars}
    modes = {**modes, "work": SCRATCH} if workspace else modes
    pivoting = next((operand for operand in ("ipiv", "jpvt") if operand in modes), None)

    def all_operands(**call: Any) -> list[OperandSpec]:
        call = letters(call) | {dim: call[dim] for dim in dims}
        work = [workspace(**call).operand(precision)] if workspace else []
        return [*operands(**call), *work]

    def letters(args: Mapping[str, Any]) -> dict[str, Any]:
        return {flag.name: flag[args.get(flag.name, flag.letters[0])].decode() for flag in flags}

    def checked_sizes(*shapes: Shape, **args: Any) -> Shape:
        try:
            found = dict(zip(dims, sizes(*shapes, **letters(args)), strict=True))
        except InputError:
            raise
        except (IndexError, ValueError):
            raise shape_error(name, rule, *shapes) from None
        needed = [spec.shape for spec in all_operands(**args | found)]
        exact = len(modes) - bool(workspace)
        is_valid = made.valid is not None and made.valid(**found, **letters(args))
        if not is_valid or len(shapes) != len(modes) or list(shapes[:exact]) != needed[:exact]:
            raise shape_error(name, rule, *shapes)
        if workspace:
            require_work(name, shapes[-1], needed[-1][0])
        return tuple(found.values())

    def run(*arrays: Array, **args: Any) -> None:
        if unknown := args.keys() - scalars.keys() - made.flags.keys():
            raise TypeError(f"{name} has no argument {unknown.pop()!r}")
        shapes = [array.shape for array in arrays]
        call = letters(args) | dict(zip(dims, checked_sizes(*shapes, **args), strict=True))
        values: dict[str, Any] = {"info": failed, **scalars, **args, **call}
        values |= {flag: letter.encode() for flag, letter in letters(args).items()}
        values |= fixed(**call) if fixed else {}
        backend = current_backend()
        named = dict(zip(modes, arrays, strict=True))
        for (operand, mode), spec in zip(modes.items(), all_operands(**call), strict=True):
            # A vector's increment is the leading dimension of a matrix that has it as its one row.
            stride = f"inc{operand}" if f"inc{operand}" in arguments else f"ld{operand}"
            array = named[operand][None] if stride.startswith("inc") else named[operand]
            values[operand], values[stride] = backend.locate(array, spec.dtype, mode.writes)
        if workspace:
            address = locate_work(backend, named["work"], precision.dtype)
            values |= workspace(**call).arguments(precision, address)
        if pivoting:
            pivots = _library_pivots(name, backend, named[pivoting], modes[pivoting])
            values[pivoting] = backend.locate(pivots, backend.pivot_dtype)[0]
        result = backend.routines[name](*[values[each] for each in arguments])
        if pivoting and modes[pivoting].writes:
            named[pivoting][...] = pivots
        if "result" in named:
            named["result"][0] = result

    def failed(info: int) -> Exception:
        return LinAlgError(f"{name}: {failure.format(index=info - 1)}")

    made = define(
        name,
        run,
        tuple(modes.values()),
        dims=" ".join(dims),
        flags=flags,
        beta="beta" in scalars,
        sizes=checked_sizes,
        operands=all_operands,
        terms=lambda **args: terms(**letters(args)) if callable(terms) else terms,
        **description,
    )
    return made


def _library_pivots(name: str, backend: BlasBackend, ipiv: Array, mode: Mode) -> Array:
    """The pivots in the library's integers. LAPACK would follow a wrong one out of the matrix."""
    if not mode.reads:  # geqp3 would take any other value to fix a column's place
        return np.zeros(len(ipiv), backend.pivot_dtype)
    if not ((ipiv >= 1) & (ipiv <= len(ipiv))).all():
        raise InputError(f"{name}: each pivot must be from 1 to {len(ipiv)}, as getrf leaves them")
    return ipiv.astype(backend.pivot_dtype, copy=False)
