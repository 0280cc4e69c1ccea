"""Builds a monitored, preprocessed and frame-stacked Atari ``VecEnv``, from an id or from a game."""

from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import is_wrapped, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling.envs.atari_preprocessing import DEFAULT_FRAME_STACK, AtariPreprocessing
from sb3_dueling.envs.batched_atari import BatchedAtariVecEnv
from sb3_dueling.envs.emulator import find_active_wrappers
from sb3_dueling.envs.fast_dummy_vec_env import FastDummyVecEnv
from sb3_dueling.envs.frame_stack import GrayscaleFrameStack
from sb3_dueling.envs.inspection import is_raw_screen

__all__ = ["AtariPreprocessing", "is_raw_screen", "make_atari", "wrap_atari_game"]

_preprocess_game = partial(AtariPreprocessing, limit_agent_steps=True)


def make_atari(
    env_id: str,
    n_envs: int = 1,
    seed: int | None = None,
    frame_stack: int = DEFAULT_FRAME_STACK,
    batched: bool = False,
    **kwargs: Any,
) -> VecEnv:
    """
    Make a monitored, preprocessed and frame-stacked Atari ``VecEnv``.

    :param env_id: Any Atari id, such as ``PongNoFrameskip-v4`` or ``ALE/Pong-v5``
    :param n_envs: Number of emulators
    :param seed: Seed of the first emulator; the others count up from it
    :param frame_stack: Frames in one observation
    :param batched: Whether to step the emulators on all cores, in a :class:`BatchedAtariVecEnv`
    :param kwargs: For SB3's ``make_vec_env``, or for :class:`BatchedAtariVecEnv`. ``wrapper_kwargs`` are the arguments
        of :class:`AtariPreprocessing`, and ``env_kwargs`` those of ``gym.make``.
    """
    if batched:
        return BatchedAtariVecEnv(env_id, n_envs, seed, frame_stack, **kwargs)
    kwargs["vec_env_cls"] = kwargs.get("vec_env_cls") or FastDummyVecEnv
    return GrayscaleFrameStack(
        make_vec_env(env_id, n_envs, seed, wrapper_class=_preprocess_game, **kwargs), frame_stack
    )


def wrap_atari_game(env: gym.Env) -> VecEnv:
    """Wrap a game that returns raw screens as ``make_atari`` would, or raise ``ValueError`` if that would alter it."""
    if names := find_active_wrappers(env):
        raise ValueError(
            f"This Atari game returns raw screens through {', '.join(names)}, which the standard preprocessing would "
            "call once per frame. Pass the game without wrappers, or apply them above sb3_dueling.AtariPreprocessing "
            "and add VecFrameStack."
        )
    game = _preprocess_game(env if is_wrapped(env, Monitor) else Monitor(env))
    return GrayscaleFrameStack(FastDummyVecEnv([lambda: game]), DEFAULT_FRAME_STACK)
