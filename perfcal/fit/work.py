"""The leading terms of a kernel's time: those that its codelet states, or those of its flops."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import compress

import numpy as np

from perfcal.fit.points import KernelColumns, Points
from perfcal.fit.selection import Leading, candidates, degree, select_terms
from perfcal_runtime.codelets import Codelet
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.formula import Monomial, monomial_values, parse_monomial, term_values
from perfcal_runtime.models.schema import BATCH
from perfcal_runtime.records import MAX_VALUE

#: Flops are counted at this many shapes, whose sizes are powers of two with exponents in this span.
_COUNTED_SHAPES, _OCTAVES = 120, (4, 13)
#: A term that makes less of the flops at every shape only bends the others to fit.
_LEAST_SHARE = 1 / 3


def leading_terms(layout: KernelColumns, variant: Mapping[str, str]) -> Leading:
    """What the kernel's codelet declares of its time, in the dimensions that the samples have."""
    codelet = layout.codelet
    if codelet is None:
        return Leading()
    if codelet.terms:
        monomials = _stated(layout, codelet, variant)
    elif codelet.flops and codelet.dims:
        monomials = list(_of_flops(codelet, tuple(layout.all_flags(variant).items())))
    else:
        return Leading()
    if BATCH in layout.dims and BATCH not in codelet.dims:
        stated = any(BATCH in factor.dims for each in monomials for factor in each)
        batch = () if stated else parse_monomial(BATCH)
        monomials = [(*batch, *each) for each in monomials]
    leading = Leading(tuple(monomials), is_stated=bool(codelet.terms and monomials))
    return leading.within(layout.dims)


def _stated(layout: KernelColumns, codelet: Codelet, variant: Mapping[str, str]) -> list[Monomial]:
    """The codelet's `terms`. With no side stated, those of both sides."""
    assert codelet.terms is not None
    flags = layout.all_flags(variant)
    texts = list(codelet.terms(**flags))
    if "side" in flags and "side" not in variant:
        for side in codelet.flags["side"]:
            texts.extend(codelet.terms(**flags | {"side": side}))
    monomials = [parse_monomial(text) for text in texts]
    for text, monomial in zip(texts, monomials, strict=True):
        if not {dim for factor in monomial for dim in factor.dims} <= {*codelet.dims, *layout.dims}:
            raise InputError(
                f"codelet {layout.kernel}: the term {text!r} may use only its dimensions, "
                f"which are {', '.join(codelet.dims)}"
            )
    return monomials


@lru_cache(maxsize=256)
def _of_flops(codelet: Codelet, flags: tuple[tuple[str, str], ...]) -> tuple[Monomial, ...]:
    """The terms of the highest degree in a polynomial that is fitted to the codelet's flops."""
    points = _flop_counts(codelet, dict(flags))
    if not len(points):
        return ()
    offer = candidates(Leading(), points.range, refined=False)
    values = monomial_values(offer.monomials, points.shapes)
    terms = select_terms(points, values, offer, builtin=False, quick=False)
    shares = term_values(terms, points.shapes) / points.seconds[:, None]
    main = [term.factors for term in compress(terms, shares.max(axis=0) > _LEAST_SHARE)]
    top = max(map(degree, main), default=0)
    return tuple(each for each in main if degree(each) == top > 0)


def _flop_counts(codelet: Codelet, flags: Mapping[str, str]) -> Points:
    """Flops in place of seconds, at the shapes for which the codelet can count them."""
    octaves = np.random.default_rng(0).integers(*_OCTAVES, (_COUNTED_SHAPES, len(codelet.dims)))
    sizes = np.unique(2**octaves, axis=0)
    counts = np.array([_flops(codelet, shape, flags) for shape in sizes.tolist()])
    lender = np.zeros(len(sizes), dtype=np.intp)
    points = Points(codelet.dims, sizes.astype(float), counts, np.ones(len(sizes)), lender)
    return points[(counts > 0) & (counts < MAX_VALUE)]


def _flops(codelet: Codelet, shape: list[int], flags: Mapping[str, str]) -> float:
    """The count at one shape, or 0 where the codelet has none."""
    assert codelet.flops is not None
    try:
        return float(codelet.flops(**dict(zip(codelet.dims, shape, strict=True)), **flags))
    except Exception:  # a user's function may raise anything at a shape that it never meets
        return 0.0
