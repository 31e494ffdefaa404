"""The full models as a Fortran module and as a Python module."""

from __future__ import annotations

import itertools
import keyword
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perfcal.formats.code.functions import BLAS_DIMS, Function, Syntax, lay_out, render
from perfcal.formats.code.identifiers import PREFIX, wrapped
from perfcal.formats.subject import provenance
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG
from perfcal_runtime.models import Model
from perfcal_runtime.models.model import (
    STAND_IN_WIDENING,
    Cost,
    builtin_flags,
    takes_batch,
)
from perfcal_runtime.models.region import DIMENSION_POWER, limits_of
from perfcal_runtime.models.schema import NUMBER_TYPES, TYPE_FLAG, Entry

# `generated_model.f90`: the full models as a Fortran 2008 module.

FORTRAN = Syntax(
    keeps=BLAS_DIMS.__contains__,
    declare="{name} = {value}",
    assign="{name} = {value}",
    vector="{name} = [{values}]",
    return_if="if ({condition}) then\n    perfcal_result = {value}\n    return\nend if",
    result="perfcal_result = {value}",
    conjunction=" .and. ",
    truth=".true.",
    longest_name=63,
    ignores_case=True,
)

_REAL = re.compile(r"(?<![\w.])(\d+\.\d+|\d+(?=e))(?:e([-+]?\d+))?")
_WIDTH = 110  # the standard allows 132
_VALUES_A_STATEMENT = 200  # the standard allows 255 continuation lines


def format_fortran(model: Model, prefix: str = PREFIX) -> str:
    functions = lay_out(model, FORTRAN, prefix)
    return render(
        "generated_model.f90",
        prefix,
        provenance=provenance(model),
        wrapped=wrapped,
        continued=_continued,
        functions=functions,
        data=[line for at, each in enumerate(functions) for line in _data(at, each)],
        statements=_statements,
    )


def _continued(statement: str) -> str:
    """The statement in double precision, on lines of a length that every compiler takes."""
    text = _REAL.sub(lambda match: f"{match[1]}d{match[2] or 0}", statement)
    lines = textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return " &\n            ".join(lines)


def _data(index: int, function: Function) -> Iterator[str]:
    """A function's tables as the module's data, since a constant array cannot be that long."""
    for table in function.tables:
        name = f"table{index}_{table.name.rpartition('_')[2]}"
        kind = "integer" if table.whole else "double precision"
        yield f"{kind}, private :: {name}({len(table.values)})"
        for start in range(0, len(table.values), _VALUES_A_STATEMENT):
            part = table.values[start : start + _VALUES_A_STATEMENT]
            values = ", ".join(map(repr, part))
            yield _continued(f"data {name}({start + 1}:{start + len(part)}) / {values} /")


def _statements(index: int, function: Function) -> Iterator[str]:
    for name, size in function.variables.items():
        yield f"double precision :: {name}" + (f"({size})" if size else "")
    for name in function.unused:
        yield f"if ({name} < 0) continue"
    for statement in function.statements:
        for table in function.tables:
            own = f"table{index}_{table.name.rpartition('_')[2]}"
            statement = re.sub(rf"\b{table.name}\b", own, statement)
        lines = (
            statement.split("\n") if statement.startswith("if (") else [" ".join(statement.split())]
        )
        yield from map(_continued, lines)


# `generated_model.py`: the full models as a module that needs only the standard library.

_MAX_CHOICES = 1024  # combinations of flags; past that, only measured ones are listed
_EMPTY_IS_A_VALUE = (IMPLEMENTATION_FLAG, TYPE_FLAG)


def _is_safe(name: str) -> bool:
    reserved = keyword.iskeyword(name) or name.startswith(("perfcal_", "__"))
    return name.isascii() and name.isidentifier() and not reserved


PYTHON = Syntax(
    keeps=_is_safe,
    vector="{name} = [{values}]",
    declare="{name} = {value}",
    assign="{name} = {value}",
    return_if="if {condition}:\n    return {value}",
    result="return {value}",
    conjunction=" and ",
    truth="True",
)


class _VariantTable(NamedTuple):
    """Which function serves each variant, decided here so that the module needs no search."""

    key: tuple[str, str]
    main: dict[str, str]
    choices: list[tuple[tuple[str, ...], str, tuple[str, ...], bool]]


def format_module(model: Model, prefix: str = PREFIX) -> str:
    functions = lay_out(model, PYTHON, prefix)
    keys = dict.fromkeys((entry.kernel, entry.device) for entry in model.file.entries)
    return render(
        "generated_model.py",
        prefix,
        provenance=provenance(model),
        wrapped=wrapped,
        literal=ascii,
        functions=functions,
        spreads={each.name: _spread(each.entry) for each in functions if each.entry},
        kernels=[_kernel(model, key, functions) for key in keys],
        batched=sorted({kernel for kernel, _ in keys if takes_batch(kernel)}),
        dimension_power=DIMENSION_POWER,
        stand_in_widening=STAND_IN_WIDENING,
    )


def _spread(entry: Entry) -> object:
    cost, recorded = Cost(entry), {}
    for exact in entry.exact:
        seconds, low, high, _ = cost.estimate(dict(zip(entry.dims, exact.shape, strict=True)))
        recorded[exact.shape] = (low / seconds, high / seconds)
    bands = [(band.start, band.interval) for band in entry.bands] or [(0, entry.interval)]
    limits = [
        ([(tuple(map(entry.dims.index, f.dims)), f.power) for f in span.factors], *rest)
        for span, *rest in limits_of(entry)
    ]
    return tuple(entry.range[dim] for dim in entry.dims), limits, bands, recorded


def _kernel(model: Model, key: tuple[str, str], functions: Sequence[Function]) -> _VariantTable:
    own = [f for f in functions if f.entry and (f.entry.kernel, f.entry.device) == key]
    entries = [each.entry for each in own if each.entry]
    main = model.find(*key, {})
    assert main is not None
    flags = dict.fromkeys([*builtin_flags(key[0]), *(f for e in entries for f in e.variant)])
    defaults = {flag: main.entry.variant.get(flag, "") for flag in flags}
    choices = []
    for values in _variants(key[0], defaults, entries):
        given = zip(flags, values, strict=True)
        cost = model.find(*key, {f: v for f, v in given if v or f in _EMPTY_IS_A_VALUE})
        assert cost is not None
        name = next(each.name for each in own if each.entry is cost.entry)
        choices.append((values, name, tuple(cost.dims), cost.stands_in))
    return _VariantTable(key, defaults, choices)


def _variants(
    kernel: str, defaults: dict[str, str], entries: Sequence[Entry]
) -> Iterator[tuple[str, ...]]:
    measured = [tuple(e.variant.get(f, main) for f, main in defaults.items()) for e in entries]
    known = {TYPE_FLAG: ("", *NUMBER_TYPES) if takes_batch(kernel) else (), **builtin_flags(kernel)}
    allowed = [
        dict.fromkeys([main, *known.get(flag, ()), *(m[i] for m in measured)])
        for i, (flag, main) in enumerate(defaults.items())
    ]
    few = math.prod(map(len, allowed)) <= _MAX_CHOICES
    yield from itertools.product(*allowed) if few else measured
