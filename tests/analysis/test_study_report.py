"""A study's page, from result files that the tests write."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import PONG

from sb3_dueling.analysis import pages
from sb3_dueling.analysis.study.plan import plan_jobs
from sb3_dueling.analysis.study.report import write_report


def write_runs(env_ids, variants, get_scores, seeds=(1, 2, 3)):
    """``get_scores(job)`` returns the run's evaluations. A run with one has no curve file."""
    jobs = plan_jobs(env_ids, variants, seeds, 1000, n_episodes=1)
    for job in jobs:
        directory, scores = Path(job.name), get_scores(job)
        (directory / "run/settings").mkdir(parents=True)
        for name in ("args.yml", "config.yml"):
            (directory / "run/settings" / name).write_text("{}")
        (directory / "run/episodes.csv").write_text("steps,seconds,score\n")
        # Each seed has another length, as under a time limit.
        steps = np.arange(1, len(scores) + 1) / len(scores) * 600 * job.seed
        result = {"steps": steps[-1], "scores": scores[-1:], "overestimation": 0, "run": "run"}
        (directory / "result.json").write_text(json.dumps(result))
        if len(scores) > 1:
            curve = pd.DataFrame({"steps": steps, "seconds": steps / 10, "score": scores})
            curve.to_csv(directory / "evaluations.csv", index=False)
    return jobs


@pytest.fixture
def get_context(monkeypatch):
    def get_context(jobs):
        context = {}
        monkeypatch.setattr(pages, "write_page", lambda path, template, **values: context.update(values))
        write_report(Path(), jobs, {}, None)
        return context | {"envs": list(context["envs"])}

    return get_context


def test_curve_ends_at_score_in_table(get_context):
    scores = {1: [1, 10], 2: [3, 20], 3: [60]}
    (env,) = get_context(write_runs(["CartPole-v1"], {"dqn": {}}, lambda job: scores[job.seed]))["envs"]
    by_steps, by_seconds = (plot.lines[0].get_xydata().tolist() for plot in env.evaluation_curves.axes)
    assert by_steps == [[600, 2], [1200, env.rows[0].score.value]] == [[600, 2], [1200, 30]]
    assert [score for _, score in by_seconds] == [2, 30]
    assert env.scores.axes[0].lines[0].get_xdata().tolist() == [10, 20, 60]


def test_settings_are_split_into_shared_and_own(get_context):
    variants = {"dqn": {}, "ddqn": {"policy_kwargs": {"net_arch": [8]}}}
    (env,) = get_context(write_runs(["CartPole-v1"], variants, lambda job: [1], [1]))["envs"]
    assert env.rows[1].settings == {"double_q": "True", "policy_kwargs.net_arch": "[8]"}
    assert env.shared_settings.items() >= {"policy_kwargs.dueling": "False", "n_timesteps": "1000"}.items()


def test_atari_envs_are_aggregated_by_human_normalized_score(get_context):
    references = {PONG: (-20.7, 14.6), "FreewayNoFrameskip-v4": (0, 29.6)}

    def get_scores(job):
        random, human = references[job.env_id]
        is_better = job.variant == "ddqn" and job.env_id == PONG
        return [random, random + (human - random) * (2 if is_better else 0.5)]

    overall = get_context(write_runs(list(references), {"dqn": {}, "ddqn": {}}, get_scores, [1, 2]))["overall"]
    assert overall.is_human_normalized
    assert [estimate.value for estimate in overall.rows["ddqn"].values()] == pytest.approx([1.25, 1.25, 1.25, 0.25])
    assert (overall.improvements["ddqn"]["dqn"].value, overall.improvements["dqn"]["ddqn"].value) == (0.75, 0.25)
    curves, profiles = overall.figure.axes
    assert curves.lines[1].get_ydata() == pytest.approx([0, 1.25])
    assert np.unique(profiles.lines[1].get_ydata()).tolist() == [0, 0.5, 1]


def test_page_of_large_grid_compares_highest_scoring_variants():
    variants = {f"v{index}": {"env_kwargs": {"label": "<i>"}} for index in range(10)}
    jobs = write_runs(["CartPole-v1", "Acrobot-v1"], variants, lambda job: [0, int(job.variant[1:])], [1])
    write_report(Path(), jobs, {}, None)
    page = Path("report.html").read_text()
    assert page.count("the 8 highest-scoring of the 10 variants") == page.count(">1. v2<") == 3
    assert "env_kwargs.label: &#39;&lt;i&gt;&#39;" in page
