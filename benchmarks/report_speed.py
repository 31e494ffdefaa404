"""CPU time of `perfcal report` on calibrations of three sizes, each in a fresh process.

The entries of calibrations/example are copied under further names and device classes, with 300,000
samples drawn around their predictions. Only the report's time is measured.
"""

from __future__ import annotations

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import verdict
from msgspec.structs import replace

from perfcal.formats.folder import publish
from perfcal.report.page import estimated_seconds
from perfcal_runtime.models import Cost, load_model
from perfcal_runtime.models.schema import Entry, Key

EXAMPLE = Path(__file__).resolve().parents[1] / "calibrations" / "example"
SAMPLES, ROUNDS = 300_000, 5
#: Kernels, device classes, and the target in seconds.
CASES = ((12, 1, 3), (150, 1, 5), (200, 3, 30))

# A calibration has loaded these before it starts on its report.
PROGRAM = """
import sys, time, perfcal.formats.folder, perfcal.fit.entries
start = time.process_time()
perfcal.write_report(sys.argv[1], out=sys.argv[2])
print(time.process_time() - start)
"""


def samples_of(entry: Entry, shapes: int, rng: np.random.Generator) -> pd.DataFrame:
    # log1p, because the range of tpqrt's `l` starts at 0.
    sizes = {
        dim: np.tile(np.rint(np.expm1(rng.uniform(*np.log1p(entry.range[dim]), shapes))), ROUNDS)
        for dim in entry.dims
    }
    seconds = Cost(entry).predict(sizes) * rng.lognormal(0, 0.05, shapes * ROUNDS)
    rounds = np.repeat(np.arange(ROUNDS), shapes)
    names = {"kernel": entry.kernel, "device": entry.device, **entry.variant}
    return pd.DataFrame({**names, **sizes, "time_s": seconds, "round": rounds})


def write_calibration(folder: Path, kernels: int, devices: int) -> list[Key]:
    file = load_model(EXAMPLE).file
    classes = [replace(file.devices[0], name=name) for name in ("cpu", "cpu-a", "cpu-b")[:devices]]
    entries = []
    for index in range(kernels):
        copy, place = divmod(index, len(file.entries))
        entry = file.entries[place]
        variant = entry.variant | ({"impl": f"copy{copy}"} if copy else {})
        entries += [replace(entry, variant=variant, device=each.name) for each in classes]
    rng, shapes = np.random.default_rng(0), SAMPLES // ROUNDS // len(entries)
    samples = pd.concat([samples_of(entry, shapes, rng) for entry in entries], ignore_index=True)
    publish(folder, replace(file, devices=tuple(classes), entries=tuple(entries)), samples)
    return [Key.of(entry) for entry in entries]


def report_seconds(folder: Path) -> tuple[float, float]:
    """CPU seconds of the report alone, and of the whole process."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-c", PROGRAM, str(folder), str(folder / "report")]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(printed), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for kernels, devices, target in CASES:
        with tempfile.TemporaryDirectory() as folder:
            keys = write_calibration(Path(folder), kernels, devices)
            runs = [report_seconds(Path(folder)) for _ in range(rounds)]
        alone, whole = map(statistics.median, zip(*runs, strict=True))
        print(f"{kernels} kernels on {devices}: estimated {estimated_seconds(keys):.1f} s")
        print(verdict(f"seconds ({whole:.1f} with start-up)", alone, at_most=target))


if __name__ == "__main__":
    main()
