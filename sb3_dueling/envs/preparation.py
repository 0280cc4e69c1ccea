"""Turns the ``env`` argument into the ``VecEnv`` that the model trains on, and validates it."""

import warnings

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dueling.envs.atari import wrap_atari_game
from sb3_dueling.envs.emulator import FRAMESKIP_ATTRIBUTE
from sb3_dueling.envs.frame_stack import use_frame_major_layout
from sb3_dueling.envs.inspection import get_attribute, has_wrapper, is_atari, is_raw_screen

_FRAME_SKIP_WRAPPERS = (MaxAndSkipEnv, gym.wrappers.MaxAndSkipObservation)


def prepare_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """Wrap ``env`` as the model trains on it, or raise ``ValueError``. It is idempotent."""
    env = maybe_make_env(env, verbose)
    if isinstance(env, gym.Env) and is_atari(env) and is_raw_screen(env.observation_space.shape):
        env = wrap_atari_game(env)
    env = DQN._wrap_env(env, verbose, monitor_wrapper)
    _check_action_space(env.action_space)
    _check_normalization_order(env)
    if is_atari(env):
        _check_atari(env)
    use_frame_major_layout(env)
    return env


def _check_action_space(action_space: spaces.Space) -> None:
    if not isinstance(action_space, spaces.Discrete):
        raise ValueError(
            f"DuelingDoubleDQN requires Discrete actions, got {action_space}. Wrap the env so that one integer "
            "identifies each action, or use SAC (Box) or PPO (Box, MultiDiscrete)."
        )


def _check_normalization_order(env: VecEnv) -> None:
    normalizer = unwrap_vec_normalize(env)
    if normalizer is not None and normalizer.norm_obs and normalizer.observation_space != env.observation_space:
        raise ValueError(
            "A wrapper such as VecFrameStack or VecTransposeImage changes the observations after VecNormalize, so "
            "replayed observations cannot be normalized. Apply VecNormalize last, or pass it norm_obs=False."
        )


def _check_atari(env: VecEnv) -> None:
    shape = env.observation_space.shape or ()
    if is_raw_screen(shape):
        raise ValueError(
            f"This VecEnv returns raw Atari screens of shape {shape}, without the preprocessing that DQN requires. "
            "Build it with sb3_dueling.make_atari."
        )
    game_skips = any(frameskip != 1 for frameskip in get_attribute(env, FRAMESKIP_ATTRIBUTE) or ())
    if game_skips and any(has_wrapper(env, wrapper_class) for wrapper_class in _FRAME_SKIP_WRAPPERS):
        warnings.warn(
            "Frames are skipped twice, by the game and by its wrapper, so the agent acts too rarely to learn well. "
            "Use sb3_dueling.make_atari, or a NoFrameskip id.",
            stacklevel=2,
        )
    elif len(shape) == 2 or (len(shape) == 3 and shape[0] == 1):
        warnings.warn(
            "An observation is one grayscale frame with no stack, so the agent cannot observe motion. "
            "Use sb3_dueling.make_atari, or add VecFrameStack(env, 4).",
            stacklevel=2,
        )
