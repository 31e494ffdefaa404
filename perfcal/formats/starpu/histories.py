"""From StarPU's history entries to model entries: exact times, and a polynomial between them.

A symbol does not tell variants apart, so each kernel gets one entry with every shape that any
symbol timed. Where two symbols of different variants timed one shape, as the Cholesky and LU
examples do, the second variant gets an entry of its own as well.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import pandas as pd

from perfcal.fit.entries import fit_entries
from perfcal.fit.latency_bound import with_lower_terms
from perfcal.formats.starpu.codelet_file import CUDA, StarpuWorker
from perfcal.formats.starpu.dimensions import RecoveredCall
from perfcal.formats.starpu.symbols import GEMM_AS_SYRK, Symbol, Variant, kernel_flops
from perfcal.messages import Remarks
from perfcal.units import format_seconds
from perfcal_runtime import kernels
from perfcal_runtime.codelets import IMPLEMENTATION_FLAG
from perfcal_runtime.models.formula import Formula, parse_monomial
from perfcal_runtime.models.schema import Diagnostic, Entry, Exact, Term, with_warnings
from perfcal_runtime.records import MAX_SIZE

Z90 = 1.645  # standard deviations that hold 90% of a normal distribution
#: A worker is named where its times differ from its class's by the first factor, and left out of
#: the class's times by the second.
_SLOW_WORKER, _DISAGREEMENT = 1.3, 2.0


@dataclass(frozen=True, kw_only=True)
class HistoryTiming:
    """A history entry whose call is known."""

    path: Path
    line: int
    symbol: Symbol
    call: RecoveredCall
    device: str
    worker: StarpuWorker
    implementation: int
    seconds: float
    deviation: float
    count: int

    def shape(self, variant: Variant) -> tuple[int, ...]:
        """The dimensions, with m and n exchanged for a variant of the other side."""
        dims = self.call.dims
        if self.call.variant.get("side") != variant.get("side"):
            dims = {**dims, "m": dims["n"], "n": dims["m"]}
        return tuple(dims[dim] for dim in kernels.get(self.call.kernel).dims)


def fit_histories(
    timings: Sequence[HistoryTiming], left_out: Remarks, suspect: Remarks
) -> tuple[list[Entry], pd.DataFrame]:
    """The entries, and a sample for each of their shapes."""
    groups: dict[tuple[str, str, int], list[HistoryTiming]] = defaultdict(list)
    for each in sorted([*timings, *_syrk_from_gemm(timings)], key=lambda t: t.symbol.rank):
        groups[each.call.kernel, each.device, each.implementation].append(each)
    agreeing = [_agreeing(timed, suspect) for timed in groups.values()]
    fitted = []
    for group in agreeing:
        gemm_rate = _gemm_rate(agreeing, group[0])
        believed, shadowed = _one_symbol_a_shape(group)
        fitted.append(_entry(believed, gemm_rate))
        for variant in {tuple(each.symbol.variant.items()): None for each in shadowed}:
            own = [each for each in group if each.symbol.variant == dict(variant)]
            if dict(variant) != group[0].symbol.variant:
                own, lost = _one_symbol_a_shape(own)
                fitted.append(_entry(own, gemm_rate))
            else:
                lost = [each for each in shadowed if each.symbol.variant == dict(variant)]
            for each in lost:
                cause = "another symbol times the same call; import this file alone to use it"
                left_out.add(each.path, cause, each.line)
    samples = pd.concat([rows for _, rows in fitted], ignore_index=True)
    return [entry for entry, _ in fitted], samples


def _gemm_rate(groups: Sequence[Sequence[HistoryTiming]], like: HistoryTiming) -> float:
    """The best flops per second of gemm on that device class and in that precision, or 0."""
    gemm = f"{kernels.get(like.call.kernel).precision}gemm", like.device
    timings = (
        each for group in groups for each in group if (each.call.kernel, each.device) == gemm
    )
    return max((kernel_flops(*each.call) / each.seconds for each in timings), default=0.0)


def _syrk_from_gemm(timings: Sequence[HistoryTiming]) -> Iterator[HistoryTiming]:
    """Up to StarPU 1.3, its Cholesky example updates the diagonal tiles with a full gemm."""
    timed = {(each.call.kernel, each.device) for each in timings}
    for each in timings:
        kernel, dims = f"{kernels.get(each.call.kernel).precision}syrk", each.call.dims
        stands_in = each.symbol.name == GEMM_AS_SYRK and each.symbol.family == "gemm"
        if stands_in and (kernel, each.device) not in timed and dims["m"] == dims["n"]:
            symbol = replace(each.symbol, family="syrk")
            call = RecoveredCall(kernel, symbol.variant, {"n": dims["n"], "k": dims["k"]})
            yield replace(each, symbol=symbol, call=call)


def _one_symbol_a_shape(
    group: Sequence[HistoryTiming],
) -> tuple[list[HistoryTiming], list[HistoryTiming]]:
    """The timings of the first symbol that has each shape, and those that say something else."""
    variant = group[0].symbol.variant
    first: dict[tuple[int, ...], Symbol] = {}
    said = set()
    believed, shadowed = [], []
    for each in group:
        shape = each.shape(variant)
        if first.setdefault(shape, each.symbol) == each.symbol:
            believed.append(each)
            said.add((shape, each.seconds))
        elif (shape, each.seconds) not in said:
            shadowed.append(each)
    return believed, shadowed


def _agreeing(group: Sequence[HistoryTiming], suspect: Remarks) -> list[HistoryTiming]:
    """The timings that agree with most samples of their shape. The other workers are named."""
    alike: dict[object, list[HistoryTiming]] = defaultdict(list)
    for each in group:
        alike[each.symbol.name, *each.call.dims.values()].append(each)
    left_out: set[int] = set()  # by id, since a timing holds dictionaries
    ratios: dict[tuple[Path, str, int], list[tuple[float, int]]] = defaultdict(list)
    for same in alike.values():
        usual = _median_sample(same)
        others = [each for each in same if not _is_near(each.seconds / usual)]
        if others:
            left_out.update(map(id, others))
            lines = [each.line for each in others]
            suspect.add(others[0].path, _disagreement(others, same, usual), *lines)
        for each in same:
            if id(each) not in left_out:
                worker = each.path, each.device, each.worker.id
                ratios[worker].append((each.seconds / usual, each.line))
    for (path, device, number), own in ratios.items():
        ratio = statistics.median(ratio for ratio, _ in own)
        if max(ratio, 1 / ratio) > _SLOW_WORKER:
            pace = "slower" if ratio > 1 else "quicker"
            cause = f"{device} device {number} is {pace} than the others that it is pooled with"
            suspect.add(path, cause, *(line for _, line in own))
    return [each for each in group if id(each) not in left_out]


def _is_near(ratio: float) -> bool:
    return max(ratio, 1 / ratio) <= _DISAGREEMENT


def _median_sample(timings: Sequence[HistoryTiming]) -> float:
    """The median of the workers' means, each counted once for each of its samples."""
    ordered = sorted(timings, key=lambda each: each.seconds)
    counts = list(itertools.accumulate(each.count for each in ordered))
    return ordered[bisect.bisect_left(counts, counts[-1] / 2)].seconds


def _disagreement(
    others: Sequence[HistoryTiming], same: Sequence[HistoryTiming], usual: float
) -> str:
    noun = "GPU" if others[0].worker.type == CUDA else "CPU"
    numbers = ", ".join(str(each.worker.id) for each in others)
    subject = f"{noun}s {numbers} disagree" if len(others) > 1 else f"{noun} {numbers} disagrees"
    theirs = sum(each.count for each in others)
    rest = sum(each.count for each in same) - theirs
    return (
        f"{subject} with the others: {format_seconds(_median_sample(others))} in {theirs:,} "
        f"samples, against {format_seconds(usual)} in {rest:,}. Only the latter are used"
    )


def _pooled(shape: tuple[int, ...], timings: Sequence[HistoryTiming]) -> Exact:
    """One record for the same shape on several workers."""
    count = sum(each.count for each in timings)
    mean = sum(each.count / count * each.seconds for each in timings)
    variance = sum(t.count / count * (t.deviation**2 + (t.seconds - mean) ** 2) for t in timings)
    deviation = math.sqrt(variance)
    return Exact(shape=shape, seconds=mean, deviation=deviation, count=min(count, MAX_SIZE))


def _entry(timings: Sequence[HistoryTiming], gemm_rate: float) -> tuple[Entry, pd.DataFrame]:
    first = timings[0]
    kernel, variant = first.call.kernel, first.symbol.variant
    by_shape: dict[tuple[int, ...], list[HistoryTiming]] = defaultdict(list)
    for each in timings:
        by_shape[each.shape(variant)].append(each)
    exact = tuple(_pooled(shape, by_shape[shape]) for shape in sorted(by_shape))
    if first.implementation:
        variant[IMPLEMENTATION_FLAG] = str(first.implementation)
    dims = kernels.get(kernel).dims
    rows = pd.DataFrame(
        {"kernel": kernel, "device": first.device, **dict(zip(dims, each.shape, strict=True))}
        | variant
        | {"time_s": each.seconds, "deviation_s": each.deviation, "calls": each.count}
        for each in exact
    )
    (entry,) = fit_entries(rows)
    if len(exact) == 2 or not any(term.factors for term in entry.terms):
        # So few shapes can look like a constant, or like any one term.
        entry = msgspec.structs.replace(entry, terms=_physical_terms(first.symbol, rows, exact))
    elif gemm_rate and first.worker.type == CUDA:
        flops = [
            kernel_flops(kernel, variant, dict(zip(dims, e.shape, strict=True))) for e in exact
        ]
        entry = with_lower_terms(entry, exact, flops, gemm_rate)
    if first.symbol.name == GEMM_AS_SYRK and first.symbol.family == "syrk":
        remark = f"gemm's times stand in, since {GEMM_AS_SYRK} did the work of both"
        entry = with_warnings(entry, [Diagnostic("stand-in", remark)])
    names = ", ".join(dict.fromkeys(each.symbol.name for each in timings))
    described = msgspec.structs.replace(
        entry,
        exact=exact,
        interval=_interval(entry, exact),
        source=f"StarPU {names}",
    )
    return described, rows


def _physical_terms(symbol: Symbol, rows: pd.DataFrame, exact: Sequence[Exact]) -> tuple[Term, ...]:
    """A time for each flop and one for each entry of the operands, and no constant.

    The second explains a call with one right-hand column, which only streams its matrix.
    """
    from scipy.optimize import nnls

    largest = max(exact, key=lambda each: math.prod(size + 1 for size in each.shape))
    (by_flops,) = fit_entries(rows.iloc[[exact.index(largest)]])
    operands = symbol.layout.buffers(symbol.variant, **{dim: dim for dim in by_flops.dims})
    by_entries = tuple(
        Term(coefficient=1.0, factors=parse_monomial(f"{each.nx}*{each.ny}"))
        for each in operands
        if not each.scratch
    )
    parts = by_flops.terms, by_entries
    formulas = [Formula(msgspec.structs.replace(by_flops, terms=terms)) for terms in parts]
    shares = [[f.scalar(tuple(map(float, e.shape))) / e.seconds for f in formulas] for e in exact]
    weights, _ = nnls(shares, [1.0] * len(exact))
    return tuple(
        msgspec.structs.replace(term, coefficient=term.coefficient * float(weight))
        for terms, weight in zip(parts, weights, strict=True)
        for term in terms
        if weight > 0
    )


def _interval(entry: Entry, exact: Sequence[Exact]) -> tuple[float, float]:
    """Between recorded shapes, both the spread of single tasks and the formula's error count."""
    formula = Formula(entry)
    spread = statistics.median(each.deviation / each.seconds for each in exact)
    misses = [math.log(formula.scalar(tuple(map(float, e.shape))) / e.seconds) for e in exact]
    high = 1 + Z90 * math.hypot(spread, statistics.median(map(abs, misses)))
    return min(entry.interval[0], 1 / high), max(entry.interval[1], high)
