"""The terms that a kernel's formula may be built from."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from perfcal_runtime.models.formula import Monomial, product
from perfcal_runtime.models.schema import BATCH, Factor, Range

# Register blocks of CPU kernels and thread-block tiles of GPU kernels.
_BLOCKS = (2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_PAIRED_BLOCKS = (4, 8, 16, 32, 64, 128)
_BLOCK_OPERATIONS: tuple[Literal["pad", "edge", "ragged"], ...] = ("pad", "edge", "ragged")

# A kernel with many dimensions has too many lower-order terms to refine them all.
_MOST_REFINED = 20
_MOST_PLAIN = 160


@dataclass(frozen=True)
class Candidates:
    """Monomials in order of preference: the leading ones, then the plain ones, then the rest."""

    monomials: tuple[Monomial, ...]
    leading: int  # how many at the front are known to belong
    plain: int  # how many at the front use whole sizes only


def degree(monomial: Monomial) -> float:
    return sum(0.5 if factor.op == "log" else factor.power for factor in monomial)


@lru_cache(maxsize=32)
def _candidates(
    dims: tuple[str, ...],
    leading: tuple[Monomial, ...],
    octaves: tuple[tuple[int, int], ...],
    refined: bool,
) -> Candidates:
    lower = list(_divisors(leading) if leading else _generic(dims))
    if not leading:
        nonzero = [dim for dim, (low, _) in zip(dims, octaves, strict=True) if low > 1]
        lower += _quotients(dims, nonzero)
    if any(
        f.dims == ("ib",) for each in leading for f in each
    ):  # a blocked update sweeps the matrix once for each block
        lower.append(product((*leading[0], Factor(dims=("ib",), power=-1))))
    plain = _distinct([*leading, *sorted(lower, key=_preference)])[:_MOST_PLAIN]
    if not refined:
        return Candidates(tuple(plain), len(leading), len(plain))
    bounds = dict(zip(dims, octaves, strict=True))
    parents = _distinct([*leading, *_multilinear(dims), *plain])[:_MOST_REFINED]
    blocked = [each for parent in parents if parent in plain for each in _refined(parent, bounds)]
    padded = [each for parent in leading for each in _padded_twice(parent, bounds)]
    return Candidates(tuple(_distinct([*plain, *blocked, *padded])), len(leading), len(plain))


def candidates(leading: Sequence[Monomial], bounds: Range, *, refined: bool) -> Candidates:
    """Candidates for a kernel with these leading terms, if they are known, over this range.

    refined: also offer terms for blocks and caches.
    """
    octaves = tuple(
        (1 << low.bit_length(), 1 << high.bit_length()) for low, high in bounds.values()
    )
    offer = _candidates(tuple(bounds), tuple(_distinct(leading)), octaves, refined)
    batch = Factor(dims=(BATCH,))
    if leading and batch in leading[0] and bounds[BATCH][0] == bounds[BATCH][1]:
        # With one batch size, all work but the call itself is taken to be done for each product.
        kept = [i for i, each in enumerate(offer.monomials) if batch in each or not each]
        leaders, plain = (sum(i < end for i in kept) for end in (offer.leading, offer.plain))
        return Candidates(tuple(offer.monomials[i] for i in kept), leaders, plain)
    return offer


def _preference(monomial: Monomial) -> tuple[bool, float]:
    """Products before quotients, and lower degrees first."""
    return any(factor.power < 0 for factor in monomial), degree(monomial)


def _distinct(monomials: Iterable[Monomial]) -> list[Monomial]:
    first: dict[frozenset[Factor], Monomial] = {}
    for monomial in monomials:
        first.setdefault(frozenset(monomial), monomial)
    return list(first.values())


def _with_power(factor: Factor, power: int) -> Factor:
    return Factor(dims=factor.dims, op=factor.op, block=factor.block, power=power)


def _divisors(leading: Sequence[Monomial]) -> Iterator[Monomial]:
    """Every lower-order term: the operands' areas, their edges, and the call itself."""
    for monomial in leading:
        choices = [
            [_with_power(f, power) for power in range(min(0, f.power), max(0, f.power) + 1)]
            for f in monomial
        ]
        for each in map(product, itertools.product(*choices)):
            if degree(each) >= 0 or each == monomial:
                yield each


def _multilinear(dims: Sequence[str]) -> Iterator[Monomial]:
    for count in range(len(dims), -1, -1):
        for chosen in itertools.combinations(dims, count):
            yield tuple(Factor(dims=(dim,)) for dim in chosen)


def _generic(dims: Sequence[str]) -> Iterator[Monomial]:
    """For a kernel of unknown complexity: products up to the cube, and n log n."""
    yield from _multilinear(dims)
    if len(dims) <= 4:
        for count in (2, 3):
            for chosen in itertools.combinations_with_replacement(dims, count):
                yield product(Factor(dims=(dim,)) for dim in chosen)
    whole = next(_multilinear(dims))
    for factor in whole:
        logarithm = Factor(dims=factor.dims, op="log")
        yield (*whole, logarithm)
        if len(dims) == 1:
            yield (_with_power(factor, 2), logarithm)


def _quotients(dims: Sequence[str], divisors: Sequence[str]) -> Iterator[Monomial]:
    """Work that is shared out, as among p threads or blocks of size p: n*n/p."""
    for divisor in divisors if len(dims) <= 4 else ():
        others = [Factor(dims=(dim,)) for dim in dims if dim != divisor]
        for count in range(4):
            for chosen in itertools.combinations_with_replacement(others, count):
                yield product((*chosen, Factor(dims=(divisor,), power=-1)))


def _replaced(monomial: Monomial, old: Factor, new: Factor) -> Monomial:
    """The monomial with one power of `old` given over to `new`."""
    pieces = ([_with_power(f, f.power - 1), new] if f == old else [f] for f in monomial)
    return product(itertools.chain.from_iterable(pieces))


def _sizes(monomial: Monomial) -> list[Factor]:
    return [f for f in monomial if f.op == "size" and f.power > 0 and len(f.dims) == 1]


def _refined(monomial: Monomial, bounds: Range) -> Iterator[Monomial]:
    """Work on padded sizes, on the edge past the last whole block, and past a cache's size."""
    for factor in _sizes(monomial):
        low, high = bounds[factor.dims[0]]
        for op, block in itertools.product(_BLOCK_OPERATIONS, _BLOCKS):
            if 4 * block <= high:
                yield _replaced(monomial, factor, Factor(dims=factor.dims, op=op, block=block))
        for octave in range(low.bit_length(), high.bit_length() - 2):
            knee = Factor(dims=factor.dims, op="excess", block=1 << octave)
            yield _replaced(monomial, factor, knee)


def _padded_twice(monomial: Monomial, bounds: Range) -> Iterator[Monomial]:
    """Work on whole two-dimensional tiles."""
    for pair in itertools.combinations(_sizes(monomial), 2):
        for blocks in itertools.product(_PAIRED_BLOCKS, repeat=2):
            if all(4 * b <= bounds[f.dims[0]][1] for f, b in zip(pair, blocks, strict=True)):
                result = monomial
                for factor, block in zip(pair, blocks, strict=True):
                    padded = Factor(dims=factor.dims, op="pad", block=block)
                    result = _replaced(result, factor, padded)
                yield result
