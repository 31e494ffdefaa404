"""Running the same benchmark script on an earlier release first, for comparison."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path


def add_release_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--release", type=Path, metavar="DIR", help="a checkout to run first")


def run_release(checkout: Path | None) -> None:
    """Run this script, with its other options, on the packages in `checkout`."""
    if checkout is None or "PERFCAL_BENCHMARK_RELEASE" in os.environ:
        return
    path = os.pathsep.join(str(each.resolve()) for each in (checkout, checkout / "runtime"))
    environment = os.environ | {"PYTHONPATH": path, "PERFCAL_BENCHMARK_RELEASE": "1"}
    print(f"== the release in {checkout}", flush=True)
    subprocess.run([sys.executable, *sys.argv], env=environment, check=True)
    print("== this checkout", flush=True)
