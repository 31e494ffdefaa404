"""How often the CI guide's script catches a slowdown of 15%, and how often it stops none.

It runs `gate.sh` from docs/guides/ci.md as it stands, which measures for 20 s and has a limit of
10%. Both builds forward dgemm to Debian's OpenBLAS, and a slower head then spins for a further 15%
of the call's time. A busy process runs on every core, so one of them shares the worker's.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from harness import debian_library, verdict

import perfcal

GUIDE = Path(__file__).resolve().parents[1] / "docs" / "guides" / "ci.md"
WRAPPER = Path(__file__).with_name("slower_gemm.c")
OPENBLAS = debian_library("openblas-pthread/libopenblas.so.0")
SLOWDOWN = 0.15
#: It computes and streams through memory, in bursts of up to two seconds with short pauses.
BUSY = """
import random, time
data = bytearray(2**26)
while True:
    end = time.monotonic() + random.uniform(0, 2)
    while time.monotonic() < end:
        data[:] = bytes(data)
        sum(range(200_000))
    time.sleep(random.uniform(0, 0.3))
"""


class Trial(NamedTuple):
    failed: bool
    failed_strictly: bool


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for cpu in sorted(os.sched_getaffinity(0))[:count]:
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", BUSY]))
            stack.callback(process.kill)
            os.sched_setaffinity(process.pid, {cpu})
        yield


def build(checkout: Path, slowdown: float) -> None:
    (checkout / "build").mkdir(parents=True)
    options = ["-O2", "-shared", "-fPIC", f"-DSLOWDOWN={slowdown}", "-Wl,--no-as-needed"]
    library = checkout / "build" / "libmine.so"
    subprocess.run(["cc", *options, WRAPPER, OPENBLAS, "-ldl", "-o", library], check=True)


def trial(script: str, slowdown: float) -> Trial:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder, "base"), 0)
        build(Path(folder, "head"), slowdown)
        env = os.environ | {"PATH": path}
        done = subprocess.run(["sh", "-c", script], cwd=folder, env=env, capture_output=True)
        if done.returncode and b"failed: slower by more than" not in done.stderr:
            sys.exit(f"the script failed for another reason:\n{done.stderr.decode()}")
        classes = ["cpu-old", "cpu-new"]
        strict = perfcal.compare(Path(folder, "timings"), devices=classes, strict=True)
    [change] = strict.changes
    print(
        f"true {1 + slowdown:.2f}: {change.ratio:.3f} ({change.low:.3f} to {change.high:.3f}), "
        f"{change.verdict}, {change.pairs} pairs, status {done.returncode}",
        flush=True,
    )
    return Trial(bool(done.returncode), bool(strict.gate("10%")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20, help="of each kind, at about 25 s each")
    parser.add_argument(
        "--busy", type=int, default=os.cpu_count(), help="cores with such a process"
    )
    options = parser.parse_args()
    [script] = re.findall(r'title="gate.sh"\n(.*?)```', GUIDE.read_text(), re.DOTALL)
    count = options.trials
    with busy_processes(options.busy):
        trials = [(trial(script, SLOWDOWN), trial(script, 0)) for _ in range(count)]
    caught = sum(slower.failed for slower, _ in trials)
    alarms, strict_alarms = map(sum, zip(*(same for _, same in trials), strict=True))
    print(verdict(f"slowdowns of 15% caught, of {count}", caught, at_least=0.9 * count))
    print(verdict(f"false alarms, of {count}", alarms, at_most=0))
    print(verdict(f"false alarms with --strict, of {count}", strict_alarms, at_most=0))


if __name__ == "__main__":
    main()
