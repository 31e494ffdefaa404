import numpy as np
import pandas as pd
import pytest

from perfcal.comparison.ratios import assess
from perfcal.comparison.sides import Side, match
from perfcal.samples.series import Series
from perfcal_runtime.models import Model
from perfcal_runtime.models.schema import Exact, Spread
from support.made_up import entry, model_file, samples


def side(*parts):
    """Each part is an entry and its samples."""
    model = Model(model_file([each for each, _ in parts]))
    return Side("side", model, [Series(model, each, rows) for each, rows in parts])


def timed(scale=1.0, kernel="dgemm", **options):
    scaled = entry(kernel, slope=1e-10 * scale, fixed=1e-6 * scale)
    return scaled, samples(scaled, **options)


def changes(old, new):
    return assess("old", match(old, new))


def change(old, new):
    [found] = changes(side(old), side(new))
    return found


def test_an_unchanged_machine_raises_few_false_alarms_and_a_slowdown_is_caught():
    alarms = missed = 0
    for seed in range(100):
        before, after = np.exp(np.random.default_rng(seed).normal(0, 0.02, 2))
        old = side(timed(before, seed=2 * seed, shape_seed=seed))
        options = {"seed": 2 * seed + 1, "shape_seed": seed + seed % 2}  # half share no shapes
        [same] = changes(old, side(timed(after, **options)))
        alarms += same.significant or any(region.significant for region in same.regions)
        if seed < 20:
            [slower] = changes(old, side(timed(1.2 * after, **options)))
            missed += not slower.significant
    assert alarms <= 5
    assert missed == 0


def test_intervals_widen_with_the_number_of_comparisons():
    old, new = timed(), timed(1.08, seed=1)
    assert change(old, new).significant
    others = [timed(kernel=f"mine{n}") for n in range(15)]
    assert not changes(side(old, *others), side(new, *others))[0].significant


def test_a_machine_that_drifts_needs_a_greater_change():
    levels = [0.88, 1.1, 1.0, 0.92, 1.15, 1.0]
    assert change(timed(), timed(1.15, seed=1)).significant
    assert not change(timed(levels=levels), timed(1.15, seed=1)).significant


def test_a_run_among_other_jobs_needs_a_greater_change():
    disturbed = entry(noise_floor=Spread(median=0.065, p95=0.2))
    assert not change((disturbed, samples(disturbed)), timed(0.85, seed=1)).significant
    assert change(timed(), timed(0.85, seed=1)).significant


@pytest.mark.parametrize(
    ("scale", "significant"), [(1.09, False), (0.905, False), (1.12, True), (0.88, True)]
)
def test_without_evidence_on_drift_a_change_under_ten_percent_is_not_significant(
    scale, significant
):
    old, new = ((e, rows.drop(columns=["round", "at_s"])) for e, rows in (timed(), timed(scale)))
    found = change(old, new)
    assert (found.drift_known, found.significant) == (False, significant)
    assert found.ratio == pytest.approx(scale)


@pytest.mark.parametrize("shape_seed", [0, 1])
def test_the_bands_of_the_dimension_that_changed_are_ranked(shape_seed):
    def upgrade(m, n, k):
        return np.where((k >= 16) & (k < 64), 7, np.where(k >= 256, 1.3, 1))

    # No polynomial follows such steps, so the new model's error is large.
    stepped = entry(error=Spread(median=0.2, p95=0.9))
    rows = samples(stepped, seed=1, shape_seed=shape_seed, factor=upgrade)
    first, second, *others = change(timed(), (stepped, rows)).regions
    assert (first.ratio, second.ratio) == pytest.approx((7, 1.3), rel=0.03)
    assert 16 <= first.range["k"][0] < first.range["k"][1] < 64
    assert second.range["k"][0] >= 256
    assert first.verdict == second.verdict == "slower"
    assert [each.significant for each in others] == [False, False]


def test_opposite_changes_that_cancel_are_both_reported():
    found = change(timed(), timed(seed=1, factor=lambda m, n, k: np.where(n < 64, 1.4, 0.78)))
    assert not found.significant
    assert {(round(each.ratio, 1), each.verdict) for each in found.regions} == {
        (1.4, "slower"),
        (0.8, "faster"),
    }


def test_a_change_in_large_calls_is_a_band_of_their_size_and_no_bands_overlap():
    large = timed(seed=1, factor=lambda m, n, k: np.where(m * n * k >= 64**3, 1.5, 1))
    regions = change(timed(), large).regions
    assert regions[0].ratio == pytest.approx(1.5, rel=0.02)
    assert regions[0].range["size"][0] >= 64
    ends = [end for bounds in sorted(each.range["size"] for each in regions) for end in bounds]
    assert ends == sorted(ends)


def test_an_even_change_has_no_regions():
    assert change(timed(), timed(1.5, seed=1)).regions == ()


def test_one_disturbed_shape_is_no_significant_region():
    new, rows = timed(seed=1)
    rows.loc[rows.index % 60 == 7, "time_s"] *= 5
    found = change(timed(), (new, rows))
    assert not found.significant
    assert not any(region.significant for region in found.regions)


def test_only_the_range_that_both_measured_counts():
    wide = entry(sizes=(8, 8192))
    rows = samples(wide, seed=1, factor=lambda m, n, k: np.where(m > 1024, 9, 1))
    found = change(timed(), (wide, rows))
    assert found.range == dict.fromkeys("mnk", (8, 1024))
    assert found.ratio == pytest.approx(1, abs=0.02)


def test_a_model_that_is_off_in_the_common_range_raises_no_alarm():
    def timed_as(model, shape_seed):
        truth = entry(sizes=model.range["m"], fixed=1e-5)
        return model, samples(truth, seed=shape_seed, shape_seed=shape_seed)

    # The wide model lacks the cost of a call, which is all that small shapes take.
    wide = entry(error=Spread(median=0.1, p95=0.9))
    found = change(timed_as(wide, 0), timed_as(entry(sizes=(8, 24), fixed=1e-5, error=None), 1))
    assert found.ratio > 2
    assert not found.significant
    assert not any(region.significant for region in found.regions)


def test_models_without_samples_are_compared_by_their_formulas():
    found = change((entry(), pd.DataFrame()), (entry(slope=2e-10, fixed=2e-6), pd.DataFrame()))
    assert (found.ratio, found.significant, found.shapes) == (pytest.approx(2), True, 0)


@pytest.mark.parametrize(("deviation", "significant"), [(0.01, True), (2.0, False)])
def test_a_single_recorded_time_is_judged_by_its_own_spread(deviation, significant):
    def recorded(seconds):
        exact = (Exact(shape=(960,), seconds=seconds, deviation=deviation, count=16),)
        return entry("dpotrf", sizes=(960, 960), exact=exact, error=None), pd.DataFrame()

    found = change(recorded(1.0), recorded(1.5))
    assert (found.ratio, found.significant) == (pytest.approx(1.5), significant)
