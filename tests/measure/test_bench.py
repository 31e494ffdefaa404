"""Real calls on real threads. Nothing here depends on how long they take."""

import dataclasses
import itertools
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from perfcal.measure.arena import Arena, HostMemory, Noise
from perfcal.measure.bench import open_bench
from perfcal.measure.links import measure_links
from perfcal.measure.operands import Supply, make_inputs, uses_stock
from perfcal.measure.records import Timing, TimingJob
from perfcal.measure.shapes import nearest_valid, small_shape, square
from perfcal_runtime import RW, R, codelet
from perfcal_runtime.devices.base import CallTime
from perfcal_runtime.devices.cpu.backend import CpuBackend
from support.fake_bench import make_plan


def bench_of(plan):
    return open_bench(plan, warm_up=0.001, clock=time.perf_counter)


def operand_shapes(target, shape):
    return [each.shape for each in target.kernel.operands(**target.named(shape), **target.flags)]


def test_layouts_agree_with_the_kernels_own_inputs():
    targets = [each for each in make_plan("all:all", precisions="z").targets if uses_stock(each)]
    assert len({target.key.kernel for target in targets}) == 13
    for target in targets:
        for point in ([13, 7, 5, 4, 3], [9, 17, 11, 4, 3]):
            shape = nearest_valid(target, [8 + x for x in point[: len(target.bounds)]])
            assert operand_shapes(target, shape) == [a.shape for a in make_inputs(target, shape, 0)]


@pytest.mark.parametrize("size", [1, 100, 1024, 2048, 8192])
def test_the_leading_dimension_is_far_from_a_power_of_two(size):
    rows, _ = Arena.extent(size)
    assert rows % 32 == 16


def test_cold_tiles_are_strided_and_do_not_overlap():
    arena = Arena(Noise(HostMemory(), np.dtype("f4"), 0), 128, strided=True)
    rng, tiles = np.random.default_rng(0), []
    while (tile := arena.take(*rng.integers(2, 129, 2))) is not None:
        tile[...] = len(tiles)
        tiles.append(tile)
    assert len(tiles) > 10
    assert all((tile == number).all() for number, tile in enumerate(tiles))
    assert not any(tile.flags.f_contiguous for tile in tiles)


@pytest.mark.parametrize("size", [40, 1000, 2048])
def test_an_arena_holds_the_operands_of_any_call_of_its_size(size, monkeypatch):
    monkeypatch.setattr(Noise, "fill", lambda noise, matrix: None)
    arena = Arena(Noise(HostMemory(), np.dtype("f4"), 0), size, strided=True)
    rng = np.random.default_rng(0)
    for target in filter(uses_stock, make_plan("all:all", precisions="s", max_size=size).targets):
        for _ in range(30):
            shape = nearest_valid(target, rng.uniform(0.4, 2, len(target.bounds)) * size)
            arena.clear()
            assert all(
                arena.take(*each) is not None
                for each in operand_shapes(target, shape)
                if len(each) == 2
            )


def test_a_large_random_matrix_does_not_repeat_its_columns():
    matrix = Noise(HostMemory(), np.dtype("f4"), 0).matrix(4, 3000)
    assert len(np.unique(matrix, axis=1).T) == 3000


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_every_kernel_passes_its_check_and_runs_at_the_largest_size(cache):
    plan = make_plan("all", precisions="sz", max_size=40, cache=cache)
    answers = []
    with bench_of(plan) as bench:
        assert [bench.check(target) for target in plan.targets] == [None] * len(plan.targets)
        jobs = [TimingJob(target, square(target, 40), 1, 2, 0.0) for target in plan.targets]
        bench.run(plan.machine.workers[0], jobs, lambda job, answer: answers.append(answer))
    assert len(answers) == len(jobs)
    assert all(isinstance(answer, Timing) and answer.kernel > 0 for answer in answers)


@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("kernel", ["strsm", "strsm:diag=U", "strmm", "spotrf", "sgetrf"])
def test_operands_stay_random_finite_and_normal_when_repeated_in_place(kernel, cache):
    (target,) = make_plan(kernel, max_size=64).targets
    seen = []

    def spy(*operands, **args):
        seen.extend(each.copy() for each in operands if each.ndim == 2)
        target.function(*operands, **args)

    job = TimingJob(dataclasses.replace(target, function=spy), small_shape(target), 1, 200, 0.0)
    supply = Supply(HostMemory(), cache, 0)
    supply.make_room(job)
    for _ in range(2):
        calls = supply.stage(job, first=True)
        for index in range(200):
            if index >= len(calls):
                calls[index % len(calls)].renew()
            calls[index % len(calls)].run()
        for call in calls:
            call.release()
        supply.clear()
    for operand in seen:
        rest = operand[~np.eye(*operand.shape, dtype=bool)]
        assert 0.003 < rest.std() < 0.006
        assert abs(rest).max() < 0.008
        assert abs(operand[operand != 0]).min() > np.finfo("f4").tiny


def test_a_users_kernel_meets_its_own_inputs_at_every_call():
    firsts = []

    @codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [np.ones(n)])
    def halve(x):
        firsts.append(x[0])
        x /= 2

    for cache in ("cold", "warm"):
        plan = make_plan([halve], max_size=64, cache=cache)
        with bench_of(plan) as bench:
            jobs = [TimingJob(plan.targets[0], (64,), 1, 4, 0.0)] * 2
            bench.run(plan.machine.workers[0], jobs, lambda job, answer: None)
    assert firsts == [1] * 20


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, y: np.add(x, y, out=y), None),
        (lambda x, y: np.subtract(x, y, out=y), "its result is wrong"),
        (lambda x, y: np.add(x, y, out=x), "changed operand 1, whose mode is R"),
        (lambda x, y: y.fill(np.nan), "not finite in operand 2"),
        (lambda x, y: x[10**6], "raised IndexError"),
    ],
)
def test_a_result_is_checked(function, words):
    kernel = codelet(
        modes=(R, RW),
        dims="n",
        inputs=lambda rng, n: [rng.random(n), rng.random(n)],
        check=lambda before, after: abs(after[1] - sum(before)).max(),
    )(function)
    plan = make_plan([kernel], max_size=64)
    with bench_of(plan) as bench:
        fault = bench.check(plan.targets[0])
    assert fault is None if words is None else words in fault


def test_the_other_workers_are_busy_during_a_turn_and_all_threads_end():
    plan = make_plan("dgemm", workers=3, max_size=16)
    threads, carried = threading.active_count(), {"cpu1": 0, "cpu2": 0}

    def jobs():
        while min(carried.values()) < 2:
            yield TimingJob(plan.targets[0], (8, 8, 8), 0, 1, 0.05)

    def count(name, ballast):
        def counted():
            ballast()
            carried[name] += 1

        return counted

    with bench_of(plan) as bench:
        for name in carried:
            hand = bench._stations[name].hand
            hand.ballast = count(name, hand.ballast)
        bench.run(plan.machine.workers[0], jobs(), lambda job, answer: None)
        bench.rest()
        resting = dict(carried)
        time.sleep(0.05)
        assert carried == resting
    assert threading.active_count() == threads


def test_time_off_the_core_is_told_apart_for_built_in_kernels_only(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(time, "thread_time", lambda: next(ticks) * 1e-9)
    own = codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [np.ones(n)])(lambda x: x.sort())
    plan, answers = make_plan(["dgemm", own], max_size=64), []
    with bench_of(plan) as bench:
        jobs = [TimingJob(target, square(target, 64), 0, 1, 0.0) for target in plan.targets]
        bench.run(plan.machine.workers[0], jobs, lambda job, answer: answers.append(answer))
    assert answers[0].kernel - answers[0].stolen == pytest.approx(1e-9, rel=1e-3)
    assert answers[1].stolen == 0


def test_a_disturbed_reading_of_the_reference_does_not_serve_for_long(monkeypatch):
    now, references = [0.0], []
    # Each sample takes 10 ms. The reference takes 50 us, except in its second reading.
    readings = itertools.chain([5e-5] * 3, [5e-3] * 3, itertools.repeat(5e-5))

    def time_call(backend, call):
        seconds = next(readings) if len(call.args[0]) == 96 else 1e-2
        now[0] += seconds
        return CallTime(seconds, 0.0)

    plan = make_plan(max_size=16)
    with open_bench(plan, warm_up=0, clock=lambda: now[0]) as bench:
        monkeypatch.setattr(CpuBackend, "time_call", time_call)
        jobs = [TimingJob(plan.targets[0], (8, 8, 8), 0, 1, 0.0)] * 10
        bench.run(plan.machine.workers[0], jobs, lambda _, t: references.append(t.reference))
    assert references[0] > 1e-3
    assert references[1:] == [5e-5] * 9


class OnGpu(np.ndarray):
    pass


class TimedGpu(HostMemory):
    """Copies take 10 us, and run at 20 GB/s from pinned memory, 5 from pageable, 100 on GPUs."""

    now, is_pinned = 0.0, False

    def allocate(self, shape, dtype, order):
        return np.empty(shape, dtype).view(OnGpu)

    def copy(self, target, source):
        on_gpus = type(target) is type(source)
        rate = 100e9 if on_gpus else 20e9 if self.is_pinned else 5e9
        TimedGpu.now += 10e-6 + source.nbytes / rate

    @contextmanager
    def pinned(self, array):
        self.is_pinned = True
        yield
        self.is_pinned = False


def test_links_are_measured_for_each_ordered_pair():
    gpus = {"cuda0": TimedGpu(), "cuda1": TimedGpu()}
    links = measure_links(gpus, seconds=1, clock=lambda: TimedGpu.now)
    rates = {(each.source, each.target, each.pinned): round(each.bandwidth / 1e9) for each in links}
    assert rates == {
        **{
            (*pair, pinned): 20 if pinned else 5
            for one_gpu in gpus
            for pair in (("host", one_gpu), (one_gpu, "host"))
            for pinned in (True, False)
        },
        ("cuda0", "cuda1", True): 100,
        ("cuda1", "cuda0", True): 100,
    }
    assert [each.latency for each in links] == pytest.approx([10e-6] * 10)
    assert all(len(each.points) >= 4 for each in links)


def test_the_links_of_eight_gpus_keep_to_a_short_time():
    start, gpus = TimedGpu.now, {f"cuda{i}": TimedGpu() for i in range(8)}
    assert len(measure_links(gpus, seconds=0.4, clock=lambda: TimedGpu.now)) == 88
    assert TimedGpu.now - start < 0.46
