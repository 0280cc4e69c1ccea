"""Reads an env's legal actions, by any of the three common conventions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecFrameStack,
    unwrap_vec_normalize,
    unwrap_vec_wrapper,
)

from sb3_dueling.envs.inspection import get_base_env, get_reset_infos, has_attribute

MASK_KEY = "action_mask"
_MASK_METHOD = "action_masks"
type Infos = Sequence[dict[str, Any]]


def convert_masks(values: Any, row_count: int, action_count: int, origin: str, is_terminal: bool = False) -> np.ndarray:
    """
    Return ``values`` as a bool array of shape ``(row_count, action_count)``, or raise ``ValueError``.

    :param origin: Names the source of ``values`` in errors
    :param is_terminal: Whether a row with no legal action is accepted, and stands for all actions
    """
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"The action masks in {origin} have different shapes.") from error
    if array.shape[-1:] != (action_count,) or array.size != row_count * action_count:
        raise ValueError(
            f"The action masks in {origin} have shape {array.shape}; expected {row_count} of shape ({action_count},)."
        )
    masks = array.astype(bool).reshape(row_count, action_count)
    if array.dtype.kind != "b" and np.count_nonzero(masks.ravel() != array.ravel()):
        raise ValueError(f"The action masks in {origin} must hold only 0 and 1, or False and True, got {array}.")
    if row_count == 1 and np.count_nonzero(masks):
        return masks
    has_legal_action = np.logical_or.reduce(masks, axis=1)
    if np.count_nonzero(has_legal_action) < row_count:
        if not is_terminal:
            raise ValueError(
                f"Action mask {has_legal_action.argmin()} in {origin} has no legal action. "
                "Only a terminal state may have none."
            )
        masks[~has_legal_action] = True
    return masks


class MaskSource(ABC):
    origin: str

    def __init__(self, env: VecEnv) -> None:
        assert isinstance(env.action_space, spaces.Discrete)
        self._action_count = int(env.action_space.n)

    def read(
        self, env: VecEnv, observations: Any, infos: Infos | None = None, dones: np.ndarray | None = None
    ) -> np.ndarray:
        """The masks of ``observations``, which ``env`` has just returned. After a reset, omit the last two."""
        values = self._read_values(env, observations, infos, dones)
        return convert_masks(values, env.num_envs, self._action_count, self.origin)

    def read_final(self, final_observation: Any, info: dict[str, Any]) -> np.ndarray:
        """The mask of the state in which an episode ended. Where it is unknown, every action counts as legal."""
        values = self._read_final_values(final_observation, info)
        if values is None:
            return np.ones(self._action_count, bool)
        return convert_masks(values, 1, self._action_count, self.origin, is_terminal=True)[0]

    @abstractmethod
    def _read_values(self, env: VecEnv, observations: Any, infos: Infos | None, dones: np.ndarray | None) -> Any: ...

    def _read_final_values(self, final_observation: Any, info: dict[str, Any]) -> Any:
        return info.get(MASK_KEY)


class _MethodSource(MaskSource):
    """sb3-contrib's convention. A ``VecEnv`` resets before the method could be called on an episode's last state."""

    origin = "the env's action_masks()"

    def __init__(self, env: VecEnv) -> None:
        super().__init__(env)
        # Finding a method through an env's wrappers takes longer than calling it.
        is_direct = isinstance(env, DummyVecEnv) and type(env).env_method is DummyVecEnv.env_method
        self._methods = env.get_attr(_MASK_METHOD) if is_direct else None

    def _read_values(self, env: VecEnv, observations: Any, infos: Infos | None, dones: np.ndarray | None) -> Any:
        return env.env_method(_MASK_METHOD) if self._methods is None else [method() for method in self._methods]


class _AttributeSource(MaskSource):
    origin = "the env's action_masks"

    def _read_values(self, env: VecEnv, observations: Any, infos: Infos | None, dones: np.ndarray | None) -> Any:
        return env.get_attr(_MASK_METHOD)


class _InfoSource(MaskSource):
    origin = f'info["{MASK_KEY}"]'

    def _read_values(self, env: VecEnv, observations: Any, infos: Infos | None, dones: np.ndarray | None) -> Any:
        current_infos = _get_reset_infos(env) if infos is None else infos
        if dones is not None and True in (done_flags := dones.tolist()):
            rows = zip(done_flags, _get_reset_infos(env), current_infos, strict=True)
            current_infos = [reset_info if is_done else info for is_done, reset_info, info in rows]
        return [info[MASK_KEY] if MASK_KEY in info else [True] * self._action_count for info in current_infos]


class _ObservationSource(MaskSource):
    origin = f'observation["{MASK_KEY}"]'

    def __init__(self, env: VecEnv) -> None:
        super().__init__(env)
        self._normalizer = unwrap_vec_normalize(env)
        # A frame stack ends with the current mask.
        self._columns = slice(None if unwrap_vec_wrapper(env, VecFrameStack) is None else -self._action_count, None)

    def _read_values(self, env: VecEnv, observations: Any, infos: Infos | None, dones: np.ndarray | None) -> Any:
        if self._normalizer is not None and self._normalizer.norm_obs:
            observations = self._normalizer.get_original_obs()
        return observations[MASK_KEY][..., self._columns]

    def _read_final_values(self, final_observation: Any, info: dict[str, Any]) -> Any:
        # Undoing VecNormalize leaves rounding errors.
        return None if final_observation is None else np.asarray(final_observation[MASK_KEY])[..., self._columns] > 0.5


def _get_reset_infos(env: VecEnv) -> Infos:
    return get_reset_infos(env) or [{}] * env.num_envs


def has_mask_key(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


def find_mask_source(env: VecEnv, infos: Infos | None = None) -> MaskSource | None:
    """Call it after a reset, or with the ``infos`` of a step."""
    if has_mask_key(env.observation_space):
        return _ObservationSource(env)
    if has_attribute(env, _MASK_METHOD):
        # Reading a subprocess env's method would pickle the env.
        is_method = not isinstance(get_base_env(env), DummyVecEnv) or callable(env.get_attr(_MASK_METHOD, 0)[0])
        return _MethodSource(env) if is_method else _AttributeSource(env)
    return _InfoSource(env) if any(MASK_KEY in info for info in infos or _get_reset_infos(env)) else None
