"""Output encodings, closed pipes, full disks, memory limits, crashes and kills."""

import io
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from perfcal.cli import app
from perfcal.cli.output import print_json
from perfcal_runtime import TaskError


def with_program(monkeypatch, program):
    monkeypatch.setattr(app, "build_app", lambda: lambda **_: program())


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
def test_any_text_can_be_printed_and_json_stays_valid(monkeypatch, encoding):
    text, stream = "±5 µs → 😀", io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", stream)
    with_program(monkeypatch, lambda: print_json([text]))
    app.main([])
    assert json.loads(stream.buffer.getvalue().decode(encoding)) == [text]


@pytest.mark.parametrize(
    ("cause", "status", "words"),
    [
        (KeyError("x"), 3, "Traceback"),
        (MemoryError(), 2, "out of memory"),
        (RuntimeError("can't start new thread"), 2, "ulimit -v"),
    ],
)
def test_no_crash_has_the_status_of_a_failed_check(monkeypatch, cli, cause, status, words):
    def program():
        raise TaskError("a task failed") from cause

    with_program(monkeypatch, program)
    done = cli()
    assert (done.status, words in done.err) == (status, True)


def test_a_closed_pipe_is_no_failed_check():
    command = [sys.executable, "-m", "perfcal", "--help"]
    reading, writing = os.pipe()
    os.close(reading)
    assert subprocess.run(command, stdout=writing, check=False).returncode == 141
    os.close(writing)


def test_a_run_past_the_address_space_limit_is_refused(monkeypatch, cli):
    limits = {resource.RLIMIT_AS: (10**9, 10**9), resource.RLIMIT_DATA: (10**12, 10**12)}
    monkeypatch.setattr("perfcal.address_space.getrlimit", limits.get)
    done = cli("run", "cholesky", "--size", 9000)
    assert done.status == 2
    assert "ulimit -v leaves" in done.err


@pytest.mark.parametrize("kilobytes", [420_000, 620_000])
def test_under_a_tight_limit_a_calibration_succeeds_or_says_that_memory_ran_out(kilobytes):
    options = "--kernels dgemm --budget 0.1 --max-size 32 --no-report"
    command = f"ulimit -v {kilobytes}; exec {sys.executable} -m perfcal calibrate {options}"
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "error: out of memory" in done.stderr) in ((0, False), (2, True))


NOISY_KERNEL = """
import atexit, ctypes, os, sys
from perfcal_runtime import RW, codelet

def speak():
    os.write(1, b"descriptor\\n")
    ctypes.CDLL(None).puts(b"stdio")
    print("python")
    print("original", file=sys.__stdout__)

speak()
atexit.register(speak)

@codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [rng.random(n)])
def noisy(x):
    if not os.path.exists("spoke"):
        open("spoke", "w").close()
        speak()
    x.sort()
"""


@pytest.mark.parametrize(("redirection", "count"), [("", 3), ("2>&-", 0)])
def test_what_a_kernel_prints_as_it_loads_runs_or_exits_stays_out_of_json(redirection, count):
    Path("noisy.py").write_text(NOISY_KERNEL)
    options = "--kernels noisy.py --workers cpu=1 --budget 0.1 --max-size 64 --no-report --json"
    command = f"{sys.executable} -m perfcal calibrate {options} {redirection}"
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert [each["kernel"] for each in json.loads(done.stdout)] == ["noisy"]
    for word in ("descriptor", "stdio", "python", "original"):
        assert done.stderr.count(f"{word}\n") == count


def test_any_command_keeps_a_library_out_of_json_and_gives_stdout_back(monkeypatch, cli, capfd):
    monkeypatch.setattr(
        "perfcal.calibration.devices.list_devices", lambda **_: [os.write(1, b"banner")]
    )
    done = cli("devices", "--json")
    assert (done.json, done.err) == ([6], "banner")
    os.write(1, b"ours")
    assert capfd.readouterr().out == "ours"


def test_json_that_cannot_be_written_is_an_error():
    command = f"{sys.executable} -m perfcal devices --json >/dev/full"
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.endswith("error: cannot write to standard output: No space left on device\n")
