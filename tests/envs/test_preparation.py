import gymnasium as gym
import numpy as np
import pytest
from helpers import PONG
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_dueling import DuelingDoubleDQN, make_atari
from sb3_dueling.envs.preparation import prepare_env


class StepPenalty(gym.RewardWrapper):
    def reward(self, reward):
        return reward - 0.01


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: PONG,
        lambda: gym.make("ALE/Pong-v5", obs_type="grayscale"),
        lambda: VecFrameStack(make_atari_env(PONG), 4),
        lambda: make_atari(PONG, batched=True),
    ],
    ids=["id", "grayscale_game", "sb3_wrappers", "batched"],
)
def test_model_trains_on_atari_env(make_env):
    model = DuelingDoubleDQN("CnnPolicy", make_env(), buffer_size=100, learning_starts=8, batch_size=4).learn(16)
    assert (model.observation_space.shape, model._n_updates) == ((4, 84, 84), 2)


@pytest.mark.parametrize("make_env", [lambda: PONG, lambda: VecFrameStack(make_atari_env(PONG), 4)])
def test_atari_observations_are_contiguous(make_env):
    env = prepare_env(make_env())
    assert env.reset().flags.c_contiguous and env.step([0])[0].flags.c_contiguous


def test_prepare_env_is_idempotent():
    env = prepare_env(PONG)
    assert prepare_env(env) is env


def test_game_keeps_its_frameskip_and_step_limit_for_each_model():
    game = gym.make(PONG, frameskip=2, max_episode_steps=5)
    for _ in range(2):
        env = prepare_env(game)
        env.reset()
        infos = [env.step([0])[3][0] for _ in range(5)]
        assert set(np.diff([info["frame_number"] for info in infos])) == {2}
        assert [info["TimeLimit.truncated"] for info in infos] == [False] * 4 + [True]


def test_logged_score_is_unclipped_and_spans_lives():
    game = gym.wrappers.RecordEpisodeStatistics(gym.make("SpaceInvadersNoFrameskip-v4"), stats_key="reference")
    env = prepare_env(Monitor(game))
    env.seed(0), env.reset()
    clipped_return, done_count, info = 0, 0, {}
    while "episode" not in info:
        _, (reward,), (done,), (info,) = env.step([1])
        clipped_return, done_count = clipped_return + reward, done_count + done
    assert info["episode"]["r"] == game.return_queue[0] > clipped_return > 0
    assert done_count == 3


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (MaxAndSkipEnv, "MaxAndSkipEnv"),
        (StepPenalty, "StepPenalty"),
        (lambda game: gym.wrappers.FrameStackObservation(game, 4), "FrameStackObservation"),
        (lambda game: gym.wrappers.GrayscaleObservation(game, keep_dim=True), "GrayscaleObservation"),
    ],
)
def test_wrapper_on_raw_screens_raises_and_is_named(wrap, name):
    with pytest.raises(ValueError, match=name):
        prepare_env(wrap(gym.make(PONG)))


def test_ram_observations_are_not_preprocessed():
    assert prepare_env(gym.make("ALE/Pong-v5", obs_type="ram")).observation_space.shape == (128,)


@pytest.mark.parametrize("observation_type", ["rgb", "grayscale"])
def test_vec_env_of_raw_screens_raises(observation_type):
    with pytest.raises(ValueError, match="make_atari"):
        prepare_env(make_vec_env(PONG, env_kwargs={"obs_type": observation_type}))


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: VecFrameStack(make_atari_env("ALE/Pong-v5"), 4), "skipped twice"),
        (lambda: make_atari_env(PONG), "no stack"),
    ],
)
def test_misconfigured_atari_vec_env_warns_once(make_env, message):
    with pytest.warns(UserWarning, match=message) as records:
        prepare_env(make_env())
    assert len(records) == 1


def test_continuous_actions_raise():
    with pytest.raises(ValueError, match="Discrete"):
        prepare_env("Pendulum-v1")


def test_frame_stack_above_vec_normalize_raises():
    with pytest.raises(ValueError, match="Apply VecNormalize last"):
        prepare_env(VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2))
