"""Each entry and link of a model as a function, in whichever language `Syntax` spells.

The statements follow `perfcal_runtime.models.formula` step by step: a recorded shape, an empty
call, the polynomial, its corrections and trees, the floor. They call only the helpers named in
`HELPERS`, which the template of each language defines.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import NamedTuple, get_args, get_type_hints

import jinja2
import numpy as np

from perfcal.formats.code.identifiers import (
    PREFIX,
    Names,
    describe_variant,
    prefixed,
    variant_suffix,
    word,
)
from perfcal.units import format_fraction
from perfcal_runtime.models import Model
from perfcal_runtime.models.batch import is_batched
from perfcal_runtime.models.formula import SWITCHES, call_seconds, extents
from perfcal_runtime.models.region import SpanLimit, follows_from_range, limits_of, widening
from perfcal_runtime.models.schema import (
    BATCH,
    Boosting,
    Correction,
    Entry,
    Exact,
    Factor,
    Feature,
    Key,
    Link,
    Range,
    Term,
)

OPERATIONS = get_args(get_type_hints(Factor)["op"])
HELPERS = (*OPERATIONS, "min", "max", "fade", "factor", "lookup", "wave", "trees")
_LOCALS = ("seconds", "shape", "recorded", "point", "centres", "result", "model")
_TREE_LOCALS = ("features", "tested", "limits", "leaves")
_SECONDS, _ONE = "perfcal_seconds", "1.0"
#: Any other name might be a keyword, or a macro of the including code or of its headers.
BLAS_DIMS = ("m", "n", "k", "l", "ib")


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """What differs between languages. The strings with fields are for `str.format`."""

    keeps: Callable[[str], bool]  # whether a dimension's name is safe as a parameter's
    vector: str  # name, values: computed in each call
    declare: str  # name, value
    assign: str  # name, value
    return_if: str  # condition, value
    result: str  # value
    conjunction: str
    truth: str
    longest_name: int = 1000
    ignores_case: bool = False


class ConstantArray(NamedTuple):
    """An array of constants."""

    name: str
    values: Sequence[float]
    whole: bool = False

    @property
    def lines(self) -> list[str]:
        texts, count = list(map(repr, self.values)), 16 if self.whole else 6
        return [",".join(texts[at : at + count]) + "," for at in range(0, len(texts), count)]


@dataclass(frozen=True, kw_only=True)
class Function:
    """A function that returns seconds or, if it `is_test`, true or false."""

    name: str
    parameters: tuple[str, ...]
    remarks: tuple[str, ...]
    statements: Sequence[str]
    tables: Sequence[ConstantArray] = ()
    variables: Mapping[str, int] = field(default_factory=dict)  # lengths; 0 for a number
    entry: Entry | None = None  # set for the function that is an entry's whole model
    alias: str | None = None  # the name without flags, which the main variant also has
    is_test: bool = False

    @property
    def body(self) -> list[str]:
        return [line for statement in self.statements for line in statement.split("\n")]

    @property
    def unused(self) -> list[str]:
        """The parameters that the result does not depend on."""
        mentioned = set(re.findall(r"\w+", " ".join(self.statements)))
        return [name for name in self.parameters if name not in mentioned]


def render(template: str, prefix: str = PREFIX, **values: object) -> str:
    """Fill one of the files in `formats/templates`. Users' text must be made safe beforehand."""
    source = files("perfcal.formats").joinpath(f"templates/{template}.jinja").read_text("utf-8")
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.from_string(prefixed(source, prefix)).render(values)


def lay_out(model: Model, syntax: Syntax, prefix: str = PREFIX) -> list[Function]:
    """The functions of each entry, then one for each link."""
    keeps = syntax.keeps
    syntax = replace(
        syntax,
        keeps=lambda dim: keeps(dim) and not dim.lower().startswith(f"{prefix.lower()}_"),
        longest_name=syntax.longest_name - len(prefix) + len(PREFIX),
    )
    taken = [f"perfcal_{name}" for name in (*HELPERS, *_LOCALS, *_TREE_LOCALS)]
    names = Names(taken, longest=syntax.longest_name, ignores_case=syntax.ignores_case)
    # Plain names are claimed first, so that no variant takes one that a kernel needs.
    mains = {}
    for kernel, device in dict.fromkeys((e.kernel, e.device) for e in model.file.entries):
        if cost := model.find(kernel, device, {}):
            mains[id(cost.entry)] = names.claim(kernel, device)
    named = []
    for entry in model.file.entries:
        alias, suffix = mains.get(id(entry)), variant_suffix(entry)
        if alias and not word(suffix):
            name, alias = alias, None
        else:
            name = names.claim(entry.kernel, suffix, entry.device)
        named.append((entry, name, alias))
    functions = [f for each in named for f in _entry_functions(*each, names, syntax)]
    functions += [_link_function(link, names, syntax) for link in model.file.links]
    return [_with_prefix(function, prefix) for function in functions]


def _with_prefix(function: Function, prefix: str) -> Function:
    def named(code: str) -> str:
        return prefixed(code, prefix)

    return replace(
        function,
        name=named(function.name),
        alias=function.alias and named(function.alias),
        parameters=tuple(map(named, function.parameters)),
        statements=list(map(named, function.statements)),
        tables=[table._replace(name=named(table.name)) for table in function.tables],
        variables={named(name): size for name, size in function.variables.items()},
    )


def function_of(entry: Entry, functions: Sequence[Function]) -> str:
    """The name of the entry's function, with its flags."""
    return next(f.name for f in functions if f.entry and Key.of(f.entry) == Key.of(entry))


def _link_function(link: Link, names: Names, syntax: Syntax) -> Function:
    paging = "" if link.pinned else "pageable"
    return Function(
        name=names.claim("transfer", link.source, link.target, paging),
        parameters=("bytes",),
        remarks=(
            f"A copy from {link.source} to {link.target}{'' if link.pinned else ', not pinned'}.",
        ),
        statements=(syntax.result.format(value=f"{link.latency!r} + bytes / {link.bandwidth!r}"),),
    )


def _entry_functions(
    entry: Entry, name: str, alias: str | None, names: Names, syntax: Syntax
) -> Iterator[Function]:
    """The whole model, its polynomial and the test of its range. These take no batch."""
    own = Names(longest=syntax.longest_name, ignores_case=syntax.ignores_case)
    sizes = {dim: dim if syntax.keeps(dim) else own.claim("dim", dim) for dim in entry.dims}
    whole = _Body(entry, sizes, syntax).model()

    def function(suffix: str, body: _Body, *remarks: str) -> Function:
        def suffixed(base: str) -> str:
            return names.claim(base.removeprefix("perfcal_"), suffix) if suffix else base

        return Function(
            name=suffixed(name),
            alias=alias and suffixed(alias),
            entry=entry if body is whole else None,
            parameters=tuple(size for size in body.sizes.values() if size != _ONE),
            remarks=remarks,
            statements=body.statements,
            tables=body.tables,
            variables=body.variables,
            is_test=suffix == "in_range",
        )

    if is_batched(entry):
        batched = function("batched", whole, *_remarks(entry))
        yield batched
        sizes = sizes | {BATCH: _ONE}
        single = _Body(entry, sizes, syntax).result(f"{batched.name}({', '.join(sizes.values())})")
        yield function("", single, "One product.")
    else:
        yield function("", whole, *_remarks(entry))
    yield function("poly", _Body(entry, sizes, syntax).polynomial(), "The polynomial alone.")
    test = _Body(entry, sizes, syntax).range_test()
    yield function("in_range", test, "Whether such sizes, work and proportions were measured.")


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


class _Body:
    """The statements of one function. `sizes` holds the expression for each dimension."""

    def __init__(self, entry: Entry, sizes: Mapping[str, str], syntax: Syntax) -> None:
        self.sizes = sizes
        self.statements: list[str] = []
        self.tables: list[ConstantArray] = []
        self.variables: dict[str, int] = {}
        self._entry = entry
        self._syntax = syntax

    def result(self, value: str) -> _Body:
        self.statements.append(self._syntax.result.format(value=value))
        return self

    def model(self) -> _Body:
        entry = self._entry
        if entry.exact and not entry.dims:
            return self.result(_real(entry.exact[-1].seconds))
        if entry.exact:
            self._look_up(entry.exact, _SECONDS)
        self._add_terms()
        for index, correction in enumerate(entry.corrections):
            self._correct(correction, str(index or ""))
        if entry.boosting:
            self._boost(entry.boosting)
        return self.result(f"perfcal_max({_SECONDS}, {_real(entry.floor)})")

    def polynomial(self) -> _Body:
        self._add_terms()
        return self.result(f"perfcal_max({_SECONDS}, {_real(self._entry.floor)})")

    def range_test(self) -> _Body:
        """The rule of `perfcal_runtime.models.region`."""
        entry = self._entry
        if outlying := _outlying(entry):
            self._look_up(outlying, self._syntax.truth)
        tests = [
            self._between(self.sizes[dim], _real(low), _real(high))
            for dim, (low, high) in entry.range.items()
        ]
        for limit in limits_of(entry):
            if not follows_from_range(limit, entry):
                tests.append(self._within(limit))
        joined = f"{self._syntax.conjunction.rstrip()}\n    ".join(tests)
        return self.result(f"(\n    {joined}\n)" if tests else self._syntax.truth)

    def _within(self, limit: SpanLimit) -> str:
        """The test of one limit. Its divisors change sides, since a size may be zero."""
        factors = limit.span.factors
        above = tuple(f for f in factors if f.power > 0)
        below = tuple(Factor(dims=f.dims, power=-f.power) for f in factors if f.power < 0)
        value = _term(Term(coefficient=1, factors=above), self.sizes).removeprefix("1.0 * ")
        low, high = (
            _term(Term(coefficient=end, factors=below), self.sizes)
            for end in (limit.low, limit.high)
        )
        return self._between(value, low, high)

    def _between(self, value: str, low: str, high: str) -> str:
        return f"{value} >= {low}{self._syntax.conjunction}{value} <= {high}"

    def _store(self, value: str) -> None:
        form = self._syntax.assign if _SECONDS in self.variables else self._syntax.declare
        self.variables[_SECONDS] = 0
        self.statements.append(form.format(name=_SECONDS, value=value))

    def _vector(self, name: str, values: Sequence[str]) -> None:
        self.variables[name] = len(values)
        self.statements.append(self._syntax.vector.format(name=name, values=",\n    ".join(values)))

    def _return_if(self, condition: str, value: str) -> None:
        self.statements.append(self._syntax.return_if.format(condition=condition, value=value))

    def _look_up(self, exact: Sequence[Exact], result: str) -> None:
        rows = {each.shape: (*each.shape, each.seconds) for each in exact}
        self.tables.append(
            ConstantArray("perfcal_recorded", [float(x) for r in rows.values() for x in r])
        )
        self._vector("perfcal_shape", list(self.sizes.values()))
        self._store(
            f"perfcal_lookup(perfcal_shape, {len(self.sizes)}, perfcal_recorded, {len(rows)})"
        )
        self._return_if(f"{_SECONDS} > 0", result)

    def _add_terms(self) -> None:
        entry = self._entry
        if sizes := [self.sizes[dim] for dim in extents(entry)]:
            self._return_if(f"{_smallest(sizes)} <= 0", _real(call_seconds(entry)))
        terms = "\n    + ".join(_term(term, self.sizes) for term in entry.terms) or "0.0"
        self._store(f"(\n    {terms.replace('+ -', '- ')}\n)")

    def _fade(self, bounds: Range) -> str:
        fades = [
            f"perfcal_fade({self.sizes[dim]}, {_real(low)}, {_real(high)})"
            for dim, (low, high) in bounds.items()
        ]
        return _smallest(fades or [_ONE])

    def _correct(self, correction: Correction, tag: str) -> None:
        point, centres = f"perfcal_point{tag}", f"perfcal_centres{tag}"
        pairs = zip(correction.centres, correction.weights, strict=True)
        self.tables.append(ConstantArray(centres, [float(x) for at, w in pairs for x in (*at, w)]))
        self._vector(point, [_term(feature, self.sizes) for feature in correction.features])
        layout = f"{len(correction.features)}, {centres}, {len(correction.centres)}"
        fade = self._fade(correction.range)
        self._store(f"{_SECONDS} * perfcal_factor({point}, {layout},\n    {fade})")

    def _boost(self, boosting: Boosting) -> None:
        trees = boosting.trees
        self.tables += [
            ConstantArray(
                "perfcal_tested", [x for tree in trees for x in tree.features], whole=True
            ),
            ConstantArray("perfcal_limits", [float(x) for tree in trees for x in tree.thresholds]),
            ConstantArray("perfcal_leaves", [x for tree in trees for x in tree.leaves], whole=True),
        ]
        self._vector("perfcal_features", [_feature(f, self.sizes) for f in boosting.features])
        arrays = ", ".join(f"perfcal_{name}" for name in _TREE_LOCALS)
        unit = f"{_real(boosting.unit)} * {self._fade(self._entry.range)}"
        layout = f"{len(trees)}, {len(trees[0].features)}"
        self._store(f"{_SECONDS} * perfcal_trees({arrays},\n    {layout}, {unit})")


def _outlying(entry: Entry) -> list[Exact]:
    """The recorded shapes that count as measured although they lie outside the region."""
    if not entry.exact or not entry.dims:
        return []
    columns = np.array([each.shape for each in entry.exact], dtype=float).T
    wider = widening(entry, limits_of(entry), dict(zip(entry.dims, columns, strict=True)))
    return list(itertools.compress(entry.exact, wider[:, 1] > 1))


def _real(number: float) -> str:
    return repr(float(number))


def _feature(feature: Feature, names: Mapping[str, str]) -> str:
    value = _term(feature, names)
    return f"perfcal_wave({value}, {_real(feature.wave)})" if feature.wave else value


def _smallest(values: Sequence[str]) -> str:
    first, *rest = values
    return f"perfcal_min({first}, {_smallest(rest)})" if rest else first


def _term(term: Term | Feature, names: Mapping[str, str]) -> str:
    return repr(float(term.coefficient)) + "".join(_factor(each, names) for each in term.factors)


def _factor(factor: Factor, names: Mapping[str, str]) -> str:
    sizes = [names[dim] for dim in factor.dims]
    value = " * ".join(sizes) if factor.op in SWITCHES else _smallest(sizes)
    if factor.op == "log":
        value = f"perfcal_log({value})"
    elif factor.op != "size":
        value = f"perfcal_{factor.op}({value}, {_real(factor.block)})"
    return f" {'*' if factor.power > 0 else '/'} {value}" * abs(factor.power)
