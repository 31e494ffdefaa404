"""How worker processes become nodes, and how a platform of nodes is simulated."""

import numpy as np
import pytest

from perfcal_runtime import InputError, Model, simulate
from perfcal_runtime.devices.cpu.topology import Core, Topology
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.executors.dask.nodes import NodeLibrary, Probe, plan_fleet
from perfcal_runtime.models.schema import Device, Link
from support.made_up import entry, model_file
from support.programs import work

EPYC, XEON = "AMD EPYC 7763 64-Core Processor", "Intel(R) Xeon(R) Gold 6248 CPU @ 2.50GHz"


def worker(host, cpus, *, threads=64, name="", hardware=EPYC, gemm=1.0, quota=None, blas=()):
    cores = tuple(Core(cpu, 0, 0) for cpu in cpus)
    return Probe(
        host=host,
        name=name,
        threads=threads,
        topology=Topology(cores, quota or len(cores)),
        fingerprint=Fingerprint(hardware={"cpu": hardware}, libraries={"cpu": "openblas"}),
        gemm_seconds=gemm,
        libraries={each: NodeLibrary("libblas.so", "ref", frozenset()) for each in blas},
    )


def plan(*probes, workers=None, known=None):
    return plan_fleet({f"address {n}": each for n, each in enumerate(probes)}, workers, known)


def test_processes_on_one_host_divide_its_cores():
    fleet = plan(
        worker("b", range(5), name="1"),
        worker("a", range(8), threads=2),
        worker("b", range(5), name="0"),
        worker("b", [4]),
    )
    assert [(node.name, node.host, node.cpus) for node in fleet.nodes] == [
        ("node0", "a", (0, 1)),
        ("node1", "b", (4,)),
        ("node2", "b", (0, 1)),
        ("node3", "b", (2, 3)),
    ]
    assert [each.name for each in fleet.workers] == [f"cpu{n}" for n in range(7)]


def test_a_quota_limits_the_workers_but_not_their_choice_of_cores():
    fleet = plan(worker("a", range(8), quota=2), worker("a", range(8), quota=2))
    assert [each.cpus for each in fleet.workers] == [(0, 1, 2, 3), (4, 5, 6, 7)]


def test_a_process_with_no_core_left_is_named():
    with pytest.warns(RuntimeWarning, match="no core is left for node2"):
        fleet = plan(*[worker("a", range(2))] * 3)
    assert [node.cpus for node in fleet.nodes] == [(0,), (1,), ()]


def test_classes_follow_hardware_and_keep_their_names():
    slow, quick = worker("a", [0], hardware=XEON, gemm=2.0), worker("b", [0])
    fleet = plan(slow, quick, worker("c", [0], gemm=9.0))
    assert [node.device for node in fleet.nodes] == ["cpu-intel-xeon-gold-6248", "cpu", "cpu"]
    assert plan(slow, known=fleet.fingerprint).nodes[0].device == "cpu-intel-xeon-gold-6248"
    assert plan(slow).nodes[0].device == "cpu"


def test_workers_fill_whole_nodes_with_one_class():
    probes = [worker(host, range(2), blas=["cpu-ref"]) for host in "abcd"]
    fleet = plan(*probes, workers={"cpu": 3, "cpu-ref": 1})
    found = [(node.device, len(node.workers)) for node in fleet.nodes]
    assert found == [("cpu", 2), ("cpu", 1), ("cpu-ref", 1)]
    assert [node.device for node in plan(*probes).nodes] == ["cpu", "cpu-ref"] * 2
    with pytest.raises(InputError, match="too few cores are left for cpu-ref"):
        plan(*probes, workers={"cpu": 7, "cpu-ref": 1})
    with pytest.raises(InputError, match="GPUs of nodes are not used"):
        plan(*probes, workers={"cuda": 1})


@pytest.fixture
def model():
    """Two nodes of two cores. A megabyte takes 1 s between nodes, and 10 s from the client."""
    device = Device(name="cpu", kind="cpu", workers=4, memories=("node0", "node1"))
    links = (
        Link(source="host", target="node0", latency=0, bandwidth=1e5),
        Link(source="node0", target="host", latency=0, bandwidth=1e4),
        Link(source="node0", target="node1", latency=0, bandwidth=1e6),
    )
    entries = [entry("work", slope=1.0, fixed=0.0)]
    return Model(model_file(entries, devices=(device,), links=links))


@pytest.mark.parametrize("second", ["node1", "node5"], ids=["measured", "imagined"])
def test_a_simulation_pays_for_each_link_of_a_cluster(model, second):
    def program(rt):
        x = rt.register(np.zeros(125_000))
        for node in ("node0", second):
            rt.submit(work, x, args={"n": 8}, on=node)

    run = simulate(program, model, workers={"cpu": 12})
    assert run.seconds == pytest.approx(10 + 8 + 1 + 8 + 100)
    assert run.links == dict.fromkeys(["host->node0", f"node0->{second}", f"{second}->host"], 10**6)


def test_more_nodes_share_the_work_in_a_simulation(model):
    def program(rt):
        for _ in range(48):
            rt.submit(work, rt.register(shape=1), args={"n": 8})

    seconds = [simulate(program, model, workers=each).seconds for each in (None, {"cpu": 8})]
    assert seconds == pytest.approx([96, 48], rel=0.01)
