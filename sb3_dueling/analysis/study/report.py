"""A study's table, plots and page."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sb3_dueling.analysis import pages, statistics
from sb3_dueling.analysis.baselines import get_reference_scores, normalize_by_human
from sb3_dueling.analysis.statistics import Estimate, compute_estimate
from sb3_dueling.analysis.study import plots
from sb3_dueling.analysis.study.plan import Job, get_env_directory_name
from sb3_dueling.analysis.study.results import CSV_COLUMNS, group_by_env, read_runs
from sb3_dueling.analysis.study.settings import Settings, flatten_settings, split_shared_settings
from sb3_dueling.files import atomic_write

#: By variant, and then by the variant that it is compared with
type _Improvements = dict[str, dict[str, Estimate]]


class _VariantSummary(NamedTuple):
    variant: str
    seed_count: int
    score: Estimate
    steps_to_threshold: str
    overestimation: Estimate
    unscored_count: int
    settings: Settings


class _EnvSummary(NamedTuple):
    name: str
    threshold: float | None
    rows: list[_VariantSummary]
    shared_settings: Settings
    improvements: _Improvements
    #: Runs that have only their final evaluation
    single_evaluation_count: int
    evaluation_curves: Figure | None
    training_curves: Figure
    scores: Figure


class _OverallSummary(NamedTuple):
    is_human_normalized: bool
    #: By variant, and then by the statistic's name
    rows: dict[str, dict[str, Estimate]]
    improvements: _Improvements
    figure: Figure


def _group_by_variant(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {str(variant): variant_runs for variant, variant_runs in runs.groupby("variant", sort=False)}


def _assign_colors(scores: Mapping[str, Estimate], variants: list[str]) -> dict[str, str]:
    """A color for each variant to draw: all of them, or the highest-scoring ones if there are too few colors."""
    if len(variants) > len(pages.COLORS):
        ranking = sorted(scores, key=lambda variant: -np.nan_to_num(scores[variant].value, nan=-np.inf))
        variants = [variant for variant in variants if variant in ranking[: len(pages.COLORS)]]
    return {variant: color for variant, color in zip(variants, pages.COLORS, strict=False) if variant in scores}


def _compute_improvements(runs: plots.RunsByVariant, variants: Sequence[str]) -> _Improvements:
    improvements: _Improvements = {variant: {} for variant in variants}
    for first, second in combinations(variants, 2):
        strata = (group_by_env(runs[variant], "score") for variant in (first, second))
        value, low, high = improvements[first][second] = statistics.compute_probability_of_improvement(*strata)
        improvements[second][first] = Estimate(1 - value, 1 - high, 1 - low)
    return improvements


def _format_steps_to_threshold(steps: pd.Series) -> str:
    # A run that never reached the threshold counts as slower than any that did.
    median = np.median(steps.fillna(np.inf))
    return f"{f'{median:,.0f}' if np.isfinite(median) else 'not reached'} ({steps.count()} of {len(steps)} runs)"


def _get_settings(runs: pd.DataFrame) -> Settings:
    devices = " and ".join(sorted(runs["device"].dropna().unique()))
    return flatten_settings(runs["job"].iloc[0]) | ({"device": devices} if devices else {})


def _summarize_env(env_runs: pd.DataFrame, variants: list[str]) -> _EnvSummary:
    runs = _group_by_variant(env_runs)
    shared_settings, settings = split_shared_settings({variant: _get_settings(runs[variant]) for variant in runs})
    rows = [
        _VariantSummary(
            variant,
            len(variant_runs),
            compute_estimate([variant_runs["score"]]),
            _format_steps_to_threshold(variant_runs["steps_to_threshold"].astype(float)),
            compute_estimate([variant_runs["overestimation"]]),
            int(variant_runs["unscored_count"].sum()),
            settings[variant],
        )
        for variant, variant_runs in runs.items()
    ]
    name, threshold = env_runs.iloc[0][["env", "threshold"]]
    threshold = None if pd.isna(threshold) else threshold
    colors = _assign_colors({row.variant: row.score for row in rows}, variants)
    single_evaluation_count = sum(len(curve) == 1 for curve in env_runs["evaluation_curve"])
    return _EnvSummary(
        name,
        threshold,
        rows,
        shared_settings,
        _compute_improvements(runs, list(colors)),
        single_evaluation_count,
        plots.plot_evaluations(runs, colors) if single_evaluation_count < len(env_runs) else None,
        plots.plot_training(runs, colors, threshold),
        plots.plot_scores(runs, colors),
    )


def _normalize_runs(runs: pd.DataFrame, is_human_normalized: bool) -> pd.DataFrame:
    ranges = {env_id: (scores.min(), scores.max()) for env_id, scores in runs.groupby("env")["score"]}
    curves = []
    for env_id, curve in zip(runs["env"], runs["evaluation_curve"], strict=True):
        scores, (low, high) = curve["score"].to_numpy(), ranges[env_id]
        normalized = normalize_by_human(env_id, scores) if is_human_normalized else (scores - low) / (high - low or 1)
        curves.append(curve.assign(score=normalized))
    return runs.assign(
        normalized_curve=pd.Series(curves, runs.index, object),
        normalized_score=[curve["score"].iloc[-1] for curve in curves],
    )


def _summarize_overall(scored_runs: pd.DataFrame, variants: list[str]) -> _OverallSummary | None:
    """Over all envs, for the variants that have a score on each. None if there is nothing to aggregate."""
    env_ids = scored_runs["env"].unique()
    if len(env_ids) < 2 or len(scored_runs) == len(env_ids):
        return None
    is_human_normalized = all(map(get_reference_scores, env_ids))
    runs = _group_by_variant(_normalize_runs(scored_runs, is_human_normalized))
    runs = {variant: runs[variant] for variant in runs if runs[variant]["env"].nunique() == len(env_ids)}
    if not runs:
        return None
    estimators: dict[str, Callable[[list[pd.Series]], Estimate]] = {
        "Interquartile mean": compute_estimate,
        "Median": partial(statistics.compute_estimate_of_means, statistic=np.median),
        "Mean": statistics.compute_estimate_of_means,
        "Optimality gap": statistics.compute_optimality_gap,
    }
    rows = {
        variant: {
            name: estimate(group_by_env(runs[variant], "normalized_score")) for name, estimate in estimators.items()
        }
        for variant in runs
    }
    colors = _assign_colors({variant: row["Interquartile mean"] for variant, row in rows.items()}, variants)
    figure = plots.plot_overall(runs, colors, "Human-normalized score" if is_human_normalized else "Normalized score")
    return _OverallSummary(is_human_normalized, rows, _compute_improvements(runs, list(colors)), figure)


def format_scores(table: pd.DataFrame) -> str:
    """The scores in ``run_study``'s table, as aligned text."""
    rows = [("Env", "Variant", "Seeds", "Score: interquartile mean [95% interval]")]
    for env_id, env_runs in table.groupby("env", sort=False):
        for variant, runs in _group_by_variant(env_runs).items():
            rows.append((str(env_id), variant, str(runs["score"].count()), str(compute_estimate([runs["score"]]))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def write_report(
    output_directory: Path, jobs: Sequence[Job], failures: dict[str, str], threshold: float | None
) -> pd.DataFrame:
    runs = read_runs(output_directory, jobs, failures, threshold)
    table = runs[CSV_COLUMNS]
    with atomic_write(output_directory / "results.csv") as stream:
        table.to_csv(stream, index=False)

    variants, finished = list(runs["variant"].unique()), runs[runs["error"].isna()]
    envs = {name: _summarize_env(env_runs, variants) for name, env_runs in finished.groupby("env", sort=False)}
    for env_id in runs["env"].unique():
        plot_path = output_directory / f"{get_env_directory_name(env_id)}.png"
        if env_id in envs:
            figure = envs[env_id].evaluation_curves or envs[env_id].training_curves
            with atomic_write(plot_path) as stream:
                figure.savefig(stream, format="png")  # type: ignore[arg-type]
        else:
            plot_path.unlink(missing_ok=True)  # It would show the runs of an earlier call.
    pages.write_page(
        output_directory / "report.html",
        "study.html",
        title=f"Study: {output_directory.name}",
        episode_count=jobs[0].n_episodes,
        seed_count=finished.groupby(["env", "variant"]).size().min(),
        smoothing_episodes=statistics.SMOOTHING_EPISODES,
        failures={job.name: error for job, error in zip(jobs, runs["error"], strict=True) if pd.notna(error)},
        overall=_summarize_overall(finished[finished["score"].notna()], variants),
        envs=envs.values(),
    )
    return table
