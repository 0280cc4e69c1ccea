"""From the result of an env step to a transition in the replay buffer."""

import math
import warnings
from functools import partial
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_dueling.envs.action_masks import MaskSource, find_mask_source
from sb3_dueling.replay.adapters import adapt_buffer
from sb3_dueling.trees import get_leaves, map_leaves

_FINAL_KEY = "terminal_observation"


class StepResult(NamedTuple):
    observations: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


def check_finite(name: str, values: Any, timestep: int) -> None:
    for leaf in get_leaves(values):
        if leaf.dtype.kind == "f" and np.count_nonzero(np.isfinite(leaf)) < leaf.size:
            raise ValueError(
                f"The env returned a NaN or infinite {name} at timestep {timestep}. "
                "Training stopped before it was stored, and the weights are intact."
            )


def check_step(step: StepResult, next_observations: Any, timestep: int) -> None:
    if not math.isfinite(sum(step.rewards.tolist())):
        check_finite("reward", step.rewards, timestep)
    check_finite("observation", step.observations, timestep)
    if next_observations is not step.observations:
        check_finite("observation", next_observations, timestep)


def undo_normalization(step: StepResult, normalizer: VecNormalize | None) -> StepResult:
    """Replay holds the env's own values, and normalizes them with the current statistics when they are sampled."""
    if normalizer is None:
        return step
    observations = normalizer.get_original_obs() if normalizer.norm_obs else step.observations
    return step._replace(observations=observations, rewards=normalizer.get_original_reward())


def _set_row(row: int, array: np.ndarray, value: np.ndarray) -> None:
    array[row] = value


def get_next_observations(step: StepResult, normalizer: VecNormalize | None) -> Any:
    """The observations that the step led to. Where an episode ended, ``step.observations`` are of the next one."""
    dones = step.dones.tolist()
    if True not in dones and type(step.observations) is np.ndarray:
        return step.observations
    ended_rows = [row for row, done in enumerate(dones) if done and step.infos[row].get(_FINAL_KEY) is not None]
    # HER's buffer may modify the dict.
    is_copied = ended_rows or isinstance(step.observations, dict)
    next_observations = map_leaves(np.array, step.observations) if is_copied else step.observations
    for row in ended_rows:
        final_observation = step.infos[row][_FINAL_KEY]
        if normalizer is not None:
            final_observation = normalizer.unnormalize_obs(final_observation)
        map_leaves(partial(_set_row, row), next_observations, final_observation)
    return next_observations


class MaskTracker:
    """Follows the legal actions of the training envs. ``current_masks`` is None if the env has no masks."""

    def __init__(self) -> None:
        self.current_masks: np.ndarray | None = None
        self._source: MaskSource | None = None
        self._checks_first_step = False

    def start(self, env: VecEnv, observations: Any, buffer: ReplayBuffer, is_enabled: bool) -> None:
        """Call it after the env was reset."""
        self._select_source(find_mask_source(env) if is_enabled else None, buffer)
        self._checks_first_step = is_enabled and self._source is None and adapt_buffer(buffer).stores_action_masks
        self.current_masks = None if self._source is None else self._source.read(env, observations)

    def _select_source(self, source: MaskSource | None, buffer: ReplayBuffer) -> None:
        if source is not None and not adapt_buffer(buffer).stores_action_masks:
            warnings.warn(
                f"{type(buffer).__name__} cannot store action masks, so {source.origin} is ignored, as by SB3's DQN. "
                "Omit replay_buffer_class to use the masks, or pass use_action_masks=False.",
                stacklevel=2,
            )
            source = None
        self._source = source

    def advance(self, env: VecEnv, step: StepResult, next_observations: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the masks of the transition's observations and of its next observations."""
        if self._checks_first_step:
            # Some envs put a mask in the info of each step, but not in that of a reset.
            self._checks_first_step, self._source = False, find_mask_source(env, step.infos)
        if self._source is None:
            return None
        previous_masks = self.current_masks
        next_masks = self.current_masks = self._source.read(env, step.observations, step.infos, step.dones)
        for row in compress(count(), step.dones.tolist()):
            next_masks = next_masks.copy()
            final_observation = map_leaves(lambda leaf, row=row: leaf[row], next_observations)
            next_masks[row] = self._source.read_final(final_observation, step.infos[row])
        return np.ones_like(next_masks) if previous_masks is None else previous_masks, next_masks
