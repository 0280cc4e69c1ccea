"""The figures of a study's page. Each takes the runs of each variant, and the color of each variant to draw."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sb3_dueling.analysis import pages
from sb3_dueling.analysis.statistics import Estimate, compute_estimate, compute_performance_profile
from sb3_dueling.analysis.study.results import group_by_env

type RunsByVariant = Mapping[str, pd.DataFrame]
type Colors = Mapping[str, str]

_SECONDS_LABEL = "Training seconds"
_TRAINING_CURVE_POINTS, _PROFILE_POINTS = 40, 41
_LEGEND_WIDTH, _LABEL_WIDTH = 100, 48


def _draw_band(plot: Axes, x: np.ndarray, estimates: Sequence[Estimate], color: str, **style: str) -> None:
    center, low, high = np.array(estimates).T
    plot.plot(x, center, color=color, markersize=3, **style)  # type: ignore[arg-type]
    plot.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)


def _add_legend(figure: Figure) -> Figure:
    lines, labels = figure.axes[0].get_legend_handles_labels()
    if labels:
        column_count = min(max(_LEGEND_WIDTH // (max(map(len, labels)) + 8), 1), 4)
        labels = [textwrap.fill(label, _LEGEND_WIDTH) for label in labels]
        figure.legend(lines, labels, frameon=False, loc="outside upper center", ncols=column_count)
        figure.set_figheight(figure.get_figheight() + 0.2 * (len(labels) // column_count))
    return figure


def aggregate_evaluations(runs: pd.DataFrame, column: str = "evaluation_curve") -> tuple[np.ndarray, list[Estimate]]:
    """
    Fractions of a run's steps, and the interquartile mean of the runs' evaluations at each.

    A time limit gives each run another length. Aligned by fraction, the last point is always of the final scores.
    """

    def get_fractions(curve: pd.DataFrame) -> np.ndarray:
        return (curve["steps"] / curve["steps"].iloc[-1]).to_numpy()

    # The latest start among the curves, so that no point lacks a run that has one
    curves = [curve for curve in runs[column] if len(curve) > 1] or list(runs[column])
    fractions = max(map(get_fractions, curves), key=lambda values: values[0])
    strata = [
        np.array([np.interp(fractions, get_fractions(curve), curve["score"], left=np.nan) for curve in env_curves])
        for env_curves in group_by_env(runs, column)
    ]
    return fractions, [compute_estimate([scores[:, index] for scores in strata]) for index in range(len(fractions))]


def plot_evaluations(runs: RunsByVariant, colors: Colors) -> Figure:
    figure, plots = pages.create_figure((pages.STEPS_LABEL, "Evaluation score"), (_SECONDS_LABEL, "Evaluation score"))
    for variant, color in colors.items():
        curves = runs[variant]["evaluation_curve"]
        fractions, estimates = aggregate_evaluations(runs[variant])
        for plot, column in zip(plots, ("steps", "seconds"), strict=True):
            positions = [
                np.interp(fractions * curve["steps"].iloc[-1], [0, *curve["steps"]], [0, *curve[column]])
                for curve in curves
            ]
            _draw_band(plot, np.mean(positions, axis=0), estimates, color, marker="o", label=variant)
    for plot in plots:
        plot.set_xlim(left=0)
    return _add_legend(figure)


def plot_training(runs: RunsByVariant, colors: Colors, threshold: float | None) -> Figure:
    figure, plots = pages.create_figure((pages.STEPS_LABEL, "Training score"), (_SECONDS_LABEL, "Training score"))
    for variant, color in colors.items():
        curves = [curve for curve in runs[variant]["training_curve"] if len(curve)]
        for plot, column in zip(plots if curves else (), ("steps", "seconds"), strict=False):
            start, end = max(curve[column].min() for curve in curves), min(curve[column].max() for curve in curves)
            grid = np.linspace(start, end, _TRAINING_CURVE_POINTS)
            scores = np.array([np.interp(grid, np.sort(curve[column]), curve["score"]) for curve in curves])
            _draw_band(plot, grid, [compute_estimate([point]) for point in scores.T], color, label=variant)
    for plot in plots if threshold is not None else ():
        # A threshold far from the curves would flatten them, so it does not extend the axis.
        plot.set_ylim(plot.get_ylim())
        plot.axhline(threshold or 0, color="gray", linestyle=":", linewidth=1)
    return _add_legend(figure)


def plot_scores(runs: RunsByVariant, colors: Colors) -> Figure:
    """A row for every variant, with a point for each seed."""
    labels = [textwrap.fill(variant, _LABEL_WIDTH) for variant in runs]
    row_height = 0.16 * (2 + max(label.count("\n") for label in labels))
    figure, (plot,) = pages.create_figure(("Final score", ""), height=0.7 + row_height * len(runs))
    for row, (variant, variant_runs) in enumerate(runs.items()):
        scores, color = variant_runs["score"], colors.get(variant, "#667788")
        value, low, high = compute_estimate([scores])
        plot.barh(row, high - low, 0.7, low, color=color, alpha=0.2)
        plot.vlines(value, row - 0.35, row + 0.35, color=color, linewidth=2)
        # Spread vertically, so that equal scores stay visible.
        offsets = np.linspace(-0.3, 0.3, len(scores) + 2)[1:-1]
        plot.plot(scores, row + offsets, "o", color=color, markersize=6, markeredgecolor="white", markeredgewidth=0.5)
    plot.use_sticky_edges = False
    plot.set_yticks(range(len(runs)), labels)
    plot.set_ylim(len(runs) - 0.5, -0.5)
    plot.grid(False, axis="y")
    return figure


def plot_overall(runs: RunsByVariant, colors: Colors, scale_name: str) -> Figure:
    """The evaluation curves over all envs, and the performance profiles. The runs have normalized columns."""
    figure, (curves, profiles) = pages.create_figure(
        ("Fraction of each run's steps", scale_name), (f"{scale_name} τ", "Fraction of runs above τ")
    )
    scores = pd.concat([runs[variant]["normalized_score"] for variant in colors])
    margin = 0.03 * (scores.max() - scores.min() or 1)
    thresholds = np.linspace(scores.min() - margin, scores.max() + margin, _PROFILE_POINTS)
    for variant, color in colors.items():
        fractions, estimates = aggregate_evaluations(runs[variant], "normalized_curve")
        _draw_band(curves, fractions, estimates, color, marker="o", label=variant)
        profile = compute_performance_profile(group_by_env(runs[variant], "normalized_score"), list(thresholds))
        _draw_band(profiles, thresholds, profile, color)
    curves.set_xlim(left=0)
    curves.xaxis.set_major_formatter(PercentFormatter(1))
    return _add_legend(figure)
