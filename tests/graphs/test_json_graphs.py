"""Graphs in JSON: their dependencies and times, as C and Fortran print them, and bad ones."""

import json
import random
from pathlib import Path

import pytest
from pytest import approx

import perfcal
from perfcal.graphs.reading import read_graph
from perfcal_runtime import InputError
from perfcal_runtime.policies import POLICIES, dmda
from perfcal_runtime.simulation import bounds
from support import made_up
from support.starpu_traces import cholesky_graph


def task(seconds=1.0, kernel="k", **fields):
    return {"kernel": kernel, "seconds": {"cpu": seconds}} | fields


def simulate(tasks, data=None, cpu=4, cuda=0, **options):
    Path("graph.json").write_text(json.dumps({"data": data or {}, "tasks": tasks}))
    return perfcal.simulate("graph", "graph.json", workers={"cpu": cpu, "cuda": cuda}, **options)


@pytest.fixture
def model():
    entries = [made_up.entry("dpotrf", slope=1e-9, fixed=0, mean_over_median=1.5)]
    return made_up.calibration(Path("box"), entries)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("first", "second", "seconds"),
    [
        ({"writes": ["a"]}, {"reads": ["a"]}, 2),
        ({"reads": ["a"]}, {"writes": ["a"]}, 2),
        ({"reads": ["a"]}, {"reads": ["a"]}, 1),
        ({"writes": ["a"]}, {"writes": ["b"]}, 1),
        ({"commutes": ["a"]}, {"commutes": ["a"]}, 2),
        ({"id": "f"}, {"after": ["f"]}, 2),
    ],
)
def test_dependencies(first, second, seconds, policy):
    run = simulate([task(**first), task(**second)], policy=policy)
    assert (run.seconds, run.lower_bound_seconds) == approx((seconds, seconds))
    assert run.real_seconds is None


@pytest.mark.parametrize("policy", ["dmdas", "eager", "plan"])
def test_priorities_order_the_tasks_that_are_ready_from_the_start(policy):
    assert simulate([task(), task(), task(2, priority=1)], cpu=2, policy=policy).seconds == approx(
        2
    )


def test_commuting_updates_run_as_they_become_ready():
    def graph(**update):
        sources = [task(8 - n, writes=[n]) for n in range(8)]
        return sources + [task(reads=[n, *update.get("writes", [])], **update) for n in range(8)]

    assert simulate(graph(writes=["p"]), cpu=9).seconds == approx(16)
    assert simulate(graph(commutes=["p"]), cpu=9).seconds == approx(9)


@pytest.mark.parametrize("use", ["reads", "writes"])
def test_the_critical_path_goes_on_through_commuting_updates(use):
    updates = [task(1, "update", commutes=["p"])] * 8
    run = simulate([task(5, "first", writes=["p"]), *updates, task(4, "last", **{use: ["p"]})])
    assert (run.seconds, run.critical_path_seconds) == approx((17, 17))
    parts = {kernel: part["seconds"] for kernel, part in run.critical_kernels.items()}
    assert parts == approx({"update": 8, "first": 5, "last": 4})


@pytest.mark.parametrize("seed", range(20))
def test_no_schedule_of_a_random_graph_beats_its_bounds(seed):
    draw, tasks = random.Random(seed), []
    for _ in range(40):
        uses = draw.choices(["reads", "writes", "commutes"], [2, 1, 6], k=2)
        tasks.append(task(draw.random(), **{use: [draw.randrange(4)] for use in uses}))
    for policy in POLICIES:
        run = simulate(tasks, cpu=1 + seed, policy=policy)
        assert max(run.critical_path_seconds, run.area_seconds) <= run.seconds * (1 + 1e-9)
        assert run.critical_kernels["k"]["seconds"] == approx(run.critical_path_seconds)


def test_each_task_keeps_its_own_seconds_and_pays_no_overhead_unless_asked(model):
    tasks = [task(1e-6, writes=["a"]), task(3e-6, writes=["a"]), task(2e-6)]
    assert simulate(tasks, model=model).seconds == approx(4e-6)
    run = simulate(tasks, task_overhead="2us")
    assert (run.seconds, run.lower_bound_seconds) == approx((8e-6, 8e-6))


def test_the_answer_names_the_limit_the_shares_and_the_critical_kernels():
    gpu_only = {"kernel": "g", "seconds": {"cuda": 1.0}}
    tasks = [task(3, "a", id=1), task(2, "b", after=[1]), task(1, "c"), gpu_only]
    run = simulate(tasks, cpu=2, cuda=1)
    assert (run.limited_by, run.tasks) == ("critical path", {"cpu": 3, "cuda": 1})
    assert run.critical_kernels == {
        "a": {"tasks": 1, "seconds": 3},
        "b": {"tasks": 1, "seconds": 2},
    }
    assert run.work == approx({"cpu": 6 / 7, "cuda": 1 / 7})
    assert run.idle == approx({"cpu": 0.4, "cuda": 0.8})
    assert simulate(tasks, cpu=1, cuda=1).limited_by == "area"


def test_data_starts_on_the_host_and_crosses_the_link():
    tasks = [{"kernel": "g", "seconds": {"cuda": 1}, "reads": ["a"], "writes": ["a"]}]
    tasks.append(task(reads=["a"]))
    run = simulate(tasks, {"a": 10**9}, cuda=1, link="2GB/s,100ms")
    assert (run.seconds, run.bytes_moved, run.guessed) == (approx(3.2), 2 * 10**9, [])
    assert "10 GB/s" in simulate(tasks, {"a": 10**9}, cuda=1).guessed[0]
    assert "no size for 1 of the data" in simulate(tasks, cuda=1, link="2GB/s").guessed[0]


def test_a_graph_with_times_on_gpus_alone_leaves_the_cores_idle():
    tasks = [{"kernel": "g", "seconds": {"cuda": 1.0}}] * 4
    run = simulate(tasks, cpu=8, cuda=2)
    assert (run.seconds, run.lower_bound_seconds) == approx((2, 2))
    assert (run.tasks, run.idle["cpu"]) == ({"cpu": 0, "cuda": 4}, 1)
    with pytest.raises(InputError, match=r"line 1: 'g' has no time on cpu; .* one on cuda"):
        simulate(tasks, cpu=8)


def test_a_chain_is_never_sent_to_the_slow_class():
    tasks = [{"kernel": "k", "seconds": {"cpu": 2, "cuda": 1}, "writes": ["a"]}] * 200
    assert simulate(tasks, cuda=1).tasks == {"cpu": 0, "cuda": 200}


def test_a_model_gives_the_mean_times_that_it_has_and_the_file_the_others(model):
    tasks = [task(9, "dpotrf", sizes={"n": 1000}, id="f"), task(2, "mine", after=["f"])]
    assert simulate(tasks).seconds == approx(11)
    run = simulate(tasks, model=model)
    assert (run.seconds, run.extrapolated) == (approx(3.5), 0)
    assert run.times_from == {"file": {"cpu": ["mine"]}, "model": {"cpu": ["dpotrf"]}}
    far = simulate([{"kernel": "dpotrf", "sizes": {"n": 9000}}], model=model)
    assert far.extrapolated == approx(1)


def test_a_task_that_gives_only_its_bytes_is_a_guess(model):
    run = simulate([{"kernel": "copy", "sizes": {"bytes": 10**9}}], model=model)
    assert 0.01 < run.seconds < 10
    assert (run.extrapolated, run.times_from) == (1, {"guess": {"cpu": ["copy"]}})


def test_a_very_long_queue_keeps_its_order(monkeypatch):
    rng = random.Random(0)
    tasks = [task(rng.random(), priority=rng.randrange(9)) for _ in range(300)]
    expected = simulate(tasks).idle_seconds
    monkeypatch.setattr(dmda, "_SORTED", 10)
    assert simulate(tasks).idle_seconds == expected


def test_many_cores_beside_a_gpu_are_placed_as_if_each_were_asked(monkeypatch):
    graph = cholesky_graph(20)
    expected = simulate(**graph, cpu=16, cuda=1).idle_seconds
    monkeypatch.setattr(dmda, "_MANY_WORKERS", 17)
    assert simulate(**graph, cpu=16, cuda=1).idle_seconds == expected


def test_the_area_of_many_kinds_is_still_a_close_bound(monkeypatch):
    rng = random.Random(0)
    seconds = [{"cpu": rng.random(), "cuda": rng.random() / 9} for _ in range(300)]
    tasks = [{"kernel": "k", "seconds": each} for each in seconds]
    exact = simulate(tasks, cuda=1).area_seconds
    monkeypatch.setattr(bounds, "_MOST_KINDS", 10)
    assert 0.99 * exact < simulate(tasks, cuda=1).area_seconds < exact


CLEAN = """{"data": {"a": 800},
"tasks": [
{"id": "7", "kernel": "f", "seconds": {"cpu": 0.5}, "writes": ["a"]},
{"kernel": "g, 1.D0]", "seconds": {"cpu": 0.001}, "reads": ["a"]},
{"kernel": "h", "seconds": {"cpu": 2.0}, "after": ["7"]}
]}
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("}\n]}", "},\n],}"),
        ('["a"]}', '["a", ],}'),
        ('"tasks": [', '"tasks": [,'),
        ("0.5", ".5"),
        ("0.5", "+00.5E+000"),
        ("0.001", "1.0D-3"),
        ("0.001", "0.1-002"),
        ("2.0", "2."),
        ("800", "8.00E+02"),
        ('"f"', '"f     "'),
        ('["7"]', '["     7"]'),
        ('["7"]', "[007]"),
        ('"id": "7"', '"id": 7'),
        ('{"cpu": 2.0}', "2.0"),
        ('{"data"', '\ufeff {"producer": "perfcal", "data"'),
        ("\n", "\r\n"),
    ],
)
def test_graphs_as_c_and_fortran_print_them(old, new):
    Path("graph.json").write_bytes(CLEAN.replace(old, new).encode())
    run = perfcal.simulate("graph", "graph.json", workers={"cpu": 1})
    assert (run.seconds, run.critical_path_seconds) == approx((2.501, 2.5))
    assert list(run.kernels) == ["f", "g, 1.D0]", "h"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["7"]', '["8"]', "line 5: .*unknown task '8'"),
        ('"id": "7"', '"id": "7", "after": [7]', "line 3: .*cycle"),
        ('"kernel": "h"', '"id": 7, "kernel": "h"', "line 5: an earlier task has the id"),
        ('"kernel": "h", ', "", "line 5: .*`kernel`"),
        ('"reads"', '"read"', "line 4: .*unknown field `read`"),
        ("0.001", "-1", "line 4: .*>= 0"),
        ("0.001", "nan", "line 4: this is not JSON"),
        ("0.001", "******", "line 4: this is not JSON"),
        ("0.001", "0,001", "line 4: this is not JSON"),
        ('["a"]},\n{"kernel": "h"', '["a"]}\n{"kernel": "h"', "line 5: this is not JSON"),
        ('"seconds": {"cpu": 2.0}, ', "", "line 5: 'h' needs `seconds`"),
        ('{"cpu": 2.0}', '{"cuda": 2.0}', "line 5: 'h' has no time on cpu"),
        ('"seconds": {"cpu": 2.0}', '"sizes": {"n": 2}', "line 5: 'h' has no time on cpu"),
        ("800", "-800", "line 1: the datum 'a'"),
        ("]}\n]}\n", "", "line 5: the file is truncated"),
        ('"tasks"', '"task"', "`tasks`"),
    ],
)
def test_a_bad_graph_is_refused_with_its_line(old, new, message):
    Path("graph.json").write_text(CLEAN.replace(old, new))
    with pytest.raises(InputError, match=message):
        perfcal.simulate("graph", "graph.json", workers={"cpu": 1})


def test_a_graph_that_is_cut_anywhere_is_refused():
    for end in range(1, len(CLEAN) - 1):
        Path("graph.json").write_text(CLEAN[:end])
        with pytest.raises(InputError, match=r"line \d: "):
            read_graph("graph.json")
