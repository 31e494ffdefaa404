"""What a simulated run assumed or extrapolated, and how much of its time rests on that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from perfcal_runtime.core.estimates import Call, Profile
from perfcal_runtime.core.platform import Platform
from perfcal_runtime.executors.simulated import TimeSpent

_MOST_NAMED = 4
#: The codelets of this package that are no kernels pass once over a tile, as `calibrate` times it.
_OWN_CODELETS = "perfcal_runtime."


@dataclass(frozen=True)
class ExtrapolatedCall:
    """A call that is unlike those that its model was fitted to, with its share of the time."""

    kernel: str
    device: str
    variant: Mapping[str, str]
    sizes: Mapping[str, int]
    share: float


@dataclass(frozen=True)
class Guesses:
    """Shares are of the summed time of all tasks and transfers."""

    sentences: list[str]  # the greatest share first
    share: float  # that is guessed or extrapolated
    calls: list[ExtrapolatedCall]


def find_guesses(platform: Platform, spent: TimeSpent) -> Guesses:
    # The names that complete each sentence, with their seconds.
    causes: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    calls = []
    unchecked: dict[str, None] = {}
    total = sum(spent.calls.values()) + sum(spent.links.values()) or 1.0
    for (call, estimate), seconds in spent.calls.items():
        profile = estimate.profile
        if profile.cost and profile.cost.estimate(call.dims).extrapolated:
            causes[_extrapolation(profile)][profile.kernel] += seconds
            variant, sizes, share = dict(profile.variant), dict(call.dims), seconds / total
            calls.append(ExtrapolatedCall(profile.kernel, profile.device, variant, sizes, share))
        elif not call.dims:
            unchecked[profile.kernel] = None
        elif not profile.cost and (cause := _lack(platform, call, profile)):
            causes[cause][profile.kernel] += seconds
    for (source, target), seconds in spent.links.items():
        if (source, target) in platform.guessed_links:
            causes[_assumed_link(platform, source, target)][f"{source} to {target}"] += seconds
    shares = {cause: sum(names.values()) / total for cause, names in causes.items()}
    sentences = [
        f"{cause.replace('{}', _listed(causes[cause]))} ({shares[cause]:.1%} of the time)."
        for cause in sorted(shares, key=lambda cause: -shares[cause])
    ]
    sentences += _without_share(platform, unchecked)
    return Guesses(sentences, min(sum(shares.values()), 1.0), calls)


def _extrapolation(profile: Profile) -> str:
    if profile.cost and profile.cost.stands_in:
        return f"Another variant stands in for {{}} on {profile.device}"
    return f"The times of {{}} on {profile.device} are extrapolated beyond the measured shapes"


def _lack(platform: Platform, call: Call, profile: Profile) -> str | None:
    """Why a call without an entry is a guess. None for a pass over a tile at a measured rate."""
    on = f"{{}} on {profile.device}"
    if profile.modelled:
        return f"The times of {on} come from a cost function, and were not measured"
    if call.codelet.flops:
        return f"There is no model of {on}, so a rate of flops is assumed"
    if not str(getattr(profile.function, "__module__", "")).startswith(_OWN_CODELETS):
        return f"There is no model of {on}, so the times are guessed from the sizes"
    devices = platform.model.file.devices if platform.model else ()
    if any(each.name == profile.device and each.copy_bandwidth for each in devices):
        return None
    return f"The speed of copies in memory was not measured, and is assumed for {on}"


def _assumed_link(platform: Platform, source: str, target: str) -> str:
    latency, seconds_per_byte = platform.memories[target].routes[platform.memories[source]]
    figures = f"{1e-9 / seconds_per_byte:.3g} GB/s and {1e6 * latency:.0f} us"
    if (target, source) not in platform.guessed_links:
        return f"Transfers from {{}} are assumed to be like those the other way, at {figures}"
    return f"No link from {{}} was measured, so {figures} are assumed"


def _without_share(platform: Platform, unchecked: Mapping[str, None]) -> Iterator[str]:
    if unchecked:
        yield (
            f"The algorithm gives the times of {_listed(unchecked)}, "
            "which are not checked against the measured shapes."
        )
    if not any(platform.overheads(worker.spec).task_seconds for worker in platform.workers):
        yield "The runtime's own cost for each task was not measured, and counts as zero."


def _listed(names: Iterable[str]) -> str:
    *others, last = names
    if len(others) >= _MOST_NAMED:
        others, last = others[: _MOST_NAMED - 1], f"{len(others) - _MOST_NAMED + 2} others"
    return f"{', '.join(others)} and {last}" if others else last
