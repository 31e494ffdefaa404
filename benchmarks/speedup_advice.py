"""`perfcal speedup` on real programs: its advice against a full sweep, and its interval.

advice     Each program gets `--trials` calls of `speed_up`. After each, the program is run again as
           it is and with the advice, in turn, for the gain that the interval should hold. A sweep
           then runs every setting of the same space, and its best few are timed again with the
           advised ones, since the least of many medians is too low.
no-gain    A program whose BLAS calls are too small for any setting to matter, twenty times.

`real_programs.py` says what must be installed. The libraries that are tried are those installed.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest import mock

import harness
from real_programs import IS_ON_LOOPBACK, ON_LOOPBACK, Program, environment, programs

import perfcal
from perfcal.speedup.libraries import LibraryOptions
from perfcal.speedup.program import ProgramRunner, UsersProgram
from perfcal.speedup.settings import resolved
from perfcal_runtime.devices.cpu.topology import read_topology

Changes = Mapping[str, str | None]
PROGRAMS = {name: programs()[name] for name in ("sklearn", "octave", "r", "espresso-mpi")} | {
    "scipy": Program((sys.executable, "scipy_job.py"), ("scipy_job.py",), system_blas=False),
    "reference": Program(
        ("./subspace",), ("subspace.c",), links=("-l:libblas.so.3", "-l:liblapack.so.3")
    ),
}
#: These print a digest of their exact results, which any change of rounding alters.
CHECKS = dict.fromkeys(("octave", "sklearn"), "grep -q ^results")
NO_GAIN = Program(("./small_products",), ("small_products.c",), links=("-l:libblas.so.3",))
REFERENCE = [harness.debian_library("blas"), harness.debian_library("lapack")]
RERUNS, FINALISTS = 5, 3


def seconds_of(program: Program, changes: Changes, limit: float = 600) -> float:
    variables = {k: v for k, v in {**os.environ, **changes}.items() if v is not None}
    command, start = ["timeout", f"{limit:.2f}", *program.command], time.perf_counter()
    done = subprocess.run(command, env=variables, capture_output=True, stdin=subprocess.DEVNULL)
    return math.inf if done.returncode else time.perf_counter() - start


def every_setting(program: Program) -> list[Changes]:
    with tempfile.TemporaryDirectory() as scratch:
        cores, folder = read_topology().quota, Path(scratch)
        runner = ProgramRunner(UsersProgram(program.command), folder, folder, math.inf, cores)
        options = LibraryOptions(runner.first_run(), runner.usage, cores, (), lambda: 600)
        space = options.space({}, {})
    return [resolved(dict(setting.variables)) for setting in space.all_settings()]


def timed_in_turn(program: Program, settings: list[Changes], rounds: int) -> list[float]:
    runs = {i: partial(seconds_of, program, each) for i, each in enumerate(settings)}
    return list(harness.alternate(runs, rounds).values())


def sweep(program: Program, settings: list[Changes], rounds: int) -> list[Changes]:
    """The quickest settings. Those that take twice the best time at first are not run again."""
    first: list[float] = []
    for each in settings:
        first.append(seconds_of(program, each, 2 * min([300, *first])))
    close = [each for each, time in zip(settings, first, strict=True) if time < 2 * min(first)]
    times = timed_in_turn(program, close, rounds)
    return [close[i] for i in sorted(range(len(close)), key=times.__getitem__)[:FINALISTS]]


def assess(name: str, trials: int, rounds: int) -> list[tuple[float, int, int, bool | None]]:
    """For each trial: its time over the best, its runs, the settings, and if its interval held."""
    program, results, held = PROGRAMS[name], [], []
    for _ in range(trials):
        result = perfcal.speed_up(program.command, check=CHECKS.get(name), quiet=True)
        results.append(result)
        print(f"{name}: {result.summary[0]} {result.environment}", flush=True)
        held.append(None)
        if result.environment:
            old, new = timed_in_turn(program, [{}, result.environment], RERUNS)
            held[-1] = result.low <= old / new <= result.high
            print(f"  run again: {old / new:.2f}, {'inside' if held[-1] else 'OUTSIDE'}")
    settings = every_setting(program)
    finalists = [*sweep(program, settings, rounds), *(each.environment for each in results)]
    finalists = [each for i, each in enumerate(finalists) if each not in finalists[:i]]
    final = timed_in_turn(program, finalists, RERUNS)
    print(f"  best of {len(settings)} settings: {finalists[final.index(min(final))]}")
    found = []
    for result, inside in zip(results, held, strict=True):
        ratio = final[finalists.index(result.environment)] / min(final)
        runs = sum(each.runs for each in result.tried)
        print(f"  advice over best: {ratio:.3f}, from {runs} runs", flush=True)
        found.append((ratio, runs, len(settings), inside))
    return found


def summarise(found: list[tuple[float, int, int, bool | None]]) -> None:
    ratios, runs, settings, held = zip(*found, strict=True)
    held = [each for each in held if each is not None]
    print(harness.verdict("advice over best, median", statistics.median(ratios), at_most=1.05))
    print(harness.verdict("advice over best, worst", max(ratios), at_most=1.05))
    share = sum(runs) / (RERUNS * sum(settings))
    print(harness.verdict(f"runs over those of a sweep of {RERUNS} rounds", share, at_most=1 / 3))
    label = f"share of {len(held)} intervals that held"
    print(harness.verdict(label, statistics.fmean(held or [0]), at_least=0.9))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=("advice", "no-gain"))
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--trials", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2, help="of the sweep, after its first")
    options = parser.parse_args()
    if "espresso-mpi" in options.programs and not IS_ON_LOOPBACK:
        # The recorder cannot see into another user namespace, so perfcal enters it too.
        os.execvp(ON_LOOPBACK[0], [*ON_LOOPBACK, *sys.orig_argv])
    harness.PAUSE_SECONDS = 0  # a program's threads end with it
    found = []
    for name in options.programs if options.only != "no-gain" else ():
        variables = environment(libraries=REFERENCE if name == "reference" else ())
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            PROGRAMS[name].prepare(Path(folder))
            with mock.patch.dict(os.environ, variables):
                found += assess(name, options.trials, options.rounds)
    if found:
        summarise(found)
    if options.only != "advice":
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            NO_GAIN.prepare(Path(folder))
            claims = [perfcal.speed_up(NO_GAIN.command, quiet=True) for _ in range(20)]
        print(f"no gain: {len(claims[0].tried)} settings; {claims[0].summary[0]}")
        count = sum(bool(each.environment) for each in claims)
        print(harness.verdict("gains claimed in 20 trials", count, at_most=1))


if __name__ == "__main__":
    main()
