"""n-step returns over a ring of transitions."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np


@lru_cache(maxsize=8)
def _get_window_constants(n_steps: int, n_envs: int, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each step of a window: its index offset, the discount of its reward, and that of its next observation."""
    powers = (gamma ** np.arange(n_steps + 1)).astype(np.float32)
    return np.arange(n_steps)[:, None] * n_envs, powers[:-1], powers[1:]


def compute_n_step_returns(
    indices: np.ndarray,
    rewards: np.ndarray,
    continues: np.ndarray,
    n_steps: int,
    gamma: float,
    normalize_rewards: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """
    Follow each transition for up to ``n_steps``.

    :param indices: ``position * n_envs + env_index`` of each window's first transition
    :param rewards: The ring, of shape ``(steps, n_envs)``
    :param continues: For each entry of the ring, whether the next position holds the next step of its episode
    :param normalize_rewards: Applied to each reward before the sum
    :return: The returns, ``gamma`` to the power of each window's length, and the index of its last transition
    """
    step_count, n_envs = continues.shape
    offsets, reward_discounts, discounts = _get_window_constants(min(n_steps, step_count), n_envs, float(gamma))
    windows = indices + offsets
    is_inside = np.logical_and.accumulate(continues.take(windows[:-1], mode="wrap"))
    window_rewards = normalize_rewards(rewards.take(windows, mode="wrap"))
    window_rewards[1:] *= is_inside
    last_steps = np.add.reduce(is_inside)
    last_indices = (indices + offsets.take(last_steps)) % continues.size
    return reward_discounts.dot(window_rewards), discounts.take(last_steps), last_indices
