"""Epsilon-greedy, for training, prediction and analysis."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from gymnasium import spaces


@cache
def _get_repeat_distribution(max_repeat_count: int) -> tuple[np.ndarray, float]:
    """The cumulative distribution and the mean of 1 to ``max_repeat_count``, with ``n`` as likely as ``1 / n²``."""
    counts = np.arange(1.0, max_repeat_count + 1)
    probabilities = counts**-2 / np.sum(counts**-2)
    return probabilities.cumsum()[:-1], float(probabilities @ counts)


class EpsilonGreedy:
    """Each row explores independently. A random action can be repeated for several steps (Dabney et al. 2021)."""

    def __init__(self, action_space: spaces.Discrete, rng: np.random.Generator) -> None:
        self._action_space, self._rng = action_space, rng
        self._first_action, self._action_count = int(action_space.start), int(action_space.n)
        # By row: the action, and the number of further steps that take it
        self._repeats: dict[int, tuple[int, int]] = {}

    def select_actions(
        self,
        get_greedy_actions: Callable[[], np.ndarray],
        row_count: int,
        epsilon: float,
        action_masks: np.ndarray | None = None,
        max_repeat_count: int = 1,
    ) -> np.ndarray:
        """
        Return one action for each row. Over time, the fraction ``epsilon`` of them are random.

        :param get_greedy_actions: Is not called if every row explores. Its result is modified and returned.
        :param action_masks: The legal actions, of shape ``(row_count, action_count)``
        :param max_repeat_count: The most steps for which one random action is taken
        """
        cumulative_probabilities, mean_count = _get_repeat_distribution(max_repeat_count)
        start_probability = epsilon / (mean_count - epsilon * (mean_count - 1))
        draws = self._rng.random(row_count).tolist() if epsilon < 1 else [0.0] * row_count
        repeats = self._repeats
        if not repeats and min(draws, default=1) >= start_probability:
            return get_greedy_actions()
        if repeats and action_masks is not None:
            repeats = {row: entry for row, entry in repeats.items() if action_masks[row, entry[0] - self._first_action]}
        for row, draw in enumerate(draws):
            if draw < start_probability and row not in repeats:
                action = self._sample_action(None if action_masks is None else action_masks[row])
                further_count = cumulative_probabilities.searchsorted(self._rng.random()) if max_repeat_count > 1 else 0
                repeats[row] = action, int(further_count)
        self._repeats = {row: (action, count - 1) for row, (action, count) in repeats.items() if count}

        actions = np.empty(row_count, self._action_space.dtype) if len(repeats) == row_count else get_greedy_actions()
        for row, (action, _) in repeats.items():
            actions.flat[row] = action
        return actions

    def select_random_actions(
        self, row_count: int, action_masks: np.ndarray | None, max_repeat_count: int
    ) -> np.ndarray:
        get_placeholders = partial(np.empty, row_count, self._action_space.dtype)
        return self.select_actions(get_placeholders, row_count, 1, action_masks, max_repeat_count)

    def _sample_action(self, action_mask: np.ndarray | None) -> int:
        if action_mask is not None:
            legal_indices = action_mask.nonzero()[0]
            return self._first_action + int(legal_indices[int(self._rng.random() * len(legal_indices))])
        # A subclass or a patched space may restrict its samples.
        if getattr(self._action_space.sample, "__func__", None) is not spaces.Discrete.sample:
            return int(self._action_space.sample())
        return self._first_action + int(self._rng.random() * self._action_count)
