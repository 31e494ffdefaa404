"""Listed values are choices: timed in pairs, fitted without growth, and ranked with ties."""

import itertools
import json
import random

import pandas as pd
import pytest

import perfcal
from perfcal.fit.choices import MOST_CELLS
from perfcal.measure.design import MOST_COMBINATIONS
from perfcal.measure.records import Fault
from perfcal_runtime import InputError, ModelWarning, codelet
from support.fake_workers import FakeWorkers

BLOCKS = (4, 8, 16, 32, 64, 128, 256)
RANGE = {"n": "256:2500", "bs": BLOCKS}


def kernel(dims=("n", "bs"), **declared):
    return codelet(name="mine", modes=(), dims=dims, inputs=lambda rng, **call: [], **declared)(
        lambda **call: None
    )


def valley(bs, bottom=32):
    return (bottom / bs + bs / bottom + 2) / 4


def interference(seed=0):
    """The machine is 20% to 50% slower for a third of the time, in periods of 3 ms to 3 s."""
    rng, ends, factors = random.Random(seed), [0.0], [1.0]

    def slowdown(workers, worker, target):
        ends[0] = ends[0] or workers.at
        while ends[-1] <= workers.at:
            ends.append(ends[-1] + 0.003 * 1000 ** rng.random())
            factors.append(rng.uniform(1.2, 1.5) if rng.random() < 1 / 3 else 1.0)
        return factors[-1]

    return slowdown


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Calibrate a kernel whose time is `truth(**call)`, and give the model and its samples."""

    def run(truth, ranges=RANGE, mine=None, *, budget=20, fault=None, cores=1, **noise):
        workers = FakeWorkers(lambda t, shape: truth(**t.named(shape), **t.flags), **noise)
        workers.fault = fault or workers.fault
        workers.install(monkeypatch)
        model = perfcal.calibrate(
            kernels=[mine or kernel(tuple(ranges))],
            range=ranges,
            workers={"cpu": cores},
            budget=budget,
            out=tmp_path / "model",
            report=False,
            quiet=True,
        )
        return model, pd.read_csv(tmp_path / "model" / "samples.csv")

    return run


def tied(model, **call):
    return [each.call for each in perfcal.predict(model, "mine", call) if each.tied]


def winners(model, **call):
    return [each["bs"] for each in tied(model, **call)]


def test_every_value_is_timed_at_every_size_and_the_rest_goes_to_the_close_ones(tune):
    model, samples = tune(lambda n, bs: 1e-8 * n * n * valley(bs))
    first = samples[samples["round"] == 0]
    assert all(sorted(rows.bs) == list(BLOCKS) for _, rows in first.groupby("n"))
    # The samples of a round follow each other.
    in_order = samples.sort_values("at_s", kind="stable")[["n", "round"]].values.tolist()
    rounds = [key for key, _ in itertools.groupby(in_order)]
    assert len(rounds) == len(set(map(tuple, rounds)))
    assert {256, 512, 1024, 2048, 2500, 2049, 1023} <= set(samples.n)
    counts = samples.bs.value_counts()
    assert counts[32] > 2 * counts[4] == 2 * counts[256]
    for bs in BLOCKS:
        truth = 1e-8 * 1500**2 * valley(bs)
        assert model.predict("mine", n=1500, bs=bs) == pytest.approx(truth, rel=0.02)
    assert winners(model, n=1500) == [32]


@pytest.mark.parametrize(
    ("effect", "best"),
    [
        (valley, [32]),
        (lambda bs: 6 if bs > 64 else 1 + 2 / bs**0.5, [64]),
        (lambda bs: 1 + 8 / bs**0.5, [256]),
        (lambda bs: 0.8 if bs == 8 else 1, [8]),
        (lambda bs: 1, BLOCKS),
    ],
    ids=["valley", "cliff", "falling", "one-good-value", "no-effect"],
)
def test_any_effect_is_found_through_noise_and_interference(tune, effect, best):
    model, _ = tune(lambda n, bs: 3e-9 * n * n * effect(bs), noise=0.02, slowdown=interference())
    for n in 400, 1500:
        found = winners(model, n=n)
        assert found[0] in best
        assert set(best) <= set(found)
        assert max(map(effect, found)) < 1.1 * effect(best[0])


def test_the_best_value_may_change_at_powers_of_two(tune):
    def truth(n, bs):
        return 5e-9 * n * n * (2 * valley(bs, 8) if n % 1024 == 0 else valley(bs, 64))

    model, _ = tune(truth, noise=0.02, slowdown=interference())
    found = [winners(model, n=n)[0] for n in (1000, 1024, 2000, 2047, 2048, 2304)]
    assert found == [64, 8, 64, 64, 8, 64]
    assert model.predict("mine", n=2048, bs=8) > 1.5 * model.predict("mine", n=2047, bs=64)


def test_a_choice_alone_is_predicted_as_it_was_timed(tune):
    model, samples = tune(lambda bs: 0.01 * valley(bs), {"bs": BLOCKS}, budget=5)
    ranked = perfcal.predict(model, "mine", {"bs": BLOCKS})
    assert [each.tied for each in ranked] == [True] + [False] * 6
    for each in ranked:
        assert each.seconds == pytest.approx(0.01 * valley(each.call["bs"]), rel=0.003)
    assert winners(model, bs="4,16,64") in ([16, 64], [64, 16])
    assert samples.bs.value_counts()[32] > 10 * samples.bs.value_counts()[4]
    assert not model.file.entries[0].warnings


def test_listed_sizes_stay_sizes(tune):
    sizes = {"n": (128, 256, 512, 1024), "bs": BLOCKS}
    model, samples = tune(lambda n, bs: 1e-8 * n * n * valley(bs), sizes, budget=5)
    assert model.file.entries[0].choices == {"bs": BLOCKS}
    assert samples[samples.bs == 32].n.value_counts().min() > 5
    assert model.predict("mine", n=700, bs=32) == pytest.approx(1e-8 * 700**2, rel=0.02)


def two_choices(n, bs, way):
    wins = (way == "tiles") == (n > 900)
    return 5e-9 * n * n * valley(bs, 16 if way == "rows" else 64) * (1 if wins else 1.3)


def test_words_are_variants_that_are_compared_in_pairs(tune, tmp_path, cli):
    mine = kernel(flags={"way": ("rows", "columns", "tiles")})
    ranges = RANGE | {"way": "rows,tiles"}
    model, samples = tune(two_choices, ranges, mine, cores=2, noise=0.02)
    assert [entry.variant for entry in model.file.entries] == [{"way": "rows"}, {"way": "tiles"}]
    for _, rows in samples[samples["round"] == 0].groupby("n"):
        assert (len(rows), rows.worker.nunique()) == (14, 1)
    assert tied(model, n=400)[0] == {"n": 400, "bs": 16, "way": "rows"}
    assert tied(model, n=1800)[0] == {"n": 1800, "bs": 64, "way": "tiles"}

    refitted = perfcal.fit_tables(tmp_path / "model" / "samples.csv").model
    before, after = (perfcal.predict(each, "mine", {"n": 1800}) for each in (model, refitted))
    assert [(e.call, e.tied) for e in after] == [(e.call, e.tied) for e in before]

    results = perfcal.validate(model, kernels=[mine], budget=10, quiet=True)
    assert [each.variant["way"] for each in results if each.shapes > 30] == ["rows", "tiles"]
    assert max(each.median_error for each in results) < 0.05

    page = perfcal.write_report(model, out=tmp_path / "report").read_text()
    assert "geometric mean" not in page
    assert "bs=64 way=tiles" in page
    assert "The best way at each timed size" in page
    assert perfcal.plot(model, "choices").get_xlabel() == "bs"
    assert perfcal.plot(model, "rate").get_xlabel() == "n"


def test_a_variant_that_fails_leaves_the_others_to_be_compared(tune):
    def fault(target, shapes):
        return Fault("raised", "no") if target.flags["way"] == "tiles" else None

    mine = kernel(flags={"way": ("rows", "tiles")}, range={"way": ("rows", "tiles")})
    with pytest.warns(ModelWarning, match="no new model of mine .way=tiles"):
        model, _ = tune(two_choices, RANGE, mine, fault=fault, budget=5)
    assert model.file.entries[0].choices == {"bs": BLOCKS}


def test_combinations_that_are_invalid_or_raise_are_left_out(tune):
    def truth(n, bs):
        if bs == 8:
            raise ValueError("too small")
        return 1e-9 * n * n * valley(bs)

    mine = kernel(valid=lambda n, bs: n % bs == 0)
    model, samples = tune(truth, RANGE, mine, budget=5)
    assert (samples.n % samples.bs == 0).all()
    assert "bs=8" in model.file.entries[0].warnings[-1]
    assert winners(model, n=1280) == [32]


def test_a_vast_list_is_thinned_and_each_value_is_still_timed(tune):
    ranges = {"n": "64:128", "a": range(1, 41), "b": range(1, 41)}
    model, samples = tune(lambda n, a, b: 1e-7 * n * valley(a, 9) * valley(b, 20), ranges, budget=9)
    assert samples.groupby(["a", "b"]).ngroups <= MOST_COMBINATIONS
    assert (samples.a.nunique(), samples.b.nunique()) == (40, 40)
    assert len(model.file.entries[0].corrections[-1].centres) <= MOST_CELLS
    best = tied(model, n=100)[0]
    assert valley(best["a"], 9) * valley(best["b"], 20) < 1.03


def test_a_kernel_without_choices_is_timed_at_powers_of_two_and_beside_them(tune):
    _, samples = tune(lambda n: 1e-9 * n * n, {"n": "256:2500"}, budget=5)
    assert {256, 512, 1024, 2048, 2047, 2049} <= set(samples.n)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"way": "rows,spiral"}, "way of mine takes rows, tiles, not 'rows,spiral'"),
        ({"bs": "small,large"}, "Words suit only a flag"),
        ({"n": "64-4096"}, "neither two ends"),
    ],
)
def test_wrong_words_are_refused(tune, ranges, message):
    with pytest.raises(InputError, match=message):
        tune(two_choices, RANGE | ranges, kernel(flags={"way": ("rows", "tiles")}))


def test_a_program_is_tuned_from_the_command_line(cli, tmp_path):
    script = tmp_path / "bench.sh"
    script.write_text(
        't=$(($1 * (64 + $2 * $2 / 16) / $2)); [ "$3" = -O2 ] && t=$((2 * t)); echo time_us=$t'
    )
    out, command = tmp_path / "model", f"sh {script} {{n}} {{bs}} {{level}}"
    ranges = ["--range", "n=500", "--range", "bs=4,16,32,64", "--range", "level=-O2,-O3"]
    options = "--kernels", "mine", "--command", command, "--workers", "cpu=1", "--budget", "1"
    assert cli("calibrate", *options, *ranges, "--no-report", "--out", out).status == 0
    assert "Best: bs=32 level=-O3. The next takes 1.25" in cli("predict", out, "mine", "n=500").out
    call = "predict", out, "mine", "n=500", "level=-O3"
    assert "All 2 tie" in cli(*call, "bs=16,64").out
    ranked = json.loads(cli(*call, "bs=4,16,64", "--json").out)
    assert [each["tied"] for each in ranked] == [True, True, False]
    assert "tied" not in json.loads(cli(*call, "bs=4", "--json").out)[0]
    assert "was not timed with bs=48" in cli(*call, "bs=32,48").err
    checked = json.loads(cli("validate", out, *options, "--json").out)
    assert [each["verdict"] for each in checked] == ["ok", "ok"]


def test_tune_points_to_calibrate_for_a_name_that_is_no_workload(cli):
    result = cli("tune", "transpose")
    assert result.status == 2
    assert "--range bs=16,32,64" in result.err


def test_a_slow_kernels_largest_size_leaves_time_for_others(tune):
    _, samples = tune(lambda n, bs: 3e-10 * n**3 * valley(bs), RANGE | {"n": "256:4096"})
    assert samples.n.nunique() >= 10
