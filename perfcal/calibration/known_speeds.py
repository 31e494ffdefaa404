"""The speeds at which this machine has run in earlier calibrations.

They show that a whole calibration ran on a slowed machine, which its own samples cannot.
`speeds.json` in the user's home holds the latest few for each processor and number of busy cores.
It gives a warning and changes no figure of a model, so it may be lost or removed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from perfcal.fit.warning_kinds import INTERFERENCE, SLOW_MACHINE
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.schema import (
    Diagnostic,
    Entry,
    MachineSpeed,
    with_warnings,
)
from perfcal_runtime.publishing import ANY_FILE, home, write_files

_KEPT = 20
#: A machine counts as slower than usual past this ratio. Steps of its clock stay below it.
_SLOWER = 1.08
#: Interference that adds more than this to the mean time is worth a warning.
_UNSTEADY = 1.25

Speeds = dict[str, list[MachineSpeed]]


def against_known_speeds(entries: Sequence[Entry], hardware: Mapping[str, str]) -> list[Entry]:
    """The entries, with a warning for those of a slow or unsteady machine.

    Their own speed becomes known too. `hardware` names the processor of each device class.
    """
    path = home() / "speeds.json"
    known: Speeds = defaultdict(list)
    with suppress(OSError, msgspec.DecodeError):
        known.update(msgspec.json.decode(path.read_bytes(), type=Speeds))
    judged, latest = [], {}
    for entry in entries:
        cores = (entry.conditions.threads or 1) * (entry.conditions.busy_workers or 1)
        name = f"{hardware.get(entry.device, '')}, {cores} busy"
        # A user's program or threads may slow the reference loop themselves.
        if entry.speed and entry.built_in:
            latest[name] = [*known[name], entry.speed][-_KEPT:]
            entry = with_warnings(entry, _warnings(entry.speed, latest[name]))
        judged.append(entry)
    if latest:
        with suppress(InputError):
            write_files({path: msgspec.json.encode(known | latest)}, ANY_FILE)
    return judged


def _warnings(speed: MachineSpeed, known: Sequence[MachineSpeed]) -> list[Diagnostic]:
    slowdown = speed.arithmetic_seconds / min(each.arithmetic_seconds for each in known)
    if slowdown > _SLOWER:
        ran = f"the machine ran {slowdown - 1:.0%} slower than it is known to run"
        return [SLOW_MACHINE.warning(f"{ran}, and the models with it")]
    if speed.mean_slowdown > _UNSTEADY:
        added = speed.mean_slowdown - 1
        return [INTERFERENCE.warning(f"interference added {added:.0%} to the mean time")]
    return []
