"""The names of an env's actions and features: the user's, the env's own, or those of Gymnasium's classic envs."""

from collections.abc import Sequence

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling.envs.inspection import get_attribute, get_stack_size, has_attribute

_ACTION_NAMES = {
    "Acrobot": ("torque −1", "no torque", "torque +1"),
    "Blackjack": ("stick", "hit"),
    "CartPole": ("push left", "push right"),
    "CliffWalking": ("up", "right", "down", "left"),
    "FrozenLake": ("left", "down", "right", "up"),
    "LunarLander": ("nothing", "left engine", "main engine", "right engine"),
    "MountainCar": ("push left", "no push", "push right"),
    "Taxi": ("south", "north", "east", "west", "pick up", "drop off"),
}
_FEATURE_NAMES = {
    "Acrobot": ("cos θ1", "sin θ1", "cos θ2", "sin θ2", "θ1 velocity", "θ2 velocity"),
    "CartPole": ("cart position", "cart velocity", "pole angle", "angular velocity"),
    "LunarLander": ("x", "y", "x velocity", "y velocity", "angle", "angular velocity", "left leg", "right leg"),
    "MountainCar": ("position", "velocity"),
}


def _get_family(env_id: str | None) -> str:
    return str(env_id).rsplit("-", 1)[0].removesuffix("NoVel")


def _read_names(env: VecEnv, attribute: str) -> Sequence[str] | None:
    names = (get_attribute(env, attribute) or [None])[0]
    return names if hasattr(names, "__len__") else None


def _select_names(parameter: str, names: Sequence[str], is_explicit: bool, defaults: list[str]) -> list[str]:
    if len(names) == len(defaults):
        return [str(name) for name in names]
    if is_explicit:
        examples = ", ".join(defaults if len(defaults) <= 8 else [*defaults[:3], "...", defaults[-1]])
        raise ValueError(f"{parameter} must have {len(defaults)} names, for {examples}; got {len(names)}.")
    return defaults  # A wrapper has changed the space that the env's names are for.


def get_action_names(env: VecEnv, env_id: str | None, action_names: Sequence[str] | None) -> list[str]:
    space = env.action_space
    assert isinstance(space, spaces.Discrete)
    names = _read_names(env, "action_names") if action_names is None else action_names
    if names is None and has_attribute(env, "get_action_meanings"):
        names = env.env_method("get_action_meanings", indices=0)[0]
    names = _ACTION_NAMES.get(_get_family(env_id), ()) if names is None else names
    defaults = [f"action {space.start + index}" for index in range(space.n)]
    return _select_names("action_names", names, action_names is not None, defaults)


def get_feature_names(
    env: VecEnv, env_id: str | None, feature_names: Sequence[str] | None, defaults: list[str]
) -> list[str]:
    """Under a frame stack, the names of one frame's features are enough."""
    names = _read_names(env, "feature_names") if feature_names is None else feature_names
    names = _FEATURE_NAMES.get(_get_family(env_id), ()) if names is None else names
    if not defaults and feature_names is not None:
        raise ValueError("feature_names requires vector or Dict observations, and this env's are one image.")
    stack_size = get_stack_size(env)
    if not isinstance(env.observation_space, spaces.Dict) and len(names) * stack_size == len(defaults):
        names = [f"{name} (t−{age})" if age else name for age in reversed(range(stack_size)) for name in names]
    return _select_names("feature_names", names, feature_names is not None, defaults)
