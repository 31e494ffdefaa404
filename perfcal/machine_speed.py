"""How fast the machine runs, by two reference loops that depend on no BLAS.

On a shared or throttled machine, interference makes everything take longer for a while. The
arithmetic loop shows it: that loop's usual quick time is the *baseline speed*, which models
describe. The loops are C, so without a compiler the speed is unknown.
"""

from __future__ import annotations

import ctypes
import math
import os
import random
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from perfcal_runtime import kernels
from perfcal_runtime.compiling import compiled
from perfcal_runtime.models.schema import Entry, MachineSpeed

#: Readings within this multiple of the quick ones are at the baseline speed. Clock steps stay below
#: it, and a second hardware thread on the core adds 15% or more.
_AT_BASELINE = 1.08
#: The baseline speed must last for this share of the readings, so a short boost does not set it.
_BASELINE_SHARE = 0.1
#: A slower reading was interrupted, and says nothing of the speed.
MOST_SLOWDOWN = 3.0
#: A core that does little vector arithmetic throttles it, and takes up to this long to regain its
#: speed. AMD's Zen 2 starts at four fifths of it, and Zen 3 at a third.
_RAMP_SECONDS = 6e-3
_MONITOR_SECONDS = 0.2  # between readings, which then take at most 3% of one core
#: A kernel with fewer flops than this for each element of its operands waits for memory.
_MEMORY_BOUND_FLOPS = 16


class ReferenceLoops(NamedTuple):
    """Each runs its loop on the calling thread, and gives the seconds."""

    arithmetic: Callable[[], float]
    memory: Callable[[], float]

    def ramp_up(self, quickest: float, idle_seconds: float) -> None:
        """Run the arithmetic loop until it is about as quick as it has been.

        Interference may keep it slower, so it runs no longer than the vector units were idle.
        """
        left = min(idle_seconds, _RAMP_SECONDS)
        while left > 0 and (seconds := self.arithmetic()) > _AT_BASELINE * quickest:
            left -= 2 * seconds  # a reading has two runs; time off the core must not count


def reference_loops() -> ReferenceLoops | None:
    library = compiled(Path(__file__).with_name("reference_loops.c"))
    if library is None:
        return None
    library.perfcal_arithmetic.restype = library.perfcal_memory.restype = ctypes.c_double
    return ReferenceLoops(library.perfcal_arithmetic, library.perfcal_memory)


def baseline_seconds(readings: ArrayLike) -> float:
    """A loop's time without interference: the median of its quick readings."""
    seconds = np.asarray(readings, dtype=float)
    quick = np.quantile(seconds, _BASELINE_SHARE, method="lower")
    return float(np.median(seconds[seconds <= _AT_BASELINE * quick]))


def speed_of(arithmetic: ArrayLike, memory: ArrayLike, spans: ArrayLike = 1.0) -> MachineSpeed:
    """The speed that these readings show. `spans` is the time that each arithmetic one covers."""
    level = baseline_seconds(arithmetic)
    slowdowns = np.minimum(np.asarray(arithmetic, dtype=float) / level, MOST_SLOWDOWN)
    weights = np.broadcast_to(np.asarray(spans, dtype=float), slowdowns.shape)
    return MachineSpeed(
        arithmetic_seconds=level,
        memory_seconds=float(np.median(np.asarray(memory, dtype=float))),
        mean_slowdown=float(np.average(slowdowns, weights=weights)),
    )


def slowdown(old: Entry, new: Entry) -> float | None:
    """How many times longer this kernel took for `new` through the machine's speed alone.

    None unless both entries have a saved speed. A kernel that streams cold operands follows
    both loops, and any other the arithmetic one.
    """
    if old.speed is None or new.speed is None:
        return None
    arithmetic = new.speed.arithmetic_seconds / old.speed.arithmetic_seconds
    memory = new.speed.memory_seconds / old.speed.memory_seconds
    return math.sqrt(arithmetic * memory) if _streams_memory(new) else arithmetic


def _streams_memory(entry: Entry) -> bool:
    kernel = kernels.find(entry.kernel) if entry.built_in else None
    if not (kernel and kernel.flops and kernel.operands and entry.conditions.cache == "cold"):
        return False
    call: dict[str, object] = dict.fromkeys(kernel.dims, 512)
    call |= {flag: values[0] for flag, values in kernel.flags.items()}
    elements = sum(math.prod(each.shape) for each in kernel.operands(**call))
    return bool(kernel.flops(**call) < _MEMORY_BOUND_FLOPS * elements)


class SpeedMonitor:
    """Reads the loops now and then while a block runs. Afterwards `speed` has the result, or None.

    Interference hits cores one by one, so each reading is taken on a core that has just been busy.
    """

    def __init__(self) -> None:
        self.speed: MachineSpeed | None = None
        self._loops = reference_loops()
        self._readings: list[tuple[float, float]] = []
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._read_until_ended, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        if self._readings:
            self.speed = speed_of(*np.transpose(self._readings))

    def _read_until_ended(self) -> None:
        cpus, rng = sorted(os.sched_getaffinity(0)), random.Random(0)
        before, quickest = busy_ticks(), 0.0  # so that the first reading waits the whole time
        while self._loops is not None:
            has_ended = self._ended.wait(_MONITOR_SECONDS)
            now = busy_ticks()
            busy = [max(now.get(cpu, 0) - before.get(cpu, 0), 1e-3) for cpu in cpus]
            before = now
            with suppress(OSError):  # some sandboxes forbid pinning
                os.sched_setaffinity(0, rng.choices(cpus, busy))
            self._loops.ramp_up(quickest, _MONITOR_SECONDS)
            seconds = self._loops.arithmetic()
            quickest = min(quickest or seconds, seconds)
            self._readings.append((seconds, self._loops.memory()))
            if has_ended:
                return


def busy_ticks() -> dict[int, int]:
    """The clock ticks that each CPU has spent on programs so far."""
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    return {
        int(name[3:]): sum(map(int, ticks[:3]))
        for name, *ticks in rows
        if name.startswith("cpu") and name[3:].isdecimal()
    }
