"""The measuring loop, on a fake clock."""

import math
from collections import Counter

import numpy as np
import pytest

from perfcal.measure.loop import measure
from perfcal.measure.quality import device_warnings
from perfcal.measure.study import Review
from perfcal.measure.table import Readings
from perfcal_runtime import RW, codelet
from support.fake_bench import FakeBench, make_plan, plain_seconds


def run(plan, bench, seconds, **options):
    samples, start = [], bench.now
    bench.outcome = measure(
        plan, bench, seconds=seconds, clock=bench.clock, sink=samples.append, **options
    )
    return samples, bench.now - start


def shapes_of(samples):
    return Counter(tuple(sample.dims.values()) for sample in samples)


@pytest.mark.parametrize(
    ("kernels", "slower", "budget"),
    [("dgemm", 1, 5), ("gemm,trsm,syrk,potrf", 24, 5), ("all", 1, 6), ("dgemm", 1000, 10)],
)
def test_the_budget_is_kept(kernels, slower, budget):
    plan = make_plan(kernels, precisions="sd")
    bench = FakeBench(lambda target, shape: slower * plain_seconds(target, shape))
    samples, spent = run(plan, bench, budget)
    assert spent == pytest.approx(budget, rel=0.05)
    assert {sample.key for sample in samples} == {target.key for target in plan.targets}


def test_time_that_is_reserved_is_left():
    _, spent = run(make_plan(), FakeBench(), 5, reserve=lambda: 2.0)
    assert spent == pytest.approx(3, rel=0.05)
    _, spent = run(make_plan(), FakeBench(), 5, reserve=lambda: 9.0, at_least=2)
    assert spent == pytest.approx(2, rel=0.05)


def test_a_kernel_slower_than_the_budget_is_timed_once():
    samples, _ = run(make_plan(), FakeBench(lambda target, shape: 3.0), 1)
    assert len(samples) == 1


def test_with_no_time_left_every_kernel_still_gets_enough_shapes():
    samples, _ = run(make_plan("gemm,trsm,syrk,potrf"), FakeBench(), 0)
    assert list(Counter(sample.key for sample in samples).values()) == [16] * 4


def test_shapes_are_skinny_round_and_large():
    shapes = shapes_of(run(make_plan(), FakeBench(), 10)[0])
    tiles = sorted(m for m, n, k in shapes if m == n == k and m % 32 == 0)
    assert tiles[-1] == 1024
    assert max(np.diff(tiles)) <= 256
    assert sum(max(shape) > 16 * min(shape) for shape in shapes) > len(shapes) / 10
    assert min(map(min, shapes)) == 8
    assert min(shapes.values()) >= 2


def test_tiles_of_the_qr_update_come_with_both_kinds_of_tree():
    shapes = shapes_of(run(make_plan("dtpmqrt"), FakeBench(), 10)[0])
    tiles = [(m, l, ib) for m, n, k, l, ib in shapes if m == n == k and m % 32 == 0]
    assert any(l == 0 for _, l, _ in tiles)
    assert any(l == m for m, l, _ in tiles)
    assert len({ib for *_, ib in tiles}) > 3


def test_only_valid_shapes_are_asked_for():
    @codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [rng.random(n)], valid=_power_of_two)
    def fft(x): ...

    shapes = shapes_of(run(make_plan([fft], max_size=4096), FakeBench(), 1)[0])
    assert sorted(shapes) == [(2**power,) for power in range(3, 13)]


def _power_of_two(n):
    return n & (n - 1) == 0


def test_a_seed_repeats_the_design_and_rounds_are_shuffled():
    first, again, other = (run(make_plan(seed=seed), FakeBench(), 2)[0] for seed in (1, 1, 2))
    assert first == again
    assert shapes_of(first).keys() != shapes_of(other).keys()
    orders = [[tuple(s.dims.values()) for s in first if s.round == r] for r in (0, 1)]
    assert [shape for shape in orders[0] if shape in orders[1]] != orders[1]


def test_noisy_shapes_are_repeated_more():
    rng = np.random.default_rng(0)
    bench = FakeBench(lambda target, shape: 1e-3 * rng.lognormal(0, 0.2 * (shape[0] % 2)))
    counts = shapes_of(run(make_plan(), bench, 8)[0])
    noisy, steady = (np.mean([n for s, n in counts.items() if s[0] % 2 == odd]) for odd in (1, 0))
    assert noisy > 1.5 * steady


def test_new_shapes_go_where_the_model_is_wrong():
    def is_wrong(shape):
        return shape[0] < 40 and shape[2] > 200

    def review(target, timings):
        return Review(0.1, {shape: float(is_wrong(shape)) for shape in timings})

    def share(review):
        shapes = shapes_of(run(make_plan(), FakeBench(), 10, review=review)[0])
        return np.mean([is_wrong(shape) for shape in shapes])

    assert share(review) > 1.5 * share(None)


def test_a_kernel_that_reaches_the_target_error_leaves_its_time_to_the_others():
    def review(target, timings):
        return Review(0.01 if target.key.kernel == "dgemm" else 0.2, {})

    plan = make_plan("dgemm,dtrsm", target_error=0.03)
    samples, spent = run(plan, FakeBench(), 10, review=review)
    assert max(s.at_s for s in samples if s.key.kernel == "dgemm") < 4
    assert spent > 9


def test_shapes_that_raise_are_left_out():
    def seconds(target, shape):
        if shape[0] % 7 == 0:
            raise ValueError("no sevens")
        return 1e-4

    bench = FakeBench(seconds)
    samples, _ = run(make_plan(), bench, 2)
    (failures,) = bench.outcome.failures.values()
    assert "raised ValueError: no sevens" in failures[0]
    assert len(set(failures)) == len(failures)
    assert len(samples) > 100


def test_drift_is_taken_out():
    plan = make_plan()
    bench = FakeBench(noise=0.005, drift=lambda now: math.exp(0.15 * math.sin(3 * now)))
    samples, _ = run(plan, bench, 8)
    frame = Readings(samples).frame
    truth = [plain_seconds(plan.targets[0], tuple(s.dims.values())) for s in samples]
    raw, corrected = frame.raw_s / truth, frame.raw_s / frame.drift / truth
    assert raw.std() > 0.08
    assert corrected.std() < 0.02
    assert corrected.median() == pytest.approx(raw.median(), rel=0.02)


def test_a_kernel_that_does_not_feel_the_drift_is_not_corrected():
    bench = FakeBench(drift=lambda now: math.exp(0.15 * math.sin(3 * now)))
    bench.slowdown = lambda bench, worker, job: 1 / bench.drift(bench.now)
    assert Readings(run(make_plan(), bench, 8)[0]).frame.drift.std() < 0.01


def test_slow_first_calls_of_most_workers_are_discarded():
    def slowdown(bench, worker, job):
        cold = worker.name not in ("cpu0", "cpu1") and bench.calls[worker.name, job.target.key] < 12
        return 70e-3 / 190e-6 if cold else 1

    bench = FakeBench(lambda target, shape: 190e-6, slowdown=slowdown)
    frame = Readings(run(make_plan(workers=8), bench, 20)[0]).frame
    assert frame.raw_s.max() == pytest.approx(70e-3)
    assert frame[frame.settled].raw_s.max() == pytest.approx(190e-6)


@pytest.mark.parametrize("workers", [2, 4])
def test_every_worker_is_sampled_and_a_slow_one_is_named(workers):
    bench = FakeBench(noise=0.02, slowdown=lambda _, worker, job: 1 + 0.3 * (worker.name == "cpu1"))
    frame = Readings(run(make_plan(workers=workers), bench, 8)[0]).frame
    assert frame.worker.nunique() == workers
    (warning,) = device_warnings(frame)["cpu"]
    assert warning.text.startswith("cpu1 takes")


def test_equal_steady_workers_bring_no_warning():
    frame = Readings(run(make_plan(workers=4), FakeBench(noise=0.05), 5)[0]).frame
    assert device_warnings(frame) == {"cpu": []}


def test_a_machine_whose_speed_swings_is_reported():
    bench = FakeBench(drift=lambda now: 1 + int(now) % 2)
    (warning,) = device_warnings(Readings(run(make_plan(), bench, 5)[0]).frame)["cpu"]
    assert "varied by a factor of 2.0" in warning.text
