"""Files that people commit or mail hold no quoted text, no folder and no host's name."""

import json
from pathlib import Path

import pandas as pd
import pytest

import perfcal
from perfcal.measure import quality
from perfcal.samples.table import format_samples
from perfcal_runtime import load_model
from perfcal_runtime.models.privacy import shareable_text
from support.tool_tables import gemms

SECRET = "s3cret"
QUICK = ("--budget", 0.5, "--workers", "cpu=1", "--range", "n=8,16,32,64,128,256", "--out", "out")
CODELETS = f"""
import sys
from perfcal_runtime import codelet

def kernel(function):
    return codelet(modes=(), dims="n", inputs=lambda rng, n: [])(function)

class Refusal(BaseException):
    pass

@kernel
def works(n):
    if n == 64:
        raise OSError("no licence in /home/{SECRET}")
    sum(range(50 * n))

@kernel
def raises(n):
    raise KeyError("first {SECRET}")

@kernel
def leaves(n):
    raise Refusal("second {SECRET}")
"""


@pytest.fixture(autouse=True)
def any_noise_will_do(monkeypatch):
    monkeypatch.setattr(quality, "_USELESS", float("inf"))


def text_of(folder):
    return "".join(each.read_text() for each in Path(folder).rglob("*") if each.is_file())


def export_everything(cli, folder):
    for name in ("c", "fortran", "python"):
        assert cli("export", folder, "--format", name, "--out", f"shared/{name}").status == 0
    assert cli("report", folder, "--out", "shared/report").status == 0
    return text_of("shared")


@pytest.mark.parametrize("failing", ["$1 = 64", "$1 -gt 0"])
def test_a_programs_command_line_and_output_go_to_the_terminal_only(cli, failing):
    script = f"[ {failing} ] && {{ echo no key $2 >&2; exit 1; }}; echo time_us=$(($1 * $1))"
    Path("prog.sh").write_text(script)
    command = f"sh prog.sh {{n}} --token={SECRET}"
    done = cli("calibrate", "--kernels", "mine", "--command", command, *QUICK)
    assert f"--token={SECRET}` exited with status 1; its stderr: no key --token" in done.err
    stored = text_of("out")
    assert "raised CommandError" in stored
    assert SECRET not in stored and "prog.sh" not in stored


def test_a_codelets_exceptions_go_to_the_terminal_only(cli):
    Path(f"{SECRET}.py").write_text(CODELETS)
    done = cli("calibrate", "--kernels", Path(f"{SECRET}.py").absolute(), *QUICK, "--no-report")
    for message in ("no licence in /home/", "first ", "second "):
        assert message + SECRET in done.err
    stored = text_of("out") + export_everything(cli, "out")
    assert all(f"raised {name}" in stored for name in ("OSError", "KeyError", "Refusal"))
    assert SECRET not in stored


def test_what_an_earlier_release_stored_is_not_passed_on(cli):
    table = gemms().assign(kernel="dgemm", device="cpu")
    perfcal.fit_tables(table, out="old")
    document = json.loads(Path("old/model.json").read_text())
    document["fingerprint"]["hardware"] = {"StarPU host": SECRET}
    document["entries"][0]["warning_codes"] = ["failed-shapes", "slow-worker", "unused-column"]
    document["entries"][0]["warnings"] = [
        f"1 shape(s) were left out; the first, n=8 raised CommandError: `./prog`\n{SECRET}",
        f"node1@{SECRET}.example takes 20% longer than the other cpu workers",
        f"rows of one shape are not repeats; give --by lib, --where lib={SECRET} to keep one",
    ]
    failure = {"kernel": "mine", "variant": {}, "device": "cpu", "code": "raised"}
    document["failures"] = [failure | {"reason": f"at n=8 SystemExit: {SECRET}"}]
    Path("old/model.json").write_text(json.dumps(document))
    remarks = {"worker": f"node1@{SECRET}", "library": f"/home/{SECRET}/libblas.so"}
    pd.read_csv("old/samples.csv").assign(**remarks).to_csv("old/samples.csv", index=False)

    exported = export_everything(cli, "old")
    assert "node1 takes 20% longer" in exported and SECRET not in exported
    assert cli("fit", "--out", "old", "--kernel", "sgemm", saved(gemms())).status == 0
    assert SECRET not in Path("old/model.json").read_text() + Path("old/samples.csv").read_text()
    assert load_model("old").file.failures[0].reason == "at n=8 SystemExit"


def saved(table):
    table.to_csv(f"{SECRET}.csv", index=False)
    return Path(f"{SECRET}.csv").absolute()


def test_a_tables_folders_hosts_and_command_lines_are_not_stored(cli):
    quick = gemms().assign(library=f"/home/{SECRET} x/lib/libquick.so", note="N/A or 1/2/3", user=2)
    slow = quick.assign(library=f"~/{SECRET}/libslow.so", time_s=3 * quick.time_s)
    table = pd.concat([quick, slow]).assign(Hostname=SECRET, command=f"./bench --key {SECRET}")
    done = cli("fit", saved(table), "--kernel", "dgemm", "--device", "cpu", "--out", "out")
    assert "--where library=VALUE" in done.err
    assert SECRET not in text_of("out")
    samples = pd.read_csv("out/samples.csv")
    assert set(samples.library) == {"libquick.so", "libslow.so"}
    assert set(zip(samples.note, samples.user, strict=True)) == {("N/A or 1/2/3", 2)}


def test_paths_that_name_variants_stay_apart():
    table = pd.concat(gemms().assign(library=f"/opt/{name}/libblas.so") for name in "ab")
    perfcal.fit_tables(table, kernel="dgemm", device="cpu", by=["library"], out="out")
    assert len(perfcal.fit_tables("out/samples.csv").summaries) == 2


@pytest.mark.parametrize(
    "text",
    [
        "at n=8 its result is wrong (relative error 1.0e+00, where 1e-08 is allowed)",
        "at n=8 it had not returned after 15 s (a larger --budget waits longer)",
        "the budget did not reach sizes near 512; raise --budget",
    ],
)
def test_perfcals_own_words_are_stored_whole(text):
    assert shareable_text(text) == text


def test_no_spelling_of_a_home_or_a_command_line_reaches_the_samples():
    notes = ["-L/home/alice/lib -O2", "/home/alice", "~alice/x/y", "~5 runs"]
    rows = pd.DataFrame({"kernel": "dpotrf", "note": notes, "argv": "--token=x", "node": "n7"})
    assert format_samples(rows).split("\n") == [
        "kernel,note",
        *(f"dpotrf,{note}" for note in ("'-L~/lib -O2", "~", "y", "~5 runs")),
        "",
    ]
