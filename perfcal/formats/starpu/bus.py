"""StarPU's bus files: how many devices a host has, and how fast its memories exchange data."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from perfcal.files import read_text
from perfcal.formats.starpu.codelet_file import (
    MAX_BYTES,
    DamagedFile,
)
from perfcal.messages import Remarks
from perfcal_runtime.devices.base import HOST
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.classic import MICROSECOND
from perfcal_runtime.models.schema import Link

MAX_GPUS = 256
_COUNT = re.compile(r"\s*(\d{1,6})\s*#.*?\b(CPU|NUMA|CUDA)", re.IGNORECASE)


@dataclass(frozen=True)
class Bus:
    """Counts are 0 where the files do not tell."""

    cores: int = 0
    gpus: int = 0
    links: tuple[Link, ...] = ()


def read_bus(folder: Path, host: str, left_out: Remarks) -> Bus:
    config = folder / f"{host}.config"
    if not config.is_file():
        left_out.add(config, "absent, so the numbers of workers and the links are unknown")
        return Bus()
    path, counts, matrices = config, {}, []
    try:
        # The order of the lines changed between releases, and their labels did not.
        matches = map(_COUNT.match, read_text(config, MAX_BYTES).split("\n"))
        counts = {match[2].upper(): int(match[1]) for match in reversed([*filter(None, matches)])}
        if "CPU" not in counts or counts.get("CUDA", 0) > MAX_GPUS:
            counts = {}
            raise InputError("damaged: it does not give the numbers of CPUs and CUDA devices")
        nodes = {HOST: 0} | {
            f"cuda{gpu}": max(counts.get("NUMA", 1), 1) + gpu
            for gpu in range(counts.get("CUDA", 0))
        }
        for path in (folder / f"{host}.latency", folder / f"{host}.bandwidth"):
            matrices.append(_read_matrix(path, nodes) if len(nodes) > 1 else {})
    except DamagedFile as error:
        left_out.add(path, error.cause, error.line)
    except InputError as error:
        left_out.add(path, str(error))
    latencies, bandwidths = matrices if len(matrices) == 2 else ({}, {})
    links = tuple(
        Link(
            source=source,
            target=target,
            latency=latency * MICROSECOND,
            bandwidth=bandwidths[source, target] / MICROSECOND,
        )
        for (source, target), latency in latencies.items()
        if bandwidths.get((source, target))
    )
    return Bus(counts.get("CPU", 0), counts.get("CUDA", 0), links)


def _read_matrix(path: Path, nodes: dict[str, int]) -> dict[tuple[str, str], float]:
    """The value from each of the nodes to each other one, where it was measured."""
    lines = enumerate(read_text(path, MAX_BYTES).split("\n"), 1)
    rows = [(number, cells) for number, line in lines if (cells := line.partition("#")[0].split())]
    values = {}
    for source, target in itertools.permutations(nodes, 2):
        number, cells = rows[nodes[source]] if nodes[source] < len(rows) else (len(rows) + 1, [])
        try:
            value = float(cells[nodes[target]])
        except (IndexError, ValueError):
            cause = f"damaged: no number from {source} to {target}, so the links are unknown"
            raise DamagedFile(path, number, cause) from None
        if 0 <= value < 1e12:  # nan marks a node that was not in use
            values[source, target] = value
    return values
