"""The page about a calibration."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase

from perfcal.fit import diagnostics
from perfcal.fit.classic import CHOLESKY_VARIANTS
from perfcal.fit.diagnostics import Tone, Verdict
from perfcal.fit.warning_kinds import Rank
from perfcal.formats.folder import header_fits
from perfcal.prediction import space
from perfcal.prediction.calls import failed_in
from perfcal.prediction.crossover import Crossover, crossovers
from perfcal.record.libraries import library_of
from perfcal.report import style
from perfcal.report import totals as totals_text
from perfcal.report.figures import choices, drawings
from perfcal.report.figures.kernel import Sparkline, sparkline
from perfcal.report.page import FULL_KERNELS
from perfcal.report.rendering import Drawing, Gallery, write_page
from perfcal.report.summary import (
    Finding,
    PageSummary,
    group_warnings,
    name_models,
    verdict_sentence,
)
from perfcal.report.workload import PredictedWorkload, read_workload
from perfcal.samples.series import Series, by_kernel, load_series, name_of
from perfcal.units import counted
from perfcal_runtime.kernels import family_of
from perfcal_runtime.models import Model
from perfcal_runtime.models.formula import describe
from perfcal_runtime.models.schema import Entry, Key, ModelFile, Spread

#: Of an entry whose kernel failed in a later calibration.
_STALE = Verdict("stale", "bad", "")
#: The plots of rate that open the page fill one row.
_OPENING_PLOTS = 3
#: More findings than this would push those plots off a screen of 800 pixels.
_OPEN_FINDINGS = 3


@dataclass(frozen=True)
class Classic:
    """The entry as the 18 macros of generated_model.h have it."""

    prefix: str
    formula: str
    coefficients: Mapping[str, float]
    quality: str


@dataclass(frozen=True)
class Fit:
    """What the page says about one entry."""

    entry: Entry
    verdict: Verdict
    noise_floor: Spread | None
    formula: str
    basis: str
    classic: Classic | None


@dataclass(frozen=True)
class Section:
    """One kernel and variant."""

    title: str
    kernel: str
    variant: Mapping[str, str]
    share: float | None  # of the workload's time, if there is a workload
    fits: Sequence[Fit]
    crossovers: Sequence[Crossover]
    drawings: Sequence[Drawing]
    sparkline: Sparkline | None  # in place of the drawings


def write_calibration_page(
    model: Model, out: Path, formats: Sequence[str], progress: Callable[[int, int], None] | None
) -> Path:
    file, series = model.file, load_series(model)
    colours = style.colours_of(file)
    groups, workload = by_kernel(series), read_workload(model)
    shares = workload.shares if workload else {}
    groups.sort(key=lambda group: -shares.get(group[0].title, 0))
    main = _main_kernels(groups, shares)
    opening = _opening_kernels(groups, main)
    classics = dict(_classics(model, series))
    # Whoever asks for the figures as files gets them all.
    ranked = list(dict.fromkeys([*opening, *_worst_kernels(groups), *main]))
    full = set(range(len(groups)) if formats else ranked[:FULL_KERNELS])
    sections = [
        _section(group, colours, classics, shares, full=index in full)
        for index, group in enumerate(groups)
    ]
    machine = {name: make(series, colours) for name, make in drawings.OF_MACHINE.items()}
    count = sum(len(section.drawings) for section in sections) + sum(map(len, machine.values()))
    compared = [
        (choices.best_table(each), [*choices.time_drawings(each), *choices.best_drawings(each)])
        for each in choices.comparisons(series)
    ]
    count += sum(len(figures) for _, figures in compared)
    by_peak = sorted((e for e in file.entries if e.peak_flops), key=lambda e: e.peak_flops or 0)
    return write_page(
        "calibration.html",
        out,
        name=name_of(model),
        file=file,
        colours=colours,
        libraries={each.name: library_of(model, each.name) for each in file.devices},
        answer=_answer([each for group in groups for each in group], file, workload),
        opening=[sections[index] for index in opening],
        compared=compared,
        workload=workload,
        totals=totals_text.tables(workload.totals)[::-1] if workload else (),
        remarks=list(totals_text.remarks(workload.totals)) if workload else (),
        peaks={entry.device: entry for entry in by_peak},
        has_gpu=any(device.is_accelerator for device in file.devices),
        crossovers=[each for section in sections for each in section.crossovers],
        transfers=machine["transfers"],
        drift=machine["drift"],
        sections=sections,
        gallery=Gallery(out, formats, count, progress),
    )


def _main_kernels(groups: Sequence[Sequence[Series]], shares: Mapping[str, float]) -> list[int]:
    """The indices of the kernels that can be drawn, from the one that matters most.

    Those of a workload lead, by their share. Then the families take turns, starting with those of a
    Cholesky factorisation, each with its real double-precision and its main variant first.
    """
    families = list(CHOLESKY_VARIANTS)

    def rank(index: int) -> tuple[int, bool, bool]:
        entry = groups[index][0].entry
        family = family_of(entry.kernel)
        place = families.index(family) if family in families else len(families)
        is_main = CHOLESKY_VARIANTS.get(family, {}).items() <= entry.variant.items()
        return place, not entry.kernel.startswith("d"), not is_main

    drawable = [index for index, group in enumerate(groups) if group[0].entry.dims]
    kernels = {index: groups[index][0].entry.kernel for index in sorted(drawable, key=rank)}
    in_turn = drawings.families_in_turn(kernels)
    return sorted(in_turn, key=lambda index: -shares.get(groups[index][0].title, 0))


def _opening_kernels(groups: Sequence[Sequence[Series]], main: Sequence[int]) -> list[int]:
    """The first of the main kernels, preferring curves of several sizes on several devices."""

    def lack(index: int) -> tuple[bool, bool]:
        group = groups[index]
        has_sizes = space.varying_dims(group[0].entry.dims, space.whole_range(group))
        return not has_sizes, len(group) == 1

    # A kernel with choices opens the page with figures of its own.
    plain = [index for index in main if not any(each.entry.choices for each in groups[index])]
    return sorted(plain, key=lack)[:_OPENING_PLOTS]


def _worst_kernels(groups: Sequence[Sequence[Series]]) -> list[int]:
    """The indices of a few kernels with a bad model, whose figures show where the error sits."""

    def worst_error(index: int) -> float:
        bad = [s.entry for s in groups[index] if diagnostics.verdict_of(s.entry).tone == "bad"]
        return max((entry.error.p95 for entry in bad if entry.error and entry.dims), default=0)

    worst = sorted(filter(worst_error, range(len(groups))), key=worst_error, reverse=True)
    return worst[: FULL_KERNELS // 3]


def _classics(model: Model, series: Sequence[Series]) -> Iterator[tuple[Series, Classic]]:
    for fit in header_fits(model):
        if fit.refit is not None:
            values = dict(zip(ascii_uppercase, fit.microseconds, strict=False))
            owner = next(each for each in series if Key.of(each.entry) == Key.of(fit.refit.entry))
            yield owner, Classic(fit.group.prefix, fit.formula, values, fit.refit.describe())


def _section(
    group: Sequence[Series],
    colours: Mapping[str, str],
    classics: Mapping[Series, Classic],
    shares: Mapping[str, float],
    *,
    full: bool,
) -> Section:
    fits = [
        Fit(
            entry=each.entry,
            verdict=_verdict(each),
            noise_floor=each.entry.noise_floor,
            formula=describe(each.entry),
            basis=_basis(each.entry),
            classic=classics.get(each),
        )
        for each in group
    ]
    makers = drawings.OF_KERNEL.values() if full else ()
    figures = [each for make in makers for each in make(group, colours)]
    small = None if full else sparkline(group, colours)
    first = group[0]
    return Section(
        title=first.title,
        kernel=first.entry.kernel,
        variant=first.entry.variant,
        share=shares.get(first.title),
        fits=fits,
        crossovers=crossovers(group),
        drawings=figures,
        sparkline=small,
    )


def _verdict(series: Series) -> Verdict:
    failed = Key.of(series.entry) in map(Key.of, series.model.file.failures)
    return _STALE if failed else diagnostics.verdict_of(series.entry)


def _basis(entry: Entry) -> str:
    """What the model rests on."""
    conditions = entry.conditions
    parts = [
        entry.source,
        entry.samples and f"{counted(entry.samples, 'sample')} of {counted(entry.shapes, 'shape')}",
        space.range_text(entry.range),
        entry.exact
        and not entry.choices
        and f"recorded times stand in at {counted(len(entry.exact), 'shape')}",
        conditions.cache and f"{conditions.cache} cache",
        conditions.threads and counted(conditions.threads, "thread"),
        conditions.busy_workers and counted(conditions.busy_workers, "busy worker"),
    ]
    return " · ".join(str(part) for part in parts if part)


def _answer(
    series: Sequence[Series], file: ModelFile, workload: PredictedWorkload | None
) -> PageSummary:
    def warnings(*ranks: Rank) -> list[Finding]:
        return [Finding(each.subject, each.text) for each in group_warnings(series, ranks)]

    sentence = verdict_sentence(file.entries, file.failures)
    findings = [
        *([Finding("", sentence)] if workload else []),
        *(Finding("", str(failed_in(each, file))) for each in file.failures),
        *(Finding("", note) for note in file.notes),
        *warnings(Rank.FIRST, Rank.USUAL),
    ]
    folded = [*findings[_OPEN_FINDINGS:], *warnings(Rank.RESTATES_GRADE), *_advice(series)]
    verdicts = [_verdict(each) for each in series]
    tone: Tone = "warn" if file.notes or set(verdicts) != {diagnostics.GOOD} else "good"
    if file.failures or any(verdict.tone == "bad" for verdict in verdicts):
        tone = "bad"
    headline = workload.headline if workload else sentence
    return PageSummary(tone, headline, findings[:_OPEN_FINDINGS], folded)


def _advice(series: Sequence[Series]) -> list[Finding]:
    """The advice of each verdict, the bad ones first, unless a warning has given it."""
    advised: dict[Verdict, list[Series]] = {}
    for each in sorted(series, key=lambda each: _verdict(each).tone != "bad"):
        verdict = _verdict(each)
        if verdict.advice and verdict.word not in each.entry.warning_codes:
            advised.setdefault(verdict, []).append(each)
    return [
        Finding(name_models(some, series), f"{verdict.word}. {verdict.advice}")
        for verdict, some in advised.items()
    ]
