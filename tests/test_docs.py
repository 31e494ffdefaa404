"""Runs the examples of the manual.

A block with a title is saved as that file. Every `python` block is run, and so is every line of an
`sh` block, which must exit with 0, or with the N of a comment `# status N`. Commands that cannot
run in a test go in a `console` block, which needs its reason in `NOT_RUN`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import typer

from perfcal.cli.app import build_app
from perfcal.measure import quality
from support.manual_files import supply_files
from support.tools import require

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)

#: Every `console` block, by its page and the start of its first command.
NOT_RUN = {
    ("README.md", "make calibrate"): "it installs packages; .ci/try-install runs it",
    ("docs/clusters.md", "dask scheduler"): "it needs Slurm",
    ("docs/guides/graph.md", "STARPU_FXT_TRACE=1"): "it needs a StarPU built with FxT",
}
#: A search of the threads alone. It starts from one, since spinning threads can make a run take
#: very long beside other tests.
SHORT_SPEEDUP = (
    "OPENBLAS_NUM_THREADS=1 perfcal speedup --shared "
    "--keep LD_PRELOAD,OPENBLAS_CORETYPE,OPENBLAS_THREAD_TIMEOUT"
)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(text):
    """The commands of a block. Where it has prompts, its other lines are output."""
    lines = text.replace("\\\n", " ").splitlines()
    return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")] or lines


def shortened(line):
    """The command for this machine's libraries, with any measurement cut short."""
    line = line.replace("x86_64-linux-gnu", sysconfig.get_config_var("MULTIARCH"))
    line = re.sub(r" --budget \d+| --no-report", "", line)
    line = line.replace("perfcal calibrate", "perfcal calibrate --budget 0.5 --no-report")
    line = line.replace("perfcal validate", "perfcal validate --budget 0.5")
    return line.replace("perfcal speedup", SHORT_SPEEDUP)


def run_line(line, cli):
    """Run a command, and give its status and its standard error."""
    require(*re.findall(r"^(?:cc|cmake|gfortran)\b", line))
    if re.search(r"perfcal (record|speedup) ", line):
        require("cc")
    for library in re.findall(r"/usr/lib/\S+", line):
        if not Path(library).exists():
            pytest.skip(f"needs Debian's {Path(library).name}")
    if line.startswith("perfcal "):
        outcome = cli(*shlex.split(line, comments=True)[1:])
        return outcome.status, outcome.err
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.mark.filterwarnings("ignore:the model .* is (stale|of other hardware)")
@every_page
def test_examples_run(page, cli, monkeypatch):
    shutil.copytree(ROOT / "calibrations", "calibrations", ignore=shutil.ignore_patterns("local"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    # Half a second beside other tests gives few samples, whose noise means nothing.
    monkeypatch.setattr(quality, "_USELESS", float("inf"))
    script = {"__name__": "__main__"}
    monkeypatch.syspath_prepend(Path.cwd())
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(shortened(text) if title.endswith(".sh") else text)
        elif language == "python":
            if re.search(r"record_calls\(|speed_up\(", text):
                require("cc")
            exec(compile(text, page.name, "exec"), script)
        elif language == "sh":
            for line in commands(text):
                supply_files(line)
                status, said = run_line(shortened(line), cli)
                stated = re.search(r"# status (\d+)", line)
                assert status == (int(stated[1]) if stated else 0), f"{line}\n{said}"
                # A kernel that fails gives the status of a gate too.
                assert status != 1 or "failed: slower" in said, f"{line}\n{said}"


def console_blocks(page):
    found = BLOCK.findall(page.read_text())
    return [commands(text) for language, _, text in found if language == "console"]


def test_each_block_that_is_not_run_has_its_reason():
    unmatched = set(NOT_RUN)
    for page in PAGES:
        name = page.relative_to(ROOT).as_posix()
        for first, *_ in console_blocks(page):
            keys = {key for key in unmatched if key[0] == name and first.startswith(key[1])}
            assert keys, f"{name}: make `{first}` an sh block, or give its reason in NOT_RUN"
            unmatched -= keys
    assert not unmatched


@every_page
def test_commands_are_in_no_other_kind_of_block(page):
    for language, title, text in BLOCK.findall(page.read_text()):
        if not title and language not in ("sh", "console"):
            assert language not in ("", "bash", "shell")
            assert not re.search(r"^(\$ )?perfcal \w", text, re.MULTILINE), text


@every_page
def test_commands_that_are_not_run_parse(page):
    program = typer.main.get_command(build_app())
    for block in console_blocks(page):
        for words in (shlex.split(line, comments=True) for line in block):
            if "perfcal" in words:
                name, *arguments = words[words.index("perfcal") + 1 :]
                program.commands[name].make_context(name, arguments)


@every_page
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
