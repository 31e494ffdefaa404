"""The operands of timed calls, and the timer. Nothing here depends on how long a call takes."""

import dataclasses
import itertools
import mmap

import numpy as np
import pytest

from perfcal.machine_speed import ReferenceLoops
from perfcal.measure import operands, timer, worker
from perfcal.measure.design import nearest_valid, small_shape, square
from perfcal.measure.operands import (
    OperandSource,
    make_inputs,
    operand_specs,
)
from perfcal.measure.records import CheckRequest, StartRequest, TimingRequest, WorkerFacts
from perfcal_runtime import RW, R, codelet, kernels
from perfcal_runtime.devices import open_backend
from perfcal_runtime.devices.signatures import ARGUMENTS
from support.fake_workers import make_plan
from support.memories import SmallCache
from support.tools import require


@pytest.fixture
def answers():
    """The replies of a worker in this process."""

    def answer(plan, requests):
        spec = plan.machine.workers[0]
        setup = worker.WorkerSetup(spec, dict(enumerate(plan.targets)), 0, 1, 2**30)
        progress = worker.Progress(mmap.mmap(-1, worker.Progress.BYTES))
        with open_backend(spec) as backend:
            parts = timer.Timer(spec, backend), OperandSource(SmallCache(), 0), progress
            measuring, facts = worker.MeasuringWorker(setup, *parts), WorkerFacts(1, 0, 0, None)
            return [measuring.answer(request, facts) for request in requests]

    return answer


def test_operand_shapes_agree_with_the_kernels_own_inputs():
    for target in make_plan("all:all", precisions="z").targets:
        for point in ([13, 7, 5, 4, 3], [9, 17, 11, 4, 3]):
            shape = nearest_valid(target, [8 + x for x in point[: len(target.axes)]])
            specs, made = operand_specs(target, shape), make_inputs(target, shape, 0)
            assert [(s.shape, s.dtype) for s in specs] == [(a.shape, a.dtype) for a in made]


def test_cold_tiles_are_strided_and_overlap_neither_each_other_nor_the_last_calls():
    (target,) = make_plan("sgemm", max_size=128).targets
    source, rng, tiles = OperandSource(SmallCache(), 0), np.random.default_rng(0), []
    while calls := source.stage(target, tuple(rng.integers(2, 129, 3)), 2, must_fit=not tiles):
        tiles += [tile for call in calls for tile in call.run.args]
    for number, tile in enumerate(tiles):
        tile[...] = number
    assert len(tiles) > 12
    assert all((tile == number).all() for number, tile in enumerate(tiles))
    assert {tile.strides[1] // 4 % 32 for tile in tiles} == {16}


def test_cold_tiles_are_neighbours_in_a_matrix_whose_height_changes_between_samples():
    require("cc")
    (target,) = make_plan("dgemm").targets
    source, heights = OperandSource(SmallCache(), 0), set()
    for _ in range(20):
        first, second = source.stage(target, (64, 64, 8), 2, must_fit=True)
        heights.add(first.operands[0].strides[1] // 8)
        for before, after in zip(first.operands, second.operands, strict=True):
            assert abs(after.ctypes.data - before.ctypes.data) >= 3 * 64 * 8
        source.release()
    assert len(heights) > 8


@pytest.mark.parametrize("kernel", ["sgemm:NN0", "sgemm", "ssyrk", "sgemv"])
def test_results_never_become_inputs(kernel):
    """A product of small numbers would soon be denormal, and slow."""
    plan, rng = make_plan(kernel, max_size=96), np.random.default_rng(0)
    (target,), source = plan.targets, OperandSource(SmallCache(), 0)
    with open_backend(plan.machine.workers[0]):
        for _ in range(300):
            shape = tuple(rng.integers(70, 97, len(target.axes)))
            for call in source.stage(target, shape, 2, must_fit=True):
                assert np.mean(abs(call.operands[0]) < operands._SCALE / 100) < 0.03
                call.run()
            source.release()


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_every_kernel_passes_its_check_and_runs_at_all_sizes(answers, cache):
    plan = make_plan("all", precisions="sz", max_size=40, cache=cache)
    checks = [CheckRequest(i, [small_shape(each)], 1) for i, each in enumerate(plan.targets)]
    assert answers(plan, checks) == [None] * len(plan.targets)
    timings = [
        TimingRequest(i, [square(each, 40), square(each, 1)], [1e-5, 1e-6], 1e-4)
        for i, each in enumerate(plan.targets)
    ]
    for reply in answers(plan, [StartRequest(0, True), *timings])[1:]:
        assert (len(reply.timings), reply.raised) == (2, [])
        assert all(timing.seconds > 0 and timing.reference > 0 for timing in reply.timings)


@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("kernel", ["strsm", "strsm:diag=U", "strmm", "spotrf", "sgetrf", "sgemm"])
def test_operands_stay_random_finite_and_normal_when_repeated_in_place(answers, kernel, cache):
    plan, seen = make_plan(kernel, max_size=64, cache=cache), []
    (target,) = plan.targets

    def spy(*arrays, **args):
        seen.extend(each.copy() for each in arrays if each.ndim == 2)
        target.function(*arrays, **args)

    plan = dataclasses.replace(plan, targets=(dataclasses.replace(target, function=spy),))
    answers(plan, [TimingRequest(0, [small_shape(target)] * 4, [1e-6] * 4, 3e-3)] * 2)
    assert len(seen) >= 200
    for operand in seen:
        rest = operand[~np.eye(*operand.shape, dtype=bool)] / operands._SCALE
        assert 0.3 < rest.std() < 1
        assert abs(operand[operand != 0]).min() > np.finfo("f4").tiny


@pytest.mark.parametrize(
    ("kernel", "loops"),
    [(name, name != "dgetrf") for name in ("dtrsm", "dtrmm", "dtrsv", "dtrmv", "dpotrf", "dgetrf")],
)
def test_a_kernel_whose_time_cannot_depend_on_its_last_result_may_be_looped(kernel, loops):
    """A call that has to be renewed is timed alone, which adds to the time of a very short one."""
    target = make_plan(kernel, max_size=64, cache="warm").targets[0]
    (call,) = OperandSource(SmallCache(), 0).stage(target, small_shape(target), 1, must_fit=True)
    assert (call.renew is None) == loops


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_a_users_kernel_meets_its_own_inputs_at_every_call(answers, cache):
    firsts = []

    @codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [np.ones(n)])
    def halve(x):
        firsts.append(x[0])
        x /= 2

    answers(
        make_plan([halve], max_size=64, cache=cache), [TimingRequest(0, [(64,)], [1e-6], 8e-4)] * 2
    )
    assert len(firsts) > 10
    assert set(firsts) == {1}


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
def test_a_result_is_checked(answers, function, words):
    kernel = codelet(
        modes=(R, RW),
        dims="n",
        inputs=lambda rng, n: [rng.random(n), rng.random(n)],
        check=lambda before, after: abs(after[1] - sum(before)).max(),
    )(function)
    (fault,) = answers(make_plan([kernel], max_size=64), [CheckRequest(0, [(48,)], 1)])
    assert fault is None if words is None else words in fault.reason


def test_a_reference_that_would_take_too_long_is_not_computed(answers):
    compared = []
    kernel = codelet(
        modes=(RW,),
        dims="n",
        inputs=lambda rng, n: [np.ones(n)],
        check=lambda before, after: compared.append(len(before[0])) or 0,
    )(lambda x: x.fill(np.nan if len(x) > 10**5 else 0))
    request = CheckRequest(0, [(1,), (10**5,), (10**6,)], 1e-3)
    (fault,) = answers(make_plan([kernel]), [request])
    assert (compared, fault.code) == ([1], "wrong-result")
    assert "n=1000000" in fault.reason


def test_time_off_the_core_is_told_apart_for_built_in_kernels_only(answers, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(timer, "thread_time", lambda: next(ticks) * 1e-9)
    own = codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [np.ones(n)])(lambda x: x.sort())
    plan = make_plan(["dgemm", own], max_size=64)
    requests = [TimingRequest(i, [square(t, 64)], [1e-3], 0) for i, t in enumerate(plan.targets)]
    gemm, sort = (reply.timings[0] for reply in answers(plan, requests))
    assert gemm.seconds - gemm.preempted == pytest.approx(1e-9, rel=1e-3)
    assert sort.preempted == 0


@pytest.mark.parametrize("compiler", ["cc", "/absent/cc"])
def test_the_loop_makes_each_call_with_and_without_a_compiler(monkeypatch, compiler):
    require("cc")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(timer, "compiled", timer.compiled.__wrapped__)
    assert (timer.native_loop() is None) == (compiler != "cc")
    plan = make_plan()
    (target,), (spec,) = plan.targets, plan.machine.workers
    a, c = np.ones((2, 2), order="F"), np.zeros((2, 2), order="F")
    with open_backend(spec) as backend:
        timed = timer.Timer(spec, backend).time(lambda: target.function(a, a, c), repeats=7)
    assert c.tolist() == [[14, 14], [14, 14]]
    assert timed.seconds > 0


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_an_applications_operands_have_its_strides(cache):
    def strides(kernel, shape, **layout):
        target = dataclasses.replace(make_plan(kernel, cache=cache).targets[0], **layout)
        call, *_ = OperandSource(SmallCache(), 0).stage(target, shape, 2, must_fit=True)
        return [operand.strides[-1] // 8 for operand in call.run.args]

    assert strides("dgemv", (30, 20), leading_dimension=100, increment=7) == [100, 7, 1]
    assert strides("dgemv", (300, 20), leading_dimension=100) == [300, 1, 1]
    assert strides("dgemv", (30, 20), leading_dimension=0) == [30, 1, 1]
    assert strides("dswap", (30,), increment=100) == [100, 100]
    assert strides("dscal", (2**20,), increment=10**6) == [16]


def test_every_routine_with_an_increment_gets_its_vectors_stride(monkeypatch):
    families = [f for f, names in ARGUMENTS.items() if "incx" in names and f in kernels.FAMILIES]
    plan = make_plan(",".join(families), precisions="dz")
    assert len(plan.targets) > 20
    with open_backend(plan.machine.workers[0]) as backend:
        monkeypatch.setattr(type(backend), "packed", None)  # a copy would be timed instead
        for target in plan.targets:
            before = make_inputs(target, small_shape(target), 0)
            after = [a.repeat(3)[::3] if a.ndim == 1 else a.copy("F") for a in before]
            args = operands.arguments(target, small_shape(target))
            target.function(*after, **args)
            assert target.kernel.check(before, after, **args) < 1e-12, target.key


def test_a_sample_is_timed_again_on_the_same_operands_where_that_is_asked(answers):
    plan = make_plan("dgemv,dpotrf")
    both = [dataclasses.replace(each, cold_shares=()) for each in plan.targets]
    plan = dataclasses.replace(plan, targets=(*both, plan.targets[0]))
    requests = [
        TimingRequest(i, [(9,) * len(t.axes)] * 2, [1e-6, 1.0], 1e-4)
        for i, t in enumerate(plan.targets)
    ]
    timed = [[each.warm > 0 for each in reply.timings] for reply in answers(plan, requests)]
    assert timed == [[True, False], [True, False], [False, False]]


@pytest.mark.parametrize(
    ("slow_readings", "idle", "expected"), [(0, 1, 1), (99, 1, 100), (999, 2e-4, 15), (999, 1, 429)]
)
def test_the_vector_units_are_ramped_up_for_no_longer_than_they_were_idle(
    slow_readings, idle, expected
):
    """A slow reading takes 14 us, and no ramp over 6 ms."""
    count = itertools.count()
    loops = ReferenceLoops(lambda: 7e-6 if next(count) < slow_readings else 5e-6, None)
    loops.ramp_up(5e-6, idle)
    assert next(count) == expected
