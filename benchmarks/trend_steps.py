"""How often `compare --trend` finds a 15% step, a gradual 17%, and a change where there is none.

Each series is made of calibrations in memory, which go through the same code as users' do. A
calibration times 60 shapes in 6 rounds with 3% noise, and as a whole is shifted by a random factor
that its own samples cannot show. The step is at a random place with at least two calibrations on
each side. A gradual change is even, from the first calibration to the last, and meets a
gate at 10%. No timing is taken, so the machine need not be quiet.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from harness import verdict
from msgspec.structs import replace

from perfcal.comparison.results import Comparison
from perfcal.comparison.sides import Side
from perfcal.comparison.trend import follow
from perfcal.samples.series import Series
from perfcal_runtime.models import Cost, Model, load_model

EXAMPLE = Path(__file__).resolve().parents[1] / "calibrations" / "example"
SHAPES, ROUNDS, NOISE, STEP = 60, 6, 0.03, 1.15
#: A gradual change that the gate must stop, one that it must pass, and its limit.
GRADUAL, SLIGHT_GRADUAL, LIMIT = 1.17, 1.05, 0.1
#: The calibrations in a series, and the standard deviation of their shifts.
CASES = ((10, 0.02), (20, 0.02), (20, 0.03))


def trend_of(model: Model, factors: np.ndarray, rng: np.random.Generator) -> Comparison:
    entry = replace(next(e for e in model.file.entries if e.kernel == "dpotrf"), noise=None)
    sizes = np.tile(np.rint(np.geomspace(*entry.range["n"], SHAPES)), ROUNDS)
    seconds, rounds = Cost(entry).predict({"n": sizes}), np.repeat(np.arange(ROUNDS), SHAPES)
    sides = []
    for place, factor in enumerate(factors):
        timed = seconds * factor * rng.lognormal(0, NOISE, len(seconds))
        samples = pd.DataFrame({"n": sizes, "time_s": timed, "round": rounds})
        sides.append(Side(str(place), model, [Series(model, entry, samples)]))
    timelines, steps = follow(sides, None)
    return Comparison(changes=tuple(steps), timelines=tuple(timelines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="series of each kind")
    parser.add_argument("--first-seed", type=int, default=2_000_000)
    options = parser.parse_args()
    model = load_model(EXAMPLE)
    for length, shift in CASES:
        right = false = stopped = slight = 0
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            rng = np.random.default_rng([seed, length, round(1000 * shift)])
            false += len(trend_of(model, rng.lognormal(0, shift, length), rng).changes)
            place, factors = rng.integers(2, length - 1), rng.lognormal(0, shift, length)
            factors[place:] *= STEP
            steps = trend_of(model, factors, rng).changes
            right += [(int(step.new), step.gradual) for step in steps] == [(place, False)]
            slope, shifts = np.linspace(0, 1, length), rng.lognormal(0, shift, length)
            stopped += bool(trend_of(model, shifts * GRADUAL**slope, rng).gate(LIMIT))
            slight += bool(trend_of(model, shifts * SLIGHT_GRADUAL**slope, rng).gate(LIMIT))
        print(f"{length} calibrations, shifts of {shift:.0%}, {options.seeds} series of each kind")
        print(verdict("the step and no other, in 100", 100 * right / options.seeds, at_least=95))
        print(verdict("false steps in 100 flat series", 100 * false / options.seeds, at_most=5))
        print(
            verdict(
                "gradual changes of 17% stopped, in 100", 100 * stopped / options.seeds, at_least=90
            )
        )
        print(
            verdict(
                "gradual changes of 5% stopped, in 100", 100 * slight / options.seeds, at_most=5
            )
        )


if __name__ == "__main__":
    main()
