"""Exporting `perf.h` and the CPU and GPU model files of PaStiX 6."""

from __future__ import annotations

from collections.abc import Iterator
from string import ascii_uppercase

from perfcal.formats.base import ExportFiles
from perfcal.formats.code.functions import render
from perfcal.formats.code.identifiers import c_comment, plain, wrapped
from perfcal.formats.pastix.formulas import (
    CSV_FORMULAS,
    HEADER_FORMULAS,
    NOT_MEASURED,
    PRECISIONS,
    Coefficients,
    PastixFormula,
    Refitter,
    is_low_rank,
)
from perfcal.formats.subject import Subject, provenance
from perfcal_runtime.devices.cuda.kind import CUDA
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.batch import unbatched
from perfcal_runtime.models.formula import parse_monomial

HEADER, CPU_FILE, GPU_FILE = "perf.h", "pastix_cpu.csv", "pastix_gpu.csv"


def write_pastix(subject: Subject) -> ExportFiles:
    model, letters = unbatched(subject.chosen), subject.precisions("dszc")
    cpu, gpu = (Refitter(model, kind, subject.calls) for kind in ("cpu", CUDA.name))
    letter, about = cpu.first_precision(letters), provenance(model)
    if letter is None and gpu.first_precision(letters) is None:
        raise InputError("PaStiX needs a model of gemm; add one with `perfcal calibrate`")
    hardware = {d.kind: plain(d.hardware)[:80] for d in reversed(model.file.devices) if d.hardware}
    texts, notes, poor = {}, [], []
    if letter is None:
        notes.append(f"{HEADER} and {CPU_FILE} are not written: the model has no gemm on a CPU")
    else:
        families = {name: cpu.coefficients(each, letter) for name, each in HEADER_FORMULAS.items()}
        texts[HEADER] = _format_header(families, hardware.get("cpu", "CPU"), about)
        texts[CPU_FILE] = _format_csv(cpu, f"perfcal CPU model {hardware.get('cpu', '')}", about)
        notes += [f"{HEADER}, {name}: {each.remark}" for name, each in families.items()]
        poor += [f"{HEADER}, {each.warning}" for each in families.values() if each.warning]
        notes.append(f"{HEADER}, communication constants: {NOT_MEASURED}: nominal values")
        notes += _csv_notes(CPU_FILE, cpu)
    texts[GPU_FILE] = _format_csv(gpu, f"perfcal GPU model {hardware.get(CUDA.name, '')}", about)
    for file, refitter in (CPU_FILE, cpu), (GPU_FILE, gpu):
        poor += [f"{file}, {made.warning}" for *_, made in _slots(refitter) if made.warning]
    return ExportFiles(texts, [*notes, *_csv_notes(GPU_FILE, gpu)], list(dict.fromkeys(poor)))


def _format_header(families: dict[str, Coefficients], hardware: str, about: list[str]) -> str:
    groups = []
    for prefix, made in families.items():
        remarks = [f"{made.remark}.", *([f"WARNING: {made.warning}."] if made.warning else [])]
        lines = [c_comment(*remarks), f'#define PERFCAL_{prefix}_KERNEL "{made.kernel}"']
        # PaStiX 5 knows the Cholesky family as POF, and PaStiX 6 as POTRF.
        for name in [prefix, "POF"] if prefix == "POTRF" else [prefix]:
            values = zip(ascii_uppercase, made.values, strict=False)
            lines += [f"#define {name}_{letter} {value:.9e}" for letter, value in values]
            lines.append(_formula_macro(name, HEADER_FORMULAS[prefix]))
        groups.append("\n".join(lines))
    return render("perf.h", groups=groups, hardware=hardware, provenance=c_comment(*about))


def _formula_macro(prefix: str, formula: PastixFormula) -> str:
    arguments = dict(zip(formula.dims, "ijk", strict=False))
    products = [
        f"{prefix}_{letter}"
        + "".join(f" * (double)({arguments[f.dims[0]]})" * f.power for f in parse_monomial(term))
        for letter, term in zip(ascii_uppercase, formula.terms, strict=False)
    ]
    body = " \\\n    + ".join(products)
    return f"#define PERF_{prefix}({', '.join(arguments.values())}) ({body})"


def _slots(refitter: Refitter) -> Iterator[tuple[int, str, Coefficients]]:
    """Every slot, since one that PaStiX fills in by itself is not replaced by a later line."""
    for digit, letter in enumerate(PRECISIONS):
        for name, formula in CSV_FORMULAS.items():
            made = refitter.coefficients(formula, letter)
            yield digit, name, made.standing_in("the dense kernel") if is_low_rank(name) else made


def _format_csv(refitter: Refitter, name: str, about: list[str]) -> str:
    lines = ["# Written by perfcal: arithmetic (0 s, 1 d, 2 c, 3 z);kernel;coefficients in seconds"]
    lines += [*(f"# {line}" for line in wrapped(about)), name.strip()]
    for digit, kernel, made in _slots(refitter):
        values = (f"{value:.9e}" for value in made.values)
        lines += [f"# {plain(made.remark)}", ";".join([str(digit), kernel, *values])]
    return "\n".join(lines) + "\n"


def _csv_notes(file: str, refitter: Refitter) -> list[str]:
    slots = [made for _, _, made in _slots(refitter)]
    notes = [f"{file}: {remark}" for remark in {m.remark: None for m in slots if m.kernel}]
    marked = sum(not made.kernel for made in slots)
    return [*notes, f"{file}: {marked} of {len(slots)} lines are marked {NOT_MEASURED}"]
