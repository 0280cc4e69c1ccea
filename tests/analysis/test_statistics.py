import numpy as np
import pytest
from scipy import stats

from sb3_dueling.analysis import statistics
from sb3_dueling.analysis.formatting import format_number
from sb3_dueling.analysis.statistics import Estimate, compute_estimate, compute_probability_of_improvement


def test_interquartile_mean_ignores_outliers():
    assert compute_estimate([[-100, 1, 2, 3, 4, 5, 6, 1000]]).value == 3.5


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *[(0, "0.00"), (-0.001234, "-0.00123"), (1.234, "1.23"), (123.44, "123.4"), (12345, "12,345")],
        *[(-123456789, "-123,456,789"), (1.234e12, "1.23e+12"), (1.234e-7, "1.23e-07"), (np.nan, "–")],
    ],
)
def test_number_is_readable_at_any_scale(value, expected):
    assert format_number(value) == expected


def test_estimate_and_its_interval_have_same_decimals():
    assert str(Estimate(-0.01, -5.21, 104.38)) == "0.0 [-5.2, 104.4]"


def test_bootstrap_resamples_within_each_stratum():
    assert compute_estimate([[0, 0], [1, 1]]) == (0.5, 0.5, 0.5)


def test_bootstrap_interval_matches_normal_approximation():
    samples = np.random.default_rng(0).normal(size=400)
    _, low, high = compute_estimate([samples], np.mean)
    assert high - low == pytest.approx(2 * 1.96 * samples.std() / 20, rel=0.1)


def test_aggregates_give_each_env_equal_weight():
    strata = [[0, 0.5, 1, 0.5], [2, 4], [0, 0.2, np.nan]]
    assert statistics.compute_estimate_of_means(strata).value == pytest.approx((0.5 + 3 + 0.1) / 3)
    assert statistics.compute_estimate_of_means(strata, np.median).value == 0.5
    assert statistics.compute_optimality_gap(strata).value == pytest.approx((0.5 + 0 + 0.9) / 3)


def test_performance_profile_counts_runs_above_threshold():
    profile = statistics.compute_performance_profile([[0, 1, 2, 3], [1, 3, np.nan]], [-1, 1, 2.5, 3])
    assert [point.value for point in profile] == [1, (2 / 4 + 1 / 2) / 2, (1 / 4 + 1 / 2) / 2, 0]


def test_probability_of_improvement_is_mean_of_mann_whitney_statistics():
    rng = np.random.default_rng(0)
    strata, baselines = ([rng.integers(6, size=size) for size in sizes] for sizes in ((5, 9), (7, 4)))
    expected = [stats.mannwhitneyu(x, y).statistic / len(x) / len(y) for x, y in zip(strata, baselines, strict=True)]
    assert compute_probability_of_improvement(strata, baselines).value == pytest.approx(np.mean(expected))


def test_interval_of_probability_of_improvement_matches_null_variance():
    scores = np.arange(40)
    value, low, high = compute_probability_of_improvement([scores], [scores])
    assert value == 0.5
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt((40 + 40 + 1) / (12 * 40 * 40)), rel=0.1)


def test_probability_of_improvement_skips_env_without_scores():
    assert compute_probability_of_improvement([[np.nan], [2, 3]], [[9, 9], [0, 1]]) == (1, 1, 1)
