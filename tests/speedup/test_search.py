"""The search and its statistics, on made-up programs and a made-up machine with interference."""

import math
import random
import statistics

import pytest

from perfcal.speedup.search import (
    BudgetSpentError,
    SettingSearch,
    TooSlowError,
    paired_gain,
)
from perfcal.speedup.settings import LibraryChoice, SettingSpace, ThreadPool

SEEDS = range(200)
#: A sweep needs this many runs of each setting for a median that interference does not move.
SWEEP_RUNS = 5


class NoisyMachine:
    """For a third of the time it is 20% to 50% slower, in periods of 20 ms to 5 s."""

    def __init__(self, seconds_of, seed, budget=math.inf):
        self.seconds_of, self.budget, self.rng = seconds_of, budget, random.Random(seed)
        self.now = self.spell_end = 0.0
        self.runs = []

    def seconds_left(self):
        return self.budget - self.now

    def time(self, setting, limit=math.inf):
        self.runs.append(setting)
        start, work = self.now, self.seconds_of(setting) * self.rng.lognormvariate(0, 0.02)
        end = min(start + limit, self.budget)
        while work > 1e-9:
            if self.now >= end:
                raise TooSlowError("too slow") if end < self.budget else BudgetSpentError
            if self.now >= self.spell_end:
                self.slowdown = self.rng.uniform(1.2, 1.5) if self.rng.random() < 1 / 3 else 1
                self.spell_end = self.now + 0.02 * 250 ** self.rng.random()
            step = min(work * self.slowdown, self.spell_end - self.now, end - self.now)
            self.now, work = self.now + step, work - step / self.slowdown
        return self.now - start


@pytest.fixture(scope="module")
def space():
    def library(name, variable, default):
        pool = ThreadPool(variable, default, {f"{name}_SPIN": "1"})
        return LibraryChoice(
            name, name, name, {} if name == "own" else {"LD_PRELOAD": name}, (pool,)
        )

    libraries = [library(name, f"{name}_THREADS", 4) for name in ("own", "a", "b", "c", "d")]
    return SettingSpace(libraries, threads=4, cores=4, openmp_spin={"OPENMP_SPIN": "1"})


def made_up_program(seed):
    """A quarter of a second outside BLAS. Libraries differ in speed and in scaling."""
    rng = random.Random(-seed)
    speeds = {name: rng.lognormvariate(0, 0.5) for name in ("own", "a", "b", "c", "d")}
    scaling = rng.uniform(-0.3, 0.7)
    powers = {name: scaling + rng.gauss(0, 0.1) for name in speeds}
    spinning = rng.choice([0.95, 1, 1, 1.3, 3])

    def seconds(setting):
        (threads, short_spin), _, library, _ = setting.factors
        blas = speeds[library.name] / threads ** powers[library.name]
        return 0.25 + blas * (1 if short_spin or threads == 1 else spinning)

    return seconds


def search(space, machine):
    found = SettingSearch(space, machine, machine.time(space.baseline))
    found.explore()
    confirmation = found.confirm()
    return found, confirmation if confirmation and confirmation.gain.is_real else None


@pytest.fixture(scope="module")
def searches(space):
    machines = [NoisyMachine(made_up_program(seed), seed) for seed in SEEDS]
    return [(machine, search(space, machine)[1], len(machine.runs)) for machine in machines]


def test_a_gain_is_seldom_claimed_where_there_is_none(space):
    claims = [search(space, NoisyMachine(lambda _: 1.0, seed))[1] for seed in SEEDS]
    assert sum(map(bool, claims)) <= len(SEEDS) / 20


def test_the_advice_is_near_the_best_from_a_third_of_the_runs_of_a_sweep(space, searches):
    everything, near = space.all_settings(), 0
    for machine, confirmation, runs in searches:
        advised = machine.seconds_of(confirmation.setting if confirmation else space.baseline)
        near += advised <= 1.05 * min(map(machine.seconds_of, everything))
        assert runs <= SWEEP_RUNS * len(everything) / 3
    assert near >= 0.9 * len(searches)


def test_the_interval_holds_the_gain_of_a_rerun(space, searches):
    held = []
    for machine, found, _ in searches:
        if found:
            again = [
                (machine.time(space.baseline), machine.time(found.setting)) for _ in found.pairs
            ]
            held.append(found.gain.low <= paired_gain(again).speedup <= found.gain.high)
    assert len(held) > len(searches) / 2
    assert statistics.fmean(held) >= 0.9


def test_of_equally_fast_settings_that_with_the_fewest_variables_wins(space):
    def seconds(setting):
        return 1.0 if setting.factors.library.name == "b" else 2.0

    advice = [search(space, NoisyMachine(seconds, seed))[1] for seed in range(40)]
    assert sum(each.setting.variables == (("LD_PRELOAD", "b"),) for each in advice) >= 30


def test_losers_run_twice_and_a_hanging_setting_is_ended(space):
    def seconds(setting):
        return {"a": math.inf, "b": 1.9}.get(setting.factors.library.name, 1.0)

    machine = NoisyMachine(seconds, 0)
    found, _ = search(space, machine)
    for setting, each in found.tried.items():
        if setting.factors.library.name in "ab":
            assert machine.runs.count(setting) == 2
        if setting.factors.library.name == "a":
            assert str(each.rejected) == "too slow"
    assert machine.now < 2 * len(machine.runs)


@pytest.mark.parametrize("first", [1.9, 100])
def test_one_slow_run_does_not_reject_a_library(space, first):
    def seconds(setting):
        if setting.factors.library.name != "b":
            return 1.0
        return (
            first if [each.factors.library.name for each in machine.runs].count("b") == 1 else 0.4
        )

    machine = NoisyMachine(seconds, 0)
    assert search(space, machine)[1].setting.factors.library.name == "b"


def test_long_runs_try_the_likeliest_settings_and_the_stated_budget_does_for_all(space):
    found, _ = search(space, machine := NoisyMachine(lambda _: 100.0, 0, 1000))
    assert [each.variables for each in machine.runs[1:3]] == [
        (("own_THREADS", "1"),),
        (("LD_PRELOAD", "a"),),
    ]
    assert found.untried
    budget = found.runs_needed * found.baseline.seconds
    assert not search(space, NoisyMachine(lambda _: 100.0, 0, budget))[0].untried


def test_a_winner_that_fails_in_its_fresh_runs_gives_way_to_the_next(space):
    machine = NoisyMachine(lambda s: {"a": 1.0, "b": 2.0}.get(s.factors.library.name, 4.0), 0)
    found = SettingSearch(space, machine, 4.0)
    found.explore()
    working = machine.seconds_of
    machine.seconds_of = lambda s: math.inf if s.factors.library.name == "a" else working(s)
    assert found.confirm().setting.factors.library.name == "b"


@pytest.mark.parametrize("budget", [6, 12, 30])
def test_a_short_budget_keeps_time_for_confirming(space, budget):
    def seconds(setting):
        return 0.25 if setting.factors.threading.blas_threads == 1 else 1.0

    for seed in range(20):
        machine = NoisyMachine(seconds, seed, budget)
        assert search(space, machine)[1].setting.factors.threading.blas_threads == 1


def test_one_disturbed_run_does_not_move_the_gain():
    gain = paired_gain([(2.0, 1.0)] * 4 + [(2.0, 1.9)])
    assert gain.speedup == pytest.approx(2)
    assert 1.7 < gain.low < 2 < gain.high < 2.35


def test_one_pair_shows_only_a_gain_that_no_interference_explains():
    assert not paired_gain([(1.45, 1.0)]).is_real
    assert paired_gain([(3.0, 1.0)]).is_real
