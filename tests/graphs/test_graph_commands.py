"""`simulate`, `tune` and `report` on graphs, and the options that describe a machine."""

import json
from pathlib import Path

import msgspec
import pytest
from pytest import approx

import perfcal
from perfcal.report.run_analysis import critical_path
from perfcal.report.trace import read_runs
from perfcal_runtime import COMMUTE, R, Runtime, W, codelet
from perfcal_runtime.policies import POLICIES
from support import made_up
from support.starpu_traces import cholesky_graph, job, write_rec

KERNELS = ("dpotrf", "dtrsm", "dsyrk", "dgemm")


@pytest.fixture
def tasks():
    return write_rec([job(n, "leaf", 10 * n, 10 * n + 10) for n in range(1, 9)])


@pytest.fixture
def graph():
    Path("graph.json").write_text(json.dumps(cholesky_graph(6)))
    return "graph.json"


@pytest.fixture
def cholesky():
    """The arguments of a built-in workload, on a machine whose runtime takes 1 ms for a task."""
    entries = [made_up.entry(kernel) for kernel in KERNELS]
    device = msgspec.structs.replace(made_up.model_file(entries).devices[0], task_seconds=1e-3)
    made_up.calibration(Path("box"), entries, devices=(device,))
    made_up.calibration(Path("gpu"), [made_up.entry("dgemm", "cuda", slope=1e-12)])
    return ["cholesky", "--size", 4000, "--model", "box"]


def test_the_first_line_sets_the_simulated_time_beside_the_real_one(cli, tasks):
    outcome = cli("simulate", "graph", tasks)
    assert outcome.out.splitlines()[0] == "Simulated 80 ms, real 80 ms (+0.0%), on cpu=1."
    assert "the amount of work" in outcome.out
    assert not outcome.err
    other = cli("simulate", "graph", tasks, "--workers", "cpu=4").out
    assert other.splitlines()[0] == "Simulated 20 ms on cpu=4; real 80 ms on cpu=1."
    assert cli("simulate", "graph", tasks, "--json").json["real_seconds"] == approx(0.08)


def test_what_a_better_policy_gains_is_not_taken_for_an_error(cli):
    short = [job(n, "short", 0, 10, WorkerId=n) for n in (1, 2)]
    path = write_rec([*short, job(3, "long", 10, 30, WorkerId=1)])
    assert cli("simulate", "graph", path).out.startswith("Simulated 30 ms, real 30 ms (+0.0%)")
    for arguments in (["tune", "graph", path], ["simulate", "graph", path, "--policy", "plan"]):
        out = cli(*arguments).out
        assert "Simulated 20 ms on cpu=2; real 30 ms on cpu=2." in out
        assert "far off" not in out


def test_a_scaling_table(cli, tasks, graph, cholesky):
    runs = cli("simulate", "graph", tasks, "--workers", "cpu=1,2,8", "--json").json
    assert [run["seconds"] for run in runs] == approx([0.08, 0.04, 0.01])
    text = cli("simulate", "graph", tasks, "--workers", "cpu=1,2,8").out
    assert text.splitlines()[-1].split()[:4] == ["cpu=8", "10", "ms", "8.00"]
    runs = cli("simulate", "graph", graph, "--workers", "cpu=2,4,cuda=1", "--json").json
    assert [run["workers"] for run in runs] == [{"cpu": n, "cuda": 1} for n in (2, 4)]
    assert "cpu=4 " in cli("simulate", *cholesky, "--workers", "cpu=2,4").out


def test_tune_ranks_the_policies(cli, graph):
    machine = ["--workers", "cpu=4,cuda=1"]
    best = cli("tune", "graph", graph, *machine, "--trace", "best.json", "--json").json
    seconds = {trial["policy"]: trial["seconds"] for trial in best["trials"]}
    assert seconds.keys() == POLICIES.keys()
    assert list(seconds.values()) == sorted(seconds.values())
    assert best["seconds"] <= min(seconds.values()) / 0.99 < seconds["eager"]
    again = cli("simulate", "graph", graph, *machine, "--policy", best["policy"], "--json").json
    assert again["seconds"] == best["seconds"]
    assert read_runs(Path("best.json"))[0].policy == best["policy"]
    assert cli("tune", "graph", graph, *machine).out.startswith(f"Best: --policy {best['policy']}.")


def test_progress_is_told_and_drawn_only_on_a_terminal(cli, tasks, monkeypatch):
    told = []
    perfcal.simulate("graph", tasks, progress=lambda stage, share: told.append((stage, share)))
    assert {stage.split()[0] for stage, _ in told} == {"reading", "simulating"}
    assert all(0 <= share <= 1 for _, share in told)
    monkeypatch.setattr("perfcal.messages.LenientStderr.isatty", lambda stream: True)
    monkeypatch.setenv("TERM", "xterm")
    outcome = cli("simulate", "graph", tasks, "--json")
    assert "simulating" in outcome.err
    assert outcome.json["seconds"] == approx(0.08)


def test_the_trace_and_its_report_have_the_real_run_beside_the_simulation(cli, tasks):
    cli("simulate", "graph", tasks, "--workers", "cpu=4", "--trace", "sim.json")
    real, simulated = read_runs(Path("sim.json"))
    assert (real.simulated, len(real.workers), real.seconds) == (False, 1, approx(0.08))
    assert (simulated.simulated, len(simulated.workers)) == (True, 4)
    for arguments in (["sim.json"], [tasks, "--simulated", "sim.json"]):
        assert cli("report", *arguments, "--out", "page", "--figures", "svg").status == 0
        assert len(list(Path("page/figures").glob("gantt*"))) == 2
        assert "20 ms on other workers, 4 cpu." in Path("page/index.html").read_text().replace(
            "\xa0", " "
        )


@pytest.mark.parametrize("borrowing", [[], ["--with", "gpu"]])
def test_our_own_trace_is_a_graph(cli, cholesky, borrowing):
    options = ["--tile", 500, "--task-overhead", 0, *borrowing, "--json"]
    first = cli("simulate", *cholesky, *options, "--trace", "own.json").json
    again = cli("simulate", "graph", "own.json", "--json").json
    assert (again["workers"], again["policy"]) == (first["workers"], first["policy"])
    assert again["seconds"] == approx(first["seconds"], rel=0.05)
    assert again["bytes_moved"] == approx(first["bytes_moved"], rel=0.1)
    assert sum(again["tasks"].values()) == sum(first["tasks"].values())


@pytest.mark.filterwarnings("ignore:no calibration")
def test_a_real_run_s_trace_keeps_its_commuting_updates():
    produce = codelet(modes=[W], name="produce")(lambda a: None)
    update = codelet(modes=[R, COMMUTE], name="update")(lambda a, b: None)
    with Runtime(workers={"cpu": 1}, trace="own.json") as runtime:
        total = runtime.register(shape=(4,))
        for _ in range(5):
            runtime.submit(produce, part := runtime.register(shape=(4,)))
            runtime.submit(update, part, total)
    run = perfcal.simulate("graph", "own.json", workers={"cpu": 8}, task_overhead=1.0)
    assert run.kernels == {"produce": {"cpu": 5}, "update": {"cpu": 5}}
    assert run.seconds == approx(6, abs=0.5)


def test_a_trace_that_names_no_data_is_read():
    trace = Path(__file__).parents[1] / "frozen/v1/simulated_trace.json"
    run = perfcal.simulate("graph", trace, workers={"cpu": 64}, task_overhead=0)
    (traced,) = read_runs(trace)
    assert run.seconds == approx(traced.tasks.seconds[critical_path(traced)].sum())


def test_python_s_overhead_can_be_replaced(cli, cholesky):
    def run(*options):
        machine = ["--tile", 200, "--workers", "cpu=64", "--policy", "dmdas", "--json"]
        return cli("simulate", *cholesky, *machine, *options).json

    assert run()["limited_by"] == "overhead"
    free, costly = run("--task-overhead", "0"), run("--task-overhead", "1ms")
    assert free["overhead_seconds"] == 0
    assert free["seconds"] < run()["seconds"] / 5
    added = 1e-3 * free["tasks"]["cpu"] / 64
    assert costly["area_seconds"] == approx(free["area_seconds"] + added)


@pytest.mark.parametrize("command", [["simulate", "--tile"], ["tune", "--tiles"]])
def test_a_workload_borrows_a_gpu_and_its_link(cli, cholesky, command):
    arguments = [command[0], *cholesky, command[1], 1000]
    before = Path("box/model.json").read_bytes()
    alone, helped = cli(*arguments, "--json").json, cli(*arguments, "--with", "gpu", "--json").json
    assert helped["seconds"] < alone["seconds"]
    assert (alone["borrowed"], "from gpu" in helped["borrowed"]) == (None, True)
    assert helped["borrowed"] in cli(*arguments, "--with", "gpu").out
    slow = cli(*arguments, "--with", "gpu", "--link", "100MB/s", "--json").json
    assert slow["seconds"] > helped["seconds"]
    assert Path("box/model.json").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--link", "12"], "--link needs a rate"),
        (["--link", "12Gb/s"], "--link needs a rate"),
        (["--link", "0GB/s"], "--link needs a rate"),
        (["--link", "12GB/s,10"], "latency needs a time"),
        (["--task-overhead", "2"], "with its unit"),
        (["--task-overhead", "-2us"], "with its unit"),
        (["--workers", "cpu=2,cuda=1"], "none for 'cuda': borrow a GPU with --with"),
        (["--workers", "cpu=0"], "from 1 to 4096 workers"),
        (["--workers", "8,16"], "expected CLASS=N"),
        (["--workers", "cpu=1,2", "--trace", "t.json"], "--trace is for one machine"),
        (["--workers", "cpu=" + "1," * 65], "from 1 to 64 machines"),
        (["--tile", 64], "takes no --tile"),
        (["--noise"], "takes no --noise"),
        (["--trace", "tasks.rec"], "tasks.rec"),
    ],
)
def test_bad_options(cli, tasks, options, message):
    before = tasks.read_text()
    outcome = cli("simulate", "graph", tasks, *options)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert tasks.read_text() == before


def test_bad_files(cli):
    Path("empty").touch()
    Path("notes").write_text("hello")
    for arguments, message in [
        ([], "name the graph's file"),
        (["absent"], "cannot read absent"),
        (["empty"], "is empty"),
        (["notes"], "is no task graph"),
        (["."], "name its file"),
    ]:
        outcome = cli("simulate", "graph", *arguments)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
