"""The classic `generated_model.h`: 18 macros in microseconds, whose formulas are implied."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from perfcal_runtime import kernels
from perfcal_runtime.devices.base import HOST
from perfcal_runtime.devices.cuda.kind import CUDA
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.formula import parse_monomial
from perfcal_runtime.models.schema import VERSION, Device, Entry, ModelFile, Term

MAX_BYTES = 64_000_000
MICROSECOND = 1e-6
#: StarPU's wrapper for PaStiX defines this before it includes the header.
WRAPPER_GUARD = "__STARPU_BLAS_WRAPPER_H__"
#: The constant, in the file's own unit, that keeps work away from a device that has no model.
NEVER_CHOSEN = 1e30

# Bare coefficients come with no range or spread, and negative ones can sum to less than nothing.
_ASSUMED_RANGE = (8, 4096)
_ASSUMED_INTERVAL = (0.5, 2.0)
_FLOOR = 1e-8


class MacroGroup(NamedTuple):
    """The macros `PREFIX_A`, `PREFIX_B`, ... and the terms that they multiply."""

    prefix: str
    family: str
    kind: str
    dims: tuple[str, ...]
    terms: tuple[str, ...]


_GEMM = ("m*n*k", "m*n", "n*k", "m", "n", "1")
#: The terms A*i*i*j + B*i + C, by what i is: the rows of a right-side solve, or its triangle.
_TRSM = {"rows": ("m^2*n", "m", "1"), "triangle": ("m*n^2", "n", "1")}


def macro_groups(trsm_order: str) -> tuple[MacroGroup, ...]:
    """The four groups, in the header's order."""
    if trsm_order not in _TRSM:
        raise InputError(f"the trsm order must be {' or '.join(_TRSM)}, not {trsm_order!r:.60}")
    return (
        MacroGroup("GEMM_CPU", "gemm", "cpu", ("m", "n", "k"), _GEMM),
        MacroGroup("GEMM_GPU", "gemm", CUDA.name, ("m", "n", "k"), _GEMM),
        MacroGroup("TRSM_GPU", "trsm", CUDA.name, ("m", "n"), _TRSM[trsm_order]),
        MacroGroup("TRSM_CPU", "trsm", "cpu", ("m", "n"), _TRSM[trsm_order]),
    )


_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"?|(/\*.*?(?:\*/|\Z)|//[^\n]*)', re.DOTALL)
_FOR_WRAPPER = re.compile(rf"^#ifdef {WRAPPER_GUARD}$.*?^#endif", re.DOTALL | re.MULTILINE)
_DEFINE = re.compile(r"[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+(\S.*)")
_NUMBER = re.compile(r"\(*([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)[fFlL]?\)*")


class Macros:
    """The plain `#define NAME value` lines of a C header. Nothing is evaluated."""

    def __init__(self, path: Path) -> None:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is above the limit of {MAX_BYTES // 10**6} MB for a header")
        self._path = path
        self._values: dict[str, list[tuple[int, str]]] = {}
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        text = _COMMENT.sub(lambda m: " " + "\n" * m[1].count("\n") if m[1] else m[0], text)
        text = _FOR_WRAPPER.sub(lambda m: "\n" * m[0].count("\n"), text)
        number = 1
        for line in re.split(r"(?<!\\)\n", text):
            if match := _DEFINE.match(line.replace("\\\n", " ")):
                self._values.setdefault(match[1], []).append((number, match[2].strip()))
            number += 1 + line.count("\n")

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def prefix_of(self, name: str) -> str:
        """What stands before this name in a macro's, such as `BOX_`. Empty if no macro ends so."""
        return next((m.removesuffix(name) for m in self._values if m.endswith(name)), "")

    def text(self, name: str, default: str) -> str:
        """The contents of a string macro."""
        return self._values[name][-1][1].strip('"') if name in self else default

    def coefficients(self, prefix: str, count: int) -> list[float] | None:
        """The values of `PREFIX_A`, ..., or None if the header has none or they only say never."""
        names = [f"{prefix}_{letter}" for letter in ascii_uppercase[:count]]
        if not any(name in self for name in names):
            return None
        values = [self._number(name) for name in names]
        return None if values[-1] == NEVER_CHOSEN else values

    def _number(self, name: str) -> float:
        if name not in self:
            raise InputError(f"{self._path}: {name} is missing; add a line `#define {name} VALUE`")
        lines: dict[float, int] = {}
        for line, text in self._values[name]:
            match = _NUMBER.fullmatch("".join(text.split()))
            if not match or abs(float(match[1])) > NEVER_CHOSEN:
                raise InputError(
                    f"{self._path}, line {line}: {name} is {text!r:.60}; "
                    "write a plain number, such as 9.6e-05"
                )
            lines[float(match[1])] = line
        if len(lines) > 1:
            places = " and ".join(map(str, lines.values()))
            raise InputError(f"{self._path}, lines {places}: {name} differs; keep one of them")
        return next(iter(lines))


def entry_of_coefficients(
    kernel: str, device: str, dims: Sequence[str], seconds: Mapping[str, float], source: str
) -> Entry:
    """An entry for a polynomial from elsewhere, given as the coefficient of each term."""
    low, high = _ASSUMED_RANGE
    return Entry(
        kernel=kernel,
        variant={},
        device=device,
        dims=tuple(dims),
        terms=tuple(
            Term(coefficient=value, factors=parse_monomial(term))
            for term, value in seconds.items()
            if value
        ),
        floor=_FLOOR,
        range=dict.fromkeys(dims, _ASSUMED_RANGE),
        interval=_ASSUMED_INTERVAL,
        source=source,
        built_in=kernels.find(kernel) is not None,
        warning_codes=("assumed-range",),
        warnings=(
            f"the source gives coefficients only: sizes {low} to {high} "
            "and an error within a factor of 2 are assumed",
        ),
    )


def file_of_entries(entries: Sequence[Entry], notes: Sequence[str] = ()) -> ModelFile:
    """A model whose source names its devices and tells nothing more about the machine."""
    devices = []
    gpus = 0
    for name in dict.fromkeys(entry.device for entry in entries):
        if name.casefold().startswith((CUDA.name, "gpu")):
            devices.append(Device(name=name, kind=CUDA.name, workers=1, memories=(f"cuda{gpus}",)))
            gpus += 1
        else:
            devices.append(Device(name=name, kind="cpu", workers=1, memories=(HOST,)))
    return ModelFile(
        version=VERSION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        fingerprint=Fingerprint(),
        devices=tuple(devices),
        links=(),
        entries=tuple(entries),
        notes=tuple(notes),
    )


def read_classic_header(path: Path) -> ModelFile:
    """The gemm and trsm models of the 18 macros, in single precision unless the header says."""
    macros = Macros(path)
    entries = []
    # `export --prefix` puts its name before the classic macros, and in place of PERFCAL.
    own = macros.prefix_of("TRSM_ORDER") or "PERFCAL_"
    classic = own if f"{own}GEMM_CPU_A" in macros else ""
    trsm_order = macros.text(f"{own}TRSM_ORDER", "rows")
    for group in macro_groups(trsm_order):
        values = macros.coefficients(classic + group.prefix, len(group.terms))
        if values is not None:
            kernel = macros.text(f"{own}{group.prefix}_KERNEL", f"s{group.family}")
            seconds = {t: v * MICROSECOND for t, v in zip(group.terms, values, strict=True)}
            entries.append(
                entry_of_coefficients(kernel, group.kind, group.dims, seconds, "classic header")
            )
    if not entries:
        raise InputError(
            f"{path} holds no model in macros such as GEMM_CPU_A; give the calibration's folder, "
            "or convert a PaStiX perf.h with `perfcal import`"
        )
    note = "Read from the 18 classic macros alone."
    if trsm_order == "rows":
        note += " Their trsm formula squares the wrong dimension."
    return file_of_entries(entries, [note])
