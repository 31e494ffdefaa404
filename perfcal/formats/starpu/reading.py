"""Importing one host of a StarPU sampling folder, or one codelet file."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from perfcal.fit.diagnostics import impossible_rate
from perfcal.formats.base import ForeignModel
from perfcal.formats.starpu.bus import MAX_GPUS, Bus, read_bus
from perfcal.formats.starpu.codelet_file import (
    CUDA,
    KIND_OF_TYPE,
    Block,
    DamagedFile,
    HistoryEntry,
    read_codelet_file,
)
from perfcal.formats.starpu.dimensions import ShapeRecovery
from perfcal.formats.starpu.histories import HistoryTiming, fit_histories
from perfcal.formats.starpu.symbols import KNOWN, Symbol, kernel_flops, own_symbol
from perfcal.messages import Remarks
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.classic import MICROSECOND, file_of_entries
from perfcal_runtime.models.privacy import STARPU_HOST, host_digest
from perfcal_runtime.models.schema import Device

_ROOTS = (".", "sampling", ".starpu/sampling")

# StarPU's examples add the name of their BLAS to some symbols.
_BLAS_SUFFIX = re.compile(r"_(atlas|goto|openblas)$")


class CodeletFile(NamedTuple):
    """`codelets/VERSION/SYMBOL.HOST`"""

    path: Path
    symbol: str
    host: str


def codelet_files(path: Path) -> list[CodeletFile]:
    """The files of a sampling folder, of a folder in it or above it, with newer formats first."""
    if path.is_file():
        paths = [path]
    else:
        roots = [path / root / "codelets" for root in _ROOTS]
        folders = [each for root in (*roots, path) for each in root.glob("[0-9][0-9]")]
        folders += [path] if path.resolve().parent.name == "codelets" else []
        paths = [each for folder in sorted(folders)[::-1] for each in sorted(folder.iterdir())]
    named = ((each, *each.name.partition(".")[::2]) for each in paths if each.is_file())
    return [CodeletFile(*each) for each in named if each[1]]


def read_starpu(path: Path, host: str | None, symbols: Mapping[str, str]) -> ForeignModel:
    """One bad file or entry is reported, and does not stop the rest."""
    known = {**KNOWN, **{n: own_symbol(n, k, any_interface=True) for n, k in symbols.items()}}
    files = codelet_files(path)
    host = _choose_host(path, files, host)
    files = [each for each in files if each.host == host]
    reader = _Reader()
    for name in symbols.keys() - {each.symbol for each in files}:
        reader.left_out.add(path, f"host {host} has no symbol {name}")
    timings = [timing for each in files for timing in reader.timings(each, known)]
    if not timings:
        causes = "; ".join(map(str, reader.left_out.as_list()[:3])) or f"{path} holds no timings"
        raise InputError(f"nothing can be imported: {causes}")
    _flag_impossible_rates(timings, reader.suspect)
    bus = read_bus(files[0].path.absolute().parent.parent.parent / "bus", host, reader.left_out)
    entries, samples = fit_histories(timings, reader.left_out, reader.suspect)
    note = "Imported from StarPU, whose histories drop outliers and so understate the spread."
    file = msgspec.structs.replace(
        file_of_entries(entries, [note]),
        fingerprint=Fingerprint(hardware={STARPU_HOST: host_digest(host)}),
        devices=tuple(_devices(timings, bus)),
        links=bus.links,
    )
    return ForeignModel(
        format="StarPU",
        file=file,
        samples=samples,
        left_out=reader.left_out.as_list(),
        suspect=reader.suspect.as_list(),
    )


def _choose_host(path: Path, files: Sequence[CodeletFile], host: str | None) -> str:
    hosts = sorted({each.host for each in files})
    if host is None and len(hosts) == 1:
        return hosts[0]
    if host is None or host not in hosts:
        fault = "holds several hosts" if host is None else f"has no host {host!r}"
        raise InputError(f"{path} {fault}; choose one with --host: {', '.join(hosts)}")
    return host


class _Reader:
    def __init__(self) -> None:
        self.left_out = Remarks()
        self.suspect = Remarks()
        self._recovery = ShapeRecovery()
        self._read: dict[str, Path] = {}

    def timings(self, file: CodeletFile, known: Mapping[str, Symbol]) -> Iterator[HistoryTiming]:
        blocks = self._blocks(file)
        symbol = known.get(file.symbol) or known.get(_BLAS_SUFFIX.sub("", file.symbol))
        if blocks and symbol is None:
            advice = f"name its kernel with --symbols {file.symbol}=KERNEL"
            self.left_out.add(file.path, f"the symbol is not known; {advice}")
        elif symbol is not None:
            for block in blocks:
                for history in block.histories:
                    yield from self._timing(file.path, symbol, block, history)

    def _blocks(self, file: CodeletFile) -> list[Block]:
        if newer := self._read.get(file.symbol):
            self.left_out.add(file.path, f"format {newer.parent.name} has the same symbol")
            return []
        try:
            blocks = [block for block in read_codelet_file(file.path) if block.histories]
        except DamagedFile as error:
            self.left_out.add(file.path, error.cause, error.line)
            return []
        except InputError as error:
            self.left_out.add(file.path, str(error))
            return []
        if blocks:
            self._read[file.symbol] = file.path
        else:
            self.left_out.add(file.path, "no history entries (a regression records no shapes)")
        return blocks

    def _timing(
        self, path: Path, symbol: Symbol, block: Block, each: HistoryEntry
    ) -> Iterator[HistoryTiming]:
        if cause := _unusable(block, each):
            self.left_out.add(path, cause, each.line)
            return
        call = self._recovery.call(symbol, each.size, each.footprint)
        if call is None:
            cause = f"unknown shape: no {symbol.family} was found with this size and footprint"
            self.left_out.add(path, cause, each.line)
            return
        (worker,) = block.workers
        yield HistoryTiming(
            path=path,
            line=each.line,
            symbol=symbol,
            call=call,
            device=worker.device or KIND_OF_TYPE[worker.type],
            worker=worker,
            implementation=block.implementation,
            seconds=each.mean * MICROSECOND,
            deviation=each.deviation * MICROSECOND,
            count=each.count,
        )


def _flag_impossible_rates(timings: Sequence[HistoryTiming], suspect: Remarks) -> None:
    def too_fast(each: HistoryTiming, margin: float) -> bool:
        rate = margin * kernel_flops(*each.call) / each.seconds
        return bool(impossible_rate(each.call.kernel, each.device, rate, threads=1))

    # Once a device is known to be mistimed, a rate that is merely near the limit is suspect too.
    mistimed = {each.device for each in timings if too_fast(each, 1)}
    for each in timings:
        if each.device in mistimed and too_fast(each, 3):
            cause = "an impossible rate: only the launch seems to have been timed"
            suspect.add(each.path, cause, each.line)


def _unusable(block: Block, history: HistoryEntry) -> str | None:
    if len(block.workers) != 1 or block.workers[0].cores != 1:
        return "timed on several workers at once"
    if block.workers[0].type not in KIND_OF_TYPE or block.workers[0].id >= 1 << 16:
        return "timed on a device that is neither a CPU nor a CUDA GPU"
    if history.count == 0:
        return "no measurement yet"
    if not (1e-6 <= history.mean <= 1e15 and 0 <= history.deviation <= 1e15):
        return "the mean or the deviation is not a time"
    return None


def _devices(timings: Sequence[HistoryTiming], bus: Bus) -> Iterator[Device]:
    """With one class of a kind, it has all the host's workers; with more, those that were timed."""
    for kind in KIND_OF_TYPE:
        ids: dict[str, set[int]] = {}
        for each in timings:
            if each.worker.type == kind:
                ids.setdefault(each.device, set()).add(each.worker.id)
        for name, own in ids.items():
            if kind == CUDA:
                gpus = range(bus.gpus) if len(ids) == 1 and bus.gpus else sorted(own)[:MAX_GPUS]
                memories = tuple(f"cuda{gpu}" for gpu in gpus)
                yield Device(
                    name=name, kind=KIND_OF_TYPE[CUDA], workers=len(memories), memories=memories
                )
            else:
                free = bus.cores - bus.gpus if len(ids) == 1 else 0  # a core drives each GPU
                yield Device(name=name, kind="cpu", workers=free if free > 0 else len(own))
