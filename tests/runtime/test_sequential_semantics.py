"""Random programs give exactly what running their tasks in order gives."""

import numpy as np
import pytest

from perfcal_runtime import RW, R, Runtime, TaskError
from perfcal_runtime.policies import POLICIES
from support.gpu_double import fake_gpus
from support.programs import copy, fail, fill, swap, xpay

TILE, GRID = 8, (2, 4)
TILE_BYTES = TILE * TILE * 8


class InOrder:
    """The meaning of a program: its tiles, and which of them a failure has reached."""

    def __init__(self, matrix):
        self.matrix = matrix
        self.bad_writer, self.bad_reader, self.undefined = set(), set(), set()

    def tile(self, at):
        return self.matrix[tuple(slice(i * TILE, (i + 1) * TILE) for i in at)]

    def run(self, kernel, places, args):
        """Whether the task succeeds."""
        written = {at for at, mode in zip(places, kernel.modes, strict=False) if mode.writes}
        cancelled = bool(self.bad_writer & set(places) or self.bad_reader & written)
        if cancelled or kernel is fail:
            self.bad_writer |= written
            self.bad_reader |= set(places) - written
            self.undefined |= set() if cancelled else written
            return False
        spare = [np.empty((TILE, TILE))] if kernel is swap else []
        kernel(*map(self.tile, places), *spare, **args)
        return True


def random_task(rng, devices, failure_rate):
    kernel = (
        fail if rng.random() < failure_rate else [xpay, xpay, copy, fill, swap][rng.integers(5)]
    )
    places = [tuple(map(int, rng.integers(GRID))) for _ in kernel.modes[:2]]
    args = {xpay: {"alpha": float(rng.choice([-1, 1]))}, fill: {"value": rng.integers(9) / 1}}
    on = devices[rng.integers(len(devices))] if rng.random() < 0.5 else None
    return kernel, places, args.get(kernel, {}), on


def check_random_program(seed, failure_rate=0.0, **options):
    rng = np.random.default_rng(seed)
    matrix = rng.integers(-4, 5, np.multiply(GRID, TILE)).astype(float, order="CF"[seed % 2])
    expected, outcomes = InOrder(matrix.copy()), []
    with Runtime(window=int(rng.choice([3, 50, 1000])), **options) as rt:
        whole, spare = rt.register(matrix), rt.register(shape=(TILE, TILE))
        tiles = rt.partition(whole, TILE)
        for _ in range(120):
            kernel, places, args, on = random_task(rng, list(rt.workers), failure_rate)
            handles = [tiles[at] for at in places] + [spare] * (kernel is swap)
            task = rt.submit(kernel, *handles, args=args, priority=int(rng.integers(4)), on=on)
            outcomes.append((task, expected.run(kernel, places, args)))
            interlude = rng.integers(40) if not failure_rate else None
            if interlude in (0, 1):
                array = rt.acquire(tiles[places[0]], (R, RW)[interlude])
                np.testing.assert_array_equal(array, expected.tile(places[0]))
                if interlude:
                    array += 1
                    expected.tile(places[0])[...] += 1
                rt.release(tiles[places[0]])
            elif interlude == 2:
                rt.join(whole)
                tiles = rt.partition(whole, TILE)
            elif interlude == 3:
                rt.wait(write_back=False)
            elif interlude == 4:
                rt.wait()
                matrix *= -1
                expected.matrix *= -1
        if expected.undefined:
            with pytest.raises(TaskError, match="on purpose"):
                rt.wait()
    assert [task.failure is None for task, _ in outcomes] == [ran for _, ran in outcomes]
    for at in set(np.ndindex(GRID)) - expected.undefined:
        np.testing.assert_array_equal(InOrder(matrix).tile(at), expected.tile(at))
    return rt.statistics()


@pytest.mark.parametrize("failure_rate", [0, 0.02])
@pytest.mark.parametrize("policy", POLICIES)
def test_on_cores(policy, failure_rate):
    for seed in range(6):
        check_random_program(seed, failure_rate, policy=policy, workers={"cpu": 2})


@pytest.mark.parametrize("failure_rate", [0, 0.02])
@pytest.mark.parametrize("policy", POLICIES)
def test_on_two_gpus_that_hold_half_of_the_data(policy, failure_rate):
    for seed in range(4):
        with fake_gpus(2, memory_bytes=4 * TILE_BYTES) as gpus:
            workers = {"cpu": 1, "cuda": 2}
            run = check_random_program(seed, failure_rate, policy=policy, workers=workers)
            assert run.tasks["cuda"] or failure_rate
            assert gpus.allocated() == 0


@pytest.mark.parametrize("policy", POLICIES)
def test_on_a_gpu(gpu, policy):
    assert check_random_program(7, policy=policy, workers={"cpu": 1, "cuda": 1}).bytes_moved
