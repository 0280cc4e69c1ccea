"""The training and evaluation envs that the zoo builds for ``dueling_ddqn``."""

from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from helpers import PONG, CounterEnv, run_zoo_script, run_zoo_train
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dueling.envs.batched_atari import BatchedAtariVecEnv
from sb3_dueling.zoo.evaluation import EpisodeQuota
from sb3_dueling.zoo.run_directory import ZooRunDirectory

SHORT_EPISODES = ["--env-kwargs", "max_num_frames_per_episode:200"]


class Recorder(BaseCallback):
    """Keeps the last run's envs, and the timestep at which each of its episodes ended."""

    latest: ClassVar[Recorder]

    def _on_training_start(self):
        Recorder.latest, self.episode_ends = self, []
        self.eval_env = next((c.eval_env for c in self.locals["callback"].callbacks if type(c) is EvalCallback), None)

    def _on_step(self):
        self.episode_ends += [self.num_timesteps for info in self.locals["infos"] if "episode" in info]
        return True


class ConstantAgent:
    def predict(self, observations, **kwargs):
        return np.zeros(len(observations), int), None


def train(env_id, *arguments, params=()):
    run_zoo_train(env_id, *arguments, "-params", f"callback:'{__name__}.Recorder'", *params)
    return Recorder.latest


def find_run_directory():
    return ZooRunDirectory.find(next(Path("logs/dueling_ddqn").iterdir()))


@pytest.fixture
def counter_env_id(monkeypatch):
    monkeypatch.setitem(gym.registry, "Counter-v0", gym.envs.registration.EnvSpec("Counter-v0", CounterEnv))
    return "Counter-v0"


@pytest.mark.parametrize(
    ("options", "episode_count", "expected_env_count"),
    [([], 5, 5), (["--eval-episodes", 50], 50, 10), (["--n-eval-envs", 1], 5, 1), (["--n-eval-envs=2"], 5, 2)],
)
def test_evaluation_has_one_env_per_episode_by_default(options, episode_count, expected_env_count):
    recorder = train("CartPole-v1", "-n", 16, "--eval-freq", 8, *options)
    assert recorder.eval_env.num_envs == expected_env_count
    assert np.load(find_run_directory().path / "evaluations.npz")["results"].shape == (2, episode_count)


@pytest.mark.parametrize(("n_envs", "expected_env_count"), [(1, 1), (2, 5)])
def test_custom_env_is_replicated_only_if_training_replicates_it(n_envs, expected_env_count, counter_env_id):
    recorder = train(counter_env_id, "-n", 8, "--eval-freq", 8, params=[f"n_envs:{n_envs}"])
    assert recorder.eval_env.num_envs == expected_env_count


@pytest.mark.parametrize(
    ("options", "expected_steps"), [([], [12, 24]), (["--eval-freq", 8], [8, 16, 24]), (["--eval-freq=25000"], [])]
)
def test_eval_freq_of_recipe_applies_unless_command_gives_one(options, expected_steps):
    command = ["--algo", "dueling_ddqn", "--env", "CartPole-v1", "-n", 24, *options]
    run_zoo_script("train", *command, "-params", "eval_freq:12")
    path = find_run_directory().path / "evaluations.npz"
    assert (np.load(path)["timesteps"].tolist() if path.exists() else []) == expected_steps


def test_invalid_eval_freq_raises():
    with pytest.raises(ValueError, match="eval_freq must be an integer, got 'often'"):
        train("CartPole-v1", params=["eval_freq:'often'"])


def test_evaluation_env_gets_env_kwargs_of_recipe(counter_env_id):
    train(counter_env_id, "-n", 8, "--eval-freq", 8, params=["env_kwargs:{'length':3}"])
    assert set(np.load(find_run_directory().path / "evaluations.npz")["ep_lengths"].flat) == {3}


def test_episode_quota_steps_each_env_for_its_episodes_only():
    envs = [CounterEnv(length=2), CounterEnv(length=9)]
    vec_env = make_vec_env(iter(envs).__next__, 2, wrapper_class=lambda env: EpisodeQuota(env, 2))
    for evaluation_count in (1, 2):
        _, lengths = evaluate_policy(ConstantAgent(), vec_env, 4, return_episode_rewards=True)
        assert lengths == [2, 2, 9, 9]
        assert [len(env.actions) for env in envs] == [4 * evaluation_count, 18 * evaluation_count]


@pytest.mark.parametrize("batched", [False, True])
def test_curve_counts_agent_steps_on_game_with_lives(batched):
    recorder = train("BreakoutNoFrameskip-v4", "-n", 800, params=["n_envs:2", f"batched:{batched}"])
    directory = find_run_directory()
    assert directory.read_episodes()["steps"].tolist() == recorder.episode_ends != []
    monitor_scores = [pd.read_csv(directory.path / f"{index}.monitor.csv", skiprows=1)["r"] for index in (0, 1)]
    assert sorted(directory.read_episodes()["score"]) == sorted(pd.concat(monitor_scores))
    (directory.path / "episodes.csv").unlink()
    assert directory.read_episodes()["steps"].max() <= 800


@pytest.mark.parametrize("params", [[], ["normalize:{'norm_obs':False}"]])
def test_batched_key_applies_to_training_env_only(params):
    options = ["-n", 8, "--eval-freq", 8, "--eval-episodes", 2, *SHORT_EPISODES]
    recorder = train(PONG, *options, params=["n_envs:2", "batched:True", *params])
    assert isinstance(recorder.training_env.unwrapped, BatchedAtariVecEnv)
    assert type(recorder.eval_env.unwrapped) is type(find_run_directory().make_env(0).unwrapped) is DummyVecEnv
    assert recorder.training_env.observation_space.shape == recorder.eval_env.observation_space.shape == (4, 84, 84)


def test_batched_recipe_uses_standard_wrappers_for_unsupported_option(capsys):
    recipe = "{policy: CnnPolicy, n_timesteps: 4, batched: true, frame_stack: 4, buffer_size: 100, env_wrapper: %s}"
    Path("custom.yml").write_text("atari: " + recipe % "sb3_dueling.AtariPreprocessing")
    recorder = train(PONG, "-conf", "custom.yml", "--env-kwargs", "difficulty:1")
    assert type(recorder.training_env.unwrapped) is DummyVecEnv
    assert "standard Atari wrappers: batched=True does not support difficulty" in capsys.readouterr().out


def test_explicit_batched_raises_where_unsupported():
    with pytest.raises(ValueError, match="batched=True requires"):
        train("CartPole-v1", params=["batched:True"])
