"""Is the block size that a 20 s calibration chooses within 5% of the best of a full sweep?

The kernel is `programs/blocked.c`, timed through `calibrate --command`. The sweep runs every block
size at three matrix sizes that the calibration did not time.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import harness
import pandas as pd

import perfcal

BLOCK_SIZES = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
SIZES = (300, 530, 760)


def seconds_of(program: Path, n: int, bs: int) -> float:
    printed = subprocess.check_output([program, str(n), str(bs)], text=True)
    return float(re.findall(r"time_us=(\S+)", printed)[-1]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    harness.PAUSE_SECONDS = 0  # the program has no threads
    with tempfile.TemporaryDirectory() as folder:
        program, out = Path(folder, "blocked"), Path(folder, "model")
        source = Path(__file__).parent / "programs" / "blocked.c"
        subprocess.run(["cc", "-O3", source, "-o", program], check=True)
        model = perfcal.calibrate(
            kernels="blocked",
            command=f"{program} {{n}} {{bs}}",
            range={"n": "64:800", "bs": BLOCK_SIZES},
            budget=args.budget,
            out=out,
            report=False,
            quiet=True,
        )
        timed = set(pd.read_csv(out / "samples.csv").n)
        for size in SIZES:
            n = next(each for each in range(size, 2 * size) if each not in timed)
            chosen = min(BLOCK_SIZES, key=lambda bs, n=n: model.predict("blocked", n=n, bs=bs))
            sweep = harness.alternate(
                {str(bs): partial(seconds_of, program, n, bs) for bs in BLOCK_SIZES}, args.rounds
            )
            best = min(sweep, key=sweep.__getitem__)
            print(f"n={n}:", ", ".join(f"{bs}: {t / sweep[best]:.2f}" for bs, t in sweep.items()))
            label = f"chosen {chosen} over best {best}"
            print(harness.verdict(label, sweep[str(chosen)] / sweep[best], at_most=1.05))


if __name__ == "__main__":
    main()
