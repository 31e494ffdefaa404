"""What a recording gives: the table of calls, and a profile of the kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from perfcal.record.routines import DistinctCall, Tally
from perfcal_runtime import kernels
from perfcal_runtime.devices.signatures import DIMENSIONS


@dataclass(frozen=True)
class KernelProfile:
    """The calls of one variant of a kernel."""

    kernel: str
    variant: dict[str, str]
    count: int
    seconds: float
    share: float  # of the time of all calls
    shapes: int
    heaviest: dict[str, int]  # the shape that took the most time in all
    built_in: bool


def format_calls(tallies: Mapping[DistinctCall, Tally], wall_seconds: float, callers: float) -> str:
    """The table as CSV, the calls that took longest first. No cell comes from the user's text."""
    named = {name for call in tallies for name, _ in (*call.sizes, *call.flags)}
    columns = [dim for dim in DIMENSIONS if dim in named] + sorted(named.difference(DIMENSIONS))
    # Times at several counts of threads belong to several device classes.
    several = len({max(call.threads, 1) for call in tallies}) > 1
    lines = [",".join(["kernel", "device", *columns, "count,time_s,threads,callers,wall_s"])]
    run = f"{callers:.4g},{wall_seconds:.6f}"
    for call, tally in sorted(tallies.items(), key=lambda item: -item[1].seconds):
        device = f"cpu-t{call.threads}" if several and call.threads > 1 else "cpu"
        values: dict[str, object] = dict((*call.sizes, *call.flags))
        cells = ",".join([str(values.get(column, "")) for column in columns])
        timing = f"{tally.count},{tally.seconds / tally.count:.6g},{call.threads or ''}"
        lines.append(f"{call.kernel},{device},{cells},{timing},{run}")
    return "\n".join(lines) + "\n"


def kernel_profiles(tallies: Mapping[DistinctCall, Tally]) -> list[KernelProfile]:
    """The variants, those that took longest first."""
    total = sum(tally.seconds for tally in tallies.values())
    groups = defaultdict(list)
    for call in tallies:
        groups[call.kernel, call.flags].append(call)
    profiles = []
    for (kernel, flags), calls in groups.items():
        seconds = sum(tallies[call].seconds for call in calls)
        heaviest = dict(max(calls, key=lambda call: tallies[call].seconds).sizes)
        profile = KernelProfile(
            kernel=kernel,
            variant=dict(flags),
            count=sum(tallies[call].count for call in calls),
            seconds=seconds,
            share=seconds / total,
            shapes=len({call.sizes for call in calls}),
            heaviest={dim: heaviest[dim] for dim in DIMENSIONS if dim in heaviest},
            built_in=kernels.find(kernel) is not None,
        )
        profiles.append(profile)
    return sorted(profiles, key=lambda profile: -profile.seconds)
