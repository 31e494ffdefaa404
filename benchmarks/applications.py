"""Record real programs, calibrate for their calls, and compare with later runs. It has three parts.

cost       the nanoseconds that recording adds to a call
coverage   the share of a program's BLAS time that a short calibration gives a model for
totals     the error of a program's predicted BLAS time, and of its ratio between two libraries or
           two thread counts

`real_programs.py` says what must be installed. A program that loads the system's BLAS runs on
Debian's libopenblas0-pthread, or on BLIS with Debian's liblapack3.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from harness import alternate, debian_library, verdict
from real_programs import Program, environment, programs

from perfcal_runtime.models import load_model

PARTS = ("cost", "coverage", "totals")
DEFAULT_PROGRAMS = {
    "coverage": ("octave", "r", "pyscf", "elk", "espresso"),
    "totals": ("hpcc", "mumps", "sklearn", "octave", "elk", "espresso"),
}
#: These call no LAPACK, which BLIS lacks. The others are compared at one thread and two.
ON_BLIS_TOO = ("hpcc", "mumps")
CALL_COST = Program(("./call_cost",), ("call_cost.c",), r"^[\d.]+$", links=("-l:libblas.so.3",))
OPENBLAS = Path(debian_library("openblas-pthread/libopenblas.so.0"))


class Setting(NamedTuple):
    """What a program runs on, and so a device class. Without a library it keeps its own."""

    library: str | None
    threads: int = 1

    @property
    def library_class(self) -> str:
        return f"cpu-{self.library}" if self.library else "cpu"

    @property
    def device(self) -> str:
        return self.library_class + (f"-t{self.threads}" if self.threads > 1 else "")


class BlasTime(NamedTuple):
    """A BLAS total, and the arithmetic reference loop's time at the speed that it was taken at."""

    seconds: float
    loop_seconds: float

    @property
    def loops(self) -> float:
        """The total with the machine's speed taken out."""
        return self.seconds / self.loop_seconds


class Errors(NamedTuple):
    as_it_is: float
    same_speed: float

    def __str__(self) -> str:
        return f"{self.as_it_is:+.1%}, and {self.same_speed:+.1%} at the same speed"


def perfcal(*arguments: str | Path) -> str:
    command = [sys.executable, "-m", "perfcal", *map(str, arguments)]
    return checked_run(command).stdout


def checked_run(command: list[str], **how: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, capture_output=True, text=True, **how)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done


@dataclass(frozen=True)
class Case:
    """A program in a folder of its own, with the libraries that it may run on."""

    program: Program
    folder: Path
    libraries: dict[str, Path]

    def __post_init__(self) -> None:
        self.program.prepare(self.folder)
        (self.folder / "blis").mkdir()
        (self.folder / "blis/libblas.so.3").symlink_to(self.libraries["blis"])

    @property
    def usual(self) -> Setting:
        return Setting("openblas" if self.program.system_blas else None)

    def run(self, setting: Setting, record_to: str | None = None) -> str:
        """Run the program, and give its results."""
        folders = {
            "openblas": [str(OPENBLAS.parent)],
            "blis": [str(self.folder / "blis"), debian_library("lapack")],
        }.get(setting.library or "", [])
        # Only the library gets threads. The program's own would make calls side by side.
        variables = environment(setting.threads, folders) | {"OMP_NUM_THREADS": "1"}
        recorder = [sys.executable, "-m", "perfcal", "record", "--out", record_to, "--"]
        command = [*(recorder if record_to else []), *self.program.command]
        done = checked_run(command, cwd=self.folder, env=variables)
        return self.program.results(self.folder, done.stdout)

    def calibrated_totals(self, settings: list[Setting], budget: float) -> dict[str, dict]:
        """Calibrate for calls.csv, and give its total on each device class."""
        calls, out = self.folder / "calls.csv", self.folder / "calibration"
        options = ["--shapes", calls, "--budget", str(budget), "--no-report", "--out", out]
        for name in dict.fromkeys(each.library for each in settings if each.library):
            options += ["--blas", f"{name}={self.libraries[name]}"]
        options += ["--workers", ",".join(dict.fromkeys(f"{s.library_class}=1" for s in settings))]
        options += ["--threads", ",".join(dict.fromkeys(str(s.threads) for s in settings))]
        perfcal("calibrate", *options)
        totals = json.loads(perfcal("predict", out, "--shapes", calls, "--total", "--json"))
        return {total["device"]: total for total in totals}

    def predicted(self, total: dict) -> BlasTime:
        """A total is a mean, which includes the interference during its calibration."""
        entries = load_model(self.folder / "calibration").file.entries
        speeds = [each.speed for each in entries if each.device == total["device"]]
        loop = statistics.fmean(each.arithmetic_seconds * each.mean_slowdown for each in speeds)
        return BlasTime(total["seconds"], loop)

    def recorded(self, table: str, total: dict) -> BlasTime:
        """The time that a recording spent in the kernels that a total covers."""
        calls = pd.read_csv(self.folder / table)
        calls = calls[calls["kernel"].isin([each["kernel"] for each in total["kernels"]])]
        return BlasTime(calls["count"] @ calls["time_s"], calls["arithmetic_s"].iloc[0])


def cost(case: Case, rounds: int) -> None:
    contenders = {
        "plain": lambda: float(case.run(case.usual)),
        "recorded": lambda: float(case.run(case.usual, "calls.csv")),
    }
    found = alternate(contenders, rounds)
    print(f"a tiny dgemm: {found['plain']:.0f} ns, and {found['recorded']:.0f} ns when recorded")
    print(verdict("nanoseconds added", max(found["recorded"] - found["plain"], 0), at_most=225))


def coverage(name: str, case: Case, budget: float) -> None:
    results = {case.run(case.usual), case.run(case.usual, "calls.csv")}
    total = case.calibrated_totals([case.usual], budget)[case.usual.device]
    missing = ", ".join(f"{kernel} {share:.2%}" for kernel, share in total["unmodelled"].items())
    print(f"{name}: {len(total['kernels'])} kernels have models; without one: {missing or 'none'}")
    print(verdict("share of the BLAS time with a model", total["covered"], at_least=0.95))
    print(verdict("distinct results, plain and recorded", len(results), at_most=1))


def program_errors(name: str, case: Case, rounds: int, budget: float) -> tuple[Errors, Errors]:
    """The errors of the total as the program was recorded, and of its ratio to another setting."""
    usual = case.usual
    other = Setting("blis") if name in ON_BLIS_TOO else usual._replace(threads=2)
    case.run(usual, "calls.csv")
    totals = case.calibrated_totals([usual, other], budget)
    runs: dict[Setting, list[BlasTime]] = {usual: [], other: []}
    for index in range(rounds):
        for setting in [usual, other][:: -1 if index % 2 else 1]:
            case.run(setting, f"{setting.device}.csv")
            runs[setting].append(case.recorded(f"{setting.device}.csv", totals[setting.device]))

    print(f"{name}:")
    errors = {}
    for setting, times in runs.items():
        total = totals[setting.device]
        predicted, seconds = case.predicted(total), [each.seconds for each in times]
        errors[setting] = Errors(
            predicted.seconds / statistics.median(seconds) - 1,
            predicted.loops / statistics.median(each.loops for each in times) - 1,
        )
        versions = pd.read_csv(case.folder / f"{setting.device}.csv")["library_version"]
        print(f"  {setting.device}, run on {' and '.join(versions.dropna().unique())}")
        print(
            f"    predicted {predicted.seconds:.3f} s for {total['covered']:.1%} of the BLAS time; "
            f"real {statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"
        )
        print(f"    error {errors[setting]}")
    pairs = zip(errors[other], errors[usual], strict=True)
    of_ratio = Errors(*((1 + above) / (1 + below) - 1 for above, below in pairs))
    ratio = totals[other.device]["seconds"] / totals[usual.device]["seconds"]
    print(f"  {other.device} over {usual.device}: predicted {ratio:.3f}; error {of_ratio}")
    return errors[usual], of_ratio


def summarise(of_totals: tuple[Errors, ...], of_ratios: tuple[Errors, ...]) -> None:
    for field, title in enumerate(("as they are", "with the machine's speed taken out")):
        totals, ratios = ([abs(each[field]) for each in part] for part in (of_totals, of_ratios))
        print(f"errors of {len(totals)} programs, {title}:")
        print(verdict("median of the totals", statistics.median(totals), at_most=0.05))
        print(verdict("worst total", max(totals), at_most=0.10))
        print(verdict("median of the ratios", statistics.median(ratios), at_most=0.05))
        print(verdict("worst ratio", max(ratios), at_most=0.05))


def parsed_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=PARTS, help="one part alone")
    parser.add_argument("--programs", nargs="+", choices=programs(), help="in place of a part's")
    parser.add_argument("--rounds", type=int, default=3, help="later runs of each kind")
    parser.add_argument("--budget", type=float, default=16, help="seconds of each calibration")
    parser.add_argument("--pyscf-python", default=sys.executable, help="the Python that has PySCF")
    parser.add_argument(
        "--blis", type=Path, default=debian_library("blis-serial/libblis.so.4"), help="its file"
    )
    parser.add_argument(
        "--blis-arch", help="BLIS_ARCH_TYPE, for a CPU on which BLIS would take its generic kernels"
    )
    parser.add_argument("--keep", type=Path, help="a new folder for the recordings and models")
    return parser.parse_args()


def main() -> None:
    options = parsed_options()
    if options.blis_arch:
        os.environ["BLIS_ARCH_TYPE"] = options.blis_arch
    known = programs(options.pyscf_python) | {"call_cost": CALL_COST}
    libraries = {"openblas": OPENBLAS, "blis": options.blis.absolute()}
    parts = [options.only] if options.only else PARTS
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.keep or Path(scratch)).absolute()

        def case(part: str, name: str) -> Case:
            return Case(known[name], root / part / name, libraries)

        if "cost" in parts:
            cost(case("cost", "call_cost"), options.rounds)
        if "coverage" in parts:
            for name in options.programs or DEFAULT_PROGRAMS["coverage"]:
                coverage(name, case("coverage", name), options.budget)
        if "totals" in parts:
            errors = [
                program_errors(name, case("totals", name), options.rounds, options.budget)
                for name in options.programs or DEFAULT_PROGRAMS["totals"]
            ]
            summarise(*zip(*errors, strict=True))


if __name__ == "__main__":
    main()
