"""Record, calibrate and predict for three programs, against later runs of those programs.

It needs Debian's hpcc, libmumps-seq-dev, libopenblas0, libblis4-serial and liblapack3. All runs
have one thread. The scikit-learn job uses the OpenBLAS of its wheels, so it has no run on BLIS.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import alternate, debian_library, verdict

INPUTS = Path(__file__).with_name("programs").absolute()
PROGRAMS = {
    "hpcc": ["hpcc"],
    "mumps": ["./mumps_poisson"],
    "sklearn": [sys.executable, str(INPUTS / "sklearn_job.py")],
}
#: The folders to search for libblas.so.3 and liblapack.so.3, and the library to calibrate.
LIBRARIES = {
    "openblas": (["openblas-pthread"], "openblas-pthread/libopenblas.so.0"),
    "blis": (["blis-serial", "lapack"], "blis-serial/libblis.so.4"),
}
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
NO_NETWORK = {
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_ess_singleton_isolated": "1",
}


@dataclass(frozen=True)
class Run:
    seconds: float  # of the program
    command_seconds: float  # with the start of perfcal, if it was recorded
    blas_seconds: float
    output: str


def run(name: str, command: list[str], library: str | None, out: str | None) -> Run:
    """Run a program on a library, and record it into `out` if that is given."""
    environment = os.environ | ONE_THREAD | NO_NETWORK
    if library:
        environment["LD_LIBRARY_PATH"] = ":".join(map(debian_library, LIBRARIES[library][0]))
    if out:
        command = [
            sys.executable,
            "-m",
            "perfcal",
            "record",
            "--json",
            "--out",
            out,
            "--",
            *command,
        ]
    report = Path("hpccoutf.txt")
    report.unlink(missing_ok=True)
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - start
    text = done.stderr if out else done.stdout
    if name == "hpcc":  # it prints no solution, but its residual is all rounding error
        results = re.findall(r"^HPL_[RX]norm.*", report.read_text(), re.MULTILINE)
    else:
        results = re.findall(r"^(?:solution|results) \w+|^[\d.]+$", text, re.MULTILINE)
    if not results:
        sys.exit(f"{name} printed no result:\n{text}")
    if out is None:
        return Run(seconds, seconds, 0, " ".join(results))
    recording = json.loads(done.stdout)
    return Run(recording["wall_seconds"], seconds, recording["blas_seconds"], " ".join(results))


def perfcal(*arguments: str) -> str:
    command = [sys.executable, "-m", "perfcal", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def predicted_totals(name: str, libraries: list[str | None], budget: float) -> dict[str, dict]:
    """Calibrate for the program's table, and give the total of each device class."""
    options = ["--shapes", f"{name}.csv", "--budget", str(budget), "--out", name]
    if named := [library for library in libraries if library]:
        options += [f"--blas={each}={debian_library(LIBRARIES[each][1])}" for each in named]
        options += ["--workers", ",".join(f"cpu-{each}=1" for each in named)]
    perfcal("calibrate", *options)
    totals = json.loads(perfcal("predict", name, "--shapes", f"{name}.csv", "--total", "--json"))
    return {total["device"]: total for total in totals}


def assess(name: str, rounds: int, budget: float) -> None:
    libraries: list[str | None] = [None] if name == "sklearn" else [*LIBRARIES]
    first = libraries[0]
    recorded = run(name, PROGRAMS[name], first, f"{name}.csv")
    totals = predicted_totals(name, libraries, budget)
    later: dict[tuple[str | None, bool], list[Run]] = defaultdict(list)

    def again(library: str | None, records: bool) -> float:
        done = run(name, PROGRAMS[name], library, "later.csv" if records else None)
        later[library, records].append(done)
        return done.blas_seconds

    contenders = {str(library): partial(again, library, True) for library in libraries}
    real = alternate(contenders | {"plain": partial(again, first, False)}, rounds)

    print(f"{name}: {recorded.blas_seconds / recorded.seconds:.0%} of the run is BLAS")
    predicted = {}
    for library in libraries:
        total = totals[f"cpu-{library}" if library else "cpu"]
        predicted[library], seconds = total["seconds"], real[str(library)]
        print(f"  {total['device']}: predicted {total['seconds']:.3f} s, real {seconds:.3f} s")
        print(verdict("modelled share", total["covered"], at_least=0.95))
        print(verdict("error of the total", abs(total["seconds"] / seconds - 1), at_most=0.10))
    if "blis" in libraries:
        ratio, real_ratio = (each["openblas"] / each["blis"] for each in (predicted, real))
        print(f"  OpenBLAS over BLIS: predicted {ratio:.3f}, real {real_ratio:.3f}")
        print(verdict("error of the ratio", abs(ratio / real_ratio - 1), at_most=0.07))
    plain, with_recorder = later[first, False], later[first, True]
    outputs = {each.output for each in (recorded, *plain, *with_recorder)}
    print(verdict("distinct results, plain and recorded", len(outputs), at_most=1))
    if name == "hpcc":
        least = min(each.seconds for each in plain)
        slowdown = min(each.seconds for each in with_recorder) / least - 1
        print(verdict("slowdown, by the quickest runs", max(slowdown, 0), at_most=0.03))
        around = min(each.command_seconds - each.seconds for each in with_recorder)
        print(f"  perfcal's own start and end add {around:.2f} s to {least:.2f} s")


def call_cost(rounds: int) -> None:
    def nanoseconds(out: str | None) -> float:
        return float(run("call_cost", ["./call_cost"], "openblas", out).output)

    contenders = {"plain": partial(nanoseconds, None), "recorded": partial(nanoseconds, "cost.csv")}
    found = alternate(contenders, rounds)
    print(f"a tiny dgemm: {found['plain']:.0f} ns, and {found['recorded']:.0f} ns when recorded")
    print(verdict("nanoseconds added", max(found["recorded"] - found["plain"], 0), at_most=200))


def build(name: str, *libraries: str) -> None:
    subprocess.run(["cc", "-O2", INPUTS / f"{name}.c", "-o", name, *libraries], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*PROGRAMS, "cost"], help="one part alone")
    parser.add_argument("--rounds", type=int, default=5, help="later runs of each kind")
    parser.add_argument("--budget", type=float, default=20, help="seconds of calibration")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copy(INPUTS / "hpccinf.txt", folder)
        for name in [options.only] if options.only else ["cost", *PROGRAMS]:
            if name == "mumps":
                build("mumps_poisson", "-ldmumps_seq")
            if name == "cost":
                build("call_cost", "-l:libblas.so.3")
                call_cost(options.rounds)
            else:
                assess(name, options.rounds, options.budget)


if __name__ == "__main__":
    main()
