"""Totals in words and tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from perfcal.prediction.totals import KernelTotal, Total
from perfcal.report.summary import TextTable
from perfcal.units import format_seconds

_MOST_NAMED = 8
_UNKNOWN = "unknown"
#: Fewer callers than this change a time too little to need a remark.
_SEVERAL = 1.05
#: Kernels with less of a workload cannot change a decision, so short output gives them one row.
MINOR_SHARE = 0.01


def share_text(share: float) -> str:
    """A share that is neither none nor all is never rounded to either."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}".replace(".0%", "%")


def shares_text(shares: Mapping[str, float]) -> str:
    named = [f"{name} ({share_text(share)})" for name, share in shares.items()]
    more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
    return ", ".join(named[:_MOST_NAMED]) + more


def tables(totals: Sequence[Total], *, verbose: bool = True) -> list[TextTable]:
    """Unless `verbose`, the minor kernels share a row."""
    totals = _attainable(totals)
    return [table for table in (_by_kernel(totals, verbose), _in_all(totals)) if table.rows]


def _attainable(totals: Sequence[Total]) -> list[Total]:
    """Without a `best` that shares the calls among CPU classes: a program runs on one."""
    gpus = {each.device for each in totals if each.transfers == "not counted"}
    return [
        total
        for total in totals
        if sum(share > 0 for name, share in (total.placement or {}).items() if name not in gpus) < 2
    ]


def _by_kernel(totals: Sequence[Total], verbose: bool) -> TextTable:
    seconds = [{each.kernel: each.seconds for each in total.kernels} for total in totals]
    kernels = {each.kernel: each for total in totals for each in total.kernels}

    def is_minor(kernel: KernelTotal) -> bool:
        # A kernel that was cheap when it was recorded may be what makes another class slow.
        cheap = all(
            own.get(kernel.kernel, 0) < MINOR_SHARE * sum(own.values()) for own in seconds if own
        )
        return cheap and (kernel.recorded_seconds is None or kernel.share < MINOR_SHARE)

    def row(name: str, some: Sequence[KernelTotal]) -> list[str]:
        recorded = [each.recorded_seconds for each in some]
        predicted = ([own.get(each.kernel) for each in some] for own in seconds)
        calls = sum(each.calls for each in some)
        return [name, f"{calls:,.0f}", *map(_sum_text, (recorded, *predicted))]

    ranked = sorted(kernels.values(), key=lambda k: -(k.recorded_seconds or k.seconds))
    minor = [] if verbose else list(filter(is_minor, ranked))
    rows = [row(each.kernel, [each]) for each in ranked if len(minor) < 2 or each not in minor]
    if len(minor) > 1:
        rows.append(row(f"{len(minor)} under {MINOR_SHARE:.0%} each", minor))
    return TextTable(
        "By kernel", ["kernel", "calls", "recorded", *(t.device for t in totals)], rows
    )


def _sum_text(seconds: Sequence[float | None]) -> str:
    known = [each for each in seconds if each is not None]
    return _seconds_text(sum(known) if known else None)


def _seconds_text(seconds: float | None, callers: float = 1.0) -> str:
    return _UNKNOWN if seconds is None else format_seconds(seconds / callers)


def _in_all(totals: Sequence[Total]) -> TextTable:
    callers = _callers(totals)
    columns = {
        "device": [each.device for each in totals],
        "time": [_seconds_text(each.seconds, callers) for each in totals],
        "90% interval": [
            " to ".join(_seconds_text(end, callers) for end in (t.low, t.high))
            if t.kernels
            else _UNKNOWN
            for t in totals
        ],
        "covered": [share_text(each.covered) for each in totals],
        "extrapolated": [share_text(each.extrapolated) for each in totals],
    }
    if _unlike(totals) and totals[0].common_seconds:
        columns["common calls"] = [_seconds_text(t.common_seconds, callers) for t in totals]
    if totals[0].recorded_run_seconds:
        columns["whole run"] = [_seconds_text(each.run_seconds) for each in totals]
        columns["speed-up"] = [f"{t.speedup:.2f}x" if t.speedup else _UNKNOWN for t in totals]
    return TextTable("In all", list(columns), list(zip(*columns.values(), strict=True)))


def _callers(totals: Sequence[Total]) -> float:
    """Beside a whole run, times are those of one caller, which is what the run waits for."""
    return totals[0].callers if totals[0].recorded_run_seconds else 1.0


def _unlike(totals: Sequence[Total]) -> bool:
    return len({frozenset(each.unmodelled) for each in totals}) > 1


def remarks(totals: Sequence[Total]) -> Iterator[str]:
    totals = _attainable(totals)
    lacking: dict[str, list[str]] = {}
    for each in totals:
        if each.unmodelled and each.placement is None:
            lacking.setdefault(shares_text(each.unmodelled), []).append(each.device)
    for kernels, devices in lacking.items():
        yield f"No model on {', '.join(devices)}, so not in the time: {kernels}."
    if _unlike(totals):
        yield "The classes cover different calls, so their times cannot be compared" + (
            "; compare the common calls, which all of them cover."
            if totals[0].common_seconds
            else "."
        )
    if totals[0].recorded_seconds is None:
        yield "Shares are of the calls, since the table does not give every call's time."
    yield from _remarks_on_the_run(totals)
    if gpus := [each.device for each in totals if each.transfers == "not counted"]:
        yield f"The time of {', '.join(gpus)} is with the operands already on the GPU."
    for each in totals:
        if each.placement:
            taken = {device: share for device, share in each.placement.items() if share}
            yield f"best gives each call to its quickest class: {shares_text(taken)}."
        if each.transfers == "counted":
            yield "In best, a GPU pays for copying each call's operands in and out."
        elif each.transfers == "unknown":
            yield "There are no figures for transfers to the GPU, so best counts them as free."


def _remarks_on_the_run(totals: Sequence[Total]) -> Iterator[str]:
    first = totals[0]
    if (callers := _callers(totals)) >= _SEVERAL:
        yield f"Calls ran {callers:.3g} at a time, so a class's time is their sum over that."
    if first.startup_seconds:
        startup = format_seconds(first.startup_seconds)
        yield f"The libraries' start-up took {startup} of the recorded run, and is in no call."
    contradicted = [each.device for each in totals if each.kernels and not each.run_seconds]
    if contradicted and (recorded := first.recorded_run_seconds):
        yield (
            f"The whole run on {', '.join(contradicted)} is unknown: the calls would outlast it, "
            f"so the models do not fit this recording of {format_seconds(recorded)}."
        )
    if any(each.speedup for each in totals):
        yield "The whole run keeps its recorded time outside BLAS and in calls without a model."
        yield (
            f"Speed-ups are over {first.anchor}, which has the recorded library and threads."
            if first.anchor
            else "No class is known to be the recorded one, so speed-ups include the model's error."
        )
