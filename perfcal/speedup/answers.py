"""Whether a run gave the same answer as the program does as it is, up to rounding.

Each line of the output and of the written files is split into its numbers and its *form*, which is
the rest. Lines of one form make a table, so the order of different lines does not matter:

    step 1 energy -7.25 in 0.31 s        step # energy # in # s  ->  1  -7.25  0.31
    step 2 energy -7.31 in 0.29 s                                    2  -7.31  0.29

A form or a column that differs between runs of the program as it is cannot be compared. Neither can
a number that describes the run, such as its time or its threads.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perfcal_runtime.models.privacy import DETAILS

OUTPUT, ERRORS = "the output", "the standard error"
MOST_COMPARED_BYTES = 2**25
#: A run in single precision drifts by up to about this much if it adds in another order.
TOLERANCE = 1e-4
#: Numbers below the first are taken for residuals, which agree if they are within a factor of the
#: second. All below the third are the rounding errors of double precision.
RESIDUAL, _RESIDUAL_FACTOR, _ROUNDING_ERROR = 1e-5, 1e3, 1e-13
#: With so many digits printed, the last one may well round the other way.
_MANY_DIGITS = 4
_QUOTED_CHARACTERS = 200

_NUMBER = re.compile(r"(?i)[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?|\b(?:nan|inf)\b)")
_THREADS = r"threads?|cores?|cpus?|processors?|n(?:um_?)?threads"
_TIMES = r"elapsed|wall|took|(?:cpu|user|system|real|total|run|execution) ?time"
#: The labels before such a number, and the units after it.
_LABEL = re.compile(
    rf"(?i)(?:(?<![a-z])(?<!# )(?:{_THREADS}|{_TIMES}|seconds|[mgt]flops?|pid)(?![a-z])"
    r"[^#,;]{0,24}|(?:^\W*time|\btime_(?:s|ms|us|ns))\W*)$"
)
_UNIT = re.compile(
    rf"(?i)\s*(?:[muµn]?s(?:ecs?|econds?)?|min|[kmgt](?:i?b|flops?)|(?:\w+ )?(?:{_THREADS}))\b"
)
_CLOCK = re.compile(r"#:#:#")
#: Another setting may print such lines of its own, or other words in them.
_ABOUT_THE_RUN = re.compile(rf"(?i)(?<![a-z])(?:{_THREADS}|{_TIMES}|openmp|omp|mkl|blis)\b|blas\b")

_Row = tuple[int, str]  # a line's number and its text
#: A text's lines by their forms, a NumPy array, or the digest of any other file.
_Contents = dict[str, list[_Row]] | np.ndarray | bytes
Answer = Mapping[str, _Contents]  # by the name of the stream or file


class _Difference(NamedTuple):
    name: str
    form: str | None  # None for the whole file
    column: int | None  # None for the number of such lines
    text: str


def read_answer(files: Mapping[str, Path]) -> Answer:
    found = {}
    for name, path in files.items():
        try:
            found[name] = _contents(path)
        except (OSError, ValueError, EOFError):
            found[name] = b""
    return found


def _contents(path: Path) -> _Contents:
    if path.stat().st_size <= MOST_COMPARED_BYTES:
        if path.suffix == ".npy" and (array := np.load(path)).dtype.kind in "biufc":
            return np.asarray(array)
        if b"\0" not in (data := path.read_bytes()):
            forms: dict[str, list[_Row]] = {}
            for number, line in enumerate(data.decode(errors="replace").splitlines(), 1):
                form = " ".join(_NUMBER.sub(" # ", line.replace("#", "")).split())
                forms.setdefault(form, []).append((number, line))
            forms.pop("", None)
            return forms
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class Answers:
    """Compares answers with one that the program gave as it is."""

    def __init__(self, reference: Answer) -> None:
        self._reference = reference
        self._varying: set[tuple[str, str | None, int | None]] = set()

    def add_as_it_is(self, answer: Answer) -> None:
        self._varying |= {each[:3] for each in self._differences(answer)}

    def wrong(self, answer: Answer) -> str | None:
        """How it differs by more than rounding, if it does."""
        return next((d.text for d in self._differences(answer) if not self._excuse(d)), None)

    def not_compared(self, answer: Answer) -> list[str]:
        """What differs in an answer that is not wrong, and why that says nothing."""
        names: dict[str, dict[str, None]] = {}
        for each in self._differences(answer):
            names.setdefault(self._excuse(each) or "", {})[each.name] = None
        return [excuse.format(some_names(list(some))) for excuse, some in names.items() if excuse]

    def _excuse(self, difference: _Difference) -> str | None:
        name, form, column, text = difference
        if not text:
            return "{}, as binary or large files are not read"
        # A line with a random word has a new form in each run.
        is_new = form is not None and form not in self._reference[name]
        new_forms_vary = is_new and any(n == name and c is None for n, _, c in self._varying)
        if new_forms_vary or self._varying & {(name, form, column), (name, form, None)}:
            return "what varies from run to run in {}"
        if form is not None and _describes_the_run(form, column):
            return "times and counts of threads in {}"
        if form is not None and column is None and name == ERRORS:
            return "messages in {}"
        return None

    def _differences(self, answer: Answer) -> Iterator[_Difference]:
        for name, old in self._reference.items():
            if (new := answer.get(name)) is None:
                yield _Difference(name, None, None, f"a file was not written{DETAILS}{name}")
            elif isinstance(old, dict) and isinstance(new, dict):
                yield from _text_differences(name, old, new)
            elif isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
                if text := _array_difference(old, new):
                    yield _Difference(name, None, None, f"it changes an array{DETAILS}{name}{text}")
            elif type(old) is not type(new) or old != new:
                yield _Difference(name, None, 0, "")


def some_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _describes_the_run(form: str, column: int | None) -> bool:
    if column is None:
        return bool(_ABOUT_THE_RUN.search(form))
    parts = form.split("#")
    before, after = "#".join(parts[: column + 1]), "#".join(parts[column + 1 :])
    around = f"{before[-8:]}#{after[:8]}".replace(" ", "")
    return bool(_LABEL.search(before) or _UNIT.match(after) or _CLOCK.search(around))


def _text_differences(
    name: str, old: Mapping[str, list[_Row]], new: Mapping[str, list[_Row]]
) -> Iterator[_Difference]:
    """The first of each form's column."""

    def difference(form: str, column: int | None, row: _Row, change: str) -> _Difference:
        where = f"line {row[0]} of {name}"
        return _Difference(name, form, column, f"it changes the answer{DETAILS}{where}, {change}")

    for form in {**old, **new}:
        olds, news = old.get(form, []), new.get(form, [])
        seen: set[int] = set()
        for before, after in zip(olds, news, strict=False):
            for column in _changed_columns(before[1], after[1]) - seen:
                seen.add(column)
                yield difference(
                    form, column, before, f"{_quoted(before)}, became {_quoted(after)}"
                )
        for row in olds[len(news) :][:1]:
            yield difference(form, None, row, f"{_quoted(row)}, is missing")
        for row in news[len(olds) :][:1]:
            yield difference(form, None, row, f"{_quoted(row)}, is new")


def _quoted(row: _Row) -> str:
    return repr(" ".join(row[1].split())[:_QUOTED_CHARACTERS])


def _changed_columns(old: str, new: str) -> set[int]:
    if old == new:
        return set()
    pairs = zip(*(_NUMBER.findall(each.replace("#", "")) for each in (old, new)), strict=True)
    return {column for column, pair in enumerate(pairs) if not _agree(*map(str.lower, pair))}


def _agree(old: str, new: str) -> bool:
    """Whether two printed numbers are equal up to rounding. Whole numbers must be equal."""
    if old.lstrip("+-").isdecimal() and new.lstrip("+-").isdecimal():
        return old.lstrip("+") == new.lstrip("+") or not (old + new).strip("+-0")
    a, b = (float(each.replace("d", "e")) for each in (old, new))
    if not (math.isfinite(a) and math.isfinite(b)):
        return str(a) == str(b)
    small, large = sorted((abs(a), abs(b)))
    if large < RESIDUAL and large <= _RESIDUAL_FACTOR * max(small or large, _ROUNDING_ERROR):
        return True
    return abs(a - b) <= max(TOLERANCE * large, 1.5 * min(_last_place(old), _last_place(new)))


def _last_place(number: str) -> float:
    """The value of the last digit, or 0 where there are too few for it to be in doubt."""
    digits, _, exponent = number.lstrip("+-").replace("d", "e").partition("e")
    if len(digits.replace(".", "")) < _MANY_DIGITS:
        return 0.0
    return float(f"1e{int(exponent or 0) - len(digits.partition('.')[2])}")


def _array_difference(old: np.ndarray, new: np.ndarray) -> str | None:
    if old.shape != new.shape:
        return f" has the shape {new.shape} for {old.shape}"
    same = old == new
    if old.dtype.kind in "fc" and not same.all():
        # An element that is small by cancellation has the rounding errors of a typical one.
        typical = np.median(np.abs(old[np.isfinite(old)])) if np.isfinite(old).any() else 0
        same = np.isclose(new, old, TOLERANCE, TOLERANCE * typical, equal_nan=True)
    if same.all():
        return None
    at = np.unravel_index(same.argmin(), same.shape)
    return f"{list(map(int, at))}, {old[at]}, became {new[at]}"
