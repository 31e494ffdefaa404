"""Tells a library's start-up from the work of its first call.

A library may load its code and start its threads inside the first call that a process makes. Only
a call that took longer than its work can explain is taken to hold a start-up. So one that is
merely large keeps all its time, with any start-up that hides in it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from perfcal.record.routines import DistinctCall, Tally, routines
from perfcal_runtime import kernels
from perfcal_runtime.models.schema import BATCH

#: No library is slower for a flop, nor any system for the first touch of an element's page.
_SLOWEST_FLOP = _SLOWEST_ELEMENT = 1e-8
_SLOWEST_STRIDED_ELEMENT = _SLOWEST_EMPTY_CALL = 1e-6
#: For a routine that no codelet describes: flops for the cube of its greatest size.
_MOST_FLOPS = 30
#: A first call on cold caches takes at most this many times as long as later ones.
_MOST_COLD = 3
#: Less than this is not worth keeping apart.
_LEAST_SECONDS = 1e-3


def startup_seconds(call: DistinctCall, tally: Tally, firsts: Sequence[float]) -> list[float]:
    """The start-up in each of the tally's first calls, which took `firsts` seconds.

    The call itself keeps the mean of the later ones, or else the most that its work explains.
    """
    later = tally.count - len(firsts)
    arithmetic, touching = _slowest_seconds(call)
    usual = (tally.seconds - sum(firsts)) / later if later else arithmetic + touching
    # A LAPACK routine may end early on other data, so its later calls are no bound on the first.
    if later and (routine := routines().get(call.kernel)) and routine.is_blas:
        arithmetic = 0.0
    longest = max(arithmetic, _MOST_COLD * usual if later else 0.0) + touching + _LEAST_SECONDS
    return [seconds - usual if seconds > longest else 0.0 for seconds in firsts]


def _slowest_seconds(call: DistinctCall) -> tuple[float, float]:
    """The most that the call's arithmetic can take, and the first touch of its operands."""
    sizes, kernel = dict(call.sizes), kernels.find(call.kernel)
    batch = sizes.pop(BATCH, 1)
    if kernel and kernel.flops and kernel.operands and sizes.keys() == set(kernel.dims):
        stated = dict(call.flags)
        flags = {
            flag: stated[flag] if stated.get(flag) in values else values[0]
            for flag, values in kernel.flags.items()
        }
        flops = kernel.flops(**sizes, **flags)
        elements = sum(math.prod(each.shape) for each in kernel.operands(**sizes, **flags))
    else:
        greatest = max(sizes.values(), default=math.inf)
        flops, elements = _MOST_FLOPS * greatest**3, greatest**2
    element = _SLOWEST_STRIDED_ELEMENT if call.is_strided else _SLOWEST_ELEMENT
    return _SLOWEST_EMPTY_CALL + batch * flops * _SLOWEST_FLOP, batch * elements * element
