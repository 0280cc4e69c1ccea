import gymnasium as gym
import numpy as np
import pytest
from helpers import PONG, CounterEnv, make_model
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecExtractDictObs, VecFrameStack, VecNormalize

from sb3_dueling import DuelingDoubleDQN, make_atari
from sb3_dueling.envs.description import describe_env

PLAIN = {"env_id": "CartPole-v1", "env_kwargs": {}, "frame_stack": 1, "atari_preprocessing": None, "wrappers": []}
ATARI_SETTINGS = {
    "noop_max": 7,
    "frame_skip": 3,
    "screen_size": 64,
    "terminal_on_life_loss": False,
    "clip_reward": True,
    "action_repeat_probability": 0.0,
}


def test_description_is_saved_with_model():
    env_kwargs = {"sutton_barto_reward": True, "max_episode_steps": 9}
    env = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", env_kwargs=env_kwargs), 2))
    make_model(env=env).save("model")
    DuelingDoubleDQN.load("model").save("model")
    assert DuelingDoubleDQN.load("model").env_description == PLAIN | {"env_kwargs": env_kwargs, "frame_stack": 2}


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: make_atari(PONG, frame_stack=2, wrapper_kwargs=ATARI_SETTINGS),
        lambda: make_atari(PONG, frame_stack=2, wrapper_kwargs=ATARI_SETTINGS, batched=True),
        lambda: VecFrameStack(make_atari_env(PONG, wrapper_kwargs=ATARI_SETTINGS), 2),
    ],
    ids=["make_atari", "batched", "SB3"],
)
def test_atari_preprocessing_is_described_alike_for_every_implementation(make_env):
    expected = ATARI_SETTINGS | {"life_loss_penalty": 0}
    assert describe_env(make_env()) == PLAIN | {"env_id": PONG, "frame_stack": 2, "atari_preprocessing": expected}


@pytest.mark.parametrize("batched", [False, True])
def test_life_loss_penalty_is_described(batched):
    env = make_atari(PONG, batched=batched, wrapper_kwargs={"life_loss_penalty": 2})
    assert describe_env(env)["atari_preprocessing"]["life_loss_penalty"] == 2


def test_unknown_wrappers_and_arguments_are_named():
    def wrap(env):
        return gym.wrappers.TransformObservation(
            env, lambda state: {"x": state}, gym.spaces.Dict(x=env.observation_space)
        )

    env = make_vec_env(
        "FrozenLake-v1", env_kwargs={"desc": np.array([list("SF"), list("FG")], "c")}, wrapper_class=wrap
    )
    expected = ["VecExtractDictObs", "TransformObservation", "env_kwargs['desc']"]
    assert describe_env(VecExtractDictObs(env, "x"))["wrappers"] == expected


def test_env_without_id_is_described():
    assert describe_env(make_vec_env(CounterEnv)) == PLAIN | {"env_id": None}


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_subprocess_env_is_described():
    env = make_vec_env("CartPole-v1", vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    assert describe_env(env) == PLAIN
    env.close()
