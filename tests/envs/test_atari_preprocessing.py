import copy

import gymnasium as gym
import numpy as np
import pytest
from helpers import PONG
from stable_baselines3.common.atari_wrappers import AtariWrapper, MaxAndSkipEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_dueling import AtariPreprocessing
from sb3_dueling.envs.emulator import get_game_settings, swap_game_settings


def count_frames_per_step(env):
    env.reset()
    return set(np.diff([env.step(0)[4]["frame_number"] for _ in range(8)]))


def make_cropped_game(env_id):
    space = gym.spaces.Box(0, 255, (160, 160, 3), np.uint8)
    return gym.wrappers.TransformObservation(gym.make(env_id), lambda screen: screen[34:194], space)


@pytest.mark.parametrize(
    ("make_game", "wrapper_kwargs", "step_count"),
    [
        (lambda: gym.make("BreakoutNoFrameskip-v4"), {}, 300),
        (lambda: gym.make(PONG, max_num_frames_per_episode=301), {"noop_max": 0, "frame_skip": 3}, 120),
        (
            lambda: gym.make("SeaquestNoFrameskip-v4", max_episode_steps=802),
            {"action_repeat_probability": 0.25, "clip_reward": False},
            220,
        ),
        (lambda: gym.make("MsPacmanNoFrameskip-v4", max_episode_steps=90), {"frame_skip": 1, "screen_size": 64}, 100),
        (lambda: make_cropped_game("BreakoutNoFrameskip-v4"), {}, 300),
    ],
    ids=["lives", "frame_limit", "sticky_actions", "no_fire_or_skip", "observation_wrapper"],
)
def test_output_matches_atari_wrapper(make_game, wrapper_kwargs, step_count):
    envs = [
        make_vec_env(make_game, 1, 3, wrapper_class=wrapper_class, wrapper_kwargs=wrapper_kwargs)
        for wrapper_class in (AtariWrapper, AtariPreprocessing)
    ]
    np.testing.assert_equal(*(env.reset() for env in envs))
    episode_count = 0
    for action in np.random.default_rng(0).integers(envs[0].action_space.n, size=(step_count, 1)):
        steps = [env.step(action) for env in envs]
        for *_, (info,) in steps:
            episode_count += info.get("episode", {}).pop("t", None) is not None
        np.testing.assert_equal(*steps)
    assert episode_count > 0


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "wrapper_kwargs", "expected"),
    [
        ("Pong-v4", {}, {}, 4),
        ("ALE/Pong-v5", {}, {}, 4),
        ("ALE/Pong-v5", {"frameskip": 1}, {}, 4),
        ("ALE/Pong-v5", {"frameskip": 2}, {}, 2),
        ("ALE/Pong-v5", {}, {"frame_skip": 3}, 3),
    ],
)
def test_frames_per_step(env_id, env_kwargs, wrapper_kwargs, expected):
    assert count_frames_per_step(AtariPreprocessing(gym.make(env_id, **env_kwargs), **wrapper_kwargs)) == {expected}


def test_deep_copy_keeps_frames_per_step():
    assert count_frames_per_step(copy.deepcopy(AtariPreprocessing(gym.make("ALE/Pong-v5")))) == {4}


def test_wrapped_game_keeps_its_own_settings():
    game = gym.make("ALE/Pong-v5", frameskip=2, max_episode_steps=20)
    count_frames_per_step(AtariPreprocessing(game))
    game.reset()
    steps = [game.step(0) for _ in range(20)]
    assert [step[3] for step in steps] == [False] * 19 + [True]
    assert (steps[-1][0].shape, steps[-1][4]["episode_frame_number"]) == ((210, 160, 3), 40)


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "wrapper_kwargs", "message"),
    [
        ("CartPole-v1", {}, {}, "Atari game"),
        (PONG, {"frameskip": 2}, {"frame_skip": 4}, "frame_skip=4 conflicts .* frameskip=2"),
        (PONG, {"frameskip": (2, 5)}, {}, r"frameskip=\(2, 5\)"),
        (PONG, {}, {"frame_skip": 0}, "frame_skip must be"),
        (PONG, {"obs_type": "ram"}, {}, "obs_type"),
        (PONG, {"continuous": True}, {}, "Discrete"),
        ("ALE/Backgammon-v5", {}, {"action_repeat_probability": 0.1}, "NOOP"),
    ],
)
def test_unsupported_configuration_raises(env_id, env_kwargs, wrapper_kwargs, message):
    with pytest.raises(ValueError, match=message):
        AtariPreprocessing(gym.make(env_id, **env_kwargs), **wrapper_kwargs)


def test_frame_skip_wrapper_beneath_raises():
    with pytest.raises(ValueError, match=r"took 16 frames.*MaxAndSkipEnv"):
        count_frames_per_step(AtariPreprocessing(MaxAndSkipEnv(gym.make(PONG))))


def test_grayscale_game_matches_gymnasium_preprocessing():
    env = AtariPreprocessing(gym.make("FreewayNoFrameskip-v4", obs_type="grayscale"), noop_max=0)
    reference = gym.wrappers.AtariPreprocessing(gym.make("FreewayNoFrameskip-v4"), noop_max=0, grayscale_newaxis=True)
    env.reset(), reference.reset()
    for _ in range(20):
        np.testing.assert_array_equal(env.step(1)[0], reference.step(1)[0])


def test_game_without_noop_action_steps():
    assert count_frames_per_step(AtariPreprocessing(gym.make("ALE/Backgammon-v5"))) == {4}


def test_episode_steps_counts_agent_steps_across_lives():
    env = AtariPreprocessing(Monitor(gym.make("BreakoutNoFrameskip-v4")))
    env.reset(seed=0)
    step_counts = [0]
    while len(step_counts) < 3:
        _, _, terminated, _, info = env.step(1)
        step_counts[-1] += 1
        if "episode" in info:
            step_counts.append(0)
        if terminated:
            env.reset()
    assert env.episode_steps == step_counts[:2]
    assert env.get_wrapper_attr("episode_lengths")[0] > 4 * step_counts[0]


def test_private_game_settings_exist_and_take_effect():
    game = gym.make("ALE/Pong-v5", frameskip=3, obs_type="grayscale").unwrapped
    assert get_game_settings(game) == (3, "grayscale")
    swap_game_settings(game, 2, "ram")
    game.reset()
    observation, *_, info = game.step(0)
    assert (observation.shape, info["episode_frame_number"]) == ((128,), 2)
