"""Describes an env in JSON, so that a saved model can be given the same one again."""

import json
import re
from typing import Any, TypedDict

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
    unwrap_vec_wrapper,
)

from sb3_dueling.envs.batched_atari import BatchedAtariVecEnv
from sb3_dueling.envs.emulator import get_passive_wrapper_classes
from sb3_dueling.envs.inspection import get_attribute, get_base_env, has_attribute

# Either passive, or recorded elsewhere
_KNOWN_VEC_WRAPPERS = (VecCheckNan, VecFrameStack, VecMonitor, VecNormalize, VecTransposeImage, VecVideoRecorder)
_ATARI_WRAPPER_PARTS = {
    *("AtariPreprocessing", "_SkipAndWarp", "AtariWrapper", "MaxAndSkipEnv", "WarpFrame"),
    *("ClipRewardEnv", "FireResetEnv", "EpisodicLifeEnv", "NoopResetEnv", "StickyActionEnv"),
}


class EnvDescription(TypedDict):
    """
    :param env_id: The Gymnasium id, or None for an env that was not made from one
    :param env_kwargs: The arguments of ``gym.make`` that differ from the id's. Empty for subprocess envs.
    :param frame_stack: ``VecFrameStack``'s number of frames, or 1
    :param atari_preprocessing: The arguments of ``AtariPreprocessing`` that reproduce it or ``AtariWrapper``, or None
    :param wrappers: The names of what this description cannot rebuild: other wrappers, and arguments that are not JSON
    """

    env_id: str | None
    env_kwargs: dict[str, Any]
    frame_stack: int
    atari_preprocessing: dict[str, Any] | None
    wrappers: list[str]


def describe_env(env: VecEnv) -> EnvDescription | None:
    """Describe the first sub-env. None for a third-party ``VecEnv`` that cannot be inspected."""
    base_env, spec = get_base_env(env), None
    stacker = unwrap_vec_wrapper(env, VecFrameStack)
    frame_stack = 1 if stacker is None else stacker.stacked_obs.n_stack
    if isinstance(base_env, BatchedAtariVecEnv):
        text, spec = str(base_env.reference_env), base_env.reference_env.spec
        frame_stack *= base_env.get_attr("stack_size", 0)[0]
    elif has_attribute(base_env, "unwrapped"):
        # A subprocess can always send this text, but maybe not the spec.
        (text,) = base_env.env_method("__str__", indices=0)
        spec = base_env.envs[0].spec if isinstance(base_env, DummyVecEnv) else None
    else:
        return None

    # As in "<Monitor<TimeLimit<CartPoleEnv<CartPole-v1>>>>", or "<Monitor<CustomEnv instance>>"
    *names, innermost = re.findall(r"<([^<>]+)", text) or [""]
    env_id = None if innermost.endswith(" instance") or not names else innermost
    names = names[:-1] if env_id else names
    atari_preprocessing = _describe_atari_preprocessing(base_env, names)
    known_names = {cls.__name__ for cls in get_passive_wrapper_classes()}
    known_names |= _ATARI_WRAPPER_PARTS if atari_preprocessing else set()
    env_kwargs = _get_changed_arguments(spec)
    unsupported = [name for name, value in env_kwargs.items() if not _is_json(value)]
    return EnvDescription(
        env_id=env_id,
        env_kwargs={name: value for name, value in env_kwargs.items() if name not in unsupported},
        frame_stack=frame_stack,
        atari_preprocessing=atari_preprocessing,
        wrappers=[
            *_list_unknown_vec_wrappers(env),
            *(name for name in names if name not in known_names),
            *map(format_argument_name, unsupported),
        ],
    )


def format_argument_name(name: str) -> str:
    """How ``wrappers`` lists an argument of the env."""
    return f"env_kwargs[{name!r}]"


def _list_unknown_vec_wrappers(env: VecEnv) -> list[str]:
    if not isinstance(env, VecEnvWrapper):
        return []
    return [type(env).__name__] * (not isinstance(env, _KNOWN_VEC_WRAPPERS)) + _list_unknown_vec_wrappers(env.venv)


def _describe_atari_preprocessing(env: VecEnv, wrapper_names: list[str]) -> dict[str, Any] | None:
    is_sb3_wrapper = "AtariWrapper" in wrapper_names
    # Gymnasium has a wrapper of the same name.
    if not (is_sb3_wrapper or "_SkipAndWarp" in wrapper_names):
        return None

    def read_setting(name: str, default: float | None) -> Any:
        if isinstance(env, BatchedAtariVecEnv):
            return getattr(env.reference_env, name)
        return (get_attribute(env, name) or [default])[0]

    return {
        "noop_max": int(read_setting("noop_max", 0)),
        "frame_skip": int(read_setting("_skip" if is_sb3_wrapper else "frame_skip", 1)),
        "screen_size": int(read_setting("width" if is_sb3_wrapper else "screen_size", None)),
        "terminal_on_life_loss": "EpisodicLifeEnv" in wrapper_names,
        "clip_reward": "ClipRewardEnv" in wrapper_names or bool(read_setting("clip_reward", False)),
        "action_repeat_probability": float(read_setting("action_repeat_probability", 0)),
        "life_loss_penalty": float(read_setting("life_loss_penalty", 0)),
    }


def _get_changed_arguments(spec: EnvSpec | None) -> dict[str, Any]:
    if spec is None:
        return {}
    registered_spec = gym.registry.get(spec.id, EnvSpec(spec.id))
    defaults = registered_spec.kwargs | {"max_episode_steps": registered_spec.max_episode_steps}
    arguments = spec.kwargs | {"max_episode_steps": spec.max_episode_steps}
    # Arrays have no plain equality, and copies of a default have the same text.
    return {
        name: value
        for name, value in arguments.items()
        if name != "render_mode" and not (name in defaults and repr(value) == repr(defaults[name]))
    }


def _is_json(value: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    except TypeError, ValueError:
        return False
