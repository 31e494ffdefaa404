"""Choosing workers on made-up machines, described by a sysfs tree of their own."""

import pytest

from perfcal.measure import overheads, plan
from perfcal_runtime.devices import plan_workers
from perfcal_runtime.devices.cpu import topology
from perfcal_runtime.errors import InputError
from support.blas_libraries import debian_blas
from support.gpu_double import fake_gpus


@pytest.fixture
def host(tmp_path, monkeypatch):
    """`host(cpus, ...)` makes this a machine of that many CPUs, with no GPU."""

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    def build(cpus, *, smt=1, mask=None, quota=None, files=None):
        cores = cpus // smt
        for cpu in range(cpus):
            siblings = ",".join(map(str, range(cpu % cores, cpus, cores)))
            write(f"system/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
        write("own", "0::/")
        write("cgroup/cpu.max", f"{quota * 1000 if quota else 'max'} 1000")
        for path, text in (files or {}).items():
            write(path, text)
        monkeypatch.setattr(topology, "SYSFS", tmp_path)
        monkeypatch.setattr(topology, "_affinity", lambda: set(mask or range(cpus)))
        monkeypatch.setattr(topology, "PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setattr(topology, "CGROUPS", tmp_path / "cgroup")
        monkeypatch.setattr(topology, "OWN_CGROUPS", tmp_path / "own")

    with fake_gpus(0):
        yield build


def seats(machine):
    return [(worker.device, worker.cpus) for worker in machine.workers]


def rated(name, values):
    return {f"system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


@pytest.mark.parametrize(
    "files",
    [
        {"cpu_atom/cpus": "0-7"},
        rated("cpu_capacity", [446] * 8 + [1024] * 6),
        rated("cpufreq/cpuinfo_max_freq", [3300] * 8 + [5100, 5000, 4900] * 2),
    ],
    ids=["intel", "arm", "amd"],
)
def test_six_fast_and_eight_slow_cores_are_two_classes(host, files):
    host(14, files=files)
    fast, slow = [("cpu", (i,)) for i in range(8, 14)], [("cpu-e", (i,)) for i in range(8)]
    assert seats(plan_workers()) == fast + slow
    assert seats(plan_workers({"cpu-e": 2})) == slow[:2]


def test_a_quota_of_two_cpus_on_a_large_host_gives_two_workers(host):
    host(64, quota=2)
    assert seats(plan_workers()) == [("cpu", tuple(range(64)))] * 2


@pytest.mark.parametrize(
    "files",
    [
        {
            "own": "0::/job/step/task",
            "cgroup/job/cpu.max": "350000 100000",
            "cgroup/job/step/cpu.max": "800000 100000",
            "cgroup/job/step/task/cpu.max": "max 100000",
        },
        {
            "own": "5:cpuset:/other\n4:cpu,cpuacct:/job/step\n0::/",
            "cgroup/cpu/job/cpu.cfs_quota_us": 175000,
            "cgroup/cpu/job/cpu.cfs_period_us": 50000,
            "cgroup/cpu/job/step/cpu.cfs_quota_us": -1,
            "cgroup/cpu/job/step/cpu.cfs_period_us": 100000,
            "cgroup/cpu/other/cpu.cfs_quota_us": 1,
            "cgroup/cpu/other/cpu.cfs_period_us": 1,
        },
    ],
    ids=["v2", "v1"],
)
def test_the_tightest_quota_of_nested_cgroups_gives_its_whole_cores(host, files):
    host(16, files=files)
    assert len(plan_workers().workers) == 3


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/job/step", "cgroup/job/memory.max": 4096, "cgroup/job/step/memory.max": "max"},
        {"own": "4:memory:/job/step", "cgroup/memory/job/memory.limit_in_bytes": 4096},
    ],
    ids=["v2", "v1"],
)
def test_the_memory_limit_of_an_enclosing_cgroup_applies(host, files):
    host(1, files=files)
    assert topology.host_bytes.__wrapped__() == 4096


def numa(*lists):
    return {f"system/node/node{node}/cpulist": cpus for node, cpus in enumerate(lists)}


def test_workers_are_spread_over_the_numa_nodes(host):
    host(12, files=numa("0-3", "4-7", "8-11"))
    assert [w.cpus for w in plan_workers({"cpu": 4}).workers] == [(0,), (4,), (8,), (1,)]
    assert [w.cpus for w in plan_workers({"cpu": 2}, threads=3).workers] == [(0, 1, 2), (4, 5, 6)]
    assert [w.cpus for w in plan_workers(threads=6).workers] == [
        (0, 1, 2, 3, 4, 5),
        (6, 7, 8, 9, 10, 11),
    ]
    host(12, quota=2, files=numa("0-3", "4-7", "8-11"))
    assert [w.cpus for w in plan_workers().workers] == [(0, 1, 2, 3), (4, 5, 6, 7)]


def test_a_gpus_thread_is_pinned_on_its_numa_node(host, monkeypatch):
    nodes = {"pci/0000:3b:00.0/numa_node": 0, "pci/0000:3c:00.0/numa_node": 1}
    host(6, files=numa("0-2", "3-5") | nodes)
    monkeypatch.setattr(plan, "call_on_devices", lambda *_: {})
    with fake_gpus(2):
        assert [w.cpus for w in plan_workers().workers] == [(0,), (3,), (1,), (4,), (2,), (5,)]
        sharing = plan_workers({"cpu": 6, "cuda": 2}).workers[6:]
        assert [w.cpus for w in sharing] == [(0, 1, 2), (3, 4, 5)]
    with fake_gpus(1):
        first, library = plan.machines_for(None, {"ref": debian_blas("ref")}, 1)
    assert [w.cpus for w in first.workers] == [(0,), (3,), (1,), (4,), (5,), (2,)]
    assert [w.cpus for w in library.workers] == [(0,), (3,), (1,), (4,), (5,)]


def test_a_batch_job_is_pinned_to_physical_cores_within_its_mask(host):
    host(32, smt=2, mask=[4, 5, 20, 21])
    assert seats(plan_workers()) == [("cpu", (4,)), ("cpu", (5,))]


def test_threaded_workers_get_cores_of_one_numa_node(host):
    host(5, files={"system/node/node0/cpulist": "0,2", "system/node/node1/cpulist": "1,3-4"})
    workers = plan_workers(threads=2).workers
    assert [(w.cpus, w.numa_node, w.threads) for w in workers] == [((0, 2), 0, 2), ((1, 3), 1, 2)]


def test_libraries_share_the_cores_by_default(host):
    host(3)
    machine = plan_workers(blas={"ref": debian_blas("ref")})
    assert seats(machine) == [("cpu", (0,)), ("cpu", (1,)), ("cpu-ref", (2,))]
    assert [worker.name for worker in machine.workers] == ["cpu0", "cpu1", "cpu-ref0"]


def test_more_workers_than_cores_run_unpinned_with_a_warning(host):
    host(2)
    with pytest.warns(RuntimeWarning, match="not pinned"):
        assert seats(plan_workers({"cpu": 3})) == [("cpu", ())] * 3


def test_a_calibration_uses_every_core_but_times_the_runtime_on_64(host, monkeypatch):
    def session(cores):
        raise LookupError(len(cores.workers))

    host(192)
    (machine,) = plan.machines_for(None, None, 1)
    assert [w.cpus for w in machine.workers] == [(cpu,) for cpu in range(192)]
    monkeypatch.setattr(overheads, "threaded_session", session)
    with pytest.raises(LookupError, match="64"):
        overheads.measure_runtime_costs(machine)


def test_the_cpu_workers_of_one_process_stop_at_64(host):
    host(128)
    assert len(plan_workers().workers) == 64
    with pytest.warns(RuntimeWarning, match="using 64"):
        assert len(plan_workers({"cpu": 10**9}).workers) == 64


@pytest.mark.parametrize(
    ("cpus", "expected"),
    [
        (4, [("cpu", (0,)), ("cpu", (1,)), ("cuda", (3,)), ("cuda", (2,))]),
        (2, [("cpu", (0,)), ("cpu", (1,)), ("cuda", ()), ("cuda", ())]),
    ],
)
def test_each_gpu_keeps_a_core_where_cores_allow(host, cpus, expected):
    host(cpus)
    with fake_gpus(2):
        assert seats(plan_workers()) == expected


def test_gpu_models_are_classes_and_the_fastest_keeps_the_plain_name(host):
    host(8)
    with fake_gpus(names=["Tesla T4", "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-40GB"]):
        workers = plan_workers({"cuda": 2, "cuda-t4": 1}).workers
        assert [(w.device, w.memory, w.gpu) for w in workers] == [
            ("cuda", "cuda1", 1),
            ("cuda", "cuda2", 2),
            ("cuda-t4", "cuda0", 0),
        ]
        with pytest.raises(InputError, match=r"cuda=3.*cuda-t4=1,cuda=2"):
            plan_workers({"cuda": 3})


def test_without_a_gpu_the_default_says_why_and_asking_for_one_fails(host):
    host(1)
    assert "CUDA_VISIBLE_DEVICES" in plan_workers().no_gpu_reason
    assert plan_workers({"cpu": 1, "cuda": 0}).no_gpu_reason is None
    with pytest.raises(InputError, match=r"cuda was asked for, but .* no GPU"):
        plan_workers({"cuda": 1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": {}}, "at least one"),
        ({"workers": {"cpu": 0}}, "at least one"),
        ({"workers": {"cpu": -1}}, "whole number"),
        ({"workers": {"cpu": 1.5}}, "whole number"),
        ({"workers": 2}, "counts by class"),
        ({"workers": {"gpu": 1}}, "no device class 'gpu'.*cpu or cuda"),
        ({"workers": {"cpu-mkl": 1}}, "--blas NAME=PATH"),
        ({"threads": 0}, "threads"),
        ({"blas": {"e": "libm.so.6"}}, "cannot name a library"),
        ({"blas": {"a b": "libm.so.6"}}, "cannot name a library"),
        ({"blas": {"x": ""}}, "no path"),
        ({"blas": {"x": "absent/libblas.so"}}, "absent/libblas.so: cannot load"),
        ({"blas": {"x": __file__}}, "cannot load"),
        ({"blas": {"x": "libm.so.6"}}, "not a BLAS library"),
    ],
)
def test_a_bad_request_gets_one_clear_message(host, arguments, message):
    host(2)
    with pytest.raises(InputError, match=message):
        plan_workers(**arguments)
