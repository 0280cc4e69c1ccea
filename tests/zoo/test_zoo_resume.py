"""The zoo's ``-i``, and the learning curve across run directories."""

import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
from helpers import run_zoo_train
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.zoo.run_directory import ZooRunDirectory

FIRST, SECOND = (Path(f"logs/dueling_ddqn/CartPole-v1_{number}") for number in (1, 2))


class SendSigterm(BaseCallback):
    """Signals at timestep 600, in the first run only."""

    def _on_step(self):
        if self.num_timesteps == self.n_calls == 600:
            signal.raise_signal(signal.SIGTERM)
        return True


def train(*arguments):
    run_zoo_train("CartPole-v1", *arguments)


def load_checkpoint(directory):
    model = DuelingDoubleDQN.load(directory / "checkpoint.zip")
    model.load_replay_buffer(directory / "checkpoint.zip")
    return model


def count_transitions(model):
    return model.replay_buffer.size() * model.n_envs


def read_episodes(directory):
    return ZooRunDirectory.find(directory).read_episodes()


def remove_episode_logs():
    """Leaves the run directories as sb3-dueling 0.1.0 wrote them."""
    for path in Path().rglob("episodes.csv"):
        path.unlink()


def test_resume_finishes_run_stopped_by_sigterm():
    settings = ["learning_starts:400", "batch_size:8", "normalize:True", "train_freq:8", "gradient_steps:1", "n_envs:1"]
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        train("-n", 1200, "--eval-freq", 200, "-params", *settings, f"callback:'{__name__}.SendSigterm'")
    train("-i", FIRST / "checkpoint.zip")
    model = load_checkpoint(SECOND)
    assert (model.num_timesteps, count_transitions(model), model._n_updates) == (1200, 1200, 100)
    # Each run adds the observation of its first reset. The best model's statistics have a lower count.
    assert round(model.normalization.statistics["obs_rms"].count) == 1202


def test_resume_keeps_params_and_env_kwargs_of_run():
    train("-n", 60, "--env-kwargs", "sutton_barto_reward:True", "-params", "gamma:0.5", "n_steps:2", "n_envs:1")
    train("-n", 120, "-i", FIRST / "checkpoint.zip", "-params", "n_steps:4")
    model = load_checkpoint(SECOND)
    assert (model.gamma, model.n_steps) == (0.5, 4)
    assert set(read_episodes(SECOND)["score"]) == {-1}


def test_resume_outside_run_directory_keeps_exploration_and_normalization():
    train("-n", 60, "-params", "n_envs:3", "exploration_fraction:0.5", "exploration_final_eps:0.25", "normalize:True")
    shutil.move(FIRST / "checkpoint.zip", "moved.zip")
    train("-n", 36, "-i", "moved.zip", "--eval-freq", 18)
    model = load_checkpoint(SECOND)
    assert (model.exploration_fraction, model.exploration_steps, model.exploration_rate) == (0.5, None, 0.25)
    assert count_transitions(model) == 96
    assert (SECOND / "CartPole-v1/vecnormalize.pkl").is_file()


@pytest.mark.parametrize(("options", "n_envs", "expected_count"), [([], 3, 96), (["-params", "n_envs:2"], 2, 36)])
def test_resume_keeps_buffer_unless_n_envs_changes(options, n_envs, expected_count):
    train("-n", 60, "--save-replay-buffer", "-params", "n_envs:3")
    train("-n", 36, "-i", FIRST / "CartPole-v1.zip", *options)
    model = load_checkpoint(SECOND)
    assert (model.n_envs, count_transitions(model)) == (n_envs, expected_count)


def test_resume_ignores_buffer_saved_at_later_timestep():
    train("-n", 200, "--save-replay-buffer", "--save-freq", 100, "-params", "n_envs:1", "train_freq:4")
    train("-n", 36, "-i", FIRST / "rl_model_100_steps.zip")
    assert count_transitions(load_checkpoint(SECOND)) == 36


@pytest.mark.parametrize("has_episode_logs", [True, False])
def test_curve_joins_earlier_run_at_resumed_timestep(has_episode_logs):
    train("-n", 400, "--save-freq", 200, "-params", "n_envs:1")
    train("-n", 200, "-i", FIRST / "rl_model_200_steps.zip")
    if not has_episode_logs:
        remove_episode_logs()
    shutil.move("logs", "moved")
    first, second = (Path("moved", *directory.parts[1:]) for directory in (FIRST, SECOND))
    first_lengths, second_lengths = (pd.read_csv(path / "0.monitor.csv", skiprows=1)["l"] for path in (first, second))
    expected = [*(step for step in first_lengths.cumsum() if step <= 200), *(200 + second_lengths.cumsum())]
    episodes = read_episodes(second)
    assert episodes["steps"].tolist() == expected
    assert episodes["seconds"].is_monotonic_increasing


@pytest.mark.parametrize("has_episode_logs", [True, False])
def test_curve_is_not_joined_to_unrelated_run_of_same_name(has_episode_logs):
    train("-n", 200, "--seed", 2, "-params", "n_envs:1")
    train("-n", 200, "-f", "other", "-params", "n_envs:1")
    resumed = Path("other", *FIRST.parts[1:])
    train("-n", 200, "-i", resumed / "checkpoint.zip")
    if not has_episode_logs:
        remove_episode_logs()
    assert read_episodes(SECOND).query("steps <= 200")["score"].tolist() == read_episodes(resumed)["score"].tolist()
    assert read_episodes(FIRST)["score"].tolist() != read_episodes(resumed)["score"].tolist()


def test_model_copied_into_run_directory_does_not_inherit_from_it():
    train("-n", 200, "-params", "n_envs:1", "gamma:0.5", "normalize:True")
    train("-n", 200, "-f", "other", "-params", "n_envs:1")
    shutil.copy(Path("other", *FIRST.parts[1:], "checkpoint.zip"), FIRST / "copy.zip")
    train("-n", 200, "-i", FIRST / "copy.zip")
    assert read_episodes(SECOND)["steps"].min() > 200
    model = load_checkpoint(SECOND)
    assert model.gamma != 0.5
    assert model.normalization is None


def test_curve_ignores_incomplete_last_line():
    train("-n", 200, "-params", "n_envs:1")
    expected = read_episodes(FIRST)
    with (FIRST / "episodes.csv").open("a") as stream:
        stream.write("230,1.5,3")
    assert read_episodes(FIRST).equals(expected)
