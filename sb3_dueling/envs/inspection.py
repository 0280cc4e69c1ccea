"""Reads properties of an env through its wrappers, and requires no method that SB3's ``DQN`` does not call."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
from ale_py.env import AtariEnv
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, unwrap_vec_wrapper

_SCREEN_WIDTH, _MIN_SCREEN_HEIGHT = 160, 210


def has_attribute(env: VecEnv, name: str) -> bool:
    """Whether every sub-env has the attribute ``name``. False for a ``VecEnv`` that cannot be inspected."""
    try:
        base_env = getattr(env, "unwrapped", env)
        # The default has_attr calls get_attr, whose AttributeError would end the worker process.
        if hasattr(base_env, "remotes") and type(base_env).has_attr is VecEnv.has_attr:
            return False
        # An adapter whose get_attr is a stub reports every attribute.
        return bool(env.has_attr(name)) and not env.has_attr("_undefined_attribute")
    except Exception:  # Third-party adapters raise AttributeError, NotImplementedError, TypeError and others.
        return False


def get_attribute(env: VecEnv, name: str) -> list | None:
    """Return each sub-env's value of the attribute ``name``, or None if it is missing or cannot be read."""
    try:
        return list(env.get_attr(name)) if has_attribute(env, name) else None
    except Exception:  # As in has_attribute.
        return None


def has_wrapper(env: VecEnv, wrapper_class: type[gym.Wrapper]) -> bool:
    """Whether a sub-env has a wrapper of ``wrapper_class``. False for a ``VecEnv`` that cannot be inspected."""
    try:
        return any(env.env_is_wrapped(wrapper_class))
    except Exception:  # As in has_attribute.
        return False


def iterate_wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    """Yield the wrappers of ``env``, outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def is_atari(env: VecEnv | gym.Env) -> bool:
    """Whether ``env`` runs an Atari game, however it is wrapped."""
    if isinstance(env, gym.Env):
        return isinstance(env.unwrapped, AtariEnv)
    return has_attribute(env, "ale") and has_attribute(env, "get_action_meanings")


def is_atari_id(env_id: str) -> bool:
    """Whether the registered ``env_id``, which may have a ``module:`` prefix, is an Atari game."""
    return "AtariEnv" in str(gym.spec(env_id.rpartition(":")[2]).entry_point)


def is_raw_screen(shape: tuple[int, ...] | None) -> bool:
    """Whether ``shape`` is that of an emulator screen, or of a stack or batch of them. The height varies by game."""
    if shape and shape[-1] in (1, 3):
        shape = shape[:-1]
    return shape is not None and len(shape) >= 2 and shape[-1] == _SCREEN_WIDTH and shape[-2] >= _MIN_SCREEN_HEIGHT


def get_stack_size(env: VecEnv) -> int:
    """Return the number of frames in one observation, or 1 if no wrapper declares it."""
    stacker = unwrap_vec_wrapper(env, VecFrameStack)
    if stacker is not None:
        return stacker.stacked_obs.n_stack
    sizes = get_attribute(env, "stack_size")
    return sizes[0] if sizes and isinstance(sizes[0], int) and sizes[0] > 0 else 1


def get_step_counts(env: VecEnv) -> list[int] | None:
    """Return counters that change whenever a monitored env is stepped, or None if it has none."""
    return get_attribute(env, "total_steps")


def get_base_env(env: VecEnv) -> VecEnv:
    """``env.unwrapped``, also where a third-party wrapper's inner object is no ``VecEnv``."""
    while isinstance(env, VecEnvWrapper):
        env = env.venv
    return env


def get_reset_infos(env: VecEnv) -> list[dict[str, Any]]:
    return list(getattr(get_base_env(env), "reset_infos", ()))


class EnvActivity(NamedTuple):
    """Changes whenever anyone steps or resets an env."""

    step_counts: list[int] | None
    reset_infos: list[dict[str, Any]]

    @classmethod
    def from_env(cls, env: VecEnv) -> EnvActivity:
        return cls(get_step_counts(env), get_reset_infos(env))

    def is_current(self, env: VecEnv) -> bool:
        step_counts, reset_infos = self.from_env(env)
        return step_counts == self.step_counts and [*map(id, reset_infos)] == [*map(id, self.reset_infos)]
