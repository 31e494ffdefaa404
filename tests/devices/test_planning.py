"""Choosing workers on made-up machines, described by a sysfs tree of their own."""

import joblib
import pytest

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
        for path, text in (files or {}).items():
            write(path, text)
        monkeypatch.setattr(topology, "SYSFS", tmp_path)
        monkeypatch.setattr(topology, "_affinity", lambda: set(mask or range(cpus)))
        monkeypatch.setattr(joblib, "cpu_count", lambda: quota or cpus)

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


def test_cpu_workers_stop_at_64(host):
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
