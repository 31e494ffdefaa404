"""`generated_model.h`: the 18 classic macros, then the full models as C functions."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

import msgspec

from perfcal.fit.classic import PRECISIONS, ClassicFit, fit_classic
from perfcal.formats.code.functions import BLAS_DIMS, Function, Syntax, function_of, lay_out, render
from perfcal.formats.code.identifiers import PREFIX, Names, c_comment, plain, prefixed
from perfcal.formats.subject import Subject, provenance
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model
from perfcal_runtime.models.classic import WRAPPER_GUARD, Macros, macro_groups
from perfcal_runtime.publishing import FileKind

C = Syntax(
    keeps=BLAS_DIMS.__contains__,
    vector="const double {name}[] = {{{values}}};",
    declare="double {name} = {value};",
    assign="{name} = {value};",
    return_if="if ({condition}) return {value};",
    result="return {value};",
    conjunction=" && ",
    truth="1",
)
HEADER_FILE = FileKind("a header", rb"/\* Cost models written by perfcal\.")
TRSM_ORDER = "triangle"
#: Leaves room for a kernel's name within Fortran's 63 characters.
_LONGEST_PREFIX = 24
_NO_DIGEST = "0x00000000u"
_OPTIONS_START, _OPTIONS_END = "/* Export options: ", " */"


class HeaderOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options of `export` that a header was written with."""

    device: str | None = None
    precision: str | None = None
    shapes: bool = False
    trsm_order: str = TRSM_ORDER
    prefix: str | None = None


class CHeader(NamedTuple):
    text: str
    fits: list[ClassicFit]


def checked_prefix(prefix: str) -> str:
    name = prefix.rstrip("_")
    if not re.fullmatch(r"[A-Za-z](?:_?[A-Za-z0-9])*", name) or len(name) > _LONGEST_PREFIX:
        raise InputError(
            f"--prefix must be up to {_LONGEST_PREFIX} letters, digits and single underscores, "
            f"with a letter first, such as node1, not {prefix!r:.60}"
        )
    return name


def classic_fits(subject: Subject, trsm_order: str) -> list[ClassicFit]:
    return fit_classic(subject.chosen, subject.precisions(PRECISIONS), subject.calls, trsm_order)


def make_header(subject: Subject, trsm_order: str | None, prefix: str | None) -> CHeader:
    """With a `prefix`, even with perfcal's own, the classic macros start with it too."""
    options = HeaderOptions(
        device=subject.device,
        precision=subject.precision,
        shapes=subject.has_shapes,
        trsm_order=trsm_order or TRSM_ORDER,
        prefix=prefix,
    )
    model, own, names = subject.model, prefix or PREFIX, Names()
    fits, functions = classic_fits(subject, options.trsm_order), lay_out(model, C, own)
    groups = [_macros(fit, functions, prefix) for fit in fits]
    gpus = [device for device in model.file.devices if device.is_accelerator]
    text = render(
        "generated_model.h",
        own,
        comment=c_comment,
        provenance=[*provenance(model), *(f"WARNING: {each}." for each in subject.warnings)],
        options=_format_options(options),
        digest=_NO_DIGEST,
        has_gpu=int(any(e.device == gpu.name for gpu in gpus for e in model.file.entries)),
        launches={
            prefixed(names.claim("launch_seconds", gpu.name.lower()), own).upper(): seconds
            for gpu in gpus
            if (seconds := gpu.launch_seconds)
        },
        groups=groups,
        trsm_order=options.trsm_order,
        wrapper_guard=WRAPPER_GUARD,
        for_wrapper={} if prefix else dict(_for_wrapper(fits, functions)),
        functions=functions,
        present=_presence_macros(functions, own),
    )
    return CHeader(text.replace(_NO_DIGEST, _digest(text)), fits)


def _digest(text: str) -> str:
    """The include guard's value, which tells a header from another and from an edited one."""
    return f"0x{zlib.crc32(text.encode()):08x}u"


def is_edited(path: Path) -> bool:
    """Whether someone has changed a header that perfcal wrote. Earlier releases' do not show it."""
    text = path.read_text("utf-8", "replace") if path.is_file() else ""
    stated = re.search(r"_GENERATED_MODEL_H (0x\w+)", text)
    return stated is not None and stated[1] != _digest(text.replace(stated[1], _NO_DIGEST))


def _format_options(options: HeaderOptions) -> str:
    """A comment of one line. A slash in a class's name could end it, so that is escaped."""
    text = json.dumps(msgspec.to_builtins(options)).replace("/", r"\u002f")
    return _OPTIONS_START + text + _OPTIONS_END


def read_options(path: Path, model: Model) -> HeaderOptions:
    """The options with which perfcal wrote this header of the model, or else the defaults."""
    if not (path.is_file() and HEADER_FILE.matches(path) and path.stat().st_size):
        return HeaderOptions()
    with path.open(encoding="utf-8", errors="replace") as lines:
        line = next((each for each in lines if each.startswith(_OPTIONS_START)), None)
    if line is None:
        return _options_in_macros(Macros(path), model)
    text = line.strip().removeprefix(_OPTIONS_START).removesuffix(_OPTIONS_END)
    try:
        options = msgspec.json.decode(text, type=HeaderOptions)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: its options are damaged ({error}); remove the file") from error
    return msgspec.structs.replace(
        options, prefix=options.prefix and checked_prefix(options.prefix)
    )


def _options_in_macros(macros: Macros, model: Model) -> HeaderOptions:
    """A header of format 3 or earlier lists no options, but its macros show these two."""
    letter = macros.text("PERFCAL_GEMM_CPU_KERNEL", "")[:1]
    kernels = {entry.kernel for entry in model.file.entries}
    measured = [each for each in PRECISIONS if f"{each}gemm" in kernels]
    return HeaderOptions(
        precision=letter if letter in measured[1:] else None,
        trsm_order=macros.text("PERFCAL_TRSM_ORDER", "rows"),
    )


def _presence_macros(functions: Sequence[Function], prefix: str) -> list[str]:
    names = [name for each in functions for name in (each.name, each.alias) if name]
    macros = (f"{prefix}_HAS{name.removeprefix(prefix)}".upper() for name in names)
    return [macro for macro in dict.fromkeys(macros) if macro != f"{prefix}_HAS_GPU".upper()]


def describe_macros(fit: ClassicFit) -> str:
    """Which kernel a group of macros describes, and how well."""
    if fit.refit is None:
        return f"no {fit.group.family} was measured on this kind of device: never chosen"
    return f"{fit.refit.entry.kernel} on {fit.refit.entry.device}, {fit.refit.describe()}"


def macros_warning(fit: ClassicFit) -> str | None:
    """Where a group of macros is far off, and what to do about it."""
    if fit.refit is None or not fit.refit.warning:
        return None
    if fit.group in macro_groups("rows") and fit.group.family == "trsm":
        advice = "it squares the wrong dimension, so export with --trsm-order triangle"
    else:
        advice = "call the header's functions, or fit it to fewer calls with --shapes"
    return f"{fit.refit.warning}; {advice}"


def _macros(fit: ClassicFit, functions: Sequence[Function], prefix: str | None) -> str:
    name = f"{prefix.upper()}_{fit.group.prefix}" if prefix else fit.group.prefix
    values = zip(ascii_uppercase, fit.microseconds, strict=False)
    lines = [f"#define {name}_{letter} {value:.9e}" for letter, value in values]
    remarks = [f"{describe_macros(fit)}."]
    if warning := macros_warning(fit):
        remarks.append(f"WARNING: {warning}.")
    if fit.refit is not None:
        remarks.append(f"{function_of(fit.refit.entry, functions)}() is the accurate model.")
        kernel = f"{prefix or PREFIX}_{fit.group.prefix}_KERNEL".upper()
        lines.append(f'#define {kernel} "{plain(fit.refit.entry.kernel)}"')
    return "\n".join([c_comment(*remarks), *lines])


def _for_wrapper(
    fits: Sequence[ClassicFit], functions: Sequence[Function]
) -> Iterator[tuple[str, str]]:
    """The trsm macros in StarPU's wrapper, where a triangle of order ny tops nx rows in all."""
    sizes = {"m": "(double)nx - (double)ny", "n": "(double)ny"}
    for fit in fits:
        if fit.group.family == "trsm" and fit.refit is not None:
            arguments = ", ".join(sizes[dim] for dim in fit.refit.cost.dims)
            call = f"(1e6 * {function_of(fit.refit.entry, functions)}({arguments}))"
            for letter, value in zip("ABC", ("0.0", "0.0", call), strict=True):
                yield f"{fit.group.prefix}_{letter}", value
