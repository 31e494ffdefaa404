import sys

import msgspec
import numpy as np
import pandas as pd
import pytest

import perfcal
from perfcal.fit.entries import fit_entries
from perfcal.fit.summaries import summarise
from perfcal_runtime.codelets import RW, codelet
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import load_model
from perfcal_runtime.models.formula import describe, parse_monomial
from support.timings import errors, fitted, gemm_law, model_of, random_shapes, timed

UNSEEN = random_shapes(300, seed=99)


def wavy(m, n, k):
    return gemm_law(m, n, k) * np.exp(0.2 * np.sin(1.5 * np.log(m)) * np.cos(np.log(k)))


def test_spurious_terms_do_not_survive_and_skinny_shapes_stay_accurate():
    true = {parse_monomial(text) for text in ("m*n*k", "m*n", "1")}
    skinny = {"m": np.array([1e5, 2, 4000]), "n": np.array([2, 1e5, 4]), "k": np.array([9, 9, 1e5])}
    clean = 0
    for seed in range(10):
        samples = timed(gemm_law, random_shapes(80, seed=seed), noise=0.05, seed=seed)
        (entry,) = fit_entries(samples)
        clean += {term.factors for term in entry.terms} == true and not entry.corrections
        assert errors(model_of(entry), gemm_law, skinny).max() < 0.1
    assert clean >= 9


def test_exact_times_give_back_their_law():
    (entry,) = fit_entries(timed(gemm_law, random_shapes(40), rounds=1, noise=0))
    assert describe(entry) == "5e-11*m*n*k + 1e-09*m*n + 4e-07"
    assert entry.noise_floor is None


def test_padding_is_found():
    def padded(m, n, k):
        return 5e-11 * (m + -m % 16) * n * k + 4e-7

    model = fitted(timed(padded, random_shapes(80)))
    assert "pad(m,16)" in describe(model.file.entries[0])
    assert errors(model, padded, UNSEEN).max() < 0.03


def test_trees_follow_a_change_of_algorithm_and_fade_outside_the_range():
    def switching(m, n, k):
        return gemm_law(m, n, k) * np.where(m * n * k > 10**6, 1.4, 1) * (1 + 0.2 * (n % 8 > 0))

    model = fitted(timed(switching, random_shapes(1500)))
    (entry,) = model.file.entries
    assert len(entry.terms) <= 8
    assert np.quantile(errors(model, switching, UNSEEN), 0.9) < 0.04
    far = dict.fromkeys("mnk", 10**7)
    bare = model_of(msgspec.structs.replace(entry, boosting=None))
    assert model.predict("dgemm", **far) == pytest.approx(bare.predict("dgemm", **far), rel=1e-3)
    singly = [model.predict("dgemm", m=m, n=33, k=2000) for m in range(1, 50)]
    assert singly == pytest.approx(model.predict("dgemm", m=np.arange(1, 50), n=33, k=2000))


def test_held_out_error_sets_the_number_of_trees_whatever_the_device():
    def entry(noise, device="cpu", **options):
        samples = timed(wavy, random_shapes(510), rounds=1, noise=noise, device=device)
        return fit_entries(samples, **options)[0]

    noisy = entry(0.1)
    assert msgspec.structs.replace(entry(0.1, "cuda"), device="cpu") == noisy
    assert len(noisy.boosting.trees) <= 50
    assert len(entry(0.001).boosting.trees) >= 100
    assert len(entry(0.001, compact=True).boosting.trees) <= 510 // 12


def test_a_table_of_300_shapes_is_offered_block_terms():
    def padded(m, n, k):
        return 5e-11 * (m + -m % 16) * n * k + 4e-7

    assert errors(fitted(timed(padded, random_shapes(300))), padded, UNSEEN).max() < 0.03


def test_only_a_small_table_needs_scikit_learn(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.gaussian_process", None)
    assert fit_entries(timed(wavy, random_shapes(200)), compact=True)[0].boosting
    with pytest.raises(ImportError):
        fit_entries(timed(wavy, random_shapes(50)))


def test_short_and_long_calls_each_have_their_interval():
    def noisy(shapes, seed):
        samples = timed(gemm_law, shapes, noise=0, rounds=3)
        deviation = np.where(samples.time_s < 1e-5, 0.2, 0.02)
        return samples.assign(
            time_s=samples.time_s * np.random.default_rng(seed).lognormal(0, deviation)
        )

    model = fitted(noisy(random_shapes(3000), 0))
    fresh = noisy(random_shapes(3000, seed=1), 1)
    found = model.estimate("dgemm", m=fresh.m, n=fresh.n, k=fresh.k)
    inside = fresh.time_s.between(found.low, found.high)
    assert 0.85 <= inside[found.seconds < 1e-5].mean() <= 0.95
    assert 0.85 <= inside[found.seconds > 1e-3].mean() <= 0.95


def test_work_that_is_shared_out_needs_no_hint():
    def shared(n, p):
        return 1e-9 * n * n / p + 2e-6 * p + 1e-5

    shapes = random_shapes(60, dims="n", high=4096) | {"p": 1 + np.arange(60) % 16}
    model = fitted(timed(shared, shapes, kernel="own"))
    assert "n^2/p" in describe(model.file.entries[0])
    assert errors(model, shared, {"n": np.array([3000, 20000]), "p": 7}, "own").max() < 0.05


def test_large_tiles_alone_give_no_constant():
    tiles = dict.fromkeys("mnk", np.array([960, 1920, 2880]))
    model = fitted(timed(lambda m, n, k: 5e-11 * m * n * k + 5e-3, tiles, noise=0))
    assert model.predict("dgemm", m=8, n=8, k=8) < 1e-5


def test_two_large_shapes_are_both_met_and_keep_the_leading_term():
    rows = {"m": 1600, "n": [1, 1600], "k": 1600, "time_s": [0.005, 0.18]}
    model = fitted(pd.DataFrame(rows).assign(kernel="dgemm", device="cpu"))
    found = model.predict("dgemm", m=1600, n=np.array([1, 1600]), k=1600)
    assert found == pytest.approx(rows["time_s"], rel=0.02)
    assert model.predict("dgemm", m=8, n=8, k=8) < 1e-6


@pytest.mark.parametrize("kernel", ["dgemm", "my_product"])
def test_two_shapes_of_nearly_one_size_give_no_second_term(kernel):
    rows = dict.fromkeys("mnk", (4000, 5000)) | {"time_s": (3.1, 5.0)}
    model = fitted(pd.DataFrame(rows).assign(kernel=kernel, device="cpu"))
    assert model.predict(kernel, m=1600, n=1600, k=1600) == pytest.approx(0.18, rel=0.1)


def test_one_batch_size_is_shared_among_its_products():
    samples = timed(
        lambda **dims: 32 * (gemm_law(**dims) - 4e-7) + 4e-7, random_shapes(40), batch=32
    )
    found = fitted(samples).estimate("dgemm", m=300, n=200, k=100)
    assert found.seconds == pytest.approx(gemm_law(300, 200, 100), rel=0.05)
    assert found.extrapolated


def test_each_number_type_has_its_own_peak():
    shapes = random_shapes(9, low=1000, high=9000)
    fast = timed(lambda m, n, k: 2 * m * n * k / 7e14, shapes, kernel="sgemm", device="cuda")
    assert "too high for fp32" in fit_entries(fast)[0].warnings[0]
    assert not fit_entries(fast.assign(dtype="bf16"))[0].warnings


def test_outliers_do_not_bend_the_model():
    samples = timed(gemm_law, random_shapes(100), rounds=1)
    samples.loc[:11, "time_s"] *= [30, 3, 1e-3, 1000] * 3
    model = fitted(samples)
    assert errors(model, gemm_law, UNSEEN).max() < 0.04
    assert model.file.entries[0].peak_flops < 2 / 5e-11 * 1.02


def test_the_correction_removes_what_no_polynomial_follows(tmp_path):
    samples = timed(wavy, random_shapes(120))
    full, plain = fitted(samples), fitted(samples, quick=True)
    assert np.median(errors(full, wavy, UNSEEN)) < np.median(errors(plain, wavy, UNSEEN)) / 2
    (tmp_path / "model.json").write_bytes(msgspec.json.encode(full.file))
    assert load_model(tmp_path).file == full.file


def test_the_stated_error_and_interval_hold_on_fresh_timings():
    inside, stated, found = [], [], []
    for seed in range(4):
        model = fitted(timed(wavy, random_shapes(90, seed=seed), noise=0.04, seed=seed))
        fresh = timed(wavy, UNSEEN, noise=0.04, seed=100 + seed)
        estimate = model.estimate("dgemm", m=fresh.m, n=fresh.n, k=fresh.k)
        inside.append(fresh.time_s.between(estimate.low, estimate.high).mean())
        stated.append(model.file.entries[0].error.median)
        medians = (estimate.seconds / fresh.time_s).groupby([fresh.m, fresh.n, fresh.k]).median()
        found.append((medians - 1).abs().median())
    assert 0.85 <= np.mean(inside) <= 0.95
    assert 0.9 < np.mean(stated) / np.mean(found) < 1.4


def test_the_interval_includes_drift():
    samples = timed(gemm_law, random_shapes(50), noise=0.001)
    (entry,) = fit_entries(samples.assign(raw_s=samples.time_s * (1 + 0.1 * samples["round"])))
    assert entry.interval == pytest.approx((1, 1.3), abs=0.01)


def test_shapes_far_outside_the_range_are_plausible_and_marked():
    model = fitted(timed(gemm_law, random_shapes(60, low=256, high=2048)))
    tiny, tall = model.estimate("dgemm", m=1, n=1, k=1), dict(m=150_000, n=128, k=128)  # noqa: C408
    assert 1e-8 < tiny.seconds < 2e-5
    assert tiny.extrapolated
    assert model.estimate("dgemm", **tall).extrapolated
    assert errors(model, gemm_law, tall) < 0.15
    assert model.predict("dgemm", m=0, n=2048, k=2048) <= tiny.seconds


@pytest.mark.parametrize("tiles", [[960], [320, 960], [320, 640, 960]])
def test_few_shapes_get_a_simpler_model_that_says_so(tiles):
    shapes = dict.fromkeys("mnk", np.array(tiles))
    model = fitted(timed(gemm_law, shapes, noise=0))
    (entry,) = model.file.entries
    assert len({term.coefficient for term in entry.terms}) <= min(2, len(tiles))
    assert "simpler" in entry.warnings[0]
    assert errors(model, gemm_law, dict.fromkeys("mnk", 1920)) < 0.05


def test_a_variant_with_few_samples_borrows_even_from_the_other_side():
    def right(m, n):
        return 1e-10 * m * n * n + 4e-9 * m * n + 1e-6

    def left(m, n):
        return 1.5 * right(n, m)

    many = timed(right, random_shapes(60, dims="mn"), kernel="dtrsm", side="R")
    few = timed(left, random_shapes(3, dims="mn", seed=5), kernel="dtrsm", side="l")
    model = fitted(pd.concat([many, few]))
    assert errors(model, left, random_shapes(99, dims="mn"), "dtrsm", side="L").max() < 0.05


def test_spellings_of_a_flag_are_one_variant():
    samples = timed(gemm_law, random_shapes(10), transa=["t", "T", "C", " c"] * 10, beta=0.5)
    assert [each.variant for each in fit_entries(samples)] == [{"transa": "T", "beta": "1"}]


def test_the_noise_floor_is_the_error_of_a_shapes_median():
    samples = timed(gemm_law, random_shapes(20), noise=0)
    samples["time_s"] *= np.where(samples["round"] % 2, 1.1, 0.9)
    (summary,) = summarise(fit_entries(samples))
    assert (summary.noise, summary.p95_noise) == (summary.noise_floor, summary.p95_noise_floor)
    # The halves differ by 0.2 in the logarithm, and the median of four errs by 0.544 of that.
    assert summary.noise == pytest.approx(np.expm1(0.544 * 0.2), rel=0.01)
    assert "noisy" in summary.warnings[0]
    assert 20 < summary.gflops < 40


def test_an_impossible_rate_is_called_a_launch_time():
    launches = timed(lambda m, n, k: 9e-6 + 0 * m, dict.fromkeys("mnk", np.array([1600])))
    (entry,) = fit_entries(launches.assign(device="cuda"))
    assert "only the launch" in entry.warnings[0]


def test_conditions_are_saved_and_never_pooled():
    samples = timed(gemm_law, random_shapes(10), cache="warm", threads=2.0)
    conditions = fit_entries(samples)[0].conditions
    assert (conditions.cache, conditions.threads, conditions.busy_workers) == ("warm", 2, None)
    with pytest.raises(InputError, match="cache is warm in some and cold in others"):
        fit_entries(pd.concat([samples, samples.assign(cache="cold")]))


def test_a_kernel_with_no_codelet_is_fitted_on_its_whole_number_columns():
    def fft(length):
        return 1e-9 * length * np.log2(1 + length) + 2e-6

    sizes = random_shapes(40, dims=["length"], high=10**6)
    own = timed(fft, sizes, kernel="fft", watts=3.5, note="x")
    model = fitted(pd.concat([own, timed(gemm_law, random_shapes(10))]))
    assert model.file.entries[0].dims == ("length",)
    assert errors(model, fft, {"length": 10**8}, "fft") < 0.05
    assert fit_entries(own.assign(node=3), dims={"fft": ["length"]})[0].dims == ("length",)


def test_a_codelet_brings_its_terms():
    def made(term):
        return codelet(modes=[RW], name="own", dims=["n"], terms=lambda: [term])(print)

    samples = timed(lambda n: 1e-12 * n**4, random_shapes(30, dims="n"), kernel="own", noise=0)
    assert describe(fit_entries(samples, codelets={"own": made("n^4")})[0]) == "1e-12*n^4"
    with pytest.raises(InputError, match="only its dimensions"):
        fit_entries(samples, codelets={"own": made("m")})


@pytest.mark.parametrize("seed", range(30))
def test_any_table_gives_a_model_that_loads_and_is_positive(seed, tmp_path):
    rng = np.random.default_rng(seed)
    kernel, dims = [("dgemm", "m n k"), ("dtpqrt", "m n l ib"), ("own", "a b"), ("own", "")][
        seed % 4
    ]
    rows, high = rng.choice([1, 2, 3, 9, 45]), rng.choice([1, 2, 3, 50, 10**9])
    sizes = {dim: rng.integers(0, high, rows) for dim in dims.split()}
    times = 1e-4 * np.exp(rng.choice([0, 0.1, 4]) * rng.standard_normal(rows))
    model = fitted(pd.DataFrame({"kernel": kernel, "device": "cpu", "time_s": times, **sizes}))
    (tmp_path / "model.json").write_bytes(msgspec.json.encode(model.file))
    found = load_model(tmp_path).estimate(kernel, **sizes)
    assert np.all((found.low > 0) & (found.low <= found.seconds) & np.isfinite(found.high))


@pytest.mark.parametrize(("column", "value"), [("time_s", 0), ("time_s", np.nan), ("m", -4)])
def test_an_impossible_sample_is_refused(column, value):
    samples = timed(gemm_law, random_shapes(10))
    samples.loc[3, column] = value
    with pytest.raises(InputError, match=f"dgemm on cpu: {column} must be"):
        fit_entries(samples)


def test_the_commands_take_a_model_with_or_without_batches(tmp_path, cli):
    samples = timed(gemm_law, random_shapes(12), noise=0)
    for name, batch in (("single", 1), ("batched", 32)):
        table = samples.assign(batch=batch, time_s=samples.time_s * batch)
        perfcal.fit_tables(table, out=tmp_path / name)
    for name, more, calls in (("single", ["batch=4"], 4), ("batched", [], 1)):
        call = ["dgemm", "m=200", "n=200", "k=200", *more, "--json"]
        (result,) = cli("predict", tmp_path / name, *call).json
        assert result["seconds"] == pytest.approx(calls * gemm_law(200, 200, 200), rel=0.05)
        assert result["extrapolated"]
