import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import perfcal
from perfcal.report import run_page
from perfcal.report.figures import gantt
from perfcal.report.rendering import house_style
from perfcal.report.run_analysis import critical_path, kernel_uses, loads, worst_predicted
from perfcal.report.trace import read_trace
from perfcal_runtime.errors import InputError
from support.made_up_traces import diamond, document, task, write_trace
from support.pages import Page, label_faults


@pytest.fixture
def trace(tmp_path):
    return read_trace(write_trace(tmp_path / "real.json", diamond()))


def test_the_critical_path_is_the_longest_chain(trace):
    assert [trace.tasks.events[row].args.id for row in critical_path(trace)] == [1, 3, 4]


def test_idle_time_is_split_into_start_between_and_end(trace):
    found = [(each.busy, each.before, each.between, each.after) for each in loads(trace)]
    assert np.allclose(found, np.array([[500, 0, 500, 0], [600, 150, 0, 250]]) / 1e6)


def test_overlapping_tasks_count_once_and_an_unused_worker_is_idle(tmp_path):
    events = [task(1, 0, 0, 100), task(2, 0, 20, 30), task(3, 0, 60, 140)]
    used, unused = loads(read_trace(write_trace(tmp_path / "t.json", events)))
    assert (used.busy, unused.busy, unused.before) == pytest.approx((200e-6, 0, 200e-6))


def test_the_worst_predictions_come_first(trace):
    assert [each.name for each in worst_predicted(trace, 5)] == ["dgemm#3", "dpotrf#1"]


def test_the_page_shows_a_run_beside_its_simulation(tmp_path, cli):
    hostile = "<b>$x^$</b>"
    events = [*diamond(), task(5, 2, 5990, 0, kernel=hostile, after=[4, 99], failed=True)]
    real = write_trace(tmp_path / "real.json", events)
    other = write_trace(tmp_path / "sim.json", [task(1, 0, 0, 500)], simulated=True)
    page = cli("report", real, "--simulated", other, "--out", "r", "--json").json["page"]
    shown = Page(page)
    for fact in (
        "4 tasks took 1 ms on 2 workers, idle for 45% of that time",
        f"1 task failed: {hostile}#5",
        "Kernels ran slower than modelled: tasks took 1.7 times their predicted time",
        "500 µs, -50.0% from this run. The greatest miss is dgemm on cpu, which took 800 µs",
        "Its tasks or workers are not this run's",
        "4.1 kB",
    ):
        assert fact in shown.text
    assert len(shown.attributes("src")) == 2


@pytest.mark.parametrize(
    ("lanes", "simulated", "cause"),
    [
        ((0, 1), 100, "Kernels ran slower than modelled"),
        ((0, 1), 590, "Limited by the kernels"),
        ((0,), 590, "Limited by dependencies"),
    ],
)
def test_a_run_far_slower_than_its_simulation_is_not_limited_by_its_kernels(
    tmp_path, lanes, simulated, cause
):
    paths = [
        write_trace(tmp_path / f"{length}.json", [task(n, n, 0, length) for n in lanes])
        for length in (600, simulated)
    ]
    runs = [run_page.TracedRun.of(read_trace(path)) for path in paths]
    assert run_page._answer(runs).findings[0].subject == cause


def test_a_crowded_chart_does_not_grow_with_its_tasks(tmp_path):
    events = [task(n, n % 2, 10 * n, 15, after=[n - 2]) for n in range(20_000)]
    whole, close_up = run_page._charts(
        [run_page.TracedRun.of(read_trace(write_trace(tmp_path / "t", events)))]
    )
    with house_style():
        figure = whole.figure()
        assert label_faults(figure) == []
        bars = close_up.figure().axes[0].collections[0].get_paths()
    assert sum(len(each.get_paths()) for each in figure.axes[0].collections) == 3
    assert 100 <= len(bars) <= 102


def test_shares_of_time_are_exact():
    busy = gantt.busy_until(np.array([1.0, 4.0]), np.array([2.5, 5.0]), np.arange(7.0))
    assert np.diff(busy).tolist() == [0, 1, 0.5, 0, 1, 0]


def test_the_labels_of_many_workers_and_kernels_do_not_overlap(tmp_path):
    workers = [f"cpu{n}" for n in range(128)]
    events = [task(n, n, n, 50, kernel=f"a kernel with a long name {n % 12}") for n in range(128)]
    trace = read_trace(write_trace(tmp_path / "t.json", events, workers=workers))
    with house_style():
        assert label_faults(run_page._charts([run_page.TracedRun.of(trace)])[0].figure()) == []


def test_a_trace_saved_again_by_an_editor_reads_the_same(tmp_path, trace):
    text = json.dumps(document(diamond()), indent=2, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "again.json").write_text(text, encoding="utf-8-sig")
    assert loads(read_trace(tmp_path / "again.json")) == loads(trace)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(document(diamond()))[:-40], "not a readable trace"),
        (json.dumps(document(diamond(), version=999)), "`otherData.version` is 999"),
        (json.dumps({"traceEvents": [{"ph": "X", "tid": "main"}]}), "another program"),
        (json.dumps(document([])), "holds no tasks"),
        (json.dumps(document([task(1, 7, 0, 1)])), "lane 7"),
        (json.dumps(document([task(1, 0, 0, -1)])), r"\[3\].dur"),
        (json.dumps(document([task(1, 0, 0, 1, after=[1])])), "wait for each other"),
    ],
    ids=["cut", "version", "foreign", "empty", "lane", "negative", "cycle"],
)
def test_a_bad_trace_gets_a_message_with_its_cause(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        perfcal.write_report(tmp_path / "bad.json", out=tmp_path / "r")


def test_events_of_an_unknown_kind_are_not_dropped_silently(tmp_path):
    path = write_trace(tmp_path / "t.json", [*diamond(), task(9, 0, 0, 5) | {"cat": "Task"}])
    with pytest.warns(UserWarning, match="cat 'Task'"):
        assert len(read_trace(path).tasks.events) == 4


def test_a_real_run_does_not_pass_for_a_simulation(tmp_path):
    real = write_trace(tmp_path / "real.json", diamond())
    with pytest.raises(InputError, match="trace of a real run"):
        perfcal.write_report(real, out=tmp_path, simulated=real)


@pytest.mark.filterwarnings("ignore:.*unknown kind")
@settings(
    derandomize=True,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.data())
def test_a_damaged_trace_is_read_or_refused(tmp_path, data):
    text = json.dumps(document(diamond())).encode()
    start = data.draw(st.integers(0, len(text)))
    patch = data.draw(
        st.sampled_from([b"", b"9" * 30, b"-", b"0", b"e300", b"null", b"\xff", b'"'])
    )
    (tmp_path / "t.json").write_bytes(
        text[:start] + patch + text[start + data.draw(st.integers(0, 4)) :]
    )
    with contextlib.suppress(InputError):
        found = run_page.TracedRun.of(read_trace(tmp_path / "t.json"))
        assert 0 <= found.idle <= 1
        assert kernel_uses(found.trace)


def test_the_trace_of_a_real_run_is_read(cli):
    ran = cli("run", "cholesky", "--size", 192, "--tile", 64, "--trace", "t.json", "--json").json
    found = run_page.TracedRun.of(read_trace(Path("t.json")))
    assert found.tasks == sum(ran["tasks"].values())
    counts = {each.kernel: each.tasks for each in kernel_uses(found.trace)}
    assert (counts["dpotrf"], counts["dtrsm"], counts["dgemm"]) == (3, 3, 1)
    assert 0 < found.path_seconds <= found.trace.seconds
