"""Keeping operands cold, within the memory and the time that the pools may take."""

import ctypes
import itertools
import mmap
import tracemalloc

import numpy as np
import pytest

from perfcal import calibrate
from perfcal.address_space import AddressSpace
from perfcal.measure import caches, operands, quality, timer, worker
from perfcal.measure.operands import HostMemory, OperandSource
from perfcal.measure.records import TimingRequest
from perfcal_runtime.devices import open_backend
from perfcal_runtime.devices.cpu import topology
from support.fake_workers import make_plan

MIB = 2**20


class HugeCache(HostMemory):
    def cache_bytes(self):
        return 260 * MIB


@pytest.fixture
def no_flusher(monkeypatch):
    monkeypatch.setattr(operands, "line_flusher", lambda: None)


def stage_all(allowance):
    """The source, and the most bytes that it held for small cold calls in two precisions."""
    targets = make_plan("gemm,trsm", precisions="sd", max_size=32).targets
    tracemalloc.start()
    try:
        source = OperandSource(HugeCache(), 0, targets, allowance)
        for target in targets:
            source.flush(source.stage(target, (32,) * len(target.axes), 2, must_fit=True))
            source.release()
        return source, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_worker_has_its_share_of_the_last_level_cache(tmp_path, monkeypatch):
    for cpu, (index, size) in itertools.product(range(4), [(2, "1024K"), (3, "98304K")]):
        folder = tmp_path / f"system/cpu/cpu{cpu}/cache/index{index}"
        folder.mkdir(parents=True)
        (folder / "size").write_text(f"{size}\n")
        (folder / "shared_cpu_list").write_text(f"{cpu if index == 2 else cpu // 2}\n")
    monkeypatch.setattr(topology, "SYSFS", tmp_path)
    assert [HostMemory(workers).cache_bytes() // MIB for workers in (1, 2, 4)] == [96, 96, 48]


@pytest.mark.skipif(caches.line_flusher() is None, reason="needs a C compiler")
def test_flushed_pools_are_small_whatever_the_cache():
    source, held = stage_all(np.inf)
    assert source.is_cold
    assert held < 80 * MIB


def test_pools_that_are_not_flushed_keep_to_their_allowance(no_flusher):
    source, held = stage_all(100 * MIB)
    assert not source.is_cold
    assert 90 * MIB < held < 110 * MIB  # the random numbers that fill them take a few more


def test_pools_of_twice_the_cache_are_cold(no_flusher):
    targets = make_plan("dgemm").targets
    sources = [OperandSource(HugeCache(), 0, targets, size * MIB) for size in (1299, 1300)]
    assert [source.is_cold for source in sources] == [False, True]


@pytest.mark.parametrize(
    ("available", "cgroup", "ulimit", "seconds", "expected"),
    [
        (8000, 9000, None, 1000, 500 * MIB),
        (8000, 1600, None, 1000, 100 * MIB),
        (8000, 9000, 200, 1000, 50 * MIB),
        (8000, 9000, None, 2, 10**8),
    ],
)
def test_the_allowance_follows_memory_and_time(
    tmp_path, monkeypatch, available, cgroup, ulimit, seconds, expected
):
    (tmp_path / "meminfo").write_text(f"MemFree: 1 kB\nMemAvailable:   {available * 1024} kB\n")
    monkeypatch.setattr(topology, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(topology, "host_bytes", lambda: cgroup * MIB)
    monkeypatch.setattr(caches, "address_space", lambda: ulimit and AddressSpace(ulimit * MIB, ""))
    assert caches.pool_allowance(4, seconds) == expected


@pytest.mark.parametrize("index", [np.s_[:], np.s_[3:8, 2:6], np.s_[4], np.s_[:, 1], np.s_[:0]])
def test_the_flushed_bytes_are_those_of_the_operand(index):
    matrix = np.zeros((16, 8), order="F")

    def mark(start, length, runs, pitch):
        for run in range(runs):
            ctypes.memset(start + run * pitch, 1, length)

    caches._flush_lines(mark, matrix[index])
    assert matrix[index].all()
    assert np.count_nonzero(matrix) == matrix[index].size


@pytest.mark.parametrize(
    ("shape", "calls"), [((32, 32, 32), 12), ((2600, 1000, 2), 6)], ids=["many fit", "one fits"]
)
def test_every_cold_call_finds_its_operands_flushed_since_their_last_use(monkeypatch, shape, calls):
    flushed, found = set(), []
    monkeypatch.setattr(operands, "line_flusher", lambda: lambda a: flushed.add(a.ctypes.data))

    def spy(*arrays, **args):
        addresses = {array.ctypes.data for array in arrays}
        found.append(addresses <= flushed)
        flushed.difference_update(addresses)

    plan = make_plan("dgemm")
    (spec,), (target,) = plan.machine.workers, plan.targets
    object.__setattr__(target, "function", spy)
    setup = worker.WorkerSetup(spec, {0: target}, 0, 1, 0)
    progress = worker.Progress(mmap.mmap(-1, worker.Progress.BYTES))
    with open_backend(spec) as backend:
        parts = timer.Timer(spec, backend), OperandSource(HugeCache(), 0), progress
        request = TimingRequest(0, [shape] * 3, [1e-6] * 3, 4e-4)
        worker.MeasuringWorker(setup, *parts).answer(request, None)
    assert found == [True] * calls


@pytest.mark.parametrize(("cache", "warned"), [("cold", True), ("warm", False)])
def test_a_model_says_that_its_operands_were_not_cold(no_flusher, monkeypatch, cache, warned):
    monkeypatch.setattr(worker, "HostMemory", HugeCache)
    monkeypatch.setattr(quality, "_USELESS", float("inf"))
    options = {"budget": 0.5, "max_size": 32, "report": False, "quiet": True}
    (entry,) = calibrate(kernels="dgemm", workers={"cpu": 1}, cache=cache, **options).measured
    assert ("not-cold" in entry.warning_codes) == warned
