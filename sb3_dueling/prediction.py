"""Greedy actions under action masks, for the built-in policies and for any subclass of SB3's ``DQNPolicy``."""

from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_dueling.action_selection import select_greedy_actions
from sb3_dueling.envs.action_masks import MASK_KEY, convert_masks
from sb3_dueling.policies import BUILTIN_POLICIES, DuelingDQNPolicy
from sb3_dueling.trees import get_leaves

_SB3_SELECTION = DQNPolicy._predict, QNetwork._predict


def get_prediction_masks(
    policy: Any, observation: Any, action_masks: Any, reads_observation: bool
) -> np.ndarray | None:
    """The validated ``action_masks``; if they are None and ``reads_observation``, those in ``observation``."""
    is_observed = (
        action_masks is None and reads_observation and isinstance(observation, dict) and MASK_KEY in observation
    )
    if action_masks is None and not is_observed:
        return None
    row_count, action_count = len(get_leaves(policy.obs_to_tensor(observation)[0])[0]), int(policy.action_space.n)
    if not is_observed:
        return convert_masks(action_masks, row_count, action_count, "predict()'s action_masks")
    # A frame stack ends with the current mask.
    values = np.asarray(observation[MASK_KEY])[..., -action_count:]
    return convert_masks(values, row_count, action_count, f'observation["{MASK_KEY}"]', is_terminal=True)


def predict_greedy_actions(
    policy: DQNPolicy, observation: Any, action_masks: np.ndarray | None, deterministic: bool
) -> np.ndarray:
    if type(policy) in BUILTIN_POLICIES:
        if action_masks is None:
            return policy.predict(observation, None, None, deterministic)[0]
        if (builtin_policy := cast(DuelingDQNPolicy, policy)).has_builtin_prediction():
            return builtin_policy.predict_masked(observation, action_masks)
    actions = policy.predict(observation, None, None, deterministic)[0]
    first_action = cast(spaces.Discrete, policy.action_space).start
    # SB3's own selection ignores the space's start.
    if (type(policy)._predict, getattr(type(policy.q_net), "_predict", None)) == _SB3_SELECTION:
        actions += first_action
    if action_masks is None:
        return actions
    # An overridden selection holds wherever it is legal.
    with th.no_grad():
        q_values = policy.q_net(policy.obs_to_tensor(observation)[0]).cpu()
    legal_actions = select_greedy_actions(q_values, th.from_numpy(action_masks)).numpy() + first_action
    is_legal = action_masks[np.arange(len(action_masks)), actions.ravel() - first_action]
    return np.where(is_legal, actions.ravel(), legal_actions).astype(actions.dtype).reshape(actions.shape)
