"""One run of a study, in this process."""

import json
import sys
import threading
import time
from contextlib import chdir
from pathlib import Path

import gymnasium as gym
import pandas as pd
import pytest
import torch as th
from helpers import CounterEnv, flatten_weights, make_model
from rl_zoo3 import ALGOS, train

from sb3_dueling.analysis.study import trial
from sb3_dueling.analysis.study.evaluation import Evaluator
from sb3_dueling.analysis.study.plan import plan_jobs
from sb3_dueling.analysis.study.progress import StudyProgress
from sb3_dueling.zoo.run_directory import ZooRunDirectory


@pytest.fixture
def run_trial(monkeypatch):
    # A trial replaces both of these.
    monkeypatch.setattr(sys, "argv", ["trial"])
    monkeypatch.setattr(train, "ExperimentManager", train.ExperimentManager)

    def run_trial(directory, overrides, env_id="CartPole-v1", **options):
        (job,) = plan_jobs([env_id], {"custom": overrides}, [1], 64, n_episodes=2, **options)
        Path(directory).mkdir()
        with chdir(directory):
            trial._train(job, "cpu", threading.Event())
        return json.loads(Path(directory, "result.json").read_text())

    return run_trial


@pytest.mark.parametrize(
    "overrides",
    [{"learning_starts": 16, "normalize": True}, {"algo": "a2c", "n_envs": 2, "normalize": True}],
    ids=["dueling_ddqn", "a2c"],
)
def test_evaluations_do_not_change_run(overrides, run_trial):
    results = [run_trial(str(count), overrides, n_evaluations=count) for count in (1, 4)]
    algorithm = ALGOS[overrides.get("algo", "dueling_ddqn")]
    models = [algorithm.load(next(Path(name).rglob("CartPole-v1.zip")), device="cpu") for name in ("1", "4")]
    assert th.equal(*map(flatten_weights, models))
    assert results[0]["scores"] == results[1]["scores"]
    curve = pd.read_csv("4/evaluations.csv")
    assert (len(curve), curve["score"].iloc[-1]) == (4, sum(results[1]["scores"]) / 2)


def test_evaluations_use_same_seeds_which_training_does_not(run_trial, monkeypatch):
    seeds = []

    class SeedRecorder(CounterEnv):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    monkeypatch.setitem(gym.registry, "Counter-v0", gym.envs.registration.EnvSpec("Counter-v0", SeedRecorder))
    run_trial("run", {}, "Counter-v0", n_evaluations=2)
    assert [seed for seed in seeds if seed is not None] == [1, 10_001, 10_002, 10_001, 10_002]


def test_training_time_and_its_limit_exclude_evaluations(run_trial, monkeypatch):
    skipped_seconds, get_time = [], time.monotonic

    def run_slow_episodes(evaluator):
        skipped_seconds.append(10**6)
        return [1.0], 0.0

    monkeypatch.setattr(time, "monotonic", lambda: get_time() + sum(skipped_seconds))
    monkeypatch.setattr(Evaluator, "_run_episodes", run_slow_episodes)
    assert run_trial("run", {"n_envs": 1}, n_evaluations=4, minutes=10**4)["steps"] == 64
    for path in ("run/evaluations.csv", next(Path("run").rglob("episodes.csv"))):
        assert pd.read_csv(path)["seconds"].max() < 10**6


def test_stopped_study_abandons_evaluations():
    (job,) = plan_jobs(["CartPole-v1"], {"dqn": {}}, [1], 64, n_evaluations=4)
    stop_event = threading.Event()
    stop_event.set()
    directory = ZooRunDirectory(Path(), Path(), {"env": "CartPole-v1"}, {})
    assert make_model().learn(64, Evaluator(job, directory, [], 0, stop_event)).num_timesteps == 64
    assert not Path("evaluations.csv").exists()


def test_progress_counts_steps_of_all_runs(capsys):
    first, second = plan_jobs(["CartPole-v1"], {"dqn": {}}, [1, 2], 1000)
    progress = StudyProgress([first, second], 3, is_visible=True)
    for job, step_count in ((first, 300), (second, 200), (second, 0)):
        progress.set_steps(job.name, step_count)
    progress.finish_run(first.name)
    progress.close()
    assert "2/3 runs" in (last_line := capsys.readouterr().err.split("\r")[-1])
    assert "500/1.30k" in last_line
