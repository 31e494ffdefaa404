"""From StarPU's symbols, buffers and footprints to kernels and shapes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from perfcal_runtime import kernels
from perfcal_runtime.errors import InputError

# The hash by which StarPU tells tasks of different shapes apart.
#
# It is a CRC with the Castagnoli polynomial, most significant bit first and with no inversion,
# which no library routine computes. Sizes may be arrays, so that many candidate shapes hash at
# once.

_POLYNOMIAL = 0x1EDC6F41
_WORD = 0xFFFFFFFF

MATRIX_INTERFACE = 0
#: The id of an application's first interface, such as Chameleon's tiles, up to StarPU 1.3.10.
TILE_INTERFACE = 9


class Buffer(NamedTuple):
    """A matrix of a task. `nx` is the contiguous dimension: the rows, in column-major order."""

    nx: Any
    ny: Any
    scratch: bool = False  # hashed as one column, with its length in bytes


def _byte_table() -> np.typing.NDArray[np.int64]:
    state = np.arange(256, dtype=np.int64) << 24
    for _ in range(8):
        state = ((state << 1) & _WORD) ^ (state >> 31) * _POLYNOMIAL
    return state


_TABLE = _byte_table()


def absorb(value: Any, state: Any) -> Any:
    """The state after the four bytes of `value`, least significant first."""
    for shift in (0, 8, 16, 24):
        state = ((state << 8) & _WORD) ^ _TABLE[((state >> 24) ^ (value >> shift)) & 0xFF]
    return state


def footprint(buffers: Iterable[Buffer], itemsize: int, interface: int = MATRIX_INTERFACE) -> Any:
    """The footprint of a task with these buffers, in order."""
    state = 0
    for nx, ny, scratch in buffers:
        if scratch:
            state = absorb(absorb(absorb(nx * ny * itemsize, 1), MATRIX_INTERFACE), state)
        else:
            state = absorb(absorb(absorb(nx, ny), interface), state)
    return state


def elements(buffers: Iterable[Buffer]) -> Any:
    return sum(buffer.nx * buffer.ny for buffer in buffers)


# Which kernel a StarPU symbol stands for, and which buffers its tasks have.

Variant = Mapping[str, str]
Dims = dict[str, Any]


@dataclass(frozen=True)
class BufferLayout:
    """The tasks of one family of kernels."""

    variant: Variant  # of a tiled Cholesky or QR factorisation
    buffers: Callable[..., list[Buffer]]  # (variant, **dims)
    #: Shapes with two free sizes, whose buffers grow linearly with the second.
    patterns: tuple[Callable[[Any, Any], Dims], ...]
    #: Changes of variant that show in the buffers, unless those are square.
    others: tuple[Variant, ...] = ()
    #: What the application's build adds to the variant, where that changes the buffers alone.
    builds: tuple[Variant, ...] = ({},)


def _operand(rows: Any, columns: Any, trans: str) -> Buffer:
    return Buffer(rows, columns) if trans == "N" else Buffer(columns, rows)


def _gemm(variant: Variant, m: Any, n: Any, k: Any) -> list[Buffer]:
    return [_operand(m, k, variant["transa"]), _operand(k, n, variant["transb"]), Buffer(m, n)]


def _triangular(variant: Variant, m: Any, n: Any) -> list[Buffer]:
    order = n if variant["side"] == "R" else m
    return [Buffer(order, order), Buffer(m, n)]


#: Chameleon's workspace for QR, by its size: with CUDA, in plain geqrf with CUDA, and without
#: CUDA in factorising and in applying Q. It changes the footprint, and not the time.
_WORKSPACE = "workspace"
_WORKSPACES: Mapping[str, Callable[[Any], Any]] = {
    "3*ib*nb": lambda ib: 3 * ib,
    "2*ib*nb": lambda ib: 2 * ib,
    "(ib+1)*nb": lambda ib: ib + 1,
    "ib*nb": lambda ib: ib,
}
_BUILDS = tuple({_WORKSPACE: name} for name in _WORKSPACES)


def _workspace(variant: Variant, ib: Any, nb: Any) -> Buffer:
    return Buffer(_WORKSPACES[variant.get(_WORKSPACE, "3*ib*nb")](ib), nb, scratch=True)


_TRIANGULAR = BufferLayout(
    {"side": "R", "uplo": "L", "transa": "T"},
    _triangular,
    (lambda x, y: {"m": y, "n": x}, lambda x, y: {"m": x, "n": y}),
    ({"side": "L"},),
)
_RANK_K = BufferLayout(
    {"uplo": "L", "trans": "N"},
    lambda variant, n, k: [_operand(n, k, variant["trans"]), Buffer(n, n)],
    (lambda x, y: {"n": x, "k": y},),
    ({"trans": "T"},),
)
_FACTOR = BufferLayout({"uplo": "L"}, lambda _, n: [Buffer(n, n)], ())

LAYOUTS: Mapping[str, BufferLayout] = {
    "gemm": BufferLayout(
        {"transa": "N", "transb": "T"},
        _gemm,
        (
            lambda x, y: {"m": x, "n": x, "k": y},
            lambda x, y: {"m": x, "n": y, "k": x},
            lambda x, y: {"m": y, "n": x, "k": x},
        ),
        tuple({"transa": a, "transb": b} for a in "NT" for b in "NT"),
    ),
    "trsm": _TRIANGULAR,
    "trmm": _TRIANGULAR,
    "syrk": _RANK_K,
    "herk": _RANK_K,
    "potrf": _FACTOR,
    "sytrf": _FACTOR,
    "getrf": BufferLayout(
        {},
        lambda _, m, n: [Buffer(m, n)],
        (lambda x, y: {"m": x, "n": y}, lambda x, y: {"m": y, "n": x}),
    ),
    "geqrt": BufferLayout(
        {},
        lambda variant, m, n, ib: [Buffer(m, n), Buffer(ib, n), _workspace(variant, ib, n)],
        (lambda x, y: {"m": x, "n": x, "ib": y},),
        builds=_BUILDS,
    ),
    "gemqrt": BufferLayout(
        {"side": "L"},
        lambda variant, m, n, k, ib: [
            Buffer(m, k),
            Buffer(ib, k),
            Buffer(m, n),
            _workspace(variant, ib, k),
        ],
        (
            lambda x, y: {"m": x, "n": x, "k": x, "ib": y},
            lambda x, y: {"m": x, "n": 1, "k": x, "ib": y},
        ),
        builds=_BUILDS,
    ),
    "tpqrt": BufferLayout(
        {},
        lambda variant, m, n, l, ib: [
            Buffer(n, n),
            Buffer(m, n),
            Buffer(ib, n),
            _workspace(variant, ib, n),
        ],
        (lambda x, y: {"m": x, "n": x, "l": 0, "ib": y},),
        builds=_BUILDS,
    ),
    "tpmqrt": BufferLayout(
        {"side": "L"},
        lambda variant, m, n, k, l, ib: [
            *(Buffer(m, k), Buffer(ib, k), Buffer(k, n), Buffer(m, n)),
            _workspace(variant, ib, k),
        ],
        (
            lambda x, y: {"m": x, "n": x, "k": x, "l": 0, "ib": y},
            lambda x, y: {"m": x, "n": 1, "k": x, "l": 0, "ib": y},
        ),
        builds=_BUILDS,
    ),
}


@dataclass(frozen=True)
class Symbol:
    """The name of a StarPU performance model, with what its tasks do."""

    name: str
    family: str
    precisions: str  # the letters that it may be in, the usual one first
    flags: Variant = field(default_factory=dict)  # where they differ from the layout's
    interfaces: tuple[int, ...] = (MATRIX_INTERFACE,)
    rank: int = 0  # among symbols that time the same call, the lowest is believed

    @property
    def layout(self) -> BufferLayout:
        return LAYOUTS[self.family]

    @property
    def variant(self) -> dict[str, str]:
        return {**self.layout.variant, **self.flags}


_ANY_INTERFACE = (MATRIX_INTERFACE, TILE_INTERFACE)
_NO_TRANSPOSE = {"transa": "N", "transb": "N"}

#: StarPU's Cholesky examples, by their names up to 1.3 and from 1.4. They use single precision.
CHOLESKY = tuple(
    Symbol(f"chol_model_{name}", family, "sd")
    for name, family in [
        *(("11", "potrf"), ("21", "trsm"), ("22", "gemm")),
        *((each, each) for each in ("potrf", "trsm", "syrk", "gemm")),
    ]
)
#: The symbol that also did the work of syrk.
GEMM_AS_SYRK = "chol_model_22"

_CHAMELEON_NAMES = {"gemqrt": ("ormqr", "unmqr")}
CHAMELEON = tuple(
    Symbol(
        letter + _CHAMELEON_NAMES.get(family, (family, family))[letter in "cz"],
        family,
        letter,
        interfaces=_ANY_INTERFACE,
    )
    for family in LAYOUTS
    for letter in "sdcz"
    # Chameleon's getrf has other buffers, and its sytrf does not pivot.
    if family not in ("getrf", "sytrf") and (family != "herk" or letter in "cz")
)

_UPPER = {"side": "R", "uplo": "U", "transa": "N", "diag": "U"}
_LOWER = {"side": "L", "uplo": "L", "transa": "N", "diag": "N"}
_LU_STEPS: list[tuple[tuple[str, str], str, Variant]] = [
    (("11", "getrf"), "getrf", {}),
    (("21", "trsm_ru"), "trsm", _UPPER),
    (("12", "trsm_ll"), "trsm", _LOWER),
    (("22", "gemm"), "gemm", _NO_TRANSPOSE),
]
_EXAMPLES = (
    *(
        Symbol(f"starpu_{letter}lu_lu_model_{name}", family, letter, flags, rank=1 + step)
        for letter in "sdcz"
        for step, (names, family, flags) in enumerate(_LU_STEPS)
        for name in names
    ),
    *(Symbol(f"starpu_{p}gemm_gemm", "gemm", p, _NO_TRANSPOSE, rank=5) for p in "sd"),
)
KNOWN: Mapping[str, Symbol] = {each.name: each for each in (*CHOLESKY, *CHAMELEON, *_EXAMPLES)}


def own_symbol(name: str, kernel: str, *, any_interface: bool) -> Symbol:
    """A user's symbol, whose tasks have the usual buffers of a built-in kernel."""
    if not re.fullmatch(r"[\w+-]+", name, re.ASCII):
        raise InputError(f"a symbol has letters, digits, _ and - only, unlike {name!r}; rename it")
    found = kernels.find(kernel.lower())
    if found is None or found.family not in LAYOUTS:
        raise InputError(
            f"the buffers of {kernel!r} are not known; for {name}, write a precision "
            f"and then one of {', '.join(LAYOUTS)}, as in {name}=dgemm"
        )
    interfaces = _ANY_INTERFACE if any_interface else (MATRIX_INTERFACE,)
    return Symbol(name, found.family, found.precision, interfaces=interfaces, rank=-1)


def itemsize(letter: str) -> int:
    return int(kernels.PRECISIONS[letter].itemsize)


def kernel_flops(kernel: str, variant: Variant, dims: Mapping[str, int]) -> float:
    codelet = kernels.get(kernel)
    flags = {flag: variant.get(flag, allowed[0]) for flag, allowed in codelet.flags.items()}
    return float(codelet.flops(**dims, **flags)) if codelet.flops else 0.0
