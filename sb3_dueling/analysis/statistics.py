"""The statistics that rliable defines, with stratified bootstrap intervals, and curve smoothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from sb3_dueling.analysis.formatting import format_number

SMOOTHING_EPISODES = 10

#: Reduces the axis given as ``axis``
type Statistic = Callable[..., np.ndarray]


class Estimate(NamedTuple):
    """A point estimate and its 95% interval, which is NaN for a single sample."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if np.isnan(self.low):
            return format_number(self.value)
        value, low, high = (format_number(number, max(map(abs, self))) for number in self)
        return f"{value} [{low}, {high}]"


def compute_interquartile_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    return stats.trim_mean(values, 0.25, axis=axis)


def _drop_missing(values: ArrayLike) -> np.ndarray:
    array = np.asarray(values, float)
    return array[~np.isnan(array)]


def _bootstrap(strata: Sequence[ArrayLike], statistic: Callable[[Sequence[np.ndarray]], np.ndarray]) -> Estimate:
    """A percentile bootstrap that resamples each stratum separately. ``statistic`` reduces their last axes."""
    samples = [values for values in map(_drop_missing, strata) if len(values)]
    if not samples:
        return Estimate(np.nan, np.nan, np.nan)
    if min(map(len, samples)) < 2:
        return Estimate(float(statistic(samples)), np.nan, np.nan)
    interval = stats.bootstrap(
        samples, lambda *groups, axis: statistic(groups), n_resamples=2000, axis=-1, method="percentile", rng=0
    ).confidence_interval
    return Estimate(float(statistic(samples)), float(interval.low), float(interval.high))


def compute_estimate(strata: Sequence[ArrayLike], statistic: Statistic = compute_interquartile_mean) -> Estimate:
    """The statistic of the samples of all strata (all envs) together."""
    return _bootstrap(strata, lambda groups: statistic(np.concatenate(groups, axis=-1), axis=-1))


def compute_estimate_of_means(strata: Sequence[ArrayLike], statistic: Statistic = np.mean) -> Estimate:
    """The statistic of each stratum's mean, so that an env with more runs has no more weight."""
    return _bootstrap(strata, lambda groups: statistic([group.mean(-1) for group in groups], axis=0))


def compute_optimality_gap(strata: Sequence[ArrayLike]) -> Estimate:
    """The mean amount by which normalized scores are below 1."""
    return compute_estimate_of_means([np.maximum(1 - _drop_missing(scores), 0) for scores in strata])


def compute_performance_profile(strata: Sequence[ArrayLike], thresholds: Sequence[float]) -> list[Estimate]:
    """The fraction of runs that score above each threshold, averaged over the strata."""
    samples = [_drop_missing(scores) for scores in strata]
    return [compute_estimate_of_means([scores > threshold for scores in samples]) for threshold in thresholds]


def compute_probability_of_improvement(strata: Sequence[ArrayLike], baseline_strata: Sequence[ArrayLike]) -> Estimate:
    """
    The probability that a run scores above a baseline run of the same stratum, averaged over the strata.

    A tie counts as one half, so for one stratum it is the Mann-Whitney U over the number of pairs.
    """

    def compute_probability(groups: Sequence[np.ndarray]) -> np.ndarray:
        signs = [
            np.sign(scores[..., :, None] - baseline[..., None, :]).mean((-2, -1))
            for scores, baseline in zip(groups[::2], groups[1::2], strict=True)
        ]
        return (np.mean(signs, axis=0) + 1) / 2

    pairs = zip(map(_drop_missing, strata), map(_drop_missing, baseline_strata), strict=True)
    return _bootstrap([group for pair in pairs if all(map(len, pair)) for group in pair], compute_probability)


def smooth_scores(scores: pd.Series) -> pd.Series:
    return scores.rolling(SMOOTHING_EPISODES, min_periods=1).mean()
