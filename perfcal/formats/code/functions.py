"""Each entry and link of a model as a function, in whichever language `Syntax` spells.

The statements follow `perfcal_runtime.models.formula` step by step: a recorded shape, an empty
call, the polynomial, its corrections, the floor. They call only the helpers named in `HELPERS`,
which the template of each language defines.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args, get_type_hints

import jinja2

from perfcal.formats.code.names import Names, describe_variant, variant_suffix, word
from perfcal.units import format_fraction
from perfcal_runtime.models import Model
from perfcal_runtime.models.formula import SWITCHES, call_seconds, extents
from perfcal_runtime.models.schema import Correction, Entry, Factor, Link, Term

OPERATIONS = get_args(get_type_hints(Factor)["op"])
HELPERS = (*OPERATIONS, "min", "max", "fade", "factor", "lookup")
_LOCALS = ("seconds", "shape", "recorded", "point", "centres")


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """What differs between languages. The strings are for `str.format`."""

    keeps: Callable[[str], bool]  # whether a dimension's name is safe as a parameter's
    table: str  # name, values: constants
    vector: str  # name, values: computed in each call
    declare: str  # name, value
    assign: str  # name, value
    return_if: str  # condition, value
    result: str  # value


@dataclass(frozen=True, kw_only=True)
class Function:
    """A function that returns seconds."""

    name: str
    parameters: tuple[str, ...]
    remarks: tuple[str, ...]
    body: tuple[str, ...]
    entry: Entry | None = None
    alias: str | None = None  # the name without flags, which the main variant also has

    @property
    def unused(self) -> list[str]:
        """The parameters that the time does not depend on."""
        mentioned = set(re.findall(r"\w+", " ".join(self.body)))
        return [name for name in self.parameters if name not in mentioned]


def render(template: str, **values: object) -> str:
    """Fill one of the files in `formats/templates`. Users' text must be made safe beforehand."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("perfcal.formats"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(f"{template}.jinja").render(values)


def lay_out(model: Model, syntax: Syntax) -> list[Function]:
    """A function for each entry, then one for each link. Names are the same in each language."""
    names = Names(f"perfcal_{name}" for name in (*HELPERS, *_LOCALS))
    # Plain names are claimed first, so that no variant takes one that a kernel needs.
    mains = {}
    for kernel, device in dict.fromkeys((e.kernel, e.device) for e in model.file.entries):
        if cost := model.find(kernel, device, {}):
            mains[id(cost.entry)] = names.claim(kernel, device)
    functions = []
    for entry in model.file.entries:
        alias, suffix = mains.get(id(entry)), variant_suffix(entry)
        if alias and not word(suffix):
            name, alias = alias, None
        else:
            name = names.claim(entry.kernel, suffix, entry.device)
        functions.append(_entry_function(entry, name, alias, syntax))
    return functions + [_link_function(link, names, syntax) for link in model.file.links]


def _link_function(link: Link, names: Names, syntax: Syntax) -> Function:
    paging = "" if link.pinned else "pageable"
    return Function(
        name=names.claim("transfer", link.source, link.target, paging),
        parameters=("bytes",),
        remarks=(
            f"A copy from {link.source} to {link.target}{'' if link.pinned else ', not pinned'}.",
        ),
        body=(syntax.result.format(value=f"{link.latency!r} + bytes / {link.bandwidth!r}"),),
    )


def _entry_function(entry: Entry, name: str, alias: str | None, syntax: Syntax) -> Function:
    own = Names()
    parameters = {dim: dim if syntax.keeps(dim) else own.claim("dim", dim) for dim in entry.dims}
    statements = _statements(entry, parameters, syntax)
    return Function(
        name=name,
        alias=alias,
        entry=entry,
        parameters=tuple(parameters.values()),
        remarks=tuple(_remarks(entry)),
        body=tuple(line for statement in statements for line in statement.split("\n")),
    )


def _remarks(entry: Entry) -> Iterator[str]:
    title = " ".join(filter(None, [entry.kernel, describe_variant(entry.variant)]))
    bounds = ", ".join(f"{dim} {low}..{high}" for dim, (low, high) in entry.range.items())
    yield f"{title} on {entry.device} ({entry.source}), for {bounds or 'any call'}."
    if entry.error:
        median, p95 = format_fraction(entry.error.median), format_fraction(entry.error.p95)
        yield f"Error on unseen shapes: median {median}, 95th percentile {p95}."
    low, high = entry.interval
    yield f"90% of timings lie within {low:.3g} to {high:.3g} times the result."
    yield from (f"Warning: {warning}" for warning in entry.warnings)


def _statements(entry: Entry, names: Mapping[str, str], syntax: Syntax) -> Iterator[str]:
    seconds = "perfcal_seconds"
    if entry.exact and not entry.dims:
        yield syntax.result.format(value=repr(entry.exact[-1].seconds))
        return
    if entry.exact:
        rows = {each.shape: (*each.shape, each.seconds) for each in entry.exact}
        yield syntax.table.format(name="perfcal_recorded", values=_rows(rows.values()))
        yield syntax.vector.format(name="perfcal_shape", values=", ".join(names.values()))
        lookup = f"perfcal_lookup(perfcal_shape, {len(names)}, perfcal_recorded, {len(rows)})"
        yield syntax.declare.format(name=seconds, value=lookup)
        yield syntax.return_if.format(condition=f"{seconds} > 0", value=seconds)
    if sizes := [names[dim] for dim in extents(entry)]:
        empty = f"{_smallest(sizes)} <= 0"
        yield syntax.return_if.format(condition=empty, value=repr(call_seconds(entry)))
    polynomial = "\n    + ".join(_term(term, names) for term in entry.terms) or "0.0"
    store = syntax.assign if entry.exact else syntax.declare
    yield store.format(name=seconds, value=f"(\n    {polynomial}\n)")
    for index, correction in enumerate(entry.corrections):
        yield from _correction(correction, str(index or ""), names, syntax)
    yield syntax.result.format(value=f"perfcal_max({seconds}, {entry.floor!r})")


def _correction(
    correction: Correction, tag: str, names: Mapping[str, str], syntax: Syntax
) -> Iterator[str]:
    point, centres = f"perfcal_point{tag}", f"perfcal_centres{tag}"
    pairs = zip(correction.centres, correction.weights, strict=True)
    yield syntax.table.format(name=centres, values=_rows((*at, weight) for at, weight in pairs))
    features = ",\n    ".join(_term(feature, names) for feature in correction.features)
    yield syntax.vector.format(name=point, values=features)
    fades = [f"perfcal_fade({names[d]}, {lo}, {hi})" for d, (lo, hi) in correction.range.items()]
    sizes = f"{len(correction.features)}, {centres}, {len(correction.centres)}"
    factor = f"perfcal_factor({point}, {sizes},\n    {_smallest(fades or ['1.0'])})"
    yield syntax.assign.format(name="perfcal_seconds", value=f"perfcal_seconds * {factor}")


def _rows(rows: Iterable[Sequence[float]]) -> str:
    lines = (", ".join(repr(float(value)) for value in row) + "," for row in rows)
    return "\n".join(textwrap.fill(line, 92, initial_indent="    ") for line in lines)


def _smallest(values: Sequence[str]) -> str:
    first, *rest = values
    return f"perfcal_min({first}, {_smallest(rest)})" if rest else first


def _term(term: Term, names: Mapping[str, str]) -> str:
    return repr(float(term.coefficient)) + "".join(_factor(each, names) for each in term.factors)


def _factor(factor: Factor, names: Mapping[str, str]) -> str:
    sizes = [names[dim] for dim in factor.dims]
    value = " * ".join(sizes) if factor.op in SWITCHES else _smallest(sizes)
    if factor.op == "log":
        value = f"perfcal_log({value})"
    elif factor.op != "size":
        value = f"perfcal_{factor.op}({value}, {factor.block})"
    return f" {'*' if factor.power > 0 else '/'} {value}" * abs(factor.power)
