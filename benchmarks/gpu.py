"""All that needs a GPU, most valuable first, within nine minutes.

It runs from a plain checkout and downloads nothing. Packages that the machine lacks can be brought
along as wheels:

    pip download --no-deps --only-binary=:all: --python-version 3.12 -d wheels msgspec
    python benchmarks/gpu.py --wheels wheels --out results

OUT/gpu.log gets each line as it is printed, OUT/steps.json each step's outcome as it ends, and
OUT/calibration.tar.gz the calibration with its report. A step that fails does not stop the others.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
#: A step is not begun with less time than this.
LEAST_SECONDS = 5


class Step(NamedTuple):
    limit: float  # seconds
    arguments: list[str]  # of Python


def plan_steps(model: Path, quick: bool) -> dict[str, Step]:
    """The limits add up to more than the whole, so a slow machine loses the last steps."""
    perfcal = ["-m", "perfcal"]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu"]
    parts = ["benchmarks/gpu_parts.py", *(["--quick"] if quick else [])]
    small = ["--budget", "8", "--max-size", "64", "--kernels", "dgemm,dpotrf"] if quick else []

    def run(workload: str, size: int) -> list[str]:
        size = 128 if quick else size
        return [*perfcal, "run", workload, "--size", str(size), "--model", str(model)]

    return {
        "devices": Step(30, [*perfcal, "devices", "--workers", "cuda=1"]),
        "kernel-tests": Step(90, [*pytest, "tests/devices", "tests/kernels"]),
        "timing": Step(30, [*parts, "timing"]),
        "links": Step(20, [*parts, "links"]),
        "calibrate": Step(100, [*perfcal, "calibrate", "--out", str(model), *small]),
        "cupy": Step(170, [*parts, "cupy", "--model", str(model)]),
        "runtime-tests": Step(60, [*pytest, "tests/runtime", "tests/linalg", "tests/measure"]),
        "cholesky": Step(40, run("cholesky", 16384)),
        "gemm": Step(30, run("gemm", 8192)),
        "validate": Step(
            35, [*perfcal, "validate", str(model), "--budget", "5" if quick else "15"]
        ),
    }


def prepare_path(site: Path, wheels: Path | None) -> list[str]:
    """The folders that hold this checkout and the wheels. Exits if a package is absent."""
    if wheels is not None:
        files = sorted(map(str, wheels.glob("*.whl")))
        if not files:
            sys.exit(f"there is no wheel in {wheels}")
        install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", str(site)]
        subprocess.run([sys.executable, *install, *files], check=True)
    # Reports state perfcal's version, which they read from an installed package's metadata.
    record = site / f"perfcal-{PROJECT['version']}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: perfcal\nVersion: {PROJECT['version']}\n")
    needed = [re.split(r"[^\w.-]", each)[0] for each in PROJECT["dependencies"]]
    path = [str(site), *sys.path]
    if absent := [name for name in needed if not any(metadata.distributions(name=name, path=path))]:
        sys.exit(
            f"{', '.join(absent)} not found: bring the wheels, and name their folder in --wheels"
        )
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [str(ROOT), str(ROOT / "runtime"), str(site), *filter(None, inherited)]


def run_step(step: Step, path: list[str], log: TextIO) -> str:
    """Run it, passing on each line of its output at once. Returns the outcome in words."""
    say(f"\n$ python {' '.join(step.arguments)}\n", log)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}
    late = threading.Event()
    with subprocess.Popen(
        [sys.executable, *step.arguments],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,  # so that its worker processes end with it
    ) as process:

        def end_group() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        def expire() -> None:
            late.set()
            end_group()

        timer = threading.Timer(step.limit, expire)
        timer.start()
        try:
            for line in process.stdout or ():
                say(line, log)
            status = process.wait()
        finally:
            timer.cancel()
            end_group()
    if late.is_set():
        return "out of time"
    return f"failed with status {status}" if status else "passed"


def say(text: str, log: TextIO) -> None:
    for stream in (log, sys.stdout):
        print(text, end="", file=stream, flush=True)


def run_all(args: argparse.Namespace, work: Path, log: TextIO) -> bool:
    """Whether every step passed."""
    deadline = time.monotonic() + args.seconds
    path = prepare_path(work / "site", args.wheels)
    model = args.model.resolve() if args.model else work / "calibration"
    steps = plan_steps(model, args.quick)
    names = [name for name in args.only or steps if not (args.model and name == "calibrate")]
    outcomes = {}
    for name in names:
        start, outcome = time.monotonic(), "not begun"
        limit = min(steps[name].limit, deadline - start)
        if limit >= LEAST_SECONDS:
            outcome = run_step(Step(limit, steps[name].arguments), path, log)
        outcomes[name] = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
        (args.out / "steps.json").write_text(json.dumps(outcomes, indent=2))
        say(f"{name}: {outcome} ({outcomes[name]['seconds']} s)\n", log)
        if name == "calibrate" and model.is_dir():
            shutil.make_archive(str(args.out / "calibration"), "gztar", work, model.name)
        if name == "devices" and outcome != "passed":
            break  # there is no GPU to use
    return all(each["outcome"] == "passed" for each in outcomes.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--wheels", type=Path, help="a folder of wheels, installed for this run")
    parser.add_argument("--model", type=Path, help="use this calibration instead of making one")
    parser.add_argument("--only", action="append", choices=plan_steps(Path(), quick=False))
    parser.add_argument("--seconds", type=float, default=540, help="the limit on the whole")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the script")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work, (args.out / "gpu.log").open("a") as log:
        sys.exit(0 if run_all(args, Path(work), log) else 1)


if __name__ == "__main__":
    main()
