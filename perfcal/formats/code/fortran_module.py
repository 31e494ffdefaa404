"""`generated_model.f90`: the full models as a Fortran 2008 module."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator

from perfcal.formats.code.functions import BLAS_DIMS, Function, Syntax, lay_out, render
from perfcal.formats.code.names import wrapped
from perfcal_runtime.models import Model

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


def format_fortran(model: Model) -> str:
    functions = lay_out(model, FORTRAN)
    return render(
        "generated_model.f90",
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
        name = f"table{index}_{table.name.removeprefix('perfcal_')}"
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
            own = f"table{index}_{table.name.removeprefix('perfcal_')}"
            statement = re.sub(rf"\b{table.name}\b", own, statement)
        lines = (
            statement.split("\n") if statement.startswith("if (") else [" ".join(statement.split())]
        )
        yield from map(_continued, lines)
