"""Finds the registered arrays that share memory with another."""

from __future__ import annotations

import bisect
import itertools
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from perfcal_runtime.core.handles import Handle


class _Span(NamedTuple):
    start: int
    serial: int
    end: int
    handle: weakref.ref[Handle]


class AddressIndex:
    """The address ranges of live handles.

    Ranges are sorted within classes of like length, so that one large array does not make every
    search pass over all the small ones.
    """

    def __init__(self) -> None:
        self._by_length: dict[int, list[_Span]] = {}
        self._serials = itertools.count()
        self._spans: dict[weakref.ref[Handle], _Span] = {}
        self._collected: list[weakref.ref[Handle]] = []

    def add(self, handle: Handle) -> None:
        start, end = byte_bounds(handle.host_array())
        # The collector may call at any moment, so it only leaves a note.
        span = _Span(start, next(self._serials), end, weakref.ref(handle, self._collected.append))
        self._spans[span.handle] = span
        bisect.insort(self._by_length.setdefault((end - start).bit_length(), []), span)

    def discard(self, handle: Handle) -> None:
        self._remove(weakref.ref(handle))

    def overlapping(self, array: NDArray[Any]) -> list[Handle]:
        """The handles that have an element in common with the array."""
        while self._collected:
            self._remove(self._collected.pop())
        start, end = byte_bounds(array)
        found = []
        for bits, spans in self._by_length.items():
            first = bisect.bisect_left(spans, (start - (1 << bits),))
            for span in spans[first : bisect.bisect_left(spans, (end,))]:
                handle = span.handle() if span.end > start else None
                if handle is not None and np.shares_memory(handle.host_array(), array):
                    found.append(handle)
        return found

    def _remove(self, reference: weakref.ref[Handle]) -> None:
        span = self._spans.pop(reference, None)
        if span is not None:
            spans = self._by_length[(span.end - span.start).bit_length()]
            del spans[bisect.bisect_left(spans, span[:2])]


def overlaps_itself(array: NDArray[Any]) -> bool:
    """Whether two indices may name one element, as in a broadcast or a sliding window."""
    reach = array.itemsize
    for step, count in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if count > 1 and step < reach:
            return array.size > 0
        reach += step * (count - 1)
    return False
