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
#: Numbers below this share of their column's scale are near zero, as residuals are. They agree if
#: they are within a factor of each other, or as small as the rounding errors of double precision.
_NEAR_ZERO, _RESIDUAL_FACTOR, _ROUNDING_ERROR = 1e-5, 1e3, 1e-10
#: With so many digits printed, the last one may well round the other way.
_MANY_DIGITS = 4
_QUOTED_CHARACTERS = 200

_NUMBER = re.compile(
    r"(?i)[-+]?(?:0x[01]\.?[\da-f]*p[-+]\d{1,3}|(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?|\b(?:nan|inf)\b)"
)
_THREADS = r"threads?|cores?|cpus?|processors?|n(?:um_?)?threads"
_TIMES = r"elapsed|wall|took|(?:cpu|user|system|real|total|run|execution) ?time"
#: The labels before such a number, and the units after it.
_LABEL = re.compile(
    rf"(?i)(?:(?<![a-z])(?<!# )(?:{_THREADS}|{_TIMES}|seconds|[mgt]flops?|pid)(?![a-z])"
    r"[^#,;]{0,24}|^\W*time\W*|\btime[^#,;]{0,8}[:=]\W*)$"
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
    excuse: str | None = None  # why it may be no fault, with a place for the name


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
        self._varying |= {each[:3] for each in self._differences(answer) if not each.excuse}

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
        name, form, column, _, excuse = difference
        # A line with a random word has a new form in each run.
        is_new = form is not None and form not in self._reference[name]
        new_forms_vary = is_new and any(n == name and c is None for n, _, c in self._varying)
        if new_forms_vary or self._varying & {(name, form, column), (name, form, None)}:
            return "what varies from run to run in {}"
        if form is not None and _describes_the_run(form, column):
            return "times and counts of threads in {}"
        if form is not None and column is None and name == ERRORS:
            return "messages in {}"
        return excuse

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
                yield _Difference(name, None, 0, "", "{}, as binary or large files are not read")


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
        where = f"line {row[0]} of {name}, {_quoted(row)}"
        return _Difference(name, form, column, f"it changes the answer{DETAILS}{where}, {change}")

    unlike = {row[0]: row for form in new.keys() - old.keys() for row in new[form]}
    for form in {**old, **new}:
        olds, news = old.get(form, []), new.get(form, [])
        for row in olds[len(news) :][:1]:
            change = f"became {_quoted(unlike[row[0]])}" if row[0] in unlike else "is missing"
            yield difference(form, None, row, change)
        for row in news[len(olds) :][:1]:
            yield difference(form, None, row, "is new")
        if all(a[1] == b[1] for a, b in zip(olds, news, strict=False)):
            continue
        for column, numbers in enumerate(zip(_columns(olds), _columns(news), strict=True)):
            if found := _first_change(list(zip(*numbers, strict=False))):
                at, is_near_zero = found
                first = difference(form, column, olds[at], f"became {_quoted(news[at])}")
                yield first._replace(excuse="numbers near zero in {}" if is_near_zero else None)


def _quoted(row: _Row) -> str:
    return repr(" ".join(row[1].split())[:_QUOTED_CHARACTERS])


def _columns(rows: list[_Row]) -> Iterator[tuple[str, ...]]:
    return zip(*(_NUMBER.findall(line.replace("#", "").lower()) for _, line in rows), strict=True)


def _first_change(pairs: list[tuple[str, ...]]) -> tuple[int, bool] | None:
    """Its row, and whether all changes of this column of old and new numbers are near zero."""
    changed = [row for row, (old, new) in enumerate(pairs) if old != new and not _agree(old, new)]
    if not changed:
        return None
    # Where most of a column agrees, it holds results, and those give its scale.
    sizes = np.abs([[_value(each) for each in pair] for pair in pairs])
    agreeing = [each for each in np.delete(sizes[:, 0], changed) if 0 < each < math.inf]
    scale = np.quantile(agreeing, 0.9) if len(agreeing) > len(changed) else 1.0
    for row in changed:
        small, large = sizes[row].min(), sizes[row].max()
        is_close = large <= _RESIDUAL_FACTOR * (small or large)
        is_near_zero = large < _ROUNDING_ERROR or (large < _NEAR_ZERO * scale and is_close)
        if not is_near_zero or all(map(_is_whole, pairs[row])):
            return row, False
    return changed[0], True


def _value(number: str) -> float:
    return float.fromhex(number) if "x" in number else float(number.replace("d", "e"))


def _is_whole(number: str) -> bool:
    return number.lstrip("+-").isdecimal()


def _agree(old: str, new: str) -> bool:
    """Whether two printed numbers are equal up to rounding. Whole numbers must be equal."""
    a, b = _value(old), _value(new)
    if _is_whole(old) and _is_whole(new):
        return a == b and old.lstrip("+-0") == new.lstrip("+-0")
    if not (math.isfinite(a) and math.isfinite(b)):
        return str(a) == str(b)
    return math.isclose(a, b, rel_tol=TOLERANCE, abs_tol=1.5 * min(map(_last_place, (old, new))))


def _last_place(number: str) -> float:
    """The value of the last digit, or 0 where there are too few for it to be in doubt."""
    digits, _, exponent = number.lstrip("+-").replace("d", "e").partition("e")
    if "x" in number or len(digits.replace(".", "")) < _MANY_DIGITS:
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
