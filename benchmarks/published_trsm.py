"""dtrsm under the conditions of the best published result that we know of.

Elmar Peise's thesis (table 3.2) has a mean error of 0.73% from 0.96 s of sampling. His calls are
warm, their sizes are multiples of 8 from 24 up, and a shape's time is the least of its repeats.
His machine and library are others, and the end of the range here is our own choice.

perfcal samples such shapes, `fit --best` keeps each one's least time, and `timer.c` times others.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import c_timer
import numpy as np
import pandas as pd
from fit_cpu import calibrate
from harness import verdict

import perfcal
from perfcal.samples.table import read_samples

SIZES = np.arange(24, 537, 8)
SAMPLING_SECONDS, ROUNDS, SHAPES = 1.0, 10, 400


def trial(seed: int, out: Path) -> tuple[float, float, float]:
    """The mean error, that with a common factor removed, and the C timer's own against itself."""
    listed = ",".join(map(str, SIZES))
    ranges = f"--range m={listed} --range n={listed}"
    # The budget includes starting and fitting, so the samples are cut at the time allowed.
    options = f"--kernels dtrsm --cache warm --workers cpu=1 --budget 2.5 --no-report {ranges}"
    calibrate(options, out, seed)
    samples = read_samples(out)
    samples = samples[samples.at_s <= samples.at_s.min() + SAMPLING_SECONDS]
    table = samples[["kernel", "device", "m", "n", "raw_s"]].rename(columns={"raw_s": "time_s"})
    model = perfcal.fit_tables(table, best=True).model
    drawn = np.random.default_rng(seed).choice(SIZES, (SHAPES, 2))
    shapes = pd.DataFrame(drawn, columns=["m", "n"]).drop_duplicates()
    rounds = c_timer.time_shapes("dtrsm", shapes, cold=False, rounds=2 * ROUNDS)
    truth, again = rounds[::2].min(axis=0), rounds[1::2].min(axis=0)
    ratios = model.predict("dtrsm", m=shapes.m.to_numpy(), n=shapes.n.to_numpy()) / truth
    each = ratios, ratios / np.median(ratios), again / truth
    return tuple(float(np.mean(abs(ratio - 1))) for ratio in each)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=7)
    with tempfile.TemporaryDirectory() as scratch:
        seeds = range(parser.parse_args().trials)
        found = [trial(seed, Path(scratch, str(seed))) for seed in seeds]
    plain, levelled, own = np.median(found, axis=0)
    print(f"With a common factor removed {levelled:.2%}; the C timer against itself {own:.2%}")
    print(verdict("mean error in percent", 100 * plain, at_most=0.73))


if __name__ == "__main__":
    main()
