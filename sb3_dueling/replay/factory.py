"""Builds the replay buffer that a model's settings describe."""

from typing import Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_dueling.replay.buffer import CompactReplayBuffer


def is_compact_buffer_class(buffer_class: type[ReplayBuffer] | None) -> bool:
    return issubclass(buffer_class or CompactReplayBuffer, CompactReplayBuffer)


def create_buffer(model: OffPolicyAlgorithm, priority_exponent: float | None) -> ReplayBuffer:
    """An empty buffer. ``priority_exponent`` is None for uniform sampling."""
    buffer_class = model.replay_buffer_class or CompactReplayBuffer
    kwargs: dict[str, Any] = {"device": model.device, "n_envs": model.n_envs, **model.replay_buffer_kwargs}
    if is_compact_buffer_class(buffer_class):
        kwargs = {"n_steps": model.n_steps, "gamma": model.gamma, "priority_exponent": priority_exponent} | kwargs
    elif priority_exponent is not None:
        raise ValueError("prioritized_replay requires CompactReplayBuffer: omit replay_buffer_class.")
    else:
        kwargs["optimize_memory_usage"] = model.optimize_memory_usage
    if issubclass(buffer_class, HerReplayBuffer):
        if model.env is None:
            raise ValueError("HerReplayBuffer requires an environment: pass env= to load().")
        kwargs["env"] = model.env
    return buffer_class(model.buffer_size, model.observation_space, model.action_space, **kwargs)
