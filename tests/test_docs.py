"""Runs the examples of the manual: every Python block, and every line of an sh block.

A block with a title is saved as that file.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.tools import require

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def run_line(line, cli):
    """Run a line, with any measurement cut short. Gives its status and what it said."""
    line = line.replace("x86_64-linux-gnu", sysconfig.get_config_var("MULTIARCH"))
    require(*re.findall(r"^(?:cc|cmake|gfortran)\b", line))
    if re.search(r"perfcal (record|speedup) ", line):
        require("cc")
    for library in re.findall(r"/usr/lib/\S+", line):
        if not Path(library).exists():
            pytest.skip(f"needs Debian's {Path(library).name}")
    short = "--budget 0.5" + (" --no-report" if "perfcal calibrate" in line else "")
    line = re.sub(r"--budget \d+", short, line)
    if line.startswith("perfcal "):
        outcome = cli(*shlex.split(line, comments=True)[1:])
        return outcome.status, outcome.err
    line = line.replace(" perfcal ", f" {sys.executable} -m perfcal ")
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.mark.filterwarnings("ignore:the model .* is (stale|of other hardware)")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, cli, monkeypatch):
    shutil.copytree(ROOT / "calibrations", "calibrations", ignore=shutil.ignore_patterns("local"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    script = {"__name__": "__main__"}
    monkeypatch.syspath_prepend(Path.cwd())
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(text)
        elif language == "python":
            if re.search(r"record_calls\(|speed_up\(", text):
                require("cc")
            exec(compile(text, page.name, "exec"), script)
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                status, said = run_line(line, cli)
                # Whether a gate catches a real slowdown depends on timings, which no test asserts.
                assert status in ((0, 1) if "# status 1" in line else (0,)), f"{line}\n{said}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
