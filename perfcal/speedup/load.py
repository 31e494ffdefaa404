"""Noticing other processes on the cores that the program may use."""

from __future__ import annotations

import math
import os
import time

from perfcal.machine_speed import busy_ticks
from perfcal_runtime.errors import InputError

#: Other processes disturb a run if they take more than this many of its cores, on average.
_TOLERATED_CORES = 0.25
#: The kernel counts each core's time in hundredths of a second. So a shorter time shows nothing,
#: and the sum over the cores errs by about this much, times the root of their number.
_SHORTEST_SECONDS, _COUNTING_ERROR = 0.1, 0.015
_PATIENCE_SECONDS, _LOOK_SECONDS = 15.0, 0.3


class OtherLoad:
    """The load of other processes since this was made. `quota` is the cores that we may keep busy.

    A container's quota may be less than the cores that it sees, and others are welcome to the rest.
    """

    def __init__(self, quota: int) -> None:
        self._quota, self._cpus = quota, os.sched_getaffinity(0)
        self._start, self._others = time.monotonic(), self._others_seconds()

    def _others_seconds(self) -> float:
        ticks = sum(count for cpu, count in busy_ticks().items() if cpu in self._cpus)
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()

    def cores(self, programs_seconds: float = 0.0) -> float:
        """The cores that they took, or 0 if that was too little to disturb the program."""
        time.sleep(max(self._start + _SHORTEST_SECONDS - time.monotonic(), 0))
        seconds = time.monotonic() - self._start
        taken = (self._others_seconds() - self._others - programs_seconds) / seconds
        error = _COUNTING_ERROR * math.sqrt(len(self._cpus)) / seconds
        spare = len(self._cpus) - self._quota
        return taken if taken - error > spare + _TOLERATED_CORES else 0.0


def wait_for_quiet(quota: int, seconds: float) -> None:
    """Raises InputError if the load lasts, or outlasts these seconds."""
    deadline = time.monotonic() + min(seconds, _PATIENCE_SECONDS)
    while True:
        load = OtherLoad(quota)
        time.sleep(_LOOK_SECONDS)
        if not (cores := load.cores()):
            return
        if time.monotonic() > deadline:
            raise lasting_load(cores)


def lasting_load(cores: float) -> InputError:
    return InputError(
        f"other processes keep {cores:.1f} of the cores busy, so no advice would hold for an idle "
        "machine. Run this when they have ended, or give --shared if such load is normal here, or "
        "if they work for the program"
    )
