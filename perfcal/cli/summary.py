"""What the commands that fit models print: the verdict, the entries and their warnings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import TYPE_CHECKING

from perfcal.cli.output import print_json, print_table, print_warnings
from perfcal.fit.summaries import Summary, summarise
from perfcal.fit.warning_kinds import failure_message, kind_of, warning_message
from perfcal.formats.code.header import macros_warning
from perfcal.formats.folder import header_fits
from perfcal.messages import by_kind, lines_of, merged_line
from perfcal.record.libraries import library_of
from perfcal.report.summary import verdict_sentence
from perfcal.report.totals import MINOR_SHARE
from perfcal.report.workload import read_workload
from perfcal.samples.series import kernel_title
from perfcal.units import counted, format_fraction
from perfcal_runtime.models.schema import Diagnostic, Key

if TYPE_CHECKING:
    from pathlib import Path

    from perfcal.calibration.campaign import Calibration, NodeResult
    from perfcal_runtime.models import Model

_COLUMNS = (
    "kernel",
    "device",
    "shapes",
    "error",
    "error p95",
    "noise floor",
    "floor p95",
    "GFlop/s",
)
_LEGEND = "Error is the median on unseen shapes. A perfect model would score the noise floor."
#: A terminal has 25 lines. Progress, the table's heading and its last line take the others.
_SUMMARY_LINES = 17
#: gemm, trsm, syrk and potrf in two precisions; and gemm in two precisions on two classes.
_MOST_ROWS, _LEAST_ROWS = 8, 4
_MOST_WARNINGS = 4


def print_calibration(model: Calibration, out: Path, *, as_json: bool, verbose: bool) -> None:
    """Print the result of `calibrate`. Unless `verbose`, a default one fits a terminal."""
    summaries = summarise(model.measured)
    failures = [
        failure_message(f"no new model of {Key.of(each)}", each.code, each.reason)
        for each in model.failed
    ]
    failed = lines_of(failures, verbose=verbose)
    warnings = [*failed, *_warnings(summaries, model, verbose)]
    if as_json:
        print_json(summaries)
        print_warnings(warnings)
        return
    head = [*_devices(model), verdict_sentence(model.file.entries, model.file.failures)]
    macros, biases = _macros(model)
    report = f", and {model.report}" if model.report else ""
    tail = [*macros, f"Wrote model.json, samples.csv and generated_model.h in {out}{report}"]
    warnings += biases
    said = warnings if verbose else warnings[: max(_MOST_WARNINGS, len(failed))]
    room = _SUMMARY_LINES - len(head) - len(tail) - len(said)
    rows = summaries if verbose else _main_rows(model, summaries, max(room, _LEAST_ROWS))

    print(*head, "", sep="\n")
    _print_models(rows, summaries, polynomials=verbose)
    hidden = {"more model": len(summaries) - len(rows), "more warning": len(warnings) - len(said)}
    if more := " and ".join(counted(count, noun) for noun, count in hidden.items() if count):
        print(f"Not shown: {more}. See --verbose, or the report.")
    if model.nodes:
        _print_nodes(model.nodes)
    print(*tail, sep="\n", flush=True)
    print_warnings(said)


def print_summaries(
    summaries: Sequence[Summary],
    model: Model,
    as_json: bool,
    *,
    polynomials: bool = True,
    verbose: bool = False,
) -> None:
    """Print the error, noise and rate of each model. Warnings go to stderr."""
    if as_json:
        print_json(summaries)
    elif summaries:
        _print_models(summaries, summaries, polynomials=polynomials)
    print_warnings(_warnings(summaries, model, verbose))


def _devices(model: Calibration) -> Iterator[str]:
    """The hardware and the library of each class that was measured."""
    measured = {entry.device for entry in model.measured}
    for device in model.file.devices:
        if device.name in measured:
            library = library_of(model, device.name) or "an unknown library"
            # A class that took turns with other libraries had all the cores in its turn.
            own = next(e.conditions for e in model.measured if e.device == device.name)
            timed = min(own.busy_workers or 1, len(own.cpus or ()))
            workers = counted(max(device.workers, timed), "worker")
            yield f"{device.name}: {workers} on {device.hardware}, with {library}"


def _macros(model: Model) -> tuple[list[str], list[str]]:
    """The lines that give the header's coefficients, and the warnings about them."""
    fits = [(fit, fit.refit) for fit in header_fits(model) if fit.refit is not None]
    formulas = {fit.group.family: fit.formula for fit, _ in fits}
    takes = " and ".join(f"{family} takes {formula}" for family, formula in formulas.items())
    lines, warnings = [f"In the header, {takes} microseconds:"] if fits else [], []
    for fit, refit in fits:
        macros = f"{fit.group.prefix}_A..{ascii_uppercase[len(fit.group.terms) - 1]}"
        values = ", ".join(f"{value:.3g}" for value in fit.microseconds)
        library = library_of(model, refit.entry.device) or refit.entry.device
        lines.append(
            f"  {macros} = {values}; {refit.entry.kernel} of {library}, {refit.describe()}"
        )
        if warning := macros_warning(fit):
            warnings.append(f"{macros}: {warning}")
    return lines, warnings


def _main_rows(model: Model, summaries: Sequence[Summary], room: int) -> Sequence[Summary]:
    """A workload's kernels by their share, or else the first ones, each in its first variant."""
    if len(summaries) <= _MOST_ROWS:
        return summaries
    shares = workload.shares if (workload := read_workload(model)) else {}
    ranked = [(shares.get(kernel_title(each.kernel, each.variant), 0), each) for each in summaries]
    if all(share for share, _ in ranked):
        ranked.sort(key=lambda pair: -pair[0])
        return [each for share, each in ranked if share >= MINOR_SHARE]
    first: dict[str, dict[str, Summary]] = defaultdict(dict)
    for each in summaries:
        first[each.kernel].setdefault(each.device, each)
    return [each for classes in first.values() for each in classes.values()][
        : min(room, _MOST_ROWS)
    ]


def _print_models(
    rows: Sequence[Summary], everything: Sequence[Summary], *, polynomials: bool
) -> None:
    print_table(_COLUMNS, [_row(_label(each, everything), each) for each in rows])
    if polynomials:
        print(f"\n{_LEGEND}\n\nTime in seconds, before any learned correction:")
        for each in rows:
            print(f"  {_label(each, everything)} on {each.device} = {_polynomial(each.formula)}")


def _warnings(summaries: Sequence[Summary], model: Model, verbose: bool) -> list[str]:
    """A line for each kind of warning or, if `verbose`, for each model that has it.

    The texts are those of the summaries, since a model keeps no text of an exception.
    """
    entries = {Key.of(entry): entry for entry in model.file.entries}
    names = {f"{_label(each, summaries)} on {each.device}": each for each in summaries}
    found = [
        (name, warning, entries[Key.make(each.kernel, each.device, each.variant)])
        for name, each in names.items()
        for warning in map(Diagnostic, each.warning_codes, each.warnings)
    ]
    found.sort(key=lambda one: kind_of(one[1]).rank)
    lines: list[str] = []
    for alike in by_kind(warning_message(*one) for one in found):
        device, text = names[alike[0].subject].device, alike[0].text
        whole_class = [(name, text) for name, each in names.items() if each.device == device]
        if verbose:
            lines += map(str, alike)
        elif len(alike) > 1 and {(each.subject, each.text) for each in alike} == set(whole_class):
            lines.append(f"every model on {device}: {text}")
        else:
            lines.append(merged_line(alike))
    return lines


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
    fractions = each.median_error, each.p95_error, each.noise_floor, each.p95_noise_floor
    rate = "-" if each.gflops is None else f"{each.gflops:.{1 if each.gflops >= 1 else 3}f}"
    return label, each.device, each.shapes, *map(format_fraction, fractions), rate


def _print_nodes(nodes: Sequence[NodeResult]) -> None:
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
