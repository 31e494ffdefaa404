"""The text of a codelet's model file, in formats 42 to 45. Times there are microseconds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from perfcal.files import read_text
from perfcal.formats.code.identifiers import plain
from perfcal_runtime.errors import InputError

MAX_BYTES = 20_000_000
VERSIONS = (42, 43, 44, 45)
CPU, CUDA = 0, 1
#: Our kind of device for each of StarPU's worker types.
KIND_OF_TYPE = {CPU: "cpu", CUDA: "cuda"}
_POSITIONAL_TYPES = 5  # formats 42 and 43 list CPU, CUDA, OpenCL, MIC and SCC devices in turn

#: StarPU has no notion of device classes, so ours travel in a comment that it skips.
_CLASS_COMMENT = "# perfcal device class: "


@dataclass(frozen=True)
class HistoryEntry:
    """The times of the tasks that share a footprint."""

    footprint: int
    size: int  # bytes
    flops: float
    mean: float
    deviation: float
    count: int
    line: int = 0


@dataclass(frozen=True)
class StarpuWorker:
    """What ran the tasks."""

    type: int
    id: int
    cores: int = 1
    device: str | None = None  # its class, in a file that perfcal wrote


@dataclass(frozen=True)
class Block:
    """The model of one implementation on one worker, or on several that work together."""

    workers: tuple[StarpuWorker, ...]
    histories: tuple[HistoryEntry, ...]
    implementation: int = 0


class DamagedFile(InputError):
    """A file does not follow its grammar."""

    def __init__(self, path: Path, line: int, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}")
        self.line = line
        self.cause = cause


class _Lines:
    """The lines that carry data, read one at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = enumerate(read_text(path, MAX_BYTES).rstrip().split("\n"), 1)
        self.number = 0
        self.device: str | None = None

    def fields(self, what: str) -> list[str]:
        for number, line in self._lines:
            self.number = number
            if line.startswith(_CLASS_COMMENT):
                self.device = line.removeprefix(_CLASS_COMMENT).strip()
            elif fields := line.partition("#")[0].split():
                return fields
        raise self.damaged(what, "the end of the file")

    def damaged(self, what: str, found: str) -> DamagedFile:
        cause = f"damaged: expected {what}, found {found}; let StarPU calibrate it again"
        return DamagedFile(self._path, self.number, cause)

    def count(self, what: str) -> int:
        text = " ".join(self.fields(what))
        if not re.fullmatch(r"\d{1,9}", text):
            raise self.damaged(what, f"{text!r:.60}")
        return int(text)

    def numbers(self, what: str, length: int | None) -> None:
        """Pass over a line of a regression, which knows bytes and no shapes."""
        fields = self.fields(what)
        try:
            values = [float(field) for field in fields]
        except ValueError:
            values = []
        if not values or len(values) != (length or values[0] + 1):
            raise self.damaged(what, f"{' '.join(fields)!r:.60}")


def read_codelet_file(path: Path) -> list[Block]:
    lines = _Lines(path)
    version = lines.count("a format version")
    if version not in VERSIONS:
        cause = f"format {version} is not one of {VERSIONS[0]} to {VERSIONS[-1]}"
        raise DamagedFile(path, lines.number, cause)
    return [
        Block(workers, _histories(lines, version), implementation)
        for workers in (_combinations(lines) if version >= 44 else _positions(lines))
        for implementation in range(lines.count("a number of implementations"))
    ]


def _combinations(lines: _Lines) -> Iterator[tuple[StarpuWorker, ...]]:
    parts = ("a device type", "a device id", "a number of cores")
    for _ in range(lines.count("a number of combinations")):
        lines.device = None
        workers = []
        for _ in range(lines.count("a number of devices")):
            kind, number, cores = map(lines.count, parts)
            workers.append(StarpuWorker(kind, number, cores, lines.device))
        yield tuple(workers)


def _positions(lines: _Lines) -> Iterator[tuple[StarpuWorker, ...]]:
    for kind in range(_POSITIONAL_TYPES):
        for number in range(lines.count("a number of devices")):
            for width in range(lines.count("a number of worker widths")):
                yield (StarpuWorker(kind, number, width + 1),)


def _histories(lines: _Lines, version: int) -> tuple[HistoryEntry, ...]:
    count = lines.count("a number of history entries")
    lines.numbers("the 9 numbers of a linear regression", 9)
    lines.numbers("the 3 numbers of a non-linear regression", 3)
    if version >= 45:
        lines.numbers("a count and that many coefficients", None)
    return tuple(_history(lines) for _ in range(count))


def _history(lines: _Lines) -> HistoryEntry:
    what = "a history entry (hash size flops mean dev sum sum2 n)"
    fields = lines.fields(what)
    try:
        hashed, size, flops, mean, deviation, _, _, count = (
            [*fields[:2], "0", *fields[2:]] if len(fields) == 7 else fields  # old ones lack flops
        )
        numbers = int(hashed, 16), int(size), float(flops), float(mean), float(deviation)
        history = HistoryEntry(*numbers, int(count), lines.number)
    except ValueError:
        raise lines.damaged(what, f"{' '.join(fields)!r:.60}") from None
    if not (0 <= history.footprint < 2**32 and history.size >= 0 and 0 <= history.count < 2**32):
        raise lines.damaged(what, f"{' '.join(fields)!r:.60}")
    return history


def format_codelet_file(blocks: Sequence[Block], comments: Sequence[str] = ()) -> str:
    """Format 45, for blocks of one worker and one implementation each."""
    lines = ["# Written by perfcal from a cost model.", *(f"# {each}" for each in comments)]
    lines += ["# format", "45", "# combinations", str(len(blocks))]
    for block in blocks:
        (worker,) = block.workers
        lines += ["", _CLASS_COMMENT + plain(worker.device or "")[:200]]
        lines += ["# devices, type, id, cores, implementations, entries"]
        lines += map(str, (1, worker.type, worker.id, worker.cores, 1, len(block.histories)))
        lines += ["# no regression", "0 0 0 0 nan nan 0 0 0", "nan nan nan", "0"]
        lines += ["# hash\tsize\tflops\tmean (us)\tdev (us)\tsum\tsum2\tn"]
        lines += map(_format_history, block.histories)
    return "\n".join(lines) + "\n"


def _format_history(each: HistoryEntry) -> str:
    # StarPU goes on from the sums when it calibrates further, so they must give the same mean.
    sums = each.count * each.mean, each.count * math.hypot(each.mean, each.deviation) ** 2
    numbers = (f"{value:.12e}" for value in (each.flops, each.mean, each.deviation, *sums))
    return "\t".join([f"{each.footprint:08x}", str(each.size), *numbers, str(each.count)])
