"""Which column of a table gives the time of one call, and in what unit."""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perfcal.samples.cell_numbers import map_cells, numbers_of, parse_number, split_unit
from perfcal.samples.columns import BLAS_DIMS, Rows, Table
from perfcal.samples.csv_dialect import column_name
from perfcal.samples.tools import is_gpu
from perfcal_runtime.errors import InputError, ModelWarning

Floats = NDArray[np.float64]
#: The flops of some rows, with NaN where they are not known.
FlopCounter = Callable[[Rows], Floats]

TIME_COLUMNS = "time_s, time_ms, time_us or time_ns"
_SECONDS_RANGE = (1e-12, 1e9)
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_FLOPS = {"mflops": 1e6, "gflops": 1e9, "tflops": 1e12}

_UNIT = r"(?P<prefix>m|u|n|milli|micro|nano|)s(?:ecs?|econds?)?"
_WORDS = "time|duration|elapsed|runtime|latency|wall|walltime"
_TYPICAL = "median|mean|avg|average"
#: Our own names for the time, which go before any other.
TIME = re.compile(rf"time_?(?:in_)?{_UNIT}|seconds")
_TIMELIKE = re.compile(rf"(?:.*_)?(?:{_WORDS})(?:_.*)?")
_TIME_WITH_UNIT = re.compile(
    rf"(?:(?:.*_)?(?:{_WORDS}|{_TYPICAL}|min|total|kernel|gpu|cpu|t)(?:_.*)?_)?(?!s$){_UNIT}"
    r"(?:_per_(?:call|iter|iteration|op))?"
)
_SUFFIXED_SECONDS = re.compile(rf"(?:.*_)?(?:{_WORDS}|{_TYPICAL})(?:_.*)?_s")
_RATE = re.compile(r"(?:.*_)?([mgt])flop(?:s|s?_(?:per_)?s(?:ec)?)")
#: Words of a column that is about something else than the kernel's time or rate.
_ASIDE = re.compile(
    r"(?:^|_)(?:ref|reference|baseline|peak|std|stddev|stdev|var|err|error|noise|max|start|end"
    r"|stamp|compile|setup|unit|limit)(?:_|$)"
)
_CALL_COUNT = re.compile(
    r"(?:n_?|num_|hot_)?(?:iterations|iters|reps|repeats|repetitions|loops)|n_?(?:iter|rep|calls)"
)
_UNIT_COLUMNS = ("time_unit", "unit", "units")

_CHECKED_ROWS = 200
_RATE_AGREEMENT = 1.15  # tools count the lower-order flops differently, and round what they print
# Units lie 1,000-fold apart, so a rough best rate of each kind of device tells which is likely.
_TYPICAL_CPU_RATE, _TYPICAL_GPU_RATE = 6e10, 6e13


@dataclass(frozen=True)
class TimeColumn:
    """Where the time is. The unit is one of time or of rate, or the column that holds it.

    It is empty where each cell has its own, as in `1.5ms`.
    """

    position: int
    unit: str
    divisor: str | None = None  # the column with the number of calls that the time is a total of
    doubt: str | None = None  # a warning that the time may be such a total


def is_timing(name: str) -> bool:
    """Whether a column's name is that of a time or a rate."""
    return bool(_unit_in(name)) or is_time_word(name)


def is_time_word(name: str) -> bool:
    """Whether a column's name says that it is a time. A bare `ns` may also be a size."""
    return bool(TIME.fullmatch(name) or _TIMELIKE.fullmatch(name) or _RATE.fullmatch(name))


def call_count(table: Table) -> str | None:
    """The column that says how many calls were timed together, if all rows have several."""
    for position, name in enumerate(table.names):
        if _CALL_COUNT.fullmatch(name):
            counts = table.numbers(position)
            if (counts > 1).any() and not (counts < 1).any():
                return name
    return None


def _stated_time(table: Table, option: str) -> TimeColumn:
    """The meaning of `--time COLUMN:UNIT` or `--time COLUMN/CALLS:UNIT`."""
    title, colon, spelled = option.rpartition(":")
    if not colon:
        title, spelled = option, _unit_in(column_name(option)) or option
    rate = _RATE.fullmatch(column_name(spelled))
    unit = f"{rate[1]}flops" if rate else _plain_unit(spelled)
    if unit is None:
        units = ", ".join([*_PER_SECOND, *_FLOPS])
        raise InputError(f"--time: expected COLUMN:UNIT with one of {units}, got {option!r}")
    divisor = None
    if title not in table and "/" in title:
        title, _, divisor = title.rpartition("/")
        table.require(divisor, "--time")
    table.require(title, "--time")
    titles = table.cells.titles
    position = titles.index(title) if title in titles else table.names.index(column_name(title))
    return TimeColumn(position, unit, divisor)


def find_time(table: Table, option: str | None, flops: FlopCounter) -> TimeColumn:
    """The time by `--time`, by the tool, or by the names of the columns."""
    of_tool = table.cells.tool.time
    if option or (of_tool and of_tool.partition(":")[0] in table):
        return _stated_time(table, option or of_tool)
    names = table.names
    own = [at for at, name in enumerate(names) if TIME.fullmatch(name)]
    if len({names[at] for at in own}) == 1 and len(_rates(table, aside=True)) > 1:
        own = own[:1]  # testers print the time and rate of a reference after their own
    about_kernel = [at for at, name in enumerate(names) if not _ASIDE.search(name)]
    with_unit = own or _preferred(table, [at for at in about_kernel if _unit_in(names[at])])
    if len(with_unit) > 1:
        raise _several(table, with_unit)
    if with_unit:
        return _with_calls(table, with_unit[0], _unit_in(names[with_unit[0]]) or "s", flops)
    varying = [at for at in about_kernel if _varies(table, at)]
    if bare := [at for at in varying if _TIMELIKE.fullmatch(names[at])]:
        return _without_unit(table, _preferred(table, bare), flops)
    if rates := _rates(table):
        others = [at for at in varying if names[at] not in BLAS_DIMS and at not in rates]
        return _beside_rate(table, rates, others, flops)
    titles = [title for at, title in enumerate(table.cells.titles) if title and _varies(table, at)]
    raise InputError(
        f"{table.cells.header}: no column holds the time; name it {TIME_COLUMNS}, or give "
        f"--time COLUMN:UNIT. The columns that vary are {', '.join(titles) or 'none'}"
    )


def read_seconds(table: Table, time: TimeColumn, flops: FlopCounter) -> Floats:
    """The time of one call in each row. Rows without a usable one are rejected."""
    name, values = table.names[time.position], table.numbers(time.position)
    stated = np.full(len(values), np.nan)
    if (not_plain := np.isnan(values)).any():
        stated[not_plain] = _stated_seconds(table, table.cells.frame[time.position][not_plain])
    table.reject(np.flatnonzero(~(values > 0) & ~(stated > 0)), f"{name} is not a positive number")
    with np.errstate(all="ignore"):
        if time.unit in _FLOPS:
            seconds = flops(np.arange(len(values))) / (values * _FLOPS[time.unit])
            cause = f"no time follows from {name}, as the call's flops are unknown; give --time"
        elif time.unit in _PER_SECOND or not time.unit:
            seconds, cause = values / _PER_SECOND.get(time.unit, np.nan), f"{name} has no unit"
        else:
            seconds = values / map_cells(table[time.unit], _per_second).astype(float)
            cause = f"{time.unit} is not s, ms, us or ns"
        seconds = np.where(not_plain, stated, seconds)
        table.reject(np.flatnonzero(np.isnan(seconds)), cause)
        if time.divisor:
            calls = numbers_of(table[time.divisor], table.mark)
            table.reject(np.flatnonzero(~(calls >= 1)), f"{time.divisor} is not a number of calls")
            seconds = seconds / calls
    least, most = _SECONDS_RANGE
    outside = np.flatnonzero(~((seconds >= least) & (seconds <= most)))
    table.reject(outside, f"{name} is not between {least:g} and {most:g} seconds")
    return seconds


def _stated_seconds(table: Table, column: pd.Series) -> Floats:
    """The seconds in cells such as `1.5ms`, and NaN for the others."""

    def read(cell: str) -> float:
        number, unit = split_unit(cell)
        return parse_number(number, table.mark) / _per_second(unit)

    return map_cells(column, read).astype(float)


def _per_second(unit: str) -> float:
    return _PER_SECOND.get(_plain_unit(unit) or "", np.nan)


def _varies(table: Table, position: int) -> bool:
    """A column that has one value in several rows is a setting, and no measurement."""
    column = table.cells.frame[position]
    return len(column) < 2 or column.nunique() > 1


def _rate(table: Table, position: int) -> Floats:
    return table.numbers(position) * _FLOPS[_rate_unit(table.names[position])]


def _plain_unit(text: str) -> str | None:
    """`us` for `µs`, `usec` or `microseconds`."""
    match = re.fullmatch(_UNIT, column_name(text))
    return match and _unit_in(f"time_{match[0]}")


def _unit_in(name: str) -> str | None:
    """The unit in the name of a time, such as `latency_ms` or `us`."""
    if match := TIME.fullmatch(name) or _TIME_WITH_UNIT.fullmatch(name):
        return ("u" if match["prefix"] == "micro" else (match["prefix"] or "")[:1]) + "s"
    return "s" if _SUFFIXED_SECONDS.fullmatch(name) else None


def _rate_unit(name: str) -> str:
    return _RATE.sub(r"\1flops", name)


def _rates(table: Table, aside: bool = False) -> list[int]:
    rates = [at for at, name in enumerate(table.names) if _RATE.fullmatch(name)]
    return [at for at in rates if aside or not _ASIDE.search(table.names[at])]


def _preferred(table: Table, positions: Sequence[int]) -> list[int]:
    """Of several times, those that best stand for one call. Repeated titles count once."""
    best = [at for at in positions if table.names.index(table.names[at]) == at]
    best = [at for at in best if (table.numbers(at) > 0).any()] or best
    best = [at for at in best if _varies(table, at)] or best
    # A bare unit, then the device's or the wall's clock, then a typical value.
    for pattern in (f"^{_UNIT}$", "(^|_)(gpu|real|wall)(_|$)", "median", _TYPICAL):
        best = [at for at in best if re.search(pattern, table.names[at])] or best
    return best


def _option(table: Table, position: int, unit: str, divisor: str | None = None) -> str:
    per_call = f"/{table.title(divisor)}" if divisor else ""
    return f"--time {shlex.quote(f'{table.cells.titles[position]}{per_call}:{unit}')}"


def _several(table: Table, positions: Sequence[int]) -> InputError:
    names = [table.names[at] for at in positions]
    units = {at: _unit_in(table.names[at]) or _rate_unit(table.names[at]) for at in positions}
    offered = [at for at in positions if _varies(table, at)] or positions
    options = dict.fromkeys(_option(table, at, units[at]) for at in offered)
    return InputError(
        f"{table.cells.header}: {' and '.join(names)} {'both' if len(names) == 2 else 'all'} "
        f"give the time; choose with {' or '.join(options)}"
    )


def _checked_rows(table: Table, position: int) -> Rows:
    rows = np.flatnonzero(table.usable & (table.numbers(position) > 0))
    return rows[:: len(rows) // _CHECKED_ROWS + 1]


def _rate_agrees(table: Table, time: TimeColumn, flops: FlopCounter) -> bool:
    """Whether the table's rate, if it has one, follows from the time read in this way."""
    rates = _rates(table)
    if not rates:
        return False
    rows = _checked_rows(table, time.position)
    seconds = table.numbers(time.position)[rows] / _PER_SECOND[time.unit]
    with np.errstate(all="ignore"):
        if time.divisor:
            seconds = seconds / numbers_of(table[time.divisor], table.mark)[rows]
        gaps = np.abs(np.log(_rate(table, rates[0])[rows] * seconds / flops(rows)))
    return bool(len(gaps)) and bool(np.mean(gaps < np.log(_RATE_AGREEMENT)) > 0.5)


def _with_calls(table: Table, position: int, unit: str, flops: FlopCounter) -> TimeColumn:
    """The time, which beside a number of calls may be that of one call or of all."""
    single = TimeColumn(position, unit)
    calls = call_count(table)
    says_single = re.search(rf"(^|_)({_TYPICAL}|min|per)(_|$)", table.names[position])
    if calls is None or says_single or _rate_agrees(table, single, flops):
        return single
    if _rate_agrees(table, total := TimeColumn(position, unit, calls), flops):
        return total
    doubt = (
        f"{table.cells.titles[position]} is taken as the time of one call, but may be the total "
        f"of {table.title(calls)} calls; if it is, give {_option(table, position, unit, calls)}, "
        f"and if not, {_option(table, position, unit)}"
    )
    return TimeColumn(position, unit, doubt=doubt)


def _agreeing(table: Table, positions: Sequence[int], flops: FlopCounter) -> dict[int, TimeColumn]:
    """The columns from which the table's rate follows, each in the unit that makes it so."""
    readings = (TimeColumn(at, unit) for at in positions for unit in _PER_SECOND)
    return {each.position: each for each in readings if _rate_agrees(table, each, flops)}


def _beside_rate(
    table: Table, rates: Sequence[int], others: Sequence[int], flops: FlopCounter
) -> TimeColumn:
    """The time of a table in which only a rate has a known title.

    One of the `others` is the time if the rate follows from it. Rates are rounded more, and tools
    count flops in their own ways. Where there was a choice, a warning names the result.
    """
    # One rate may be given in two units, each rounded in its own way.
    given = np.array([_rate(table, at) for at in rates])
    units = [_rate_unit(table.names[at]) for at in rates]
    slack = _RATE_AGREEMENT if len(set(units)) == len(rates) else 1
    if np.mean(given.max(axis=0) > slack * given.min(axis=0)) > 0.5:
        raise _several(table, rates)
    titles, time, remark = table.cells.titles, TimeColumn(rates[0], units[0]), ""
    if agreeing := _agreeing(table, others, flops):
        time = agreeing[_preferred(table, list(agreeing))[0]]
        remark = (
            f"{titles[time.position]} is taken as the time, in {time.unit}, "
            f"since {titles[rates[0]]} agrees with that; --time COLUMN:UNIT chooses another"
        )
    elif possible := [titles[at] for at in others if _is_numeric(table, at)]:
        remark = (
            f"the times are computed from {titles[rates[0]]}; if "
            f"{' or '.join(possible)} is the time, give --time COLUMN:UNIT"
        )
    if remark:
        warnings.warn(f"{table.cells.source}: {remark}", ModelWarning, stacklevel=2)
    return time


def _is_numeric(table: Table, position: int) -> bool:
    return bool(np.mean(table.numbers(position) > 0) > 0.5) or _has_units(table, position)


def _has_units(table: Table, position: int) -> bool:
    return bool((_stated_seconds(table, table.cells.frame[position][:_CHECKED_ROWS]) > 0).any())


def _without_unit(table: Table, positions: Sequence[int], flops: FlopCounter) -> TimeColumn:
    """A time whose title has no unit. Its cells, another column or the rate may tell it."""
    position = positions[0]
    if len(positions) == 1:
        if _has_units(table, position):
            return TimeColumn(position, "")
        for name in _UNIT_COLUMNS:
            if any(map(_plain_unit, table.distinct(name))):
                return TimeColumn(position, name)
    for reading in _agreeing(table, positions, flops).values():
        return reading
    rows = _checked_rows(table, position)
    best = np.nanmax(flops(rows) / table.numbers(position)[rows], initial=0)
    advice = " or ".join(_option(table, at, "UNIT") for at in positions) + " with s, ms, us or ns"
    if best and len(positions) == 1:
        on_gpu = any(map(is_gpu, table.distinct("device")))
        typical = _TYPICAL_GPU_RATE if on_gpu else _TYPICAL_CPU_RATE
        rates = {unit: best * per_second for unit, per_second in _PER_SECOND.items()}
        advice = ", or ".join(
            f"{_option(table, position, unit)} if the best rate is {rates[unit] / 1e9:.3g} GFlop/s"
            for unit in sorted(rates, key=lambda unit: abs(np.log(rates[unit] / typical)))[:2]
        )
    cause = f"column {table.cells.titles[position]!r} has no known time unit"
    raise InputError(f"{table.cells.header}: {cause}; give {advice}")
