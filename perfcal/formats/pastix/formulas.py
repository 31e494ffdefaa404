"""PaStiX's fixed formulas in our dimensions, and how each is obtained from a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from perfcal.fit.classic import WeightedShapes, first_cost, fit_formula, refit, solver_shapes
from perfcal_runtime import kernels
from perfcal_runtime.models import Cost, Model
from perfcal_runtime.models.classic import NEVER_CHOSEN

PRECISIONS = "sdcz"  # PaStiX numbers them in this order

#: Begins the comment on coefficients that rest on no timing of their kernel. Imports skip those.
NOT_MEASURED = "NOT MEASURED"


class PastixFormula(NamedTuple):
    """The terms that PaStiX has coefficients for, in its order."""

    family: str
    dims: tuple[str, ...]
    terms: tuple[str, ...]


_CUBIC = ("n^3", "n^2", "n", "1")
_BILINEAR = ("m*n", "m", "n", "1")

#: By the prefix of their macros. The dims are in the order of the macro's arguments i, j, k.
HEADER_FORMULAS: Mapping[str, PastixFormula] = {
    "GEMM": PastixFormula("gemm", ("m", "n", "k"), ("m*n*k", "m*n", "n*k", "m", "n", "1")),
    # The triangle's order comes first here, and last in the classic header and the CSV.
    "TRSM": PastixFormula("trsm", ("n", "m"), ("m*n^2", "n", "1")),
    "POTRF": PastixFormula("potrf", ("n",), _CUBIC),
    "PPF": PastixFormula("sytrf", ("n",), _CUBIC),
    "GEAM": PastixFormula("geadd", ("m", "n"), _BILINEAR),
    "GEMV": PastixFormula("gemv", ("m", "n"), _BILINEAR),
    "TRSV": PastixFormula("trsv", ("n",), ("n^2", "n", "1")),
    **{name.upper(): PastixFormula(name, ("n",), ("n", "1")) for name in ("scal", "copy", "axpy")},
}

_TRSM = PastixFormula("trsm", ("m", "n"), ("1", "n", "m", "n^2", "m*n", "m*n^2"))
_GEMM = PastixFormula("gemm", ("m", "n", "k"), ("1", "k", "n", "m", "m*n", "n*k", "m*k", "m*n*k"))
_FACTORISATIONS = ("getrf", "hetrf", "potrf", "pxtrf", "sytrf")
_TRSM_KERNELS = ("trsmcblk1d", "trsmcblk2d", "trsmcblklr", "trsmblok2d", "trsmbloklr")
_GEMM_KERNELS = tuple(
    f"gemm{name}"
    for name in ("cblk1d1d", "cblk1d2d", "cblk2d2d", "cblkfrlr", "cblklrlr", "blok2d2d", "bloklrlr")
)

#: By the kernel's name in a model CSV.
CSV_FORMULAS: Mapping[str, PastixFormula] = {
    **{name: PastixFormula(name, ("n",), _CUBIC[::-1]) for name in _FACTORISATIONS},
    **dict.fromkeys(_TRSM_KERNELS, _TRSM),
    **dict.fromkeys(_GEMM_KERNELS, _GEMM),
}
#: By the kernel's number in a raw log of PaStiX 6.4.
LOG_KERNELS = dict(enumerate(_FACTORISATIONS)) | dict(enumerate(_TRSM_KERNELS + _GEMM_KERNELS, 9))

# For a kernel that was not measured: the m, n, k of a gemm with alike work, and the share of it.
_AS_GEMM: Mapping[str, tuple[Callable[..., tuple[object, object, object]], float]] = {
    "gemm": (lambda m, n, k: (m, n, k), 1),
    "trsm": (lambda m, n: (m, n, n), 1 / 2),
    "getrf": (lambda n: (n, n, n), 1 / 3),
    **dict.fromkeys(_FACTORISATIONS[1:], (lambda n: (n, n, n), 1 / 6)),
    **dict.fromkeys(("geadd", "gemv"), (lambda m, n: (m, n, 1), 1)),
    "trsv": (lambda n: (n, n, 1), 1 / 2),
    **dict.fromkeys(("scal", "copy", "axpy"), (lambda n: (n, 1, 1), 1)),
}

#: PaStiX factorises a diagonal block this many columns at a time. Its widest has about five such.
_POTRF_BLOCK, _POTRF_BLOCKS = 64, 5


def is_low_rank(name: str) -> bool:
    """Whether a PaStiX kernel is a low-rank one, whose time depends on ranks that no file has."""
    return name.endswith("lr")


@dataclass(frozen=True)
class Coefficients:
    """Seconds for each term of a formula, and where they come from."""

    values: tuple[float, ...]
    remark: str
    kernel: str = ""  # empty unless that very kernel was measured
    warning: str | None = None

    def standing_in(self, reason: str, scale: float = 1) -> Coefficients:
        values = tuple(v if v == NEVER_CHOSEN else v * scale for v in self.values)
        return Coefficients(values, f"{NOT_MEASURED}: {reason}" if self.kernel else self.remark)


class Refitter:
    """Gives every formula its coefficients for one kind of device, measured or not."""

    def __init__(self, model: Model, kind: str, calls: pd.DataFrame | None) -> None:
        self._model, self._calls = model, calls
        self._kind = kind
        self._made: dict[tuple[PastixFormula, str], Coefficients] = {}

    def first_precision(self, letters: str) -> str | None:
        """The first of these in which the device has gemm."""
        return next((letter for letter in letters if self._cost(letter, "gemm")), None)

    def coefficients(self, formula: PastixFormula, letter: str) -> Coefficients:
        if (formula, letter) not in self._made:
            self._made[formula, letter] = (
                self._measured(formula, letter)
                or self._composed_potrf(formula, letter)
                or self._stand_in(formula, letter)
            )
        return self._made[formula, letter]

    def _cost(self, letter: str, family: str) -> Cost | None:
        builtin = kernels.find(letter + family)
        dims = builtin.dims if builtin else ("n",)
        return first_cost(self._model, [letter + family], self._kind, dims)

    def _measured(self, formula: PastixFormula, letter: str) -> Coefficients | None:
        cost = self._cost(letter, formula.family)
        if cost is None:
            return None
        entry = cost.entry
        # PaStiX factorises square blocks only.
        made = refit(
            self._model, cost, formula.terms, self._calls, square=formula.family == "getrf"
        )
        subject = f"{entry.kernel} on {entry.device}"
        warning = made.warning and f"{subject}: {made.warning}"
        return Coefficients(
            made.coefficients, f"{subject}, {made.describe()}", entry.kernel, warning
        )

    def _composed_potrf(self, formula: PastixFormula, letter: str) -> Coefficients | None:
        """PaStiX calls no potrf. It makes its own of other kernels, which a recording shows."""
        rank_one, rank_k = ("syr", "syrk") if letter in "sd" else ("her", "herk")
        update = self._cost(letter, rank_one)
        if formula.family != "potrf" or update is None:
            return None
        scale, solve, product = (self._cost(letter, each) for each in ("scal", "trsm", rank_k))
        # Without the last two kernels, the recorded run had no matrix of several blocks.
        orders = np.arange(1, _POTRF_BLOCK * (_POTRF_BLOCKS if solve and product else 1) + 1.0)
        below = orders[:_POTRF_BLOCK] - 1
        columns = update.predict({"n": below}) + (scale.predict({"n": below}) if scale else 0)
        seconds = np.cumsum(columns)
        while solve and product and len(seconds) < len(orders):
            rest = orders[len(seconds) - _POTRF_BLOCK : len(seconds)]
            step = solve.predict({"m": rest, "n": _POTRF_BLOCK}) + columns.sum()
            step += product.predict({"n": rest, "k": _POTRF_BLOCK})
            seconds = np.concatenate([seconds, step + seconds[-_POTRF_BLOCK:]])
        target = WeightedShapes(f"orders up to {len(orders)}", {"n": orders}, seconds, 1 / orders)
        made = fit_formula(update, formula.terms, [target])
        parts = ", ".join(each.entry.kernel for each in (scale, update, solve, product) if each)
        remark = f"PaStiX's own {letter}potrf, from {parts} on {update.entry.device}"
        return Coefficients(made.coefficients, f"{remark}, {made.describe()}", f"{letter}potrf")

    def _stand_in(self, formula: PastixFormula, letter: str) -> Coefficients:
        """The nearest relative that was measured, scaled as PaStiX itself would scale it."""
        families = [formula.family, *(["potrf"] if formula.family in _FACTORISATIONS else [])]
        for family in families:
            for other in _nearest_first(letter):
                if self._cost(other, family):
                    scale = (
                        _ratio(letter, other) * _AS_GEMM[formula.family][1] / _AS_GEMM[family][1]
                    )
                    made = self.coefficients(formula._replace(family=family), other)
                    return made.standing_in(f"{scale:.3g} times {other}{family}", scale)
        for other in _nearest_first(letter):
            if gemm := self._cost(other, "gemm"):
                values = tuple(_ratio(letter, other) * v for v in _from_gemm(formula, gemm))
                return Coefficients(values, f"{NOT_MEASURED}: estimated from {other}gemm")
        never = tuple(NEVER_CHOSEN if term == "1" else 0.0 for term in formula.terms)
        return Coefficients(never, f"{NOT_MEASURED}: never chosen")


def _nearest_first(letter: str) -> Sequence[str]:
    return {"s": "sdcz", "d": "dszc", "c": "czsd", "z": "zcds"}[letter]


def _ratio(letter: str, other: str) -> float:
    return (PRECISIONS.index(letter) + 1) / (PRECISIONS.index(other) + 1)


def _from_gemm(formula: PastixFormula, gemm: Cost) -> Sequence[float]:
    sizes, share = _AS_GEMM[formula.family]
    bounds = dict.fromkeys(formula.dims, gemm.entry.range["n"])
    targets = []
    for name, shapes, weight in solver_shapes(bounds, formula.family):
        seconds = share * gemm.predict(dict(zip("mnk", sizes(**shapes), strict=True)))
        targets.append(WeightedShapes(name, shapes, seconds, np.full(len(seconds), weight)))
    return fit_formula(gemm, formula.terms, targets).coefficients
