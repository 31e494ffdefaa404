"""`perfcal speedup` on real processes. Their times are pauses, far longer than any noise."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from perfcal import speed_up
from perfcal.measure.processes import fork
from perfcal.speedup import libraries, output
from perfcal.speedup.settings import (
    LibraryChoice,
    SettingSpace,
    ThreadPool,
    preloading,
    shell_lines,
)
from perfcal_runtime import InputError
from perfcal_runtime.devices.cpu import topology
from support.blas_libraries import debian_blas
from support.tools import require

APP = """
#include <stdio.h>
void dgemm_();
int main(void) {
    int n = 24;
    double one = 1, zero = 0, a[24 * 24] = {3}, c[24 * 24] = {0};
    for (int i = 0; i < 300; i++)
        dgemm_("N", "N", &n, &n, &n, &one, a, &n, a, &n, &zero, c, &n);
    printf("%.17g\\n", c[0]);
}
"""
#: Quick on one thread, and otherwise slow.
SCRIPT = '[ "$OPENBLAS_NUM_THREADS" = 1 ] || sleep 0.15'
NO_SPIN = "OPENBLAS_THREAD_TIMEOUT"

pytestmark = pytest.mark.usefixtures("small_machine")


def toy_blas(folder, *, pause=0, error=0, integer="int"):
    require("cc")
    folder.mkdir(exist_ok=True)
    source, library = Path(__file__).with_name("toy_blas.c"), folder / "libtoy.so"
    options = [
        f"-DPAUSE={pause}",
        f"-DERROR={error}",
        f"-DINT={integer}",
        "-O2",
        "-shared",
        "-fPIC",
    ]
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    return str(library)


def build(program, source, library=None):
    library = library or toy_blas(program.with_suffix(".lib"), pause=400)
    command = ["cc", "-std=c99", "-x", "c", "-", "-x", "none", library, "-o", program]
    subprocess.run(
        [*command, f"-Wl,-rpath,{Path(library).parent}"], input=source, text=True, check=True
    )
    return str(program)


@pytest.fixture(scope="module")
def app(folder):
    return build(folder / "app", APP)


@pytest.fixture(scope="module")
def quick(folder):
    """Its last digits differ, and its path would run a command if it were not quoted."""
    return toy_blas(folder / "it's $(touch <b>)", error=1e-12)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def left_in(folder):
    return "".join(each.read_text() for each in Path(folder).rglob("*") if each.is_file())


def reasons(tried):
    return {e["environment"].get("LD_PRELOAD", "").split(":")[0]: e["rejected"] for e in tried}


def test_a_quicker_library_is_advised_and_a_wrong_one_never_runs(
    cli, app, quick, folder, monkeypatch
):
    wrong = toy_blas(Path.cwd() / "wrong", error=1)
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    done = cli("speedup", "--blas", f"a={quick}", "--blas", f"b={wrong}", "--json", "--", app)
    found = done.json
    assert "will run many times" in done.err
    assert found["environment"]["LD_PRELOAD"] == "libtoy.so:libm.so.6"
    assert 1 < found["low"] < found["speedup"] < found["high"]
    assert "dgemm: at m=24 n=24 k=24 its result is wrong" in reasons(found["tried"])[wrong]
    assert found["tried"][-1]["runs"] == 0
    assert found["summary"][-1].startswith("Rejected b: it failed the check")

    script = f'. speedup/env.sh; echo "$LD_PRELOAD"; {app}'
    preloaded, product = subprocess.check_output(["sh", "-c", script], text=True).split()
    assert preloaded == found["environment"]["LD_PRELOAD"]
    assert float(product) == 9 + 1e-12
    page = Path("speedup/index.html").read_text()
    assert "with the advice" in page
    assert "LD_PRELOAD=…/libtoy.so" in page and "its result is wrong" in page
    assert str(folder) not in page and str(Path.cwd()) not in page and "touch" not in page
    assert {each.name for each in Path("speedup").iterdir()} == {
        "env.sh",
        "index.html",
        "calls.csv",
    }
    speed_up(["true"], keep=[NO_SPIN], quiet=True)  # it knows its own files, and has no calls
    assert {each.name for each in Path("speedup").iterdir()} == {
        "env.sh",
        "index.html",
        "calls.csv.old",
    }


def test_a_library_that_does_not_get_the_calls_is_rejected(cli, app, quick):
    found = cli("speedup", "--blas", f"a={quick}", "--json", "--", "env", "LD_PRELOAD=", app).json
    assert "the calls did not go to this library" in reasons(found["tried"])["libtoy.so"]
    assert (found["environment"], found["speedup"]) == ({}, 1)
    assert found["summary"][0].startswith("No other setting could be tried")
    assert found["summary"][1].startswith("Rejected a: the calls did not go")
    assert "export" not in Path("speedup/env.sh").read_text()


def test_another_integer_width_needs_relinking(app):
    wide = toy_blas(Path.cwd() / "wide", integer="long")
    found = speed_up([app], blas={"wide": wide}, quiet=True)
    assert found.environment == {}
    assert "it has 64-bit integers, and the program 32-bit ones" in found.tried[-1].rejected
    assert found.summary[-1].startswith("Rejected wide: it needs relinking")


def test_a_library_is_checked_at_the_largest_recorded_sizes_even_of_a_minor_call(folder):
    longer = 'int m = 1, k = 576; dgemm_("N", "N", &m, &m, &k, &one, a, &m, a, &k, &zero, c, &m);'
    program = build(folder / "longer", APP.replace("    for (", f"{longer} for ("))
    wrong = toy_blas(Path.cwd() / "wrong", error="(*k > 512)")
    found = speed_up([program], blas={"wrong": wrong}, check="true", quiet=True)
    assert found.environment == {}
    assert "k=576 its result is wrong" in found.tried[-1].rejected


def test_a_slow_first_run_is_not_the_baseline_and_hides_no_library(app, quick):
    script = f"[ -e warm ] || {{ sleep 4; touch warm; }}; {app}"
    found = speed_up(["sh", "-c", script], blas={"quick": quick}, quiet=True)
    assert found.environment["LD_PRELOAD"] == "libtoy.so"
    assert max(each.seconds for each in found.tried) < 4


def test_a_program_that_finds_its_work_done_is_not_timed(app):
    with pytest.raises(InputError, match=r"makes 0 of its 300 calls.*--reset"):
        speed_up(["sh", "-c", f"[ -e result ] || {app} > result"], quiet=True)


@pytest.mark.parametrize(("target", "place"), [("", "the output"), ("> sum.txt", "sum.txt")])
def test_a_quicker_setting_that_changes_the_answer_is_rejected_unless_checked(cli, target, place):
    script = f"{SCRIPT}; echo pid $$ total $((20 / (1 + ${{OPENBLAS_NUM_THREADS:-0}}))) {target}"
    words = "--keep", NO_SPIN, "--json", "--", "sh", "-c", script
    found = cli("speedup", *words).json
    assert found["environment"] == {}
    assert f"line 1 of {place}, 'pid" in found["summary"][1] and "total 10'" in found["summary"][1]
    assert "total 10" not in Path("speedup/index.html").read_text()
    assert cli("speedup", "--check", "true", *words).json["speedup"] > 1


def test_what_could_not_be_compared_is_named():
    script = f"{SCRIPT}; echo $$; printf '\\0%s' $OPENBLAS_NUM_THREADS > data.bin"
    found = speed_up(["sh", "-c", script], keep=[NO_SPIN], quiet=True)
    assert found.environment == {"OPENBLAS_NUM_THREADS": "1"}
    assert any(
        "what varies from run to run (line 1 of the output); binary" in line and "data.bin" in line
        for line in found.summary
    )


def test_the_programs_own_variables_are_tried_and_each_gets_its_credit(cli):
    script = '[ "$BLOCK" = "b c" ] || sleep 0.3; [ "$WAY" = 2 ] || sleep 0.1; sleep 0.05'
    tries = "--try", "BLOCK=a,b c", "--try", "WAY=1,2", "--try", "UNUSED=1"
    keep = "--keep", f"{NO_SPIN},OPENBLAS_NUM_THREADS"
    found = cli("speedup", *tries, *keep, "--json", "--", "sh", "-c", script).json
    assert {"BLOCK": "b c", "WAY": "2"}.items() <= found["environment"].items()
    credit = dict(re.findall(r"Without (\w+), it took ([\d.]+)", "\n".join(found["summary"])))
    assert float(credit["BLOCK"]) > float(credit["WAY"]) > float(credit.get("UNUSED", 1))
    assert "export BLOCK='b c'\n" in Path("speedup/env.sh").read_text()


def test_a_program_that_sets_its_own_threads_is_told_so(folder):
    source = APP.replace("int main(void) {", "int main(void) { openblas_set_num_threads(8);")
    source = f"void openblas_set_num_threads(int);{source}"
    program = build(folder / "eight", source, debian_blas("openblas"))
    found = speed_up([program], keep=[NO_SPIN, "OPENBLAS_CORETYPE"], quiet=True)
    assert not found.summary[0].startswith("Nothing gains")
    assert any(line.startswith("The program sets 8 threads itself") for line in found.summary)
    assert not any("Its calls run on" in line for line in found.summary)


def test_a_forced_core_type_is_lifted_unless_it_is_kept(monkeypatch):
    if "avx" not in topology.cpu_facts().get("flags", ""):
        return  # OpenBLAS has other core types there
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Prescott")
    path = str(Path(debian_blas("openblas")).resolve())
    facts, choice = libraries.examine(path, {}, (), 30), LibraryChoice("own", path, "", {}, ())
    assert "Prescott" in facts.description
    first = SimpleNamespace(recording=SimpleNamespace(kernels=()))
    for keep in ((), ("OPENBLAS_CORETYPE",)):
        tuned = libraries.LibraryOptions(first, None, 2, keep, lambda: 120)._tuned(facts, choice)
        assert ("Prescott" in tuned.description) == bool(keep)
        assert set(tuned.environment) == {"OPENBLAS_CORETYPE"} - set(keep)


def test_every_run_gets_the_input_from_a_pipe_that_stays_open(folder, monkeypatch):
    monkeypatch.setenv("SEEN", str(folder / "seen"))
    reader, writer = os.pipe()
    os.write(writer, b"the input\n")
    stdin = os.dup(0)
    os.dup2(reader, 0)
    try:
        script = f'read line; echo "$line" >> "$SEEN"; {SCRIPT}'
        found = speed_up(["sh", "-c", script], keep=[NO_SPIN], quiet=True)
    finally:
        os.dup2(stdin, 0)
        for each in (reader, writer, stdin):
            os.close(each)
    assert found.environment == {"OPENBLAS_NUM_THREADS": "1"}
    assert (folder / "seen").read_text() == "the input\n" * sum(each.runs for each in found.tried)
    assert "the input" not in left_in("speedup")


def test_the_command_line_and_the_output_go_to_the_terminal_only(cli, temporary):
    script = 'echo out-$1; if [ "$OPENBLAS_NUM_THREADS" ]; then echo err-$1 >&2; exit 7; fi'
    done = cli("speedup", "--keep", NO_SPIN, "--", "sh", "-c", script, "sh", "s3cret")
    assert (
        "Rejected OPENBLAS_NUM_THREADS=1: it exited with status 7; details: err-s3cret" in done.out
    )
    left = left_in("speedup")
    assert "it exited with status 7" in left
    assert "s3cret" not in left and "echo" not in left
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("name", ["env.sh", "index.html", "calls.csv"])
def test_a_users_file_is_kept_and_nothing_runs(cli, name):
    Path("speedup").mkdir()
    Path("speedup", name).write_text("export OMP_NUM_THREADS=4\n")
    done = cli("speedup", "--", "touch", "ran")
    assert done.status == 2 and f"speedup/{name} is not" in done.err
    assert left_in("speedup") == "export OMP_NUM_THREADS=4\n"
    assert not Path("ran").exists()


def test_a_users_other_files_stay():
    mine = [Path("speedup/runs", name) for name in ("16cores.csv", "0.out", "stdin")]
    mine[0].parent.mkdir(parents=True)
    for each in mine:
        each.write_text("mine")
    speed_up(["true"], keep=[NO_SPIN], quiet=True)
    assert [each.read_text() for each in mine] == ["mine"] * 3


RELEASED_SCRIPT = """\
# perfcal speedup: 2.0 times faster (1.5 to 3.1): 1 s becomes 500 ms, in 5 fresh runs of each.
export LD_PRELOAD=/opt/libblis.so"${LD_PRELOAD:+:$LD_PRELOAD}"
export OMP_NUM_THREADS=1
unset OPENBLAS_CORETYPE
"""


@pytest.mark.parametrize(
    ("is_released", "old", "new"),
    [
        (False, "=1\n", "=1\nexport MKL_NUM_THREADS=4\n"),
        (False, "=1\n", "=2\n"),
        (False, "# perfcal", "module load blas\n# perfcal"),
        (True, "=1\n", "=1\nexport LICENSE=abc\n"),
        (True, "=1\n", "=1 # on the cluster\n"),
    ],
)
def test_a_script_is_replaced_only_while_it_is_unedited(is_released, old, new):
    script = Path("env.sh")
    script.write_text(RELEASED_SCRIPT)
    for _ in range(2):
        output.write_script(Path(), "A headline.", ["export OMP_NUM_THREADS=1"])
    edited = (RELEASED_SCRIPT if is_released else script.read_text()).replace(old, new)
    script.write_text(edited)
    with pytest.raises(InputError, match="not an unedited script"):
        speed_up(["true"], out=".")
    assert script.read_text() == edited


def test_a_second_run_into_one_folder_is_refused(cli):
    waiting = ["sh", "-c", "touch started; sleep 600"]
    pid = fork(lambda: speed_up(waiting, quiet=True))
    try:
        wait_for(Path("started").exists)
        done = cli("speedup", "--", "touch", "ran")
    finally:
        os.kill(pid, signal.SIGTERM)
        os.waitpid(pid, 0)
    assert done.status == 2 and "another run of perfcal" in done.err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("on_one_thread", "reason"),
    [
        ("echo no licence >&2; exit 7", "it exited with status 7; details: no licence"),
        ("kill -SEGV $$", "signal 11"),
        ("sleep 600", "hung or was far slower"),
        ("exit 0", "--check failed"),
    ],
)
def test_a_setting_is_rejected_with_its_reason(cli, on_one_thread, reason):
    script = f'if [ "$OPENBLAS_NUM_THREADS" ]; then {on_one_thread}; fi; echo converged'
    options = "--keep", NO_SPIN, "--check", "grep -q converged", "--json"
    found = cli("speedup", *options, "--", "sh", "-c", script).json
    assert found["environment"] == {}
    assert [each["environment"] for each in found["tried"]] == [{}, {"OPENBLAS_NUM_THREADS": "1"}]
    assert reason in found["tried"][1]["rejected"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--", "./absent"), "cannot run ./absent"),
        (
            ("--", "sh", "-c", "echo bad input >&2; exit 3"),
            "as it is: it exited with status 3; details: bad input",
        ),
        (("--", "mkdir", "once"), "mkdir fails when it is run again"),
        (("--check", "false", "--", "true"), "as it is: --check failed"),
        (("--budget", "0.5", "--", "sleep", "600"), "give a larger --budget"),
        (("--budget", "0", "--", "true"), "budget must be"),
        (("--keep", "A=1", "--", "true"), "no variable's name"),
        (("--try", "A B=1", "--", "true"), "no variable's name"),
        (("--try", "A", "--", "true"), "expected VAR=A,B"),
        (("--try", "A=1,,2", "--", "true"), "A has an empty value"),
        (("--try", "A=1", "--keep", "A", "--", "true"), "in both --try and --keep"),
        (("--reset", "exit 4", "--", "true"), "--reset failed, as it exited with status 4"),
        (("--blas", "a=absent.so", "--", "true"), "absent.so does not exist"),
        (("--blas", f"a={__file__}", "--", "true"), "cannot load this BLAS library"),
        (("--out", f"{__file__}/out", "--", "true"), "choose another --out"),
    ],
)
def test_bad_input_gets_a_clear_error(cli, words, message):
    done = cli("speedup", *words)
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert not Path("speedup/env.sh").exists()


DAEMON = "setsid sh -c 'echo $$ > new; mv new pid; exec sleep 600' & sleep 600"


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def daemon_runs():
    return Path("/proc", Path("pid").read_text().strip()).exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_signal(number, temporary):
    pid = fork(
        lambda: (
            signal.signal(signal.SIGINT, lambda *_: sys.exit()),
            speed_up(["sh", "-c", DAEMON], quiet=True),
        )
    )
    wait_for(Path("pid").exists)
    os.kill(pid, number)
    _, status = os.waitpid(pid, 0)
    if number == signal.SIGKILL:
        wait_for(lambda: not daemon_runs())
    else:
        assert not list(temporary.iterdir())
    assert number == signal.SIGINT or os.WTERMSIG(status) == number
    assert not daemon_runs()


def test_the_settings_allow_for_the_cores_and_for_openmp(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    pool = ThreadPool("OPENBLAS_NUM_THREADS", 8, {NO_SPIN: "20"})
    own = LibraryChoice("own", "", "", {}, (pool,))
    space = SettingSpace([own], threads=8, cores=2, openmp_spin={}, keep=[NO_SPIN])
    assert space.baseline.variables == ()
    settings = [dict(each.variables) for each in space.all_settings()]
    assert {"OMP_NUM_THREADS": "1"} in settings  # which OpenBLAS follows
    assert {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "2"} in settings
    assert {"OPENBLAS_NUM_THREADS": "2"} in settings
    assert all(NO_SPIN not in each and "4" not in each.values() for each in settings)


def test_the_script_unsets_and_works_without_a_preload_of_the_users():
    lines = shell_lines({"FORCED": None, **preloading("/a`b`\n$c/lib.so")})
    script = "\n".join(["set -u", *lines, 'printf %s "${FORCED-unset} $LD_PRELOAD"'])
    printed = subprocess.check_output(["/bin/sh", "-c", script], env={"FORCED": "1"}, text=True)
    assert printed == "unset /a`b`\n$c/lib.so"
