"""Programs as kernels: their command lines, the times that they print, and their processes."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

import pytest

from perfcal import calibrate, validate
from perfcal.calibration import campaign
from perfcal.calibration.planning import make_plan
from perfcal.calibration.settings import checked
from perfcal.measure import quality
from perfcal.measure.command import ReportedSeconds, command_codelet, warn_of_thread_dimensions
from perfcal.measure.kernel_spec import Choice
from perfcal.measure.printed_time import (
    CommandError,
    ProgramOutput,
    compile_time_pattern,
    seconds_of,
)
from perfcal_runtime import InputError, ModelWarning, codelet

QUICK = {"kernels": "mine", "budget": 0.5, "workers": {"cpu": 1}, "quiet": True}
SIZES = {"range": {"n": "8:64"}, "report": False}


@pytest.fixture(autouse=True)
def any_noise_will_do(monkeypatch):
    monkeypatch.setattr(quality, "_USELESS", float("inf"))


def script(text):
    Path("prog").write_text(f"#!/bin/bash\n{text}\n")
    Path("prog").chmod(0o755)
    return "./prog"


def read(text, pattern=None):
    output = ProgramOutput(compile_time_pattern(pattern))
    output.add(text.encode())
    return seconds_of(output.times().last)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("word", "given"),
    [
        ("{n}x{way}", "64xrows"),
        ("{{n}}", "{n}"),
        ("{{{n}}}", "{64}"),
        ("${HOME}/${n}/{n}", "${HOME}/${n}/64"),
        ("${A:-${B}}", "${A:-${B}}"),
        ("${A:-{n}}", "${A:-64}"),
        ("${{HOME}}", "${HOME}"),
        ('{"size":{"n":{n}}}', '{"size":{"n":64}}'),
        ('{{"size":{{"n":{n}}}}}', '{"size":{"n":64}}'),
        ("END{ if (x) {{print}}}", "END{ if (x) {print}}"),
        ("a}}b{}", "a}b{}"),
    ],
)
def test_only_placeholders_and_doubled_braces_change(word, given):
    assert ReportedSeconds((word,))._filled({"n": 64, "way": "rows"}) == [given]


@pytest.mark.parametrize(
    ("text", "pattern", "seconds"),
    [
        ("time_us=9\r\ntime_us=7.1us\r\n", None, 7.1e-6),
        ("time_us=9 time_ms=2, n=3", None, 2e-3),
        ('{"time_ms": 2.5, "n": 3}', None, 2.5e-3),
        (" TIME_S =\n   1.5D-03   \n", None, 1.5e-3),
        ("time_us=7.5 256 blocks", None, 7.5e-6),
        ("time_us=1234 256", None, 1234e-6),
        ("time_us=12\t256", None, 12e-6),
        ("Elapsed: 12 us\r\n", "Elapsed: (.+) us", 12e-6),
        ("Elapsed: 12 µs\n", "^Elapsed: (.+)$", 12e-6),
        ("took 1.5 Seconds", r"took (\S+)", 1.5),
        ("3 (wall) msec", r"(\d+) \(wall\) (\w+)", 3e-3),
        ("512,123.5,9", r"^\d+,([^,]+)(?#ms)", 0.1235),
    ],
)
def test_the_last_time_is_read_with_its_unit(text, pattern, seconds):
    assert read(text, pattern) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("line", "pattern", "words"),
    [
        *((f"time_us={v}", None, "no number") for v in ("nan", "-NaN", "inf", "*******", "")),
        *((f"time_us={v}", None, "ambiguous") for v in ("1 050.5", "1\u202f050", "1,050.5")),
        *((f"time_us={v}", None, "ambiguous") for v in ("7,5", "1.050.000", "1'050", "1:02.5")),
        ("time_us=0.000", None, "a time of 0"),
        ("time_us=-3", None, "no possible time"),
        ("time_us=1e999", None, "no possible time"),
        ("Elapsed: nan us", "Elapsed: (.+) us", "no number"),
        ("Elapsed: nan us", r"Elapsed: ([\d.]+) us", "no number"),
        ("Elapsed: 1 050.5 us", "Elapsed: (.+) us", "ambiguous"),
        ("Elapsed: 12.5 us", r"(\d+) us", "takes only 5"),
        ("Elapsed: 1.5e-05 us", r"Elapsed: ([\d.]+)", "takes only 1.5"),
        ("Elapsed: 12 cycles", r"Elapsed: (\S+)", "no unit"),
    ],
)
def test_a_bad_last_time_fails_and_no_earlier_one_stands_in(line, pattern, words):
    with pytest.raises(CommandError, match=words) as caught:
        read(f"time_us=9\nElapsed: 9 us\n{line}\n3 errors\n", pattern)
    assert repr(line) in str(caught.value)


@pytest.mark.parametrize("filler", [b"progress\n", b"........."])
def test_long_output_takes_little_memory_and_loses_no_time(filler):
    output, block = ProgramOutput(compile_time_pattern(None)), filler * 7000
    tracemalloc.start()
    for number in range(300):
        output.add(block)
        if number < 40:
            output.add(b" time_u")
            output.add(b"s=%d\n" % number)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (output.times().found, seconds_of(output.times().last)) == (40, pytest.approx(39e-6))
    assert peak < 100 * len(block)


def test_a_run_ends_with_its_program_and_takes_along_a_child_that_holds_the_pipe():
    assert ReportedSeconds((script("sleep 600 & echo $! >child; echo time_s=2"),))() == 2
    wait_until(lambda: not is_running(int(Path("child").read_text())))


def test_a_time_is_found_on_stderr_and_behind_a_slow_filter():
    assert ReportedSeconds((script("echo time_s=2 >&2"),))() == 2
    assert ReportedSeconds((script("exec > >(sleep 0.1; cat); echo time_s=3"),))() == 3


def test_a_program_that_cannot_be_started_is_named():
    with pytest.raises(InputError, match=r"cannot run \./absent-7"):
        ReportedSeconds(("./absent-{n}",))(n=7)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_the_program_and_its_children_end_with_perfcal(number):
    program = script("sleep 600 & a=$!; setsid sleep 600 & echo $$ $a $! >part; mv part pids; wait")
    options = "--kernels mine --range n=8:64 --workers cpu=1 --budget 0.5 --command"
    command = [sys.executable, "-m", "perfcal", "calibrate", *options.split(), program + " {n}"]
    with subprocess.Popen(["env", "--default-signal", *command]) as job:
        wait_until(Path("pids").exists)
        pids = Path("pids").read_text().split()
        assert sum(map(is_running, pids)) == 3
        os.kill(job.pid, number)
    wait_until(lambda: not any(map(is_running, pids)))


def test_a_pattern_serves_calibrate_and_validate(cli):
    program = script("echo Elapsed: $(($1 * 10)) us") + " {n}"
    options = "--kernels", "mine", "--command", program, "--budget", 0.3, "--workers", "cpu=1"
    sizes = "--range", "n=8:512", "--no-report"
    refused = cli("calibrate", *options, *sizes)
    assert refused.status == 1 and "--time-pattern" in refused.err
    options += "--time-pattern", "Elapsed: (.+) us", "--json"
    assert cli("calibrate", *options, *sizes).status == 0
    (result,) = cli("validate", "calibrations/local", *options).json
    assert result["median_error"] < 0.1


def test_runs_that_print_0_are_left_out_with_their_shape_even_at_the_smallest_size():
    program = script("echo time_us=$(($1 < 20 ? 0 : $1))") + " {n}"
    model = calibrate(command=program, **QUICK, **SIZES)
    (entry,) = model.measured
    assert entry.range["n"][0] >= 20
    assert [w for w in entry.warnings if "n=" in w and "printed 'time_us=0'" in w]
    script("echo time_us=$(($1 > 45 ? 0 : $1))")
    with pytest.warns(ModelWarning, match="left out; the first, n=.*a time of 0"):
        validate(model, command=program, **QUICK)


def test_threads_is_the_count_of_each_class_and_the_program_has_those_cores():
    program = script(
        "echo $2 $(env -u OMP_NUM_THREADS nproc) >>cores; echo time_us=$(($1 * 6 / $2))"
    )
    options = QUICK | {"command": program + " {n} {threads}"}
    model = calibrate(**options, **SIZES, threads=[1, 2])
    assert model.predict("mine", n=32, device="cpu-t2") == pytest.approx(96e-6, rel=0.1)
    assert set(Path("cores").read_text().splitlines()) == {"1 1", "2 2"}
    Path("cores").unlink()
    validate(model, **options)
    assert set(Path("cores").read_text().splitlines()) == {"1 1", "2 2"}


def test_several_times_in_a_run_bring_one_warning_and_the_last_counts():
    program = script("echo rank 0 time_us=$((4 * $1)); echo rank 1 time_us=$1") + " {n}"
    with pytest.warns(ModelWarning, match="several times") as caught:
        model = calibrate(command=program, **QUICK | {"workers": {"cpu": 2}}, **SIZES)
    assert len(caught) == 1
    assert model.predict("mine", n=32) == pytest.approx(32e-6, rel=0.1)


def test_a_python_kernels_warning_reaches_the_caller_once_too():
    class LocalWarning(RuntimeWarning):
        """It cannot be pickled."""

    @codelet(modes=(), dims="n", inputs=lambda rng, n: [])
    def warns(n):
        warnings.warn("slow path", LocalWarning, stacklevel=1)

    with pytest.warns(RuntimeWarning) as caught:
        calibrate(**QUICK | {"kernels": warns, "workers": {"cpu": 2}}, **SIZES)
    assert [str(each.message) for each in caught] == ["slow path"]


@pytest.mark.parametrize(
    ("command", "sizes", "threads", "warned"),
    [
        ("true {p}", {"p": "1,2"}, 1, ["p=2 runs on 1 core"]),
        ("true {p}", {"p": "1,2"}, 2, []),
        ("true {p}", {"p": "64:512"}, 1, []),
        ("true {nthreads}", {"nthreads": "4,8"}, (1, 2), ["nthreads=8 runs on 1 core"]),
        ("env OMP_NUM_THREADS={x} true", {"x": "1:4"}, 2, ["x=4 runs on 2 cores"]),
        ("true -np {x} -n {n}", {"x": "1,2", "n": "1:9"}, 1, ["x=2 runs on 1 core"]),
    ],
)
def test_a_thread_count_without_its_cores_brings_a_warning(
    recwarn, command, sizes, threads, warned
):
    choices = [Choice(command_codelet("mine", command, sizes), {})]
    warn_of_thread_dimensions(make_plan(checked(range=sizes, threads=threads), choices, None))
    assert [str(w.message).partition(", but ")[2].partition(";")[0] for w in recwarn] == warned


@pytest.mark.parametrize("has_digest", [True, False])
def test_resuming_needs_the_same_command_which_the_journal_does_not_hold(monkeypatch, has_digest):
    program = script("echo time_us=$1") + " {n} secret"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(campaign, "conclude", lambda *_: signal.raise_signal(signal.SIGINT))
        calibrate(command=program, **QUICK, **SIZES)
    (journal,) = Path().glob("calibrations/local/journal-*")
    first, _, samples = journal.read_text().partition("\n")
    assert "secret" not in first and "prog" not in first
    if has_digest:
        for other in ({"command": program + "2"}, {"command": program, "time_pattern": "=(.+)"}):
            with pytest.raises(InputError, match="another program"):
                calibrate(**other, **QUICK, **SIZES, resume=True)
    else:
        header = json.loads(first)
        del header["command_digest"]
        journal.write_text(f"{json.dumps(header)}\n{samples}")
    assert calibrate(command=program, **QUICK, **SIZES, resume=True).measured
    assert not journal.exists()


@pytest.mark.parametrize(
    "rest",
    [
        *("< in.txt", "<in.txt", "> out", ">>out", "2>&1", "| tail -1", "; true", "&& true", "&"),
        *("$SIZE", "--in=${SIZE}", "$(nproc)", "`nproc`", "'quoted'$SIZE", "# a comment"),
        *("*.txt", "in.tx?", "i{n}*", "~", "~/data", '"$HOME/x"', '"$(cat f)"', '"`nproc`"'),
    ],
)
def test_shell_syntax_is_refused_with_a_command_that_is_taken(rest):
    Path("in.txt").touch()
    with pytest.raises(InputError, match="without a shell") as caught:
        command_codelet("mine", f"true {{n}} {rest}", {"n": "8:64"})
    remedy = str(caught.value).partition("the command as: ")[2]
    (only,) = command_codelet("mine", remedy, {"n": "8:64"}).implementations
    assert only.function.words == ("sh", "-c", f"true {{n}} {rest}")


@pytest.mark.parametrize(
    "rest",
    [
        *("'<' '*.txt' '~'", '"a | b; $"', '-c "$X"', r"\< \$X", r'"say \" > "', """'"' "'" '<'"""),
        *("--filter=BM_.*/[0-9]$", "a~b a#b", "f(x)", '{"n":{n}}'),
    ],
)
def test_quoted_and_ordinary_text_is_passed_on(rest):
    Path("in.txt").touch()
    (only,) = command_codelet("mine", f"true {{n}} {rest}", {"n": "8:64"}).implementations
    assert only.function.words == ("true", "{n}", *shlex.split(rest))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"time_pattern": "Elapsed: .+"}, "in parentheses"),
        ({"time_pattern": "Elapsed: (.+"}, "no regular expression"),
        ({"time_pattern": "(.+)", "command": None}, "give that too"),
        ({"command": "true {n} {threads}", "range": {"n": "8:64", "threads": [1, 2]}}, "--threads"),
        ({"command": "awk {print} {n}"}, "plain braces"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        calibrate(**QUICK | SIZES | {"command": "true {n}"} | options)
