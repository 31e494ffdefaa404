"""Reading a model from disk, and refusing one that cannot be trusted."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from perfcal_runtime.devices import KINDS
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.formula import extents
from perfcal_runtime.models.migrations import migrated
from perfcal_runtime.models.model import Model
from perfcal_runtime.models.schema import (
    VERSION,
    Boosting,
    Entry,
    Feature,
    Key,
    MeasuredRegion,
    ModelFile,
    Range,
    Term,
)

MODEL_NAME = "model.json"
HEADER_NAME = "generated_model.h"
MAX_BYTES = 64_000_000

# So that no term, and no square of a feature, overflows even at the greatest size.
_MAX_DEGREE, _MAX_FEATURE_DEGREE = 16, 4
_NEXT_STEP = "restore the file, or make it again with `perfcal calibrate` or `perfcal fit`"


def load_model(source: str | os.PathLike[str] | Model) -> Model:
    """Load a calibration folder, a `model.json`, or a classic `generated_model.h`.

    The file is data: nothing that it names is run or loaded. A Model passes through.
    """
    if isinstance(source, Model):
        return source
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            path = _model_in(path)
        if not path.is_file():
            raise InputError(
                f"{path}: no such file or folder; give a calibration folder, a {MODEL_NAME} "
                f"or a {HEADER_NAME}, or make one with `perfcal calibrate`"
            )
        if path.suffix.lower() == ".h":
            from perfcal_runtime.models.classic import read_classic_header

            return Model(read_classic_header(path), path.parent)
        if path.suffix.lower() in (".csv", ".tsv"):
            raise InputError(
                f"{path} is a table, not a model; give its calibration folder, "
                "or make a model of it with `perfcal fit`"
            )
        return Model(read_model_file(path), path.parent)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error


def _model_in(folder: Path) -> Path:
    for name in (MODEL_NAME, HEADER_NAME):
        if (folder / name).is_file():
            return folder / name
    if any(folder.glob("journal-*.jsonl")):
        raise InputError(
            f"{folder} holds no {MODEL_NAME} yet, as its calibration has not finished; wait for "
            f"it, or go on with `perfcal calibrate --resume --out {folder}`"
        )
    raise InputError(
        f"{folder} holds no {MODEL_NAME}; give a calibration folder, "
        f"or fill this one with `perfcal calibrate --out {folder}`"
    )


def read_model_file(path: Path) -> ModelFile:
    """The checked contents of a `model.json`, in the current format."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(
            f"{path} has {size / 1e6:.0f} MB, and a model file at most {MAX_BYTES / 1e6:.0f} MB; "
            f"check that it is a {MODEL_NAME}"
        )
    try:
        # Unlike msgspec's own parser, this one reads NaN, so the error can name its field.
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); {_NEXT_STEP}") from error
    version = document.get("version", VERSION) if isinstance(document, dict) else VERSION
    if isinstance(version, int) and not 1 <= version <= VERSION:
        raise InputError(
            f"{path}: `version` is {version!s:.40}, and this perfcal reads 1 to {VERSION}; "
            "upgrade perfcal, or calibrate again"
        )
    try:
        file = msgspec.convert(document, ModelFile)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{path}: {error}; {_NEXT_STEP}") from error
    for fault in _faults(file):
        raise InputError(f"{path}: {fault}; {_NEXT_STEP}")
    return migrated(file, document["entries"])


def _faults(file: ModelFile) -> Iterator[str]:
    """Where fields that are each valid contradict one another."""
    for index, device in enumerate(file.devices):
        if device.kind not in KINDS:
            yield f"`$.devices[{index}].kind` is {device.kind!r:.40}, not {' or '.join(KINDS)}"
    seen = set()
    for index, entry in enumerate(file.entries):
        place = f"$.entries[{index}]"
        key = Key.of(entry)
        if key in seen:
            yield f"`{place}` repeats the kernel, variant and device of an earlier entry"
        seen.add(key)
        for field, cause in _entry_faults(entry):
            yield f"`{place}.{field}` {cause}"


def _entry_faults(entry: Entry) -> Iterator[tuple[str, str]]:
    if len(set(entry.dims)) < len(entry.dims) or set(entry.dims) & set(entry.variant):
        yield "dims", "repeats a name"
    if not _is_range_of(entry.range, entry.dims):
        yield "range", f"must give the least, then the greatest, of each of {list(entry.dims)}"
    for name, values in entry.choices.items():
        kind = int if name in entry.dims else str if name in entry.variant else type(None)
        if not values or not all(isinstance(value, kind) for value in values):
            yield "choices", "must give whole numbers for a dimension, or words for a flag"
    if entry.interval[0] > entry.interval[1]:
        yield "interval", "has its bounds in the wrong order"
    starts = [band.start for band in entry.bands]
    if starts and (starts[0] or starts != sorted(starts)):
        yield "bands", "must start at 0 and rise"
    if any(band.interval[0] > band.interval[1] for band in entry.bands):
        yield "bands", "has an interval with its bounds in the wrong order"
    yield from _term_faults("terms", entry.terms, entry)
    if entry.region:
        yield from _region_faults(entry.region, entry)
    if entry.boosting:
        yield from _boosting_faults(entry.boosting, entry)
    for index, exact in enumerate(entry.exact):
        if len(exact.shape) != len(entry.dims):
            yield f"exact[{index}].shape", f"must give each of {list(entry.dims)}"
        if exact.interval and exact.interval[0] > exact.interval[1]:
            yield f"exact[{index}].interval", "has its bounds in the wrong order"
    for index, correction in enumerate(entry.corrections):
        place = f"corrections[{index}]"
        yield from _term_faults(f"{place}.features", correction.features, entry)
        if len(correction.weights) != len(correction.centres):
            yield f"{place}.weights", "must have one value for each centre"
        if any(len(centre) != len(correction.features) for centre in correction.centres):
            yield f"{place}.centres", "must each have one value for each feature"
        if not _is_range_of(correction.range, entry.dims):
            yield f"{place}.range", f"must bound each of {list(entry.dims)}"


def _region_faults(region: MeasuredRegion, entry: Entry) -> Iterator[tuple[str, str]]:
    spans = {f"region.pairs[{index}]": span for index, span in enumerate(region.pairs)}
    for place, span in spans.items():
        if len(span.factors) != 2:
            yield f"{place}.factors", "must be two sizes"
    never_zero = set(extents(entry))
    for place, span in (spans | ({"region.work": region.work} if region.work else {})).items():
        if span.low > span.high:
            yield place, "has its bounds in the wrong order"
        if sum(abs(factor.power) for factor in span.factors) > _MAX_DEGREE:
            yield f"{place}.factors", f"has a degree above {_MAX_DEGREE}"
        if not all(f.op == "size" and never_zero.issuperset(f.dims) for f in span.factors):
            yield f"{place}.factors", f"must be sizes among {sorted(never_zero)}"


def _boosting_faults(boosting: Boosting, entry: Entry) -> Iterator[tuple[str, str]]:
    yield from _term_faults("boosting.features", boosting.features, entry)
    depth = len(boosting.trees[0].features)
    for index, tree in enumerate(boosting.trees):
        place = f"boosting.trees[{index}]"
        if (len(tree.features), len(tree.thresholds), len(tree.leaves)) != (depth, depth, 2**depth):
            yield place, f"must have {depth} features, {depth} thresholds and {2**depth} leaves"
        if max(tree.features) >= len(boosting.features):
            yield f"{place}.features", f"must each be below {len(boosting.features)}"


def _is_range_of(bounds: Range, dims: Sequence[str]) -> bool:
    return set(bounds) == set(dims) and all(low <= high for low, high in bounds.values())


def _term_faults(
    field: str, terms: Sequence[Term | Feature], entry: Entry
) -> Iterator[tuple[str, str]]:
    never_zero = set(extents(entry))
    limit = _MAX_DEGREE if field == "terms" else _MAX_FEATURE_DEGREE
    for index, term in enumerate(terms):
        place = f"{field}[{index}].factors"
        if sum(abs(factor.power) for factor in term.factors) > limit:
            yield place, f"has a degree above {limit}"
        for factor in term.factors:
            if not set(factor.dims) <= set(entry.dims):
                yield place, f"uses {list(factor.dims)}, but the dims are {list(entry.dims)}"
            if factor.power < 0 and not (factor.op == "size" and set(factor.dims) <= never_zero):
                yield place, "divides by something that can be zero"
