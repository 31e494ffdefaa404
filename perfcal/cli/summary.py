"""The closing tables of the commands that fit models: the entries, and a cluster's nodes."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from perfcal.cli.output import print_json, print_table
from perfcal.units import format_fraction

if TYPE_CHECKING:
    from perfcal.calibration.run import NodeResult
    from perfcal.fit.summary import Summary


_COLUMNS = ("kernel", "device", "shapes", "error", "error p95", "noise", "noise p95", "GFlop/s")
_ABOUT_THE_TABLE = ("noisy", "poor")
_MOST_NAMED = 4


def print_summaries(summaries: Sequence[Summary], as_json: bool) -> None:
    """Print the error, noise, rate and formula of each model. Warnings go to stderr."""
    labels = [_label(each, summaries) for each in summaries]
    pairs = list(zip(labels, summaries, strict=True))
    if as_json:
        print_json(summaries)
    elif summaries:
        print_table(_COLUMNS, [_row(label, each) for label, each in pairs])
        print("\nError is the median on shapes held out of the fit; noise, that between repeats.")
        print("\nTime in seconds, before any learned correction:")
        for label, each in pairs:
            print(f"  {label} on {each.device} = {_polynomial(each.formula)}")
    _print_warnings(pairs)


def _print_warnings(pairs: Sequence[tuple[str, Summary]]) -> None:
    """One line for each warning. Many that differ only in a figure of the table share a line."""
    by_kind: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for label, each in pairs:
        for warning, code in zip_longest(each.warnings, each.warning_codes):
            kind = code if code in _ABOUT_THE_TABLE else warning
            by_kind[kind].append((f"{label} on {each.device}", warning))
    for found in by_kind.values():
        if len(found) > _MOST_NAMED:
            (name, warning), is_same = found[0], len({text for _, text in found}) == 1
            joint = "and" if is_same else "and, likewise,"
            lines = {warning: [f"{name} {joint} {len(found) - 1} others"]}
        else:
            lines = {text: [name for name, own in found if own == text] for _, text in found}
        for warning, names in lines.items():
            print(f"warning: {', '.join(names)}: {warning}", file=sys.stderr)


def _polynomial(formula: str) -> str:
    polynomial, corrected, _ = formula.rpartition(") * correction(")
    return polynomial.removeprefix("(") if corrected else formula


def _label(summary: Summary, everything: Sequence[Summary]) -> str:
    """The kernel, with the flags that tell it from its other variants."""
    others = [each.variant for each in everything if each.kernel == summary.kernel]
    flags = [
        f"{flag}={value}"
        for flag, value in summary.variant.items()
        if any(other.get(flag) != value for other in others)
    ]
    return " ".join([summary.kernel, *flags])


def _row(label: str, each: Summary) -> tuple[object, ...]:
    fractions = each.median_error, each.p95_error, each.noise, each.p95_noise
    rate = "-" if each.gflops is None else f"{each.gflops:.{1 if each.gflops >= 1 else 3}f}"
    return label, each.device, each.shapes, *map(format_fraction, fractions), rate


def print_nodes(nodes: Sequence[NodeResult]) -> None:
    rows = [
        (
            each.name,
            each.host,
            ",".join(map(str, each.cpus)),
            each.device,
            each.samples,
            _state(each),
        )
        for each in nodes
    ]
    print()
    print_table(("node", "host", "CPUs", "class", "samples", "state"), rows)
    print()


def _state(node: NodeResult) -> str:
    slow = node.lag and f"SLOW: takes {node.lag:.0%} longer than its class"
    unfinished = node.problem and f"UNFINISHED: {node.problem}"
    return "; ".join(each for each in (slow, unfinished) if each) or "ok"
