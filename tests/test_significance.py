"""The interval of a ratio, against SciPy's own tests and against simulated runs."""

import math

import numpy as np
import pytest
from scipy import stats

from perfcal.significance import RatioInterval, ratio_interval

LOGS = [0.11, 0.15, 0.09, 0.2, 0.13, 0.9, 0.12, 0.16, -0.4, 0.14]


def test_without_a_floor_it_is_students_interval():
    expected = stats.ttest_1samp(LOGS, 0).confidence_interval(0.9)
    found = ratio_interval(LOGS, 0, confidence=0.9)
    assert np.log(found) == pytest.approx([np.mean(LOGS), *expected])


def test_trimming_leaves_out_disturbed_ratios():
    found = ratio_interval(LOGS, 0, trim=0.2)
    assert math.log(found.ratio) == pytest.approx(stats.trim_mean(LOGS, 0.2))
    assert 1.1 < found.low < found.high < 1.19


def test_a_single_ratio_has_the_floor_alone():
    assert np.log(ratio_interval([0.1], 0.05)) == pytest.approx([0.1, 0.002, 0.198], abs=1e-4)


def test_a_floor_that_is_estimated_from_few_values_has_students_quantile():
    assert math.log(ratio_interval([0], 1, freedom=4).high) == pytest.approx(2.776, abs=1e-3)


@pytest.mark.parametrize(("count", "trim"), [(3, 0), (5, 0.2), (15, 0.2), (200, 0)])
def test_it_holds_the_true_ratio_as_often_as_it_says(count, trim):
    rng = np.random.default_rng(0)
    runs = rng.normal(0, 0.02, (2000, 1)) + rng.normal(0, 0.05, (2000, count))
    alarms = np.mean([ratio_interval(each, 0.02, trim=trim).significant for each in runs])
    assert 0.005 < alarms < 0.06


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [
        ((1.15, 1.08, 1.22), "slower"),
        ((0.8, 0.7, 0.9), "faster"),
        ((1.01, 0.97, 1.05), "same"),
        ((1.23, 0.94, 1.60), "undecided"),
        ((0.9, 0.8, 1.01), "undecided"),
    ],
)
def test_the_same_is_told_from_cannot_tell(interval, verdict):
    assert RatioInterval(*interval).verdict(0.1) == verdict
