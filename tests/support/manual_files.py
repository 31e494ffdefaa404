"""Stand-ins for the reader's own programs and calibrations, which the manual's commands name.

Each slowdown is either written into the data or far beyond noise, so a gate's status is certain.
"""

import itertools
import subprocess
from pathlib import Path

import pandas as pd

import perfcal
from support.blas_libraries import debian_blas
from support.tools import require

SLOWER_GEMM = Path(__file__).resolve().parents[2] / "benchmarks" / "slower_gemm.c"
SOLVER = """
void dgemm_(char *, char *, int *, int *, int *, double *, double *, int *, double *, int *,
            double *, double *, int *);
void dtrsm_(char *, char *, char *, char *, int *, int *, double *, double *, int *, double *,
            int *);
static double a[64 * 64], c[64 * 64];

int main(void) {
    double one = 1;
    for (int n = 8; n <= 64; n += 8) {
        dgemm_("N", "T", &n, &n, &n, &one, a, &n, a, &n, &one, c, &n);
        dtrsm_("R", "L", "T", "U", &n, &n, &one, a, &n, c, &n);
    }
}
"""


def compile_with_blas(target, source, *options):
    require("cc")
    blas = debian_blas("ref")
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    linking = ["-Wl,--no-as-needed", blas, f"-Wl,-rpath,{Path(blas).parent}", "-ldl"]
    subprocess.run(["cc", *options, source, *linking, "-o", target], check=True)


def solver():
    Path("solver.c").write_text(SOLVER)
    compile_with_blas("solver", "solver.c")


def job():
    Path("job.py").write_text("import numpy as np\nprint((np.eye(99) @ np.eye(99)).sum())\n")


def library_builds():
    """The head's dgemm takes ten times as long as the base's."""
    for build, slowdown in (("base", 0), ("head", 9)):
        options = ("-shared", "-fPIC", f"-DSLOWDOWN={slowdown}")
        compile_with_blas(f"{build}/build/libmine.so", SLOWER_GEMM, *options)


def program_builds():
    """The head prints twice the base's time."""
    for build, slope in (("base", 1), ("head", 2)):
        path = Path(build, "bench")
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\necho time_us=$(({slope} * $1))\n")
        path.chmod(0o755)


def fitted(out, slowdown):
    table = pd.DataFrame(itertools.product((32, 128), repeat=3), columns=["m", "n", "k"])
    table["time_ns"] = slowdown * (500 + table.prod(axis=1) / 10)
    perfcal.fit_tables(table, kernel="dgemm", device="cpu", out=out)


def before_and_after():
    fitted("calibrations/before", 1)
    fitted("calibrations/after", 2)


def history():
    for night in range(10):
        fitted(f"history/{night}", 1 if night < 5 else 2)


#: For the words by which a command names such files: one of the files, and what makes them.
STAND_INS = {
    "./solver input.dat": ("solver", solver),
    "python job.py": ("job.py", job),
    "sh gate.sh": ("head/build", library_builds),
    "{build}/bench": ("head/bench", program_builds),
    "calibrations/before": ("calibrations/before", before_and_after),
    "--history history": ("history", history),
}


def supply_files(command):
    """Make what the command needs in the working folder, unless its page already has."""
    for words, (path, make) in STAND_INS.items():
        if words in command and not Path(path).exists():
            make()
