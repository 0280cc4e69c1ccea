"""Chooses the device and the executor, and says why a faster one was not chosen."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.dqn.policies import QNetwork

from sb3_dueling.execution.eager import EagerExecutor
from sb3_dueling.execution.graph import AsynchronousGraphExecutor, GraphExecutor
from sb3_dueling.execution.threaded import ThreadedExecutor
from sb3_dueling.kernels.graphs import GRAPH_DEVICE_TYPES
from sb3_dueling.networks.inspection import has_large_convolutions
from sb3_dueling.networks.q_network import get_device
from sb3_dueling.policies import MlpPolicy, MultiInputPolicy
from sb3_dueling.trees import get_leaves

# Multiplications in one forward pass of a batch, up to which a CPU takes only a few milliseconds an update
_MAX_CPU_MULTIPLICATIONS = 2**24


class ScheduleSettings(NamedTuple):
    """
    :param overlap: Whether an update may complete after ``submit`` returns
    :param allows_cuda_graphs: Whether a GPU may replay the update as a graph
    """

    overlap: bool
    allows_cuda_graphs: bool


def has_images_or_grids(space: spaces.Space) -> bool:
    return any(len(leaf.shape) > 1 for leaf in get_leaves(space))


def is_small_mlp(policy_class: type, policy_kwargs: dict[str, Any], space: spaces.Space, batch_size: int) -> bool:
    is_custom = policy_class not in (MlpPolicy, MultiInputPolicy) or policy_kwargs.get("features_extractor_class")
    if is_custom or has_images_or_grids(space):
        return False
    net_arch = policy_kwargs.get("net_arch")
    widths = [sum(map(get_flattened_obs_dim, get_leaves(space))), *([64, 64] if net_arch is None else net_arch)]
    return batch_size * sum(inputs * outputs for inputs, outputs in pairwise(widths)) <= _MAX_CPU_MULTIPLICATIONS


def select_executor(
    network: QNetwork, custom_code: str | None, schedule: ScheduleSettings
) -> tuple[type[EagerExecutor], str | None]:
    """
    Return the fastest executor that is safe, and the reason if another would have been faster.

    :param custom_code: Why the networks can be neither captured nor copied, or None
    """
    device_type = get_device(network).type
    if custom_code is not None:
        return EagerExecutor, custom_code
    if device_type not in GRAPH_DEVICE_TYPES:
        return EagerExecutor, f"graphs do not support the device {device_type}"
    if device_type == "cuda" and not schedule.allows_cuda_graphs:
        return EagerExecutor, "cuda_fast_path is off"
    if not has_large_convolutions(network):
        return GraphExecutor, None
    if not schedule.overlap:
        return GraphExecutor if device_type == "cuda" else EagerExecutor, "overlap is off"
    if device_type == "cuda":
        return AsynchronousGraphExecutor, None
    return (ThreadedExecutor, None) if th.get_num_threads() > 1 else (EagerExecutor, "torch has only one thread")
