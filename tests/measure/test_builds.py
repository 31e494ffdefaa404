"""`--resume` after a program, a library or a codelet has changed."""

import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pandas as pd
import pytest

from perfcal import calibrate
from perfcal.calibration import campaign
from perfcal.calibration.builds import builds_of
from perfcal.calibration.planning import make_plan
from perfcal.calibration.settings import checked
from perfcal.measure import quality
from perfcal.measure.command import command_codelet
from perfcal.measure.kernel_spec import Choice, choose
from perfcal_runtime import ModelWarning
from support.tools import require

SIZES = {"n": "8:64"}
QUICK = {"budget": 0.5, "workers": {"cpu": 1}, "range": SIZES, "report": False}
KERNEL = """
import ctypes
import numpy as np
from perfcal_runtime import codelet

BLOCK, OPTIONS, LIBRARY = 32, {"way": "rows"}, ctypes.CDLL("./libpace.so")

class Scale:
    def of(self, n):
        return n * 3

def helper(n):
    return Scale().of(n) + BLOCK + len(OPTIONS["way"])

@codelet(modes=(), dims="n", inputs=lambda rng, n: [])
def mine(n):
    return np.sqrt(helper(n)) + LIBRARY.pace() + (n in {"a", "b", "c"})
"""


def compile_c(source, *options):
    require("cc")
    subprocess.run(
        ["cc", "-x", "c", "-", "-x", "none", *options], input=source.encode(), check=True
    )


def build_library(pace):
    compile_c(f"int pace(void) {{ return {pace}; }}", "-shared", "-fPIC", "-o", "new.so")
    Path("new.so").replace("libpace.so")


def build_program(factor, *options):
    source = f"int pace(void); int main(void) {{ return {factor} * pace(); }}"
    compile_c(source, "-L.", "-lpace", "-o", "prog", *options)


def digests(choices, blas=None):
    plan = make_plan(checked(range=SIZES), choices, blas)
    return {each.digest: Path(each.name).name for each in builds_of(plan)}


def changed(before, after):
    return [name for digest, name in after.items() if digest not in before]


@pytest.mark.parametrize(
    "command",
    [
        "./prog {n} log.txt",
        "sh -c './prog {n} >log.txt'",
        "sh bin/wrapper {n}",
        "python3 -m driver {n}",
        "./pro{way} {n}",
    ],
)
def test_a_program_is_followed_through_scripts_to_its_libraries(command):
    Path("bin").mkdir()
    Path("bin/wrapper").write_text('exec "$(dirname "$0")/../prog" "$@" >log.txt\n')
    Path("driver.py").write_text("import os\nos.system('./prog')\n")
    Path("log.txt").write_text("one")
    build_library(1)
    build_program(1, "-Wl,-rpath,$ORIGIN")
    choices = [Choice(command_codelet("mine", command, SIZES | {"way": "g,h"}), {"way": "g"})]
    first = digests(choices)
    Path("log.txt").write_text("two")
    build_library(1)
    assert digests(choices) == first
    build_library(2)
    assert changed(first, second := digests(choices)) == ["libpace.so"]
    build_program(2, "-Wl,-rpath,$ORIGIN")
    assert changed(second, digests(choices)) == ["prog"]


def test_the_commands_own_search_path_finds_libraries():
    build_library(1)
    build_program(1)
    choices = [Choice(command_codelet("mine", "env LD_LIBRARY_PATH=. ./prog {n}", SIZES), {})]
    first = digests(choices)
    build_library(2)
    assert changed(first, digests(choices)) == ["libpace.so"]


def test_a_blas_library_that_is_rebuilt_at_the_same_size_has_changed():
    require("cc")

    def build(error):
        source = Path(__file__).parents[1] / "speedup/toy_blas.c"
        options = "-DPAUSE=0", "-DINT=int", f"-DERROR={error}", "-shared", "-fPIC"
        subprocess.run(["cc", *options, source, "-o", "new.so"], check=True)
        Path("new.so").replace("libtoy.so")
        return digests(choose("dgemm", None), {"toy": str(Path("libtoy.so").absolute())})

    assert changed(build(1e-13), build(2e-13)) == ["libtoy.so"]


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("np.sqrt", "np.exp", True),
        ("n * 3", "n * 4", True),
        ("= 32", "= 64", True),
        ('"rows"', '"columns"', True),
        ("n: []", "n: list()", True),
        ("def helper", "# A comment.\nRESUME = True\ndef helper", False),
    ],
)
def test_a_codelet_changes_with_the_code_and_the_constants_that_it_reaches(old, new, is_changed):
    build_library(1)
    Path("first.py").write_text(KERNEL)
    Path("second.py").write_text(KERNEL.replace(old, new))
    before, after = (digests(choose(name, None)) for name in ("first.py", "second.py"))
    assert changed(before, after) == (["the codelet mine"] if is_changed else [])


def test_a_codelet_has_the_same_digests_in_another_process_until_its_library_changes():
    build_library(1)
    Path("mine.py").write_text(KERNEL)
    program = f"import {__name__} as t; print(*t.digests(t.choose('mine.py', None)))"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    }
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    choices = choose("mine.py", None)
    assert list(digests(choices)) == printed.split()
    build_library(2)
    assert changed(printed.split(), digests(choices)) == ["libpace.so"]


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("factor", [10, 1])
def test_only_timings_of_the_present_program_are_published(monkeypatch, capfd, version, factor):
    monkeypatch.setattr(quality, "_USELESS", float("inf"))
    program = Path("prog.sh")
    program.write_text("echo time_us=$(($1 * 10))")
    options = QUICK | {"kernels": "mine", "command": "sh prog.sh {n}", "out": "out"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(campaign, "conclude", lambda *_: signal.raise_signal(signal.SIGINT))
        calibrate(**options)
    (journal,) = Path("out").glob("journal-*")
    first, _, samples = journal.read_text().partition("\n")
    if version == 3:
        header = json.loads(first) | {"version": 3}
        del header["builds"]
        journal.write_text(f"{json.dumps(header)}\n{samples}")
    if factor == 1:
        program.write_text("echo time_us=$1")
        os.utime(program, (journal.stat().st_mtime + 1,) * 2)

    with warnings.catch_warnings(record=True, action="always", category=ModelWarning) as said:
        calibrate(**options, resume=True)

    lines = [str(each.message) for each in said if "are not used" in str(each.message)]
    expected = [f"prog.sh has changed, so the timings in {journal} are not used"]
    assert lines == (expected if factor == 1 else [])
    assert ("Resuming with 0 samples" in capfd.readouterr().err) == (factor == 1)
    rows = pd.read_csv("out/samples.csv")
    assert list(rows.raw_s) == pytest.approx(list(rows.n * factor * 1e-6))
    assert not list(Path("out").glob("journal-*"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("types.SimpleNamespace(delay=1)", "types.SimpleNamespace(delay=2)"),
        ("Slots(1)", "Slots(2)"),
        ("range(5)", "range(6)"),
        ("np.float32", "np.float64"),
        ("np.negative", "np.sort"),
    ],
)
def test_a_codelet_changes_with_a_value_of_any_type(old, new):
    def digests_with(value, name):
        Path(name).write_text(
            "import dataclasses, types, numpy as np\nfrom perfcal_runtime import codelet\n"
            f"@dataclasses.dataclass(slots=True)\nclass Slots:\n    size: int\nVALUE = {value}\n"
            "@codelet(modes=(), dims='n', inputs=lambda rng, n: [])\ndef mine(n):\n    VALUE\n"
        )
        return digests(choose(name, None))

    assert digests_with(old, "a.py") == digests_with(old, "b.py") != digests_with(new, "c.py")


@pytest.mark.parametrize("use", ["python3 bench.py {n}", "python3 -m pkg.bench {n}", "bench.py"])
def test_the_modules_of_a_users_package_are_followed(use):
    Path("pkg").mkdir()
    Path("pkg/bench.py").write_text("from . import impl")
    Path("bench.py").write_text(
        "from perfcal_runtime import codelet\n"
        "@codelet(modes=(), dims='n', inputs=lambda rng, n: [])\n"
        "def mine(n):\n    from pkg.impl import TIME\n"
    )
    is_command = " " in use
    choices = [Choice(command_codelet("mine", use, SIZES), {})] if is_command else choose(use, None)
    Path("pkg/impl.py").write_text("TIME = 1000")
    first = digests(choices)
    Path("pkg/impl.py").write_text("TIME = 100")
    assert changed(first, digests(choices)) == ["impl.py"]
