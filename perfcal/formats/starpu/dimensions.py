"""Recovering a call's dimensions from the size and footprint of a history entry.

Shapes that have the right size are proposed, the likeliest first, and the footprint decides. It
has 32 bits and a search tries thousands of shapes, so a false match is very rare.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from perfcal.formats.starpu.symbols import (
    BufferLayout,
    Dims,
    Symbol,
    Variant,
    elements,
    footprint,
    itemsize,
)
from perfcal_runtime import kernels

_MOST_ELEMENTS = 2**36  # in the buffers of one task
_SEARCH_STEPS = 10**9  # divisions for one import, which is some seconds


class RecoveredCall(NamedTuple):
    """A recovered task."""

    kernel: str
    variant: Variant
    dims: dict[str, int]


class ShapeRecovery:
    """Remembers its answers, since each device of a file repeats the same footprints."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, int, int], RecoveredCall | None] = {}
        self._steps_left = _SEARCH_STEPS

    def call(self, symbol: Symbol, size: int, wanted: int) -> RecoveredCall | None:
        key = symbol.name, size, wanted
        if key not in self._found:
            self._found[key] = next(self._matches(symbol, size, wanted), None)
        return self._found[key]

    def _matches(self, symbol: Symbol, size: int, wanted: int) -> Iterator[RecoveredCall]:
        layout = symbol.layout
        variants = [symbol.variant, *({**symbol.variant, **other} for other in layout.others)]
        letters = [p for p in symbol.precisions if size % itemsize(p) == 0]
        searches = itertools.product((self._likely, self._any_gemm), letters, layout.builds)
        for search, letter, build in searches:
            kernel, count = letter + symbol.family, size // itemsize(letter)
            built: list[Variant] = [{**variant, **build} for variant in variants]
            for variant, shapes in search(kernel, layout, built, count):
                buffers = layout.buffers(variant, **shapes)
                right_size = elements(buffers) == count
                for interface in symbol.interfaces:
                    hashes = footprint(buffers, itemsize(letter), interface)
                    for row in np.flatnonzero(right_size & (hashes == wanted))[:1]:
                        dims = {dim: int(sizes[row]) for dim, sizes in shapes.items()}
                        yield RecoveredCall(kernel, variants[built.index(variant)], dims)

    def _affords(self, count: int, steps: int) -> bool:
        if not 0 < count <= _MOST_ELEMENTS or steps > self._steps_left:
            return False
        self._steps_left -= steps
        return True

    def _likely(
        self, kernel: str, layout: BufferLayout, variants: Sequence[Variant], count: int
    ) -> Iterator[tuple[Variant, Dims]]:
        """Square tiles, then the layout's patterns."""
        if not self._affords(count, 20 * math.isqrt(count)):
            return
        x = np.arange(1, math.isqrt(count) + 1)
        square = dict.fromkeys(kernels.get(kernel).dims, x)
        fits = elements(layout.buffers(variants[0], **square)) == count
        if "ib" not in square:
            yield variants[0], dict.fromkeys(square, x[fits])
        for variant, pattern in itertools.product(variants, layout.patterns):
            base, one = (elements(layout.buffers(variant, **pattern(x, y))) for y in (0, 1))
            y, rest = np.divmod(count - base, one - base)
            if (fits := (rest == 0) & (y > 0)).any():
                shapes = pattern(x[fits], y[fits])
                yield variant, dict(zip(shapes, np.broadcast_arrays(*shapes.values()), strict=True))

    def _any_gemm(
        self, kernel: str, layout: BufferLayout, variants: Sequence[Variant], count: int
    ) -> Iterator[tuple[Variant, Dims]]:
        """Every m, n, k with mn + mk + nk = count, in about count / 4 divisions."""
        if kernels.family_of(kernel) != "gemm" or not self._affords(count, count // 4):
            return
        found = [np.empty((3, 0), dtype=np.int64)]
        for least in range(1, math.isqrt(count // 3) + 1):
            # (middle + least) * (greatest + least) = count + least^2
            product = count + least * least
            sums = np.arange(2 * least, math.isqrt(product) + 1)
            sums = sums[product % sums == 0]
            found.append(np.array([0 * sums + least, sums - least, product // sums - least]))
        sizes = np.hstack(found)
        m, n, k = np.hstack([sizes[list(order)] for order in itertools.permutations(range(3))])
        for variant in variants:
            yield variant, {"m": m, "n": n, "k": k}
