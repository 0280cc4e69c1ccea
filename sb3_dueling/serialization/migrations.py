"""Brings the attributes and the optimizer state of a format 1 model, or of SB3's ``DQN``, to the current format."""

from copy import deepcopy
from typing import Any

import torch as th
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from torch import nn

from sb3_dueling.networks import DuelingQNetwork
from sb3_dueling.networks.extractors import needs_small_cnn
from sb3_dueling.optimizer import get_parameters
from sb3_dueling.policies import POLICY_REPLACEMENTS, MultiInputPolicy
from sb3_dueling.serialization.archive import FORMAT_VERSION
from sb3_dueling.trees import get_leaves


def migrate_attributes(attributes: dict[str, Any]) -> None:
    """Edit a loaded model's ``__dict__`` in place, before its policy and its buffer are built."""
    version = attributes["sb3_dueling_format"]
    if version == FORMAT_VERSION:
        return
    if version is None:
        _convert_dqn_attributes(attributes)
    else:
        attributes["run_id"] = attributes.get("_learn_id") or attributes["run_id"]
        # The decay over `exploration_fraction` was counted in `num_timesteps`.
        if attributes["exploration_steps"] is None:
            attributes["_exploration_start"] = attributes.get("_lifetime_steps", 0) - attributes["num_timesteps"]
    # Grids in a Dict observation were flattened.
    leaves = get_leaves(attributes["observation_space"])
    if issubclass(attributes["policy_class"], MultiInputPolicy) and any(map(needs_small_cnn, leaves)):
        attributes["policy_kwargs"] = attributes["policy_kwargs"] | {"small_cnn": False}
    attributes["sb3_dueling_format"] = FORMAT_VERSION


def _convert_dqn_attributes(attributes: dict[str, Any]) -> None:
    attributes["policy_class"] = POLICY_REPLACEMENTS.get(attributes["policy_class"], attributes["policy_class"])
    attributes["_lifetime_steps"] = attributes["num_timesteps"]
    attributes["_exploration_budget"] = attributes["_total_timesteps"]
    if attributes["replay_buffer_class"] in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer):
        buffer_kwargs = dict(attributes["replay_buffer_kwargs"])
        buffer_kwargs.pop("gamma", None)
        attributes["n_steps"] = buffer_kwargs.pop("n_steps", attributes["n_steps"])
        attributes.update(replay_buffer_class=None, replay_buffer_kwargs=buffer_kwargs)


def migrate_optimizer_state(state: dict[str, Any], optimizer: th.optim.Optimizer, network: nn.Module) -> dict[str, Any]:
    """Add the weight and the bias of V's layer, which format 1 held as row 0 of A's, and which DQN lacks."""
    parameters, groups = get_parameters(optimizer), state["param_groups"]
    if not isinstance(network, DuelingQNetwork) or [len(group["params"]) + 2 for group in groups] != [len(parameters)]:
        return state
    parameter_states, row_count = dict(state["state"]), int(network.action_space.n) + 1
    for index in (len(parameters) - 4, len(parameters) - 3):
        entries = parameter_states.get(index, {})
        joined_names = [
            name for name, value in entries.items() if th.is_tensor(value) and value.shape[:1] == (row_count,)
        ]
        if joined_names:
            parameter_states[index], parameter_states[index + 2] = (
                deepcopy(entries) | {name: entries[name][rows].clone() for name in joined_names}
                for rows in (slice(1, None), slice(1))
            )
    # DQN's Adam was not fused.
    options = {"fused": True} if optimizer.defaults.get("fused") else {}
    return {"state": parameter_states, "param_groups": [groups[0] | options | {"params": [*range(len(parameters))]}]}
