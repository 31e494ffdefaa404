"""The few lines at the top of a page, and tables of text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from perfcal.fit.diagnostics import Tone
from perfcal.samples.series import Series

_MOST_NAMED = 8
_PERCENTAGE = re.compile(r"(?<![\d.+-])\d+(?:\.\d+)?%")


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str


@dataclass(frozen=True)
class PageSummary:
    tone: Tone
    headline: str
    findings: Sequence[Finding]


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


def group_remarks(
    series: Sequence[Series], remarks: Callable[[Series], Iterable[str]]
) -> list[Finding]:
    """One finding for each remark, naming the models that it is made of.

    Remarks that differ only in a percentage become one, with the range of those.
    """
    alike: dict[str, dict[Series, str]] = {}
    for each in series:
        for remark in remarks(each):
            alike.setdefault(_PERCENTAGE.sub("%", remark, count=1), {})[each] = remark
    return [
        Finding(_named(list(said), series), _merged(list(said.values()))) for said in alike.values()
    ]


def _merged(remarks: Sequence[str]) -> str:
    found = [match[0] for match in map(_PERCENTAGE.search, remarks) if match]
    found.sort(key=lambda percentage: float(percentage[:-1]))
    return _PERCENTAGE.sub(" to ".join(dict.fromkeys(found[:1] + found[-1:])), remarks[0], count=1)


def _named(some: Sequence[Series], everything: Sequence[Series]) -> str:
    if len(some) == len(everything) > 1:
        return "Every model"
    devices_of: dict[str, list[str]] = {}
    for device in sorted({each.entry.device for each in some}):
        titles = [each.title for each in some if each.entry.device == device]
        names = ", ".join(titles[:_MOST_NAMED])
        if len(titles) == sum(each.entry.device == device for each in everything) > 1:
            names = "all kernels"
        elif len(titles) > _MOST_NAMED:
            names += f" and {len(titles) - _MOST_NAMED} more"
        devices_of.setdefault(names, []).append(device)
    return "; ".join(f"{names} on {' and '.join(each)}" for names, each in devices_of.items())
