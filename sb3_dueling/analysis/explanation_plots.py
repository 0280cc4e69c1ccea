"""The figures of ``explain``'s page."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from sb3_dueling.analysis import pages
from sb3_dueling.analysis.statistics import SMOOTHING_EPISODES, smooth_scores
from sb3_dueling.analysis.values import ValueReport
from sb3_dueling.zoo.run_directory import ZooRunDirectory

_MAX_TRACE_STEPS, _MAX_DEPENDENCE_PLOTS = 600, 3


def plot_learning_curve(directory: ZooRunDirectory, model_step: int) -> Figure | None:
    episodes, evaluations = directory.read_episodes(), directory.read_evaluations()
    if episodes.empty:
        return None
    figure, (plot,) = pages.create_figure((pages.STEPS_LABEL, "Score"))
    steps, scores, color = episodes["steps"], episodes["score"], pages.COLORS[0]
    plot.plot(steps, scores, ".", color=color, alpha=0.25, markeredgewidth=0, rasterized=True, label="training episode")
    plot.plot(steps, smooth_scores(scores), color=color, label=f"mean of {SMOOTHING_EPISODES}")
    if len(evaluations):
        plot.plot(evaluations["steps"], evaluations["score"], "o-", color=pages.COLORS[1], ms=4, label="evaluation")
    plot.axvline(model_step, color="black", linestyle=":", linewidth=1, label="this model")
    plot.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def plot_values(report: ValueReport) -> Figure:
    figure, (trace, scatter) = pages.create_figure(
        ("Step of the first episode", "Value"), ("Return obtained", "Predicted value")
    )
    step_count = min(report.first_episode_length, _MAX_TRACE_STEPS)
    trace.plot(report.predicted[:step_count], color=pages.COLORS[0], label="predicted")
    trace.plot(report.obtained[:step_count], color=pages.COLORS[1], label="obtained")
    trace.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    scatter.plot(
        report.obtained, report.predicted, ".", color=pages.COLORS[0], alpha=0.15, markersize=3, rasterized=True
    )
    scatter.set_aspect("equal", adjustable="datalim")
    mean = float(report.predicted.mean())
    scatter.axline((mean, mean), slope=1, color="black", linewidth=1, label="exact; points above it are overestimates")
    scatter.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def plot_dependence(
    names: Sequence[str], feature_values: np.ndarray, contributions: np.ndarray, y_label: str, color: str
) -> Figure | None:
    """
    The contributions of the most influential features against their values.

    :param feature_values: Of shape ``(steps, features)``, as ``contributions`` is; NaN for a feature that is an array
    """
    importance = np.where(np.isnan(feature_values[0]), 0, np.abs(contributions).mean(0))
    columns = [column for column in np.argsort(-importance)[:_MAX_DEPENDENCE_PLOTS] if importance[column] > 0]
    if not columns:
        return None
    labels = [(textwrap.fill(names[column], 30), y_label if column == columns[0] else "") for column in columns]
    figure, plots = pages.create_figure(*labels, height=2.6)
    for plot, column in zip(plots, columns, strict=True):
        plot.axhline(0, color="black", linewidth=0.5)
        points = feature_values[:, column], contributions[:, column]
        plot.plot(*points, ".", color=color, alpha=0.35, markersize=5, markeredgewidth=0, rasterized=True)
    return figure
