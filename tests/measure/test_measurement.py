"""The measuring loop, on a fake clock."""

import dataclasses
import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

from perfcal.measure.measurement import MeasurementOptions, measure
from perfcal.measure.quality import device_warnings
from perfcal.measure.readings import Readings
from perfcal_runtime import RW, codelet
from perfcal_runtime.devices import Machine
from support.fake_workers import FakeWorkers, make_plan, plain_seconds


class Row(NamedTuple):
    key: object
    shape: tuple
    round: int
    at_s: float


@pytest.fixture
def run(monkeypatch):
    def run(plan, fake, seconds, deadline=None, **options):
        fake.install(monkeypatch)
        batches, start = [], fake.now
        deadline = deadline or (lambda samples, shapes: start + seconds)
        options |= {"clock": fake.clock, "deadline": deadline, "origin": start}
        fake.found = measure(plan, MeasurementOptions(sink=batches.append, **options))
        fake.frame = Readings(batches, fake.found.conditions).frame
        rows = [
            Row(b.key, *row) for b in batches for row in zip(b.shapes, b.round, b.at_s, strict=True)
        ]
        return rows, fake.now - start

    return run


def frame_of(run, plan, fake, seconds):
    run(plan, fake, seconds)
    return fake.frame


def shapes_of(samples):
    return Counter(sample.shape for sample in samples)


@pytest.mark.parametrize(
    ("kernels", "slower", "budget"),
    [("dgemm", 1, 5), ("gemm,trsm,syrk,potrf", 24, 5), ("all", 1, 8), ("dgemm", 1000, 10)],
)
def test_the_budget_is_kept(run, kernels, slower, budget):
    plan = make_plan(kernels, precisions="sd")
    fake = FakeWorkers(lambda target, shape: slower * plain_seconds(target, shape), overhead=1e-3)
    samples, spent = run(plan, fake, budget)
    assert spent == pytest.approx(budget, rel=0.05)
    assert {sample.key for sample in samples} == {target.key for target in plan.targets}


def test_a_kernel_slower_than_the_budget_is_timed_once(run):
    samples, _ = run(make_plan(), FakeWorkers(lambda target, shape: 3.0), 1)
    assert len(samples) == 1


def test_with_no_time_left_every_kernel_still_gets_enough_shapes(run):
    samples, _ = run(make_plan("gemm,trsm,syrk,potrf"), FakeWorkers(), 0)
    assert list(Counter(sample.key for sample in samples).values()) == [16] * 4


def test_shapes_are_skinny_round_and_large(run):
    plan = make_plan()
    timed = shapes_of(run(plan, FakeWorkers(), 10)[0])
    shapes = {s: count for s, count in timed.items() if not plan.targets[0].is_far_out(s)}
    tiles = sorted(m for m, n, k in shapes if m == n == k and m % 32 == 0)
    assert tiles[-1] == 1024
    assert max(np.diff(tiles)) <= 256
    assert sum(max(shape) > 16 * min(shape) for shape in shapes) > len(shapes) / 10
    assert min(map(min, shapes)) == 1
    assert min(shapes.values()) >= 2


def test_tiles_of_the_qr_update_come_with_both_kinds_of_tree(run):
    shapes = shapes_of(run(make_plan("dtpmqrt"), FakeWorkers(), 10)[0])
    tiles = [(m, l, ib) for m, n, k, l, ib in shapes if m == n == k and m % 32 == 0]
    assert any(l == 0 for _, l, _ in tiles)
    assert any(l == m for m, l, _ in tiles)
    assert len({ib for *_, ib in tiles}) > 3


def test_only_valid_shapes_are_asked_for(run):
    @codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [rng.random(n)], valid=_power_of_two)
    def fft(x): ...

    shapes = shapes_of(run(make_plan([fft], max_size=4096), FakeWorkers(), 1)[0])
    assert sorted(shapes) == [(2**power,) for power in range(3, 13)]


def _power_of_two(n):
    return n & (n - 1) == 0


def test_a_seed_repeats_the_design_and_rounds_are_shuffled(run):
    first, again, other = (run(make_plan(seed=seed), FakeWorkers(), 2)[0] for seed in (1, 1, 2))
    assert first == again
    assert shapes_of(first).keys() != shapes_of(other).keys()
    orders = [[s.shape for s in first if s.round == r] for r in (0, 1)]
    assert [shape for shape in orders[0] if shape in orders[1]] != orders[1]


def test_a_kernel_that_reaches_the_target_error_leaves_its_time_to_the_others(run):
    def error(target, timings):
        return 0.01 if target.key.kernel == "dgemm" else 0.2

    plan = make_plan("dgemm,dtrsm", target_error=0.03)
    samples, spent = run(plan, FakeWorkers(), 10, trial_fit=error)
    assert max(s.at_s for s in samples if s.key.kernel == "dgemm") < 4
    assert spent > 9


def test_shapes_that_raise_are_left_out(run):
    def seconds(target, shape):
        if shape[0] % 7 == 0:
            raise ValueError("no sevens")
        return 1e-4

    fake = FakeWorkers(seconds)
    samples, _ = run(make_plan(), fake, 2)
    (failures,) = fake.found.raised.values()
    assert "raised ValueError: no sevens" in failures[0]
    assert len(set(failures)) == len(failures)
    assert len(samples) > 100


def waves(now):
    return math.exp(0.15 * math.sin(3 * now))


def errors_of(run, fake):
    """The samples' raw and corrected times, over the truth."""
    plan = make_plan()
    samples, _ = run(plan, fake, 8)
    raw = fake.frame.raw_s / [plain_seconds(plan.targets[0], s.shape) for s in samples]
    return raw, raw / fake.frame.drift


@pytest.mark.parametrize("sensitivity", [0, 0.3, 0.6, 1, 1.2])
def test_drift_is_taken_out_by_as_much_as_the_kernel_feels_it(run, sensitivity):
    fake = FakeWorkers(noise=0.005, drift=waves)
    fake.sensitivity = sensitivity
    raw, corrected = errors_of(run, fake)
    assert raw.std() > 0.08 * sensitivity
    assert corrected.std() < 0.02
    assert fake.frame.power.iloc[0] == pytest.approx(sensitivity, abs=0.03)
    assert corrected.median() == pytest.approx(raw.quantile(0.15), rel=0.02)  # the baseline speed


@pytest.mark.parametrize(
    ("drift", "slowdown"),
    [
        (waves, lambda fake, worker, target: waves(0.37 * fake.at)),
        (lambda now: 1.4 if math.sin(4e4 * now) > 0.5 else 1, None),
    ],
    ids=["the kernel has a drift of its own too", "the drift changes within a call"],
)
def test_a_reference_that_tells_only_a_part_leaves_less_scatter_than_there_was(
    run, drift, slowdown
):
    raw, corrected = errors_of(run, FakeWorkers(noise=0.005, drift=drift, slowdown=slowdown))
    assert corrected.std() < 0.95 * raw.std()


def test_a_reference_that_is_only_noise_adds_none(run):
    fake = FakeWorkers(noise=0.02)
    fake.reference_noise = 0.2
    raw, corrected = errors_of(run, fake)
    assert corrected.std() < 1.02 * raw.std()


def test_slow_first_calls_of_most_workers_are_discarded(run):
    def slowdown(fake, worker, target):
        cold = worker not in ("cpu0", "cpu1") and fake.calls[worker, target.key] < 12
        return 70e-3 / 190e-6 if cold else 1

    fake = FakeWorkers(lambda target, shape: 190e-6, slowdown=slowdown)
    frame = frame_of(run, make_plan(workers=8), fake, 20)
    assert frame.raw_s.max() == pytest.approx(70e-3)
    assert frame[frame.settled].raw_s.max() == pytest.approx(190e-6)


@pytest.mark.parametrize("workers", [2, 4])
def test_every_worker_is_sampled_and_a_slow_one_is_named(run, workers):
    fake = FakeWorkers(noise=0.02, slowdown=lambda _, worker, target: 1 + 0.3 * (worker == "cpu1"))
    frame = frame_of(run, make_plan(workers=workers), fake, 8)
    assert frame.worker.nunique() == workers
    (warning,) = device_warnings(frame)["cpu"]
    assert warning.text.startswith("cpu1 takes")


def test_equal_steady_workers_bring_no_warning(run):
    frame = frame_of(run, make_plan(workers=4), FakeWorkers(noise=0.05), 5)
    assert device_warnings(frame) == {"cpu": []}


def test_each_shape_gets_three_samples_and_few_get_more(run):
    counts = list(shapes_of(run(make_plan(), FakeWorkers(overhead=4e-4), 4)[0]).values())
    assert min(counts) == 3
    assert np.mean(counts) < 4


def test_time_that_the_samples_will_need_afterwards_is_left(run):
    fake = FakeWorkers()
    end = fake.now + 5
    samples, spent = run(make_plan(), fake, 5, lambda samples, shapes: end - 2e-3 * samples)
    assert spent + 2e-3 * len(samples) == pytest.approx(5, rel=0.03)


def test_there_are_thousands_of_shapes_most_of_them_cheap_and_twice_the_samples_on_two_workers(run):
    one, two = (run(make_plan(workers=n), FakeWorkers(overhead=4e-5), 3)[0] for n in (1, 2))
    shapes = shapes_of(one)
    assert len(shapes) > 2500
    assert np.median([math.prod(shape) for shape in shapes]) < 64**3
    assert sum(min(shape) > 200 for shape in shapes) >= 20
    assert len(two) > 1.7 * len(one)


def test_few_shapes_are_spent_on_the_launch_floor_of_a_gpu(run):
    def seconds(target, shape):
        return 3e-6 + target.work(shape) / 5e13

    def floor_share(kind):
        plan = make_plan(max_size=4096)
        spec = dataclasses.replace(plan.machine.workers[0], kind=kind)
        plan = dataclasses.replace(plan, machine=Machine(workers=(spec,)))
        shapes = shapes_of(run(plan, FakeWorkers(seconds, overhead=1e-4), 1)[0])
        return np.mean([seconds(plan.targets[0], shape) < 4e-6 for shape in shapes])

    assert floor_share("cpu") > 0.6 > 0.45 > floor_share("cuda")


def test_many_workers_ask_no_more_of_the_dispatcher_than_a_few(run):
    def requests(workers):
        fake = FakeWorkers(lambda target, shape: 0.02, overhead=0.0)
        run(make_plan(workers=workers, max_size=64), fake, 10)
        return len(fake.spans) - workers  # each is also started

    assert requests(64) < 1.5 * requests(4)


def _refuse(condition):
    def seconds(target, shape):
        if condition(*shape):
            raise ValueError("not this shape")
        return 1e-5 + 1e-8 * math.prod(shape) ** (3 / len(shape))

    return seconds


@pytest.mark.parametrize(
    ("valid", "raises"),
    [
        (lambda m, n: m > n, lambda m, n: False),
        (lambda m, n: m % 2 == 1, lambda m, n: False),
        (None, lambda m, n: m <= n),
        (None, lambda m, n: m % 16 == 0),
    ],
)
def test_the_budget_is_kept_for_a_slow_kernel_that_takes_no_square(run, valid, raises):
    @codelet(modes=(), dims=("m", "n"), inputs=lambda rng, m, n: [], valid=valid)
    def tall(m, n): ...

    samples, spent = run(make_plan([tall], max_size=4096), FakeWorkers(_refuse(raises)), 10)
    assert spent < 11.5
    assert len(shapes_of(samples)) >= 16


def test_a_kernel_that_raises_at_most_sizes_has_the_others_repeated(run):
    fake = FakeWorkers(_refuse(lambda n: n > 100))
    samples, _ = run(make_plan("dpotrf", max_size=8192), fake, 10)
    assert min(shapes_of(samples).values()) >= 3


@pytest.mark.parametrize("kernel", ["daxpy", "dgemm"])
def test_a_large_cost_of_each_sample_still_leaves_time_for_three(run, kernel):
    samples, _ = run(make_plan(kernel), FakeWorkers(overhead=5e-4), 2)
    assert min(shapes_of(samples).values()) == 3
