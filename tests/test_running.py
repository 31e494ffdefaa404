"""The one function that runs users' programs."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from perfcal.running import run_program

DAEMON = "setsid sh -c 'echo $$ > new; mv new pid; exec sleep 600' >/dev/null 2>&1 & "
STARTED = "while [ ! -e pid ]; do sleep 0.01; done"


def daemon():
    return int(Path("pid").read_text())


def test_no_process_outlives_the_limit():
    assert run_program(["sh", "-c", f"{DAEMON}sleep 600"], limit=1).status is None
    assert not psutil.pid_exists(daemon())


def test_no_process_outlives_the_program_even_if_it_ignores_sigterm():
    end = run_program(["sh", "-c", f"trap '' TERM; {DAEMON}{STARTED}; exit 3"])
    assert end.status == 3
    assert not psutil.pid_exists(daemon())


def test_in_the_foreground_it_shares_the_group_and_its_daemon_is_left_alone():
    printed = []
    script = f"{DAEMON}{STARTED}; cut -d' ' -f5 /proc/$$/stat"
    run_program(["sh", "-c", script], stdout=printed.append, foreground=True)
    assert int(b"".join(printed)) == os.getpgrp()
    assert psutil.Process(daemon()).status() != psutil.STATUS_ZOMBIE
    os.kill(daemon(), signal.SIGKILL)


def test_the_cpu_time_includes_that_of_an_orphan():
    spin = "import time\nwhile time.process_time() < 0.3: pass\nopen('pid', 'w')"
    end = run_program(["sh", "-c", f'("$0" -c "$1" &); {STARTED}', sys.executable, spin])
    assert end.cpu_seconds > 0.3


@pytest.mark.parametrize("number", [signal.SIGCHLD, signal.SIGHUP])
def test_an_ignored_signal_stays_ignored_and_the_status_is_still_known(number):
    report = f"import signal; exit(7 * (signal.getsignal({number.value}) == signal.SIG_IGN))"
    handler = signal.signal(number, signal.SIG_IGN)
    try:
        assert run_program([sys.executable, "-c", report]).status == 7
    finally:
        signal.signal(number, handler)
