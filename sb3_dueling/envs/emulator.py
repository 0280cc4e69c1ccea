"""Reads and overrides what ale-py and Gymnasium keep private: the frame skip, observation type and time limit."""

import sys

import gymnasium as gym
from ale_py.env import AtariEnv
from gymnasium import wrappers
from stable_baselines3.common.monitor import Monitor

from sb3_dueling.envs.inspection import iterate_wrappers

FRAMESKIP_ATTRIBUTE = "_frameskip"
NO_LIMIT = sys.maxsize

# These read no observation, change no action or reward, and call the env's step once.
_PASSIVE_WRAPPERS = (
    gym.Wrapper,
    Monitor,
    wrappers.HumanRendering,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
)

Frameskip = int | tuple[int, int]


def swap_game_settings(game: AtariEnv, frameskip: Frameskip, observation_type: str) -> tuple[Frameskip, str]:
    """Set the frame skip and the observation type of ``game``, and return the previous ones."""
    settings = vars(game)
    previous = settings[FRAMESKIP_ATTRIBUTE], settings["_obs_type"]
    settings[FRAMESKIP_ATTRIBUTE], settings["_obs_type"] = frameskip, observation_type
    return previous


def get_game_settings(game: AtariEnv) -> tuple[Frameskip, str]:
    """Return the frame skip and the observation type of ``game``."""
    settings = swap_game_settings(game, 1, "ram")
    swap_game_settings(game, *settings)
    return settings


def _get_time_limit_classes() -> tuple[type[wrappers.TimeLimit], ...]:
    """Importing the zoo replaces Gymnasium's class with a subclass, and an env may have either."""
    return tuple(cls for cls in wrappers.TimeLimit.__mro__ if cls.__name__.endswith("TimeLimit"))


def get_passive_wrapper_classes() -> tuple[type[gym.Wrapper], ...]:
    return *_PASSIVE_WRAPPERS, *_get_time_limit_classes()


def swap_time_limit(wrapper: wrappers.TimeLimit, step_count: int, from_now: bool = False) -> int:
    """Set the limit of ``wrapper``, counted from the episode's start or ``from_now``, and return the previous one."""
    previous = wrapper._max_episode_steps
    wrapper._max_episode_steps = step_count + ((wrapper._elapsed_steps or 0) if from_now else 0)
    return previous


def get_time_limits(env: gym.Env) -> dict[wrappers.TimeLimit, int]:
    """Return each ``TimeLimit`` of ``env`` with its ``max_episode_steps``."""
    limits = {}
    for wrapper in iterate_wrappers(env):
        if isinstance(wrapper, _get_time_limit_classes()):
            limits[wrapper] = swap_time_limit(wrapper, NO_LIMIT)
            swap_time_limit(wrapper, limits[wrapper])
    return limits


def find_active_wrappers(env: gym.Env) -> list[str]:
    """Return the class names of the wrappers that may read screens, or change the actions, rewards or timing."""
    passive_methods = {(wrapper_class.step, wrapper_class.reset) for wrapper_class in get_passive_wrapper_classes()}
    wrapper_classes = [type(wrapper) for wrapper in iterate_wrappers(env)]
    return [cls.__name__ for cls in wrapper_classes if (cls.step, cls.reset) not in passive_methods]
