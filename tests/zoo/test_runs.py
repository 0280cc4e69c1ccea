"""Rebuilding a saved model's env from its description."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import PONG, CounterEnv, make_model
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_dueling.zoo.runs import open_run


def save_model(env, kind="vector"):
    make_model(kind, env=env).save_for_inference("agent.zip")
    return "agent.zip"


def make_clipped_env():
    return gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5)


def make_stacked_cartpole():
    env_kwargs = {"sutton_barto_reward": True, "max_episode_steps": 6}
    return VecFrameStack(make_vec_env("CartPole-v1", seed=3, env_kwargs=env_kwargs), 3)


def make_sb3_pong():
    wrapper_kwargs = {"frame_skip": 2, "screen_size": 42, "noop_max": 5}
    return VecFrameStack(make_atari_env(PONG, seed=3, wrapper_kwargs=wrapper_kwargs), 2)


@pytest.mark.parametrize(("kind", "make_env"), [("vector", make_stacked_cartpole), ("image", make_sb3_pong)])
def test_env_is_rebuilt_from_zip_alone(kind, make_env):
    rebuilt, original = open_run(save_model(make_env(), kind)).make_env(seed=3), make_env()
    rebuilt.reset(), original.reset()
    for _ in range(40):
        (observations, *outcome, _), (expected, *expected_outcome, _) = rebuilt.step([1]), original.step([1])
        np.testing.assert_array_equal(np.moveaxis(observations, 1, -1), expected)
        assert outcome == expected_outcome


def test_wrapper_that_cannot_be_rebuilt_is_named():
    with pytest.raises(ValueError, match="trained on CartPole-v1 with ClipReward, which cannot be rebuilt"):
        open_run(save_model(make_clipped_env())).make_env(seed=0)


def test_explicit_env_without_wrapper_gets_warning(capsys):
    open_run(save_model(make_clipped_env()), "CartPole-v1").make_env(seed=0)
    assert "trained with ClipReward, which this env lacks" in capsys.readouterr().err


def test_env_with_wrapper_is_accepted(monkeypatch):
    monkeypatch.setitem(gym.registry, "Clipped-v0", gym.envs.registration.EnvSpec("Clipped-v0", make_clipped_env))
    by_id, by_object = open_run(save_model(make_clipped_env()), "Clipped-v0"), open_run("agent.zip")
    for run, env in ((by_id, by_id.make_env(seed=0)), (by_object, by_object.use_env(make_clipped_env(), seed=0))):
        env.reset()
        assert (env.step([0])[1].item(), run.missing_wrappers) == (0.5, [])


def test_shape_mismatch_names_missing_wrapper():
    path = save_model(gym.wrappers.TimeAwareObservation(gym.make("CartPole-v1")))
    with pytest.raises(ValueError, match=r"trained on \(5,\).* Training used TimeAwareObservation"):
        open_run(path, "CartPole-v1").make_env(seed=0)


def test_shape_mismatch_names_frame_stack():
    with pytest.raises(ValueError, match="Training had frame_stack=3, and this env has 1"):
        open_run(save_model(make_stacked_cartpole())).use_env(gym.make("CartPole-v1"), seed=0)


def test_unregistered_env_is_named():
    path = save_model(gym.make(gym.envs.registration.EnvSpec("Elsewhere-v0", CounterEnv)))
    with pytest.raises(ValueError, match=r"Elsewhere-v0, which is not registered: .* --gym-packages"):
        open_run(path).make_env(seed=0)


def test_model_without_env_id_requires_env():
    with pytest.raises(ValueError, match="records no env id: name it with --env"):
        open_run(save_model(CounterEnv())).make_env(seed=0)


def test_unsupported_object_is_named():
    with pytest.raises(TypeError, match="got an object of type PPO"):
        open_run(PPO("MlpPolicy", "CartPole-v1", device="cpu"))
