"""`generated_model.h`: the 18 classic macros, then the full models as functions."""

from __future__ import annotations

from string import ascii_uppercase

import pandas as pd

from perfcal.fit.classic import ClassicFit, fit_classic
from perfcal.formats.code.functions import BLAS_DIMS, Function, Syntax, lay_out, render
from perfcal.formats.code.names import Names, c_comment, plain
from perfcal_runtime.models import Model
from perfcal_runtime.models.schema import Entry, Key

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


def format_header(model: Model, samples: pd.DataFrame) -> str:
    """The header's text. The classic macros are fitted to the samples here."""
    functions = lay_out(model, C)
    fits = fit_classic(model, samples)
    names = Names()
    gpus = [device for device in model.file.devices if device.is_accelerator]
    return render(
        "generated_model.h",
        comment=c_comment,
        hardware=[f"{d.name}: {d.hardware}" for d in model.file.devices if d.hardware],
        has_gpu=int(any(e.device == gpu.name for gpu in gpus for e in model.file.entries)),
        launches={
            names.claim("launch_seconds", gpu.name.lower()).upper(): gpu.launch_seconds
            for gpu in gpus
            if gpu.launch_seconds
        },
        groups=[_macros(fit, functions) for fit in fits],
        functions=functions,
        present=_presence_macros(functions),
    )


def _presence_macros(functions: list[Function]) -> list[str]:
    names = [name for each in functions for name in (each.name, each.alias) if name]
    macros = ("PERFCAL_HAS_" + name.removeprefix("perfcal_").upper() for name in names)
    return [macro for macro in dict.fromkeys(macros) if macro != "PERFCAL_HAS_GPU"]


def function_of(entry: Entry, functions: list[Function]) -> str:
    """The name of the entry's function, with its flags."""
    return next(f.name for f in functions if f.entry and Key.of(f.entry) == Key.of(entry))


def _macros(fit: ClassicFit, functions: list[Function]) -> str:
    prefix = fit.group.prefix
    values = zip(ascii_uppercase, fit.microseconds, strict=False)
    lines = [f"#define {prefix}_{letter} {value:.9e}" for letter, value in values]
    if fit.refit is None:
        remark = f"No {fit.group.family} was measured on this kind of device: never chosen."
        return "\n".join([c_comment(remark), *lines])
    entry = fit.refit.entry
    remarks = [f"{entry.kernel} on {entry.device}, {fit.refit.describe()}."]
    if fit.group.family == "trsm":
        remarks.append("This formula squares the wrong dimension and cannot fit well.")
    remarks.append(f"{function_of(entry, functions)}() is the accurate model.")
    kernel = f'#define PERFCAL_{prefix}_KERNEL "{plain(entry.kernel)}"'
    return "\n".join([c_comment(*remarks), *lines, kernel])
