"""Marks and intervals on shapes unlike the measured ones, over published gemm tables.

Each table is fitted twice:

cheaper half  by flops. It is tested on the shapes with at least twice the most flops of that half.
at random     without a fifth of the shapes, on which it is tested.

The figures depend on no clock. The constants of the widening were chosen on the first group of
tables, and the second only checks them. `--baseline` fits the same splits with another checkout.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from baselines import figures, percentages
from harness import verdict

import perfcal

ROOT = Path(__file__).resolve().parents[1]
SIZES, FLAGS = ["m", "n", "k", "batch"], ["transa", "transb"]
CLEARLY_COSTLIER = 2
#: A small table is split at random until this many shapes were held out, or this often.
ENOUGH_HELD_OUT, MOST_DRAWS = 200, 5
#: An error counts as worse if it grows by more than this part of itself.
SAME_ERROR = 0.02

Figures = dict[str, float]


def chosen_on(data: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    for folder in ("gemm-tables", "deepbench", "fp64-gpus"):
        for path in sorted((data / folder).glob("*.csv")):
            table = pd.read_csv(path)
            yield (
                path.stem,
                table.assign(time_s=table.pop("time_ms") / 1e3) if "time_ms" in table else table,
            )


def checked_on(data: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    example = pd.read_csv(ROOT / "calibrations" / "example" / "samples.csv", low_memory=False)
    for kernel in ("sgemm", "dgemm"):
        rows = example.query("kernel == @kernel and transa == 'N' and transb == 'T' and beta == 1")
        yield f"example_cpu_{kernel}", rows.groupby(["m", "n", "k"], as_index=False).time_s.median()
    folder = data / "tool-output"
    yield "h100_fp32_batched", pd.read_csv(folder / "h100_fp32_batched.csv")
    aiter = pd.read_csv(folder / "aiter_bf16.csv").rename(columns=str.lower)
    for gpu, rows in aiter[aiter.us > 0].groupby("gfx"):
        yield f"aiter_{gpu}", rows.assign(time_s=rows.us / 1e6)


def estimates(train: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    """The prediction, its interval and its mark, beside each tested row's time."""
    model = perfcal.fit_tables(train, kernel="sgemm", device="cuda").model
    sizes, flags = ([name for name in names if name in test] for names in (SIZES, FLAGS))
    parts = []
    for values, rows in test.groupby(flags) if flags else [((), test)]:
        call = {dim: rows[dim] for dim in sizes} | dict(zip(flags, values, strict=True))
        found = model.estimate("sgemm", device="cuda", **call)
        parts.append(pd.DataFrame(found._asdict(), rows.index).assign(time_s=rows.time_s))
    return pd.concat(parts)


def summary(found: pd.DataFrame) -> Figures:
    median, p95 = figures(found.seconds, found.time_s)
    return {
        "marked": found.extrapolated.mean(),
        "held": found.time_s.between(found.low, found.high).mean(),
        "width": (found.high / found.low).median(),
        "median": median,
        "p95": p95,
    }


def cheaper_half(table: pd.DataFrame) -> Figures:
    flops = table.filter(SIZES).astype(float).prod(axis=1)
    train = flops <= flops.median()
    return summary(estimates(table[train], table[flops >= CLEARLY_COSTLIER * flops[train].max()]))


def at_random(table: pd.DataFrame) -> Figures:
    shape = table.groupby(list(table.filter(SIZES)), sort=False).ngroup().to_numpy()
    count = shape.max() + 1
    parts = []
    for seed in range(min(-(-ENOUGH_HELD_OUT // (count // 5)), MOST_DRAWS)):
        out = (np.random.default_rng(seed).permutation(count) < count // 5)[shape]
        parts.append(estimates(table[~out], table[out]))
    return summary(pd.concat(parts))


def measure(data: Path) -> pd.DataFrame:
    """A row for each group of tables, table and split."""
    rows = []
    for group in (chosen_on, checked_on):
        for name, table in group(data):
            table = table.filter([*SIZES, *FLAGS, "time_s"])
            for split in (cheaper_half, at_random):
                place = {"group": group.__name__, "table": name, "split": split.__name__}
                rows.append(place | split(table))
    return pd.DataFrame(rows)


def of_baseline(baseline: Path, data: Path) -> pd.DataFrame:
    """The figures of a checkout, or those that `--json` printed into a file."""
    if baseline.is_file():
        return pd.DataFrame(json.loads(baseline.read_text()))
    path = {"PYTHONPATH": f"{baseline}{os.pathsep}{baseline / 'runtime'}"}
    command = [sys.executable, __file__, os.fspath(data), "--json"]
    return pd.DataFrame(json.loads(subprocess.check_output(command, env=os.environ | path)))


def print_group(rows: pd.DataFrame) -> None:
    half, random = (rows[rows.split == split.__name__] for split in (cheaper_half, at_random))
    print(f"{'':22}{'cheaper half':^42}{'at random':^26}")
    print(f"{'':22}{'marked':>8}{'held':>8}{'width':>8}{'error':>18}{'marked':>8}{'error':>18}")
    for costly, held_out in zip(half.itertuples(), random.itertuples(), strict=True):
        errors = [percentages((each.median, each.p95)) for each in (costly, held_out)]
        print(
            f"{costly.table:22}{costly.marked:8.0%}{costly.held:8.0%}{costly.width:8.2f}"
            f"{errors[0]:>18}{held_out.marked:8.1%}{errors[1]:>18}"
        )
    print(verdict("costlier shapes that are marked", half.marked.mean(), at_least=0.95))
    print(verdict("held by the interval, on average", half.held.mean(), at_least=0.9))
    print(verdict("held by the interval, on the worst table", half.held.min(), at_least=0.75))
    print(verdict("median width of the interval", half.width.median(), at_most=2.5))
    print(verdict("random shapes that are marked", random.marked.mean(), at_most=0.05))


def print_changes(ours: pd.DataFrame, theirs: pd.DataFrame) -> None:
    keys, errors = ["split", "table"], ["median", "p95"]
    ratios = ours.set_index(keys)[errors] / theirs.set_index(keys)[errors]
    print("Errors over the baseline's, where they differ:")
    for (split, table), row in ratios[((ratios - 1).abs() > 0.005).any(axis=1)].iterrows():
        print(f"  {table}, {split}: median {row['median']:.2f}, p95 {row['p95']:.2f}")
    worst = ratios.loc[at_random.__name__].max(axis=None)
    print(verdict("no error gets worse at random: the worst", worst, at_most=1 + SAME_ERROR))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ROOT.parent / "shared" / "data"
    parser.add_argument("data", nargs="?", type=Path, default=default, help="the tables' folder")
    parser.add_argument("--baseline", type=Path, help="a checkout, or a file of its --json")
    parser.add_argument("--json", action="store_true", help="print only the figures")
    options = parser.parse_args()
    if not (options.data / "gemm-tables").is_dir():
        parser.error(f"{options.data} holds no gemm-tables")
    ours = measure(options.data)
    if options.json:
        print(ours.to_json(orient="records"))
        return
    for group, rows in ours.groupby("group", sort=False):
        print(f"Tables that the constants were {str(group).replace('_', ' ')}")
        print_group(rows)
    if options.baseline:
        print_changes(ours, of_baseline(options.baseline, options.data))


if __name__ == "__main__":
    main()
