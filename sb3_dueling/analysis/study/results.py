"""Reads the results and curves of a study's runs into one table."""

import json
from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd

from sb3_dueling.analysis.baselines import get_reference_scores
from sb3_dueling.analysis.statistics import SMOOTHING_EPISODES, smooth_scores
from sb3_dueling.analysis.study.plan import EVALUATIONS_FILE, RESULT_FILE, Job
from sb3_dueling.zoo.episode_log import EPISODE_COLUMNS, get_duration, read_episode_log
from sb3_dueling.zoo.run_directory import ZooRunDirectory

CSV_COLUMNS = [
    *("env", "variant", "seed", "steps", "seconds", "score"),
    *("threshold", "steps_to_threshold", "overestimation", "folder", "error"),
]
_PAGE_COLUMNS = ["job", "training_curve", "evaluation_curve", "unscored_count", "device"]


def _get_default_threshold(env_id: str) -> float | None:
    references = get_reference_scores(env_id)
    return references.human if references else gym.spec(env_id).reward_threshold


def _read_run(run_path: Path, job: Job, threshold: float | None) -> dict[str, object]:
    result = json.loads((run_path / RESULT_FILE).read_bytes())
    directory = ZooRunDirectory.find(run_path / result["run"])
    if directory is None:
        return {"error": f"its zoo run directory is missing: delete {job.name} to run it again"}
    curve, score = directory.read_episodes(), pd.Series(result["scores"], dtype=float).mean()
    curve["score"] = smooth_scores(curve["score"])
    if (run_path / EVALUATIONS_FILE).exists():
        evaluations = read_episode_log(run_path / EVALUATIONS_FILE)
    else:  # sb3-dueling 0.1.0 evaluated only the final model.
        evaluations = pd.DataFrame([[result["steps"], get_duration(curve), score]], columns=EPISODE_COLUMNS)
    full_windows = curve[SMOOTHING_EPISODES - 1 :]
    threshold = _get_default_threshold(job.env_id) if threshold is None else threshold
    has_reached = full_windows["score"] >= (np.inf if threshold is None else threshold)
    return {
        "steps": result["steps"],
        "seconds": curve["seconds"].max(),
        "score": score,
        "threshold": threshold,
        "steps_to_threshold": full_windows["steps"][has_reached].min(),
        "overestimation": result["overestimation"],
        "folder": f"{job.name}/{result['run']}",
        "training_curve": curve,
        "evaluation_curve": evaluations,
        "unscored_count": job.n_episodes - len(result["scores"]),
        "device": result.get("device"),
    }


def read_runs(
    output_directory: Path, jobs: Sequence[Job], failures: dict[str, str], threshold: float | None
) -> pd.DataFrame:
    """A row for each job, with ``CSV_COLUMNS`` and what else the page shows."""
    rows = [
        {"env": job.env_id, "variant": job.variant, "seed": job.seed, "job": job}
        | (
            {"error": failures[job.name]}
            if job.name in failures
            else _read_run(output_directory / job.name, job, threshold)
        )
        for job in jobs
    ]
    return pd.DataFrame(rows, columns=[*CSV_COLUMNS, *_PAGE_COLUMNS])


def group_by_env(runs: pd.DataFrame, column: str) -> list[pd.Series]:
    """The strata of a bootstrap, in the order of the envs' names."""
    return [values for _, values in runs.groupby("env")[column]]
