"""What every workload offers."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from perfcal_runtime import InputError, Runtime
from perfcal_runtime.linalg import elementwise
from perfcal_runtime.simulation.autotune import choose_tile

Inputs = tuple[Any, ...]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What the user asked for. Each workload takes what applies to it, and refuses the rest."""

    dtype: np.dtype[Any]
    size: int | None = None
    columns: int | None = None
    matrix: Path | None = None


class Workload(ABC):
    """One `linalg` call. Making it checks the problem, and is quick."""

    name: ClassVar[str]
    c_source: ClassVar[Path] = elementwise.C_SOURCE  # of its kernels for the native executor
    shape: tuple[int, int]  # of its matrix
    serial_seconds = 0.0  # that a call spends before its tasks, unseen by a virtual clock

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.dtype = problem.dtype

    @abstractmethod
    def inputs(self, seed: int) -> Inputs:
        """The arguments of the call."""

    @abstractmethod
    def stand_ins(self) -> Inputs:
        """The same for a simulated runtime. They take no memory."""

    @abstractmethod
    def call(self, runtime: Runtime, inputs: Inputs, tile: int) -> Any:
        """The part that is timed. It leaves the inputs as they are."""

    @abstractmethod
    def residual(self, inputs: Inputs, result: Any) -> float:
        """The relative error, in norm."""

    @property
    @abstractmethod
    def flops(self) -> float:
        """Real operations, by the usual count."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that a real run needs, inputs and result included."""

    @property
    def output_bytes(self) -> int:
        """The part of `nbytes` that the call itself allocates."""
        return self.nbytes

    def require_tile(self, tile: int) -> None:  # noqa: B027
        """Refuse, with no work, a tile that would make too many tasks."""

    @property
    def longest(self) -> int:
        """The longest tiled axis."""
        return max(self.shape)

    @property
    def tolerance(self) -> float:
        """The greatest residual of a right result. Rounding errors add up like a random walk."""
        return float(10 * np.finfo(self.dtype).eps * max(self.longest, 16) ** 0.5)

    def pick_tile(self, runtime: Runtime, tile: int | None = None) -> int:
        """The tile asked for, or else the best for this runtime in simulation."""
        if tile is not None:
            return tile
        return choose_tile(
            runtime,
            (self.name, self.problem),
            max(self.longest, 1),
            lambda simulated, size: self.call(simulated, self.stand_ins(), size),
        )


def whole_number(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)
