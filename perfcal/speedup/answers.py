"""Whether a run gave the same answer as the program does as it is, up to rounding.

Each line of the output and of the written files is split into its numbers and its *form*, which is
the rest. Lines of one form make a table, so the order of different lines does not matter:

    step 1 energy -7.25 in 0.31 s        step # energy # in # s  ->  1  -7.25  0.31
    step 2 energy -7.31 in 0.29 s                                    2  -7.31  0.29

What differs between runs of the program as it is cannot be compared. Neither can a number that
describes the run, such as its time or its threads.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perfcal.speedup.files import series
from perfcal_runtime.models.privacy import DETAILS

OUTPUT, ERRORS = "the output", "the standard error"
MOST_COMPARED_BYTES = 2**25
#: Of a longer text, so many lines are compared at each end.
_END_LINES = 20_000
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
_OF_THE_RUN = (
    r"threads?|nthreads|cores?|cpus?|processors?|elapsed|wall|took|duration|seconds|[mgt]flops?|pid"
    r"|(?:cpu|user|system|real|total|run|execution|wall) ?time|^time|time(?=[^#,;]{0,8}[:=])"
)
#: What may stand between such a label and its number.
_AFTER_LABEL = r"(?:[^#a-z]|time|clock|used|size|per|mpi|process|rank|in|is|was|[muµn]?s(?:ec)?)*$"
#: After such a number. Before a further number, the word is that one's label.
_UNIT = re.compile(
    r"(?i)\s*(?:[muµn]?s(?:ecs?|econds?)?|min|[kmgt](?:i?b|flops?)|(?:\w+ )?(?:thread|core|cpu)s?)"
    r"\b(?![\s=:]*#)"
)
_CLOCK = "# : # : #"
#: Another setting may print such lines of its own, or other words in them.
_LIBRARIES = r"thread|openmp|omp\b|mkl|blis\b|\w*blas\b"

_Line = tuple[int, str]  # its number and its text


@dataclass(frozen=True)
class _Contents:
    """A file's digest, with its array or its text if it is small enough to be compared."""

    digest: bytes
    array: np.ndarray | None = None
    text: str | None = None

    @cached_property
    def forms(self) -> dict[str, list[_Line]]:
        lines = list(enumerate((self.text or "").split("\n"), 1))
        del lines[_END_LINES:-_END_LINES]
        forms: dict[str, list[_Line]] = {}
        for number, whole in lines:
            line = whole.rstrip().rpartition("\r")[2].replace("#", "")  # as a progress bar ends
            forms.setdefault(" ".join(_NUMBER.sub(" # ", line).split()), []).append((number, line))
        return {form: own for form, own in forms.items() if form}


Answer = Mapping[str, _Contents]  # by the name of the stream or file


class Discrepancy(NamedTuple):
    name: str
    form: str | None  # None for the whole file
    column: int | None  # None for the number of such lines
    lines: Mapping[int, Callable[[], str]]  # by their numbers, each with what says how it differs
    excuse: str | None = None  # why it may be no fault, with a place for the name


def read_answer(files: Mapping[str, Path]) -> Answer:
    return {name: _contents(path) for name, path in files.items()}


def _contents(path: Path) -> _Contents:
    found = _Contents(os.urandom(8))  # one that cannot be read equals no other
    with suppress(OSError, ValueError, EOFError), path.open("rb") as file:
        found = _Contents(hashlib.file_digest(file, "sha256").digest())
        if file.tell() > MOST_COMPARED_BYTES:
            return found
        if path.suffix == ".npy" and (array := np.load(path)).dtype.kind in "biufc":
            return replace(found, array=array)
        if b"\0" not in (data := path.read_bytes()):
            return replace(found, text=data.decode(errors="replace"))
    return found


class Answers:
    """Compares answers with one that the program gave as it is.

    variables: of the user's choice. The program may print their values.
    """

    def __init__(self, reference: Answer, variables: Iterable[str] = ()) -> None:
        self._reference = reference
        self._varying: dict[tuple[str, str | None, int | None], set[int]] = defaultdict(set)
        words = [each for name in variables for each in (name, *re.findall(r"[A-Za-z]{4,}", name))]
        self._label = re.compile(
            rf"(?i)(?<![a-z])(?:{'|'.join([_OF_THE_RUN, *words])}){_AFTER_LABEL}"
        )
        self._topic = re.compile(rf"(?i)(?<![a-z])(?:{'|'.join([_LIBRARIES, _CLOCK, *words])})")

    def add_as_it_is(self, answer: Answer) -> None:
        for each in self.discrepancies(answer):
            if not each.excuse:
                self._varying[each[:3]] |= each.lines.keys()

    def discrepancies(self, answer: Answer) -> list[Discrepancy]:
        found: list[Discrepancy] = []
        renumbered = {series(name): answer[name] for name in answer.keys() - self._reference.keys()}
        for name, old in self._reference.items():
            if (new := answer.get(name) or renumbered.get(series(name))) is None:
                found.append(Discrepancy(name, None, None, {0: partial(str, f"{name} is missing")}))
            elif new.digest != old.digest:
                found += _discrepancies(name, old, new)
        return found

    def fault(self, found: Iterable[Discrepancy]) -> str | None:
        """The first of these that is more than rounding."""
        for each in found:
            if not self._excuse(each):
                line = min(each.lines.keys() - self._varying.get(each[:3], set()))
                return f"it changes the answer{DETAILS}{each.lines[line]()}"
        return None

    def not_compared(self, found: Iterable[Discrepancy]) -> list[str]:
        """Why those that are no fault say nothing, each cause with its first place in a file."""
        places: dict[str, dict[str, str]] = defaultdict(dict)
        for each in found:
            line = f"line {min(each.lines)} of " if any(each.lines) else ""
            places[self._excuse(each) or ""].setdefault(each.name, line + each.name)
        return [f"{why} ({some_names([*own.values()])})" for why, own in places.items() if why]

    def _excuse(self, found: Discrepancy) -> str | None:
        name, form, column, _, excuse = found
        if excuse:
            return excuse
        if self._varies(found):
            return "what varies from run to run"
        if form is not None and column is None and (name == ERRORS or self._topic.search(form)):
            return "messages"
        if form is not None and column is not None and self._describes_the_run(name, form, column):
            return "times and settings"
        return None

    def _varies(self, found: Discrepancy) -> bool:
        name, form, _, lines, _ = found
        forms = self._reference[name].forms
        if form is not None and form not in forms:
            # A line with a random word has a new form in each run, but its place or its beginning.
            others = (key for key in self._varying if key[0] == name and key[1] and key[2] is None)
            return any(str(o[1])[:8] == form[:8] or self._varying[o] & set(lines) for o in others)
        seen = self._varying.get(found[:3], set())
        # A coarse timer varies in only some rows of its column.
        is_column = len(seen) > max(1, len(forms.get(form or "", ())) / 4)
        return (name, form, None) in self._varying or is_column or lines.keys() <= seen

    def _describes_the_run(self, name: str, form: str, column: int) -> bool:
        parts = form.split("#")
        before, after = "#".join(parts[: column + 1]), "#".join(parts[column + 1 :])
        titles = re.split("[,;]", next(iter(self._reference[name].forms)))
        if 1 < len(titles) == len(re.split("[,;]", form)) and "#" not in "".join(titles):  # CSV
            before = f"{titles[len(re.findall('[,;]', before))].strip()}:"
        is_clock = _CLOCK in f"{before[-8:]}#{after[:8]}"
        return bool(is_clock or self._label.search(before) or _UNIT.match(after))


def some_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _discrepancies(name: str, old: _Contents, new: _Contents) -> Iterator[Discrepancy]:
    if old.array is not None and new.array is not None:
        if text := _array_change(old.array, new.array):
            yield Discrepancy(name, None, 0, {0: partial(str, name + text)})
        return
    if old.text is None or new.text is None or old.text.count("\n") > 2 * _END_LINES:
        yield Discrepancy(name, None, 0, {}, "binary files, and all or the middle of large ones")
    if old.text is None or new.text is None:
        return

    def says(line: _Line, other: _Line | str) -> Callable[[], str]:
        return lambda: f"line {line[0]} of {name}, {_quoted(line)}, {_change(other)}"

    unlike = {line[0]: line for form in new.forms.keys() - old.forms for line in new.forms[form]}
    for form in {**old.forms, **new.forms}:
        olds, news = old.forms.get(form, []), new.forms.get(form, [])
        extra = {each[0]: says(each, unlike.get(each[0], "missing")) for each in olds[len(news) :]}
        if extra := extra or {each[0]: says(each, "new") for each in news[len(olds) :]}:
            yield Discrepancy(name, form, None, extra)
        if all(a[1] == b[1] for a, b in zip(olds, news, strict=False)):
            continue
        for column, numbers in enumerate(zip(_columns(olds), _columns(news), strict=True)):
            changed, near_zero = _changed_rows(list(zip(*numbers, strict=False)))
            if lines := {olds[row][0]: says(olds[row], news[row]) for row in changed or near_zero}:
                yield Discrepancy(
                    name, form, column, lines, None if changed else "numbers near zero"
                )


def _quoted(line: _Line) -> str:
    return repr(" ".join(line[1].split())[:_QUOTED_CHARACTERS])


def _change(other: _Line | str) -> str:
    return f"is {other}" if isinstance(other, str) else f"became {_quoted(other)}"


def _columns(lines: list[_Line]) -> Iterator[tuple[str, ...]]:
    return zip(*(_NUMBER.findall(text.lower()) for _, text in lines), strict=True)


def _changed_rows(pairs: list[tuple[str, ...]]) -> tuple[list[int], list[int]]:
    """Of a column of old and new numbers: those that differ, and those near zero that do."""
    rows = [row for row, (old, new) in enumerate(pairs) if old != new and not _agree(old, new)]
    if not rows:
        return [], []
    small, large = np.sort(np.abs([[_value(each) for each in pair] for pair in pairs])).T
    # Where most of a column agrees, it holds results, and those give its scale.
    agreeing = [each for each in np.delete(large, rows) if 0 < each < math.inf]
    scale = np.quantile(agreeing, 0.9) if len(agreeing) > len(rows) else 1.0
    is_close = (small == 0) | (large <= _RESIDUAL_FACTOR * small)
    is_tiny = (large < _ROUNDING_ERROR) | ((large < _NEAR_ZERO * scale) & is_close)
    near_zero = {row for row in rows if is_tiny[row] and not all(map(_is_whole, pairs[row]))}
    return [row for row in rows if row not in near_zero], sorted(near_zero)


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


def _array_change(old: np.ndarray, new: np.ndarray) -> str | None:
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
