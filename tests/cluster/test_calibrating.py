"""Calibrating real worker processes, some of which die, hang or lag."""

import os
import signal
import time
from pathlib import Path

import pandas as pd
import pytest

import perfcal
from perfcal.calibration.checkpoint import Journal
from perfcal.calibration.cluster import jobs
from perfcal.measure.records import SampleBatch
from perfcal_runtime import InputError, ModelWarning, Runtime, load_model

QUICK = {"kernels": ["dgemm"], "max_size": 48, "budget": 4, "report": False, "quiet": True}

KERNEL = """
import os, time
from perfcal_runtime import RW, codelet

def pace():
    return 3 if os.getppid() == {slow} else 1

@codelet(modes=(RW,), dims=("n",), inputs=lambda rng, n: [rng.random(n)])
def spin(x):
    end = time.thread_time() + pace() * (1e-4 + 2e-6 * len(x))
    while time.thread_time() < end:
        pass
"""


@pytest.fixture
def on_first_sample_of_node1(nodes, monkeypatch):
    """Do something once, when a sample of the second node reaches the journal."""
    append, actions = Journal.append, []
    cpu = sorted(os.sched_getaffinity(0))[0]

    def watched(journal, record):
        append(journal, record)
        if isinstance(record, SampleBatch) and not record.worker.endswith(f"/{cpu}") and actions:
            actions.pop()()

    monkeypatch.setattr(Journal, "append", watched)
    return actions.append


def test_a_calibration_has_the_nodes_and_the_network_and_serves_a_run(nodes, cli):
    out = Path("calibrations/fleet")
    options = ("--precisions", "d", "--max-size", 64, "--budget", 6, "--no-report", "--out", out)
    outcome = cli("calibrate", "--cluster", nodes.address, *options)
    assert outcome.status == 0, outcome.err
    assert "node0" in outcome.out and "node1" in outcome.out
    file = load_model(out).file
    (device,) = file.devices
    assert (device.name, device.workers, device.memories) == ("cpu", 2, ("node0", "node1"))
    assert device.task_seconds > 0
    assert len({(link.source, link.target) for link in file.links}) == 6
    assert pd.read_csv(out / "samples.csv").worker.str[:5].nunique() == 2
    assert not list(out.glob("journal*"))

    problem = ("cholesky", "--size", 96, "--tile", 32, "--json")
    done = cli("run", *problem, "--cluster", nodes.address).json  # it finds the model
    assert done["passed"] and done["predicted_seconds"] > 0
    assert cli("simulate", *problem, "--model", out, "--workers", "cpu=5").json["bytes_moved"] > 0
    with pytest.warns(ModelWarning, match="no calibration of this machine"), Runtime() as rt:
        assert rt.model is None


def test_a_slow_node_is_named_in_the_table_and_the_report(nodes, cli):
    Path("mine.py").write_text(KERNEL.format(slow=nodes.pids[1]))
    options = ("--kernels", "mine.py:spin", "--max-size", 64, "--budget", 8, "--out", "out")
    outcome = cli("calibrate", "--cluster", nodes.address, *options)
    assert outcome.status == 0, outcome.err
    assert [line.split()[0] for line in outcome.out.splitlines() if "SLOW" in line] == ["node1"]
    page = Path("out/report/index.html").read_text()
    assert "node1 takes" in page and "longer than the other cpu workers" in page
    assert "node1@" in outcome.err
    assert not [each for each in Path("out").rglob("*.*") if "node1@" in each.read_text()]


def test_a_killed_node_costs_its_own_part_and_resume_finishes_it(nodes, on_first_sample_of_node1):
    on_first_sample_of_node1(lambda: nodes.kill(1))
    with pytest.warns(ModelWarning, match="node1@.* did not finish, as it died"):
        first = perfcal.calibrate(cluster=nodes.client, out="out", **QUICK)
    assert [node.problem for node in first.nodes] == [None, "it died"]
    assert "did not finish" in first.file.entries[0].warnings[-1]
    assert first.predict("dgemm", m=32, n=32, k=32) > 0
    host = first.nodes[1].host
    for each in Path("out").glob("*.*"):
        assert f"@{host}" not in each.read_text() and f'"{host}/' not in each.read_text()

    nodes.mend()
    second = perfcal.calibrate(cluster=nodes.client, out="out", resume=True, report=False)
    assert [node.problem for node in second.nodes] == [None, None]
    assert second.nodes[0].samples == first.nodes[0].samples
    assert second.nodes[1].samples > first.nodes[1].samples > 0
    assert "did not finish" not in str(second.file.entries[0].warnings)
    assert not list(Path("out").glob("journal*"))


def test_a_node_that_hangs_costs_its_own_part(nodes, on_first_sample_of_node1, monkeypatch):
    monkeypatch.setattr(jobs, "SILENT_SECONDS", 5.0)
    on_first_sample_of_node1(lambda: os.kill(nodes.pids[1], signal.SIGSTOP))
    try:
        with pytest.warns(ModelWarning, match="node1@.* stopped answering"):
            model = perfcal.calibrate(cluster=nodes.client, out="out", **QUICK)
    finally:
        os.kill(nodes.pids[1], signal.SIGCONT)
    assert [node.problem for node in model.nodes] == [None, "it stopped answering"]
    assert model.predict("dgemm", m=32, n=32, k=32) > 0
    assert list(Path("out").glob("journal*"))


def test_an_interrupt_keeps_the_samples_and_frees_the_nodes(nodes, on_first_sample_of_node1):
    on_first_sample_of_node1(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        perfcal.calibrate(cluster=nodes.client, out="out", **QUICK | {"budget": 170})
    assert len(next(Path("out").glob("journal*")).read_text().splitlines()) > 1
    for address in nodes.client.nthreads():
        assert nodes.client.submit(time.time, workers=[address], pure=False).result(60)


@pytest.mark.parametrize(
    ("option", "cause"),
    [({"threads": 2}, "one core each"), ({"max_size": 10**6}, "node0 on .*: max-size")],
)
def test_what_the_nodes_cannot_do_is_refused_before_timing(nodes, option, cause):
    with pytest.raises(InputError, match=cause):
        perfcal.calibrate(cluster=nodes.client, out="out", **QUICK | option)
    assert not Path("out").exists()
