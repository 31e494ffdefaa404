"""The page about a calibration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase

import pandas as pd

from perfcal.fit import diagnostics
from perfcal.fit.classic import fit_classic
from perfcal.fit.diagnostics import Tone, Verdict
from perfcal.report import crossover, space, style
from perfcal.report.figures import drawings
from perfcal.report.rendering import Drawing, Gallery, write_page
from perfcal.report.summary import Finding, PageSummary, group_remarks
from perfcal.samples.series import Series, by_kernel, load_series, name_of
from perfcal.units import counted
from perfcal_runtime.models import Model
from perfcal_runtime.models.formula import describe
from perfcal_runtime.models.schema import Entry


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
    formula: str
    basis: str
    classic: Classic | None


@dataclass(frozen=True)
class Section:
    """One kernel and variant."""

    title: str
    kernel: str
    variant: Mapping[str, str]
    fits: Sequence[Fit]
    drawings: Sequence[Drawing]


def write_calibration_page(model: Model, out: Path, formats: Sequence[str]) -> Path:
    file, series = model.file, load_series(model)
    colours = style.colours_of(file)
    groups = by_kernel(series)
    classics = dict(_classics(model, series))
    sections = [_section(group, colours, classics) for group in groups]
    machine = {name: make(series, colours) for name, make in drawings.OF_MACHINE.items()}
    count = sum(len(section.drawings) for section in sections)
    by_peak = sorted((e for e in file.entries if e.peak_flops), key=lambda e: e.peak_flops or 0)
    return write_page(
        "calibration.html",
        out,
        name=name_of(model),
        file=file,
        colours=colours,
        answer=_answer([each for group in groups for each in group], file.notes),
        peaks={entry.device: entry for entry in by_peak},
        has_gpu=any(device.is_accelerator for device in file.devices),
        crossovers=[each for group in groups for each in crossover.crossovers(group)],
        transfers=machine["transfers"],
        drift=machine["drift"],
        sections=sections,
        gallery=Gallery(out, formats, count),
    )


def _classics(model: Model, series: Sequence[Series]) -> Iterator[tuple[Series, Classic]]:
    sampled = [each.samples for each in series if len(each.samples)]
    for fit in fit_classic(model, pd.concat(sampled) if sampled else pd.DataFrame()):
        if fit.refit is not None:
            terms = zip(ascii_uppercase, fit.group.terms, strict=False)
            formula = " + ".join(f"{name}*{term}".removesuffix("*1") for name, term in terms)
            values = dict(zip(ascii_uppercase, fit.microseconds, strict=False))
            owner = next(each for each in series if each.entry is fit.refit.entry)
            yield owner, Classic(fit.group.prefix, formula, values, fit.refit.describe())


def _section(
    group: Sequence[Series], colours: Mapping[str, str], classics: Mapping[Series, Classic]
) -> Section:
    fits = [
        Fit(
            entry=each.entry,
            verdict=diagnostics.verdict_of(each.entry),
            formula=describe(each.entry),
            basis=_basis(each.entry),
            classic=classics.get(each),
        )
        for each in group
    ]
    figures = [each for make in drawings.OF_KERNEL.values() for each in make(group, colours)]
    first = group[0]
    return Section(first.title, first.entry.kernel, first.entry.variant, fits, figures)


def _basis(entry: Entry) -> str:
    """What the model rests on."""
    conditions = entry.conditions
    parts = [
        entry.source,
        entry.samples and f"{counted(entry.samples, 'sample')} of {counted(entry.shapes, 'shape')}",
        space.range_text(entry.range),
        entry.exact and f"recorded times stand in at {counted(len(entry.exact), 'shape')}",
        conditions.cache and f"{conditions.cache} cache",
        conditions.threads and counted(conditions.threads, "thread"),
        conditions.busy_workers and counted(conditions.busy_workers, "busy worker"),
    ]
    return " · ".join(str(part) for part in parts if part)


def _answer(series: Sequence[Series], notes: Sequence[str]) -> PageSummary:
    def advice(each: Series) -> list[str]:
        verdict = diagnostics.verdict_of(each.entry)
        warned = verdict.word in each.entry.warning_codes
        return [f"{verdict.word}. {verdict.advice}"] if verdict.advice and not warned else []

    worst_first = sorted(series, key=lambda each: diagnostics.verdict_of(each.entry).tone != "bad")
    findings = [
        *(Finding("", note) for note in notes),
        *group_remarks(series, lambda each: each.entry.warnings),
        *group_remarks(worst_first, advice),
    ]
    entries = [each.entry for each in series]
    tones = {diagnostics.verdict_of(entry).tone for entry in entries}
    tone: Tone = "bad" if "bad" in tones else "good" if tones == {"good"} else "warn"
    return PageSummary("warn" if tone == "good" and notes else tone, _headline(entries), findings)


def _headline(entries: Sequence[Entry]) -> str:
    errors = [entry.error.median for entry in entries if entry.error]
    if not entries:
        return "This calibration holds no models."
    if not errors:
        return "No model here has been checked on shapes outside its fit."
    trusted = sum(diagnostics.verdict_of(entry).tone == "good" for entry in entries)
    if len(entries) == 1:
        lead = "The model can be trusted" if trusted else "The model needs a look before use"
    elif trusted == len(entries):
        lead = f"{'Both' if trusted == 2 else f'All {trusted}'} models can be trusted"
    else:
        doubted = len(entries) - trusted
        verb = "needs" if doubted == 1 else "need"
        lead = f"{doubted} of {len(entries)} models {verb} a look before use"
    span = " to ".join(dict.fromkeys(f"{error:.1%}" for error in (min(errors), max(errors))))
    return f"{lead}. Median error on unseen shapes: {span}."
