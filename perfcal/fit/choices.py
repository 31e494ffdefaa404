"""The model of a kernel with choices: dimensions or flags whose listed values were timed in pairs.

The samples of one size and one round were taken one after another, so interference
changes them alike. A time is therefore split into the level of its round and the effect of its
cell, which is one size with one value of every choice.

The polynomial follows the sizes alone. What the choices do is left to a Gaussian process on the
logarithm of the time, which assumes no growth. It is a sum of layers, each a stored `Correction`:

    the sizes + each choice by size + all choices by size + each combination at any size

The layers see the logarithm of each size and the powers of two that divide it, since caches punish
those. What is peculiar to one timed cell is stored as an exact time. The amplitudes and length
scales are the most probable ones, so a choice with no effect gets none, and the posterior tells
how far two predictions must differ.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve

from perfcal.fit import linear
from perfcal.fit.gaussian_process import Hyperparameter, Layer, ScaledFeature, fit_process
from perfcal.fit.points import HeldOut, Indices, KernelColumns, Points
from perfcal.fit.selection import candidates, select_terms
from perfcal.fit.work import leading_terms
from perfcal.samples.table import COMPARED_BY, growing_dims
from perfcal_runtime.models.formula import Floats, Formula, monomial_values
from perfcal_runtime.models.schema import Entry, Exact, Factor, Term
from perfcal_runtime.records import MAX_SIZE

#: Cells in the process, and in the search for its parameters. Their cube is the time of a fit.
MOST_CELLS, _SEARCHED_CELLS = 900, 300
#: From a vector register to the stride at which a second-level cache maps to one set.
_ALIGNMENTS = (4, 16, 64, 128, 256, 512, 1024, 2048)
#: Few sizes are multiples of this, and only they show what the caches do there, so they are kept.
_RARE_ALIGNMENT = 512
#: A cell that is slower than the quickest of its size by this logarithm may lie twice as far off
#: the layers. Otherwise the large swings of poor choices would blur the close ones.
_POOR = 0.25
#: Deviations between two predictions that tell them apart. One is the best of many, so two are few.
_TIE_DEVIATIONS = 3.0
_ASSUMED_NOISE = 0.05  # where no cell was timed twice
_LEAST_NOISE = 1e-3  # keeps the covariance invertible
_POLISHES = 12  # alternations between rounds and cells; they converge in fewer

# Priors, and the widths of their logarithms. Amplitudes are deviations of the logarithm of the
# time, and the scales of sizes and choices are per doubling.
_AMPLITUDE, _SIZE, _ALIGNED, _CHOICE = (0.08, 2.0), (0.4, 0.8), (0.2, 1.2), (1.0, 0.8)
_CELL, _LEVEL = Hyperparameter("cell", 0.01, 1.5), Hyperparameter("level", 0.02, 1.0)
_NOISE, _LEVEL_NOISE = Hyperparameter("noise", 1.0, 0.2), Hyperparameter("level noise", 1.0, 0.0)
_APART = 10.0  # a distance at which two values share nothing


def choices_of(rows: pd.DataFrame, layout: KernelColumns) -> tuple[str, ...]:
    """The dimensions and flags that these samples compare, without any that prove to be sizes."""
    lists = rows[COMPARED_BY].dropna().unique() if COMPARED_BY in rows else ()
    listed = {name for each in lists for name in str(each).split()}
    named = [name for name in (*layout.dims, *layout.flags) if name in listed]
    if (
        named
        and layout.dims
        and all(dim in listed or rows[dim].nunique() < 2 for dim in layout.dims)
    ):
        times = rows.groupby(list(layout.dims)).time_s.median().reset_index().to_numpy(float)
        sizes = [layout.dims[at] for at in growing_dims(times[:, :-1], times[:, -1])]
        named = [name for name in named if name not in sizes]
    return tuple(name for name in named if rows[name].nunique() > 1)


@dataclass(frozen=True)
class _Cells:
    """One row for each timed size and combination of choices."""

    table: pd.DataFrame  # a column for each dimension, and for each flag that is a choice
    size_of: Indices
    logs: Floats  # of the seconds, at the level of the size's median round
    noise: Floats  # the variance of that, against the other cells of its size
    level_noise: Floats  # the variance that all cells of its size share
    counts: Indices

    def __len__(self) -> int:
        return len(self.logs)

    @property
    def excess(self) -> Floats:
        """The logarithm of each time over the least of its size."""
        return np.asarray(self.logs - pd.Series(self.logs).groupby(self.size_of).transform("min"))

    def noises(self) -> dict[Hyperparameter, Floats]:
        """The covariances of what is true of one timed cell or size alone, and of the noise."""
        same_size = np.equal.outer(self.size_of, self.size_of).astype(float)
        return {
            _CELL: np.diag(1 + (self.excess / _POOR) ** 2),
            _LEVEL: same_size,
            _NOISE: np.diag(self.noise),
            _LEVEL_NOISE: self.level_noise * same_size,
        }

    def thinned(self, most: int, dims: Sequence[str]) -> _Cells:
        """At most so many: of whole sizes while ten sizes remain, and else their quickest cells."""
        if len(self) <= most:
            return self
        sizes = self.size_of.max() + 1
        rank = pd.Series(self.logs).groupby(self.size_of).rank(method="first").to_numpy()
        lots = np.random.default_rng(0).random(sizes)[self.size_of]
        lots -= (self.table[list(dims)] % _RARE_ALIGNMENT == 0).any(axis=1).to_numpy()
        rows = np.sort(np.lexsort((lots, rank > most / min(sizes, 10)))[:most])
        logs, noise, level_noise = self.logs[rows], self.noise[rows], self.level_noise[rows]
        table = self.table.iloc[rows]
        return _Cells(table, self.size_of[rows], logs, noise, level_noise, self.counts[rows])


def _numbered(table: pd.DataFrame) -> Indices:
    """For each row, a number that equal rows share."""
    if table.columns.empty:
        return np.zeros(len(table), np.intp)
    return np.asarray(table.groupby(list(table), sort=True).ngroup(), np.intp)


def _means(values: Floats, weights: Floats, group_of: Indices) -> Floats:
    return np.asarray(np.bincount(group_of, weights * values) / np.bincount(group_of, weights))


def _paired_cells(table: pd.DataFrame, sizes: Sequence[str], rows: pd.DataFrame) -> _Cells:
    """Split the samples into rounds and cells, by a two-way fit that outliers do not move."""
    cell_of, size_of = _numbered(table), _numbered(table[list(sizes)])
    in_turn = pd.Series(cell_of).groupby(cell_of).cumcount()
    rounds = pd.to_numeric(rows["round"], errors="coerce") if "round" in rows else in_turn
    rounds = rounds.reset_index(drop=True).fillna(in_turn)
    workers = pd.factorize(rows["worker"])[0] if "worker" in rows else 0  # nodes count their own
    round_of = _numbered(pd.DataFrame({"size": size_of, "round": rounds, "worker": workers}))
    logs, counts = np.log(rows.time_s.to_numpy(float)), np.bincount(cell_of)
    first = np.unique(cell_of, return_index=True)[1]
    size_of_round = size_of[np.unique(round_of, return_index=True)[1]]

    def polished(weights: Floats, levels: Floats) -> tuple[Floats, Floats, Floats]:
        effects = _means(logs - levels[round_of], weights, cell_of)
        levels = _means(logs - effects[cell_of], weights, round_of)
        return effects, levels, logs - effects[cell_of] - levels[round_of]

    weights, levels = np.ones(len(logs)), np.zeros(len(size_of_round))
    for _ in range(_POLISHES):
        effects, levels, residuals = polished(weights, levels)
    # The part of each sample's noise that the fit has left in its residual.
    freedom = (1 - 1 / counts[cell_of]) * (1 - 1 / np.bincount(round_of)[round_of])
    repeated = freedom > 0
    errors = residuals[repeated] / np.sqrt(freedom[repeated])
    errors = errors if len(errors) else np.array([_ASSUMED_NOISE])
    usual = max(linear.deviation(errors), _LEAST_NOISE)
    for _ in range(_POLISHES):
        effects, levels, residuals = polished(1 / (1 + (residuals / (2 * usual)) ** 2), levels)
    # Three samples or more outvote a disturbed one, and fewer bear its whole variance.
    disturbed = max(float(np.mean(errors**2)) - usual**2, 0)
    noise = (usual**2 + disturbed * np.minimum(2 / counts, 1) ** 2) / counts
    middles = pd.Series(levels).groupby(size_of_round).median().to_numpy()
    round_counts = np.bincount(size_of_round)
    swings = ((levels - middles[size_of_round]) ** 2).sum() / max((round_counts - 1).sum(), 1)
    size_of = size_of[first]
    level_noise = (swings or usual**2) / round_counts[size_of]
    return _Cells(
        table.iloc[first], size_of, effects + middles[size_of], noise, level_noise, counts
    )


def _layers(table: pd.DataFrame, sizes: Sequence[str], choices: Sequence[str]) -> list[Layer]:
    def of_sizes(tag: str) -> Iterator[ScaledFeature]:
        for dim in (dim for dim in sizes if table[dim].nunique() > 1):
            yield ScaledFeature(
                Hyperparameter(f"size {tag} {dim}", *_SIZE), Factor(dims=(dim,), op="log")
            )
            for block in _ALIGNMENTS:
                if (table[dim] % block > 0).nunique() > 1:
                    mark = Factor(dims=(dim,), op="ragged", block=block)
                    yield ScaledFeature(Hyperparameter(f"aligned {tag} {block}", *_ALIGNED), mark)

    each, apart = [], []
    for name in choices:
        is_number = pd.api.types.is_numeric_dtype(table[name])
        of = Factor(dims=(name,), op="log") if is_number else name
        each.append(ScaledFeature(Hyperparameter(f"choice {name}", *_CHOICE), of))
        nearest = np.diff(np.unique(each[-1].values(table))).min(initial=1)
        apart.append(ScaledFeature(Hyperparameter(f"apart {name}", _APART / nearest, 0.0), of))
    groups = [each, *([one] for one in each if len(each) > 1)]
    layers = [list(of_sizes("alone")), apart, *([*group, *of_sizes("with")] for group in groups)]
    return [
        Layer(Hyperparameter(f"layer {at}", *_AMPLITUDE), features)
        for at, features in enumerate(layers)
        if features
    ]


class ChoiceModel:
    """The one fit behind the entries of some variants that differ only in choices."""

    def __init__(self, rows: pd.DataFrame, layout: KernelColumns, choices: Sequence[str]) -> None:
        table = rows[list(layout.dims)].astype(float).reset_index(drop=True)
        self._flags = [name for name in choices if name not in layout.dims]
        for flag in self._flags:
            table[flag] = [layout.flag_text(flag, value) for value in rows[flag].tolist()]
        self._dims = list(layout.dims)
        sizes = [dim for dim in layout.dims if dim not in choices]
        cells = _paired_cells(table, sizes, rows)
        self._values = {name: _listed(table[name]) for name in choices}
        flags = {flag: layout.flag_text(flag, rows[flag].iloc[0]) for flag in layout.flags}
        self._terms = _polynomial(cells, sizes, layout, flags)
        self._cells = cells = cells.thinned(MOST_CELLS, sizes)
        layers, some = _layers(cells.table, sizes, choices), cells.thinned(_SEARCHED_CELLS, sizes)
        self._process = fit_process(layers, some.table, self._residuals(some), some.noises())
        parts = {each: self._process.given[each] ** 2 * x for each, x in cells.noises().items()}
        # The layers are all that holds at a size that was not timed.
        smooth, peculiar = self._process.covariance(cells.table), parts[_CELL] + parts[_LEVEL]
        factor = cho_factor(smooth + sum(parts.values()))
        self._inverse = cho_solve(factor, np.eye(len(cells)))
        self._weights = self._inverse @ self._residuals(cells)
        self._fitted = cells.logs - self._residuals(cells) + (smooth + peculiar) @ self._weights
        self._has_sizes = bool(cells.size_of.any())
        self._margin = self._tie_margin(smooth if self._has_sizes else smooth + peculiar)

    def fit(self, blank: Entry, points: Points) -> tuple[Entry, HeldOut]:
        """One variant's entry, and its predictions of `points` from the other sizes alone."""
        table = self._cells.table
        own = np.all([table[f] == blank.variant.get(f, "") for f in self._flags], axis=0)
        own = np.broadcast_to(own, len(table))
        # Beyond the timed sizes the choices keep their order, so nothing fades.
        everywhere = dict.fromkeys(self._dims, (0, MAX_SIZE))
        entry = msgspec.structs.replace(
            blank,
            terms=self._terms,
            corrections=self._process.corrections(table, self._weights, blank.variant, everywhere),
            choices=self._values,
            tie_margin=self._margin,
        )
        shapes, seconds = table[self._dims].to_numpy()[own], np.exp(self._fitted[own])
        missed = np.abs(Formula(entry).array(list(shapes.T)) / seconds - 1) > _LEAST_NOISE
        cells = zip(
            shapes.astype(int).tolist(),
            seconds.tolist(),
            self._cells.counts[own].tolist(),
            strict=True,
        )
        exact = [
            Exact(shape=tuple(shape), seconds=float(f"{time:.5g}"), count=n)
            for shape, time, n in cells
        ]
        row_of = {shape: row for row, shape in enumerate(map(tuple, points.sizes.tolist()))}
        rows = np.array([row_of[shape] for shape in map(tuple, shapes.tolist())], np.intp)
        kept = tuple(exact[at] for at in np.flatnonzero(missed))
        return msgspec.structs.replace(entry, exact=kept), HeldOut(rows, self._held_out()[own])

    def _residuals(self, cells: _Cells) -> Floats:
        shapes = {dim: cells.table[dim] for dim in self._dims}
        return linear.log_residuals(self._terms, shapes, np.exp(cells.logs))

    def _of_each_size(self) -> list[Indices]:
        return list(pd.Series(self._fitted).groupby(self._cells.size_of).indices.values())

    def _held_out(self) -> Floats:
        """The seconds of each cell, by the process without its size. With one size, none is new."""
        if not self._has_sizes:
            return np.asarray(np.exp(self._fitted))
        logs = self._cells.logs.copy()
        for rows in self._of_each_size():
            logs[rows] -= np.linalg.solve(self._inverse[np.ix_(rows, rows)], self._weights[rows])
        return np.asarray(np.exp(logs))

    def _tie_margin(self, prior: Floats) -> float:
        """From the deviation between the quickest combination and its rivals, at a typical size."""
        variances = []
        for rows in self._of_each_size():
            best, *rivals = rows[np.argsort(self._fitted[rows])[:4]]
            for rival in rivals:
                apart = prior[best] - prior[rival]
                variances.append(apart[best] - apart[rival] - apart @ self._inverse @ apart)
        of_cells = 2 * self._has_sizes * self._process.given[_CELL] ** 2
        variance = np.median(variances or [0]) + of_cells
        return float(np.expm1(_TIE_DEVIATIONS * max(variance, 0) ** 0.5))


def _listed(column: pd.Series) -> tuple[int | str, ...]:
    return tuple(each if isinstance(each, str) else int(each) for each in sorted(set(column)))


def _polynomial(
    cells: _Cells, sizes: Sequence[str], layout: KernelColumns, flags: Mapping[str, str]
) -> tuple[Term, ...]:
    """The terms in the sizes, fitted to the geometric mean of each size's cells."""
    seconds = np.exp(np.bincount(cells.size_of, cells.logs) / np.bincount(cells.size_of))
    if not sizes:
        return (Term(coefficient=float(seconds[0])),)
    shapes = cells.table[list(sizes)].to_numpy()[np.unique(cells.size_of, return_index=True)[1]]
    points = Points(
        tuple(sizes), shapes, seconds, np.ones(len(shapes)), np.zeros(len(shapes), np.intp)
    )
    offer = candidates(leading_terms(layout, flags).within(sizes), points.range, refined=False)
    values = monomial_values(offer.monomials, points.shapes)
    return select_terms(points, values, offer, builtin=layout.builtin, quick=False)
